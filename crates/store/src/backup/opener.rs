//! Where backups are looked for, and what they are opened for. `format` does the opening.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockio::{Disk, Stop};

use super::cache::FrameCache;
use crate::Keys;

/// What a backup is opened for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    /// To check every stored byte. A compressed archive without an index is checked as it streams.
    Check,
    /// To read its small files and the headers of its incremental files.
    Plan,
    /// To read any range. A compressed archive without an index is unpacked below `temp_dir`.
    Read {
        /// The scratch files have no name, so none is ever left behind.
        temp_dir: PathBuf,
    },
}

/// Opens backups. Those from one opener share its cache of decoded frames.
#[derive(Clone)]
pub struct Opener {
    pub(crate) disk: Disk,
    pub(crate) stop: Stop,
    search: Vec<PathBuf>,
    pub(crate) access: Access,
    pub(crate) keys: Keys,
    /// Whether WAL that is missing counts as a loss.
    pub(super) requires_wal: bool,
    pub(crate) thins_chains: bool,
    /// Whether a backup may have been given another name.
    searches_widely: bool,
    pub(crate) cache: Arc<FrameCache>,
}

impl Opener {
    /// `search` names more places to look for the parts of a backup.
    pub fn new(disk: &Disk, stop: &Stop, search: &[PathBuf], access: Access) -> Self {
        Self {
            disk: disk.clone(),
            stop: stop.clone(),
            search: search.to_vec(),
            access,
            keys: Keys::default(),
            requires_wal: true,
            thins_chains: false,
            searches_widely: true,
            cache: Arc::default(),
        }
    }

    /// The same, able to read what is encrypted to `keys`.
    #[must_use]
    pub fn with_keys(self, keys: &Keys) -> Self {
        Self { keys: keys.clone(), ..self }
    }

    /// What has the name of `path` directly below each `--search`.
    pub(crate) fn namesakes(&self, path: &Path) -> Vec<PathBuf> {
        self.search.iter().filter_map(|directory| Some(directory.join(path.file_name()?))).collect()
    }

    /// Where a moved backup may be: beside `path`, and up to two levels below each `--search`.
    pub(crate) fn neighbourhood(&self, path: &Path) -> impl Iterator<Item = PathBuf> {
        let children = |directory: PathBuf| {
            let names = self.disk.list(&directory).unwrap_or_default();
            let paths = names.into_iter().map(move |name| directory.join(name));
            paths.filter(|path| self.disk.metadata(path).is_ok_and(|metadata| metadata.is_dir()))
        };
        let parent =
            self.disk.canonicalize(path).ok().and_then(|path| Some(path.parent()?.to_owned()));
        let parent = parent.filter(|_| self.searches_widely);
        let searched = move || self.search.iter().filter(|_| self.searches_widely).cloned();
        searched()
            .chain(searched().flat_map(children))
            .chain(parent.into_iter().flat_map(children))
            .chain(searched().flat_map(children).flat_map(children))
    }
}

/// The same opener, for which a backup need not have its WAL.
pub fn not_requiring_wal(opener: Opener) -> Opener {
    Opener { requires_wal: false, ..opener }
}

/// The same opener, whose chains keep of each ancestor only what restoring the newest backup needs.
pub fn thinning_chains(opener: Opener) -> Opener {
    Opener { thins_chains: true, ..opener }
}

/// The same opener, for backups that have the same name in each of its `search` folders.
pub fn searching_by_name(opener: Opener) -> Opener {
    Opener { searches_widely: false, ..opener }
}
