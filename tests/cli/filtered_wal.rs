//! The filter for WAL, and `init --upgrade`.

use std::fs;

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Site, flip, noise};

const FILTER: &str = "-Z zstd:level=1,columns";

fn archive_with(site: &Site, flags: &str) {
    let (program, member) = (site.program(), site.lab.path("a/pg"));
    let command = format!("{} wal-push --repo {} {flags} %p", program.display(), member.display());
    site.source.set("archive_command", command);
    site.source.reload();
    site.source
        .wait_for(&format!("SELECT strpos(current_setting('archive_command'), '{flags}') > 0"));
}

/// Single rows, `COPY`, updates after a checkpoint, an index that is built, and pruning.
fn write(server: &Cluster) {
    server.sql(
        "CREATE TABLE t AS SELECT g id, 'user' || g * 7919 % 5000 name, g * 31 % 900 n FROM generate_series(1, 30000) g;
         CREATE TABLE copied (n int, name text); COPY copied FROM PROGRAM 'seq -f ''%.0f,abc'' 40000' CSV;
         CREATE INDEX ON t (name); CHECKPOINT; UPDATE t SET n = n + 1 WHERE id % 7 = 0; VACUUM t",
    );
}

fn values(server: &Cluster) -> String {
    server
        .sql("SELECT md5(string_agg(t::text, '' ORDER BY id)), (SELECT sum(n) FROM copied) FROM t")
}

#[test]
fn a_server_recovers_through_filtered_wal_which_is_far_smaller() {
    for postgres in Postgres::all() {
        let site = Site::new(&postgres);
        site.source.set("wal_keep_size", "256MB");
        site.take(&site.source, "");
        site.ok("init --upgrade b/pg").says("Release 1 can no longer");
        archive_with(&site, FILTER);
        let before = site.note(&site.source, "before");
        write(&site.source);
        let last = site.note(&site.source, "after");

        site.ok("init plain");
        let (mut filtered, mut usual) = (0, 0);
        let written =
            format!("SELECT name FROM pg_ls_waldir() WHERE name > '{before}' AND name <= '{last}'");
        for name in site.source.sql(&written).lines() {
            let stored = site.stored(name);
            assert!(stored.len() == 2 && stored.iter().all(|it| it.extension().unwrap() == "pbw"));
            filtered += stored[0].metadata().unwrap().len();
            let original = site.source.data_dir().join("pg_wal").join(name);
            let pushed = site.json(&format!("wal-push --repo plain {}", original.display()));
            usual += pushed["stored_bytes"].as_u64().unwrap();
        }
        assert!(filtered * 10 < usual * 6, "{filtered} of {usual}");

        site.ok("verify");
        site.ok("check");
        let restored = site.restore("latest");
        restored.wait_for("SELECT NOT pg_is_in_recovery()");
        assert_eq!(
            (Site::notes(&restored), values(&restored)),
            ("before after".into(), values(&site.source))
        );
    }
}

#[test]
fn a_partial_damaged_or_encrypted_segment_comes_back_exactly() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    write(&site.source);
    let name = site.source.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
    let mut bytes = fs::read(site.source.data_dir().join("pg_wal").join(&name)).unwrap();
    bytes[100_000..][..70_000].copy_from_slice(&noise(1, 70_000));
    bytes[5 * 8192 + 17] ^= 4;
    let encrypt = format!("--encrypt-to {}", site.lab.key("key"));
    for (repo, name, flags) in
        [("one", name.clone(), ""), ("two", format!("{name}.partial"), &*encrypt)]
    {
        fs::write(site.lab.path(&name), &bytes).unwrap();
        site.ok(&format!("init {repo}"));
        site.ok(&format!("init --upgrade {repo}"));
        site.ok(&format!("wal-push --repo {repo} -Z lz4:columns {flags} {name}"));
        site.ok(&format!("wal-get --repo {repo} --identity key {name} {repo}.got"));
        assert!(fs::read(site.lab.path(format!("{repo}.got"))).unwrap() == bytes);
    }
}

#[test]
fn filtered_wal_goes_only_where_release_1_cannot_look() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.source.set("wal_keep_size", "256MB");
    site.take(&site.source, "");
    let name = site.note(&site.source, "plain");
    let push =
        format!("wal-push {FILTER} {}", site.source.data_dir().join("pg_wal").join(name).display());
    site.run(&push).fails("pbackup init --upgrade");
    assert_eq!(site.json("list")["format_version"], 1);

    // As if the upgrade had been cut off.
    let marker = site.lab.path("b/pg/pbackup-repository.json");
    let old = fs::read(&marker).unwrap();
    assert_eq!(site.json("init --upgrade a/pg")["format_version"], 2);
    assert!(fs::read_to_string(&marker).unwrap().contains("\"format_version\": 2,"));
    fs::write(&marker, old).unwrap();
    archive_with(&site, FILTER);
    let suffix =
        |note| site.stored(&site.note(&site.source, note))[0].extension().unwrap().to_owned();
    assert_eq!(suffix("uneven"), "zst");
    assert!(site.source.log().contains("is stored without the filter"));
    site.run("check").fails("only some members are upgraded");
    site.ok("init --upgrade a/pg");
    let name = site.note(&site.source, "filtered");
    assert_eq!(site.stored(&name)[0].extension().unwrap(), "pbw");

    flip(&site.stored(&name)[0], 20);
    site.run("verify").fails("can still be restored").says("check --mend");
    site.ok("check --mend");
    site.ok("init c/pg --add-to a/pg");
    assert!(
        fs::read_to_string(site.lab.path("c/pg/pbackup-repository.json"))
            .unwrap()
            .contains("\"format_version\": 2,")
    );
    site.ok("init far");
    site.run("copy --to far").fails("pbackup init --upgrade");
    site.ok("init --upgrade far");
    site.ok("copy --to far");
    let restored = site.restore("latest --repo far");
    restored.wait_for("SELECT NOT pg_is_in_recovery()");
    assert_eq!(Site::notes(&restored), "plain uneven filtered");
}

#[test]
fn an_upgrade_does_not_give_up_an_absent_member() {
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source/file"), "content").unwrap();
    lab.ok("init a b");
    lab.ok("take source -N --repo a");
    fs::rename(lab.path("b"), lab.path("away")).unwrap();
    lab.run("init --upgrade a").fails("absent");
    lab.ok("init --upgrade a --without b");
    lab.run("expire --repo a --keep-full 1").fails("absent");
}
