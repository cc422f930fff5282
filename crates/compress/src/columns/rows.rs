//! The rows of one page, while their values are moved a field at a time. That keeps the loops short,
//! and costs nothing for a field that none of them has.

use postgres::internal::{TupleKind, TupleShape};
use postgres::page::LinePointer;

/// The room for one page's rows, in both directions.
#[derive(Default)]
pub struct RowBench {
    pub bytes: Vec<u8>,
    pub rows: OpenRows,
    /// Beside each row that is being put together.
    pub pending: Vec<PendingRow>,
    /// For each rank, the number of a row.
    pub order: Vec<u16>,
}

#[derive(Clone, Copy)]
pub struct PendingRow {
    /// It lacks the offset, and at first the length.
    pub pointer: LinePointer,
    /// The index of that.
    pub index: u16,
    pub marks: u8,
    pub rank_step: u16,
}

impl RowBench {
    pub fn make_room(&mut self, bytes: usize) {
        if self.bytes.len() < bytes {
            self.bytes.resize(bytes, 0);
        }
    }
}

/// Code for the rows of each kind is compiled by itself.
pub const fn kind<const IS_HEAP: bool>() -> TupleKind {
    if IS_HEAP { TupleKind::Heap } else { TupleKind::Index }
}

/// Offsets are into the bytes that hold the rows.
#[derive(Clone, Copy)]
pub struct OpenRow {
    pub start: usize,
    pub shape: TupleShape,
    /// The index of the field from which on it has none, because that one did not fit.
    pub stop: usize,
}

/// Where a row's next value is, and where its values end.
#[derive(Clone, Copy)]
pub struct RowCursor {
    pub at: u32,
    pub end: u32,
}

#[derive(Default)]
pub struct OpenRows {
    pub rows: Vec<OpenRow>,
    pub cursors: Vec<RowCursor>,
    /// Whether any has a `stop`.
    pub has_stops: bool,
    /// For each row, 64 attributes from this one on: those that it has.
    masks: (Option<usize>, Vec<u64>),
    in_all: u64,
    in_any: u64,
    chosen: Vec<u16>,
}

/// The rows that have a field.
pub enum Chosen<'a> {
    All,
    Some(&'a [u16]),
}

impl OpenRows {
    pub const NO_STOP: usize = usize::MAX;

    pub fn clear(&mut self) {
        self.rows.clear();
        self.cursors.clear();
        (self.has_stops, self.masks.0) = (false, None);
    }

    #[inline(always)]
    pub fn push(&mut self, row: OpenRow, end: usize) {
        self.has_stops |= row.stop != Self::NO_STOP;
        self.cursors.push(RowCursor { at: (row.start + row.shape.data()) as u32, end: end as u32 });
        self.rows.push(row);
    }

    /// For the field with this `index`.
    pub fn choose(
        &mut self,
        bytes: &[u8],
        index: usize,
        attribute: usize,
    ) -> (Chosen<'_>, &mut [RowCursor]) {
        let (first, bit) = (attribute / 64 * 64, attribute % 64);
        let (loaded, masks) = &mut self.masks;
        if loaded.replace(first) != Some(first) {
            masks.clear();
            masks
                .extend(self.rows.iter().map(|row| row.shape.presence(&bytes[row.start..], first)));
            (self.in_all, self.in_any) =
                masks.iter().fold((u64::MAX, 0), |(all, any), it| (all & it, any | it));
        }
        if self.in_all >> bit & 1 == 1 && !self.has_stops {
            return (Chosen::All, &mut self.cursors);
        }
        self.chosen.resize(self.rows.len(), 0);
        let mut count = 0;
        if self.in_any >> bit & 1 == 1 {
            for (number, (mask, row)) in masks.iter().zip(&self.rows).enumerate() {
                self.chosen[count] = number as u16;
                count += (mask >> bit) as usize & usize::from(index < row.stop);
            }
        }
        (Chosen::Some(&self.chosen[..count]), &mut self.cursors)
    }
}

impl Chosen<'_> {
    #[inline(always)]
    pub fn len(&self, cursors: &[RowCursor]) -> usize {
        if let Self::Some(numbers) = self { numbers.len() } else { cursors.len() }
    }

    /// Calls `step` with each of their numbers and cursors.
    #[inline(always)]
    pub fn for_each(&self, cursors: &mut [RowCursor], mut step: impl FnMut(usize, &mut RowCursor)) {
        match self {
            Self::All => cursors.iter_mut().enumerate().for_each(|(number, it)| step(number, it)),
            Self::Some(numbers) => {
                numbers.iter().for_each(|it| step(usize::from(*it), &mut cursors[usize::from(*it)]))
            }
        }
    }
}
