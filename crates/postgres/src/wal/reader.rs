//! Following the records of a WAL that may still be growing.

use super::{
    CONTINUATION_FLAG, HEADER_BYTES, PAGE_BYTES, RECORD_ALIGNMENT, RECORD_HEADER_BYTES,
    SHORT_HEADER_BYTES, SegmentSize, WalRecord,
};
use crate::Lsn;
use crate::decode::{u16_at, u32_at, u64_at};
use crate::version::Version;

/// One page of WAL.
pub type Page = [u8; PAGE_BYTES as usize];

/// Where a [`Reader`] gets the WAL from.
pub trait Pages {
    /// What lies at the place of the page that starts at `lsn`, which need not be that page yet.
    fn page(&mut self, lsn: Lsn) -> Option<&Page>;
}

/// The pages of one segment in memory.
pub struct SegmentPages<'a>(&'a [u8]);

impl<'a> SegmentPages<'a> {
    /// Gives nothing if `content` is too short for a header.
    pub fn new(content: &'a [u8]) -> Option<Self> {
        (content.len() >= HEADER_BYTES).then_some(Self(content))
    }

    /// Where its header says that it starts.
    pub fn start(&self) -> Lsn {
        Lsn(u64_at(self.0, 8))
    }

    /// Whether its last page was written, and is not empty or left from an earlier use of the file.
    pub fn has_last_page(&self) -> bool {
        let offset = self.0.len().saturating_sub(PAGE_BYTES as usize);
        u64_at(self.0, offset + 8).checked_sub(self.start().0) == Some(offset as u64)
    }
}

impl Pages for SegmentPages<'_> {
    fn page(&mut self, lsn: Lsn) -> Option<&Page> {
        self.0.get(usize::try_from(lsn.0.checked_sub(self.start().0)?).ok()?..)?.first_chunk()
    }
}

/// A position between two records.
pub struct Reader {
    size: SegmentSize,
    /// Aligned. On a page boundary, it may still have a header and the end of a record before it.
    position: u64,
    record: Vec<u8>,
}

impl Reader {
    /// Starts with the first record that begins in or after the page of `lsn`.
    pub fn new(lsn: Lsn, size: SegmentSize) -> Self {
        Self { size, position: lsn.0 - lsn.0 % PAGE_BYTES, record: Vec::new() }
    }

    /// Where the last record ended.
    pub fn position(&self) -> Lsn {
        Lsn(self.position)
    }

    /// Gives nothing where the valid WAL ends. It can be asked again once there may be more.
    pub fn next(&mut self, pages: &mut impl Pages) -> Option<WalRecord<'_>> {
        let (start, end, version) = loop {
            if let Some(gathered) = self.gather(pages)? {
                break gathered;
            }
        };
        let record = WalRecord::new(start, &self.record, version)?;
        let unit = if record.is_switch() { self.size.bytes() } else { RECORD_ALIGNMENT };
        self.position = end.0.checked_next_multiple_of(unit)?;
        Some(record)
    }

    /// Joins the parts of the next record, and returns its start, its end and its server's version.
    /// The inner result is empty after passing over a record that a crash cut short.
    fn gather(&mut self, pages: &mut impl Pages) -> Option<Option<(Lsn, Lsn, &'static Version)>> {
        while self.position.is_multiple_of(PAGE_BYTES) {
            let (header_bytes, page) = self.page(self.position, pages)?;
            let skipped = (header_bytes + u64::from(continued_bytes(page)))
                .next_multiple_of(RECORD_ALIGNMENT);
            self.position = self.position.checked_add(skipped.min(PAGE_BYTES))?;
        }
        let (start, mut offset) = (self.position, (self.position % PAGE_BYTES) as usize);
        let mut address = start - offset as u64;
        let (_, mut page) = self.page(address, pages)?;
        let (version, mut left) = (Version::of_wal_magic(u16_at(page, 0))?, u32_at(page, offset));
        if left < RECORD_HEADER_BYTES {
            return None;
        }
        self.record.clear();
        // Each page must confirm what is left, so a wrong length allocates nothing.
        while offset + left as usize > page.len() {
            self.record.extend_from_slice(&page[offset..]);
            left -= (page.len() - offset) as u32;
            address = address.checked_add(PAGE_BYTES)?;
            let (header_bytes, next) = self.page(address, pages)?;
            if u16_at(next, 2) & version.overwrites_continuation_flag != 0 {
                self.position = address;
                return Some(None);
            }
            if continued_bytes(next) != left {
                return None;
            }
            (page, offset) = (next, header_bytes as usize);
        }
        self.record.extend_from_slice(&page[offset..][..left as usize]);
        Some(Some((
            Lsn(start),
            Lsn(address.checked_add(offset as u64 + u64::from(left))?),
            version,
        )))
    }

    /// With the length of its header. A recycled file holds pages with older addresses.
    fn page<'p>(&self, address: u64, pages: &'p mut impl Pages) -> Option<(u64, &'p Page)> {
        let page = pages.page(Lsn(address))?;
        let is_first = address.is_multiple_of(self.size.bytes());
        (Version::of_wal_magic(u16_at(page, 0)).is_some() && u64_at(page, 8) == address)
            .then_some((if is_first { HEADER_BYTES as u64 } else { SHORT_HEADER_BYTES }, page))
    }
}

/// How much of an earlier record is still to come at the start of `page`.
fn continued_bytes(page: &Page) -> u32 {
    if u16_at(page, 2) & CONTINUATION_FLAG == 0 { 0 } else { u32_at(page, 16) }
}
