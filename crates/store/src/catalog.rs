//! The catalog: every entry of a backup, where its pieces lie, and their checksums.
//!
//! It is zstd-compressed JSON with one value a line. A `frame` line belongs to the `volume` line
//! before it, and a `piece` line to the `entry` line before it. Neither has an offset: frames
//! fill their volume, and pieces their file, in order and without gaps.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use blockio::Crc;
use serde::{Deserialize, Serialize};

use crate::{Entry, HashRange, path};

/// Two paths of the greatest length, each byte escaped, with room to spare.
const LINE_BYTES_MAX: u64 = 64 << 10;
const ENTRIES_MAX: usize = 100_000_000;
/// At 4 MiB each, 400 TiB.
const FRAMES_MAX: usize = 100_000_000;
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

/// A volume of a striped backup, or an archive of a tar backup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub name: String,
    pub destination: usize,
    #[serde(skip)]
    pub frames: Vec<Frame>,
}

impl Volume {
    pub fn bytes(&self) -> u64 {
        self.frames.iter().map(|frame| u64::from(frame.bytes)).sum()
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
pub struct Catalog {
    pub volumes: Vec<Volume>,
    pub entries: Vec<Cataloged>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line<'a> {
    Volume(Cow<'a, Volume>),
    Frame(Frame),
    Entry(Cow<'a, Cataloged>),
    Piece(StoredPiece),
}

pub fn write<'a>(
    out: impl Write,
    volumes: &[Volume],
    entries: impl Iterator<Item = &'a Cataloged>,
) -> io::Result<()> {
    let mut out = BufWriter::new(zstd::Encoder::new(out, 3)?);
    let mut put = |line: Line<'_>| {
        serde_json::to_writer(&mut out, &line)?;
        out.write_all(b"\n")
    };
    for volume in volumes {
        put(Line::Volume(Cow::Borrowed(volume)))?;
        volume.frames.iter().try_for_each(|frame| put(Line::Frame(*frame)))?;
    }
    for entry in entries {
        put(Line::Entry(Cow::Borrowed(entry)))?;
        entry.pieces.iter().try_for_each(|piece| put(Line::Piece(*piece)))?;
    }
    out.into_inner().map_err(io::IntoInnerError::into_error)?.finish()?.flush()
}

pub fn read(input: impl Read) -> io::Result<Catalog> {
    let mut input = BufReader::new(zstd::Decoder::new(input)?);
    let (mut catalog, mut line, mut small_lines) = (Catalog::default(), Vec::new(), 0);
    loop {
        line.clear();
        if (&mut input).take(LINE_BYTES_MAX).read_until(b'\n', &mut line)? == 0 {
            return Ok(catalog);
        }
        if line.last() != Some(&b'\n') {
            return Err(io::Error::other(format!(
                "a line is cut short, or longer than {LINE_BYTES_MAX} bytes"
            )));
        }
        let line = serde_json::from_slice(&line)?;
        small_lines += usize::from(!matches!(line, Line::Entry(_)));
        catalog.add(line).map_err(io::Error::other)?;
        if catalog.entries.len() > ENTRIES_MAX || small_lines > 2 * FRAMES_MAX {
            return Err(io::Error::other(format!(
                "it has more than {ENTRIES_MAX} entries or frames"
            )));
        }
    }
}

impl Catalog {
    fn add(&mut self, line: Line<'_>) -> Result<(), String> {
        match line {
            Line::Volume(volume) => {
                if volume.name.contains(['/', '\0']) || !path::is_inside(volume.name.as_ref()) {
                    return Err(format!("{:?} is no name for a volume", volume.name));
                }
                self.volumes.push(volume.into_owned());
            }
            Line::Frame(frame) => {
                if frame.bytes.max(frame.decoded_bytes) > FRAME_BYTES_MAX {
                    return Err(format!(
                        "a frame is larger than the limit of {FRAME_BYTES_MAX} bytes"
                    ));
                }
                self.volumes.last_mut().ok_or("a frame has no volume")?.frames.push(frame);
            }
            Line::Entry(entry) => {
                if self.entries.last().is_some_and(|last| last.entry.key() >= entry.entry.key()) {
                    return Err(format!("{:?} is listed twice or out of order", entry.entry.path));
                }
                self.entries.push(entry.into_owned());
            }
            Line::Piece(piece) => {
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
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use blockio::Mode;
    use proptest::prelude::*;

    use super::*;
    use crate::{Attributes, Kind};

    fn sample() -> Catalog {
        let attributes =
            Attributes { mode: Mode(0o600), user: 1, group: 2, modified: -3, nanoseconds: 4 };
        let entry = |path: &[u8], kind, pieces| {
            let entry = Entry::new(OsStr::from_bytes(path), kind, attributes);
            Cataloged { entry, crc: Some(Crc(5)), hashes: None, pieces }
        };
        let frame =
            Frame { number: Some(FrameNumber(0)), bytes: 10, decoded_bytes: 20, crc: Crc(6) };
        let piece = StoredPiece { frame: FrameNumber(0), at: 1, bytes: 7, crc: Crc(5) };
        Catalog {
            volumes: vec![Volume {
                name: "volume-0001.tar".into(),
                destination: 0,
                frames: vec![frame],
            }],
            entries: vec![
                entry(b"a", Kind::Directory, vec![]),
                entry(b"a/line\nbreak", Kind::Symlink(OsStr::from_bytes(b"\xfe").into()), vec![]),
                entry(b"b\xff", Kind::file(7), vec![piece]),
            ],
        }
    }

    fn encoded(catalog: &Catalog) -> Vec<u8> {
        let mut bytes = Vec::new();
        write(&mut bytes, &catalog.volumes, catalog.entries.iter()).unwrap();
        bytes
    }

    fn read_text(text: &[u8]) -> io::Result<Catalog> {
        read(&zstd::encode_all(text, 1).unwrap()[..])
    }

    #[test]
    fn reads_what_it_wrote() {
        assert_eq!(read(&encoded(&sample())[..]).unwrap(), sample());
    }

    #[test]
    fn refuses_what_is_beyond_its_limits() {
        let volume = r#"{"volume":{"name":"v","destination":0}}"#;
        let huge_frame = r#"{"frame":{"number":0,"bytes":1,"decoded_bytes":4000000000,"crc":0}}"#;
        for (text, complaint) in [
            (format!("{volume}\n{huge_frame}\n"), "larger than the limit"),
            (volume.replace("\"v\"", "\"../v\"") + "\n", "no name for a volume"),
            (" ".repeat(1 << 20), "longer than"),
            (format!("{{\"entry\":{{\"x\":{}\n", "[".repeat(1000)), "recursion limit"),
        ] {
            let message = read_text(text.as_bytes()).unwrap_err().to_string();
            assert!(message.contains(complaint), "{message}");
        }
    }

    proptest! {
        #[test]
        fn whatever_it_accepts_it_can_write_again(edits: Vec<(usize, u8)>, count in 1..4usize) {
            let mut text = zstd::decode_all(&encoded(&sample())[..]).unwrap();
            let length = text.len();
            edits.iter().take(count).for_each(|(at, byte)| text[at % length] = *byte);
            if let Ok(catalog) = read_text(&text) {
                prop_assert_eq!(read(&encoded(&catalog)[..]).unwrap(), catalog);
            }
        }
    }
}
