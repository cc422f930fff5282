//! The header and checksum of a relation page.
//!
//! The checksum runs 32 independent lanes over the page, a row of 32 words at a
//! time. The loops here are shaped so that the compiler keeps the lanes in
//! vector registers, and are compiled once for each instruction set.

mod layout;

pub use self::layout::{Bounds, HEADER_BYTES, LinePointer};
use crate::decode::{u16_at, u32_at};
use crate::{BLOCK_BYTES, BlockNumber, Lsn};

type RelationPage = [u8; BLOCK_BYTES];
type Lanes = [u32; LANES];
type ChecksumRow = [u8; ROW_BYTES];

const LANES: usize = 32;
const ROW_BYTES: usize = 4 * LANES;
const CHECKSUM_OFFSET: usize = 8;
/// `pd_upper`, which is zero only in a page that was never initialised.
const UPPER_OFFSET: usize = 14;
const FNV_PRIME: u32 = 16_777_619;

/// Each step of a lane waits for the multiplication before it; working on
/// several pages at once fills that wait.
const PAGES_AT_ONCE: usize = 4;

#[rustfmt::skip]
const SEEDS: Lanes = [
    0x5B1F36E9, 0xB8525960, 0x02AB50AA, 0x1DE66D2A, 0x79FF467A, 0x9BB9F8A3, 0x217E7CD2, 0x83E13D2C,
    0xF8D4474F, 0xE39EB970, 0x42C6AE16, 0x993216FA, 0x7B093B5D, 0x98DAFF3C, 0xF718902A, 0x0B1C9CDB,
    0xE58F764B, 0x187636BC, 0x5D7B3BB1, 0xE73DE7DE, 0x92BEC979, 0xCCA6C0B2, 0x304A0979, 0x85AA43D4,
    0x783125BB, 0x6CA8EAA2, 0xE407EAC6, 0x4B5CFC3E, 0x9FBF8C76, 0x15CA20BE, 0xF2CA9FD3, 0x959BD756,
];

/// The checksum that the page should carry as block `block` of its fork.
pub fn checksum(page: &[u8; BLOCK_BYTES], block: BlockNumber) -> u16 {
    let [hash] = hash_pages(std::array::from_ref(page));
    reduce(hash, block)
}

/// The end of the last WAL record that changed the page.
pub fn lsn(page: &[u8; BLOCK_BYTES]) -> Lsn {
    Lsn::from_halves(u32_at(page, 0), u32_at(page, 4))
}

/// Whether the page is all zeros, or is initialised and has the right checksum.
pub fn is_valid(page: &[u8; BLOCK_BYTES], block: BlockNumber) -> bool {
    is_valid_given(page, checksum(page, block))
}

/// Returns the indexes, ascending, of the whole pages that fail [`is_valid`].
///
/// `first` is the position in the fork of the buffer's first page.
pub fn invalid_pages(pages: &[u8], first: BlockNumber) -> Vec<usize> {
    let (pages, _partial) = pages.as_chunks::<BLOCK_BYTES>();
    let (groups, rest) = pages.as_chunks::<PAGES_AT_ONCE>();
    let grouped = groups.iter().flat_map(hash_pages);
    let single = rest.iter().flat_map(|page| hash_pages(std::array::from_ref(page)));
    let mut invalid = Vec::new();
    for (index, (page, hash)) in pages.iter().zip(grouped.chain(single)).enumerate() {
        let block = BlockNumber(first.0.wrapping_add(index as u32));
        if !is_valid_given(page, reduce(hash, block)) {
            invalid.push(index);
        }
    }
    invalid
}

fn is_valid_given(page: &RelationPage, checksum: u16) -> bool {
    if u16_at(page, UPPER_OFFSET) == 0 {
        *page == [0; BLOCK_BYTES]
    } else {
        u16_at(page, CHECKSUM_OFFSET) == checksum
    }
}

fn reduce(hash: u32, block: BlockNumber) -> u16 {
    ((hash ^ block.0) % 65535 + 1) as u16
}

#[allow(unsafe_code)]
fn hash_pages<const N: usize>(pages: &[RelationPage; N]) -> [u32; N] {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") {
        // SAFETY: the function needs only AVX-512F, which was just detected.
        return unsafe { hash_pages_avx512(pages) };
    } else if is_x86_feature_detected!("avx2") {
        // SAFETY: the function needs only AVX2, which was just detected.
        return unsafe { hash_pages_avx2(pages) };
    }
    hash_pages_portable(pages)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn hash_pages_avx512<const N: usize>(pages: &[RelationPage; N]) -> [u32; N] {
    hash_pages_portable(pages)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn hash_pages_avx2<const N: usize>(pages: &[RelationPage; N]) -> [u32; N] {
    hash_pages_portable(pages)
}

/// Always inlined, so that it is compiled with its caller's instruction set.
#[inline(always)]
fn hash_pages_portable<const N: usize>(pages: &[RelationPage; N]) -> [u32; N] {
    let mut states = [SEEDS; N];
    // Cancelling the stored checksum in the seed is the same as reading it as zero.
    for (lanes, page) in states.iter_mut().zip(pages) {
        lanes[CHECKSUM_OFFSET / 4] ^= u32::from(u16_at(page, CHECKSUM_OFFSET));
    }
    for row in 0..BLOCK_BYTES / ROW_BYTES {
        for (lanes, page) in states.iter_mut().zip(pages) {
            mix(lanes, &page.as_chunks().0[row]);
        }
    }
    let mut hashes = [0; N];
    for (hash, lanes) in hashes.iter_mut().zip(&mut states) {
        mix(lanes, &[0; ROW_BYTES]);
        mix(lanes, &[0; ROW_BYTES]);
        *hash = lanes.iter().fold(0, |hash, lane| hash ^ lane);
    }
    hashes
}

#[inline(always)]
fn mix(lanes: &mut Lanes, row: &ChecksumRow) {
    for (lane, word) in lanes.iter_mut().zip(row.as_chunks().0) {
        let mixed = *lane ^ u32::from_le_bytes(*word);
        *lane = mixed.wrapping_mul(FNV_PRIME) ^ (mixed >> 17);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// The algorithm word by word, as PostgreSQL describes it.
    fn plain_checksum(page: &RelationPage, block: u32) -> u16 {
        let mut bytes = [&page[..], &[0; 256]].concat();
        bytes[8..10].fill(0);
        let mut lanes = SEEDS;
        for word in 0..bytes.len() / 4 {
            let mixed = lanes[word % 32] ^ u32_at(&bytes, 4 * word);
            lanes[word % 32] = mixed.wrapping_mul(FNV_PRIME) ^ (mixed >> 17);
        }
        (lanes.iter().fold(block, |hash, lane| hash ^ lane) % 65535 + 1) as u16
    }

    fn noise(mut seed: u64) -> RelationPage {
        let mut page = std::array::from_fn(|_| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 56) as u8
        });
        page[UPPER_OFFSET] |= 1;
        page
    }

    #[test]
    fn the_checksum_depends_on_the_block_number() {
        assert_eq!(checksum(&[0xFF; BLOCK_BYTES], BlockNumber(0)), 0x0E1C);
        assert_eq!(checksum(&[0xFF; BLOCK_BYTES], BlockNumber(131_072)), 0x0E1A);
    }

    #[test]
    fn the_lsn_has_its_high_half_first() {
        let mut page = [0; BLOCK_BYTES];
        (page[0], page[4]) = (1, 2);
        assert_eq!(lsn(&page), Lsn(0x1_0000_0002));
    }

    #[test]
    fn an_uninitialised_page_must_be_all_zeros() {
        let mut page = [0; BLOCK_BYTES];
        assert!(is_valid(&page, BlockNumber(3)));
        page[BLOCK_BYTES - 1] = 1;
        let matching = checksum(&page, BlockNumber(3));
        page[8..10].copy_from_slice(&matching.to_le_bytes());
        assert!(!is_valid(&page, BlockNumber(3)));
    }

    proptest! {
        #[test]
        fn the_selected_and_portable_code_agree_with_the_description(seed: u64, block: u32) {
            let (page, number) = (noise(seed), BlockNumber(block));
            let expected = plain_checksum(&page, block);
            prop_assert_eq!(checksum(&page, number), expected);
            prop_assert_eq!(reduce(hash_pages_portable(&[page])[0], number), expected);
        }

        #[test]
        fn exactly_the_wrong_pages_are_reported(
            pages in vec(any::<(u64, bool)>(), 0..11),
            first in 0..u32::MAX - 11,
            partial_bytes in 0..BLOCK_BYTES,
        ) {
            let mut buffer = Vec::new();
            for (&(seed, is_wrong), block) in pages.iter().zip(first..) {
                let mut page = noise(seed);
                let stored = plain_checksum(&page, block) ^ u16::from(is_wrong);
                page[8..10].copy_from_slice(&stored.to_le_bytes());
                buffer.extend(page);
            }
            buffer.extend(vec![1; partial_bytes]);
            let wrong: Vec<_> = (0..pages.len()).filter(|&index| pages[index].1).collect();
            prop_assert_eq!(invalid_pages(&buffer, BlockNumber(first)), wrong);
        }
    }
}
