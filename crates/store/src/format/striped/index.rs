//! The index of a closed volume: what a later take needs to know, to keep it.
//!
//! It is the hashes of the blocks of each run, then JSON, then the offset of that and its SHA-256.
//! The hashes need no checksum, since a damaged one matches no block.

use std::path::Path;

use blockio::{Disk, Durability, Mode, StagedFile};
use postgres::BLOCK_BYTES;
use postgres::manifest::Digest;
use serde::{Deserialize, Serialize};

use crate::catalog::{Frame, Volume};
use crate::parity::Stretch;
use crate::record::describe_json_error;
use crate::{BackupId, BlockHash, Error, FrameNumber, Place, Result};

const TRAILER_BYTES: usize = 8 + 32;
const JSON_BYTES_MAX: u64 = 1 << 30;

/// Bytes of a file that lie together in a frame.
#[derive(Clone, Serialize, Deserialize)]
pub struct IndexedRun {
    pub path: Place,
    pub offset: u64,
    pub bytes: u32,
    pub frame: FrameNumber,
    /// Its offset in the decoded frame.
    pub at: u32,
}

impl IndexedRun {
    pub fn hash_bytes(&self) -> usize {
        (self.bytes as usize).div_ceil(BLOCK_BYTES) * BlockHash::BYTES
    }
}

/// A stretch of a parity file, and what it is the parity of.
#[derive(Serialize, Deserialize)]
pub struct IndexedParity {
    pub data: Vec<Stretch>,
    pub rank: usize,
    pub stretch: Stretch,
}

/// What a frame adds to the index of its volume.
#[derive(Default)]
pub struct FrameContents {
    pub runs: Vec<IndexedRun>,
    /// Of all their blocks, in order.
    pub hashes: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct VolumeIndex {
    pub id: BackupId,
    pub volume: Volume,
    pub frames: Vec<Frame>,
    pub runs: Vec<IndexedRun>,
    pub parity: Vec<IndexedParity>,
}

/// A volume without an index is written again by the next run. So no failure here ends this one.
pub struct IndexWriter {
    disk: Disk,
    file: Option<StagedFile>,
    position: u64,
    runs: Vec<IndexedRun>,
    pub parity: Vec<IndexedParity>,
}

impl IndexWriter {
    pub fn create(disk: &Disk, path: &Path, mode: Mode) -> Self {
        let (disk, file) = (disk.clone(), StagedFile::create(disk, path, mode).ok());
        Self { disk, file, position: 0, runs: Vec::new(), parity: Vec::new() }
    }

    pub fn add(&mut self, contents: &FrameContents) {
        self.write(&contents.hashes);
        self.runs.extend(contents.runs.iter().cloned());
    }

    fn write(&mut self, bytes: &[u8]) {
        let fails =
            |staged: &mut StagedFile| staged.file().write_all(bytes, self.position).is_err();
        if let Some(failed) = self.file.take_if(fails) {
            let _ = self.disk.remove_file(failed.file().path());
        }
        self.position += bytes.len() as u64;
    }

    /// The volume need not be durable yet, since it is read again before it is kept.
    pub fn publish(mut self, id: &BackupId, volume: &Volume, durability: Durability) {
        let (runs, parity) = (std::mem::take(&mut self.runs), std::mem::take(&mut self.parity));
        let (id, frames, volume) = (id.clone(), volume.frames.clone(), volume.clone());
        let json = serde_json::to_vec(&VolumeIndex { id, volume, frames, runs, parity })
            .expect("our types always serialize");
        self.write(&[&json, &self.position.to_le_bytes()[..], &Digest::of(&json).0].concat());
        let _ = self.file.map(|file| file.publish(durability));
    }
}

impl VolumeIndex {
    /// Its volume has its frames.
    pub fn read(disk: &Disk, path: &Path) -> Result<Self> {
        let (file, mut trailer) = (disk.open(path)?, [0; TRAILER_BYTES]);
        let end = file.metadata()?.len().saturating_sub(TRAILER_BYTES as u64);
        file.read_exact(&mut trailer, end)?;
        let (start, digest) = trailer.split_first_chunk().expect("it is longer");
        let start = u64::from_le_bytes(*start);
        let length = end.checked_sub(start).filter(|length| *length <= JSON_BYTES_MAX);
        let mut json = vec![0; length.unwrap_or(0) as usize];
        file.read_exact(&mut json, start.min(end))?;
        if Digest::of(&json).0 != digest {
            return Err(Error::damaged(path, "its checksum does not match"));
        }
        let mut index: Self = serde_json::from_slice(&json)
            .map_err(|error| Error::damaged(path, describe_json_error(&error)))?;
        index.volume.frames = std::mem::take(&mut index.frames);
        Ok(index)
    }
}
