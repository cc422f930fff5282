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
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use blockio::Disk;
use blockio::internal::{GuardedAttempt, Watched, forget_members, threads};
use crossbeam_channel::{RecvTimeoutError, bounded};
use store::repository::{Repository, RepositoryError};

use self::notes::Notes;
pub use self::stopwatch::named_after;
use self::stopwatch::{Stopwatch, TICK};
use crate::{Error, Event, Result, Task};

/// A command that has run for hours waits out the restart of a file server.
const LATE_PATIENCE_MAX: Duration = Duration::from_secs(300);
/// For a command to fail by itself, if the stuck thread is not one that it waits for.
const GRACE: Duration = Duration::from_secs(5);

/// Runs `work`, and again each time that a member was given up, which is then absent.
pub fn persevere<T: Send + 'static>(
    task: &Task,
    work: impl Fn(&Task) -> Result<T> + Send + Sync + 'static,
) -> Result<T> {
    attempts(task, &Arc::new(work), &drop)
}

/// The same for a command that a server runs for each file. It must not wait anew each time.
pub fn persevere_for_server<T: Send + 'static>(
    task: &Task,
    work: impl Fn(&Task) -> Result<T> + Send + Sync + 'static,
) -> Result<T> {
    let work = Arc::new(work);
    if task.context.host.is_none() {
        return attempts(task, &work, &drop);
    }
    loop {
        let notes = Notes::recall(&task.disk);
        let result = attempts(task, &work, &|member| notes.add(&member));
        // A member that has come back slow must not fail a command that needs it.
        if !notes.review(result.is_ok()) {
            return result;
        }
        forget_members(&task.disk);
    }
}

fn attempts<T: Send + 'static>(
    task: &Task,
    work: &Arc<impl Fn(&Task) -> Result<T> + Send + Sync + 'static>,
    on_hang: &dyn Fn(Arc<Watched>),
) -> Result<T> {
    let (mut stopwatch, mut litter) =
        (Stopwatch::new(task.context.member_timeout), Vec::<PathBuf>::new());
    'attempts: loop {
        let (attempt, (sender, answer)) = (GuardedAttempt::new(&task.disk), bounded(1));
        // It owns what it works with, since it may outlive the operation.
        let own = Task { disk: attempt.disk().clone(), ..task.clone() };
        let (own_work, left) = (Arc::clone(work), litter.clone());
        let Ok(thread) = threads::spawn(move || {
            left.iter().for_each(|path| _ = own.disk.remove_file(path));
            _ = sender.send(own_work(&own));
        }) else {
            return work(task);
        };
        let hung = loop {
            match answer.recv_timeout(TICK) {
                Ok(Err(error)) if finds_unwritable(&error, &task.disk) => continue 'attempts,
                Ok(result) => return result,
                Err(RecvTimeoutError::Disconnected) => {
                    std::panic::resume_unwind(thread.join().expect_err("it gave no answer"))
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            let hung =
                stopwatch.tick(&Watched::all(&task.disk), Duration::ZERO, &|it| task.notice(it));
            if hung.is_some() || task.stop.check().is_err() && stopwatch.has_named() {
                break hung;
            }
        };
        task.context.host.iter().for_each(|host| host.note_stuck_thread());
        litter.extend(attempt.abandon());
        task.stop.check()?;
        hung.into_iter().for_each(on_hang);
    }
}

/// Whether `error` shows one more member that takes no writes. A failing disk is commonly made
/// read-only. One failed write may not be repeated, so that counts only for a suspect.
fn finds_unwritable(error: &Error, disk: &Disk) -> bool {
    let Some(store::Error::Io(cause)) = error.cause() else { return false };
    let Some(member) = Watched::member_around(disk, cause.path()) else { return false };
    let why = match cause.kind() {
        ErrorKind::ReadOnlyFilesystem => Some("it is read-only"),
        ErrorKind::TimedOut if blockio::is_object(cause.path()) => Some("it has stopped answering"),
        _ => (cause.is_failed_write() && member.is_suspect()).then_some("a write to it has failed"),
    };
    why.is_some_and(|why| member.note_write_fault(why))
}

/// From now on the command fails if a member hangs.
pub fn keep_watch(repository: &Repository, task: &Task) {
    keep_watch_within(repository, LATE_PATIENCE_MAX, task);
}

/// The same, with a limit on the time that it adds for having run for long.
pub fn keep_watch_within(repository: &Repository, late_patience: Duration, task: &Task) {
    let mut members: Vec<_> =
        repository.present().map(|path| Watched::at(&task.disk, path)).collect();
    members.iter().for_each(|member| member.acquit());
    // A store on another host has its own patience.
    members.retain(|member| !blockio::is_object(member.path()));
    let (mut stopwatch, own) = (Stopwatch::new(task.context.member_timeout), task.clone());
    task.runtime.spawn(async move {
        let began = Instant::now();
        let hung = loop {
            tokio::time::sleep(TICK).await;
            if own.endurance.outlasts_members.load(Ordering::Relaxed) {
                return;
            }
            let earned = began.elapsed().saturating_sub(stopwatch.longest()).min(late_patience);
            let notice = |message| own.emit_aside(Event::Notice(message));
            if let Some(hung) = stopwatch.tick(&members, earned, &notice) {
                break hung;
            }
        };
        let (member, why) = (hung.path().to_owned(), hung.verdict().unwrap_or_default().into());
        let absence = RepositoryError::Absent { member, why };
        own.stop.raise(error!(Io, "{absence}"));
        tokio::time::sleep(GRACE).await;
        if !hung.pending().is_empty() {
            let outputs = own.outputs.lock().clone();
            let left =
                outputs.iter().map(|it| format!("\ndetail: {:?} is left incomplete.", it.path()));
            own.abandon(error!(Io, "{absence}{}", left.collect::<String>()));
        }
    });
}
