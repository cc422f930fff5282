//! How many more lost destinations a backup survives. It is no safer than its ancestors.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;

use blockio::in_parallel;
use store::internal::{BEGIN, Margin, striped_record};
use store::repository::Inventory;

use crate::Task;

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
