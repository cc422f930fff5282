//! Parity: stretches of volumes as they are stored, in groups that survive the loss of some.
//!
//! The code is Leopard's Reed-Solomon over GF(2^16), as `reed-solomon-simd` 3 lays it out. It only
//! fills in what is known to be missing, so each stretch has a checksum. This module does no I/O.

#[cfg(test)]
mod tests;

use std::ops::Range;

use blockio::{ALIGNMENT, Crc};
use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};
use serde::{Deserialize, Serialize};

use crate::PIECE_BYTES;
use crate::layout::VolumeNumber;

/// The name of the code in a record.
pub const CODE: &str = "leopard-gf16";
/// The length of every stretch of a volume but its last.
pub const STRETCH_BYTES: usize = 1 << 20;
/// To heal one stretch, a reader has to read one from nearly each destination.
pub const PARITY_DESTINATIONS_MAX: usize = 64;
/// The code treats each 64 bytes alone, so a group is encoded in columns that fit a CPU's cache.
const COLUMN_BYTES: usize = 64 << 10;
/// About what the decoder works in.
const DECODER_BYTES: usize = 4 << 20;
const _: () = assert!(COLUMN_BYTES.is_multiple_of(64) && ALIGNMENT.is_multiple_of(64));
const FITS: &str = "a group was checked when it was made or read";

/// A run of a volume or of a parity file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(VolumeNumber, u64, u32, u32)", into = "(VolumeNumber, u64, u32, u32)")]
pub struct Stretch {
    pub volume: VolumeNumber,
    pub offset: u64,
    pub bytes: u32,
    crc: u32,
}

impl From<(VolumeNumber, u64, u32, u32)> for Stretch {
    fn from((volume, offset, bytes, crc): (VolumeNumber, u64, u32, u32)) -> Self {
        Self { volume, offset, bytes, crc }
    }
}

impl From<Stretch> for (VolumeNumber, u64, u32, u32) {
    fn from(Stretch { volume, offset, bytes, crc }: Stretch) -> Self {
        (volume, offset, bytes, crc)
    }
}

impl Stretch {
    pub fn of(volume: VolumeNumber, offset: u64, content: &[u8]) -> Self {
        Self { volume, offset, bytes: content.len() as u32, crc: Crc::of(content).0 }
    }

    pub fn crc(&self) -> Crc {
        Crc(self.crc)
    }

    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.bytes.into())
    }

    pub fn matches(&self, content: &[u8]) -> bool {
        *self == Self::of(self.volume, self.offset, content)
    }
}

/// Stretches that each lie on another destination. Any `data.len()` of them give the rest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParityGroup {
    pub data: Vec<Stretch>,
    pub parity: Vec<Stretch>,
}

impl ParityGroup {
    /// The data first.
    pub fn stretches(&self) -> impl Iterator<Item = &Stretch> + Clone {
        self.data.iter().chain(&self.parity)
    }

    /// The length of each parity stretch. The data count as filled up to it with zeros.
    pub fn width(&self) -> usize {
        width(self.data.iter().map(|stretch| stretch.bytes as usize))
    }

    /// Whether the code can work on it.
    pub fn is_sound(&self) -> bool {
        let is_in_bounds = |it: &Stretch| (1..=PIECE_BYTES).contains(&(it.bytes as usize));
        !self.data.is_empty()
            && !self.parity.is_empty()
            && self.stretches().count() <= PARITY_DESTINATIONS_MAX
            && self.stretches().all(is_in_bounds)
            && self.parity.iter().all(|stretch| stretch.bytes as usize == self.width())
    }
}

/// Parity is written with direct I/O.
pub fn width(lengths: impl Iterator<Item = usize>) -> usize {
    lengths.max().unwrap_or(0).next_multiple_of(ALIGNMENT)
}

/// Fills each of `parity`, which have the [`width`] of `data`.
pub fn encode(data: &[&[u8]], parity: &mut [&mut [u8]]) {
    if let [only] = parity {
        return exclusive_or(data.iter().copied(), only);
    }
    let (width, mut padded) = (parity[0].len(), Vec::new());
    let column_bytes = width.min(COLUMN_BYTES);
    let mut encoder = ReedSolomonEncoder::new(data.len(), parity.len(), column_bytes).expect(FITS);
    for start in (0..width).step_by(COLUMN_BYTES) {
        for stretch in data {
            let column = fill_up(stretch.get(start..).unwrap_or(&[]), column_bytes, &mut padded);
            encoder.add_original_shard(column).expect(FITS);
        }
        let encoded = encoder.encode().expect(FITS);
        for (column, out) in encoded.recovery_iter().zip(parity.iter_mut()) {
            let out = &mut out[start..width.min(start + column_bytes)];
            out.copy_from_slice(&column[..out.len()]);
        }
    }
}

/// Fills `out` with the stretch at `wanted` in the order of [`ParityGroup::stretches`]. `known` are
/// as many others as the group has data, each with its place.
pub fn rebuild(group: &ParityGroup, known: &[(usize, &[u8])], wanted: usize, out: &mut [u8]) {
    let (data_count, parity_count, width) = (group.data.len(), group.parity.len(), group.width());
    if parity_count == 1 {
        return exclusive_or(known.iter().map(|(_, bytes)| *bytes), out);
    }
    // Each run of the decoder has a large fixed cost, so its columns are as wide as memory allows.
    let column_bytes = width.min(DECODER_BYTES / (data_count + parity_count).next_power_of_two());
    let mut decoder = ReedSolomonDecoder::new(data_count, parity_count, column_bytes).expect(FITS);
    for (out, start) in out.chunks_mut(column_bytes).zip((0..).step_by(column_bytes)) {
        let columns = known.iter().map(|(place, bytes)| {
            let rest = bytes.get(start..).unwrap_or(&[]);
            (*place, &rest[..rest.len().min(column_bytes)])
        });
        rebuild_column(&mut decoder, group, column_bytes, &Vec::from_iter(columns), wanted, out);
    }
}

fn rebuild_column(
    decoder: &mut ReedSolomonDecoder,
    group: &ParityGroup,
    width: usize,
    known: &[(usize, &[u8])],
    wanted: usize,
    out: &mut [u8],
) {
    let (data_count, mut padded) = (group.data.len(), Vec::new());
    for (place, bytes) in known {
        let bytes = fill_up(bytes, width, &mut padded);
        match place.checked_sub(data_count) {
            None => decoder.add_original_shard(*place, bytes),
            Some(rank) => decoder.add_recovery_shard(rank, bytes),
        }
        .expect(FITS);
    }
    let decoded = decoder.decode().expect(FITS);
    let data_at = |place: usize| {
        let given = known.iter().find(|(at, _)| *at == place).map(|(_, bytes)| *bytes);
        given.or_else(|| decoded.restored_original(place)).expect("it was known or decoded")
    };
    let Some(rank) = wanted.checked_sub(data_count) else {
        return out.copy_from_slice(&data_at(wanted)[..out.len()]);
    };
    let mut others = vec![0; out.len() * (group.parity.len() - 1)];
    let mut parity: Vec<_> = others.chunks_mut(out.len()).collect();
    parity.insert(rank, out);
    encode(&Vec::from_iter((0..data_count).map(data_at)), &mut parity);
}

/// The first `bytes` of `content`, with zeros where it is shorter.
fn fill_up<'a>(content: &'a [u8], bytes: usize, room: &'a mut Vec<u8>) -> &'a [u8] {
    content.get(..bytes).unwrap_or_else(|| {
        content.clone_into(room);
        room.resize(bytes, 0);
        room
    })
}

/// That is all the code does for one parity stretch, without its decoder's fixed costs.
fn exclusive_or<'a>(stretches: impl Iterator<Item = &'a [u8]>, out: &mut [u8]) {
    out.fill(0);
    for stretch in stretches {
        let length = stretch.len().min(out.len());
        let ((words, tail), (out_words, out_tail)) =
            (stretch[..length].as_chunks(), out[..length].as_chunks_mut());
        for (word, sum) in words.iter().zip(out_words) {
            *sum = (u128::from_ne_bytes(*word) ^ u128::from_ne_bytes(*sum)).to_ne_bytes();
        }
        tail.iter().zip(out_tail).for_each(|(byte, sum)| *sum ^= byte);
    }
}
