//! Which disk a directory lies on.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, minor};

use crate::{Disk, Result};

/// Volumes stacked deeper than this count as devices of their own.
const LAYERS_MAX: usize = 8;

/// A disk, whichever of its partitions, volumes or subvolumes a path leads to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device(DeviceIdentity);

#[derive(Clone, Debug, PartialEq, Eq)]
enum DeviceIdentity {
    /// Its folder in sysfs.
    Block(PathBuf),
    /// The number of a filesystem whose disk is unknown.
    Filesystem(u64),
    /// A scheme, and a bucket or a host.
    Bucket(PathBuf),
}

impl Device {
    /// Linux says so of some virtual disks too, and nothing of what lies below ZFS or NFS.
    #[doc(hidden)]
    pub fn is_rotational(&self) -> Option<bool> {
        let DeviceIdentity::Block(folder) = &self.0 else { return None };
        Some(fs::read(folder.join("queue/rotational")).ok()?.starts_with(b"1"))
    }
}

impl Disk {
    /// The device that holds `path`, which is absolute and without links.
    pub fn device(&self, path: &Path) -> Result<Device> {
        if crate::is_object(path) {
            return Ok(Device(DeviceIdentity::Bucket(path.iter().take(2).collect())));
        }
        let number = self.metadata(path)?.dev();
        // Btrfs gives each subvolume a number of its own, which is no disk's.
        let folder = folder_of(number).or_else(|| folder_of(mounted_device(path)?));
        Ok(Device(folder.map_or(DeviceIdentity::Filesystem(number), |folder| {
            DeviceIdentity::Block(disk_under(folder))
        })))
    }
}

fn folder_of(number: u64) -> Option<PathBuf> {
    fs::canonicalize(format!("/sys/dev/block/{}:{}", major(number), minor(number))).ok()
}

fn mounted_device(path: &Path) -> Option<u64> {
    let table = fs::read("/proc/self/mounts").ok()?;
    let source = source_of(&String::from_utf8_lossy(&table), path)
        .filter(|source| source.starts_with("/dev"));
    let metadata = fs::metadata(source?).ok()?;
    metadata.file_type().is_block_device().then(|| metadata.rdev())
}

/// The last mount above `path` hides the others.
fn source_of(table: &str, path: &Path) -> Option<PathBuf> {
    table.lines().rev().find_map(|line| {
        let mut fields = line.split(' ').map(|field| PathBuf::from(field.replace("\\040", " ")));
        let source = fields.next()?;
        path.starts_with(fields.next()?).then_some(source)
    })
}

/// Goes from a partition to its disk, and from a volume to the one device that it lies on.
fn disk_under(mut folder: PathBuf) -> PathBuf {
    for _ in 0..LAYERS_MAX {
        if folder.join("partition").exists() {
            folder.pop();
        }
        let lower = fs::read_dir(folder.join("slaves")).into_iter().flatten().flatten();
        let lower: Vec<_> = lower.filter_map(|entry| entry.path().canonicalize().ok()).collect();
        let [only] = &lower[..] else { break };
        folder.clone_from(only);
    }
    folder
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn partitions_and_volumes_lead_to_their_disk_and_an_array_to_itself() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        for folder in ["sda/sda1", "sda/sda2", "sdb", "dm-0/slaves", "md0/slaves"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        for partition in ["sda/sda1/partition", "sda/sda2/partition"] {
            fs::write(root.join(partition), "").unwrap();
        }
        for (link, target) in
            [("dm-0/slaves/a", "sda/sda2"), ("md0/slaves/a", "sda/sda1"), ("md0/slaves/b", "sdb")]
        {
            symlink(root.join(target), root.join(link)).unwrap();
        }
        let disks = ["sda/sda1", "dm-0", "sdb", "md0"].map(|folder| disk_under(root.join(folder)));
        assert_eq!(disks, ["sda", "sda", "sdb", "md0"].map(|folder| root.join(folder)));
    }

    #[test]
    fn a_path_belongs_to_the_last_mount_above_it() {
        let table = "/dev/a / ext4 rw 0 0\n/dev/b /mnt/my\\040disk btrfs rw 0 0\n/dev/c /mnt/my btrfs rw 0 0\n";
        assert_eq!(source_of(table, "/mnt/my disk/x".as_ref()), Some("/dev/b".into()));
        assert_eq!(source_of(table, "/mnt/other".as_ref()), Some("/dev/a".into()));
    }
}
