//! The one interface to every kind of storage. `Disk::on_storage` chooses one by the path.
//!
//! What only a filesystem has, such as links, owners and renaming, is not part of it.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use crate::metadata::Space;
use crate::{Disk, Metadata, Mode, Result, Stop};

/// Whether a symbolic link at the end of a path is followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LastLink {
    Followed,
    Examined,
}

/// A call that gives an [`io::Result`] is one step for a hook. The others take as many as their
/// storage needs, each through `disk`.
pub trait Storage {
    fn open(&self, path: &Path) -> io::Result<Box<dyn StorageFile>>;

    fn create(&self, path: &Path, mode: Mode) -> io::Result<Box<dyn StorageFile>>;

    fn metadata(&self, path: &Path, link: LastLink) -> io::Result<Metadata>;

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf>;

    fn list(&self, path: &Path) -> io::Result<Vec<OsString>>;

    fn make_directory(&self, path: &Path, mode: Mode) -> io::Result<()>;

    fn remove_file(&self, path: &Path) -> io::Result<()>;

    fn remove_directory(&self, path: &Path) -> io::Result<()>;

    fn set_mode(&self, path: &Path, mode: Mode) -> io::Result<()>;

    fn space(&self, path: &Path) -> io::Result<Option<Space>>;

    /// Whether a new file appears only when it is closed, whole and in place of any other.
    /// Otherwise it needs a temporary name for that.
    fn publishes_on_close(&self) -> bool;

    /// All of a file. If it has more than `bytes_max`, it says how many.
    fn read(&self, path: &Path, bytes_max: u64) -> Result<std::result::Result<Vec<u8>, u64>>;

    /// The sizes of those files in `directory` whose name is wanted.
    fn sizes(
        &self,
        directory: &Path,
        is_wanted: &dyn Fn(&OsString) -> bool,
    ) -> Result<Vec<(OsString, u64)>>;

    /// `paths` lie in `directory`.
    fn remove_files(&self, directory: &Path, paths: &[&Path], stop: &Stop) -> Result<()>;

    fn remove_tree(&self, path: &Path) -> Result<()>;
}

/// What a [`File`](crate::File) is on its storage. It supports only what it was opened for.
pub trait StorageFile: Send + Sync {
    fn metadata(&self) -> io::Result<Metadata>;

    /// Reads some bytes, unless the file ends at `offset`.
    fn read_at(&self, _buffer: &mut [u8], _offset: u64) -> io::Result<usize> {
        Err(Errno::EOPNOTSUPP.into())
    }

    fn write_at(&self, _bytes: &[u8], _offset: u64) -> io::Result<()> {
        Err(Errno::EOPNOTSUPP.into())
    }

    fn set_len(&self, _bytes: u64) -> io::Result<()> {
        Err(Errno::EOPNOTSUPP.into())
    }

    fn allocate(&self, _range: &Range<u64>) -> io::Result<()> {
        Err(Errno::EOPNOTSUPP.into())
    }

    /// For a storage whose reading ahead is not the kernel's.
    fn fetch_ahead(&self, _range: Range<u64>) {}

    fn bytes_max(&self) -> Option<u64> {
        None
    }

    fn sync(&self) -> io::Result<()>;

    fn close(self: Box<Self>) -> io::Result<()> {
        Ok(())
    }

    /// For the calls that only a filesystem has.
    fn raw(&self) -> Option<&fs::File> {
        None
    }
}

/// The sizes of files in a directory, in the order of the names.
pub fn sizes(
    disk: &Disk,
    directory: &Path,
    is_wanted: impl Fn(&OsString) -> bool,
) -> Result<Vec<(OsString, u64)>> {
    let mut sizes = disk.on_storage(directory, |storage| storage.sizes(directory, &is_wanted))?;
    sizes.sort_unstable();
    Ok(sizes)
}

/// Removes the files at `paths`, which lie in `directory`, in as few requests as its storage
/// allows. It fails once `stop` is raised.
pub fn remove_files(disk: &Disk, directory: &Path, paths: &[&Path], stop: &Stop) -> Result<()> {
    disk.on_storage(directory, |storage| storage.remove_files(directory, paths, stop))
}
