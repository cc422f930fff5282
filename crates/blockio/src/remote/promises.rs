//! Room on a server's disks that uploads have been granted, and that it does not count as used yet.
//!
//! A part that finds the disk full is lost with all the others, so that has to be known beforehand.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::metadata::Space;

/// What is left free, for the filesystem's bookkeeping and our small files.
const SPARE_BYTES: u64 = 2 << 20;
/// An upload asks again after this many bytes at the latest.
const GRANT_BYTES_MAX: u64 = 256 << 20;

/// By the size of each filesystem. Two of one size count as one, which errs on the safe side.
#[derive(Clone, Default)]
pub struct Promises(Arc<Mutex<HashMap<u64, u64>>>);

/// One upload's share, until it is dropped.
pub struct RoomPromise {
    all: Promises,
    /// The size of its filesystem, and the bytes.
    own: Mutex<(u64, u64)>,
}

impl RoomPromise {
    pub fn new(all: &Promises) -> Self {
        Self { all: all.clone(), own: Mutex::default() }
    }

    /// Gives the bytes that were granted, which are at least those `needed`.
    pub fn try_grant(
        &self,
        needed: u64,
        measure: impl FnOnce() -> io::Result<Option<Space>>,
    ) -> io::Result<Option<u64>> {
        // What is written meanwhile may be in neither the measurement nor the later promises.
        let before = self.all.0.lock().clone();
        let Some(Space { total_bytes, free_bytes }) = measure()? else { return Ok(Some(u64::MAX)) };
        let (mut own, mut all) = (self.own.lock(), self.all.0.lock());
        let filesystem = if own.1 > 0 { own.0 } else { total_bytes };
        let promised = all.entry(filesystem).or_default();
        let taken = before.get(&filesystem).map_or(*promised, |before| *before.max(promised));
        let Some(left) = free_bytes.checked_sub(taken + needed + SPARE_BYTES) else {
            return Ok(None);
        };
        let grant = needed + (left / 64).min(GRANT_BYTES_MAX);
        *promised += grant;
        *own = (filesystem, own.1 + grant);
        Ok(Some(grant))
    }

    /// Up to `bytes` of it have been written.
    pub fn keep(&self, bytes: u64) {
        let (filesystem, own) = &mut *self.own.lock();
        let bytes = bytes.min(*own);
        *own -= bytes;
        self.all.0.lock().entry(*filesystem).and_modify(|promised| *promised -= bytes);
    }
}

impl Drop for RoomPromise {
    fn drop(&mut self) {
        self.keep(u64::MAX);
    }
}
