//! One module for each operation. They use the rest of the engine, and never each other.

pub(crate) mod check;
pub(crate) mod combine;
#[doc(hidden)]
pub mod copy;
#[doc(hidden)]
pub mod drill;
pub(crate) mod expire;
#[doc(hidden)]
pub mod find;
#[doc(hidden)]
pub mod hold;
#[doc(hidden)]
pub mod info;
pub(crate) mod init;
pub(crate) mod list;
#[doc(hidden)]
pub mod mount;
#[doc(hidden)]
pub mod open;
#[doc(hidden)]
pub mod prefetch;
#[doc(hidden)]
pub mod probe;
#[doc(hidden)]
pub mod repair;
pub(crate) mod restore;
#[doc(hidden)]
pub mod setup;
pub(crate) mod take;
pub(crate) mod verify;
#[doc(hidden)]
pub mod wal_get;
#[doc(hidden)]
pub mod wal_push;
#[doc(hidden)]
pub mod wal_receive;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use blockio::Stop;
use blockio::internal::threads::{self, Lookups};
use blockio::internal::{RemoteOptions, limits};
use store::Keys;

use crate::{Context, Error, ErrorKind, Event, Message, Result, Task, watchdog};

const RESUME_HINT: &str = "The same command goes on from what was kept.";
const BEGIN_ANEW_HINT: &str =
    "What earlier runs wrote took room too, and was removed. The next run begins anew.";

/// How an operation differs from most.
#[derive(Clone, Copy, Default)]
struct Needs {
    /// It runs beside the database, whose page cache it must leave alone.
    spares_cache: bool,
    looks_up_hosts: bool,
    /// A server runs it for each file, so it does without a watchdog and its thread.
    is_brief: bool,
    leaves: Leftovers,
}

/// What a cancellation leaves of an operation's work.
#[derive(Clone, Copy, Default)]
enum Leftovers {
    #[default]
    FinishedSteps,
    Nothing,
    Resumable,
    ChangedDirectory,
}

impl Leftovers {
    fn explain(self, error: Error, task: &Task) -> Error {
        let cause = error.message();
        match self {
            Self::Resumable if matches!(error.kind(), ErrorKind::Io | ErrorKind::Server) => {
                let has_discarded = task.has_discarded.load(Ordering::Relaxed);
                let next = if has_discarded { BEGIN_ANEW_HINT } else { RESUME_HINT };
                let hint = cause.hint.iter().map(String::as_str).chain([next]);
                let hint = Some(hint.collect::<Vec<_>>().join(" "));
                Error::new(error.kind(), Message { hint, ..cause.clone() })
            }
            _ if error.kind() != ErrorKind::Cancelled => error,
            Self::FinishedSteps => error!(Cancelled, "{cause}\nhint: To finish, run it again."),
            Self::Nothing => error!(Cancelled, "{cause}\ndetail: So nothing was kept."),
            Self::Resumable => error!(Cancelled, "{cause}\nhint: {RESUME_HINT}"),
            Self::ChangedDirectory => error!(
                Cancelled,
                "{cause}\ndetail: The directory may be half changed, and then does not start.\nhint: Run the command again."
            ),
        }
    }
}

/// Runs `work` as a task of its own, and returns the first failure of any of its threads.
fn perform<T>(context: &Context, needs: Needs, work: impl FnOnce(&Task) -> Result<T>) -> Result<T> {
    context.cancellation().map_or(Ok(()), Err)?;
    if context.member_timeout.is_zero() {
        fail!(Usage, "the time-out for members cannot be zero");
    }
    let (began, stop) = (Instant::now(), Stop::default());
    let disk = context
        .disk
        .clone()
        .unwrap_or_default()
        .with_remotes(&stop, remote_options(context, needs));
    let lookups = if needs.looks_up_hosts { Lookups::Some } else { Lookups::None };
    let runtime = threads::runtime(0, lookups)?;
    let mut task = Task {
        context: context.clone(),
        disk: if needs.spares_cache { disk.sparing_cache() } else { disk },
        runtime: runtime.handle().clone(),
        keys: Keys::default(),
        outputs: Arc::default(),
        stop,
        began,
        endurance: Arc::default(),
        has_discarded: Arc::default(),
    };
    let _watchdog = (!needs.is_brief).then(|| watchdog::start(&task, runtime)).transpose()?;
    let loaded = Keys::load(&task.disk, &context.identity_files).map(|keys| task.keys = keys);
    tracing::debug!("{} jobs, within {} bytes of memory", task.jobs(), limits::memory_budget());
    let result = loaded.map_err(Error::from).and_then(|()| work(&task));
    for location in task.disk.missed_locations() {
        task.notice(message!("the settings for {location:?} were not used\nhint: If they were meant for this command, correct the address in --storage."));
    }
    result.map_err(|error| {
        if error.kind() == ErrorKind::Usage {
            return error;
        }
        // Another thread may have failed first, and this error only followed from that.
        task.stop.raise(context.cancellation().unwrap_or(error));
        let cause = Error::from_boxed(task.stop.take_cause().expect("it was just raised"));
        needs.leaves.explain(name_limit(cause), &task)
    })
}

fn remote_options(context: &Context, needs: Needs) -> RemoteOptions {
    let listener = Arc::clone(&context.on_event);
    let on_outage = move |text: String| {
        let (listener, message) = (Arc::clone(&listener), Message::of(text));
        tracing::warn!("{message}");
        // The listener may block.
        let _ = threads::spawn(move || listener(Event::Stalled(message)));
    };
    RemoteOptions {
        locations: context.storage.clone(),
        brief_patience: needs.is_brief.then_some(context.member_timeout),
        reuses_answers: true,
        on_outage: Some(Arc::new(on_outage)),
    }
}

/// libzstd has its own allocator, and only these words for a failure of that.
fn name_limit(error: Error) -> Error {
    let text = &error.message().text;
    match text.contains("Allocation error : not enough") || text.ends_with(": out of memory") {
        true => limits::out_of_memory().into(),
        false => error,
    }
}
