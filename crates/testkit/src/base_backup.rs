//! Copying a running server for a standby, without pbackup.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Cluster, Scratch, give_to_server_user, run};

/// What pg_basebackup does, for psql. Files may vanish while `cp` runs.
const BY_HAND: &str = r#"
SELECT pg_create_physical_replication_slot('by_hand_' || pg_backend_pid(), true, true);
SELECT pg_backup_start('by hand', true);
\! cp -a "$FROM" "$TO"; cd "$TO" && rm -rf postmaster.pid backup_label.old pg_wal pg_replslot/*
\! cd "$TO/pg_tblspc" && for link in *; do [ -L $link ] && cp -aL $link "$SPACES/tablespace-$link" && ln -sfn "$SPACES/tablespace-$link" $link; done
\! cp "$FROM/global/pg_control" "$TO/global"; touch "$TO/standby.signal"
SELECT labelfile FROM pg_backup_stop(false) \g | cat >"$TO/backup_label"
\! mkdir -p "$TO/pg_wal/archive_status" "$TO/pg_wal/summaries"; cp -a "$FROM"/pg_wal/0* "$TO/pg_wal"
\! cd "$TO/pg_wal" && for name in $(ls "$FROM/pg_wal/archive_status"); do touch archive_status/${name%.*}.done; done
\! echo "primary_conninfo = 'user=postgres host=''$PGHOST'' port=$PGPORT'" >>"$TO/postgresql.auto.conf"
"#;

/// Returns the copy's data directory, which lies in `scratch` with its tablespaces.
pub(crate) fn for_standby(source: &Cluster, scratch: &Scratch) -> PathBuf {
    let data_dir = scratch.join("data");
    if source.postgres().has_stock_tools() {
        with_pg_basebackup(source, scratch, &data_dir);
        return data_dir;
    }
    let script = scratch.join("copy.sql");
    fs::write(&script, BY_HAND).expect("could not write a script for psql");
    give_to_server_user(&script);
    let mut psql = source.client("psql");
    psql.env("FROM", source.data_dir()).env("TO", &data_dir).env("SPACES", scratch.path());
    run(psql.args(["-AtXqw", "--set=ON_ERROR_STOP=1", "-f"]).arg(script));
    data_dir
}

fn with_pg_basebackup(source: &Cluster, scratch: &Scratch, data_dir: &Path) {
    let mut backup = source.client("pg_basebackup");
    backup.args(["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]);
    let locations = source.sql("SELECT pg_tablespace_location(oid) FROM pg_tablespace");
    for (index, old) in locations.lines().enumerate().filter(|(_, old)| old.starts_with('/')) {
        let (old, new) = (old.replace('=', "\\="), scratch.join(format!("tablespace-{index}")));
        backup.arg(format!("--tablespace-mapping={old}={}", new.display()));
    }
    run(backup.arg("--pgdata").arg(data_dir));
}
