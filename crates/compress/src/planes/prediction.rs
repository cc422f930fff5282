//! How long the heads are, and how each byte of them is predicted.

use super::transpose::HeadLane;
use crate::error::Malformed;
use crate::survey::{entropy_bits, histogram};

/// Items are padded to this, and a borrow goes no further.
pub const WORD_BYTES: usize = 8;
pub const HEAD_BYTES_MAX: usize = 512;
/// A difference also hides repeats from the codec, so it has to be this much cheaper.
const DIFFERENCE_HANDICAP: f32 = 1.05;

/// What a plane holds for one position of the heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    /// The byte itself.
    Verbatim = 0,
    /// Its difference from the same byte of the item before.
    Difference = 1,
    /// The same, less what the byte before it borrowed: the two are parts of one number.
    Continued = 2,
}

/// One [`Column`] for each byte of a head, in whole words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prediction(Vec<Column>);

impl Prediction {
    /// The cheapest kind for each column, judging by `items`.
    pub fn fit(items: &[&[u8]], head_bytes: usize) -> Self {
        let (mut columns, mut borrows) = (Vec::new(), vec![false; items.len()]);
        for position in 0..head_bytes {
            if position.is_multiple_of(WORD_BYTES) {
                borrows.fill(false);
            }
            let bytes: Vec<u8> =
                items.iter().map(|item| *item.get(position).unwrap_or(&0)).collect();
            let residuals = |column: Column| {
                let steps = bytes.windows(2).zip(&borrows);
                steps.map(move |(pair, borrow)| match column {
                    Column::Verbatim => i16::from(pair[1]),
                    Column::Difference => i16::from(pair[1]) - i16::from(pair[0]),
                    Column::Continued => {
                        i16::from(pair[1]) - i16::from(pair[0]) - i16::from(*borrow)
                    }
                })
            };
            let cost = |column| {
                let bits = entropy_bits(&histogram(residuals(column).map(|value| value as u8)));
                (column, if column == Column::Verbatim { bits } else { bits * DIFFERENCE_HANDICAP })
            };
            let costs = [Column::Verbatim, Column::Difference, Column::Continued].map(cost);
            let (best, _) = costs.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).expect("three");
            borrows = residuals(best).map(|value| value < 0).collect();
            columns.push(best);
        }
        Self(columns)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        if !bytes.len().is_multiple_of(WORD_BYTES) || bytes.len() > HEAD_BYTES_MAX {
            return Err(Malformed);
        }
        let kinds = [Column::Verbatim, Column::Difference, Column::Continued];
        let columns = bytes.iter().map(|byte| kinds.get(usize::from(*byte)).copied());
        columns.collect::<Option<_>>().map(Self).ok_or(Malformed)
    }

    pub fn to_bytes(&self) -> impl Iterator<Item = u8> {
        self.0.iter().map(|column| *column as u8)
    }

    pub fn head_bytes(&self) -> usize {
        self.0.len()
    }

    /// The same for shorter heads.
    pub fn cut_to(&self, head_bytes: usize) -> Self {
        Self(self.0[..head_bytes].to_vec())
    }

    /// One for each lane of a head.
    pub fn predictors(&self) -> impl Iterator<Item = Predictor> {
        self.0.chunks(size_of::<HeadLane>()).map(|columns| {
            let column = |at: usize| columns.get(at).copied().unwrap_or(Column::Verbatim);
            let taken = |at| if column(at) == Column::Verbatim { 0 } else { 0xFF };
            let stop = |at| if column(at + 1) == Column::Continued { 0 } else { 0x80 };
            Predictor {
                taken: words(std::array::from_fn(taken)),
                stops: words(std::array::from_fn(stop)),
            }
        })
    }
}

/// The columns of one lane, as masks that treat a word at a time.
#[derive(Clone, Copy)]
pub struct Predictor {
    /// The bytes of the item before that are subtracted.
    taken: [u64; 2],
    /// The top bit of each byte that passes no borrow on.
    stops: [u64; 2],
}

impl Predictor {
    pub fn is_idle(self) -> bool {
        self.taken == [0; 2]
    }

    #[inline(always)]
    pub fn subtract(self, lane: HeadLane, before: HeadLane) -> HeadLane {
        self.apply(lane, before, |a, b, stops| {
            (a | stops).wrapping_sub(b & !stops) ^ ((a ^ !b) & stops)
        })
    }

    /// Undoes [`Predictor::subtract`].
    #[inline(always)]
    pub fn add(self, residual: HeadLane, before: HeadLane) -> HeadLane {
        self.apply(residual, before, |a, b, stops| {
            (a & !stops).wrapping_add(b & !stops) ^ ((a ^ b) & stops)
        })
    }

    #[inline(always)]
    fn apply(
        self,
        lane: HeadLane,
        before: HeadLane,
        combine: impl Fn(u64, u64, u64) -> u64,
    ) -> HeadLane {
        let (lane, before) = (words(lane), words(before));
        let word = |at: usize| combine(lane[at], before[at] & self.taken[at], self.stops[at]);
        bytemuck::cast([word(0).to_le(), word(1).to_le()])
    }
}

#[inline(always)]
fn words(lane: HeadLane) -> [u64; 2] {
    bytemuck::cast::<_, [u64; 2]>(lane).map(u64::from_le)
}
