//! The free space of a page: zeros, or what pruning has left, which is mostly items that have moved up.
//!
//! It is read in whole words. Half a word at its start counts as new.

use postgres::BLOCK_BYTES;
use postgres::page::Bounds;

use super::table::{Part, Parts};
use crate::error::Malformed;
use crate::planes::WORD_BYTES;

type Word = [u8; WORD_BYTES];

const SLOT_BITS: u32 = 11;
/// A repeat starts with this many words.
const REPEAT_MIN: usize = 2;

pub fn split(page: &[u8; BLOCK_BYTES], bounds: Bounds, parts: &mut Parts) {
    let (free, (words, _)) = (bounds.free(), page.as_chunks::<WORD_BYTES>());
    let (first, end) = (free.start.div_ceil(WORD_BYTES), free.end / WORD_BYTES);
    parts.of(Part::New).push_bytes(&page[free.start..first * WORD_BYTES]);
    let zeros = words[first..end].iter().take_while(|word| **word == [0; WORD_BYTES]).count();
    parts.push(Part::Zeros, zeros as u64);
    if first + zeros < end {
        split_remains(words, first + zeros, end, parts);
    }
}

fn slot_of(pair: &[Word]) -> usize {
    let [a, b] = [pair[0], pair[1]].map(u64::from_le_bytes);
    let mix = |word: u64| word.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mix(mix(a).rotate_left(32) ^ b) >> (64 - SLOT_BITS)) as usize
}

/// The items start at `end`.
fn split_remains(words: &[Word], mut at: usize, end: usize, parts: &mut Parts) {
    let mut places = [0u16; 1 << SLOT_BITS];
    for (index, pair) in words.windows(REPEAT_MIN).enumerate().skip(end).rev() {
        places[slot_of(pair)] = index as u16;
    }
    let mut new = at;
    while new < end {
        let from = words[..end].get(at..at + REPEAT_MIN).map_or(0, |it| places[slot_of(it)].into());
        let pairs = words[at..end].iter().zip(&words[from..]).take_while(|(a, b)| a == b);
        let count = if from >= end { pairs.count() } else { 0 };
        if count < REPEAT_MIN && at < end {
            at += 1;
            continue;
        }
        parts.push(Part::NewCount, (at - new) as u64);
        parts.of(Part::New).push_bytes(words[new..at].as_flattened());
        if at < end {
            parts.push(Part::RepeatCount, count as u64);
            parts.push(Part::RepeatFrom, (from - at) as u64);
        }
        (at, new) = (at + count, at + count);
    }
}

/// The rest of `page` is whole.
pub fn join(
    page: &mut [u8; BLOCK_BYTES],
    bounds: Bounds,
    parts: &mut Parts,
) -> Result<(), Malformed> {
    let (free, mut at) = (bounds.free(), bounds.free().start.next_multiple_of(WORD_BYTES));
    let (before, items) = page.split_at_mut(free.end);
    let mut copy = |at: usize, bytes: &[u8]| {
        before.get_mut(at..at + bytes.len()).ok_or(Malformed)?.copy_from_slice(bytes);
        Ok(bytes.len())
    };
    copy(free.start, parts.of(Part::New).take_bytes(at - free.start)?)?;
    let zeros = parts.take_count(Part::Zeros) * WORD_BYTES;
    at += copy(at, [0; BLOCK_BYTES].get(..zeros).ok_or(Malformed)?)?;
    while at < free.end {
        let bytes = parts.take_count(Part::NewCount) * WORD_BYTES;
        at += copy(at, parts.of(Part::New).take_bytes(bytes)?)?;
        if at < free.end {
            let bytes = parts.take_count(Part::RepeatCount).max(1) * WORD_BYTES;
            let from = (at + parts.take_count(Part::RepeatFrom) * WORD_BYTES).checked_sub(free.end);
            at += copy(at, from.and_then(|from| items.get(from..from + bytes)).ok_or(Malformed)?)?;
        }
    }
    Ok(())
}
