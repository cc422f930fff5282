//! Writing a tar backup: its archives are compressed in parallel and written in order.

use std::path::{Path, PathBuf};
use std::time::Duration;

use blockio::{BufferPool, Crc, SyncQueue};
use compress::{Codec, Spec};
use parking_lot::Mutex;
use postgres::{Oid, tablespace};

use super::archives::Archives;
use crate::catalog::Volume;
use crate::commit::Claim;
use crate::layout::{META_DIRECTORY, TarArchive};
use crate::record::Provenance;
use crate::tar_header::{TarEntry, TarEntryKind};
use crate::writing::describe::Described;
use crate::writing::frame::{self, FrameBuilder};
use crate::writing::tree::{TreePacker, TreeWriter};
use crate::writing::{
    Contents, Lane, Packer, Piece, Sink, SinkSettings, Written, destination, timed,
};
use crate::{Area, Entry, Error, FrameNumber, Kind, Outputs, Result, SourceKind, path};

pub struct Tar {
    // Dropped in this order: nothing may still write when the claim cleans up.
    archives: Archives,
    /// Our own files lie beside the archives.
    meta: TreeWriter,
    claim: Claim,
    root: PathBuf,
    /// The tablespaces that have an archive. One that lies in `pg_tblspc` itself has none.
    tablespaces: Mutex<Vec<Oid>>,
    pool: BufferPool,
    settings: SinkSettings,
    provenance: Option<Provenance>,
}

impl Tar {
    pub fn create(outputs: &Outputs, settings: SinkSettings) -> Result<Self> {
        let sync = SyncQueue::new(&settings.disk, settings.durability);
        let claim = Claim::new(&settings.disk, outputs, settings.permissions.directory(), &sync)?;
        let root = outputs.paths()[0].clone();
        let meta = TreeWriter::new(&root, &settings, sync);
        meta.ensure_directory(&root.join(META_DIRECTORY))?;
        let archives = Archives::start(&root, &settings)?;
        Ok(Self {
            provenance: None,
            archives,
            meta,
            claim,
            root,
            tablespaces: Mutex::default(),
            pool: frame::pool(),
            settings,
        })
    }

    /// The archive of an entry of the data tree, and its name there.
    fn place(&self, entry: &Entry) -> (TarArchive, Vec<u8>) {
        let in_tablespace = tablespace::split_path(&entry.path)
            .filter(|(oid, rest)| *rest != Path::new("") && self.tablespaces.lock().contains(oid));
        let (archive, name) = match (in_tablespace, entry.path.strip_prefix("pg_wal")) {
            (Some((oid, rest)), _) => (TarArchive::Tablespace(oid), rest),
            (_, Ok(rest)) if entry.file().is_some() => (TarArchive::Wal, rest),
            _ => (TarArchive::Base, entry.path.as_path()),
        };
        let slash = if entry.file().is_some() { "" } else { "/" };
        (archive, [path::bytes(name), slash.as_bytes()].concat())
    }

    fn tar_entry<'a>(&self, entry: &'a Entry, name: &'a [u8]) -> Result<Option<TarEntry<'a>>> {
        let (name, kind) = match &entry.kind {
            Kind::Directory => (name, TarEntryKind::Directory),
            // A server reads `tablespace_map` only beside a label, which a stopped cluster lacks.
            Kind::Tablespace(location) if self.settings.source == SourceKind::Stopped => {
                (name.strip_suffix(b"/").unwrap_or(name), TarEntryKind::Symlink(location))
            }
            Kind::Tablespace(_) => return Ok(None),
            Kind::Symlink(_) => return Err(Error::LinkInCluster(entry.path.clone())),
            Kind::File(info) => (name, TarEntryKind::File { size: info.size }),
        };
        let tar_entry = TarEntry { name, kind, attributes: entry.attributes };
        if !tar_entry.fits_ustar() {
            return Err(Error::TooLongForTar { path: entry.path.clone() });
        }
        Ok(Some(tar_entry))
    }
}

impl Sink for Tar {
    fn admit(&self, entry: &Entry) -> Result<()> {
        self.tablespaces.lock().extend(entry.tablespace().map(|space| space.oid));
        match entry.area {
            Area::Data => self.tar_entry(entry, &self.place(entry).1).map(drop),
            Area::Meta => Ok(()),
        }
    }

    fn announce(&self, entry: &Entry) -> Result<Lane> {
        Ok(self.ordered_lane(entry).unwrap_or_default())
    }

    fn ordered_lane(&self, entry: &Entry) -> Option<Lane> {
        (entry.area == Area::Data).then(|| Lane(Some(self.place(entry).0)))
    }

    fn packer_bytes(&self) -> u64 {
        frame::builder_bytes(self.settings.compression)
    }

    fn packer(&self) -> Result<Box<dyn Packer + '_>> {
        let is_indexed = !self.settings.compression.wants_single_frame();
        let spec = if is_indexed { self.settings.compression } else { Spec::new(Codec::None) };
        let builder = FrameBuilder::new(&self.pool, spec)?;
        Ok(Box::new(TarPacker {
            sink: self,
            builder,
            meta: self.meta.packer(),
            is_indexed,
            waited: Duration::ZERO,
        }))
    }

    fn record_provenance(&mut self, provenance: Provenance) {
        self.provenance = Some(provenance);
    }

    fn commit(self: Box<Self>, contents: Contents) -> Result<Written> {
        let Self { claim, meta, archives, root, settings, provenance, .. } = *self;
        let (volumes, meter) = archives.close(meta.sync())?;
        let sync = meta.flush()?.sync;
        let destinations =
            vec![destination(root.clone(), volumes.iter().map(Volume::bytes).sum(), &meter)];
        claim.confirm()?;
        let described = Described::write(
            &root,
            &contents,
            &volumes,
            destinations,
            provenance,
            &settings,
            &sync,
        )?;

        let ours = contents.tree().filter(|entry| entry.area == Area::Meta);
        let ours =
            ours.map(|entry| (root.join(META_DIRECTORY).join(&entry.path), Some(entry.size())));
        let archives = volumes.iter().map(|volume| (root.join(&volume.name), Some(volume.bytes())));
        let written = archives.chain(ours).chain(described.files());
        claim.make_durable(sync, &settings.stop, written, vec![described.manifest])?.commit()?;
        let destinations = described.record.destinations.clone();
        Ok(Written { record: Some(described.record), destinations, ..Written::default() })
    }
}

struct TarPacker<'a> {
    sink: &'a Tar,
    builder: FrameBuilder,
    meta: TreePacker<'a>,
    /// Whether each batch is a frame of its own, which the catalog can point into.
    is_indexed: bool,
    waited: Duration,
}

impl Packer for TarPacker<'_> {
    fn reserve(&mut self, piece: &Piece) -> Result<&mut [u8]> {
        if piece.entry.area == Area::Meta {
            return self.meta.reserve(piece);
        }
        let entries = self.builder.entries();
        if piece.offset == 0
            && let Some(tar_entry) =
                self.sink.tar_entry(&piece.entry, &self.sink.place(&piece.entry).1)?
        {
            tar_entry.write_header(entries);
        }
        Ok(self.builder.reserve_payload(piece.bytes))
    }

    fn keep(&mut self, piece: &Piece, crc: Crc) -> Result<Option<u32>> {
        if piece.entry.area == Area::Meta {
            return self.meta.keep(piece, crc);
        }
        // The builder pads every piece, so only the last of an entry may need it.
        debug_assert!(
            piece.is_last() || piece.bytes.is_multiple_of(crate::tar_header::TAR_BLOCK_BYTES)
        );
        let at = self.builder.keep(crc);
        Ok(self.is_indexed.then_some(at))
    }

    fn finish_batch(&mut self, number: FrameNumber, lane: Lane) -> Result<()> {
        let turn = lane.0.zip(self.builder.finish(Some(number))?);
        timed(&mut self.waited, || self.sink.archives.push(number, turn))
    }

    fn waited(&self) -> Duration {
        // Otherwise the wait is for libzstd's threads.
        if self.is_indexed { self.waited } else { Duration::ZERO }
    }
}
