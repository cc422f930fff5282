//! A backup in any format, read as its logical tree. It holds what the readers in `format` share.

mod cache;
mod cluster;
mod defects;
mod file;
mod item;
pub(crate) mod listing;
mod opener;
mod overview;
mod read_log;
mod volumes;
pub(crate) mod wal;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use postgres::manifest::Digest;
use postgres::tablespace::Tablespace;

use self::cache::DecodedFrame;
pub use self::cluster::Cluster;
use self::defects::Defects;
pub use self::defects::{Defect, DefectText};
pub use self::file::{FileWindow, StoredFile, stream_file};
pub use self::item::{Item, ItemPlace, Streamed};
pub use self::opener::{Access, Opener, not_requiring_wal, searching_by_name, thinning_chains};
pub use self::overview::{Overview, copy_whole, read_catalog, read_manifest, require_digest};
pub use self::volumes::{FramePlace, LoneFrame, Volumes};
use crate::hashes::{PACK_BYTES_MAX, pack_path};
use crate::{Area, BlockHash, Error, Format, FrameNumber, HashRange, Origin, Record, Result};

/// What a format's reader finds in a directory.
#[derive(Default)]
pub(crate) struct Container {
    pub items: Vec<Item>,
    pub volumes: Option<Volumes>,
    /// Directories that are read, beside the destinations.
    pub linked_directories: Vec<PathBuf>,
}

/// A complete backup, open for reading.
pub struct Backup {
    pub(crate) opener: Opener,
    pub(crate) overview: Overview,
    /// In the order of [`crate::Entry::key`].
    items: Vec<Item>,
    /// Whether it has only the files that the newest backup of its chain takes something from.
    pub(crate) is_thinned: bool,
    has_hashes: bool,
    volumes: Option<Volumes>,
    linked_directories: Vec<PathBuf>,
    /// Set last, since reading it needs the rest.
    identity: Option<(Origin, Option<Cluster>)>,
    unverified_bytes: AtomicU64,
    /// Names its hash packs in the opener's cache.
    pack_cache_id: u64,
}

impl Backup {
    /// It knows its origin only if it has our record, until it is [identified](Self::identify).
    pub(crate) fn new(opener: &Opener, mut overview: Overview, found: Container) -> Result<Self> {
        let Container { mut items, volumes, linked_directories } = found;
        if let Some(manifest) = &mut overview.manifest {
            manifest.files = Vec::new();
        }
        items.sort_by(|a, b| a.entry.key().cmp(&b.entry.key()));
        let origin = overview.record.as_ref().map(|record| record.origin.clone());
        listing::check_shape(&items, origin.as_ref().is_none_or(|it| it.cluster.is_some()))
            .map_err(|detail| Error::damaged(&overview.path, detail))?;
        Ok(Self {
            opener: opener.clone(),
            overview,
            has_hashes: items.iter().any(|item| item.hashes.is_some()),
            items,
            is_thinned: false,
            volumes,
            linked_directories,
            identity: origin.map(|origin| (origin, None)),
            unverified_bytes: AtomicU64::new(0),
            pack_cache_id: opener.cache.join(false),
        })
    }

    /// Reads its cluster's key files, and marks the WAL that it lacks.
    pub(crate) fn identify(mut self) -> Result<Self> {
        self.require_key()?;
        self.identity = Some(cluster::identify(&self)?);
        if self.opener.requires_wal {
            cluster::require_wal(&mut self)?;
        }
        Ok(Self { unverified_bytes: AtomicU64::new(0), ..self })
    }

    /// The directory by which it was opened.
    pub fn path(&self) -> &Path {
        &self.overview.path
    }

    /// Whether its files need a key.
    pub fn is_encrypted(&self) -> bool {
        self.record().is_some_and(Record::is_encrypted)
    }

    /// Fails if it is encrypted, and its opener lacks the key.
    pub fn require_key(&self) -> Result<()> {
        let recipients = self.record().map_or(&[][..], |record| &record.recipients);
        self.opener.keys.require_one_of(recipients, self.path())
    }

    /// Its container.
    pub fn format(&self) -> Format {
        self.overview.format
    }

    /// Our record; absent if PostgreSQL's tools wrote the backup.
    pub fn record(&self) -> Option<&Record> {
        self.overview.record.as_ref()
    }

    /// Names the state of the source that it holds.
    pub fn state_id(&self) -> Digest {
        self.overview.state_id()
    }

    /// Whether it holds only what changed since another backup.
    pub fn is_incremental(&self) -> bool {
        self.origin().parent.is_some() || self.cluster().and_then(Cluster::parent_start).is_some()
    }

    /// Whether it has hashes of its blocks.
    pub fn has_hashes(&self) -> bool {
        self.has_hashes
    }

    /// The hashes of `blocks` among those that `item` stores, if the backup has any for it.
    pub(crate) fn hashes(&self, item: &Item, blocks: Range<u64>) -> Result<Option<Vec<BlockHash>>> {
        let Some(HashRange { pack, first }) = item.hashes else { return Ok(None) };
        let missing = || self.unreadable(item, "the hashes of its blocks are missing");
        let stored = self.find(Area::Meta, &pack_path(pack)).ok_or_else(missing)?;
        let size = stored.entry.size().min(PACK_BYTES_MAX as u64) as usize;
        let slot = self.opener.cache.slot((self.pack_cache_id, FrameNumber(pack)), size);
        let mut slot = slot.lock();
        let pack = match &mut *slot {
            Some(pack) => pack,
            empty => {
                let bytes = self.read_small(stored, PACK_BYTES_MAX)?;
                empty.insert(DecodedFrame { bytes, checked_piece: None })
            }
        };
        let hashes = pack.bytes.as_chunks().0.get(first as usize..);
        let hashes = hashes.and_then(|all| all.get(blocks.start as usize..blocks.end as usize));
        Ok(Some(hashes.ok_or_else(missing)?.iter().copied().map(BlockHash).collect()))
    }

    /// What it was taken from.
    pub fn origin(&self) -> &Origin {
        &self.identity.as_ref().expect("set when opened").0
    }

    /// Its cluster's key files; absent for an ordinary directory.
    pub fn cluster(&self) -> Option<&Cluster> {
        self.identity.as_ref().and_then(|identity| identity.1.as_ref())
    }

    /// Both trees, each directory before what it holds.
    pub fn items(&self) -> &[Item] {
        &self.items
    }

    /// Forgets each item that is not `kept`.
    pub(crate) fn thin(&mut self, kept: &[bool]) {
        let mut kept = kept.iter();
        self.items.retain(|_| kept.next() == Some(&true));
        self.items.shrink_to_fit();
        self.is_thinned = true;
    }

    /// Those that lie outside `pg_tblspc`.
    pub fn tablespaces(&self) -> Vec<Tablespace> {
        self.items.iter().filter_map(|item| item.entry.tablespace()).collect()
    }

    /// The item at `path`.
    pub fn find(&self, area: Area, path: &Path) -> Option<&Item> {
        listing::find(&self.items, area, path)
    }

    /// Every directory that reading it touches.
    pub fn directories(&self) -> Vec<PathBuf> {
        self.overview.located.iter().flatten().chain(&self.linked_directories).cloned().collect()
    }

    /// Whether any part of it lies on another host.
    #[doc(hidden)]
    pub fn is_remote(&self) -> bool {
        self.overview.located.iter().flatten().any(|directory| blockio::is_object(directory))
    }

    /// Fails if `item` is known to be unreadable without reading it.
    pub fn require(&self, item: &Item) -> Result<()> {
        let loss = match (&item.place, &self.volumes) {
            (ItemPlace::Lost(reason), _) => Some(reason.clone()),
            (ItemPlace::Pieces(pieces), Some(volumes)) => {
                pieces.iter().try_for_each(|piece| volumes.require_reachable(piece.frame))?;
                pieces.iter().find_map(|piece| volumes.loss(piece.frame))
            }
            _ => None,
        };
        loss.map_or(Ok(()), |detail| Err(self.unreadable(item, detail)))
    }

    /// Opens a file of this backup.
    pub fn open_file<'a>(&'a self, item: &'a Item) -> Result<StoredFile<'a>> {
        self.require(item)?;
        StoredFile::open(self, item)
    }

    /// Says that a file will soon be read, up to `bytes_max`.
    #[doc(hidden)]
    pub fn read_ahead(&self, item: &Item, bytes_max: u64) {
        if let Ok(file) = self.open_file(item) {
            file.read_ahead(0..item.entry.size().min(bytes_max));
        }
    }

    /// Checks the stored bytes that reading files has not touched: spare copies, parity and tar
    /// headers.
    /// What is wrong with them shows in [`Backup::defects`].
    pub fn audit(&self, jobs: usize) -> Result<()> {
        self.volumes.as_ref().map_or(Ok(()), |volumes| volumes.audit(jobs))
    }

    /// Like [`Backup::audit`] for all of an encrypted backup, without decrypting it. Says whether it
    /// has parity that makes up for all that is wrong with its volumes.
    #[doc(hidden)]
    pub fn audit_stored(&self, jobs: usize) -> Result<bool> {
        self.volumes.as_ref().map_or(Ok(false), |volumes| volumes.audit_whole(jobs))
    }

    /// What has been found wrong so far, apart from files that failed to read.
    pub fn defects(&self) -> Vec<Defect> {
        self.overview.defects()
    }

    /// Those of its [`Backup::defects`] that are only trouble with reading.
    #[doc(hidden)]
    pub fn troubles(&self) -> Vec<Defect> {
        self.overview.troubles()
    }

    /// Whether our record or catalog is damaged, which leaves only the manifest's checksums.
    pub fn has_lost_metadata(&self) -> bool {
        self.overview.has_lost_metadata
    }

    /// How many bytes were read for which the backup has no checksum.
    pub fn unverified_bytes(&self) -> u64 {
        self.unverified_bytes.load(Ordering::Relaxed)
    }

    /// For an error from reading `item`. Trouble stays what it is.
    fn blame(&self, item: &Item, error: impl Into<Error>) -> Error {
        match error.into() {
            error if error.is_trouble() => error,
            error => self.unreadable(item, error),
        }
    }

    pub(crate) fn unreadable(&self, item: &Item, detail: impl ToString) -> Error {
        Error::Unreadable {
            backup: self.path().to_owned(),
            file: item.entry.path.clone(),
            detail: detail.to_string(),
        }
    }
}
