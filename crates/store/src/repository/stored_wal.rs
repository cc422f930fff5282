//! One archived file: `<name>-<fingerprint>-<crc>[-t][.zst|.lz4|.gz]`.
//!
//! The content is an ordinary compressed file. All else is in the name, so that a listing tells it.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use blockio::{Crc, Disk, in_parallel};
use compress::{Codec, Encoder, Envelope, Spec};
use postgres::wal::FileName;

use crate::{Error, Result};

/// The largest segment.
pub const CONTENT_BYTES_MAX: usize = 1 << 30;
/// Small enough that one segment keeps eight cores busy.
const FRAME_BYTES: usize = 2 << 20;
const TABLESPACE_MARK: &str = "-t";

/// The first 128 bits of the BLAKE3 of a file as the server wrote it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint([u8; 16]);

impl Fingerprint {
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
    /// Of its content.
    pub fingerprint: Fingerprint,
    /// Whether it may hold a `CREATE TABLESPACE`, whose replay writes outside the data directory.
    pub creates_tablespace: bool,
    /// Of the stored bytes.
    crc: Crc,
    codec: Codec,
}

impl StoredWal {
    /// Gives nothing for a file that is not ours, or is still being written.
    pub(super) fn parse(path: PathBuf) -> Option<Self> {
        let (name, rest) = path.file_name()?.to_str()?.split_once('-')?;
        let (digits, rest) = rest.split_once('-')?;
        let (crc, rest) = rest.split_at_checked(8)?;
        let suffix = rest.strip_prefix(TABLESPACE_MARK).unwrap_or(rest);
        let mut fingerprint = [0; 16];
        hex::decode_to_slice(digits, &mut fingerprint).ok()?;
        Some(Self {
            name: name.parse().ok()?,
            fingerprint: Fingerprint(fingerprint),
            creates_tablespace: suffix != rest,
            crc: Crc(u32::from_str_radix(crc, 16).ok()?),
            codec: Codec::ALL.into_iter().find(|codec| codec.suffix() == suffix)?,
            path,
        })
    }

    /// The bytes as they lie there, if they are whole.
    pub fn read_stored(&self, disk: &Disk) -> Result<Vec<u8>> {
        let stored = disk.read(&self.path, Encoder::bound(CONTENT_BYTES_MAX))?;
        if Crc::of(&stored) != self.crc {
            return Err(Error::damaged(&self.path, "it does not match the checksum in its name"));
        }
        Ok(stored)
    }

    /// The file as the server wrote it. `usual_bytes` only saves reallocating.
    pub fn read(&self, disk: &Disk, usual_bytes: usize) -> Result<Vec<u8>> {
        let (stored, mut content) = (self.read_stored(disk)?, Vec::with_capacity(usual_bytes + 1));
        compress::stream::decode(self.codec, &stored[..])
            .and_then(|stream| stream.take(CONTENT_BYTES_MAX as u64).read_to_end(&mut content))
            .map_err(|error| Error::damaged(&self.path, error))?;
        if Fingerprint::of(&content) != self.fingerprint {
            return Err(Error::damaged(
                &self.path,
                "its content does not match the fingerprint in its name",
            ));
        }
        Ok(content)
    }
}

/// What to store of a file, and under which name.
pub fn pack(
    name: &FileName,
    content: &[u8],
    (fingerprint, creates_tablespace): (Fingerprint, bool),
    spec: Spec,
    threads: usize,
) -> Result<(String, Vec<u8>)> {
    // An empty file still needs a frame.
    let pieces: Vec<_> =
        content.chunks(FRAME_BYTES).chain(content.is_empty().then_some(content)).collect();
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
    let mut envelope = Envelope::new(spec.codec());
    let mut stored = envelope.header().to_vec();
    for (frame, tally) in frames.map_err(Error::compress)?.into_iter().flatten() {
        stored.extend(frame);
        envelope.add(&tally);
    }
    stored.extend(envelope.trailer());
    let (crc, mark) = (Crc::of(&stored), if creates_tablespace { TABLESPACE_MARK } else { "" });
    Ok((format!("{name}-{fingerprint}-{crc}{mark}{}", spec.codec().suffix()), stored))
}

/// The folder of a member's `wal` that holds `name`.
pub fn folder(wal: &Path, name: &FileName) -> PathBuf {
    name.group().map_or(wal.to_owned(), |group| wal.join(group))
}
