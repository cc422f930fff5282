//! All that the user sees. The result goes to stdout; progress and the log go to stderr.

mod json;
mod progress;
mod report;
mod screen;
mod summary;
pub mod units;

use std::io::{self, Write};
use std::time::Instant;

use console::Style;
use parking_lot::Mutex;
use serde_json::json;

pub use self::json::failure_as_json;
pub use self::progress::Progress;
pub use self::report::Report;
pub use self::screen::{Screens, printable};
use crate::args::Reporting;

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

#[derive(Default)]
struct Warnings {
    texts: Vec<String>,
    unsaid: usize,
    needs_a_person: bool,
}

pub struct Console {
    log: Mutex<Box<dyn Write + Send>>,
    reporting: Reporting,
    screens: Screens,
    began: Instant,
    /// What is being waited for while no byte moves.
    phase: Mutex<&'static str>,
    bar: Mutex<Option<indicatif::ProgressBar>>,
    warnings: Mutex<Warnings>,
}

impl Console {
    pub fn new(log: Box<dyn Write + Send>, reporting: Reporting, screens: Screens) -> Self {
        let (phase, bar, warnings) = Default::default();
        Self {
            log: Mutex::new(log),
            reporting,
            screens,
            began: Instant::now(),
            phase,
            bar,
            warnings,
        }
    }

    pub fn line(&self, text: &str) {
        self.log("", Style::new(), text);
    }

    /// A log that cannot be written must not fail a backup.
    fn log(&self, label: &str, style: Style, text: &str) {
        let line =
            format!("pbackup: {}{}\n", self.screens.log.paint(label, style), printable(text));
        let write = || drop(self.log.lock().write_all(line.as_bytes()));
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

    /// A step in which no byte moves, which the progress then names.
    pub fn phase(&self, text: &'static str) {
        *self.phase.lock() = text;
        self.step(text);
    }

    pub fn problem(&self, text: &str) {
        self.log("problem: ", Style::new().red(), text);
    }

    fn warning(&self, text: &str) {
        self.log("warning: ", Style::new().yellow().bold(), text);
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
            self.warning(&text);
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
        problems.iter().for_each(|problem| self.problem(problem));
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
            self.warning(&texts[texts.len() - 1]);
        }
        let (status, report) = match outcome {
            Ok(report) if report.failure.is_some() => (Status::Failed, report),
            Ok(report) if needs_a_person => (Status::NeedsAPerson, report),
            Ok(report) => (Status::Done, report),
            Err((status, message)) => (status, Report::failed(message)),
        };
        let written = if self.reporting.json {
            writeln!(
                out,
                "{}",
                json::render(status, &texts, &report, self.began.elapsed().as_secs_f64())
            )
        } else if report.is_answer || !self.reporting.quiet {
            out.write_all(report.text(self.screens.out.columns).as_bytes())
        } else {
            Ok(())
        };
        let written = written.and_then(|()| out.flush());
        match &report.failure {
            Some(message) if report.is_routine => self.line(message),
            Some(message) => self.log("error: ", Style::new().red().bold(), message),
            None => {}
        }
        match written {
            // The work is done and kept, so the status may not say that it failed.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe && status == Status::Done => {
                self.warning(&format!("could not print the result: {error}"));
                if report.is_answer { Status::Failed } else { Status::NeedsAPerson }
            }
            _ => status,
        }
    }
}
