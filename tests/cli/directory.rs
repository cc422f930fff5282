//! Backups of ordinary directories. None of these needs a server.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, lchown};

use blockio::{Call, Operation};

use crate::support::{Lab, Runner, Tree, noise, once, sample_tree};

#[test]
fn every_codec_gives_back_the_exact_tree() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    if testkit::is_root() {
        lchown(lab.path("source/size-8192"), Some(1234), Some(5678)).unwrap();
        lchown(lab.path("source/outward"), Some(4321), None).unwrap();
    }
    let expected = Tree::exactly(lab.path("source"));
    for flags in
        ["-Z none", "-Z zstd:1 -j 5 --manifest-checksums sha256", "-Z lz4 -j 1", "-z --writers 3"]
    {
        lab.ok(&format!("take source -o a -o b {flags}"));
        lab.ok("verify b");
        lab.ok("combine b -o restored");
        Tree::exactly(lab.path("restored")).assert_equals(&expected, flags);
        assert!(
            lab.path("restored/sparse").metadata().unwrap().blocks() < 2048,
            "{flags}: the holes are gone"
        );
        lab.remove("a b restored");
    }
    Tree::exactly(lab.path("source")).assert_equals(&expected, "the source");
}

#[test]
fn random_edits_come_back_from_any_point_of_a_chain() {
    const SIZES: [usize; 9] = [0, 1, 8191, 8192, 8193, 50_000, 300_000, 1_200_000, 4_300_000];
    for seed in 0..6 {
        let (lab, mut random) = (Lab::new(), fastrand::Rng::with_seed(seed));
        fs::create_dir_all(lab.path("source/global")).unwrap();
        let mut states = Vec::new();
        for step in 0..7 {
            for _ in 0..random.usize(0..12) {
                let path = lab.path(
                    ["source/a", "source/b", "source/global/1", "source/global/INCREMENTAL.1"]
                        [random.usize(0..4)],
                );
                let file =
                    File::options().create(true).truncate(false).write(true).open(&path).unwrap();
                let (old, size) = (file.metadata().unwrap(), random.choice(SIZES).unwrap());
                match random.u8(0..8) {
                    0 => fs::remove_file(path).unwrap(),
                    1 => file.set_len(size as u64).unwrap(),
                    2 => file.set_len(old.len().saturating_sub(random.u64(0..9000))).unwrap(),
                    3 => file.write_all_at(&noise(random.u64(..), size), 0).unwrap(),
                    _ => file
                        .write_all_at(
                            &noise(random.u64(..), random.usize(1..20_000)),
                            random.u64(0..=old.len()),
                        )
                        .unwrap(),
                }
                // The time of modification must never decide.
                file.set_modified(old.modified().unwrap()).unwrap();
            }
            let parent = if step == 0 { String::new() } else { format!("-i {}", step - 1) };
            lab.ok(&format!(
                "take source -N -o {step} {parent} -Z {}",
                random.choice(["none", "zstd", "lz4"]).unwrap()
            ));
            states.push(Tree::exactly(lab.path("source")));
        }
        lab.ok("verify 6");
        for (step, expected) in states.iter().enumerate() {
            let method = random.choice(["--copy", "--copy-file-range"]).unwrap();
            lab.ok(&format!("combine {step} -N {method} -o restored-{step}"));
            Tree::exactly(lab.path(format!("restored-{step}")))
                .assert_equals(expected, &format!("seed {seed}, step {step}"));
        }
    }
}

#[test]
fn an_incremental_stores_only_the_changed_blocks_and_applies_to_a_combined_parent() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    let edit = |offset| crate::support::flip(lab.path("source/size-4194304"), offset);
    lab.ok("take source -o mon");
    edit(100_000);
    let tuesday = lab.json("take source -i mon -o tue");
    assert_eq!(tuesday["changes"]["method"], "hashes");
    assert!(tuesday["bytes"].as_u64().unwrap() < 20_000, "{tuesday}");
    edit(3_000_000);
    lab.ok("take source -i tue -o wed");

    lab.ok("combine mon tue -F striped -o full -o more");
    lab.remove("mon tue");
    lab.ok("combine wed -o restored");
    Tree::exactly(lab.path("restored"))
        .assert_equals(&Tree::exactly(lab.path("source")), "the restore");
}

#[test]
fn two_directories_that_only_look_alike_are_told_apart() {
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    for (seed, name) in [(1, "a"), (2, "b")] {
        fs::write(lab.path("source/file"), noise(seed, 100_000)).unwrap();
        File::open(lab.path("source/file")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        lab.ok(&format!("take source -o {name}0 --manifest-checksums none"));
        lab.ok(&format!("take source -o {name}1 -i {name}0"));
        lab.ok(&format!("take source -o {name}2 -i {name}1"));
    }
    lab.run("combine a0 b1 -o mixed").fails("another state or history");
    lab.run("combine a0 a1 b2 -o mixed").fails("another state or history");
}

#[test]
fn a_file_that_changes_while_it_is_read_is_reported_and_the_backup_kept() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    let source = lab.path("source");
    let is_reading =
        |call: &Call<'_>| call.operation == Operation::Read && call.path.ends_with("deep");
    let hook = once(is_reading, move || {
        fs::write(source.join("size-4194304"), "short").unwrap();
        fs::remove_file(source.join("size-8193")).unwrap();
    });
    let run = lab.run_with("take @source -j 1 -o @out", hook);
    run.exits(3).says("size-4194304\" changed while it was read").says("size-8193\" vanished");
    lab.run("verify out").exits(3).says("is intact").says("changed while it was read");
    lab.run("combine out -o restored").exits(3);
    assert!(lab.has("restored/size-8192") && !lab.has("restored/size-8193"));
}

#[test]
fn excluded_and_special_files_are_left_out() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    nix::unistd::mkfifo(&lab.path("source/pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    lab.ok("take source -o out --exclude size-* --exclude /closed --exclude deep")
        .says("pipe\" is left out");
    lab.ok("combine out -o restored");
    let names: Vec<_> = Tree::of(lab.path("restored"))
        .files()
        .map(|path| path.to_string_lossy().into_owned())
        .collect();
    assert_eq!(
        names,
        [
            "\x1b[2J",
            "backup_manifest",
            "global/INCREMENTAL.1",
            "new\nline",
            "pbackup.json",
            "sparse",
            "\u{fffd}\u{fffd}"
        ]
    );
}

#[test]
fn moved_destinations_are_found_beside_the_given_one_or_by_search() {
    let lab = Lab::new();
    sample_tree(&lab.path("source"));
    lab.ok("take source -o a/mon -o b/mon -o c/mon");
    fs::create_dir(lab.path("far")).unwrap();
    fs::rename(lab.path("b/mon"), lab.path("a/beside")).unwrap();
    fs::rename(lab.path("c"), lab.path("far/c")).unwrap();
    lab.run("verify a/mon").exits(1).says("c/mon\" was not found");
    lab.run("info a/mon").exits(3).says("missing");
    lab.ok("info a/mon --search far").says("far/c/mon");
    lab.ok("combine a/mon --search far -o restored");
    Tree::exactly(lab.path("restored"))
        .assert_equals(&Tree::exactly(lab.path("source")), "the restore");
}

#[test]
fn nothing_is_trusted_where_no_manifest_would_show_the_damage() {
    let lab = Lab::new();
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source/file"), noise(1, 2 << 20)).unwrap();
    lab.ok("take source -Z none --writers 1 -o full");
    crate::support::flip(lab.fullest_volume("full"), 1 << 20);
    lab.run("combine full --copy-file-range --trust-inputs -o out")
        .fails("is damaged")
        .says("has no effect");
    lab.run("combine full --link -n -o out").fails("--link needs plain inputs");
}
