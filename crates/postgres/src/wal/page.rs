//! The header of a WAL page, which no record's checksum covers.

use super::{LONG_HEADER_FLAG, Page};
use crate::Timeline;
use crate::decode::{u16_at, u32_at};
use crate::version::Version;

/// The fields for which the server refuses a page, but for its address.
#[derive(Clone, Copy, Debug)]
pub struct PageHeader {
    /// It names the major version.
    pub magic: u16,
    flags: u16,
    timeline: Timeline,
}

impl PageHeader {
    /// Whatever the bytes are.
    pub fn of(page: &Page) -> Self {
        Self { magic: u16_at(page, 0), flags: u16_at(page, 2), timeline: Timeline(u32_at(page, 4)) }
    }

    /// Whether the server would read it after `previous`, in a segment of `timeline`.
    pub fn is_valid(self, previous: Option<Self>, is_first: bool, timeline: Timeline) -> bool {
        let earliest = previous.map_or(Timeline(1), |it| it.timeline);
        Version::of_wal_magic(self.magic).is_some_and(|it| self.flags & !it.wal_page_flags == 0)
            && previous.is_none_or(|it| it.magic == self.magic)
            && (self.flags & LONG_HEADER_FLAG != 0) == is_first
            && (earliest..=timeline).contains(&self.timeline)
    }
}

/// The timeline on which the first page of a segment was begun.
pub fn first_timeline(header: &[u8; super::HEADER_BYTES]) -> Timeline {
    Timeline(u32_at(header, 4))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Major;

    #[test]
    fn each_version_has_its_own_flags() {
        for (major, flags, wanted) in
            [(18, 8, true), (18, 16, false), (19, 4, true), (19, 8, false)]
        {
            let magic = Version::nearest(Major(major)).wal_magic;
            let header = PageHeader { magic, flags, timeline: Timeline(1) };
            assert_eq!(header.is_valid(None, false, Timeline(1)), wanted, "{major}: {flags}");
        }
    }
}
