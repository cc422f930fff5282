//! One archived file: `<name>-<fingerprint>-<crc>-<time>[-t][.zst|.lz4|.gz][.age]`.
//!
//! The content is an ordinary compressed file. All else is in the name, so that a listing tells it.

use std::fmt;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use blockio::{Crc, Disk, in_parallel, roomy_vec};
use compress::{Codec, Encoder, Envelope, Spec};
use jiff::Timestamp;
use postgres::wal::{self, FileName};

use super::last_commit::Commit;
use crate::encryption;
use crate::{Error, Keys, Recipient, Result};

/// The largest segment.
pub const CONTENT_BYTES_MAX: usize = 1 << 30;
/// Small enough that one segment keeps eight cores busy.
const FRAME_BYTES: usize = 2 << 20;
const TABLESPACE_MARK: &str = "-t";

/// The first 128 bits of the BLAKE3 of a file as the server wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint([u8; 16]);

impl Fingerprint {
    /// That of the file at `path`, which is never in memory as a whole.
    pub fn of_file(disk: &Disk, path: &Path) -> Result<Self> {
        let (file, mut hasher) = (disk.open(path)?, blake3::Hasher::new());
        let mut reader = BufReader::with_capacity(256 << 10, file.cursor());
        std::io::copy(&mut reader, &mut hasher).map_err(|error| Error::in_stream(path, error))?;
        Ok(Self(*hasher.finalize().as_bytes().first_chunk().expect("a digest has 32 bytes")))
    }

    pub(crate) fn parse(digits: &str) -> Option<Self> {
        let mut bytes = [0; 16];
        hex::decode_to_slice(digits, &mut bytes).ok().map(|()| Self(bytes))
    }

    /// That of `content`.
    pub fn of(content: &[u8]) -> Self {
        Self(*blake3::hash(content).as_bytes().first_chunk().expect("a digest has 32 bytes"))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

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
            codec: Codec::ALL.into_iter().find(|codec| codec.suffix() == suffix)?,
            path,
        })
    }

    /// The bytes as they lie there, if they are whole.
    pub fn read_stored(&self, disk: &Disk) -> Result<Vec<u8>> {
        let stored = disk.read(&self.path, Encoder::bound(CONTENT_BYTES_MAX))?;
        if stored.is_empty() && self.facts.fingerprint != Fingerprint::of(&[]) {
            return Err(Error::damaged(&self.path, "it is empty"));
        }
        if Crc::of(&stored) != self.crc {
            return Err(Error::damaged(&self.path, "it does not match the checksum in its name"));
        }
        Ok(stored)
    }

    /// The file as the server wrote it. `usual_bytes` only saves reallocating.
    pub fn read(&self, disk: &Disk, keys: &Keys, usual_bytes: usize) -> Result<Vec<u8>> {
        let (mut stored, mut content) = (self.read_stored(disk)?, roomy_vec(usual_bytes + 1));
        if self.is_encrypted {
            stored = keys.decrypt(&stored, &self.path)?;
        }
        compress::stream::decode(self.codec, &stored[..])
            .and_then(|stream| stream.take(CONTENT_BYTES_MAX as u64).read_to_end(&mut content))
            .map_err(|error| Error::damaged(&self.path, error))?;
        if Fingerprint::of(&content) != self.facts.fingerprint {
            return Err(Error::damaged(
                &self.path,
                "its content does not match the fingerprint in its name",
            ));
        }
        Ok(content)
    }
}

/// How to store a file.
#[derive(Clone, Copy)]
pub struct Packing<'a> {
    /// Its codec.
    pub spec: Spec,
    /// Whom it is encrypted to, if anybody.
    pub recipients: &'a [Recipient],
    /// How many threads compress it.
    pub threads: usize,
}

/// What to store of a file, and under which name.
pub fn pack(
    name: &FileName,
    content: Vec<u8>,
    facts: Facts,
    packing: Packing<'_>,
) -> Result<(String, Vec<u8>)> {
    let Packing { spec, recipients, threads } = packing;
    // Listing and expiring need the timelines, and must work without a key.
    let recipients = if name.history_of().is_some() { &[] } else { recipients };
    // An empty file still needs a frame.
    let pieces: Vec<_> =
        content.chunks(FRAME_BYTES).chain(content.is_empty().then_some(&content[..])).collect();
    let shares: Vec<_> = pieces.chunks(pieces.len().div_ceil(threads)).collect();
    let frames = in_parallel(&shares, threads, |share| {
        let (mut encoder, mut room) = (Encoder::new(spec)?, vec![0; Encoder::bound(FRAME_BYTES)]);
        let encode = |piece: &&[u8]| {
            encoder
                .encode(piece, &mut room)
                .map(|encoded| (room[..encoded.bytes].to_vec(), encoded.tally))
        };
        share.iter().map(encode).collect::<std::result::Result<Vec<_>, _>>()
    });
    // Of a major that we cannot read, we do not claim that it has no commit.
    let is_noted = !recipients.is_empty() && name.has_pages() && wal::identify(&content).is_ok();
    let note = is_noted.then(|| Commit::note(Commit::last_in(&content)));
    let bytes_max = Encoder::bound(content.len());
    drop(content);
    let (mut envelope, mut stored) = (Envelope::new(spec.codec()), roomy_vec(bytes_max));
    stored.extend(envelope.header());
    for (frame, tally) in frames.map_err(Error::compress)?.into_iter().flatten() {
        stored.extend(frame);
        envelope.add(&tally);
    }
    stored.extend(envelope.trailer());
    let stored = encryption::encrypt(stored, recipients, note);
    let (crc, time) = (Crc::of(&stored), facts.finished.as_millisecond().max(0));
    let mark = if facts.creates_tablespace { TABLESPACE_MARK } else { "" };
    let (codec, last) =
        (spec.codec().suffix(), if recipients.is_empty() { "" } else { encryption::SUFFIX });
    Ok((format!("{name}-{}-{crc}-{time}{mark}{codec}{last}", facts.fingerprint), stored))
}

/// The folder of a member's `wal` that holds `name`.
pub fn folder(wal: &Path, name: &FileName) -> PathBuf {
    name.group().map_or(wal.to_owned(), |group| wal.join(group))
}
