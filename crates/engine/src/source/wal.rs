//! Copying a cluster's WAL from its `pg_wal`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use blockio::{Crc, Disk, File, if_exists};
use postgres::internal::Hazards;
use postgres::manifest::WalRange;
use postgres::wal::{self, Segment, SegmentNumber, SegmentSize};
use postgres::{Lsn, SystemIdentifier, Timeline};
use store::repository::Fingerprint;
use store::{Area, Kind, SourceKind};

use super::cluster::SourceCluster;
use super::{SourceReader, hazards};
use crate::bounds::HISTORY_BYTES_MAX;
use crate::options::WalMethod;
use crate::pipeline::{Content, Feeder, Job};
use crate::{Error, Result};

const SCAN_BYTES: usize = 256 << 10;

/// Knows which segments have been fed.
pub struct Wal<'a> {
    reader: &'a SourceReader<'a>,
    size: SegmentSize,
    system_identifier: SystemIdentifier,
    has_summaries: bool,
    /// No segment of an earlier timeline is needed.
    first_timeline: Timeline,
    /// With `-X none`, segments are only looked through.
    stores: bool,
    fed: BTreeSet<(SegmentNumber, Timeline)>,
    hazards: Hazards,
    /// The first segment that `hazards` has not seen.
    unscanned: SegmentNumber,
}

/// A server recycles a segment by renaming it and then writing over it.
struct OpenSegment<'a> {
    disk: &'a Disk,
    file: File,
    /// The bytes after these are still being written, and are stored as zeros.
    valid_bytes: u64,
}

impl<'a> Wal<'a> {
    /// For a backup that begins at `start`.
    pub fn new(reader: &'a SourceReader<'a>, cluster: &SourceCluster, start: Lsn) -> Self {
        Self {
            reader,
            size: cluster.control.wal_segment_size,
            system_identifier: cluster.control.system_identifier,
            has_summaries: cluster.major.has_summaries(),
            first_timeline: cluster.control.timeline,
            stores: reader.take.wal_method != WalMethod::None || reader.kind == SourceKind::Stopped,
            fed: BTreeSet::new(),
            hazards: Hazards::new(start),
            unscanned: cluster.control.wal_segment_size.segment_of(start),
        }
    }

    pub fn size(&self) -> SegmentSize {
        self.size
    }

    pub fn feed_directories(&self, feeder: &mut Feeder<'_, '_, 'a>) -> Result<()> {
        let summaries = self.has_summaries.then_some("pg_wal/summaries");
        let mut paths = ["pg_wal", "pg_wal/archive_status"].into_iter().chain(summaries);
        paths.try_for_each(|path| feeder.feed(Job::bare(self.reader.entry(path, Kind::Directory))))
    }

    /// Feeds segments that the server has finished, on whichever timelines it has them.
    pub fn feed_finished(
        &mut self,
        numbers: Range<SegmentNumber>,
        feeder: &mut Feeder<'_, '_, 'a>,
    ) -> Result<()> {
        let present = self.list()?;
        for number in (numbers.start.0..numbers.end.0).map(SegmentNumber) {
            let mut is_found = false;
            for &timeline in present.get(&number).into_iter().flatten() {
                is_found |= self.try_feed(Segment { timeline, number }, None, feeder)?;
            }
            if !is_found {
                return Err(gone(
                    &Segment { timeline: self.first_timeline, number }.file_name(self.size),
                ));
            }
        }
        self.scan(self.size.start_of(numbers.end))
    }

    /// Feeds whatever `ranges` still need, and the history files.
    pub fn feed_rest(
        &mut self,
        ranges: &[WalRange],
        feeder: &mut Feeder<'_, '_, 'a>,
    ) -> Result<()> {
        let end = ranges.iter().map(|range| range.end).max();
        for range in ranges.iter().rev() {
            for number in self.size.segments(range.start, range.end) {
                let segment = Segment { timeline: range.timeline, number };
                // The segment of a switch is whole on the later timeline, which is all that replay needs.
                let is_superseded = ranges.iter().any(|later| {
                    later.timeline > range.timeline && self.size.segment_of(later.start) <= number
                });
                if !self.try_feed(segment, end, feeder)? && !is_superseded {
                    return Err(gone(&segment.file_name(self.size)));
                }
            }
        }
        self.scan(end.unwrap_or(Lsn(0)))?;
        if self.stores { self.feed_histories(feeder) } else { Ok(()) }
    }

    /// The locations of the tablespaces that replay will create.
    pub fn created_tablespaces(self) -> Vec<PathBuf> {
        self.hazards.created_tablespaces()
    }

    /// Looks through the fed segments up to `end`, which the slot must still keep.
    fn scan(&mut self, end: Lsn) -> Result<()> {
        let mut pages = Vec::new();
        for number in self.size.segments(self.size.start_of(self.unscanned), end) {
            let latest =
                self.fed.range((number, Timeline(0))..=(number, Timeline(u32::MAX))).next_back();
            let timeline = latest.map_or(self.first_timeline, |(_, timeline)| *timeline);
            let name = Segment { timeline, number }.file_name(self.size);
            let file = if_exists(
                self.reader.task.disk.open(&self.reader.root.join("pg_wal").join(&name)),
            )?;
            let (file, start) = (file.ok_or_else(|| gone(&name))?, self.size.start_of(number));
            let bytes = self.size.bytes().min(end.0 - start.0);
            for offset in (0..bytes).step_by(SCAN_BYTES) {
                pages.resize((bytes - offset).min(SCAN_BYTES as u64) as usize, 0);
                file.read_exact(&mut pages, offset)?;
                self.hazards.read(Lsn(start.0 + offset), &pages);
            }
            hazards::refuse_copy(self.hazards.broken_copy())?;
            self.unscanned = SegmentNumber(number.0 + 1);
            // A primary finishes its last segment. Only the first and the last are recorded.
            let whole_before = match self.reader.kind {
                SourceKind::Primary => end.0.div_ceil(self.size.bytes()),
                _ => end.0 / self.size.bytes(),
            };
            let is_first = self.reader.provenance.lock().segments.is_empty();
            if self.unscanned.0 == whole_before || is_first && number.0 < whole_before {
                let fingerprint = Fingerprint::of_file(&self.reader.task.disk, file.path())?;
                self.reader.provenance.lock().add_segment(name, fingerprint);
            }
        }
        Ok(())
    }

    fn feed_histories(&self, feeder: &mut Feeder<'_, '_, 'a>) -> Result<()> {
        let (disk, directory) = (&self.reader.task.disk, self.reader.root.join("pg_wal"));
        for name in disk.list(&directory)?.iter().filter(|name| wal::is_history_file(name)) {
            let text = disk.read(&directory.join(name), HISTORY_BYTES_MAX)?;
            feeder.feed(self.reader.job(Area::Data, Path::new("pg_wal").join(name), text))?;
            feeder.feed(self.mark_as_archived(&name.to_string_lossy()))?;
        }
        Ok(())
    }

    fn list(&self) -> Result<BTreeMap<SegmentNumber, Vec<Timeline>>> {
        let mut present: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let names = self.reader.task.disk.list(&self.reader.root.join("pg_wal"))?;
        for segment in names.iter().filter_map(|name| Segment::parse(name, self.size)) {
            if segment.timeline >= self.first_timeline {
                present.entry(segment.number).or_default().push(segment.timeline);
            }
        }
        Ok(present)
    }

    /// Says whether the segment is there, and is what its name says. `end` is that of the backup.
    fn try_feed(
        &mut self,
        segment: Segment,
        end: Option<Lsn>,
        feeder: &mut Feeder<'_, '_, 'a>,
    ) -> Result<bool> {
        if self.fed.contains(&(segment.number, segment.timeline)) {
            return Ok(true);
        }
        let (disk, name) = (&self.reader.task.disk, segment.file_name(self.size));
        let path = PathBuf::from("pg_wal").join(&name);
        let Some(file) = if_exists(disk.open(&self.reader.root.join(&path)))? else {
            return Ok(false);
        };
        let mut header = [0; wal::HEADER_BYTES];
        file.read_up_to(&mut header, 0)?;
        if wal::check_header(&header, segment.number, self.size, self.system_identifier).is_err() {
            return Ok(false);
        }
        self.fed.insert((segment.number, segment.timeline));
        if !self.stores {
            return Ok(true);
        }
        // A primary ends a backup by switching to the next segment.
        let open_end = end.filter(|end| {
            self.reader.kind != SourceKind::Primary && self.size.segment_of(*end) == segment.number
        });
        let valid_bytes = match open_end {
            Some(end) if self.reader.kind == SourceKind::Standby => end.0 % self.size.bytes(),
            _ => self.size.bytes(),
        };
        let entry = self.reader.entry(path, Kind::file(self.size.bytes()));
        // Opened again in its turn, so that a batch of small segments holds no descriptors.
        let real = file.path().to_owned();
        feeder.feed(Job::file(entry, move || {
            let file = if_exists(disk.open(&real))?.ok_or_else(|| gone(&real.to_string_lossy()))?;
            Ok(Some(OpenSegment { disk, file, valid_bytes }))
        }))?;
        if open_end.is_none() && self.reader.kind != SourceKind::Stopped {
            feeder.feed(self.mark_as_archived(&name))?;
        }
        Ok(true)
    }

    /// Archiving the file is the source's job, and a restored server must not do it again.
    fn mark_as_archived(&self, name: &str) -> Job<'a> {
        self.reader.job(Area::Data, format!("pg_wal/archive_status/{name}.done"), Vec::new())
    }
}

fn gone(name: &str) -> Error {
    error!(
        Refused,
        "the WAL segment {name} was removed or recycled before it was copied\nhint: Raise max_slot_wal_keep_size, and take the backup again."
    )
}

impl Content for OpenSegment<'_> {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let valid = self.valid_bytes.saturating_sub(offset).min(out.len() as u64) as usize;
        out[valid..].fill(0);
        Ok(self.file.read_exact(&mut out[..valid], offset)?)
    }

    fn read_ahead(&self, range: Range<u64>) {
        self.file.read_ahead(range);
    }

    /// A name never comes back, so a file that still has it was not recycled while we read.
    fn finish(&self) -> Result<Option<Crc>> {
        let (opened, named) =
            (self.file.metadata()?, if_exists(self.disk.metadata(self.file.path()))?);
        if named.is_none_or(|named| named.ino() != opened.ino()) {
            return Err(gone(&self.file.path().to_string_lossy()));
        }
        Ok(None)
    }
}
