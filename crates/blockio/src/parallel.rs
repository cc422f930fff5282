//! One task for each item of a list, on a few threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::threads::spawn_spare_scoped;

/// Applies `task` to every item on up to `threads` threads, and returns the results in order.
/// After a failure no more tasks start. The caller is one of the threads, and under a limit the only
/// one, so no task may wait for another.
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
        let helpers = spawn_spare_scoped(scope, threads.min(items.len()) - 1, |_| work);
        let mut results = work();
        results.extend(helpers.into_iter().flat_map(|it| it.join().expect("a task panicked")));
        results
    });
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
