//! Full backups of running servers.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use blockio::{Call, Operation};
use testkit::{Cluster, Postgres, give_to_server_user};

use crate::support::{Lab, Run, Runner, Tree, file_of, fill, once, wait_until};

const BALANCES_AGREE: &str = "SELECT count(DISTINCT sum) FROM (SELECT sum(abalance) FROM pgbench_accounts
    UNION ALL SELECT sum(tbalance) FROM pgbench_tellers UNION ALL SELECT sum(bbalance) FROM pgbench_branches
    UNION ALL SELECT sum(delta) FROM pgbench_history) sums";

fn append(path: impl AsRef<Path>, text: &str) {
    OpenOptions::new()
        .append(true)
        .create(true)
        .open(path)
        .unwrap()
        .write_all(text.as_bytes())
        .unwrap();
}

/// Starts `name` as a standby of `primary`, so that it can be compared at any later moment.
fn follow(lab: &Lab, name: &str, primary: &Cluster) -> Cluster {
    let (host, port) = (primary.socket_dir().display(), primary.port());
    let conninfo = format!("primary_conninfo = 'host={host} port={port} user=postgres'\n");
    append(lab.path(name).join("postgresql.auto.conf"), &conninfo);
    append(lab.path(name).join("standby.signal"), "");
    Cluster::start_on(primary.postgres(), lab.path(name))
}

#[test]
fn backups_under_load_are_consistent_and_catch_up_to_the_values_of_the_source() {
    for postgres in Postgres::all() {
        let (lab, source) =
            (Lab::new(), Cluster::builder(&postgres).setting("wal_keep_size", "1GB").start());
        source.pgbench_init(2);
        let load = source.pgbench_load();
        // Slow enough that WAL is copied while the files are.
        lab.take(&source, "-o a -o b -o c -r 40M");
        lab.take(&source, "-o plain -F plain -X fetch");
        lab.take(&source, "-o tar -F tar -Z lz4");
        lab.take(&source, "-o changes -i a -r 80M");
        load.stop();

        for name in ["b", "plain", "tar", "changes"] {
            lab.ok(&format!("verify {name}"));
            assert_eq!(lab.restore(&postgres, name).sql(BALANCES_AGREE), "1", "{name}");
            lab.ok(&format!("combine {name} -N -o {name}-standby"));
            let standby = follow(&lab, &format!("{name}-standby"), &source);
            standby.wait_for_replay(&source);
            assert_eq!(standby.contents(), source.contents(), "{name}");
        }
        assert_eq!(source.sql("SELECT count(*) FROM pg_replication_slots"), "0");
    }
}

#[test]
fn a_standby_is_backed_up_while_it_replays() {
    for postgres in Postgres::all() {
        let (lab, primary) =
            (Lab::new(), Cluster::builder(&postgres).setting("wal_keep_size", "1GB").start());
        primary.pgbench_init(1);
        let standby = primary.standby();
        let load = primary.pgbench_load();
        assert_eq!(lab.take(&standby, "-o full -r 60M")["source"]["kind"], "standby");
        load.stop();

        lab.ok("combine full -N -o alone");
        lab.verify_with_stock(&postgres, "alone");
        fs::remove_file(lab.path("alone/standby.signal")).unwrap();
        assert_eq!(Cluster::start_on(&postgres, lab.path("alone")).sql(BALANCES_AGREE), "1");
        let restored = lab.restore(&postgres, "full");
        restored.wait_for_replay(&primary);
        assert_eq!(restored.contents(), primary.contents());
    }
}

#[test]
fn a_standby_may_follow_its_upstream_onto_a_new_timeline_meanwhile() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, primary) =
        (Lab::new(), Cluster::builder(&postgres).setting("wal_keep_size", "1GB").start());
    fill(&primary);
    let upstream = Arc::new(primary.standby());
    let standby = Arc::new(upstream.standby());
    let (promoted, following) = (Arc::clone(&upstream), Arc::clone(&standby));
    let hook = once(is_listing_base, move || {
        promoted.promote();
        promoted.sql("UPDATE t SET n = 7 WHERE id < 9000; CHECKPOINT");
        following.wait_for_replay(&promoted);
        following.sql("CHECKPOINT");
    });
    lab.run_with(&Lab::take_line(&standby, "-o @full"), hook).exits(0);

    lab.ok("verify full");
    lab.ok("combine full -N -o alone");
    assert_eq!(
        fs::read_to_string(lab.path("alone/backup_manifest")).unwrap().matches("Timeline").count(),
        2
    );
    lab.verify_with_stock(&postgres, "alone");
    fs::remove_file(lab.path("alone/standby.signal")).unwrap();
    assert_eq!(Cluster::start_on(&postgres, lab.path("alone")).contents(), upstream.contents());
}

#[test]
fn wal_may_fill_the_queue_before_the_files_are_listed() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Arc::new(Cluster::new(&postgres)));
    let (busy, is_followed) = (Arc::clone(&source), AtomicBool::new(false));
    let hook = move |call: Call<'_>| {
        if call.operation == Operation::Open && call.path.to_string_lossy().contains("pg_wal/0000")
        {
            is_followed.store(true, Ordering::SeqCst);
        }
        if is_listing_base(&call) && !is_followed.load(Ordering::SeqCst) {
            busy.sql("CREATE TABLE busy AS SELECT md5(g::text) FROM generate_series(1, 200000) g");
            busy.sql("SELECT pg_switch_wal()");
            wait_until(|| is_followed.load(Ordering::SeqCst));
            std::thread::sleep(std::time::Duration::from_millis(300));
        }
        Ok(())
    };
    lab.run_with(&Lab::take_line(&source, "-N -j 1 -o @full"), hook).exits(0);
    lab.assert_restores(&source, "full");
}

pub fn is_listing_base(call: &Call<'_>) -> bool {
    call.operation == Operation::List && call.path.ends_with("data/base")
}

#[test]
fn files_may_grow_shrink_vanish_and_appear_after_they_are_listed() {
    let Some(postgres) = Postgres::newest() else { return };
    for flags in ["-F striped", "-F plain", "-F tar -Z zstd"] {
        let (lab, source) = (Lab::new(), Arc::new(Cluster::new(&postgres)));
        fill(&source);
        source.sql(
            "CREATE TABLE shrinks AS SELECT * FROM t; CREATE TABLE goes AS SELECT * FROM t;
             CREATE TABLE small AS SELECT 1; CREATE DATABASE doomed",
        );
        let changing = Arc::clone(&source);
        let is_reading = |call: &Call<'_>| {
            call.operation == Operation::Open && call.path.ends_with("base/1/1259")
        };
        let hook = once(is_reading, move || {
            changing.sql(
                "DELETE FROM shrinks WHERE id > 100; VACUUM shrinks; DROP TABLE goes, small; DROP DATABASE doomed;
                 INSERT INTO t SELECT -id, n, pad FROM t; CREATE TABLE comes AS SELECT 1; CHECKPOINT",
            );
        });
        lab.run_with(&Lab::take_line(&source, &format!("-o @full -j 1 {flags}")), hook).exits(0);
        assert_eq!(lab.assert_restores(&source, "full").sql("SELECT count(*) FROM t"), "80000");
    }
}

#[test]
fn a_plain_backup_holds_the_same_files_as_that_of_pg_basebackup() {
    for postgres in Postgres::with_stock_tools_since(15) {
        let (lab, source) =
            (Lab::new(), Cluster::builder(&postgres).setting("autovacuum", "off").start());
        source.sql("CREATE UNLOGGED TABLE u AS SELECT 1; SELECT pg_create_physical_replication_slot('kept')");
        let data = source.data_dir();
        fs::create_dir(data.join("base/pgsql_tmp")).unwrap();
        for stray in [
            "base/pgsql_tmp/x",
            "base/1/t3_99",
            "pg_stat_tmp/x",
            "postgresql.auto.conf.tmp",
            "notes",
        ] {
            append(data.join(stray), "stray");
        }
        give_to_server_user(data);
        lab.stock(&source, "pg_basebackup -c fast -N -D stock");
        lab.take(&source, "-F plain -o ours");

        let names =
            |name| Tree::of(lab.path(name)).without(&["pg_wal"]).0.into_keys().collect::<Vec<_>>();
        assert_eq!(names("ours"), names("stock"));
        assert!(lab.has("ours/notes") && !lab.has(Path::new("ours").join(file_of(&source, "u"))));
        lab.verify_with_stock(&postgres, "ours");
        assert_eq!(Cluster::start_on(&postgres, lab.path("ours")).contents(), source.contents());
    }
}

#[test]
fn a_restore_gets_tablespaces_of_its_own_from_every_format() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (
        Lab::new(),
        Cluster::builder(&postgres).setting("allow_in_place_tablespaces", "on").start(),
    );
    lab.tablespace(&source, "space");
    fs::create_dir(lab.path("space/PG_9.6_201608131")).unwrap();
    source.sql(
        "CREATE TABLESPACE inside LOCATION ''; CREATE TABLE a TABLESPACE space AS SELECT generate_series(1, 200000);
         CREATE TABLE b TABLESPACE inside AS SELECT 2",
    );
    lab.run(&Lab::take_line(&source, "-F plain -o plain")).fails("add -T");
    lab.take(&source, "-F plain -o plain -T @space=@plain-space");
    lab.take(&source, "-o striped");
    lab.take(&source, "-F tar -Z gzip:1 -o tar");
    assert!(!lab.has("plain-space/PG_9.6_201608131") && !lab.has("plain/tablespace_map"));

    for (name, old) in [("plain", "plain-space"), ("striped", "space"), ("tar", "space")] {
        lab.run(&format!("combine {name} -o refused"))
            .fails(&format!("-T {:?}=NEW", lab.path(old)));
        lab.run(&format!("combine {name} -o refused -T @{old}=@{old}")).exits(1);
        assert!(!lab.has("refused"));
        let restored = lab.assert_restores(&source, &format!("{name} -T @{old}=@{name}-new"));
        let location = restored
            .sql("SELECT pg_tablespace_location(oid) FROM pg_tablespace WHERE spcname = 'space'");
        assert_eq!(Path::new(&location), lab.path(format!("{name}-new")));
    }
}

#[test]
fn without_wal_the_backup_waits_for_the_archive_and_restores_from_it() {
    let Some(postgres) = Postgres::newest() else { return };
    let lab = Lab::new();
    let archive = lab.path("").display().to_string();
    let source = Cluster::builder(&postgres).setting("archive_mode", "on");
    let source = source.setting("archive_command", format!("cp %p {archive}%f")).start();
    fill(&source);
    assert_eq!(lab.take(&source, "-X none -o full")["cluster"]["wal_included"], false);
    lab.ok("verify full").says("holds no WAL");
    lab.ok("combine full -o restored").says("holds no WAL");

    let settings = format!("archive_mode = off\nrestore_command = 'cp {archive}%f %p'\n");
    append(lab.path("restored/postgresql.auto.conf"), &settings);
    append(lab.path("restored/recovery.signal"), "");
    assert_eq!(Cluster::start_on(&postgres, lab.path("restored")).contents(), source.contents());
}

#[test]
fn a_role_is_told_the_grants_that_it_lacks_and_needs_no_others() {
    for postgres in Postgres::all() {
        let (lab, source) = (Lab::new(), Cluster::new(&postgres));
        source.sql("CREATE ROLE keeper LOGIN PASSWORD 'se:cret'; ALTER ROLE keeper SET statement_timeout = 1000");
        let rules = "local all keeper scram-sha-256\nlocal all postgres trust\n";
        fs::write(source.data_dir().join("pg_hba.conf"), rules).unwrap();
        source.reload();
        let line = format!("take {} -U keeper -w -o full", source.data_dir().display());
        lab.run(&line).fails("password");
        let wrong =
            Run::of(&line, lab.command(&line).env("PGPASSWORD", "hunter2").output().unwrap());
        assert!(!wrong.fails("password authentication failed").log.contains("hunter2"));

        fs::write(lab.path(".pgpass"), "*:*:*:keeper:se\\:cret\r\n").unwrap();
        blockio::Disk::default().set_mode(&lab.path(".pgpass"), blockio::Mode(0o600)).unwrap();
        let refusal = lab
            .run(&line)
            .fails("GRANT EXECUTE ON FUNCTION")
            .says("ALTER ROLE \"keeper\" REPLICATION");
        assert!(!lab.has("full"));
        source.sql(&refusal.log[refusal.log.find("GRANT").unwrap()..]);
        assert_eq!(lab.ok(&line).log, "");
        lab.assert_restores(&source, "full");
    }
}

#[test]
fn configuration_outside_the_data_directory_is_saved_and_not_activated() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fs::create_dir_all(lab.path("etc/conf.d")).unwrap();
    fs::rename(source.data_dir().join("pg_hba.conf"), lab.path("etc/pg_hba.conf")).unwrap();
    fs::write(lab.path("etc/conf.d/tuning.conf"), "work_mem = 9MB\n").unwrap();
    give_to_server_user(lab.path("etc"));
    source.set("hba_file", lab.path("etc/pg_hba.conf").display());
    source.set("include_dir", lab.path("etc/conf.d").display());
    source.restart();
    lab.take(&source, "-o running");
    source.stop();
    lab.take(&source, "-o stopped -F tar");

    for name in ["running", "stopped"] {
        lab.ok(&format!("combine {name} -o {name}-restored"));
        let saved = lab.path(format!(
            "{name}-restored/pg_wal/pbackup/saved-config{}",
            lab.path("etc").display()
        ));
        for file in ["pg_hba.conf", "conf.d/tuning.conf"] {
            assert_eq!(
                fs::read(saved.join(file)).unwrap(),
                fs::read(lab.path("etc").join(file)).unwrap()
            );
        }
        assert!(!lab.has(format!("{name}-restored/pg_hba.conf")));
    }
}

#[test]
fn a_backup_is_as_private_as_its_source() {
    let Some(postgres) = Postgres::newest() else { return };
    for (flag, directory, file) in
        [("--no-instructions", 0o700, 0o600), ("--allow-group-access", 0o750, 0o640)]
    {
        let (lab, source) = (Lab::new(), Cluster::builder(&postgres).initdb_arg(flag).start());
        for format in ["striped", "plain", "tar"] {
            lab.take(&source, &format!("-F {format} -o {format}"));
            lab.ok(&format!("combine {format} -o {format}-restored"));
            for root in [format.to_owned(), format!("{format}-restored")] {
                for path in
                    Tree::of(lab.path(&root)).0.keys().map(|path| Path::new(&root).join(path))
                {
                    assert_eq!(
                        lab.mode(&path),
                        if lab.path(&path).is_dir() { directory } else { file },
                        "{path:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_tablespace_that_the_wal_creates_is_restored_only_when_asked() {
    for postgres in Postgres::with_stock_tools_since(15) {
        let (lab, primary) = (Lab::new(), Cluster::new(&postgres));
        let standby = primary.standby();
        // The standby's last restartpoint lies before this. On one machine, it shares the directory.
        lab.tablespace(&primary, "space");
        standby.wait_for_replay(&primary);
        let take = |flags| lab.run(&Lab::take_line(&standby, flags));
        take("-F plain -o plain -T @space=@other").fails("would write into that very directory");
        take("-o ours").exits(3).says("was created after the checkpoint");
        lab.run("verify ours").exits(3).says("creates a tablespace");
        lab.stock(&standby, "pg_basebackup -c fast -N -Ft -D stock");
        lab.ok("combine stock -F striped -o converted").says("recovery creates a tablespace");
        for name in ["ours", "stock", "converted"] {
            lab.run(&format!("combine {name} -o out -T @space=@other")).fails("whatever -T says");
        }
        assert!(!lab.has("plain") && !lab.has("out") && !lab.has("other"));

        standby.stop();
        primary.stop();
        lab.remove("space");
        lab.ok("combine ours -o out -T @space=@space");
        fs::remove_file(lab.path("out/standby.signal")).unwrap();
        assert_eq!(
            Cluster::start_on(&postgres, lab.path("out")).sql("SELECT count(*) FROM pg_tablespace"),
            "3"
        );
    }
}
