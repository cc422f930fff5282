//! One archived file: `<name>-<fingerprint>-<crc>-<time>[-t][.zst|.lz4|.gz][.pbw][.age]`.
//!
//! The content is an ordinary compressed file, or with `.pbw` a filtered one. All else is in the name, so that a listing tells it.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use blockio::internal::limits;
use blockio::{Crc, Disk, roomy_vec};
use compress::internal::WalStream;
use compress::{Codec, Encoder, Spec};
use jiff::Timestamp;
use postgres::wal::FileName;

use super::{Fingerprint, RepositoryError};
use crate::stream::ObservedReader;
use crate::{Error, Keys, Result, encryption};

/// The largest segment.
pub const CONTENT_BYTES_MAX: usize = 1 << 30;
/// A larger one may not fit the limits on memory, so it is not held both stored and decoded.
pub const SMALL_SEGMENT_BYTES_MAX: u64 = 64 << 20;
/// The least that reading a segment takes beside it.
const DECODING_BYTES: u64 = 16 << 20;
const READ_BYTES: usize = 1 << 20;
const BUFFER_BYTES: usize = 256 << 10;
const TABLESPACE_MARK: &str = "-t";
const FILTER_SUFFIX: &str = ".pbw";

/// A file of the archive, on one member.
#[derive(Clone, Debug)]
pub struct StoredWal {
    /// Where it lies.
    pub path: PathBuf,
    /// What the server calls it.
    pub name: FileName,
    /// What is known of its content without reading it.
    pub facts: Facts,
    /// Whether it is an age file.
    pub is_encrypted: bool,
    /// Of the stored bytes.
    pub(super) crc: Crc,
    pub(super) codec: Codec,
    #[doc(hidden)]
    pub is_filtered: bool,
}

/// What a stored file's name says of its content.
#[derive(Clone, Copy, Debug)]
pub struct Facts {
    /// Tells it from any other file.
    pub fingerprint: Fingerprint,
    /// When the server last wrote to it, in whole milliseconds. No record in it is later.
    pub finished: Timestamp,
    /// Whether it may hold a `CREATE TABLESPACE`, whose replay writes outside the data directory.
    pub creates_tablespace: bool,
}

impl StoredWal {
    /// Gives nothing for a file that is not ours, or is still being written.
    pub(super) fn parse(path: PathBuf) -> Option<Self> {
        let mut fields = path.file_name()?.to_str()?.splitn(4, '-');
        let [name, digits, crc, rest] = [(); 4].map(|()| fields.next().unwrap_or_default());
        let (time, rest) = rest.split_at(rest.find(['-', '.']).unwrap_or(rest.len()));
        let suffixes = rest.strip_prefix(TABLESPACE_MARK).unwrap_or(rest);
        let suffix = suffixes.strip_suffix(encryption::SUFFIX).unwrap_or(suffixes);
        let codec = suffix.strip_suffix(FILTER_SUFFIX).unwrap_or(suffix);
        let finished = Timestamp::from_millisecond(time.parse().ok()?).ok()?;
        Some(Self {
            name: name.parse().ok()?,
            facts: Facts {
                fingerprint: Fingerprint::parse(digits)?,
                finished,
                creates_tablespace: suffixes != rest,
            },
            is_encrypted: suffix != suffixes,
            crc: Crc(u32::from_str_radix(crc, 16).ok()?),
            codec: Codec::ALL.into_iter().find(|it| it.suffix() == codec)?,
            is_filtered: codec != suffix,
            path,
        })
    }

    /// Whether it is a history file that `wal-receive` got without its time. It has the mark that
    /// only means something else for a segment.
    #[doc(hidden)]
    pub fn has_estimated_time(&self) -> bool {
        self.facts.creates_tablespace && !self.name.has_pages()
    }

    /// Fails unless all `copies` of one name have the same content.
    pub(super) fn require_alike<'a>(copies: impl IntoIterator<Item = &'a Self>) -> Result<()> {
        let mut copies = copies.into_iter();
        let first = copies.next().map(|first| first.facts.fingerprint);
        let Some(other) = copies.find(|copy| Some(copy.facts.fingerprint) != first) else {
            return Ok(());
        };
        Err(RepositoryError::Conflict { name: other.name.clone(), stored: other.path.clone() }
            .into())
    }

    /// The bytes as they lie there, if they are whole.
    pub fn read_stored(&self, disk: &Disk) -> Result<Vec<u8>> {
        let stored = disk.read(&self.path, Encoder::bound(CONTENT_BYTES_MAX))?;
        self.require_checksum(Crc::of(&stored), stored.len() as u64)?;
        Ok(stored)
    }

    /// The file as the server wrote it. `usual_bytes` is what it is likely to have.
    pub fn read(&self, disk: &Disk, keys: &Keys, usual_bytes: usize) -> Result<Vec<u8>> {
        let failed = |error| Error::in_stream(&self.path, error);
        limits::require_memory(usual_bytes as u64 + DECODING_BYTES, "a WAL segment")?;
        if usual_bytes as u64 > SMALL_SEGMENT_BYTES_MAX {
            let mut content = roomy_vec(usual_bytes + 1);
            stream_wal(self, disk, keys, |it| it.read_to_end(&mut content))?.0.map_err(failed)?;
            return Ok(content);
        }
        // One request and one pass of each checksum are faster than a stream.
        let (stored, mut content) = (self.read_stored(disk)?, roomy_vec(usual_bytes + 1));
        self.decoded(&stored[..], keys)?.read_to_end(&mut content).map_err(failed)?;
        self.require_fingerprint(blake3::hash(&content))?;
        Ok(content)
    }

    /// The content, from the `stored` bytes. It checks neither.
    fn decoded<'a>(&self, stored: impl BufRead + 'a, keys: &Keys) -> Result<impl Read + 'a> {
        let packed: Box<dyn BufRead + 'a> = match self.is_encrypted {
            true => {
                Box::new(BufReader::with_capacity(BUFFER_BYTES, keys.reader(stored, &self.path)?))
            }
            false => Box::new(stored),
        };
        let content = match self.is_filtered {
            true => Ok(Box::new(WalStream::new(self.codec, packed)) as Box<dyn Read>),
            false => compress::stream::decode(self.codec, packed),
        };
        let content = content.map_err(|error| Error::in_stream(&self.path, error))?;
        Ok(content.take(CONTENT_BYTES_MAX as u64))
    }

    /// Fails unless stored `bytes` that have `crc` are the right ones.
    fn require_checksum(&self, crc: Crc, bytes: u64) -> Result<()> {
        if bytes == 0 && self.facts.fingerprint != Fingerprint::of(&[]) {
            return Err(empty(&self.path, &self.name));
        }
        if crc != self.crc {
            return Err(Error::damaged(&self.path, "it does not match the checksum in its name"));
        }
        Ok(())
    }

    /// Fails unless content that has `hash` is the right one.
    fn require_fingerprint(&self, hash: blake3::Hash) -> Result<()> {
        if Fingerprint::of_hash(hash) != self.facts.fingerprint {
            let detail = "its content does not match the fingerprint in its name";
            return Err(Error::damaged(&self.path, detail));
        }
        Ok(())
    }
}

/// For a file that has one of our names, and no bytes.
pub fn empty(path: &Path, name: &FileName) -> Error {
    Error::damaged(path, format!("it is empty, and should hold {name}"))
}

/// What `consume` makes of an archived file as it is stored, if that matches its checksum.
pub fn stream_stored<T>(
    copy: &StoredWal,
    disk: &Disk,
    consume: impl FnOnce(&mut dyn Read) -> T,
) -> Result<(T, u64)> {
    let (file, mut crc, mut total) = (disk.open(&copy.path)?, Crc::default(), 0);
    let mut stored =
        ObservedReader::new(BufReader::with_capacity(READ_BYTES, file.cursor()), |bytes| {
            crc = crc.followed_by(Crc::of(bytes), bytes.len() as u64);
            total += bytes.len() as u64;
        });
    let value = consume(&mut stored);
    stored.finish().map_err(|error| Error::in_stream(&copy.path, error))?;
    copy.require_checksum(crc, total).map(|()| (value, total))
}

/// The same for the file as the server wrote it. Also returns its length.
pub fn stream_wal<T>(
    copy: &StoredWal,
    disk: &Disk,
    keys: &Keys,
    consume: impl FnOnce(&mut dyn Read) -> T,
) -> Result<(T, u64)> {
    let (mut hasher, mut total) = (blake3::Hasher::new(), 0);
    let decode = |stored: &mut dyn Read| {
        let content = copy.decoded(BufReader::with_capacity(BUFFER_BYTES, stored), keys)?;
        let mut content = ObservedReader::new(content, |bytes| {
            hasher.update(bytes);
            total += bytes.len() as u64;
        });
        let value = consume(&mut content);
        content.finish().map(|()| value).map_err(|error| Error::in_stream(&copy.path, error))
    };
    let value = stream_stored(copy, disk, decode)?.0?;
    copy.require_fingerprint(hasher.finalize()).map(|()| (value, total))
}

/// What [`StoredWal::parse`] reads. `crc` is that of the stored bytes.
pub fn file_name(
    name: &FileName,
    facts: Facts,
    crc: Crc,
    spec: Spec,
    is_encrypted: bool,
) -> String {
    let (time, codec) = (facts.finished.as_millisecond().max(0), spec.codec().suffix());
    let filter = if spec.filter_name().is_some() { FILTER_SUFFIX } else { "" };
    let mark = if facts.creates_tablespace { TABLESPACE_MARK } else { "" };
    let last = if is_encrypted { encryption::SUFFIX } else { "" };
    format!("{name}-{}-{crc}-{time}{mark}{codec}{filter}{last}", facts.fingerprint)
}

/// The folder of a member's `wal` that holds `name`.
pub fn folder(wal: &Path, name: &FileName) -> PathBuf {
    name.group().map_or(wal.to_owned(), |group| wal.join(group))
}
