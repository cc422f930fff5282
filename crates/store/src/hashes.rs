//! Hashes of the blocks that a backup stores, from which a later one learns what changed.

use std::path::PathBuf;
use std::sync::LazyLock;

use postgres::BLOCK_BYTES;
use serde::{Deserialize, Serialize};

use crate::PIECE_BYTES;

/// The first 128 bits of a block's BLAKE3. Database users choose what pages hold, so a checksum
/// would let them hide a change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockHash(pub(crate) [u8; Self::BYTES]);

impl BlockHash {
    pub(crate) const BYTES: usize = 16;

    /// A larger file has no stored hashes, and is compared by reading the parent's blocks.
    pub const FILE_BYTES_MAX: u64 = 512 << 30;

    /// Hashes each block of `bytes`. A short last block counts as filled up with zeros.
    pub fn of_blocks(bytes: &[u8]) -> Vec<Self> {
        let (blocks, tail) = bytes.as_chunks();
        let mut hashes: Vec<_> = blocks.iter().map(Self::of).collect();
        if !tail.is_empty() {
            let mut block = [0; BLOCK_BYTES];
            block[..tail.len()].copy_from_slice(tail);
            hashes.push(Self::of(&block));
        }
        hashes
    }

    pub(crate) fn of(block: &[u8; BLOCK_BYTES]) -> Self {
        static OF_ZEROS: LazyLock<blake3::Hash> = LazyLock::new(|| blake3::hash(&[0; BLOCK_BYTES]));
        let digest = if *block == [0; BLOCK_BYTES] { *OF_ZEROS } else { blake3::hash(block) };
        Self(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes"))
    }
}

/// Where the hashes of one file lie: one for each stored block, in stored order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HashRange {
    /// The number of the meta file.
    pub(crate) pack: u32,
    /// The index of the file's first hash in it.
    pub(crate) first: u64,
}

/// The hashes of one file lie in one pack, so this is reached by a file of 512 GiB.
pub(crate) const PACK_BYTES_MAX: usize = (1 << 30) + PIECE_BYTES;

pub(crate) fn pack_path(pack: u32) -> PathBuf {
    format!("hashes-{pack:06}").into()
}

/// Gathers the hashes of many files into a few files of the meta tree.
#[derive(Default)]
pub struct HashPacker {
    pack: u32,
    bytes: Vec<u8>,
}

impl HashPacker {
    /// Adds the hashes of one file.
    pub fn add(&mut self, hashes: impl IntoIterator<Item = BlockHash>) -> HashRange {
        let first = (self.bytes.len() / BlockHash::BYTES) as u64;
        self.bytes.extend(hashes.into_iter().flat_map(|hash| hash.0));
        HashRange { pack: self.pack, first }
    }

    /// The path and contents of the current pack, if it is large enough to store.
    pub fn take_full(&mut self) -> Option<(PathBuf, Vec<u8>)> {
        (self.bytes.len() >= PIECE_BYTES / 2).then(|| self.take_rest()).flatten()
    }

    /// The current pack, unless it is empty.
    pub fn take_rest(&mut self) -> Option<(PathBuf, Vec<u8>)> {
        (!self.bytes.is_empty()).then(|| {
            self.pack += 1;
            (pack_path(self.pack - 1), std::mem::take(&mut self.bytes))
        })
    }
}
