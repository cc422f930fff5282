//! What cannot be read in a repository is reported with its cause, and never deleted or replaced.

use std::fs;
use std::path::PathBuf;

use blockio::Call;
use nix::errno::Errno;

use crate::support::{Lab, Run, Runner, Site, Tree, flip};

/// A full backup and an incremental one in `repo`, with their ids.
fn chain(flags: &str) -> (Lab, [String; 2]) {
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    lab.ok("init repo/a repo/b");
    let ids = ["", "-i latest"].map(|parent| {
        fs::write(lab.path("source/file"), format!("taken with {parent:?}")).unwrap();
        let report = lab.json(&format!("take source --repo repo/a {parent} {flags}"));
        report["id"].as_str().unwrap().to_owned()
    });
    (lab, ids)
}

/// Nothing in `folders` can be read, but anything could be removed.
fn run_without(lab: &Lab, folders: &[String], line: &str) -> Run {
    let folders: Vec<PathBuf> = folders.iter().map(|folder| lab.path(folder)).collect();
    lab.run_with(line, move |call: Call<'_>| {
        let is_inside = folders.iter().any(|folder| call.path.starts_with(folder));
        match is_inside && call.operation != blockio::Operation::Remove {
            true => Err(Errno::EIO.into()),
            false => Ok(()),
        }
    })
}

#[test]
fn check_names_the_cause_and_expire_deletes_nothing() {
    for flags in ["", "--copies 2"] {
        let (lab, [full, _]) = chain(flags);
        lab.ok("take source --repo repo/a");
        let (before, folders) = (Tree::of(lab.path("repo")), [format!("repo/b/backups/{full}")]);
        for (line, status) in [("list", 0), ("check", 1), ("expire --keep-full 1", 1)] {
            let line = format!("{line} --repo @repo/a");
            run_without(&lab, &folders, &line).exits(status).says("Input/output error");
        }
        Tree::of(lab.path("repo")).assert_equals(&before, "the repository");
    }
}

#[test]
fn copy_never_replaces_what_the_target_may_hold() {
    let (lab, [full, _]) = chain("");
    lab.ok("init far/a far/b");
    lab.ok(&format!("copy {full} --repo repo/a --to far/a"));
    let before = Tree::of(lab.path("far"));
    let folders = ["a", "b"].map(|member| format!("far/{member}/backups/{full}"));
    let copy = "copy --repo @repo/a --to @far/a";

    run_without(&lab, &folders, copy).exits(1).says("is unknown").says("its parent was not");
    run_without(&lab, &folders[1..], &format!("{copy} {full}")).exits(1).says("Input/output error");

    Tree::of(lab.path("far")).assert_equals(&before, "the target");
    lab.ok("copy --repo repo/a --to far/a");
    lab.ok("restore latest --repo far/a -o out");
    Tree::of(lab.path("out")).assert_equals(&Tree::of(lab.path("source")), "the restore");
}

#[test]
fn a_member_whose_backups_cannot_be_listed_can_be_done_without() {
    let (lab, _) = chain("--copies 2");
    let (folders, restore) = (["repo/b/backups".into()], "restore latest --repo @repo/a -o @out");
    run_without(&lab, &folders, restore).fails("--without");

    let run = run_without(&lab, &folders, &format!("{restore} --without @repo/b")).exits(0);

    assert!(lab.has("out"), "{run:?}");
    Tree::of(lab.path("out")).assert_equals(&Tree::of(lab.path("source")), "the restore");
}

#[test]
fn trouble_is_named_by_every_command_and_never_taken_for_damage() {
    use blockio::Operation::{Open, Read, Stat};
    let (lab, [full, newest]) = chain("");
    lab.ok("init far");
    let before = Tree::of(lab.path("repo"));
    let kinds =
        [(Errno::ETIMEDOUT, &[Read][..]), (Errno::EAGAIN, &[Open]), (Errno::EACCES, &[Open, Stat])];
    let lines = [
        "verify",
        "verify latest",
        "check",
        "list",
        "info latest",
        "restore latest -o @out",
        "combine latest -o @out",
        "copy --to @far",
        "expire --unrestorable",
    ];
    let parts = ["volume-", "catalog", "pbackup.json", "b/backups/2"];
    for ((errno, operations), id) in kinds.into_iter().flat_map(|it| [(it, &full), (it, &newest)]) {
        for (part, line) in parts.into_iter().flat_map(|part| lines.map(|line| (part, line))) {
            let (root, id) = (lab.path("repo"), id.clone());
            let run = lab.run_with(&format!("{line} --repo @repo/a"), move |call: Call<'_>| {
                let path = call.path.to_string_lossy();
                let is_hit =
                    call.path.starts_with(&root) && path.contains(&id) && path.contains(part);
                match is_hit && operations.contains(&call.operation) {
                    true => Err(errno.into()),
                    false => Ok(()),
                }
            });
            let said = format!("{}{}", run.out, run.log);
            let is_blamed = ["damage", "cannot be restored", "is missing", "broken", "not found"];
            let is_named = run.status == 0 || said.contains("trouble");
            assert!(
                is_named && !is_blamed.iter().any(|it| said.contains(it)),
                "{errno} on {part}: {run:#?}"
            );
            assert!(run.status == 1 || line != "verify", "{errno} on {part}: {run:#?}");
            lab.remove("out");
        }
    }
    Tree::of(lab.path("repo"))
        .without(&["a/pbackup-last-verify", "b/pbackup-last-verify"])
        .assert_equals(&before, "the repository");
}

#[test]
fn trouble_with_one_copy_costs_nothing_and_hides_no_damage_elsewhere() {
    let (lab, [full, newest]) = chain("--copies 2");
    let folders = [format!("repo/a/backups/{full}")];
    let restore =
        run_without(&lab, &folders, "restore latest --repo @repo/a -o @out --json").exits(0);
    let codes = restore.json()["warning_codes"].as_array().unwrap().clone();
    assert!(!codes.is_empty() && codes.iter().all(|code| code == "trouble"), "{}", restore.log);
    Tree::of(lab.path("out")).assert_equals(&Tree::of(lab.path("source")), "the restore");

    let verify = |folders: &[String]| {
        run_without(&lab, folders, "verify --repo @repo/a --json").exits(1).json()
    };
    let report = verify(&folders);
    assert_eq!(report["problems"], report["troubles"]);
    assert!(report["backups"][0]["restorable"] == true && report["backups"][0]["intact"].is_null());

    flip(lab.fullest_volume(&format!("repo/b/backups/{newest}")), 5);
    assert_eq!(verify(&folders)["backups"][1]["intact"], false);
}

#[test]
fn wal_that_cannot_be_read_is_not_mended() {
    let Some(postgres) = testkit::Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.take(&site.source, "-N");
    let copies = site.stored(&site.note(&site.source, "one"));
    site.source.stop();
    let (before, closed) = (Tree::of(site.lab.path("a/pg/wal")), copies[0].clone());
    let written = || closed.metadata().unwrap().modified().unwrap();
    let first_written = written();
    for line in ["check --mend", "verify"] {
        let closed = closed.clone();
        let run = site.lab.run_with(&format!("{line} --repo @a/pg"), move |call: Call<'_>| {
            match call.path == closed && call.operation == blockio::Operation::Open {
                true => Err(Errno::ETIMEDOUT.into()),
                false => Ok(()),
            }
        });
        assert!(!run.fails("trouble").log.contains("damage"));
    }
    Tree::of(site.lab.path("a/pg/wal")).assert_equals(&before, "the archive");
    assert_eq!(written(), first_written);
}

#[test]
fn a_source_that_cannot_be_read_is_no_trouble_with_stored_data() {
    let (lab, _) = chain("");
    let run = run_without(&lab, &["source/file".into()], "take @source -o @out");
    assert!(!run.fails("Input/output error").log.contains("trouble"));
}

#[test]
fn a_member_that_is_away_has_not_damaged_its_backups() {
    let (lab, _) = chain("");
    fs::rename(lab.path("repo/b"), lab.path("away")).unwrap();
    for line in ["verify", "check"] {
        let run = lab.run(&format!("{line} --repo repo/a")).fails("absent");
        assert!(!format!("{}{}", run.out, run.log).contains("damage"), "{run:#?}");
    }
}

#[test]
fn an_incremental_names_the_trouble_with_its_ancestors() {
    for (unread, parent) in [(0, "latest"), (1, "latest"), (0, "")] {
        let (lab, ids) = chain("");
        let folders = ["a", "b"].map(|member| format!("repo/{member}/backups/{}", ids[unread]));
        let parent = if parent.is_empty() { &ids[1] } else { parent };
        let line = format!("take @source --repo @repo/a -i {parent}");
        let run = run_without(&lab, &folders[unread..], &line).says("trouble");
        assert!(!run.log.contains("damage") && !run.log.contains("cannot be restored"), "{run:#?}");
    }
}
