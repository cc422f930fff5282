//! pbackup: fast, parallel physical backups for PostgreSQL.
//!
//! The command line is the interface; this library exists so that tests and benchmarks can run it
//! in their own process. Inside, each command is a choice of the two ends of one pipeline:
//!
//! - `source` reads a running or remote server, a stopped cluster or an ordinary directory.
//! - `rebuild` reads a chain of backups, and `damage` lists what is lost of one.
//! - `pipeline` cuts each `Job` into pieces, and has workers read, checksum and pack them.
//! - `output` opens the sink that takes them, and `bottleneck` says which part was the slowest.
//! - `repo` finds backups in a repository, `spool` keeps WAL ready, and `session` talks to a server.
//! - `commands` join these, and never use each other. Each gets a `Context`, and returns a `Report`.
//! - `signals` and `watchdog` stop a command from outside; `patience` gives up a member that hangs.
//! - `args` and `ui` are the edge that faces the user.

mod args;
mod bottleneck;
mod commands;
mod context;
mod damage;
mod output;
mod patience;
mod pipeline;
mod rebuild;
mod repo;
mod session;
mod signals;
mod source;
mod spool;
mod ui;
mod watchdog;

use std::ffi::OsString;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::Arc;

use blockio::Disk;
use blockio::internal::limits::{self, Allocator, Lifetime};
use blockio::internal::threads::Lookups;
use nix::sys::stat::{Mode, umask};
use store::Keys;

use crate::args::{Arguments, Command, Usage};
use crate::context::Context;
use crate::ui::{Console, Screens, Status};

/// Runs the program as a process: with its arguments, its streams and its signals.
pub fn main() -> ExitCode {
    // Files are created with exact modes, of which 0750 is the widest.
    umask(Mode::from_bits_truncate(0o027));
    let streams = Streams { out: &mut io::stdout(), log: Box::new(io::stderr()), is_process: true };
    let words = std::env::args_os().collect();
    ExitCode::from(patience::as_process(|| execute(words, Disk::default(), streams) as u8))
}

/// Runs one command line, without the program's name, and returns its exit status.
/// It is not a stable interface.
#[doc(hidden)]
pub fn run(
    arguments: impl IntoIterator<Item = impl Into<OsString>>,
    disk: Disk,
    out: &mut dyn Write,
    log: Box<dyn Write + Send>,
) -> u8 {
    let arguments = ["pbackup".into()].into_iter().chain(arguments.into_iter().map(Into::into));
    execute(arguments.collect(), disk, Streams { out, log, is_process: false }) as u8
}

struct Streams<'a> {
    out: &'a mut dyn Write,
    log: Box<dyn Write + Send>,
    is_process: bool,
}

fn execute(words: Vec<OsString>, disk: Disk, streams: Streams<'_>) -> Status {
    // Even a misspelt restore_command must not look like the end of the archive.
    let names_wal_get =
        words.iter().skip(1).find(|word| !word.as_encoded_bytes().starts_with(b"-"));
    let is_restore_command = names_wal_get.is_some_and(|word| word == "wal-get")
        || words.iter().any(|word| commands::is_recovery_path(word.as_ref()));
    if !is_restore_command {
        return interpret(&words, disk, streams, Status::Failed);
    }
    let work = AssertUnwindSafe(|| interpret(&words, disk, streams, Status::StopsRecovery));
    match catch_unwind(work) {
        Ok(Status::WrongUsage | Status::NeedsAPerson) | Err(_) => Status::StopsRecovery,
        Ok(status) => status,
    }
}

/// `failed` is the status of an error.
fn interpret(words: &[OsString], disk: Disk, streams: Streams<'_>, failed: Status) -> Status {
    let Streams { out, mut log, is_process } = streams;
    let screens = if is_process { Screens::detect() } else { Screens::default() };
    let arguments = match Arguments::read(words) {
        Ok(arguments) => arguments,
        Err(refusal) => return refusal.show(words, screens, out, &mut log),
    };
    let (command, is_brief) = (&arguments.command, arguments.command.is_run_by_server());
    if is_process {
        if is_brief {
            patience::answer_in_any_case();
        }
        Allocator::exit_with(failed as u8);
        limits::prepare(if is_brief { Lifetime::Brief } else { Lifetime::Long });
    }
    let console = Arc::new(Console::new(log, arguments.reporting.clone(), screens));
    let disk = if command.spares_cache() { disk.sparing_cache() } else { disk };
    let lookups = if matches!(command, Command::Take(_)) { Lookups::Some } else { Lookups::None };
    let started = Context::new(disk, Arc::clone(&console), lookups).and_then(|context| {
        let driver = (!is_brief).then(|| context.drive()).transpose()?;
        Ok((context, driver))
    });
    let (mut context, driver) = match started {
        Ok(started) => started,
        Err(error) => return console.conclude(Err((failed, error.to_string())), out),
    };
    if is_process && !is_brief {
        signals::watch(&context, command.when_interrupted());
        watchdog::start(&context);
    }
    let loaded = Keys::load(&context.disk, &arguments.identity).map(|keys| context.keys = keys);
    let outcome = loaded.map_err(Into::into).and_then(|()| commands::run(command, &context));
    let outcome = outcome.map_err(|error| {
        if error.is::<Usage>() {
            return (Status::WrongUsage, error.to_string());
        }
        // Another thread may have failed first, and this error only followed from that.
        context.stop.raise(error);
        let cause = context.stop.take_cause().expect("it was just raised");
        let causes =
            std::iter::successors(Some(&*cause as &dyn std::error::Error), |cause| cause.source());
        (failed, name_limit(causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")))
    });
    drop(driver);
    context.console.conclude(outcome, out)
}

/// libzstd has its own allocator, and only these words for a failure of that.
fn name_limit(message: String) -> String {
    match message.contains("Allocation error : not enough") || message.ends_with(": out of memory")
    {
        true => limits::out_of_memory().to_string(),
        false => message,
    }
}
