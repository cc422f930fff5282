//! Pages of one layout, taken apart: a buffer for each field, and for each part of the headers.

use postgres::internal::TupleKind;

use super::layout::{Field, RowLayout};
use crate::values::{ValueBuffer, ValueKind};

/// What a line pointer and its item have that is unusual. Each such thing has its own buffer.
pub mod mark {
    /// The two bits of `lp_flags`.
    pub const STATE: u64 = 3;
    pub const HAS_ITEM: u64 = 1 << 2;
    /// The item does not lie just below that of the pointer before.
    pub const IS_MOVED: u64 = 1 << 3;
    /// The layout does not account for all of it.
    pub const IS_MISFIT: u64 = 1 << 4;
    /// Its length includes the padding, as in an index.
    pub const IS_ROUNDED: u64 = 1 << 5;
    /// The padding is not zeros.
    pub const HAS_PADDING: u64 = 1 << 6;
    /// In an index.
    pub const HAS_POSTING: u64 = 1 << 7;
    /// In a heap: its [`RowStamp`](super::RowStamp) is not that of the row before.
    pub const HAS_NEW_STAMP: u64 = 1 << 7;
}

/// The buffers that every layout has, in the order in which they are stored.
#[derive(Clone, Copy, strum::VariantArray)]
pub enum Part {
    /// For each page, the bytes of the frame between it and the page before.
    Gap,
    Lsn,
    Checksum,
    Flags,
    Lower,
    Upper,
    SpecialAndVersion,
    PruneXid,
    Special0,
    Special1,
    Special2,
    Special3,
    /// In chunks of 32 bytes, what its longest item takes.
    Stride,
    /// For each line pointer.
    Mark,
    /// The offset of one without an item.
    Redirect,
    /// The place of a moved item among its page's, after that of the item before.
    Rank,
    Xmin,
    Xmax,
    Cid,
    Block,
    /// In a heap, less the tuple's own line number.
    Line,
    /// The rest of a heap tuple's fixed header.
    Info,
    /// `t_info`, XORed with the length.
    IndexInfo,
    /// The null bitmap beyond that.
    Bitmap,
    /// The field at which a misfit stopped, and what it has after that.
    Stop,
    LeftoverLength,
    Leftover,
    Padding,
    PostingCount,
    /// From each row of a posting list to the next. On the same block, the line is a step too.
    BlockStep,
    LineStep,
    /// For free space, in words: zeros, and then new words and those that repeat the page's items.
    Zeros,
    NewCount,
    New,
    RepeatCount,
    RepeatFrom,
}

impl Part {
    pub const COUNT: usize = <Self as strum::VariantArray>::VARIANTS.len();
    pub const SPECIAL: [Self; 4] = [Self::Special0, Self::Special1, Self::Special2, Self::Special3];
    /// The page header after the LSN, with the offset of each part.
    pub const PAGE_HEADER: [(Self, usize); 6] = [
        (Self::Checksum, 8),
        (Self::Flags, 10),
        (Self::Lower, 12),
        (Self::Upper, 14),
        (Self::SpecialAndVersion, 16),
        (Self::PruneXid, 20),
    ];

    /// Zero for bare bytes.
    #[inline(always)]
    const fn width(self) -> usize {
        use Part::*;
        match self {
            Leftover | New => 0,
            Mark => 1,
            Gap | SpecialAndVersion | PruneXid | Xmin | Xmax | Cid | Block | BlockStep => 4,
            Special0 | Special1 | Special2 | Special3 => 4,
            Lsn | Info | Bitmap | Padding => 8,
            _ => 2,
        }
    }
}

pub struct Parts(pub [ValueBuffer; Part::COUNT]);

impl Parts {
    #[inline(always)]
    pub fn push(&mut self, part: Part, value: u64) {
        self.of(part).push_word(value, part.width());
    }

    #[inline(always)]
    pub fn take(&mut self, part: Part) -> u64 {
        self.of(part).take_number(part.width())
    }

    #[inline(always)]
    pub fn take_count(&mut self, part: Part) -> usize {
        self.take(part) as usize
    }

    #[inline(always)]
    pub fn of(&mut self, part: Part) -> &mut ValueBuffer {
        &mut self.0[part as usize]
    }
}

/// What the rows of one command share: two words with `xmin`, `xmax`, `cid` and the block of `ctid`,
/// and the line of that less the row's own.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct RowStamp(pub u64, pub u64, pub u16);

impl RowStamp {
    pub fn on_next_block(self) -> Self {
        Self(
            self.0,
            self.1 & 0xFFFF_FFFF | swap_halves(swap_halves(self.1 >> 32) + 1) << 32,
            self.2,
        )
    }
}

pub struct SplitTable {
    pub kind: TupleKind,
    pub parts: Parts,
    /// Of the last row.
    pub stamp: RowStamp,
    pub fields: Vec<(Field, ValueBuffer)>,
}

impl SplitTable {
    /// Empties the table in `place`, or makes one, so that buffers are kept only for one layout.
    pub fn reset<'a>(place: &'a mut Option<Self>, layout: &RowLayout) -> &'a mut Self {
        let fields =
            |table: &Self| table.fields.iter().map(|it| it.0).eq(layout.fields.iter().copied());
        place.take_if(|table| table.kind != layout.kind || !fields(table));
        let table = place.get_or_insert_with(|| Self::new(layout));
        table.buffers().for_each(ValueBuffer::clear);
        table.stamp = RowStamp::default();
        table
    }

    fn new(layout: &RowLayout) -> Self {
        let kind = |part: Part| match part.width() {
            0 => ValueKind::Bytes,
            width => ValueKind::Number(width as u8),
        };
        let parts = <Part as strum::VariantArray>::VARIANTS;
        Self {
            kind: layout.kind,
            stamp: RowStamp::default(),
            parts: Parts(std::array::from_fn(|at| ValueBuffer::new(kind(parts[at])))),
            fields: layout.fields.iter().map(|it| (*it, ValueBuffer::new(it.kind()))).collect(),
        }
    }

    pub fn buffers(&mut self) -> impl Iterator<Item = &mut ValueBuffer> {
        self.parts.0.iter_mut().chain(self.fields.iter_mut().map(|(_, buffer)| buffer))
    }
}

/// A block number is stored with its high half first.
#[inline(always)]
pub fn swap_halves(block: u64) -> u64 {
    (block as u32).rotate_left(16).into()
}
