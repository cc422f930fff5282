//! What can go wrong with a backup. Each text is a message, perhaps with `detail:` and `hint:` lines.

mod chain;
mod repository;

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use blockio::internal::limits;

pub use self::chain::ChainError;
pub use self::repository::RepositoryError;

const TROUBLE: &str = "\ndetail: This is trouble with reading. The data may be whole.";

/// The result of writing or reading a backup.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a backup could not be written or read.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{}{}", .0, if .0.is_trouble() { TROUBLE } else { "" })]
    Io(blockio::Error),
    #[error(transparent)]
    Stopped(#[from] blockio::Stopped),
    #[error(transparent)]
    Chain(#[from] ChainError),
    #[error(transparent)]
    Repository(#[from] RepositoryError),
    #[error("could not compress: {0}")]
    Compress(String),

    #[error("the output {0:?} is not empty\nhint: Give a new or empty directory.")]
    OutputNotEmpty(PathBuf),
    #[error("the output {0:?} is a repository\nhint: Give it with --repo, not with -o.")]
    OutputIsRepository(PathBuf),
    #[error(
        "the output {output:?} lies inside {outer:?}, which is a backup or a repository\n\
        hint: Write somewhere else."
    )]
    OutputInsideBackup { output: PathBuf, outer: PathBuf },
    #[error("the output {0:?} is not a directory\nhint: Give a new or empty directory.")]
    OutputNotDirectory(PathBuf),
    #[error(
        "the output {output:?} lies inside {input:?}, which is being read\n\
        hint: Write somewhere else."
    )]
    OutputInsideInput { output: PathBuf, input: PathBuf },
    #[error(
        "the output {output:?} is not empty\n\
        detail: It holds {input:?}, which is being read.\n\
        hint: Write somewhere else."
    )]
    InputInsideOutput { output: PathBuf, input: PathBuf },
    #[error(
        "the outputs {0:?} and {1:?} are the same directory, or one holds the other\n\
        hint: Give each output its own directory."
    )]
    OutputsOverlap(PathBuf, PathBuf),
    #[error("{0:?} was removed, replaced or unmounted while it was being written")]
    OutputChanged(PathBuf),
    #[error("another pbackup is writing to {0:?}\nhint: Give a different directory.")]
    OutputInUse(PathBuf),
    #[error(
        "{path:?} does not fit the tar format\n\
        detail: A name or a link target in that format can have at most 99 bytes.\n\
        hint: Use -F striped or -F plain."
    )]
    TooLongForTar { path: PathBuf },
    #[error("{0:?} is a symbolic link, which only a striped backup can hold")]
    LinkInCluster(PathBuf),
    #[error(
        "no room is left for the backup: {full:?} filled up\n\
        hint: Free some space, or add a destination with -o."
    )]
    DestinationsFull { full: Vec<PathBuf> },

    #[error(
        "{0:?} holds no backup\n\
        hint: To name a backup, give a directory that `pbackup take -o` or pg_basebackup \
        wrote."
    )]
    NotABackup(PathBuf),
    #[error(
        "{0:?} holds no backup\n\
        detail: It is a data directory to run a server on.\n\
        hint: Run `pbackup take` to make a backup of it."
    )]
    LiveCluster(PathBuf),
    #[error(
        "the backup in {path:?} is incomplete\n\
        detail: It has no {commit_record}, so it is still being written or was cut off.\n\
        hint: Use another backup."
    )]
    Incomplete { path: PathBuf, commit_record: &'static str },
    #[error(
        "cannot tell whether the backup in {path:?} is complete\n\
        detail: It has no pbackup.json here, and its destinations {missing:?} were not \
        found.\n\
        hint: Mount them, or say where they are with --search."
    )]
    StateUnknown { path: PathBuf, missing: Vec<PathBuf> },
    #[error(
        "{0:?} is encrypted\nhint: Use --identity to give the file that holds its secret key. In the configuration, that is identity."
    )]
    NoKey(PathBuf),
    #[error(
        "{0:?} is encrypted to another key than --identity has\n\
        hint: Run `pbackup info` to see a backup's public keys."
    )]
    WrongKey(PathBuf),
    #[error(
        "{0:?} is not a file of secret keys\n\
        hint: Give a regular file that age-keygen wrote, without a passphrase."
    )]
    NotKeys(PathBuf),
    #[error(
        "--identity takes a path, not a key itself\n\
        hint: Give the path of the file that holds the secret key."
    )]
    KeyAsPath,
    #[error("{path:?} needs a newer pbackup: {what}")]
    TooNew { path: PathBuf, what: String },
    #[error(
        "{path:?} is a backup of a cluster with {what}\n\
        detail: This pbackup reads {} with blocks of 8192 bytes, from little-endian machines.",
        postgres::internal::Version::known()
    )]
    Unsupported { path: PathBuf, what: String },
    #[error("{path:?} is damaged: {detail}")]
    Damaged { path: PathBuf, detail: String },
    #[error("{file:?} in the backup {backup:?} cannot be restored: {detail}")]
    Unreadable { backup: PathBuf, file: PathBuf, detail: String },
    #[error(
        "there is no room to unpack {archive:?}\n\
        detail: It is compressed and has no index, so it must be unpacked first. That needs \
        {needed} bytes, and {directory:?} has {free}.\n\
        hint: Name a larger directory with --temp-dir."
    )]
    NoScratchSpace { archive: PathBuf, directory: PathBuf, needed: u64, free: u64 },
}

// `#[from]` would make it the source too, which is then printed twice.
impl From<blockio::Error> for Error {
    fn from(cause: blockio::Error) -> Self {
        Self::Io(cause)
    }
}

impl Error {
    /// Whether a read failed, as by a time-out, an outage, a permission, cold storage or a lease.
    /// That says nothing about the bytes, so nothing may be deleted, mended or given up for it.
    #[doc(hidden)]
    pub fn is_trouble(&self) -> bool {
        match self {
            Self::Io(cause) => cause.is_trouble() || cause.is_limit(),
            _ => false,
        }
    }

    /// Whether it is the process that has to end, so that no file is to blame.
    pub(crate) fn is_own_fault(&self) -> bool {
        matches!(self, Self::Stopped(_)) || matches!(self, Self::Io(cause) if cause.is_limit())
    }

    pub(crate) fn damaged(path: &Path, detail: impl Display) -> Self {
        Self::Damaged { path: path.to_owned(), detail: detail.to_string() }
    }

    /// For an error from a stream over the file at `path`: a failed call, or else bad content.
    pub(crate) fn in_stream(path: &Path, error: io::Error) -> Self {
        match error.downcast() {
            Ok(cause) => Self::Io(cause),
            Err(error) => Self::of_memory(&error).unwrap_or_else(|| Self::damaged(path, error)),
        }
    }

    pub(crate) fn compress(error: impl Display) -> Self {
        Self::of_memory(&error).unwrap_or_else(|| Self::Compress(error.to_string()))
    }

    /// For a codec's `error`, if it has run out of memory. libzstd says so in words only.
    pub(crate) fn of_memory(error: &impl Display) -> Option<Self> {
        let text = error.to_string();
        let is_limit = text.contains("Allocation error") || text.ends_with("out of memory");
        is_limit.then(|| Self::Io(limits::out_of_memory()))
    }
}

/// Splits the text of an error into its message, and the lines that follow that.
pub(crate) fn split_message(text: &str) -> (&str, &str) {
    let end = ["\ndetail: ", "\nhint: "].iter().filter_map(|part| text.find(part)).min();
    text.split_at(end.unwrap_or(text.len()))
}

/// The first of `copies`, which is not empty, that `read` succeeds on. If there is none, trouble
/// counts before damage, since that copy may be whole.
pub fn first_whole<'a, C, T>(
    copies: &'a [C],
    mut read: impl FnMut(&'a C) -> Result<T>,
) -> Result<T> {
    let mut failures = Vec::new();
    for copy in copies {
        match read(copy) {
            Ok(value) => return Ok(value),
            Err(error) => failures.push(error),
        }
    }
    Err(failures.into_iter().min_by_key(|error| !error.is_trouble()).expect("there is a copy"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decoder_without_memory_has_found_no_damage() {
        let judge = |error| Error::in_stream("file".as_ref(), error);
        assert!(judge(io::Error::other("Allocation error : not enough memory")).is_trouble());
        assert!(judge(io::ErrorKind::OutOfMemory.into()).is_trouble());
        assert!(matches!(
            judge(io::Error::other("Data corruption detected")),
            Error::Damaged { .. }
        ));
    }
}
