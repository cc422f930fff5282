//! A connection for plain threads, which gives up when the command stops.

pub mod address;

use std::time::Duration;

use blockio::Stopped;
use parking_lot::Mutex;
use postgres::Major;
use postgres::connection::{self, Connection, Defaults, ReplicationEvent, Row, Settings};
use postgres::internal::session;

use crate::options::{ConnectOptions, PasswordPrompt};
use crate::{Error, Message, Result, Task, WarningCode};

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
    pub task: &'a Task,
    /// Absent after a failure to connect again.
    connection: Mutex<Option<Connection>>,
    major: Major,
    /// With the password that was typed, if one was.
    settings: Settings,
    /// The same with only our server. What we have found out about it holds for no other in a list.
    own_server: Settings,
    warnings: Mutex<Vec<String>>,
    /// Whether the server's warnings are about something else than the backup.
    is_quiet: bool,
}

impl<'a> Session<'a> {
    pub fn open(settings: Settings, flags: &ConnectOptions, task: &'a Task) -> Result<Self> {
        Self::open_on(None, settings, flags, task)
    }

    /// Knowing the server's `major` saves a login.
    pub fn open_on(
        major: Option<Major>,
        mut settings: Settings,
        flags: &ConnectOptions,
        task: &'a Task,
    ) -> Result<Self> {
        settings
            .warnings()
            .iter()
            .for_each(|warning| task.warn(WarningCode::Connection, Message::of(warning)));
        if flags.prompt == PasswordPrompt::Always {
            let password = ask_password(settings.user(), task)?;
            settings.set_password(password.ok_or_else(|| {
                error!(Server, "-W needs a terminal\nhint: Use PGPASSWORD or ~/.pgpass.")
            })?);
        }
        let mut result = connect(&settings, major, task)?;
        if result.as_ref().is_err_and(|error| error.needs_password())
            && flags.prompt != PasswordPrompt::Never
            && let Some(password) = ask_password(settings.user(), task)?
        {
            settings.set_password(password);
            result = connect(&settings, major, task)?;
        }
        let opened = Self::new(result?, settings, task);
        if major.is_none() && session::needs_major(&opened.settings, opened.major) {
            opened.reconnect()?;
        }
        Ok(opened)
    }

    fn new(connection: Connection, settings: Settings, task: &'a Task) -> Self {
        let own_server = session::at_same_server(&settings, &connection);
        let (major, connection) = (connection.server_version(), Mutex::new(Some(connection)));
        Self {
            task,
            connection,
            major,
            settings,
            own_server,
            warnings: Mutex::default(),
            is_quiet: false,
        }
    }

    /// A second session like this one.
    pub fn another(&self) -> Result<Self> {
        self.with_settings(self.own_server.clone())
    }

    /// One of the same role, at the server that `defaults` name.
    pub fn at(&self, defaults: &Defaults) -> Result<Self> {
        self.with_settings(session::at_default_server(&self.settings, defaults)?)
    }

    /// An SQL session of the same role, for what a backup can do without.
    pub fn in_database(&self, name: &str) -> Result<Self> {
        let mut side = self.with_settings(session::in_database(
            &self.own_server,
            name,
            SIDE_SESSION_PATIENCE,
        ))?;
        side.is_quiet = true;
        Ok(side)
    }

    fn with_settings(&self, settings: Settings) -> Result<Self> {
        let mut connection = connect(&settings, Some(self.major), self.task)??;
        // The first session has passed on what the server says at a login.
        connection.take_notices();
        Ok(Self::new(connection, settings, self.task))
    }

    /// Ends the session, with its backup and its slot, and begins a new one.
    pub fn reconnect(&self) -> Result<()> {
        let mut connection = self.connection.lock();
        if let Some(old) = connection.take() {
            self.task.runtime.block_on(old.close());
        }
        *connection = Some(connect(&self.own_server, Some(self.major), self.task)??);
        Ok(())
    }

    /// With the password that was typed, if one was.
    pub fn settings(&self) -> &Settings {
        &self.settings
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
        let connection = connection
            .as_mut()
            .ok_or_else(|| error!(Server, "the session with the server has ended"))?;
        let result = wait(self.task, work(connection));
        for notice in connection.take_notices().into_iter().filter(|_| !self.is_quiet) {
            let text = message!("the server says: {notice}");
            match result {
                Ok(Err(_)) => self.task.notice(text),
                _ => self.task.warn(WarningCode::ServerWarning, text),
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
        Ok(bytes
            .ok_or_else(|| error!(Server, "the server's {setting} is {text:?}"))?
            .try_into()
            .ok())
    }

    /// The first that the server has sent, and the last.
    pub fn warnings(&self) -> Vec<String> {
        self.warnings.lock().clone()
    }

    /// Starts a replication command.
    pub fn command(&self, text: &str) -> Result<()> {
        Ok(self.with(async |connection| connection.command(text).await)??)
    }

    pub fn event(&self) -> Result<ReplicationEvent> {
        Ok(self.with(async |connection| connection.event().await)??)
    }

    /// Gives nothing if the server is silent for a moment.
    pub fn poll_event(&self) -> Result<Option<ReplicationEvent>> {
        Ok(self.with(async |connection| {
            tokio::time::timeout(POLL_INTERVAL, connection.event()).await.ok().transpose()
        })??)
    }

    /// Gives nothing unless one has arrived already.
    pub fn ready_event(&self) -> Result<Option<ReplicationEvent>> {
        Ok(self.with(async |connection| {
            tokio::select! {
                biased;
                event = connection.event() => event.map(Some),
                () = std::future::ready(()) => Ok(None),
            }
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
                ReplicationEvent::Row(row) => rows.push(row),
                ReplicationEvent::Ready => return Ok(rows),
                _ => {}
            }
        }
    }

    pub fn row(&self, statements: &str) -> Result<Row> {
        self.rows(statements)?.pop().ok_or_else(|| error!(Server, "the server sent no row"))
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.get_mut().take() {
            self.task.runtime.block_on(connection.close());
        }
    }
}

/// The server's code for `error`, if it is the server's.
pub fn sqlstate(error: &Error) -> Option<&str> {
    error.cause::<connection::Error>()?.sqlstate()
}

/// Whether a standby has cancelled the query, to get on with its replay.
pub fn is_conflict(error: &Error) -> bool {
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
    task: &Task,
) -> Result<Result<Connection, connection::Error>, Stopped> {
    wait(task, async {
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

fn wait<T>(task: &Task, work: impl Future<Output = T>) -> Result<T, Stopped> {
    task.runtime.block_on(async {
        let mut work = std::pin::pin!(work);
        loop {
            task.stop.check()?;
            if let Ok(result) = tokio::time::timeout(POLL_INTERVAL, &mut work).await {
                return Ok(result);
            }
        }
    })
}

fn ask_password(user: &str, task: &Task) -> Result<Option<String>> {
    let Some(host) = &task.context.host else { return Ok(None) };
    let password = host.password(user, &|| task.stop.check().is_err())?;
    Ok(task.stop.check().map(|()| password)?)
}
