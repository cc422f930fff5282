//! The seam: calls that name a path. Calls on an open file are in `file`.

pub mod attempt;
pub mod file;
pub mod guard;
pub mod lease;
pub mod lock;
pub mod owner;
pub mod sizes;
pub mod space;

use std::ffi::{OsStr, OsString};
use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

use self::file::{File, Inner};
use self::guard::Guard;
use self::lease::Leases;
use self::owner::Owners;
use self::space::Space;
use crate::cache::Borrowed;
use crate::error::tolerate;
use crate::object::{self, Download, Objects, Upload};
use crate::{Call, Error, Hook, Metadata, Operation, Result, Stop, is_object};

/// A user namespace answers EINVAL for an owner that it does not map.
const NOT_OURS_TO_GIVE: [Errno; 2] = [Errno::EPERM, Errno::EINVAL];
/// Ends the name of a file that is not published yet.
pub const STAGING_SUFFIX: &str = ".partial";

pub fn is_staging_name(name: &OsStr) -> bool {
    name.as_encoded_bytes().ends_with(STAGING_SUFFIX.as_bytes())
}

/// Permission bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Mode(pub u32);

/// The way to all files. The default one is the real thing with nothing in between.
#[derive(Clone, Default)]
pub struct Disk {
    hook: Option<Arc<dyn Hook>>,
    /// Present if the page cache is to stay as it is.
    borrowed: Option<Arc<Borrowed>>,
    objects: Arc<Objects>,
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
        Self { objects: Arc::new(Objects::new(stop)), ..self }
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
        if is_object(path) {
            let location = self.on_path(Operation::Open, path, || self.objects.locate(path))?;
            return Ok(File::of(self, path, Inner::Download(Download::new(location))));
        }
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(OFlag::O_NONBLOCK.bits());
        let file = self.on_path(Operation::Open, path, || options.open(path))?;
        Ok(File::new(self, path, file))
    }

    /// Creates a file that must not exist yet, so nothing is overwritten and no link is followed.
    /// An object replaces any other of its name, when it is synced.
    pub fn create(&self, path: &Path, mode: Mode) -> Result<File> {
        if is_object(path) {
            let location = self.on_path(Operation::Create, path, || self.objects.locate(path))?;
            return Ok(File::of(self, path, Inner::Upload(Box::new(Upload::new(location).into()))));
        }
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(true).mode(mode.0);
        let file = self.on_path(Operation::Create, path, || options.open(path))?;
        self.hand_over_file(path, &file)?;
        Ok(File::new(self, path, file))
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
        if is_object(path) {
            let read = || Download::new(self.objects.locate(path)?).read_all(bytes_max as u64);
            return self.on_path(Operation::Read, path, read)?.map_err(too_long);
        }
        let file = self.open(path)?;
        let size = file.metadata()?.len();
        if size > bytes_max as u64 {
            return Err(too_long(size));
        }
        let mut bytes = crate::roomy_vec(size as usize);
        bytes.resize(size as usize, 0);
        let read = file.read_up_to(&mut bytes, 0)?;
        bytes.truncate(read);
        Ok(bytes)
    }

    /// Examines what `path` leads to.
    pub fn metadata(&self, path: &Path) -> Result<Metadata> {
        self.on_path(Operation::Stat, path, || match is_object(path) {
            true => self.objects.metadata(path),
            false => fs::metadata(path).map(Into::into),
        })
    }

    /// Examines `path` itself, even if it is a link.
    pub fn symlink_metadata(&self, path: &Path) -> Result<Metadata> {
        self.on_path(Operation::Stat, path, || match is_object(path) {
            true => self.objects.metadata(path),
            false => fs::symlink_metadata(path).map(Into::into),
        })
    }

    /// The absolute path without links.
    pub fn canonicalize(&self, path: &Path) -> Result<PathBuf> {
        self.on_path(Operation::Stat, path, || match is_object(path) {
            true => object::normalize(path),
            false => fs::canonicalize(path),
        })
    }

    /// The names in a directory, sorted.
    pub fn list(&self, path: &Path) -> Result<Vec<OsString>> {
        let mut names = self.on_path(Operation::List, path, || {
            if is_object(path) {
                return self.objects.locate(path)?.names();
            }
            let names = fs::read_dir(path)?.map(|entry| entry.map(|entry| entry.file_name()));
            names.collect::<io::Result<Vec<_>>>()
        })?;
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    /// Whether `path` is a prefix with nothing below it, not even a lease. Some object stores go
    /// on listing one.
    pub fn is_emptied_prefix(&self, path: &Path) -> bool {
        let names = || self.objects.locate(path)?.all_names();
        is_object(path) && self.on_path(Operation::List, path, names).is_ok_and(|it| it.is_empty())
    }

    /// The target of a symbolic link.
    pub fn read_link(&self, path: &Path) -> Result<PathBuf> {
        self.on_file(Operation::ReadLink, path, || fs::read_link(path))
    }

    /// Creates a directory that must not exist yet.
    pub fn make_directory(&self, path: &Path, mode: Mode) -> Result<()> {
        let mut builder = fs::DirBuilder::new();
        builder.mode(mode.0);
        self.on_path(Operation::MakeDirectory, path, || match is_object(path) {
            true => self.objects.make_directory(path),
            false => builder.create(path),
        })?;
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
        self.on_path(Operation::Remove, path, || match is_object(path) {
            true => self.objects.locate(path)?.remove(),
            false => fs::remove_file(path),
        })
    }

    /// Removes an empty directory.
    pub fn remove_directory(&self, path: &Path) -> Result<()> {
        self.on_path(Operation::Remove, path, || match is_object(path) {
            true => self.objects.remove_directory(path),
            false => fs::remove_dir(path),
        })
    }

    /// Removes `path` and all below it. Links are removed, never followed.
    pub fn remove_tree(&self, path: &Path) -> Result<()> {
        if is_object(path) {
            self.on_path(Operation::Remove, path, || self.objects.locate(path)?.remove_tree())?;
            return self.remove_directory(path);
        }
        let metadata = self.symlink_metadata(path)?;
        if !metadata.is_dir() {
            return self.remove_file(path);
        }
        if metadata.mode() & 0o700 != 0o700 {
            self.set_mode(path, Mode(0o700))?;
        }
        for name in self.list(path)? {
            self.remove_tree(&path.join(name))?;
        }
        self.remove_directory(path)
    }

    /// Sets the permission bits of what `path` leads to. Objects have their bucket's policy instead.
    pub fn set_mode(&self, path: &Path, mode: Mode) -> Result<()> {
        if is_object(path) {
            return Ok(());
        }
        let permissions = || fs::Permissions::from_mode(mode.0);
        self.on_path(Operation::SetAttributes, path, || fs::set_permissions(path, permissions()))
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
