use std::path::{Path, PathBuf};
use std::{fmt, io};

use nix::errno::Errno;
use nix::sys::resource::Resource;
use nix::unistd::{User, geteuid};

use crate::address::is_prefix;
use crate::{Operation, limits};

const NOT_FOUND: [Errno; 2] = [Errno::ENOENT, Errno::ENOTDIR];

/// The result of a call on a file.
pub type Result<T> = std::result::Result<T, Error>;

/// A failed call, with the operation, the path and the way out that `io::Error` lacks.
#[derive(Debug, thiserror::Error)]
pub struct Error {
    /// Absent if the process lacks threads, memory or the like, and no file is to blame.
    operation: Option<Operation>,
    path: PathBuf,
    cause: io::Error,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(operation) = self.operation {
            write!(f, "could not {operation} {:?}: ", self.path)?;
        }
        f.write_str(&describe(&self.cause, &self.path))
    }
}

impl Error {
    pub(crate) fn new(operation: Operation, path: &Path, cause: io::Error) -> Self {
        let path = path.to_owned();
        Self { operation: Some(operation), path, cause }
    }

    pub(crate) fn limit(text: String) -> Self {
        let cause = io::Error::new(io::ErrorKind::OutOfMemory, text);
        Self { operation: None, path: PathBuf::new(), cause }
    }

    pub(crate) fn at_start(cause: io::Error) -> Self {
        Self::limit(format!("could not start: {}", describe(&cause, Path::new(""))))
    }

    /// This process has run into one of its own limits, which says nothing about any file.
    #[doc(hidden)]
    pub fn is_limit(&self) -> bool {
        self.kind() == io::ErrorKind::OutOfMemory || self.is_any_of(&[Errno::EMFILE, Errno::ENFILE])
    }

    /// The file was read, and ends too soon.
    fn is_cut_short(&self) -> bool {
        self.errno().is_none() && self.kind() == io::ErrorKind::UnexpectedEof
    }

    /// A read failed for a reason that says nothing about the bytes: a time-out, an outage, a
    /// permission, cold storage or a lease. A file that is missing, short or too long is no trouble.
    #[doc(hidden)]
    pub fn is_trouble(&self) -> bool {
        use Operation::{List, Open, Read, ReadLink, Stat};
        matches!(self.operation, Some(Open | Read | Stat | List | ReadLink))
            && !(self.is_not_found() || self.is_cut_short() || self.is_limit())
            && self.kind() != io::ErrorKind::InvalidData
    }

    /// The disk has failed to take a change.
    #[doc(hidden)]
    pub fn is_failed_write(&self) -> bool {
        self.is_any_of(&[Errno::ENOSPC, Errno::EDQUOT])
            || self.is_any_of(&[Errno::EIO]) && !self.is_trouble()
    }

    /// Bytes that were taken before may not have reached the disk, and the kernel says so only once.
    #[doc(hidden)]
    pub fn is_failed_flush(&self) -> bool {
        matches!(self.operation, Some(Operation::Sync | Operation::Writeback | Operation::Close))
    }

    /// A bucket or a container has refused to remove an object.
    #[doc(hidden)]
    pub fn is_kept_by_store(&self) -> bool {
        self.operation == Some(Operation::Remove)
            && is_prefix(&self.path)
            && self.is_permission_denied()
    }

    /// What the call was made on.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path does not exist, or a part of it is no directory.
    pub fn is_not_found(&self) -> bool {
        self.is_any_of(&NOT_FOUND)
    }

    /// The filesystem or the user's quota is full.
    pub fn is_out_of_space(&self) -> bool {
        matches!(self.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    }

    /// The user lacks the right.
    pub fn is_permission_denied(&self) -> bool {
        self.kind() == io::ErrorKind::PermissionDenied
    }

    /// The kind of the underlying error.
    pub fn kind(&self) -> io::ErrorKind {
        self.cause.kind()
    }

    /// The same failure, for a second thread that has to report it.
    pub(crate) fn duplicate(&self) -> Self {
        let cause = match self.cause.raw_os_error() {
            Some(code) => io::Error::from_raw_os_error(code),
            None => io::Error::new(self.cause.kind(), self.cause.to_string()),
        };
        Self { operation: self.operation, path: self.path.clone(), cause }
    }

    pub(crate) fn errno(&self) -> Option<Errno> {
        self.cause.raw_os_error().map(Errno::from_raw)
    }

    pub(crate) fn is_any_of(&self, errnos: &[Errno]) -> bool {
        self.errno().is_some_and(|errno| errnos.contains(&errno))
    }
}

/// The cause in words, and what usually helps. Any but the operating system's bring their own advice.
fn describe(cause: &io::Error, path: &Path) -> String {
    let text = cause.to_string();
    let Some(errno) = cause.raw_os_error().map(Errno::from_raw) else { return text };
    let words = text.split(" (os error").next().unwrap_or_default();
    match errno {
        Errno::ENOENT if is_prefix(path) => {
            format!("{words}\nhint: Check the bucket and the prefix.")
        }
        Errno::ENOENT | Errno::ENOTDIR => {
            format!("{words}\nhint: Make sure its disk is mounted, and check the path.")
        }
        Errno::EACCES => {
            let user = User::from_uid(geteuid()).ok().flatten();
            let user = user.map_or(geteuid().to_string(), |user| user.name);
            format!(
                "{words}\nhint: Run pbackup as the server's user, or give the user {user} access."
            )
        }
        Errno::ENOSPC | Errno::EDQUOT => {
            format!("{words}\nhint: Free some space there, or write somewhere else.")
        }
        Errno::EROFS => format!("{words}\nhint: Mount it for writing, or write somewhere else."),
        Errno::EMFILE => format!("{words}\nhint: Raise the limit with `ulimit -n`, or lower -j."),
        Errno::EFBIG => match limits::rlimit(Resource::RLIMIT_FSIZE) {
            Some(bytes) => format!(
                "{words}\ndetail: The limit on a file's size (`ulimit -f`) is {} KiB.\
                 \nhint: Raise that limit.",
                bytes >> 10
            ),
            None => format!(
                "{words}\ndetail: The filesystem limits the size of a file.\
                 \nhint: Write somewhere else."
            ),
        },
        Errno::ENOMEM => format!("{words}: {}", limits::OutOfMemory(*limits::ADDRESS_SPACE)),
        Errno::EAGAIN => {
            format!("{words}\ndetail: Another process may hold a lease on it.\nhint: Try again.")
        }
        Errno::EIO => format!(
            "{words}\ndetail: The disk or the mount is failing.\nhint: See the kernel's log."
        ),
        _ => words.into(),
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        io::Error::other(error)
    }
}

/// Turns the listed errors into `None`: "unsupported here" is a result, never a guess.
pub(crate) fn tolerate<T>(result: Result<T>, errnos: &[Errno]) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.is_any_of(errnos) => Ok(None),
        Err(error) => Err(error),
    }
}

/// For a removal that only tidies up. An object stays if it is locked, or our keys may not delete.
pub fn if_removable(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.is_kept_by_store() { Ok(()) } else { Err(error) })
}

/// Turns "does not exist" into `None`.
pub fn if_exists<T>(result: Result<T>) -> Result<Option<T>> {
    tolerate(result, &NOT_FOUND)
}
