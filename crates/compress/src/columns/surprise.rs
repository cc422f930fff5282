//! How unlike a real column a few values are. Real ones get next to nothing; a wrong cut through the
//! rows gives numbers that nobody stores.

use crate::values::word_at;

/// The bytes from a value's start on, and its length.
pub type SampleValue<'a> = (&'a [u8], usize);

/// For each value that is not like the others.
const OUTLIER: usize = 3;
/// More values than these prove nothing more.
const WITNESSES_MAX: usize = 12;
const UNUSUAL: usize = 5;
const UNLIKELY: usize = 12;

pub fn of_numbers(values: &[SampleValue<'_>], width: usize) -> usize {
    let unused = 64 - 8 * width;
    let words = values.iter().map(|(bytes, _)| (word_at(bytes, 0) << unused) as i64 >> unused);
    if words.clone().all(|word| word == 0) {
        return values.len().min(if width < 4 { UNUSUAL } else { 2 });
    }
    let outliers =
        |is_usual: fn(i64) -> bool| OUTLIER * words.clone().filter(|it| !is_usual(*it)).count();
    let gaps = gaps(words.clone(), values.len());
    let likeliest = match width {
        1 => outliers(|it| it & !1 == 0).min(UNUSUAL + outliers(|it| it >= b' '.into())),
        2 => 1 + gaps + outliers(|it| it.unsigned_abs() < 1 << 13),
        4 => (gaps + outliers(|it| it.unsigned_abs() < 1 << 28))
            .min(outliers(|it| is_usual_float(f32::from_bits(it as u32).into()))),
        // What is not small is mostly a timestamp, of some centuries around 2000.
        _ => (gaps + outliers(|it| it.unsigned_abs() < 1 << 53))
            .saturating_add(outliers(|it| !(1 << 33..1 << 45).contains(&it.unsigned_abs())).min(3))
            .min(outliers(|it| is_usual_float(f64::from_bits(it as u64)))),
    };
    let anything = (width * values.len().min(WITNESSES_MAX)).div_ceil(2) + 2;
    let noise = if likeliest > UNUSUAL && is_noise(values, width) { UNUSUAL } else { anything };
    likeliest.min(noise).min(anything)
}

fn is_usual_float(value: f64) -> bool {
    value.to_bits() == 0 || (1e-7..1e12).contains(&value.abs())
}

/// The bits that vary in a number lie together, at its low end. In two numbers side by side they do not.
fn gaps(words: impl Iterator<Item = i64>, count: usize) -> usize {
    let sizes = words.filter(|word| *word != 0).map(i64::unsigned_abs);
    let (any, all) = sizes.fold((0, u64::MAX), |(any, all), it| (any | it, all & it));
    let varying = any & !all;
    let still = !(varying >> (varying.trailing_zeros() % 64));
    let has_gap = (still & still >> 1 & still >> 2 & still >> 3).trailing_zeros()
        < 64 - varying.leading_zeros() - varying.trailing_zeros() % 64;
    // Midnights, in microseconds, end in 13 zeros.
    let is_shifted = any.trailing_zeros() >= if any >> 40 == 0 { 8 } else { 16 };
    if has_gap && count >= WITNESSES_MAX || is_shifted { UNLIKELY.min(2 * count) } else { 0 }
}

/// Like a hash or a uuid. The low end of a wide one may be a counter.
fn is_noise(values: &[SampleValue<'_>], width: usize) -> bool {
    let start = width.saturating_sub(6);
    let bytes = values.iter().flat_map(|(bytes, _)| &bytes[start..width]);
    let (zeros, high) = bytes.fold((0, 0), |(zeros, high), byte| {
        (zeros + usize::from(*byte == 0), high + usize::from(*byte >> 7))
    });
    let count = values.len() * (width - start);
    width >= 4 && zeros * 32 < count && high * 4 > count
}

/// Headers that lead on in every row are no accident, if their lengths differ or letters follow.
pub fn of_texts(values: &[SampleValue<'_>]) -> usize {
    let is_letters =
        |(bytes, length): &SampleValue<'_>| bytes[1..*length].iter().take(16).all(|it| *it >= b' ');
    let is_varied = values.len() >= 4 && values.windows(2).any(|pair| pair[0].1 != pair[1].1);
    if is_varied || values.iter().all(is_letters) { 0 } else { 1 + values[0].1 / 8 }
}
