//! Recoveries, failovers, rehearsals and clones: which data `latest` is, and what `expire` keeps.

use testkit::{Cluster, Postgres};

use crate::support::{Lab, Runner, Site};

/// A site with one backup.
fn production() -> Option<Site> {
    let site = Site::new(&Postgres::newest()?);
    site.take(&site.source, "");
    Some(site)
}

fn states(site: &Site) -> Vec<String> {
    let listed = site.json("list");
    let branches = listed["branches"].as_array().unwrap().iter();
    branches.map(|it| format!("{} {}", it["timeline"], it["state"].as_str().unwrap())).collect()
}

#[test]
fn wal_that_a_recovery_abandoned_is_not_replayed_before_the_new_timeline_has_a_segment() {
    let Some(site) = production() else { return };
    let source = &site.source;
    Site::commit(source, "good");
    source.sql("SELECT pg_create_restore_point('good'); DELETE FROM log");
    site.note(source, "abandoned");
    site.note(source, "abandoned");
    source.stop();
    site.ok(&Site::over(source, "latest --target-name good --replace"));
    source.start();
    Site::wait_for_archiver(source);

    assert_eq!(Site::notes(&site.restore("latest")), "good");
    assert_eq!(states(&site), ["1 ended", "2 live"]);
    site.ok("check");
}

#[test]
fn the_commits_of_a_partial_segment_are_replayed() {
    for postgres in Postgres::all() {
        let site = Site::new(&postgres);
        site.take(&site.source, "");
        let standby = site.source.standby();
        site.note(&site.source, "whole");
        Site::commit(&site.source, "partial");
        standby.wait_for_replay(&site.source);
        site.source.crash();
        standby.promote();
        standby.wait_for(
            "SELECT count(*) = 1 FROM pg_ls_archive_statusdir() WHERE name LIKE '%.partial.done'",
        );
        standby.crash();
        assert_eq!(Site::notes(&site.restore("latest")), "whole partial");
    }
}

#[test]
fn a_rehearsal_never_stands_in_for_production_and_can_be_given_up() {
    let Some(site) = production() else { return };
    site.note(&site.source, "monday");
    let trial = site.restore("latest --standby");
    trial.wait_for("SELECT count(*) = 1 FROM log");
    trial.promote();
    site.note(&trial, "rehearsed");
    drop(trial);
    for day in ["tuesday", "wednesday"] {
        Site::commit(&site.source, day);
        site.run(&Lab::take_line(&site.source, ""));
        site.switch(&site.source);
    }
    let rows = "monday tuesday wednesday";

    assert_eq!(states(&site), ["1 live", "2 live"]);
    site.run("check").exits(1).says("expire --timeline");
    site.run("restore latest -o x").fails("--target-timeline 1").says("--target-timeline 2");
    assert!(!site.lab.has("x"));
    site.run("expire --keep-full 1");
    assert_eq!(Site::notes(&site.restore("latest --target-timeline 1")), rows);
    assert_eq!(Site::notes(&site.restore("latest --target-timeline 2")), "monday rehearsed");

    site.run("expire --timeline 2").exits(3).says("recovery_target_timeline");
    assert_eq!(states(&site), ["1 live", "2 given-up"]);
    site.ok("check");
    assert_eq!(Site::notes(&site.restore("latest")), rows);
    site.run("expire --timeline 1").fails("cannot be given up");

    site.run("restore latest --standby -N -o standby").exits(3);
    let standby = site.start("standby");
    site.note(&site.source, "thursday");
    standby.wait_for("SELECT count(*) = 4 FROM log");
    standby.promote();
    assert_eq!(Site::timeline(&standby), "3");
}

#[test]
fn the_backup_of_a_staging_clone_is_neither_latest_nor_a_parent() {
    let Some(site) = production() else { return };
    site.note(&site.source, "shared");
    let staging = site.restore("latest");
    Site::commit(&staging, "staging");
    let taken = site.run(&Lab::take_line(&staging, "-i latest --json")).exits(3).json();
    assert_eq!(taken["warning_codes"], serde_json::json!(["not-archiving"]));
    let clone = taken["id"].as_str().unwrap();
    site.run("wal-get 00000002.history got").exits(1);

    Site::commit(&site.source, "production");
    let next = site.run(&Lab::take_line(&site.source, "-i latest --json")).json();
    site.switch(&site.source);
    let listed = site.json("list");
    let backups = listed["backups"].as_array().unwrap();
    let parent = &backups.iter().find(|it| it["id"] == next["id"]).unwrap()["parent_id"];
    assert_eq!(parent, &backups[0]["id"]);

    site.run("restore latest -o x").fails("Choose one");
    assert_eq!(Site::notes(&site.restore("latest --target-timeline 1")), "shared production");
    for _ in 0..2 {
        site.ok(&format!("expire --timeline {clone}"));
    }
    assert_eq!(Site::notes(&site.restore("latest")), "shared production");
    site.ok("check");
}

#[test]
fn two_recoveries_that_both_become_timeline_2_are_told_apart() {
    let Some(site) = production() else { return };
    let source = &site.source;
    Site::commit(source, "one");
    let first = Site::now(source);
    Site::commit(source, "two");
    let second = Site::now(source);
    source.sql("DELETE FROM log");
    site.switch(source);
    source.stop();

    let copy = site.restore(&format!("latest --target-time {first}"));
    Site::commit(&copy, "discarded");
    site.run(&Lab::take_line(&copy, "")).exits(3);
    copy.stop();
    let heir =
        site.restore(&format!("latest --target-time {second} --target-timeline 1 --replace"));
    assert_eq!(Site::timeline(&heir), "2");
    site.note(&heir, "three");
    site.note(&heir, "four");
    site.ok("expire --keep-full 1");
    assert_eq!(Site::notes(&site.restore("latest")), "one two three four");

    // The first one comes back, and is told to archive.
    copy.start();
    copy.sql("ALTER SYSTEM RESET archive_mode");
    for _ in 0..6 {
        copy.sql("SELECT pg_current_xact_id(); SELECT pg_switch_wal()");
    }
    copy.restart();
    copy.sql("SELECT pg_current_xact_id(); SELECT pg_switch_wal()");
    copy.wait_for("SELECT failed_count > 0 FROM pg_stat_archiver");
    assert!(copy.log().contains("does not fit the archive"), "{}", copy.log());
    assert_eq!(Site::notes(&site.restore("latest")), "one two three four");
}

#[test]
fn a_copy_that_becomes_production_is_objected_to_until_it_archives() {
    let Some(site) = production() else { return };
    let source = &site.source;
    site.note(source, "before");
    source.stop();
    let said = site.ok(&Site::over(source, "latest"));
    let last = said.out.lines().last().unwrap();
    assert!(last.contains("does not archive") && last.contains("--replace"), "{said:?}");
    source.start();
    Site::commit(source, "unarchived");
    site.run(&Lab::take_line(source, "")).exits(3).says("archive_mode");
    site.run("check").exits(1);

    source.sql("ALTER SYSTEM RESET archive_mode");
    source.restart();
    site.take(source, "");
    site.note(source, "after");
    site.ok("wal-get 00000002.history got");
    site.run("check").exits(1).says("a gap at");
    site.ok("expire --keep-full 1");
    site.ok("check");
    let next = site.restore("latest");
    assert_eq!([Site::notes(&next), Site::timeline(&next)], ["before unarchived after", "3"]);
}

#[test]
fn a_standby_that_stopped_replaying_has_the_older_backup() {
    let Some(site) = production() else { return };
    let standby = site.source.standby();
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state() = 'paused'");
    site.note(&site.source, "fresh");
    let fresh = site.take(&site.source, "");
    site.run(&Lab::take_line(&standby, ""));
    assert_eq!(site.ids().len(), 3);
    site.ok("expire --keep-full 1");
    assert_eq!(site.ids(), [fresh]);
}

#[test]
fn the_backup_of_a_stopped_cluster_replaces_it_on_a_new_timeline() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let source = &site.source;
    Site::commit(source, "kept");
    source.stop();
    site.take(source, "");
    source.start();
    site.note(source, "abandoned");
    site.note(source, "abandoned");
    source.stop();
    site.ok(&Site::over(source, "latest --target-immediate --replace"));
    source.start();
    assert_eq!([Site::notes(source), Site::timeline(source)], ["kept", "2"]);
    site.note(source, "later");
    assert_eq!(Site::notes(&site.restore("latest")), "kept later");
}

#[test]
fn latest_with_a_name_or_an_xid_is_the_newest_backup_before_it() {
    let Some(site) = production() else { return };
    let source = &site.source;
    Site::commit(source, "one");
    let middle = site.take(source, "");
    source.sql("SELECT pg_create_restore_point('point')");
    let xid = source.sql("INSERT INTO log (note) VALUES ('two') RETURNING pg_current_xact_id()");
    Site::commit(source, "three");
    site.take(source, "");
    site.note(source, "four");
    for (target, rows) in [("name point".into(), "one"), (format!("xid {xid}"), "one two")] {
        assert_eq!(site.json(&format!("restore latest -n -o x --target-{target}"))["id"], *middle);
        assert_eq!(Site::notes(&site.restore(&format!("latest --target-{target}"))), rows);
    }
    site.run("restore latest -o x --target-name other").fails("does not reach");
}

#[test]
fn a_target_just_before_a_drop_database_leaves_it_usable() {
    for postgres in Postgres::all() {
        let site = Site::new(&postgres);
        let source = &site.source;
        site.take(source, "");
        source.sql("CREATE DATABASE shop");
        let xid = source.sql_in(
            "shop",
            "BEGIN; CREATE TABLE t AS SELECT 1; SELECT pg_current_xact_id(); COMMIT",
        );
        let time = Site::now(source);
        source.sql("DROP DATABASE shop");
        site.switch(source);
        let rows = |copy: Cluster| copy.sql_in("shop", "TABLE t");
        assert_eq!(rows(site.restore(&format!("latest --target-time {time}"))), "1");
        let drop = xid.parse::<u32>().unwrap() + 1;
        let before = format!("latest --target-xid {drop} --set recovery_target_inclusive=off");
        assert_eq!(rows(site.restore(&before)), "1");
    }
}

#[test]
fn a_segment_that_cannot_be_read_ends_no_timeline() {
    let Some(site) = production() else { return };
    let trial = site.source.standby();
    trial.promote();
    site.note(&trial, "rehearsed");
    let last = site.note(&site.source, "production");
    site.stored(&last).iter().for_each(|copy| crate::support::flip(copy, 20));
    site.run("check").exits(1).says("is damaged");
    site.run("restore latest -o x").fails("Choose one");
}

#[test]
fn a_standby_streams_on_from_a_segment_that_two_failovers_share() {
    let Some(site) = production() else { return };
    Site::commit(&site.source, "first");
    let second = site.source.standby();
    let third = second.standby();
    Site::commit(&site.source, "shared");
    third.wait_for_replay(&site.source);
    site.source.crash();
    second.promote();
    Site::wait_for_archiver(&second);
    Site::commit(&second, "second");
    third.wait_for_replay(&second);
    second.crash();
    third.set(
        "archive_command",
        "case %f in *.partial) exit 0;; esac; ".to_owned() + &third.sql("SHOW archive_command"),
    );
    third.reload();
    third.promote();
    Site::wait_for_archiver(&third);

    let (host, port) = (third.socket_dir().display(), third.port());
    let mut restore = site.command("restore latest -N -o standby --standby --primary-conninfo");
    testkit::run(restore.arg(format!("host={host} port={port} user=postgres")));
    let standby = site.start("standby");
    standby.wait_for_replay(&third);
    assert_eq!(Site::notes(&standby), "first shared second");
}

#[test]
fn a_recovery_that_ends_before_a_fork_leaves_the_timeline_that_it_ends_on() {
    let Some(site) = production() else { return };
    Site::commit(&site.source, "early");
    site.source.sql("SELECT pg_create_restore_point('early')");
    site.note(&site.source, "late");
    site.source.stop();
    let second = site.restore("latest --replace");
    site.note(&second, "second");
    second.stop();
    let third = site.restore("latest --replace --target-name early");
    let history = third.sql("SELECT pg_read_file('pg_wal/00000003.history')");
    assert!(history.starts_with("1\t") && history.lines().count() == 1, "{history}");

    // Its standby streams into the very segment that the restore supplies.
    let (host, port) = (third.socket_dir().display(), third.port());
    Site::wait_for_archiver(&third);
    let mut restore = site.command("restore latest -N -o standby --standby --primary-conninfo");
    testkit::run(restore.arg(format!("host={host} port={port} user=postgres")));
    let standby = site.start("standby");
    Site::commit(&third, "third");
    standby.wait_for_replay(&third);
    third.crash();
    standby.promote();
    Site::wait_for_archiver(&standby);
    assert_eq!(Site::notes(&site.restore("latest")), "early third");
}

#[test]
fn a_timeline_without_a_segment_gets_its_start_from_a_sibling() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (primary, standby) = (&site.source, site.source.standby());
    site.take(primary, "");
    let xid = primary.sql(
        "BEGIN; INSERT INTO log (note) VALUES ('shared'); SELECT pg_current_xact_id(); COMMIT",
    );
    Site::commit(primary, "undone");
    standby.wait_for_replay(primary);
    primary.crash();
    standby.promote();
    site.note(&standby, "too");
    standby.stop();
    // Only the second timeline has the first one's last segment now.
    for member in ["a", "b"] {
        let files = crate::support::files_like(
            site.lab.path(format!("{member}/pg/wal/0000000100000000")),
            "0",
        );
        let partials = files.iter().filter(|file| file.to_string_lossy().contains(".partial"));
        assert_eq!(partials.map(|file| std::fs::remove_file(file).unwrap()).count(), 1);
    }
    let third = site.restore(&format!("latest --replace --target-xid {xid}"));
    Site::wait_for_archiver(&third);
    third.crash();
    assert_eq!(Site::notes(&site.restore("latest")), "shared");
}
