//! A real filesystem on a loop device.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use testkit::{Scratch, is_root, run, skip};

/// Unmounted on drop.
pub struct Mount {
    pub path: PathBuf,
    scratch: Scratch,
}

impl Mount {
    /// Says that the test is skipped, and gives nothing, where that is not possible.
    pub fn new(filesystem: &str, mebibytes: u64) -> Option<Self> {
        if !is_root() {
            skip(format!("needs root to mount {filesystem}"));
            return None;
        }
        let scratch = Scratch::new();
        let (image, path) = (scratch.join("image"), scratch.join("mount"));
        fs::create_dir(&path).unwrap();
        let mut mount = Command::new("mount");
        let mut is_made = true;
        if filesystem == "tmpfs" {
            mount.args(["-t", "tmpfs", "-o", &format!("size={mebibytes}m"), "tmpfs"]);
        } else {
            File::create(&image).and_then(|file| file.set_len(mebibytes << 20)).unwrap();
            let made = Command::new(format!("mkfs.{filesystem}")).arg("-q").arg(&image).output();
            is_made = made.is_ok_and(|output| output.status.success());
            mount.args(["-o", "loop"]).arg(&image);
        }
        if !is_made || !mount.arg(&path).output().is_ok_and(|output| output.status.success()) {
            skip(format!("cannot make and mount {filesystem} here"));
            return None;
        }
        run(Command::new("chmod").arg("1777").arg(&path));
        Some(Self { path, scratch })
    }

    /// Mounts the disk again, which replays its journal.
    pub fn remount(&self) {
        // A child that another test is starting may hold one of our descriptors for a moment.
        let unmount = || Command::new("umount").arg(&self.path).output().unwrap().status.success();
        assert!((0..100).any(|_| unmount() || {
            sleep(Duration::from_millis(50));
            false
        }));
        run(Command::new("mount")
            .args(["-o", "loop"])
            .arg(self.scratch.join("image"))
            .arg(&self.path));
    }

    /// Loses all that is not synced. It has to be XFS.
    pub fn cut_power(&self) {
        run(Command::new("xfs_io").args(["-x", "-c", "shutdown"]).arg(&self.path));
        self.remount();
    }

    pub fn freeze(&self) -> Frozen<'_> {
        run(Command::new("fsfreeze").arg("--freeze").arg(&self.path));
        Frozen(self)
    }

    /// After all that was written has been given its place.
    pub fn free_bytes(&self) -> u64 {
        run(Command::new("sync").arg("-f").arg(&self.path));
        blockio::Disk::default().free_bytes(&self.path).unwrap()
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.path).status();
    }
}

/// Every write to the mount waits, and cannot be killed, until this is dropped.
pub struct Frozen<'a>(&'a Mount);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let _ = Command::new("fsfreeze").arg("--unfreeze").arg(&self.0.path).status();
    }
}
