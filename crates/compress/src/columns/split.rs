//! Taking a page apart. Every byte goes into a buffer, or follows from those that do.

use postgres::BLOCK_BYTES;
use postgres::internal::{PostingList, TupleKind, TupleShape};
use postgres::page::LinePointer;

use super::free_space;
use super::layout::VARLENA;
use super::table::{Part, Parts, RowStamp, SplitTable, mark, swap_halves};
use crate::found_pages::PackedPage;
use crate::values::word_at;

const WORD_BYTES: usize = 8;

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
    shape.filter(|shape| shape.data <= length_of(pointer))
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
            && list.offset >= shape.data
            && list.offset.is_multiple_of(WORD_BYTES)
            && end.next_multiple_of(WORD_BYTES) == length
            && padding_at(row, end) == 0
    })
}

/// What lies between `at` and the next whole word.
#[inline(always)]
pub fn padding_at(row: &[u8], at: usize) -> u64 {
    word_at(row, at) & !(u64::MAX << (8 * (at.wrapping_neg() % WORD_BYTES)))
}

impl SplitTable {
    /// Whether it could. `input` starts with the page, and `gap` bytes lie between that and the last.
    pub fn split(&mut self, page: &PackedPage<'_>, input: &[u8], gap: usize) -> bool {
        let is_sound =
            |it: LinePointer| length_of(it) == 0 || shape_of(self.kind, input, it).is_some();
        if kind_of(page) != Some(self.kind) || !page.pointers().all(is_sound) {
            return false;
        }
        self.parts.push(Part::Gap, gap as u64);
        self.parts.push(Part::Lsn, word_at(input, 0).rotate_left(32));
        for (part, at) in Part::PAGE_HEADER {
            self.parts.push(part, word_at(input, at));
        }
        for (part, at) in Part::SPECIAL.into_iter().zip(page.bounds.special().step_by(4)) {
            self.parts.push(part, word_at(input, at));
        }
        self.stamp = self.stamp.on_next_block();
        match self.kind {
            TupleKind::Heap => self.split_items::<true>(page, input),
            TupleKind::Index => self.split_items::<false>(page, input),
        }
        free_space::split(page.bytes, page.bounds, &mut self.parts);
        true
    }

    fn split_items<const IS_HEAP: bool>(&mut self, page: &PackedPage<'_>, input: &[u8]) {
        let (mut ranks, mut end, mut next_rank) = (None, page.bounds.items().end, 0);
        for (index, pointer) in page.pointers().enumerate() {
            let (mut marks, item) = (u64::from(pointer.0 >> 15) & mark::STATE, pointer.item());
            if item.is_empty() {
                self.parts.push(Part::Redirect, item.start as u64);
                self.parts.push(Part::Mark, marks);
                continue;
            }
            if item.end != end {
                let ranks = ranks.get_or_insert_with(|| ranks_of(page));
                let (rank, count) = (usize::from(ranks.0[item.start / WORD_BYTES]), ranks.1);
                let step = if rank < next_rank { rank + count } else { rank } - next_rank;
                self.parts.push(Part::Rank, step as u64);
                (marks, next_rank) = (marks | mark::IS_MOVED, rank);
            }
            (end, next_rank) = (item.start, next_rank + 1);
            marks |= self.split_row::<IS_HEAP>(&input[item.start..], length_of(pointer), index + 1);
            self.parts.push(Part::Mark, marks);
        }
    }

    /// `row` goes on after the item. Returns its marks.
    #[inline(always)]
    fn split_row<const IS_HEAP: bool>(&mut self, row: &[u8], length: usize, line: usize) -> u64 {
        let kind = if IS_HEAP { TupleKind::Heap } else { TupleKind::Index };
        let shape = TupleShape::parse(kind, row).expect("the page was checked");
        let posting = if IS_HEAP { None } else { posting_of(row, shape, length) };
        let (parts, first, mut marks) = (&mut self.parts, word_at(row, 0), mark::HAS_ITEM);
        if IS_HEAP {
            let third = word_at(row, 16);
            let stamp = RowStamp(first, word_at(row, 8), third.wrapping_sub(line as u64) as u16);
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
            parts.push(Part::IndexInfo, first >> 48 ^ length as u64);
            let tid = posting.map_or(first, |list| word_at(row, list.offset));
            parts.push(Part::Block, swap_halves(tid));
            parts.push(Part::Line, tid >> 32);
        }
        for at in (kind.header_bytes()..shape.data).step_by(WORD_BYTES) {
            parts.push(Part::Bitmap, word_at(row, at));
        }
        let end = posting.map_or(length, |list| list.offset);
        let (mut at, stop) = match shape.bitmap.is_none() && shape.attributes >= self.attributes {
            true => self.split_fields(row, shape.data, end, |_| true),
            false => self.split_fields(row, shape.data, end, |it| shape.has(row, it)),
        };
        let parts = &mut self.parts;
        if stop.is_some() || end != at && end != at.next_multiple_of(WORD_BYTES) {
            parts.push(Part::Stop, stop.unwrap_or(self.fields.len()) as u64);
            parts.push(Part::LeftoverLength, (end - at) as u64);
            parts.of(Part::Leftover).push_from(row, at, end - at);
            (at, marks) = (end, marks | mark::IS_MISFIT);
        }
        // The same mark for every row of an index is cheapest.
        if end != at || !IS_HEAP && end.is_multiple_of(WORD_BYTES) {
            marks |= mark::IS_ROUNDED;
        }
        let padding = padding_at(row, at);
        if padding != 0 {
            parts.push(Part::Padding, padding);
            marks |= mark::HAS_PADDING;
        }
        if let Some(list) = posting {
            split_posting(row, list, parts);
            marks |= mark::HAS_POSTING;
        }
        marks
    }

    /// Returns how far it came, and the field that did not fit, if any.
    #[inline(always)]
    fn split_fields(
        &mut self,
        row: &[u8],
        mut at: usize,
        end: usize,
        has: impl Fn(usize) -> bool,
    ) -> (usize, Option<usize>) {
        for (index, (field, buffer)) in self.fields.iter_mut().enumerate() {
            if !has(field.attribute.into()) {
                continue;
            }
            let Some((start, bytes)) = field.locate(row, at, end) else { return (at, Some(index)) };
            match field.width {
                VARLENA => buffer.push_from(row, start, bytes),
                _ => buffer.push_word(word_at(row, start), bytes),
            }
            at = start + bytes;
        }
        (at, None)
    }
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
