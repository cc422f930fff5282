//! What the working threads cannot notice themselves: a call that hangs, and memory that runs out.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use blockio::internal::{CallId, Pending, Watched, limits};
use blockio::{Disk, Stop};
use parking_lot::Mutex;

use crate::context::Context;
use crate::patience::{fail_now, named_after};
use crate::ui::{Console, units};

const INTERVAL: Duration = Duration::from_millis(50);
const NAMED_AGAIN_AFTER: Duration = Duration::from_secs(60);
/// What the clean-up gets after a signal, before it is said why the command has not ended.
const PROMPT: Duration = Duration::from_secs(1);
/// After a signal, a call that has taken this long is not waited for.
const AFTER_SIGNAL: Duration = Duration::from_secs(5);
/// After a failure, nobody is waiting at a terminal, so a slow disk gets longer to be cleaned up.
const AFTER_FAILURE: Duration = Duration::from_secs(60);

/// What the watchdog is told.
#[derive(Default)]
pub struct Watchlist {
    outputs: Mutex<Vec<Arc<Watched>>>,
    is_interrupted: AtomicBool,
}

impl Watchlist {
    /// From now on, a call that hangs at or below `output` is named.
    pub fn add(&self, output: &Path, disk: &Disk) {
        let is_in = |it: &Arc<Watched>| it.is_member() && output.starts_with(it.path());
        // An object store has its own time-outs, and `patience` sees to members.
        if !blockio::is_object(output) && !Watched::all(disk).iter().any(is_in) {
            self.outputs.lock().push(Watched::at(disk, output));
        }
    }

    /// Those outside a repository.
    pub fn outputs(&self) -> Vec<PathBuf> {
        self.outputs.lock().iter().map(|output| output.path().to_owned()).collect()
    }

    /// Notes a signal, and says whether it is the first.
    pub fn interrupt(&self) -> bool {
        !self.is_interrupted.swap(true, Ordering::SeqCst)
    }
}

struct Watchdog {
    disk: Disk,
    stop: Stop,
    console: Arc<Console>,
    list: Arc<Watchlist>,
    /// When each call that is pending was first seen.
    seen: BTreeMap<CallId, Instant>,
    named: BTreeMap<PathBuf, Instant>,
    stopped: Option<Instant>,
    has_answered: bool,
}

/// The call that a directory has left unanswered for longest.
struct Stall {
    directory: Arc<Watched>,
    call: Pending,
    duration: Duration,
}

pub fn start(context: &Context) {
    let mut watchdog = Watchdog {
        disk: context.disk.clone(),
        stop: context.stop.clone(),
        console: Arc::clone(&context.console),
        list: Arc::clone(&context.watchlist),
        seen: BTreeMap::new(),
        named: BTreeMap::new(),
        stopped: None,
        has_answered: false,
    };
    context.runtime.spawn(async move {
        loop {
            tokio::time::sleep(INTERVAL).await;
            watchdog.look();
        }
    });
}

impl Watchdog {
    fn look(&mut self) {
        if let Err(error) = limits::require_headroom() {
            self.stop.raise(error);
        }
        let stalls = self.stalls();
        stalls.iter().for_each(|stall| self.name(stall));
        if self.stop.check().is_ok() {
            return;
        }
        let stopping = self.stopped.get_or_insert_with(Instant::now).elapsed();
        let is_interrupted = self.list.is_interrupted.load(Ordering::SeqCst);
        let patience = if is_interrupted { AFTER_SIGNAL } else { AFTER_FAILURE };
        match stalls.iter().find(|stall| stall.duration >= patience) {
            _ if stopping < PROMPT => {}
            Some(stall) => self.give_up(stall),
            None if is_interrupted && !std::mem::replace(&mut self.has_answered, true) => {
                self.console.line("stopping, and cleaning up; a second signal ends pbackup at once")
            }
            None => {}
        }
    }

    fn stalls(&mut self) -> Vec<Stall> {
        let (before, mut stalls) = (std::mem::take(&mut self.seen), Vec::new());
        for directory in Watched::all(&self.disk).into_iter().filter(|it| it.verdict().is_none()) {
            if let Some((id, call)) = directory.pending().pop_first() {
                let since = before.get(&id).copied().unwrap_or_else(Instant::now);
                self.seen.insert(id, since);
                stalls.push(Stall { directory, call, duration: since.elapsed() });
            }
        }
        stalls
    }

    /// Even with `--quiet`, since nothing else would tell why the command does not end.
    fn name(&mut self, stall: &Stall) {
        let path = stall.directory.path();
        if stall.duration >= named_after(&stall.call)
            && self.list.outputs.lock().iter().any(|output| output.path() == path)
            && self.named.get(path).is_none_or(|when| when.elapsed() >= NAMED_AGAIN_AFTER)
        {
            self.named.insert(path.to_owned(), Instant::now());
            self.console.line(&format!("notice: {}; still waiting", stall.describe()));
        }
    }

    /// The thread that hangs cannot be ended, and the clean-up would wait for it.
    fn give_up(&self, stall: &Stall) -> ! {
        let cause = self.stop.take_cause().map_or("stopped".into(), |cause| cause.to_string());
        // What follows is advice that counts on the clean-up.
        let cause = cause.split(';').next().unwrap_or_default();
        let message =
            format!("{cause}; {}, so what was written could not be cleaned up", stall.describe());
        fail_now(message, &self.disk, &self.console)
    }
}

impl Stall {
    fn describe(&self) -> String {
        let (Pending { operation, path, .. }, directory) = (&self.call, self.directory.path());
        let duration = units::duration(self.duration.as_secs_f64());
        format!("{directory:?} has not answered for {duration} (a call to {operation} {path:?})")
    }
}
