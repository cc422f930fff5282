//! Finding the pages whose items can be regrouped.

use std::ops::Range;

use postgres::BLOCK_BYTES;
use postgres::page::{Bounds, LinePointer};

/// Files lie at multiples of tar's block size in a frame, so pages do too.
const STEP_BYTES: usize = 512;

/// A page whose items fill their space exactly, without gaps or overlaps.
#[derive(Clone, Copy)]
pub struct PackedPage<'a> {
    /// Its offset in the input.
    pub at: usize,
    pub bytes: &'a [u8; BLOCK_BYTES],
    pub bounds: Bounds,
    /// With the stale ones.
    pub item_count: usize,
    /// Where all items have one length, old ones in the free space can be told apart. This many
    /// of that length end it.
    pub stale_count: usize,
    pub stale_bytes: usize,
}

/// An input, and the pages in it.
pub struct FoundPages<'a> {
    pub input: &'a [u8],
    pub pages: Vec<PackedPage<'a>>,
}

impl<'a> FoundPages<'a> {
    pub fn of(input: &'a [u8]) -> Self {
        let (mut pages, mut at) = (Vec::new(), 0);
        while let Some(bytes) = input[at..].first_chunk() {
            let page = PackedPage::recognize(at, bytes);
            at += if page.is_some() { BLOCK_BYTES } else { STEP_BYTES };
            pages.extend(page);
        }
        Self { input, pages }
    }

    /// The stretch of the input from the first of these pages to the last.
    pub fn part(&self, pages: Range<usize>) -> Self {
        let (start, end) = (self.pages[pages.start].at, self.pages[pages.end - 1].at + BLOCK_BYTES);
        let pages =
            self.pages[pages].iter().map(|page| PackedPage { at: page.at - start, ..*page });
        Self { input: &self.input[start..end], pages: pages.collect() }
    }

    pub fn item_count(&self) -> usize {
        self.pages.iter().map(|page| page.item_count).sum()
    }

    /// The sum of the items' lengths.
    pub fn item_bytes(&self) -> usize {
        self.pages.iter().map(|page| page.bounds.items().len() + page.stale_bytes).sum()
    }
}

impl<'a> PackedPage<'a> {
    fn recognize(at: usize, bytes: &'a [u8; BLOCK_BYTES]) -> Option<Self> {
        let bounds = Bounds::parse(bytes.first_chunk()?)?;
        let page = Self { at, bytes, bounds, item_count: 0, stale_count: 0, stale_bytes: 0 };
        // Items mostly lie in the reverse order of their pointers.
        let (mut item_count, mut end, mut is_in_order) = (0, bounds.items().end, true);
        for item in page.item_ranges() {
            is_in_order &= item.end == end;
            (item_count, end) = (item_count + 1, item.start);
        }
        let is_tiled = if is_in_order { end == bounds.items().start } else { page.is_tiled() };
        let length = page.item_ranges().next().filter(|_| is_tiled)?.len();
        let mut stale_count = 0;
        if length * item_count == bounds.items().len() {
            let is_used = |item: &&[u8]| item.iter().any(|byte| *byte != 0);
            stale_count = bytes[bounds.free()].rchunks_exact(length).take_while(is_used).count();
        }
        let (item_count, stale_bytes) = (item_count + stale_count, stale_count * length);
        Some(Self { item_count, stale_count, stale_bytes, ..page })
    }

    /// If the lengths add up, and items lead from one to the next all through, each is in that row.
    fn is_tiled(&self) -> bool {
        const UNIT_BYTES: usize = 8;
        let (space, mut total) = (self.bounds.items(), 0);
        let mut length_at = [0u16; BLOCK_BYTES / UNIT_BYTES];
        for item in self.item_ranges() {
            if item.end > space.end || !item.start.is_multiple_of(UNIT_BYTES) {
                return false;
            }
            length_at[item.start / UNIT_BYTES] = item.len() as u16;
            total += item.len();
        }
        let mut at = space.start;
        while at < space.end && length_at[at / UNIT_BYTES] > 0 {
            at += usize::from(length_at[at / UNIT_BYTES]);
        }
        space.start.is_multiple_of(UNIT_BYTES) && at == space.end && total == space.len()
    }

    pub fn pointers(&self) -> impl Iterator<Item = LinePointer> + use<'a> {
        let (pointers, _) = self.bytes[self.bounds.pointers()].as_chunks();
        pointers.iter().map(|bytes| LinePointer(u32::from_le_bytes(*bytes)))
    }

    fn item_ranges(&self) -> impl Iterator<Item = Range<usize>> + use<'a> {
        self.pointers().filter(|pointer| pointer.item_bytes() > 0).map(LinePointer::item)
    }

    /// In the order of their pointers, which in an index is that of their keys. Then the stale ones.
    pub fn items(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let bytes = self.bytes;
        let stale = &bytes[self.free().end..self.bounds.items().start];
        let length = stale.len().checked_div(self.stale_count).unwrap_or(1);
        self.item_ranges().map(|item| &bytes[item]).chain(stale.rchunks_exact(length))
    }

    /// The free space before the stale items.
    pub fn free(&self) -> Range<usize> {
        self.bounds.free().start..self.bounds.free().end - self.stale_bytes
    }
}
