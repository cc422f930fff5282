//! Calendar rules and holds, which keep backups without the WAL between them.

use std::collections::BTreeSet;
use std::fs;

use jiff::civil::date;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use testkit::Postgres;

use crate::support::{Runner, Site, files_like};

fn recovered_notes(site: &Site, arguments: &str) -> String {
    let server = site.restore(arguments);
    server.wait_for("SELECT NOT pg_is_in_recovery()");
    Site::notes(&server)
}

fn lose(site: &Site, segment: &str) {
    let folders =
        ["a", "b", "c"].map(|it| site.lab.path(format!("{it}/pg/wal/{}", &segment[..16])));
    folders
        .iter()
        .flat_map(|it| files_like(it, segment))
        .for_each(|it| fs::remove_file(it).unwrap());
}

#[test]
fn a_copy_gets_a_hole_for_wal_that_it_never_had_and_a_gap_for_what_it_has_lost() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    for line in ["init --upgrade a/pg", "init far", "init --upgrade far"] {
        site.ok(line);
    }
    let (mut ids, mut copied) = (Vec::new(), Vec::new());
    for night in 0..3 {
        site.note(&site.source, "missed");
        ids.push(site.take(&site.source, ""));
        copied.push(site.note(&site.source, "copied"));
        site.note(&site.source, "copied");
        site.ok(&format!("hold {}", ids[night]));
        site.ok("expire --keep-full 1");
        assert_eq!(site.ok("copy --to far").log.contains("before it was copied"), night > 0);
        site.ok("check --repo far");
    }
    assert_eq!(site.ok("copy --to far").log, "");
    assert_eq!(
        recovered_notes(&site, &format!("{} --repo far", ids[0])).split(' ').next(),
        Some("missed")
    );

    let folder = site.lab.path(format!("far/wal/{}", &copied[1][..16]));
    fs::remove_file(&files_like(&folder, &copied[1])[0]).unwrap();
    site.run("copy --to far");
    site.run("check --repo far").exits(1).says(&format!("gap at {}", copied[1]));
}

#[test]
fn a_copy_replays_all_that_it_has_before_a_hole_and_a_loss_there_stays_a_gap() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    for line in ["init --upgrade a/pg", "init far", "init --upgrade far"] {
        site.ok(line);
    }
    let held = site.take(&site.source, "");
    let [_, second, _] = ["a", "b", "c"].map(|note| site.note(&site.source, note));
    site.ok("copy --to far");
    site.ok(&format!("hold {held}"));
    site.note(&site.source, "missed");
    site.take(&site.source, "");
    site.note(&site.source, "last");
    site.ok("expire --keep-full 1");
    site.ok("copy --to far").says("before it was copied");
    assert_eq!(recovered_notes(&site, &format!("{held} --repo far")), "a b c");

    let folder = site.lab.path(format!("far/wal/{}", &second[..16]));
    let oldest = files_like(&folder, "0000").into_iter();
    oldest
        .filter(|file| file.file_name().unwrap().to_str().unwrap()[..24] <= second[..])
        .for_each(|file| fs::remove_file(file).unwrap());
    site.run("copy --to far");
    site.run("check --repo far").exits(1).says("gap at");
}

#[test]
fn a_standby_is_not_left_to_wait_in_silence_at_a_hole_or_at_the_end_of_an_old_timeline() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.ok("init --upgrade a/pg");
    let held = site.take(&site.source, "");
    site.ok(&format!("hold {held}"));
    ["a", "b"].iter().for_each(|note| _ = site.note(&site.source, note));
    let in_hole = site.source.sql("SELECT pg_current_wal_lsn()");
    site.note(&site.source, "c");
    site.take(&site.source, "");
    site.ok("expire --keep-full 1");
    let standby = |flags: &str| site.run(&format!("restore {flags} --standby -n -o standby"));
    standby(&format!("latest --target-lsn {in_hole}")).exits(1).says(&held);
    standby(&held).exits(3).says("[archive-gap]");
    standby("latest --target-lsn 1/0").exits(0);

    let next = site.source.standby();
    site.source.stop();
    next.promote();
    site.note(&next, "d");
    standby("latest --target-lsn 1/0 --target-timeline 1").exits(1);
    standby("latest --target-lsn 1/0").exits(0);
}

#[test]
fn a_backup_of_another_timeline_does_not_turn_a_hole_into_a_gap() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.ok("init --upgrade a/pg");
    site.note(&site.source, "old");
    let held = site.take(&site.source, "-X none");
    site.ok(&format!("hold {held}"));
    for _ in 0..6 {
        site.note(&site.source, "expired");
    }
    site.take(&site.source, "-X none");
    site.ok("expire --keep-full 1");
    site.source.stop();
    site.run(&format!("restore {held} -N -o new --replace"));
    let new = site.start("new");
    new.wait_for("SELECT NOT pg_is_in_recovery()");
    site.take(&new, "-X none");
    assert_eq!(recovered_notes(&site, &format!("{held} --target-timeline current")), "old");
}

#[test]
fn a_held_backup_outlasts_every_rule_and_the_hole_after_it_is_no_gap() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let source = &site.source;
    site.note(source, "one");
    let full = site.take(source, "");
    site.note(source, "two");
    let held = site.take(source, "-i latest -X none");
    site.note(source, "three");
    let inside = Site::now(source);
    site.note(source, "four");
    let newest = site.take(source, "");
    site.note(source, "five");

    site.run(&format!("hold {held}")).fails("init --upgrade");
    site.ok("init --upgrade a/pg");
    site.run(&format!("hold {held} --until 2001-01-01")).exits(2).says("has passed");
    site.run("hold 1999").fails("no complete backup");
    site.ok(&format!("hold {held} --until 2999-12-31")).says("2999-12-31 23:59:59");
    site.ok("list").says("(held until 2999-12-31");
    site.run(&format!("expire {held}")).fails("--release");
    site.ok("expire --keep-full 1 -n")
        .says(&format!("{held}: it is held"))
        .says(&format!("{full}: {held} builds on it"));
    let expired = site.json("expire --keep-full 1");
    assert!(
        expired["kept"] == json!([full, held, newest]) && expired["wal_files"].as_u64() > Some(2)
    );

    for line in [
        "check",
        "verify",
        "find",
        "init c/pg --add-to a/pg",
        "init far",
        "copy --to far",
        "check --repo far",
    ] {
        assert!(!site.ok(line).log.contains("warning"), "{line}");
    }
    assert_eq!(files_like(site.lab.path("c/pg"), "pbackup-hold.").len(), 1);
    assert_eq!(recovered_notes(&site, &full), "one");
    assert_eq!(recovered_notes(&site, &held), "one two");
    assert_eq!(recovered_notes(&site, "latest"), "one two three four five");
    site.run(&format!("restore latest -o inside --target-time {inside}")).fails("was not kept");

    // What a held backup needs is no part of the hole, and without it the backup waits for its repair.
    let start = site.json(&format!("info {held}"))["cluster"]["start_lsn"].clone();
    let needed = source.sql(&format!("SELECT pg_walfile_name('{}')", start.as_str().unwrap()));
    lose(&site, &needed);
    site.run("check").exits(1).says(&held);
    site.ok("repair --from far");
    assert_eq!(recovered_notes(&site, &held), "one two");

    // A loss after the hole is still a gap.
    let lost = site.note(source, "six");
    site.note(source, "seven");
    lose(&site, &lost);
    site.run("check").exits(1).says(&format!("gap at {lost}"));

    site.ok(&format!("hold {held} --release"));
    assert_eq!(site.json("expire --keep-full 1")["removed"], json!([held, full]));
}

#[test]
fn after_a_failover_into_a_hole_check_asks_for_a_backup_and_restore_warns() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.ok("init --upgrade a/pg");
    let held = site.take(&site.source, "");
    site.ok(&format!("hold {held}"));
    site.note(&site.source, "in the hole");
    let behind = site.source.standby();
    behind.stop();
    site.note(&site.source, "lost");
    site.take(&site.source, "");
    site.ok("expire --keep-full 1");
    site.source.crash();
    behind.start();
    behind.promote();
    site.note(&behind, "later");
    site.run("check").exits(1).says("no backup can be recovered along");
    assert_ne!(site.run("restore latest -N -o short").status, 0);
}

#[test]
fn a_hold_keeps_a_backup_of_a_timeline_that_is_given_up() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.ok("init --upgrade a/pg");
    site.take(&site.source, "");
    let rehearsal = site.source.standby();
    rehearsal.promote();
    site.note(&rehearsal, "rehearsed");
    let held = site.take(&rehearsal, "-X none -i latest");
    site.note(&rehearsal, "later");
    rehearsal.stop();
    site.note(&site.source, "production");
    site.ok(&format!("hold {held}"));
    site.ok("expire --timeline 2 --accept-warnings timeline-pinned");
    site.ok("expire --keep-full 1");
    site.ok("check");
    assert_eq!(
        recovered_notes(&site, &format!("{held} --target-immediate --accept-warnings all")),
        "rehearsed"
    );

    site.ok(&format!("combine {held} --into-repo")).says("so is the new backup");
    site.ok(&format!("hold {held} --release"));
    let newest = site.take(&site.source, "");
    site.ok("expire --keep-full 1");
    assert_eq!(site.ids(), [newest]);
}

/// Sets the clocks back by `nights`, takes a backup `every` few of them up to today, and expires after each.
fn nightly(nights: i64, every: usize) {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let (source, rules) =
        (&site.source, "--keep-daily 3 --keep-weekly 2 --keep-monthly 3 --keep-yearly 3");
    let mut taken = Vec::new();
    for (count, days_ago) in
        (0..nights).step_by(every).collect::<Vec<_>>().into_iter().rev().enumerate()
    {
        let offset = format!("-{days_ago}d");
        source.stop();
        source.start_with(&Site::clock(&offset));
        source.sql(&format!("TRUNCATE log; INSERT INTO log (note) VALUES ('{days_ago}')"));
        let flags =
            format!("-N -i latest --full-every 7d {}", if count % 3 == 0 { "-X none" } else { "" });
        let take = site.with_clock(
            &offset,
            &format!("{} --json", crate::support::Lab::take_line(source, &flags)),
        );
        taken.push((days_ago, take.exits(0).json()["id"].as_str().unwrap().to_owned()));
        site.note(source, "later");
        for line in [&format!("expire {rules}"), "check"] {
            assert_eq!(site.with_clock(&offset, line).exits(0).log, "", "{days_ago} days ago");
        }
    }

    let listed = site.json("list");
    let day = |id: &str| {
        let backups = listed["backups"].as_array().unwrap().iter();
        let time = backups
            .filter(|it| it["id"] == id)
            .map(|it| it["consistent_at"].as_str().unwrap())
            .next();
        let ago = taken.iter().find(|it| it.1 == id).unwrap().0;
        let time = time.map_or(Timestamp::now() - SignedDuration::from_hours(24 * ago), |it| {
            it.parse().unwrap()
        });
        jiff::tz::TimeZone::UTC.to_datetime(time).date()
    };
    type Period = fn(jiff::civil::Date) -> i64;
    let periods: [(usize, Period); 4] = [
        (3, |day| day.duration_since(date(2001, 1, 1)).as_hours() / 24),
        (2, |day| day.duration_since(date(2001, 1, 1)).as_hours() / 24 / 7),
        (3, |day| i64::from(day.year()) * 12 + i64::from(day.month())),
        (3, |day| day.year().into()),
    ];
    let kept = BTreeSet::from_iter(site.ids());
    for (count, period) in periods {
        let mut newest_first = Vec::from_iter(taken.iter().rev().map(|(_, id)| id));
        newest_first.dedup_by_key(|id| period(day(id)));
        assert!(newest_first.iter().take(count).all(|id| kept.contains(*id)), "{kept:?}");
    }
    let reasons = site
        .ok(&format!("expire {rules} -n"))
        .says("Would remove 0 backups")
        .says("--keep-yearly keeps it for 20")
        .out;
    assert_eq!(reasons.matches("stays").count(), kept.len());
    assert!(
        kept.len() < taken.len()
            && listed["wal_segments"].as_u64().unwrap() as usize <= 2 * kept.len() + 2,
        "{listed}"
    );
    for (days_ago, id) in taken.iter().filter(|(_, id)| kept.contains(id)) {
        let later = if *days_ago == 0 { " later" } else { "" };
        assert_eq!(recovered_notes(&site, id), format!("{days_ago}{later}"));
    }
}

#[test]
fn calendar_rules_keep_the_newest_of_each_period_and_check_passes_throughout() {
    if testkit::is_slow_run() { nightly(3 * 365, 1) } else { nightly(500, 29) }
}
