//! One suite for every copy method, on filesystems that share blocks and on one that may not.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use blockio::{Call, Operation};
use nix::errno::Errno;
use testkit::{Cluster, Postgres};

use crate::support::{Lab, Mount, Runner, Tree, file_of, fill, flip, touch};

const METHODS: [&str; 6] = [
    "--copy",
    "--copy-file-range",
    "--copy-file-range --trust-inputs",
    "--clone",
    "--link",
    "--link --trust-inputs",
];

/// A full backup and two incrementals in each form, all of the same three states.
fn chains(lab: &Lab, postgres: &Postgres) -> Cluster {
    let source = Cluster::builder(postgres).setting("autovacuum", "off").start();
    fill(&source);
    for step in 0..3 {
        for (name, flags) in [("plain", "-F plain"), ("none", "-Z none"), ("zstd", "-Z zstd:1")] {
            let parent = if step == 0 { String::new() } else { format!("-i {name}{}", step - 1) };
            lab.take(&source, &format!("-N {flags} {parent} -o {name}{step}"));
        }
        if step < 2 {
            touch(&source);
            source.sql("DELETE FROM t WHERE id > (SELECT max(id) - 2000 FROM t); VACUUM t");
        }
    }
    lab.take(&source, "-N -i plain0 -o mixed");
    source
}

fn suite(filesystem: &str, can_share: bool) {
    let Some((postgres, mount)) = Postgres::newest().zip(Mount::new(filesystem, 1024)) else {
        return;
    };
    let lab = Lab::inside(&mount.path);
    let source = chains(&lab, &postgres);
    let inputs = Tree::exactly(lab.path("plain0"));
    for (chain, is_shareable) in
        [("plain2", true), ("none2", true), ("mixed", true), ("zstd2", false)]
    {
        lab.ok(&format!("combine {chain} -N -o expected"));
        let tree = |name| Tree::of(lab.path(name)).without(&["pg_wal/pbackup"]);
        let expected = tree("expected");
        for method in METHODS {
            let (what, free) = (format!("{filesystem}: {chain} {method}"), mount.free_bytes());
            let run = lab.run(&format!("combine {chain} {method} -o out --json"));
            let shares = can_share && is_shareable && method.contains("--c") && method != "--copy";
            if method == "--clone" && !shares || method.contains("link") && chain != "plain2" {
                run.fails(method.split(' ').next().unwrap());
                assert!(!lab.has("out"), "{what}");
                continue;
            }
            // The manifests are compared too, and with them the derived checksums.
            let result = run.exits(0).json();
            tree("out").assert_equals(&expected, &what);
            let (copy, bytes) = (&result["copy"], result["bytes"].as_u64().unwrap());
            assert_eq!(
                copy["shared_bytes"].as_u64().unwrap() > bytes / 10 * 6,
                shares,
                "{what}: {copy}"
            );
            if shares {
                assert!(free.saturating_sub(mount.free_bytes()) < bytes / 2, "{what}");
            } else if method.contains("range") {
                assert!(copy["why_not_shared"].is_string(), "{what}");
            }
            let links = |name| lab.path("out").join(name).metadata().unwrap().nlink();
            assert_eq!(links("base/1/1259") > 1, method.contains("link"), "{what}");
            assert_eq!((links("global/pg_control"), links("backup_label")), (1, 1));
            lab.remove("out");
        }
        lab.remove("expected");
    }
    lab.assert_restores(&source, "plain2 --copy-file-range").sql("UPDATE t SET n = -5; CHECKPOINT");
    Tree::exactly(lab.path("plain0")).assert_equals(&inputs, "the input");
}

#[test]
fn every_method_gives_the_same_output_on_xfs() {
    suite("xfs", true);
}

#[test]
fn every_method_gives_the_same_output_on_btrfs() {
    suite("btrfs", true);
}

#[test]
fn every_method_gives_the_same_output_on_ext4() {
    suite("ext4", false);
}

#[test]
fn trusting_reads_little_and_damage_that_it_missed_fails_a_later_verify() {
    let Some(postgres) = Postgres::newest() else { return };
    let lab = Lab::new();
    let source = chains(&lab, &postgres);
    flip(lab.path("plain0").join(file_of(&source, "t")), 8192 * 3 + 5000);
    flip(lab.path("plain0/base/1/1259"), 5000);
    let (full, read) = (lab.path("plain0"), Arc::new(AtomicU64::new(0)));
    let counted = Arc::clone(&read);
    let count = move |call: Call<'_>| {
        if call.operation == Operation::Read && call.path.starts_with(full.join("base")) {
            counted.fetch_add(call.bytes, Ordering::Relaxed);
        }
        Ok(())
    };
    let result = lab
        .run_with("combine @plain2 --copy-file-range --trust-inputs --json -o @out", count)
        .exits(0)
        .json();
    assert!(
        read.load(Ordering::Relaxed) < result["bytes"].as_u64().unwrap() / 5,
        "{read:?} of {result}"
    );

    let damaged = serde_json::json!(["base/1/1259", file_of(&source, "t")]);
    assert_eq!(
        lab.run("verify out --json").exits(1).json()["backups"][0]["affected_files"],
        damaged
    );
    let stock = Command::new(postgres.bindir().join("pg_verifybackup"))
        .arg(lab.path("out"))
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&stock.stderr).matches("checksum mismatch").count(), 2);
}

#[test]
fn only_a_missing_feature_makes_a_method_fall_back() {
    let lab = Lab::new();
    crate::support::sample_tree(&lab.path("source"));
    lab.ok("take source -Z none -o full");
    for (errno, falls_back) in [
        (Errno::EOPNOTSUPP, true),
        (Errno::EXDEV, true),
        (Errno::EIO, false),
        (Errno::ENOSPC, false),
    ] {
        for failing in [Operation::Clone, Operation::CopyRange] {
            let hook = move |call: Call<'_>| match call.operation {
                operation if operation == failing => Err(errno.into()),
                Operation::Clone => Err(Errno::EOPNOTSUPP.into()),
                _ => Ok(()),
            };
            let run =
                lab.run_with("combine @full --copy-file-range --trust-inputs -N -o @out", hook);
            if falls_back {
                run.exits(0).says("nothing was shared, because");
                Tree::of(lab.path("out"))
                    .assert_equals(&Tree::of(lab.path("source")), "the restore");
                fs::remove_dir_all(lab.path("out")).unwrap();
            } else {
                run.fails(errno.desc().split(' ').next_back().unwrap());
                assert!(!lab.has("out"));
            }
        }
    }
}
