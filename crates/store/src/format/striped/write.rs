//! Writing a striped backup.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use blockio::{ALIGNMENT, BufferPool, Crc, File, StagedFile, SyncQueue, in_parallel};
use parking_lot::Mutex;
use postgres::BLOCK_BYTES;

use super::closing::ClosingFiles;
use super::writers::Writers;
use crate::commit::Claim;
use crate::layout::{BEGIN, CATALOG, MANIFEST};
use crate::record::{self, Begin, Provenance};
use crate::tar_header::{TarEntry, TarEntryKind};
use crate::writing::frame::{self, FrameBuilder};
use crate::writing::{
    Contents, ExpectedSize, Lane, Packer, Piece, Sink, SinkSettings, Written, timed,
};
use crate::{Area, Attributes, Error, FrameNumber, Kind, Outputs, Result, path};

pub struct Striped {
    // Dropped in this order: nothing may still write when the claim cleans up.
    started: OnceLock<Started>,
    sync: SyncQueue,
    /// Each destination's first file, which stays open until it is synced.
    begun: Mutex<Vec<File>>,
    claim: Mutex<Claim>,
    offered: Vec<PathBuf>,
    pool: BufferPool,
    settings: Arc<SinkSettings>,
    provenance: Option<Provenance>,
}

/// Only the size of the catalog tells which destinations have room to take part.
struct Started {
    writers: Writers,
    paths: Vec<PathBuf>,
    closing: Vec<ClosingFiles>,
    left_out: Vec<PathBuf>,
}

impl Striped {
    pub fn create(outputs: &Outputs, settings: SinkSettings) -> Result<Self> {
        let sync = SyncQueue::new(&settings.disk, settings.durability);
        let claim = Claim::new(&settings.disk, outputs, settings.permissions.directory(), &sync)?;
        let striped = Self {
            started: OnceLock::new(),
            sync,
            begun: Mutex::default(),
            claim: Mutex::new(claim),
            offered: outputs.paths().to_vec(),
            pool: frame::pool(),
            settings: Arc::new(settings),
            provenance: None,
        };
        striped.begin(&striped.offered)?;
        Ok(striped)
    }

    fn begin(&self, paths: &[PathBuf]) -> Result<()> {
        let SinkSettings { disk, id, permissions, .. } = &*self.settings;
        for destination in 0..paths.len() {
            let file = Begin::write(disk, id, paths, destination, permissions.file())?;
            self.begun.lock().push(disk.open(file.path())?);
            // Only this shows it to the other clients of a file server.
            file.close()?;
        }
        Ok(())
    }

    /// WAL can be ready before the source is listed.
    fn writers(&self) -> Result<&Writers> {
        loop {
            match self.started.get() {
                Some(started) => return Ok(&started.writers),
                None => self.settings.stop.sleep(Duration::from_millis(5))?,
            }
        }
    }
}

impl Sink for Striped {
    fn expect(&self, size: ExpectedSize) -> Result<()> {
        let (settings, disk) = (&self.settings, &self.settings.disk);
        // Without a spare destination, a full one ends the backup anyway.
        let has_spare = self.offered.len() > settings.copies;
        let (mut paths, mut closing, mut left_out) = (Vec::new(), Vec::new(), Vec::new());
        let mut ballasts = Vec::new();
        self.claim.lock().confirm()?;
        for path in &self.offered {
            match ClosingFiles::create(path, has_spare.then_some(size), settings) {
                Ok((files, ballast)) => {
                    ballasts.push(ballast);
                    closing.push(files);
                    paths.push(path.clone());
                }
                Err(error) if error.is_out_of_space() => {
                    self.begun.lock().clear();
                    self.claim.lock().release(path);
                    left_out.push(path.clone());
                }
                Err(error) => return Err(error.into()),
            }
        }
        if paths.len() < settings.copies {
            return Err(Error::DestinationsFull { full: left_out });
        }
        if !left_out.is_empty() {
            paths.iter().try_for_each(|path| disk.remove_file(&path.join(BEGIN)))?;
            self.begin(&paths)?;
        }
        self.begun.lock().drain(..).try_for_each(|file| self.sync.file(file))?;
        let writers = Writers::start(&paths, ballasts, settings)?;
        writers.expect(size.bytes);
        self.started.get_or_init(|| Started { writers, paths, closing, left_out });
        Ok(())
    }

    fn packer_bytes(&self) -> u64 {
        frame::builder_bytes(self.settings.compression)
    }

    fn packer(&self) -> Result<Box<dyn Packer + '_>> {
        let builder = FrameBuilder::new(&self.pool, self.settings.compression)?;
        Ok(Box::new(StripedPacker {
            sink: self,
            builder,
            last_attributes: None,
            waited: Duration::ZERO,
        }))
    }

    fn record_provenance(&mut self, provenance: Provenance) {
        self.provenance = Some(provenance);
    }

    fn commit(self: Box<Self>, contents: Contents) -> Result<Written> {
        let Self { claim, sync, started, settings, provenance, .. } = *self;
        let claim = claim.into_inner();
        let Started { writers, paths, closing, left_out } =
            started.into_inner().expect("`expect` came first");
        let (volumes, destinations) = writers.close(&sync)?;
        let digests = in_parallel(&closing, closing.len(), |files| {
            contents.describe(&volumes, &files.catalog, &files.manifest)
        })?;
        let mut staged = Vec::new();
        for ClosingFiles { catalog, manifest, record } in closing {
            sync.file(catalog)?;
            sync.file(manifest)?;
            staged.push(record);
        }
        let record = contents.record(&settings, digests[0], destinations.clone(), provenance);
        let json = record::with_checksum(&record);
        for file in staged.iter().map(StagedFile::file) {
            file.write_all(&json, 0)?;
            file.set_len(json.len() as u64)?;
        }
        let small = paths
            .iter()
            .flat_map(|path| [BEGIN, CATALOG, MANIFEST].map(|name| (path.join(name), None)));
        let large =
            volumes.iter().map(|it| (paths[it.destination].join(&it.name), Some(it.bytes())));
        // All that the record vouches for is then durable everywhere, so any one record commits.
        claim.make_durable(sync, &settings.stop, small.chain(large), staged)?.commit()?;
        Ok(Written { record: Some(record), destinations, left_out, ..Written::default() })
    }
}

struct StripedPacker<'a> {
    sink: &'a Striped,
    builder: FrameBuilder,
    last_attributes: Option<Attributes>,
    waited: Duration,
}

impl Packer for StripedPacker<'_> {
    fn reserve(&mut self, piece: &Piece) -> Result<&mut [u8]> {
        let entry = &piece.entry;
        let kind = match &entry.kind {
            // A link would make tar unpack into the live tablespace.
            Kind::Directory | Kind::Tablespace(_) => TarEntryKind::Directory,
            Kind::Symlink(target) => TarEntryKind::Symlink(target),
            Kind::File(_) => TarEntryKind::File { size: piece.bytes as u64 },
        };
        let tar_entry = TarEntry { name: &entry_name(piece), kind, attributes: entry.attributes };
        self.last_attributes = Some(entry.attributes);
        if self.builder.is_compressed() || piece.bytes < BLOCK_BYTES {
            tar_entry.write_header(self.builder.entries());
        } else {
            tar_entry.write_header_aligned(self.builder.entries());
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
            && !self.builder.entries().len().is_multiple_of(ALIGNMENT)
        {
            let attributes =
                Attributes { mode: self.sink.settings.permissions.directory(), ..attributes };
            let filler = TarEntry { name: b"parts/", kind: TarEntryKind::Directory, attributes };
            filler.write_header_aligned(self.builder.entries());
            self.builder.reserve_payload(0);
            self.builder.keep(Crc::default());
        }
        let Some(frame) = self.builder.finish(Some(number))? else { return Ok(()) };
        let writers = self.sink.writers()?;
        timed(&mut self.waited, || writers.push(frame))
    }

    fn waited(&self) -> Duration {
        self.waited
    }
}

fn entry_name(piece: &Piece) -> Vec<u8> {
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
