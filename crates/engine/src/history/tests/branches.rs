//! Which branches there are, which of them are live, and which one a command follows.

use jiff::SignedDuration;
use postgres::Timeline;

use super::{DB, INCREMENTAL, STOPPED, Take, World, production};
use crate::WarningCode;

/// Timeline 2 is a rehearsal without a commit, and production has gone on to row 2.
fn rehearsal() -> World {
    let mut world = production(&[1]);
    let trial = world.promote_standby_of(DB);
    world.switch(trial);
    world.publish(DB, 2);
    world
}

#[test]
fn latest_goes_by_position_whatever_the_clock_of_the_client_says() {
    let mut world = World::new();
    world.client_error = SignedDuration::from_hours(24);
    world.take(DB, "ahead");
    world.client_error = SignedDuration::ZERO;
    world.take(DB, "newest");
    world.expect(&[
        ("restore latest", "newest along 1: []"),
        ("expire --keep-full=1", "keeps newest"),
    ]);
}

#[test]
fn a_birth_ends_the_old_branch_whatever_that_holds_past_the_fork() {
    let mut world = production(&[1, 2]);
    world.take(DB, "abandoned");
    let heir = world.recover("latest --xid=1");
    world.publish(heir, 3);
    world.expect(&[
        ("check", "passes"),
        ("restore latest", "base along 2: [1, 3]"),
        ("restore latest --timeline=1", "abandoned along 1: [1, 2]"),
        ("restore abandoned", "abandoned along 1: [1, 2]"),
        ("restore abandoned --timeline=2", "NotOnTimeline"),
        ("restore base --timeline=current", "base along 1: [1, 2]"),
        ("restore latest --timeline=3", "UnknownTimeline"),
    ]);
}

#[test]
fn a_timeline_without_a_segment_replays_nothing_that_it_abandoned() {
    let mut world = production(&[]);
    world.commit(DB, 1);
    world.publish(DB, 2);
    world.publish(DB, 3);
    world.recover("latest --xid=1");
    world.expect(&[("check", "passes"), ("restore latest", "base along 2: [1]")]);
}

#[test]
fn the_partial_segment_of_a_failover_is_replayed() {
    let mut world = production(&[1]);
    world.commit(DB, 2);
    world.promote_standby_of(DB);
    world.expect(&[
        ("check", "passes"),
        ("restore latest", "base along 2: [1, 2]"),
        ("restore latest --xid=2", "base along 2: [1, 2]"),
    ]);
}

#[test]
fn a_commit_after_the_birth_of_a_rehearsal_keeps_both_branches_live() {
    rehearsal().expect(&[
        ("check", "SeveralLive"),
        ("windows", "base along 1, base along 2"),
        ("restore latest", "SeveralLive"),
        ("restore latest --timeline=1", "base along 1: [1, 2]"),
        ("restore latest --timeline=2", "base along 2: [1]"),
    ]);
}

#[test]
fn wal_without_a_commit_keeps_no_branch_live() {
    let mut world = production(&[1]);
    world.commit(DB, 2);
    let heir = world.promote_standby_of(DB);
    world.switch(DB);
    world.publish(heir, 3);
    world.expect(&[("check", "passes"), ("restore latest", "base along 2: [1, 2, 3]")]);
}

#[test]
fn of_two_live_branches_the_highest_is_followed_only_with_the_newest_commit() {
    let mut world = production(&[1]);
    let heir = world.promote_standby_of(DB);
    world.publish(DB, 2);
    world.publish(heir, 3);
    world.expect(&[("restore latest", "base along 2: [1, 3], several-live-timelines")]);
    world.publish(DB, 4);
    world.expect(&[("restore latest", "SeveralLive")]);
}

#[test]
fn a_timeline_that_was_given_up_keeps_its_number_and_pins_standbys() {
    let mut world = rehearsal();
    world.expire("--timeline=2").unwrap();
    let warning = world.repository.planner().warning_for_standbys();
    assert_eq!(warning.map(|it| it.code), Some(WarningCode::TimelinePinned));
    world.expect(&[
        ("check", "passes"),
        ("restore latest", "base along 1: [1, 2]"),
        ("restore latest --standby", "base along 1: [1, 2], timeline-pinned"),
    ]);
    world.promote_standby_of(DB);
    world.expect(&[("restore latest --standby", "base along 3: [1, 2]")]);
}

#[test]
fn the_backup_of_a_staging_clone_never_passes_for_production() {
    let mut world = production(&[]);
    let staging = world.copy("latest");
    world.commit(staging, 9);
    world.take_with(staging, "staging", INCREMENTAL);
    world.commit(DB, 1);
    world.take_with(DB, "nightly", INCREMENTAL);
    assert_eq!(world.parent_of("nightly"), Some("base"));
    world.expect(&[
        ("check", "SeveralLive, NotArchiving"),
        ("restore latest", "SeveralLive"),
        ("restore staging", "staging along 2: [9]"),
        ("expire --timeline=staging", "keeps base nightly"),
        ("restore latest", "nightly along 1: [1]"),
        ("check", "passes"),
    ]);
}

#[test]
fn a_number_that_is_used_again_means_the_branch_of_the_archive() {
    // From another LSN, and from the same.
    for (is_release_1, xid, rows) in
        [(false, 2, "[1, 2, 3]"), (false, 1, "[1, 3]"), (true, 1, "[1, 3]")]
    {
        let mut world = production(&[1, 2]);
        world.is_release_1 = is_release_1;
        let first = world.copy("latest --xid=1");
        world.commit(first, 9);
        world.take(first, "stray");
        let second = world.recover(&format!("latest --xid={xid} --timeline=1"));
        world.publish(second, 3);
        world.write_bytes(second, postgres::internal::WalEvent::Other, 1 << 20);
        world.expect(&[
            ("restore stray", "stray along 2: [1, 9]"),
            ("expire --keep-full=1", "keeps base stray"),
            ("restore latest --timeline=2", &format!("base along 2: {rows}")),
            ("restore latest", &format!("base along 2: {rows}")),
        ]);
    }
}

#[test]
fn the_time_of_a_history_file_tells_twins_apart_before_their_wal_can() {
    for (is_standby, take) in [(false, Take::FULL), (false, STOPPED), (true, Take::FULL)] {
        let mut world = production(&[1]);
        let first = world.copy("latest");
        world.commit(first, 9);
        let source = if is_standby { world.standby_of(first) } else { first };
        world.take_with(source, "stray", take);
        let second = world.recover("base --timeline=1");
        world.expect(&[("restore latest --timeline=2", "base along 2: [1]")]);
        world.take_with(second, "next", INCREMENTAL);
        assert_eq!(world.parent_of("next"), Some("base"));
    }
}

#[test]
fn an_incremental_builds_on_the_newest_backup_of_its_own_past() {
    let mut world = production(&[]);
    world.take_with(DB, "shared", INCREMENTAL);
    world.publish(DB, 1);
    world.take(DB, "abandoned");
    let heir = world.recover("latest --xid=1");
    world.take_with(heir, "next", INCREMENTAL);
    assert_eq!(world.parent_of("next"), Some("shared"));
    world.backup("shared").loss = Some("a volume is missing".into());
    world.take_with(heir, "after-loss", INCREMENTAL);
    assert_eq!(world.parent_of("after-loss"), Some("base"));
}

#[test]
fn without_its_key_a_branch_is_kept_passes_the_check_and_is_left_to_restore() {
    let mut world = rehearsal();
    world.take(super::ServerIndex(1), "trial");
    world.lock_archive();
    world.expect(&[
        ("check", "passes"),
        ("expire --keep-full=1", "keeps base trial"),
        ("restore latest", "SeveralLive"),
    ]);
}

#[test]
fn a_descendant_tells_the_history_that_release_1_did_not_archive() {
    let mut world = production(&[1]);
    world.is_release_1 = true;
    let heir = world.copy("latest");
    world[heir].archives = true;
    world.publish(heir, 2);
    world.promote_standby_of(heir);
    world.expect(&[("restore latest --timeline=2", "base along 2: [1, 2]")]);
}

#[test]
fn two_archives_with_twins_do_not_fit_each_other() {
    let mut ours = production(&[1]);
    let mut theirs = ours.clone();
    let unfit = |a: &World, b: &World| {
        Vec::from_iter(a.repository.facts.timelines_unfit_for(&b.repository.facts))
    };
    let heir = ours.recover("latest");
    ours.publish(heir, 2);
    assert_eq!(unfit(&ours, &theirs), []);
    theirs.wait(60);
    let twin = theirs.recover("latest");
    theirs.publish(twin, 3);
    assert_eq!(unfit(&ours, &theirs), [Timeline(2)]);
}

#[test]
fn two_clones_from_one_lsn_are_two_branches() {
    let mut world = production(&[1]);
    let [first, second] = [(); 2].map(|()| world.copy("latest"));
    world.take(second, "second");
    world.commit(first, 9);
    world.take(first, "first");
    world.expect(&[
        ("restore latest --timeline=2", "AmbiguousTimeline"),
        ("restore second", "second along 2: [1]"),
        ("expire --timeline=first", "keeps base second"),
    ]);
}

#[test]
fn a_window_is_not_spoilt_by_a_twin_that_release_1_backed_up() {
    let mut world = production(&[1]);
    world.is_release_1 = true;
    let clone = world.copy("latest");
    world.commit(clone, 9);
    world.take(clone, "stray");
    world.recover("base --timeline=1");
    let end = world.repository.planner().windows().last().unwrap().to;
    world.expect(&[
        (&format!("restore latest --time={end} --timeline=2"), "base along 2: [1]"),
        ("expire --keep-full=1", "keeps base stray"),
    ]);
}

#[test]
fn the_segments_of_another_branch_do_not_date_a_backup() {
    let mut world = production(&[]);
    world.is_release_1 = true;
    world.commit(DB, 1);
    world.publish(DB, 2);
    let clone = world.copy("latest --xid=2");
    world.take_with(clone, "stray", STOPPED);
    let heir = world.recover("base --xid=1 --timeline=1");
    world.publish(heir, 3);
    world.expect(&[("restore latest", "base along 2: [1, 3]")]);
}
