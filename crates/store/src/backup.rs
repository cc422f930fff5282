//! Reading a backup in any format as its logical tree.

mod cache;
mod cluster;
mod defects;
mod file;
mod framed;
mod ledger;
mod listing;
mod overview;
mod plain;
pub(crate) mod standing;
pub(crate) mod stream;
mod striped;
mod tar;
pub(crate) mod wal;
mod whole;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use blockio::{Crc, Disk, File, Stop};
use compress::Codec;
use postgres::checksum::Checksum;
use postgres::manifest::{Digest, Manifest};
use postgres::tablespace::Tablespace;

use self::cache::{Decoded, FrameCache};
pub use self::cluster::Cluster;
pub use self::defects::Defect;
use self::defects::Defects;
pub use self::file::StoredFile;
pub(crate) use self::file::Window;
use self::framed::Volumes;
pub use self::overview::Overview;
pub(crate) use self::overview::{read_catalog, require_digest};
use crate::hashes::{PACK_BYTES_MAX, pack_path};
use crate::{
    Area, BlockHash, Entry, Error, Format, FrameNumber, HashRange, Keys, Origin, Record, Result,
    StoredPiece,
};

/// What a backup is opened for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    /// To check every stored byte. A compressed archive without an index is checked as it streams.
    Check,
    /// To read its small files and the headers of its incremental files.
    Plan,
    /// To read any range. A compressed archive without an index is unpacked below `temp_dir`.
    Read {
        /// The scratch files have no name, so none is ever left behind.
        temp_dir: PathBuf,
    },
}

/// Opens backups. Those from one opener share its cache of decoded frames.
#[derive(Clone)]
pub struct Opener {
    pub(crate) disk: Disk,
    stop: Stop,
    search: Vec<PathBuf>,
    access: Access,
    keys: Keys,
    /// Whether WAL that is missing counts as a loss.
    requires_wal: bool,
    pub(crate) cache: Arc<FrameCache>,
}

/// One entry of a backup, and where its bytes are.
pub struct Item {
    /// What it is.
    pub entry: Entry,
    /// From the manifest.
    checksum: Option<Checksum>,
    /// From our catalog.
    crc: Option<Crc>,
    pub(crate) hashes: Option<HashRange>,
    place: Place,
}

enum Place {
    /// In the file of that name.
    Tree,
    /// In frames.
    Pieces(Vec<StoredPiece>),
    /// In an uncompressed archive, or a scratch file.
    Range { file: Arc<File>, offset: u64 },
    /// They streamed past; this is what was kept.
    Streamed(Box<Streamed>),
    /// Nowhere, for this reason.
    Lost(String),
}

struct Streamed {
    head: Vec<u8>,
    crc: Crc,
    checksum: Option<Checksum>,
    archive: (Arc<File>, Codec),
    /// Where they start in the decoded archive.
    offset: u64,
}

impl Item {
    fn new(entry: Entry, place: Place) -> Self {
        Self { entry, checksum: None, crc: None, hashes: None, place }
    }

    /// Whether its bytes were checked when the backup was opened, and cannot be read again.
    pub fn was_streamed(&self) -> bool {
        matches!(self.place, Place::Streamed(_))
    }

    /// Small files share frames, so reading them in this order decodes each frame once.
    #[doc(hidden)]
    pub fn first_frame(&self) -> Option<crate::FrameNumber> {
        let Place::Pieces(pieces) = &self.place else { return None };
        Some(pieces.first()?.frame)
    }

    pub(crate) fn expected_crc(&self) -> Option<Crc> {
        match self.checksum {
            Some(Checksum::Crc32c(crc)) => Some(Crc(crc)),
            _ => self.crc,
        }
    }
}

/// What a format's module finds in a directory.
#[derive(Default)]
struct Container {
    items: Vec<Item>,
    volumes: Option<Volumes>,
    /// Directories that are read, beside the destinations.
    linked_directories: Vec<PathBuf>,
}

/// A complete backup, open for reading.
pub struct Backup {
    pub(crate) opener: Opener,
    pub(crate) overview: Overview,
    /// In the order of [`Entry::key`].
    items: Vec<Item>,
    volumes: Option<Volumes>,
    linked_directories: Vec<PathBuf>,
    /// Set last, since reading it needs the rest.
    identity: Option<(Origin, Option<Cluster>)>,
    unverified_bytes: AtomicU64,
    /// Names its hash packs in the opener's cache.
    pack_cache_id: u64,
}

impl Opener {
    /// `search` names more places to look for the parts of a backup.
    pub fn new(disk: &Disk, stop: &Stop, search: &[PathBuf], access: Access) -> Self {
        Self {
            disk: disk.clone(),
            stop: stop.clone(),
            search: search.to_vec(),
            access,
            keys: Keys::default(),
            requires_wal: true,
            cache: Arc::default(),
        }
    }

    /// The same, able to read what is encrypted to `keys`.
    #[must_use]
    pub fn with_keys(self, keys: &Keys) -> Self {
        Self { keys: keys.clone(), ..self }
    }

    /// Opens a backup to build on. Without its key, it has its list of files and no [`Cluster`].
    pub fn open_as_parent(&self, path: &Path) -> Result<Backup> {
        match self.open(path) {
            Err(error @ (Error::NoKey(_) | Error::WrongKey(_))) => {
                self.open_remains(path)?.ok_or(error)
            }
            result => result,
        }
    }

    /// Reads only what says what the backup at `path` is. Fails unless it is complete.
    pub fn overview(&self, path: &Path) -> Result<Overview> {
        Overview::read(self, path)
    }

    /// Reads a `backup_manifest` by itself.
    pub fn manifest(&self, path: &Path) -> Result<Manifest> {
        Ok(overview::read_manifest(&self.disk, path)?.0)
    }

    /// Opens the backup that `path` is a destination of.
    pub fn open(&self, path: &Path) -> Result<Backup> {
        let mut backup = self.list(path)?;
        backup.require_key()?;
        backup.identity = Some(cluster::identify(&backup)?);
        if self.requires_wal {
            cluster::require_wal(&mut backup);
        }
        backup.unverified_bytes = AtomicU64::new(0);
        Ok(backup)
    }

    /// Opens a backup of ours without reading its cluster's key files, to see what is left of it.
    pub fn open_remains(&self, path: &Path) -> Result<Option<Backup>> {
        let mut backup = self.list(path)?;
        backup.identity = backup.record().map(|record| (record.origin.clone(), None));
        Ok(backup.identity.is_some().then_some(backup))
    }

    fn list(&self, path: &Path) -> Result<Backup> {
        let mut overview = self.overview(path)?;
        let mut container = match overview.format {
            Format::Striped => striped::open(self, &overview)?,
            Format::Plain => plain::open(self, &mut overview)?,
            Format::Tar => tar::open(self, &mut overview)?,
        };
        if let Some(manifest) = &mut overview.manifest {
            manifest.files = Vec::new();
        }
        container.items.sort_by(|a, b| a.entry.key().cmp(&b.entry.key()));
        let is_cluster =
            overview.record.as_ref().is_none_or(|record| record.origin.cluster.is_some());
        listing::check_shape(&container.items, is_cluster)
            .map_err(|detail| Error::damaged(path, detail))?;
        Ok(Backup {
            opener: self.clone(),
            overview,
            items: container.items,
            volumes: container.volumes,
            linked_directories: container.linked_directories,
            identity: None,
            unverified_bytes: AtomicU64::new(0),
            pack_cache_id: self.cache.join(),
        })
    }
}

impl Backup {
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
        self.items.iter().any(|item| item.hashes.is_some())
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
                empty.insert(Decoded { bytes, checked_piece: None })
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

    /// Fails if `item` is known to be unreadable without reading it.
    pub fn require(&self, item: &Item) -> Result<()> {
        let loss = match (&item.place, &self.volumes) {
            (Place::Lost(reason), _) => Some(reason.clone()),
            (Place::Pieces(pieces), Some(volumes)) => {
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

    /// Checks the stored bytes that reading files has not touched: spare copies and tar headers.
    /// What is wrong with them shows in [`Backup::defects`].
    pub fn audit(&self, jobs: usize) -> Result<()> {
        self.volumes.as_ref().map_or(Ok(()), |volumes| volumes.audit(&self.overview.defects, jobs))
    }

    /// Like [`Backup::audit`] for all of an encrypted backup, without decrypting it.
    pub fn audit_encrypted(&self, jobs: usize) -> Result<()> {
        self.volumes
            .as_ref()
            .map_or(Ok(()), |volumes| volumes.audit_whole(&self.overview.defects, jobs))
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
