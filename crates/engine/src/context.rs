//! What the caller gives to every operation.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use blockio::Disk;
use blockio::internal::LocationSettings;

use crate::shell::quoted_for_server;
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
    #[doc(hidden)]
    pub cluster: Option<NamedCluster>,
    /// In place of the real files, for tests that inject faults.
    #[doc(hidden)]
    pub disk: Option<Disk>,
    #[doc(hidden)]
    pub host: Option<Arc<dyn Host>>,
    pub(crate) on_event: Arc<dyn Fn(Event) + Send + Sync>,
    is_cancelled: Arc<AtomicBool>,
}

/// The entry of the configuration file that has named the repository.
#[derive(Clone, Debug)]
pub struct NamedCluster {
    /// As in `[cluster.NAME]`.
    pub name: String,
    /// Absolute. Absent for the usual one.
    pub file: Option<PathBuf>,
    /// Whether the entry has also named all of the context's keys.
    pub names_keys: bool,
    /// The same for its settings for storage.
    pub names_storage: bool,
}

impl NamedCluster {
    /// The configuration file, unless another is named.
    pub const USUAL_FILE: &str = "/etc/pbackup.toml";

    /// The start of a `command` that a server runs for it.
    pub fn command_for_server(&self, program: &Path, command: &str) -> Vec<u8> {
        let quoted = |path: &Path| quoted_for_server(path.as_os_str().as_encoded_bytes());
        let mut words = vec![quoted(program), command.into()];
        words.extend(self.file.iter().flat_map(|file| ["--config".into(), quoted(file)]));
        words.extend(["--cluster".into(), quoted(self.name.as_ref())]);
        words.join(&b' ')
    }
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
            cluster: None,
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

    /// The same, with each event passed through `change`.
    #[doc(hidden)]
    #[must_use]
    pub fn changing_events(
        mut self,
        change: impl Fn(Event) -> Event + Send + Sync + 'static,
    ) -> Self {
        let listener = self.on_event;
        self.on_event = Arc::new(move |event| listener(change(event)));
        self
    }

    /// For what happens between operations.
    #[doc(hidden)]
    pub fn emit(&self, event: Event) {
        match &event {
            Event::Progress(_) | Event::FileParts { .. } => {}
            Event::Phase(text) => tracing::info!("{text}"),
            Event::Step(text) => tracing::info!("{text}"),
            Event::Notice(message) => tracing::info!("{message}"),
            Event::Stalled(message) => tracing::warn!("{message}"),
            Event::Warning(it) => tracing::warn!("[{}] {}", it.code, it.message),
        }
        (self.on_event)(event);
    }

    #[doc(hidden)]
    pub fn cancellation(&self) -> Option<Error> {
        let signalled = self.host.as_ref().and_then(|host| host.interruption());
        let is_cancelled = self.is_cancelled.load(Ordering::Relaxed);
        let message =
            signalled.or_else(|| is_cancelled.then(|| message!("the operation was cancelled")))?;
        Some(Error::new(crate::ErrorKind::Cancelled, message))
    }
}
