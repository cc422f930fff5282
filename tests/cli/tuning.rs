//! Finding out what a machine can do, and leaving its database room.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use blockio::{Call, Disk, Operation};
use testkit::{Cluster, Postgres, run};

use crate::support::{Lab, Mount, Runner, Tree, fill, noise};

/// The pages of each file below `directory` that are in the page cache.
fn cached_pages(directory: &Path) -> BTreeMap<String, u64> {
    let mut find = Command::new("find");
    find.arg(directory).args("-type f -size +0 -exec fincore -rn -o FILE,PAGES {} +".split(' '));
    let listing = run(&mut find);
    let files = listing.lines().map(|line| line.rsplit_once(' ').unwrap());
    let cached = files.filter(|(_, pages)| *pages != "0");
    cached.map(|(file, pages)| (file.into(), pages.parse().unwrap())).collect()
}

#[test]
fn a_backup_leaves_the_page_cache_as_it_found_it() {
    let Some((postgres, mount)) = Postgres::newest().zip(Mount::new("ext4", 400)) else { return };
    let (lab, source) = (Lab::inside(&mount.path), Cluster::new(&postgres));
    fill(&source);
    source.stop();
    lab.copy(source.data_dir(), "data");
    for name in ["hot", "half", "cold"] {
        fs::write(lab.path("data").join(name), noise(1, 9_000_000)).unwrap();
    }
    let keeps_the_cache = |flags: &str, output: &str| {
        lab.remove(output);
        mount.remount();
        fs::read(lab.path("data/hot")).unwrap();
        let half = Disk::default().open(&lab.path("data/half")).unwrap();
        half.read_exact(&mut [0; 20_000], 5_000_000).unwrap();
        let before = cached_pages(&mount.path);
        lab.ok(&format!("take data {flags} -o {output}"));
        let mut after = cached_pages(&mount.path);
        after.retain(|file, _| !file.contains("pbackup.json") && !file.contains("backup_manifest"));
        println!("{output}: {before:?} became {after:?}");
        before.len() == 2 && after == before
    };
    for (flags, output) in
        [("", "full"), ("-F plain", "plain"), ("-F tar", "tar"), ("-i full", "next")]
    {
        // The kernel may evict a page, or keep one that it is busy with, but hardly on every try.
        assert!((0..4).any(|_| keeps_the_cache(flags, output)), "{output}");
    }
}

#[test]
fn subvolumes_of_one_filesystem_are_one_device() {
    let Some(mount) = Mount::new("btrfs", 200) else { return };
    let lab = Lab::new();
    let [a, b] = ["a", "b"].map(|name| mount.path.join(name));
    for path in [&a, &b] {
        run(Command::new("btrfs").args(["subvolume", "create"]).arg(path));
    }
    let device = |path: &Path| Disk::default().device(path).unwrap();
    assert!(device(&a) == device(&b) && device(&a) != device(&lab.path("")));
    fs::create_dir(lab.path("source")).unwrap();
    let line =
        format!("take source --as-directory --copies 2 -o {} -o {}", a.display(), b.display());
    lab.ok(&line).says("are on one device");
}

/// Each call of this kind takes a while, however many there are at once.
fn slow(operation: Operation, suffix: &'static str) -> impl blockio::Hook {
    move |call: Call<'_>| {
        if call.operation == operation && call.path.to_string_lossy().ends_with(suffix) {
            std::thread::sleep(Duration::from_millis(300));
        }
        Ok(())
    }
}

#[test]
fn a_destination_with_a_long_wait_gets_more_writers_and_is_named_as_the_limit() {
    let lab = Lab::in_memory();
    fs::create_dir(lab.path("source")).unwrap();
    fs::write(lab.path("source/file"), noise(1, 4 << 20).repeat(40)).unwrap();
    let line = "take @source -Z none -N -j 2 -o @backup --json";
    let report = lab.run_with(line, slow(Operation::Write, ".tar")).exits(0).json();
    assert!(report["destinations"][0]["writers"].as_u64().unwrap() > 2, "{report}");
    assert_eq!(report["bottleneck"]["kind"], "destination");
    assert_eq!(report["bottleneck"]["path"], lab.path("backup").to_str().unwrap());
    assert_eq!(report["bottleneck"]["advice"], "try -Z zstd:1, or another -o");
    lab.ok("combine backup -N -o restored");
    Tree::of(lab.path("restored")).assert_equals(&Tree::of(lab.path("source")), "the restore");
}

#[test]
fn the_summary_names_the_rate_limit_and_the_cpu() {
    let lab = Lab::in_memory();
    fs::create_dir(lab.path("source")).unwrap();
    let text: String = noise(1, 1 << 20).iter().map(|byte| format!("{byte} ")).collect();
    fs::write(lab.path("source/file"), text).unwrap();
    lab.ok("take source -Z none -N -r 1M -o a").says("limit     --max-rate");
    lab.ok("take source -Z zstd:19 -N -j 1 -o b").says("limit     the CPU, with 1 job");
}

#[test]
fn probe_measures_each_mount_and_all_together_and_leaves_nothing() {
    let Some(mount) = Mount::new("tmpfs", 8) else { return };
    let lab = Lab::new();
    fs::create_dir(lab.path("a")).unwrap();
    fs::create_dir(lab.path("b")).unwrap();
    let line = format!("probe a b {} --time 50ms --space 16M", mount.path.display());
    let report = lab.json(&line);
    assert_eq!(report["mounts"][0]["path"], lab.path("a").to_str().unwrap());
    for mount in report["mounts"].as_array().unwrap() {
        let trials = mount["trials"].as_array().unwrap();
        assert_eq!(
            trials.iter().map(|trial| &trial["writers"]).collect::<Vec<_>>(),
            [1, 2, 4, 8, 16]
        );
        assert!(trials.iter().all(|trial| trial["bytes_per_second"].as_u64().unwrap() > 0));
    }
    assert!(report["together"]["by_speed_bytes_per_second"].as_u64().unwrap() > 0);
    lab.ok(&line).says("split evenly").says("b is on the device of a");
    for directory in [lab.path("a"), lab.path("b"), mount.path.clone()] {
        assert_eq!(fs::read_dir(directory).unwrap().count(), 0);
    }
    lab.run("probe a missing").fails("\"missing\"");
    lab.run("probe a --time 5").exits(2).says("with a unit");
}
