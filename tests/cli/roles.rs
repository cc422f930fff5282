//! What `restore` makes: a copy, a replacement or a standby, on a server that starts.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::json;
use testkit::{Cluster, Postgres, as_server_user, give_to_server_user, is_root, run};

use crate::support::{Lab, Runner, Site};

fn conninfo(server: &Cluster) -> String {
    format!("host={} port={} user=postgres", server.socket_dir().display(), server.port())
}

#[test]
fn limits_that_the_wal_raises_are_raised_beforehand() {
    for postgres in Postgres::all() {
        let site = Site::new(&postgres);
        site.take(&site.source, "");
        for (name, value) in [
            ("max_connections", 150),
            ("max_worker_processes", 12),
            ("max_wal_senders", 14),
            ("max_prepared_transactions", 3),
            ("max_locks_per_transaction", 200),
        ] {
            site.source.sql(&format!("ALTER SYSTEM SET {name} = {value}"));
        }
        site.source.restart();
        site.note(&site.source, "later");
        assert_eq!(Site::notes(&site.restore("latest")), "later");
        site.restore("latest --standby").wait_for("SELECT count(*) = 1 FROM log");
        site.run("restore latest -o x --set max_connections=20").fails("max_connections = 150");
    }
}

#[test]
fn a_standby_can_be_promoted_when_the_repository_is_gone() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    let line = "restore latest -N -o standby --standby --set wal_retrieve_retry_interval=100";
    run(site.command(line).arg("--primary-conninfo").arg(conninfo(&site.source)));
    let standby = site.start("standby");
    Site::commit(&site.source, "streamed");
    standby.wait_for_replay(&site.source);
    site.source.crash();
    for member in ["a", "b"] {
        fs::rename(site.lab.path(member), site.lab.path(format!("{member}-away"))).unwrap();
    }
    standby.wait_for("SELECT pg_sleep(0.3) IS NOT NULL");
    standby.promote();
    assert_eq!(Site::notes(&standby), "streamed");
    assert!(standby.log().contains("pbackup: warning:"), "{}", standby.log());
    site.run("wal-get 00000002.history got").exits(126);
}

#[test]
fn a_copy_of_a_subscriber_takes_no_rows_from_its_source() {
    let Some(postgres) = Postgres::newest() else { return };
    let publisher = Cluster::builder(&postgres).setting("wal_level", "logical").start();
    let (lab, live) = (Lab::new(), Cluster::new(&postgres));
    publisher.sql("CREATE TABLE t (i int PRIMARY KEY); CREATE PUBLICATION p FOR TABLE t");
    live.sql(&format!(
        "CREATE TABLE t (i int PRIMARY KEY);
         CREATE SUBSCRIPTION s CONNECTION '{} dbname=postgres' PUBLICATION p",
        conninfo(&publisher)
    ));
    live.wait_for("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
    lab.take(&live, "-N -o backup");
    live.stop();
    publisher.sql("INSERT INTO t VALUES (1)");

    let restored = lab.json("restore backup -N -o copy");
    let mut turned_off = restored["turned_off"].as_array().unwrap().iter();
    let undo = &turned_off.find(|it| it["what"] == "subscriptions").unwrap()["undo"];
    let copy = Cluster::start_on(&postgres, lab.path("copy"));
    assert_eq!(copy.sql("SHOW max_logical_replication_workers"), "0");
    live.start();
    live.wait_for("SELECT count(*) = 1 FROM t");
    assert_eq!(copy.sql("SELECT count(*) FROM t"), "0");

    live.stop();
    publisher.sql("INSERT INTO t VALUES (2)");
    copy.sql(undo.as_str().unwrap());
    copy.restart();
    copy.wait_for("SELECT count(*) > 0 FROM t");
}

#[test]
fn a_copy_waits_for_no_standby_and_a_replacement_has_the_settings_of_its_source() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let logs = site.lab.path("logs");
    site.source.set("synchronous_standby_names", "elsewhere");
    site.source.set("logging_collector", "on");
    site.source.set("log_directory", logs.display());
    site.take(&site.source, "");
    let settings = "SHOW synchronous_standby_names; SHOW log_directory; SHOW archive_mode";

    let copy = site.restore("latest");
    Site::commit(&copy, "does not hang");
    assert_eq!(copy.sql(settings), "log\noff");
    assert!(!logs.exists());
    site.source.stop();
    for flag in ["--replace", "--archive-mode preserve"] {
        let name = flag.replace(' ', "");
        assert_eq!(
            site.json(&format!("restore latest -N -o x{name} {flag}"))["role"],
            "replacement"
        );
    }
    let heir = site.start("x--replace");
    assert_eq!(heir.sql(settings), format!("elsewhere\n{}\non", logs.display()));
    assert_eq!(
        site.json("restore latest -n -o x --standby --archive-mode preserve")["role"],
        "standby"
    );
}

#[test]
fn recovery_leaves_nothing_that_a_replica_or_a_backup_inherits() {
    for postgres in Postgres::all() {
        let site = Site::new(&postgres);
        let source = &site.source;
        source.sql("ALTER SYSTEM SET restore_command = 'false # 100%% \"its own\"'");
        site.take(source, "");
        Site::commit(source, "one");
        let time = Site::now(source);
        site.note(source, "undone");
        source.stop();
        site.ok(&Site::over(source, &format!("latest --target-time {time} --replace")));
        source.start();

        let names = "SELECT string_agg(name || ' ' || setting, ', ') FROM pg_file_settings WHERE name ~ '^re(covery|store)_'";
        assert_eq!(source.sql(names), "restore_command false # 100%% \"its own\"");
        let replica = source.standby();
        Site::commit(source, "two");
        replica.wait_for_replay(source);
        assert_eq!(
            [Site::notes(&replica), replica.sql("SELECT pg_is_in_recovery()")],
            ["one two", "t"]
        );
    }
}

#[test]
fn a_tls_key_keeps_a_mode_that_the_server_takes() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::builder(&postgres).initdb_arg("-g").start());
    let request = "req -new -x509 -nodes -days 1 -subj /CN=db -keyout server.key -out server.crt";
    run(as_server_user("openssl").args(request.split(' ')).current_dir(source.data_dir()));
    let key = source.data_dir().join("server.key");
    fs::set_permissions(key, fs::Permissions::from_mode(0o600)).unwrap();
    source.set("ssl", "on");
    source.restart();
    for format in ["striped", "tar", "plain"] {
        lab.take(&source, &format!("-N -F {format} -o {format}"));
        lab.ok(&format!("restore {format} -N -o {format}-copy"));
        let copy = Cluster::start_on(&postgres, lab.path(format!("{format}-copy")));
        assert_eq!(copy.sql("SHOW ssl"), "on");
    }
}

#[test]
fn the_key_of_the_wal_is_tried_before_anything_is_written() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    let (old, new) = (site.lab.key("old"), site.lab.key("new"));
    site.ok("init a/pg b/pg");
    let (program, repository) = (site.program(), site.lab.path("a/pg"));
    let (program, repository) = (program.display(), repository.display());
    let command = format!("{program} wal-push --repo {repository} --encrypt-to {old} %p");
    site.source.set("archive_command", command);
    site.source.reload();
    site.take(&site.source, &format!("--encrypt-to {new}"));
    site.note(&site.source, "secret");

    site.run("restore latest -o x --identity new").fails("key");
    assert!(!site.lab.has("x"));
    site.ok("check");
    assert_eq!(Site::notes(&site.restore("latest --identity @new --identity @old")), "secret");
}

#[test]
fn a_warning_that_was_accepted_by_its_code_gives_exit_0() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    let line = "restore latest -n -o x --target-time 2999-01-01T00:00Z";
    for (accepted, status) in [("no-wal", 3), ("no-wal,target-not-archived", 0), ("all", 0)] {
        let run = site.run(&format!("{line} --json --accept-warnings {accepted}"));
        let report = run.exits(status).json();
        assert_eq!(report["warning_codes"], json!(["target-not-archived"]));
        assert_eq!(report["warnings"].as_array().unwrap().len(), 1);
    }
    site.run(&format!("{line} --accept-warnings unheard-of")).exits(2);
    site.run("restore nothing -o x --accept-warnings all").exits(1);
}

#[test]
fn what_root_makes_belongs_to_the_owner_of_the_place() {
    let Some(postgres) = Postgres::newest().filter(|_| is_root()) else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    lab.tablespace(&source, "space");
    lab.take(&source, "-N -o backup");
    fs::create_dir(lab.path("home")).unwrap();
    give_to_server_user(lab.path("home"));
    lab.ok("init home/new/repo");
    lab.ok("restore backup -N -o home/data --tablespace-dir home/spaces");
    let user = source.data_dir().metadata().unwrap().uid().to_string();
    let mut find = std::process::Command::new("find");
    assert_eq!(run(find.arg(lab.path("home")).args(["-not", "-uid", &user])), "");

    fs::create_dir_all(lab.path("roots/inside")).unwrap();
    lab.ok("init roots/inside/repo").says("root owns");
    lab.ok("restore backup -N -o roots/inside/data --tablespace-dir roots/spaces")
        .says("root owns");
}

#[test]
fn a_server_that_summarizes_its_wal_can_be_promoted_after_it_crossed_a_timeline() {
    for postgres in Postgres::since(17) {
        let site = Site::new(&postgres);
        site.take(&site.source, "");
        Site::commit(&site.source, "first");
        let heir = site.source.standby();
        heir.wait_for_replay(&site.source);
        Site::wait_for_archiver(&site.source);
        site.source.crash();
        heir.promote();
        site.note(&heir, "second");
        heir.sql("SELECT pg_create_restore_point('inside a segment')");
        let end = heir.sql("SELECT pg_current_wal_insert_lsn()");
        site.note(&heir, "third");
        heir.stop();
        let next = site.restore(&format!("latest --replace --target-lsn {end}"));
        assert_eq!(Site::notes(&next), "first second");
        next.wait_for(&format!("SELECT pending_lsn >= '{end}' FROM pg_get_wal_summarizer_state()"));
    }
}

#[test]
fn a_replacement_says_so_if_its_source_did_not_archive() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let standby = site.source.standby();
    standby.set("archive_mode", "off");
    standby.restart();
    site.take(&standby, "");
    site.note(&site.source, "kept");
    site.source.stop();
    site.ok("restore latest -n -o x --standby");
    site.run("restore latest -n -o x --replace").exits(3).says("--set archive_mode=on");
    let heir = site.restore("latest --replace --set archive_mode=on");
    site.note(&heir, "later");
    assert_eq!(Site::notes(&site.restore("latest")), "kept later");
}
