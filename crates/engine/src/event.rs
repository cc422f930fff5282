//! What an operation reports while it runs.

use std::path::PathBuf;
use std::time::Duration;

use crate::{Message, Warning};

/// What an operation reports while it runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// How many bytes have moved.
    Progress(Progress),
    /// A step in which none move, such as the wait for a checkpoint.
    Phase(&'static str),
    /// Any other step, or a decision with its reason.
    Step(String),
    /// Worth knowing, and no cause for worry.
    Notice(Message),
    /// A destination, or the source, does not answer, which is why the operation does not end.
    Stalled(Message),
    /// The same one may come more than once.
    Warning(Warning),
    /// Which backups a file is made of, with the bytes from each.
    #[doc(hidden)]
    FileParts { path: PathBuf, bytes: u64, parts: Vec<(PathBuf, u64)> },
}

/// One pass over the data. An operation may make several, each from zero.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes of the source.
    pub done_bytes: u64,
    /// Zero until the files are listed. It grows with the WAL, and is never less than `done_bytes`.
    pub total_bytes: u64,
    /// Since the pass began.
    pub elapsed: Duration,
    /// Without the time before the files were listed, so a slow checkpoint does not count.
    pub bytes_per_second: f64,
    /// Whether the pass has succeeded, so that this is its last report.
    pub is_finished: bool,
}
