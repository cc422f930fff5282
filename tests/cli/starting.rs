//! If `restore` exits with 0, the server starts, stops where it was told to, and can archive.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;

use testkit::{Cluster, Postgres, is_root};

use crate::support::{Lab, Runner, Site};

fn site() -> Option<Site> {
    Some(Site::new(&Postgres::newest()?))
}

#[test]
fn a_server_that_cannot_pause_is_not_promoted() {
    let Some(site) = site() else { return };
    let source = &site.source;
    source.sql("CREATE TABLE u (i int)");
    let mut session =
        source.client("psql").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let statements = format!("BEGIN; {}\n", "SAVEPOINT s; INSERT INTO u VALUES (1);".repeat(70));
    session.stdin.as_ref().unwrap().write_all(statements.as_bytes()).unwrap();
    session.stdin.as_ref().unwrap().write_all(b"SET application_name = open;\n").unwrap();
    source.wait_for("SELECT count(*) = 1 FROM pg_stat_activity WHERE application_name = 'open'");
    site.take(source, "");
    Site::commit(source, "early");
    let early = Site::now(source);
    session.wait().unwrap();
    source.wait_for("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'open'");
    source.sql("CHECKPOINT");
    Site::commit(source, "late");
    let late = Site::now(source);
    site.note(source, "last");

    let line = format!("restore latest -N -o stops --standby --target-time {early}");
    site.run(&line).exits(3).says("[cannot-pause]");
    let settings = fs::read_to_string(site.lab.path("stops/postgresql.auto.conf")).unwrap();
    assert!(settings.contains("recovery_target_action = 'shutdown'"), "{settings}");
    let paused = site.restore(&format!("latest --standby --target-time {late}"));
    paused.wait_for("SELECT pg_get_wal_replay_pause_state() = 'paused'");
    assert_eq!(Site::notes(&paused), "early late");
}

#[test]
fn a_server_waits_at_the_end_of_a_backup_that_no_record_follows() {
    let Some(site) = site() else { return };
    Site::commit(&site.source, "kept");
    let standby = site.source.standby();
    site.source.stop();
    for server in [&standby, &site.source] {
        let id = site.take(server, "");
        for role in ["--standby", "--replace --target-action pause"] {
            let waiting =
                site.restore(&format!("{id} --target-immediate --archive-mode off {role}"));
            assert_eq!(waiting.sql("SELECT pg_is_in_recovery()"), "t");
            waiting.promote();
            assert_eq!(Site::notes(&waiting), "kept");
        }
    }
}

#[test]
fn recovery_fails_if_its_wal_has_expired_since_the_restore() {
    let Some(site) = site() else { return };
    site.take(&site.source, "");
    site.note(&site.source, "planned");
    site.ok("restore latest -N -o late");
    site.take(&site.source, "");
    site.ok("expire --keep-full 1 --ignore-recoveries");
    let log = Cluster::try_start_on(site.source.postgres(), site.lab.path("late")).unwrap_err();
    assert!(log.contains("perhaps expired") && !log.contains("selected new timeline"), "{log}");
}

/// Commits a row. The vacuum looks like the start of a DROP DATABASE, so `restore` reads on.
fn time_before_damage(site: &Site) -> String {
    site.source.sql("VACUUM FREEZE");
    Site::commit(&site.source, "wanted");
    let time = Site::now(&site.source);
    let names = ["one", "two", "three"].map(|note| site.note(&site.source, note));
    site.stored(&names[2]).iter().for_each(|copy| crate::support::flip(copy, 20));
    time
}

#[test]
fn replay_gets_room_for_its_replication_origins() {
    for postgres in Postgres::all() {
        let site = Site::new(&postgres);
        site.take(&site.source, "");
        let names = ["max_replication_slots", "max_active_replication_origins"];
        site.source.set(names[usize::from(postgres.major() >= 18)], 20);
        site.source.restart();
        for n in 1..=11 {
            site.source.sql(&format!(
                "SELECT pg_replication_origin_create('o{n}');
                 SELECT pg_replication_origin_session_setup('o{n}');
                 INSERT INTO log (note) VALUES ('x')"
            ));
        }
        site.switch(&site.source);
        assert_eq!(site.restore("latest").sql("SELECT count(*) FROM log"), "11");
        let copy = site.restore(&format!("latest --target-time {}", time_before_damage(&site)));
        assert_eq!(copy.sql("SELECT count(*) FROM log"), "12");
    }
}

#[test]
fn a_change_of_wal_level_that_waits_for_a_restart_does_no_harm() {
    let Some(site) = site() else { return };
    let source = &site.source;
    Site::commit(source, "kept");
    let minimal = [("wal_level", "minimal"), ("max_wal_senders", "0"), ("archive_mode", "off")];
    minimal.iter().for_each(|(name, value)| source.set(name, value));
    if source.postgres().major() >= 17 {
        source.set("summarize_wal", "off");
    }
    site.take(source, "");
    assert_eq!(Site::notes(&site.restore("latest")), "kept");

    source.restart();
    source.stop();
    source.set("wal_level", "replica");
    let id = site.take(source, "");
    assert_eq!(Site::notes(&site.restore(&format!("{id} --target-immediate"))), "kept");
}

#[test]
fn a_stopped_cluster_keeps_its_prepared_transactions_and_unlogged_sequences() {
    let Some(site) = site() else { return };
    let source = &site.source;
    source.sql("ALTER SYSTEM SET max_prepared_transactions = 2");
    source.restart();
    source.sql(
        "CREATE UNLOGGED SEQUENCE s; SELECT nextval('s'); ALTER SYSTEM RESET max_prepared_transactions;
         BEGIN; INSERT INTO log (note) VALUES ('prepared'); PREPARE TRANSACTION 'p'",
    );
    source.stop();
    site.take(source, "");
    let copy = site.restore("latest");
    assert_eq!(copy.sql("COMMIT PREPARED 'p'; SELECT nextval('s'), note FROM log"), "2|prepared");
}

#[test]
fn a_copy_does_without_the_addresses_links_and_modes_that_it_could_not_start_with() {
    let Some(site) = site() else { return };
    let source = &site.source;
    fs::create_dir(site.lab.path("logs")).unwrap();
    symlink(site.lab.path("logs"), source.data_dir().join("logs")).unwrap();
    // That address is reserved for examples, so no host has it.
    for (name, value) in [
        ("listen_addresses", "192.0.2.1"),
        ("logging_collector", "on"),
        ("log_directory", "logs/pg"),
    ] {
        source.set(name, value);
    }
    site.take(source, "");
    site.run("restore latest -n -o x --standby").exits(3).says("192.0.2.1");
    site.ok("restore latest -N -o copy");
    fs::set_permissions(site.lab.path("copy"), fs::Permissions::from_mode(0o755)).unwrap();
    site.ok("restore latest -N -o copy --delta");
    assert_eq!(site.lab.mode("copy"), 0o700);
    let setting = "SELECT setting FROM pg_file_settings WHERE name = 'listen_addresses' ORDER BY seqno DESC LIMIT 1";
    assert_eq!(site.start("copy").sql(&format!("{setting}; SHOW log_directory")), "localhost\nlog");
}

#[test]
fn a_restore_says_what_its_server_could_not_fetch_or_archive() {
    let Some(site) = site() else { return };
    let id = site.take(&site.source, "-X none");
    site.note(&site.source, "kept");
    site.run(&format!("restore @a/pg/backups/{id} -n -o x")).exits(3).says("[no-wal]");
    site.ok("init far");
    site.ok("copy --to far");
    site.source.stop();
    site.ok("restore latest --repo @far -n -o x --replace");
    site.lab.remove("a b");
    site.run("restore latest --repo @far -n -o x --replace").exits(3).says("which this host lacks");
}

#[test]
fn root_is_told_of_a_key_that_the_server_cannot_read() {
    let Some(site) = site().filter(|_| is_root()) else { return };
    site.lab.key("key");
    site.take(&site.source, "");
    let restore = || {
        let mut command = std::process::Command::new(site.program());
        command.args(site.lab.words("restore latest --repo @a/pg -n -o @x --identity @key"));
        crate::support::Run::of("restore", command.output().unwrap())
    };
    restore().exits(0);
    std::os::unix::fs::chown(site.lab.path("key"), Some(0), Some(0)).unwrap();
    restore().exits(3).says("cannot reach");
}

#[test]
fn a_long_setting_of_the_source_is_back_after_recovery() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    let command = format!("false {}", "x".repeat(900));
    source.sql(&format!("ALTER SYSTEM SET restore_command = '{command}'"));
    lab.take(&source, "-N -o backup");
    lab.ok("restore backup -N -o heir --replace");
    let heir = Cluster::start_on(&postgres, lab.path("heir"));
    assert_eq!(
        heir.sql("SELECT setting FROM pg_file_settings WHERE name = 'restore_command'"),
        command
    );
}

#[test]
fn a_backup_without_wal_recovers_where_its_timeline_was_left_at_its_very_end() {
    let Some(site) = site() else { return };
    Site::commit(&site.source, "kept");
    site.take(&site.source, "-X none");
    site.source.stop();
    let heir = site.restore("latest --target-immediate --replace");
    Site::wait_for_archiver(&heir);
    assert_eq!(Site::notes(&site.restore("latest --target-immediate")), "kept");
}

#[test]
fn damage_after_the_target_does_no_harm() {
    let Some(site) = site() else { return };
    site.take(&site.source, "");
    let time = time_before_damage(&site);
    Site::commit(&site.source, "four");
    let last = site.source.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
    let partial = format!("{last}.partial");
    site.lab.copy(site.source.data_dir().join("pg_wal").join(last), &partial);
    site.ok(&format!("wal-push @{partial}"));
    site.stored(&partial).iter().for_each(|copy| crate::support::flip(copy, 20));
    assert_eq!(Site::notes(&site.restore(&format!("latest --target-time {time}"))), "wanted");
}
