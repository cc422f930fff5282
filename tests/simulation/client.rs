//! Running pbackup as a DBA would, and keeping a journal of what it said.

use std::fmt::{self, Write};
use std::fs;
use std::ops::AddAssign;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use testkit::as_server_user;

use crate::failure::{Failure, Fault, Result, require};

const COLUMNS: &str = "--compress=zstd:level=1,columns";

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
    /// How the site stores its backups and its WAL.
    pub habits: Habits,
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

#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub member_count: usize,
    pub has_parity: bool,
    pub has_columns: bool,
    pub resumes: bool,
}

/// A command that runs beside the simulation. It is killed on drop.
pub struct Running(Child);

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

impl Habits {
    pub fn draw(random: &mut Rng) -> Self {
        let member_count = random.usize(1..=3);
        let has_parity = random.u8(..3) > 0 && member_count > 1;
        Self { member_count, has_parity, has_columns: random.bool(), resumes: random.bool() }
    }
}

impl Running {
    pub fn end(mut self, signal: Signal) -> ExitStatus {
        kill(Pid::from_raw(self.0.id() as i32), signal).expect("it has not been reaped");
        self.0.wait().expect("it is our child")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Client {
    /// For a repository in `root`.
    pub fn new(program: &Path, root: &Path, habits: Habits) -> Self {
        Self {
            habits,
            members: (0..habits.member_count)
                .map(|index| root.join(format!("member-{index}")))
                .collect(),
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
        let flags = members.chain(self.habits.has_columns.then(|| COLUMNS.into()));
        format!("{} wal-push {} %p", self.program.display(), Vec::from_iter(flags).join(" "))
    }

    /// Those of every `take`.
    pub fn storing_flags(&self) -> impl Iterator<Item = String> + use<> {
        let Habits { has_parity, has_columns, resumes, .. } = self.habits;
        let flags = [(has_parity, "--parity=1"), (has_columns, COLUMNS), (resumes, "--resume")];
        flags.into_iter().filter(|(is_used, _)| *is_used).map(|(_, flag)| flag.into())
    }

    /// Wipes the member at `index`, and makes a new one at its path.
    pub fn replace_member(&mut self, index: usize) -> Result {
        let [lost, other] = [index, index + 1]
            .map(|it| self.members[it % self.members.len()].display().to_string());
        fs::remove_dir_all(&lost).expect("could not remove a member");
        let line = ["init", &lost, "--add-to", &other, "--without", &lost];
        let status = self.execute(line.map(String::from).into())?.status;
        require(status != Status::Refused, Fault::NotMended, "init refuses")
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
        self.execute(self.on_repository(arguments))
    }

    /// The same as the tests' own user, since FUSE may be for root alone.
    pub fn run_as_ourselves(&mut self, arguments: &[String]) -> Result<Answer> {
        self.execute_with(Command::new(&self.program), self.on_repository(arguments))
    }

    pub fn start(&mut self, arguments: &[impl AsRef<str>]) -> Running {
        let (mut command, arguments) = (self.command(), self.on_repository(arguments));
        self.note(format!("    $ pbackup {} &", arguments.join(" ")));
        self.complete(&mut command, &arguments);
        Running(
            command
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .expect("could not run pbackup"),
        )
    }

    fn on_repository(&self, arguments: &[impl AsRef<str>]) -> Vec<String> {
        let members = self.present_members().map(|member| format!("--repo={}", member.display()));
        arguments.iter().map(|word| word.as_ref().to_owned()).chain(members).collect()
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

    fn complete(&self, command: &mut Command, arguments: &[String]) {
        command.args(arguments).arg("--json").current_dir(&self.root).env_clear();
        command.env("PGUSER", "postgres").env("HOME", "/nonexistent").env("TMPDIR", &self.root);
    }

    fn execute(&mut self, arguments: Vec<String>) -> Result<Answer> {
        self.execute_with(self.command(), arguments)
    }

    fn execute_with(&mut self, mut command: Command, arguments: Vec<String>) -> Result<Answer> {
        self.complete(&mut command, &arguments);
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
        // All members lie on one device here.
        let codes = answer.list("warning_codes").iter().filter(|code| *code != "shared-device");
        let has_warned = status == Status::Warned || codes.count() > 0;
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
