//! Checking a whole-file checksum against reads that come in any order.

use std::ops::Range;

use blockio::Crc;
use parking_lot::Mutex;
use postgres::checksum::{Checksum, Hasher};

use crate::{PIECE_BYTES, Result};

/// A range that was read, and its checksum.
type ReadRange = (Range<u64>, Crc);
/// A hash, and the offset that it has reached.
type Hashed = (Hasher, u64);

/// What has been read of one file.
pub struct ReadLog {
    size: u64,
    crc: Option<(Crc, Mutex<Vec<ReadRange>>)>,
    /// SHA cannot be joined, so it follows the reads for as long as they come in order.
    sha: Option<(Checksum, Mutex<Option<Hashed>>)>,
}

/// The file does not have its checksum.
pub struct Mismatch {
    pub found: Checksum,
    pub expected: Checksum,
}

impl ReadLog {
    pub fn new(size: u64, crc: Option<Crc>, sha: Option<Checksum>) -> Self {
        let sha = sha.map(|sha| (Mutex::new(Some((Hasher::new(sha.algorithm()), 0))), sha));
        Self {
            size,
            crc: crc.map(|crc| (crc, Mutex::default())),
            sha: sha.map(|(state, sha)| (sha, state)),
        }
    }

    pub fn note(&self, offset: u64, bytes: &[u8]) {
        let range = offset..offset + bytes.len() as u64;
        if let Some((_, ranges)) = &self.crc {
            let crc = Crc::of(bytes);
            ranges.lock().push((range.clone(), crc));
        }
        if let Some((_, state)) = &self.sha
            && let Some((hasher, next)) = &mut *state.lock()
            && *next == offset
        {
            hasher.update(bytes);
            *next = range.end;
        }
    }

    /// Reads what has not been noted, and compares. It is called once.
    pub fn settle(&self, read: impl Fn(u64, &mut [u8]) -> Result<()>) -> Result<Option<Mismatch>> {
        let mut buffer = Vec::new();
        let mut each_chunk = |range: Range<u64>, use_chunk: &mut dyn FnMut(&[u8])| {
            range.clone().step_by(PIECE_BYTES).try_for_each(|offset| {
                buffer.resize((range.end - offset).min(PIECE_BYTES as u64) as usize, 0);
                read(offset, &mut buffer).map(|()| use_chunk(&buffer))
            })
        };
        if let Some((expected, ranges)) = &self.crc {
            let mut ranges = std::mem::take(&mut *ranges.lock());
            ranges.sort_unstable_by_key(|(range, _)| (range.start, range.end));
            ranges.push((self.size..self.size, Crc::default()));
            let (mut joined, mut end) = (Crc::default(), 0);
            for (range, crc) in ranges {
                // Bytes that were read twice count once; the rest of their range becomes a gap.
                if range.start >= end {
                    each_chunk(end..range.start, &mut |chunk| {
                        joined = joined.followed_by(Crc::of(chunk), chunk.len() as u64)
                    })?;
                    (joined, end) = (joined.followed_by(crc, range.end - range.start), range.end);
                }
            }
            if joined != *expected {
                return Ok(Some(Mismatch {
                    found: Checksum::Crc32c(joined.0),
                    expected: Checksum::Crc32c(expected.0),
                }));
            }
        }
        if let Some((expected, state)) = &self.sha
            && let Some((mut hasher, next)) = state.lock().take()
        {
            each_chunk(next..self.size, &mut |chunk| hasher.update(chunk))?;
            let found = hasher.finish().filter(|found| found != expected);
            return Ok(found.map(|found| Mismatch { found, expected: expected.clone() }));
        }
        Ok(None)
    }
}
