//! The CRC-32C of a record. Most are so short that a library's way to its fast loop takes longer than
//! the loop would.

use super::item::RECORD_HEADER_BYTES;

const CRC_OFFSET: usize = 20;
/// From here on the library wins, since it runs three sums at once.
const SHORT_BYTES_MAX: usize = 768;

/// The checksum that belongs in `record`.
#[allow(unsafe_code)]
#[inline(always)]
pub fn checksum(record: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if record.len() <= SHORT_BYTES_MAX && is_x86_feature_detected!("sse4.2") {
        // SAFETY: the function needs only SSE 4.2, which was just detected.
        return unsafe { short(record) };
    }
    portable(record)
}

fn portable(record: &[u8]) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(&record[RECORD_HEADER_BYTES..]), &record[..CRC_OFFSET])
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse4.2")]
fn short(record: &[u8]) -> u32 {
    use std::arch::x86_64::{_mm_crc32_u8, _mm_crc32_u32, _mm_crc32_u64};
    let add = |sum: u32, bytes: &[u8]| {
        let (words, rest) = bytes.as_chunks();
        let sum =
            words.iter().fold(sum.into(), |sum, it| _mm_crc32_u64(sum, u64::from_le_bytes(*it)));
        let (halves, rest) = rest.as_chunks();
        let sum =
            halves.iter().fold(sum as u32, |sum, it| _mm_crc32_u32(sum, u32::from_le_bytes(*it)));
        rest.iter().fold(sum, |sum, byte| _mm_crc32_u8(sum, *byte))
    };
    !add(add(!0, &record[RECORD_HEADER_BYTES..]), &record[..CRC_OFFSET])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_cpu_agrees_with_the_portable_code() {
        let mut bytes = [0; 1000];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        for length in RECORD_HEADER_BYTES..bytes.len() {
            assert_eq!(checksum(&bytes[..length]), portable(&bytes[..length]), "{length}");
        }
    }
}
