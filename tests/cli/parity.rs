//! Backups with parity: writing them, and reading them after losses and damage.

use std::fs;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use blockio::{Call, Operation};
use nix::errno::Errno;
use serde_json::Value;
use testkit::Postgres;

use crate::support::{
    Lab, Mount, Mounted, ObjectStore, Runner, Site, Tree, failing_with, files_like, fill, flip,
    has_fuse, margin, once, outputs, seeds, touch,
};

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

/// Each choice of `count` among `names`, with one of the others.
fn sets<'a>(names: &[&'a str], count: usize) -> Vec<(Vec<&'a str>, &'a str)> {
    let sets = (0..1u32 << names.len()).filter(|set| set.count_ones() as usize == count);
    let split = |set: u32| {
        let among =
            |bit| (0..names.len()).filter(move |at| set >> at & 1 == bit).map(|at| names[at]);
        (among(1).collect(), among(0).next().unwrap())
    };
    sets.map(split).collect()
}

#[test]
fn any_m_destinations_may_be_lost_and_one_more_gives_a_list_of_files() {
    let mut lab = Lab::with_source(24);
    let encrypted = format!("--encrypt-to {}", lab.key("key"));
    lab.environment.push(("PBACKUP_IDENTITY", "key".into()));
    let source = Tree::of(lab.path("source"));
    for (count, parity, flags) in [
        (2, 1, "-Z lz4"),
        (4, 1, "-Z zstd:1 --volume-size 3M"),
        (3, 1, "-Z gzip:1"),
        (3, 2, "-Z zstd:level=1,columns"),
        (5, 2, "-Z none"),
        (4, 2, &format!("-Z lz4 --volume-size 5M {encrypted}")),
        (5, 3, &format!("-Z none {encrypted}")),
    ] {
        let (names, all) = (&NAMES[..count], NAMES[..count].join(" "));
        let taken =
            lab.json(&format!("take source -N --parity {parity} {flags} {}", outputs(&all)));
        assert_eq!((margin(&taken), &taken["parity"]), (parity as u64, &parity.into()));
        lab.ok("verify a");
        for (lost, given) in sets(names, parity) {
            lab.without(&lost, || {
                let run = lab.assert_gives_source(&format!("{given} --copy-file-range"), 3);
                run.says(&format!("{:?} was not found", lab.path(lost[0]))).says("pbackup repair");
            });
        }
        let (lost, given) = sets(names, parity).remove(0);
        lab.without(&lost, || {
            assert_eq!(margin(&lab.run(&format!("info {given} --json")).exits(3).json()), 0);
            let verified =
                lab.run(&format!("verify {given} --json")).fails("can still be restored");
            assert_eq!(verified.json()["restorable"], true);
        });
        if count > parity + 1 {
            // Some choices spare all data, but not each one.
            let is_refused = |(lost, given): &(Vec<&str>, &str)| {
                lab.without(lost, || {
                    let run = lab.run(&format!("restore {given} -N -o restored"));
                    if run.status == 3 {
                        Tree::of(lab.path("restored")).assert_equals(&source, flags);
                        lab.remove("restored");
                        return false;
                    }
                    run.fails("cannot be restored").says("file-");
                    assert!(!lab.has("restored"));
                    true
                })
            };
            assert!(sets(names, parity + 1).iter().filter(|it| is_refused(it)).count() > 0);
        }
        lab.remove(&all);
    }
}

#[test]
fn seeded_damage_on_m_destinations_is_made_up_for_and_more_never_gives_wrong_bytes() {
    let mut lab = Lab::with_source(20);
    let encrypted = format!("-Z lz4 --encrypt-to {}", lab.key("key"));
    lab.environment.push(("PBACKUP_IDENTITY", "key".into()));
    let mut refusals = 0;
    for seed in seeds().start * 4..seeds().end * 4 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (parity, flags) =
            (random.usize(1..3), ["-Z none", "-Z zstd:1", &encrypted][seed as usize % 3]);
        lab.ok(&format!(
            "take source -N --parity {parity} --volume-size 5M {flags} {}",
            outputs("a b c d")
        ));
        let whole = NAMES[..4].iter().map(|name| Tree::of(lab.path(name))).collect::<Vec<_>>();
        let mut names = NAMES[..4].to_vec();
        random.shuffle(&mut names);
        let mut damage = |name: &str| {
            for path in
                files_like(lab.path(name), "").iter().filter(|it| !it.ends_with("pbackup.begin"))
            {
                let (size, file) = (
                    path.metadata().unwrap().len(),
                    fs::File::options().write(true).open(path).unwrap(),
                );
                match random.u8(..7) {
                    0 => fs::remove_file(path).unwrap(),
                    1 => file.set_len(random.u64(..size)).unwrap(),
                    2 => file.write_all_at(b"more", size).unwrap(),
                    3 => flip(path, random.u64(..size.min(100))),
                    4 => flip(path, size - 1),
                    _ => flip(path, random.u64(..size)),
                }
            }
        };
        names[..parity].iter().for_each(|name| damage(name));
        lab.assert_gives_source(&format!("{} --copy-file-range", names[0]), 3);
        lab.run("verify a").fails("can still be restored");
        lab.ok(&format!("repair {}", names[0]));
        for (name, whole) in NAMES.iter().zip(&whole) {
            Tree::of(lab.path(name)).assert_equals(whole, &format!("seed {seed}"));
        }

        names[..=parity].iter().for_each(|name| damage(name));
        let run = lab.run(&format!("restore {} -N --copy-file-range -o restored", names[3]));
        if run.status == 3 {
            Tree::of(lab.path("restored"))
                .assert_equals(&Tree::of(lab.path("source")), &format!("seed {seed}"));
        }
        assert!(run.status == 3 || run.status == 1 && !lab.has("restored"), "seed {seed}: {run:?}");
        refusals += usize::from(run.status == 1);
        lab.remove("a b c d restored");
    }
    assert!(refusals > 0);
}

#[test]
fn verify_finds_damage_in_the_parity_with_or_without_the_key() {
    let lab = Lab::with_source(9);
    lab.ok(&format!("take source --parity 1 --encrypt-to {} -o a -o b -o c", lab.key("key")));
    let parity =
        NAMES.iter().flat_map(|name| files_like(lab.path(name), "parity-")).next().unwrap();
    flip(&parity, 5);
    for key in ["", "--identity key"] {
        let run = lab.run(&format!("verify a {key}")).fails("can still be restored");
        run.says(parity.file_name().unwrap().to_str().unwrap()).says("pbackup repair");
    }
    lab.assert_gives_source("a --identity key", 0);
}

#[test]
fn a_disk_that_gives_read_errors_is_read_around_and_not_replaced() {
    let lab = Lab::with_source(20);
    lab.ok(&format!("take source --parity 1 {}", outputs("a b c")));
    let failing = || {
        let volume = lab.fullest_volume("a b c");
        failing_with(Errno::EIO, move |it| it.operation == Operation::Read && it.path == volume)
    };
    lab.run_with("restore @a -o @restored", failing()).exits(3).says("[trouble]");
    Tree::of(lab.path("restored")).assert_equals(&Tree::of(lab.path("source")), "read errors");
    lab.run_with("repair @a", failing())
        .exits(1)
        .says("may be whole")
        .says("Nothing could be repaired");
}

#[test]
fn a_destination_that_fails_is_dropped_for_as_long_as_the_backup_stays_whole() {
    let mut lab = Lab::with_source(30);
    let encrypted = format!("--encrypt-to {}", lab.key("key"));
    lab.environment.push(("PBACKUP_IDENTITY", "key".into()));
    // From the first such call on a file of this kind, the disks fail at every change.
    let failing = |names: &[&str], operation, start: &'static str| {
        let (disks, failed) =
            (Vec::from_iter(names.iter().map(|it| lab.path(it))), AtomicUsize::new(0));
        move |call: Call<'_>| {
            let Some(at) = disks.iter().position(|disk| call.path.starts_with(disk)) else {
                return Ok(());
            };
            let is_first = call.operation == operation
                && call.path.file_name().unwrap().to_string_lossy().starts_with(start);
            let failed =
                failed.fetch_or(usize::from(is_first) << at, Ordering::SeqCst) >> at & 1 == 1;
            if is_first || failed { Err(io::Error::from(Errno::EIO)) } else { Ok(()) }
        }
    };
    let moments = [
        (Operation::Create, "volume"),
        (Operation::Write, "volume"),
        (Operation::Sync, "volume"),
        (Operation::Write, "catalog"),
        (Operation::Sync, "backup_manifest"),
        (Operation::Rename, "pbackup.json"),
    ];
    for (at, (operation, start)) in moments.into_iter().enumerate() {
        for (all, lost) in [("a b", &["a"][..]), ("a b c d", &["a"]), ("a b c d", &["a", "c"])] {
            let flags = ["-Z none", &encrypted][at % 2];
            let take = format!(
                "take @source --parity {} --volume-size 5M {flags} {}",
                lost.len(),
                outputs(all)
            );
            let run = lab.run_with(&format!("{take} --json"), failing(lost, operation, start));
            assert_eq!(
                margin(&run.exits(3).says("[destination-dropped]").json()),
                0,
                "{operation} {start}"
            );
            lab.assert_gives_source("b", 3);
            // What is left on the failed disks does not keep them from being replaced.
            lab.ok(&format!("repair b {}", ["--onto e", "--onto e --onto f"][lost.len() - 1]));
            lab.remove(&lost.join(" "));
            lab.ok("verify b");
            lab.without(&["b"], || lab.assert_gives_source("e", 3));
            lab.remove("a b c d e f");
        }
        let take = format!("take @source --parity 1 {}", outputs("a b c d"));
        lab.run_with(&take, failing(&["a", "c"], operation, start)).fails("Input/output error");
        assert!(!lab.has("b"), "{operation} {start}");
        lab.remove("a c d");
    }

    let gone = lab.path("c");
    let remove = once(
        |call| call.operation == Operation::Write && call.bytes > 1 << 19,
        move || {
            while fs::remove_dir_all(&gone).is_err() {}
        },
    );
    lab.run_with(&format!("take @source --parity 1 {}", outputs("a b c")), remove).exits(3);
    lab.assert_gives_source("a", 3);
}

#[test]
fn a_destination_that_fills_up_leaves_the_promise_as_it_is() {
    let mut lab = Lab::with_source(90);
    let encrypted = format!("--parity 1 --encrypt-to {}", lab.key("key"));
    lab.environment.push(("PBACKUP_IDENTITY", "key".into()));
    for (flags, parity) in
        [("--parity 1 -Z none", 1), ("--parity 2 --volume-size 3M", 2), (&encrypted, 1)]
    {
        let Some(mount) = Mount::new("tmpfs", 12) else { return };
        let small = mount.path.join("a");
        let taken = lab.json(&format!("take source {flags} -o {} -o b -o c -o d", small.display()));
        assert_eq!(
            (&taken["destinations"][0]["filled_up"], margin(&taken)),
            (&true.into(), parity as u64)
        );
        lab.ok("verify b");
        for (lost, given) in sets(&NAMES[1..4], parity) {
            lab.without(&lost, || lab.assert_gives_source(given, 3));
        }
        fs::remove_dir_all(small).unwrap();
        lab.ok("repair b --onto e");
        lab.ok("verify e");
        lab.remove("b c d e");
    }
}

#[test]
fn a_cluster_recovers_from_a_chain_that_has_lost_a_member_and_gets_more_backups() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(&postgres);
    site.ok("init c/pg --add-to a/pg");
    fill(&site.source);
    site.take(&site.source, "--parity 1 --changes hashes");
    touch(&site.source);
    site.take(&site.source, "--parity 1 -i latest --changes hashes");
    let margins =
        |report: Value| Vec::from_iter(report["backups"].as_array().unwrap().iter().map(margin));
    assert_eq!((margins(site.json("list")), margins(site.json("check"))), (vec![1, 1], vec![1, 1]));

    // The parent's loss counts for its child.
    let ids = site.ids();
    site.lab.remove(&format!("c/pg/backups/{}", ids[0]));
    assert_eq!(margins(site.run("check --json").exits(3).says("pbackup repair").json()), [0, 0]);
    assert_eq!(margin(&site.json(&format!("info {}", ids[1]))), 0);
    site.ok("list").says("lacks a part");
    site.ok("expire --unrestorable");
    assert_eq!(site.ids(), ids);

    site.lab.remove("c");
    touch(&site.source);
    let take =
        Lab::take_line(&site.source, &format!("--parity 1 -i {} --changes hashes --json", ids[1]));
    let taken = site.run(&take).exits(3).says("[fewer-copies]").json();
    assert_eq!((&taken["incremental"], margin(&taken)), (&true.into(), 0));
    site.note(&site.source, "after");
    site.run("restore latest --without c/pg -N -o restored").exits(3).says("pbackup repair");
    let restored = site.start("restored");
    restored.wait_for("SELECT NOT pg_is_in_recovery()");
    assert_eq!(restored.contents(), site.source.contents());
}

#[test]
fn a_mount_and_a_copy_heal_as_they_read() {
    let lab = Lab::with_source(20);
    for line in ["init a b c", "take source --repo a --parity 1", "init x", "init y z w"] {
        lab.ok(line);
    }
    lab.remove("b");
    for target in ["x", "y"] {
        lab.run(&format!("copy --repo a --without b --to {target}"))
            .exits(3)
            .says("pbackup repair");
        lab.ok(&format!("verify --repo {target}"));
        lab.assert_gives_source(&format!("latest --repo {target}"), 0);
    }
    let margins = ["x", "y"].map(|repo| margin(&lab.json(&format!("info latest --repo {repo}"))));
    assert_eq!(margins, [0, 1]);
    lab.without(&["z"], || lab.assert_gives_source("latest --repo y --without z", 3));
    if has_fuse() {
        let mounted =
            Mounted::of(lab.run("mount latest --repo a --without b shown --json").exits(3).json());
        Tree::of(&mounted.path).assert_equals(&Tree::of(lab.path("source")), "the mount");
        mounted.unmount();
    }
}

#[test]
fn a_bucket_and_disks_stand_in_for_each_other() {
    let Some(store) = ObjectStore::start() else { return };
    let mut lab = Lab::with_source(30);
    lab.environment = ObjectStore::environment(store.port);
    lab.ok("take source --parity 1 --resume --volume-size 4M -o a -o s3://bucket/b -o c");
    lab.remove("a");
    lab.assert_gives_source("s3://bucket/b", 3);
    lab.ok("repair c --onto s3://bucket/a");
    lab.ok("verify s3://bucket/a");
    lab.remove("c");
    lab.assert_gives_source("s3://bucket/b", 3);
    assert!(store.keys("").iter().all(|key| !key.contains("repairing") && !key.contains("index")));
}

#[test]
fn flags_that_cannot_work_are_refused_and_a_shared_device_is_named() {
    let lab = Lab::with_source(1);
    lab.ok("init x y");
    for (flags, text) in [
        ("--parity 2 -o a -o b", "at least 3 destinations"),
        ("--parity 1 -o a", "at least 2 destinations"),
        ("--parity 2 --repo x", "at least 3 destinations"),
        ("--parity 1 --copies 2 -o a -o b -o c", "either --parity or --copies"),
        ("--parity=-1 -o a -o b", "whole number"),
        ("--volume-size 10 -o a", "with a unit"),
        ("--volume-size 1G -F tar -o a", "only the striped"),
        ("--resume -F plain -o a", "only the striped"),
        (
            &format!("--parity 1 {}", String::from_iter((0..65).map(|n| format!(" -o a{n}")))),
            "at most 64",
        ),
    ] {
        lab.run(&format!("take source {flags}")).exits(2).says(text);
        assert!(!lab.has("a") && !lab.has("a0"));
    }
    lab.ok("take source --parity 1 -o a -o b")
        .says("parity does not cover the loss of that device");
}

#[test]
fn a_member_that_dies_during_a_take_is_dropped_and_the_whole_backup_before_stays() {
    let lab = Lab::with_source(20);
    for line in ["init a b c", "take source --repo a --parity 1"] {
        lab.ok(line);
    }
    let (member, is_dead) = (lab.path("c"), AtomicBool::new(false));
    let dying = failing_with(Errno::EIO, move |call| {
        let is_first = call.operation == Operation::Write && call.bytes > 1 << 19;
        call.path.starts_with(&member) && is_dead.fetch_or(is_first, Ordering::SeqCst)
    });
    lab.run_with("take @source --repo @a --parity 1", dying).exits(3).says("[destination-dropped]");
    lab.assert_gives_source("latest --repo a", 3);

    let margins = || {
        let listed = lab.json("list --repo a");
        Vec::from_iter(listed["backups"].as_array().unwrap().iter().map(margin))
    };
    lab.ok("expire --repo a --keep-full 1").says("does not take the place");
    assert_eq!(margins(), [1, 0]);
    for line in ["repair --repo a", "expire --repo a --keep-full 1"] {
        lab.ok(line);
    }
    assert_eq!(margins(), [1]);
}

#[test]
fn a_stray_file_is_no_loss_and_a_renamed_one_is() {
    let lab = Lab::with_source(9);
    for line in ["init a b c", "take source --repo a --parity 1"] {
        lab.ok(line);
    }
    let shares = ["a", "b", "c"].map(|it| files_like(lab.path(it).join("backups"), "").remove(0));
    for share in &shares {
        let volume = files_like(share, "volume-").remove(0);
        fs::copy(&volume, volume.with_extension("bad")).unwrap();
    }
    let info = || lab.run("info latest --repo a --json").json();
    for line in ["expire --repo a --unrestorable", "check --repo a", "repair --repo a"] {
        lab.ok(line);
    }
    assert_eq!(margin(&info()), 1);
    assert!(files_like(&shares[0], "volume-").iter().any(|it| it.extension().unwrap() == "bad"));

    let volume =
        files_like(&shares[2], "volume-").into_iter().rfind(|it| it.extension().unwrap() != "bad");
    files_like(&shares[2], "volume-")
        .iter()
        .filter(|it| it.extension().unwrap() == "bad")
        .for_each(|it| fs::remove_file(it).unwrap());
    for path in [shares[1].join("catalog.jsonl.zst"), volume.unwrap()] {
        fs::rename(&path, path.with_added_extension("old")).unwrap();
        assert_eq!(margin(&info()), 0);
        lab.ok("expire --repo a --keep-full 1").says("does not take the place");
        lab.ok("repair --repo a");
        assert_eq!(margin(&info()), 1);
    }
}

#[test]
fn the_widest_groups_are_healed_within_a_limit_on_memory() {
    let lab = Lab::with_source(70);
    let names =
        |range: std::ops::Range<u32>| Vec::from_iter(range.map(|n| format!("d{n}"))).join(" ");
    lab.ok(&format!("take source -N -Z none --parity 2 {}", outputs(&names(0..64))));
    lab.remove(&names(1..3));
    let mut limited = std::process::Command::new("prlimit");
    let restore = lab.command("restore d0 -N -j 8 -o restored --accept-warnings backup-defect");
    limited.arg("--data=250000000").arg(restore.get_program()).args(restore.get_args());
    testkit::run(limited.current_dir(lab.path("")));
    Tree::of(lab.path("restored")).assert_equals(&Tree::of(lab.path("source")), "64 destinations");
}

#[test]
fn combine_heals_a_chain_and_gives_its_output_parity() {
    let lab = Lab::with_source(20);
    lab.ok(&format!("take source --parity 1 {}", outputs("a b c")));
    flip(lab.path("source/file-1"), 100_000);
    lab.ok(&format!("take source --parity 1 -i a {}", outputs("d e f")));
    lab.remove("b f");
    let combine = format!("combine a d -F striped --parity 1 {}", outputs("x y z"));
    lab.run(&combine).exits(3).says("pbackup repair");
    lab.remove("a c d e");
    lab.ok("verify x");
    for (lost, given) in sets(&["x", "y", "z"], 1) {
        lab.without(&lost, || lab.assert_gives_source(given, 3));
    }
}
