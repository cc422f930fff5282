//! Putting a page together again, from buffers that may hold anything.
//!
//! A row's length is known only once it is whole, and its place follows from the lengths. So the
//! rows are first built on a bench, far enough apart that writing a whole chunk spoils no neighbour.

use postgres::BLOCK_BYTES;
use postgres::internal::{
    PostingList, TupleKind, TupleShape, is_short_varlena, short_varlena_bytes, varlena_bytes,
};
use postgres::page::{Bounds, HEADER_BYTES, LinePointer};

use super::free_space;
use super::layout::{Field, VARLENA};
use super::rows::{Chosen, OpenRow, OpenRows, PendingRow, RowBench, RowCursor, kind};
use super::table::{Part, Parts, RowStamp, SplitTable, mark, swap_halves};
use crate::error::Malformed;
use crate::planes::WORD_BYTES;
use crate::values::{CHUNK_BYTES, copy, word_at};

/// More than the items of any page need.
const BENCH_BYTES_MAX: usize = 4 << 20;

/// Writes nothing beyond the bench. Such a row is too long, and is refused at its end.
#[inline(always)]
fn put(bench: &mut [u8], at: usize, word: u64) {
    if let Some(place) = bench.get_mut(at..at + WORD_BYTES) {
        place.copy_from_slice(&word.to_le_bytes());
    }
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
        match self.kind {
            TupleKind::Heap => self.join_items::<true>(bench, &mut page[bounds.pointers()])?,
            TupleKind::Index => self.join_items::<false>(bench, &mut page[bounds.pointers()])?,
        }
        bench.place(bounds, page)?;
        free_space::join(page, bounds, &mut self.parts)
    }

    /// Writes those of the `pointers` that have no item.
    fn join_items<const IS_HEAP: bool>(
        &mut self,
        bench: &mut RowBench,
        pointers: &mut [u8],
    ) -> Result<(), Malformed> {
        let longest = (self.parts.take_count(Part::Stride) * CHUNK_BYTES).min(BLOCK_BYTES);
        let mut start = 0;
        bench.rows.clear();
        bench.pending.clear();
        for (index, place) in pointers.as_chunks_mut().0.iter_mut().enumerate() {
            let marks = self.parts.take(Part::Mark);
            let pointer = LinePointer(((marks & mark::STATE) as u32) << 15);
            if marks & mark::HAS_ITEM == 0 {
                *place = (pointer.0 | self.parts.take(Part::Redirect) as u32).to_le_bytes();
                continue;
            }
            let next = start + longest + CHUNK_BYTES;
            if next > BENCH_BYTES_MAX {
                return Err(Malformed);
            }
            bench.make_room(next);
            let shape =
                self.join_header::<IS_HEAP>(&mut bench.bytes[start..next], marks, index + 1)?;
            let stop = if marks & mark::IS_MISFIT != 0 {
                self.parts.take_count(Part::Stop)
            } else {
                OpenRows::NO_STOP
            };
            let rank_step =
                if marks & mark::IS_MOVED != 0 { self.parts.take(Part::Rank) as u16 } else { 0 };
            bench.rows.push(OpenRow { start, shape, stop }, start + longest);
            bench.pending.push(PendingRow {
                pointer,
                index: index as u16,
                marks: marks as u8,
                rank_step,
            });
            start = next;
        }
        let RowBench { bytes, rows, pending, .. } = bench;
        for (index, (field, buffer)) in self.fields.iter_mut().enumerate() {
            let chosen = rows.choose(bytes, index, field.attribute.into());
            buffer.take_with(|values| match field.width {
                VARLENA => join_texts(*field, values, chosen, bytes),
                _ => join_numbers(*field, values, chosen, bytes),
            });
        }
        for ((row, cursor), pending) in rows.rows.iter().zip(&rows.cursors).zip(pending) {
            let room = &mut bytes[row.start..cursor.end as usize + CHUNK_BYTES];
            let at = (cursor.at as usize).wrapping_sub(row.start);
            let length = self.join_end::<IS_HEAP>(room, at, pending.marks.into())?;
            pending.pointer.0 |= (length as u32) << LinePointer::LENGTH_SHIFT;
        }
        Ok(())
    }

    #[inline(always)]
    fn join_header<const IS_HEAP: bool>(
        &mut self,
        row: &mut [u8],
        marks: u64,
        line: usize,
    ) -> Result<TupleShape, Malformed> {
        let parts = &mut self.parts;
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
            put(row, 0, parts.take(Part::IndexInfo) << 48 | take_tid(parts));
        }
        let shape = TupleShape::parse(kind::<IS_HEAP>(), row).ok_or(Malformed)?;
        let mut at = kind::<IS_HEAP>().header_bytes();
        while at < shape.data() {
            put(row, at, parts.take(Part::Bitmap));
            at += WORD_BYTES;
        }
        Ok(shape)
    }

    /// Its values end at `at`. Returns its length.
    #[inline(always)]
    fn join_end<const IS_HEAP: bool>(
        &mut self,
        row: &mut [u8],
        mut at: usize,
        marks: u64,
    ) -> Result<usize, Malformed> {
        let (parts, longest) = (&mut self.parts, row.len() - CHUNK_BYTES);
        if at > longest {
            return Err(Malformed);
        }
        if marks & mark::IS_MISFIT != 0 {
            let bytes = parts.take_count(Part::LeftoverLength);
            parts.of(Part::Leftover).take_into(row, at, bytes)?;
            at += bytes;
        }
        put(row, at, if marks & mark::HAS_PADDING != 0 { parts.take(Part::Padding) } else { 0 });
        if marks & mark::IS_ROUNDED != 0 {
            at = at.next_multiple_of(WORD_BYTES);
        }
        if !IS_HEAP {
            let mut header = word_at(row, 0);
            if marks & mark::HAS_POSTING != 0 {
                let list = PostingList { offset: at, count: parts.take_count(Part::PostingCount) };
                (at, header) =
                    (join_posting(row, list, header, parts)?, header >> 48 << 48 | list.to_tid());
            }
            put(row, 0, header ^ (at as u64) << 48);
        }
        (at <= longest).then_some(at).ok_or(Malformed)
    }
}

#[inline(always)]
fn take_tid(parts: &mut Parts) -> u64 {
    swap_halves(parts.take(Part::Block)) | parts.take(Part::Line) << 32
}

/// Returns how much of `values` it has used, or would have.
#[inline(never)]
fn join_numbers(
    field: Field,
    values: &[u8],
    (chosen, cursors): (Chosen<'_>, &mut [RowCursor]),
    bench: &mut [u8],
) -> usize {
    let (width, mut used) = (usize::from(field.width), 0);
    chosen.for_each(
        cursors,
        #[inline(always)]
        |_, cursor| {
            let (at, start) = (cursor.at as usize, field.align(cursor.at as usize));
            if let Some((room, value)) =
                bench.get_mut(at..at + 2 * WORD_BYTES).zip(values.get(used..used + WORD_BYTES))
            {
                room[..WORD_BYTES].fill(0);
                room[(start - at) % WORD_BYTES..][..WORD_BYTES].copy_from_slice(value);
            }
            (cursor.at, used) = ((start + width) as u32, used + width);
        },
    );
    used
}

/// The same. A value that makes no sense leaves its row too long.
#[inline(never)]
fn join_texts(
    field: Field,
    values: &[u8],
    (chosen, cursors): (Chosen<'_>, &mut [RowCursor]),
    bench: &mut [u8],
) -> usize {
    let mut used = 0;
    chosen.for_each(
        cursors,
        #[inline(always)]
        |_, cursor| {
            let at = cursor.at as usize;
            let short = values.get(used).and_then(|first| short_varlena_bytes(*first));
            let found = short
                .map(|bytes| (at, bytes))
                .or_else(|| align_long(field, word_at(values, used) as u32, bench, at));
            match found.filter(|(start, bytes)| copy(values, used, bench, *start, *bytes).is_ok()) {
                Some((start, bytes)) => (cursor.at, used) = ((start + bytes) as u32, used + bytes),
                None => cursor.at = cursor.end + 1,
            }
        },
    );
    used
}

/// The start and the length of the value with this `header`.
#[inline(never)]
fn align_long(field: Field, header: u32, bench: &mut [u8], at: usize) -> Option<(usize, usize)> {
    put(bench, at, 0);
    Some((
        if is_short_varlena(header as u8) { at } else { field.align(at) },
        varlena_bytes(header)?,
    ))
}

/// Returns the length of the tuple.
fn join_posting(
    row: &mut [u8],
    list: PostingList,
    first: u64,
    parts: &mut Parts,
) -> Result<usize, Malformed> {
    let end = list.offset + list.count * PostingList::TID_BYTES;
    if end > row.len() {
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
    /// Moves the rows to their places, which have to fill the page's space for items.
    fn place(&mut self, bounds: Bounds, page: &mut [u8; BLOCK_BYTES]) -> Result<(), Malformed> {
        let (count, mut rank, mut end) = (self.pending.len(), 0, bounds.items().end);
        self.order.clear();
        self.order.resize(count, u16::MAX);
        for (number, row) in self.pending.iter().enumerate() {
            rank += usize::from(row.rank_step);
            rank -= if rank >= count { count } else { 0 };
            *self.order.get_mut(rank).ok_or(Malformed)? = number as u16;
            rank += 1;
        }
        for number in self.order.iter().map(|it| usize::from(*it)) {
            let PendingRow { pointer, index, .. } = *self.pending.get(number).ok_or(Malformed)?;
            let (at, bytes) = (self.rows.rows[number].start, pointer.item_bytes());
            end = end.checked_sub(bytes).ok_or(Malformed)?;
            let (source, target) = (&self.bytes[at..at + bytes], &mut page[end..end + bytes]);
            match bytes {
                ..=16 => short::<8>(source, target),
                17..=32 => short::<16>(source, target),
                _ => target.copy_from_slice(source),
            }
            let place = HEADER_BYTES + usize::from(index) * LinePointer::BYTES;
            page[place..place + LinePointer::BYTES]
                .copy_from_slice(&(pointer.0 | end as u32).to_le_bytes());
        }
        (end == bounds.items().start).then_some(()).ok_or(Malformed)
    }
}
