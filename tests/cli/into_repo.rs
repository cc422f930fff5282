//! `combine --into-repo`: a full backup without the server.

use std::fs;
use std::process::Command;

use serde_json::json;
use testkit::{Postgres, run};

use crate::support::{Lab, Mount, Runner, Site, Tree, fill, flip, noise, sample_tree, touch};

/// Of seven pieces that compress to a half.
fn write_large(lab: &Lab, name: &str, seed: u64) {
    let bytes: Vec<_> = noise(seed, 26 << 20).into_iter().map(|byte| byte & 15).collect();
    fs::write(lab.path(name), bytes).unwrap();
}

/// A full backup and two incrementals, in which files are changed, grow and shrink.
fn chain(lab: &Lab, members: &str, flags: &str) {
    sample_tree(&lab.path("source"));
    write_large(lab, "source/changed", 1);
    write_large(lab, "source/same", 2);
    fs::write(lab.path("source/grows"), noise(3, 4 << 20)).unwrap();
    fs::write(lab.path("source/shrinks"), noise(4, 9 << 20)).unwrap();
    lab.ok(&format!("init {members}"));
    for step in 0..3 {
        lab.ok(&format!("take source --repo a -i latest {flags}"));
        if step < 2 {
            flip(lab.path("source/changed"), 5 << (20 + step));
            for (name, bytes) in [("grows", (5 + step) << 20), ("shrinks", (8 - 4 * step) << 20)] {
                fs::File::options()
                    .write(true)
                    .open(lab.path("source").join(name))
                    .unwrap()
                    .set_len(bytes)
                    .unwrap();
            }
        }
    }
}

#[track_caller]
fn assert_restores(lab: &Lab) {
    lab.ok("restore latest --repo a -N -o restored");
    Tree::of(lab.path("restored")).assert_equals(&Tree::of(lab.path("source")), "latest");
    lab.remove("restored");
}

#[test]
fn it_takes_the_place_of_the_chain_in_every_stored_form_and_keeps_that_form() {
    for flags in [
        "-Z none",
        "-Z lz4 --copies 2",
        "-Z gzip:1",
        "-Z zstd:level=1,columns --parity 1",
        "--encrypt-to",
    ] {
        let mut lab = Lab::new();
        let key = lab.key("key");
        lab.environment.push(("PBACKUP_IDENTITY", "key".into()));
        let flags = flags.replace("--encrypt-to", &format!("--encrypt-to {key}"));
        chain(&lab, "a b", &flags);
        let before = lab.json("info latest --repo a");
        assert_eq!(lab.json("combine latest --repo a --into-repo -n")["dry_run"], true);
        let full = lab.json("combine latest --repo a --into-repo");
        for key in ["compression", "copies", "parity", "recipients"] {
            assert_eq!(full[key], before[key], "{key} with {flags}");
        }
        assert_eq!(lab.json("combine latest --repo a --into-repo")["id"], full["id"]);
        assert_eq!(lab.json("expire --repo a --keep-full 1")["kept"], json!([full["id"]]));
        assert_restores(&lab);

        flip(lab.path("source/same"), 9 << 20);
        let child = lab.json(&format!("take source --repo a -i latest {flags}"));
        assert!(child["bytes"].as_u64() < Some(100_000), "{child}");
        lab.ok("verify --repo a");
        assert_restores(&lab);
    }
}

#[test]
fn it_shares_blocks_on_each_member_and_still_unpacks_with_tar() {
    for (filesystem, codec, program) in
        [("xfs", "zstd", "zstd -dc"), ("btrfs", "lz4", "lz4 -dc"), ("xfs", "none", "cat")]
    {
        let Some(mount) = Mount::new(filesystem, 1024) else { return };
        let lab = Lab::inside(&mount.path);
        chain(&lab, "a b", &format!("-Z {codec}"));
        mount.remount();
        let free = mount.free_bytes();
        let full = lab.json("combine latest --repo a --into-repo");
        let [stored, shared] =
            [&full["stored_bytes"], &full["copy"]["shared_bytes"]].map(|it| it.as_u64().unwrap());
        mount.remount();
        let used = free - mount.free_bytes();
        assert!(2 * shared > stored && used < stored - shared * 3 / 4, "{used} for {full}");
        lab.ok("expire --repo a --keep-full 1");
        lab.ok("verify --repo a");
        assert_restores(&lab);
        let script = format!(
            "mkdir out; for it in [ab]/backups/*/volume-*; do {program} <$it | tar -x -C out; done; cd out
             for it in changed same grows; do cat parts/$it/* >data/$it; done"
        );
        run(Command::new("bash")
            .args(["-eo", "pipefail", "-c", &script])
            .current_dir(lab.path("")));
        for name in ["changed", "same", "grows", "shrinks"] {
            assert!(
                fs::read(lab.path("out/data").join(name)).unwrap()
                    == fs::read(lab.path("source").join(name)).unwrap(),
                "{name}"
            );
        }
    }
}

#[test]
fn one_of_an_older_backup_is_not_the_latest_and_another_form_is_another_backup() {
    let lab = Lab::new();
    chain(&lab, "a b", "");
    let ids = || {
        Vec::from_iter(
            lab.json("list --repo a")["backups"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["id"].as_str().unwrap().to_owned()),
        )
    };
    let [_, older, newest] = &ids()[..] else { panic!() };
    lab.ok(&format!("combine {older} --repo a --into-repo"));
    assert_restores(&lab);
    lab.ok("expire --repo a --keep-full 1 --keep-daily 1");
    assert!(ids().contains(newest));
    assert_restores(&lab);
    lab.ok("combine latest --repo a --into-repo");
    assert_eq!(lab.json("combine latest --repo a --into-repo --copies 2")["copies"], 2);
}

#[test]
fn it_counts_as_the_full_backup_of_the_week() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::without_repository(&postgres);
    fs::create_dir(site.lab.path("files")).unwrap();
    fs::write(site.lab.path("files/one"), "one").unwrap();
    site.ok("init a/pg");
    let take = |days: &str| {
        site.with_clock(days, "take files -i latest --full-every 7d --json").exits(0).json()["incremental"].clone()
    };
    assert!(take("-9d") == false && take("-5d") == true);
    site.ok("combine latest --into-repo");
    assert!(take("+0") == true && take("+3d") == false);
}

#[test]
fn a_damaged_frame_is_healed_or_refused_and_never_passed_on() {
    for (flags, status) in [("--parity 1", 3), ("", 1)] {
        let lab = Lab::new();
        chain(&lab, "a b", flags);
        let ids = || lab.json("list --repo a")["backups"].as_array().unwrap().clone();
        let first = ids()[0]["id"].as_str().unwrap().to_owned();
        let volume = lab.fullest_volume(&format!("a/backups/{first} b/backups/{first}"));
        let bytes = volume.metadata().unwrap().len();
        (1..8).for_each(|eighth| flip(&volume, bytes * eighth / 8));
        lab.run("combine latest --repo a --into-repo").exits(status).says("damaged");
        assert_eq!(ids().len(), if status == 1 { 3 } else { 4 });
        if status == 3 {
            lab.ok("verify latest --repo a");
            assert_restores(&lab);
        }
    }
}

#[test]
fn a_cluster_recovers_from_it_and_from_what_builds_on_it() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    let source = &site.source;
    source.set("summarize_wal", "on");
    source.reload();
    fill(source);
    source.sql("CREATE TABLE still AS SELECT * FROM t");
    for flags in ["", "-i latest", "-i latest -X none"] {
        site.take(source, flags);
        touch(source);
    }
    for line in [
        "combine latest --into-repo -o x",
        "combine latest --into-repo -F plain",
        "combine ./x --into-repo",
    ] {
        site.run(line).exits(2);
    }
    assert_eq!(site.ok("combine latest --into-repo").log, "");
    let full = site.ids().pop().unwrap();
    let child = site.take(source, "-i latest");
    assert_eq!(site.json("expire --keep-full 1")["kept"], json!([full, child]));
    site.note(source, "last");
    ["check", "verify"].iter().for_each(|line| _ = site.ok(line));
    for backup in [full, child] {
        let restored = site.restore(&backup);
        restored.wait_for("SELECT NOT pg_is_in_recovery()");
        assert_eq!(restored.contents(), source.contents());
    }
}
