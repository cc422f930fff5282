//! The seam: calls that name a path. Calls on an open file are in `file`.

pub mod attempt;
mod directories;
pub mod file;
pub mod guard;
pub mod lease;
pub mod lock;
pub mod objects;
pub mod owner;
pub mod space;
pub mod storage;

use std::ffi::{OsStr, OsString};
use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

use self::directories::LocalStorage;
use self::file::File;
use self::guard::Guard;
use self::lease::Leases;
use self::objects::RemoteStorage;
use self::owner::Owners;
use self::storage::{LastLink, Storage};
use crate::cache::Borrowed;
use crate::error::tolerate;
use crate::metadata::Space;
use crate::remote::{ObjectRole, RemoteOptions, Remotes};
use crate::{Call, Error, Hook, Metadata, Mode, Operation, Result, Stop, is_object};

/// A user namespace answers EINVAL for an owner that it does not map.
const NOT_OURS_TO_GIVE: [Errno; 2] = [Errno::EPERM, Errno::EINVAL];
/// Ends the name of a file that is not published yet.
pub const STAGING_SUFFIX: &str = ".partial";

pub fn is_staging_name(name: &OsStr) -> bool {
    name.as_encoded_bytes().ends_with(STAGING_SUFFIX.as_bytes())
}

/// The way to all files. The default one is the real thing with nothing in between.
#[derive(Clone, Default)]
pub struct Disk {
    hook: Option<Arc<dyn Hook>>,
    /// Present if the page cache is to stay as it is.
    borrowed: Option<Arc<Borrowed>>,
    remotes: Arc<Remotes>,
    role: ObjectRole,
    owners: Arc<Owners>,
    guard: Guard,
    leases: Arc<Leases>,
}

impl Disk {
    /// Real files, with `hook` asked before each call.
    pub fn with_hook(hook: Arc<dyn Hook>) -> Self {
        Self { hook: Some(hook), ..Self::default() }
    }

    /// The same files, read and synced so that the page cache neither gains nor loses by it.
    #[must_use]
    pub fn sparing_cache(self) -> Self {
        Self { borrowed: Some(Arc::default()), ..self }
    }

    /// The same files, with waits for an object store that end when `stop` is raised.
    #[must_use]
    pub fn stopping_at(self, stop: &Stop) -> Self {
        self.with_remotes(stop, RemoteOptions::default())
    }

    /// The same, with settings for the stores.
    #[doc(hidden)]
    #[must_use]
    pub fn with_remotes(self, stop: &Stop, options: RemoteOptions) -> Self {
        Self { remotes: Arc::new(Remotes::new(stop, options)), ..self }
    }

    /// For files that only tell other commands something, and that no restore needs. In a bucket
    /// they get no lock and no storage class, and can be removed although they are locked.
    #[doc(hidden)]
    #[must_use]
    pub fn for_notes(&self) -> Self {
        Self { role: ObjectRole::Note, ..self.clone() }
    }

    /// Whether a store was given up for failures that may pass. It then gets a new chance.
    #[doc(hidden)]
    pub fn forgive_outage(&self) -> bool {
        self.remotes.forgive_outage()
    }

    /// The locations whose settings have served nothing, although a place of their kind had none.
    #[doc(hidden)]
    pub fn missed_locations(&self) -> Vec<PathBuf> {
        self.remotes.missed_locations()
    }

    pub(crate) fn on_storage<T>(&self, path: &Path, call: impl FnOnce(&dyn Storage) -> T) -> T {
        if is_object(path) { call(&RemoteStorage(self)) } else { call(&LocalStorage(self)) }
    }

    /// For a call that is one step on every storage.
    pub(crate) fn step<T>(
        &self,
        operation: Operation,
        path: &Path,
        call: impl Fn(&dyn Storage) -> io::Result<T>,
    ) -> Result<T> {
        self.on_storage(path, |storage| self.on_path(operation, path, || call(storage)))
    }

    fn perform<T, E: Into<io::Error>>(
        &self,
        call: Call<'_>,
        mut action: impl FnMut() -> std::result::Result<T, E>,
    ) -> Result<T> {
        let fail = |cause| Error::new(call.operation, call.path, cause);
        let _watched = self.guard.admit(call).map_err(fail)?;
        self.leases.require_held(call).map_err(fail)?;
        if let Some(hook) = &self.hook {
            hook.before(call).map_err(fail)?;
        }
        loop {
            match action().map_err(Into::into) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map_err(fail),
            }
        }
    }

    /// For a call that only a filesystem has.
    fn on_file<T, E: Into<io::Error>>(
        &self,
        operation: Operation,
        path: &Path,
        mut action: impl FnMut() -> std::result::Result<T, E>,
    ) -> Result<T> {
        self.on_path(operation, path, || match is_object(path) {
            true => Err(Errno::EOPNOTSUPP.into()),
            false => action().map_err(Into::<io::Error>::into),
        })
    }

    pub(crate) fn on_path<T, E: Into<io::Error>>(
        &self,
        operation: Operation,
        path: &Path,
        action: impl FnMut() -> std::result::Result<T, E>,
    ) -> Result<T> {
        self.perform(Call { operation, path, from: None, bytes: 0 }, action)
    }

    /// Opens a file or directory for reading. A FIFO in its place does not block.
    pub fn open(&self, path: &Path) -> Result<File> {
        Ok(File::of(self, path, self.step(Operation::Open, path, |it| it.open(path))?))
    }

    /// Creates a file that must not exist yet, so nothing is overwritten and no link is followed.
    /// An object replaces any other of its name, when it is synced.
    pub fn create(&self, path: &Path, mode: Mode) -> Result<File> {
        let file = self.step(Operation::Create, path, |it| it.create(path, mode))?;
        file.raw().map(|raw| self.hand_over_file(path, raw)).transpose()?;
        Ok(File::of(self, path, file))
    }

    /// Opens a file that exists, to change it in place. A link is not followed.
    pub fn open_to_change(&self, path: &Path) -> Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).custom_flags(OFlag::O_NOFOLLOW.bits());
        let file = self.on_file(Operation::Open, path, || options.open(path))?;
        Ok(File::new(self, path, file))
    }

    /// Reads a whole file, or fails if it is longer than `bytes_max`.
    pub fn read(&self, path: &Path, bytes_max: usize) -> Result<Vec<u8>> {
        let too_long = |size: u64| {
            let cause =
                format!("it has {size} bytes, and the limit for such a file is {bytes_max}");
            Error::new(Operation::Read, path, io::Error::new(io::ErrorKind::InvalidData, cause))
        };
        self.on_storage(path, |it| it.read(path, bytes_max as u64))?.map_err(too_long)
    }

    /// Examines what `path` leads to.
    pub fn metadata(&self, path: &Path) -> Result<Metadata> {
        self.step(Operation::Stat, path, |it| it.metadata(path, LastLink::Followed))
    }

    /// Examines `path` itself, even if it is a link.
    pub fn symlink_metadata(&self, path: &Path) -> Result<Metadata> {
        self.step(Operation::Stat, path, |it| it.metadata(path, LastLink::Examined))
    }

    /// The absolute path without links.
    pub fn canonicalize(&self, path: &Path) -> Result<PathBuf> {
        self.step(Operation::Stat, path, |it| it.canonicalize(path))
    }

    /// The names in a directory, sorted.
    pub fn list(&self, path: &Path) -> Result<Vec<OsString>> {
        let mut names = self.step(Operation::List, path, |it| it.list(path))?;
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    /// The target of a symbolic link.
    pub fn read_link(&self, path: &Path) -> Result<PathBuf> {
        self.on_file(Operation::ReadLink, path, || fs::read_link(path))
    }

    /// Creates a directory that must not exist yet. On another host, its parents are made too.
    pub fn make_directory(&self, path: &Path, mode: Mode) -> Result<()> {
        self.step(Operation::MakeDirectory, path, |it| it.make_directory(path, mode))?;
        self.hand_over(path)
    }

    /// Creates a directory unless it exists, and says whether it did.
    pub fn ensure_directory(&self, path: &Path, mode: Mode) -> Result<bool> {
        Ok(tolerate(self.make_directory(path, mode), &[Errno::EEXIST])?.is_some())
    }

    /// Creates a symbolic link at `path`.
    pub fn symlink(&self, target: &Path, path: &Path) -> Result<()> {
        self.on_file(Operation::MakeLink, path, || std::os::unix::fs::symlink(target, path))?;
        self.hand_over(path)
    }

    /// Gives the file at `original` the second name `path`.
    pub fn hard_link(&self, original: &Path, path: &Path) -> Result<()> {
        self.on_file(Operation::MakeLink, path, || fs::hard_link(original, path))
    }

    /// Renames atomically.
    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let call = Call { operation: Operation::Rename, path: to, from: Some(from), bytes: 0 };
        self.perform(call, || fs::rename(from, to))
    }

    /// Removes a file or a link.
    pub fn remove_file(&self, path: &Path) -> Result<()> {
        self.step(Operation::Remove, path, |it| it.remove_file(path))
    }

    /// Removes an empty directory.
    pub fn remove_directory(&self, path: &Path) -> Result<()> {
        self.step(Operation::Remove, path, |it| it.remove_directory(path))
    }

    /// Removes `path` and all below it. Links are removed, never followed.
    pub fn remove_tree(&self, path: &Path) -> Result<()> {
        self.on_storage(path, |storage| storage.remove_tree(path))
    }

    /// Sets the permission bits of what `path` leads to. Objects have their bucket's policy instead.
    pub fn set_mode(&self, path: &Path, mode: Mode) -> Result<()> {
        self.step(Operation::SetAttributes, path, |it| it.set_mode(path, mode))
    }

    /// Sets the owner of `path` itself, even if it is a link, unless this user may not.
    pub fn try_set_owner(&self, path: &Path, user: u32, group: u32) -> Result<()> {
        let result = self.on_file(Operation::SetAttributes, path, || {
            std::os::unix::fs::lchown(path, Some(user), Some(group))
        });
        tolerate(result, &NOT_OURS_TO_GIVE).map(drop)
    }

    /// Sets the modification time of `path` itself, even if it is a link.
    pub fn set_modified(&self, path: &Path, seconds: i64, nanoseconds: u32) -> Result<()> {
        let time = TimeSpec::new(seconds, nanoseconds.into());
        let flags = UtimensatFlags::NoFollowSymlink;
        self.on_file(Operation::SetAttributes, path, || {
            utimensat(AT_FDCWD, path, &TimeSpec::UTIME_OMIT, &time, flags)
        })
    }

    /// Makes the names in a directory durable.
    pub fn sync_directory(&self, path: &Path) -> Result<()> {
        self.open(path)?.sync_as_directory()
    }

    /// Whether `path` lies on a filesystem whose server can copy without sending us the bytes.
    pub fn is_remote(&self, path: &Path) -> Result<bool> {
        if is_object(path) {
            return Ok(false);
        }
        // NFS, CIFS, SMB2 and Ceph.
        const REMOTE: [u32; 4] = [0x6969, 0xFF53_4D42, 0xFE53_4D42, 0x00C3_6400];
        let found = self.on_path(Operation::Stat, path, || nix::sys::statfs::statfs(path))?;
        Ok(REMOTE.contains(&(found.filesystem_type().0 as u32)))
    }

    /// The bytes that this user can still write on the filesystem of `path`.
    pub fn free_bytes(&self, path: &Path) -> Result<u64> {
        Ok(Space::of(path, self)?.map_or(u64::MAX, |space| space.free_bytes))
    }
}
