//! What is known of a file or an object without reading it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};

/// Permission bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Mode(pub u32);

/// The size of a filesystem.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    /// All of it.
    pub total_bytes: u64,
    /// What this user can still write.
    pub free_bytes: u64,
}

impl Space {
    /// Gives nothing for a filesystem that does not know its size.
    pub(crate) fn of_blocks(block_bytes: u64, total: u64, free: u64) -> Option<Self> {
        let [total_bytes, free_bytes] = [total, free].map(|it| it.saturating_mul(block_bytes));
        (total_bytes > 0).then_some(Self { total_bytes, free_bytes })
    }
}

/// The fields of `stat`, under their usual names. An object has only a size and a time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Metadata {
    mode: u32,
    len: u64,
    dev: u64,
    ino: u64,
    nlink: u64,
    blocks: u64,
    uid: u32,
    gid: u32,
    mtime: i64,
    mtime_nsec: i64,
    ctime: i64,
    ctime_nsec: i64,
}

macro_rules! fields {
    ($($name:ident: $kind:ty),+) => {
        impl Metadata {
            $(
                #[doc = concat!("`st_", stringify!($name), "`.")]
                pub fn $name(&self) -> $kind {
                    self.$name
                }
            )+
        }

        impl From<fs::Metadata> for Metadata {
            fn from(found: fs::Metadata) -> Self {
                Self { len: found.len(), $($name: found.$name()),+ }
            }
        }
    };
}

fields!(mode: u32, dev: u64, ino: u64, nlink: u64, blocks: u64, uid: u32, gid: u32, mtime: i64, mtime_nsec: i64, ctime: i64, ctime_nsec: i64);

impl Metadata {
    pub(crate) fn of_object(len: u64, mtime: i64) -> Self {
        Self::of_remote_file(S_IFREG | 0o600, len, mtime)
    }

    pub(crate) fn of_prefix() -> Self {
        Self::of_remote_file(S_IFDIR | 0o700, 0, 0)
    }

    pub(crate) fn of_remote_file(mode: u32, len: u64, mtime: i64) -> Self {
        Self { mode, len, mtime, nlink: 1, ..Self::default() }
    }

    /// `identity` stands in for the inode number.
    pub(crate) fn with_identity(self, identity: u64) -> Self {
        Self { ino: identity, ..self }
    }

    /// The size in bytes.
    #[expect(clippy::len_without_is_empty, reason = "as in the standard library")]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it is a directory, or a prefix of objects.
    pub fn is_dir(&self) -> bool {
        self.mode & S_IFMT == S_IFDIR
    }

    /// Whether it is a regular file, or an object.
    pub fn is_file(&self) -> bool {
        self.mode & S_IFMT == S_IFREG
    }

    /// Whether it is a symbolic link.
    pub fn is_symlink(&self) -> bool {
        self.mode & S_IFMT == S_IFLNK
    }
}
