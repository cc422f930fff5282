//! Sharing out a listing among feeders, so that all of the source's devices are read at once.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use blockio::Device;
use blockio::internal::limits;
use parking_lot::Mutex;
use store::PIECE_BYTES;

use super::SourceReader;
use super::reader::Listed;
use crate::Result;
use crate::pipeline::{Depth, Feeder, Feeders, Pipeline};

/// A feeder pays for the page cache that it fills, so many workers need more than one.
const JOBS_PER_FEEDER: usize = 8;
const UNKNOWN_DEVICE_FEEDERS_MAX: usize = 2;
/// What a feeder may hold at the least: pieces that it compares, and files that it has read ahead.
const FEEDER_BYTES: u64 = 4 * PIECE_BYTES as u64;
const FEEDER_FILES: u64 = 4;
/// A feeder takes this much at a time. Blocks that were chosen by their hashes are thus read again
/// soon, before the server changes many more.
const PORTION_BYTES: u64 = 1 << 30;
const PORTION_FILES_MAX: usize = 1024;

/// What a feeder takes at a time.
pub struct Portion<'s, 'a> {
    pub entries: &'s [&'a Listed],
    /// Its part of the jobs, for work of its own.
    pub threads: usize,
    pub depth: Depth,
}

/// What lies on one device.
struct DeviceShare<'a> {
    mount: PathBuf,
    device: Option<Device>,
    entries: Vec<&'a Listed>,
    /// Whether the sink wants them one after another.
    is_ordered: bool,
}

/// The entries of a device, as its feeders take them.
struct Backlog<'s, 'a> {
    portions: Vec<&'s [&'a Listed]>,
    next: AtomicUsize,
}

/// Has `feed` feed all of `listing`, which was planned, and waits until that has been read.
pub fn feed_all<'a>(
    reader: &'a SourceReader<'a>,
    listing: &'a [Listed],
    pipeline: &Pipeline<'_, 'a>,
    feed: impl Fn(Portion<'_, 'a>, &mut Feeder<'_, '_, 'a>) -> Result<()> + Sync,
) -> Result<()> {
    let (mut shares, jobs) = (share_out(reader, listing, pipeline), reader.task.jobs());
    // A directory goes before what it holds, whichever feeder has that.
    if shares.iter().map(|share| share.feeders_max(jobs)).sum::<usize>() > 1 {
        let is_bare = |listed: &&Listed| listed.entry.file().is_none();
        let (bare, mut feeder): (Vec<_>, _) =
            (listing.iter().filter(is_bare).collect(), pipeline.feeder());
        feed(Portion { entries: &bare, threads: 1, depth: Depth::NONE }, &mut feeder)?;
        feeder.settle()?;
        shares.iter_mut().for_each(|share| share.entries.retain(|listed| !is_bare(listed)));
    }

    let backlogs: Vec<_> = shares.iter().map(|share| Backlog::of(&share.entries)).collect();
    let feeders = shares.iter().zip(&backlogs).flat_map(|(share, backlog)| {
        let on_device = share.feeders_max(jobs).min(backlog.portions.len());
        std::iter::repeat_n((&share.mount, backlog, on_device), on_device)
    });
    let feeders: Vec<_> = feeders.collect();
    // Under a limit, the other devices wait for their turn.
    let in_all = limits::fit_descriptors(limits::fit(feeders.len(), FEEDER_BYTES), FEEDER_FILES);
    let (unfinished, times) = (AtomicUsize::new(feeders.len()), Mutex::new(Vec::new()));
    pipeline.feed_side_by_side(&feeders, in_all, |&(mount, backlog, on_device)| {
        // What is read ahead is a burst, which --max-rate is there to prevent.
        let depth = match reader.limit {
            Some(_) => Depth::NONE,
            None => Depth::for_source(Feeders { on_device, in_all }, jobs),
        };
        let (began, mut feeder) = (Instant::now(), pipeline.feeder_with(depth));
        while let Some(entries) = backlog.take() {
            let threads = jobs.div_ceil(unfinished.load(Ordering::Relaxed).min(in_all));
            feed(Portion { entries, threads, depth }, &mut feeder)?;
        }
        unfinished.fetch_sub(1, Ordering::Relaxed);
        feeder.settle().map(|()| times.lock().push((began.elapsed(), mount)))
    })?;
    if let Some((_, mount)) = times.into_inner().into_iter().max().filter(|_| shares.len() > 1) {
        pipeline.note_slowest_source(mount);
    }
    Ok(())
}

/// Keeps the order of the listing. An ordered lane goes to the device of its first entry.
fn share_out<'a>(
    reader: &SourceReader<'_>,
    listing: &'a [Listed],
    pipeline: &Pipeline<'_, 'a>,
) -> Vec<DeviceShare<'a>> {
    let (mut shares, mut by_filesystem) = (Vec::<DeviceShare<'_>>::new(), HashMap::new());
    let mut by_lane = BTreeMap::new();
    for listed in listing {
        let lane = pipeline.ordered_lane(&listed.entry);
        let first = lane.map_or(listed, |lane| *by_lane.entry(lane).or_insert(listed));
        let index = *by_filesystem.entry(first.filesystem).or_insert_with(|| {
            let (mount, device) = locate(reader, first);
            let known = shares.iter().position(|share| share.device == device);
            known.unwrap_or_else(|| {
                shares.push(DeviceShare { mount, device, entries: Vec::new(), is_ordered: false });
                shares.len() - 1
            })
        });
        shares[index].entries.push(listed);
        shares[index].is_ordered |= lane.is_some();
    }
    shares
}

/// The mount point and the device of an entry. It may have vanished, or be a link to nowhere, and
/// only speed depends on the answer.
fn locate(reader: &SourceReader<'_>, listed: &Listed) -> (PathBuf, Option<Device>) {
    let (disk, path) = (&reader.task.disk, reader.root.join(&listed.entry.path));
    let is_on_it = |path: &PathBuf| {
        disk.metadata(path).is_ok_and(|it| it.is_dir() && it.dev() == listed.filesystem)
    };
    let real = path.ancestors().filter_map(|path| disk.canonicalize(path).ok()).find(is_on_it);
    let real = real.unwrap_or_else(|| reader.root.to_owned());
    let mount = real.ancestors().map(PathBuf::from).take_while(is_on_it).last();
    (mount.unwrap_or_else(|| real.clone()), disk.device(&real).ok())
}

impl DeviceShare<'_> {
    /// A spinning disk would seek between two.
    fn feeders_max(&self, jobs: usize) -> usize {
        let wanted = if self.is_ordered { 1 } else { jobs.div_ceil(JOBS_PER_FEEDER) };
        match self.device.as_ref().and_then(Device::is_rotational) {
            Some(true) => 1,
            Some(false) => wanted,
            None => wanted.min(UNKNOWN_DEVICE_FEEDERS_MAX),
        }
    }
}

impl<'s, 'a> Backlog<'s, 'a> {
    fn of(entries: &'s [&'a Listed]) -> Self {
        let (mut bytes, mut files) = (0, 0);
        let portions = entries.chunk_by(|listed, _| {
            (bytes, files) = (listed.entry.size().saturating_add(bytes), files + 1);
            let goes_on = bytes < PORTION_BYTES && files < PORTION_FILES_MAX;
            if !goes_on {
                (bytes, files) = (0, 0);
            }
            goes_on
        });
        Self { portions: portions.collect(), next: AtomicUsize::new(0) }
    }

    fn take(&self) -> Option<&'s [&'a Listed]> {
        self.portions.get(self.next.fetch_add(1, Ordering::Relaxed)).copied()
    }
}
