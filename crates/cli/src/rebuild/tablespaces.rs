//! Keeping a rebuilt cluster out of the tablespaces of any other.

use std::path::PathBuf;

use anyhow::{Result, bail};
use engine::internal::{Error, occupied_folder};
use store::{Backup, Origin, Place};

use crate::context::Context;
use crate::output::Output;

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
        if let Some(folder) = occupied_folder(location, backup, &context.disk)?
            && !cleared.contains(&context.disk.canonicalize(&folder)?)
        {
            bail!(Error::Occupied(folder));
        }
    }
    Ok(())
}
