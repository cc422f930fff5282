//! `take` on servers with the settings of production.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;
use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::Duration;

use blockio::Operation;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::{Cluster, ClusterBuilder, Postgres, as_server_user, give_to_server_user, skip};

use crate::support::{Lab, Runner, Way, fill, once};

const SWITCH: &str = "SELECT pg_logical_emit_message(true, '', ''); SELECT pg_switch_wal();";

/// The summarizer would keep WAL beyond a slot's limit.
fn without_summaries(postgres: &Postgres) -> ClusterBuilder {
    Cluster::builder(postgres).setting("summarize_wal", "off")
}

#[test]
fn no_time_out_or_default_of_the_role_ends_a_backup() {
    for postgres in Postgres::all() {
        let (lab, primary) = (Lab::new(), Cluster::new(&postgres));
        primary.sql(
            "CREATE TABLE t AS SELECT 1 AS n; CREATE ROLE strict SUPERUSER LOGIN;
             SELECT format('ALTER ROLE strict SET %s = 1', name) FROM pg_settings
               WHERE name LIKE '%timeout' AND context = 'user' AND name <> 'transaction_timeout' \\gexec
             SELECT 'ALTER ROLE strict SET transaction_timeout = 1' FROM pg_settings WHERE name = 'transaction_timeout' \\gexec
             ALTER ROLE strict SET default_transaction_isolation = serializable;
             ALTER ROLE strict SET default_transaction_read_only = on;
             ALTER ROLE strict SET search_path = ''; ALTER ROLE strict SET client_min_messages = debug5",
        );
        let standby = primary.standby();
        for (server, way) in
            [(&primary, Way::Local), (&primary, Way::Remote), (&standby, Way::Local)]
        {
            let line = way.line(server, "-N -o @out").replace("-U postgres", "-U strict");
            let run =
                lab.run_with(&line, way.midway(|| sleep(Duration::from_millis(300)))).exits(0);
            assert_eq!(run.log, "", "{way:?}");
            lab.ok("verify out");
            lab.remove("out");
        }
    }
}

#[test]
fn wal_from_before_the_backup_does_not_count_against_its_slot() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let builder = without_summaries(&postgres).setting("max_slot_wal_keep_size", "4MB");
    let (lab, source) = (Lab::new(), builder.start());
    fill(&source);
    for way in Way::BOTH {
        source.sql(&SWITCH.repeat(12));
        lab.ok(&way.line(&source, "-N -o out"));
        lab.assert_restores(&source, "out");
        lab.remove("out");
    }
}

#[test]
fn a_generous_limit_does_not_delay_the_slot() {
    let Some(postgres) = Postgres::newest() else { return };
    let builder = Cluster::builder(&postgres).setting("max_slot_wal_keep_size", "10GB");
    let (lab, source) = (
        Lab::new(),
        builder.setting("log_statement", "all").setting("log_replication_commands", "on").start(),
    );
    for (way, [slot, start]) in Way::BOTH
        .into_iter()
        .zip([["pg_create_physical", "SELECT pg_backup_start"], ["CREATE_REPL", "BASE_BACKUP"]])
    {
        lab.ok(&way.line(&source, &format!("-N -o {way:?}")));
        let log = source.log();
        assert!(log.find(slot).unwrap() < log.find(start).unwrap(), "{log}");
        assert!(!log.contains("invalidat"), "{log}");
    }
}

#[test]
fn a_checkpoint_that_ends_the_slot_does_not_end_the_backup() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let builder = without_summaries(&postgres).setting("max_slot_wal_keep_size", "4MB");
    let (lab, source) = (Lab::new(), Arc::new(builder.start()));
    let busy = Arc::clone(&source);
    // The output is made between the slot and the checkpoint.
    let hook =
        once(|call| call.operation == Operation::Write, move || _ = busy.sql(&SWITCH.repeat(12)));
    lab.run_with(&Way::Local.line(&source, "-N -o @out"), hook).exits(0);
    assert!(source.log().contains("to release replication slot"), "the trap is not set");
    lab.assert_restores(&source, "out");
}

#[test]
fn a_database_whose_catalog_is_locked_is_not_entered() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) =
        (Lab::new(), Cluster::builder(&postgres).setting("max_prepared_transactions", 1).start());
    source.sql("CREATE DATABASE busy");
    source.sql_in("busy", "BEGIN; LOCK pg_class; PREPARE TRANSACTION 'lock'");
    lab.ok(&Way::Local.line(&source, "-N -o out"));
    assert_eq!(source.sql("SELECT count(*) FROM pg_locks l JOIN pg_stat_activity USING (pid) WHERE NOT granted AND backend_type <> 'autovacuum worker'"), "0");
}

#[test]
fn a_login_trigger_finds_its_table_and_waits_for_no_standby() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let builder = Cluster::builder(&postgres).setting("synchronous_standby_names", "away");
    let (lab, source) = (Lab::new(), builder.start());
    source.sql(
        "SET synchronous_commit = local; CREATE TABLE logins (name text);
         CREATE FUNCTION audit() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
           IF current_setting('application_name') = 'pbackup' THEN INSERT INTO logins VALUES (user); END IF; END $$;
         CREATE EVENT TRIGGER audit ON login EXECUTE FUNCTION audit()",
    );
    lab.ok(&Way::Local.line(&source, "-N -o out").replace("-d postgres", "-d connect_timeout=60"));
    assert_eq!(source.sql("SELECT count(*) > 1 FROM logins"), "t");
}

#[test]
fn a_slot_that_has_no_wal_to_release_does_not_count_as_idle() {
    let Some(postgres) = Postgres::newest_since(18) else { return };
    let builder = Cluster::builder(&postgres).setting("idle_replication_slot_timeout", "5s");
    let (lab, source) = (Lab::new(), Arc::new(builder.start()));
    let idle = Arc::clone(&source);
    let hook = Way::Local.midway(move || _ = idle.sql("SELECT pg_sleep(6); CHECKPOINT"));
    lab.run_with(&Way::Local.line(&source, "-N -o @out"), hook).exits(0);
    lab.assert_restores(&source, "out");
}

#[test]
fn a_slot_that_may_not_move_is_given_up_before_its_limit() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let builder = without_summaries(&postgres).setting("max_slot_wal_keep_size", "8MB");
    let builder =
        builder.setting("synchronous_standby_names", "*").setting("synchronous_commit", "local");
    let (lab, source) = (Lab::new(), Arc::new(builder.start()));
    let busy = Arc::clone(&source);
    // The files stand still while the server writes twice its limit.
    let hook = Way::Remote.midway(move || {
        let sender = busy.sql("SELECT pid FROM pg_stat_replication WHERE state = 'backup'");
        let (sender, busy) = (Pid::from_raw(sender.parse().unwrap()), Arc::clone(&busy));
        kill(sender, Signal::SIGSTOP).unwrap();
        thread::spawn(move || {
            for round in 0..16 {
                busy.sql(&format!("CREATE TABLE t{round} AS SELECT 1; {SWITCH}"));
                busy.wait_for("SELECT EXISTS (SELECT FROM pg_stat_replication WHERE sent_lsn >= pg_current_wal_flush_lsn())");
                if round == 6 {
                    busy.wait_for("SELECT NOT EXISTS (TABLE pg_replication_slots)");
                }
            }
            busy.sql("CHECKPOINT");
            kill(sender, Signal::SIGCONT).unwrap();
        });
    });
    lab.run_with(&Way::Remote.line(&source, "-N -o @out"), hook).exits(0);
    lab.assert_restores(&source, "out");
}

#[test]
fn a_backup_of_a_standby_outlasts_recovery_conflicts() {
    for postgres in [Postgres::all().into_iter().next(), Postgres::newest()].into_iter().flatten() {
        let builder = Cluster::builder(&postgres).setting("max_standby_streaming_delay", 0);
        let primary = builder.setting("autovacuum", "off").setting("wal_keep_size", "64MB").start();
        // The query that watches the WAL now holds its snapshot long enough to be hit.
        primary.sql(
            "CREATE TABLE t AS SELECT 0 AS n; SET allow_system_table_mods = on;
             ALTER FUNCTION pg_last_wal_replay_lsn RENAME TO replay_lsn;
             CREATE FUNCTION pg_catalog.pg_last_wal_replay_lsn() RETURNS pg_lsn LANGUAGE sql AS $$
               SELECT replay_lsn() FROM pg_sleep((current_setting('application_name') = 'pbackup')::int * 0.3) $$",
        );
        let (lab, standby) = (Lab::new(), primary.standby());
        let (line, servers) =
            (Way::Local.line(&standby, "-N -o @out"), Arc::new((primary, standby)));
        let busy = Arc::clone(&servers);
        let hook = Way::Local.midway(move || {
            let (primary, standby) = &*busy;
            let has_conflicts = (0..1000).any(|_| {
                primary.sql(&format!("UPDATE t SET n = n + 1; VACUUM t; {SWITCH}"));
                sleep(Duration::from_millis(50));
                standby.log().matches("STATEMENT:  SELECT pg_last_wal_replay_lsn(), ").count() >= 3
            });
            assert!(has_conflicts, "the trap is not set");
            // A conflict may cancel this wait too.
            let replayed = format!(
                "SELECT replay_lsn() >= '{}'",
                primary.sql("SELECT pg_current_wal_flush_lsn()")
            );
            assert!((0..3000).any(|_| standby.try_sql(&replayed).is_ok_and(|it| it == "t")));
        });
        lab.run_with(&line, hook).exits(0);
        lab.ok("restore out -N -o copy");
        let copy = Cluster::start_on(&postgres, lab.path("copy"));
        assert_eq!(copy.sql("SELECT count(*) FROM t"), "1");
        servers.1.wait_for("SELECT NOT EXISTS (TABLE pg_replication_slots)");
    }
}

#[test]
fn a_pooler_is_passed_by_and_keeps_no_slot() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    let (root, socket, port) = (lab.path(""), source.socket_dir().display(), source.port());
    let root = root.display();
    fs::write(lab.path("users"), "\"postgres\" \"\"\n").unwrap();
    let settings = format!(
        "[databases]\nalias = host={socket} port={port} dbname=postgres\n[pgbouncer]\nlisten_addr =\nunix_socket_dir = {root}\n\
         listen_port = 6432\nauth_type = trust\nauth_file = {root}/users\n"
    );
    fs::write(lab.path("pgbouncer.ini"), settings).unwrap();
    give_to_server_user(lab.path(""));
    if as_server_user("pgbouncer").arg("-V").output().ok().is_none_or(|it| !it.status.success()) {
        return skip("needs pgbouncer; tests/run installs it");
    }
    let mut pooler = as_server_user("pgbouncer")
        .arg(lab.path("pgbouncer.ini"))
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    while !lab.has(".s.PGSQL.6432") && pooler.try_wait().unwrap().is_none() {
        sleep(Duration::from_millis(10));
    }
    let run = lab.run(&format!(
        "take {} -h {root} -p 6432 -d alias -U postgres -N -o out",
        source.data_dir().display()
    ));
    let slots = source.sql("SELECT count(*) FROM pg_replication_slots");
    pooler.kill().and_then(|()| pooler.wait()).unwrap();
    run.exits(0).says("is a connection pooler");
    assert_eq!(slots, "0");
    lab.assert_restores(&source, "out");
}

#[test]
fn labels_and_paths_need_not_fit_the_encoding() {
    let Some(postgres) = Postgres::newest() else { return };
    for encoding in ["LATIN1", "EUC_JP", "SQL_ASCII"] {
        let (lab, source) =
            (Lab::new(), Cluster::builder(&postgres).initdb_arg(format!("-E{encoding}")).start());
        // These bytes are text in all of them, and not in UTF-8.
        fs::create_dir(lab.path(OsStr::from_bytes(b"\xa4\xa2"))).unwrap();
        give_to_server_user(lab.path(""));
        source.sql(&format!(
            "CREATE TABLESPACE s LOCATION E'{}\\xa4\\xa2'; CREATE TABLE t TABLESPACE s AS SELECT 1 AS n",
            lab.path("").display()
        ));
        for way in Way::BOTH {
            assert_eq!(lab.json(&way.line(&source, "-N -o out -l März€😀"))["label"], "März€😀");
            lab.ok("restore out -N -o copy --tablespace-dir @spaces");
            assert!(
                fs::read_to_string(lab.path("copy/backup_label"))
                    .unwrap()
                    .contains("LABEL: März€😀\n")
            );
            assert_eq!(Cluster::start_on(&postgres, lab.path("copy")).sql("TABLE t"), "1");
            lab.remove("out copy spaces");
        }
    }
}

#[test]
fn an_emptied_tablespace_is_an_error_only_if_it_held_tables() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    lab.tablespace(&source, "temporary");
    lab.tablespace(&source, "needed");
    source.sql("CREATE DATABASE app");
    source.sql_in("app", "CREATE TABLE t TABLESPACE needed AS SELECT 1 AS n; CHECKPOINT");
    lab.remove("temporary");
    for way in Way::BOTH {
        lab.ok(&way.line(&source, "-N -o out")).says("mkdir -p");
        lab.ok("restore out -N -o copy --tablespace-dir @spaces");
        assert_eq!(Cluster::start_on(&postgres, lab.path("copy")).contents(), source.contents());
        lab.remove("out copy spaces");
    }
    fs::rename(lab.path("needed"), lab.path("unmounted")).unwrap();
    for way in Way::BOTH {
        lab.run(&way.line(&source, "-N -o out")).fails("although it holds tables");
    }
}

#[test]
fn a_backup_has_the_names_of_all_that_its_role_may_enter() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    source.sql(
        "CREATE ROLE keeper LOGIN REPLICATION; GRANT EXECUTE ON FUNCTION pg_backup_start, pg_backup_stop TO keeper;
         CREATE DATABASE shop; CREATE DATABASE closed; REVOKE CONNECT ON DATABASE closed FROM PUBLIC;
         REVOKE SELECT ON pg_locks FROM PUBLIC",
    );
    source.sql_in(
        "shop",
        "CREATE SCHEMA sales; CREATE TABLE sales.\"or\tders\" (n int); TRUNCATE sales.\"or\tders\"",
    );
    let oid = |name| source.sql(&format!("SELECT oid FROM pg_database WHERE datname = '{name}'"));
    let numbers = source.sql_in("shop", "SELECT format(E'%s\\tr\\t0\\t%s', oid, relfilenode) FROM pg_class WHERE relname LIKE 'or_ders'");
    for way in Way::BOTH {
        let run =
            lab.ok(&way.line(&source, "-N -F plain -o out").replace("-U postgres", "-U keeper"));
        assert_eq!(run.log, "");
        let names =
            |file: &str| fs::read_to_string(lab.path("out/pg_wal/pbackup/names").join(file)).ok();
        assert!(
            names("databases")
                .unwrap()
                .contains(&format!("{}\t1663\tUTF8\tclosed\n", oid("closed")))
        );
        assert!(names("tablespaces").unwrap().contains("1664\tpg_global\n"));
        let relations = names(&format!("relations-{}", oid("shop"))).unwrap();
        assert!(relations.contains(&format!("{numbers}\t0\tsales\tor\\tders\n")), "{relations}");
        assert_eq!(names(&format!("relations-{}", oid("closed"))), None);
        lab.remove("out");
    }

    let has_names = |flags: &str| {
        lab.ok(&Way::Local.line(&source, &format!("-N -Z none -o out {flags}")));
        let files =
            fs::read_dir(lab.path("out")).unwrap().map(|it| fs::read(it.unwrap().path()).unwrap());
        let found = files
            .collect::<Vec<_>>()
            .iter()
            .any(|bytes| bytes.windows(10).any(|it| it == b"\tsales\tor\\"));
        lab.remove("out");
        found
    };
    assert!(has_names("") && !has_names(&format!("--encrypt-to {}", lab.key("key"))));
}

#[test]
fn a_big_endian_cluster_is_refused_as_that() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    source.stop();
    let path = source.data_dir().join("global/pg_control");
    let mut control = fs::read(&path).unwrap();
    control.chunks_mut(4).for_each(<[u8]>::reverse);
    fs::write(path, control).unwrap();
    let run = lab.run(&format!("take {} -o out", source.data_dir().display())).fails("big-endian");
    assert!(!run.log.contains("damaged"), "{run:?}");
}
