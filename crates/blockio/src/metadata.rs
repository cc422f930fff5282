//! What is known of a file or an object without reading it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};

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
        Self { mode: S_IFREG | 0o600, len, mtime, nlink: 1, ..Self::default() }
    }

    /// `identity` stands in for the inode number.
    pub(crate) fn of_prefix(identity: u64) -> Self {
        Self { mode: S_IFDIR | 0o700, ino: identity, ..Self::default() }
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
