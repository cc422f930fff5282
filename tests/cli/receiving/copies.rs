//! `wal-receive` tells production from its copies.

use std::fs;

use testkit::{Cluster, Postgres};

use super::{answering_once, fed_by_receiver, logs, recovered};
use crate::support::{Receiver, Runner, Site, files_like, wait_until};

#[test]
fn a_copy_of_production_is_refused_and_so_are_wrong_flags() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = fed_by_receiver(&postgres, "a/pg b/pg");
    site.source.stop();
    ["twin", "late"].iter().for_each(|name| site.lab.copy(site.source.data_dir(), name));
    site.source.start();
    let mut receiver = Receiver::start(&site, &[&site.source], "");
    Site::commit(&site.source, "production");
    receiver.wait_for(&site.source);
    let twin = site.start("twin");
    twin.sql("INSERT INTO log (note) SELECT 'twin' FROM generate_series(1, 9000)");
    site.run(&Receiver::line(&[&twin], "")).fails("this server has not written");
    site.source.sql("SELECT pg_switch_wal()");
    receiver.wait_for(&site.source);
    site.run(&Receiver::line(&[&site.start("late")], "")).fails("this server has not finished");
    twin.sql("SELECT pg_switch_wal()");
    site.run(&Receiver::line(&[&twin], "")).fails("with other content");

    let stranger = Cluster::new(&postgres);
    site.run(&Receiver::line(&[&stranger], "")).fails("the repository is for");
    assert_eq!(stranger.sql("SELECT count(*) FROM pg_replication_slots"), "0");
    site.run("wal-receive -h /nowhere").fails("/nowhere");
    site.run("wal-receive -h /nowhere --slot a-b").exits(2);
    site.run(&Receiver::line(&[&site.source], "--no-loop")).fails("is active");
}

#[test]
fn a_copy_that_feeds_the_receiver_is_production() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = fed_by_receiver(&postgres, "a/pg");
    let receiver = Receiver::start(&site, &[&site.source], "");
    site.take(&site.source, "");
    receiver.stop().exits(0);
    site.source.crash();
    let copy = recovered(&site, "latest");
    let mut receiver = Receiver::start(&site, &[&copy], "");
    copy.sql("INSERT INTO log (note) VALUES ('received'); CHECKPOINT");
    receiver.wait_for(&copy);
    receiver.stop().exits(0);
    Site::commit(&copy, "missed");
    copy.crash();
    site.run(&Site::over(&copy, "latest")).fails("never archived");
    site.ok(&format!("wal-push {}", copy.data_dir().display()));
    assert_eq!(Site::notes(&recovered(&site, "latest")), "received missed");
}

#[test]
fn a_promoted_copy_is_production_before_its_checkpoint_and_after_its_wal_is_recycled() {
    let Some(postgres) = Postgres::newest() else { return };
    for is_recycled in [false, true] {
        let site = fed_by_receiver(&postgres, "a/pg");
        let mut receiver = Receiver::start(&site, &[&site.source], "");
        site.take(&site.source, "");
        // So many dirty pages that the checkpoint after the promotion is slow.
        site.source
            .sql("CREATE TABLE wide AS SELECT repeat('x', 1500) FROM generate_series(1, 3000)");
        site.source.sql("SELECT pg_create_restore_point('end')");
        site.source.sql("SELECT pg_switch_wal()");
        receiver.wait_for(&site.source);
        receiver.stop().exits(0);
        site.source.crash();
        site.ok("restore latest --target-name end --target-action pause -N -o copy");
        // Or starting it would wait for its promotion.
        fs::write(site.lab.path("copy/standby.signal"), "").unwrap();
        let copy = site.start("copy");
        copy.wait_for("SELECT pg_get_wal_replay_pause_state() = 'paused'");
        copy.sql("SELECT pg_promote()");
        let mut receiver = Receiver::start(&site, &[&copy], "");
        Site::commit(&copy, "received");
        receiver.wait_for(&copy);
        if is_recycled {
            copy.sql("CHECKPOINT");
            let name = copy.sql("SELECT pg_walfile_name(pg_switch_wal() - 1)");
            wait_until(|| {
                !files_like(site.lab.path(format!("a/pg/wal/{}", &name[..16])), &name).is_empty()
            });
        }
        receiver.stop().exits(0);
        Site::commit(&copy, "missed");
        if is_recycled {
            copy.sql("CHECKPOINT");
        }
        copy.crash();
        site.run(&Site::over(&copy, "latest")).fails("never archived");
        site.ok(&format!("wal-push {}", copy.data_dir().display()));
        assert_eq!(Site::notes(&recovered(&site, "latest")), "received missed");
    }
}

#[test]
fn delta_keeps_the_commits_that_a_receiver_has_missed_but_refreshes_a_copy() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = fed_by_receiver(&postgres, "a/pg");
    let (source, receiver) = (&site.source, Receiver::start(&site, &[&site.source], ""));
    site.take(source, "");
    receiver.stop().exits(0);
    let copy = recovered(&site, "latest");
    copy.sql(
        "SELECT pg_create_physical_replication_slot('own'); INSERT INTO log (note) VALUES ('test')",
    );
    copy.stop();
    site.ok(&Site::over(&copy, "latest"));

    // The second time, the server has no slot, and a timeline that the receiver never saw.
    for note in ["missed", "again"] {
        Site::commit(source, note);
        source.crash();
        site.run(&Site::over(source, "latest --replace")).fails("never archived");
        site.ok(&format!("wal-push {}", source.data_dir().display()));
        site.ok(&Site::over(source, "latest --replace"));
        source.start();
    }
    let mut receiver = Receiver::start(&site, &[source], "--synchronous");
    Site::commit(source, "logged");
    receiver.wait_for(source);
    source.crash();
    drop(receiver);
    site.ok(&Site::over(source, "latest --replace"));
    source.start();
    assert_eq!(Site::notes(source), "missed again logged");
}

#[test]
fn it_fills_every_gap_but_only_from_production() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.source.set("wal_keep_size", "1GB");
    site.take(&site.source, "");
    site.source.stop();
    site.lab.copy(site.source.data_dir(), "clone");
    site.source.start();
    let mut conf = fs::OpenOptions::new()
        .append(true)
        .open(site.lab.path("clone/postgresql.auto.conf"))
        .unwrap();
    std::io::Write::write_all(&mut conf, b"archive_mode = off\n").unwrap();
    let clone = site.start("clone");
    let segments = ["a", "b", "c", "d", "e"].map(|note| site.note(&site.source, note));
    for _ in 0..7 {
        clone.sql("INSERT INTO log (note) VALUES ('clone'); SELECT pg_switch_wal()");
    }
    let lost = [&segments[1], &segments[3]];
    lost.iter().flat_map(|it| site.stored(it)).for_each(|file| fs::remove_file(file).unwrap());

    site.run(&Receiver::line(&[&clone], "")).fails("with other content");
    assert!(lost.iter().all(|it| site.stored(it).is_empty()));
    let (own, brief) = (site.source.socket_dir().to_str().unwrap(), answering_once(&site));
    let line = Receiver::line(&[&site.source, &clone], "--no-loop").replacen(own, &brief, 1);
    site.run(&line).fails("could not connect");
    Receiver::start(&site, &[&site.source], "").stop().exits(0);
    site.ok("check");
    assert_eq!(Site::notes(&recovered(&site, "latest")), "a b c d e");
}

#[test]
fn a_restored_copy_is_refused_though_no_backup_has_seen_production_archive() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let standby = site.source.standby();
    site.note(&site.source, "row");
    standby.wait_for_replay(&site.source);
    site.take(&standby, "");
    site.note(&site.source, "row");
    site.run(&Receiver::line(&[&recovered(&site, "latest")], "")).fails("restored copy");
}

#[test]
fn a_site_that_never_archived_is_no_restored_copy_after_a_failover_at_a_segments_end() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = fed_by_receiver(&postgres, "a/pg b/pg");
    let (primary, standby) = (&site.source, site.source.standby());
    let mut receiver = Receiver::start(&site, &[primary], "--synchronous");
    site.take(primary, "");
    Site::commit(primary, "one");
    primary.sql("SELECT pg_switch_wal()");
    receiver.wait_for(primary);
    wait_until(|| !logs(&site, "a").is_empty());
    receiver.stop().exits(0);
    standby.wait_for_replay(primary);
    primary.crash();
    standby.promote();
    Site::commit(&standby, "two");
    Receiver::start(&site, &[&standby], "").stop().exits(0);
    assert_eq!(Site::notes(&recovered(&site, "latest")), "one two");
}

#[test]
fn a_restored_copy_does_not_become_production_in_any_version() {
    for postgres in Postgres::all() {
        let site = fed_by_receiver(&postgres, "a/pg b/pg");
        let mut receiver = Receiver::start(&site, &[&site.source], "");
        site.take(&site.source, "");
        Site::commit(&site.source, "both");
        receiver.wait_for(&site.source);
        let copy = recovered(&site, "latest");
        // A checkpoint's time has whole seconds.
        std::thread::sleep(std::time::Duration::from_millis(1100));
        Site::commit(&site.source, "production");
        receiver.wait_for(&site.source);
        receiver.stop().exits(0);
        Site::commit(&copy, "copy");
        Receiver::start(&site, &[&copy], "").stop();
        site.run("check").exits(1).says("--timeline");
    }
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "");
    site.run(&Receiver::line(&[&recovered(&site, "latest")], "")).fails("restored copy");
}
