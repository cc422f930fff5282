//! The log of a run: a line for each of the engine's `tracing` events.
//!
//! A thread of its own opens and writes the file, so that one on a mount that hangs stops nothing.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use engine::internal::RemoteAddress;
use engine::internal::threads;
use engine::{Message, Warning, WarningCode, message};
use jiff::Timestamp;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::args::Arguments;
use crate::ui::{Console, printable};

/// What a log gets where a server or a person is waiting.
pub const BRIEFLY: Duration = Duration::from_secs(1);
/// A disk that takes a backup may be slow to take a line.
const PATIENTLY: Duration = Duration::from_secs(30);
const QUEUED_MAX: usize = 1024;
const HIDDEN: &str = "***";

static LOG: OnceLock<Log> = OnceLock::new();

struct Log {
    /// Absent for stderr.
    path: Option<PathBuf>,
    /// Absent for a command line that is not run.
    console: Option<Arc<Console>>,
    /// A server takes any status but 0 for a failure, and a log is not worth that.
    is_for_server: bool,
    patience: Duration,
    queue: Sender<LogRequest>,
    has_failed: AtomicBool,
    is_stuck: AtomicBool,
}

enum LogRequest {
    Line(String),
    /// Dropped once all before it is written.
    Flush {
        _waiter: Sender<()>,
    },
}

/// Does nothing unless the command line asks for a log.
pub fn start(arguments: &Arguments, words: &[OsString], console: &Arc<Console>) {
    let (path, level) = (arguments.reporting.log_file.clone(), arguments.reporting.log_level);
    if let Some(level) = level.or(path.as_ref().map(|_| Level::INFO)) {
        begin(path, level, words, Some(Arc::clone(console)), arguments.command.is_run_by_server());
    }
}

/// A broken cron job must not look like one that never ran. A server logs the refusal itself.
pub fn start_for_rejection(words: &[OsString]) {
    if words.iter().any(|word| word == "wal-push" || word == "wal-get") {
        return;
    }
    let path = words.iter().enumerate().find_map(|(at, word)| {
        match word.as_bytes().strip_prefix(b"--log-file")? {
            [] => words.get(at + 1).map(OsString::as_os_str),
            rest => rest.strip_prefix(b"=").map(OsStr::from_bytes),
        }
    });
    if let Some(path) = path.filter(|path| !path.as_bytes().starts_with(b"-")) {
        begin(Some(path.into()), Level::INFO, words, None, false);
    }
}

fn begin(
    path: Option<PathBuf>,
    level: Level,
    words: &[OsString],
    console: Option<Arc<Console>>,
    is_for_server: bool,
) {
    let ((queue, requests), (has_failed, is_stuck)) = (bounded(QUEUED_MAX), Default::default());
    let patience = if is_for_server { BRIEFLY } else { PATIENTLY };
    let log = LOG.get_or_init(|| Log {
        path,
        console,
        is_for_server,
        patience,
        queue,
        has_failed,
        is_stuck,
    });
    if let Err(why) = threads::spawn(move || log.serve(&requests)) {
        return log.warn(&why);
    }
    // Only our own crates: those that speak HTTP would show what signs a request.
    let layer = log.with_filter(Targets::new().with_target("pbackup", level));
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer));
    let words: Vec<_> = words.iter().skip(1).map(|word| without_secrets(word)).collect();
    let directory = std::env::current_dir().unwrap_or_default();
    tracing::info!("pbackup {} runs in {directory:?}: {words:?}", env!("CARGO_PKG_VERSION"));
    // So that the file is opened before root becomes another user.
    if !flush(BRIEFLY) && is_for_server {
        log.give_up();
    }
}

/// Whether all lines so far were dealt with in this time.
pub fn flush(patience: Duration) -> bool {
    let (waiter, flushed) = bounded(0);
    LOG.get().is_none_or(|log| {
        !log.is_stuck.load(Ordering::Relaxed)
            && log.queue.send_timeout(LogRequest::Flush { _waiter: waiter }, patience).is_ok()
            && flushed.recv_timeout(patience) == Err(RecvTimeoutError::Disconnected)
    })
}

/// Waits for all lines so far, and tells whether it has had to give the log up.
pub fn settle() -> bool {
    LOG.get().filter(|log| !flush(log.patience)).inspect(|log| log.give_up()).is_some()
}

impl Log {
    /// One write for each line, so that runs can share a file.
    fn serve(&self, requests: &Receiver<LogRequest>) {
        // In a command line that is wrong, the name may be that of anything.
        let path = self.path.as_deref().filter(|path| self.console.is_some() || may_be_log(path));
        let file = path.map(|path| open(path).inspect_err(|why| self.warn(why)));
        for request in requests {
            let LogRequest::Line(line) = request else { continue };
            match &file {
                Some(Ok(file)) => {
                    _ = (&*file).write_all(line.as_bytes()).inspect_err(|why| self.warn(why))
                }
                Some(Err(_)) => {}
                None => self.console.iter().for_each(|console| console.write(&line)),
            }
        }
    }

    fn give_up(&self) {
        self.is_stuck.store(true, Ordering::Relaxed);
        self.warn(&"it does not answer");
    }

    fn warn(&self, why: &dyn fmt::Display) {
        if let Some((path, console)) = self.path.as_ref().zip(self.console.as_ref())
            && !self.has_failed.swap(true, Ordering::Relaxed)
        {
            let make = if self.is_for_server { Warning::harmless } else { Warning::new };
            let message = message!(
                "could not write to the log {path:?}: {why}\ndetail: The command goes on without it."
            );
            console.tell(make(WarningCode::NotLogged, message));
        }
    }
}

impl<S: Subscriber> Layer<S> for &'static Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| text += &format!("{value:?}"));
        let text = printable(&Message::of(text).one_line()).replace('\n', "\\n");
        let (now, process, level) =
            (Timestamp::now(), std::process::id(), event.metadata().level());
        let line = LogRequest::Line(format!("{now:.3} [{process}] {level:5} {text}\n"));
        if !self.is_stuck.load(Ordering::Relaxed)
            && self.queue.send_timeout(line, self.patience).is_err()
        {
            self.give_up();
        }
    }
}

/// Whether it is new or empty, or starts with a time as our lines do.
fn may_be_log(path: &Path) -> bool {
    let mut start = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(32).read_to_end(&mut start));
    let start = String::from_utf8_lossy(&start);
    path.metadata().map_or(true, |it| it.is_file() && it.len() == 0)
        || start.split_once(" [").is_some_and(|(time, _)| time.parse::<Timestamp>().is_ok())
}

/// A new file goes to those who can write its directory, so that one run as root does not lock them out.
fn open(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    let Ok(file) = options.append(true).mode(0o600).create_new(true).open(path) else {
        return options.create_new(false).create(true).open(path);
    };
    let directory = path.with_file_name(".").metadata()?;
    // Only root can.
    let _ = fchown(&file, Some(directory.uid()), Some(directory.gid()));
    // As in Debian's /var/log/postgresql.
    if directory.uid() == 0 && directory.mode() & 0o022 == 0o020 {
        file.set_permissions(Permissions::from_mode(0o660))?;
    }
    Ok(file)
}

/// Cuts a word where a secret could begin, whatever flag it was given to: in a setting or a
/// connection string after the first name, in a URI after the scheme, in settings for remote storage
/// after the address, and in a key after its kind.
fn without_secrets(word: &OsStr) -> String {
    let word = word.to_string_lossy();
    let start = if word.starts_with("--") { word.find('=').map_or(0, |at| at + 1) } else { 0 };
    let value = &word[start..];
    let address = value.split([',', '=']).next().unwrap_or_default();
    let is_address = !address.contains('?') && RemoteAddress::parse(address.as_ref()).is_ok();
    // A name, unlike the first half of -T OLD=NEW or of -Z zstd:level=1.
    let is_name = |at: &usize| !value[..*at].contains(['/', ':']);
    let cuts = [
        value.find('=').filter(is_name).map(|at| at + "=".len()),
        value.find("://").filter(|_| !is_address).map(|at| at + "://".len()),
        (is_address && address != value).then_some(address.len() + 1),
        value.to_ascii_uppercase().find("AGE-SECRET-KEY-").map(|at| at + "AGE-SECRET-KEY-".len()),
    ];
    match cuts.into_iter().flatten().min() {
        Some(cut) => format!("{}{HIDDEN}", &word[..start + cut]),
        None => word.into(),
    }
}
