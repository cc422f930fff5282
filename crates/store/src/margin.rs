//! How many more lost destinations a striped backup survives, by the sizes of its files.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use blockio::{Disk, if_exists};

use crate::backup::read_catalog;
use crate::error::first_whole;
use crate::layout::{CATALOG, MANIFEST, RECORD, is_guest_name};
use crate::{Record, Result};

/// What the directories of a backup hold, short of reading its data.
pub struct Census<'a> {
    /// Those that have all the volumes of a destination.
    whole: Vec<Holdings<'a>>,
    /// The number of destinations whose volumes no directory has.
    pub lost: usize,
    pub has_catalog: bool,
}

struct Holdings<'a> {
    directory: &'a Path,
    /// Each name, with its length if it is a volume's.
    files: BTreeMap<OsString, u64>,
}

impl<'a> Holdings<'a> {
    fn of(disk: &Disk, record: &Record, directory: &'a Path) -> Result<Self> {
        let measure = |name: OsString| {
            let found = record
                .may_have_volume(&name)
                .then(|| if_exists(disk.metadata(&directory.join(&name))));
            Ok((name, found.transpose()?.flatten().map_or(0, |found| found.len())))
        };
        let files = disk.list(directory)?.into_iter().map(measure).collect::<Result<_>>()?;
        Ok(Self { directory, files })
    }

    fn has(&self, name: &str) -> bool {
        self.files.contains_key(OsStr::new(name))
    }

    /// It may be the last one left. And one without the record may have been dropped.
    fn is_described(&self) -> bool {
        [CATALOG, MANIFEST, RECORD].iter().all(|name| self.has(name))
    }
}

impl<'a> Census<'a> {
    /// An error leaves it unknown.
    pub fn take(disk: &Disk, record: &Record, directories: &'a [PathBuf]) -> Result<Self> {
        let all = directories.iter().map(|directory| Holdings::of(disk, record, directory));
        Self::of(all.collect::<Result<_>>()?, disk, record)
    }

    /// Whether each destination has all its files.
    pub fn is_complete(&self) -> bool {
        self.lost == 0 && self.whole.iter().all(Holdings::is_described)
    }

    fn of(mut odd: Vec<Holdings<'a>>, disk: &Disk, record: &Record) -> Result<Self> {
        let with_catalog = odd.iter().filter(|it| it.has(CATALOG));
        let with_catalog: Vec<_> = with_catalog.map(|it| it.directory).collect();
        let mut unseen: Vec<_> = record.destinations.iter().map(|place| place.bytes).collect();
        let fits_by_sum = |held: &mut Holdings<'_>| {
            let bytes = held.files.values().fold(0u64, |sum, bytes| sum.saturating_add(*bytes));
            unseen.iter().position(|it| *it == bytes).map(|at| unseen.swap_remove(at)).is_some()
        };
        let mut whole: Vec<_> = odd.extract_if(.., fits_by_sum).collect();
        // A file beside the volumes may only look like one of them.
        if !(odd.is_empty() || unseen.is_empty() || with_catalog.is_empty()) {
            let volumes = match first_whole(&with_catalog, |it| read_catalog(disk, it, record)) {
                Err(trouble) if trouble.is_trouble() => return Err(trouble),
                catalog => catalog.unwrap_or_default().volumes,
            };
            for at in 0..record.destinations.len() {
                let own = volumes.iter().filter(|volume| volume.destination == at);
                let has_all = |held: &Holdings<'_>| {
                    own.clone().all(|it| held.files.get(OsStr::new(&it.name)) == Some(&it.bytes()))
                };
                if own.clone().next().is_some() && !whole.iter().any(has_all) {
                    whole.extend(odd.iter().position(has_all).map(|it| odd.swap_remove(it)));
                }
            }
        }
        let lost = record.destinations.len().saturating_sub(whole.len());
        Ok(Self { whole, lost, has_catalog: !with_catalog.is_empty() })
    }
}

/// How a backup stands against losses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Margin {
    /// How many of its destinations are missing, or lack a part.
    pub lost: usize,
    /// How many more directories may go, whichever they are.
    pub survives: usize,
    /// The number of directories that hold the others, each perhaps more than one.
    pub hosts: usize,
}

impl Margin {
    /// `directories` are its destinations that were found. One that cannot be read is not counted on.
    pub fn of(disk: &Disk, record: &Record, directories: &[PathBuf]) -> Self {
        if record.spare_destinations() == 0 {
            return Self::default();
        }
        let readable = directories.iter().filter_map(|it| Holdings::of(disk, record, it).ok());
        let whole =
            Census::of(readable.collect(), disk, record).map(|it| it.whole).unwrap_or_default();
        let mut by_host = BTreeMap::<&Path, usize>::new();
        for Holdings { directory, .. } in whole.into_iter().filter(Holdings::is_described) {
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
        let (lost, hosts) = (destinations.saturating_sub(held.iter().sum()), held.len());
        held.sort_unstable();
        let totals = held.into_iter().rev().scan(lost, |total, held| {
            *total += held;
            Some(*total)
        });
        Self { lost, hosts, survives: totals.take_while(|total| *total <= spare).count() }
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
