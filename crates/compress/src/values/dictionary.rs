//! Each distinct value once. The code 0 stands for the next new entry, and any other for an earlier
//! one, counted from 1.

use super::buffer::{CHUNK_BYTES, ValueBuffer, copy, word_at};
use super::numbers::Integer;
use super::texts;
use crate::error::Malformed;

const SLOT_BITS: u32 = 16;
const SLOTS: usize = 1 << SLOT_BITS;
const ENTRIES_MAX: usize = i16::MAX as usize;
/// Values that collide this often are entered again, so that no input makes the search slow.
const PROBES_MAX: usize = 8;
const MIXER: u64 = 0x9E37_79B9_7F4A_7C15;

/// A hash table of codes. Unlike the standard one, it needs no allocation or hasher for a key.
pub struct DictionaryTable {
    slots: Box<[u16; SLOTS]>,
    /// For each text: its first and last eight bytes, and where it first was.
    texts: Vec<([u64; 2], usize)>,
}

impl Default for DictionaryTable {
    fn default() -> Self {
        Self { slots: Box::new([0; SLOTS]), texts: Vec::new() }
    }
}

/// The code of the entry for which `is_it` holds, or 0 after `next` was entered.
#[inline(always)]
fn find(slots: &mut [u16; SLOTS], hash: u64, next: usize, is_it: impl Fn(usize) -> bool) -> i16 {
    let first = (hash.wrapping_mul(MIXER) >> (64 - SLOT_BITS)) as usize;
    for probe in 0..PROBES_MAX {
        match &mut slots[(first + probe) % SLOTS] {
            slot @ 0 => {
                *slot = next as u16 + 1;
                break;
            }
            code if is_it(usize::from(*code) - 1) => return *code as i16,
            _ => {}
        }
    }
    0
}

impl DictionaryTable {
    /// Fills `codes`, and gives the entries if there are few enough.
    pub fn of_numbers<T: Integer>(&mut self, values: &[T], codes: &mut [i16]) -> Option<Vec<T>> {
        self.slots.fill(0);
        let mut entries = Vec::new();
        for (value, code) in values.iter().zip(codes) {
            let hash = value.word() ^ value.word() >> 32;
            *code = find(&mut self.slots, hash, entries.len(), |it| entries[it] == *value);
            if *code == 0 {
                if entries.len() == entries_max(values.len()) {
                    return None;
                }
                entries.push(*value);
            }
        }
        Some(entries)
    }

    /// Whether there are few enough distinct ones.
    pub fn of_texts(
        &mut self,
        bytes: &[u8],
        entries: &mut ValueBuffer,
        codes: &mut Vec<i16>,
    ) -> bool {
        self.slots.fill(0);
        self.texts.clear();
        entries.clear();
        codes.clear();
        for text in texts::each(bytes) {
            let (at, length) = (text.start, text.len());
            let head = word_at(bytes, at) & u64::MAX >> (64 - 8 * length.min(8));
            let tail = if length > 8 { word_at(bytes, text.end - 8) } else { 0 };
            let middle = if length > 16 { word_at(bytes, at + length / 2 - 4) } else { 0 };
            // The head has the length.
            let is_it = |entry: usize| {
                let (ends, first) = self.texts[entry];
                ends == [head, tail]
                    && (length <= 16 || bytes[first..first + length] == bytes[text.clone()])
            };
            let hash = (head.wrapping_mul(MIXER) ^ tail).wrapping_mul(MIXER) ^ middle;
            let code = find(&mut self.slots, hash ^ hash >> 32, self.texts.len(), is_it);
            if code == 0 {
                if self.texts.len() == ENTRIES_MAX {
                    return false;
                }
                self.texts.push(([head, tail], at));
                entries.push_from(bytes, at, length);
            }
            codes.push(code);
        }
        self.texts.len() <= entries_max(codes.len())
    }
}

fn entries_max(values: usize) -> usize {
    ENTRIES_MAX.min(values - values / 4)
}

/// The entry of each code.
#[inline(always)]
fn look_up<T: Copy>(entries: &[T], codes: &[i16]) -> impl Iterator<Item = Result<T, Malformed>> {
    let mut seen = 0;
    codes.iter().map(move |code| {
        seen += usize::from(*code == 0);
        let entry = if *code == 0 { seen } else { usize::from(*code as u16) };
        entries.get(entry - 1).copied().ok_or(Malformed)
    })
}

pub fn look_up_numbers<T: Integer>(
    entries: &[T],
    codes: &[i16],
    values: &mut [T],
) -> Result<(), Malformed> {
    for (value, entry) in values.iter_mut().zip(look_up(entries, codes)) {
        *value = entry?;
    }
    Ok(())
}

/// Fills `buffer` with `bytes`.
pub fn look_up_texts(
    entries: &[u8],
    codes: &[i16],
    bytes: usize,
    buffer: &mut ValueBuffer,
) -> Result<(), Malformed> {
    let places =
        texts::each(entries).take(ENTRIES_MAX).map(|text| (text.start as u32, text.len() as u32));
    let (places, entries) = (Vec::from_iter(places), [entries, &[0; CHUNK_BYTES]].concat());
    let (room, mut end) = (buffer.grow_with_slack(bytes), 0);
    for place in look_up(&places, codes) {
        let (at, length) = place.map(|(at, length)| (at as usize, length as usize))?;
        copy(&entries, at, room, end, length)?;
        end += length;
    }
    (end == bytes).then_some(()).ok_or(Malformed)
}
