//! How many more lost destinations a backup survives. It is no safer than its ancestors.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};

use blockio::in_parallel;
use store::Record;
use store::internal::{BEGIN, Margin, striped_record};
use store::repository::{Inventory, Repository};

use crate::{Message, Result, Task, WarningCode, units};

/// On NFS and S3, each file that is measured costs a round trip.
const BACKUPS_AT_ONCE: usize = 8;

/// One backup of a chain.
#[derive(Default)]
pub struct ChainLink {
    pub margin: Margin,
    /// Empty if it is not encrypted.
    pub keys: Vec<String>,
}

/// `directories` are all the destinations that were found, of any backups.
pub fn of_directories(directories: &[PathBuf], task: &Task) -> Vec<ChainLink> {
    let (mut striped, mut others) = (BTreeMap::new(), Vec::new());
    for directory in directories {
        match striped_record(&task.disk, directory) {
            Ok(record) => {
                let (_, found) = striped.entry(record.id.clone()).or_insert((record, Vec::new()));
                found.push(directory.clone());
            }
            Err(store::Error::Io(cause)) if cause.is_not_found() => {
                // Otherwise it is a striped one's, whose other destinations count it as lost.
                let is_striped = task.disk.metadata(&directory.join(BEGIN)).is_ok();
                others.extend((!is_striped).then(ChainLink::default));
            }
            Err(_) => {}
        }
    }
    let striped = striped.into_values().map(|(record, found)| ChainLink {
        margin: Margin::of(&task.disk, &record, &found),
        keys: record.recipients,
    });
    striped.chain(others).collect()
}

/// For each backup of `inventory`: what it has lost itself, and what it survives with its ancestors.
pub fn of_inventory(inventory: &Inventory, task: &Task) -> Vec<Margin> {
    let Ok(mut margins) = in_parallel(&inventory.backups, BACKUPS_AT_ONCE, |listed| {
        Ok::<_, Infallible>(Margin::of(&task.disk, &listed.record, &listed.directories))
    });
    for (at, listed) in inventory.backups.iter().enumerate().filter(|(_, it)| !it.is_full()) {
        let inherited = listed.parent.map_or(0, |parent| margins[parent].survives);
        margins[at].survives = margins[at].survives.min(inherited);
    }
    margins
}

/// A margin counts directories, and knows nothing of what lies below them.
pub fn warn_of_shared_devices(paths: &[PathBuf], parity: usize, task: &Task) -> Result<()> {
    let devices =
        paths.iter().map(|it| task.disk.device(it)).collect::<blockio::Result<Vec<_>>>()?;
    for (at, (path, device)) in paths.iter().zip(&devices).enumerate() {
        let Some(first) = devices[..at].iter().position(|known| known == device) else { continue };
        let (first, sharing) = (&paths[first], devices.iter().filter(|it| *it == device).count());
        let text = match parity {
            0 => message!(
                "{first:?} and {path:?} are on one device\ndetail: If it fails, the copies on both would be lost together."
            ),
            _ if sharing > parity => message!(
                "{first:?} and {path:?} are on one device\ndetail: The parity does not cover the loss of that device, which holds {sharing} destinations. It still covers damage, and a lost directory."
            ),
            _ => message!(
                "{first:?} and {path:?} are on one device\ndetail: If it fails, that counts as {sharing} of the {parity} losses that the parity covers."
            ),
        };
        task.warn(WarningCode::SharedDevice, text);
    }
    Ok(())
}

/// For a backup with parity or copies that has lost a part. `path` is one of its destinations, of
/// which `found` are there.
pub fn needs_repair(record: &Record, path: &Path, found: usize, task: &Task) -> Message {
    let (id, real) = (&record.id, task.disk.canonicalize(path).unwrap_or(path.into()));
    let member = real.ancestors().find(|it| Repository::is_member(&task.disk, it));
    let (name, arguments) = match member {
        Some(member) => (id.to_string(), format!("{id} --repo {}", units::path(member))),
        None if found < record.destinations.len() => {
            (format!("{path:?}"), format!("{} --onto DIR", units::path(path)))
        }
        None => (format!("{path:?}"), units::path(path)),
    };
    message!(
        "the backup {name} has lost a part, so it survives fewer losses\nhint: Unless that is only away for now, run `pbackup repair {arguments}`."
    )
}
