//! The memory for whole parity groups. Threads wait their turn for it, however wide the groups are.

use blockio::Buffer;
use blockio::internal::limits;
use parking_lot::{Condvar, Mutex};

use crate::parity::STRETCH_BYTES;

static POOL: Mutex<StretchPool> = Mutex::new(StretchPool { free: Vec::new(), lent: 0 });
static RETURNED: Condvar = Condvar::new();

struct StretchPool {
    free: Vec<Buffer>,
    lent: usize,
}

/// A thread has one at a time, and waits for nothing else meanwhile.
pub struct GroupBuffers(pub Vec<Buffer>);

impl GroupBuffers {
    pub fn wait_for(count: usize) -> Self {
        let (most, mut pool) = (limits::memory_budget() as usize / 4 / STRETCH_BYTES, POOL.lock());
        RETURNED.wait_while(&mut pool, |pool| pool.lent > 0 && pool.lent + count > most);
        pool.lent += count;
        Self((0..count).map(|_| pool.free.pop().unwrap_or_default()).collect())
    }
}

impl Drop for GroupBuffers {
    fn drop(&mut self) {
        let mut pool = POOL.lock();
        pool.lent -= self.0.len();
        pool.free.append(&mut self.0);
        RETURNED.notify_all();
    }
}
