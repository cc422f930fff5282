//! Why an operation has failed.

use std::error::Error as StdError;
use std::fmt;

use postgres::connection;
use store::repository::RepositoryError;

use crate::Message;
use crate::refusal::Refusal;

/// An error of one kind, with a [`message!`].
#[doc(hidden)]
#[macro_export]
macro_rules! error {
    ($kind:ident, $($text:tt)*) => {
        $crate::Error::new($crate::ErrorKind::$kind, $crate::message!($($text)*))
    };
}

/// Returns an [`error!`].
#[doc(hidden)]
#[macro_export]
macro_rules! fail {
    ($($error:tt)*) => { return Err($crate::error!($($error)*)) };
}

/// The result of an operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation has failed. It displays as its [`Message`], which includes its causes.
#[derive(Debug)]
pub struct Error(Box<ErrorParts>);

#[derive(Debug)]
struct ErrorParts {
    kind: ErrorKind,
    message: Message,
    cause: Option<Box<dyn StdError + Send + Sync>>,
}

/// What a program can decide by. The words of a message may change from release to release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The options are wrong, or do not go together.
    Usage,
    /// It cannot be done, or not safely, as things stand. The hint says what to change.
    Refused,
    /// Another operation has the repository or the output. Try again later.
    Busy,
    /// [`init`](crate::init) has found a member of a repository there.
    AlreadyExists,
    /// Bytes were read, and are wrong.
    Damaged,
    /// A disk, an object store or a limit of the system was in the way. That may pass.
    Io,
    /// The PostgreSQL server could not be reached, or has refused. That may pass too.
    Server,
    /// [`Context::cancel`](crate::Context::cancel) or a signal has ended it.
    Cancelled,
}

impl Error {
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: Message) -> Self {
        Self(Box::new(ErrorParts { kind, message, cause: None }))
    }

    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What to tell a person.
    pub fn message(&self) -> &Message {
        &self.0.message
    }

    /// The error of another type that this was made from.
    pub(crate) fn cause<T: StdError + 'static>(&self) -> Option<&T> {
        self.0.cause.as_ref()?.downcast_ref()
    }

    /// Says what was being done.
    pub(crate) fn during(mut self, outer: Message) -> Self {
        let Message { text, detail, hint } = &mut self.0.message;
        *text = format!("{}: {text}", outer.text);
        for (own, added) in [(detail, outer.detail), (hint, outer.hint)] {
            *own = own.take().into_iter().chain(added).reduce(|own, added| own + " " + &added);
        }
        self
    }

    pub(crate) fn from_boxed(cause: Box<dyn StdError + Send + Sync>) -> Self {
        let cause = match cause.downcast::<Self>() {
            Ok(error) => return *error,
            Err(cause) => cause,
        };
        let chain = std::iter::successors(Some(&*cause as &dyn StdError), |it| (*it).source());
        let message = Message::of(Vec::from_iter(chain.map(ToString::to_string)).join(": "));
        Self(Box::new(ErrorParts { kind: kind_of(&*cause), message, cause: Some(cause) }))
    }
}

fn kind_of(cause: &(dyn StdError + 'static)) -> ErrorKind {
    use RepositoryError::{Absent, AlreadyMember, InUse, NotFound, SecondTake};
    use store::Error::{Damaged, DestinationsFull, Io, OutputInUse, Repository, Unreadable};
    match (cause.downcast_ref(), cause.downcast_ref()) {
        (Some(Damaged { .. } | Unreadable { .. }), _) => ErrorKind::Damaged,
        (Some(Io(_) | DestinationsFull { .. }), _) => ErrorKind::Io,
        (Some(Repository(Absent { .. } | NotFound { .. })), _) => ErrorKind::Io,
        (Some(Repository(InUse(_) | SecondTake(_)) | OutputInUse(_)), _) => ErrorKind::Busy,
        (Some(Repository(AlreadyMember(_))), _) => ErrorKind::AlreadyExists,
        (_, Some(Refusal::Trouble(..) | Refusal::Scratch(_))) => ErrorKind::Io,
        (_, Some(Refusal::UnreadableHistory(..))) => ErrorKind::Damaged,
        (Some(_), _) | (_, Some(_)) => ErrorKind::Refused,
        _ if cause.is::<connection::Error>() => ErrorKind::Server,
        _ if cause.is::<connection::SettingsError>() => ErrorKind::Refused,
        _ if cause.is::<postgres::FormatError>() => ErrorKind::Damaged,
        _ => ErrorKind::Io,
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.message.fmt(out)
    }
}

impl StdError for Error {}

macro_rules! causes {
    ($($cause:ty),*) => {$(
        #[doc(hidden)]
        impl From<$cause> for Error {
            fn from(cause: $cause) -> Self {
                Self::from_boxed(Box::new(cause))
            }
        }
    )*};
}

causes!(Refusal, store::Error, blockio::Error, blockio::Stopped, std::io::Error);
causes!(connection::Error, connection::SettingsError, postgres::FormatError);

#[doc(hidden)]
impl From<RepositoryError> for Error {
    fn from(cause: RepositoryError) -> Self {
        store::Error::from(cause).into()
    }
}

pub trait During<T> {
    /// Puts what was being done before the text of an error.
    fn during(self, doing: impl FnOnce() -> Message) -> Result<T>;
}

impl<T, E: Into<Error>> During<T> for Result<T, E> {
    fn during(self, doing: impl FnOnce() -> Message) -> Result<T> {
        self.map_err(|error| error.into().during(doing()))
    }
}
