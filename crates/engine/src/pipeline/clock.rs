//! Where the workers' time goes.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use parking_lot::Mutex;

/// Sums over all workers.
#[derive(Clone, Copy, Default)]
pub struct Spent {
    /// With a batch.
    pub busy: Duration,
    /// Of that, in reading.
    pub reading: Duration,
    /// Of that, held up by the sink.
    pub stalled: Duration,
}

#[derive(Default)]
pub struct Clock {
    pub spent: Mutex<Spent>,
    pub slowest_source: OnceLock<PathBuf>,
    /// When the source had been listed, and the process's CPU time then.
    planned: OnceLock<(Instant, Duration)>,
}

/// What a pipeline has measured of itself.
#[derive(Clone)]
pub struct Timings {
    pub spent: Spent,
    /// Of all threads, between the two moments.
    pub cpu: Duration,
    pub planned: Instant,
    pub ended: Instant,
    /// Of several devices, the mount point of the one that was read the longest.
    pub slowest_source: Option<PathBuf>,
}

impl Clock {
    pub fn start(&self) -> (Instant, Duration) {
        *self.planned.get_or_init(|| (Instant::now(), cpu_time()))
    }

    /// Runs `read`, which gets something from the source.
    pub fn reading<T>(&self, read: impl FnOnce() -> T) -> T {
        let (began, result) = (Instant::now(), read());
        self.spent.lock().reading += began.elapsed();
        result
    }

    pub fn stop(self) -> Timings {
        let (planned, cpu_before) = self.start();
        let (spent, cpu) = (self.spent.into_inner(), cpu_time().saturating_sub(cpu_before));
        let slowest_source = self.slowest_source.into_inner();
        Timings { spent, cpu, planned, ended: Instant::now(), slowest_source }
    }
}

fn cpu_time() -> Duration {
    let time =
        getrusage(UsageWho::RUSAGE_SELF).map(|usage| usage.user_time() + usage.system_time());
    Duration::from_micros(time.map_or(0, |time| time.num_microseconds() as u64))
}
