//! pbackup: fast, parallel physical backups for PostgreSQL.
//!
//! The command line is the interface. To use pbackup from Rust, see the crate `pbackup-engine`;
//! this library exists so that tests can run the program in their own process. It decides nothing:
//!
//! - `args` reads the command line, and the configuration that it asks for.
//! - Each of `commands` turns its arguments into the engine's options, and the result into a `Report`.
//! - `ui` shows the engine's events and that report, and picks the exit status. `log` keeps a log.
//! - `process` has what only a program may do: signals, the terminal, and ending although stuck.

mod args;
mod commands;
mod log;
mod process;
mod ui;

use std::ffi::OsString;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use engine::internal::Disk;
use engine::internal::wal_get::is_recovery_path;
use engine::{Context, ErrorKind, Result};
use nix::sys::stat::{Mode, umask};

use crate::args::Arguments;
use crate::process::Process;
use crate::ui::{Console, Screens, Status};

/// Runs the program as a process: with its arguments, its streams and its signals.
pub fn main() -> ExitCode {
    // Files are created with exact modes, of which 0750 is the widest.
    umask(Mode::from_bits_truncate(0o027));
    let streams = Streams { out: &mut io::stdout(), log: Box::new(io::stderr()), is_process: true };
    let words = std::env::args_os().collect();
    ExitCode::from(process::finish(execute(words, Disk::default(), streams)))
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
    execute(arguments.collect(), disk, Streams { out, log, is_process: false }).code()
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
        || words.iter().any(|word| is_recovery_path(word.as_ref()));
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
        Err(rejection) => {
            if rejection.0.use_stderr() {
                log::start_for_rejection(words);
            }
            return ui::show_rejection(&rejection, words, screens, out, &mut log);
        }
    };
    let console = Arc::new(Console::new(log, arguments.reporting.clone(), screens));
    let process =
        is_process.then(|| Arc::new(Process::take_over(&arguments.command, failed, &console)));
    log::start(&arguments, words, &console);
    let outcome = context(&arguments, &console).and_then(|mut context| {
        (context.disk, context.host) = (Some(disk), process.clone().map(|it| it as _));
        // For its log.
        if matches!(arguments.command, args::Command::Mount(_)) {
            context.progress_interval.get_or_insert(Duration::from_secs(1));
        }
        commands::run(&arguments, &context, |report, log| {
            process::go_to_background(console.announce(report, log, out), &console)
        })
    });
    process.iter().for_each(|process| process.release_signals());
    // A log that fails has to warn before the exit status is chosen.
    log::settle();
    let outcome = outcome.map_err(|error| {
        let status = if error.kind() == ErrorKind::Usage { Status::WrongUsage } else { failed };
        (status, error.message().clone())
    });
    console.conclude(outcome, out)
}

fn context(arguments: &Arguments, console: &Arc<Console>) -> Result<Context> {
    let own = Arc::clone(console);
    let mut context = Context::new(move |event| own.show(event));
    arguments.apply(&mut context)?;
    // The server's PATH seldom has the place where cargo installs.
    context.program = std::env::current_exe().unwrap_or(context.program);
    context.member_timeout = args::member_timeout()?.unwrap_or(context.member_timeout);
    context.progress_interval = console.progress_interval();
    Ok(context)
}
