//! Writing an object in order, several parts at a time.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use nix::errno::Errno;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::JoinHandle;

use super::backend::{Draft, DraftPart, MEBIBYTE, ObjectRole, split};
use super::promises::RoomPromise;
use super::runtime::runtime;
use super::site::{RemotePlace, RemoteSite};
use crate::{ALIGNMENT, Mode, limits};

/// Below this speed, parts are as small as the store allows.
const SLOW_BYTES_PER_SECOND: f64 = 4e6;
/// Above it, they grow so that a link needs no more than this many a second.
const PARTS_PER_SECOND: f64 = 32.0;
/// A first write of up to this size goes in one request, as a WAL segment should.
const FIRST_WRITE_BYTES_MAX: usize = 64 * MEBIBYTE;

/// Of the parts that are under way to all stores together.
static MEMORY_MEBIBYTES: LazyLock<usize> = LazyLock::new(|| limits::fit(4096, 4 * MEBIBYTE as u64));
static MEMORY: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*MEMORY_MEBIBYTES));

/// Nothing shows before [`Upload::finish`]. Dropping it instead aborts it.
pub struct Upload {
    place: RemotePlace,
    draft: Draft,
    /// Every part but the last has one size, as some stores demand.
    part_bytes: usize,
    /// What follows the parts.
    pending: Vec<u8>,
    id: Option<String>,
    receipts: Vec<String>,
    sending: VecDeque<JoinHandle<io::Result<String>>>,
    /// How long it may grow without asking for room.
    granted_bytes: u64,
    promise: Arc<RoomPromise>,
    state: UploadState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum UploadState {
    Open,
    Finished,
    /// A part is missing, so it must never be finished.
    Failed,
}

/// A part's place among those under way. A writer waits for it, which is how the balancer learns
/// the link's speed.
struct UploadSlot {
    site: Arc<RemoteSite>,
    sent_bytes: u64,
    _memory: Option<SemaphorePermit<'static>>,
}

impl UploadSlot {
    async fn take(site: &Arc<RemoteSite>, bytes: usize) -> Self {
        loop {
            let ended = site.upload_ended.notified();
            if site.uploads.lock().try_begin(Instant::now()) {
                break;
            }
            ended.await;
        }
        let mut slot = Self { site: Arc::clone(site), sent_bytes: 0, _memory: None };
        let weight = bytes.div_ceil(MEBIBYTE).min(*MEMORY_MEBIBYTES);
        slot._memory = MEMORY.acquire_many(weight as u32).await.ok();
        slot
    }

    fn end(mut self, sent_bytes: u64) {
        self.sent_bytes = sent_bytes;
    }
}

impl Drop for UploadSlot {
    fn drop(&mut self) {
        self.site.uploads.lock().end(self.sent_bytes, Instant::now());
        self.site.upload_ended.notify_waiters();
    }
}

impl Upload {
    pub fn new(place: RemotePlace, mode: Mode, role: ObjectRole) -> Self {
        let traits = place.link().backend.traits();
        let most = limits::fit(traits.part_bytes_max / MEBIBYTE, 64 * MEBIBYTE as u64) * MEBIBYTE;
        let part_bytes = match place.site.uploads.lock().bytes_per_second() {
            None => traits.part_bytes_usual,
            Some(speed) if speed < SLOW_BYTES_PER_SECOND => traits.part_bytes_min,
            Some(speed) => {
                ((speed / PARTS_PER_SECOND) as usize).min(most).max(traits.part_bytes_usual)
            }
        };
        let (pending, receipts, sending) = Default::default();
        Self {
            draft: Draft::new(place.key(), mode, role),
            granted_bytes: if place.address.scheme.has_directories() { 0 } else { u64::MAX },
            promise: Arc::new(RoomPromise::new(&place.site.promises)),
            place,
            part_bytes: part_bytes.next_multiple_of(MEBIBYTE),
            pending,
            id: None,
            receipts,
            sending,
            state: UploadState::Open,
        }
    }

    pub fn len(&self) -> u64 {
        self.parts_bytes() + self.pending.len() as u64
    }

    fn parts(&self) -> usize {
        self.receipts.len() + self.sending.len()
    }

    fn parts_bytes(&self) -> u64 {
        self.parts() as u64 * self.part_bytes as u64
    }

    fn parts_max(&self) -> u64 {
        self.place.link().backend.traits().parts_max
    }

    /// The most that it can grow to.
    pub fn bytes_max(&self) -> u64 {
        self.parts_max().saturating_mul(self.part_bytes as u64)
    }

    /// Makes sure that it can grow to `bytes`.
    pub fn reserve(&mut self, bytes: u64) -> io::Result<()> {
        if self.len() == 0 {
            let needed = (bytes.div_ceil(self.parts_max()) as usize).next_multiple_of(MEBIBYTE);
            self.part_bytes = self.part_bytes.max(needed);
        }
        if bytes <= self.granted_bytes || self.try_grant(bytes - self.granted_bytes)? {
            return Ok(());
        }
        // The parts that are under way may have been counted twice.
        let (site, began) = (&self.place.site, Instant::now());
        while !site.uploads.lock().is_idle() && began.elapsed() < Duration::from_secs(30) {
            site.link.retries.stop.sleep(Duration::from_millis(20)).map_err(io::Error::other)?;
        }
        self.try_grant(bytes - self.granted_bytes)?.then_some(()).ok_or(Errno::ENOSPC.into())
    }

    fn try_grant(&mut self, needed: u64) -> io::Result<bool> {
        let folder = self.place.at(split(self.place.key()).0);
        let grant = self.promise.try_grant(needed, || folder.space())?;
        self.granted_bytes = self.granted_bytes.saturating_add(grant.unwrap_or(0));
        Ok(grant.is_some())
    }

    pub fn append(&mut self, mut bytes: &[u8], offset: u64) -> io::Result<()> {
        if self.state != UploadState::Open || offset != self.len() {
            return Err(Errno::ESPIPE.into());
        }
        if offset == 0 && bytes.len() <= FIRST_WRITE_BYTES_MAX {
            self.part_bytes = self.part_bytes.max(bytes.len().next_multiple_of(MEBIBYTE));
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

    fn send(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        let (site, draft) = (Arc::clone(&self.place.site), self.draft.clone());
        let id = match &self.id {
            Some(id) => id.clone(),
            None => self.id.insert(site.link.ask(|| site.link.backend.begin(&draft))?).clone(),
        };
        if self.parts() as u64 == self.parts_max() {
            return Err(Errno::EFBIG.into());
        }
        let slot = site.link.wait(UploadSlot::take(&site, bytes.len()))?;
        let part =
            DraftPart { index: self.parts(), offset: self.parts_bytes(), bytes: bytes.into() };
        let promise = Arc::clone(&self.promise);
        self.sending.push_back(runtime().spawn(async move {
            let (link, sent_bytes) = (&site.link, part.bytes.len() as u64);
            let receipt = link
                .change(&draft.key, sent_bytes, || link.backend.put_part(&draft, &id, &part))
                .await?;
            promise.keep(sent_bytes);
            slot.end(sent_bytes);
            Ok(receipt)
        }));
        self.collect(JoinHandle::is_finished)
    }

    fn collect(
        &mut self,
        is_due: impl Fn(&JoinHandle<io::Result<String>>) -> bool,
    ) -> io::Result<()> {
        while let Some(task) = self.sending.front_mut().filter(|task| is_due(task)) {
            // If the wait is given up, the task is still there to be aborted.
            let receipt = self.place.link().wait(task)?;
            self.sending.pop_front();
            self.receipts.push(receipt??);
        }
        Ok(())
    }

    /// After `Ok`, the object is there and its content is durable.
    pub fn finish(&mut self) -> io::Result<()> {
        match std::mem::replace(&mut self.state, UploadState::Failed) {
            UploadState::Open => {
                let completed = self.complete();
                self.place.site.note_write(self.place.key());
                completed?
            }
            UploadState::Finished => {}
            UploadState::Failed => {
                return Err(io::Error::other("an earlier part of it could not be sent"));
            }
        }
        (self.state, self.id) = (UploadState::Finished, None);
        Ok(())
    }

    fn complete(&mut self) -> io::Result<()> {
        let (link, bytes) = (Arc::clone(&self.place.site.link), self.len());
        let mut last = std::mem::take(&mut self.pending);
        let Some(id) = self.id.clone() else {
            let (draft, all) = (&self.draft, Bytes::from(last));
            return runtime()
                .block_on(link.change(&draft.key, bytes, || link.backend.put(draft, all.clone())));
        };
        let beyond = last.split_off(last.len().min(self.part_bytes));
        [last, beyond].into_iter().filter(|it| !it.is_empty()).try_for_each(|it| self.send(it))?;
        self.collect(|_| true)?;
        let complete = || link.backend.complete(&self.draft, &id, &self.receipts, bytes);
        runtime().block_on(link.change(&self.draft.key, 0, complete))
    }
}

impl Drop for Upload {
    /// The parts of an upload that is left open are billed, and show in no listing.
    fn drop(&mut self) {
        self.sending.iter().for_each(JoinHandle::abort);
        if let (Some(id), link) = (self.id.take(), self.place.link()) {
            self.sending.drain(..).for_each(|task| drop(runtime().block_on(task)));
            let _ = link.ask(|| link.backend.abort(&self.draft, &id));
        }
    }
}
