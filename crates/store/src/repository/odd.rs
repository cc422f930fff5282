//! Files of the archive that are there, and that we cannot deliver.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use blockio::in_parallel;
use blockio::internal::empty_files;
use postgres::wal::FileName;

use super::{Archive, Fingerprint, LOOKUPS_AT_ONCE, StoredWal};
use crate::{Error, Result};

/// Those of a `.backup` file, a `.partial` segment, a segment and a history file.
const NAME_LENGTHS: [usize; 4] = [40, 32, 24, 16];

/// A file that is named after a WAL file. It is neither absent nor usable.
#[derive(Clone, Debug)]
pub struct OddFile {
    /// What the server calls it.
    pub name: FileName,
    /// Where it lies.
    pub path: PathBuf,
    /// What is odd about it.
    pub form: OddForm,
}

/// Why an [`OddFile`] cannot be delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OddForm {
    /// Its name has a form that this release does not write. It may be whole.
    Unknown,
    /// It has one of our names, and no bytes.
    Empty,
}

impl OddFile {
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
        Some(Self { name, path, form: OddForm::Unknown })
    }

    /// That of its content, if its name has one in the usual place.
    pub(super) fn fingerprint(&self) -> Option<Fingerprint> {
        Fingerprint::parse(self.path.file_name()?.to_str()?.split('-').nth(1)?)
    }
}

impl From<OddFile> for Error {
    fn from(OddFile { name, path, form }: OddFile) -> Self {
        match form {
            OddForm::Empty => Self::damaged(&path, format!("it is empty, and should hold {name}")),
            OddForm::Unknown => Self::TooNew {
                path,
                what: format!(
                    "it holds {name} in a form that this one does not know. If no pbackup wrote it, move it away"
                ),
            },
        }
    }
}

impl fmt::Display for OddFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Error::from(self.clone()).fmt(f)
    }
}

impl Archive<'_> {
    /// Those that their names give away, in order.
    pub(crate) fn unknown_files(&self) -> Result<Vec<OddFile>> {
        self.odd_in_each_folder(|folder| {
            let names = self.repository.names(folder)?;
            Ok(names.into_iter().filter_map(|name| OddFile::unknown(folder.join(name))).collect())
        })
    }

    /// Those and the empty ones, for which a directory's files are examined one by one.
    pub(crate) fn odd_files(&self) -> Result<Vec<OddFile>> {
        let mut files = self.odd_in_each_folder(|folder| {
            let parse = |name: &OsString| StoredWal::parse(folder.join(name));
            let names = empty_files(&self.repository.disk, folder, |name| parse(name).is_some());
            let names = blockio::if_exists(names)?.unwrap_or_default();
            let odd =
                |it: StoredWal| OddFile { name: it.name, path: it.path, form: OddForm::Empty };
            Ok(names.iter().filter_map(parse).map(odd).collect())
        })?;
        files.extend(self.unknown_files()?);
        Ok(files)
    }

    fn odd_in_each_folder(
        &self,
        find: impl Fn(&PathBuf) -> Result<Vec<OddFile>> + Sync,
    ) -> Result<Vec<OddFile>> {
        let mut files = in_parallel(&self.folders()?, LOOKUPS_AT_ONCE, find)?.concat();
        files.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(files)
    }
}
