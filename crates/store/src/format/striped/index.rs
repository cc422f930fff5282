//! The index of a volume: what a later take needs to know, to keep it.
//!
//! It is a log that grows with its volume, so that it also tells of one that was cut off. Each entry
//! is a length and a CRC, that much JSON, and the hashes of the blocks of its runs. The hashes need
//! no checksum, since a damaged one matches no block.

use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use blockio::{Crc, Disk, Durability, File, Mode, StagedFile, is_object};
use postgres::BLOCK_BYTES;
use serde::{Deserialize, Serialize};

use crate::catalog::{Frame, Volume};
use crate::layout::{VolumeNumber, index_name, is_volume_name};
use crate::parity::Stretch;
use crate::writing::SinkSettings;
use crate::{BackupId, BlockHash, Error, FrameNumber, Place, Result};

/// The runs of one frame, with the longest paths.
const JSON_BYTES_MAX: u32 = 16 << 20;

/// Bytes of a file that lie together in a frame.
#[derive(Clone, Serialize, Deserialize)]
pub struct IndexedRun {
    pub path: Place,
    pub offset: u64,
    pub bytes: u32,
    pub frame: FrameNumber,
    /// Its offset in the decoded frame.
    pub at: u32,
    /// The offset of its hashes in the index, once that has been read.
    #[serde(skip)]
    pub hashes_at: u64,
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
#[serde(rename_all = "lowercase")]
enum IndexEntry {
    Begun { id: BackupId, volume: Volume },
    Frames { frames: Vec<Frame>, runs: Vec<IndexedRun> },
    Parity(IndexedParity),
    Closed { volume: Volume, frames: Vec<Frame> },
}

impl IndexEntry {
    fn encode(&self) -> Vec<u8> {
        let json = serde_json::to_vec(self).expect("our types always serialize");
        [[json.len() as u32, Crc::of(&json).0].map(u32::to_le_bytes).as_flattened(), &json].concat()
    }
}

enum IndexFile {
    /// Until there is something to keep.
    Unmade,
    Open(File),
    /// An encrypted volume is of no use unless it was closed.
    Staged(StagedFile),
    Failed,
}

/// A volume without an index is written again by the next run. So no failure here ends this one.
pub struct IndexWriter {
    disk: Disk,
    place: (PathBuf, Mode),
    id: BackupId,
    file: IndexFile,
    position: u64,
    logged_frames: usize,
}

impl IndexWriter {
    pub fn new(path: PathBuf, settings: &SinkSettings) -> Self {
        let (disk, id) = (settings.disk.for_notes(), settings.id.clone());
        let place = (path, settings.permissions.file());
        Self { disk, place, id, file: IndexFile::Unmade, position: 0, logged_frames: 0 }
    }

    /// For the frame that `volume` has just got.
    pub fn add_frame(&mut self, volume: &Volume, contents: &FrameContents) {
        let (frames, runs) = (self.new_frames(volume), contents.runs.clone());
        self.log(volume, &IndexEntry::Frames { frames, runs }, &contents.hashes);
    }

    pub fn add_parity(&mut self, volume: &Volume, parity: IndexedParity) {
        self.log(volume, &IndexEntry::Parity(parity), &[]);
    }

    /// The volume need not be durable yet, since it is read again before it is kept.
    pub fn close(mut self, volume: &Volume, durability: Durability) {
        let frames = self.new_frames(volume);
        self.log(volume, &IndexEntry::Closed { volume: without_frames(volume), frames }, &[]);
        let _ = match self.file {
            IndexFile::Open(file) if durability == Durability::None => file.close(),
            IndexFile::Open(file) => file.sync().and_then(|()| file.close()),
            IndexFile::Staged(file) => file.publish(durability),
            IndexFile::Unmade | IndexFile::Failed => Ok(()),
        };
    }

    fn new_frames(&mut self, volume: &Volume) -> Vec<Frame> {
        volume.frames[std::mem::replace(&mut self.logged_frames, volume.frames.len())..].into()
    }

    fn log(&mut self, volume: &Volume, entry: &IndexEntry, hashes: &[u8]) {
        let (disk, (path, mode), mut bytes) = (&self.disk, &self.place, Vec::new());
        if matches!(self.file, IndexFile::Unmade) {
            let made = match volume.encrypted {
                None => disk.create(path, *mode).map(IndexFile::Open),
                Some(_) => StagedFile::create(disk, path, *mode).map(IndexFile::Staged),
            };
            self.file = made.unwrap_or(IndexFile::Failed);
            bytes =
                IndexEntry::Begun { id: self.id.clone(), volume: without_frames(volume) }.encode();
        }
        let file = match &self.file {
            IndexFile::Open(file) => file,
            IndexFile::Staged(staged) => staged.file(),
            IndexFile::Unmade | IndexFile::Failed => return,
        };
        bytes.extend([&entry.encode(), hashes].concat());
        // What it has so far still holds.
        if file.write_all(&bytes, self.position).is_err() {
            self.file = IndexFile::Failed;
        }
        self.position += bytes.len() as u64;
    }
}

fn without_frames(volume: &Volume) -> Volume {
    let Volume { encrypted, parity_bytes, .. } = *volume;
    Volume { encrypted, parity_bytes, ..Volume::new(volume.name.clone(), volume.destination) }
}

/// An index, as far as it is whole.
pub struct VolumeIndex {
    pub id: BackupId,
    pub volume: Volume,
    pub runs: Vec<IndexedRun>,
    pub parity: Vec<IndexedParity>,
    pub is_closed: bool,
    /// After each entry but the closing one.
    marks: Vec<IndexMark>,
}

#[derive(Clone, Copy)]
struct IndexMark {
    /// Frames or parity stretches.
    parts: usize,
    runs: usize,
    offset: u64,
}

impl VolumeIndex {
    pub fn read(disk: &Disk, path: &Path) -> Result<Self> {
        let file = disk.open(path)?;
        let (mut input, mut offset) = (BufReader::with_capacity(1 << 20, file.cursor()), 0);
        let mut next = || match read_entry(&mut input, &mut offset) {
            Ok(entry) => Ok(Some((entry, offset))),
            Err(error) => {
                Some(Error::in_stream(path, error)).filter(Error::is_trouble).map_or(Ok(None), Err)
            }
        };
        let Some((IndexEntry::Begun { id, volume }, _)) = next()? else {
            return Err(Error::damaged(path, "it does not begin as an index does"));
        };
        let (runs, parity, marks) = Default::default();
        let mut index = Self { id, volume, runs, parity, is_closed: false, marks };
        while let Some((entry, offset)) = next()? {
            match entry {
                IndexEntry::Begun { .. } => break,
                IndexEntry::Frames { frames, runs } => {
                    index.volume.frames.extend(frames);
                    index.runs.extend(runs);
                }
                IndexEntry::Parity(parity) => index.parity.push(parity),
                IndexEntry::Closed { volume, frames } => {
                    let frames = [index.volume.frames, frames].concat();
                    return Ok(Self {
                        volume: Volume { frames, ..volume },
                        is_closed: true,
                        ..index
                    });
                }
            }
            index.marks.push(IndexMark { parts: index.parts(), runs: index.runs.len(), offset });
        }
        Ok(index)
    }

    /// The number of its frames, or of its parity stretches.
    pub fn parts(&self) -> usize {
        self.volume.frames.len() + self.parity.len()
    }

    /// Forgets all but whole entries within the first `parts`, and says whether any is left.
    pub fn cut(&mut self, parts: usize) -> bool {
        self.marks.retain(|mark| mark.parts <= parts);
        let Some(&IndexMark { parts, runs, .. }) = self.marks.last() else { return false };
        self.volume.frames.truncate(parts);
        self.parity.truncate(parts);
        self.runs.truncate(runs);
        true
    }

    /// Ends one that was [cut](Self::cut), and whose volume has then got the `last` frames.
    pub fn close(&mut self, disk: &Disk, path: &Path, last: Vec<Frame>) -> Result<()> {
        let (file, end) = (open_to_cut(disk, path)?, self.marks.last().map_or(0, |it| it.offset));
        self.volume.frames.extend(&last);
        file.set_len(end)?;
        let entry = IndexEntry::Closed { volume: without_frames(&self.volume), frames: last };
        Ok(file.write_all(&entry.encode(), end).and_then(|()| file.close())?)
    }
}

/// After a flush has failed, a second one proves nothing, and a cache may have what the disk lacks.
/// So no later run may keep that volume.
pub fn forfeit(disk: &Disk, error: &blockio::Error) {
    let name = error.path().file_name().filter(|it| error.is_failed_flush() && is_volume_name(it));
    if let Some(number) = name.and_then(|name| VolumeNumber::in_name(name.to_str()?)) {
        let _ = disk.for_notes().remove_file(&error.path().with_file_name(index_name(number)));
    }
}

/// An object cannot be changed. That is no trouble: it only cannot be kept.
pub fn open_to_cut(disk: &Disk, path: &Path) -> Result<File> {
    if is_object(path) {
        return Err(Error::damaged(path, "it does not match its index"));
    }
    Ok(disk.open_to_change(path)?)
}

/// Moves `offset` past the entry, with its hashes.
fn read_entry(input: &mut impl Read, offset: &mut u64) -> io::Result<IndexEntry> {
    let mut head = [[0; 4]; 2];
    input.read_exact(head.as_flattened_mut())?;
    let [length, crc] = head.map(u32::from_le_bytes);
    let mut json = vec![0; length.min(JSON_BYTES_MAX) as usize];
    input.read_exact(&mut json)?;
    if Crc::of(&json) != Crc(crc) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    *offset += (size_of_val(&head) + json.len()) as u64;
    let mut entry = serde_json::from_slice(&json)?;
    if let IndexEntry::Frames { runs, .. } = &mut entry {
        for run in runs {
            let bytes = ((run.bytes as usize).div_ceil(BLOCK_BYTES) * BlockHash::BYTES) as u64;
            if io::copy(&mut input.take(bytes), &mut io::sink())? < bytes {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            (run.hashes_at, *offset) = (*offset, *offset + bytes);
        }
    }
    Ok(entry)
}
