//! The catalog: every entry of a backup, where its pieces lie, and their checksums.
//!
//! It is zstd-compressed JSON with one value a line. A `frame` line belongs to the `volume` line
//! before it, and a `piece` line to the `entry` line before it. Neither has an offset: frames
//! fill their volume, and pieces their file, in order and without gaps.

#[cfg(test)]
mod tests;
mod whole;

use std::borrow::Cow;
use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read, Write};

use blockio::Crc;
use compress::Codec;
use serde::{Deserialize, Serialize};

use crate::layout::VolumeNumber;
use crate::parity::ParityGroup;
use crate::{Area, Entry, HashRange, Record, path};

/// Two paths of the greatest length, each byte escaped, with room to spare.
const LINE_BYTES_MAX: u64 = 64 << 10;
/// A piece or a frame holds up to 4 MiB, so the counts allow for about 400 TiB.
const COUNTS_MAX: Counts = Counts {
    volumes: VOLUMES_MAX,
    frames: 100_000_000,
    groups: 400_000_000,
    entries: 100_000_000,
    pieces: PIECES_MAX,
};
pub const VOLUMES_MAX: usize = 1_000_000;
pub const PIECES_MAX: usize = 200_000_000;
/// The text may be this many times as long as the stored bytes read so far, plus the allowance.
/// A usual catalog expands 10 to 30 times.
const EXPANSION_MAX: u64 = 200;
const EXPANSION_ALLOWANCE_BYTES: u64 = 8 << 20;
/// The text is compressed in sections, each padded if need be, so that we never write a catalog
/// that we would refuse.
const SECTION_BYTES: usize = 4 << 20;
const _: () = assert!(SECTION_BYTES as u64 + LINE_BYTES_MAX <= EXPANSION_ALLOWANCE_BYTES);
/// Starts a zstd or lz4 frame that decoders pass over.
pub const SKIPPABLE_MAGIC: u32 = 0x184D_2A50;
/// As for any file name in Linux.
const NAME_BYTES_MAX: usize = 255;
/// Four times what we write. It bounds what a reader allocates for one frame.
pub const FRAME_BYTES_MAX: u32 = 16 << 20;

/// Names a frame within its backup. The copies of a frame share the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FrameNumber(pub u32);

/// A run of a volume that decodes by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    /// Absent for the header and the trailer of a volume.
    pub number: Option<FrameNumber>,
    pub bytes: u32,
    pub decoded_bytes: u32,
    /// Of the stored bytes.
    pub crc: Crc,
}

/// A volume or a parity file of a striped backup, or an archive of a tar backup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub name: String,
    pub destination: usize,
    /// Present if the file is encrypted. The frames are then those of its content.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encrypted: Option<SizeAndCrc>,
    /// The length of a parity file. It has no frames, and only what a group names of it counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parity_bytes: Option<u64>,
    #[serde(skip)]
    pub frames: Vec<Frame>,
}

/// The length and the checksum of a file as it is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SizeAndCrc {
    pub bytes: u64,
    pub crc: Crc,
}

impl SizeAndCrc {
    /// With `bytes` more, whose checksum is `crc`.
    pub fn followed_by(self, bytes: u64, crc: Crc) -> Self {
        Self { bytes: self.bytes + bytes, crc: self.crc.followed_by(crc, bytes) }
    }
}

impl Volume {
    /// One that holds nothing yet.
    pub fn new(name: String, destination: usize) -> Self {
        Self { name, destination, encrypted: None, parity_bytes: None, frames: Vec::new() }
    }

    /// An archive has none.
    pub fn number(&self) -> Option<VolumeNumber> {
        VolumeNumber::in_name(&self.name)
    }

    /// Of the file.
    pub fn bytes(&self) -> u64 {
        let of_frames = || self.frames.iter().map(|frame| u64::from(frame.bytes)).sum();
        self.parity_bytes.or(self.encrypted.map(|whole| whole.bytes)).unwrap_or_else(of_frames)
    }

    /// Notes that the encrypted file has grown by `bytes`.
    pub fn count_encrypted(&mut self, bytes: &[u8]) {
        let grown = |so_far: SizeAndCrc| so_far.followed_by(bytes.len() as u64, Crc::of(bytes));
        self.encrypted = self.encrypted.map(grown);
    }

    /// Of those `volumes` that lie on `destination`.
    pub fn bytes_on(volumes: &[Self], destination: usize) -> u64 {
        volumes.iter().filter(|volume| volume.destination == destination).map(Self::bytes).sum()
    }

    /// What the file can be checked against without a key. Of a parity file, only the length counts.
    pub fn whole(&self) -> SizeAndCrc {
        let join =
            |whole: SizeAndCrc, frame: &Frame| whole.followed_by(frame.bytes.into(), frame.crc);
        let start = SizeAndCrc { bytes: self.parity_bytes.unwrap_or(0), ..SizeAndCrc::default() };
        self.encrypted.unwrap_or_else(|| self.frames.iter().fold(start, join))
    }
}

/// Where one piece of a file lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredPiece {
    /// The frame that holds it.
    pub frame: FrameNumber,
    /// Its offset in the decoded frame.
    pub at: u32,
    /// Its length.
    pub bytes: u32,
    /// Of the bytes as they were read, before any compression.
    pub crc: Crc,
}

/// An entry with all that was learned while storing it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cataloged {
    /// What was stored.
    #[serde(flatten)]
    pub entry: Entry,
    /// Of a file's whole content.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub crc: Option<Crc>,
    /// Where the hashes of its blocks are, if it has any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hashes: Option<HashRange>,
    /// Empty unless the content lies in frames.
    #[serde(skip)]
    pub pieces: Vec<StoredPiece>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct BackupCatalog {
    pub volumes: Vec<Volume>,
    pub groups: Vec<ParityGroup>,
    pub entries: Vec<Cataloged>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum CatalogLine<'a> {
    Volume(Cow<'a, Volume>),
    Frame(Frame),
    Group(Cow<'a, ParityGroup>),
    Entry(Cow<'a, Cataloged>),
    Piece(StoredPiece),
}

#[derive(Clone, Copy, Default)]
struct Counts {
    volumes: usize,
    frames: usize,
    groups: usize,
    entries: usize,
    pieces: usize,
}

impl Counts {
    fn add(&mut self, line: &CatalogLine<'_>, limits: Self) -> io::Result<()> {
        let (count, limit, what) = match line {
            CatalogLine::Volume(_) => (&mut self.volumes, limits.volumes, "volumes"),
            CatalogLine::Frame(_) => (&mut self.frames, limits.frames, "frames"),
            CatalogLine::Group(_) => (&mut self.groups, limits.groups, "groups"),
            CatalogLine::Entry(_) => (&mut self.entries, limits.entries, "entries"),
            CatalogLine::Piece(_) => (&mut self.pieces, limits.pieces, "pieces"),
        };
        *count += 1;
        if *count > limit {
            return Err(io::Error::other(format!("it has more than {limit} {what}")));
        }
        Ok(())
    }
}

pub fn write<'a>(
    mut out: impl Write,
    volumes: &[Volume],
    groups: &[ParityGroup],
    entries: impl Iterator<Item = &'a Cataloged>,
) -> io::Result<()> {
    let (mut section, mut counts) = (Vec::new(), Counts::default());
    let mut put = |line: CatalogLine<'_>| {
        counts.add(&line, COUNTS_MAX)?;
        if section.len() >= SECTION_BYTES {
            write_section(&mut out, &section)?;
            section.clear();
        }
        serde_json::to_writer(&mut section, &line)?;
        section.write_all(b"\n")
    };
    for volume in volumes {
        put(CatalogLine::Volume(Cow::Borrowed(volume)))?;
        volume.frames.iter().try_for_each(|frame| put(CatalogLine::Frame(*frame)))?;
    }
    groups.iter().try_for_each(|group| put(CatalogLine::Group(Cow::Borrowed(group))))?;
    for entry in entries {
        put(CatalogLine::Entry(Cow::Borrowed(entry)))?;
        entry.pieces.iter().try_for_each(|piece| put(CatalogLine::Piece(*piece)))?;
    }
    write_section(&mut out, &section)?;
    out.flush()
}

fn write_section(out: &mut impl Write, text: &[u8]) -> io::Result<()> {
    let mut stored = zstd::bulk::compress(text, 3)?;
    let padding = text.len().div_ceil(EXPANSION_MAX as usize).saturating_sub(stored.len());
    if padding > 0 {
        stored.extend([SKIPPABLE_MAGIC, padding as u32].map(u32::to_le_bytes).as_flattened());
        stored.resize(stored.len() + padding, 0);
    }
    out.write_all(&stored)
}

struct Counting<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Counting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|read| self.1.set(self.1.get() + *read as u64))
    }
}

pub fn read(input: impl Read) -> io::Result<BackupCatalog> {
    read_within(input, COUNTS_MAX)
}

fn read_within(input: impl Read, limits: Counts) -> io::Result<BackupCatalog> {
    let (stored_bytes, mut text_bytes) = (Cell::new(0), 0);
    let stored = BufReader::with_capacity(128 << 10, Counting(input, &stored_bytes));
    let mut input = BufReader::new(compress::stream::decode(Codec::Zstd, stored)?);
    let (mut catalog, mut line, mut counts) =
        (BackupCatalog::default(), Vec::new(), Counts::default());
    loop {
        line.clear();
        if (&mut input).take(LINE_BYTES_MAX).read_until(b'\n', &mut line)? == 0 {
            catalog.check_frames().map_err(io::Error::other)?;
            return Ok(catalog);
        }
        if line.last() != Some(&b'\n') {
            let detail = format!("a line is cut short, or longer than {LINE_BYTES_MAX} bytes");
            return Err(io::Error::other(detail));
        }
        text_bytes += line.len() as u64;
        if text_bytes > EXPANSION_ALLOWANCE_BYTES + EXPANSION_MAX * stored_bytes.get() {
            let detail = format!("it expands to more than {EXPANSION_MAX} times its size");
            return Err(io::Error::other(detail));
        }
        let line = serde_json::from_slice(&line)
            .map_err(|error| io::Error::other(crate::record::describe_json_error(&error)))?;
        counts.add(&line, limits)?;
        catalog.add(line).map_err(io::Error::other)?;
    }
}

impl BackupCatalog {
    fn add(&mut self, line: CatalogLine<'_>) -> Result<(), String> {
        match line {
            CatalogLine::Volume(volume) => {
                if volume.name.len() > NAME_BYTES_MAX
                    || volume.name.contains(['/', '\0'])
                    || !path::is_inside(volume.name.as_ref())
                {
                    return Err(format!("{:?} is no name for a volume", volume.name));
                }
                if volume.parity_bytes.is_some_and(|it| it > 1 << 60 || volume.encrypted.is_some())
                {
                    return Err(format!("{:?} is no parity file", volume.name));
                }
                self.volumes.push(volume.into_owned());
            }
            CatalogLine::Frame(frame) => {
                if frame.bytes.max(frame.decoded_bytes) > FRAME_BYTES_MAX {
                    return Err(format!(
                        "a frame is larger than the limit of {FRAME_BYTES_MAX} bytes"
                    ));
                }
                self.volumes.last_mut().ok_or("a frame has no volume")?.frames.push(frame);
            }
            CatalogLine::Group(group) => {
                if !group.is_sound() {
                    return Err("a parity group has a shape that the code does not have".into());
                }
                self.groups.push(group.into_owned());
            }
            CatalogLine::Entry(entry) => {
                if self.entries.last().is_some_and(|last| last.entry.key() >= entry.entry.key()) {
                    return Err(format!("{:?} is listed twice or out of order", entry.entry.path));
                }
                self.check_place(&entry.entry)?;
                self.entries.push(entry.into_owned());
            }
            CatalogLine::Piece(piece) => {
                if piece.bytes == 0 || piece.bytes > FRAME_BYTES_MAX {
                    return Err(format!(
                        "a piece is empty, or larger than {FRAME_BYTES_MAX} bytes"
                    ));
                }
                self.entries.last_mut().ok_or("a piece has no entry")?.pieces.push(piece);
            }
        }
        Ok(())
    }

    /// A reader would otherwise make up the directories above it, thousands for one line.
    fn check_place(&self, entry: &Entry) -> Result<(), String> {
        let Some(parent) = entry.path.parent() else { return Ok(()) };
        if !path::is_inside(&entry.path) {
            return Err(format!("the path {:?} leads outside the backup", entry.path));
        }
        let key = (entry.area, parent);
        let is_listed =
            || self.entries.binary_search_by(|other| other.entry.key().cmp(&key)).is_ok();
        if entry.area == Area::Data && parent != "" && !is_listed() {
            return Err(format!("the directory of {:?} is not listed", entry.path));
        }
        Ok(())
    }

    /// Without these two rules, a short catalog could make a reader go over one frame without end.
    fn check_frames(&self) -> Result<(), String> {
        let frames = self.volumes.iter().flat_map(|volume| &volume.frames);
        let mut room: Vec<_> =
            frames.filter_map(|frame| Some((frame.number?, frame.decoded_bytes))).collect();
        room.sort_unstable();
        let copies_max = Record::DESTINATIONS_MAX;
        if room.chunk_by(|a, b| a.0 == b.0).any(|copies| copies.len() > copies_max) {
            return Err(format!("a frame has more than {copies_max} copies"));
        }
        room.dedup_by_key(|(number, _)| *number);
        for piece in self.entries.iter().flat_map(|entry| &entry.pieces) {
            let at = room.binary_search_by_key(&piece.frame, |(number, _)| *number);
            let left = &mut room[at.map_err(|_| "a piece lies in a frame that is not listed")?].1;
            *left = left
                .checked_sub(piece.bytes)
                .ok_or("a frame's pieces add up to more than it holds")?;
        }
        Ok(())
    }
}
