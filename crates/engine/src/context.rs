//! What the caller gives to every operation.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use blockio::Disk;
use blockio::internal::LocationSettings;

use crate::{Error, Event, Message};

/// What all operations share: where their events go, and what they may use of this host.
/// One can serve any number of operations, in turn or at once.
#[derive(Clone)]
pub struct Context {
    /// Threads that read, check and compress; by default one for each core. Limits on memory and
    /// open files may make them fewer.
    pub jobs: Option<NonZeroUsize>,
    /// Files of age secret keys, to read what is encrypted.
    pub identity_files: Vec<PathBuf>,
    /// Where a compressed tar by pg_basebackup is unpacked; by default `TMPDIR`.
    pub temp_dir: PathBuf,
    /// The `pbackup` program, as a restored server is to run it; by default from its `PATH`.
    pub program: PathBuf,
    /// After this long without an answer, a member of a repository is absent; by default 30 s.
    pub member_timeout: Duration,
    /// Settings for places in S3, in Azure and on SFTP servers. A later or longer location wins.
    pub storage: Vec<LocationSettings>,
    /// How often [`Event::Progress`] comes, if at all; by default each second.
    pub progress_interval: Option<Duration>,
    /// In place of the real files, for tests that inject faults.
    #[doc(hidden)]
    pub disk: Option<Disk>,
    #[doc(hidden)]
    pub host: Option<Arc<dyn Host>>,
    pub(crate) on_event: Arc<dyn Fn(Event) + Send + Sync>,
    is_cancelled: Arc<AtomicBool>,
}

/// A program that has its process to itself, and so can do what a library must not.
pub trait Host: Send + Sync {
    /// Asked several times a second. An answer cancels the operation.
    fn interruption(&self) -> Option<Message>;

    /// From now on, Ctrl-C at the terminal is for a program that the operation runs.
    fn share_terminal(&self);

    /// A thread was left in a call that hangs, and may keep the process from ending.
    fn note_stuck_thread(&self);

    /// Ends the process with `error`, because the operation cannot return.
    fn abandon(&self, error: Error) -> !;

    /// Gives nothing if nobody can be asked, or once `is_stopped`.
    fn password(&self, user: &str, is_stopped: &dyn Fn() -> bool) -> Result<Option<String>, Error>;
}

impl Context {
    /// `on_event` is called on any of the operation's threads, which waits for it.
    pub fn new(on_event: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self {
            jobs: None,
            identity_files: Vec::new(),
            temp_dir: std::env::temp_dir(),
            program: "pbackup".into(),
            member_timeout: Duration::from_secs(30),
            storage: Vec::new(),
            progress_interval: Some(Duration::from_secs(1)),
            disk: None,
            host: None,
            on_event: Arc::new(on_event),
            is_cancelled: Arc::default(),
        }
    }

    /// Has every operation of this context and its clones clean up and fail, now and from now on.
    /// One that is just about to end may still succeed.
    ///
    /// ```
    /// use pbackup_engine::{Context, ErrorKind, RepositoryOptions};
    ///
    /// let context = Context::new(|_| ());
    /// context.clone().cancel();
    /// let result = pbackup_engine::list(&RepositoryOptions::new(["/mnt/a/pg"]), &context);
    /// assert_eq!(result.unwrap_err().kind(), ErrorKind::Cancelled);
    /// ```
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    pub(crate) fn cancellation(&self) -> Option<Error> {
        let signalled = self.host.as_ref().and_then(|host| host.interruption());
        let is_cancelled = self.is_cancelled.load(Ordering::Relaxed);
        let message =
            signalled.or_else(|| is_cancelled.then(|| message!("the operation was cancelled")))?;
        Some(Error::new(crate::ErrorKind::Cancelled, message))
    }
}
