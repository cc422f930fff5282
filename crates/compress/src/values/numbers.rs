//! Numbers as byte planes, after what they have in common is taken out.
//!
//! Each becomes its distance from the least, or its step from the one before, divided by what those
//! share. The division is a multiplication that wraps, so it can be undone even where it is not exact.

use bytemuck::Pod;
use num_traits::{AsPrimitive, PrimInt, WrappingAdd, WrappingMul, WrappingSub};

use crate::error::Malformed;
use crate::strands::{StrandReader, Strands};

const SAMPLE_STRETCHES: usize = 4;
const STRETCH_VALUES: usize = 64;
/// Steps also hide repeats from the codec, so they have to be this much cheaper.
const STEP_HANDICAP: f32 = 1.05;

/// Signed, so that small negative numbers stay small. The loops over each width become vector code.
pub trait Integer:
    Pod + PrimInt + WrappingAdd + WrappingSub + WrappingMul + AsPrimitive<u64> + AsPrimitive<u8>
{
    const BYTES: usize = size_of::<Self>();

    /// The low end of `word`.
    fn of(word: u64) -> Self;

    #[inline(always)]
    fn word(self) -> u64 {
        self.as_()
    }

    /// 0, -1, 1, -2 become 0, 1, 2, 3.
    #[inline(always)]
    fn to_zigzag(self) -> Self {
        self << 1 ^ self >> (8 * Self::BYTES - 1)
    }

    #[inline(always)]
    fn undo_zigzag(self) -> Self {
        self.unsigned_shr(1) ^ Self::zero().wrapping_sub(&(self & Self::one()))
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Integer for $type {
            #[inline(always)]
            fn of(word: u64) -> Self {
                word as Self
            }
        }
    )*};
}

integers!(i8, i16, i32, i64);

/// How numbers become what the planes hold.
#[derive(Clone, Copy)]
struct Reduction<T> {
    has_steps: bool,
    /// The least number, or the one before the first.
    base: T,
    shift: usize,
    /// Odd.
    divisor: u64,
}

/// Room for numbers of any width.
#[derive(Default)]
pub struct NumberRoom(Vec<u64>);

impl NumberRoom {
    /// With stale content.
    pub fn of<T: Integer>(&mut self, count: usize) -> &mut [T] {
        let words = (count * T::BYTES).div_ceil(8);
        if self.0.len() < words {
            self.0.resize(words, 0);
        }
        &mut bytemuck::cast_slice_mut(&mut self.0)[..count]
    }
}

pub fn encode<T: Integer>(values: &[T], room: &mut NumberRoom, strands: &mut Strands) {
    let reduced = room.of(values.len());
    let (reduction, reduced) = Reduction::apply(values, reduced);
    let fold = |(any, all): (T, T), it: &T| (any | *it, all & *it);
    let (any, all) = reduced.iter().fold((T::zero(), !T::zero()), fold);
    let varying = (0..T::BYTES).filter(|plane| ((any & !all).word() >> (8 * plane)) as u8 != 0);
    let fixed = varying.clone().fold(all.word(), |fixed, plane| fixed & !(0xFF << (8 * plane)));
    let Reduction { has_steps, base, shift, divisor } = reduction;
    let small =
        [varying.clone().map(|it| 1 << it).sum(), has_steps.into(), shift as u8, 0, 0, 0, 0, 0];
    for number in [u64::from_le_bytes(small), base.word(), divisor, fixed] {
        strands.number(number);
    }
    for plane in varying {
        strands.plane(reduced.iter().map(|it| it.unsigned_shr(8 * plane as u32).as_()));
    }
}

/// Fills `values`.
pub fn decode<T: Integer>(
    reader: &mut StrandReader<'_>,
    values: &mut [T],
) -> Result<(), Malformed> {
    let [varying, has_steps, shift, ..] = reader.number()?.to_le_bytes();
    let (base, divisor, fixed) =
        (T::of(reader.number()?), reader.number()?, T::of(reader.number()?));
    let factor = T::of(divisor.wrapping_shl(shift.into()));
    let expand = |reduced: T| base.wrapping_add(&reduced.wrapping_mul(&factor));
    if varying == 0 && has_steps == 0 {
        values.fill(expand(fixed));
        return Ok(());
    }
    values.fill(fixed);
    for plane in (0..T::BYTES).filter(|plane| varying >> plane & 1 == 1) {
        let bytes =
            Some(reader.strand()?).filter(|it| it.len() == values.len()).ok_or(Malformed)?;
        for (value, byte) in values.iter_mut().zip(bytes) {
            *value = *value | T::of((*byte).into()) << (8 * plane);
        }
    }
    if has_steps != 0 {
        let mut last = base;
        for value in values {
            last = last.wrapping_add(&value.undo_zigzag().wrapping_mul(&factor));
            *value = last;
        }
    } else if factor != T::one() {
        values.iter_mut().for_each(|value| *value = expand(*value));
    } else if base != T::zero() {
        values.iter_mut().for_each(|value| *value = base.wrapping_add(value));
    }
    Ok(())
}

pub fn is_constant<T: Integer>(values: &[T]) -> bool {
    let bytes: &[u8] = bytemuck::cast_slice(values);
    values.is_empty() || bytes[T::BYTES..] == bytes[..bytes.len() - T::BYTES]
}

impl<T: Integer> Reduction<T> {
    /// Of equal numbers, only one is reduced.
    fn apply<'a>(values: &[T], reduced: &'a mut [T]) -> (Self, &'a [T]) {
        let first = values.first().copied().unwrap_or(T::zero());
        if is_constant(values) {
            let reduced = reduced.get_mut(..1).unwrap_or_default();
            reduced.fill(T::zero());
            return (Self { has_steps: false, base: first, shift: 0, divisor: 1 }, reduced);
        }
        let (has_steps, divisor) = judge(values);
        let differences = values.iter().fold(T::zero(), |any, it| any | (*it ^ first));
        let (shift, inverse) = (differences.trailing_zeros() as usize, T::of(inverse_of(divisor)));
        let base = if has_steps {
            let step = |before: &T, value: &T| value.wrapping_sub(before) >> shift;
            let places = reduced[1..].iter_mut().zip(values.iter().zip(&values[1..]));
            match divisor {
                1 => places.for_each(|(it, (a, b))| *it = step(a, b).to_zigzag()),
                _ => places
                    .for_each(|(it, (a, b))| *it = step(a, b).wrapping_mul(&inverse).to_zigzag()),
            }
            // A counter then has only equal steps.
            reduced[0] = reduced[1];
            first.wrapping_sub(&values[1].wrapping_sub(&first))
        } else {
            let least = values.iter().copied().fold(first, Ord::min);
            let distance = |value: &T| value.wrapping_sub(&least).unsigned_shr(shift as u32);
            let places = reduced.iter_mut().zip(values);
            match divisor {
                1 => places.for_each(|(it, value)| *it = distance(value)),
                _ => places.for_each(|(it, value)| *it = distance(value).wrapping_mul(&inverse)),
            }
            least
        };
        (Self { has_steps, base, shift, divisor }, reduced)
    }
}

/// From a sample: whether steps are cheaper, and the odd part of what they share.
fn judge<T: Integer>(values: &[T]) -> (bool, u64) {
    let stretches = values.chunks(values.len().div_ceil(SAMPLE_STRETCHES).max(STRETCH_VALUES));
    let pairs = stretches.flat_map(|it| it.array_windows().take(STRETCH_VALUES));
    let pairs = pairs
        .map(|[before, value]| (value.word() as i64, value.wrapping_sub(before).word() as i64));
    let (values, steps): (Vec<_>, Vec<_>) = pairs.unzip();
    judge_sample(&values, &steps)
}

fn judge_sample(values: &[i64], steps: &[i64]) -> (bool, u64) {
    let least = values.iter().copied().min().unwrap_or(0);
    let distances = values.iter().map(|it| it.abs_diff(least));
    let sizes = steps.iter().map(|it| it.unsigned_abs()).chain(distances.clone());
    let shared = sizes.fold(0, greatest_common_divisor).max(1);
    // Few values share a factor by chance, which the others would not have.
    let mut distinct = Vec::new();
    let is_trusted = shared > 1
        && values.iter().any(|it| {
            distinct.extend((!distinct.contains(it)).then_some(*it));
            distinct.len() > 8
        });
    let shift = shared.trailing_zeros();
    let divisor = if is_trusted { shared >> shift } else { 1 };
    let inverse = inverse_of(divisor);
    let steps =
        steps.iter().map(|it| (it >> shift).wrapping_mul(inverse as i64).to_zigzag() as u64);
    let distances = distances.map(|it| (it >> shift).wrapping_mul(inverse));
    (plane_bits(steps) * STEP_HANDICAP < plane_bits(distances), divisor)
}

/// What these few numbers cost in planes, if only the frequency of each byte is known.
fn plane_bits(words: impl Iterator<Item = u64> + Clone) -> f32 {
    let (count, any) = words.clone().fold((0.0, 0), |(count, any), it| (count + 1.0, any | it));
    let bits = |plane: u32| {
        let mut counts = [0u16; 256];
        words.clone().for_each(|word| counts[usize::from((word >> (8 * plane)) as u8)] += 1);
        let repeated = counts.iter().filter(|it| **it > 1).map(|it| f32::from(*it));
        count * f32::log2(count) - repeated.map(|it| it * it.log2()).sum::<f32>()
    };
    (0..(64 - any.leading_zeros()).div_ceil(8)).map(bits).sum()
}

fn greatest_common_divisor(mut a: u64, mut b: u64) -> u64 {
    while a > 1 {
        (a, b) = (b % a, a);
    }
    if a == 1 { 1 } else { b }
}

/// Modulo 2^64, by Newton's method, which doubles the right bits with each round.
fn inverse_of(odd: u64) -> u64 {
    (0..5)
        .fold(odd, |inverse, _| inverse.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(inverse))))
}
