//! The items of records that are alike. Their heads go into byte planes, and their tails stay in order.

use super::item::PREFACE_BYTES;
use crate::error::Malformed;
use crate::planes::{HEAD_BYTES_MAX, HeadReader, HeadWriter, Planes, Prediction, WORD_BYTES};
use crate::strands::{StrandReader, Strands};
use crate::survey::{entropy_bits, histogram};
use crate::values::ValueBuffer;

/// A kind is named by one byte.
pub const KINDS_MAX: usize = 256;
/// Planes of fewer items cost more than they save.
const ITEMS_MIN: usize = 48;
const SAMPLE_ITEMS: usize = 160;
/// What a head may have beyond the headers.
const DATA_HEAD_BYTES_MAX: usize = 160;

#[derive(Default)]
pub struct KindItems {
    pub items: ValueBuffer,
    pub lengths: Vec<u32>,
    /// Absent if they differ.
    pub headers_bytes: Option<usize>,
}

impl KindItems {
    fn each(&self) -> impl Iterator<Item = &[u8]> + Clone {
        let mut rest = self.items.bytes();
        self.lengths
            .iter()
            .map(move |bytes| rest.split_off(..*bytes as usize).expect("they add up"))
    }

    /// A head has all the headers, since they tell the item's length; or it has nothing.
    fn predict(&self) -> Prediction {
        let least = self.headers_bytes.map(|it| (PREFACE_BYTES + it).next_multiple_of(WORD_BYTES));
        let Some(least) =
            least.filter(|it| *it <= HEAD_BYTES_MAX && self.lengths.len() >= ITEMS_MIN)
        else {
            return Prediction::fit(&[], 0);
        };
        let skipped = self.lengths.len().saturating_sub(SAMPLE_ITEMS) / 2;
        let sample = Vec::from_iter(self.each().skip(skipped).take(SAMPLE_ITEMS));
        let most = HEAD_BYTES_MAX.min(least + DATA_HEAD_BYTES_MAX);
        let end = (least..most).step_by(WORD_BYTES).find(|at| !suits_planes(&sample, *at));
        Prediction::fit(&sample, end.unwrap_or(most))
    }

    /// Its tails go to `tails`.
    pub fn encode(&self, planes: &mut Planes, tails: &mut Vec<u8>, strands: &mut Strands) {
        let (prediction, start) = (self.predict(), tails.len());
        let head_bytes = prediction.head_bytes();
        strands.text(&Vec::from_iter(prediction.to_bytes()));
        if head_bytes == 0 {
            tails.extend_from_slice(self.items.bytes());
            return strands.count(tails.len() - start);
        }
        planes.reset(self.lengths.len(), &prediction);
        let (mut heads, mut padded) =
            (HeadWriter::new(planes, &prediction), [0; HEAD_BYTES_MAX + WORD_BYTES]);
        for item in self.each() {
            match item.split_at_checked(head_bytes) {
                Some((head, tail)) => {
                    heads.push(head);
                    tails.extend_from_slice(tail);
                }
                None => {
                    padded[..item.len()].copy_from_slice(item);
                    padded[item.len()..][..WORD_BYTES].fill(0);
                    heads.push(&padded[..item.len().next_multiple_of(WORD_BYTES)]);
                }
            }
        }
        heads.finish();
        strands.count(tails.len() - start);
        strands.count(self.lengths.len());
        // Each plane's first byte, its second, and whether any later one differs from that.
        let planes = (0..head_bytes).map(|at| planes.plane(at));
        let varies = |plane: &&[u8]| plane[2..] != plane[1..plane.len() - 1];
        strands.text(&Vec::from_iter(
            planes.clone().flat_map(|it| [it[0], it[1], varies(&it).into()]),
        ));
        planes.filter(varies).for_each(|plane| strands.plane(plane[1..].iter().copied()));
    }
}

/// Whether most items have the word at `at`, and it is no text, whose repeats planes would hide.
fn suits_planes(sample: &[&[u8]], at: usize) -> bool {
    let reach =
        Vec::from_iter(sample.iter().filter_map(|item| item.get(at..).filter(|it| !it.is_empty())));
    let is_text = |position: &usize| {
        let counts = histogram(reach.iter().filter_map(|rest| rest.get(*position).copied()));
        let letters = counts[usize::from(b' ')..0x7F].iter().sum::<u32>() as usize;
        letters * 4 > reach.len() * 3 && entropy_bits(&counts) > 1.5
    };
    reach.len() * 4 > sample.len() * 3 && (0..WORD_BYTES).filter(is_text).count() < WORD_BYTES / 2
}

/// The planes of one kind, as they were read.
pub struct StoredKind {
    prediction: Prediction,
    pub tail_bytes: usize,
}

/// Gives the items of one kind back.
pub struct KindSupply<'a> {
    pub heads: HeadReader<'a>,
    pub head_bytes: usize,
    pub tails: &'a [u8],
}

impl StoredKind {
    /// Fills `planes`, and takes their bytes from `allowance`.
    pub fn read(
        reader: &mut StrandReader<'_>,
        allowance: &mut usize,
        planes: &mut Planes,
    ) -> Result<Self, Malformed> {
        let (prediction, tail_bytes) =
            (Prediction::parse(reader.strand()?)?, reader.count(usize::MAX)?);
        let head_bytes = prediction.head_bytes();
        let count = allowance.checked_div(head_bytes).map_or(Ok(0), |most| reader.count(most))?;
        *allowance -= count * head_bytes;
        planes.reset(count, &prediction);
        if head_bytes > 0 {
            let (starts, _) = reader.strand()?.as_chunks();
            if starts.len() != head_bytes || count < ITEMS_MIN {
                return Err(Malformed);
            }
            for (at, [first, second, varies]) in starts.iter().enumerate() {
                let (start, rest) = planes.plane_mut(at).split_at_mut(1);
                start[0] = *first;
                match varies {
                    0 => rest.fill(*second),
                    _ => rest.copy_from_slice(
                        Some(reader.strand()?)
                            .filter(|it| it.len() == rest.len())
                            .ok_or(Malformed)?,
                    ),
                }
            }
        }
        Ok(Self { prediction, tail_bytes })
    }

    pub fn supply<'a>(&self, planes: &'a Planes, tails: &'a [u8]) -> KindSupply<'a> {
        KindSupply {
            heads: HeadReader::new(planes, &self.prediction),
            head_bytes: self.prediction.head_bytes(),
            tails,
        }
    }
}
