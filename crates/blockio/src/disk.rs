//! The seam: calls that name a path. Calls on an open file are in `file`.

use std::ffi::OsString;
use std::fs::{self, Metadata, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

use crate::cache::Borrowed;
use crate::error::tolerate;
use crate::{Error, File, Result};

/// Permission bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Mode(pub u32);

/// What a [`Call`] is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "Display says what each is")]
pub enum Operation {
    Open,
    Create,
    Read,
    Write,
    Stat,
    List,
    ReadLink,
    MakeDirectory,
    MakeLink,
    Rename,
    Remove,
    Resize,
    Allocate,
    SetAttributes,
    SetDirect,
    Lock,
    Writeback,
    Sync,
    SyncFilesystem,
    Clone,
    CopyRange,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Open => "open",
            Self::Create => "create",
            Self::Read => "read",
            Self::Write => "write",
            Self::Stat => "examine",
            Self::List => "list",
            Self::ReadLink => "read the link",
            Self::MakeDirectory => "create the directory",
            Self::MakeLink => "create the link",
            Self::Rename => "rename a file to",
            Self::Remove => "remove",
            Self::Resize => "set the size of",
            Self::Allocate => "reserve space for",
            Self::SetAttributes => "set the mode, owner or time of",
            Self::SetDirect => "switch direct I/O for",
            Self::Lock => "lock",
            Self::Writeback => "flush",
            Self::Sync => "sync",
            Self::SyncFilesystem => "sync the filesystem of",
            Self::Clone => "share blocks with",
            Self::CopyRange => "copy a range into",
        })
    }
}

/// One call, as a [`Hook`] sees it.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// What is about to happen.
    pub operation: Operation,
    /// The file that is read or changed; for a rename, the new name.
    pub path: &'a Path,
    /// The old name in a rename.
    pub from: Option<&'a Path>,
    /// How many bytes are read, written or reserved.
    pub bytes: u64,
}

/// Sees every call before it is made. An error takes the place of the call.
pub trait Hook: Send + Sync {
    /// May run on many threads at once.
    fn before(&self, call: Call<'_>) -> io::Result<()>;
}

impl<F: Fn(Call<'_>) -> io::Result<()> + Send + Sync> Hook for F {
    fn before(&self, call: Call<'_>) -> io::Result<()> {
        self(call)
    }
}

/// The way to all files. The default one is the real thing with nothing in between.
#[derive(Clone, Default)]
pub struct Disk {
    hook: Option<Arc<dyn Hook>>,
    /// Present if the page cache is to stay as it is.
    pub(crate) borrowed: Option<Arc<Borrowed>>,
}

impl Disk {
    /// Real files, with `hook` asked before each call.
    pub fn with_hook(hook: Arc<dyn Hook>) -> Self {
        Self { hook: Some(hook), borrowed: None }
    }

    /// The same files, read and synced so that the page cache neither gains nor loses by it.
    #[must_use]
    pub fn considerate(self) -> Self {
        Self { borrowed: Some(Arc::default()), ..self }
    }

    pub(crate) fn perform<T, E: Into<io::Error>>(
        &self,
        call: Call<'_>,
        mut action: impl FnMut() -> std::result::Result<T, E>,
    ) -> Result<T> {
        let fail = |cause| Error::new(call.operation, call.path, cause);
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

    fn on_path<T, E: Into<io::Error>>(
        &self,
        operation: Operation,
        path: &Path,
        action: impl FnMut() -> std::result::Result<T, E>,
    ) -> Result<T> {
        self.perform(Call { operation, path, from: None, bytes: 0 }, action)
    }

    /// Opens a file or directory for reading. A FIFO in its place does not block.
    pub fn open(&self, path: &Path) -> Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(OFlag::O_NONBLOCK.bits());
        let file = self.on_path(Operation::Open, path, || options.open(path))?;
        Ok(File::new(self, path, file))
    }

    /// Creates a file that must not exist yet, so nothing is overwritten and no link is followed.
    pub fn create(&self, path: &Path, mode: Mode) -> Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(true).mode(mode.0);
        let file = self.on_path(Operation::Create, path, || options.open(path))?;
        Ok(File::new(self, path, file))
    }

    /// Opens a file that exists, to change it in place. A link is not followed.
    pub fn open_to_change(&self, path: &Path) -> Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).custom_flags(OFlag::O_NOFOLLOW.bits());
        let file = self.on_path(Operation::Open, path, || options.open(path))?;
        Ok(File::new(self, path, file))
    }

    /// Reads a whole file, or fails if it is longer than `bytes_max`.
    pub fn read(&self, path: &Path, bytes_max: usize) -> Result<Vec<u8>> {
        let file = self.open(path)?;
        let size = file.metadata()?.len();
        if size > bytes_max as u64 {
            let cause =
                format!("it has {size} bytes, and the limit for such a file is {bytes_max}");
            return Err(Error::new(Operation::Read, path, io::Error::other(cause)));
        }
        let mut bytes = vec![0; size as usize];
        let read = file.read_up_to(&mut bytes, 0)?;
        bytes.truncate(read);
        Ok(bytes)
    }

    /// Examines what `path` leads to.
    pub fn metadata(&self, path: &Path) -> Result<Metadata> {
        self.on_path(Operation::Stat, path, || fs::metadata(path))
    }

    /// Examines `path` itself, even if it is a link.
    pub fn symlink_metadata(&self, path: &Path) -> Result<Metadata> {
        self.on_path(Operation::Stat, path, || fs::symlink_metadata(path))
    }

    /// The absolute path without links.
    pub fn canonicalize(&self, path: &Path) -> Result<PathBuf> {
        self.on_path(Operation::Stat, path, || fs::canonicalize(path))
    }

    /// The names in a directory, sorted.
    pub fn list(&self, path: &Path) -> Result<Vec<OsString>> {
        let mut names = self.on_path(Operation::List, path, || {
            let names = fs::read_dir(path)?.map(|entry| entry.map(|entry| entry.file_name()));
            names.collect::<io::Result<Vec<_>>>()
        })?;
        names.sort_unstable();
        Ok(names)
    }

    /// The target of a symbolic link.
    pub fn read_link(&self, path: &Path) -> Result<PathBuf> {
        self.on_path(Operation::ReadLink, path, || fs::read_link(path))
    }

    /// Creates a directory that must not exist yet.
    pub fn make_directory(&self, path: &Path, mode: Mode) -> Result<()> {
        let mut builder = fs::DirBuilder::new();
        builder.mode(mode.0);
        self.on_path(Operation::MakeDirectory, path, || builder.create(path))
    }

    /// Creates a directory unless it exists, and says whether it did.
    pub fn ensure_directory(&self, path: &Path, mode: Mode) -> Result<bool> {
        Ok(tolerate(self.make_directory(path, mode), &[Errno::EEXIST])?.is_some())
    }

    /// Creates a symbolic link at `path`.
    pub fn symlink(&self, target: &Path, path: &Path) -> Result<()> {
        self.on_path(Operation::MakeLink, path, || std::os::unix::fs::symlink(target, path))
    }

    /// Gives the file at `original` the second name `path`.
    pub fn hard_link(&self, original: &Path, path: &Path) -> Result<()> {
        self.on_path(Operation::MakeLink, path, || fs::hard_link(original, path))
    }

    /// Renames atomically.
    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let call = Call { operation: Operation::Rename, path: to, from: Some(from), bytes: 0 };
        self.perform(call, || fs::rename(from, to))
    }

    /// Removes a file or a link.
    pub fn remove_file(&self, path: &Path) -> Result<()> {
        self.on_path(Operation::Remove, path, || fs::remove_file(path))
    }

    /// Removes an empty directory.
    pub fn remove_directory(&self, path: &Path) -> Result<()> {
        self.on_path(Operation::Remove, path, || fs::remove_dir(path))
    }

    /// Removes `path` and all below it. Links are removed, never followed.
    pub fn remove_tree(&self, path: &Path) -> Result<()> {
        let metadata = self.symlink_metadata(path)?;
        if !metadata.is_dir() {
            return self.remove_file(path);
        }
        if metadata.permissions().mode() & 0o700 != 0o700 {
            self.set_mode(path, Mode(0o700))?;
        }
        for name in self.list(path)? {
            self.remove_tree(&path.join(name))?;
        }
        self.remove_directory(path)
    }

    /// Sets the permission bits of what `path` leads to.
    pub fn set_mode(&self, path: &Path, mode: Mode) -> Result<()> {
        let permissions = || fs::Permissions::from_mode(mode.0);
        self.on_path(Operation::SetAttributes, path, || fs::set_permissions(path, permissions()))
    }

    /// Sets the owner of `path` itself, even if it is a link, unless this user may not.
    pub fn try_set_owner(&self, path: &Path, user: u32, group: u32) -> Result<()> {
        let result = self.on_path(Operation::SetAttributes, path, || {
            std::os::unix::fs::lchown(path, Some(user), Some(group))
        });
        // A user namespace answers EINVAL for an owner that it does not map.
        tolerate(result, &[Errno::EPERM, Errno::EINVAL]).map(drop)
    }

    /// Sets the modification time of `path` itself, even if it is a link.
    pub fn set_modified(&self, path: &Path, seconds: i64, nanoseconds: u32) -> Result<()> {
        let time = TimeSpec::new(seconds, nanoseconds.into());
        let flags = UtimensatFlags::NoFollowSymlink;
        self.on_path(Operation::SetAttributes, path, || {
            utimensat(AT_FDCWD, path, &TimeSpec::UTIME_OMIT, &time, flags)
        })
    }

    /// Makes the names in a directory durable.
    pub fn sync_directory(&self, path: &Path) -> Result<()> {
        self.open(path)?.sync_as_directory()
    }

    /// Takes an advisory lock on a directory, held while the returned file is open.
    /// `None` means that another process holds it. A filesystem without locks grants it.
    pub fn try_lock_directory(&self, path: &Path) -> Result<Option<File>> {
        let directory = self.open(path)?;
        let unsupported = [Errno::EBADF, Errno::ENOLCK, Errno::EOPNOTSUPP, Errno::ENOSYS];
        let granted = tolerate(directory.try_lock(), &unsupported)?.unwrap_or(true);
        Ok(granted.then_some(directory))
    }

    /// Whether `path` lies on a filesystem whose server can copy without sending us the bytes.
    pub fn is_remote(&self, path: &Path) -> Result<bool> {
        // NFS, CIFS, SMB2 and Ceph.
        const REMOTE: [u32; 4] = [0x6969, 0xFF53_4D42, 0xFE53_4D42, 0x00C3_6400];
        let call = Call { operation: Operation::Stat, path, from: None, bytes: 0 };
        let found = self.perform(call, || nix::sys::statfs::statfs(path))?;
        Ok(REMOTE.contains(&(found.filesystem_type().0 as u32)))
    }

    /// The bytes that this user can still write on the filesystem of `path`.
    pub fn free_bytes(&self, path: &Path) -> Result<u64> {
        let stats = self.on_path(Operation::Stat, path, || nix::sys::statvfs::statvfs(path))?;
        // A FUSE filesystem that does not know its size reports none at all.
        if stats.blocks() == 0 {
            return Ok(u64::MAX);
        }
        Ok(stats.blocks_available().saturating_mul(stats.fragment_size()))
    }
}
