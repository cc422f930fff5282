//! Where the parts of a page lie: header, line pointers, free space, items, special space.

use std::ops::Range;

use crate::BLOCK_BYTES;
use crate::decode::u16_at;

/// The fixed part of a page, before its line pointers.
pub const HEADER_BYTES: usize = 24;
/// `pd_pagesize_version`: the size of a page, and layout version 4.
const SIZE_AND_VERSION: u16 = BLOCK_BYTES as u16 | 4;
const ITEM_ALIGNMENT: usize = 8;

/// The three offsets of a page header, which are known to be in order and inside the page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    lower: u16,
    upper: u16,
    special: u16,
}

impl Bounds {
    /// Gives nothing unless `header` could be that of an initialised page.
    #[inline]
    pub fn parse(header: &[u8; HEADER_BYTES]) -> Option<Self> {
        let [lower, upper, special, version] = [12, 14, 16, 18].map(|at| u16_at(header, at));
        let is_sound = version == SIZE_AND_VERSION
            && [HEADER_BYTES as u16, lower, upper, special, BLOCK_BYTES as u16].is_sorted()
            && usize::from(lower).is_multiple_of(LinePointer::BYTES);
        is_sound.then_some(Self { lower, upper, special })
    }

    /// The array of line pointers.
    #[inline]
    pub fn pointers(self) -> Range<usize> {
        HEADER_BYTES..self.lower.into()
    }

    /// Unused, which does not mean zero: old items stay there.
    #[inline]
    pub fn free(self) -> Range<usize> {
        self.lower.into()..self.upper.into()
    }

    /// The items, which are added from the end.
    #[inline]
    pub fn items(self) -> Range<usize> {
        self.upper.into()..self.special.into()
    }

    /// What an index keeps for itself.
    #[inline]
    pub fn special(self) -> Range<usize> {
        self.special.into()..BLOCK_BYTES
    }
}

/// An `ItemIdData`: from the low end, 15 bits of offset, 2 of state and 15 of length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinePointer(pub u32);

impl LinePointer {
    /// Its size in a page.
    pub const BYTES: usize = 4;
    /// The bits of the offset.
    pub const OFFSET_MASK: u32 = 0x7FFF;
    /// The lowest bit of the length.
    pub const LENGTH_SHIFT: u32 = 17;

    /// The room that its item takes, with the padding; zero if it has none.
    #[inline]
    pub fn item_bytes(self) -> usize {
        ((self.0 >> Self::LENGTH_SHIFT) as usize).next_multiple_of(ITEM_ALIGNMENT)
    }

    /// Where it says that its item is. That need not be inside the page.
    #[inline]
    pub fn item(self) -> Range<usize> {
        let start = (self.0 & Self::OFFSET_MASK) as usize;
        start..start + self.item_bytes()
    }
}
