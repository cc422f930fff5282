//! The threads of a sink.

use std::thread::{self, JoinHandle};

use blockio::{Stop, Stopped};

use crate::Result;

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
    pub fn spawn(&mut self, body: impl FnOnce() -> Result<T> + Send + 'static) {
        let stop = self.stop.clone();
        self.handles.push(thread::spawn(move || stop.guard(body)));
    }

    pub fn join(&mut self) -> Result<Vec<T>> {
        let results: Vec<_> =
            self.handles.drain(..).map(|handle| handle.join().unwrap_or(Err(Stopped))).collect();
        Ok(results.into_iter().collect::<std::result::Result<_, _>>()?)
    }
}

impl<T> Drop for Threads<T> {
    /// The owner has told them to end, by closing their queue.
    fn drop(&mut self) {
        for handle in self.handles.drain(..) {
            let _ = handle.join();
        }
    }
}
