//! What the key files of a backed-up cluster say, and whether its WAL is all there.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use blockio::Mode;
use postgres::control::{self, ControlFile};
use postgres::internal::is_big_endian;
use postgres::label::{self, Label, Start};
use postgres::manifest::{Digest, Manifest};
use postgres::wal::{self, Segment, TablespaceFinder};
use postgres::{BLOCK_BYTES, FormatError, Lsn, Major};

use super::wal::is_of_later_major;
use super::{Backup, DefectText, Item, ItemPlace, listing};
use crate::{
    Area, ClusterFacts, Error, Kind, Origin, PIECE_BYTES, Permissions, Result, SourceKind,
};

const KEY_FILE_BYTES_MAX: usize = 1 << 20;
/// A manifest can claim any range of WAL; this many missing segments make the point.
const MISSING_SEGMENTS_MAX: usize = 1000;

/// The key files of a backed-up cluster.
pub struct Cluster {
    /// From `PG_VERSION`.
    pub major: Major,
    /// `global/pg_control`.
    pub control: ControlFile,
    /// Absent in the full backup of a stopped cluster.
    pub label: Option<Label>,
}

impl Cluster {
    /// Where the parent starts, if this is an incremental backup.
    pub fn parent_start(&self) -> Option<Start> {
        self.label.as_ref()?.incremental_from()
    }

    /// Where recovery begins.
    pub fn start(&self) -> Start {
        let of_control = Start { lsn: self.control.redo, timeline: self.control.timeline };
        self.label.as_ref().map_or(of_control, Label::start)
    }
}

pub fn identify(backup: &Backup) -> Result<(Origin, Option<Cluster>)> {
    let recorded = backup.record().map(|record| record.origin.clone());
    if let Some(origin) = recorded.clone().filter(|origin| origin.cluster.is_none()) {
        return Ok((origin, None));
    }
    let missing = |name| Error::damaged(backup.path(), format!("it has no {name}"));
    let unsupported = |what| Err(Error::Unsupported { path: backup.path().to_owned(), what });
    let major =
        key_file(backup, "PG_VERSION", Major::parse)?.ok_or_else(|| missing("PG_VERSION"))?;
    if !major.is_supported() {
        return unsupported(format!("PostgreSQL {major}"));
    }
    if key_file(backup, control::PATH, |bytes| Ok(is_big_endian(bytes)))? == Some(true) {
        return unsupported("big-endian byte order".into());
    }
    let parse_control =
        |bytes: &[u8]| ControlFile::parse(bytes).map(|control| (control, Digest::of(bytes)));
    let (control, control_sha256) =
        key_file(backup, control::PATH, parse_control)?.ok_or_else(|| missing(control::PATH))?;
    if control.block_bytes as usize != BLOCK_BYTES {
        return unsupported(format!("blocks of {} bytes", control.block_bytes));
    }
    let cluster = Cluster { major, control, label: key_file(backup, label::PATH, Label::parse)? };

    let manifest = backup.overview.manifest.as_ref();
    let origin = match (recorded, manifest) {
        (Some(origin), _) => origin,
        (None, manifest) => {
            stock_origin(backup, manifest.expect("it commits"), &cluster, control_sha256)?
        }
    };
    let listed_identifier = manifest.and_then(|manifest| manifest.system_identifier);
    if origin.cluster.as_ref().is_some_and(|facts| facts.control_sha256 != control_sha256)
        || listed_identifier.is_some_and(|listed| listed != cluster.control.system_identifier)
        || !cluster.control.matches(major)
    {
        let detail = format!("its {} is that of another backup", control::PATH);
        return Err(Error::damaged(backup.path(), detail));
    }
    Ok((origin, Some(cluster)))
}

fn key_file<T>(
    backup: &Backup,
    name: &str,
    parse: impl Fn(&[u8]) -> std::result::Result<T, FormatError>,
) -> Result<Option<T>> {
    let read = |item| {
        parse(&backup.read_small(item, KEY_FILE_BYTES_MAX)?)
            .map_err(|error| backup.unreadable(item, error))
    };
    backup.find(Area::Data, name.as_ref()).map(read).transpose()
}

/// What we would have recorded, for a backup without our record.
fn stock_origin(
    backup: &Backup,
    manifest: &Manifest,
    cluster: &Cluster,
    control_sha256: Digest,
) -> Result<Origin> {
    let start = cluster.start();
    let facts = ClusterFacts {
        system_identifier: cluster.control.system_identifier,
        major: cluster.major,
        timeline: start.timeline,
        start_lsn: start.lsn,
        end_lsn: manifest.wal_ranges.iter().map(|range| range.end).max().unwrap_or(start.lsn),
        wal_ranges: manifest.wal_ranges.clone(),
        wal_included: backup.items.iter().any(|item| segment_of(item, cluster).is_some()),
        data_checksums: Some(cluster.control.data_checksums),
        damaged_pages: 0,
        control_sha256,
        summary: None,
        created_tablespaces: Vec::new(),
    };
    let mode = Mode(backup.opener.disk.metadata(backup.path())?.mode());
    Ok(Origin {
        kind: match &cluster.label {
            Some(label) if label.from_standby() => SourceKind::Standby,
            Some(label) if !label.is_of_stopped_cluster() => SourceKind::Primary,
            _ => SourceKind::Stopped,
        },
        path: PathBuf::new(),
        label: cluster.label.as_ref().map(Label::text).unwrap_or_default(),
        started: None,
        finished: None,
        permissions: Permissions::of_cluster(mode),
        cluster: Some(facts),
        parent: None,
        alarms: Vec::new(),
    })
}

fn segment_of(item: &Item, cluster: &Cluster) -> Option<Segment> {
    let in_wal =
        item.entry.area == Area::Data && item.entry.path.parent() == Some(Path::new("pg_wal"));
    let name = item.entry.path.file_name().filter(|_| in_wal)?;
    Segment::parse(name, cluster.control.wal_segment_size)
}

impl Backup {
    /// Where the tablespaces are that its WAL creates. Without our record, that WAL is read.
    pub fn created_tablespaces(&self) -> Result<Vec<PathBuf>> {
        let (Some(cluster), Some(facts)) = (self.cluster(), &self.origin().cluster) else {
            return Ok(Vec::new());
        };
        if self.record().is_some() {
            return Ok(facts.created_tablespaces.iter().map(|place| place.0.clone()).collect());
        }
        // Of a segment's files the last has the latest timeline, and so all that is replayed.
        let readable =
            self.items.iter().filter(|item| !item.was_streamed() && self.require(item).is_ok());
        let segments: BTreeMap<_, _> =
            readable.filter_map(|item| Some((segment_of(item, cluster)?.number, item))).collect();
        let (mut finder, mut pages) = (TablespaceFinder::new(facts.start_lsn), Vec::new());
        for (number, item) in segments {
            let (file, start) =
                (self.open_file(item)?, cluster.control.wal_segment_size.start_of(number));
            // Beyond the end of the backup too, since recovery goes on as far as it can.
            let bytes = item.entry.size();
            for offset in (0..bytes).step_by(PIECE_BYTES) {
                pages.resize((bytes - offset).min(PIECE_BYTES as u64) as usize, 0);
                file.read_unchecked(offset, &mut pages)?;
                finder.read(Lsn(start.0.wrapping_add(offset)), &pages);
            }
        }
        Ok(finder.finish())
    }
}

/// Marks the segments that recovery needs, and that are missing or are not what their name says.
pub fn require_wal(backup: &mut Backup) -> Result<()> {
    let (Some(cluster), Some(facts)) = (backup.cluster(), &backup.origin().cluster) else {
        return Ok(());
    };
    let size = cluster.control.wal_segment_size;
    let loss = |segment: Segment| {
        let path = Path::new("pg_wal").join(segment.file_name(size));
        let problem = match backup.find(Area::Data, &path) {
            None => "it is missing".to_owned(),
            Some(item) if item.crc.is_some() || matches!(item.place, ItemPlace::Lost(_)) => {
                return None;
            }
            Some(item) if item.entry.size() != size.bytes() => {
                DefectText::Size(item.entry.size(), size.bytes()).to_string()
            }
            Some(item) => {
                let mut header = [0; wal::HEADER_BYTES];
                match backup.open_file(item).and_then(|file| file.read(0, &mut header)) {
                    // Parsing tells that from damage.
                    Ok(()) if is_of_later_major(&header) => return None,
                    Err(error) if error.is_trouble() => return None,
                    Ok(()) => {
                        wal::check_header(&header, segment.number, size, facts.system_identifier)
                            .err()?
                            .to_string()
                    }
                    Err(error) => error.to_string(),
                }
            }
        };
        Some((path, problem))
    };
    if !facts.wal_included {
        return Ok(());
    }
    let mut losses: Vec<_> =
        facts.needed_segments(size).filter_map(loss).take(MISSING_SEGMENTS_MAX).collect();
    losses.sort();
    losses.dedup_by(|a, b| a.0 == b.0);
    if !losses.is_empty() {
        backup.items.retain(|item| {
            item.entry.area == Area::Meta
                || losses.binary_search_by(|loss| loss.0.cmp(&item.entry.path)).is_err()
        });
        let lost = |(path, problem)| {
            listing::made_up(path, Kind::file(size.bytes()), ItemPlace::Lost(problem))
        };
        listing::merge(&mut backup.items, losses.into_iter().map(lost).collect());
        // A directory with files in it may have had a segment's name.
        listing::check_shape(&backup.items, true)
            .map_err(|detail| Error::damaged(backup.path(), detail))?;
    }
    Ok(())
}
