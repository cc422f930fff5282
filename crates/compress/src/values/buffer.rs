//! Values in a row, packed, with room behind them so that each moves as one word or chunk.

use std::ops::{Deref, DerefMut};

use crate::error::Malformed;

pub const CHUNK_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ValueKind {
    /// Of 1, 2, 4 or 8 bytes.
    Number(u8),
    /// PostgreSQL's values of varying length, each with its header.
    Varlena,
    #[default]
    Bytes,
}

#[derive(Default)]
pub struct ValueBuffer {
    kind: ValueKind,
    /// Stale beyond `end`.
    room: AlignedBytes,
    end: usize,
    /// How far it has been read. That can pass `end`, which `is_used_up` then tells.
    at: usize,
}

/// So that they can be seen as numbers of any width.
#[derive(Default)]
struct AlignedBytes(Vec<u64>);

impl Deref for AlignedBytes {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for AlignedBytes {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// The eight bytes from `at` on, with zeros for those that `bytes` lacks.
#[inline(always)]
pub fn word_at(bytes: &[u8], at: usize) -> u64 {
    #[cold]
    fn near_end(rest: &[u8]) -> u64 {
        rest.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte))
    }
    match bytes.get(at..at + 8) {
        Some(word) => u64::from_le_bytes(word.try_into().expect("it has 8 bytes")),
        None => near_end(bytes.get(at..).unwrap_or_default()),
    }
}

/// Copies `bytes`, and may spoil the rest of a chunk after them.
#[inline(always)]
pub fn copy(
    source: &[u8],
    from: usize,
    target: &mut [u8],
    to: usize,
    bytes: usize,
) -> Result<(), Malformed> {
    match source.get(from..from + CHUNK_BYTES).zip(target.get_mut(to..to + CHUNK_BYTES)) {
        Some((source, target)) if bytes <= CHUNK_BYTES => {
            target.copy_from_slice(source);
            Ok(())
        }
        _ => copy_exactly(source, from, target, to, bytes),
    }
}

/// Inlined, it would be merged with the copy of a chunk into one slow call.
#[inline(never)]
fn copy_exactly(
    source: &[u8],
    from: usize,
    target: &mut [u8],
    to: usize,
    bytes: usize,
) -> Result<(), Malformed> {
    let both = source.get(from..from + bytes).zip(target.get_mut(to..to + bytes));
    both.map(|(source, target)| target.copy_from_slice(source)).ok_or(Malformed)
}

impl ValueBuffer {
    pub fn new(kind: ValueKind) -> Self {
        Self { kind, ..Self::default() }
    }

    pub fn kind(&self) -> ValueKind {
        self.kind
    }

    pub fn bytes(&self) -> &[u8] {
        &self.room[..self.end]
    }

    pub fn clear(&mut self) {
        (self.end, self.at) = (0, 0);
    }

    pub fn is_used_up(&self) -> bool {
        self.at == self.end
    }

    /// Adds `bytes` of stale content.
    #[inline(always)]
    pub fn grow(&mut self, bytes: usize) -> &mut [u8] {
        let start = self.end;
        self.end += bytes;
        if self.room.len() < self.end + CHUNK_BYTES {
            self.enlarge();
        }
        &mut self.room[start..self.end]
    }

    /// The same, and a chunk after them.
    pub fn grow_with_slack(&mut self, bytes: usize) -> &mut [u8] {
        self.grow(bytes);
        &mut self.room[self.end - bytes..self.end + CHUNK_BYTES]
    }

    /// Has `write` add up to `bytes_max`, and tell how many it did. It may spoil a chunk after those.
    #[inline(always)]
    pub fn push_with(&mut self, bytes_max: usize, write: impl FnOnce(&mut [u8]) -> usize) {
        let start = self.end;
        self.end = start + write(self.grow_with_slack(bytes_max));
    }

    #[cold]
    fn enlarge(&mut self) {
        let bytes = self.end + self.end / 4 + 8 * CHUNK_BYTES;
        let words = &mut self.room.0;
        words.reserve_exact(bytes / 8 - words.len());
        words.resize(bytes / 8, 0);
    }

    /// Adds the first `bytes` of `chunk`.
    #[inline(always)]
    fn push_chunk<const N: usize>(&mut self, chunk: [u8; N], bytes: usize) {
        match self.room.get_mut(self.end..self.end + N) {
            Some(room) => {
                room.copy_from_slice(&chunk);
                self.end += bytes;
            }
            None => self.push_slowly(&chunk[..bytes]),
        }
    }

    #[cold]
    fn push_slowly(&mut self, bytes: &[u8]) {
        self.push_bytes(bytes);
    }

    /// Adds the low `bytes` of `word`.
    #[inline(always)]
    pub fn push_word(&mut self, word: u64, bytes: usize) {
        self.push_chunk(word.to_le_bytes(), bytes);
    }

    #[inline(never)]
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.grow(bytes.len()).copy_from_slice(bytes);
    }

    /// Adds `bytes` of `source`, from `at` on. It is quickest if `source` goes on after them.
    #[inline(always)]
    pub fn push_from(&mut self, source: &[u8], at: usize, bytes: usize) {
        match source.get(at..at + CHUNK_BYTES) {
            Some(chunk) if bytes <= CHUNK_BYTES => {
                self.push_chunk::<CHUNK_BYTES>(chunk.try_into().expect("it is a chunk"), bytes)
            }
            _ => self.push_bytes(&source[at..at + bytes]),
        }
    }

    #[inline(always)]
    pub fn take_number(&mut self, bytes: usize) -> u64 {
        let word = word_at(&self.room, self.at);
        self.at += bytes;
        word & u64::MAX >> (64 - 8 * bytes)
    }

    /// What is unread, with stale bytes after it. The caller then tells how far it has come.
    #[inline(always)]
    pub fn take_with(&mut self, read: impl FnOnce(&[u8]) -> usize) {
        self.at += read(self.room.get(self.at..).unwrap_or_default());
    }

    /// Moves the next `bytes` into `target` at `at`, and may spoil a chunk after them.
    #[inline(always)]
    pub fn take_into(
        &mut self,
        target: &mut [u8],
        at: usize,
        bytes: usize,
    ) -> Result<(), Malformed> {
        copy(&self.room, self.at, target, at, bytes)?;
        self.at += bytes;
        Ok(())
    }

    pub fn take_bytes(&mut self, bytes: usize) -> Result<&[u8], Malformed> {
        self.at += bytes;
        self.room.get(self.at - bytes..self.at).ok_or(Malformed)
    }
}
