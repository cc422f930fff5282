//! Files of the archive that are there, and that we cannot deliver.

use std::fmt;
use std::path::PathBuf;

use postgres::wal::FileName;

use super::{Fingerprint, StoredWal, stored_wal};
use crate::Error;

/// Those of a `.backup` file, a `.partial` segment, a segment and a history file.
const NAME_LENGTHS: [usize; 4] = [40, 32, 24, 16];

/// A file that is named after a WAL file. It is neither absent nor usable.
#[derive(Clone, Debug)]
pub struct UnusableWal {
    /// What the server calls it.
    pub name: FileName,
    /// Where it lies.
    pub path: PathBuf,
    /// Why it is unusable.
    pub form: WhyUnusable,
}

/// Why an [`UnusableWal`] cannot be delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhyUnusable {
    /// Its name has a form that this release does not write. It may be whole.
    Unknown,
    /// It has one of our names, and no bytes.
    Empty,
}

impl UnusableWal {
    /// Gives nothing for a file of ours, whole or still being written, or for no WAL file at all.
    pub(super) fn unknown(path: PathBuf) -> Option<Self> {
        let text = path.file_name()?.to_string_lossy();
        let random = text.strip_suffix(".partial").and_then(|rest| rest.rsplit_once('.'));
        if random.is_some_and(|(_, it)| it.len() == 16 && u64::from_str_radix(it, 16).is_ok())
            || StoredWal::parse(path.clone()).is_some()
        {
            return None;
        }
        let name = NAME_LENGTHS.iter().find_map(|length| text.get(..*length)?.parse().ok())?;
        Some(Self { name, path, form: WhyUnusable::Unknown })
    }

    /// That of its content, if its name has one in the usual place.
    pub(super) fn fingerprint(&self) -> Option<Fingerprint> {
        Fingerprint::parse(self.path.file_name()?.to_str()?.split('-').nth(1)?)
    }
}

impl From<UnusableWal> for Error {
    fn from(UnusableWal { name, path, form }: UnusableWal) -> Self {
        match form {
            WhyUnusable::Empty => stored_wal::empty(&path, &name),
            WhyUnusable::Unknown => Self::TooNew {
                path,
                what: format!(
                    "it holds {name} in a form that this one does not know\n\
                    hint: If no pbackup wrote it, move it away."
                ),
            },
        }
    }
}

impl fmt::Display for UnusableWal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Error::from(self.clone()).fmt(f)
    }
}
