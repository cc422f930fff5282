//! A small asynchronous PostgreSQL client that is configured as libpq is.
//!
//! [`Settings`] gathers the command line, the service file, the environment and the password
//! file. [`Connection`] runs simple queries, which yield [`Row`]s, and a [`Canceller`]
//! interrupts them. The answer to a replication command comes as [`ReplicationEvent`]s.

mod authentication;
pub(crate) mod backup;
mod cancel;
mod error;
mod replication;
mod route;
mod row;
mod settings;
mod socket;
mod startup;
pub(crate) mod stream;
mod tls;
mod wire;

use std::time::Duration;
use std::{fmt, mem};

use postgres_protocol::message::{backend::Message, frontend};

#[expect(deprecated)]
pub use crate::compat::Event;
pub use cancel::Canceller;
pub use error::Error;
pub use replication::ReplicationEvent;
pub use row::Row;
pub use settings::{Defaults, Options, Settings, SettingsError};

use error::{Failure, ServerReport};
use wire::Wire;

use crate::Major;

/// How long [`Connection::close`] waits for a server that does not answer.
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);

/// One session with a server.
pub struct Connection {
    wire: Wire,
    /// Which of those in the settings has answered.
    server: settings::ServerEntry,
    canceller: Canceller,
    server_version: u32,
    state: SessionState,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum SessionState {
    Idle,
    /// A query is under way, though its future may have been dropped.
    Busy,
    Broken,
}

impl Connection {
    /// Connects to the first suitable server that `settings` lists.
    pub async fn connect(settings: &Settings) -> Result<Self, Error> {
        Ok(startup::connect(settings).await?)
    }

    /// Runs statements and returns the rows of the last one.
    ///
    /// Dropping the future leaves the query running. The next call waits for it to end, which a
    /// [`Canceller`] hastens, and discards its result.
    pub async fn query(&mut self, statements: &str) -> Result<Vec<Row>, Error> {
        self.command(statements).await?;
        Ok(self.finish_query().await?)
    }

    /// Sends a command, once whatever is left of the last answer has been read.
    /// [`Connection::event`] then gives its answer.
    pub async fn command(&mut self, text: &str) -> Result<(), Error> {
        if self.state == SessionState::Busy {
            match self.finish_query().await {
                Err(failure) if self.state == SessionState::Broken => return Err(failure.into()),
                _abandoned => {}
            }
        }
        if self.state == SessionState::Broken {
            return Err(Failure::Broken.into());
        }
        self.wire.queue(|out| frontend::query(text, out))?;
        self.state = SessionState::Busy;
        Ok(())
    }

    /// The warnings that the server has sent since the last call.
    pub fn take_notices(&mut self) -> Vec<String> {
        self.wire.take_warnings()
    }

    /// The server's major version, such as 17.
    pub fn server_version(&self) -> Major {
        Major(self.server_version)
    }

    /// A handle that interrupts whatever query this session is running.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Ends the session and any abandoned query. A server drops the session's temporary slots
    /// before it closes its end, so they are gone on return unless it has stopped answering.
    pub async fn close(mut self) {
        let goodbye = async {
            if self.state == SessionState::Busy {
                let _ = self.canceller.cancel().await;
            }
            self.wire.terminate().await;
        };
        let _ = tokio::time::timeout(CLOSE_PATIENCE, goodbye).await;
    }

    async fn finish_query(&mut self) -> Result<Vec<Row>, Failure> {
        let mut report = None;
        let outcome = self.read_until_ready(&mut report).await;
        self.state = match outcome {
            Ok(_) => SessionState::Idle,
            Err(_) => SessionState::Broken,
        };
        // A fatal error says more than the end of the stream that follows it.
        report.map_or(outcome, |report| Err(Failure::Server(report)))
    }

    async fn read_until_ready(
        &mut self,
        report: &mut Option<ServerReport>,
    ) -> Result<Vec<Row>, Failure> {
        let (mut rows, mut completed) = (Vec::new(), Vec::new());
        loop {
            match self.wire.receive().await? {
                Message::RowDescription(_) | Message::EmptyQueryResponse => {}
                Message::DataRow(body) => rows.push(Row::new(&body)?),
                Message::CommandComplete(_) => completed = mem::take(&mut rows),
                Message::ErrorResponse(body) => *report = Some(ServerReport::new(body.fields())?),
                Message::ReadyForQuery(_) => return Ok(completed),
                _ => return Err(Failure::unexpected("in answer to a query")),
            }
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Connection")
            .field("server_version", &self.server_version)
            .field("state", &self.state)
            .finish_non_exhaustive()
    }
}

/// Quotes `text` as an SQL string, whatever `standard_conforming_strings` is.
pub fn quote_literal(text: &str) -> String {
    postgres_protocol::escape::escape_literal(text)
}

/// Quotes `name` as an SQL identifier.
pub fn quote_identifier(name: &str) -> String {
    postgres_protocol::escape::escape_identifier(name)
}
