//! Sources on several devices, and long chains.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

use blockio::{Call, Disk, Hook, Operation, Stop};
use store::internal::thinning_chains;
use store::{Access, Area, Chain, Opener};
use testkit::{Cluster, Postgres, give_to_server_user, is_root, run, skip};

use crate::support::{Lab, Mount, Runner, Tree, file_of, fill, noise, touch, wait_until};

/// Lets none of `files` be opened until all of them are wanted.
fn only_together(files: &[PathBuf], wanted: Arc<Mutex<HashSet<PathBuf>>>) -> impl Hook + use<> {
    let files = files.to_vec();
    move |call: Call<'_>| {
        if call.operation == Operation::Open && files.iter().any(|file| file == call.path) {
            wanted.lock().unwrap().insert(call.path.to_owned());
            wait_until(|| wanted.lock().unwrap().len() == files.len());
        }
        Ok(())
    }
}

#[test]
fn tablespaces_on_different_devices_are_read_at_once() {
    let Some(postgres) = Postgres::newest() else { return };
    let (Some(a), Some(b)) = (Mount::new("tmpfs", 100), Mount::new("tmpfs", 100)) else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    // Two of them share a device.
    let spaces = [("a", &a), ("b", &b), ("c", &b)];
    for (name, mount) in spaces {
        let location = mount.path.join(name);
        fs::create_dir(&location).unwrap();
        give_to_server_user(&location);
        source.sql(&format!("CREATE TABLESPACE {name} LOCATION '{}'", location.display()));
        source.sql(&format!(
            "CREATE TABLE {name} TABLESPACE {name} AS TABLE t;
             CREATE TABLE small_{name} TABLESPACE {name} AS TABLE t LIMIT 2000; CHECKPOINT"
        ));
    }
    let files = ["t", "a", "b"].map(|table| source.data_dir().join(file_of(&source, table)));
    let moved = |to: &str| {
        let flag = |(name, mount): (&str, &Mount)| {
            format!("-T {}=@{to}-{name}", mount.path.join(name).display())
        };
        spaces.map(flag).join(" ")
    };
    for (name, flags) in [
        ("striped", String::new()),
        ("tar", "-F tar -Z lz4".into()),
        ("plain", format!("-F plain {}", moved("plain"))),
        ("next", "-i @striped --changes hashes".into()),
    ] {
        source.sql("UPDATE a SET n = n + 1 WHERE id % 500 = 0; UPDATE b SET n = 7 WHERE id < 9");
        let line = Lab::take_line(&source, &format!("-N -j 2 -o @{name} {flags}"));
        let wanted = Arc::default();
        lab.run_with(&line, only_together(&files, Arc::clone(&wanted))).exits(0);
        assert_eq!(wanted.lock().unwrap().len(), files.len());
        let moved = match name {
            "plain" => {
                spaces.map(|(it, _)| format!("-T @plain-{it}=@restored-plain-{it}")).join(" ")
            }
            _ => moved(&format!("restored-{name}")),
        };
        lab.assert_restores(&source, &format!("{name} {moved}"));
    }
}

#[test]
fn many_feeders_share_out_one_directory() {
    let lab = Lab::in_memory();
    for index in 0..2500 {
        let folder = lab.path(format!("source/{}/{}", index % 7, index % 3));
        let bytes = if index % 500 == 0 { 5 << 20 } else { index % 10 * 9000 };
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(index.to_string()), noise(index as u64, bytes)).unwrap();
    }
    lab.ok("take source -N -j 24 -Z lz4 -o full");
    fs::write(lab.path("source/0/0/0"), [noise(0, 5 << 20), vec![1; 100]].concat()).unwrap();
    lab.ok("take source -N -j 24 -i full -o next");
    lab.ok("restore next -N -o restored");
    Tree::of(lab.path("restored")).assert_equals(&Tree::of(lab.path("source")), "next");
}

#[test]
fn verifying_a_repository_opens_each_backup_of_a_chain_equally_often() {
    let Some(postgres) = Postgres::newest() else { return };
    let (lab, source) = (Lab::new(), Cluster::new(&postgres));
    fill(&source);
    source.stop();
    let take = format!("take {} -N --repo repo", source.data_dir().display());
    lab.ok("init repo");
    lab.ok(&take);
    for _ in 0..9 {
        source.start();
        touch(&source);
        source.stop();
        lab.ok(&format!("{take} -i latest"));
    }
    let counts = Arc::new(Mutex::new(HashMap::<PathBuf, u32>::new()));
    let seen = Arc::clone(&counts);
    let hook = move |call: Call<'_>| {
        if call.operation == Operation::Open && call.path.ends_with("catalog.jsonl.zst") {
            *seen.lock().unwrap().entry(call.path.to_owned()).or_default() += 1;
        }
        Ok(())
    };
    lab.run_with("verify --repo @repo", hook).exits(0);
    let counts = counts.lock().unwrap();
    assert_eq!(counts.len(), 10);
    // The newest differs, since it is no backup's parent.
    assert!(counts.values().collect::<HashSet<_>>().len() <= 2, "{counts:?}");
}

#[test]
fn a_chain_keeps_of_each_ancestor_only_what_has_changed() {
    const FILES: u64 = 200;
    const CHANGES: usize = 6;
    let (lab, mut random) = (Lab::new(), fastrand::Rng::with_seed(1));
    let file = |number: u64| lab.path(format!("source/{number}"));
    fs::create_dir(lab.path("source")).unwrap();
    (0..FILES).for_each(|number| fs::write(file(number), noise(number, 40_000)).unwrap());
    lab.ok("take source -N -o 0");
    for length in 1..=16 {
        // The same few files are cut, extended, changed, removed and made again, with rests between.
        for _ in 0..CHANGES {
            let path = file(random.u64(..12));
            let mut bytes = fs::read(&path).unwrap_or_else(|_| noise(length, 30_000));
            match random.u8(..5) {
                0 => bytes.truncate(random.usize(..=bytes.len())),
                1 => bytes.truncate(bytes.len().saturating_sub(1) / 8192 * 8192),
                2 => bytes.resize(bytes.len() + random.usize(..20_000), 0),
                3 => bytes.iter_mut().step_by(25_000).for_each(|byte| *byte ^= 1),
                _ if fs::remove_file(&path).is_ok() => continue,
                _ => {}
            }
            fs::write(path, bytes).unwrap();
        }
        lab.ok(&format!("take source -N -o {length} -i {}", length - 1));
        let listed = Vec::from_iter((0..=length).map(|it| it.to_string())).join(" ");
        for inputs in [length.to_string(), listed] {
            lab.ok(&format!("combine {inputs} -N -o restored"));
            Tree::of(lab.path("restored")).assert_equals(&Tree::of(lab.path("source")), &inputs);
            lab.remove("restored");
        }
    }
    let opener = Opener::new(&Disk::default(), &Stop::default(), &[], Access::Plan);
    let chain = Chain::open(&thinning_chains(opener), &[lab.path("16")]).unwrap();
    for backup in &chain.backups()[1..16] {
        let entries = backup.items().iter().map(|item| &item.entry);
        let files = entries.filter(|entry| entry.area == Area::Data && entry.file().is_some());
        assert!(files.count() <= 12, "{:?}", backup.path());
    }
}

#[test]
fn a_file_that_has_shrunk_is_not_read_ahead_at_its_old_size() {
    let Some(mount) = Mount::new("ext4", 200) else { return };
    let (lab, full) = (Lab::new(), mount.path.join("full").display().to_string());
    fs::create_dir(lab.path("source")).unwrap();
    let bytes = noise(1, 80 << 20);
    fs::write(lab.path("source/queue"), &bytes).unwrap();
    lab.ok(&format!("take source -Z none -o {full}"));
    fs::write(lab.path("source/queue"), &bytes[..128 << 10]).unwrap();
    lab.ok(&format!("take source -N -i {full} -o next"));
    mount.remount();
    lab.ok("restore next -N -o restored");
    assert_eq!(fs::read(lab.path("restored/queue")).unwrap(), bytes[..128 << 10]);
    let mut cached = Command::new("find");
    cached.arg(&full).args("-type f -size +0 -exec fincore -bn -o RES {} +".split(' '));
    let cached: u64 =
        run(&mut cached).split_whitespace().map(|it| it.parse::<u64>().unwrap()).sum();
    assert!(cached < 40 << 20, "{cached}");
}

#[test]
fn many_devices_fit_into_few_descriptors() {
    if !is_root() {
        return skip("needs root to mount tmpfs");
    }
    let lab = Lab::new();
    fs::write(lab.path("file"), noise(1, 3 << 20)).unwrap();
    let script = "for disk in $(seq 24); do
            mkdir -p source/$disk; mount -t tmpfs tmpfs source/$disk; cp file source/$disk
        done
        ulimit -n 40; exec \"$0\" take source -N -Z none -o full";
    let mut shell = Command::new("unshare");
    run(shell
        .args(["-m", "sh", "-ec", script, env!("CARGO_BIN_EXE_pbackup")])
        .current_dir(lab.path("")));
    lab.ok("restore full -N -o copy");
    for disk in 1..=24 {
        assert!(fs::read(lab.path(format!("copy/{disk}/file"))).unwrap() == noise(1, 3 << 20));
    }
}
