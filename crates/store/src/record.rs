//! `pbackup.json`, which says what a backup is, and `pbackup.begin`, which says where it goes.
//!
//! Both are JSON whose last line holds the SHA-256 of all lines before it.

#[cfg(test)]
mod tests;

use std::fmt;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use blockio::{Crc, Disk};
use compress::{Codec, Encoding, Filter};
use jiff::Timestamp;
use postgres::manifest::{Digest, WAL_RANGES_MAX, WalRange};
use postgres::{Lsn, Major, SystemIdentifier, Timeline};
use serde::de::{DeserializeOwned, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Error, Format, Permissions, Result};

/// The version of everything that pbackup stores.
pub const FORMAT_VERSION: u32 = 1;
const BYTES_MAX: usize = 16 << 20;
/// Ten times what combining keeps.
const ALARMS_MAX: usize = 10_000;
const MESSAGE_CHARS_MAX: usize = 200;

/// Names one backup: the time at which its writing began, and a random part.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct BackupId(String);

impl BackupId {
    /// As text, which is fit for a file name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Gives nothing unless `text` has the form of those that we make.
    pub fn generated(text: &str) -> Option<Self> {
        let fits = |(byte, form): (u8, u8)| match form {
            b'0' => byte.is_ascii_digit(),
            b'f' => byte.is_ascii_hexdigit(),
            _ => byte == form,
        };
        let form = "00000000T000000Z-ffffffffffff";
        (text.len() == form.len() && text.bytes().zip(form.bytes()).all(fits))
            .then(|| Self(text.into()))
    }

    /// Whether it was generated in an earlier second.
    pub fn predates(&self, other: &Self) -> bool {
        self.0.split('-').next() < other.0.split('-').next()
    }

    /// A new one.
    pub fn generate() -> Self {
        Self(format!(
            "{}-{:012x}",
            Timestamp::now().strftime("%Y%m%dT%H%M%SZ"),
            fastrand::u64(..1 << 48)
        ))
    }
}

impl TryFrom<String> for BackupId {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        (plain && (1..=64).contains(&text.len())).then_some(Self(text)).ok_or("not a backup id")
    }
}

impl fmt::Display for BackupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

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
    pub(crate) filter: Option<Filter>,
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
}

impl Record {
    /// The most destinations that a backup may have.
    pub const DESTINATIONS_MAX: usize = 1000;

    /// The bytes of its volumes, archives or files, on all destinations.
    pub fn stored_bytes(&self) -> u64 {
        self.destinations.iter().fold(0, |sum, place| sum.saturating_add(place.bytes))
    }

    pub(crate) fn encoding(&self) -> Encoding {
        Encoding { codec: self.codec, filter: self.filter }
    }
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
}

/// A directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place(#[serde(with = "crate::path")] pub PathBuf);

/// Reads a list, and stops at the first item too many.
pub(crate) fn at_most<'de, const MAX: usize, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> std::result::Result<Vec<T>, D::Error> {
    struct List<T>(usize, PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(
            self,
            mut list: A,
        ) -> std::result::Result<Vec<T>, A::Error> {
            let mut items = Vec::new();
            while let Some(item) = list.next_element()? {
                if items.len() == self.0 {
                    let limit = format!("a list has more than {} items", self.0);
                    return Err(serde::de::Error::custom(limit));
                }
                items.push(item);
            }
            Ok(items)
        }
    }
    deserializer.deserialize_seq(List(MAX, PhantomData))
}

/// serde repeats an unknown name as it is, at any length and with its control characters.
pub(crate) fn describe_json_error(error: &serde_json::Error) -> String {
    let show = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    error.to_string().chars().take(MESSAGE_CHARS_MAX).map(show).collect()
}

/// A file that ends in its own checksum.
pub(crate) trait Sealed: DeserializeOwned {
    /// How its fields disagree, if they do.
    fn contradiction(&self) -> Option<&'static str>;
}

impl Sealed for Record {
    fn contradiction(&self) -> Option<&'static str> {
        if !(1..=self.destinations.len()).contains(&self.copies) {
            return Some("its number of copies does not fit its destinations");
        }
        if self.filter.is_some() && !matches!(self.codec, Codec::Zstd | Codec::Lz4) {
            return Some("its filter does not go with its codec");
        }
        // One decides what a backup may hold, and the other how that is written.
        ((self.origin.kind == SourceKind::Directory) != self.origin.cluster.is_none())
            .then_some("it describes both a cluster and an ordinary directory")
    }
}

impl Sealed for Begin {
    fn contradiction(&self) -> Option<&'static str> {
        (self.destination >= self.destinations.len()).then_some("it is none of its destinations")
    }
}

pub(crate) fn seal(value: &impl Serialize) -> Vec<u8> {
    let text = serde_json::to_string_pretty(value).expect("our types always serialize");
    let body = format!("{},\n", text.strip_suffix("\n}").expect("a struct is an object"));
    [body.as_bytes(), last_line(body.as_bytes()).as_bytes()].concat()
}

fn last_line(body: &[u8]) -> String {
    format!("  \"checksum\": \"{}\"}}\n", Digest::of(body))
}

pub(crate) fn read_sealed<T: Sealed>(disk: &Disk, path: &Path) -> Result<T> {
    unseal(&disk.read(path, BYTES_MAX)?, path)
}

fn unseal<T: Sealed>(bytes: &[u8], path: &Path) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        format_version: u32,
        codec: Option<String>,
        filter: Option<String>,
    }
    let (body, seal) = bytes.split_at(bytes.len().saturating_sub(last_line(b"").len()));
    if seal != last_line(body).as_bytes() {
        return Err(Error::damaged(path, "its checksum does not match"));
    }
    let too_new = |what| Err(Error::TooNew { path: path.to_owned(), what });
    let lacks = |what: &str, name: &str| {
        let name = &name[..name.floor_char_boundary(MESSAGE_CHARS_MAX)];
        too_new(format!("this one lacks the {what} {name:?}"))
    };
    let malformed = |error| Error::damaged(path, describe_json_error(&error));
    match serde_json::from_slice(bytes).map_err(malformed)? {
        Versioned { format_version, .. } if format_version != FORMAT_VERSION => too_new(format!(
            "it has format version {format_version}, and this one reads {FORMAT_VERSION}"
        )),
        Versioned { codec: Some(name), .. }
            if Codec::ALL.iter().all(|codec| codec.to_string() != name) =>
        {
            lacks("codec", &name)
        }
        Versioned { filter: Some(name), .. } if name != "pages" => lacks("filter", &name),
        _ => {
            let value: T = serde_json::from_slice(bytes).map_err(malformed)?;
            value.contradiction().map_or(Ok(value), |what| Err(Error::damaged(path, what)))
        }
    }
}
