//! `pbackup.json`, which says what a backup is, and `pbackup.begin`, which says where it goes.

mod checksummed;
mod provenance;
mod terms;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use blockio::{Crc, Disk, File, Mode};
use compress::internal::FilterName;
use compress::{Codec, Encoding, Filter};
use jiff::Timestamp;
use postgres::manifest::{Digest, WAL_RANGES_MAX, WalRange};
use postgres::wal::{Segment, SegmentSize};
use postgres::{Lsn, Major, SystemIdentifier, Timeline};
use serde::{Deserialize, Serialize};

pub(crate) use self::checksummed::{
    Checksummed, at_most, describe_json_error, read_checksummed, with_checksum,
};
pub use self::provenance::{Link, Provenance, ServerStatus, WholeSegment};
pub use self::terms::ResumeTerms;
use crate::layout::{BEGIN, RECORD, VolumeNumber, is_guest_name, parity_name, volume_name};
use crate::parity::PARITY_DESTINATIONS_MAX;
use crate::{BackupId, Format, Permissions, Place, Result};

/// The version of all that release 1 can read.
pub const FORMAT_VERSION: u32 = 1;
/// The version of what it would misread.
pub(crate) const FORMAT_VERSION_2: u32 = 2;

/// Ten times what combining keeps.
const ALARMS_MAX: usize = 10_000;

/// The commit record of a striped backup, and our metadata in the other formats.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub(crate) format_version: u32,
    /// This backup.
    pub id: BackupId,
    /// The state of the source that it holds: the Manifest-Checksum of the backup as first taken.
    pub state_id: Digest,
    /// The container.
    pub format: Format,
    /// The codec of its volumes or archives.
    pub codec: Codec,
    /// What came before the codec.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) filter: Option<FilterName>,
    /// The codec with its settings, for people.
    pub compression: String,
    /// The public keys that its volumes are encrypted to, if any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recipients: Vec<String>,
    /// On how many destinations each piece lies.
    pub copies: usize,
    /// What was backed up, and when.
    pub origin: Origin,
    /// The number of files in the data tree.
    pub files: u64,
    /// Their size before compression.
    pub bytes: u64,
    /// Where it was written.
    #[serde(deserialize_with = "at_most::<{ Record::DESTINATIONS_MAX }, _, _>")]
    pub destinations: Vec<Destination>,
    pub(crate) manifest_checksum: Digest,
    pub(crate) manifest_sha256: Digest,
    pub(crate) catalog_sha256: Digest,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) provenance: Option<Box<Provenance>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) parity: Option<ParityFacts>,
    /// Present if it was resumed: the bytes of the volumes that earlier runs wrote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) resumed_bytes: Option<u64>,
}

/// The parity of a backup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ParityFacts {
    pub code: String,
    /// The parity stretches of each group.
    pub count: usize,
    /// Of all parity files.
    pub bytes: u64,
}

impl Record {
    /// The most destinations that a backup may have.
    pub const DESTINATIONS_MAX: usize = 1000;

    /// The bytes of its volumes, archives or files, on all destinations.
    pub fn stored_bytes(&self) -> u64 {
        self.destinations.iter().fold(0, |sum, place| sum.saturating_add(place.bytes))
    }

    /// How many lost destinations its parity makes up for; zero without any.
    pub fn parity(&self) -> usize {
        self.parity.as_ref().map_or(0, |parity| parity.count)
    }

    /// The part of [`Record::stored_bytes`] that is parity.
    pub fn parity_bytes(&self) -> u64 {
        self.parity.as_ref().map_or(0, |parity| parity.bytes)
    }

    /// How many of its destinations may be lost, by its copies or its parity, while it is whole.
    pub fn spare_destinations(&self) -> usize {
        self.copies.saturating_sub(1) + self.parity()
    }

    /// Whether a lost volume can be rebuilt from the others. Each encrypted one has its own key, so
    /// copies cannot stand in for it.
    #[doc(hidden)]
    pub fn can_be_rebuilt(&self) -> bool {
        self.parity() > 0 || self.copies > 1 && !self.is_encrypted()
    }

    /// If it was resumed, the part of [`Record::stored_bytes`] that earlier runs wrote.
    pub fn resumed_bytes(&self) -> Option<u64> {
        self.resumed_bytes
    }

    /// Whether its volumes need a key.
    pub fn is_encrypted(&self) -> bool {
        !self.recipients.is_empty()
    }

    /// Whether its volumes or its parity files are named just so.
    pub(crate) fn may_have_volume(&self, name: &OsStr) -> bool {
        name.to_str().and_then(VolumeNumber::in_name).is_some_and(|number| {
            *name == *volume_name(number, self.encoding(), self.is_encrypted())
                || *name == *parity_name(number)
        })
    }

    pub(crate) fn encoding(&self) -> Encoding {
        Encoding { codec: self.codec, filter: self.filter.map(|_| Filter::Pages) }
    }
}

/// The commit record in a destination of a striped backup.
pub fn striped_record(disk: &Disk, directory: &Path) -> Result<Record> {
    read_checksummed(disk, &directory.join(RECORD))
}

/// What a backup was taken from. Combining keeps the newest input's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// What kind of source it was.
    pub kind: SourceKind,
    /// Its directory; empty if unknown.
    #[serde(with = "crate::path")]
    pub path: PathBuf,
    /// The user's label.
    pub label: String,
    /// When reading began; unknown for a backup by pg_basebackup.
    pub started: Option<Timestamp>,
    /// When the last byte had been read.
    pub finished: Option<Timestamp>,
    /// Who may read the backup and what is restored from it.
    pub permissions: Permissions,
    /// Absent for an ordinary directory.
    pub cluster: Option<ClusterFacts>,
    /// Present in an incremental backup of ours.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Parent>,
    /// What a person should know before relying on it: damaged pages, files that changed.
    #[serde(deserialize_with = "at_most::<ALARMS_MAX, _, _>")]
    pub alarms: Vec<String>,
}

/// The backup that an incremental one builds on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parent {
    /// Any backup that holds this state will do.
    pub state_id: Digest,
    /// Where it was; only a hint for finding it.
    #[serde(with = "crate::path")]
    pub path: PathBuf,
    /// How the changed blocks were found.
    pub changes: ChangeMethod,
}

/// A way to find the blocks that changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeMethod {
    /// The server's WAL summaries.
    Summaries,
    /// Reading every block, and comparing its hash with the parent's.
    Hashes,
}

/// The WAL summary that ends where a backup starts. A server that has it shares the backup's history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SummaryProof {
    /// Its name in `pg_wal/summaries`.
    pub name: String,
    /// The checksum that it ends with.
    pub crc: Crc,
    /// When the server wrote it. Two copies of a quiet cluster write files alike in all else.
    pub written: Timestamp,
}

/// What `take` read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceKind {
    /// A running primary.
    Primary,
    /// A running standby.
    Standby,
    /// A cluster that was shut down cleanly.
    Stopped,
    /// Plain files.
    Directory,
}

/// The identity and position of a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterFacts {
    /// Shared by a cluster, its standbys and its restores.
    pub system_identifier: SystemIdentifier,
    /// PostgreSQL's major version.
    pub major: Major,
    /// The timeline of `start_lsn`.
    pub timeline: Timeline,
    /// Where recovery begins.
    pub start_lsn: Lsn,
    /// Where it becomes consistent.
    pub end_lsn: Lsn,
    /// The WAL between the two, by timeline, as in the manifest.
    #[serde(deserialize_with = "at_most::<WAL_RANGES_MAX, _, _>")]
    pub wal_ranges: Vec<WalRange>,
    /// Whether that WAL is in the backup.
    pub wal_included: bool,
    /// Whether pages have checksums, so that this is known without a key.
    #[serde(default)]
    pub data_checksums: Option<bool>,
    /// Source pages that failed their checksum.
    pub damaged_pages: u64,
    /// `pg_control` holds its own CRC, which makes the CRC of the whole file a constant.
    pub control_sha256: Digest,
    /// Present if the server was summarizing its WAL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<SummaryProof>,
    /// Where the tablespaces are that its WAL creates. Recovery uses those very directories.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub created_tablespaces: Vec<Place>,
}

impl ClusterFacts {
    /// The part of its WAL that lies on the latest timeline.
    pub fn last_range(&self) -> Option<&WalRange> {
        self.wal_ranges.iter().max_by_key(|range| range.timeline)
    }

    /// The segments without which it does not become consistent. That of a switch comes twice.
    pub fn needed_segments(&self, size: SegmentSize) -> impl Iterator<Item = Segment> {
        self.wal_ranges.iter().flat_map(move |range| {
            size.segments(range.start, range.end).map(move |number| {
                // The segment of a switch is whole only on the later timeline.
                let begun =
                    self.wal_ranges.iter().filter(|later| size.segment_of(later.start) <= number);
                let timeline = begun.map(|later| later.timeline).max().unwrap_or(range.timeline);
                Segment { timeline, number }
            })
        })
    }
}

/// One output directory, and how it performed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Destination {
    /// Where it was when written; only a hint for finding it.
    #[serde(with = "crate::path")]
    pub path: PathBuf,
    /// The bytes of its volumes, archives or files.
    pub bytes: u64,
    /// How fast its device wrote while it had something to write; zero if unknown.
    pub bytes_per_second: u64,
    /// The number of writers that suited its device; zero if unknown.
    #[serde(default)]
    pub writers: usize,
    /// It filled up, and the others took the rest.
    pub filled_up: bool,
}

/// Written first, so that even a cut-off backup names all its destinations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Begin {
    pub format_version: u32,
    pub id: BackupId,
    /// Which of `destinations` this directory is.
    pub destination: usize,
    #[serde(deserialize_with = "at_most::<{ Record::DESTINATIONS_MAX }, _, _>")]
    pub destinations: Vec<Place>,
    /// Present if the take may be resumed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resume: Option<ResumeTerms>,
}

impl Begin {
    pub fn new(id: &BackupId, paths: &[PathBuf], destination: usize) -> Self {
        let (id, destinations) = (id.clone(), paths.iter().cloned().map(Place).collect());
        Self { format_version: FORMAT_VERSION, id, destination, destinations, resume: None }
    }

    pub fn read(disk: &Disk, directory: &Path) -> Result<Self> {
        read_checksummed(disk, &directory.join(BEGIN))
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.destinations.iter().map(|place| place.0.clone()).collect()
    }

    /// Writes it into its destination, and returns the file, which is not yet synced.
    pub fn write(&self, disk: &Disk, mode: Mode) -> Result<File> {
        let file = disk.create(&self.destinations[self.destination].0.join(BEGIN), mode)?;
        file.write_all(&with_checksum(self), 0)?;
        Ok(file)
    }
}

/// The destinations that lie inside `directory`, for want of members of their own.
pub(crate) fn guests(disk: &Disk, directory: &Path) -> Result<Vec<PathBuf>> {
    let names = disk.list(directory)?.into_iter().filter(|name| is_guest_name(name));
    Ok(names.map(|name| directory.join(name)).collect())
}

impl Checksummed for Record {
    const VERSION_MAX: u32 = FORMAT_VERSION_2;

    fn contradiction(&self) -> Option<&'static str> {
        if !(1..=self.destinations.len()).contains(&self.copies) {
            return Some("its number of copies does not fit its destinations");
        }
        if let Some(ParityFacts { count, .. }) = self.parity
            && !((1..self.destinations.len()).contains(&count)
                && self.destinations.len() <= PARITY_DESTINATIONS_MAX
                && self.copies == 1)
        {
            return Some("its parity does not fit its destinations");
        }
        if self.filter.is_some() && !matches!(self.codec, Codec::Zstd | Codec::Lz4) {
            return Some("its filter does not go with its codec");
        }
        // One decides what a backup may hold, and the other how that is written.
        ((self.origin.kind == SourceKind::Directory) != self.origin.cluster.is_none())
            .then_some("it describes both a cluster and an ordinary directory")
    }
}

impl Checksummed for Begin {
    fn contradiction(&self) -> Option<&'static str> {
        (self.destination >= self.destinations.len()).then_some("it is none of its destinations")
    }
}
