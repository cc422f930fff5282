//! The write-ahead log: segment names and headers, record lengths and timelines.

mod history;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::decode::{hex_groups, u16_at, u32_at, u64_at};
use crate::error::{Result, invalid, require};
use crate::types::display_as_number;
use crate::{Lsn, SystemIdentifier, Timeline};

pub use history::{History, is_history_file};

/// The length of the header on a segment's first page.
pub const HEADER_BYTES: usize = 40;

/// The length of the header on every other page.
const SHORT_HEADER_BYTES: u64 = 24;
const LONG_HEADER_FLAG: u16 = 0x0002;
const PAGE_BYTES: u64 = 8192;
/// The page magic of PostgreSQL 15, 16, 17 and 18.
const MAGICS: [u16; 4] = [0xD110, 0xD113, 0xD116, 0xD118];
const RECORD_HEADER_BYTES: u32 = 24;
const RECORD_ALIGNMENT: u64 = 8;

/// The size of a cluster's WAL segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentSize(u32);

/// The position of a segment in the WAL: its first LSN divided by its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentNumber(pub u64);

display_as_number!(SegmentSize, SegmentNumber);

impl SegmentSize {
    /// Accepts the sizes that `initdb` does.
    pub fn new(bytes: u32) -> Result<Self> {
        require!(
            bytes.is_power_of_two() && (1 << 20..=1 << 30).contains(&bytes),
            "WAL segment size {bytes} is not a power of two from 1 MiB to 1 GiB"
        );
        Ok(Self(bytes))
    }

    /// The size in bytes.
    pub fn bytes(self) -> u64 {
        u64::from(self.0)
    }

    /// The segment that holds the byte at `lsn`.
    pub fn segment_of(self, lsn: Lsn) -> SegmentNumber {
        SegmentNumber(lsn.0 / self.bytes())
    }

    /// The segment's first LSN, or the highest LSN if the segment lies beyond it.
    pub fn start_of(self, number: SegmentNumber) -> Lsn {
        Lsn(number.0.saturating_mul(self.bytes()))
    }

    /// The segments that hold any byte from `start` up to, but without, `end`.
    pub fn segments(self, start: Lsn, end: Lsn) -> impl Iterator<Item = SegmentNumber> {
        let past_last = if start < end {
            end.0.div_ceil(self.bytes())
        } else {
            0
        };
        (self.segment_of(start).0..past_last).map(SegmentNumber)
    }

    /// File names count segments within each 4 GiB of WAL.
    fn segments_per_name_group(self) -> u64 {
        (1 << 32) / self.bytes()
    }
}

/// One WAL file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Segment {
    /// The timeline in its name.
    pub timeline: Timeline,
    /// Its position in the WAL.
    pub number: SegmentNumber,
}

impl Segment {
    /// Recognises a segment's name; one with a suffix such as `.partial` is not one.
    pub fn parse(name: &OsStr, size: SegmentSize) -> Option<Self> {
        let [timeline, high, low] = hex_groups(name.as_bytes())?;
        let group = size.segments_per_name_group();
        (timeline != 0 && u64::from(low) < group).then(|| Self {
            timeline: Timeline(timeline),
            number: SegmentNumber(u64::from(high) * group + u64::from(low)),
        })
    }

    /// Its name in `pg_wal`.
    pub fn file_name(&self, size: SegmentSize) -> String {
        let (number, group) = (self.number.0, size.segments_per_name_group());
        format!(
            "{:08X}{:08X}{:08X}",
            self.timeline.0,
            number / group,
            number % group
        )
    }
}

/// Checks that a file which starts with `bytes` is this segment of this cluster.
///
/// A recycled file has its new name long before it has new contents. The
/// timeline is not compared: a timeline's first segment starts as a copy of its parent's.
pub fn check_header(
    bytes: &[u8],
    number: SegmentNumber,
    size: SegmentSize,
    system_identifier: SystemIdentifier,
) -> Result<()> {
    require!(
        bytes.len() >= HEADER_BYTES,
        "the WAL segment has {} bytes, but its header alone takes {HEADER_BYTES}",
        bytes.len()
    );
    let magic = u16_at(bytes, 0);
    require!(
        MAGICS.contains(&magic),
        "WAL magic {magic:04X} is not that of PostgreSQL 15 to 18"
    );
    require!(
        u16_at(bytes, 2) & LONG_HEADER_FLAG != 0,
        "the first WAL page lacks a segment header"
    );
    let (found, wanted) = (SystemIdentifier(u64_at(bytes, 24)), system_identifier);
    require!(
        found == wanted,
        "the WAL segment has system identifier {found}, not {wanted}"
    );
    let found = u32_at(bytes, 32);
    require!(
        found == size.0,
        "the WAL segment records a size of {found} bytes, not {size}"
    );
    let found = u64::from(u32_at(bytes, 36));
    require!(
        found == PAGE_BYTES,
        "the WAL segment has pages of {found} bytes, not {PAGE_BYTES}"
    );
    let (found, wanted) = (Lsn(u64_at(bytes, 8)), size.start_of(number));
    require!(
        found == wanted,
        "the WAL segment starts at {found}, not {wanted}"
    );
    Ok(())
}

/// Where the record at `start` ends, counting its padding and the page headers it crosses.
///
/// `total_length` is the `u32` that the record opens with.
pub fn record_end(start: Lsn, total_length: u32, size: SegmentSize) -> Result<Lsn> {
    let header_bytes = |page: u64| {
        if page.is_multiple_of(size.bytes()) {
            HEADER_BYTES as u64
        } else {
            SHORT_HEADER_BYTES
        }
    };
    let mut offset = start.0 % PAGE_BYTES;
    let mut page = start.0 - offset;
    require!(
        offset.is_multiple_of(RECORD_ALIGNMENT) && offset >= header_bytes(page),
        "no WAL record can start at {start}"
    );
    require!(
        total_length >= RECORD_HEADER_BYTES,
        "the WAL record at {start} has {total_length} bytes, \
         but its header alone takes {RECORD_HEADER_BYTES}"
    );
    let overflow =
        || invalid!("the WAL record of {total_length} bytes at {start} passes the last LSN");
    let mut remaining = u64::from(total_length).next_multiple_of(RECORD_ALIGNMENT);
    while offset + remaining > PAGE_BYTES {
        remaining -= PAGE_BYTES - offset;
        page = page.checked_add(PAGE_BYTES).ok_or_else(overflow)?;
        offset = header_bytes(page);
    }
    page.checked_add(offset + remaining)
        .map(Lsn)
        .ok_or_else(overflow)
}
