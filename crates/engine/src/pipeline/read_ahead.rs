//! The batches that a feeder has asked its device for, and not yet given to the workers.
//!
//! They keep that device busy whatever the workers do. And since the feeder waits for their bytes,
//! no worker waits for a slow device while another device has bytes for it.

use std::collections::VecDeque;
use std::ops::Range;

use blockio::File;
use blockio::internal::limits;
use store::sink::Lane;
use store::{Backup, PIECE_BYTES};

use super::worker::Work;

/// With 32 MiB in flight, NVMe and network volumes have a full queue, and a spinning disk a long run.
const BATCHES_PER_DEVICE: usize = 8;
/// Frames lie on the destinations in no fixed turn, so one of them may have none for a while.
const BATCHES_PER_DESTINATION: usize = 2 * BATCHES_PER_DEVICE;
/// Of these, a store fetches as many at once as its link needs.
const BATCHES_PER_STORE: usize = 64;
const BATCHES_PER_CORE: usize = 4;
/// A smaller file is not worth the feeder's opening it. The workers read several at once.
const REQUESTED_BYTES_MIN: u64 = 64 << 10;
/// The page cache that a batch fills, and as much again that is left to others.
const BATCH_ROOM_BYTES: u64 = 2 * PIECE_BYTES as u64;

/// How many batches a feeder reads ahead, beyond those in the workers' queue.
#[derive(Clone, Copy)]
pub struct Depth {
    batches: usize,
    /// A smaller file is not worth a request.
    pub file_bytes_min: u64,
}

/// How many feeders share a device.
#[derive(Clone, Copy)]
pub struct Feeders {
    pub on_device: usize,
    pub in_all: usize,
}

impl Depth {
    pub const NONE: Self = Self { batches: 0, file_bytes_min: u64::MAX };

    /// For a feeder of one device. More `jobs` ask for more at once.
    pub fn for_source(feeders: Feeders, jobs: usize) -> Self {
        let wanted = BATCHES_PER_DEVICE.div_ceil(feeders.on_device).max(jobs / feeders.in_all);
        Self::fitted(wanted, feeders.in_all)
    }

    /// For each of `feeders` that read `backups`. Frames that follow each other lie on all
    /// destinations, so reading far ahead keeps them all busy.
    pub fn for_backups(backups: &[Backup], feeders: usize) -> Self {
        if backups.iter().any(Backup::is_remote) {
            let wanted = BATCHES_PER_STORE + BATCHES_PER_CORE * limits::cores();
            return Self {
                file_bytes_min: 1,
                ..Self::fitted(wanted.div_ceil(feeders.max(1)), feeders)
            };
        }
        let devices = backups.iter().map(|it| it.directories().len()).max().unwrap_or(1);
        Self::fitted((devices * BATCHES_PER_DESTINATION).div_ceil(feeders.max(1)), feeders)
    }

    /// A batch keeps a file open, and its pages must stay until they are read.
    fn fitted(wanted: usize, feeders: usize) -> Self {
        let wanted = limits::fit(wanted, BATCH_ROOM_BYTES * feeders as u64);
        Self {
            batches: limits::fit_descriptors(wanted, 2 * feeders as u64),
            file_bytes_min: REQUESTED_BYTES_MIN,
        }
    }

    pub fn batches(self) -> usize {
        self.batches
    }

    pub fn reads_ahead(self) -> bool {
        self.batches > 0
    }
}

/// A batch whose bytes are on their way.
pub struct Requested<'a> {
    pub lane: Lane,
    pub work: Work<'a>,
    /// Of small files, the last that was asked for.
    pub last: Option<Arrival>,
}

/// A range that is being read ahead.
pub struct Arrival {
    pub file: File,
    pub range: Range<u64>,
}

pub struct RequestedBatches<'a> {
    pub depth: Depth,
    batches: VecDeque<Requested<'a>>,
}

impl<'a> RequestedBatches<'a> {
    pub fn new(depth: Depth) -> Self {
        Self { depth, batches: VecDeque::new() }
    }

    /// Gives the oldest batch if there is no room for it any more.
    pub fn push(&mut self, batch: Requested<'a>) -> Option<Requested<'a>> {
        self.batches.push_back(batch);
        (self.batches.len() > self.depth.batches).then(|| self.pop())?
    }

    /// Gives the oldest batch, once it has arrived.
    pub fn pop(&mut self) -> Option<Requested<'a>> {
        let batch = self.batches.pop_front()?;
        match (&batch.work, &batch.last) {
            _ if !self.depth.reads_ahead() => {}
            (Work::Piece(transfer, index), _) => transfer.await_arrival(*index),
            (Work::Small(_), Some(last)) => last.file.await_arrival(last.range.clone()),
            (Work::Small(_), None) => {}
        }
        Some(batch)
    }
}
