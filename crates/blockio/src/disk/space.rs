//! How much room a filesystem has, and what in a directory is the filesystem's own.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use crate::metadata::Space;
use crate::{Disk, Error, File, Operation, Result, is_object};

/// What filesystems and filers put into a directory: ext4; NetApp, Isilon and Pure; GPFS and
/// snapper; ZFS; Ceph; EMC; NetApp over CIFS; Synology; QNAP.
const OWN_NAMES: [&str; 12] = [
    "lost+found",
    ".snapshot",
    ".snapshots",
    ".zfs",
    ".snap",
    ".ckpt",
    "~snapshot",
    "#snapshot",
    "#recycle",
    "@eaDir",
    "@Recently-Snapshot",
    "@Recycle",
];

/// Whether a directory that holds nothing but such names counts as empty.
pub fn belongs_to_filesystem(name: impl AsRef<OsStr>) -> bool {
    OWN_NAMES.iter().any(|own| name.as_ref() == *own)
}

impl Space {
    /// Gives nothing for an object store, or a filesystem that does not know its size.
    pub fn of(path: &Path, disk: &Disk) -> Result<Option<Self>> {
        disk.step(Operation::Stat, path, |storage| storage.space(path))
    }
}

/// Reserves the first `bytes` of an empty file, and says whether the filesystem has really set them
/// aside. ZFS answers the call with success, and does not.
pub fn try_reserve(file: &File, bytes: u64) -> Result<bool> {
    Ok(file.try_allocate(0..bytes)?
        && (is_object(file.path()) || file.metadata()?.blocks() * 512 >= bytes))
}

/// An error that counts as a full disk, for room that we leave free by choice.
pub fn no_room(path: &Path, why: String) -> Error {
    Error::new(Operation::Write, path, io::Error::new(io::ErrorKind::StorageFull, why))
}
