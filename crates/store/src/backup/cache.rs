//! Decoded frames that more than one read needs: those of small files, and of incremental files.

use std::collections::VecDeque;
use std::sync::Arc;

use blockio::internal::limits;
use parking_lot::Mutex;

use crate::FrameNumber;

/// For each backup, and for each core that may be reading another frame of it.
const BYTES_PER_USER: usize = 4 << 20;
/// Room for two frames of each backup of a chain of 30.
const BYTES_MAX: usize = 64 << 20;
/// A frame of another host that is evicted too soon has to be fetched again.
const BYTES_FOR_REMOTE_MIN: usize = 96 << 20;
const SPARES_MAX: usize = 4;
const FRAMES_MAX: usize = 1024;

/// A frame of one of the backups that share the cache.
pub type FrameKey = (u64, FrameNumber);

/// Empty until its first user has decoded it; the others wait on the lock.
pub type FrameSlot = Arc<Mutex<Option<DecodedFrame>>>;

pub struct DecodedFrame {
    pub bytes: Vec<u8>,
    /// The offset of the piece whose checksum was last confirmed.
    pub checked_piece: Option<u32>,
}

pub struct FrameCache(Mutex<CacheState>);

struct CacheState {
    /// Least recently used first.
    slots: VecDeque<(FrameKey, usize, FrameSlot)>,
    bytes_max: usize,
    /// The memory of evicted frames, since fresh memory costs a page fault for every page.
    spares: Vec<Vec<u8>>,
}

impl Default for FrameCache {
    fn default() -> Self {
        let bytes_max = capped(limits::cores() * BYTES_PER_USER);
        Self(Mutex::new(CacheState { slots: VecDeque::new(), bytes_max, spares: Vec::new() }))
    }
}

impl FrameCache {
    /// Makes room for one more backup, and returns its part of a [`FrameKey`].
    pub fn join(&self, is_remote: bool) -> u64 {
        let mut state = self.0.lock();
        let for_remote = BYTES_FOR_REMOTE_MIN.max(2 * limits::cores() * BYTES_PER_USER);
        let for_remote =
            if is_remote { for_remote.min(limits::memory_budget() as usize / 4) } else { 0 };
        state.bytes_max =
            capped(state.bytes_max + BYTES_PER_USER).max(state.bytes_max).max(for_remote);
        fastrand::u64(..)
    }

    pub fn has(&self, key: FrameKey) -> bool {
        self.0.lock().slots.iter().any(|slot| slot.0 == key)
    }

    pub fn slot(&self, key: FrameKey, decoded_bytes: usize) -> FrameSlot {
        let CacheState { slots, bytes_max, spares } = &mut *self.0.lock();
        let known = slots.iter().rposition(|slot| slot.0 == key).and_then(|at| slots.remove(at));
        let slot = known.map_or_else(FrameSlot::default, |(_, _, slot)| slot);
        let mut total = slots.iter().map(|slot| slot.1).sum::<usize>() + decoded_bytes;
        while (total > *bytes_max || slots.len() == FRAMES_MAX)
            && let Some((_, bytes, evicted)) = slots.pop_front()
        {
            total -= bytes;
            let decoded = Arc::into_inner(evicted).and_then(Mutex::into_inner);
            spares
                .extend(decoded.filter(|_| spares.len() < SPARES_MAX).map(|decoded| decoded.bytes));
        }
        slots.push_back((key, decoded_bytes, Arc::clone(&slot)));
        slot
    }

    /// Memory with stale content, to decode a frame into.
    pub fn buffer(&self, bytes: usize) -> Vec<u8> {
        let spare = self.0.lock().spares.pop();
        let mut buffer = spare.filter(|spare| spare.capacity() <= 2 * bytes).unwrap_or_default();
        buffer.reserve_exact(bytes.saturating_sub(buffer.len()));
        buffer.resize(bytes, 0);
        buffer
    }
}

fn capped(bytes: usize) -> usize {
    bytes.min(BYTES_MAX).min((limits::memory_budget() / 4) as usize)
}
