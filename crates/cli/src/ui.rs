//! All that the user sees. The result goes to stdout; progress and the log go to stderr.

mod progress;
pub mod summary;
pub mod units;

use std::io::Write;

use parking_lot::Mutex;
use serde_json::{Map, Value, json};

pub use self::progress::Progress;
use crate::args::Reporting;

/// The version of what `--json` prints. Keys are only ever added, so it has not had to change.
const JSON_VERSION: u32 = 1;
/// Beyond this many, warnings are only counted.
const WARNINGS_MAX: usize = 1000;

/// The exit status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Done = 0,
    Failed = 1,
    WrongUsage = 2,
    NeedsAPerson = 3,
    /// Any failure of `wal-get`. A server takes a status below this for the end of its archive.
    StopsRecovery = 126,
}

/// What a command has to say at its end.
#[derive(Default)]
pub struct Report {
    pub text: String,
    pub json: Map<String, Value>,
    /// The command ran to its end, and what it found is a failure.
    pub failure: Option<String>,
    /// The text is what was asked for, so `--quiet` keeps it.
    pub is_answer: bool,
    /// The failure is an everyday answer, which a server's log should not show as an error.
    pub is_routine: bool,
}

#[derive(Default)]
struct Warnings {
    texts: Vec<String>,
    unsaid: usize,
    needs_a_person: bool,
}

pub struct Console {
    log: Mutex<Box<dyn Write + Send>>,
    reporting: Reporting,
    is_terminal: bool,
    bar: Mutex<Option<indicatif::ProgressBar>>,
    warnings: Mutex<Warnings>,
}

impl Report {
    /// Adds the keys of `object`.
    pub fn extend(&mut self, object: Value) {
        if let Value::Object(keys) = object {
            self.json.extend(keys);
        }
    }
}

impl Console {
    pub fn new(log: Box<dyn Write + Send>, reporting: Reporting, is_terminal: bool) -> Self {
        let (bar, warnings) = Default::default();
        Self { log: Mutex::new(log), reporting, is_terminal, bar, warnings }
    }

    /// A log that cannot be written must not fail a backup.
    pub fn line(&self, text: &str) {
        let write = || {
            drop(self.log.lock().write_all(format!("pbackup: {}\n", printable(text)).as_bytes()))
        };
        match &*self.bar.lock() {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    /// A step of the work, for `--verbose`.
    pub fn step(&self, text: impl AsRef<str>) {
        if self.reporting.verbose {
            self.line(text.as_ref());
        }
    }

    pub fn notice(&self, text: impl AsRef<str>) {
        if !self.reporting.quiet {
            self.line(&format!("notice: {}", text.as_ref()));
        }
    }

    pub fn warn(&self, text: impl Into<String>) {
        let (text, mut warnings) = (text.into(), self.warnings.lock());
        if warnings.texts.len() >= WARNINGS_MAX {
            warnings.unsaid += 1;
        } else if !warnings.texts.contains(&text) {
            self.line(&format!("warning: {text}"));
            warnings.texts.push(text);
        }
    }

    /// A warning that needs a person, and so shows in the exit status.
    pub fn alarm(&self, text: impl Into<String>) {
        self.warn(text);
        self.warnings.lock().needs_a_person = true;
    }

    /// Makes `report` a failure if there are any. `place` follows their number in its message.
    pub fn list_problems(&self, problems: Vec<String>, place: &str, report: &mut Report) {
        problems.iter().for_each(|problem| self.line(&format!("problem: {problem}")));
        let count = units::count(problems.len() as u64, "problem");
        report.failure = (!problems.is_empty()).then(|| format!("found {count}{place}"));
        report.extend(json!({"problems": problems}));
    }

    /// Prints the result or the error.
    pub fn conclude(
        &self,
        outcome: Result<Report, (Status, String)>,
        out: &mut dyn Write,
    ) -> Status {
        let Warnings { mut texts, unsaid, needs_a_person } =
            std::mem::take(&mut *self.warnings.lock());
        if unsaid > 0 {
            texts.push(format!("{unsaid} more warnings were left out"));
            self.line(&format!("warning: {}", texts[texts.len() - 1]));
        }
        let (status, report) = match outcome {
            Ok(report) if report.failure.is_some() => (Status::Failed, report),
            Ok(report) if needs_a_person => (Status::NeedsAPerson, report),
            Ok(report) => (Status::Done, report),
            Err((status, message)) => {
                (status, Report { failure: Some(message), ..Report::default() })
            }
        };
        let written = if self.reporting.json {
            writeln!(out, "{}", as_json(status, &texts, &report))
        } else if report.is_answer || !self.reporting.quiet {
            out.write_all(printable(&report.text).as_bytes())
        } else {
            Ok(())
        };
        let written = written.and_then(|()| out.flush());
        if let Some(message) = &report.failure {
            self.line(&format!("{}{message}", if report.is_routine { "" } else { "error: " }));
        }
        match written {
            // The work is done and kept, so the status may not say that it failed.
            Err(error)
                if error.kind() != std::io::ErrorKind::BrokenPipe && status == Status::Done =>
            {
                self.line(&format!("warning: could not print the result: {error}"));
                if report.is_answer { Status::Failed } else { Status::NeedsAPerson }
            }
            _ => status,
        }
    }
}

pub fn failure_as_json(message: &str) -> String {
    as_json(Status::WrongUsage, &[], &Report { failure: Some(message.into()), ..Report::default() })
}

fn as_json(status: Status, warnings: &[String], report: &Report) -> String {
    let mut object = Report { json: report.json.clone(), ..Report::default() };
    let status = match status {
        Status::Done => "ok",
        Status::NeedsAPerson => "warning",
        Status::Failed | Status::WrongUsage | Status::StopsRecovery => "failed",
    };
    object.extend(json!({
        "version": JSON_VERSION,
        "pbackup_version": env!("CARGO_PKG_VERSION"),
        "status": status,
        "warnings": warnings,
        "error": report.failure,
    }));
    // JSON lets these through, and a terminal would obey them.
    let escape = |letter: char| match letter {
        '\n' => letter.to_string(),
        _ if is_unsafe(letter) => format!("\\u{:04x}", letter as u32),
        _ => letter.to_string(),
    };
    format!("{:#}", Value::Object(object.json)).chars().map(escape).collect()
}

/// Names and labels come from outside, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter != '\n' && is_unsafe(letter) {
            safe.extend(letter.escape_default());
        } else {
            safe.push(letter);
        }
    }
    safe
}

/// Control codes, and the marks that turn the direction of text.
fn is_unsafe(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
