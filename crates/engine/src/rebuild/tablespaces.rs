//! Keeping a rebuilt cluster out of the tablespaces of any other.

use std::path::PathBuf;

use store::{Backup, Origin, Place};

use crate::output::Output;
use crate::preparation::occupied_folder;
use crate::refusal::Refusal;
use crate::{Result, Task};

/// Where the backup's own WAL creates a tablespace, the user must agree, and no file may lie that
/// is not about to be `cleared`.
pub(super) fn require_places(
    backup: &Backup,
    origin: &Origin,
    output: &Output<'_>,
    cleared: &[PathBuf],
    task: &Task,
) -> Result<()> {
    for Place(location) in origin.cluster.iter().flat_map(|facts| &facts.created_tablespaces) {
        if output.mapped(location) != Some(location) {
            fail!(
                Refused,
                "the backup's WAL creates a tablespace at {location:?}\ndetail: Recovery would write into that very directory, whatever -T says.\nhint: If no live cluster uses it, confirm with -T {location:?}={location:?}"
            );
        }
        if let Some(folder) = occupied_folder(location, backup, &task.disk)?
            && !cleared.contains(&task.disk.canonicalize(&folder)?)
        {
            return Err(Refusal::Occupied(folder).into());
        }
    }
    Ok(())
}
