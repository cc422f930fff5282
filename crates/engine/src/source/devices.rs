//! Sharing out a listing among feeders, so that all of the source's devices are read at once.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use blockio::{Device, in_parallel};
use parking_lot::Mutex;
use postgres::tablespace;
use store::Format;

use super::SourceReader;
use super::reader::Listed;
use crate::Result;
use crate::pipeline::{Depth, Feeder, Pipeline};

/// A feeder pays for the page cache that it fills, so many workers need more than one.
const JOBS_PER_FEEDER: usize = 8;
/// A feeder takes this much at a time. Blocks that were chosen by their hashes are thus read again
/// soon, before the server changes many more.
const STRETCH_BYTES: u64 = 1 << 30;
const STRETCH_FILES_MAX: usize = 1024;

/// What lies on one device.
struct DeviceShare<'a> {
    mount: PathBuf,
    device: Option<Device>,
    entries: Vec<&'a Listed>,
}

/// The entries of a device, as its feeders take them.
struct Backlog<'s, 'a> {
    stretches: Vec<&'s [&'a Listed]>,
    next: AtomicUsize,
}

/// Has `feed` feed all of `listing`, a stretch at a time, and waits until that has been read.
/// `feed` is also told how many threads are its part of the jobs.
pub fn feed_all<'a>(
    reader: &'a SourceReader<'a>,
    listing: &'a [Listed],
    pipeline: &Pipeline<'_, 'a>,
    feed: impl Fn(&[&'a Listed], usize, &mut Feeder<'_, '_, 'a>) -> Result<()> + Sync,
) -> Result<()> {
    let (mut shares, jobs) = (share_out(reader, listing), reader.task.jobs());
    // An archive is one stream, and a spinning disk would seek between two.
    let feeders_of = |share: &DeviceShare<'_>| match &share.device {
        Some(device) if reader.format != Format::Tar && !device.may_spin() => {
            jobs.div_ceil(JOBS_PER_FEEDER)
        }
        _ => 1,
    };
    let feeders: usize = shares.iter().map(feeders_of).sum();
    if feeders > 1 {
        let is_bare = |listed: &&Listed| listed.entry.file().is_none();
        let mut feeder = pipeline.feeder();
        feed(&listing.iter().filter(is_bare).collect::<Vec<_>>(), 1, &mut feeder)?;
        feeder.settle()?;
        shares.iter_mut().for_each(|share| share.entries.retain(|listed| !is_bare(listed)));
    }

    let backlogs: Vec<_> = shares.iter().map(|share| Backlog::of(&share.entries)).collect();
    let total = shares.iter().map(DeviceShare::bytes).sum::<f64>().max(1.0);
    let streams = shares.iter().zip(&backlogs).flat_map(|(share, backlog)| {
        let threads = jobs as f64 * share.bytes() / total / feeders_of(share) as f64;
        std::iter::repeat_n((share, backlog, (threads.ceil() as usize).max(1)), feeders_of(share))
    });
    // What is read ahead is a burst, which --max-rate is there to prevent.
    let depth =
        if reader.limit.is_some() { Depth::default() } else { Depth::new(feeders, feeders) };
    let last = Mutex::new(None);
    in_parallel(&streams.collect::<Vec<_>>(), feeders, |&(share, backlog, threads)| {
        reader.task.stop.guard(|| {
            let mut feeder = pipeline.feeder_with(depth);
            while let Some(stretch) = backlog.take() {
                feed(stretch, threads, &mut feeder)?;
            }
            feeder.settle().map(|()| *last.lock() = Some(&share.mount))
        })
    })?;
    if let Some(mount) = last.into_inner().filter(|_| shares.len() > 1) {
        pipeline.note_slowest_source(mount);
    }
    Ok(())
}

/// Keeps the order of the listing.
fn share_out<'a>(reader: &SourceReader<'_>, listing: &'a [Listed]) -> Vec<DeviceShare<'a>> {
    let (mut shares, mut by_filesystem) = (Vec::<DeviceShare<'_>>::new(), HashMap::new());
    let mut by_archive = HashMap::new();
    for listed in listing {
        let first = match reader.format {
            // The files of an archive must not mix, wherever they lie.
            Format::Tar => {
                let oid = tablespace::split_path(&listed.entry.path).map(|(oid, _)| oid);
                let is_apart = |oid: &_| {
                    listed.entry.tablespace().is_some() || by_archive.contains_key(&Some(*oid))
                };
                let archive = oid.filter(is_apart);
                *by_archive.entry(archive).or_insert(listed)
            }
            _ => listed,
        };
        let index = *by_filesystem.entry(first.filesystem).or_insert_with(|| {
            let (mount, device) = locate(reader, first);
            let known = shares.iter().position(|share| share.device == device);
            known.unwrap_or_else(|| {
                shares.push(DeviceShare { mount, device, entries: Vec::new() });
                shares.len() - 1
            })
        });
        shares[index].entries.push(listed);
    }
    shares
}

/// The mount point and the device of an entry. Any entry may have vanished, or be a link to nowhere,
/// and only speed depends on the answer.
fn locate(reader: &SourceReader<'_>, listed: &Listed) -> (PathBuf, Option<Device>) {
    let (disk, path) = (&reader.task.disk, reader.root.join(&listed.entry.path));
    let is_on_it =
        |path: &PathBuf| disk.metadata(path).is_ok_and(|it| it.dev() == listed.filesystem);
    let real = path.ancestors().filter_map(|path| disk.canonicalize(path).ok()).find(is_on_it);
    let real = real.unwrap_or_else(|| reader.root.to_owned());
    let mount = real.ancestors().map(PathBuf::from).take_while(is_on_it).last();
    (mount.unwrap_or_else(|| real.clone()), disk.device(&real).ok())
}

impl DeviceShare<'_> {
    fn bytes(&self) -> f64 {
        self.entries.iter().map(|listed| listed.entry.size() as f64).sum()
    }
}

impl<'s, 'a> Backlog<'s, 'a> {
    fn of(entries: &'s [&'a Listed]) -> Self {
        let (mut bytes, mut files) = (0, 0);
        let stretches = entries.chunk_by(|listed, _| {
            (bytes, files) = (listed.entry.size().saturating_add(bytes), files + 1);
            let goes_on = bytes < STRETCH_BYTES && files < STRETCH_FILES_MAX;
            if !goes_on {
                (bytes, files) = (0, 0);
            }
            goes_on
        });
        Self { stretches: stretches.collect(), next: AtomicUsize::new(0) }
    }

    fn take(&self) -> Option<&'s [&'a Listed]> {
        self.stretches.get(self.next.fetch_add(1, Ordering::Relaxed)).copied()
    }
}
