//! Writing entries as real files below a directory.

mod writers;

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use blockio::{Buffer, BufferPool, Crc, DirectFile, Disk, File, Stopped, SyncQueue};
use crossbeam_channel::Sender;
use parking_lot::Mutex;

use self::writers::{OpenFile, TreeState, Write, is_sparse, runs_to_write};
use super::in_pieces::FilesInPieces;
use super::meter::Meter;
use super::share::{self, Filled, Traffic};
use super::threads::Threads;
use super::{Packer, Piece, SinkSettings, timed};
use crate::layout::{LOST_AND_FOUND, META_DIRECTORY};
use crate::{Area, Attributes, Entry, Extent, PIECE_BYTES, Result};

/// Below this, a file costs less through the page cache than by a write that waits for the device.
const DIRECT_BYTES_MIN: u64 = 256 << 10;

pub struct TreeWriter {
    // Dropping the sender ends the threads.
    sender: Option<Sender<Write>>,
    threads: Threads,
    shared: Arc<TreeState>,
    root: PathBuf,
    /// Where `global/pg_control` waits, so that no server starts on a half-written tree.
    held_control: PathBuf,
    directories: Mutex<HashSet<PathBuf>>,
    open_files: FilesInPieces<OpenFile>,
    pool: BufferPool,
}

/// A tree whose files are written and handed to the sync queue.
pub struct Flushed {
    pub sync: SyncQueue,
    pub meter: Meter,
    pub held_control: PathBuf,
    pub traffic: Traffic,
}

impl TreeWriter {
    pub fn new(root: &Path, settings: &SinkSettings, sync: SyncQueue) -> Self {
        let (sender, threads, shared) = writers::start(settings, sync);
        let held_name = format!("{}.{:08x}.partial", postgres::control::PATH, fastrand::u32(..));
        Self {
            sender,
            threads,
            shared,
            root: root.to_owned(),
            held_control: root.join(held_name),
            directories: Mutex::new(HashSet::from([root.to_owned()])),
            open_files: FilesInPieces::new(),
            pool: BufferPool::new(PIECE_BYTES),
        }
    }

    pub fn sync(&self) -> &SyncQueue {
        &self.shared.sync
    }

    pub fn path_of(&self, entry: &Entry) -> PathBuf {
        path_of(&self.root, &self.held_control, entry)
    }

    /// Makes the directory at `path`, which lies below the root, and those above it.
    pub fn ensure_directory(&self, path: &Path) -> Result<()> {
        self.ensure_locked(path, &mut self.directories.lock())
    }

    fn ensure_locked(&self, path: &Path, made: &mut HashSet<PathBuf>) -> Result<()> {
        if let Some(parent) = path.parent().filter(|_| !made.contains(path)) {
            self.ensure_locked(parent, made)?;
            match self.shared.disk.make_directory(path, self.shared.permissions.directory()) {
                Err(error)
                    if error.kind() == std::io::ErrorKind::AlreadyExists
                        && path == self.root.join(LOST_AND_FOUND) => {}
                // As in `open_for`, a failure is raised before another worker can find it made.
                result => {
                    self.shared.stop.guard(|| result.and_then(|()| self.sync().directory(path)))?
                }
            }
            made.insert(path.to_owned());
        }
        Ok(())
    }

    /// For a directory that was claimed with the root, and may lie in it.
    pub fn adopt_directory(&self, path: &Path) {
        self.directories.lock().extend(path.ancestors().map(Path::to_owned));
    }

    /// Links `path` to a directory that was claimed with the root. The tree goes on below it.
    pub fn link_directory(&self, path: &Path, target: &Path) -> Result<()> {
        self.shared.disk.symlink(target, path)?;
        self.directories.lock().insert(path.to_owned());
        Ok(())
    }

    pub fn link_file(&self, entry: &Entry, original: &Path) -> Result<()> {
        let path = self.path_of(entry);
        self.shared.sharer.link(&self.shared.disk, original, &path, entry.size())?;
        // Whoever wrote the input may not have synced it.
        Ok(self.sync().file(self.shared.disk.open(&path)?)?)
    }

    pub fn create_hollow(&self, entry: &Entry) -> Result<()> {
        let file = self.create(entry)?;
        file.set_len(entry.size())?;
        self.shared.close(entry, file)
    }

    pub fn packer(&self) -> TreePacker<'_> {
        TreePacker {
            tree: self,
            buffer: None,
            target: None,
            filled: Filled::default(),
            waited: Duration::ZERO,
        }
    }

    /// Waits for the writers.
    pub fn flush(self) -> Result<Flushed> {
        let Self { mut threads, sender, shared, held_control, .. } = self;
        drop(sender);
        threads.join()?;
        let TreeState { sync, meter, sharer, .. } =
            Arc::into_inner(shared).expect("the threads have ended");
        Ok(Flushed { sync, meter: meter.into_inner(), held_control, traffic: sharer.traffic() })
    }

    fn create(&self, entry: &Entry) -> Result<File> {
        let path = self.path_of(entry);
        if let (Area::Meta, Some(parent)) = (entry.area, path.parent()) {
            self.ensure_directory(parent)?;
        }
        Ok(self.shared.disk.create(&path, self.shared.permissions.file_like(entry.attributes))?)
    }

    /// Writes that extend a file take turns; writes within its size run in parallel.
    fn create_sized(&self, entry: &Arc<Entry>, will_share: bool) -> Result<Arc<OpenFile>> {
        let file = self.create(entry)?;
        if will_share || is_sparse(entry) || !file.try_allocate(0..entry.size())? {
            file.set_len(entry.size())?;
        }
        Ok(Arc::new(OpenFile { entry: Arc::clone(entry), file: DirectFile::new(file)? }))
    }

    /// The file of a large piece, created for the first that comes.
    fn open_for(&self, piece: &Piece, will_share: bool) -> Result<Arc<OpenFile>> {
        // A failure is raised before the next piece goes on, which would report that the file exists.
        let create = |_: &Path| {
            Ok(self.shared.stop.guard(|| self.create_sized(&piece.entry, will_share))?)
        };
        self.open_files.file_of(piece, self.path_of(&piece.entry), create)
    }
}

/// Where `entry` lies until the commit.
pub fn path_of(root: &Path, held_control: &Path, entry: &Entry) -> PathBuf {
    let is_control = entry.file().is_some() && entry.path == Path::new(postgres::control::PATH);
    match entry.area {
        Area::Meta => root.join(META_DIRECTORY).join(&entry.path),
        Area::Data if is_control => held_control.to_owned(),
        Area::Data => root.join(&entry.path),
    }
}

/// Sets the owner where we may, as root does, and the time. A mode must be set afterwards, since a
/// new owner clears the set-id bits.
pub fn apply_owner_and_time(disk: &Disk, path: &Path, attributes: Attributes) -> Result<()> {
    disk.try_set_owner(path, attributes.user, attributes.group)?;
    Ok(disk.set_modified(path, attributes.modified, attributes.nanoseconds)?)
}

pub struct TreePacker<'a> {
    tree: &'a TreeWriter,
    buffer: Option<Buffer>,
    /// The file of the current piece, if sharing has opened it, and the parts that are filled.
    target: Option<Arc<OpenFile>>,
    filled: Filled,
    waited: Duration,
}

impl Packer for TreePacker<'_> {
    fn reserve(&mut self, piece: &Piece) -> Result<&mut [u8]> {
        Ok(self.buffer.get_or_insert_with(|| self.tree.pool.take()).reset_to(piece.bytes))
    }

    fn share(&mut self, piece: &Piece, extent: Extent<'_>) -> Result<()> {
        let (tree, entry) = (self.tree, &piece.entry);
        self.filled.forget(extent.span);
        // Sharing stored zeros would fill the holes.
        let part = share::aligned_part(extent, entry.size()).filter(|_| !is_sparse(entry));
        let Some(span) = part else { return Ok(()) };
        let target = match &mut self.target {
            Some(target) => target,
            empty => empty.insert(tree.open_for(piece, true)?),
        };
        if let Some(way) =
            timed(&mut self.waited, || tree.shared.sharer.fill(span, target.file.file()))?
        {
            self.filled.add(span, way);
        }
        Ok(())
    }

    fn unshared(&mut self, piece: &Piece) -> Vec<Range<u64>> {
        self.filled.gaps(piece.range())
    }

    fn keep(&mut self, piece: &Piece, _: Crc) -> Result<Option<u32>> {
        let (tree, entry, began) = (self.tree, &piece.entry, Instant::now());
        if entry.size() >= DIRECT_BYTES_MIN || self.target.is_some() {
            let parts = self.unshared(piece);
            tree.shared.sharer.count(std::mem::take(&mut self.filled));
            let bytes = self.buffer.take().expect("the piece was reserved");
            let file = self.target.take().map_or_else(|| tree.open_for(piece, false), Ok)?;
            let write = Write { file, offset: piece.offset, bytes, parts };
            match tree.sender.as_ref().filter(|_| !write.parts.is_empty()) {
                Some(sender) => sender.send(write).map_err(|_| Stopped)?,
                None => tree.shared.write(write)?,
            }
        } else if let (Some(_), Some(bytes)) = (entry.file(), &self.buffer) {
            let file = tree.create(entry)?;
            for run in runs_to_write(entry, bytes) {
                file.write_all(&bytes[run.clone()], run.start as u64)?;
            }
            if is_sparse(entry) {
                file.set_len(entry.size())?;
            }
            tree.shared.close(entry, file)?;
        }
        self.waited += began.elapsed();
        Ok(None)
    }

    fn waited(&self) -> Duration {
        self.waited
    }
}
