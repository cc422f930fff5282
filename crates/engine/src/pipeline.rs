//! The one path of all bytes: feeders cut files into pieces, and workers read, checksum and pack them.
//!
//! Memory is bounded by the workers and the sink: a queued piece is only a description.

mod clock;
mod countdown;
mod feeder;
mod read_ahead;
mod transfer;
mod worker;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockio::internal::{limits, threads};
use blockio::{BufferPool, Crc, RateLimit, Stop, in_parallel};
use crossbeam_channel::Sender;
use nix::unistd::{getegid, geteuid};
use parking_lot::Mutex;
use postgres::checksum::Algorithm;
use store::internal::LoneFrame;
use store::sink::{ExpectedSize, Lane, Sink, Stored};
use store::{Attributes, BlockHash, Entry, Extent, FrameNumber, HashPacker, Kind, Permissions};

use self::clock::Clock;
#[cfg(test)]
pub use self::clock::Spent;
pub use self::clock::Timings;
use self::countdown::Countdown;
pub use self::feeder::Feeder;
pub use self::read_ahead::{Arrival, Depth, Feeders};
use self::worker::Batch;
use crate::task::ProgressCounter;
use crate::{Error, Result};

/// Batches that wait for each worker. They have been read ahead, or are being.
const QUEUED_PER_WORKER: usize = 2;
/// What a worker holds beside its packer: the pieces that wait for it, and one being decoded.
const WORKER_BYTES: u64 = (QUEUED_PER_WORKER as u64 + 2) * store::PIECE_BYTES as u64;

/// The bytes of one file. Any worker may read any range.
pub trait Content: Send + Sync {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()>;

    fn read_ahead(&self, _range: Range<u64>) {}

    /// Waits for what was read ahead, if all of it comes from one device.
    fn await_arrival(&self, _range: Range<u64>) {}

    /// Gives `each` the parts of `range` that a sink may share instead of writing them.
    fn extents(
        &self,
        _range: Range<u64>,
        _each: &mut dyn FnMut(Extent<'_>) -> store::Result<()>,
    ) -> Result<()> {
        Ok(())
    }

    /// A stored frame that has all of `range`, and that a sink may take unopened.
    fn frame(&self, _range: Range<u64>) -> Option<LoneFrame<'_>> {
        None
    }

    /// Those of the blocks in `range`, if they are known without reading it.
    fn hashes(&self, _range: Range<u64>) -> Option<Vec<BlockHash>> {
        None
    }

    /// A file that the output may be a hard link to.
    fn linkable(&self) -> Option<PathBuf> {
        None
    }

    /// Whether what is shared or linked stays unread. `finish` then gives the checksum.
    fn is_trusted(&self) -> bool {
        false
    }

    /// Confirms what was read, after the last piece.
    fn finish(&self) -> Result<Option<Crc>> {
        Ok(None)
    }
}

impl Content for Vec<u8> {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self[offset as usize..][..out.len()]);
        Ok(())
    }
}

/// Gives nothing if the file has vanished, which leaves it out.
type Open<'a> = Box<dyn FnOnce() -> Result<Option<Box<dyn Content + 'a>>> + Send + 'a>;

/// Has a small file read ahead, without keeping it open. It may give something to wait for.
type Hint<'a> = Box<dyn FnOnce() -> Option<Arrival> + Send + 'a>;

/// One entry to store.
pub struct Job<'a> {
    entry: Entry,
    open: Open<'a>,
    request: Option<Hint<'a>>,
    /// The number of leading blocks that get no hash, if the others do.
    hashed_from: Option<usize>,
    limit: Option<&'a RateLimit>,
    is_hollow: bool,
}

impl<'a> Job<'a> {
    /// `open` runs when the file's turn has come.
    pub fn file<C: Content + 'a>(
        entry: Entry,
        open: impl FnOnce() -> Result<Option<C>> + Send + 'a,
    ) -> Self {
        let open = Box::new(|| Ok(open()?.map(|content| Box::new(content) as Box<dyn Content>)));
        Self { entry, open, request: None, hashed_from: None, limit: None, is_hollow: false }
    }

    /// A file whose content is in memory; `entry` gets its size.
    pub fn bytes(entry: Entry, bytes: Vec<u8>) -> Self {
        let entry = Entry { kind: Kind::file(bytes.len() as u64), ..entry };
        Self::file(entry, || Ok(Some(bytes)))
    }

    /// A directory or a link.
    pub fn bare(entry: Entry) -> Self {
        Self::file(entry, || Ok(Some(Vec::new())))
    }

    /// A file that gets its length, and no content.
    pub fn hollow(entry: Entry) -> Self {
        Self { is_hollow: true, ..Self::file(entry, || Ok(None::<Vec<u8>>)) }
    }

    /// Its feeder waits for `limit`. No worker does, so that other feeders are not held up.
    pub fn paced_by(self, limit: Option<&'a RateLimit>) -> Self {
        Self { limit, ..self }
    }

    /// A large file is read ahead through its [`Content`]; a small one only by `request`.
    pub fn with_read_ahead(self, request: impl FnOnce() -> Option<Arrival> + Send + 'a) -> Self {
        Self { request: Some(Box::new(request)), ..self }
    }

    pub fn size(&self) -> u64 {
        self.entry.size()
    }

    /// Also stores the hash of each block after the first `header_bytes`.
    pub fn with_hashes(self, header_bytes: u64) -> Self {
        let is_worth_it =
            (header_bytes + 1..=BlockHash::FILE_BYTES_MAX).contains(&self.entry.size());
        let hashed_from = is_worth_it.then_some(header_bytes as usize / postgres::BLOCK_BYTES);
        Self { hashed_from, ..self }
    }
}

/// An entry that no source has, made now by this user.
pub fn made_up(path: impl Into<PathBuf>, kind: Kind, permissions: Permissions) -> Entry {
    let mode =
        if matches!(kind, Kind::File(_)) { permissions.file() } else { permissions.directory() };
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let modified = jiff::Timestamp::now().as_second();
    Entry::new(path, kind, Attributes { mode, user, group, modified, nanoseconds: 0 })
}

/// How to run a pipeline.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub sink: &'a dyn Sink,
    pub stop: &'a Stop,
    pub progress: &'a ProgressCounter,
    pub jobs: usize,
    /// For the manifest.
    pub algorithm: Algorithm,
}

/// What the workers add to.
struct Shared<'a> {
    setup: Setup<'a>,
    stored: Mutex<Vec<Stored>>,
    hashes: Mutex<HashPacker>,
    unfinished: Arc<Countdown>,
    clock: Clock,
}

/// A running pipeline. Its jobs may borrow for `'a`.
pub struct Pipeline<'p, 'a> {
    shared: &'p Shared<'p>,
    /// Batches are numbered in the order in which they enter the queue.
    queue: Mutex<(Sender<(FrameNumber, Batch<'a>)>, u32)>,
    /// For pieces that their feeder has to read.
    pool: BufferPool,
}

/// Stores all that `produce` feeds. Returns the entries in the order of [`Entry::key`].
pub fn run<'a, T>(
    setup: Setup<'_>,
    produce: impl FnOnce(&Pipeline<'_, 'a>) -> Result<T>,
) -> Result<(Vec<Stored>, T, Timings)> {
    let job_bytes = setup.sink.packer_bytes() + WORKER_BYTES;
    limits::require_memory(job_bytes, "one job")?;
    let jobs = limits::fit(setup.jobs, job_bytes);
    let setup = Setup { jobs: 1 + threads::spare(jobs - 1), ..setup };
    let shared = Shared {
        setup,
        stored: Mutex::default(),
        hashes: Mutex::default(),
        unfinished: Arc::default(),
        clock: Clock::default(),
    };
    let (sender, receiver) = crossbeam_channel::bounded(setup.jobs * QUEUED_PER_WORKER);
    let produced = std::thread::scope(|scope| {
        let worker = |_| {
            let (shared, receiver) = (&shared, receiver.clone());
            move || {
                threads::name(c"worker");
                setup.stop.guard(|| worker::work(shared, &receiver))
            }
        };
        setup.stop.guard(|| threads::spawn_scoped(scope, worker(0)))?;
        threads::spawn_spare_scoped(scope, setup.jobs - 1, worker);
        drop(receiver);
        let pipeline = Pipeline {
            shared: &shared,
            queue: Mutex::new((sender, 0)),
            pool: BufferPool::new(store::PIECE_BYTES),
        };
        setup.stop.guard(|| {
            let produced = produce(&pipeline)?;
            pipeline.wait_until_idle()?;
            pipeline.feeder().store_remaining_hashes()?;
            Ok::<_, Error>(produced)
        })
    })?;
    setup.stop.check()?;
    let mut stored = shared.stored.into_inner();
    stored.sort_unstable_by(|a, b| a.cataloged.entry.key().cmp(&b.cataloged.entry.key()));
    Ok((stored, produced, shared.clock.stop()))
}

impl<'p, 'a> Pipeline<'p, 'a> {
    /// Has the sink refuse what it cannot hold before any byte moves, and says how much is coming.
    ///
    /// The workers may wait for this, so its caller must not queue a batch before it.
    pub fn plan<'e>(&self, entries: impl Iterator<Item = &'e Entry>, bytes: u64) -> Result<()> {
        let Setup { sink, progress, .. } = self.shared.setup;
        let mut expected = ExpectedSize { bytes, ..ExpectedSize::default() };
        for entry in entries {
            sink.admit(entry)?;
            expected.entries += 1;
            expected.path_bytes += entry.path.as_os_str().len() as u64;
        }
        progress.expect(bytes);
        self.shared.clock.start();
        Ok(sink.expect(expected)?)
    }

    /// After this, every file has added its hashes.
    fn wait_until_idle(&self) -> Result<()> {
        Ok(self.shared.unfinished.wait(self.shared.setup.stop)?)
    }

    /// One for each thread that feeds.
    pub fn feeder(&self) -> Feeder<'_, 'p, 'a> {
        self.feeder_with(Depth::NONE)
    }

    pub fn feeder_with(&self, depth: Depth) -> Feeder<'_, 'p, 'a> {
        Feeder::new(self, depth)
    }

    /// If the sink keeps `entry` in one stream with others, which only one feeder may then feed.
    pub fn ordered_lane(&self, entry: &Entry) -> Option<Lane> {
        self.shared.setup.sink.ordered_lane(entry)
    }

    /// For the summary.
    pub fn note_slowest_source(&self, mount: &Path) {
        self.shared.clock.slowest_source.get_or_init(|| mount.to_owned());
    }

    /// Has `feeders` threads work through `groups`, so that their pieces alternate in the queue.
    /// The caller only waits, unless threads are short.
    pub fn feed_side_by_side<G: Sync>(
        &self,
        groups: &[G],
        feeders: usize,
        feed: impl Fn(&G) -> Result<()> + Sync,
    ) -> Result<()> {
        let stop = self.shared.setup.stop;
        let feed_all = || in_parallel(groups, feeders, |group| stop.guard(|| feed(group)));
        let named = || {
            threads::name(c"feeder");
            feed_all()
        };
        let fed = std::thread::scope(|scope| {
            let has_room = threads::spare(feeders) == feeders;
            let thread = threads::spawn_spare_scoped(scope, has_room.into(), |_| named).pop();
            thread.map_or_else(feed_all, |thread| thread.join().expect("a feeder panicked"))
        });
        Ok(fed.map(drop)?)
    }

    /// How many workers there are.
    pub fn jobs(&self) -> usize {
        self.shared.setup.jobs
    }

    pub fn progress(&self) -> &ProgressCounter {
        self.shared.setup.progress
    }
}
