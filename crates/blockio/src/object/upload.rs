//! Writing an object in order, several parts at a time.

use std::io;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use nix::errno::Errno;
use object_store::multipart::{MultipartStore, PartId};
use object_store::{MultipartId, ObjectStoreExt, PutPayload};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use super::Location;
use super::bucket::runtime;
use super::request::patiently;
use crate::{ALIGNMENT, limits};

const MEBIBYTE: usize = 1 << 20;
/// Every part but the last has one size, as some stores demand.
const PART_BYTES_MIN: usize = 8 * MEBIBYTE;
/// Of all uploads together. A writer waits for room, which is how the balancer learns the speed.
static IN_FLIGHT_MEBIBYTES: LazyLock<usize> =
    LazyLock::new(|| limits::fit(96, 4 * MEBIBYTE as u64));
static IN_FLIGHT: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*IN_FLIGHT_MEBIBYTES));

/// Nothing shows before [`Upload::finish`]. Dropping it instead aborts it.
pub struct Upload {
    location: Location,
    part_bytes: usize,
    /// What follows the parts.
    pending: Vec<u8>,
    id: Option<MultipartId>,
    sent: Vec<PartId>,
    sending: std::collections::VecDeque<JoinHandle<io::Result<PartId>>>,
    state: UploadState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum UploadState {
    Open,
    Finished,
    /// A part is missing, so it must never be finished.
    Failed,
}

impl Upload {
    pub fn new(location: Location) -> Self {
        let (pending, sent, sending) = Default::default();
        Self {
            location,
            part_bytes: PART_BYTES_MIN,
            pending,
            id: None,
            sent,
            sending,
            state: UploadState::Open,
        }
    }

    pub fn len(&self) -> u64 {
        self.parts_bytes() + self.pending.len() as u64
    }

    fn parts_bytes(&self) -> u64 {
        (self.sent.len() + self.sending.len()) as u64 * self.part_bytes as u64
    }

    /// The most that it can grow to.
    pub fn bytes_max(&self) -> u64 {
        self.part_bytes as u64 * self.location.bucket.parts_max
    }

    /// Before the first write, chooses parts that are large enough for `bytes`.
    pub fn expect(&mut self, bytes: u64) {
        if self.len() == 0 {
            self.part_bytes = (bytes.div_ceil(self.location.bucket.parts_max) as usize)
                .next_multiple_of(MEBIBYTE)
                .max(PART_BYTES_MIN);
        }
    }

    pub fn append(&mut self, mut bytes: &[u8], offset: u64) -> io::Result<()> {
        if self.state != UploadState::Open || offset != self.len() {
            return Err(Errno::ESPIPE.into());
        }
        // The last block is held back, since its padding may be cut off again.
        let full = self.part_bytes + ALIGNMENT;
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(full - self.pending.len()));
            self.pending.extend_from_slice(now);
            bytes = later;
            if self.pending.len() == full {
                let mut rest = Vec::with_capacity(full);
                rest.extend(self.pending.drain(self.part_bytes..));
                let part = std::mem::replace(&mut self.pending, rest);
                self.send(part).inspect_err(|_| self.state = UploadState::Failed)?;
            }
        }
        Ok(())
    }

    pub fn truncate(&mut self, bytes: u64) -> io::Result<()> {
        let kept = bytes.checked_sub(self.parts_bytes()).filter(|_| bytes <= self.len());
        self.pending.truncate(kept.ok_or(Errno::ESPIPE)? as usize);
        Ok(())
    }

    fn send(&mut self, part: Vec<u8>) -> io::Result<()> {
        let Location { bucket, key } = self.location.clone();
        let id = match &self.id {
            Some(id) => id.clone(),
            None => self.id.insert(bucket.ask(|| bucket.store.create_multipart(&key))?).clone(),
        };
        let index = self.sent.len() + self.sending.len();
        if index as u64 == self.location.bucket.parts_max {
            return Err(Errno::EFBIG.into());
        }
        let weight = part.len().div_ceil(MEBIBYTE).min(*IN_FLIGHT_MEBIBYTES) as u32;
        let room = bucket.wait(IN_FLIGHT.acquire_many(weight))?.expect("it is never closed");
        let (store, part) = (Arc::clone(&bucket.store), Bytes::from(part));
        self.sending.push_back(runtime().spawn(async move {
            let _room = room;
            patiently(|| store.put_part(&key, &id, index, part.clone().into())).await
        }));
        self.collect(JoinHandle::is_finished)
    }

    fn collect(
        &mut self,
        is_due: impl Fn(&JoinHandle<io::Result<PartId>>) -> bool,
    ) -> io::Result<()> {
        while let Some(task) = self.sending.front_mut().filter(|task| is_due(task)) {
            // If the wait is given up, the task is still there to be aborted.
            let part = self.location.bucket.wait(task)?;
            self.sending.pop_front();
            self.sent.push(part??);
        }
        Ok(())
    }

    /// After `Ok`, the object is there and durable.
    pub fn finish(&mut self) -> io::Result<()> {
        match std::mem::replace(&mut self.state, UploadState::Failed) {
            UploadState::Open => self.complete()?,
            UploadState::Finished => {}
            UploadState::Failed => {
                return Err(io::Error::other("an earlier part of it could not be sent"));
            }
        }
        (self.state, self.id) = (UploadState::Finished, None);
        Ok(())
    }

    fn complete(&mut self) -> io::Result<()> {
        let (Location { bucket, key }, size) = (self.location.clone(), self.len());
        bucket.require_leases()?;
        let mut last = std::mem::take(&mut self.pending);
        let Some(id) = self.id.clone() else {
            let payload = PutPayload::from(last);
            return bucket.ask(|| bucket.store.put(&key, payload.clone())).map(drop);
        };
        let beyond = last.split_off(last.len().min(self.part_bytes));
        [last, beyond]
            .into_iter()
            .filter(|part| !part.is_empty())
            .try_for_each(|part| self.send(part))?;
        self.collect(|_| true)?;
        // The last parts may have taken minutes.
        bucket.require_leases()?;
        let completed =
            bucket.ask(|| bucket.store.complete_multipart(&key, &id, self.sent.clone()));
        // If only the answer was lost, the second try finds no upload any more.
        let is_there =
            || bucket.ask(|| bucket.store.head(&key)).is_ok_and(|found| found.size == size);
        completed.map(drop).or_else(|error| if is_there() { Ok(()) } else { Err(error) })
    }
}

impl Drop for Upload {
    /// The parts of an upload that is left open are billed, and show in no listing.
    fn drop(&mut self) {
        self.sending.iter().for_each(JoinHandle::abort);
        if let (Some(id), Location { bucket, key }) = (self.id.take(), &self.location) {
            self.sending.drain(..).for_each(|task| drop(runtime().block_on(task)));
            let _ = bucket.ask(|| bucket.store.abort_multipart(key, &id));
        }
    }
}
