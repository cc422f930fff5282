//! What `check` finds.

use super::{DB, INCREMENTAL, World, production};

/// Whether the age of the last backup counts from when it was taken, and not from its data.
fn is_fresh(world: &World) -> bool {
    let planner = world.repository.planner();
    let last = crate::history::BackupIndex(world.repository.facts.backups.len() - 1);
    planner.fresh_at(last) >= world.now
}

#[test]
fn a_gap_counts_until_no_backup_lies_before_it() {
    let mut world = production(&[1, 2, 3]);
    world.lose_row(2);
    world.take(DB, "later");
    world.publish(DB, 4);
    world.expect(&[
        ("check", "Gap"),
        ("windows", "base along 1, later along 1"),
        ("expire --keep-full=1", "keeps later"),
        ("check", "passes"),
    ]);
}

#[test]
fn a_loss_breaks_all_that_builds_on_it() {
    let mut world = production(&[1]);
    world.take(DB, "hollow");
    world.take_with(DB, "child", INCREMENTAL);
    world.backup("hollow").loss = Some("a volume is missing".into());
    world.expect(&[
        ("check", "Broken, Broken"),
        ("restore latest", "base along 1: [1], backup-passed-over, backup-passed-over"),
    ]);
}

#[test]
fn a_failover_to_before_every_backup_leaves_none() {
    let mut world = World::new();
    let standby = world.standby_of(DB);
    world.take(DB, "base");
    world.promote(standby);
    world.expect(&[("check", "NoBackup"), ("restore latest", "NoBackupOn")]);
}

#[test]
fn an_archiver_has_some_minutes_to_deliver_the_end_of_a_backup() {
    let mut world = production(&[1]);
    world[DB].is_stalled = true;
    world.publish(DB, 2);
    world.take(DB, "later");
    world.expect(&[("check", "passes")]);
    world.wait(3600);
    world.expect(&[
        ("check", "ArchiveBehind"),
        ("restore base", "base along 1: [1], archive-behind"),
    ]);
}

#[test]
fn a_replacement_that_does_not_archive_is_found_by_its_backup() {
    let mut world = production(&[1]);
    let heir = world.copy("latest");
    world.commit(heir, 2);
    world.take(heir, "silent");
    world.expect(&[
        ("check", "NotArchiving"),
        ("restore latest", "silent along 2: [1, 2], archive-behind"),
    ]);
}

#[test]
fn a_history_file_is_wanted_in_the_archive_only_from_a_server_that_archives_there() {
    for (archives, problem) in [(true, "NoHistoryFile"), (false, "NotArchiving")] {
        let mut world = production(&[1]);
        world.is_release_1 = true;
        let heir = world.copy("latest");
        world[heir].archives = archives;
        world.take(heir, "later");
        world.expect(&[("check", problem)]);
        assert_eq!(
            world.repository.planner().unarchived_histories().count(),
            usize::from(archives)
        );
    }
}

#[test]
fn the_backup_of_a_standby_is_as_old_as_its_data_only_if_it_missed_a_commit() {
    for (rows, wanted) in [(&[][..], true), (&[2], false)] {
        let mut world = production(&[1]);
        let standby = world.standby_of(DB);
        rows.iter().for_each(|row| world.publish(DB, *row));
        world.wait(86_400);
        world.take(standby, "replica");
        assert_eq!(is_fresh(&world), wanted, "{rows:?}");
    }
}

#[test]
fn a_partial_segment_after_the_end_shows_a_gap() {
    let mut world = production(&[1]);
    world.commit(DB, 2);
    world.promote_standby_of(DB);
    world.lose_row(1);
    world.expire("--timeline=2").unwrap();
    world.expect(&[("check", "Gap"), ("restore latest", "Gap")]);
}

#[test]
fn a_check_right_after_each_take_still_finds_a_stalled_archiver() {
    let mut world = production(&[1]);
    world[DB].is_stalled = true;
    world.take(DB, "monday");
    world.wait(86_400);
    world.take(DB, "tuesday");
    world.expect(&[("check", "ArchiveBehind")]);
}

#[test]
fn the_backup_of_a_standby_shows_a_stalled_archiver_but_not_an_unfinished_segment() {
    for (is_stalled, wanted) in [(false, "passes"), (true, "ArchiveBehind")] {
        let mut world = production(&[1]);
        world[DB].is_stalled = is_stalled;
        world.publish(DB, 2);
        world.commit(DB, 3);
        let standby = world.standby_of(DB);
        world.take(standby, "replica");
        world.wait(3600);
        world.expect(&[("check", wanted)]);
    }
}
