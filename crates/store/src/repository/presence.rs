//! Whether the files of a backup are all there, short of reading its data.

use blockio::Stop;

use super::{ListedBackup, Repository, Unfinished};
use crate::backup::require_digest;
use crate::error::first_whole;
use crate::layout::CATALOG;
use crate::margin::Census;
use crate::record::striped_record;
use crate::{Access, Error, Opener, Result};

/// What a backup has lost, by the sizes of its volumes.
#[derive(Default)]
pub struct VolumeLosses {
    /// Present if it cannot be restored: why.
    pub fatal: Option<String>,
    /// Whether a destination is not whole, even if others make up for it.
    pub is_degraded: bool,
}

/// An error leaves that unknown.
pub fn lost_volumes(repository: &Repository, listed: &ListedBackup) -> Result<VolumeLosses> {
    let record = &listed.record;
    let census = Census::take(&repository.disk, record, &listed.directories)?;
    let Census { lost, has_catalog, .. } = census;
    let fatal = if lost > record.spare_destinations()
        && !(record.parity() > 0 && can_heal(repository, listed)?)
    {
        Some(format!(
            "volumes are missing or have the wrong size in {lost} of its {} destinations",
            record.destinations.len()
        ))
    } else {
        (!has_catalog).then(|| format!("its {CATALOG} is missing"))
    };
    let is_degraded = record.spare_destinations() > 0 && !census.is_complete();
    Ok(VolumeLosses { fatal, is_degraded })
}

/// Losses on many destinations may still lie in different groups.
fn can_heal(repository: &Repository, listed: &ListedBackup) -> Result<bool> {
    let opener =
        Opener::new(&repository.disk, &Stop::default(), &repository.backup_folders(), Access::Plan);
    let whole = opener.open_remains(listed.path()).map(|found| {
        found.is_some_and(|it| it.items().iter().all(|item| it.require(item).is_ok()))
    });
    whole.or_else(|error| if error.is_trouble() { Err(error) } else { Ok(false) })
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
