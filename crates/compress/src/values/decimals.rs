//! Floats that were typed as decimals: 12.3 has 52 bits that look like noise, and 123 has 7.
//!
//! Each becomes a whole number, and the difference between its bits and those that the number gives
//! back, which is mostly zero. That takes one division, whose result IEEE 754 fixes for every machine.

use super::numbers::{self, Integer, NumberRoom};
use crate::error::Malformed;
use crate::strands::{StrandReader, Strands};

const PLACES_MAX: usize = 12;
const SAMPLE_VALUES: usize = 64;

/// So many places, as a power of ten.
#[derive(Clone, Copy)]
pub struct DecimalScale(usize, f64);

impl DecimalScale {
    fn new(places: usize) -> Self {
        Self(places, 10u64.pow(places as u32) as f64)
    }

    /// The fewest places that give nearly all of a sample.
    pub fn fit<T: Integer>(values: &[T]) -> Option<Self> {
        let sample = values.iter().step_by(values.len().div_ceil(SAMPLE_VALUES));
        let misses = |scale: &Self| {
            sample.clone().filter(|it| scale.bits_of(scale.whole(**it)) != **it).count()
        };
        let best = (0..=PLACES_MAX).map(Self::new).take_while(|_| T::BYTES >= 4).min_by_key(misses);
        best.filter(|it| misses(it) <= sample.len() / 4)
    }

    #[inline(always)]
    fn whole<T: Integer>(self, bits: T) -> T {
        let value = match T::BYTES {
            4 => f32::from_bits(bits.word() as u32).into(),
            _ => f64::from_bits(bits.word()),
        };
        // Adding this pushes the fraction out, and leaves the whole number in the low bits.
        const ROUNDER: f64 = (3u64 << 51) as f64;
        T::of((value * self.1 + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()))
    }

    #[inline(always)]
    fn bits_of<T: Integer>(self, whole: T) -> T {
        T::of(match T::BYTES {
            4 => ((f64::from(whole.word() as i32) / self.1) as f32).to_bits().into(),
            _ => (whole.word() as i64 as f64 / self.1).to_bits(),
        })
    }

    pub fn encode<T: Integer>(
        self,
        values: &[T],
        [own, room]: [&mut NumberRoom; 2],
        strands: &mut Strands,
    ) {
        let parts = own.of::<T>(values.len());
        parts.iter_mut().zip(values).for_each(|(whole, value)| *whole = self.whole(*value));
        strands.count(self.0);
        numbers::encode(parts, room, strands);
        for (part, value) in parts.iter_mut().zip(values) {
            *part = value.wrapping_sub(&self.bits_of(*part)).to_zigzag();
        }
        numbers::encode(parts, room, strands);
    }
}

pub fn decode<T: Integer>(
    reader: &mut StrandReader<'_>,
    room: &mut NumberRoom,
    values: &mut [T],
) -> Result<(), Malformed> {
    let (scale, wholes) =
        (DecimalScale::new(reader.count(PLACES_MAX)?), room.of::<T>(values.len()));
    numbers::decode(reader, wholes)?;
    numbers::decode(reader, values)?;
    for (value, whole) in values.iter_mut().zip(wholes) {
        *value = value.undo_zigzag().wrapping_add(&scale.bits_of(*whole));
    }
    Ok(())
}
