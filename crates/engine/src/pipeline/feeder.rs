//! Cutting jobs into batches.

use std::collections::HashMap;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

use blockio::{Buffer, RateLimit, Stopped};
use parking_lot::{Mutex, MutexGuard};
use store::sink::{Lane, Piece};
use store::{Area, Entry, FrameNumber, Kind, PIECE_BYTES, Permissions};

use super::countdown::Countdown;
use super::read_ahead::{Arrival, Depth, Requested, RequestedBatches};
use super::transfer::Transfer;
use super::worker::{Batch, Work};
use super::{Content, Job, Pipeline, made_up};
use crate::Result;

/// Small files share a frame, so that they compress well and the queue is not the cost.
const BATCH_BYTES_MAX: u64 = PIECE_BYTES as u64 / 2;
const BATCH_FILES_MAX: usize = 256;
/// What a file may add to a frame beside its content and its name: tar headers and alignment.
const FILE_OVERHEAD_BYTES: u64 = 2 << 10;
/// Combining keeps a decoded piece of each incremental of the chain, so those are smaller.
const INCREMENTAL_PIECE_BYTES: usize = PIECE_BYTES / 4;

/// Feeds jobs in order. Call [`Feeder::settle`] after the last.
pub struct Feeder<'f, 'p, 'a> {
    pipeline: &'f Pipeline<'p, 'a>,
    small: Vec<Job<'a>>,
    small_bytes: u64,
    small_lane: Lane,
    small_last: Option<Arrival>,
    ahead: RequestedBatches<'a>,
    unfinished: Arc<Countdown>,
}

impl<'f, 'p, 'a> Feeder<'f, 'p, 'a> {
    pub(super) fn new(pipeline: &'f Pipeline<'p, 'a>, depth: Depth) -> Self {
        let unfinished = Arc::default();
        Self {
            pipeline,
            small: Vec::new(),
            small_bytes: 0,
            small_lane: Lane::default(),
            small_last: None,
            ahead: RequestedBatches::new(depth),
            unfinished,
        }
    }

    /// A directory must be fed before what it holds.
    pub fn feed(&mut self, job: Job<'a>) -> Result<()> {
        self.cut(job)?;
        let full = self.pipeline.shared.hashes.lock().take_full();
        full.map_or(Ok(()), |pack| self.cut(hash_pack(pack)))
    }

    /// Feeds a file that can only be read in order, from `input`. Its pieces wait in memory.
    pub fn feed_from(
        &mut self,
        entry: Entry,
        input: &mut dyn Read,
        limit: Option<&'a RateLimit>,
    ) -> Result<()> {
        if entry.size() <= INCREMENTAL_PIECE_BYTES as u64 {
            let mut bytes = vec![0; entry.size() as usize];
            input.read_exact(&mut bytes)?;
            return self.feed(Job::file(entry, || Ok(Some(bytes))).paced_by(limit));
        }
        let (inbox, pool) = (Inbox::default(), self.pipeline.pool.clone());
        let content = inbox.clone();
        self.cut_with(Job::file(entry, || Ok(Some(content))).paced_by(limit), &mut |piece| {
            let mut bytes = pool.take();
            input.read_exact(bytes.reset_to(piece.bytes))?;
            inbox.0.lock().insert(piece.offset, bytes);
            Ok(())
        })
    }

    /// Waits until all that was fed has been read and confirmed.
    pub fn settle(&mut self) -> Result<()> {
        self.flush()?;
        Ok(self.unfinished.wait(self.pipeline.shared.setup.stop)?)
    }

    pub(super) fn store_remaining_hashes(mut self) -> Result<()> {
        let rest = self.pipeline.shared.hashes.lock().take_rest();
        rest.map_or(Ok(()), |pack| self.cut(hash_pack(pack)))?;
        self.flush()
    }

    fn cut(&mut self, job: Job<'a>) -> Result<()> {
        self.cut_with(job, &mut |_| Ok(()))
    }

    /// `prepare` runs before each piece of a large file is queued.
    fn cut_with(
        &mut self,
        mut job: Job<'a>,
        prepare: &mut dyn FnMut(Piece) -> Result<()>,
    ) -> Result<()> {
        let setup = self.pipeline.shared.setup;
        setup.stop.check()?;
        let (lane, size) = (setup.sink.announce(&job.entry)?, job.entry.size());
        let is_incremental = job.entry.file().is_some_and(|info| info.restored_size.is_some());
        let piece_bytes = if is_incremental { INCREMENTAL_PIECE_BYTES } else { PIECE_BYTES };
        let is_small = size <= INCREMENTAL_PIECE_BYTES as u64;
        let weight = size + FILE_OVERHEAD_BYTES + job.entry.path.as_os_str().len() as u64;
        if !is_small
            || lane != self.small_lane
            || self.small_bytes + weight > BATCH_BYTES_MAX
            || self.small.len() == BATCH_FILES_MAX
        {
            self.end_small_batch()?;
        }
        let limit = job.limit;
        let admit = |bytes| limit.map_or(Ok(()), |limit| limit.admit(bytes, setup.stop));
        if is_small {
            admit(size as usize)?;
            (self.small_lane, self.small_bytes) = (lane, self.small_bytes + weight);
            let is_worth_it = size >= self.ahead.depth.file_bytes_min;
            if let Some(last) = job.request.take().filter(|_| is_worth_it).and_then(|ask| ask()) {
                self.small_last = Some(last);
            }
            self.small.push(job);
            return Ok(());
        }
        let Some(transfer) = Transfer::open(job, piece_bytes, &setup)?.map(Arc::new) else {
            return Ok(());
        };
        for index in 0..transfer.piece_count() {
            admit(transfer.piece(index).bytes)?;
            prepare(transfer.piece(index))?;
            transfer.read_ahead(index);
            self.hold(Requested {
                lane,
                work: Work::Piece(Arc::clone(&transfer), index),
                last: None,
            })?;
        }
        Ok(())
    }

    /// Queues all that was fed.
    pub fn flush(&mut self) -> Result<()> {
        self.end_small_batch()?;
        while let Some(batch) = self.ahead.pop() {
            self.send(batch)?;
        }
        Ok(())
    }

    fn end_small_batch(&mut self) -> Result<()> {
        self.small_bytes = 0;
        let (lane, last) = (self.small_lane, self.small_last.take());
        match std::mem::take(&mut self.small) {
            jobs if jobs.is_empty() => Ok(()),
            jobs => self.hold(Requested { lane, work: Work::Small(jobs), last }),
        }
    }

    fn hold(&mut self, batch: Requested<'a>) -> Result<()> {
        self.ahead.push(batch).map_or(Ok(()), |oldest| self.send(oldest))
    }

    fn send(&self, Requested { lane, work, .. }: Requested<'a>) -> Result<()> {
        let batch = Batch {
            lane,
            work,
            tickets: [&self.unfinished, &self.pipeline.shared.unfinished].map(Countdown::ticket),
        };
        let mut queue = self.pipeline.queue.lock();
        queue.0.send((FrameNumber(queue.1), batch)).map_err(|_| Stopped)?;
        queue.1 += 1;
        // WAL must not wait behind a whole table.
        MutexGuard::unlock_fair(queue);
        Ok(())
    }
}

/// The pieces that have arrived and wait for a worker, by their offsets.
#[derive(Clone, Default)]
struct Inbox(Arc<Mutex<HashMap<u64, Buffer>>>);

impl Content for Inbox {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let piece = self.0.lock().remove(&offset).expect("it arrived before it was queued");
        out.copy_from_slice(&piece);
        Ok(())
    }
}

fn hash_pack<'a>((path, bytes): (PathBuf, Vec<u8>)) -> Job<'a> {
    Job::bytes(
        Entry { area: Area::Meta, ..made_up(path, Kind::file(0), Permissions::Owner) },
        bytes,
    )
}
