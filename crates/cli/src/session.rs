//! A connection for plain threads, which gives up when the command stops.

use std::io::{BufRead, BufReader, Write};
use std::time::Duration;

use anyhow::{Context as _, Result};
use blockio::Stopped;
use engine::internal::WarningCode;
use nix::sys::termios::{self, LocalFlags, SetArg};
use parking_lot::Mutex;
use postgres::Major;
use postgres::connection::{Connection, Event, Row, Settings};

use crate::args::Connect;
use crate::context::Context;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const WARNINGS_MAX: usize = 100;

/// Dropping it ends the session, and with it the backup and the slot.
pub struct Session<'a> {
    context: &'a Context,
    connection: Mutex<Option<Connection>>,
    /// With the password that was typed, if one was.
    settings: Settings,
    warnings: Mutex<Vec<String>>,
}

impl<'a> Session<'a> {
    pub fn open(mut settings: Settings, flags: &Connect, context: &'a Context) -> Result<Self> {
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
        let mut result = wait(context, Connection::connect(&settings))?;
        if result.as_ref().is_err_and(|error| error.needs_password())
            && !flags.no_password
            && let Some(password) = ask_password(settings.user(), context)?
        {
            settings.set_password(password);
            result = wait(context, Connection::connect(&settings))?;
        }
        Ok(Self {
            context,
            connection: Mutex::new(Some(result?)),
            settings,
            warnings: Mutex::default(),
        })
    }

    /// A second session like this one.
    pub fn another(&self) -> Result<Self> {
        let (context, settings) = (self.context, self.settings.clone());
        let connection = Mutex::new(Some(wait(context, Connection::connect(&settings))??));
        Ok(Self { context, connection, settings, warnings: Mutex::default() })
    }

    pub fn major(&self) -> Major {
        self.connection.lock().as_ref().expect("it is open").server_version()
    }

    /// Any failure here drops the session's temporary slot.
    pub fn rows(&self, statements: &str) -> Result<Vec<Row>> {
        Ok(self.with(async |connection| connection.query(statements).await)??)
    }

    /// A warning that comes with an error is a part of that, which the caller may get over.
    fn with<T, E>(
        &self,
        work: impl AsyncFnOnce(&mut Connection) -> Result<T, E>,
    ) -> Result<Result<T, E>, Stopped> {
        let mut connection = self.connection.lock();
        let connection = connection.as_mut().expect("it is open");
        let result = wait(self.context, work(connection));
        for notice in connection.take_notices() {
            let (console, text) = (&self.context.console, format!("the server says: {notice}"));
            match result {
                Ok(Err(_)) => console.notice(text),
                _ => console.warn(WarningCode::ServerWarning, text),
            }
            let mut warnings = self.warnings.lock();
            warnings.truncate(WARNINGS_MAX - 1);
            warnings.push(notice);
        }
        result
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
    std::thread::spawn(move || {
        let mut line = String::new();
        sender.send(input.read_line(&mut line).map(|_| line))
    });
    let line = wait(context, typed);
    termios::tcsetattr(&terminal, SetArg::TCSAFLUSH, &usual)?;
    writeln!(terminal)?;
    Ok(Some(line???.trim_end_matches(['\r', '\n']).to_owned()))
}
