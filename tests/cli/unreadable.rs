//! What cannot be read in a repository is reported with its cause, and never deleted or replaced.

use std::fs;
use std::path::PathBuf;

use blockio::Call;

use crate::support::{Lab, Run, Runner, Tree};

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
            true => Err(nix::errno::Errno::EIO.into()),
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
