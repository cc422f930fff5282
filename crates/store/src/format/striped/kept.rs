//! What a resumed take keeps of its earlier runs.

mod checking;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::path::PathBuf;

use blockio::internal::if_removable;
use blockio::{Disk, SyncQueue, in_parallel};

use self::checking::CheckedVolume;
use super::index::{IndexedParity, VolumeIndex};
use super::reuse::KeptBlocks;
use crate::catalog::Volume;
use crate::layout::{BEGIN, VolumeNumber, index_name, is_index_name};
use crate::outputs::own_names;
use crate::parity::{ParityGroup, Stretch};
use crate::writing::SinkSettings;
use crate::{FrameNumber, Result};

/// By default nothing.
#[derive(Default)]
pub struct KeptVolumes {
    pub volumes: Vec<Volume>,
    /// Those that lie wholly in `volumes`.
    pub groups: Vec<ParityGroup>,
    /// For each destination, the stretches that need a new group, each with its file.
    pub ungrouped: BTreeMap<usize, Vec<(PathBuf, Stretch)>>,
}

impl KeptVolumes {
    /// Keeps what is of use in `paths`, and removes the rest. The source still has all of that.
    pub fn gather(
        paths: &[PathBuf],
        parity: usize,
        settings: &SinkSettings,
        sync: &SyncQueue,
    ) -> Result<(Self, KeptBlocks)> {
        let names =
            paths.iter().map(|path| own_names(&settings.disk, path)).collect::<Result<Vec<_>>>()?;
        let mut indexes = Vec::new();
        for (destination, names) in names.iter().enumerate() {
            indexes.extend(names.iter().filter(|it| is_index_name(it)).map(|it| (it, destination)));
        }
        // By number, so that all destinations are read at once.
        indexes.sort_unstable();
        // One that cannot be read must not fail every later take. If its whole disk is away,
        // removing it fails.
        let check = |&(name, at): &(_, usize)| {
            let checked =
                CheckedVolume::check(&paths[at].join(name), at, parity > 0, settings, sync);
            checked
                .map(Some)
                .or_else(|error| if error.is_own_fault() { Err(error) } else { Ok(None) })
        };
        let checked = in_parallel(&indexes, settings.jobs.max(paths.len()), check)?;
        let mut checked = without_clashes(checked.into_iter().flatten(), paths.len());
        while drop_idle_parity(&mut checked, parity) {}
        remove_others(&checked, paths, &names, &settings.disk)?;
        Ok(Self::of(checked, paths, parity, settings))
    }

    fn of(
        checked: Vec<CheckedVolume>,
        paths: &[PathBuf],
        parity: usize,
        settings: &SinkSettings,
    ) -> (Self, KeptBlocks) {
        let (groups, loose) = whole_groups(&checked, parity);
        let mut kept = Self { groups, ..Self::default() };
        let mut holders = HashMap::<FrameNumber, BTreeSet<usize>>::new();
        for volume in checked.iter().map(|it| &it.index.volume) {
            for number in volume.frames.iter().filter_map(|frame| frame.number) {
                holders.entry(number).or_default().insert(volume.destination);
            }
        }
        let mut blocks = KeptBlocks::new(&settings.disk, holders.keys().copied().max());
        holders.retain(|_, destinations| destinations.len() >= settings.copies);
        for CheckedVolume { index: VolumeIndex { volume, runs, .. }, number, stretches } in checked
        {
            let directory = &paths[volume.destination];
            // Each copy of a frame lists its runs, and the first will do.
            let frames = volume.frames.iter().filter_map(|frame| frame.number);
            let own: HashSet<_> = frames.filter(|it| holders.remove(it).is_some()).collect();
            blocks.add(directory.join(index_name(number)), runs, |frame| own.contains(&frame));
            let stretches = stretches.into_iter().filter(|stretch| loose.contains(stretch));
            let placed = stretches.map(|stretch| (directory.join(&volume.name), stretch));
            kept.ungrouped.entry(volume.destination).or_default().extend(placed);
            kept.volumes.push(volume);
        }
        (kept, blocks.sorted())
    }
}

fn remove_others(
    kept: &[CheckedVolume],
    paths: &[PathBuf],
    names: &[Vec<OsString>],
    disk: &Disk,
) -> Result<()> {
    let mut staying: HashSet<_> = paths.iter().map(|path| path.join(BEGIN)).collect();
    for CheckedVolume { index: VolumeIndex { volume, .. }, number, .. } in kept {
        let path = &paths[volume.destination];
        staying.extend([path.join(&volume.name), path.join(index_name(*number))]);
    }
    let all =
        paths.iter().zip(names).flat_map(|(path, names)| names.iter().map(|it| path.join(it)));
    // An object that stays is written over, or is never listed.
    Ok(all.filter(|path| !staying.contains(path)).try_for_each(|other| {
        let is_index = other.file_name().is_some_and(is_index_name);
        if_removable(if is_index { disk.for_notes() } else { disk.clone() }.remove_file(&other))
    })?)
}

/// Drops each parity file that is mostly for volumes that are gone, and says whether there was any.
fn drop_idle_parity(checked: &mut Vec<CheckedVolume>, parity: usize) -> bool {
    let (mut used, before) = (HashMap::<_, u64>::new(), checked.len());
    for stretch in whole_groups(checked, parity).0.iter().flat_map(|group| &group.parity) {
        *used.entry(stretch.volume).or_default() += u64::from(stretch.bytes);
    }
    checked.retain(|CheckedVolume { index, number, .. }| {
        index.volume.parity_bytes.is_none_or(|bytes| bytes <= 2 * used.get(number).unwrap_or(&0))
    });
    checked.len() < before
}

/// A run that found a destination empty has given its numbers to other volumes and frames.
fn without_clashes(
    all: impl Iterator<Item = CheckedVolume>,
    destinations: usize,
) -> Vec<CheckedVolume> {
    let (mut numbers, mut frames) = (HashSet::new(), HashMap::new());
    let is_apart =
        |CheckedVolume { index: VolumeIndex { volume, .. }, number, .. }: &CheckedVolume| {
            let numbered = || volume.frames.iter().filter_map(|it| Some((it.number?, *it)));
            let is_first = *number == VolumeNumber::first_on(volume.destination);
            let is_apart = (is_first || *number >= VolumeNumber::first_on(destinations))
                && numbered()
                    .all(|(number, it)| frames.get(&number).is_none_or(|known| *known == it))
                && numbers.insert(*number);
            frames.extend(numbered().filter(|_| is_apart));
            is_apart
        };
    all.filter(is_apart).collect()
}

/// The groups that have all their stretches, and the data stretches that are in none of those.
fn whole_groups(checked: &[CheckedVolume], parity: usize) -> (Vec<ParityGroup>, BTreeSet<Stretch>) {
    let destinations: HashMap<_, _> =
        checked.iter().map(|it| (it.number, it.index.volume.destination)).collect();
    let mut loose: BTreeSet<_> = checked.iter().flat_map(|it| &it.stretches).copied().collect();
    let mut ranks = BTreeMap::<_, BTreeMap<_, _>>::new();
    for IndexedParity { data, rank, stretch } in checked.iter().flat_map(|it| &it.index.parity) {
        ranks.entry(data).or_default().insert(*rank, *stretch);
    }
    let mut groups = Vec::new();
    for (data, ranks) in ranks.into_iter().filter(|(_, it)| it.keys().copied().eq(0..parity)) {
        let group = ParityGroup { data: data.clone(), parity: ranks.into_values().collect() };
        let mut seen = HashSet::new();
        if group.is_sound()
            && data.iter().all(|stretch| loose.contains(stretch))
            && group.stretches().all(|stretch| seen.insert(destinations[&stretch.volume]))
        {
            data.iter().for_each(|stretch| _ = loose.remove(stretch));
            groups.push(group);
        }
    }
    (groups, loose)
}
