//! Following the WAL that makes a backup consistent, record by record.
//!
//! pg_basebackup gives its WAL no checksums but those of the records.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockio::File;
use compress::Codec;
use postgres::Lsn;
use postgres::internal::{PageHeader, Version, previous};
use postgres::wal::{self, PAGE_BYTES, Page, Pages, Reader, Segment, SegmentSize};

use super::{Backup, ItemPlace};
use crate::stream::Sequential;
use crate::{Area, ClusterFacts, Error, Result};

/// The bytes in `pg_wal` that have no checksum of their own.
pub fn unchecked_wal_bytes(backup: &Backup) -> u64 {
    let bare = backup.items.iter().filter(|item| item.entry.is_in_wal() && !item.has_checksum());
    bare.filter(|item| backup.require(item).is_ok()).map(|item| item.entry.size()).sum()
}

/// Fails unless each record from the start of `backup` to its end is whole, in `directory` or else
/// in the backup. WAL that the backup has a checksum for, or was taken without, is left alone.
pub fn parse_wal(backup: &Backup, directory: Option<&Path>) -> Result<()> {
    let (Some(cluster), Some(facts)) = (backup.cluster(), &backup.origin().cluster) else {
        return Ok(());
    };
    if directory.is_none() && (!facts.wal_included || unchecked_wal_bytes(backup) == 0) {
        return Ok(());
    }
    let size = cluster.control.wal_segment_size;
    let mut pages = NeededSegments {
        backup,
        facts,
        size,
        directory,
        waiting: Box::new(facts.needed_segments(size)),
        open: None,
        input: SegmentInput { stream: Box::new(io::empty()), position: 0, archive: None },
        page: Box::new([0; PAGE_BYTES as usize]),
        last: None,
        failure: None,
    };
    let (mut reader, mut last) = (Reader::new(facts.start_lsn, size), None);
    while reader.position().max(facts.start_lsn) < facts.end_lsn {
        let (position, record) = (reader.position(), reader.next(&mut pages));
        match record.filter(|record| last.is_none_or(|last| last == previous(record))) {
            Some(record) => last = Some(record.lsn),
            None => {
                let detail = format!("the WAL record at {position} is damaged");
                return Err(pages.failure.take().unwrap_or_else(|| pages.broken(detail)));
            }
        }
    }
    Ok(())
}

/// Whether a file starts as the WAL of a PostgreSQL that is newer than this pbackup.
pub(super) fn is_of_later_major(header: &[u8]) -> bool {
    header
        .first_chunk()
        .is_some_and(|magic| Version::is_later_wal_magic(u16::from_le_bytes(*magic)))
}

/// The segments that recovery needs, one after another.
struct NeededSegments<'a> {
    backup: &'a Backup,
    facts: &'a ClusterFacts,
    size: SegmentSize,
    directory: Option<&'a Path>,
    waiting: Box<dyn Iterator<Item = Segment> + 'a>,
    /// With where it starts in `input`.
    open: Option<(Segment, u64)>,
    input: SegmentInput<'a>,
    page: Box<Page>,
    /// The address and the header of `page`.
    last: Option<(Lsn, PageHeader)>,
    failure: Option<Error>,
}

/// A segment's file, or the compressed archive that holds it.
struct SegmentInput<'a> {
    stream: Box<dyn Read + 'a>,
    position: u64,
    archive: Option<&'a Arc<File>>,
}

impl<'a> NeededSegments<'a> {
    /// Of the segment that is open, as the user knows it.
    fn path(&self) -> PathBuf {
        let name = self.open.map(|(segment, _)| segment.file_name(self.size)).unwrap_or_default();
        self.directory.unwrap_or("pg_wal".as_ref()).join(name)
    }

    fn broken(&self, detail: impl ToString) -> Error {
        let (backup, detail) = (self.backup.path().to_owned(), detail.to_string());
        Error::Unreadable { backup, file: self.path(), detail }
    }

    /// For a read that has failed.
    fn blame(&self, error: impl Into<io::Error>) -> Error {
        let error = error.into().downcast::<Error>().or_else(|it| it.downcast().map(Error::Io));
        match error {
            Ok(Error::Io(cause)) if cause.is_not_found() => self.broken("it is missing"),
            Ok(error) => error,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.broken("it is cut short")
            }
            Err(error) => self.broken(error),
        }
    }

    /// Returns where the segment starts in the input.
    fn open_input(&mut self) -> Result<u64> {
        let (backup, path) = (self.backup, self.path());
        let whole = |stream| SegmentInput { stream, position: 0, archive: None };
        if self.directory.is_some() {
            let file = backup.opener.disk.open(&path).map_err(|error| self.blame(error))?;
            self.input = whole(decoded(Arc::new(file), Codec::None).map_err(|it| self.blame(it))?);
            return Ok(0);
        }
        let item = backup.find(Area::Data, &path).ok_or_else(|| self.broken("it is missing"))?;
        let ItemPlace::Streamed(streamed) = &item.place else {
            let file = backup.open_file(item)?;
            self.input = whole(Box::new(Sequential::buffered(move |buffer: &mut [u8], offset| {
                let bytes = (item.entry.size() - offset).min(buffer.len() as u64) as usize;
                file.read_unchecked(offset, &mut buffer[..bytes]).map_err(io::Error::other)?;
                Ok(bytes)
            })));
            return Ok(0);
        };
        let (file, codec) = &streamed.archive;
        let is_open = self.input.archive.is_some_and(|open| Arc::ptr_eq(open, file));
        if !is_open || self.input.position > streamed.offset {
            let stream = decoded(Arc::clone(file), *codec).map_err(|error| self.blame(error))?;
            self.input = SegmentInput { stream, position: 0, archive: Some(file) };
        }
        Ok(streamed.offset)
    }

    fn read_page(&mut self, offset: u64) -> Result<()> {
        while self.input.position <= offset {
            self.backup.opener.stop.check()?;
            let skipped = (offset - self.input.position).min(PAGE_BYTES);
            let bytes = if skipped == 0 { PAGE_BYTES } else { skipped };
            let read = self.input.stream.read_exact(&mut self.page[..bytes as usize]);
            read.map_err(|error| self.blame(error))?;
            self.input.position += bytes;
        }
        Ok(())
    }

    /// Opens the segment that holds `lsn`, and reads its first page.
    fn enter(&mut self, lsn: Lsn) -> Result<()> {
        let number = self.size.segment_of(lsn);
        let segment = self.waiting.find(|segment| segment.number == number);
        let segment = segment.ok_or_else(|| self.broken("its last record goes on past the end"))?;
        self.open = Some((segment, 0));
        let start = self.open_input()?;
        self.open = Some((segment, start));
        self.read_page(start)?;
        if is_of_later_major(&self.page[..]) {
            return self.refuse_later_major(start);
        }
        wal::check_header(&self.page[..], number, self.size, self.facts.system_identifier)
            .map_err(|error| self.broken(error))
    }

    /// Damage would not give two pages the same unknown magic.
    fn refuse_later_major(&mut self, start: u64) -> Result<()> {
        let magic = PageHeader::of(&self.page).magic;
        self.read_page(start + PAGE_BYTES)?;
        if self.last.is_some() || ![magic, 0].contains(&PageHeader::of(&self.page).magic) {
            return Err(self.broken("the header of its first page is damaged"));
        }
        let what = "its WAL is of a later PostgreSQL, so its records were not checked".into();
        Err(Error::TooNew { path: self.backup.path().to_owned(), what })
    }

    fn advance(&mut self, lsn: Lsn) -> Result<()> {
        if self.open.is_none_or(|(open, _)| open.number != self.size.segment_of(lsn)) {
            self.enter(lsn)?;
        }
        let ((segment, start), offset) = (self.open.expect("it is"), lsn.0 % self.size.bytes());
        self.read_page(start + offset)?;
        let header = PageHeader::of(&self.page);
        if !header.is_valid(self.last.map(|(_, it)| it), offset == 0, segment.timeline) {
            return Err(self.broken(format!("the WAL page at {lsn} is damaged")));
        }
        self.last = Some((lsn, header));
        Ok(())
    }
}

impl Pages for NeededSegments<'_> {
    fn page(&mut self, lsn: Lsn) -> Option<&Page> {
        if self.last.is_none_or(|(last, _)| last != lsn) {
            self.advance(lsn).map_err(|error| self.failure = Some(error)).ok()?;
        }
        Some(&self.page)
    }
}

fn decoded<'a>(file: Arc<File>, codec: Codec) -> io::Result<Box<dyn Read + 'a>> {
    let read_at = move |buffer: &mut [u8], offset| Ok(file.read_up_to(buffer, offset)?);
    compress::stream::decode(codec, Sequential::buffered(read_at))
}
