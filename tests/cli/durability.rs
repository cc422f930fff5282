//! No error of a write, a close or a sync is lost, on any filesystem.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use blockio::{Call, Operation};
use nix::errno::Errno;

use crate::support::{Cache, Lab, Mount, Runner, Tree, noise};

/// Each writer, after the command that readies its place. `@out` is all that it changes.
const WRITERS: [(&str, &str); 9] = [
    ("", "take @source -o @out/a -o @out/b"),
    ("", "take @source -o @out --sync-method syncfs"),
    ("", "combine @whole -o @out"),
    ("", "combine @whole -o @out -N"),
    ("init out", "take @source --repo @out"),
    ("init out", "copy --repo @repo --to @out"),
    ("restore old -o out", "restore @whole -o @out --delta"),
    ("init out", "wal-push --repo @out @00000002.history"),
    ("init out", "wal-get --repo @wal 00000002.history @out/fetched"),
];

fn lab_with_backups() -> Lab {
    let lab = Lab::in_memory();
    fs::create_dir(lab.path("source")).unwrap();
    for (seed, backup) in [(1, "old"), (2, "whole")] {
        fs::write(lab.path("source/large"), noise(seed, 9 << 20)).unwrap();
        for number in 0..100 {
            fs::write(lab.path(format!("source/{number}")), noise(seed, number)).unwrap();
        }
        lab.ok(&format!("take source -Z none -o {backup}"));
    }
    fs::write(lab.path("00000002.history"), "1\t0/3000000\tno recovery target specified\n")
        .unwrap();
    for line in
        ["init repo", "take source --repo repo", "init wal", "wal-push --repo wal 00000002.history"]
    {
        lab.ok(line);
    }
    lab
}

fn for_each_writer(test: impl Fn(&Lab, &str)) {
    let lab = lab_with_backups();
    for (preparation, line) in WRITERS {
        if !preparation.is_empty() {
            lab.ok(preparation);
        }
        test(&lab, line);
        lab.remove("out");
    }
}

fn is_open(path: &Path) -> bool {
    let mut descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
    descriptors.any(|it| fs::read_link(it.path()).is_ok_and(|target| target == path))
}

#[derive(Default)]
struct Files {
    unsynced: BTreeSet<PathBuf>,
    unclosed: BTreeSet<PathBuf>,
    /// Opened anew when nothing held them, so that the kernel was free to forget an error.
    reopened: BTreeSet<PathBuf>,
    writes: usize,
}

#[test]
fn every_written_file_stays_open_until_its_sync_and_has_its_close_checked() {
    for_each_writer(|lab, line| {
        let files = Arc::new(Mutex::new(Files::default()));
        let seen = Arc::clone(&files);
        let hook = move |call: Call<'_>| {
            let (mut files, path) = (seen.lock().unwrap(), call.path.to_owned());
            match call.operation {
                Operation::Write => {
                    files.writes += 1;
                    files.unsynced.insert(path.clone());
                    files.unclosed.insert(path);
                }
                Operation::Sync => _ = files.unsynced.remove(&path),
                Operation::Close | Operation::Remove => _ = files.unclosed.remove(&path),
                Operation::Open if files.unsynced.contains(&path) && !is_open(&path) => {
                    files.reopened.insert(path);
                }
                _ => {}
            }
            Ok(())
        };
        lab.run_with(line, hook).exits(0);
        let files = files.lock().unwrap();
        assert!(files.writes > 0, "{line}");
        assert_eq!([&files.unclosed, &files.reopened], [&BTreeSet::new(); 2], "{line}");
    });
}

#[test]
fn a_close_that_fails_fails_every_writer() {
    for_each_writer(|lab, line| {
        // Not the probe or a lease, which would end the command before its real work.
        let hook = |call: Call<'_>| {
            let name = call.path.file_name().unwrap_or_default().to_string_lossy();
            let is_data =
                ["volume-", "large", "00000002", "fetched"].map(|it| name.starts_with(it));
            let is_written = call.path.metadata().is_ok_and(|it| it.len() > 0);
            match call.operation == Operation::Close && is_data.contains(&true) && is_written {
                true => Err(Errno::EIO.into()),
                false => Ok(()),
            }
        };
        let status = if line.starts_with("wal-get") { 126 } else { 1 };
        lab.run_with(line, hook).exits(status).says("could not close");
    });
}

#[test]
fn where_syncfs_cannot_be_trusted_each_file_is_synced() {
    // Like FUSE and NFS, ramfs is none of the filesystems that are known to honour the call.
    let Some(mount) = Mount::new("tmpfs", 1) else { return };
    let (lab, inner) = (lab_with_backups(), mount.path.join("inner"));
    fs::create_dir(&inner).unwrap();
    testkit::run(Command::new("mount").args(["-t", "ramfs", "ramfs"]).arg(&inner));
    let cache = Arc::new(Mutex::new(Cache::default()));
    let seen = Arc::clone(&cache);
    let hook = move |call: Call<'_>| {
        if call.operation != Operation::SyncFilesystem {
            seen.lock().unwrap().apply(&call);
        }
        Ok(())
    };
    let line = format!("combine @whole --sync-method syncfs -o {}/out", inner.display());
    lab.run_with(&line, hook).exits(0);
    cache.lock().unwrap().cut(&inner.join("out"), &lab.path("cut"), |_| false);
    let content = |root: &str, name: &Path| fs::read(lab.path(root).join(name)).ok();
    for name in Tree::of(lab.path("source")).files() {
        assert!(content("cut", name) == content("source", name), "{name:?}");
    }
}
