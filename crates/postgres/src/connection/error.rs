//! What can go wrong once the settings are known. Each message has its cause.

use std::io;
use std::path::PathBuf;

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
    #[error("{}", in_turn(.0, .1))]
    Both(Box<Failure>, Box<Failure>),
    #[error("{}\nhint: Check the host name.", describe(.0))]
    Resolve(io::Error),
    #[error("{}\nhint: Check that the server is running and listens there.", describe(.0))]
    Unreachable(io::Error),
    #[error("no answer in time\nhint: Check the network, or raise connect_timeout.")]
    Timeout,
    #[error("could not cancel the query: the server did not answer in time")]
    CancelTimeout,
    #[error("the server is {found}, which target_session_attrs rules out")]
    Unsuitable { found: &'static str },
    #[error("the server runs as {found:?}, but requirepeer is {wanted:?}")]
    WrongPeer { wanted: String, found: String },
    #[error(
        "the server does not offer TLS, which sslmode demands\nhint: Turn on ssl in the server."
    )]
    NoTls,
    #[error("could not set up TLS: {0}")]
    Tls(String),
    #[error("could not use {path:?} as {keyword}: {problem}")]
    TlsFile { keyword: &'static str, path: PathBuf, problem: String },
    #[error(
        "the server wants a password for user {user:?}\nhint: Put it in ~/.pgpass or PGPASSWORD."
    )]
    NoPassword { user: String },
    #[error("{0}")]
    Authentication(String),
    #[error("{0}")]
    Server(ServerReport),
    #[error("lost the connection to the server: {}\nhint: See the server's log.", describe(.0))]
    Lost(io::Error),
    #[error("the connection to the server was lost earlier\nhint: Connect again.")]
    Broken,
    #[error("the server broke the protocol: {0}\nhint: Check that it is a PostgreSQL server.")]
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

/// Both messages, and then each of their details and hints once.
fn in_turn(first: &Failure, later: &Failure) -> String {
    let (first, later) = (first.to_string(), later.to_string());
    let (mut first, mut later) = (first.lines(), later.lines());
    let messages = [first.next(), later.next()].map(Option::unwrap_or_default).join(", then ");
    let mut parts: Vec<_> = first.clone().collect();
    parts.extend(later.filter(|part| !first.clone().any(|earlier| earlier == *part)));
    parts.sort_by_key(|part| part.starts_with("hint: "));
    parts.iter().fold(messages, |text, part| text + "\n" + part)
}

/// An error or a notice from the server.
#[derive(Debug, Default, thiserror::Error)]
#[error("{message}{detail}{hint}")]
pub(super) struct ServerReport {
    pub(super) is_warning: bool,
    sqlstate: String,
    message: String,
    /// With its label, unless it is empty. So is the hint.
    detail: String,
    hint: String,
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
                b'M' => report.message = value,
                b'D' if !value.is_empty() => report.detail = format!("\ndetail: {value}"),
                b'H' if !value.is_empty() => report.hint = format!("\nhint: {value}"),
                _ => {}
            }
        }
        Ok(report)
    }
}

/// The operating system's words, fit for the middle of a line.
pub(super) fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    let words = text.split(" (os error").next().unwrap_or(&text);
    let mut clause = words.strip_suffix('.').unwrap_or(words).to_owned();
    // An acronym keeps its capital.
    if matches!(clause.as_bytes(), [b'A'..=b'Z', b'a'..=b'z' | b' ', ..]) {
        clause[..1].make_ascii_lowercase();
    }
    clause
}

/// Keeps text from outside short, and away from the terminal's control codes.
pub(super) fn one_line(text: &str) -> String {
    let printable = |c: char| if c.is_control() { ' ' } else { c };
    let characters = text.chars().take(REPORT_FIELD_CHARS_MAX);
    characters.map(printable).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_in_turn_give_one_message_and_each_detail_and_hint_once() {
        let [a, b, c] = ["a\nhint: H.", "b\ndetail: D.\nhint: I.", "c\nhint: H."]
            .map(|text| Failure::Authentication(text.into()));
        assert_eq!(
            a.then(b).then(c).to_string(),
            "a, then b, then c\ndetail: D.\nhint: H.\nhint: I."
        );
    }
}
