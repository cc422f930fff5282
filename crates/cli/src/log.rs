//! The log of a run: a line for each of the engine's `tracing` events.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use engine::{Message, Warning, WarningCode, message};
use jiff::Timestamp;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::args::Arguments;
use crate::ui::{Console, printable};

const HIDDEN: &str = "***";

struct Log {
    /// Absent for stderr.
    file: Option<File>,
    console: Arc<Console>,
    /// A server takes any status but 0 for a failure, and a log is not worth that.
    is_for_server: bool,
    has_failed: AtomicBool,
}

/// Does nothing unless the command line asks for a log.
pub fn start(arguments: &Arguments, words: &[OsString], console: &Arc<Console>) {
    let (path, level) = (&arguments.reporting.log_file, arguments.reporting.log_level);
    let Some(level) = level.or(path.as_ref().map(|_| Level::INFO)) else { return };
    let mut log = Log {
        file: None,
        console: Arc::clone(console),
        is_for_server: arguments.command.is_run_by_server(),
        has_failed: false.into(),
    };
    if let Some(path) = path {
        match File::options().append(true).create(true).mode(0o600).open(path) {
            Ok(file) => log.file = Some(file),
            Err(why) => return log.warn(&why),
        }
    }
    // Only our own crates: those that speak HTTP would show what signs a request.
    let log = log.with_filter(Targets::new().with_target("pbackup", level));
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(log));
    let words: Vec<_> = words.iter().skip(1).map(|word| without_secrets(word)).collect();
    let directory = std::env::current_dir().unwrap_or_default();
    tracing::info!("pbackup {} runs in {directory:?}: {words:?}", env!("CARGO_PKG_VERSION"));
}

impl Log {
    fn warn(&self, why: &io::Error) {
        let make = if self.is_for_server { Warning::harmless } else { Warning::new };
        let message = message!(
            "could not write to the --log-file: {why}\ndetail: The command goes on without it."
        );
        self.console.tell(make(WarningCode::NotLogged, message));
    }
}

impl<S: Subscriber> Layer<S> for Log {
    /// One write for each line, so that runs can share a file.
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| text += &format!("{value:?}"));
        let text = printable(&Message::of(text).one_line()).replace('\n', "\\n");
        let (now, process, level) =
            (Timestamp::now(), std::process::id(), event.metadata().level());
        let line = format!("{now:.3} [{process}] {level:5} {text}\n");
        let Some(mut file) = self.file.as_ref() else {
            return self.console.write(&line);
        };
        if let Err(why) = file.write_all(line.as_bytes())
            && !self.has_failed.swap(true, Ordering::Relaxed)
        {
            self.warn(&why);
        }
    }
}

/// Cuts a word where a secret could begin, whatever flag it was given to: in a setting or a
/// connection string after the first name, in a URI after the scheme, and in a key after its kind.
fn without_secrets(word: &OsStr) -> String {
    let word = word.to_string_lossy();
    let start = if word.starts_with("--") { word.find('=').map_or(0, |at| at + 1) } else { 0 };
    let value = &word[start..];
    let is_bucket = value.starts_with("s3://") && !value.contains(['@', '?']);
    // A name, unlike the first half of -T OLD=NEW or of -Z zstd:level=1.
    let is_name = |at: &usize| !value[..*at].contains(['/', ':']);
    let cuts = [
        value.find('=').filter(is_name).map(|at| at + "=".len()),
        value.find("://").filter(|_| !is_bucket).map(|at| at + "://".len()),
        value.to_ascii_uppercase().find("AGE-SECRET-KEY-").map(|at| at + "AGE-SECRET-KEY-".len()),
    ];
    match cuts.into_iter().flatten().min() {
        Some(cut) => format!("{}{HIDDEN}", &word[..start + cut]),
        None => word.into(),
    }
}
