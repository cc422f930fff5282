//! How many more lost destinations a striped backup survives, by the sizes of its files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use blockio::{Disk, if_exists};

use crate::layout::{CATALOG, RECORD, is_guest_name, is_volume_name};
use crate::{Record, Result};

/// What the directories of a backup hold, short of reading it.
pub struct Census<'a> {
    /// Those that have all the bytes of a destination, each with whether it has the record too.
    whole: Vec<(&'a Path, bool)>,
    /// The number of destinations that are not whole.
    pub lost: usize,
    pub has_catalog: bool,
}

impl<'a> Census<'a> {
    /// An error leaves it unknown.
    pub fn take(disk: &Disk, record: &Record, directories: &'a [PathBuf]) -> Result<Self> {
        let mut unseen: Vec<_> = record.destinations.iter().map(|place| place.bytes).collect();
        let (mut whole, mut has_catalog) = (Vec::new(), false);
        for directory in directories {
            let (names, mut bytes) = (disk.list(directory)?, 0u64);
            for name in names.iter().filter(|name| is_volume_name(name)) {
                let found = if_exists(disk.metadata(&directory.join(name)))?;
                bytes = bytes.saturating_add(found.map_or(0, |found| found.len()));
            }
            has_catalog |= names.iter().any(|name| name == CATALOG);
            if let Some(at) = unseen.iter().position(|expected| *expected == bytes) {
                unseen.swap_remove(at);
                whole.push((directory.as_path(), names.iter().any(|name| name == RECORD)));
            }
        }
        Ok(Self { whole, lost: unseen.len(), has_catalog })
    }
}

/// How a backup stands against losses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Margin {
    /// How many of its destinations are missing, or lack a part.
    pub lost: usize,
    /// How many more directories may go, whichever they are.
    pub survives: usize,
}

impl Margin {
    /// `directories` are its destinations that were found. One that cannot be read is not counted on.
    pub fn of(disk: &Disk, record: &Record, directories: &[PathBuf]) -> Self {
        if record.spare_destinations() == 0 {
            return Self::default();
        }
        let mut readable = directories.to_vec();
        let census = Census::take(disk, record, directories).or_else(|_| {
            readable.retain(|it| Census::take(disk, record, std::slice::from_ref(it)).is_ok());
            Census::take(disk, record, &readable)
        });
        // One without the record may have been dropped, for a sync that failed.
        let whole = census.map(|it| it.whole).unwrap_or_default().into_iter().filter(|it| it.1);
        let mut by_host = BTreeMap::<&Path, usize>::new();
        for (directory, _) in whole {
            let is_guest = directory.file_name().is_some_and(is_guest_name);
            *by_host
                .entry(directory.parent().filter(|_| is_guest).unwrap_or(directory))
                .or_default() += 1;
        }
        Self::with(
            record.destinations.len(),
            record.spare_destinations(),
            by_host.into_values().collect(),
        )
    }

    /// `held` has the number of whole destinations in each directory.
    fn with(destinations: usize, spare: usize, mut held: Vec<usize>) -> Self {
        let lost = destinations - held.iter().sum::<usize>();
        held.sort_unstable();
        let totals = held.into_iter().rev().scan(lost, |total, held| {
            *total += held;
            Some(*total)
        });
        Self { lost, survives: totals.take_while(|total| *total <= spare).count() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_with_two_destinations_is_the_first_to_be_counted_as_lost() {
        let survives = |spare, held: &[usize]| Margin::with(5, spare, held.into()).survives;
        assert_eq!(survives(2, &[1; 5]), 2);
        assert_eq!(survives(2, &[1; 4]), 1);
        assert_eq!(survives(2, &[1; 2]), 0);
        assert_eq!(survives(1, &[1, 2, 1, 1]), 0);
        assert_eq!(survives(3, &[1, 2, 1, 1]), 2);
    }
}
