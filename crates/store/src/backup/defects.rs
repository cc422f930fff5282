//! What is wrong with a backup, short of a file that cannot be restored.

use std::collections::BTreeMap;
use std::panic::UnwindSafe;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Error;

/// Something wrong with a backup that may still leave every file readable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Defect(pub String);

/// What is wrong with a backup, where no [`Error`] says it.
#[derive(Debug, thiserror::Error)]
pub enum DefectText<'a> {
    #[error(
        "the destination {0:?} was not found\n\
        hint: Mount it, or say where it is with --search."
    )]
    NoDestination(&'a Path),
    #[error("its ancestor {0:?} was not found\nhint: Say where it is with --search.")]
    NoAncestor(&'a Path),
    #[error("{0:?} ({1} bytes) is missing")]
    NoVolume(&'a Path, u64),
    #[error("the directory {0:?} is missing from {1:?}")]
    NoDirectory(&'a Path, &'a Path),
    #[error("{0:?} in {1:?} is not listed in the manifest")]
    Unlisted(&'a Path, &'a Path),
    #[error("{0:?} links to {1:?}, which does not exist")]
    BrokenLink(&'a Path, &'a Path),
    #[error("{0:?} is a link or a special file, and is passed over")]
    SpecialFile(&'a Path),
    #[error("it has {0} bytes instead of {1}")]
    Size(u64, u64),
}

/// Each with whether it is only trouble with reading. Clones share them.
#[derive(Clone, Default)]
pub struct Defects(Arc<Mutex<BTreeMap<Defect, bool>>>);

// An insertion is whole or absent. `Overview` has this trait in release 1.
impl UnwindSafe for Defects {}

impl Defects {
    pub fn add_damage(&self, what: DefectText<'_>) {
        self.0.lock().insert(Defect(what.to_string()), false);
    }

    pub fn add(&self, error: &Error) {
        self.0.lock().insert(Defect(error.to_string()), error.is_trouble());
    }

    pub fn all(&self) -> Vec<Defect> {
        self.0.lock().keys().cloned().collect()
    }

    pub fn troubles(&self) -> Vec<Defect> {
        let all = self.0.lock();
        all.iter().filter(|(_, is_trouble)| **is_trouble).map(|(it, _)| it.clone()).collect()
    }
}
