//! Whether the files of a backup are all there, short of reading its data.

use blockio::if_exists;

use super::{Held, Repository};
use crate::backup::require_digest;
use crate::layout::{CATALOG, is_volume_name};
use crate::{Error, Result};

/// What `held` has lost, by the sizes of its volumes. An error leaves that unknown.
pub fn lost_volumes(repository: &Repository, held: &Held) -> Result<Option<String>> {
    let (disk, record) = (&repository.disk, &held.record);
    let mut unseen: Vec<_> = record.destinations.iter().map(|place| place.bytes).collect();
    let mut has_catalog = false;
    for directory in &held.directories {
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

/// Whether any destination of `held` has the catalog that its record vouches for.
pub fn has_whole_catalog(repository: &Repository, held: &Held) -> Result<bool> {
    let mut trouble = None;
    for path in held.directories.iter().map(|directory| directory.join(CATALOG)) {
        match require_digest(&repository.disk, &path, held.record.catalog_sha256) {
            Ok(()) => return Ok(true),
            Err(Error::Io(cause)) if !cause.is_not_found() => trouble = Some(cause.into()),
            Err(_) => {}
        }
    }
    trouble.map_or(Ok(false), Err)
}
