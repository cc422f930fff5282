//! One server, run without `pg_ctl` and `psql`, which would cost more than the server itself.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::str::FromStr;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use postgres::connection::{Connection, Defaults, Options, Row, Settings};
use postgres::{Lsn, Timeline};
use testkit::Postgres;
use tokio::runtime::{Builder, Runtime};

use crate::failure::{Failure, Fault, Result};

pub const SEGMENT_BYTES: u64 = 1 << 20;
/// Only a hung server should reach this, however busy the machine is.
const PATIENCE: Duration = Duration::from_secs(300);
const PAUSE_MAX: Duration = Duration::from_millis(20);
/// A port only names a socket in a private directory. It is never the default one.
const PORT_FIRST: u16 = 20_000;
const LOG_LINES_SHOWN: usize = 25;

/// A data directory, and the server on it if one runs. That is killed on drop.
pub struct Server {
    pub directory: PathBuf,
    pub sockets: PathBuf,
    pub port: u16,
    postgres: Postgres,
    process: Option<Child>,
    session: Option<Connection>,
    runtime: Runtime,
}

/// Appends to the `postgresql.conf` of `directory`.
pub fn configure(directory: &Path, lines: &str) {
    let file = File::options().append(true).open(directory.join("postgresql.conf"));
    file.and_then(|mut file| writeln!(file, "{lines}")).expect("could not configure a server");
}

impl Server {
    /// Only chooses names in `parent`, where `number` must be unique.
    pub fn new(postgres: &Postgres, parent: &Path, number: u16) -> Self {
        Self {
            directory: parent.join(format!("server-{number}")),
            sockets: parent.to_owned(),
            port: PORT_FIRST + number,
            postgres: postgres.clone(),
            process: None,
            session: None,
            runtime: Builder::new_current_thread().enable_all().build().expect("no runtime"),
        }
    }

    /// Waits until it takes writes, or reads if it is a standby. `settings` last for this run.
    pub fn start(&mut self, settings: &[&str]) -> Result {
        let log = File::create(self.log_path()).expect("could not create a log");
        let mut command = self.postgres.command("postgres");
        command.arg("-D").arg(&self.directory).arg("-k").arg(&self.sockets);
        command.args(["-h", "", "-p", &self.port.to_string()]);
        command.args(settings.iter().flat_map(|setting| ["-c", setting]));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        self.process = Some(command.spawn().expect("could not run postgres"));
        self.wait("starting", |server| Ok(server.is_ready() && !server.has("recovery.signal")))?;
        self.connect()?;
        if self.has("standby.signal") { Ok(()) } else { self.wait_for_writes() }
    }

    /// A standby first replays all that it can get, or up to its target.
    pub fn promote(&mut self) -> Result {
        self.query("SELECT pg_promote(false)")?;
        self.wait("promotion", |server| Ok(!server.has("standby.signal")))?;
        self.wait_for_writes()
    }

    /// A primary that archives finishes its segment first, and archives it.
    pub fn stop(&mut self) -> Result {
        self.signal(Signal::SIGINT);
        self.wait("stopping", |server| Ok(server.has_exited()))?;
        self.process = None;
        Ok(())
    }

    pub fn crash(&mut self) {
        self.signal(Signal::SIGQUIT);
        if let Some(mut process) = self.process.take() {
            let _ = process.wait();
        }
    }

    /// Kills it, and frees its memory. What is left goes with the scratch directory.
    pub fn discard(mut self) {
        self.crash();
        let _ = fs::remove_dir_all(&self.directory);
    }

    /// The rows of the last of `statements`, which are one transaction.
    pub fn query(&mut self, statements: &str) -> Result<Vec<Row>> {
        let session = self.session.as_mut().expect("the server was started");
        let rows = self.runtime.block_on(session.query(statements));
        rows.map_err(|error| self.failure(Fault::ServerFails, &format!("{statements}: {error}")))
    }

    /// The first column of the first row.
    pub fn value<T: FromStr>(&mut self, statements: &str) -> Result<T> {
        Ok(self.query(statements)?[0].parse(0).expect("the query gives that type"))
    }

    pub fn wait_for(&mut self, condition: &str) -> Result {
        self.wait(condition, |server| server.value(&format!("SELECT ({condition})::text")))
    }

    /// Waits until every finished file is in the archive.
    pub fn wait_for_archiver(&mut self) -> Result {
        self.wait("archiving", |server| {
            if server.log().contains("archive command failed") {
                return Err(server.failure(Fault::ArchivingFails, "archive_command fails"));
            }
            let statuses = fs::read_dir(server.directory.join("pg_wal/archive_status"));
            let mut statuses = statuses.expect("every server has it").flatten();
            Ok(!statuses.any(|status| status.path().extension().is_some_and(|end| end == "ready")))
        })
    }

    pub fn flushed(&mut self) -> Result<Lsn> {
        self.value("SELECT pg_current_wal_flush_lsn()")
    }

    /// The name of the segment that a primary is writing.
    pub fn current_segment(&mut self) -> Result<String> {
        self.value("SELECT pg_walfile_name(pg_current_wal_flush_lsn() + 1)")
    }

    pub fn timeline(&mut self) -> Result<Timeline> {
        let name = self.current_segment()?;
        Ok(Timeline(u32::from_str_radix(&name[..8], 16).expect("a segment's name is hexadecimal")))
    }

    /// Where the recovery of this run ended, if there was one that began a timeline.
    pub fn fork(&mut self) -> Result<Option<Lsn>> {
        if !self.log().contains("selected new timeline ID") {
            return Ok(None);
        }
        let name = format!("pg_wal/{:08X}.history", self.timeline()?.0);
        let history =
            fs::read_to_string(self.directory.join(name)).expect("it has just written it");
        let last_line = history.lines().rfind(|line| !line.trim().is_empty());
        Ok(last_line.and_then(|line| line.split_whitespace().nth(1)?.parse().ok()))
    }

    /// What it has logged in this run, along with its `wal-push` and `wal-get`.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    /// With the end of the log.
    pub fn failure(&self, fault: Fault, what: &str) -> Failure {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
        Failure::new(fault, format!("{}: {what}\n{tail}", self.directory.display()))
    }

    pub fn bindir(&self) -> &Path {
        self.postgres.bindir()
    }

    fn log_path(&self) -> PathBuf {
        self.directory.with_extension("log")
    }

    fn has(&self, name: &str) -> bool {
        self.directory.join(name).exists()
    }

    /// Trying to connect would cost a process each time.
    fn is_ready(&self) -> bool {
        let lock = fs::read_to_string(self.directory.join("postmaster.pid")).unwrap_or_default();
        lock.lines().nth(7).is_some_and(|status| status.trim() == "ready")
    }

    fn connect(&mut self) -> Result {
        let options = Options {
            dbname: Some("postgres".into()),
            host: Some(self.sockets.display().to_string()),
            port: Some(self.port.to_string()),
            user: Some("postgres".into()),
        };
        let settings = Settings::resolve_with(&options, &Defaults::default(), |_| None);
        let settings = settings.expect("these settings are valid");
        self.wait("connecting", |server| {
            server.session = server.runtime.block_on(Connection::connect(&settings)).ok();
            Ok(server.session.is_some())
        })
    }

    fn wait_for_writes(&mut self) -> Result {
        self.wait_for("NOT pg_is_in_recovery()")
    }

    fn has_exited(&mut self) -> bool {
        self.process.as_mut().is_none_or(|process| !matches!(process.try_wait(), Ok(None)))
    }

    fn signal(&mut self, signal: Signal) {
        self.session = None;
        // Once a process has been reaped, its id may be another's.
        if !self.has_exited()
            && let Some(process) = &self.process
        {
            let _ = kill(Pid::from_raw(process.id() as i32), signal);
        }
    }

    fn wait(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> Result<bool>) -> Result {
        let (began, mut pause) = (Instant::now(), Duration::from_millis(2));
        loop {
            let has_exited = self.has_exited();
            if is_done(self)? {
                return Ok(());
            }
            if has_exited || began.elapsed() > PATIENCE {
                let verb = if has_exited { "exited" } else { "hangs" };
                return Err(self.failure(Fault::ServerFails, &format!("it {verb} during {what}")));
            }
            thread::sleep(pause);
            pause = PAUSE_MAX.min(pause * 3 / 2);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.crash();
    }
}
