//! pbackup: fast, parallel physical backups for PostgreSQL.
//!
//! The command line is the interface; this library exists so that tests and benchmarks can run it
//! in their own process. Inside, each command is a choice of the two ends of one pipeline:
//!
//! - `source` reads a running server, a stopped cluster or an ordinary directory. A chain of
//!   backups comes from the `store` crate.
//! - `pipeline` cuts files into pieces, and has workers read, checksum and pack them.
//! - `output` opens the sink that takes them.
//! - `commands` join the three; `args` and `ui` are the edge that faces the user.

mod args;
mod bottleneck;
mod commands;
mod context;
mod output;
mod pipeline;
mod signals;
mod source;
mod ui;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use blockio::Disk;
use nix::sys::stat::{Mode, umask};

use crate::args::{Arguments, Command, Usage};
use crate::context::Context;
use crate::ui::{Console, Status};

/// Runs the program as a process: with its arguments, its streams and its signals.
pub fn main() -> ExitCode {
    // Files are created with exact modes, of which 0750 is the widest.
    umask(Mode::from_bits_truncate(0o027));
    let streams = Streams { out: &mut io::stdout(), log: Box::new(io::stderr()), is_process: true };
    ExitCode::from(execute(std::env::args_os().collect(), Disk::default(), streams) as u8)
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
    let Streams { out, mut log, is_process } = streams;
    let arguments = match Arguments::read(&words) {
        Ok(arguments) => arguments,
        Err(refusal) => return refusal.show(&words, out, &mut log),
    };
    let console = Console::new(log, arguments.reporting, is_process && io::stderr().is_terminal());
    // A backup runs beside the database, whose page cache it must leave alone.
    let disk =
        if matches!(arguments.command, Command::Take(_)) { disk.considerate() } else { disk };
    let context = match Context::new(disk, console) {
        Ok(context) => context,
        Err(error) => {
            eprintln!("pbackup: error: could not start: {error}");
            return Status::Failed;
        }
    };
    if is_process {
        signals::watch(&context);
    }
    let outcome = commands::run(&arguments.command, &context).map_err(|error| {
        if error.is::<Usage>() {
            return (Status::WrongUsage, error.to_string());
        }
        // Another thread may have failed first, and this error only followed from that.
        context.stop.raise(error);
        let cause = context.stop.take_cause().expect("it was just raised");
        let causes =
            std::iter::successors(Some(&*cause as &dyn std::error::Error), |cause| cause.source());
        (Status::Failed, causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    });
    context.console.conclude(outcome, out)
}
