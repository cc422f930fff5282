//! CRC-32C, and the arithmetic that joins the values of ranges.

use std::fmt;
use std::ops::Range;

/// Castagnoli's polynomial, reflected: bit 31 is the coefficient of x^0.
const POLYNOMIAL: u32 = 0x82F6_3B78;
const ONE: u32 = 1 << 31;
/// Entry k is x^(8 * 2^k): multiplying by it moves a CRC past 2^k bytes.
const FORWARD: [u32; 64] = squares(ONE >> 8);

/// The same for x^-8, which moves a CRC back.
const BACKWARD: [u32; 64] = {
    let inverse_of_x = (ONE ^ POLYNOMIAL) << 1 | 1;
    squares(squares(inverse_of_x)[3])
};

/// The CRC-32C of some bytes. The default is that of none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Crc(pub u32);

impl Crc {
    /// The checksum of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(crc_fast::crc32_iscsi(bytes))
    }

    /// The checksum of these bytes followed by `next_bytes` others, whose checksum is `next`.
    ///
    /// The crates' own functions rebuild their matrices on every call, which costs more than
    /// checksumming a block.
    #[must_use]
    pub fn followed_by(self, next: Self, next_bytes: u64) -> Self {
        Self(shift(self.0, next_bytes, &FORWARD) ^ next.0)
    }
}

/// The checksum of a file that is described by overlays instead of being read. It starts as zeros.
///
/// A CRC is linear, so bytes that are laid over the file a second time cancel out.
pub struct Overlay {
    file_bytes: u64,
    /// Without the CRC's initial value and final inversion.
    linear: u32,
}

impl Overlay {
    /// A file of `file_bytes` zeros.
    pub fn new(file_bytes: u64) -> Self {
        Self { file_bytes, linear: 0 }
    }

    /// XORs `range` with bytes whose checksum is `crc`. What lies beyond the end of the file must
    /// cancel out before [`Overlay::finish`].
    pub fn toggle(&mut self, range: Range<u64>, crc: Crc) {
        let linear = crc.0 ^ of_zeros(range.end - range.start);
        let powers = if range.end <= self.file_bytes { &FORWARD } else { &BACKWARD };
        self.linear ^= shift(linear, self.file_bytes.abs_diff(range.end), powers);
    }

    /// The checksum of the result.
    pub fn finish(self) -> Crc {
        Crc(self.linear ^ of_zeros(self.file_bytes))
    }
}

fn of_zeros(bytes: u64) -> u32 {
    !shift(u32::MAX, bytes, &FORWARD)
}

impl fmt::Display for Crc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

fn shift(mut value: u32, mut bytes: u64, powers: &[u32; 64]) -> u32 {
    while bytes != 0 && value != 0 {
        value = multiply(value, powers[bytes.trailing_zeros() as usize]);
        bytes &= bytes - 1;
    }
    value
}

const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        if a & ONE != 0 {
            product ^= b;
        }
        a <<= 1;
        b = (b >> 1) ^ ((b & 1) * POLYNOMIAL);
    }
    product
}

const fn squares(first: u32) -> [u32; 64] {
    let mut table = [first; 64];
    let mut k = 1;
    while k < 64 {
        table[k] = multiply(table[k - 1], table[k - 1]);
        k += 1;
    }
    table
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn matches_the_standard_check_value() {
        assert_eq!(Crc::of(b"123456789"), Crc(0xE306_9283));
    }

    proptest! {
        #[test]
        fn joined_ranges_equal_the_whole(a in vec(any::<u8>(), 0..9000), b in vec(any::<u8>(), 0..9000)) {
            let joined = Crc::of(&a).followed_by(Crc::of(&b), b.len() as u64);
            prop_assert_eq!(joined, Crc::of(&[a, b].concat()));
        }

        #[test]
        fn an_overlay_follows_a_cut_a_growth_and_a_replacement(
            old in vec(any::<u8>(), 100..900), patch in vec(any::<u8>(), 50), size in 80..1200usize
        ) {
            let (mut new, mut overlay) = (old.clone(), Overlay::new(size as u64));
            new.resize(size, 0);
            new[20..70].copy_from_slice(&patch);
            for dropped in [0..old.len(), 20..70, size.min(old.len())..old.len()] {
                overlay.toggle(dropped.start as u64..dropped.end as u64, Crc::of(&old[dropped]));
            }
            overlay.toggle(20..70, Crc::of(&patch));
            prop_assert_eq!(overlay.finish(), Crc::of(&new));
        }

        #[test]
        fn two_crates_agree_at_any_length_and_alignment(bytes in vec(any::<u8>(), 64..9000), skipped in 0..64usize) {
            prop_assert_eq!(Crc::of(&bytes[skipped..]), Crc(crc32c::crc32c(&bytes[skipped..])));
        }

        #[test]
        fn joining_agrees_with_the_crate_at_any_length(a: u32, b: u32, length in 1..1u64 << 45) {
            let expected = crc32c::crc32c_combine(a, b, length as usize);
            prop_assert_eq!(Crc(a).followed_by(Crc(b), length), Crc(expected));
        }
    }
}
