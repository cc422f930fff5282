//! Whether the files of a backup are all there, short of reading its data.

use blockio::if_exists;

use super::{ListedBackup, Repository, Unfinished};
use crate::backup::require_digest;
use crate::error::first_whole;
use crate::layout::{CATALOG, is_volume_name};
use crate::record::striped_record;
use crate::{Error, Result};

/// What `listed` has lost, by the sizes of its volumes. An error leaves that unknown.
pub fn lost_volumes(repository: &Repository, listed: &ListedBackup) -> Result<Option<String>> {
    let (disk, record) = (&repository.disk, &listed.record);
    let mut unseen: Vec<_> = record.destinations.iter().map(|place| place.bytes).collect();
    let mut has_catalog = false;
    for directory in &listed.directories {
        let mut bytes = 0u64;
        for name in disk.list(directory)? {
            has_catalog |= name == CATALOG;
            if is_volume_name(&name) {
                let found = if_exists(disk.metadata(&directory.join(name)))?;
                bytes = bytes.saturating_add(found.map_or(0, |found| found.len()));
            }
        }
        if let Some(at) = unseen.iter().position(|expected| *expected == bytes) {
            unseen.swap_remove(at);
        }
    }
    Ok(match unseen.len() {
        lost if lost >= record.copies => Some(format!(
            "volumes are missing or have the wrong size in {lost} of its {} destinations",
            record.destinations.len()
        )),
        _ => (!has_catalog).then(|| format!("its {CATALOG} is missing")),
    })
}

/// Whether any destination of `listed` has the catalog that its record vouches for.
pub fn has_whole_catalog(repository: &Repository, listed: &ListedBackup) -> Result<bool> {
    let whole = first_whole(&listed.directories, |directory| {
        require_digest(&repository.disk, &directory.join(CATALOG), listed.record.catalog_sha256)
    });
    match whole {
        Err(trouble) if trouble.is_trouble() => Err(trouble),
        whole => Ok(whole.is_ok()),
    }
}

/// The trouble that hides the record of one of these, if any does. It may be a missing parent.
pub fn hidden_record(repository: &Repository, unfinished: &[Unfinished]) -> Option<Error> {
    let doubtful = unfinished.iter().filter(|other| other.doubt.is_some());
    let directories = doubtful.flat_map(|other| &other.directories);
    directories.filter_map(|it| striped_record(&repository.disk, it).err()).find(Error::is_trouble)
}
