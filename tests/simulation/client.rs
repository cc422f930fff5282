//! Running pbackup as a DBA would, and keeping a journal of what it said.

use std::fmt::{self, Write};
use std::fs;
use std::ops::AddAssign;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use testkit::as_server_user;

use crate::failure::{Failure, Fault, Result, require};

/// The rest of an answer is sizes and speeds, which would bury these.
const KEYS_SHOWN: [&str; 12] = [
    "error",
    "warnings",
    "warning_codes",
    "problems",
    "id",
    "parent",
    "cluster",
    "archive",
    "windows",
    "branches",
    "removed",
    "kept",
];

pub struct Client {
    /// The members of the repository.
    pub members: Vec<PathBuf>,
    /// The one that is not in its place.
    pub absent: Option<PathBuf>,
    /// How wrong the clock is, as faketime writes it. Servers always have the right time.
    pub clock_offset: Option<&'static str>,
    /// Until the first mistake, pbackup has no reason to object to anything.
    pub is_blameless: bool,
    pub tally: Tally,
    program: PathBuf,
    root: PathBuf,
    journal: String,
}

/// An exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Done,
    Warned,
    Refused,
}

pub struct Answer {
    pub status: Status,
    pub json: Value,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub steps: u64,
    pub restores_judged: u64,
    pub refusals: u64,
    pub warnings: u64,
}

impl Client {
    /// For a repository of `member_count` directories in `root`.
    pub fn new(program: &Path, root: &Path, member_count: usize) -> Self {
        Self {
            members: (0..member_count).map(|index| root.join(format!("member-{index}"))).collect(),
            absent: None,
            clock_offset: None,
            is_blameless: true,
            tally: Tally::default(),
            program: program.to_owned(),
            root: root.to_owned(),
            journal: String::new(),
        }
    }

    pub fn present_members(&self) -> impl Iterator<Item = &PathBuf> {
        self.members.iter().filter(|member| self.absent.as_ref() != Some(member))
    }

    pub fn archive_command(&self) -> String {
        let members = self.members.iter().map(|member| format!("--repo {}", member.display()));
        format!("{} wal-push {} %p", self.program.display(), Vec::from_iter(members).join(" "))
    }

    pub fn init(&mut self) -> Result {
        let members = self.members.iter().map(|member| member.display().to_string());
        self.execute(["init".to_owned()].into_iter().chain(members).collect()).map(drop)
    }

    pub fn upgrade(&mut self) -> Result {
        let member = self.members[0].display().to_string();
        self.execute(vec!["init".into(), "--upgrade".into(), member]).map(drop)
    }

    /// Runs a command on the repository.
    pub fn run(&mut self, arguments: &[impl AsRef<str>]) -> Result<Answer> {
        let mut arguments: Vec<_> = arguments.iter().map(|word| word.as_ref().to_owned()).collect();
        for member in self.present_members() {
            arguments.extend(["--repo".into(), member.display().to_string()]);
        }
        self.execute(arguments)
    }

    pub fn note(&mut self, text: impl fmt::Display) {
        let _ = writeln!(self.journal, "{text}");
    }

    /// With paths from the seed's directory on.
    pub fn journal(&self) -> String {
        self.journal.replace(&format!("{}/", self.root.display()), "")
    }

    fn command(&self) -> Command {
        let Some(offset) = self.clock_offset else { return as_server_user(&self.program) };
        // The library makes a semaphore, which it could not open again after a change of user.
        let library = faketime().expect("the clock was set");
        let mut command = as_server_user("/usr/bin/env");
        command.arg(format!("LD_PRELOAD={}", library.display())).arg(format!("FAKETIME={offset}"));
        command.args(["DONT_FAKE_MONOTONIC=1", "NO_FAKE_STAT=1"]).arg(&self.program);
        command
    }

    fn execute(&mut self, arguments: Vec<String>) -> Result<Answer> {
        let mut command = self.command();
        command.args(&arguments).arg("--json").current_dir(&self.root);
        command.env_clear().env("PGUSER", "postgres").env("HOME", "/nonexistent");
        let output = command.output().expect("could not run pbackup");
        let json: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        self.note(format!("    $ pbackup {} ({})", arguments.join(" "), output.status));
        for key in KEYS_SHOWN {
            let value = &json[key];
            if !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty()) {
                self.note(format!("        {key}: {value}"));
            }
        }
        let status = match output.status.code() {
            Some(0) if json.is_object() => Status::Done,
            Some(3) if json.is_object() => Status::Warned,
            Some(1) if json.is_object() => Status::Refused,
            _ => {
                return Err(Failure::new(Fault::NoAnswer, String::from_utf8_lossy(&output.stderr)));
            }
        };
        let answer = Answer { status, json };
        let has_warned = status == Status::Warned || !answer.list("warnings").is_empty();
        self.tally.refusals += u64::from(status == Status::Refused);
        self.tally.warnings += u64::from(has_warned);
        let objects = has_warned || status == Status::Refused;
        require(!(objects && self.is_blameless), Fault::FalseAlarm, &arguments[0])?;
        Ok(answer)
    }
}

impl Answer {
    /// Empty if the key is missing.
    pub fn list(&self, key: &str) -> &[Value] {
        self.json[key].as_array().map_or(&[], Vec::as_slice)
    }

    /// Whether a DBA would use the result. A pinned timeline says nothing against the data.
    pub fn is_usable(&self) -> bool {
        self.status == Status::Done
            || self.status == Status::Warned && self.list("warning_codes") == ["timeline-pinned"]
    }
}

/// A value that the JSON of every release has, as a string.
pub fn parse<T: std::str::FromStr>(value: &Value) -> T {
    let parsed = value.as_str().and_then(|text| text.parse().ok());
    parsed.unwrap_or_else(|| panic!("{value} is no {}", std::any::type_name::<T>()))
}

/// The library of Debian's `faketime`.
pub fn faketime() -> Option<PathBuf> {
    let directories = fs::read_dir("/usr/lib").ok()?.flatten();
    let mut paths = directories.map(|entry| entry.path().join("faketime/libfaketimeMT.so.1"));
    paths.find(|path| path.exists())
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.steps += other.steps;
        self.restores_judged += other.restores_judged;
        self.refusals += other.refusals;
        self.warnings += other.warnings;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { steps, restores_judged, refusals, warnings } = self;
        write!(
            formatter,
            "{steps} steps, {restores_judged} restores judged, {refusals} refusals, {warnings} warnings"
        )
    }
}
