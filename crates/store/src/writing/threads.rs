//! The threads of a sink.

use std::thread::JoinHandle;

use blockio::internal::{limits, threads};
use blockio::{Stop, Stopped};

use crate::{PIECE_BYTES, Result};

/// A piece, and an appender's copy of it.
const WRITER_BYTES: u64 = 2 * (PIECE_BYTES as u64 + (1 << 20));

/// How many of `wanted` writers each of `devices` may have. Together they get half of the budget.
pub fn fit_writers(wanted: usize, devices: usize) -> usize {
    let by_memory = limits::fit(wanted, 2 * WRITER_BYTES * devices as u64);
    limits::fit_descriptors(by_memory, devices as u64)
}

/// Threads that are joined before the output is committed or cleaned up.
pub struct Threads<T = ()> {
    stop: Stop,
    handles: Vec<JoinHandle<std::result::Result<T, Stopped>>>,
}

impl<T: Send + 'static> Threads<T> {
    pub fn new(stop: &Stop) -> Self {
        Self { stop: stop.clone(), handles: Vec::new() }
    }

    /// A failure of `body` raises the stop.
    pub fn spawn(&mut self, body: impl FnOnce() -> Result<T> + Send + 'static) -> Result<()> {
        let stop = self.stop.clone();
        self.handles.push(threads::spawn(move || write(&stop, body))?);
        Ok(())
    }

    /// Starts up to `wanted` more writers, as the limits allow, and says how many.
    pub fn spawn_writers<F: FnOnce() -> Result<T> + Send + 'static>(
        &mut self,
        wanted: usize,
        mut body: impl FnMut(usize) -> F,
    ) -> usize {
        let started = threads::spawn_spare(threads::spare_for_waiting(wanted), |rank| {
            let (stop, body) = (self.stop.clone(), body(rank));
            move || write(&stop, body)
        });
        let count = started.len();
        self.handles.extend(started);
        count
    }

    pub fn join(&mut self) -> Result<Vec<T>> {
        let results: Vec<_> =
            self.handles.drain(..).map(|handle| handle.join().unwrap_or(Err(Stopped))).collect();
        Ok(results.into_iter().collect::<std::result::Result<_, _>>()?)
    }
}

fn write<T>(stop: &Stop, body: impl FnOnce() -> Result<T>) -> std::result::Result<T, Stopped> {
    threads::name(c"writer");
    stop.guard(body)
}

impl<T> Drop for Threads<T> {
    /// The owner has told them to end, by closing their queue.
    fn drop(&mut self) {
        for handle in self.handles.drain(..) {
            let _ = handle.join();
        }
    }
}
