//! One task for each item of a list, on a few threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// Applies `task` to every item on up to `threads` threads, and returns the results in order.
/// After a failure no more tasks start.
pub fn in_parallel<'a, T: Sync, U: Send, E: Send>(
    items: &'a [T],
    threads: usize,
    task: impl Fn(&'a T) -> Result<U, E> + Sync,
) -> Result<Vec<U>, E> {
    if threads <= 1 || items.len() <= 1 {
        return items.iter().map(task).collect();
    }
    let next = AtomicUsize::new(0);
    let work = || {
        let mut results = Vec::new();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { return results };
            let result = task(item).inspect_err(|_| next.store(items.len(), Ordering::Relaxed));
            results.push((index, result));
        }
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads.min(items.len())).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a task panicked")).collect()
    });
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
