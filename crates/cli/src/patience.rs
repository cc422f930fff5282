//! Members that hang: naming them, giving them up, and ending although a thread is stuck.
//!
//! Work that can be done twice runs on a thread of its own, and starts again without a member that
//! hangs or has become read-only: opening a repository, `wal-push` and `wal-get`. Other work can
//! only fail.

mod notes;
mod stopwatch;

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use blockio::internal::{Attempt, Detached, Watched, end_leases, forget_members, hang_up, threads};
use blockio::{Disk, Stop};
use crossbeam_channel::{RecvTimeoutError, bounded};
use parking_lot::Mutex;
use store::Keys;
use store::repository::{Repository, RepositoryError};

use self::notes::Notes;
pub use self::stopwatch::named_after;
use self::stopwatch::{Stopwatch, TICK};
use crate::context::Context;
use crate::ui::{Console, Status};

/// A command that has run for hours waits out the restart of a file server.
const LATE_PATIENCE_MAX: Duration = Duration::from_secs(300);
/// For a command to fail by itself, if the stuck thread is not one that it waits for.
const GRACE: Duration = Duration::from_secs(5);

static IS_PROCESS: AtomicBool = AtomicBool::new(false);
static DETACHED: Mutex<Option<Detached>> = Mutex::new(None);
static HAS_STUCK_THREAD: AtomicBool = AtomicBool::new(false);

/// What an attempt works with. It owns them, since it may outlive the command.
pub struct Tools {
    pub disk: Disk,
    pub stop: Stop,
    pub keys: Keys,
    pub console: Arc<Console>,
}

/// Runs the program.
pub fn as_process(program: impl FnOnce() -> u8) -> u8 {
    IS_PROCESS.store(true, Ordering::Relaxed);
    let status = program();
    match DETACHED.lock().take().filter(|_| HAS_STUCK_THREAD.load(Ordering::Relaxed)) {
        Some(detached) => detached.exit(status),
        None => status,
    }
}

/// For a command whose status a server waits for. No thread may have been started yet.
pub fn answer_in_any_case() {
    *DETACHED.lock() = Detached::begin();
}

/// Runs `work`, and again each time that a member was given up, which is then absent.
pub fn persevere<T: Send + 'static>(
    context: &Context,
    work: impl Fn(&Tools) -> Result<T> + Send + Sync + 'static,
) -> Result<T> {
    attempts(context, &Arc::new(work), &drop)
}

/// The same for a command that a server runs for each file. It must not wait anew each time.
pub fn persevere_for_server<T: Send + 'static>(
    context: &Context,
    work: impl Fn(&Tools) -> Result<T> + Send + Sync + 'static,
) -> Result<T> {
    let work = Arc::new(work);
    if !IS_PROCESS.load(Ordering::Relaxed) {
        return attempts(context, &work, &drop);
    }
    loop {
        let notes = Notes::recall(&context.disk);
        let result = attempts(context, &work, &|member| notes.add(&member));
        // A member that has come back slow must not fail a command that needs it.
        if !notes.review(result.is_ok()) {
            return result;
        }
        forget_members(&context.disk);
    }
}

fn attempts<T: Send + 'static>(
    context: &Context,
    work: &Arc<impl Fn(&Tools) -> Result<T> + Send + Sync + 'static>,
    on_hang: &dyn Fn(Arc<Watched>),
) -> Result<T> {
    let (mut stopwatch, mut litter) = (Stopwatch::new(&context.console)?, Vec::<PathBuf>::new());
    let tools = |disk: &Disk| Tools {
        disk: disk.clone(),
        stop: context.stop.clone(),
        keys: context.keys.clone(),
        console: Arc::clone(&context.console),
    };
    'attempts: loop {
        let (attempt, (sender, answer)) = (Attempt::new(&context.disk), bounded(1));
        let (own, task, left) = (tools(attempt.disk()), Arc::clone(work), litter.clone());
        let Ok(thread) = threads::spawn(move || {
            left.iter().for_each(|path| _ = own.disk.remove_file(path));
            _ = sender.send(task(&own));
        }) else {
            return work(&tools(&context.disk));
        };
        let hung = loop {
            match answer.recv_timeout(TICK) {
                Ok(Err(error)) if finds_unwritable(&error, &context.disk) => continue 'attempts,
                Ok(result) => return result,
                Err(RecvTimeoutError::Disconnected) => {
                    std::panic::resume_unwind(thread.join().expect_err("it gave no answer"))
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            let hung = stopwatch.tick(&Watched::all(&context.disk), Duration::ZERO);
            if hung.is_some() || context.stop.check().is_err() && stopwatch.has_named() {
                break hung;
            }
        };
        HAS_STUCK_THREAD.store(true, Ordering::Relaxed);
        litter.extend(attempt.abandon());
        context.stop.check()?;
        hung.into_iter().for_each(on_hang);
    }
}

/// Whether `error` shows one more member that takes no writes. A failing disk is commonly made
/// read-only. One failed write may not be repeated, so that counts only for a suspect.
fn finds_unwritable(error: &anyhow::Error, disk: &Disk) -> bool {
    let stored = error.downcast_ref().or_else(|| match error.downcast_ref()? {
        engine::internal::Error::Store(error) => Some(error),
        _ => None,
    });
    let Some(store::Error::Io(cause)) = stored else { return false };
    let Some(member) = Watched::member_around(disk, cause.path()) else { return false };
    let why = match cause.kind() {
        ErrorKind::ReadOnlyFilesystem => Some("it is read-only"),
        _ => (cause.is_failed_write() && member.is_suspect()).then_some("a write to it has failed"),
    };
    why.is_some_and(|why| member.note_write_fault(why))
}

/// From now on the command fails if a member hangs.
pub fn keep_watch(repository: &Repository, context: &Context) -> Result<()> {
    let (disk, stop, console) =
        (context.disk.clone(), context.stop.clone(), Arc::clone(&context.console));
    let members: Vec<_> = repository.present().map(|path| Watched::at(&disk, path)).collect();
    members.iter().for_each(|member| member.acquit());
    let (mut stopwatch, list) = (Stopwatch::new(&console)?, Arc::clone(&context.watchlist));
    context.runtime.spawn(async move {
        let began = Instant::now();
        let hung = loop {
            tokio::time::sleep(TICK).await;
            let earned = began.elapsed().saturating_sub(stopwatch.longest()).min(LATE_PATIENCE_MAX);
            if let Some(hung) = stopwatch.tick(&members, earned) {
                break hung;
            }
        };
        let (member, why) = (hung.path().to_owned(), hung.verdict().unwrap_or_default().into());
        let message = RepositoryError::Absent { member, why }.to_string();
        stop.raise(message.clone());
        tokio::time::sleep(GRACE).await;
        if IS_PROCESS.load(Ordering::Relaxed) && !hung.pending().is_empty() {
            let left = list.outputs().into_iter().map(|it| format!(". {it:?} is left incomplete"));
            fail_now(message + &left.collect::<String>(), &disk, &console);
        }
    });
    Ok(())
}

/// Ends a command that has a stuck thread, and frees its leases and the server's slot.
pub fn fail_now(message: String, disk: &Disk, console: &Console) -> ! {
    end_leases(disk);
    let status = console.conclude(Err((Status::Failed, message)), &mut std::io::stdout());
    hang_up();
    std::process::exit(status as i32)
}
