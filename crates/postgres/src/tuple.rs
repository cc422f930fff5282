//! The headers of heap and index tuples, and of the values of varying length in them.

use crate::decode::u16_at;

const HEAP_HEADER_BYTES: usize = 24;
const INDEX_HEADER_BYTES: usize = 8;
const HEAP_BITMAP: u8 = 23;
const HEAP_NATTS_MASK: u16 = 0x07FF;
const HEAP_HASNULL: u16 = 1;
const INDEX_NULL_MASK: u16 = 0x8000;
const INDEX_MAX_KEYS: u16 = 32;
const INDEX_ALT_TID_MASK: u16 = 0x2000;
const BT_STATUS_OFFSET_MASK: u16 = 0xF000;
const BT_IS_POSTING: u16 = 0x2000;
const VARTAG_ONDISK: u8 = 18;
const TOAST_POINTER_BYTES: usize = 18;

/// What the items of a page are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TupleKind {
    /// `HeapTupleHeaderData`, on a page without special space.
    Heap,
    /// `IndexTupleData`, as in a B-tree.
    Index,
}

impl TupleKind {
    /// The fixed part, padded.
    #[inline]
    pub const fn header_bytes(self) -> usize {
        match self {
            Self::Heap => HEAP_HEADER_BYTES,
            Self::Index => INDEX_HEADER_BYTES,
        }
    }
}

/// Which attributes a tuple has, and where their values start.
#[derive(Clone, Copy, Debug)]
pub struct TupleShape {
    data: u8,
    /// The offset of the null bitmap, or zero.
    bitmap: u8,
    attributes: u16,
}

impl TupleShape {
    /// Looks only at the fixed part of `tuple`.
    #[inline(always)]
    pub fn parse(kind: TupleKind, tuple: &[u8]) -> Option<Self> {
        let header = tuple.get(..kind.header_bytes())?;
        if kind == TupleKind::Index {
            let bitmap =
                if u16_at(header, 6) & INDEX_NULL_MASK != 0 { INDEX_HEADER_BYTES as u8 } else { 0 };
            return Some(Self {
                data: INDEX_HEADER_BYTES as u8 + bitmap,
                bitmap,
                attributes: INDEX_MAX_KEYS,
            });
        }
        let (attributes, data) = (u16_at(header, 18) & HEAP_NATTS_MASK, header[22]);
        let has_nulls = u16_at(header, 20) & HEAP_HASNULL != 0;
        let (bitmap, bytes) =
            if has_nulls { (HEAP_BITMAP, attributes.div_ceil(8)) } else { (0, 0) };
        (u16::from(data) == (u16::from(HEAP_BITMAP) + bytes).next_multiple_of(8)).then_some(Self {
            data,
            bitmap,
            attributes,
        })
    }

    /// The offset of the first value, a multiple of 8.
    #[inline(always)]
    pub fn data(self) -> usize {
        self.data.into()
    }

    /// Later ones were added after it was written. An index tuple does not say, and claims all.
    #[inline(always)]
    pub fn attributes(self) -> usize {
        self.attributes.into()
    }

    /// Whether it has a null bitmap.
    #[inline(always)]
    pub fn has_nulls(self) -> bool {
        self.bitmap != 0
    }

    /// Whether `attribute`, counted from 0, has a value. `tuple` has to reach the first value.
    #[inline(always)]
    pub fn has(self, tuple: &[u8], attribute: usize) -> bool {
        self.presence(tuple, attribute / 8 * 8) >> (attribute % 8) & 1 == 1
    }

    /// The same for 64 attributes, from `first` on, which is a multiple of 8.
    #[inline(always)]
    pub fn presence(self, tuple: &[u8], first: usize) -> u64 {
        let count = self.attributes().saturating_sub(first);
        let known = if count < 64 { !(u64::MAX << count) } else { u64::MAX };
        if !self.has_nulls() {
            return known;
        }
        let bitmap = tuple.get(usize::from(self.bitmap) + first / 8..).unwrap_or_default();
        known
            & bitmap.first_chunk().map_or_else(
                || bitmap.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte)),
                |word| u64::from_le_bytes(*word),
            )
    }
}

/// The end of a B-tree tuple that stands for several rows with one key.
#[derive(Clone, Copy, Debug)]
pub struct PostingList {
    /// Where in the tuple it starts.
    pub offset: usize,
    /// How many rows it names.
    pub count: usize,
}

impl PostingList {
    /// Of an `ItemPointerData`.
    pub const TID_BYTES: usize = 6;

    /// From the header of an index tuple, as a little-endian number.
    #[inline(always)]
    pub fn parse(header: u64) -> Option<Self> {
        let [high, low, position, info] = [0, 16, 32, 48].map(|shift| (header >> shift) as u16);
        let is_posting = info & INDEX_ALT_TID_MASK != 0
            && position & BT_STATUS_OFFSET_MASK == BT_IS_POSTING
            && high == 0;
        is_posting.then_some(Self { offset: low.into(), count: (position ^ BT_IS_POSTING).into() })
    }

    /// The first six bytes of that header.
    #[inline(always)]
    pub fn to_tid(self) -> u64 {
        u64::from(self.offset as u16) << 16 | u64::from(self.count as u16 | BT_IS_POSTING) << 32
    }
}

/// Whether a value of varying length that starts with this byte lies without alignment.
#[inline(always)]
pub fn is_short_varlena(first: u8) -> bool {
    first & 1 == 1
}

/// The length, with its header, of a value whose header is this one byte alone.
#[inline(always)]
pub fn short_varlena_bytes(first: u8) -> Option<usize> {
    (is_short_varlena(first) && first > 1).then_some(usize::from(first >> 1))
}

/// The length, with its header, of the value that starts with these little-endian bytes.
#[inline(always)]
pub fn varlena_bytes(start: u32) -> Option<usize> {
    match start.to_le_bytes() {
        [1, tag, ..] => (tag == VARTAG_ONDISK).then_some(TOAST_POINTER_BYTES),
        [first, ..] if is_short_varlena(first) => Some(usize::from(first >> 1)),
        _ => Some(start as usize >> 2).filter(|bytes| *bytes >= size_of::<u32>()),
    }
}
