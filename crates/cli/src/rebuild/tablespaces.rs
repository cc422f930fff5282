//! Keeping a rebuilt cluster out of the tablespaces of any other.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use postgres::tablespace::{self, Mapping, Tablespace};
use store::{Backup, Origin, Place};

use crate::context::Context;
use crate::output::Output;

/// Each tablespace of `backup` under its OID in `directory`.
pub fn below(directory: &Path, backup: &Backup) -> Result<Vec<Mapping>> {
    let directory = tablespace::normalize(&std::path::absolute(directory)?);
    let place = |Tablespace { oid, location }| Mapping {
        old: location,
        new: directory.join(oid.to_string()),
    };
    Ok(backup.tablespaces().into_iter().map(place).collect())
}

/// Where the backup's own WAL creates a tablespace, the user must agree, and no file may lie that
/// is not about to be `cleared`.
pub(super) fn require_places(
    backup: &Backup,
    origin: &Origin,
    output: &Output<'_>,
    cleared: &[PathBuf],
    context: &Context,
) -> Result<()> {
    for Place(location) in origin.cluster.iter().flat_map(|facts| &facts.created_tablespaces) {
        if output.mapped(location) != Some(location) {
            bail!(
                "the backup's WAL creates a tablespace at {location:?}, and recovery would write into that very directory, whatever -T says; where no live cluster uses it, confirm with -T {location:?}={location:?}"
            );
        }
        if let Some(folder) = occupied_folder(location, backup, context)?
            && !cleared.contains(&context.disk.canonicalize(&folder)?)
        {
            return Err(occupied(&folder));
        }
    }
    Ok(())
}

/// The folder of the tablespace at `location` that a restore of `backup` would use, if it has files.
pub fn occupied_folder(
    location: &Path,
    backup: &Backup,
    context: &Context,
) -> Result<Option<PathBuf>> {
    let Some(cluster) = backup.cluster() else { return Ok(None) };
    let folder = location
        .join(tablespace::version_directory(cluster.major, cluster.control.catalog_version));
    let names = blockio::if_exists(context.disk.list(&folder))?;
    Ok(names.is_some_and(|names| !names.is_empty()).then_some(folder))
}

pub fn occupied(folder: &Path) -> anyhow::Error {
    anyhow::anyhow!(
        "replay creates a tablespace in {folder:?}, which is not empty, and would take over what is there; if no cluster uses it, move it away"
    )
}
