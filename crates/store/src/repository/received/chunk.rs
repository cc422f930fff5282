//! A log is a row of chunks. Each is durable before the next is written, so a bad one is the torn
//! end of the log, unless a good one follows it.

use std::ops::Range;

use age_core::primitives::{aead_decrypt, aead_encrypt};
use age_core::secrecy::ExposeSecret;
use blockio::Crc;
use jiff::Timestamp;
use postgres::wal::SegmentSize;

use super::{LogId, ReceivedPrefix};
use crate::repository::Fingerprint;

/// The log's id, the CRC-32C of all that follows, the kind, the payload's length, and the prefix.
const HEAD_BYTES: usize = 8 + 4 + 4 + 4 + (4 + 16 + 8);
const CHECKED_FROM: usize = 12;
const TAG_BYTES: usize = 16;
/// Of the places after a bad chunk that start as one does. Each costs a checksum.
const BAD_CANDIDATES_MAX: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChunkKind {
    /// More of the segment. Without a payload it only says that the server had no more.
    Wal = 0,
    /// The first of an encrypted log: a [`LogKey`] in an age file.
    Key = 1,
}

#[derive(Clone, Copy)]
pub struct ChunkHead {
    pub kind: ChunkKind,
    /// With this chunk.
    pub prefix: ReceivedPrefix,
}

impl ChunkHead {
    pub fn encode(&self, log: LogId, payload: &[u8]) -> Vec<u8> {
        let ReceivedPrefix { bytes, fingerprint, time } = self.prefix;
        let numbers =
            [0, self.kind as u32, payload.len() as u32, bytes as u32].map(u32::to_le_bytes);
        let (id, time) = (log.0.to_le_bytes(), time.as_microsecond().to_le_bytes());
        let mut chunk = [&id, numbers.as_flattened(), &fingerprint.0, &time, payload].concat();
        let crc = Crc::of(&chunk[CHECKED_FROM..]);
        chunk[8..CHECKED_FROM].copy_from_slice(&crc.0.to_le_bytes());
        chunk
    }

    /// That of a whole chunk at the start of `bytes`, with the place of its payload.
    fn decode(bytes: &[u8], log: LogId) -> Option<(Self, Range<usize>)> {
        let (numbers, rest) =
            bytes.strip_prefix(&log.0.to_le_bytes())?.split_first_chunk::<16>()?;
        let [crc, kind, length, wal_bytes] =
            std::array::from_fn(|at| u32::from_le_bytes(numbers.as_chunks().0[at]));
        let (fingerprint, rest) = rest.split_first_chunk()?;
        let time = Timestamp::from_microsecond(i64::from_le_bytes(*rest.first_chunk()?)).ok()?;
        let payload = HEAD_BYTES..HEAD_BYTES + length as usize;
        (Crc::of(bytes.get(CHECKED_FROM..payload.end)?) == Crc(crc)).then_some(())?;
        let kind = *[ChunkKind::Wal, ChunkKind::Key].get(kind as usize)?;
        let prefix = ReceivedPrefix {
            bytes: wal_bytes as usize,
            fingerprint: Fingerprint(*fingerprint),
            time,
        };
        Some((Self { kind, prefix }, payload))
    }
}

/// The whole chunks at the start of a log.
pub struct ChunkScan {
    stored: Vec<u8>,
    chunks: Vec<(ChunkHead, Range<usize>)>,
    /// Of each whole chunk, beyond damage too.
    starts: Vec<usize>,
    pub prefix: ReceivedPrefix,
    /// If whole chunks follow a bad one, how much of the segment the log had.
    pub bytes_beyond_damage: Option<usize>,
}

impl ChunkScan {
    pub fn of(stored: Vec<u8>, log: LogId, size: SegmentSize) -> Self {
        let (mut chunks, mut starts, mut at, mut is_encrypted) = (Vec::new(), Vec::new(), 0, false);
        let mut prefix = ReceivedPrefix {
            bytes: 0,
            fingerprint: Fingerprint::of(&[]),
            time: Timestamp::UNIX_EPOCH,
        };
        while let Some((head, payload)) = ChunkHead::decode(&stored[at..], log) {
            is_encrypted |= head.kind == ChunkKind::Key;
            let added = match head.kind {
                ChunkKind::Key => 0,
                ChunkKind::Wal => {
                    payload.len().saturating_sub(if is_encrypted { TAG_BYTES } else { 0 })
                }
            };
            // A part may be missing.
            if head.prefix.bytes != prefix.bytes + added || head.prefix.bytes as u64 > size.bytes()
            {
                break;
            }
            starts.push(at);
            chunks.push((head, at + payload.start..at + payload.end));
            (prefix, at) = (head.prefix, at + payload.end);
        }
        let (mut bytes_beyond_damage, mut misses, id) = (None, 0, log.0.to_le_bytes());
        while misses < BAD_CANDIDATES_MAX
            && let Some(skipped) = stored[at..].windows(id.len()).position(|it| it == id)
        {
            at += skipped;
            match ChunkHead::decode(&stored[at..], log) {
                Some((head, payload)) => {
                    starts.push(at);
                    (bytes_beyond_damage, at) = (Some(head.prefix.bytes), at + payload.end)
                }
                None => (misses, at) = (misses + 1, at + 1),
            }
        }
        Self { stored, chunks, starts, prefix, bytes_beyond_damage }
    }

    /// Whether it has all the WAL of `other`, and knows of all that `other` has lost.
    pub fn covers(&self, other: &Self) -> bool {
        let reach = |it: &Self| it.bytes_beyond_damage.unwrap_or(0).max(it.prefix.bytes);
        self.prefix.bytes >= other.prefix.bytes && reach(self) >= reach(other)
    }

    /// The same log under another id, with any damage that it has.
    pub fn stored_as(&self, log: LogId) -> Vec<u8> {
        let (mut stored, id) = (self.stored.clone(), log.0.to_le_bytes());
        self.starts.iter().for_each(|start| stored[*start..][..id.len()].copy_from_slice(&id));
        stored
    }

    pub fn chunks(&self) -> impl Iterator<Item = (ChunkHead, &[u8])> {
        let filled = self.chunks.iter().filter(|(_, payload)| !payload.is_empty());
        filled.map(|(head, payload)| (*head, &self.stored[payload.clone()]))
    }
}

/// Encrypts one log. An age file cannot be read before it has ended, so only this key is in one.
pub struct LogKey(pub [u8; 32]);

impl LogKey {
    /// No two payloads of a log start at one `offset` of the segment, so no key is used twice.
    fn at(&self, offset: usize) -> [u8; 32] {
        *blake3::keyed_hash(&self.0, &(offset as u64).to_le_bytes()).as_bytes()
    }

    pub fn seal(&self, offset: usize, wal: &[u8]) -> Vec<u8> {
        if wal.is_empty() { Vec::new() } else { aead_encrypt(&self.at(offset), wal) }
    }

    pub fn open(&self, offset: usize, payload: &[u8]) -> Option<Vec<u8>> {
        let wal = aead_decrypt(&self.at(offset), payload.len().checked_sub(TAG_BYTES)?, payload);
        Some(wal.ok()?.expose_secret().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: LogId = LogId(0x1122_3344_5566_7788);

    /// Three chunks of 100 bytes each.
    fn chunks() -> Vec<Vec<u8>> {
        let chunk = |count: usize| {
            let (bytes, time) = (100 * count, Timestamp::UNIX_EPOCH);
            let prefix =
                ReceivedPrefix { bytes, fingerprint: Fingerprint::of(&vec![7; bytes]), time };
            ChunkHead { kind: ChunkKind::Wal, prefix }.encode(LOG, &[7; 100])
        };
        (1..=3).map(chunk).collect()
    }

    fn found(stored: Vec<u8>) -> (usize, Option<usize>) {
        let (size, other) = (SegmentSize::new(1 << 20).unwrap(), LogId::random());
        let scan = ChunkScan::of(stored, LOG, size);
        let copy = ChunkScan::of(scan.stored_as(other), other, size);
        assert!(copy.covers(&scan) && scan.covers(&copy));
        (scan.prefix.bytes, scan.bytes_beyond_damage)
    }

    #[test]
    fn a_log_that_is_cut_anywhere_has_its_whole_chunks_and_no_damage() {
        let stored = chunks().concat();
        for end in 0..=stored.len() {
            let wanted = (end / (HEAD_BYTES + 100) * 100, None);
            assert_eq!(found([&stored[..end], &[0xAA; 1000]].concat()), wanted, "{end}");
        }
    }

    #[test]
    fn any_changed_byte_or_missing_part_before_the_last_chunk_is_damage() {
        let chunks = chunks();
        for at in 0..2 * (HEAD_BYTES + 100) {
            let mut stored = chunks.concat();
            stored[at] ^= 4;
            assert_eq!(found(stored), (at / (HEAD_BYTES + 100) * 100, Some(300)), "{at}");
        }
        assert_eq!(found([&chunks[0][..], &chunks[2]].concat()), (100, Some(300)));
    }
}
