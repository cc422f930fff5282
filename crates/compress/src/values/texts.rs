//! Values of varying length: sorted ones, and short ones that are numbers.

use std::ops::Range;

use postgres::internal::{is_short_varlena, varlena_bytes};

use super::buffer::{CHUNK_BYTES, ValueBuffer, copy, word_at};
use super::numbers::{self, NumberRoom};
use crate::error::Malformed;
use crate::strands::{StrandReader, Strands};

/// A `numeric` of 28 digits, with its own header.
const DIGITS_MAX: usize = 8;
const DIGIT_BYTES: usize = 2;

/// Where each value lies, as far as they are whole.
#[inline(always)]
pub fn each(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> + Clone {
    let mut at = 0;
    std::iter::from_fn(move || {
        let text = at..at + varlena_bytes(word_at(bytes, at) as u32)?;
        at = text.end;
        (at <= bytes.len()).then_some(text)
    })
}

/// The header and what the one before lacks go into one strand, and the shared lengths into planes.
/// Only values with a header of one byte share anything.
pub fn encode_prefixes(
    bytes: &[u8],
    suffixes: &mut ValueBuffer,
    shares: &mut Vec<i16>,
    room: &mut NumberRoom,
    strands: &mut Strands,
) {
    suffixes.clear();
    shares.clear();
    let mut before = 0..1;
    for text in each(bytes) {
        let header = bytes[text.start];
        let is_short = is_short_varlena(header) && header != 1;
        let (limit, mut shared) = (if is_short { text.len().min(before.len()) - 1 } else { 0 }, 0);
        while shared < limit {
            let [old, new] = [&before, &text].map(|it| word_at(bytes, it.start + 1 + shared));
            shared += (old ^ new).trailing_zeros() as usize / 8;
            if old != new {
                break;
            }
        }
        let shared = shared.min(limit);
        suffixes.push_word(header.into(), 1);
        suffixes.push_from(bytes, text.start + 1 + shared, text.len() - 1 - shared);
        shares.push(shared as i16);
        before = text;
    }
    strands.text(suffixes.bytes());
    strands.count(shares.len());
    numbers::encode(shares, room, strands);
}

/// Fills `buffer` with `bytes`.
pub fn decode_prefixes(
    reader: &mut StrandReader<'_>,
    bytes: usize,
    room: &mut NumberRoom,
    buffer: &mut ValueBuffer,
) -> Result<(), Malformed> {
    let (suffixes, shares) = (reader.strand()?, room.of::<i16>(reader.count(bytes)?));
    numbers::decode(reader, shares)?;
    let (room, mut at, mut before) = (buffer.grow_with_slack(bytes), 0, 0..0);
    for shared in shares.iter().map(|it| usize::from(*it as u16)) {
        let (header, start) = (word_at(suffixes, at), before.end);
        let length = varlena_bytes(header as u32).ok_or(Malformed)?;
        if shared >= length.min(before.len().max(1)) || start + length > bytes {
            return Err(Malformed);
        }
        match shared < CHUNK_BYTES {
            true => room.copy_within(before.start..before.start + CHUNK_BYTES, start),
            false => copy_long(room, before.start..before.start + 1 + shared, start),
        }
        room[start] = header as u8;
        copy(suffixes, at + 1, room, start + 1 + shared, length - 1 - shared)?;
        (at, before) = (at + length - shared, start..start + length);
    }
    (before.end == bytes).then_some(()).ok_or(Malformed)
}

#[inline(never)]
fn copy_long(room: &mut [u8], from: Range<usize>, to: usize) {
    room.copy_within(from, to);
}

/// Whether each is a header of one byte and a few numbers of 16 bits.
pub fn are_digits(bytes: &[u8]) -> bool {
    each(bytes).all(|text| {
        is_short_varlena(bytes[text.start])
            && text.len() % DIGIT_BYTES == 1
            && text.len() / DIGIT_BYTES <= DIGITS_MAX
    })
}

/// How many digits each has, and then the first of each that has one, the second, and so on.
pub fn encode_digits(
    bytes: &[u8],
    digits: &mut Vec<i16>,
    room: &mut NumberRoom,
    strands: &mut Strands,
) {
    let mut texts = Vec::from_iter(each(bytes).map(|text| text.start as u32 + 1..text.end as u32));
    digits.clear();
    digits.extend(texts.iter().map(|text| (text.len() / DIGIT_BYTES) as i16));
    strands.count(digits.len());
    numbers::encode(digits, room, strands);
    while keep_longer(&mut texts) {
        digits.clear();
        digits.extend(texts.iter_mut().map(|text| word_at(bytes, next_digit(text)) as i16));
        numbers::encode(digits, room, strands);
    }
}

/// Fills `buffer` with `bytes`.
pub fn decode_digits(
    reader: &mut StrandReader<'_>,
    bytes: usize,
    room: &mut NumberRoom,
    buffer: &mut ValueBuffer,
) -> Result<(), Malformed> {
    let counts = room.of::<i16>(reader.count(bytes)?);
    numbers::decode(reader, counts)?;
    let (target, mut texts, mut at) = (buffer.grow(bytes), Vec::with_capacity(counts.len()), 0);
    for digits in counts.iter().map(|it| usize::from(*it as u16).min(DIGITS_MAX)) {
        let length = 1 + digits * DIGIT_BYTES;
        target.get_mut(at..at + length).ok_or(Malformed)?[0] = (length << 1 | 1) as u8;
        texts.push(at as u32 + 1..(at + length) as u32);
        at += length;
    }
    while keep_longer(&mut texts) {
        let digits = room.of::<i16>(texts.len());
        numbers::decode(reader, digits)?;
        for (text, digit) in texts.iter_mut().zip(digits) {
            target[next_digit(text)..][..DIGIT_BYTES].copy_from_slice(&digit.to_le_bytes());
        }
    }
    (at == bytes).then_some(()).ok_or(Malformed)
}

/// Drops those that have no digit left, without a branch, and tells whether any has.
fn keep_longer(texts: &mut Vec<Range<u32>>) -> bool {
    let mut kept = 0;
    for index in 0..texts.len() {
        texts[kept] = texts[index].clone();
        kept += usize::from(!texts[kept].is_empty());
    }
    texts.truncate(kept);
    kept > 0
}

#[inline(always)]
fn next_digit(text: &mut Range<u32>) -> usize {
    text.start += DIGIT_BYTES as u32;
    text.start as usize - DIGIT_BYTES
}
