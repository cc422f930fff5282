//! The options of `take`.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use globset::{Glob, GlobBuilder};

use super::{ConnectOptions, RepositoryOptions, WriteOptions};
use crate::{Error, Result};

/// What [`take`](crate::take) backs up, and where to.
#[derive(Clone)]
#[non_exhaustive]
pub struct TakeOptions {
    /// A data directory, or any other. Without one, the server of `connection` sends its files.
    pub directory: Option<PathBuf>,
    /// With a `directory`, the default is the server that runs on it.
    pub connection: ConnectOptions,
    /// Where the backup goes, unless `writing` has outputs.
    pub repository: RepositoryOptions,
    /// How it is stored.
    pub writing: WriteOptions,
    /// Makes it incremental: a backup's path, or in a repository an id, `latest` or `latest-full`.
    pub parent: Option<PathBuf>,
    /// In a repository, it is a full backup in spite of `parent` once the last is this old.
    pub full_every: Option<Duration>,
    /// How the changed blocks are found.
    pub changes: ChangeDetection,
    /// More places to look for destinations and parents that have moved.
    pub search: Vec<PathBuf>,
    /// The most bytes to read in a second.
    pub max_rate: Option<NonZeroU64>,
    /// The one that the backup starts with.
    pub checkpoint: Checkpoint,
    /// A text to store with it.
    pub label: String,
    /// How it gets its WAL.
    pub wal_method: WalMethod,
    /// Whether the checksums of the source's pages are checked, as by default.
    pub verify_checksums: bool,
    /// Whether `directory` is copied as plain files, whatever it holds.
    pub as_directory: bool,
    /// What to leave out.
    pub exclude: Vec<Exclusion>,
    /// Goes on from a take to the same destinations that has failed, and lets a later one go on
    /// from this one.
    pub resume: bool,
    /// Whether the parent was our choice, so that a full backup will do if it is of no use.
    pub(crate) may_be_full: bool,
    /// Whether it was our choice to store the WAL, so that the backup may do without.
    pub(crate) may_lack_wal: bool,
}

impl Default for TakeOptions {
    fn default() -> Self {
        Self {
            directory: None,
            connection: ConnectOptions::default(),
            repository: RepositoryOptions::default(),
            writing: WriteOptions::default(),
            parent: None,
            full_every: None,
            changes: ChangeDetection::Auto,
            search: Vec::new(),
            max_rate: None,
            checkpoint: Checkpoint::Fast,
            label: "pbackup".into(),
            wal_method: WalMethod::Stream,
            verify_checksums: true,
            as_directory: false,
            exclude: Vec::new(),
            resume: false,
            may_be_full: false,
            may_lack_wal: false,
        }
    }
}

/// How an incremental backup finds the blocks that have changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeDetection {
    /// By WAL summaries where they can be trusted, and otherwise by hashes. The default.
    Auto,
    /// By the server's WAL summaries, or not at all.
    Summaries,
    /// By reading every block.
    Hashes,
}

/// The checkpoint that a backup starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Checkpoint {
    /// At once. The default.
    Fast,
    /// At the server's usual pace.
    Spread,
}

/// How a backup gets its WAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WalMethod {
    /// While the files are read. The default.
    Stream,
    /// After them.
    Fetch,
    /// It does not, and a restore needs the archive.
    None,
}

/// A pattern for what is left out, from `"*.log".parse()`. As in `.gitignore`, one without a slash
/// matches at any depth.
#[derive(Clone, Debug)]
pub struct Exclusion(pub(crate) Glob);

impl FromStr for Exclusion {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let trimmed = text.trim_end_matches('/');
        let pattern = match trimmed.strip_prefix("./").or(trimmed.strip_prefix('/')) {
            _ if trimmed.is_empty() => fail!(Usage, "give a name or a pattern"),
            Some(anchored) => anchored.to_owned(),
            None if trimmed.contains('/') => trimmed.to_owned(),
            None => format!("**/{trimmed}"),
        };
        let glob = GlobBuilder::new(&pattern).literal_separator(true).build();
        glob.map(Self).map_err(|error| error!(Usage, "{}", error.kind()))
    }
}

#[doc(hidden)]
pub fn check_label(text: &str) -> Result<String> {
    postgres::label::check_text(text).map(|()| text.into()).map_err(|why| error!(Usage, "{why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_name_matches_at_any_depth_and_a_path_from_the_top() {
        let matches = |pattern, path| {
            Exclusion::from_str(pattern).unwrap().0.compile_matcher().is_match(path)
        };
        assert!(matches("*.log", "a/b/c.log") && matches("log/", "log"));
        assert!(matches("/log", "log") && !matches("/log", "a/log"));
        assert!(matches("a/*", "a/b") && !matches("a/*", "x/a/b") && !matches("a/*.c", "a/b/c.c"));
    }
}
