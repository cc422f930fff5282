//! The striped format: pax volumes over several destinations, each with the whole catalog.

mod writers;

use std::path::PathBuf;

use blockio::{ALIGNMENT, BufferPool, Crc, StagedFile, SyncQueue, if_exists, in_parallel};
use postgres::BLOCK_BYTES;

use self::writers::Writers;
use super::frame::{self, FrameBuilder};
use super::{Contents, Lane, Outlook, Packer, Piece, Settings, Sink, Traffic, Written};
use crate::layout::{BEGIN, CATALOG, MANIFEST, RECORD, RESERVE};
use crate::member::{Member, MemberKind};
use crate::outputs::Claim;
use crate::record::{self, Begin, FORMAT_VERSION, Place};
use crate::{
    Area, Attributes, BackupId, Error, FrameNumber, Kind, Outputs, PIECE_BYTES, Result, path,
};

pub struct Striped {
    // Dropped in this order: nothing may still write when the claim cleans up.
    writers: Writers,
    sync: SyncQueue,
    claim: Claim,
    id: BackupId,
    paths: Vec<PathBuf>,
    pool: BufferPool,
    settings: Settings,
}

impl Striped {
    pub fn create(outputs: &Outputs, settings: Settings) -> Result<Self> {
        let sync = SyncQueue::new(&settings.disk, settings.durability);
        let claim = outputs.claim(settings.permissions.directory(), &sync)?;
        let (id, paths) = (BackupId::generate(), outputs.paths().to_vec());
        for (destination, path) in paths.iter().enumerate() {
            let destinations = paths.iter().cloned().map(Place).collect();
            let begin =
                Begin { format_version: FORMAT_VERSION, id: id.clone(), destination, destinations };
            let file = settings.disk.create(&path.join(BEGIN), settings.permissions.file())?;
            file.write_all(&record::seal(&begin), 0)?;
            sync.file(file)?;
        }
        let writers = Writers::start(&paths, &settings)?;
        Ok(Self { writers, sync, claim, id, paths, pool: frame::pool(), settings })
    }

    /// Occupies `bytes` until the commit, so that a destination that fills up can still be closed.
    fn reserve(&self, directory: &std::path::Path, bytes: u64) -> blockio::Result<()> {
        let file = self
            .settings
            .disk
            .create(&directory.join(RESERVE), self.settings.permissions.file())?;
        if !file.try_allocate(bytes)? {
            // Noise, since the filesystem may compress.
            let mut noise = vec![0; 1 << 20];
            fastrand::fill(&mut noise);
            (0..bytes)
                .step_by(noise.len())
                .try_for_each(|offset| file.write_all(&noise, offset))?;
        }
        Ok(())
    }
}

impl Sink for Striped {
    fn expect(&self, outlook: Outlook) -> Result<()> {
        self.writers.expect(outlook.bytes);
        if self.paths.len() <= self.settings.copies {
            return Ok(());
        }
        // A manifest line with SHA-512 has 260 bytes beside its path; the catalog is compressed.
        let frames = outlook.bytes / PIECE_BYTES as u64 * self.settings.copies as u64;
        let bytes = (1 << 20) + outlook.entries * 340 + outlook.path_bytes * 3 + frames * 64;
        for path in &self.paths {
            match self.reserve(path, bytes) {
                // Better now than at the commit.
                Err(error) if error.is_out_of_space() => {
                    return Err(Error::NoRoomForCatalog { path: path.clone(), bytes });
                }
                result => result?,
            }
        }
        Ok(())
    }

    fn packer(&self) -> Result<Box<dyn Packer + '_>> {
        let builder = FrameBuilder::new(&self.pool, self.settings.compression)?;
        Ok(Box::new(StripedPacker { sink: self, builder, last_attributes: None }))
    }

    fn commit(self: Box<Self>, contents: Contents) -> Result<Written> {
        let Self { claim, sync, writers, id, paths, settings, .. } = *self;
        let (disk, mode) = (&settings.disk, settings.permissions.file());
        let drained = writers.drain()?;
        for path in &paths {
            if_exists(disk.remove_file(&path.join(RESERVE)))?;
        }
        let (volumes, destinations) = drained.close(&settings, &sync)?;
        let digests = in_parallel(&paths, paths.len(), |path| -> Result<_> {
            let (catalog, manifest) =
                (disk.create(&path.join(CATALOG), mode)?, disk.create(&path.join(MANIFEST), mode)?);
            let digests = contents.describe(&volumes, &catalog, &manifest)?;
            sync.file(catalog)?;
            sync.file(manifest)?;
            Ok(digests)
        })?;
        sync.finish()?;
        settings.stop.check()?;

        // All that the record vouches for is durable everywhere, so any one record commits.
        let record = contents.record(id, &settings, digests[0], destinations.clone());
        let sealed = record::seal(&record);
        in_parallel(&paths, paths.len(), |path| {
            let staged = StagedFile::create(disk, &path.join(RECORD), mode)?;
            staged.file().write_all(&sealed, 0)?;
            staged.publish(settings.durability)
        })?;
        claim.keep();
        Ok(Written { record: Some(record), destinations, traffic: Traffic::default() })
    }
}

struct StripedPacker<'a> {
    sink: &'a Striped,
    builder: FrameBuilder,
    last_attributes: Option<Attributes>,
}

impl Packer for StripedPacker<'_> {
    fn reserve(&mut self, piece: &Piece) -> Result<&mut [u8]> {
        let entry = &piece.entry;
        let kind = match &entry.kind {
            // A link would make tar unpack into the live tablespace.
            Kind::Directory | Kind::Tablespace(_) => MemberKind::Directory,
            Kind::Symlink(target) => MemberKind::Symlink(target),
            Kind::File(_) => MemberKind::File { size: piece.bytes as u64 },
        };
        let member = Member { name: &member_name(piece), kind, attributes: entry.attributes };
        self.last_attributes = Some(entry.attributes);
        if self.builder.is_compressed() || piece.bytes < BLOCK_BYTES {
            member.write_header(self.builder.members());
        } else {
            member.write_header_aligned(self.builder.members());
        }
        Ok(self.builder.reserve_payload(piece.bytes))
    }

    fn keep(&mut self, _: &Piece, crc: Crc) -> Result<Option<u32>> {
        Ok(Some(self.builder.keep(crc)))
    }

    fn finish_batch(&mut self, number: FrameNumber, _: Lane) -> Result<()> {
        // An uncompressed frame ends aligned, so that its payloads are aligned in any volume.
        if let Some(attributes) = self.last_attributes.take()
            && !self.builder.is_compressed()
            && !self.builder.members().len().is_multiple_of(ALIGNMENT)
        {
            let attributes =
                Attributes { mode: self.sink.settings.permissions.directory(), ..attributes };
            let filler = Member { name: b"parts/", kind: MemberKind::Directory, attributes };
            filler.write_header_aligned(self.builder.members());
            self.builder.reserve_payload(0);
            self.builder.keep(Crc::default());
        }
        self.builder.seal(Some(number))?.map_or(Ok(()), |sealed| self.sink.writers.push(sealed))
    }
}

fn member_name(piece: &Piece) -> Vec<u8> {
    let (whole, parts) = match piece.entry.area {
        Area::Data => ("data/", "parts/"),
        Area::Meta => ("meta/", "meta-parts/"),
    };
    let path = path::bytes(&piece.entry.path);
    if piece.is_whole() {
        [whole.as_bytes(), path].concat()
    } else {
        [parts.as_bytes(), path, format!("/{:016x}", piece.offset).as_bytes()].concat()
    }
}
