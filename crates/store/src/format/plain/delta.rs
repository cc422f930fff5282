//! Bringing an existing tree into the state of a backup, by writing only the blocks that differ.
//!
//! Nothing is undone after a failure. `pg_control` is replaced by a marker before anything else
//! changes, so no server starts on the mixture, and the next attempt still knows the cluster.

mod prune;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use blockio::{Buffer, Crc, Disk, Durability, File, Lock, StagedFile, SyncQueue, if_exists};
use parking_lot::Mutex;
use postgres::{BLOCK_BYTES, Oid, SystemIdentifier, control, tablespace};

use self::prune::WantedKind;
use super::{close_directories, make_links};
use crate::outputs::{create_durably, require_empty};
use crate::writing::in_pieces::FilesInPieces;
use crate::writing::share::Traffic;
use crate::writing::{
    Contents, ExpectedSize, Lane, Packer, Piece, Sink, SinkSettings, Written, tree,
};
use crate::{Entry, Error, Kind, Outputs, Result};

const MARKER_START: &str = "pbackup is restoring cluster ";

/// The cluster that an unfinished delta restore names in place of its control file.
pub fn marked_cluster(control_file: &[u8]) -> Option<SystemIdentifier> {
    str::from_utf8(control_file).ok()?.strip_prefix(MARKER_START)?.lines().next()?.parse().ok()
}

/// What a delta restore has to know of the tree that is there.
#[derive(Clone)]
pub struct Overwriting {
    /// Absent for an ordinary directory.
    pub cluster: Option<SystemIdentifier>,
    /// Folders behind its tablespace links that are to be deleted.
    pub cleared: Vec<PathBuf>,
}

/// The sink for `restore --delta`. Every entry has to be admitted, since all else is removed.
pub struct Delta {
    settings: SinkSettings,
    root: PathBuf,
    /// Absent for an ordinary directory.
    cluster: Option<SystemIdentifier>,
    cleared: Vec<PathBuf>,
    tablespaces: HashMap<Oid, PathBuf>,
    /// Of the top directory. What is new in a cluster gets the same, whoever restores.
    owner: (u32, u32),
    wanted: Mutex<HashMap<PathBuf, WantedKind>>,
    /// A file stays open until it is synced, or a failure of its writeback could be forgotten.
    open_files: FilesInPieces<File>,
    control: Mutex<Vec<u8>>,
    unchanged_bytes: AtomicU64,
    sync: SyncQueue,
    _lock: Lock,
}

impl Delta {
    /// The caller has made sure that the first of `outputs` is a stopped copy of `cluster`.
    pub fn open(
        outputs: &Outputs,
        settings: SinkSettings,
        Overwriting { cluster, cleared }: Overwriting,
    ) -> Result<Self> {
        let (disk, (root, locations)) =
            (&settings.disk, outputs.paths().split_first().expect("there is one"));
        let tablespaces: HashMap<_, _> =
            settings.tablespaces.iter().copied().zip(locations.iter().cloned()).collect();
        for (oid, location) in &tablespaces {
            // Only its own link shows that the files there are this directory's.
            let linked = if_exists(disk.canonicalize(&root.join(tablespace::link_path(*oid))))?;
            if linked.as_ref() != Some(location) && if_exists(disk.metadata(location))?.is_some() {
                require_empty(disk, location, outputs.paths())?;
            }
        }
        let lock =
            disk.try_lock_directory(root)?.ok_or_else(|| Error::OutputInUse(root.clone()))?;
        let (top, sync) = (lock.file().metadata()?, SyncQueue::new(disk, settings.durability));
        // No server starts on a directory that others can read, or its group write.
        if cluster.is_some() && top.mode() & 0o027 != 0 {
            disk.set_mode(root, settings.permissions.directory())?;
        }
        Ok(Self {
            root: root.clone(),
            cluster,
            cleared,
            tablespaces,
            owner: (top.uid(), top.gid()),
            wanted: Mutex::default(),
            open_files: FilesInPieces::new(),
            control: Mutex::default(),
            unchanged_bytes: AtomicU64::new(0),
            sync,
            _lock: lock,
            settings,
        })
    }

    fn disk(&self) -> &Disk {
        &self.settings.disk
    }

    fn is_control(&self, entry: &Entry) -> bool {
        self.cluster.is_some() && entry.path == Path::new(control::PATH)
    }

    fn replace_control(&self, bytes: &[u8], durability: Durability) -> Result<()> {
        let (path, mode) = (self.root.join(control::PATH), self.settings.permissions.file());
        let staged = StagedFile::with_content(self.disk(), &path, mode, bytes)?;
        self.adopt(staged.file().path())?;
        Ok(staged.publish(durability)?)
    }

    fn adopt(&self, path: &Path) -> Result<()> {
        Ok(self.disk().try_set_owner(path, self.owner.0, self.owner.1)?)
    }

    fn link_tablespace(&self, entry: &Entry, link: &Path) -> Result<()> {
        let location =
            tablespace::split_path(&entry.path).and_then(|(oid, _)| self.tablespaces.get(&oid));
        let (disk, location) = (self.disk(), location.expect("every tablespace is mapped"));
        if if_exists(disk.canonicalize(link))?.as_ref() != Some(location) {
            if_exists(disk.remove_file(link))?;
            create_durably(disk, location, self.settings.permissions.directory())?;
            self.adopt(location)?;
            disk.symlink(location, link)?;
            // Before any file is there, or the next attempt would take them for a stranger's.
            disk.sync_directory(&self.root.join("pg_tblspc"))?;
        }
        Ok(self.sync.directory(location)?)
    }

    fn size_file(&self, entry: &Entry, path: &Path) -> Result<()> {
        let mode = self.settings.permissions.file_like(entry.attributes);
        let file = match if_exists(self.disk().open_to_change(path))? {
            Some(file) => file,
            None => {
                let file = self.disk().create(path, mode)?;
                self.adopt(path).map(|()| file)?
            }
        };
        let found = file.metadata()?;
        if self.cluster.is_some() && found.mode() & 0o7777 != mode.0 {
            file.set_mode(mode)?;
        }
        let (old, new) = (found.len(), entry.size());
        // Zeros are never written, and PostgreSQL counts on the room of its files.
        let allocates = old < new && entry.file().is_some_and(|info| !info.sparse);
        if old != new && !(allocates && file.try_allocate(old..new)?) {
            file.set_len(new)?;
        }
        Ok(file.close()?)
    }

    /// The file of `piece`, opened for the first that comes.
    fn open_for(&self, piece: &Piece) -> Result<Arc<File>> {
        let path = self.root.join(&piece.entry.path);
        let open = |path: &Path| Ok(Arc::new(self.disk().open_to_change(path)?));
        if piece.is_whole() { open(&path) } else { self.open_files.file_of(piece, path, open) }
    }

    /// Even what is unchanged is synced: an attempt that was killed may have written it.
    fn finish(&self, entry: &Entry, file: File) -> Result<()> {
        if self.cluster.is_none() {
            tree::apply_owner_and_time(self.disk(), file.path(), entry.attributes)?;
            file.set_mode(entry.attributes.mode)?;
        }
        Ok(self.sync.file(file)?)
    }
}

impl Sink for Delta {
    fn admit(&self, entry: &Entry) -> Result<()> {
        if self.cluster.is_some() && matches!(entry.kind, Kind::Symlink(_)) {
            return Err(Error::LinkInCluster(entry.path.clone()));
        }
        self.wanted.lock().insert(entry.path.clone(), WantedKind::of(&entry.kind));
        Ok(())
    }

    fn expect(&self, _: ExpectedSize) -> Result<()> {
        self.sync.directory(&self.root)?;
        if let Some(cluster) = self.cluster {
            let marker = format!("{MARKER_START}{cluster}\nRun `pbackup restore --delta` again.\n");
            self.replace_control(marker.as_bytes(), Durability::Fsync)?;
        }
        // While their links still show a second attempt whose they are.
        for folder in &self.cleared {
            if_exists(self.disk().remove_tree(folder))?;
            folder.parent().map(|location| self.disk().sync_directory(location)).transpose()?;
        }
        prune::run(self, &std::mem::take(&mut *self.wanted.lock()), Path::new(""))
    }

    fn announce(&self, entry: &Entry) -> Result<Lane> {
        let path = self.root.join(&entry.path);
        match entry.kind {
            Kind::Directory => {
                if self.disk().ensure_directory(&path, self.settings.permissions.directory())? {
                    self.adopt(&path)?;
                }
                self.sync.directory(&path)?;
            }
            Kind::Tablespace(_) => self.link_tablespace(entry, &path)?,
            Kind::File(_) if !self.is_control(entry) => self.size_file(entry, &path)?,
            Kind::File(_) | Kind::Symlink(_) => {}
        }
        Ok(Lane::default())
    }

    fn packer(&self) -> Result<Box<dyn Packer + '_>> {
        Ok(Box::new(DeltaPacker { sink: self, new: Buffer::default(), old: Buffer::default() }))
    }

    fn commit(mut self: Box<Self>, contents: Contents) -> Result<Written> {
        assert!(self.open_files.is_empty(), "every piece of a file is kept");
        make_links(self.disk(), &self.root, &contents)?;
        let (idle, durability) =
            (SyncQueue::new(self.disk(), Durability::None), self.settings.durability);
        std::mem::replace(&mut self.sync, idle).finish()?;
        self.settings.stop.check()?;
        if self.cluster.is_some() {
            self.replace_control(&self.control.lock(), durability)?;
        } else {
            close_directories(&self.root, &contents, &self.settings)?;
        }
        let unchanged_bytes = self.unchanged_bytes.into_inner();
        Ok(Written {
            traffic: Traffic { unchanged_bytes, ..Traffic::default() },
            ..Written::default()
        })
    }
}

struct DeltaPacker<'a> {
    sink: &'a Delta,
    new: Buffer,
    old: Buffer,
}

impl Packer for DeltaPacker<'_> {
    fn reserve(&mut self, piece: &Piece) -> Result<&mut [u8]> {
        Ok(self.new.reset_to(piece.bytes))
    }

    fn keep(&mut self, piece: &Piece, _: Crc) -> Result<Option<u32>> {
        let Self { sink, new, old } = self;
        if sink.is_control(&piece.entry) {
            *sink.control.lock() = new.to_vec();
        } else if piece.entry.file().is_some() {
            let file = sink.open_for(piece)?;
            file.read_exact(old.reset_to(piece.bytes), piece.offset)?;
            let pairs = new.chunks(BLOCK_BYTES).zip(old.chunks(BLOCK_BYTES));
            let (differs, mut start): (Vec<_>, _) =
                (pairs.map(|(new, old)| new != old).collect(), 0);
            for run in differs.chunk_by(bool::eq) {
                let end = piece.bytes.min(start + run.len() * BLOCK_BYTES);
                if run[0] {
                    file.write_all(&new[start..end], piece.offset + start as u64)?;
                } else {
                    sink.unchanged_bytes.fetch_add((end - start) as u64, Ordering::Relaxed);
                }
                start = end;
            }
            Arc::into_inner(file).map_or(Ok(()), |file| sink.finish(&piece.entry, file))?;
        }
        Ok(None)
    }
}
