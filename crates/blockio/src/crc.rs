//! CRC-32C, and the arithmetic that joins the values of ranges.

use std::fmt;

/// Castagnoli's polynomial, reflected: bit 31 is the coefficient of x^0.
const POLYNOMIAL: u32 = 0x82F6_3B78;
const ONE: u32 = 1 << 31;
/// Entry k is x^(8 * 2^k): multiplying by it moves a CRC past 2^k bytes.
const FORWARD: [u32; 64] = squares(ONE >> 8);

/// The CRC-32C of some bytes. The default is that of none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct Crc(pub u32);

impl Crc {
    /// The checksum of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(crc32c::crc32c(bytes))
    }

    /// The checksum of these bytes followed by `next_bytes` others, whose checksum is `next`.
    ///
    /// The crate's own function rebuilds its matrices on every call, which costs more than
    /// checksumming a block.
    #[must_use]
    pub fn followed_by(self, next: Self, next_bytes: u64) -> Self {
        Self(shift(self.0, next_bytes, &FORWARD) ^ next.0)
    }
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
        fn joining_agrees_with_the_crate_at_any_length(a: u32, b: u32, length in 1..1u64 << 45) {
            let expected = crc32c::crc32c_combine(a, b, length as usize);
            prop_assert_eq!(Crc(a).followed_by(Crc(b), length), Crc(expected));
        }
    }
}
