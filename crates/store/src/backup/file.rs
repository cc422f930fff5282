//! One file of a backup, open for reading.

use std::io::{self, Read};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use blockio::{Crc, File};
use postgres::checksum::Checksum;

use super::DefectText::Size;
use super::read_log::{Mismatch, ReadLog};
use super::{Access, Backup, Item, ItemPlace, LoneFrame};
use crate::layout::META_DIRECTORY;
use crate::stream::Sequential;
use crate::{Area, Error, Result, StoredPiece};

/// Reads any ranges of a file, from any threads. What was read counts as checked only after
/// [`StoredFile::finish`], because some formats have one checksum for the whole file.
pub struct StoredFile<'a> {
    backup: &'a Backup,
    item: &'a Item,
    bytes: Bytes<'a>,
    read_log: ReadLog,
}

/// A stretch of a stored file that lies as it is in a file on disk.
pub struct FileWindow {
    pub file: Arc<File>,
    pub stored: Range<u64>,
    /// Where the stretch starts in `file`.
    pub at: u64,
    /// Whether it ends `file`.
    pub ends_file: bool,
}

enum Bytes<'a> {
    /// Opened for each read, so that a long chain needs few descriptors.
    Tree,
    Range {
        file: Arc<File>,
        start: u64,
    },
    /// With the offset at which each piece ends.
    Pieces(&'a [StoredPiece], Vec<u64>),
    Head(&'a [u8]),
}

impl<'a> StoredFile<'a> {
    pub(super) fn open(backup: &'a Backup, item: &'a Item) -> Result<Self> {
        let mut crc = item.expected_crc();
        // A CRC is as good against damage, and far cheaper. Only a full check owes the manifest more.
        let wants_sha = crc.is_none() || backup.opener.access == Access::Check;
        let mut sha = item
            .checksum
            .clone()
            .filter(|checksum| wants_sha && matches!(checksum, Checksum::Sha(..)));
        let bytes = match &item.place {
            ItemPlace::Tree => Bytes::Tree,
            ItemPlace::Range { file, offset } => {
                Bytes::Range { file: Arc::clone(file), start: *offset }
            }
            ItemPlace::Pieces(pieces) => {
                crc = None;
                let ends = pieces.iter().scan(0, |end, piece| {
                    *end += u64::from(piece.bytes);
                    Some(*end)
                });
                Bytes::Pieces(pieces, ends.collect())
            }
            ItemPlace::Streamed(streamed) => {
                (crc, sha) = (None, None);
                Bytes::Head(&streamed.head)
            }
            ItemPlace::Lost(reason) => return Err(backup.unreadable(item, reason)),
        };
        Ok(Self { backup, item, bytes, read_log: ReadLog::new(item.entry.size(), crc, sha) })
    }

    /// Fills `out` from `offset`.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.read_unchecked(offset, out)?;
        self.read_log.note(offset, out);
        if !self.item.has_checksum() && !self.item.was_streamed() {
            self.backup.unverified_bytes.fetch_add(out.len() as u64, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Says that `range` will soon be read.
    pub fn read_ahead(&self, range: Range<u64>) {
        match (&self.bytes, &self.backup.volumes) {
            (Bytes::Tree, _) => {
                if let Ok(file) = open_in_tree(self.backup, self.item) {
                    file.read_ahead(range);
                }
            }
            (Bytes::Range { file, start }, _) => {
                file.read_ahead(start + range.start..start + range.end)
            }
            (Bytes::Pieces(pieces, ends), Some(volumes)) => {
                // A piece that began before the range has been asked for already.
                let starting = overlapping(pieces, ends, range.clone())
                    .filter(|(start, _)| *start >= range.start);
                let mut frames: Vec<_> = starting.map(|(_, piece)| piece.frame).collect();
                frames.sort_unstable();
                frames.dedup();
                frames.into_iter().for_each(|frame| volumes.read_ahead(frame));
            }
            _ => {}
        }
    }

    /// The frame of `range`, if that is exactly one piece.
    pub(crate) fn frame_of(&self, range: Range<u64>) -> Option<LoneFrame<'a>> {
        let Bytes::Pieces(pieces, ends) = &self.bytes else { return None };
        let (start, piece) = overlapping(pieces, ends, range.clone()).next()?;
        let volumes = self.backup.volumes.as_ref()?;
        (range == (start..start + u64::from(piece.bytes)))
            .then(|| volumes.frame_around(piece, pieces.len() == 1))?
    }

    pub(crate) fn is_checked_as_read(&self) -> bool {
        matches!(self.bytes, Bytes::Pieces(..))
    }

    /// Whether every byte of it has a [`FileWindow`].
    pub(crate) fn lies_uncompressed(&self) -> bool {
        match (&self.bytes, &self.backup.volumes) {
            (Bytes::Tree | Bytes::Range { .. }, _) => true,
            (Bytes::Pieces(..), Some(volumes)) => volumes.are_verbatim(),
            _ => false,
        }
    }

    /// The longest stretch around `offset`, in a file that lies uncompressed.
    pub(crate) fn window(&self, offset: u64) -> Result<FileWindow> {
        let stored = 0..self.item.entry.size();
        Ok(match (&self.bytes, &self.backup.volumes) {
            (Bytes::Tree, _) => {
                let file = Arc::new(open_in_tree(self.backup, self.item)?);
                FileWindow { file, stored, at: 0, ends_file: true }
            }
            (Bytes::Range { file, start }, _) => {
                FileWindow { file: Arc::clone(file), stored, at: *start, ends_file: false }
            }
            (Bytes::Pieces(pieces, ends), Some(volumes)) => {
                let mut around = overlapping(pieces, ends, offset..offset + 1);
                let (start, piece) = around.next().expect("the pieces make up the file");
                let located = volumes.locate(piece)?;
                let (file, at) = located
                    .ok_or_else(|| self.backup.unreadable(self.item, "no copy of it is whole"))?;
                let stored = start..start + u64::from(piece.bytes);
                FileWindow { file: Arc::new(file), stored, at, ends_file: false }
            }
            _ => unreachable!("it does not lie uncompressed"),
        })
    }

    /// Its path, if it is a file of its own.
    pub(crate) fn own_path(&self) -> Option<PathBuf> {
        matches!(self.bytes, Bytes::Tree).then(|| path_in_tree(self.backup, self.item))
    }

    /// Confirms all that was read, which may mean reading the rest.
    pub fn finish(&self) -> Result<()> {
        // No read has shown that an empty file is there.
        if matches!(self.bytes, Bytes::Tree) && self.item.entry.size() == 0 {
            open_in_tree(self.backup, self.item)?;
        }
        let mismatch = match &self.item.place {
            ItemPlace::Streamed(streamed) => {
                if !self.item.has_checksum() {
                    self.backup
                        .unverified_bytes
                        .fetch_add(self.item.entry.size(), Ordering::Relaxed);
                }
                let by_manifest = streamed.checksum.clone().zip(self.item.checksum.clone());
                let of = |crc: Crc| Checksum::Crc32c(crc.0);
                let by_catalog = self.item.crc.map(|crc| (of(streamed.crc), of(crc)));
                let wrong = by_manifest.into_iter().chain(by_catalog).find(|(a, b)| a != b);
                wrong.map(|(found, expected)| Mismatch { found, expected })
            }
            _ => self.read_log.settle(|offset, out| self.read_unchecked(offset, out))?,
        };
        let Some(Mismatch { found, expected }) = mismatch else { return Ok(()) };
        let algorithm = expected.algorithm();
        let detail = format!("it is damaged: its {algorithm} is {found} instead of {expected}");
        Err(self.backup.unreadable(self.item, detail))
    }

    pub(crate) fn read_unchecked(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.backup.opener.stop.check()?;
        let range = offset..offset.saturating_add(out.len() as u64);
        let size = self.item.entry.size();
        let fail = |detail: &str| self.backup.unreadable(self.item, detail);
        if range.end > size {
            return Err(fail(&format!("it has {size} bytes, and {} are needed", range.end)));
        }
        match &self.bytes {
            Bytes::Tree => open_in_tree(self.backup, self.item)?
                .read_exact(out, offset)
                .map_err(|error| self.backup.blame(self.item, error)),
            Bytes::Range { file, start } => file
                .read_exact(out, start + offset)
                .map_err(|error| self.backup.blame(self.item, error)),
            Bytes::Head(head) => {
                let kept = head.get(range.start as usize..range.end as usize);
                kept.map(|kept| out.copy_from_slice(kept))
                    .ok_or_else(|| fail("its start is malformed"))
            }
            Bytes::Pieces(pieces, ends) => {
                // Most files of a long chain are such, and each would cost the decoding of a frame.
                if let Some(bytes) = self.item.as_unchanged_file() {
                    out.copy_from_slice(&bytes[range.start as usize..range.end as usize]);
                    return Ok(());
                }
                let volumes = self.backup.volumes.as_ref().expect("pieces lie in volumes");
                overlapping(pieces, ends, range.clone()).try_for_each(|(start, piece)| {
                    let (from, to) =
                        (start.max(range.start), range.end.min(start + u64::from(piece.bytes)));
                    let part = &mut out[(from - offset) as usize..(to - offset) as usize];
                    volumes
                        .read(piece, (from - start) as usize, part)
                        .map_err(|error| self.backup.blame(self.item, error))
                })
            }
        }
    }
}

impl Backup {
    /// Reads and checks a whole file that must be small.
    pub fn read_small(&self, item: &Item, bytes_max: usize) -> Result<Vec<u8>> {
        let size = item.entry.size();
        if size > bytes_max as u64 || item.entry.file().is_none() {
            return Err(
                self.unreadable(item, format!("it is not a file of at most {bytes_max} bytes"))
            );
        }
        let (file, mut bytes) = (self.open_file(item)?, vec![0; size as usize]);
        file.read(0, &mut bytes)?;
        file.finish().map(|()| bytes)
    }
}

fn path_in_tree(backup: &Backup, item: &Item) -> PathBuf {
    let folder = if item.entry.area == Area::Meta { META_DIRECTORY } else { "" };
    backup.path().join(folder).join(&item.entry.path)
}

fn open_in_tree(backup: &Backup, item: &Item) -> Result<File> {
    let open = || {
        let file = backup.opener.disk.open(&path_in_tree(backup, item))?;
        match file.metadata()?.len() {
            size if size == item.entry.size() => Ok(file),
            size => Err(Error::damaged(file.path(), Size(size, item.entry.size()))),
        }
    };
    open().map_err(|error: Error| backup.blame(item, error))
}

/// The pieces that overlap `range`, each with the offset at which it starts.
fn overlapping<'a>(
    pieces: &'a [StoredPiece],
    ends: &'a [u64],
    range: Range<u64>,
) -> impl Iterator<Item = (u64, &'a StoredPiece)> {
    let first = ends.partition_point(|end| *end <= range.start);
    let starts = pieces[first..]
        .iter()
        .zip(&ends[first..])
        .map(|(piece, end)| (end - u64::from(piece.bytes), piece));
    starts.take_while(move |(start, _)| *start < range.end)
}

/// What `consume` makes of a file of a backup, if that file turns out whole.
pub fn stream_file<T>(
    backup: &Backup,
    item: &Item,
    consume: impl FnOnce(&mut dyn Read) -> T,
) -> Result<T> {
    let (file, mut failure) = (backup.open_file(item)?, None);
    let value = consume(&mut Sequential::buffered(|buffer: &mut [u8], offset| {
        let bytes = (item.entry.size() - offset).min(buffer.len() as u64) as usize;
        let read = file.read(offset, &mut buffer[..bytes]);
        read.map(|()| bytes).map_err(|error| io::Error::other(failure.insert(error).to_string()))
    }));
    failure.map_or_else(|| file.finish().map(|()| value), Err)
}
