//! What a resumed take keeps of its earlier runs: the closed volumes that still read back whole.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use blockio::{Buffer, StagedFile, SyncQueue, in_parallel};

use super::index::{IndexedParity, VolumeIndex};
use super::interrupted::own_names;
use super::reuse::KeptBlocks;
use crate::catalog::{FRAME_BYTES_MAX, Frame, Volume};
use crate::layout::{BEGIN, VolumeNumber, index_name, is_index_name, parity_name, volume_name};
use crate::parity::{ParityGroup, STRETCH_BYTES, Stretch};
use crate::writing::SinkSettings;
use crate::{Error, FrameNumber, PIECE_BYTES, Result};

const _: () = assert!(PIECE_BYTES.is_multiple_of(STRETCH_BYTES));

/// By default nothing.
#[derive(Default)]
pub struct KeptVolumes {
    pub volumes: Vec<Volume>,
    /// Those that lie wholly in `volumes`.
    pub groups: Vec<ParityGroup>,
    /// For each destination, the stretches that need a new group, each with its file.
    pub ungrouped: BTreeMap<usize, Vec<(PathBuf, Stretch)>>,
}

/// A closed volume that is as its index says.
struct Survivor {
    index: VolumeIndex,
    number: VolumeNumber,
    /// Empty for a parity file, and without parity.
    stretches: Vec<Stretch>,
}

impl KeptVolumes {
    /// Reads each closed volume in `paths`, and removes all else but the first file of each.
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
            let is_published =
                |it: &&OsString| is_index_name(it) && !StagedFile::is_staging_name(it);
            indexes.extend(names.iter().filter(is_published).map(|name| (name, destination)));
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

impl Survivor {
    fn check(
        index_path: &Path,
        destination: usize,
        has_parity: bool,
        settings: &SinkSettings,
        sync: &SyncQueue,
    ) -> Result<Self> {
        let index = VolumeIndex::read(&settings.disk, index_path)?;
        let is_its_own = |number: &_| index_path.ends_with(index_name(*number));
        let number = index.volume.number().filter(is_its_own);
        let number = number.filter(|it| fits(&index, *it, destination, settings));
        let number = number.ok_or_else(|| Error::damaged(index_path, "it is not this volume's"))?;
        let file = settings.disk.open(&index_path.with_file_name(&index.volume.name))?;
        let (mut is_whole, mut stretches) =
            (file.metadata()?.len() == index.volume.bytes(), vec![]);
        if index.volume.parity_bytes.is_some() {
            let mut content = Buffer::default();
            for IndexedParity { stretch, .. } in &index.parity {
                settings.stop.check()?;
                file.read_exact(content.reset_to(stretch.bytes as usize), stretch.offset)?;
                is_whole &= stretch.matches(&content);
            }
        } else {
            index.volume.whole().read(&file, &settings.stop, |piece| {
                for content in piece.chunks(STRETCH_BYTES).filter(|_| has_parity) {
                    let offset = (stretches.len() * STRETCH_BYTES) as u64;
                    stretches.push(Stretch::of(number, offset, content));
                }
                Ok(())
            })?;
        }
        if !is_whole {
            return Err(Error::damaged(file.path(), "it does not match its index"));
        }
        // The run that wrote it may have ended before that.
        sync.file(file)?;
        Ok(Self { index, number, stretches })
    }
}

/// Whether this take could have written it.
fn fits(index: &VolumeIndex, number: VolumeNumber, at: usize, settings: &SinkSettings) -> bool {
    let (volume, is_encrypted) = (&index.volume, !settings.recipients.is_empty());
    let has_its_name = match volume.parity_bytes {
        Some(_) => volume.name == parity_name(number) && volume.frames.is_empty(),
        None => {
            volume.name == volume_name(number, settings.compression.encoding(), is_encrypted)
                && volume.encrypted.is_some() == is_encrypted
        }
    };
    let is_in_bounds = |it: &Frame| it.bytes.max(it.decoded_bytes) <= FRAME_BYTES_MAX;
    let mut room: HashMap<_, _> =
        volume.frames.iter().map(|it| (it.number, (it.decoded_bytes, 0u32))).collect();
    let runs_fit = index.runs.iter().all(|run| {
        room.get_mut(&Some(run.frame)).is_some_and(|(decoded_bytes, free_from)| {
            let is_apart = run.at >= *free_from && run.bytes as usize <= PIECE_BYTES;
            *free_from = run.at.saturating_add(run.bytes);
            is_apart && free_from <= decoded_bytes && run.offset < 1 << 60
        })
    });
    index.id == settings.id
        && volume.destination == at
        && has_its_name
        && runs_fit
        && number.0 < u32::MAX / 2
        && volume.frames.iter().all(|it| is_in_bounds(it) && it.number < Some(FrameNumber(1 << 31)))
        && (index.parity.iter().map(|it| it.stretch))
            .all(|it| it.volume == number && it.bytes as usize <= STRETCH_BYTES)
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
