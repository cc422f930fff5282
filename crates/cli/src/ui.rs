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
use engine::internal::{Warning, WarningCode};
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
    said: Vec<Warning>,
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
        let line = format!("pbackup: {}{}", self.screens.log.paint(label, style), printable(text));
        let line = report::wrap(&line, self.screens.log.columns) + "\n";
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

    fn show(&self, Warning { code, text, .. }: &Warning) {
        self.log("warning: ", Style::new().yellow().bold(), &format!("{text} [{code}]"));
    }

    pub fn notice(&self, text: impl AsRef<str>) {
        if !self.reporting.quiet {
            self.line(&format!("notice: {}", text.as_ref()));
        }
    }

    pub fn tell(&self, warning: Warning) {
        let mut warnings = self.warnings.lock();
        warnings.needs_a_person |= warning.needs_a_person && !self.reporting.accepts(warning.code);
        if warnings.said.len() >= WARNINGS_MAX {
            warnings.unsaid += 1;
        } else if warnings.said.iter().all(|other| other.text != warning.text) {
            self.show(&warning);
            warnings.said.push(warning);
        }
    }

    pub fn tell_all(&self, warnings: &[Warning]) {
        warnings.iter().for_each(|warning| self.tell(warning.clone()));
    }

    pub fn warn(&self, code: WarningCode, text: impl Into<String>) {
        self.tell(Warning::harmless(code, text));
    }

    /// A warning that needs a person, and so shows in the exit status.
    pub fn alarm(&self, code: WarningCode, text: impl Into<String>) {
        self.tell(Warning::new(code, text));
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
        let Warnings { mut said, unsaid, needs_a_person } =
            std::mem::take(&mut *self.warnings.lock());
        if unsaid > 0 {
            let text = format!("{unsaid} more warnings were left out");
            self.show(said.push_mut(Warning::harmless(WarningCode::NotPrinted, text)));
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
                json::render(status, &said, &report, self.began.elapsed().as_secs_f64())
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
                let code = WarningCode::NotPrinted;
                self.show(&Warning::new(code, format!("could not print the result: {error}")));
                match report.is_answer {
                    true => Status::Failed,
                    false if self.reporting.accepts(code) => status,
                    false => Status::NeedsAPerson,
                }
            }
            _ => status,
        }
    }
}
