//! `drill`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::{Cluster, Postgres};

use crate::support::{Lab, Run, Runner, Site, Tree, file_of, fill, wait_until};

#[test]
fn a_drill_reads_the_data_and_leaves_the_archive_and_the_source_as_they_were() {
    for postgres in Postgres::all() {
        let site = Site::new(&postgres);
        let source = &site.source;
        source.set("max_prepared_transactions", 3);
        source.set("max_worker_processes", 20);
        source.set("shared_preload_libraries", "pg_stat_statements");
        source.restart();
        site.lab.tablespace(source, "space");
        source.sql(
            "CREATE TABLE a TABLESPACE space AS SELECT generate_series(1, 123456) id; CREATE INDEX ON a (id);
             CREATE DATABASE \"it's\"; ALTER DATABASE \"it's\" SET default_transaction_read_only = on;
             BEGIN; LOCK a; PREPARE TRANSACTION 'held'",
        );
        site.take(source, "-X none");
        source.stop();
        // A lock comes and goes in each member's own directory, and the result is noted there.
        let tree = |root| {
            let mut tree = Tree::exactly(root);
            tree.0.retain(|path, _| {
                path != "a/pg" && path != "b/pg" && !path.ends_with("pbackup-last-drill")
            });
            tree
        };
        let trees = || [site.lab.path(""), source.data_dir().into()].map(tree);
        let before = trees();
        let mut drill = site.command(&format!(
            "drill latest --temp-dir /tmp --json --bindir {}",
            postgres.bindir().display()
        ));
        let report: serde_json::Value = serde_json::from_str(&testkit::run(
            drill.env("PGHOSTADDR", "127.0.0.1").env("PGPORT", "1"),
        ))
        .unwrap();
        assert!(
            report["rows"].as_u64().unwrap() > 123_456 && report["recovery_seconds"].is_f64(),
            "{report}"
        );
        assert_eq!(report["databases"], 3);
        trees()
            .iter()
            .zip(&before)
            .for_each(|(after, before)| after.assert_equals(before, "after the drill"));
    }
}

#[test]
fn a_drill_finds_damage_that_no_checksum_of_the_backup_can() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::builder(&postgres).checksums(false).start());
    fill(&source);
    let file = source.data_dir().join(file_of(&source, "t"));
    // Nobody tells the drill whom to connect as.
    source.sql("CREATE ROLE other SUPERUSER LOGIN; SET SESSION AUTHORIZATION other; ALTER ROLE postgres RENAME TO boss");
    source.stop();
    let take = |name| lab.ok(&format!("take {} -N -o {name}", source.data_dir().display()));
    take("sound");
    let mut bytes = fs::read(&file).unwrap();
    bytes[8192 + 12..8192 + 20].fill(0xFF);
    fs::write(&file, bytes).unwrap();
    take("damaged");

    fs::create_dir(lab.path("scratch")).unwrap();
    let drill = |name| {
        lab.run(&format!(
            "drill {name} --temp-dir scratch --bindir {}",
            postgres.bindir().display()
        ))
    };
    drill("sound").exits(0).says("passed");
    lab.ok("verify damaged");
    drill("damaged").exits(1).says("problem: public.t in").says("invalid page");
    lab.run("drill sound --temp-dir scratch --bindir scratch").fails("--bindir");
    assert_eq!(fs::read_dir(lab.path("scratch")).unwrap().count(), 0);
}

/// Stops `source`, and drills a backup of it.
fn drill(source: &Cluster) -> Run {
    let lab = Lab::new();
    source.stop();
    lab.ok(&format!("take {} -N -Z lz4 -o backup", source.data_dir().display()));
    lab.run(&format!("drill backup --json --bindir {}", source.postgres().bindir().display()))
}

/// Runs a statement that is not UTF-8.
fn sql_bytes(source: &Cluster, database: &[u8], statement: &[u8]) {
    let mut psql = source.client("psql");
    psql.env("PGDATABASE", OsStr::from_bytes(database)).env("PGCLIENTENCODING", "SQL_ASCII");
    testkit::run(psql.args(["-Xq", "-c"]).arg(OsStr::from_bytes(statement)));
}

#[test]
fn no_setting_of_the_source_ends_or_refuses_a_drill() {
    for postgres in Postgres::all() {
        let source = Cluster::new(&postgres);
        source.sql(
            "CREATE TABLE t AS SELECT md5(g::text) v FROM generate_series(1, 100000) g; CREATE INDEX ON t (v);
             CREATE DATABASE closed TEMPLATE postgres ALLOW_CONNECTIONS false CONNECTION LIMIT 0;
             CREATE DATABASE half; UPDATE pg_database SET datconnlimit = -2 WHERE datname = 'half';
             CREATE ROLE nobody; CREATE SCHEMA pbackup_drill;
             CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no''; END';
             CREATE EVENT TRIGGER ddl ON ddl_command_start EXECUTE FUNCTION refuse();
             ALTER EVENT TRIGGER ddl ENABLE ALWAYS",
        );
        let timeouts = source.sql(
            "SELECT name FROM pg_settings WHERE context = 'user' AND name ~ '^(statement|lock|transaction|idle.*)_timeout$'",
        );
        let others = [
            "default_transaction_read_only = on",
            "default_transaction_isolation = serializable",
            "exit_on_error = on",
            "search_path = nowhere",
            "role = nobody",
            "temp_file_limit = 0",
            "client_min_messages = debug5",
            "session_preload_libraries = missing",
            "client_encoding = SJIS",
        ];
        let settings =
            timeouts.lines().map(|name| format!("{name} = 1")).chain(others.map(String::from));
        let mut script: String = settings
            .map(|it| format!("ALTER ROLE postgres SET {it}; ALTER DATABASE closed SET {it};"))
            .collect();
        if postgres.major() >= 17 {
            script += "CREATE EVENT TRIGGER door ON login EXECUTE FUNCTION refuse(); ALTER EVENT TRIGGER door ENABLE ALWAYS";
        }
        source.sql(&script);
        timeouts.lines().for_each(|name| source.set(name, 1));
        for (name, value) in [
            ("max_connections", "200"),
            ("huge_pages", "on"),
            ("logging_collector", "on"),
            ("log_destination", "csvlog"),
            ("unix_socket_permissions", "0070"),
            ("synchronous_standby_names", "gone"),
            ("authentication_timeout", "1"),
            if postgres.major() >= 16 {
                ("reserved_connections", "150")
            } else {
                ("db_user_namespace", "on")
            },
        ] {
            source.set(name, value);
        }

        let report = drill(&source).exits(0).json();

        assert!(report["rows"].as_u64() > Some(200_000) && report["databases"] == 3, "{report}");
        assert_eq!(report["warnings"], serde_json::json!([]));
    }
}

#[test]
fn a_drill_reads_every_encoding_and_name() {
    // The oldest has the most encodings.
    let Some(postgres) = Postgres::all().into_iter().next() else { return };
    let builder = Cluster::builder(&postgres).initdb_arg("--encoding=SQL_ASCII");
    let source = builder.setting("max_prepared_transactions", 5).start();
    let mut names = vec![("SQL_ASCII", &b"\xff"[..]), ("LATIN1", b"\xe9"), ("EUC_JP", b"\xa4\xa2")];
    names.extend((postgres.major() < 19).then_some(("MULE_INTERNAL", &b"\x81\xe9"[..])));
    for (encoding, name) in &names {
        let fill =
            |text: String| text.split('#').map(str::as_bytes).collect::<Vec<_>>().join(*name);
        sql_bytes(
            &source,
            b"postgres",
            &fill(format!("CREATE DATABASE \"#\" ENCODING {encoding} TEMPLATE template0")),
        );
        let table = "CREATE SCHEMA \"#\"; CREATE TABLE \"#\".\"#\" AS SELECT generate_series(1, 100000) i; CREATE TABLE \"#\".plain (i int PRIMARY KEY)";
        sql_bytes(&source, name, &fill(table.into()));
        sql_bytes(&source, name, &fill("BEGIN; LOCK \"#\".\"#\"; PREPARE TRANSACTION '#'".into()));
    }

    let report = drill(&source).exits(0).json();

    assert_eq!(report["databases"], names.len() + 2);
    assert!(report["rows"].as_u64() > Some(names.len() as u64 * 100_000), "{report}");
}

#[test]
fn a_drill_gets_into_a_cluster_that_lets_no_superuser_in() {
    let Some(postgres) = Postgres::newest() else { return };
    let source = Cluster::new(&postgres);
    source.sql("CREATE DATABASE shop");
    source.sql_in(
        "shop",
        "CREATE TABLE t AS SELECT generate_series(1, 100000); DROP DATABASE postgres;
         ALTER DATABASE template1 ALLOW_CONNECTIONS false; ALTER ROLE postgres NOLOGIN",
    );
    let report = drill(&source).exits(0).json();
    assert!(report["rows"].as_u64() > Some(100_000) && report["databases"] == 2, "{report}");
}

#[test]
fn a_drill_passes_only_if_the_restore_starts() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    source.sql(
        "SET allow_in_place_tablespaces = on; CREATE TABLESPACE space LOCATION '';
         CREATE TABLE t TABLESPACE space AS SELECT 1 i",
    );
    let bindir = postgres.bindir().display();
    lab.take(&source, "-N -o sound");
    // The server has not read this yet.
    fs::write(source.data_dir().join("pg_hba.conf"), "local all all nonsense\n").unwrap();
    lab.take(&source, "-N -o unsound");
    for (name, starts) in [("sound", true), ("unsound", false)] {
        lab.run(&format!("drill {name} --bindir {bindir}")).exits(if starts { 0 } else { 1 });
        lab.ok(&format!("restore {name} -N -o {name}-copy"));
        let started = Cluster::try_start_on(&postgres, lab.path(format!("{name}-copy")));
        assert_eq!(started.ok().map(|copy| copy.sql("TABLE t")), starts.then(|| "1".into()));
    }
}

#[test]
fn a_signal_blames_no_backup_and_leaves_no_server() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    fill(&site.source);
    site.take(&site.source, "");
    let bindir = postgres.bindir().display();
    for (signal, is_for_all) in [(Signal::SIGINT, true), (Signal::SIGKILL, false)] {
        let scratch = site.lab.path(signal.as_str());
        fs::create_dir(&scratch).unwrap();
        fs::set_permissions(&scratch, fs::Permissions::from_mode(0o777)).unwrap();
        let line = format!("drill latest -v --bindir {bindir} --temp-dir {signal}");
        let mut command = site.command(&line);
        let drill = command.process_group(0).stderr(Stdio::piped()).spawn().unwrap();
        let mut server = None;
        wait_until(|| {
            let copies = fs::read_dir(&scratch).unwrap().map(|it| it.unwrap().path());
            let pid_file =
                copies.filter_map(|it| fs::read_to_string(it.join("data/postmaster.pid")).ok());
            server =
                pid_file.filter_map(|it| it.lines().next()?.parse::<i32>().ok()).find(|it| *it > 0);
            server.is_some()
        });
        let (server, id) = (server.unwrap(), drill.id() as i32);
        kill(Pid::from_raw(if is_for_all { -id } else { id }), signal).unwrap();
        if !is_for_all {
            let state = || fs::read_to_string(format!("/proc/{server}/status"));
            wait_until(|| state().ok().is_none_or(|it| it.contains("zombie")));
        }
        let run = Run::of(&line, drill.wait_with_output().unwrap());
        assert!(run.status != 1 || run.log.contains("interrupted by SIGINT"), "{run:?}");
    }
}
