//! What `expire` keeps.

use jiff::SignedDuration;
use store::internal::GivenUp;

use super::{DB, INCREMENTAL, WITHOUT_WAL, World, production};

/// The full backups a, b and c, each with one incremental and one row, 1000 seconds apart.
fn three_chains() -> World {
    let mut world = World::new();
    for (row, name) in [(1, "a"), (2, "b"), (3, "c")] {
        world.take(DB, &format!("{name}0"));
        world.take_with(DB, &format!("{name}1"), INCREMENTAL);
        world.wait(1000);
        world.publish(DB, row);
    }
    world
}

#[test]
fn whatever_any_rule_keeps_stays_with_its_ancestors_and_its_wal() {
    for (rules, kept) in [
        ("", "keeps a0 a1 b0 b1 c0 c1"),
        ("--keep-full=4", "keeps a0 a1 b0 b1 c0 c1"),
        ("--keep-full=2", "keeps b0 b1 c0 c1"),
        ("--keep-full=1", "keeps c0 c1"),
        ("--keep-within=1", "keeps c0 c1"),
        ("--keep-within=1500", "keeps b0 b1 c0 c1"),
        ("--keep-within=1500 --keep-full=1", "keeps b0 b1 c0 c1"),
        ("--keep-within=1 --keep-full=2", "keeps b0 b1 c0 c1"),
        ("a1 a0", "keeps b0 b1 c0 c1"),
    ] {
        three_chains().expect(&[
            (&format!("expire {rules}"), kept),
            ("check", "passes"),
            ("restore c0", "c0 along 1: [1, 2, 3]"),
        ]);
    }
}

#[test]
fn wal_goes_up_to_the_start_of_the_oldest_backup_that_stays() {
    let mut world = three_chains();
    world.expire("--keep-full=2").unwrap();
    let start = world.backup("b0").position.as_ref().unwrap().start;
    let facts = &world.repository.facts;
    assert_eq!(facts.segments.keys().next().unwrap().number, facts.segment_size.segment_of(start));
}

#[test]
fn a_named_backup_that_is_needed_is_refused() {
    three_chains().expect(&[
        ("expire a0", "Needed"),
        ("expire c1", "Needed"),
        ("expire b1 --keep-full=2", "Needed"),
        ("expire unknown", "UnknownBackup"),
        ("expire a", "AmbiguousBackup"),
    ]);
}

#[test]
fn only_a_backup_that_is_whole_and_good_counts() {
    let faults: [fn(&mut World); 3] = [
        |world| world.backup("newer").loss = Some("a volume is missing".into()),
        |world| world.backup("newer").has_damaged_pages = true,
        |world| {
            let last = *world.repository.files.keys().last().unwrap();
            world.repository.remove_files(|file| file == last);
        },
    ];
    for fault in faults {
        let mut world = production(&[1]);
        world.take_with(DB, "newer", WITHOUT_WAL);
        fault(&mut world);
        world.expect(&[("expire --keep-full=1", "keeps base newer"), ("expire base", "Needed")]);
    }
}

#[test]
fn broken_backups_go_when_that_is_asked_for() {
    let mut world = three_chains();
    world.backup("c0").loss = Some("a volume is missing".into());
    world.expect(&[
        ("expire --keep-full=1", "keeps b0 b1 c0 c1"),
        ("expire --broken", "keeps b0 b1"),
        ("restore latest", "b1 along 1: [1, 2, 3]"),
    ]);
}

#[test]
fn with_nothing_to_restore_no_rule_removes_a_backup() {
    let mut world = three_chains();
    for name in ["a0", "b0", "c0"] {
        world.backup(name).loss = Some("a member is absent".into());
    }
    world.expect(&[("expire --keep-full=1", "keeps a0 a1 b0 b1 c0 c1")]);
}

#[test]
fn nothing_goes_while_a_backup_cannot_be_read_unless_that_is_named() {
    let mut world = three_chains();
    world.backup("a1").doubt = Some("permission denied".into());
    world.expect(&[
        ("check", "Unreadable"),
        ("expire --keep-full=1", "Unreadable"),
        ("expire --broken", "Unreadable"),
        ("expire a1", "keeps a0 b0 b1 c0 c1"),
    ]);
}

#[test]
fn a_clock_that_jumps_ahead_does_not_empty_the_repository() {
    let mut world = three_chains();
    world.client_error = SignedDuration::from_hours(24 * 365);
    world.expect(&[("expire --keep-within=2000", "keeps b0 b1 c0 c1")]);
}

#[test]
fn the_backup_of_a_stale_standby_does_not_replace_newer_data() {
    let mut world = production(&[]);
    let standby = world.standby_of(DB);
    world.publish(DB, 1);
    world.take(DB, "fresh");
    world.take(standby, "stale");
    world.expect(&[
        ("restore latest", "fresh along 1: [1]"),
        ("expire --keep-full=1", "keeps fresh"),
    ]);
}

#[test]
fn a_backup_on_an_abandoned_branch_does_not_count() {
    let mut world = production(&[1]);
    world.take(DB, "abandoned");
    let heir = world.recover("latest --xid=1");
    world.expect(&[("expire --keep-full=1", "keeps base abandoned")]);
    world.take(heir, "next");
    world.expect(&[("expire --keep-full=1", "keeps next")]);
}

#[test]
fn keep_within_keeps_a_branch_that_was_live_in_that_time() {
    let mut world = production(&[1]);
    world.take(DB, "abandoned");
    world.wait(1000);
    world.publish(DB, 2);
    let heir = world.recover("latest --xid=1");
    world.take(heir, "next");
    world.expect(&[
        ("expire --keep-within=500", "keeps base abandoned next"),
        ("restore latest --timeline=1", "abandoned along 1: [1, 2]"),
    ]);
}

#[test]
fn each_live_branch_keeps_what_it_needs_until_it_is_given_up() {
    let mut world = production(&[1]);
    let trial = world.promote_standby_of(DB);
    world.commit(trial, 9);
    world.take(trial, "trial");
    world.commit(DB, 2);
    world.take(DB, "nightly");
    world.expect(&[
        ("expire --keep-full=1", "keeps trial nightly"),
        ("restore latest --timeline=2", "trial along 2: [1, 9]"),
        ("expire --timeline=2", "keeps nightly"),
        ("restore latest", "nightly along 1: [1, 2]"),
        ("expire --timeline=1", "LastBranch"),
    ]);
    world.expire("--timeline=2").unwrap();
    let facts = &world.repository.facts;
    assert!(facts.segments.keys().all(|it| it.timeline.0 == 1) && facts.histories.len() == 1);
}

#[test]
fn giving_up_a_parent_keeps_what_its_child_shares_with_it() {
    let mut world = production(&[1]);
    world.commit(DB, 2);
    let heir = world.promote_standby_of(DB);
    world.commit(DB, 9);
    world.take(DB, "split");
    world.publish(heir, 3);
    world.expect(&[
        ("expire --timeline=1", "keeps base"),
        ("check", "passes"),
        ("restore latest", "base along 2: [1, 2, 3]"),
    ]);
}

#[test]
fn the_backup_of_a_clone_does_not_push_out_an_idle_production() {
    let mut world = production(&[1]);
    let staging = world.copy("latest");
    world.take(staging, "staging");
    world.expect(&[
        ("expire --keep-full=1", "keeps base staging"),
        ("restore latest --timeline=1", "base along 1: [1]"),
    ]);
}

#[test]
fn a_backup_that_was_given_up_counts_for_no_rule() {
    for rules in ["--keep-full=2", "--keep-within=1500"] {
        let mut world = three_chains();
        for name in ["b0", "b1"] {
            let mark = GivenUp::Backup(world.backup(name).id.clone());
            world.repository.facts.given_up.insert(mark);
        }
        world.expect(&[(&format!("expire {rules}"), "keeps a0 a1 c0 c1")]);
    }
}

#[test]
fn an_old_mark_does_not_excuse_an_ambiguous_id() {
    let mut world = three_chains();
    let mark = GivenUp::Backup(world.backup("a1").id.clone());
    world.repository.facts.given_up.insert(mark);
    world.expect(&[("expire --timeline=a", "AmbiguousBackup")]);
}
