//! The tuples of a `MULTI_INSERT` record, which is what `COPY` writes, as a heap page.
//!
//! In the record each has its length, `t_infomask2`, `t_infomask`, `t_hoff`, and all that follows those
//! in a tuple. A byte of any value before it keeps that at an even offset.

use postgres::BLOCK_BYTES;
use postgres::page::{HEADER_BYTES, LinePointer};

use crate::values::word_at;

/// `RM_HEAP2_ID` and `XLOG_HEAP2_MULTI_INSERT`, with any flags.
const OPERATION: u16 = 9 << 8 | 0x50;
const OPERATION_MASK: u16 = 0xFF70;
const LENGTH_BYTES: usize = 2;
/// From `t_infomask2` to `t_hoff`.
const KEPT_BYTES: usize = 5;
/// What a tuple has before that: its transaction ids and `t_ctid`.
const STAMP_BYTES: usize = 18;

pub fn is_multi_insert(operation: u16) -> bool {
    operation & OPERATION_MASK == OPERATION
}

/// What each tuple has from `t_infomask2` on, and the padding before it.
fn each(data: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut rest = data;
    std::iter::from_fn(move || {
        let padding = rest.split_off(..(data.len() - rest.len()) % 2)?;
        let length = u16::from_le_bytes(*rest.split_off(..LENGTH_BYTES)?.first_chunk()?);
        Some((rest.split_off(..KEPT_BYTES + usize::from(length))?, padding))
    })
}

/// Whether `data` is nothing but tuples, which fit into a page.
pub fn make_a_page(data: &[u8]) -> bool {
    let (bytes, room) = each(data).fold((0, HEADER_BYTES), |(bytes, room), (tuple, padding)| {
        let item_bytes = (STAMP_BYTES + tuple.len()).next_multiple_of(8);
        (bytes + padding.len() + LENGTH_BYTES + tuple.len(), room + LinePointer::BYTES + item_bytes)
    });
    bytes == data.len() && room <= BLOCK_BYTES
}

/// `page` is zeros. `block` makes `t_ctid` look as it would in a table.
pub fn to_page(data: &[u8], block: u16, page: &mut [u8], paddings: &mut Vec<u8>) {
    let (mut lower, mut upper) = (HEADER_BYTES, BLOCK_BYTES);
    for (index, (tuple, padding)) in each(data).enumerate() {
        let length = STAMP_BYTES + tuple.len();
        upper -= length.next_multiple_of(8);
        let pointer = (upper | 1 << 15 | length << LinePointer::LENGTH_SHIFT) as u32;
        page[lower..][..LinePointer::BYTES].copy_from_slice(&pointer.to_le_bytes());
        page[upper + 14..][..4]
            .copy_from_slice([block, index as u16 + 1].map(u16::to_le_bytes).as_flattened());
        page[upper + STAMP_BYTES..upper + length].copy_from_slice(tuple);
        paddings.extend(padding.first());
        lower += LinePointer::BYTES;
    }
    let bounds = [lower, upper, BLOCK_BYTES, BLOCK_BYTES | 4].map(|it| (it as u16).to_le_bytes());
    page[12..20].copy_from_slice(bounds.as_flattened());
}

/// Fills `data`.
pub fn from_page(page: &[u8], paddings: &mut &[u8], data: &mut [u8]) -> Option<()> {
    let (mut lower, mut at) = (HEADER_BYTES, 0);
    while at < data.len() {
        let pointer = word_at(page, lower) as u32;
        let (start, length) =
            (LinePointer(pointer).item().start, (pointer >> LinePointer::LENGTH_SHIFT) as usize);
        let tuple = page.get(start + STAMP_BYTES..start + length)?;
        if at % 2 == 1 {
            (data[at], at) = (*paddings.split_off_first()?, at + 1);
        }
        let (prefix, rest) =
            data.get_mut(at..at + LENGTH_BYTES + tuple.len())?.split_at_mut(LENGTH_BYTES);
        prefix.copy_from_slice(&(tuple.len().checked_sub(KEPT_BYTES)? as u16).to_le_bytes());
        rest.copy_from_slice(tuple);
        (lower, at) = (lower + LinePointer::BYTES, at + LENGTH_BYTES + tuple.len());
    }
    Some(())
}
