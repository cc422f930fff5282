//! Decoded frames that more than one read needs: those of small files, and of incremental files.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::FrameNumber;

/// Room for two frames of each member of a chain of 30.
const BYTES_MAX: usize = 64 << 20;
const FRAMES_MAX: usize = 1024;

/// A frame of one of the backups that share the cache.
pub type Key = (u64, FrameNumber);

/// Empty until its first user has decoded it; the others wait on the lock.
pub type Slot = Arc<Mutex<Option<Decoded>>>;

pub struct Decoded {
    pub bytes: Vec<u8>,
    /// The offset of the piece whose checksum was last confirmed.
    pub checked_piece: Option<u32>,
}

/// Least recently used first.
#[derive(Default)]
pub struct FrameCache(Mutex<VecDeque<(Key, usize, Slot)>>);

impl FrameCache {
    pub fn slot(&self, key: Key, decoded_bytes: usize) -> Slot {
        let mut slots = self.0.lock();
        let known = slots.iter().rposition(|slot| slot.0 == key).and_then(|at| slots.remove(at));
        let slot = known.map_or_else(Slot::default, |(_, _, slot)| slot);
        let mut total = slots.iter().map(|slot| slot.1).sum::<usize>() + decoded_bytes;
        while let Some((_, bytes, _)) = slots.pop_front_if(|_| total > BYTES_MAX) {
            total -= bytes;
        }
        if slots.len() == FRAMES_MAX {
            slots.pop_front();
        }
        slots.push_back((key, decoded_bytes, Arc::clone(&slot)));
        slot
    }
}
