//! The headers of heap and index tuples, and of the values of varying length in them.

use crate::decode::u16_at;

const HEAP_HEADER_BYTES: usize = 24;
const INDEX_HEADER_BYTES: usize = 8;
const HEAP_BITMAP: usize = 23;
const HEAP_NATTS_MASK: u16 = 0x07FF;
const HEAP_HASNULL: u16 = 1;
const INDEX_NULL_MASK: u16 = 0x8000;
const INDEX_MAX_KEYS: usize = 32;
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
    /// The offset of the first value, a multiple of 8.
    pub data: usize,
    /// Later ones were added after it was written. An index tuple does not say, and claims all.
    pub attributes: usize,
    /// The offset of the null bitmap, if it has one.
    pub bitmap: Option<usize>,
}

impl TupleShape {
    /// Looks only at the fixed part of `tuple`.
    #[inline(always)]
    pub fn parse(kind: TupleKind, tuple: &[u8]) -> Option<Self> {
        let header = tuple.get(..kind.header_bytes())?;
        if kind == TupleKind::Index {
            let bitmap = (u16_at(header, 6) & INDEX_NULL_MASK != 0).then_some(INDEX_HEADER_BYTES);
            let data = INDEX_HEADER_BYTES + bitmap.map_or(0, |_| 8);
            return Some(Self { data, attributes: INDEX_MAX_KEYS, bitmap });
        }
        let attributes = usize::from(u16_at(header, 18) & HEAP_NATTS_MASK);
        let bitmap = (u16_at(header, 20) & HEAP_HASNULL != 0).then_some(HEAP_BITMAP);
        let data = (HEAP_BITMAP + bitmap.map_or(0, |_| attributes.div_ceil(8))).next_multiple_of(8);
        (usize::from(header[22]) == data).then_some(Self { data, attributes, bitmap })
    }

    /// Whether `attribute`, counted from 0, has a value. `tuple` has to reach the first value.
    #[inline(always)]
    pub fn has(self, tuple: &[u8], attribute: usize) -> bool {
        attribute < self.attributes
            && self.bitmap.is_none_or(|at| tuple[at + attribute / 8] >> (attribute % 8) & 1 == 1)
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

/// The length, with its header, of the value that starts with these little-endian bytes.
#[inline(always)]
pub fn varlena_bytes(start: u32) -> Option<usize> {
    match start.to_le_bytes() {
        [1, tag, ..] => (tag == VARTAG_ONDISK).then_some(TOAST_POINTER_BYTES),
        [first, ..] if is_short_varlena(first) => Some(usize::from(first >> 1)),
        _ => Some(start as usize >> 2).filter(|bytes| *bytes >= size_of::<u32>()),
    }
}
