//! What can go wrong once the settings are known. Each message is one line and has its cause.

use std::path::PathBuf;
use std::{fmt, io};

use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::ErrorFields;

const REPORT_FIELD_CHARS_MAX: usize = 2000;

/// A failure to connect or to run a query.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] Failure);

impl Error {
    /// Whether the server asked for a password and there was none, so that a prompt would help.
    pub fn needs_password(&self) -> bool {
        matches!(self.0.last(), Failure::NoPassword { .. })
    }

    /// The five-character code, if the server reported the error.
    pub fn sqlstate(&self) -> Option<&str> {
        self.0.sqlstate()
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("could not connect to {server}: {cause}")]
    Connect { server: String, cause: Box<Failure> },
    #[error("{0}; then {1}")]
    Both(Box<Failure>, Box<Failure>),
    #[error("{}; check the host name", describe(.0))]
    Resolve(io::Error),
    #[error("{}; check that the server is running and listens there", describe(.0))]
    Unreachable(io::Error),
    #[error("no answer in time; check the network, or raise connect_timeout")]
    Timeout,
    #[error("could not cancel the query: the server did not answer in time")]
    CancelTimeout,
    #[error("the server is {found}, which target_session_attrs rules out")]
    Unsuitable { found: &'static str },
    #[error("the server runs as {found:?}, but requirepeer is {wanted:?}")]
    WrongPeer { wanted: String, found: String },
    #[error("the server does not offer TLS, which sslmode demands; turn on ssl in the server")]
    NoTls,
    #[error("could not set up TLS: {0}")]
    Tls(String),
    #[error("could not use {path:?} as {keyword}: {problem}")]
    TlsFile { keyword: &'static str, path: PathBuf, problem: String },
    #[error("the server wants a password for user {user:?}; put it in ~/.pgpass or PGPASSWORD")]
    NoPassword { user: String },
    #[error("{0}")]
    Authentication(String),
    #[error("{0}")]
    Server(ServerReport),
    #[error("lost the connection to the server: {}; see the server's log", describe(.0))]
    Lost(io::Error),
    #[error("the connection to the server was lost earlier; connect again")]
    Broken,
    #[error("the server broke the protocol: {0}; check that it is PostgreSQL")]
    Protocol(String),
    #[error("could not send text to the server: {0}")]
    Unsendable(io::Error),
    #[error("column {index} of the server's answer {problem}")]
    Column { index: usize, problem: String },
}

impl Failure {
    pub(super) fn unexpected(when: &str) -> Self {
        Self::Protocol(format!("unexpected message {when}"))
    }

    pub(super) fn malformed(cause: io::Error) -> Self {
        Self::Protocol(one_line(&cause.to_string()))
    }

    pub(super) fn then(self, later: Self) -> Self {
        Self::Both(Box::new(self), Box::new(later))
    }

    /// The failure that ended a series of attempts.
    pub(super) fn last(&self) -> &Self {
        match self {
            Self::Connect { cause, .. } | Self::Both(_, cause) => cause.last(),
            _ => self,
        }
    }

    pub(super) fn sqlstate(&self) -> Option<&str> {
        match self.last() {
            Self::Server(report) => Some(&report.sqlstate),
            _ => None,
        }
    }
}

/// An error or a notice from the server.
#[derive(Debug, Default)]
pub(super) struct ServerReport {
    pub(super) is_warning: bool,
    sqlstate: String,
    /// The message, its detail and its hint.
    parts: [String; 3],
}

impl ServerReport {
    pub(super) fn new(mut fields: ErrorFields<'_>) -> Result<Self, Failure> {
        let mut report = Self::default();
        while let Some(field) = fields.next().map_err(Failure::malformed)? {
            // Before the session starts, text comes in the server's encoding.
            let value = one_line(&String::from_utf8_lossy(field.value_bytes()));
            match field.type_() {
                b'V' => report.is_warning = value == "WARNING",
                b'C' => report.sqlstate = value,
                b'M' => report.parts[0] = value,
                b'D' => report.parts[1] = as_clause(&value),
                b'H' => report.parts[2] = as_clause(&value),
                _ => {}
            }
        }
        Ok(report)
    }
}

impl fmt::Display for ServerReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [message, additions @ ..] = &self.parts;
        formatter.write_str(message)?;
        let mut additions = additions.iter().filter(|part| !part.is_empty());
        additions.try_for_each(|part| write!(formatter, "; {part}"))
    }
}

/// The operating system's words, fit for the middle of a line.
pub(super) fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    as_clause(text.split(" (os error").next().unwrap_or(&text))
}

/// Keeps text from outside short, and away from the terminal's control codes.
pub(super) fn one_line(text: &str) -> String {
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    let characters = text.chars().take(REPORT_FIELD_CHARS_MAX);
    characters.map(printable).collect()
}

/// Drops a sentence's full stop and its capital, unless that starts an acronym.
fn as_clause(sentence: &str) -> String {
    let mut clause = sentence.strip_suffix('.').unwrap_or(sentence).to_owned();
    if matches!(clause.as_bytes(), [b'A'..=b'Z', b'a'..=b'z' | b' ', ..]) {
        clause[..1].make_ascii_lowercase();
    }
    clause
}
