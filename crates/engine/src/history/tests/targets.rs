//! Where recovery ends, and what it needs on the way.

use jiff::SignedDuration;
use postgres::Oid;
use postgres::internal::{WalEvent, Xid};

use super::{DB, STOPPED, Take, WITHOUT_WAL, World, production};

/// The records of `DROP DATABASE` before its commit, which is that of `xid`.
fn begin_drop(world: &mut World, xid: u32) {
    const PG_DATABASE: Oid = Oid(1262);
    world.write(DB, WalEvent::SharedOverwrite(PG_DATABASE));
    world.write(DB, WalEvent::SharedDelete(PG_DATABASE, Xid(xid)));
}

fn has_invalid_database(world: &World, arguments: &str) -> bool {
    let log = world.restore(arguments).unwrap().server.log;
    log.iter().any(|record| matches!(record.event, WalEvent::SharedOverwrite(_)))
}

#[test]
fn latest_is_the_newest_backup_that_ended_before_the_target() {
    let mut world = production(&[1]);
    world.write(DB, WalEvent::RestorePoint("good".into()));
    let (lsn, time) = (world.commit(DB, 2), world.now);
    world.take(DB, "later");
    world.publish(DB, 3);
    world.expect(&[
        ("restore latest --name=good", "base along 1: [1]"),
        ("restore latest --xid=2", "base along 1: [1, 2]"),
        ("restore latest --xid=2 --exclusive", "base along 1: [1]"),
        ("restore latest --xid=3", "later along 1: [1, 2, 3]"),
        (&format!("restore latest --lsn={lsn}"), "base along 1: [1, 2]"),
        (&format!("restore latest --lsn={lsn} --exclusive"), "base along 1: [1]"),
        (&format!("restore latest --time={time}"), "base along 1: [1, 2]"),
        (&format!("restore latest --time={time} --exclusive"), "base along 1: [1]"),
        ("restore latest --immediate", "later along 1: [1, 2]"),
    ]);
}

#[test]
fn a_target_that_no_backup_reaches_is_refused() {
    let mut world = World::new();
    let early = world.moment();
    world.take(DB, "base");
    world.publish(DB, 1);
    world.take(DB, "later");
    world.expect(&[
        (&format!("restore latest --time={early}"), "NoBackupBefore"),
        (&format!("restore base --time={early}"), "EndsAfterTarget"),
        ("restore later --xid=1", "TargetNotFound"),
        ("restore latest --name=unknown", "TargetNotFound"),
    ]);
}

#[test]
fn a_slow_clock_of_the_client_does_not_move_a_backup_before_the_target() {
    let mut world = World::new();
    world.client_error = SignedDuration::from_mins(-5);
    world.take(DB, "base");
    world.commit(DB, 1);
    let time = world.moment();
    world.commit(DB, 2);
    world.take_with(DB, "later", Take { is_remote: true, ..Take::FULL });
    world.expect(&[(&format!("restore latest --time={time}"), "base along 1: [1]")]);
}

#[test]
fn a_time_after_the_last_commit_is_reached_inside_the_window_only() {
    let mut world = production(&[]);
    world.commit(DB, 1);
    let inside = world.moment();
    world.switch(DB);
    let beyond = world.moment();
    let late = "base along 1: [1], target-not-archived, but the WAL ends before the target";
    world.expect(&[
        (&format!("restore latest --time={inside}"), "base along 1: [1]"),
        (&format!("restore latest --time={beyond}"), late),
    ]);
}

#[test]
fn a_commit_in_the_last_segment_of_a_backup_can_be_the_target() {
    let mut world = World::new();
    world.take_with(DB, "busy", Take { straggler: Some(1), ..Take::FULL });
    world.publish(DB, 2);
    world.expect(&[
        ("restore latest --xid=1", "busy along 1: [1]"),
        ("restore latest --immediate", "busy along 1: []"),
    ]);
}

#[test]
fn a_time_on_an_abandoned_branch_gives_the_data_of_that_time() {
    let mut world = production(&[1]);
    let shared = world.moment();
    world.publish(DB, 2);
    let abandoned = world.moment();
    let heir = world.recover("latest --xid=1");
    world.publish(heir, 3);
    world.expect(&[
        (&format!("restore latest --time={shared}"), "base along 2: [1]"),
        (
            &format!("restore latest --time={}", abandoned - SignedDuration::from_secs(2)),
            "base along 1: [1, 2], abandoned-timeline",
        ),
        (&format!("restore latest --time={abandoned} --timeline=2"), "base along 2: [1]"),
    ]);
}

#[test]
fn a_target_just_before_a_drop_of_a_database_stops_before_its_mark() {
    let mut world = production(&[1]);
    let before = world.moment();
    begin_drop(&mut world, 2);
    let during = world.moment();
    world.publish(DB, 2);
    for target in
        [format!("--time={before}"), format!("--time={during}"), "--xid=2 --exclusive".into()]
    {
        world.expect(&[(&format!("restore latest {target}"), "base along 1: [1]")]);
        assert!(!has_invalid_database(&world, &format!("latest {target}")), "{target}");
    }
}

#[test]
fn a_commit_during_a_drop_is_left_out_unless_a_crash_cut_the_drop_off() {
    let cases = [(false, "base along 1: [1], ends-before-drop"), (true, "base along 1: [1, 3]")];
    for (crashes, wanted) in cases {
        let mut world = production(&[1]);
        begin_drop(&mut world, 2);
        world.commit(DB, 3);
        if crashes {
            world.checkpoint(DB, WalEvent::Restart);
        }
        world.publish(DB, if crashes { 4 } else { 2 });
        world.expect(&[("restore latest --xid=3", wanted)]);
    }
}

#[test]
fn a_commit_between_the_two_records_of_a_drop_is_left_out() {
    let mut world = production(&[1]);
    world.write(DB, WalEvent::SharedOverwrite(Oid(1262)));
    world.commit(DB, 3);
    world.write(DB, WalEvent::SharedDelete(Oid(1262), Xid(2)));
    world.publish(DB, 2);
    world.expect(&[("restore latest --xid=3", "base along 1: [1], ends-before-drop")]);
}

#[test]
fn the_plan_has_the_limits_and_tablespaces_of_the_wal_that_it_replays() {
    let mut world = production(&[]);
    world.write(DB, WalEvent::Limits([200, 8, 10, 0, 64]));
    world.commit(DB, 1);
    world.write(DB, WalEvent::Limits([100, 16, 10, 0, 64]));
    world.write(DB, WalEvent::Tablespace("/space".into()));
    world.publish(DB, 2);
    let cases = [("latest --xid=1", [200, 8, 10, 0, 64], 0), ("latest", [200, 16, 10, 0, 64], 1)];
    for (arguments, limits, tablespaces) in cases {
        let plan = world.restore(arguments).unwrap().plan;
        assert_eq!((plan.limits, plan.tablespaces.len()), (limits, tablespaces), "{arguments}");
    }
}

#[test]
fn no_recovery_passes_minimal_wal() {
    let mut world = production(&[1]);
    world.write(DB, WalEvent::MinimalWal);
    world.publish(DB, 2);
    world.expect(&[
        ("restore latest", "MinimalWal"),
        ("restore latest --xid=1", "base along 1: [1]"),
    ]);
}

#[test]
fn the_keys_of_all_that_the_server_fetches_are_tried_first() {
    let mut world = production(&[]);
    // Only the backup's own segments, of which the server prefers the archive's copy.
    world.take(DB, "later");
    world.lock_archive();
    world.publish(DB, 1);
    assert!(world.restore("latest").is_err());
    world.expect(&[("restore latest --immediate", "later along 1: []")]);
}

#[test]
fn only_a_standby_is_sent_towards_a_gap() {
    let mut world = production(&[1, 2, 3]);
    world.lose_row(2);
    world.expect(&[
        ("restore latest", "Gap"),
        ("restore latest --xid=3", "Gap"),
        ("restore latest --xid=1", "base along 1: [1]"),
        ("restore latest --standby", "base along 1: [1], archive-gap"),
    ]);
}

#[test]
fn a_standby_warns_of_a_target_that_may_have_passed() {
    let mut world = production(&[1, 2]);
    world.take(DB, "later");
    world.publish(DB, 3);
    world.lose_row(2);
    let warned =
        "later along 1: [1, 2, 3], target-not-archived, but the WAL ends before the target";
    world.expect(&[
        ("restore latest --standby --xid=2", warned),
        ("restore latest --standby --name=typo", warned),
        ("restore later --standby --xid=1", warned),
        ("restore latest --standby --xid=1", "base along 1: [1]"),
        (
            "restore latest --standby --lsn=FF/0",
            "later along 1: [1, 2, 3], but the WAL ends before the target",
        ),
    ]);
}

#[test]
fn a_backup_without_wal_is_passed_over_until_the_archive_has_its_end() {
    let mut world = production(&[1]);
    world[DB].is_stalled = true;
    world.take_with(DB, "thin", WITHOUT_WAL);
    world.expect(&[
        ("restore thin", "NotConsistent"),
        ("restore latest", "base along 1: [1], backup-passed-over"),
    ]);
}

#[test]
fn the_backup_of_a_stopped_cluster_can_end_at_once_or_go_on() {
    let mut world = World::new();
    world.take_with(DB, "cold", STOPPED);
    world.publish(DB, 1);
    world.expect(&[("restore latest", "cold along 1: [1]")]);
    let heir = world.recover("latest --immediate");
    world.publish(heir, 2);
    world.expect(&[("check", "passes"), ("restore latest", "cold along 2: [2]")]);
}

#[test]
fn a_restore_that_needs_no_archive_still_takes_an_unused_number() {
    let mut world = production(&[1]);
    world.promote_standby_of(DB);
    let heir = world.recover("base --immediate");
    assert_eq!(world[heir].history.timeline().0, 3);
}

#[test]
fn a_time_is_found_on_the_live_branch_that_alone_has_archived_its_commits() {
    let mut world = production(&[]);
    world.commit(DB, 1);
    let (time, standby) = (world.now, world.standby_of(DB));
    world.take(standby, "replica");
    let heir = world.recover("replica --immediate");
    world.recover("base --immediate");
    world.publish(heir, 2);
    world.expect(&[(
        &format!("restore latest --time={time}"),
        "base along 2: [1], several-live-timelines",
    )]);
}

#[test]
fn a_time_on_a_branch_that_was_given_up_is_reached_along_its_heir() {
    let mut world = production(&[]);
    let second = world.promote_standby_of(DB);
    world.publish(second, 1);
    let time = world.now;
    world.promote_standby_of(second);
    world.publish(second, 9);
    world.expect(&[
        ("expire --timeline=2", "keeps base"),
        (&format!("restore latest --time={time}"), "base along 3: [1]"),
    ]);
}
