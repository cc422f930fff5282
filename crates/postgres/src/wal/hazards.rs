//! Finding the WAL records whose replay depends on more than the backup.
//!
//! Replaying `CREATE TABLESPACE` links the tablespace to the directory that it names, whatever link
//! was there before. A restored server then writes into its source's tablespace. `copies` has the
//! other kind.

mod copies;

use std::path::PathBuf;

pub use self::copies::BrokenCopy;
use self::copies::DatabaseCopies;
use super::record::created_location;
use super::{
    CONTINUATION_FLAG, HEADER_BYTES, LONG_HEADER_FLAG, PAGE_BYTES, RECORD_ALIGNMENT,
    RECORD_HEADER_BYTES, SHORT_HEADER_BYTES,
};
use crate::Lsn;
use crate::decode::{u16_at, u32_at, u64_at};

const TABLESPACE_MANAGER: u8 = 5;
const CREATE: u8 = 0x00;
/// Of each record. The longest that is needed whole has a path of at most 1024 bytes.
const KEPT_BYTES_MAX: usize = 2048;

/// Takes the WAL in order, and collects the locations of the tablespaces that it creates.
pub struct TablespaceFinder(Hazards);

impl TablespaceFinder {
    /// Records that start before `from` do not count.
    pub fn new(from: Lsn) -> Self {
        Self(Hazards::new(from))
    }

    /// Takes the next pages, which start at `start`. The last may be cut short.
    pub fn read(&mut self, start: Lsn, pages: &[u8]) {
        self.0.read(start, pages);
    }

    /// Whether it has found one, or stands in the middle of a record that may be one.
    pub fn suspects_any(&self) -> bool {
        !self.0.tablespaces.is_empty() || self.0.unfinished.get(17) == Some(&TABLESPACE_MANAGER)
    }

    /// In the order of their creation. A tablespace inside `pg_tblspc` has no location.
    pub fn finish(self) -> Vec<PathBuf> {
        self.0.tablespaces
    }
}

/// Takes a backup's WAL in order.
pub struct Hazards {
    from: Lsn,
    /// The start of a record that goes on in the next page.
    unfinished: Vec<u8>,
    tablespaces: Vec<PathBuf>,
    copies: DatabaseCopies,
}

impl Hazards {
    /// Records that start before `from` do not count.
    pub fn new(from: Lsn) -> Self {
        Self {
            from,
            unfinished: Vec::new(),
            tablespaces: Vec::new(),
            copies: DatabaseCopies::default(),
        }
    }

    /// Takes the next pages, which start at `start`. The last may be cut short.
    pub fn read(&mut self, start: Lsn, pages: &[u8]) {
        let addresses = (0..).map(|index: u64| start.0.wrapping_add(index * PAGE_BYTES));
        for (page, address) in pages.chunks(PAGE_BYTES as usize).zip(addresses) {
            // After a switch come zeros, or the pages of a recycled file.
            if page.len() >= HEADER_BYTES && u64_at(page, 8) == address {
                self.read_page(page, address);
            }
        }
    }

    /// The first so far.
    pub fn broken_copy(&self) -> Option<BrokenCopy> {
        self.copies.broken
    }

    /// The locations of those that replay creates, in that order.
    pub fn created_tablespaces(self) -> Vec<PathBuf> {
        self.tablespaces
    }

    /// Takes the start of a record.
    fn read_record(&mut self, record: &[u8]) {
        let Some(&[info, manager]) = record.get(16..18) else { return };
        if (manager, info & 0xF0) == (TABLESPACE_MANAGER, CREATE) {
            let location = created_location(record).filter(|path| !path.as_os_str().is_empty());
            self.tablespaces.extend(location.filter(|path| !self.tablespaces.contains(path)));
        }
        self.copies.read(record, manager, info);
    }

    /// Each page says where its first record starts, so a broken record costs only itself.
    fn read_page(&mut self, page: &[u8], address: u64) {
        let flags = u16_at(page, 2);
        let mut at =
            if flags & LONG_HEADER_FLAG == 0 { SHORT_HEADER_BYTES as usize } else { HEADER_BYTES };
        let mut record = std::mem::take(&mut self.unfinished);
        let mut length = if flags & CONTINUATION_FLAG == 0 { 0 } else { u32_at(page, 16) as usize };
        let mut counts = length > 0 && !record.is_empty();
        loop {
            let part = &page[at..page.len().min(at.saturating_add(length))];
            if counts {
                record.extend(part.iter().take(KEPT_BYTES_MAX - record.len()));
                if part.len() < length {
                    self.unfinished = record;
                    return;
                }
                self.read_record(&record);
            }
            at = at.saturating_add(length).next_multiple_of(RECORD_ALIGNMENT as usize);
            if at.saturating_add(4) > page.len() || u32_at(page, at) < RECORD_HEADER_BYTES {
                return;
            }
            length = u32_at(page, at) as usize;
            counts = address.saturating_add(at as u64) >= self.from.0
                && page.get(at + 17).is_none_or(|manager| {
                    *manager == TABLESPACE_MANAGER || self.copies.wants(*manager)
                });
            record.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(manager: u8, data: &[u8]) -> Vec<u8> {
        let mut record = [&[0; 24][..], &[254], &(data.len() as u32).to_le_bytes(), data].concat();
        let length = record.len() as u32;
        record[..4].copy_from_slice(&length.to_le_bytes());
        record[17] = manager;
        record
    }

    /// Lays the records out in pages, as the server does.
    fn pages(records: &[Vec<u8>]) -> Vec<u8> {
        let mut wal = Vec::new();
        for record in records {
            for (index, byte) in record.iter().enumerate() {
                if wal.len().is_multiple_of(8192) {
                    let left = if index == 0 { 0 } else { record.len() - index } as u64;
                    let (flags, address) = (u64::from(index > 0) << 16, wal.len() as u64);
                    wal.extend([flags, address, left].map(u64::to_le_bytes).concat());
                }
                wal.push(*byte);
            }
            wal.resize(wal.len().next_multiple_of(8), 0);
        }
        wal
    }

    #[test]
    fn a_record_is_found_wherever_a_page_cuts_it() {
        for filler in (7900..8300).chain([30_000]) {
            let create =
                |path: &str| record(TABLESPACE_MANAGER, format!("OID.{path}\0").as_bytes());
            let records = [
                create("/early"),
                record(10, &vec![5; filler]),
                create("/srv/space"),
                create(""),
                record(1, &[0; 99]),
            ];
            let mut finder = TablespaceFinder::new(Lsn(25));
            for (index, page) in pages(&records).chunks(8192).enumerate() {
                finder.read(Lsn(index as u64 * 8192), page);
            }
            assert_eq!(finder.finish(), [PathBuf::from("/srv/space")], "after {filler} bytes");
        }
    }

    #[test]
    fn damaged_pages_never_invent_more_than_their_records() {
        let whole = pages(&vec![record(TABLESPACE_MANAGER, &[b'/'; 700]); 40]);
        for seed in 0..2000 {
            let (mut random, mut wal) = (fastrand::Rng::with_seed(seed), whole.clone());
            for _ in 0..20 {
                wal[random.usize(..whole.len()) / 8 * 8 + random.usize(..4)] = random.u8(..);
            }
            let mut finder = TablespaceFinder::new(Lsn(0));
            finder.read(Lsn(0), &wal[..random.usize(..=wal.len())]);
            assert!(finder.finish().len() <= 40);
        }
    }
}
