//! What a resumed take keeps of its earlier runs.

mod survivor;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use blockio::{SyncQueue, in_parallel};

use self::survivor::Survivor;
use super::index::{IndexedParity, VolumeIndex};
use super::interrupted::own_names;
use super::reuse::KeptBlocks;
use crate::catalog::Volume;
use crate::layout::{BEGIN, VolumeNumber, index_name, is_index_name};
use crate::parity::{ParityGroup, Stretch};
use crate::writing::SinkSettings;
use crate::{Error, FrameNumber, Result};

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
    /// Reads each volume that has an index in `paths`, and removes all else but the first file of each.
    pub fn gather(
        paths: &[PathBuf],
        parity: usize,
        settings: &SinkSettings,
        sync: &SyncQueue,
    ) -> Result<(Self, KeptBlocks)> {
        let disk = &settings.disk;
        let names = paths.iter().map(|path| own_names(disk, path)).collect::<Result<Vec<_>>>()?;
        let mut indexes = Vec::new();
        for (destination, names) in names.iter().enumerate() {
            indexes.extend(names.iter().filter(|it| is_index_name(it)).map(|it| (it, destination)));
        }
        // By number, so that all destinations are read at once.
        indexes.sort_unstable();
        let checked =
            in_parallel(
                &indexes,
                settings.jobs.max(paths.len()),
                |(name, at)| match Survivor::check(
                    &paths[*at].join(name),
                    *at,
                    parity > 0,
                    settings,
                    sync,
                ) {
                    Err(error) if error.is_trouble() || matches!(error, Error::Stopped(_)) => {
                        Err(error)
                    }
                    result => Ok(result.ok()),
                },
            )?;
        let survivors = without_clashes(checked.into_iter().flatten(), paths.len());

        let mut staying: HashSet<_> = paths.iter().map(|path| path.join(BEGIN)).collect();
        for Survivor { index: VolumeIndex { volume, .. }, number, .. } in &survivors {
            let path = &paths[volume.destination];
            staying.extend([path.join(&volume.name), path.join(index_name(*number))]);
        }
        for (path, names) in paths.iter().zip(&names) {
            let mut others =
                names.iter().map(|it| path.join(it)).filter(|it| !staying.contains(it));
            others.try_for_each(|other| disk.remove_file(&other))?;
        }
        Ok(Self::of(survivors, paths, parity, settings))
    }

    fn of(
        survivors: Vec<Survivor>,
        paths: &[PathBuf],
        parity: usize,
        settings: &SinkSettings,
    ) -> (Self, KeptBlocks) {
        let (groups, loose) = whole_groups(&survivors, parity);
        let mut kept = Self { groups, ..Self::default() };
        let mut holders = HashMap::<FrameNumber, BTreeSet<usize>>::new();
        for volume in survivors.iter().map(|it| &it.index.volume) {
            for number in volume.frames.iter().filter_map(|frame| frame.number) {
                holders.entry(number).or_default().insert(volume.destination);
            }
        }
        let mut blocks = KeptBlocks::new(&settings.disk, holders.keys().copied().max());
        holders.retain(|_, destinations| destinations.len() >= settings.copies);
        for Survivor { index: VolumeIndex { volume, runs, .. }, number, stretches } in survivors {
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

/// A run that found a destination empty has given its numbers to other volumes and frames.
fn without_clashes(all: impl Iterator<Item = Survivor>, destinations: usize) -> Vec<Survivor> {
    let (mut numbers, mut frames) = (HashSet::new(), HashMap::new());
    let is_apart = |Survivor { index: VolumeIndex { volume, .. }, number, .. }: &Survivor| {
        let numbered = || volume.frames.iter().filter_map(|it| Some((it.number?, *it)));
        let is_first = *number == VolumeNumber::first_on(volume.destination);
        let is_apart = (is_first || *number >= VolumeNumber::first_on(destinations))
            && numbered().all(|(number, it)| frames.get(&number).is_none_or(|known| *known == it))
            && numbers.insert(*number);
        frames.extend(numbered().filter(|_| is_apart));
        is_apart
    };
    all.filter(is_apart).collect()
}

/// The groups that have all their stretches, and the data stretches that are in none of those.
fn whole_groups(survivors: &[Survivor], parity: usize) -> (Vec<ParityGroup>, BTreeSet<Stretch>) {
    let destinations: HashMap<_, _> =
        survivors.iter().map(|it| (it.number, it.index.volume.destination)).collect();
    let mut loose: BTreeSet<_> = survivors.iter().flat_map(|it| &it.stretches).copied().collect();
    let mut ranks = BTreeMap::<_, BTreeMap<_, _>>::new();
    for IndexedParity { data, rank, stretch } in survivors.iter().flat_map(|it| &it.index.parity) {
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
