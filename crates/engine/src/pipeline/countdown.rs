//! Waiting until batches are done with.

use std::sync::Arc;

use blockio::{Stop, Stopped};
use parking_lot::{Condvar, Mutex};

/// Counts the tickets that are out.
#[derive(Default)]
pub struct Countdown {
    count: Mutex<usize>,
    reached_zero: Condvar,
}

/// Dropping it hands it back.
pub struct Ticket(Arc<Countdown>);

impl Countdown {
    pub fn ticket(self: &Arc<Self>) -> Ticket {
        *self.count.lock() += 1;
        Ticket(Arc::clone(self))
    }

    pub fn wait(&self, stop: &Stop) -> Result<(), Stopped> {
        let mut count = self.count.lock();
        while *count > 0 {
            stop.wait(&self.reached_zero, &mut count)?;
        }
        stop.check()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut count = self.0.count.lock();
        *count -= 1;
        if *count == 0 {
            self.0.reached_zero.notify_all();
        }
    }
}
