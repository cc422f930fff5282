//! Files and databases that change their shape while they are read, or between two backups.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use blockio::{Call, Operation};
use testkit::{Cluster, Postgres, run};

use crate::reporting::start_until;
use crate::support::{Lab, Run, Runner, Site, Way, file_of, fill, once, touch};

#[test]
fn a_file_that_is_replaced_by_a_longer_one_is_stored_whole() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Arc::new(Cluster::new(&postgres)));
    let notes = source.data_dir().join("notes");
    fs::write(&notes, "short").unwrap();
    let busy = Arc::clone(&source);
    // All is listed by now, and only PG_VERSION sorts before `base`.
    let hook = Way::Local.midway(move || {
        busy.sql(
            "ALTER SYSTEM SET work_mem = '128MB'; SELECT pg_replication_origin_create('o');
             SELECT pg_replication_origin_advance('o', '1/0'); CHECKPOINT",
        );
        fs::write(notes.with_extension("new"), "long".repeat(1 << 20)).unwrap();
        fs::rename(notes.with_extension("new"), &notes).unwrap();
    });
    lab.run_with(&Way::Local.line(&source, "-N -o @out"), hook).exits(0);
    let copy = lab.assert_restores(&source, "out");
    assert_eq!(
        copy.sql("SHOW work_mem; SELECT remote_lsn FROM pg_replication_origin_status"),
        "128MB\n1/0"
    );
    assert_eq!(fs::read(copy.data_dir().join("notes")).unwrap().len(), 4 << 20);
}

#[test]
fn a_database_that_replay_would_copy_wrongly_fails_the_backup() {
    for postgres in [Postgres::all().remove(0), Postgres::all().pop().unwrap()] {
        let (lab, source) = (Lab::new(), Arc::new(Cluster::new(&postgres)));
        lab.tablespace(&source, "space");
        source.sql("CREATE DATABASE app");
        source.sql_in("app", "CREATE TABLE t AS SELECT 1 AS n");
        let during = |way: Way, statements: String| {
            let busy = Arc::clone(&source);
            let hook = way.midway(move || _ = busy.sql(&statements));
            lab.run_with(&way.line(&source, "-N -o @out"), hook)
        };
        // A server that waits for its client to read would hold this statement up.
        during(Way::Local, "ALTER DATABASE app SET TABLESPACE space".into())
            .fails("moved to another tablespace");
        for way in Way::BOTH {
            let copy = |name| {
                format!(
                    "CREATE DATABASE {name}_{way:?} TEMPLATE app STRATEGY file_copy;\n\\c app\n"
                )
            };
            during(way, copy("spoilt") + "INSERT INTO t VALUES (2)").fails("file_copy");
            assert!(!lab.has("out"));
            during(way, copy("sound") + "TABLE t").exits(0);
            lab.ok("restore out -N -o copy --tablespace-dir @spaces");
            assert_eq!(
                Cluster::start_on(&postgres, lab.path("copy")).contents(),
                source.contents()
            );
            lab.remove("out copy spaces");
        }
    }
}

#[test]
fn a_read_that_marks_a_template_all_visible_changes_it() {
    for postgres in Postgres::all().into_iter().filter(|it| it.major() >= 19) {
        let (lab, source) = (
            Lab::new(),
            Arc::new(Cluster::builder(&postgres).setting("autovacuum", "off").start()),
        );
        source.sql("CREATE DATABASE app");
        source.sql_in("app", "CREATE TABLE t AS SELECT generate_series(1, 20000) AS n");
        let busy = Arc::clone(&source);
        let hook = Way::Local.midway(move || {
            busy.sql("CREATE DATABASE copy TEMPLATE app STRATEGY file_copy");
            busy.sql_in("app", "SELECT count(*) FROM t");
        });
        lab.run_with(&Way::Local.line(&source, "-N -o @out"), hook).fails("file_copy");
    }
}

#[test]
fn a_move_is_noticed_in_a_remote_backup_without_wal() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) =
        (Lab::new(), Cluster::builder(&postgres).setting("archive_mode", "on").start());
    lab.tablespace(&source, "space");
    source.sql("CREATE DATABASE app");
    // It cannot end before the server has an archive_command.
    let take = start_until(&lab, &Way::Remote.line(&source, "-N -X none -o out"), "out");
    source.sql("ALTER DATABASE app SET TABLESPACE space");
    source.set("archive_command", "true");
    source.reload();
    Run::of("take", take.wait_with_output().unwrap()).fails("moved to another tablespace");
}

#[test]
fn a_remote_incremental_has_none_of_the_servers_defects() {
    const CHECKS: &str = "SELECT count(*) FROM pg_check_visible('t'); SET enable_seqscan = off; SELECT count(id) FROM t WHERE id > 0";
    for postgres in Postgres::since(17) {
        let builder = Cluster::builder(&postgres).checksums(false).setting("autovacuum", "off");
        let (lab, source) = (Lab::new(), builder.setting("shared_buffers", "128MB").start());
        fill(&source);
        source.sql("CREATE EXTENSION pg_visibility; CREATE TABLE still AS TABLE t; VACUUM FREEZE");
        lab.ok(&Way::Remote.line(&source, "-N -F plain -o 0"));
        let regrow = |from: u32| {
            format!(
                "COPY t FROM PROGRAM 'seq -f %0300g {from} {} | sed \"s/.*/&,0,&/\"' (FORMAT csv)",
                from + 1900
            )
        };
        let steps = [
            "DELETE FROM t WHERE id % 400 = 0".into(),
            // The first truncation is in no summary before the backup's checkpoint. The second is.
            format!("DELETE FROM t WHERE id > 30000; VACUUM t; {}", regrow(100_000)),
            format!(
                "DELETE FROM t WHERE id > 20000; VACUUM t; CHECKPOINT; {}; CHECKPOINT",
                regrow(200_000)
            ),
        ];
        for (parent, statements) in steps.iter().enumerate() {
            source.sql(statements);
            let name = (parent + 1).to_string();
            assert_eq!(
                lab.ok(&Way::Remote.line(&source, &format!("-N -F plain -i {parent} -o {name}")))
                    .log,
                ""
            );
            assert!(
                !lab.has(format!("{name}/{}", file_of(&source, "still"))),
                "it is not incremental"
            );
            assert_eq!(
                lab.assert_restores(&source, &name).sql(CHECKS),
                source.sql(CHECKS),
                "{statements}"
            );
        }
    }
}

#[test]
fn a_role_without_sql_gets_the_servers_incremental_with_a_notice() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    source.sql("CREATE ROLE keeper LOGIN REPLICATION");
    fs::write(
        source.data_dir().join("pg_hba.conf"),
        "local all postgres trust\nlocal replication keeper trust\n",
    )
    .unwrap();
    source.reload();
    let take =
        |flags| lab.ok(&Way::Remote.line(&source, flags).replace("-U postgres", "-U keeper"));
    assert_eq!(take("-N -o full").log, "");
    touch(&source);
    take("-N -i full -o next").says("Incremental backup").says("cannot check the server's choice");
    lab.assert_restores(&source, "next");
}

#[test]
fn summaries_that_cannot_be_read_cost_only_room() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    source.sql(
        "SET allow_system_table_mods = on; ALTER FUNCTION pg_wal_summary_contents RENAME TO gone",
    );
    lab.ok(&Way::Remote.line(&source, "-N -o full"));
    touch(&source);
    lab.ok(&Way::Remote.line(&source, "-N -F plain -i full -o next")).says("every table whole");
    assert!(lab.has(format!("next/{}", file_of(&source, "t"))));
    lab.assert_restores(&source, "next");
}

#[test]
fn a_login_that_is_refused_for_a_while_costs_only_room() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    lab.ok(&Way::Remote.line(&source, "-N -o full"));
    touch(&source);
    source.sql(
        "CREATE SEQUENCE logins;
         CREATE FUNCTION crowd() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
           IF current_setting('application_name') = 'pbackup' AND nextval('logins') > 10
           THEN RAISE too_many_connections; END IF; END $$;
         CREATE EVENT TRIGGER crowd ON login EXECUTE FUNCTION crowd()",
    );
    for admitted in [0, 2] {
        source.sql(&format!("SELECT setval('logins', 10 - {admitted})"));
        let flags = format!("-N -F plain -i full -o next{admitted}");
        lab.ok(&Way::Remote.line(&source, &flags)).says("every table whole");
        assert!(lab.has(format!("next{admitted}/{}", file_of(&source, "t"))));
    }
}

#[test]
fn where_the_server_has_no_right_incremental_latest_gives_a_full_backup() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let (lab, source) = (Lab::new(), Cluster::builder(&postgres).checksums(false).start());
    fill(&source);
    lab.ok("init repo");
    let take = |server, flags: &str| {
        lab.run(&Way::Remote.line(server, &format!("-N --repo repo {flags}")))
    };
    let first = take(&source, "--json").exits(0).json()["id"].as_str().unwrap().to_owned();
    source.stop();
    run(Command::new(postgres.bindir().join("pg_checksums")).arg("-eN").arg(source.data_dir()));
    source.start();
    take(&source, &format!("-i {first}")).fails("data checksums were turned on");
    take(&source, "-i latest").exits(0).says("Full backup");
    lab.assert_restores(&source, "latest --repo repo");

    // A quiet standby begins both at one restartpoint, and refuses only after it has begun.
    let standby = source.standby();
    touch(&source);
    standby.wait_for_replay(&source);
    take(&standby, "").exits(0);
    take(&standby, "-i latest").exits(0).says("Full backup");
}

#[test]
fn a_clones_backup_is_no_parent_for_the_server() {
    let Some(postgres) = Postgres::newest_since(17) else { return };
    let site = Site::without_repository(&postgres);
    let (lab, source) = (&site.lab, &site.source);
    source.set("archive_mode", "off");
    source.stop();
    lab.copy(source.data_dir(), "clone");
    source.start();
    let clone = site.start("clone");
    Site::commit(&clone, "clone");
    lab.ok(&Way::Remote.line(&clone, "-N -o parent"));
    source.sql(&"INSERT INTO log (note) VALUES ('source'); SELECT pg_switch_wal();".repeat(5));
    lab.run(&Way::Remote.line(source, "-N -i parent -o child")).fails("a backup of a clone");
}

#[test]
fn a_database_that_vanishes_under_the_session_for_its_names_costs_nothing() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Arc::new(Cluster::new(&postgres)));
    source.sql("CREATE DATABASE doomed");
    let busy = Arc::clone(&source);
    let is_listing =
        |call: &Call<'_>| call.operation == Operation::List && call.path.ends_with("base");
    let hook = once(is_listing, move || _ = busy.sql("DROP DATABASE doomed (FORCE)"));
    assert_eq!(lab.run_with(&Way::Local.line(&source, "-N -o @out"), hook).exits(0).log, "");
    lab.assert_restores(&source, "out");
}
