//! The batches that a feeder has asked its device for, and not yet given to the workers.
//!
//! They keep that device busy whatever the workers do. And since the feeder waits for their bytes,
//! no worker waits for a slow device while another device has bytes for it.

use std::collections::VecDeque;

use blockio::File;
use blockio::internal::limits;
use store::Backup;
use store::sink::Lane;

use super::worker::Work;

/// With 32 MiB in flight, NVMe and network volumes have a full queue, and a spinning disk a long run.
const BATCHES_PER_DEVICE: usize = 8;

/// How many batches a feeder reads ahead, beyond those in the workers' queue.
#[derive(Clone, Copy, Default)]
pub struct Depth(usize);

impl Depth {
    /// For each of `feeders`, which together read from `devices`. A batch keeps a file open.
    pub fn new(devices: usize, feeders: usize) -> Self {
        let wanted = (devices * BATCHES_PER_DEVICE).div_ceil(feeders.max(1));
        Self(limits::fit_descriptors(wanted, 2 * feeders as u64))
    }

    /// For each of `feeders` that read `backups`. Frames that follow each other lie on all
    /// destinations, so one deep window keeps them all busy. A bucket has a window of its own.
    pub fn for_backups(backups: &[Backup], feeders: usize) -> Self {
        let places: Vec<_> = backups.iter().map(Backup::directories).collect();
        if places.iter().flatten().any(|place| blockio::is_object(place)) {
            return Self::default();
        }
        Self::new(places.iter().map(Vec::len).max().unwrap_or(1), feeders)
    }

    pub fn reads_ahead(self) -> bool {
        self.0 > 0
    }
}

/// A batch whose bytes are on their way.
pub struct Requested<'a> {
    pub lane: Lane,
    pub work: Work<'a>,
    /// Of small files, the last that was asked for, with its size.
    pub last: Option<(File, u64)>,
}

pub struct Window<'a> {
    pub depth: Depth,
    batches: VecDeque<Requested<'a>>,
}

impl<'a> Window<'a> {
    pub fn new(depth: Depth) -> Self {
        Self { depth, batches: VecDeque::new() }
    }

    /// Gives the oldest batch if there is no room for it any more.
    pub fn push(&mut self, batch: Requested<'a>) -> Option<Requested<'a>> {
        self.batches.push_back(batch);
        (self.batches.len() > self.depth.0).then(|| self.pop())?
    }

    /// Gives the oldest batch, once it has arrived.
    pub fn pop(&mut self) -> Option<Requested<'a>> {
        let batch = self.batches.pop_front()?;
        match (&batch.work, &batch.last) {
            _ if !self.depth.reads_ahead() => {}
            (Work::Piece(transfer, index), _) => transfer.await_arrival(*index),
            (Work::Small(_), Some((file, bytes))) => file.await_arrival(0..*bytes),
            (Work::Small(_), None) => {}
        }
        Some(batch)
    }
}
