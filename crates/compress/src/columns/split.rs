//! Taking a page apart. Every byte goes into a buffer, or follows from those that do.

use postgres::BLOCK_BYTES;
use postgres::internal::{PostingList, TupleKind, TupleShape, short_varlena_bytes};
use postgres::page::LinePointer;

use super::free_space;
use super::layout::{Field, VARLENA};
use super::rows::{Chosen, OpenRow, OpenRows, RowBench, RowCursor, kind};
use super::table::{Part, Parts, RowStamp, SplitTable, mark, swap_halves};
use crate::found_pages::PackedPage;
use crate::planes::WORD_BYTES;
use crate::values::{CHUNK_BYTES, copy, word_at};

/// For each number of bytes, a mask of as many.
const LOW_BYTES: [u64; WORD_BYTES] = [
    0,
    0xFF,
    0xFFFF,
    0xFF_FFFF,
    0xFFFF_FFFF,
    0xFF_FFFF_FFFF,
    0xFFFF_FFFF_FFFF,
    0xFF_FFFF_FFFF_FFFF,
];

/// With stale bytes after it, so that a chunk can be read anywhere in it.
type PageCopy = [u8; BLOCK_BYTES + CHUNK_BYTES];

/// Gives nothing for a page that cannot be taken apart.
pub fn kind_of(page: &PackedPage<'_>) -> Option<TupleKind> {
    match page.bounds.special().len() {
        0 => Some(TupleKind::Heap),
        8 | 16 => Some(TupleKind::Index),
        _ => None,
    }
}

/// The item of `pointer`, if its header is sound.
#[inline(always)]
pub fn shape_of(kind: TupleKind, page: &[u8], pointer: LinePointer) -> Option<TupleShape> {
    let shape = TupleShape::parse(kind, &page[pointer.item().start..]);
    shape.filter(|shape| shape.data() <= length_of(pointer))
}

#[inline(always)]
pub fn length_of(pointer: LinePointer) -> usize {
    (pointer.0 >> LinePointer::LENGTH_SHIFT) as usize
}

/// The posting list that ends this index tuple exactly, if there is one.
#[inline(always)]
pub fn posting_of(row: &[u8], shape: TupleShape, length: usize) -> Option<PostingList> {
    PostingList::parse(word_at(row, 0)).filter(|list| {
        let end = list.offset + list.count * PostingList::TID_BYTES;
        list.count > 0
            && list.offset >= shape.data()
            && list.offset.is_multiple_of(WORD_BYTES)
            && end.next_multiple_of(WORD_BYTES) == length
            && padding_at(row, end) == 0
    })
}

/// What lies between `at` and the next whole word.
#[inline(always)]
pub fn padding_at(row: &[u8], at: usize) -> u64 {
    word_at(row, at) & LOW_BYTES[at.wrapping_neg() % WORD_BYTES]
}

impl SplitTable {
    /// Whether it could. `gap` bytes lie between the page and the last.
    pub fn split(&mut self, page: &PackedPage<'_>, gap: usize, bench: &mut RowBench) -> bool {
        let is_open = kind_of(page) == Some(self.kind)
            && match self.kind {
                TupleKind::Heap => bench.open::<true>(page),
                TupleKind::Index => bench.open::<false>(page),
            };
        if !is_open {
            return false;
        }
        let RowBench { bytes, rows, .. } = bench;
        let copy: &PageCopy = bytes.first_chunk().expect("it was just copied");
        self.parts.push(Part::Gap, gap as u64);
        self.parts.push(Part::Lsn, word_at(copy, 0).rotate_left(32));
        for (part, at) in Part::PAGE_HEADER {
            self.parts.push(part, word_at(copy, at));
        }
        for (part, at) in Part::SPECIAL.into_iter().zip(page.bounds.special().step_by(4)) {
            self.parts.push(part, word_at(copy, at));
        }
        let longest = page.pointers().map(length_of).max().unwrap_or(0);
        self.parts.push(Part::Stride, longest.div_ceil(CHUNK_BYTES) as u64);
        self.split_fields(copy, rows);
        self.stamp = self.stamp.on_next_block();
        match self.kind {
            TupleKind::Heap => self.split_items::<true>(page, copy, rows),
            TupleKind::Index => self.split_items::<false>(page, copy, rows),
        }
        free_space::split(page.bytes, page.bounds, &mut self.parts);
        true
    }

    fn split_fields(&mut self, page: &PageCopy, rows: &mut OpenRows) {
        let mut misfits = Vec::new();
        for (index, (field, buffer)) in self.fields.iter_mut().enumerate() {
            let (chosen, cursors) = rows.choose(page, index, field.attribute.into());
            let (field, count) = (*field, chosen.len(cursors));
            match field.width {
                _ if count == 0 => {}
                VARLENA => buffer.push_with(BLOCK_BYTES, |room| {
                    split_texts(field, page, (chosen, cursors), room, &mut misfits)
                }),
                width => buffer.push_with(count * usize::from(width), |room| {
                    split_numbers(field, page, (chosen, cursors), room, &mut misfits)
                }),
            }
            for number in misfits.drain(..) {
                (rows.rows[number].stop, rows.has_stops) = (index, true);
            }
        }
    }

    /// All that the fields have left.
    fn split_items<const IS_HEAP: bool>(
        &mut self,
        page: &PackedPage<'_>,
        copy: &PageCopy,
        rows: &OpenRows,
    ) {
        let (mut ranks, mut end, mut next_rank) = (None, page.bounds.items().end, 0);
        let mut rows = rows.rows.iter().zip(&rows.cursors);
        for (index, pointer) in page.pointers().enumerate() {
            let (mut marks, item) = (u64::from(pointer.0 >> 15) & mark::STATE, pointer.item());
            let Some((row, cursor)) = (!item.is_empty()).then(|| rows.next()).flatten() else {
                self.parts.push(Part::Redirect, item.start as u64);
                self.parts.push(Part::Mark, marks);
                continue;
            };
            if item.end != end {
                let ranks = ranks.get_or_insert_with(|| ranks_of(page));
                let (rank, count) = (usize::from(ranks.0[item.start / WORD_BYTES]), ranks.1);
                let step = if rank < next_rank { rank + count } else { rank } - next_rank;
                self.parts.push(Part::Rank, step as u64);
                (marks, next_rank) = (marks | mark::IS_MOVED, rank);
            }
            (end, next_rank) = (item.start, next_rank + 1);
            marks |=
                self.split_header::<IS_HEAP>(copy, row, *cursor, length_of(pointer), index + 1);
            marks |= self.split_end::<IS_HEAP>(copy, row, *cursor);
            self.parts.push(Part::Mark, marks);
        }
    }

    /// Returns its marks.
    #[inline(always)]
    fn split_header<const IS_HEAP: bool>(
        &mut self,
        page: &PageCopy,
        row: &OpenRow,
        cursor: RowCursor,
        length: usize,
        line: usize,
    ) -> u64 {
        let (parts, first, mut marks) = (&mut self.parts, word_in(page, row.start), mark::HAS_ITEM);
        if IS_HEAP {
            let third = word_in(page, row.start + 16);
            let stamp = RowStamp(
                first,
                word_in(page, row.start + 8),
                third.wrapping_sub(line as u64) as u16,
            );
            if stamp != self.stamp {
                parts.push(Part::Xmin, stamp.0);
                parts.push(Part::Xmax, stamp.0 >> 32);
                parts.push(Part::Cid, stamp.1);
                parts.push(Part::Block, swap_halves(stamp.1 >> 32));
                parts.push(Part::Line, stamp.2.into());
                (self.stamp, marks) = (stamp, marks | mark::HAS_NEW_STAMP);
            }
            parts.push(Part::Info, third >> 16);
        } else {
            let (mut tid, end) = (first, cursor.end as usize);
            if end != row.start + length {
                let list = PostingList::parse(first).expect("that is why its values end early");
                split_posting(&page[row.start..], list, parts);
                (tid, marks) = (word_in(page, end), marks | mark::HAS_POSTING);
            }
            parts.push(Part::IndexInfo, first >> 48 ^ length as u64);
            parts.push(Part::Block, swap_halves(tid));
            parts.push(Part::Line, tid >> 32);
        }
        let mut at = kind::<IS_HEAP>().header_bytes();
        while at < row.shape.data() {
            parts.push(Part::Bitmap, word_in(page, row.start + at));
            at += WORD_BYTES;
        }
        marks
    }

    /// What follows its last value. Returns its marks.
    #[inline(always)]
    fn split_end<const IS_HEAP: bool>(
        &mut self,
        page: &PageCopy,
        row: &OpenRow,
        cursor: RowCursor,
    ) -> u64 {
        let (mut at, end, mut marks) = (cursor.at as usize, cursor.end as usize, 0);
        if row.stop != OpenRows::NO_STOP || end != at && end != at.next_multiple_of(WORD_BYTES) {
            self.parts.push(Part::Stop, row.stop.min(self.fields.len()) as u64);
            self.parts.push(Part::LeftoverLength, (end - at) as u64);
            self.parts.of(Part::Leftover).push_from(page, at, end - at);
            (at, marks) = (end, mark::IS_MISFIT);
        }
        // The same mark for every row of an index is cheapest.
        if end != at || !IS_HEAP && end.is_multiple_of(WORD_BYTES) {
            marks |= mark::IS_ROUNDED;
        }
        let padding = padding_at(
            &page[at % BLOCK_BYTES / WORD_BYTES * WORD_BYTES..][..2 * WORD_BYTES],
            at % WORD_BYTES,
        );
        if padding != 0 {
            self.parts.push(Part::Padding, padding);
            marks |= mark::HAS_PADDING;
        }
        marks
    }
}

impl RowBench {
    /// Whether the header of each item is sound.
    fn open<const IS_HEAP: bool>(&mut self, page: &PackedPage<'_>) -> bool {
        self.make_room(size_of::<PageCopy>());
        self.bytes[..BLOCK_BYTES].copy_from_slice(page.bytes);
        self.rows.clear();
        for pointer in page.pointers().filter(|pointer| length_of(*pointer) > 0) {
            let Some(shape) = shape_of(kind::<IS_HEAP>(), &self.bytes, pointer) else {
                return false;
            };
            let (start, length) = (pointer.item().start, length_of(pointer));
            let posting =
                if IS_HEAP { None } else { posting_of(&self.bytes[start..], shape, length) };
            let end = start + posting.map_or(length, |list| list.offset);
            self.rows.push(OpenRow { start, shape, stop: OpenRows::NO_STOP }, end);
        }
        true
    }
}

/// The remainder spares the check of the bounds. It changes only the page's very end, where nothing fits.
#[inline(always)]
fn word_in(page: &PageCopy, at: usize) -> u64 {
    u64::from_le_bytes(*page[at % BLOCK_BYTES..].first_chunk().expect("the copy is longer"))
}

/// As [`Field::locate`] has it. Returns how much of `room` it has filled.
#[inline(never)]
fn split_numbers(
    field: Field,
    page: &PageCopy,
    (chosen, cursors): (Chosen<'_>, &mut [RowCursor]),
    room: &mut [u8],
    misfits: &mut Vec<usize>,
) -> usize {
    let (width, mut filled) = (usize::from(field.width), 0);
    chosen.for_each(
        cursors,
        #[inline(always)]
        |number, cursor| {
            let (at, start) = (cursor.at as usize, field.align(cursor.at as usize));
            let has_zeros = word_in(page, at) & LOW_BYTES[(start - at) % WORD_BYTES] == 0;
            match room.get_mut(filled..filled + WORD_BYTES) {
                Some(place) if has_zeros && start + width <= cursor.end as usize => {
                    place.copy_from_slice(&word_in(page, start).to_le_bytes());
                    (cursor.at, filled) = ((start + width) as u32, filled + width);
                }
                _ => note_misfit(misfits, number),
            }
        },
    );
    filled
}

#[inline(never)]
fn split_texts(
    field: Field,
    page: &PageCopy,
    (chosen, cursors): (Chosen<'_>, &mut [RowCursor]),
    room: &mut [u8],
    misfits: &mut Vec<usize>,
) -> usize {
    let mut filled = 0;
    chosen.for_each(
        cursors,
        #[inline(always)]
        |number, cursor| {
            let (at, end) = (cursor.at as usize, cursor.end as usize);
            let short =
                short_varlena_bytes(page[at % BLOCK_BYTES]).filter(|bytes| at + bytes <= end);
            let found =
                short.map(|bytes| (at, bytes)).or_else(|| locate_slowly(field, page, at, end));
            match found.filter(|(start, bytes)| {
                copy(page, start % BLOCK_BYTES, room, filled, *bytes).is_ok()
            }) {
                Some((start, bytes)) => {
                    (cursor.at, filled) = ((start + bytes) as u32, filled + bytes)
                }
                None => note_misfit(misfits, number),
            }
        },
    );
    filled
}

#[inline(never)]
fn locate_slowly(field: Field, page: &PageCopy, at: usize, end: usize) -> Option<(usize, usize)> {
    field.locate(page, at, end)
}

#[cold]
fn note_misfit(misfits: &mut Vec<usize>, number: usize) {
    misfits.push(number);
}

/// By each item's offset in words, how many lie above it; and how many there are.
#[inline(never)]
fn ranks_of(page: &PackedPage<'_>) -> (Box<[u16; BLOCK_BYTES / WORD_BYTES]>, usize) {
    let (mut ranks, mut count) = (Box::new([0; BLOCK_BYTES / WORD_BYTES]), 0);
    for pointer in page.pointers().filter(|pointer| length_of(*pointer) > 0) {
        ranks[pointer.item().start / WORD_BYTES] = 1;
    }
    for rank in ranks.iter_mut().rev() {
        (*rank, count) = (count, count + *rank);
    }
    (ranks, count.into())
}

/// All but its first row, which stands where a plain tuple's does.
fn split_posting(row: &[u8], list: PostingList, parts: &mut Parts) {
    parts.push(Part::PostingCount, list.count as u64);
    let tid = |index: usize| word_at(row, list.offset + index * PostingList::TID_BYTES);
    let mut before = tid(0);
    for tid in (1..list.count).map(tid) {
        let step = swap_halves(tid).wrapping_sub(swap_halves(before));
        parts.push(Part::BlockStep, step);
        parts.push(
            Part::LineStep,
            (tid >> 32).wrapping_sub(if step == 0 { before >> 32 } else { 0 }),
        );
        before = tid;
    }
}
