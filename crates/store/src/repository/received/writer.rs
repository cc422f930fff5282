//! Writing one log.

use blockio::Stop;
use jiff::Timestamp;
use postgres::wal::FileName;

use super::chunk::{ChunkHead, ChunkKind, LogKey};
use super::places::{LogAddition, LogPlaces};
use super::{FOLDER, LogId, ReceivedPrefix};
use crate::repository::{Fingerprint, Repository};
use crate::{Error, Recipient, Result, encryption};

/// A sync that only overwrites zeros need not wait for the filesystem's journal.
const ZEROS_BYTES: usize = 1 << 20;

/// After an error it must not be used again.
pub struct LogWriter {
    id: LogId,
    places: LogPlaces,
    key: Option<LogKey>,
    /// What the next sync has to write first.
    owed: Vec<u8>,
    hasher: blake3::Hasher,
    parts: u32,
    stored_bytes: u64,
    file_bytes: u64,
}

impl LogWriter {
    /// A commit may be waiting for it. `stop` ends the wait for a member that hangs beside others.
    pub fn create(
        repository: &Repository,
        segment: &FileName,
        recipients: &[Recipient],
        stop: &Stop,
    ) -> Result<Self> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|why| {
            Error::in_stream(FOLDER.as_ref(), std::io::Error::other(why.to_string()))
        })?;
        let id = LogId::random();
        let places = LogPlaces::create(repository, &format!("{segment}.{id}"), stop)?;
        let (owed, hasher, parts, stored_bytes, file_bytes) = Default::default();
        let key = (!recipients.is_empty()).then_some(LogKey(secret));
        let mut writer = Self { id, places, key, owed, hasher, parts, stored_bytes, file_bytes };
        if writer.key.is_some() {
            let head =
                ChunkHead { kind: ChunkKind::Key, prefix: writer.prefix(Timestamp::UNIX_EPOCH) };
            writer.owed = head.encode(id, &encryption::encrypt(secret.into(), recipients, None));
        }
        Ok(writer)
    }

    /// What tells it from the other logs of its segment.
    pub fn id(&self) -> LogId {
        self.id
    }

    /// How much of the segment it has.
    pub fn bytes(&self) -> usize {
        self.hasher.count() as usize
    }

    fn prefix(&self, time: Timestamp) -> ReceivedPrefix {
        ReceivedPrefix {
            bytes: self.bytes(),
            fingerprint: Fingerprint::of_hash(self.hasher.finalize()),
            time,
        }
    }

    /// After `Ok`, all of `received`, which is the start of the segment, is durable.
    pub fn sync(&mut self, received: &[u8], time: Timestamp) -> Result<()> {
        // By itself, since no chunk may reach the disk before the one in front of it.
        if let owed @ [_, ..] = &std::mem::take(&mut self.owed)[..] {
            self.append(owed.into())?;
        }
        let (offset, more) = (self.bytes(), &received[self.bytes()..]);
        self.hasher.update(more);
        let sealed = self.key.as_ref().map(|key| key.seal(offset, more));
        let head = ChunkHead { kind: ChunkKind::Wal, prefix: self.prefix(time) };
        self.append(head.encode(self.id, sealed.as_deref().unwrap_or(more)))
    }

    fn append(&mut self, mut chunk: Vec<u8>) -> Result<()> {
        let (offset, bytes) = (self.stored_bytes, chunk.len());
        if offset + bytes as u64 > self.file_bytes {
            chunk.resize(bytes + ZEROS_BYTES, 0);
            self.file_bytes = offset + chunk.len() as u64;
        }
        self.places.append(LogAddition { padded: chunk, bytes, offset, part: self.parts })?;
        (self.stored_bytes, self.parts) = (offset + bytes as u64, self.parts + 1);
        Ok(())
    }
}
