//! `wal-push DIR`: the last commits of a server that has died.

use std::fs;

use testkit::{Cluster, Postgres};

use crate::support::{Receiver, Runner, Site};

fn rescue(server: &Cluster, below: &str) -> String {
    format!("wal-push {}", server.data_dir().join(below).display())
}

#[test]
fn waiting_and_unfinished_segments_are_archived_and_unused_ones_are_not() {
    let Some(postgres) = Postgres::newest() else { return };
    for below in ["", "pg_wal"] {
        let site = Site::new(&postgres);
        let source = &site.source;
        site.take(source, "");
        ["a", "b", "c"].iter().for_each(|note| _ = site.note(source, note));
        source.set("archive_command", "false");
        source.reload();
        source.sql("CHECKPOINT; INSERT INTO log (note) VALUES ('waiting'); SELECT pg_switch_wal()");
        Site::commit(source, "last");
        let last = source.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
        site.run(&rescue(source, below)).fails("a server is running");
        source.crash();
        let wal = source.data_dir().join("pg_wal");
        fs::write(wal.join("0000000100000000000000F0"), vec![0; 1 << 20]).unwrap();
        fs::copy(wal.join(&last), wal.join("0000000100000000000000F1")).unwrap();
        testkit::give_to_server_user(&wal);

        for _ in 0..2 {
            let names = site.json(&rescue(source, below))["names"].clone();
            assert_eq!(names.as_array().unwrap().last().unwrap(), &last);
        }
        assert_eq!(Site::notes(&site.restore("latest")), "a b c waiting last");
        for content in [Vec::new(), [vec![0; 4096], vec![1; (1 << 20) - 4096]].concat()] {
            fs::write(wal.join("0000000100000000000000F0"), content).unwrap();
            site.run(&rescue(source, below)).exits(1);
        }
        site.run(&rescue(source, "base")).exits(2).says("has no WAL");
    }
}

#[test]
fn a_standby_gives_what_its_primary_had_not_archived() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (primary, standby) = (&site.source, site.source.standby());
    site.take(primary, "");
    site.note(primary, "archived");
    primary.set("archive_command", "false");
    primary.reload();
    primary.sql("INSERT INTO log (note) VALUES ('streamed'); SELECT pg_switch_wal()");
    Site::commit(primary, "last");
    standby.wait_for_replay(primary);
    [primary, &standby].iter().for_each(|server| server.crash());
    site.ok(&rescue(&standby, ""));
    assert_eq!(Site::notes(&site.restore("latest")), "archived streamed last");
}

#[test]
fn a_shorter_segment_hides_no_commit_and_stops_no_archiver() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (primary, standby) = (&site.source, site.source.standby());
    site.take(primary, "");
    let mut receiver = Receiver::start(&site, &[primary], "--synchronous");
    Site::commit(primary, "streamed");
    standby.wait_for_replay(primary);
    standby.crash();
    Site::commit(primary, "received");
    receiver.wait_for(primary);
    drop(receiver);
    site.ok(&rescue(&standby, ""));
    site.ok("expire --keep-full 1");
    assert_eq!(Site::notes(&site.restore("latest")), "streamed received");

    for note in ["died", "again"] {
        Site::commit(primary, note);
        primary.crash();
        site.ok(&rescue(primary, ""));
        primary.start();
    }
    assert_eq!(Site::notes(&site.restore("latest")), "streamed received died again");
    site.note(primary, "lives");
    site.ok("check");
    assert_eq!(Site::notes(&site.restore("latest")), "streamed received died again lives");
}

#[test]
fn a_test_server_is_refused() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    let (copy, clone) = (site.restore("latest"), site.source.standby());
    clone.set("archive_mode", "off");
    clone.restart();
    clone.promote();
    for server in [copy, clone] {
        Site::commit(&server, "test");
        server.stop();
        site.lab.copy(server.data_dir().join("pg_wal"), "wal");
        for line in [rescue(&server, ""), rescue(&server, "pg_wal"), "wal-push wal".into()] {
            site.run(&line).fails("test server");
        }
        site.lab.remove("wal");
    }
}

#[test]
fn a_whole_segment_before_a_promotion_stays_whole_though_its_last_record_goes_on() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (primary, standby) = (&site.source, site.source.standby());
    site.take(primary, "");
    site.note(primary, "archived");
    for server in [primary, &standby] {
        server.set("archive_command", "false");
        server.reload();
    }
    primary.sql("SELECT pg_logical_emit_message(true, 'long', repeat('x', 1500000))");
    Site::commit(primary, "streamed");
    standby.wait_for_replay(primary);
    primary.crash();
    standby.promote();
    Site::commit(&standby, "promoted");
    standby.crash();
    site.ok(&rescue(&standby, ""));
    assert_eq!(Site::notes(&site.restore("latest")), "archived streamed promoted");
}

#[test]
fn a_trial_restore_is_refused_though_production_has_the_same_history_file() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    site.note(&site.source, "old");
    site.source.crash();
    let [trial, production] = ["latest", "latest --replace"].map(|it| site.restore(it));
    for (server, note) in [(&trial, "trial"), (&production, "real")] {
        Site::commit(server, note);
    }
    trial.stop();
    Site::wait_for_archiver(&production);
    let history =
        |server: &Cluster| fs::read(server.data_dir().join("pg_wal/00000002.history")).unwrap();
    assert_eq!(history(&trial), history(&production));
    site.lab.copy(trial.data_dir().join("pg_wal"), "wal");
    let refuses_trial = || {
        site.run(&rescue(&trial, "")).fails("test server");
        site.run("wal-push wal").fails("test server");
    };
    refuses_trial();
    let mut receiver = Receiver::start(&site, &[&production], "");
    receiver.wait_for(&production);
    refuses_trial();
    site.switch(&production);
    receiver.stop().exits(0);
    refuses_trial();
    site.ok(&Site::over(&trial, "latest"));
    assert_eq!(Site::notes(&site.restore("latest")), "old real");
}

#[test]
fn a_rehearsal_that_seems_to_archive_adds_nothing_to_the_timeline_of_production() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    site.note(&site.source, "old");
    site.source.crash();
    let [rehearsal, recycler] =
        [(); 2].map(|()| site.restore("latest --replace --set archive_command=true"));
    for note in ["one", "two", "three"] {
        site.note(&rehearsal, note);
        if note != "one" {
            recycler.sql("CHECKPOINT");
        }
        site.note(&recycler, note);
    }
    rehearsal.crash();
    recycler.crash();
    let production = site.restore("latest --replace");
    site.note(&production, "real");
    site.run(&rescue(&rehearsal, "")).fails("another server");
    site.run(&rescue(&recycler, "")).fails("test server");
    site.note(&production, "later");
    assert_eq!(Site::notes(&site.restore("latest")), "old real later");
}

#[test]
fn a_primary_that_archives_elsewhere_may_be_a_snapshot_so_the_user_has_to_vouch_for_it() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let source = &site.source;
    site.take(source, "");
    let mut receiver = Receiver::start(&site, &[source], "");
    site.note(source, "archived");
    source.set("archive_command", "true");
    source.reload();
    Site::commit(source, "received");
    receiver.wait_for(source);
    receiver.stop().exits(0);
    let snapshot = snapshot_of(&site, &postgres, "");
    for (server, notes) in [(&snapshot, ["test", "trial"]), (source, ["one", "two"])] {
        for note in notes {
            site.note(server, note);
            server.sql("CHECKPOINT");
        }
        server.crash();
        site.run(&rescue(server, "")).fails("test server");
    }
    site.ok(&format!("{} --production", rescue(source, "")));
    assert_eq!(Site::notes(&site.restore("latest")), "archived received one two");
}

/// A copy of the stopped `site.source`. Both run afterwards.
fn snapshot_of(site: &Site, postgres: &Postgres, settings: &str) -> Cluster {
    site.source.stop();
    site.lab.copy(site.source.data_dir(), "snapshot");
    let path = site.lab.path("snapshot/postgresql.auto.conf");
    fs::write(&path, fs::read_to_string(&path).unwrap() + settings).unwrap();
    site.source.start();
    Cluster::start_on(postgres, site.lab.path("snapshot"))
}

fn refuses_as_another(site: &Site, server: &Cluster) {
    for flag in ["", " --production"] {
        site.run(&(rescue(server, "") + flag)).fails("another server");
    }
}

#[test]
fn a_snapshot_that_differs_only_in_its_last_segment_replaces_no_commit() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let source = &site.source;
    site.take(source, "");
    site.note(source, "archived");
    let snapshot = snapshot_of(&site, &postgres, "archive_command = 'false'");
    let mut receiver = Receiver::start(&site, &[source], "--synchronous");
    Site::commit(source, "real");
    receiver.wait_for(source);
    drop(receiver);
    for note in ["test", "trial", "more"] {
        Site::commit(&snapshot, note);
    }
    let segment = |server: &Cluster| server.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
    let last = segment(&snapshot);
    assert_eq!(last, segment(source));
    snapshot.crash();
    refuses_as_another(&site, &snapshot);
    let wal = snapshot.data_dir().join("pg_wal");
    site.lab.copy(&wal, "wal");
    site.run("wal-push wal --production").fails("another server");
    assert_eq!(Site::notes(&site.restore("latest")), "archived real");

    // The archive goes on, into a segment that the snapshot has made ahead of time.
    site.note(source, "later");
    fs::write(wal.join(site.note(source, "latest")), vec![0; 1 << 20]).unwrap();
    refuses_as_another(&site, &snapshot);
}

#[test]
fn the_old_log_of_a_receiver_does_not_speak_for_a_snapshot() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let source = &site.source;
    site.take(source, "");
    let mut receiver = Receiver::start(&site, &[source], "--synchronous");
    Site::commit(source, "received");
    receiver.wait_for(source);
    drop(receiver);
    let snapshot = snapshot_of(&site, &postgres, "archive_command = 'true'");
    for note in ["test", "trial", "more"] {
        site.note(&snapshot, note);
    }
    snapshot.crash();
    site.note(source, "real");
    refuses_as_another(&site, &snapshot);
    site.note(source, "later");
    assert_eq!(Site::notes(&site.restore("latest")), "received real later");
}

#[test]
fn a_clone_on_the_first_timeline_adds_nothing_to_it() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    site.ok("combine latest -o clone");
    fs::write(site.lab.path("clone/postgresql.auto.conf"), "archive_command = 'true'").unwrap();
    let clone = Cluster::start_on(&postgres, site.lab.path("clone"));
    for note in ["one", "two", "three"] {
        site.note(&clone, note);
    }
    clone.crash();
    site.note(&site.source, "real");
    site.run(&rescue(&clone, "")).fails("another server");
    site.note(&site.source, "later");
    assert_eq!(Site::notes(&site.restore("latest")), "real later");
}

#[test]
fn a_longer_segment_replaces_the_shorter_one_here_and_in_a_copy() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let source = &site.source;
    site.take(source, "");
    site.ok("init far");
    let mut notes = Vec::new();
    for note in ["first", "second"] {
        Site::commit(source, note);
        notes.push(note);
        source.crash();
        if note == "second" {
            let [place, away] = ["b", "away"].map(|name| site.lab.path(name));
            fs::rename(&place, &away).unwrap();
            site.run(&rescue(source, "")).exits(1).says("absent");
            fs::rename(&away, &place).unwrap();
        }
        site.ok(&rescue(source, ""));
        // It has the unfinished segment, and calls that done.
        site.ok(&format!("restore latest --replace -N -o {note}"));
        site.ok(&format!("wal-push {note}"));
        site.ok("copy --to far");
        site.ok("check --repo far");
        assert_eq!(Site::notes(&site.restore("latest --repo far")), notes.join(" "));
        source.start();
    }
}

#[test]
fn an_abandoned_segment_that_was_recycled_under_its_own_number_is_unused() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    let xid = site
        .source
        .sql("BEGIN; INSERT INTO log (note) VALUES ('kept'); SELECT pg_current_xact_id(); COMMIT");
    site.switch(&site.source);
    let abandoned = site.note(&site.source, "undone");
    site.source.stop();
    let server = site.restore(&format!("latest --replace --target-xid {xid}"));
    Site::commit(&server, "last");
    server.crash();
    let recycled =
        server.data_dir().join("pg_wal").join(abandoned.replacen("00000001", "00000002", 1));
    site.ok(&format!("wal-get {abandoned} {}", recycled.display()));
    site.ok(&rescue(&server, ""));
    assert_eq!(Site::notes(&site.restore("latest")), "kept last");
}
