//! Writing one log.

use std::path::{Path, PathBuf};

use blockio::{Durability, File, StagedFile, in_parallel, is_object};
use jiff::Timestamp;
use postgres::wal::FileName;

use super::chunk::{ChunkHead, ChunkKind, LogKey};
use super::{FOLDER, LogId, ReceivedPrefix};
use crate::repository::{Fingerprint, Repository};
use crate::{Error, Recipient, Result, encryption};

/// A sync that only overwrites zeros need not wait for the filesystem's journal.
const ZEROS_BYTES: usize = 1 << 20;

/// After an error it must not be used again.
pub struct LogWriter<'a> {
    repository: &'a Repository,
    id: LogId,
    /// The name of its files, without the number of the part.
    stem: String,
    places: Vec<LogPlace>,
    key: Option<LogKey>,
    /// What the next sync has to write first.
    owed: Vec<u8>,
    hasher: blake3::Hasher,
    parts: u32,
    stored_bytes: u64,
    file_bytes: u64,
}

enum LogPlace {
    Disk(File),
    /// The folder for its parts.
    Remote(PathBuf),
}

impl<'a> LogWriter<'a> {
    /// On each member that is a disk, or without one, on each other. A commit may be waiting for it.
    pub fn create(
        repository: &'a Repository,
        segment: &FileName,
        recipients: &[Recipient],
    ) -> Result<Self> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|why| {
            Error::in_stream(FOLDER.as_ref(), std::io::Error::other(why.to_string()))
        })?;
        let id = LogId(fastrand::u64(1 << 63..));
        let (stem, has_disk) = (format!("{segment}.{id}"), !repository.present().all(is_object));
        let members = repository.present().filter(|member| is_object(member) != has_disk);
        let places = members.map(|member| LogPlace::create(repository, member, &stem));
        let (places, (owed, hasher, parts, stored_bytes, file_bytes)) =
            (places.collect::<Result<_>>()?, Default::default());
        let key = (!recipients.is_empty()).then_some(LogKey(secret));
        let mut writer = Self {
            repository,
            id,
            stem,
            places,
            key,
            owed,
            hasher,
            parts,
            stored_bytes,
            file_bytes,
        };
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
        let (disk, mode) = (&self.repository.disk, self.repository.permissions.file());
        in_parallel(&self.places, self.places.len(), |place| match place {
            LogPlace::Disk(file) => file.write_all(&chunk, offset).and_then(|()| file.sync_data()),
            LogPlace::Remote(folder) => {
                let path = folder.join(format!("{}.{}", self.stem, self.parts));
                StagedFile::with_content(&disk.for_notes(), &path, mode, &chunk[..bytes])?
                    .publish(Durability::Fsync)
            }
        })?;
        (self.stored_bytes, self.parts) = (offset + bytes as u64, self.parts + 1);
        Ok(())
    }
}

impl LogPlace {
    fn create(repository: &Repository, member: &Path, stem: &str) -> Result<Self> {
        let (Repository { disk, permissions, .. }, folder) = (repository, member.join(FOLDER));
        disk.ensure_directory(&folder, permissions.directory())?;
        disk.sync_directory(member)?;
        if is_object(member) {
            return Ok(Self::Remote(folder));
        }
        let file = disk.create(&folder.join(format!("{stem}.0")), permissions.file())?;
        disk.sync_directory(&folder)?;
        Ok(Self::Disk(file))
    }
}
