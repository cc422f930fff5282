//! One run of one operation: what all its parts share, and how they report.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use blockio::internal::{LocationSettings, Watched, end_leases, limits, threads};
use blockio::{Disk, Stop};
use crossbeam_channel::RecvTimeoutError;
use parking_lot::Mutex;
use store::repository::Repository;
use store::{Access, Keys, Opener};
use tokio::runtime::Handle;

use crate::{Context, Error, Event, Message, Progress, Warning, WarningCode};

/// A piece as it is read, decoded and encoded.
const JOB_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub struct Task {
    pub context: Context,
    pub disk: Disk,
    pub stop: Stop,
    pub keys: Keys,
    /// For sockets and timers, which the watchdog's thread runs. Files and compression have plain threads.
    pub runtime: Handle,
    /// The directories that it writes outside a repository.
    pub outputs: Arc<Mutex<Vec<Arc<Watched>>>>,
    pub began: Instant,
    pub endurance: Arc<Endurance>,
    /// Whether a take that failed has removed the volumes that it had resumed from.
    pub has_discarded: Arc<AtomicBool>,
}

/// What no longer stops a task, once a server depends on its mount.
#[derive(Default)]
pub struct Endurance {
    pub outlasts_members: AtomicBool,
    /// The operation then looks for a cancellation itself.
    pub outlasts_cancellation: AtomicBool,
}

/// Counts bytes of the source.
#[derive(Default)]
pub struct ProgressCounter {
    done: AtomicU64,
    total: AtomicU64,
}

impl ProgressCounter {
    pub fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Ordering::Relaxed);
    }

    pub fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Ordering::Relaxed);
    }

    /// `waited` is how long it took until there was anything to count.
    fn read(&self, elapsed: Duration, waited: &mut Duration, is_finished: bool) -> Event {
        let done_bytes = self.done.load(Ordering::Relaxed);
        let total_bytes = self.total.load(Ordering::Relaxed).max(done_bytes);
        if total_bytes == 0 {
            *waited = elapsed;
        }
        let bytes_per_second = done_bytes as f64 / (elapsed - *waited).as_secs_f64().max(0.001);
        Event::Progress(Progress {
            done_bytes,
            total_bytes,
            elapsed,
            bytes_per_second,
            is_finished,
        })
    }
}

impl Task {
    /// As many as were asked for, or as the limits on memory and open files allow.
    pub fn jobs(&self) -> usize {
        let wanted = self.context.jobs.map_or_else(limits::cores, usize::from);
        limits::fit_descriptors(limits::fit(wanted, JOB_BYTES), 2)
    }

    /// `search` names more places to look for the parts of a backup.
    pub fn opener(&self, search: &[PathBuf], access: Access) -> Opener {
        Opener::new(&self.disk, &self.stop, search, access).with_keys(&self.keys)
    }

    /// The settings that a command which is started for `repository` has to be given.
    pub fn settings_of(&self, repository: &Repository) -> Vec<&LocationSettings> {
        let is_used = |it: &&LocationSettings| {
            repository.members().iter().any(|member| it.apply_at(&member.path))
        };
        self.context.storage.iter().filter(is_used).collect()
    }

    pub fn read_access(&self) -> Access {
        Access::Read { temp_dir: self.context.temp_dir.clone() }
    }

    /// From now on, a call that hangs at or below `directory` is named.
    pub fn watch(&self, directory: &Path) -> Option<Arc<Watched>> {
        let is_in = |it: &Arc<Watched>| it.is_member() && directory.starts_with(it.path());
        // An object store has its own time-outs, and `patience` sees to members.
        (!blockio::is_object(directory) && !Watched::all(&self.disk).iter().any(is_in))
            .then(|| Watched::at(&self.disk, directory))
    }

    /// Ends the process, and frees its leases, since a stuck thread keeps the operation from
    /// returning. In another program's process it does nothing.
    pub fn abandon(&self, error: Error) {
        if let Some(host) = &self.context.host {
            end_leases(&self.disk);
            host.abandon(error)
        }
    }

    /// Reports the progress that `work` counts, for as long as it runs.
    pub fn track<T, E>(&self, work: impl FnOnce(&ProgressCounter) -> Result<T, E>) -> Result<T, E> {
        let (counter, began, mut waited) =
            (ProgressCounter::default(), Instant::now(), Duration::ZERO);
        let Some(interval) = self.context.progress_interval else { return work(&counter) };
        let interval = interval.max(Duration::from_millis(1));
        let (running, ended) = crossbeam_channel::bounded::<()>(0);
        let value = std::thread::scope(|scope| {
            // The work matters more than its progress.
            let _ = threads::spawn_scoped(scope, || {
                while ended.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                    self.emit(counter.read(began.elapsed(), &mut waited, false));
                }
            });
            let _running = running;
            work(&counter)
        })?;
        self.emit(counter.read(began.elapsed(), &mut waited, true));
        Ok(value)
    }

    pub fn emit(&self, event: Event) {
        self.context.emit(event);
    }

    /// For the watchdog's thread. The listener may block, and must not do so inside the runtime.
    pub fn emit_aside(&self, event: Event) {
        let own = self.clone();
        let _ = threads::spawn(move || own.emit(event));
    }

    pub fn step(&self, text: impl Into<String>) {
        self.emit(Event::Step(text.into()));
    }

    pub fn phase(&self, text: &'static str) {
        self.emit(Event::Phase(text));
    }

    pub fn notice(&self, message: Message) {
        self.emit(Event::Notice(message));
    }

    pub fn warn(&self, code: WarningCode, message: Message) {
        self.emit(Event::Warning(Warning::harmless(code, message)));
    }

    /// A warning that needs a person.
    pub fn alarm(&self, code: WarningCode, message: Message) {
        self.emit(Event::Warning(Warning::new(code, message)));
    }

    pub fn tell_all(&self, warnings: &[Warning]) {
        warnings.iter().for_each(|warning| self.emit(Event::Warning(warning.clone())));
    }
}
