//! The storage on other hosts, and what only Object Lock has.

use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::storage::{LastLink, Storage, StorageFile};
use crate::address::RemoteAddress;
use crate::metadata::Space;
use crate::remote::{Download, HiddenVersion, ObjectLock, RemoteLease, RemotePlace, Upload};
use crate::{Disk, Metadata, Mode, Operation, Result, Stop, is_object};

/// A stop is looked for after this many.
const REMOVED_AT_A_TIME: usize = 1000;

pub struct RemoteStorage<'a>(pub &'a Disk);

impl RemoteStorage<'_> {
    fn locate(&self, path: &Path) -> io::Result<RemotePlace> {
        self.0.remotes.locate(path)
    }

    fn at<T>(
        &self,
        operation: Operation,
        path: &Path,
        call: impl Fn(RemotePlace) -> io::Result<T>,
    ) -> Result<T> {
        self.0.on_path(operation, path, || call(self.locate(path)?))
    }
}

impl Storage for RemoteStorage<'_> {
    fn open(&self, path: &Path) -> io::Result<Box<dyn StorageFile>> {
        Ok(Box::new(Download::new(self.locate(path)?)))
    }

    fn create(&self, path: &Path, mode: Mode) -> io::Result<Box<dyn StorageFile>> {
        Ok(Box::new(Mutex::new(Upload::new(self.locate(path)?, mode, self.0.role))))
    }

    fn metadata(&self, path: &Path, _: LastLink) -> io::Result<Metadata> {
        self.locate(path)?.metadata()
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(RemoteAddress::parse(path)?.path())
    }

    fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        Ok(self.locate(path)?.entries()?.into_iter().map(|entry| entry.name.into()).collect())
    }

    fn make_directory(&self, path: &Path, mode: Mode) -> io::Result<()> {
        self.locate(path)?.make_directory(mode)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.locate(path)?.remove_file(self.0.role)
    }

    fn remove_directory(&self, path: &Path) -> io::Result<()> {
        self.locate(path)?.remove_directory()
    }

    fn set_mode(&self, path: &Path, mode: Mode) -> io::Result<()> {
        self.locate(path)?.set_mode(mode)
    }

    fn space(&self, path: &Path) -> io::Result<Option<Space>> {
        self.locate(path)?.space()
    }

    fn publishes_on_close(&self) -> bool {
        true
    }

    fn read(&self, path: &Path, bytes_max: u64) -> Result<std::result::Result<Vec<u8>, u64>> {
        self.at(Operation::Read, path, |place| place.read(bytes_max))
    }

    fn sizes(
        &self,
        directory: &Path,
        is_wanted: &dyn Fn(&OsString) -> bool,
    ) -> Result<Vec<(OsString, u64)>> {
        let entries = self.at(Operation::List, directory, |place| place.entries())?.into_iter();
        let files = entries
            .filter(|it| !it.metadata.is_dir())
            .map(|it| (it.name.into(), it.metadata.len()));
        Ok(files.filter(|(name, _)| is_wanted(name)).collect())
    }

    fn remove_files(&self, directory: &Path, paths: &[&Path], stop: &Stop) -> Result<()> {
        let names = Vec::from_iter(paths.iter().filter_map(|path| path.file_name()?.to_str()));
        names.chunks(REMOVED_AT_A_TIME).try_for_each(|names| {
            self.at(Operation::Remove, &directory.join(names[0]), |_| {
                stop.check().map_err(io::Error::other)?;
                self.locate(directory)?.remove_files(names, self.0.role)
            })
        })
    }

    fn remove_tree(&self, path: &Path) -> Result<()> {
        self.at(Operation::Remove, path, |place| place.remove_tree(self.0.role))
    }
}

impl StorageFile for Download {
    fn metadata(&self) -> io::Result<Metadata> {
        Download::metadata(self)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        Download::read_at(self, buffer, offset)
    }

    fn fetch_ahead(&self, range: Range<u64>) {
        self.read_ahead(range);
    }

    /// An object is durable once it is there, so this matters only for a directory.
    fn sync(&self) -> io::Result<()> {
        self.place.sync_directory()
    }
}

impl StorageFile for Mutex<Upload> {
    fn metadata(&self) -> io::Result<Metadata> {
        Ok(Metadata::of_object(self.lock().len(), 0))
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.lock().append(bytes, offset)
    }

    fn set_len(&self, bytes: u64) -> io::Result<()> {
        self.lock().truncate(bytes)
    }

    fn allocate(&self, range: &Range<u64>) -> io::Result<()> {
        self.lock().reserve(range.end)
    }

    fn bytes_max(&self) -> Option<u64> {
        Some(self.lock().bytes_max())
    }

    fn sync(&self) -> io::Result<()> {
        self.lock().finish()
    }

    fn close(self: Box<Self>) -> io::Result<()> {
        self.into_inner().finish()
    }
}

/// What we hold a lease on.
pub struct LeasedPlace {
    pub place: RemotePlace,
    pub _lease: Arc<RemoteLease>,
}

impl StorageFile for LeasedPlace {
    fn metadata(&self) -> io::Result<Metadata> {
        self.place.metadata()
    }

    fn sync(&self) -> io::Result<()> {
        self.place.sync_directory()
    }
}

/// Makes `call` at `path`. A file of this host gives the default.
fn if_remote<T: Default>(
    disk: &Disk,
    operation: Operation,
    path: &Path,
    call: impl Fn(RemotePlace) -> io::Result<T>,
) -> Result<T> {
    if is_object(path) { RemoteStorage(disk).at(operation, path, call) } else { Ok(T::default()) }
}

/// Whether `path` is a prefix with nothing below it, not even a lease. Some object stores go on
/// listing one.
pub fn is_emptied_prefix(disk: &Disk, path: &Path) -> bool {
    if_remote(disk, Operation::List, path, |place| place.is_emptied_prefix()).unwrap_or(false)
}

/// Each wanted object below `directory` that Object Lock keeps, once for each locked version.
pub fn object_locks(
    disk: &Disk,
    directory: &Path,
    is_wanted: impl Fn(&Path) -> bool,
) -> Result<Vec<(PathBuf, ObjectLock)>> {
    if_remote(disk, Operation::List, directory, |place| place.locks(&is_wanted))
}

/// Each wanted object below `directory` whose locked version somebody else has hidden.
pub fn hidden_versions(
    disk: &Disk,
    directory: &Path,
    is_wanted: impl Fn(&Path) -> bool,
) -> Result<Vec<HiddenVersion>> {
    if_remote(disk, Operation::List, directory, |place| place.hidden(&is_wanted))
}

/// Locks the wanted objects directly in `directory` for as long as one that is written there now.
pub fn prolong_locks(
    disk: &Disk,
    directory: &Path,
    is_wanted: impl Fn(&Path) -> bool,
) -> Result<()> {
    if_remote(disk, Operation::Lock, directory, |place| place.prolong(&is_wanted))
}

/// Whether `path` is an object with a retention time that has not ended.
pub fn is_retained(disk: &Disk, path: &Path) -> Result<bool> {
    if_remote(disk, Operation::Stat, path, |place| place.is_retained())
}

/// Whether `path` is an object with a retention time, even one that has ended.
pub fn was_retained(disk: &Disk, path: &Path) -> Result<bool> {
    if_remote(disk, Operation::Stat, path, |place| place.was_retained())
}

/// How many objects directly in `directory` are in cold storage.
pub fn count_cold(disk: &Disk, directory: &Path) -> Result<usize> {
    if_remote(disk, Operation::List, directory, |place| {
        Ok(place.entries()?.iter().filter(|it| it.is_cold).count())
    })
}

/// Tells a later command on this host that we have just written the object at `path`.
pub fn vouch_for(disk: &Disk, path: &Path) {
    let _ = if_remote(disk, Operation::Stat, path, |place| place.vouch());
}

/// Whether the object at `path` is still the one that was vouched for, and so need not be read.
pub fn is_vouched_for(disk: &Disk, path: &Path) -> bool {
    if_remote(disk, Operation::Stat, path, |place| place.redeem()).unwrap_or(false)
}
