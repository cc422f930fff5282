//! Putting a page together again, from buffers that may hold anything.
//!
//! A row's length is known only once it is whole, and its place follows from the lengths. So the
//! rows are first built one after another, in the order of their pointers.

use postgres::BLOCK_BYTES;
use postgres::internal::{PostingList, TupleKind, TupleShape, is_short_varlena};
use postgres::page::{Bounds, HEADER_BYTES, LinePointer};

use super::free_space;
use super::layout::VARLENA;
use super::table::{Part, Parts, RowStamp, SplitTable, mark, swap_halves};
use crate::error::Malformed;

const WORD_BYTES: usize = 8;
/// A row starts inside the first page's worth, and may be that long.
const BENCH_BYTES: usize = 2 * BLOCK_BYTES + 64;

type RowRoom = [u8; BLOCK_BYTES + 64];

/// Where the rows of one page are built.
pub struct RowBench {
    bytes: Box<[u8; BENCH_BYTES]>,
    rows: Vec<BuiltRow>,
    /// For each rank, an index into `rows`.
    order: Vec<u16>,
}

#[derive(Clone, Copy)]
struct BuiltRow {
    at: u16,
    /// The index of its pointer, which lacks the offset so far.
    index: u16,
    pointer: LinePointer,
    step: u16,
}

impl Default for RowBench {
    fn default() -> Self {
        Self { bytes: Box::new([0; BENCH_BYTES]), rows: Vec::new(), order: Vec::new() }
    }
}

/// An offset beyond a page wraps around, and the row is refused at its end.
#[inline(always)]
fn put(row: &mut RowRoom, at: usize, word: u64) {
    row[at % BLOCK_BYTES..][..WORD_BYTES].copy_from_slice(&word.to_le_bytes());
}

impl SplitTable {
    pub fn join(
        &mut self,
        bench: &mut RowBench,
        page: &mut [u8; BLOCK_BYTES],
    ) -> Result<(), Malformed> {
        page[..8].copy_from_slice(&self.parts.take(Part::Lsn).rotate_left(32).to_le_bytes());
        for (part, at) in Part::PAGE_HEADER {
            page[at..at + 4].copy_from_slice(&(self.parts.take(part) as u32).to_le_bytes());
        }
        let bounds = page.first_chunk().and_then(Bounds::parse).ok_or(Malformed)?;
        let (special, []) = page[bounds.special()].as_chunks_mut() else { return Err(Malformed) };
        if special.len() > Part::SPECIAL.len() {
            return Err(Malformed);
        }
        for (place, part) in special.iter_mut().zip(Part::SPECIAL) {
            *place = (self.parts.take(part) as u32).to_le_bytes();
        }
        self.stamp = self.stamp.on_next_block();
        let bytes = match self.kind {
            TupleKind::Heap => self.join_items::<true>(bench, bounds, page)?,
            TupleKind::Index => self.join_items::<false>(bench, bounds, page)?,
        };
        if bytes != bounds.items().len() {
            return Err(Malformed);
        }
        bench.place(bounds, page)?;
        free_space::join(page, bounds, &mut self.parts)
    }

    /// Returns the room that they take.
    fn join_items<const IS_HEAP: bool>(
        &mut self,
        bench: &mut RowBench,
        bounds: Bounds,
        page: &mut [u8; BLOCK_BYTES],
    ) -> Result<usize, Malformed> {
        bench.rows.clear();
        let mut at = 0;
        for (index, place) in page[bounds.pointers()].as_chunks_mut().0.iter_mut().enumerate() {
            let marks = self.parts.take(Part::Mark);
            let state = ((marks & mark::STATE) as u32) << 15;
            if marks & mark::HAS_ITEM == 0 {
                *place = (state | self.parts.take(Part::Redirect) as u32).to_le_bytes();
                continue;
            }
            let step =
                if marks & mark::IS_MOVED != 0 { self.parts.take(Part::Rank) as u16 } else { 0 };
            let room =
                bench.bytes.get_mut(at..).and_then(<[u8]>::first_chunk_mut).ok_or(Malformed)?;
            let length = self.join_row::<IS_HEAP>(room, marks, index + 1)?;
            let pointer = LinePointer(state | (length as u32) << LinePointer::LENGTH_SHIFT);
            bench.rows.push(BuiltRow { at: at as u16, index: index as u16, pointer, step });
            at += pointer.item_bytes();
        }
        Ok(at)
    }

    /// Returns its length.
    #[inline(always)]
    fn join_row<const IS_HEAP: bool>(
        &mut self,
        row: &mut RowRoom,
        marks: u64,
        line: usize,
    ) -> Result<usize, Malformed> {
        let kind = if IS_HEAP { TupleKind::Heap } else { TupleKind::Index };
        let parts = &mut self.parts;
        let take_tid =
            |parts: &mut Parts| swap_halves(parts.take(Part::Block)) | parts.take(Part::Line) << 32;
        let mut info = 0;
        if IS_HEAP {
            if marks & mark::HAS_NEW_STAMP != 0 {
                let (xids, tid) =
                    (parts.take(Part::Xmin) | parts.take(Part::Xmax) << 32, take_tid(parts));
                self.stamp = RowStamp(xids, parts.take(Part::Cid) | tid << 32, (tid >> 32) as u16);
            }
            put(row, 0, self.stamp.0);
            put(row, 8, self.stamp.1);
            put(
                row,
                16,
                u64::from(self.stamp.2.wrapping_add(line as u16)) | parts.take(Part::Info) << 16,
            );
        } else {
            info = parts.take(Part::IndexInfo) << 48;
            put(row, 0, info);
        }
        let shape = TupleShape::parse(kind, row).ok_or(Malformed)?;
        for at in (kind.header_bytes()..shape.data).step_by(WORD_BYTES) {
            put(row, at, parts.take(Part::Bitmap));
        }
        let is_misfit = marks & mark::IS_MISFIT != 0;
        let stop = if is_misfit { parts.take_count(Part::Stop) } else { usize::MAX };
        let mut at = match shape.bitmap.is_none() && shape.attributes >= self.attributes {
            true => self.join_fields(row, shape.data, stop, |_, _| true)?,
            false => self.join_fields(row, shape.data, stop, |row, it| shape.has(row, it))?,
        };
        let parts = &mut self.parts;
        if is_misfit {
            let bytes = parts.take_count(Part::LeftoverLength);
            parts.of(Part::Leftover).take_into(row, at, bytes)?;
            at += bytes;
        }
        if at >= BLOCK_BYTES {
            return Err(Malformed);
        }
        put(row, at, if marks & mark::HAS_PADDING != 0 { parts.take(Part::Padding) } else { 0 });
        if marks & mark::IS_ROUNDED != 0 {
            at = at.next_multiple_of(WORD_BYTES);
        }
        if !IS_HEAP {
            let mut tid = take_tid(parts);
            if marks & mark::HAS_POSTING != 0 {
                let list = PostingList { offset: at, count: parts.take_count(Part::PostingCount) };
                (at, tid) = (join_posting(row, list, tid, parts)?, list.to_tid());
            }
            put(row, 0, info ^ (at as u64) << 48 | tid);
        }
        Ok(at)
    }

    #[inline(always)]
    fn join_fields(
        &mut self,
        row: &mut RowRoom,
        mut at: usize,
        stop: usize,
        has: impl Fn(&RowRoom, usize) -> bool,
    ) -> Result<usize, Malformed> {
        let stop = stop.min(self.fields.len());
        for (field, buffer) in &mut self.fields[..stop] {
            if !has(row, field.attribute.into()) {
                continue;
            }
            if field.width != VARLENA {
                put(row, at, 0);
                at = field.align(at);
                put(row, at, buffer.take_word(field.width.into()));
                at += usize::from(field.width);
                continue;
            }
            let (first, bytes) = buffer.peek_varlena()?;
            if !is_short_varlena(first) {
                put(row, at, 0);
                at = field.align(at);
            }
            buffer.take_into(row, at, bytes)?;
            at += bytes;
        }
        Ok(at)
    }
}

/// Returns the length of the tuple.
fn join_posting(
    row: &mut RowRoom,
    list: PostingList,
    first: u64,
    parts: &mut Parts,
) -> Result<usize, Malformed> {
    let end = list.offset + list.count * PostingList::TID_BYTES;
    if end >= BLOCK_BYTES {
        return Err(Malformed);
    }
    let (mut block, mut line) = (swap_halves(first), first >> 32);
    put(row, list.offset, first);
    for at in (list.offset..end).step_by(PostingList::TID_BYTES).skip(1) {
        let step = parts.take(Part::BlockStep);
        (block, line) =
            (block + step, parts.take(Part::LineStep) + if step == 0 { line } else { 0 });
        put(row, at, swap_halves(block) | line << 32);
    }
    put(row, end, 0);
    Ok(end.next_multiple_of(WORD_BYTES))
}

/// Copies from `N` to twice as many bytes, without a call.
#[inline(always)]
fn short<const N: usize>(source: &[u8], target: &mut [u8]) {
    if let Some((first, last)) = source.first_chunk::<N>().zip(source.last_chunk::<N>()) {
        target.first_chunk_mut().into_iter().for_each(|it| *it = *first);
        target.last_chunk_mut().into_iter().for_each(|it| *it = *last);
    }
}

impl RowBench {
    /// Moves the rows, which are known to fill the page's space for items, to their places.
    fn place(&mut self, bounds: Bounds, page: &mut [u8; BLOCK_BYTES]) -> Result<(), Malformed> {
        let (count, mut rank, mut end) = (self.rows.len(), 0, bounds.items().end);
        self.order.clear();
        self.order.resize(count, u16::MAX);
        for (index, row) in self.rows.iter().enumerate() {
            rank += usize::from(row.step);
            rank -= if rank >= count { count } else { 0 };
            *self.order.get_mut(rank).ok_or(Malformed)? = index as u16;
            rank += 1;
        }
        for index in &self.order {
            let row = self.rows.get(usize::from(*index)).ok_or(Malformed)?;
            let (at, bytes) = (usize::from(row.at), row.pointer.item_bytes());
            end -= bytes;
            match bytes {
                ..=16 => short::<8>(&self.bytes[at..at + bytes], &mut page[end..end + bytes]),
                17..=32 => short::<16>(&self.bytes[at..at + bytes], &mut page[end..end + bytes]),
                _ => page[end..end + bytes].copy_from_slice(&self.bytes[at..at + bytes]),
            }
            let place = HEADER_BYTES + usize::from(row.index) * LinePointer::BYTES;
            page[place..place + LinePointer::BYTES]
                .copy_from_slice(&(row.pointer.0 | end as u32).to_le_bytes());
        }
        Ok(())
    }
}
