//! `INCREMENTAL.` files, which hold only some blocks of a relation segment.
//!
//! The layout is a magic number, the count of stored blocks, the truncation
//! length and the block numbers, all `u32`; then, unless no block is stored,
//! zeros up to a block boundary and the blocks themselves.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::decode::u32_at;
use crate::error::{Result, invalid, require};
use crate::{BLOCK_BYTES, BlockNumber};

const NAME_PREFIX: &str = "INCREMENTAL.";
const MAGIC: u32 = 0xD3AE_1F0D;

/// The path under which the incremental form of a file is stored.
pub fn stored_path(path: &Path) -> PathBuf {
    let mut name = OsString::from(NAME_PREFIX);
    name.push(path.file_name().unwrap_or_default());
    path.with_file_name(name)
}

/// The path of the file that an incremental file stands for.
///
/// As in pg_combinebackup, the prefix means nothing outside `global`, the
/// database directories and the tablespaces.
pub fn original_path(path: &Path) -> Option<PathBuf> {
    let name = path.file_name()?.as_bytes().strip_prefix(NAME_PREFIX.as_bytes())?;
    let mut directories = path.parent()?.iter().map(OsStrExt::as_bytes);
    let is_special = matches!(
        (directories.next()?, directories.next()),
        (b"global", None) | (b"base" | b"pg_tblspc", Some(_))
    );
    // What is left of "INCREMENTAL..." must not lead out of the directory.
    let is_file_name = !matches!(name, b"" | b"." | b"..");
    (is_special && is_file_name).then(|| path.with_file_name(OsStr::from_bytes(name)))
}

/// What an incremental file holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// Below this length, blocks that are not stored come from earlier backups.
    pub truncation_blocks: u32,
    /// The stored blocks, relative to the segment, in the order of their data.
    pub blocks: Vec<BlockNumber>,
}

impl Header {
    /// How much of a file [`Header::length`] needs.
    pub const PREFIX_BYTES: usize = 12;

    /// The length of the whole header with its padding, from the start of the file.
    ///
    /// It is checked against `file_bytes`, so it is safe to allocate.
    pub fn length(prefix: &[u8], file_bytes: u64, segment_blocks: u32) -> Result<usize> {
        require_bytes(prefix, Self::PREFIX_BYTES)?;
        let (magic, count) = (u32_at(prefix, 0), u32_at(prefix, 4));
        require!(magic == MAGIC, "the incremental file has magic {magic:#010x}, not {MAGIC:#010x}");
        require!(
            count <= segment_blocks,
            "the incremental file stores {count} blocks, but a segment has only {segment_blocks}"
        );
        let expected = file_bytes_for(count.into());
        require!(
            file_bytes == expected,
            "the incremental file has {file_bytes} bytes, but its {count} blocks need {expected}"
        );
        usize::try_from(header_bytes_for(count.into()))
            .map_err(|_| invalid!("a list of {count} blocks does not fit in memory"))
    }

    /// Reads the header from at least the first [`Header::length`] bytes of the file.
    ///
    /// Pass `u32::MAX` as `segment_blocks` if the segment size is not known.
    pub fn parse(header: &[u8], file_bytes: u64, segment_blocks: u32) -> Result<Self> {
        require_bytes(header, Self::length(header, file_bytes, segment_blocks)?)?;
        let (count, truncation_blocks) = (u32_at(header, 4), u32_at(header, 8));
        require!(
            truncation_blocks <= segment_blocks,
            "the incremental file has a truncation length of {truncation_blocks} blocks, \
             but a segment has only {segment_blocks}"
        );
        let numbers = header[Self::PREFIX_BYTES..].as_chunks().0.iter().take(count as usize);
        let blocks: Vec<_> = numbers.map(|&bytes| BlockNumber(u32::from_le_bytes(bytes))).collect();

        let mut sorted = blocks.clone();
        sorted.sort_unstable();
        if let Some(highest) = sorted.last() {
            require!(
                highest.0 < segment_blocks,
                "the incremental file stores block {highest}, but a segment has only {segment_blocks}"
            );
        }
        for pair in sorted.windows(2) {
            require!(pair[0] != pair[1], "the incremental file stores block {} twice", pair[0]);
        }
        Ok(Self { truncation_blocks, blocks })
    }

    /// The header with its padding; the blocks follow directly.
    pub fn encode(&self) -> Vec<u8> {
        let count = u32::try_from(self.blocks.len()).expect("block numbers are distinct u32s");
        let prefix = [MAGIC, count, self.truncation_blocks];
        let words = prefix.into_iter().chain(self.blocks.iter().map(|block| block.0));
        let mut bytes: Vec<u8> = words.flat_map(u32::to_le_bytes).collect();
        bytes.resize(self.header_bytes() as usize, 0);
        bytes
    }

    /// The offset of the first stored block.
    pub fn header_bytes(&self) -> u64 {
        header_bytes_for(self.blocks.len() as u64)
    }

    /// The length of the incremental file.
    pub fn file_bytes(&self) -> u64 {
        file_bytes_for(self.blocks.len() as u64)
    }

    /// The length of the reconstructed file.
    pub fn length_blocks(&self) -> u32 {
        let ends = self.blocks.iter().map(|block| block.0.saturating_add(1));
        ends.fold(self.truncation_blocks, u32::max)
    }
}

fn header_bytes_for(count: u64) -> u64 {
    let unpadded = Header::PREFIX_BYTES as u64 + 4 * count;
    if count == 0 { unpadded } else { unpadded.next_multiple_of(BLOCK_BYTES as u64) }
}

fn file_bytes_for(count: u64) -> u64 {
    header_bytes_for(count) + count * BLOCK_BYTES as u64
}

fn require_bytes(header: &[u8], needed: usize) -> Result<()> {
    let found = header.len();
    require!(found >= needed, "the incremental header has {found} bytes, but needs {needed}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::subsequence;

    use super::*;
    use crate::testing::{assert_refused, damaged};

    fn header(truncation_blocks: u32, blocks: impl IntoIterator<Item = u32>) -> Header {
        Header { truncation_blocks, blocks: blocks.into_iter().map(BlockNumber).collect() }
    }

    fn reparse(header: &Header, segment_blocks: u32) -> Result<Header> {
        Header::parse(&header.encode(), header.file_bytes(), segment_blocks)
    }

    #[test]
    fn only_a_header_with_blocks_is_padded() {
        assert_eq!(header(5, []).encode(), b"\x0d\x1f\xae\xd3\0\0\0\0\x05\0\0\0");
        assert_eq!(header(5, [2]).file_bytes(), 16384);
        assert_eq!(header(0, 0..2045).header_bytes(), 8192);
        assert_eq!(header(0, 0..2046).header_bytes(), 16384);
    }

    #[test]
    fn stored_blocks_can_lengthen_the_file() {
        assert_eq!(header(5, [2]).length_blocks(), 5);
        assert_eq!(header(5, [9, 2]).length_blocks(), 10);
    }

    #[test]
    fn each_mistake_is_named() {
        let bytes = header(1, [0]).encode();
        assert_refused(Header::length(&bytes[..11], 16384, 4), "11 bytes, but needs 12");
        assert_refused(Header::length(&bytes[1..], 16384, 4), "magic");
        assert_refused(
            Header::length(&bytes, 16383, 4),
            "16383 bytes, but its 1 blocks need 16384",
        );
        assert_refused(Header::parse(&bytes[..16], 16384, 4), "16 bytes, but needs 8192");
        assert_refused(reparse(&header(0, 0..5), 4), "stores 5 blocks");
        assert_refused(reparse(&header(5, []), 4), "truncation length of 5");
        assert_refused(reparse(&header(4, [4, 0]), 4), "stores block 4, but");
        assert_refused(reparse(&header(4, [1, 0, 1]), 4), "block 1 twice");
        assert_refused(reparse(&header(0, [u32::MAX]), u32::MAX), "stores block 4294967295");
    }

    #[test]
    fn the_prefix_counts_only_where_relations_lie() {
        for (path, is_special) in [
            ("global/1262", true),
            ("base/5/77.1", true),
            ("pg_tblspc/9/PG_18_202506291/5/77", true),
            ("77", false),
            ("base/77", false),
            ("global/x/77", false),
            ("log/5/77", false),
        ] {
            let path = Path::new(path);
            assert_eq!(original_path(&stored_path(path)).as_deref(), is_special.then_some(path));
        }
        assert_eq!(stored_path(Path::new("base/5/77.1")), Path::new("base/5/INCREMENTAL.77.1"));
        for path in
            ["base/5/77", "base/5/INCREMENTAL.", "base/5/INCREMENTAL..", "base/5/INCREMENTAL..."]
        {
            assert_eq!(original_path(Path::new(path)), None, "{path}");
        }
    }

    proptest! {
        #[test]
        fn headers_round_trip_in_any_order(
            truncation in 0..=3000_u32,
            blocks in subsequence(Vec::from_iter(0..3000), 0..3000).prop_shuffle(),
        ) {
            let header = header(truncation, blocks);
            prop_assert_eq!(reparse(&header, 3000), Ok(header));
        }

        #[test]
        fn whatever_is_accepted_fits_the_file_and_the_segment(
            mut bytes in damaged(&header(9, [1, 8, 9]).encode()[..24]),
        ) {
            bytes.resize(BLOCK_BYTES, 0);
            if let Ok(header) = Header::parse(&bytes, 4 * 8192, 200) {
                prop_assert!(header.file_bytes() == 4 * 8192 && header.length_blocks() <= 200);
            }
        }
    }
}
