//! The one way to start threads. The standard library's and tokio's panic at a limit.
//!
//! A thread is either needed, and then its refusal is an error that names the limit, or it is one
//! more of a pool. Pools leave room for the needed ones, and for the server.

use std::ffi::CStr;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::{Builder, JoinHandle, Scope, ScopedJoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{self, Runtime};

use crate::limits::{ADDRESS_SPACE, InMebibytes, TASKS};
use crate::{Error, Result, process};

/// More than any command needs with one destination.
const NEEDED_MAX: u64 = 8;
/// The stack that Rust gives a thread, with its guard and the stack for signals.
const THREAD_BYTES: u64 = (2 << 20) + (64 << 10);
/// A thread that was just joined counts against the limit for a moment longer.
const PAUSES_MILLISECONDS: [u64; 4] = [1, 5, 25, 100];

/// Threads that were started here, and have not ended.
static RUNNING: AtomicU64 = AtomicU64::new(0);

/// How many may run before pools stop growing.
static ROOM: LazyLock<u64> = LazyLock::new(|| {
    let tasks = TASKS.map(|limit| limit.left.saturating_sub(NEEDED_MAX) / 2);
    let stacks = ADDRESS_SPACE.map(|limit| limit.left / 8 / THREAD_BYTES);
    tasks.into_iter().chain(stacks).min().unwrap_or(u64::MAX)
});

struct Counted;

impl Counted {
    fn new() -> Self {
        RUNNING.fetch_add(1, Ordering::Relaxed);
        Self
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, Ordering::Relaxed);
    }
}

/// How many of `wanted` threads a pool may have beyond those that it needs. It may be none.
/// A pool gets at most half of the room, so that the next gets some too.
pub fn spare(wanted: usize) -> usize {
    if wanted == 0 {
        return 0;
    }
    ROOM.saturating_sub(RUNNING.load(Ordering::Relaxed)).div_ceil(2).min(wanted as u64) as usize
}

/// As [`spare`], for threads that mostly wait for a device. They give way to those that compute.
pub fn spare_for_waiting(wanted: usize) -> usize {
    spare(wanted.saturating_mul(4)).div_ceil(4)
}

/// Starts a thread that the work needs.
pub fn spawn<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    insist(body, |body| Builder::new().spawn(body.counted()))
}

/// Starts a thread that the work needs, in `scope`. Before you return its error, see to it that
/// the scope's other threads end, as by [`Stop::guard`](crate::Stop::guard).
pub fn spawn_scoped<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    body: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    insist(body, |body| Builder::new().spawn_scoped(scope, body.counted()))
}

/// Starts as many of `wanted` threads as there is room for, which may be none.
/// `body` makes the work of each, from its rank.
pub fn spawn_spare<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
    wanted: usize,
    mut body: impl FnMut(usize) -> F,
) -> Vec<JoinHandle<T>> {
    let start = |rank| Builder::new().spawn(Body::new(body(rank)).counted()).ok();
    (0..spare(wanted)).map_while(start).collect()
}

/// As [`spawn_spare`], in `scope`.
pub fn spawn_spare_scoped<'scope, T: Send + 'scope, F: FnOnce() -> T + Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    wanted: usize,
    mut body: impl FnMut(usize) -> F,
) -> Vec<ScopedJoinHandle<'scope, T>> {
    let start = |rank| Builder::new().spawn_scoped(scope, Body::new(body(rank)).counted()).ok();
    (0..spare(wanted)).map_while(start).collect()
}

/// Names this thread, and those that it starts, for `top -H` and profilers. The process's first
/// thread must not call it, since that would rename the process.
pub fn name(name: &CStr) {
    let _ = nix::sys::prctl::set_name(name);
}

/// A thread's work, which outlives a failed attempt to start it.
struct Body<F>(Arc<Mutex<Option<F>>>);

impl<T, F: FnOnce() -> T> Body<F> {
    fn new(body: F) -> Self {
        Self(Arc::new(Mutex::new(Some(body))))
    }

    fn counted(&self) -> impl FnOnce() -> T + use<T, F> {
        let (shared, counted) = (Arc::clone(&self.0), Counted::new());
        move || {
            let (_counted, body) = (counted, shared.lock().take());
            body.expect("only one attempt succeeds")()
        }
    }
}

fn insist<T, F: FnOnce() -> T, H>(body: F, start: impl Fn(&Body<F>) -> io::Result<H>) -> Result<H> {
    let (body, mut pauses) = (Body::new(body), PAUSES_MILLISECONDS.into_iter());
    loop {
        match (start(&body), pauses.next()) {
            (Ok(handle), _) => return Ok(handle),
            (Err(_), Some(pause)) => std::thread::sleep(Duration::from_millis(pause)),
            (Err(_), None) => return Err(refusal()),
        }
    }
}

/// The error for a thread that did not start, also for one of a library's.
pub fn refusal() -> Error {
    let is_near = |left: u64| left <= RUNNING.load(Ordering::Relaxed) + NEEDED_MAX;
    let limit = match (*TASKS, *ADDRESS_SPACE) {
        (Some(limit), memory) if memory.is_none() || is_near(limit.left) => {
            Some(format!("{} is {}", limit.name, limit.most))
        }
        (_, memory) => memory.map(|limit| InMebibytes(limit).to_string()),
    };
    Error::limit(match limit {
        Some(limit) => format!("could not start a thread: {limit}\nhint: Raise that limit."),
        None => "could not start a thread: the system refuses\
                 \nhint: Check `ulimit -u`, TasksMax and kernel.threads-max."
            .into(),
    })
}

/// Whether a runtime is going to look up the names of hosts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lookups {
    /// It is not.
    None,
    /// tokio starts a thread for each, and panics or hangs if it cannot. So near a limit, one is
    /// started at once and kept.
    Some,
}

/// A runtime with up to `workers` threads. With none, it runs only inside `block_on`.
pub fn runtime(workers: usize, lookups: Lookups) -> Result<Runtime> {
    process::require_descriptors()?;
    let workers = workers.min(1 + spare_for_waiting(workers.saturating_sub(1)));
    let is_tight = lookups == Lookups::Some && spare(NEEDED_MAX as usize) < NEEDED_MAX as usize;
    let count = workers as u64 + u64::from(is_tight);
    if count > 0 && TASKS.is_some_and(|limit| limit.left < RUNNING.load(Ordering::Relaxed) + count)
    {
        return Err(refusal());
    }
    let mut builder = match workers {
        0 => runtime::Builder::new_current_thread(),
        _ => runtime::Builder::new_multi_thread(),
    };
    builder.worker_threads(workers.max(1)).enable_all();
    if is_tight {
        builder.max_blocking_threads(1).thread_keep_alive(Duration::from_secs(u32::MAX.into()));
    }
    builder.on_thread_start(|| std::mem::forget(Counted::new())).on_thread_stop(|| drop(Counted));
    let start = || {
        let runtime = builder.build()?;
        if is_tight {
            runtime.spawn_blocking(|| ());
        }
        Ok(runtime)
    };
    // Another process may have taken the last thread since we counted.
    catch_unwind(AssertUnwindSafe(start)).map_err(|_| refusal())?.map_err(Error::at_start)
}
