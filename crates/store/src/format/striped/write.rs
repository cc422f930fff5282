//! Writing a striped backup.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use blockio::internal::{if_removable, limits};
use blockio::{BufferPool, Durability, File, StagedFile, SyncQueue, in_parallel};
use parking_lot::Mutex;

use super::claim::{StripedClaim, claim};
use super::closing::{ClosingFiles, ClosingRoom};
use super::grouping::LEAD_STRETCHES;
use super::index::forfeit;
use super::interrupted::{InterruptedTake, resumable_names};
use super::kept::KeptVolumes;
use super::open_files::VolumeFactory;
use super::options::StripeOptions;
use super::packer::StripedPacker;
use super::reuse::KeptBlocks;
use super::writers::{Stripes, Writers};
use crate::catalog::{VOLUMES_MAX, Volume};
use crate::dropouts::{DropListener, Dropouts};
use crate::layout::{BEGIN, CATALOG, MANIFEST, is_index_name};
use crate::parity::{CODE, STRETCH_BYTES};
use crate::record::{self, Begin, FORMAT_VERSION_2, ParityFacts, Provenance, ResumeTerms};
use crate::writing::frame::{self, FrameBuilder};
use crate::writing::share::Traffic;
use crate::writing::{Contents, ExpectedSize, Packer, Sink, SinkSettings, Written};
use crate::{Error, Outputs, PIECE_BYTES, Record, Result};

/// What the catalog may need, once compressed, for a stretch, and for a piece that is kept in parts.
const CATALOG_BYTES_PER_STRETCH: u64 = 16;
const CATALOG_BYTES_PER_KEPT_PIECE: u64 = 256;

pub struct Striped {
    // Dropped in this order: nothing may still write when the claim cleans up.
    started: OnceLock<Started>,
    sync: Arc<SyncQueue>,
    /// Each destination's first file, which stays open until it is synced.
    begun: Mutex<Vec<File>>,
    claim: Mutex<StripedClaim>,
    offered: Vec<PathBuf>,
    /// How many of those an earlier run has had. They keep their places.
    inherited: usize,
    /// What is handed on once the writers start.
    waiting: Mutex<Option<(KeptVolumes, DropListener)>>,
    kept_blocks: KeptBlocks,
    kept_bytes: u64,
    dropouts: Arc<Dropouts>,
    pool: BufferPool,
    settings: Arc<SinkSettings>,
    parity: usize,
    volume_bytes: u64,
    resume: Option<ResumeTerms>,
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
    pub fn create(
        outputs: &Outputs,
        mut settings: SinkSettings,
        options: StripeOptions,
    ) -> Result<Self> {
        let StripeOptions { parity, volume_bytes, resume, on_drop, has_discarded } = options;
        let (disk, dropouts) = (&settings.disk.clone(), Arc::<Dropouts>::default());
        if parity > 0 {
            let waiting_bytes = outputs.paths().len() * 2 * LEAD_STRETCHES * STRETCH_BYTES;
            limits::require_memory(waiting_bytes as u64, "parity")?;
            // A failed `syncfs` would not tell which destination it was.
            if settings.durability == Durability::Syncfs {
                settings.durability = Durability::Fsync;
            }
        }
        let (own_dropouts, own_disk, has_indexes) =
            (Arc::clone(&dropouts), disk.clone(), resume.is_some());
        let sync = SyncQueue::excusing(disk, settings.durability, move |error| {
            if has_indexes {
                forfeit(&own_disk, error);
            }
            own_dropouts.try_drop(error)
        });
        let (mut claim, earlier) = claim(outputs, &settings, resume.as_ref(), &sync)?;
        claim.tolerate(&dropouts);
        claim.keep_on_failure(has_indexes.then_some(resumable_names));
        let (mut offered, mut inherited) = (outputs.paths().to_vec(), 0);
        if let Some(InterruptedTake { id, destinations, .. }) = earlier {
            offered.retain(|path| !destinations.contains(path));
            (settings.id, inherited) = (id, destinations.len());
            offered.splice(0..0, destinations);
        }
        let gather = || KeptVolumes::gather(&offered, parity, &settings, &sync);
        let (kept, kept_blocks) =
            resume.as_ref().map(|_| gather()).transpose()?.unwrap_or_default();
        let may_be_in_the_way = !kept.volumes.is_empty() && inherited == offered.len();
        let must_discard = may_be_in_the_way.then_some(has_discarded);
        let claim = StripedClaim { claim: Some(claim), must_discard };
        let striped = Self {
            started: OnceLock::new(),
            sync: Arc::new(sync),
            begun: Mutex::default(),
            claim: Mutex::new(claim),
            offered,
            inherited,
            kept_bytes: kept.volumes.iter().map(Volume::bytes).sum(),
            waiting: Mutex::new(Some((kept, on_drop))),
            kept_blocks,
            dropouts,
            pool: frame::pool(),
            settings: Arc::new(settings),
            parity,
            volume_bytes,
            resume,
            provenance: None,
        };
        striped.begin(&striped.offered)?;
        Ok(striped)
    }

    /// Tells each of `paths` of them all.
    fn begin(&self, paths: &[PathBuf]) -> Result<()> {
        let SinkSettings { disk, id, permissions, durability, .. } = &*self.settings;
        self.begun.lock().clear();
        for (destination, path) in paths.iter().map(|path| path.join(BEGIN)).enumerate() {
            let begin = Begin { resume: self.resume.clone(), ..Begin::new(id, paths, destination) };
            if self.resume.is_none() {
                let file = begin.write(disk, permissions.file())?;
                self.begun.lock().push(disk.open(&path)?);
                // Only this shows it to the other clients of a file server.
                file.close()?;
            } else if Begin::read(disk, &paths[destination]).ok().as_ref() != Some(&begin) {
                // The volumes beside it must never be without one.
                let content = record::with_checksum(&begin);
                StagedFile::with_content(disk, &path, permissions.file(), &content)?
                    .publish(*durability)?;
            }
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

    /// How many a frame and its copies or its parity need.
    fn destinations_min(&self) -> usize {
        self.settings.copies + self.parity
    }

    /// Gives nothing if the destination has no room, and can be left out.
    fn closing_files(
        &self,
        at: usize,
        size: ExpectedSize,
    ) -> Result<Option<(ClosingFiles, ClosingRoom)>> {
        let (path, settings) = (&self.offered[at], &self.settings);
        let stretches = size.bytes / STRETCH_BYTES as u64
            * if self.parity > 0 { 1 + self.parity as u64 } else { 0 };
        let kept_pieces = if self.resume.is_some() { size.bytes / PIECE_BYTES as u64 } else { 0 };
        let more =
            stretches * CATALOG_BYTES_PER_STRETCH + kept_pieces * CATALOG_BYTES_PER_KEPT_PIECE;
        // Without a spare destination, a full one ends the backup anyway. A later run may have one.
        let has_spare = self.offered.len() > self.destinations_min() || self.resume.is_some();
        match ClosingFiles::create(path, has_spare.then_some(size), more, settings) {
            Err(error) if error.is_out_of_space() && at < self.inherited => {
                ClosingFiles::clear(path, &settings.disk)?;
                Ok(Some((ClosingFiles::create(path, None, 0, settings)?.0, ClosingRoom::Lacking)))
            }
            Err(error) if error.is_out_of_space() => Ok(None),
            created => Ok(Some(created?)),
        }
    }
}

impl Sink for Striped {
    fn expect(&self, size: ExpectedSize) -> Result<()> {
        let settings = &self.settings;
        // Whole frames may fill a volume only to the half.
        let spread = 2 * self.destinations_min() as u64;
        if size.bytes / self.volume_bytes * spread > VOLUMES_MAX as u64 {
            let why = format!(
                "it could need more than {VOLUMES_MAX} volumes\nhint: Raise --volume-size."
            );
            return Err(blockio::internal::no_room(&self.offered[0], why).into());
        }
        let (mut paths, mut closing, mut reserves, mut left_out) = (vec![], vec![], vec![], vec![]);
        self.claim.lock().held().confirm()?;
        for (at, path) in self.offered.iter().enumerate() {
            if let Some((files, reserve)) = self.closing_files(at, size)? {
                reserves.push(reserve);
                closing.push(files);
                paths.push(path.clone());
            } else {
                self.begun.lock().clear();
                self.claim.lock().held().release(path);
                left_out.push(path.clone());
            }
        }
        if paths.len() < self.destinations_min() {
            return Err(Error::DestinationsFull { full: left_out });
        }
        if !left_out.is_empty() {
            let mut replaced = paths.iter().filter(|_| self.resume.is_none());
            replaced
                .try_for_each(|path| if_removable(settings.disk.remove_file(&path.join(BEGIN))))?;
            self.begin(&paths)?;
        }
        let (kept, on_drop) = self.waiting.lock().take().expect("`expect` comes once");
        self.dropouts.allow(self.parity, &paths, on_drop);
        for file in self.begun.lock().drain(..) {
            self.dropouts.tolerate(self.sync.file(file))?;
        }
        let (has_indexes, must_discard) =
            (self.resume.is_some(), self.claim.lock().must_discard.clone());
        let factory = VolumeFactory::new(
            &paths,
            self.parity,
            has_indexes,
            &kept.volumes,
            settings,
            &self.sync,
        )?;
        let writers = Writers::start(
            factory,
            self.volume_bytes,
            reserves,
            kept,
            &self.dropouts,
            must_discard,
        )?;
        writers.expect(size.bytes);
        self.started.get_or_init(|| Started { writers, paths, closing, left_out });
        Ok(())
    }

    fn packer_bytes(&self) -> u64 {
        let aside = if self.kept_bytes > 0 { PIECE_BYTES as u64 } else { 0 };
        frame::builder_bytes(self.settings.compression) + aside
    }

    fn packer(&self) -> Result<Box<dyn Packer + '_>> {
        let builder = FrameBuilder::new(&self.pool, self.settings.compression)?;
        let (kept, send) =
            (self.resume.as_ref().map(|_| &self.kept_blocks), |it| self.writers()?.push(it));
        Ok(Box::new(StripedPacker::new(builder, &self.settings, kept, send)))
    }

    fn record_provenance(&mut self, provenance: Provenance) {
        self.provenance = Some(provenance);
    }

    fn commit(self: Box<Self>, contents: Contents) -> Result<Written> {
        let Self {
            claim,
            sync,
            started,
            settings,
            provenance,
            dropouts,
            parity,
            kept_bytes,
            resume,
            ..
        } = *self;
        let mut claim = claim.into_inner();
        let Started { writers, paths, closing, left_out } =
            started.into_inner().expect("`expect` came first");
        let Stripes { volumes, groups, destinations, shared_bytes } = writers.close()?;
        let sync = Arc::into_inner(sync).expect("the writers have ended");
        let closing: Vec<_> =
            closing.into_iter().filter(|it| !dropouts.covers(it.catalog.path())).collect();
        let digests = in_parallel(&closing, closing.len(), |files| {
            dropouts.tolerate(contents.describe(&volumes, &groups, &files.catalog, &files.manifest))
        })?;
        let digests = digests.into_iter().flatten().next().expect("not all may be dropped");
        let record = contents.record(&settings, digests, destinations.clone(), provenance);
        let record = with_additions(record, parity, &volumes, kept_bytes);
        let (json, mut staged) = (record::with_checksum(&record), Vec::new());
        for ClosingFiles { catalog, manifest, record } in closing {
            let fill = |file: &File| {
                file.write_all(&json, 0).and_then(|()| file.set_len(json.len() as u64))
            };
            let synced = sync.file(catalog).and_then(|()| sync.file(manifest));
            dropouts.tolerate(synced.and_then(|()| fill(record.file())))?;
            staged.push(record);
        }
        let small = paths
            .iter()
            .flat_map(|path| [BEGIN, CATALOG, MANIFEST].map(|name| (path.join(name), None)));
        let large =
            volumes.iter().map(|it| (paths[it.destination].join(&it.name), Some(it.bytes())));
        // All that the record vouches for is then durable everywhere, so any one record commits.
        let claim = claim.claim.take().expect("it is committed once");
        claim.make_durable(sync, &settings.stop, small.chain(large), staged)?.commit()?;
        // The catalog has taken their place. One that stays does no harm.
        for path in paths.iter().filter(|_| resume.is_some()) {
            let is_index = |it: &OsString| is_index_name(it) || StagedFile::is_staging_name(it);
            let indexes = settings.disk.list(path).into_iter().flatten().filter(is_index);
            indexes.for_each(|name| _ = settings.disk.for_notes().remove_file(&path.join(name)));
        }
        let traffic = Traffic { shared_bytes, ..Traffic::default() };
        Ok(Written { record: Some(record), destinations, left_out, traffic })
    }
}

/// Release 1 would not know that such a backup survives a loss, nor how to copy it.
fn with_additions(
    mut record: Record,
    parity: usize,
    volumes: &[Volume],
    kept_bytes: u64,
) -> Record {
    let bytes = volumes.iter().filter_map(|volume| volume.parity_bytes).sum();
    record.parity = (parity > 0).then(|| ParityFacts { code: CODE.into(), count: parity, bytes });
    record.resumed_bytes = (kept_bytes > 0).then_some(kept_bytes);
    if record.parity.is_some() || record.resumed_bytes.is_some() {
        record.format_version = FORMAT_VERSION_2;
    }
    record
}
