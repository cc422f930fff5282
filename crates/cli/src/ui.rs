//! All that the user sees. The result goes to stdout; progress and messages go to stderr.

mod json;
mod progress;
mod recovery;
mod rejection;
mod report;
mod screen;
mod summary;
mod work;

use std::fs::File;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use console::Style;
pub use engine::internal::units;
use engine::{Event, Message, Warning, WarningCode, message};
use parking_lot::Mutex;

use self::progress::ProgressView;
pub use self::rejection::show_rejection;
pub use self::report::Report;
pub use self::screen::{Screens, is_unsafe, printable};
pub use self::summary::more_losses;
use crate::args::ReportingArgs;

/// Beyond this many, warnings are only counted.
const WARNINGS_MAX: usize = 1000;

/// The exit status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Done,
    Failed,
    WrongUsage,
    NeedsAPerson,
    /// Any failure of `wal-get`. A server takes a status below this for the end of its archive.
    StopsRecovery,
    /// That of a program that the command has run.
    Passed(u8),
}

impl Status {
    pub fn code(self) -> u8 {
        match self {
            Self::Done => 0,
            Self::Failed => 1,
            Self::WrongUsage => 2,
            Self::NeedsAPerson => 3,
            Self::StopsRecovery => 126,
            Self::Passed(code) => code,
        }
    }
}

#[derive(Default)]
struct Warnings {
    said: Vec<Warning>,
    unsaid: usize,
    needs_a_person: bool,
}

pub struct Console {
    stderr: Mutex<Box<dyn Write + Send>>,
    reporting: ReportingArgs,
    screens: Screens,
    began: Instant,
    view: Mutex<ProgressView>,
    warnings: Mutex<Warnings>,
    /// The result has been printed, and the command goes on.
    has_announced: AtomicBool,
    is_in_background: AtomicBool,
    /// Gets all later messages too, whatever the flags.
    journal: OnceLock<File>,
}

impl Console {
    pub fn new(stderr: Box<dyn Write + Send>, reporting: ReportingArgs, screens: Screens) -> Self {
        let (view, warnings, has_announced, is_in_background, journal) = Default::default();
        Self {
            stderr: Mutex::new(stderr),
            reporting,
            screens,
            began: Instant::now(),
            view,
            warnings,
            has_announced,
            is_in_background,
            journal,
        }
    }

    pub fn show(&self, event: Event) {
        match event {
            Event::Progress(progress) => self.draw(progress),
            Event::Phase(text) => {
                self.view.lock().phase = text;
                self.show(Event::Step(text.into()));
            }
            Event::Step(text) if self.reporting.verbose => self.line(&text),
            Event::Notice(message) if self.reporting.quiet => {
                self.note(&format!("notice: {message}"))
            }
            // A stall even with `--quiet`, since nothing else would tell why the command does not end.
            Event::Notice(message) | Event::Stalled(message) => {
                self.line(&format!("notice: {message}"))
            }
            Event::Warning(warning) => self.tell(warning),
            Event::FileParts { path, bytes, parts } => {
                let parts =
                    parts.iter().map(|(backup, bytes)| format!(", {bytes} from {backup:?}"));
                self.line(&format!("debug: {path:?}: {bytes} bytes{}", parts.collect::<String>()));
            }
            _ => {}
        }
    }

    pub fn line(&self, text: &str) {
        self.say("", Style::new(), text);
    }

    /// Only for the journal.
    fn note(&self, text: &str) {
        self.journal.get().map(|mut file| file.write_all(dated(text).as_bytes()));
    }

    fn say(&self, label: &str, style: Style, text: &str) {
        self.note(&format!("{label}{text}"));
        if self.is_in_background() {
            return self.write(&dated(&format!("{label}{text}")));
        }
        let line = format!("pbackup: {}{}", self.screens.log.paint(label, style), printable(text));
        self.write(&(report::wrap(&line, self.screens.log.columns) + "\n"));
    }

    /// A stream that cannot be written must not fail a backup.
    pub fn write(&self, text: &str) {
        let (bar, write) =
            (self.view.lock().bar.clone(), || drop(self.stderr.lock().write_all(text.as_bytes())));
        match bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    fn say_warning(&self, Warning { code, message, .. }: &Warning) {
        let mut message = message.clone();
        message.text += &format!(" [{code}]");
        self.say("warning: ", Style::new().yellow().bold(), &message.to_string());
    }

    pub fn tell(&self, warning: Warning) {
        let mut warnings = self.warnings.lock();
        warnings.needs_a_person |= warning.needs_a_person && !self.reporting.accepts(warning.code);
        if warnings.said.len() >= WARNINGS_MAX {
            warnings.unsaid += 1;
        } else if warnings.said.iter().all(|other| other.message != warning.message) {
            self.say_warning(&warning);
            warnings.said.push(warning);
        }
    }

    /// Prints the result of a command that goes on. It has no other.
    pub fn announce(&self, report: Report, journal: Option<File>, out: &mut dyn Write) -> Status {
        self.clear_progress();
        let status = self.print(Ok(report), out);
        self.warnings.lock().needs_a_person |= status == Status::NeedsAPerson;
        journal.map(|file| self.journal.set(file));
        self.has_announced.store(true, Ordering::Relaxed);
        status
    }

    pub fn lose_terminal(&self) {
        self.is_in_background.store(true, Ordering::Relaxed);
    }

    fn is_in_background(&self) -> bool {
        self.is_in_background.load(Ordering::Relaxed)
    }

    /// Prints the result or the error.
    pub fn conclude(
        &self,
        outcome: Result<Report, (Status, Message)>,
        out: &mut dyn Write,
    ) -> Status {
        self.clear_progress();
        let status = self.print(outcome, out);
        let seconds = units::duration(self.began.elapsed().as_secs_f64());
        tracing::info!("exit status {}, after {seconds}", status.code());
        status
    }

    fn print(&self, outcome: Result<Report, (Status, Message)>, out: &mut dyn Write) -> Status {
        let Warnings { mut said, unsaid, needs_a_person } =
            std::mem::take(&mut *self.warnings.lock());
        if unsaid > 0 {
            let text = message!("{unsaid} more warnings were left out");
            self.say_warning(said.push_mut(Warning::harmless(WarningCode::NotPrinted, text)));
        }
        let (status, report) = match outcome {
            Ok(report) if report.failure.is_some() => (Status::Failed, report),
            Ok(report @ Report { passed_status: Some(code), .. }) => (Status::Passed(code), report),
            Ok(report) if needs_a_person => (Status::NeedsAPerson, report),
            Ok(report) => (Status::Done, report),
            Err((status, message)) => (status, Report::failed(message)),
        };
        for problem in report.problems.iter().filter(|it| report.failure.as_ref() != Some(it)) {
            tracing::error!("problem: {problem}");
            self.say("problem: ", Style::new().red(), &problem.to_string());
        }
        if tracing::enabled!(tracing::Level::INFO) {
            report.text(None).lines().for_each(|line| tracing::info!("{line}"));
        }
        let written = if self.has_announced.load(Ordering::Relaxed) {
            Ok(())
        } else if self.reporting.json {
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
            Some(message) if report.is_routine => {
                tracing::info!("{message}");
                self.line(&message.to_string())
            }
            Some(message) => {
                tracing::error!("{message}");
                self.say("error: ", Style::new().red().bold(), &message.to_string())
            }
            None => {}
        }
        match written {
            // The work is done and kept, so the status may not say that it failed.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe && status == Status::Done => {
                let code = WarningCode::NotPrinted;
                let message = message!("could not print the result: {error}");
                tracing::warn!("[{code}] {message}");
                self.say_warning(&Warning::new(code, message));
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

/// A line for a file.
fn dated(text: &str) -> String {
    format!(
        "{} pbackup: {}\n",
        jiff::ZonedDateTime::now().strftime("%Y-%m-%d %H:%M:%S%:z"),
        printable(text)
    )
}
