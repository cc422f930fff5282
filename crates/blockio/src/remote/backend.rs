//! What each kind of remote storage has to do.
//!
//! A call is one attempt. It may be made again after any failure, even if it had taken effect.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use jiff::Timestamp;

use crate::metadata::Space;
use crate::{Metadata, Mode};

pub const MEBIBYTE: usize = 1 << 20;

pub type Attempted<T> = Result<T, Setback>;

/// Why an attempt has failed.
#[derive(Debug)]
pub enum Setback {
    /// Another may succeed.
    Passing(String),
    Final(io::Error),
}

impl<E: Into<io::Error>> From<E> for Setback {
    fn from(error: E) -> Self {
        Self::Final(error.into())
    }
}

impl Setback {
    pub fn refused(kind: io::ErrorKind, text: impl Into<String>) -> Self {
        Self::Final(io::Error::new(kind, text.into()))
    }

    pub fn other(text: impl Into<String>) -> Self {
        Self::refused(io::ErrorKind::Other, text)
    }

    pub fn is(&self, kind: io::ErrorKind) -> bool {
        matches!(self, Self::Final(error) if error.kind() == kind)
    }
}

/// Turns "it is not there" into success.
pub fn unless_missing(result: Attempted<()>) -> Attempted<()> {
    result
        .or_else(|setback| if setback.is(io::ErrorKind::NotFound) { Ok(()) } else { Err(setback) })
}

tokio::task_local! {
    pub static PULSE: Pulse;
}

/// Shows that an attempt is moving bytes. One that shows nothing for long is given up, however
/// long a slow one may take.
#[derive(Clone, Default)]
pub struct Pulse(Arc<AtomicBool>);

impl Pulse {
    /// That of the attempt which the caller is part of.
    pub fn current() -> Self {
        PULSE.try_with(Clone::clone).unwrap_or_default()
    }

    pub fn beat(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether it has beaten since the last call.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

/// How the kinds of storage differ.
#[derive(Clone, Copy)]
pub struct BackendTraits {
    /// Of one object.
    pub parts_max: u64,
    /// On a slow link.
    pub part_bytes_min: usize,
    /// Until the link's speed is known.
    pub part_bytes_usual: usize,
    /// On a fast link.
    pub part_bytes_max: usize,
    /// Keys in one call of [`Backend::remove`].
    pub removals_max: usize,
    /// An attempt without a [`Pulse`] for this long has failed. Without it, the retries choose.
    pub silence_max: Option<Duration>,
    /// What to check if the store cannot be reached.
    pub advice: &'static str,
}

/// What an object is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ObjectRole {
    /// A restore may need it. It gets the location's lock and storage class, and is never hidden
    /// behind a delete marker while it is locked.
    #[default]
    Stored,
    /// It tells other commands something for a while.
    Note,
    /// The same, and it need not even be durable.
    Lease,
}

/// One writing of one object.
#[derive(Clone)]
pub struct Draft {
    pub key: String,
    pub mode: Mode,
    pub role: ObjectRole,
    /// Tells it from every other writing of that key.
    pub stamp: String,
}

impl Draft {
    pub fn new(key: &str, mode: Mode, role: ObjectRole) -> Self {
        Self { key: key.into(), mode, role, stamp: format!("{:016x}", fastrand::u64(..)) }
    }
}

/// A stretch of a [`Draft`].
pub struct DraftPart {
    /// From zero.
    pub index: usize,
    pub offset: u64,
    pub bytes: Bytes,
}

/// Something directly inside a folder.
#[derive(Clone)]
pub struct FolderEntry {
    pub name: String,
    pub metadata: Metadata,
    /// Changes whenever the content does, if the store has such a thing.
    pub tag: Option<String>,
    /// Whether it can be read only after a request to bring it back.
    pub is_cold: bool,
}

impl FolderEntry {
    pub fn of(name: String, metadata: Metadata) -> Self {
        Self { name, metadata, tag: None, is_cold: false }
    }
}

/// A part of a listing.
pub struct ListingPage<T, C = String> {
    pub entries: Vec<T>,
    /// Where to go on, unless it is the last.
    pub next: Option<C>,
}

/// What a read has brought.
#[derive(Clone)]
pub struct ObjectBytes {
    /// All of the range that the object has.
    pub bytes: Bytes,
    pub object_bytes: u64,
    /// As in a [`FolderEntry`].
    pub tag: Option<String>,
}

/// An object, or one version of it.
#[derive(Clone, PartialEq, Eq)]
pub struct VersionedKey {
    pub key: String,
    pub version: Option<String>,
}

#[async_trait]
pub trait Backend: Send + Sync {
    fn traits(&self) -> BackendTraits;

    async fn stat(&self, key: &str) -> Attempted<Metadata>;

    async fn list(&self, key: &str, from: Option<String>) -> Attempted<ListingPage<FolderEntry>>;

    /// `range` is not empty.
    async fn read(&self, key: &str, range: Range<u64>) -> Attempted<ObjectBytes>;

    /// Makes the object appear whole, in place of any other.
    async fn put(&self, draft: &Draft, bytes: Bytes) -> Attempted<()>;

    /// Begins an upload in parts, and returns its id.
    async fn begin(&self, draft: &Draft) -> Attempted<String>;

    /// Returns a receipt. The part then outlasts a restart of the store.
    async fn put_part(&self, draft: &Draft, id: &str, part: &DraftPart) -> Attempted<String>;

    /// Makes the object appear. It succeeds only if this very draft has the name.
    async fn complete(
        &self,
        draft: &Draft,
        id: &str,
        receipts: &[String],
        bytes: u64,
    ) -> Attempted<()>;

    async fn abort(&self, draft: &Draft, id: &str) -> Attempted<()>;

    /// What is missing counts as removed. `Unsupported` asks for one key at a time.
    async fn remove(&self, targets: &[VersionedKey]) -> Attempted<()>;

    /// Makes it and what is missing above it, durably, and says whether it was missing.
    async fn make_directory(&self, _key: &str, _mode: Mode) -> Attempted<bool> {
        Ok(true)
    }

    async fn remove_directory(&self, _key: &str) -> Attempted<()> {
        Ok(())
    }

    /// Makes the names in it durable.
    async fn sync_directory(&self, _key: &str) -> Attempted<()> {
        Ok(())
    }

    async fn set_mode(&self, _key: &str, _mode: Mode) -> Attempted<()> {
        Ok(())
    }

    async fn space(&self, _key: &str) -> Attempted<Option<Space>> {
        Ok(None)
    }

    fn locking(&self) -> Option<&dyn Locking> {
        None
    }
}

/// An entry of the history of a key.
#[derive(Clone)]
pub struct ObjectVersion {
    pub id: VersionedKey,
    pub is_latest: bool,
    /// Absent for a delete marker.
    pub tag: Option<String>,
}

/// What keeps a version from being deleted today.
#[derive(Clone, Default)]
pub struct Protection {
    /// The end of its retention, and the name of the mode.
    pub retention: Option<(Timestamp, String)>,
    pub is_held: bool,
    /// Whether it has a retention time, even one that has ended.
    pub was_retained: bool,
    /// Whether pbackup wrote it, or what it is a copy of.
    pub is_ours: bool,
}

/// S3's Object Lock.
#[async_trait]
pub trait Locking: Send + Sync {
    /// Until when an object that is written now is to be locked, if we set that.
    fn wanted_until(&self) -> Option<Timestamp>;

    /// Whether any answer has shown an object's lock.
    fn has_shown_lock(&self) -> bool;

    /// Whether the bucket can have locks, as far as our keys may know.
    async fn is_enabled(&self) -> Attempted<bool>;

    /// Of all keys that start with `prefix`, at any depth. Each key has its newest first.
    async fn versions(
        &self,
        prefix: &str,
        from: Option<VersionedKey>,
    ) -> Attempted<ListingPage<ObjectVersion, VersionedKey>>;

    async fn protection(&self, id: &VersionedKey) -> Attempted<Protection>;

    /// Without a `mode`, it gets the location's.
    async fn retain(&self, key: &str, until: Timestamp, mode: Option<&str>) -> Attempted<()>;
}

/// The key of `name` in the folder `key`. With an empty name, the prefix of all in it.
pub fn inside(key: &str, name: &str) -> String {
    if key.is_empty() { name.into() } else { format!("{key}/{name}") }
}

/// The folder of `key`, and its name there.
pub fn split(key: &str) -> (&str, &str) {
    key.rsplit_once('/').unwrap_or(("", key))
}
