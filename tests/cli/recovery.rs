//! Restores from a repository, judged by the rows that the recovered server has.

use std::fs;

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Site, fill, flip, touch};

#[test]
fn each_kind_of_target_gives_the_rows_of_that_moment() {
    for postgres in Postgres::all() {
        let site = Site::new(&postgres);
        let source = &site.source;
        // What an earlier recovery leaves behind.
        source.set("recovery_target_name", "old");
        source.sql("ALTER SYSTEM SET recovery_min_apply_delay = '1h'");
        site.note(source, "base");
        let first = site.take(source, "");
        site.note(source, "time");
        let time = Site::now(source);
        site.note(source, "lsn");
        let lsn = source.sql("SELECT pg_current_wal_insert_lsn()");
        site.note(source, "name");
        source.sql("SELECT pg_create_restore_point('it''s')");
        let xid =
            source.sql("INSERT INTO log (note) VALUES ('xid') RETURNING pg_current_xact_id()");
        site.note(source, "second");
        site.take(source, "-i latest -X none");
        site.note(source, "end");

        let mut cases = vec![
            (format!("latest --target-time {time}"), "base time"),
            ("latest".into(), "base time lsn name xid second end"),
            (format!("latest --target-lsn {lsn}"), "base time lsn"),
            (format!("{first} --target-name it's"), "base time lsn name"),
            (format!("{} --target-xid {xid}", &first[..20]), "base time lsn name xid"),
            ("latest --target-immediate".into(), "base time lsn name xid second"),
            (format!("@a/pg/backups/{first}"), "base"),
        ];
        if postgres.major() != Postgres::newest().unwrap().major() {
            cases.truncate(2);
        }
        for (arguments, notes) in cases {
            let restored = site.restore(&arguments);
            assert_eq!(Site::notes(&restored), notes, "{arguments}");
            assert_eq!(
                [Site::timeline(&restored), restored.sql("SHOW archive_mode")],
                ["2", "off"]
            );
            for leftover in ["pg_wal/pbackup", "pg_wal/pbackup-spool", "backup_manifest"] {
                assert!(!restored.data_dir().join(leftover).exists(), "{leftover}");
            }
        }
        site.run(&format!("restore {} -o x --target-time {time}", site.ids()[1]))
            .fails("after the target");
        for (way, target) in [
            ("--standby", format!("--target-time {time}")),
            ("--set restore_command=false", format!("--target-lsn {lsn}")),
        ] {
            let by_path = |id: &str| format!("restore @a/pg/backups/{id} -n -o x {way} {target}");
            site.lab.run(&by_path(&site.ids()[1])).fails("after the target");
            site.lab.ok(&by_path(&first));
        }
        site.run("restore latest -o x --target-time 2001-01-01T00:00Z")
            .fails("no backup ended before");
        site.run("restore latest -o x --target-time 2026-12-24T18:00").exits(2).says("UTC offset");
        site.run("restore latest -n -o x --target-time 2999-01-01T00:00Z")
            .exits(3)
            .says("the archive ends at");
        assert!(!site.lab.has("x"));
    }
}

#[test]
fn recovery_follows_promotions_and_never_a_backup_of_another_history() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    site.note(&site.source, "shared");
    let fork = Site::now(&site.source);
    site.note(&site.source, "mistake");
    let mistaken = Site::now(&site.source);
    let abandoned = site.take(&site.source, "");
    site.note(&site.source, "lost");
    site.source.stop();

    let second = site.restore(&format!("latest --target-time {fork} --archive-mode preserve"));
    site.note(&second, "second");
    let standby = site.restore("latest --standby");
    standby.wait_for("SELECT count(*) = 2 FROM log");
    second.stop();
    standby.promote();
    site.note(&standby, "third");

    assert_eq!(Site::notes(&site.restore("latest")), "shared second third");
    assert_eq!(Site::notes(&site.restore("latest --target-timeline 1")), "shared mistake lost");
    assert_eq!(Site::notes(&site.restore("latest --target-timeline 2")), "shared second");
    site.ok(&format!("restore {abandoned} -n -o x")).says("recovery follows timeline 1");
    site.run(&format!("restore {abandoned} -o x --target-timeline 3"))
        .fails("no part of that timeline");
    site.ok("check");
    site.ok("list").says("on timeline 3 from");
    site.run(&format!("restore latest -n -o x --target-time {mistaken}"))
        .exits(3)
        .says("--target-timeline 1");
    let again = site.restore(&format!("latest --target-time {mistaken} --target-timeline 1"));
    assert_eq!(Site::notes(&again), "shared mistake");

    // The newest backup is of no use to the live history.
    let first = site.ids().remove(0);
    assert_eq!(
        site.json(&format!("drill latest --bindir {}", postgres.bindir().display()))["id"],
        first.as_str()
    );
    for rule in ["--keep-within 1ms", "--keep-full 1"] {
        assert_eq!(site.json(&format!("expire {rule}"))["kept"].as_array().unwrap().len(), 2);
    }
    site.lab.remove(&format!("a/pg/backups/{first} b/pg/backups/{first}"));
    site.run("check").exits(1).says("no backup can be recovered along the newest timeline");
}

#[test]
fn wal_that_is_missing_before_a_promotion_or_a_newer_backup_is_reported() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (first, standby) = (site.take(&site.source, ""), site.source.standby());
    site.note(&site.source, "archived");
    site.source.set("archive_command", "");
    site.source.restart();
    for _ in 0..2 {
        site.source.sql("INSERT INTO log (note) VALUES ('lost'); SELECT pg_switch_wal()");
    }
    let newer = site.take(&site.source, "");
    site.run(&format!("restore {first} -n -o x"))
        .exits(3)
        .says(&format!("short of what {newer} holds"));

    standby.wait_for_replay(&site.source);
    standby.promote();
    site.ok(&format!("wal-push {}/pg_wal/00000002.history", standby.data_dir().display()));
    site.run(&format!("restore {first} -o x")).fails("a gap at");
    site.run("check").exits(1).says("a gap at");
}

#[test]
fn the_sources_data_directory_is_dropped_from_included_files_too() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let data = site.source.data_dir();
    let append = |path: &std::path::Path, line: &str| {
        fs::write(path, fs::read_to_string(path).unwrap_or_default() + line + "\n").unwrap();
        testkit::give_to_server_user(path);
    };
    let setting = format!("data_directory = '{}'", data.display());
    fs::create_dir(data.join("conf.d")).unwrap();
    append(&data.join("postgresql.conf"), "include_dir 'conf.d'");
    append(&data.join("conf.d/a.conf"), "include '../place'");
    append(&data.join("place"), &setting);
    site.take(&site.source, "");
    site.ok("restore latest -N -o copy");
    let data_directory = |name: &str| {
        let mut server = postgres.command("postgres");
        server.arg("-D").arg(site.lab.path(name)).args(["-C", "data_directory"]);
        std::path::PathBuf::from(testkit::run(&mut server).trim())
    };
    assert_eq!(data_directory("copy"), site.lab.path("copy"));

    append(&site.lab.path("outside.conf"), &setting);
    append(&data.join("place"), &format!("include '{}'", site.lab.path("outside.conf").display()));
    site.take(&site.source, "");
    for (name, role) in [("second", ""), ("third", "--replace")] {
        site.ok(&format!("restore latest -N -o {name} {role}"));
        assert_eq!(data_directory(name), site.lab.path(name));
    }
}

#[test]
fn a_member_that_was_away_is_reported_until_it_has_the_wal_that_it_missed() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "--copies 2");
    site.note(&site.source, "before");
    fs::rename(site.lab.path("b"), site.lab.path("away")).unwrap();
    site.note(&site.source, "missed");
    fs::rename(site.lab.path("away"), site.lab.path("b")).unwrap();
    let last = site.note(&site.source, "after");
    site.run("check").exits(1).says("b/pg\" lacks 1 WAL file");
    site.ok("check --mend");
    site.ok("init c/pg --add-to @a/pg");
    site.ok("check");

    let full = site
        .command(&format!("wal-get --json {last} got"))
        .stdout(fs::File::create("/dev/full").unwrap())
        .output();
    assert_eq!(full.unwrap().status.code(), Some(126));
    site.lab.remove("a");
    assert_eq!(
        Site::notes(&site.restore("latest --repo @b/pg --without @a/pg")),
        "before missed after"
    );
}

#[test]
fn latest_never_passes_over_a_damaged_backup_in_silence() {
    let lab = Lab::new();
    lab.ok("init repo");
    fs::create_dir(lab.path("source")).unwrap();
    let ids = ["old", "new"].map(|text| {
        fs::write(lab.path("source/file"), text).unwrap();
        lab.json("take source --repo repo")["id"].as_str().unwrap().to_owned()
    });
    fs::write(lab.path(format!("repo/backups/{}/pbackup.json", ids[1])), "x").unwrap();
    for command in ["restore", "combine"] {
        lab.run(&format!("{command} latest --repo repo -o {command}"))
            .exits(3)
            .says(&format!("{} is passed over", ids[1]));
    }
    lab.ok(&format!("restore {} --repo repo -o named", ids[0]));
}

#[test]
fn a_standby_streams_from_its_primary_and_a_backup_of_it_recovers() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    fill(&site.source);
    site.take(&site.source, "");
    site.source.sql("SELECT pg_create_physical_replication_slot('replica')");
    let (host, port) = (site.source.socket_dir().display(), site.source.port());
    let mut restore = site.command(
        "restore latest -N -o replica --standby -S replica --set work_mem=7MB --primary-conninfo",
    );
    let said = testkit::run(
        restore.arg(format!("host={host} port={port} user=postgres password=secret")).arg("--json"),
    );
    assert!(!said.contains("secret"));
    let standby = site.start("replica");
    touch(&site.source);
    site.source.sql("CHECKPOINT");
    standby.wait_for_replay(&site.source);
    assert_eq!(
        [standby.sql("SHOW work_mem"), site.source.sql("SELECT active FROM pg_replication_slots")],
        ["7MB", "t"]
    );

    site.take(&standby, "-i latest");
    site.note(&site.source, "after");
    let restored = site.restore("latest");
    assert_eq!(
        [restored.sql("SELECT pg_is_in_recovery()"), restored.contents()],
        ["f".into(), site.source.contents()]
    );
}

#[test]
fn a_gap_is_reported_before_anything_is_written_and_damage_stops_recovery() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    site.note(&site.source, "one");
    let before = Site::now(&site.source);
    let names = ["two", "three", "four"].map(|note| site.note(&site.source, note));
    let [a, b] = &site.stored(&names[1])[..] else { panic!("each member has a copy") };

    flip(a, 20);
    assert_eq!(Site::notes(&site.restore("latest")), "one two three four");
    site.run("verify").exits(1).says("can still be restored");
    site.ok("restore latest -N -o damaged");
    flip(b, 20);
    site.run("restore latest -o x").fails("is damaged");
    let log = Cluster::try_start_on(&postgres, site.lab.path("damaged")).unwrap_err();
    assert!(log.contains("is damaged") && !log.contains("selected new timeline"), "{log}");

    [a, b].iter().for_each(|copy| fs::remove_file(copy).unwrap());
    site.run("restore latest -o x").fails(&format!("a gap at {}", names[1]));
    site.run(&format!("restore latest -o x --target-time {}", Site::now(&site.source)))
        .fails("a gap at");
    site.run("check").exits(1).says(&format!("a gap at {}", names[1]));
    site.ok("list").says(&format!("where {} is missing", names[1]));
    assert!(!site.lab.has("x"));
    site.ok(&format!("restore latest -N -o early --target-time {before}"));
    assert_eq!(Site::notes(&site.start("early")), "one");
}

#[test]
fn a_restore_never_uses_the_sources_tablespaces_unless_asked_to() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.lab.tablespace(&site.source, "early");
    site.source.sql("CREATE TABLE a TABLESPACE early AS SELECT 1");
    site.take(&site.source, "");
    site.run("restore latest -o x").fails("-T");
    site.run("restore latest -o x --original-tablespaces").fails("not empty");
    let restored = site.restore("latest --tablespace-dir spaces");
    assert!(
        restored
            .sql("SELECT pg_tablespace_location(max(oid)) FROM pg_tablespace")
            .contains("/spaces/")
    );
    assert_eq!(restored.contents(), site.source.contents());

    site.lab.tablespace(&site.source, "late");
    site.note(&site.source, "created");
    site.run("restore latest -o x --tablespace-dir other")
        .fails("the archived WAL creates a tablespace");
    let confirmed = "restore latest -n -o x --tablespace-dir other -T @late=@late";
    site.run(confirmed).fails("would take over that of the cluster");
    site.source.sql("DROP TABLESPACE late");
    site.ok(confirmed);
    site.ok("restore latest -n -o x --tablespace-dir other --target-immediate");
}

#[test]
fn a_stopped_cluster_keeps_its_unlogged_rows_unless_there_is_wal_to_replay() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.source.sql("CREATE UNLOGGED TABLE u AS SELECT 1");
    site.source.stop();
    site.take(&site.source, "");
    assert_eq!(site.restore("latest --target-immediate").sql("TABLE u"), "1");
    site.source.start();
    site.note(&site.source, "later");
    assert_eq!(Site::notes(&site.restore("latest")), "later");
}
