//! Recognizing what a take with `--resume` has left in its destinations.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use blockio::{Disk, StagedFile, if_exists};
use jiff::{SignedDuration, Timestamp};

use super::closing::BALLAST;
use crate::layout::{
    BEGIN, CATALOG, MANIFEST, VolumeNumber, index_name, is_index_name, is_volume_name,
};
use crate::outputs::own_names;
use crate::record::{Begin, ResumeTerms};
use crate::{BackupId, Error, Result, catalog};

/// How long `expire` spares it after it has last written.
const SPARED_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);

/// A backup without a commit record, which a later take may finish.
pub struct InterruptedTake {
    /// The backup keeps it.
    pub id: BackupId,
    /// What that take has to be like.
    pub terms: ResumeTerms,
    /// It has to have these, and may add more.
    pub destinations: Vec<PathBuf>,
    /// Absent if it has written nothing that can be kept.
    pub spared_until: Option<Timestamp>,
}

impl InterruptedTake {
    /// Gives nothing unless `directories` hold such a backup, and nothing else. Some may be empty.
    pub fn find(disk: &Disk, directories: &[PathBuf]) -> Result<Option<Self>> {
        let (mut found, mut holders, mut last_written) = (None::<Begin>, Vec::new(), None);
        let mut nameless = Vec::new();
        for directory in directories {
            let names = own_names(disk, directory)?;
            if !names.iter().all(|name| is_working_name(name)) {
                return Ok(None);
            }
            let begin = match Begin::read(disk, directory) {
                Ok(begin) => begin,
                Err(trouble) if trouble.is_trouble() => return Err(trouble),
                Err(_) if is_unused(&names) => continue,
                Err(_) => {
                    nameless.push(directory);
                    continue;
                }
            };
            if begin.resume.is_none() || found.as_ref().is_some_and(|it| it.id != begin.id) {
                return Ok(None);
            }
            for name in names.iter().filter(|name| is_index_name(name)) {
                let index = if_exists(disk.metadata(&directory.join(name)))?;
                last_written = last_written.max(index.map(|index| index.mtime()));
            }
            holders.push(directory);
            // A run that added destinations may have been cut off while it told the others.
            found = found.into_iter().chain([begin]).max_by_key(|it| it.destinations.len());
        }
        let Some((destinations, Begin { id, resume: Some(terms), .. })) =
            found.map(|begin| (begin.paths(), begin))
        else {
            return Ok(None);
        };
        // The others vouch for one whose first file is damaged.
        if !nameless.iter().all(|directory| destinations.contains(directory)) {
            return Ok(None);
        }
        holders.extend(nameless);
        // The destination that is out of sight may have got its commit record.
        if holders.len() < destinations.len() && holders.iter().any(|it| is_described(disk, it)) {
            let missing = destinations.into_iter().filter(|it| !holders.contains(&it)).collect();
            return Err(Error::StateUnknown { path: holders[0].clone(), missing });
        }
        let spared_until = last_written
            .and_then(|second| Timestamp::from_second(second).ok()?.checked_add(SPARED_FOR).ok());
        Ok(Some(Self { id, terms, destinations, spared_until }))
    }

    /// One of its destinations that is not among `offered`, if there is any.
    pub fn lacking(&self, offered: &[PathBuf]) -> Option<&PathBuf> {
        self.destinations.iter().find(|path| !offered.contains(path))
    }
}

/// What a failed take with `--resume` leaves of the `listings` of its destinations, each of which is
/// absent if it could not be read.
pub fn resumable_names(listings: &[Option<Vec<OsString>>]) -> HashSet<OsString> {
    let all = || listings.iter().flatten().flatten();
    let indexes: HashSet<_> = all().filter(|name| is_index_name(name)).cloned().collect();
    // One that cannot be listed may hold hours of work.
    if indexes.is_empty() && !listings.contains(&None) {
        return indexes;
    }
    let has_index = |name: &&OsString| {
        let index = name.to_str().and_then(VolumeNumber::in_name).map(index_name);
        is_volume_name(name) && index.is_some_and(|index| indexes.contains(OsStr::new(&index)))
    };
    all().filter(has_index).chain(&indexes).cloned().chain([BEGIN.into()]).collect()
}

/// Empty, but for the first file of a take that was killed while it wrote that.
pub fn is_unused(names: &[OsString]) -> bool {
    names
        .iter()
        .all(|it| StagedFile::is_staging_name(it) && it.to_string_lossy().starts_with(BEGIN))
}

/// Whether a take writes such a file before it commits.
fn is_working_name(name: &OsStr) -> bool {
    let text = name.to_string_lossy();
    let is_temporary = StagedFile::is_staging_name(name) || text.ends_with(".probe");
    [BEGIN, CATALOG, MANIFEST, BALLAST].contains(&&*text)
        || is_volume_name(name)
        || is_index_name(name)
        || is_temporary && (text.starts_with("pbackup") || text.starts_with("index-"))
}

fn is_described(disk: &Disk, directory: &Path) -> bool {
    let read = |file: blockio::File| catalog::read(file.cursor()).ok();
    disk.open(&directory.join(CATALOG)).ok().and_then(read).is_some_and(|it| !it.entries.is_empty())
}
