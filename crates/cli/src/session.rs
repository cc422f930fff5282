//! A connection for plain threads, which gives up when the command stops.

use std::io::{BufRead, BufReader, Write};
use std::time::Duration;

use anyhow::{Context as _, Result};
use blockio::Stopped;
use blockio::internal::threads;
use engine::internal::WarningCode;
use nix::sys::termios::{self, LocalFlags, SetArg};
use parking_lot::Mutex;
use postgres::Major;
use postgres::connection::{self, Connection, Defaults, Event, Row, Settings};
use postgres::internal::session;

use crate::args::Connect;
use crate::context::Context;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const WARNINGS_MAX: usize = 100;

/// The role lacks a privilege.
pub const NOT_ALLOWED: &str = "42501";
/// What a pooler and an older server say to a setting that they do not know.
const UNKNOWN_SETTING: [&str; 2] = ["08P01", "42704"];
/// What a standby cancels a query with, when that holds up its replay.
const RECOVERY_CONFLICT: [&str; 2] = ["40001", "40P01"];
const CONFLICTS_MAX: usize = 100;
/// For a session that a backup can do without.
const SIDE_SESSION_PATIENCE: Duration = Duration::from_secs(10);

/// No time-out of the server ends it. Dropping it does, and with it the backup and the slot.
pub struct Session<'a> {
    context: &'a Context,
    /// Absent after a failure to connect again.
    connection: Mutex<Option<Connection>>,
    major: Major,
    /// With the password that was typed, if one was.
    settings: Settings,
    warnings: Mutex<Vec<String>>,
    /// Whether the server's warnings are about something else than the backup.
    is_quiet: bool,
}

impl<'a> Session<'a> {
    pub fn open(settings: Settings, flags: &Connect, context: &'a Context) -> Result<Self> {
        Self::open_on(None, settings, flags, context)
    }

    /// Knowing the server's `major` saves a login.
    pub fn open_on(
        major: Option<Major>,
        mut settings: Settings,
        flags: &Connect,
        context: &'a Context,
    ) -> Result<Self> {
        settings
            .warnings()
            .iter()
            .for_each(|warning| context.console.warn(WarningCode::Connection, warning));
        if flags.password {
            let password = ask_password(settings.user(), context)?;
            settings.set_password(
                password.context("-W needs a terminal; use PGPASSWORD or ~/.pgpass")?,
            );
        }
        let mut result = connect(&settings, major, context)?;
        if result.as_ref().is_err_and(|error| error.needs_password())
            && !flags.no_password
            && let Some(password) = ask_password(settings.user(), context)?
        {
            settings.set_password(password);
            result = connect(&settings, major, context)?;
        }
        let opened = Self::new(result?, settings, context);
        if major.is_none() && session::needs_major(&opened.settings, opened.major) {
            opened.reconnect()?;
        }
        Ok(opened)
    }

    fn new(connection: Connection, settings: Settings, context: &'a Context) -> Self {
        let (major, connection) = (connection.server_version(), Mutex::new(Some(connection)));
        Self { context, connection, major, settings, warnings: Mutex::default(), is_quiet: false }
    }

    /// A second session like this one.
    pub fn another(&self) -> Result<Self> {
        self.with_settings(self.settings.clone())
    }

    /// One of the same role, at the server that `defaults` name.
    pub fn at(&self, defaults: &Defaults) -> Result<Self> {
        self.with_settings(session::at_default_server(&self.settings, defaults)?)
    }

    /// An SQL session of the same role, for what a backup can do without.
    pub fn in_database(&self, name: &str) -> Result<Self> {
        let mut side =
            self.with_settings(session::in_database(&self.settings, name, SIDE_SESSION_PATIENCE))?;
        side.is_quiet = true;
        Ok(side)
    }

    fn with_settings(&self, settings: Settings) -> Result<Self> {
        let mut connection = connect(&settings, Some(self.major), self.context)??;
        // The first session has passed on what the server says at a login.
        connection.take_notices();
        Ok(Self::new(connection, settings, self.context))
    }

    /// Ends the session, with its backup and its slot, and begins a new one.
    pub fn reconnect(&self) -> Result<()> {
        let mut connection = self.connection.lock();
        if let Some(old) = connection.take() {
            self.context.runtime.block_on(old.close());
        }
        *connection = Some(connect(&self.settings, Some(self.major), self.context)??);
        Ok(())
    }

    pub fn database(&self) -> &str {
        session::database(&self.settings)
    }

    /// As stated at the login.
    pub fn process_id(&self) -> Option<i32> {
        session::process_id(self.connection.lock().as_ref()?)
    }

    pub fn major(&self) -> Major {
        self.major
    }

    /// Any failure here drops the session's temporary slot.
    pub fn rows(&self, statements: &str) -> Result<Vec<Row>> {
        Ok(self.with(async |connection| connection.query(statements).await)??)
    }

    /// A warning that comes with an error is a part of that, which the caller may get over.
    fn with<T, E>(
        &self,
        work: impl AsyncFnOnce(&mut Connection) -> Result<T, E>,
    ) -> Result<Result<T, E>> {
        let mut connection = self.connection.lock();
        let connection = connection.as_mut().context("the session with the server has ended")?;
        let result = wait(self.context, work(connection));
        for notice in connection.take_notices().into_iter().filter(|_| !self.is_quiet) {
            let (console, text) = (&self.context.console, format!("the server says: {notice}"));
            match result {
                Ok(Err(_)) => console.notice(text),
                _ => console.warn(WarningCode::ServerWarning, text),
            }
            let mut warnings = self.warnings.lock();
            warnings.truncate(WARNINGS_MAX - 1);
            warnings.push(notice);
        }
        Ok(result?)
    }

    /// The text of the `COPY … TO STDOUT` that `statements` end in.
    pub fn copy_out(&self, statements: &str) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        self.with(async |it| {
            session::copy_out(it, statements, |row| text.extend_from_slice(&row)).await
        })??;
        Ok(text)
    }

    /// Works on a replication connection too, and no recovery conflict cancels it.
    pub fn show(&self, setting: &str) -> Result<String> {
        let row = self.row(&format!("SHOW {setting}"))?;
        Ok(String::from_utf8_lossy(row.bytes(0).unwrap_or_default()).into())
    }

    /// Gives nothing for -1, which stands for no limit.
    pub fn show_bytes(&self, setting: &str) -> Result<Option<u64>> {
        let text = self.show(setting)?;
        let units = [("kB", 10), ("MB", 20), ("GB", 30), ("TB", 40), ("", 0)];
        let bytes = units.into_iter().find_map(|(unit, shift)| {
            text.strip_suffix(unit)?.parse::<i64>().ok()?.checked_mul(1 << shift)
        });
        Ok(bytes.with_context(|| format!("the server's {setting} is {text:?}"))?.try_into().ok())
    }

    /// The first that the server has sent, and the last.
    pub fn warnings(&self) -> Vec<String> {
        self.warnings.lock().clone()
    }

    /// Starts a replication command.
    pub fn command(&self, text: &str) -> Result<()> {
        Ok(self.with(async |connection| connection.command(text).await)??)
    }

    pub fn event(&self) -> Result<Event> {
        Ok(self.with(async |connection| connection.event().await)??)
    }

    /// Gives nothing if the server is silent for a moment.
    pub fn poll_event(&self) -> Result<Option<Event>> {
        Ok(self.with(async |connection| {
            tokio::time::timeout(POLL_INTERVAL, connection.event()).await.ok().transpose()
        })??)
    }

    /// `None` ends our side of the copy.
    pub fn send(&self, data: Option<&[u8]>) -> Result<()> {
        Ok(self.with(async |connection| connection.send(data).await)??)
    }

    /// The rows up to the end of the answer.
    pub fn rest(&self) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        loop {
            match self.event()? {
                Event::Row(row) => rows.push(row),
                Event::Ready => return Ok(rows),
                _ => {}
            }
        }
    }

    pub fn row(&self, statements: &str) -> Result<Row> {
        self.rows(statements)?.pop().context("the server sent no row")
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.get_mut().take() {
            self.context.runtime.block_on(connection.close());
        }
    }
}

/// The server's code for `error`, if it is the server's.
pub fn sqlstate(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<connection::Error>()?.sqlstate()
}

/// Whether a standby has cancelled the query, to get on with its replay.
pub fn is_conflict(error: &anyhow::Error) -> bool {
    sqlstate(error).is_some_and(|code| RECOVERY_CONFLICT.contains(&code))
}

/// Tries again while a standby cancels `attempt`, which is told whether it was cancelled before.
/// By then the session has lost its temporary slot, and may have ended.
pub fn outlast_conflicts<T>(mut attempt: impl FnMut(bool) -> Result<T>) -> Result<T> {
    let mut result = attempt(false);
    for _ in 0..CONFLICTS_MAX {
        if !result.as_ref().is_err_and(is_conflict) {
            break;
        }
        result = attempt(true);
    }
    result
}

/// A server that refuses our overrides still gets to say what it is.
fn connect(
    settings: &Settings,
    major: Option<Major>,
    context: &Context,
) -> Result<Result<Connection, connection::Error>, Stopped> {
    wait(context, async {
        match Connection::connect(&session::with_overrides(settings, major)).await {
            Err(error) if error.sqlstate().is_some_and(|code| UNKNOWN_SETTING.contains(&code)) => {
                Connection::connect(settings).await
            }
            Ok(mut connection) => {
                session::finish_login(&mut connection, settings).await.map(|()| connection)
            }
            Err(error) => Err(error),
        }
    })
}

fn wait<T>(context: &Context, work: impl Future<Output = T>) -> Result<T, Stopped> {
    context.runtime.block_on(async {
        let mut work = std::pin::pin!(work);
        loop {
            context.stop.check()?;
            if let Ok(result) = tokio::time::timeout(POLL_INTERVAL, &mut work).await {
                return Ok(result);
            }
        }
    })
}

/// Gives nothing without a terminal.
fn ask_password(user: &str, context: &Context) -> Result<Option<String>> {
    let Ok(mut terminal) = std::fs::File::options().read(true).write(true).open("/dev/tty") else {
        return Ok(None);
    };
    let usual = termios::tcgetattr(&terminal)?;
    let mut silent = usual.clone();
    silent.local_flags.remove(LocalFlags::ECHO);
    termios::tcsetattr(&terminal, SetArg::TCSAFLUSH, &silent)?;
    let (sender, typed) = tokio::sync::oneshot::channel();
    let mut input = BufReader::new(terminal.try_clone()?);
    write!(terminal, "Password for user {user}: ")?;
    // On a thread of its own, so that Ctrl-C ends the wait and the echo comes back.
    let reading = threads::spawn(move || {
        let mut line = String::new();
        sender.send(input.read_line(&mut line).map(|_| line))
    });
    let line = reading.map(|_| wait(context, typed));
    termios::tcsetattr(&terminal, SetArg::TCSAFLUSH, &usual)?;
    writeln!(terminal)?;
    Ok(Some(line????.trim_end_matches(['\r', '\n']).to_owned()))
}
