//! The sum of several summaries.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use super::file::{self, CHUNK_BLOCKS, Chunk};
use crate::error::Result;
use crate::relation::{Fork, RelationFork};
use crate::{BlockNumber, Oid};

/// Far smaller than a file's chunk, so that a small table costs little memory.
const PIECE_BYTES: usize = 64;
const PIECE_BLOCKS: u32 = 8 * PIECE_BYTES as u32;
const _: () = assert!(CHUNK_BLOCKS.is_multiple_of(PIECE_BLOCKS));

/// Everything that a set of summaries says has changed.
///
/// Unlike the server, it never forgets a block because a later summary truncates
/// the fork. The order in which summaries are added therefore cannot matter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Bitmaps of changed blocks, by fork and first block. None is all zeros.
    pieces: BTreeMap<(RelationFork, u32), [u8; PIECE_BYTES]>,
    limit_blocks: HashMap<RelationFork, BlockNumber>,
    /// Pairs of tablespace and database.
    replaced_databases: HashSet<(Oid, Oid)>,
}

impl Changes {
    /// Merges a summary file and returns its CRC. A bad file changes nothing.
    pub fn add(&mut self, file: &[u8]) -> Result<u32> {
        let (entries, crc) = file::parse(file)?;
        for entry in entries {
            let relation = entry.relation;
            if relation.number == Oid(0) && relation.fork == Fork::Main {
                self.replaced_databases.insert((relation.tablespace, relation.database));
            }
            if let Some(limit) = entry.limit_block {
                let lowest = self.limit_blocks.entry(relation).or_insert(limit);
                *lowest = limit.min(*lowest);
            }
            for chunk in &entry.chunks {
                self.add_chunk(relation, chunk);
            }
        }
        Ok(crc)
    }

    fn add_chunk(&mut self, relation: RelationFork, chunk: &Chunk) {
        let bitmap = chunk.bitmap();
        for (piece, index) in bitmap.as_chunks::<PIECE_BYTES>().0.iter().zip(0..) {
            if *piece != [0; PIECE_BYTES] {
                let key = (relation, chunk.first_block + index * PIECE_BLOCKS);
                let merged = self.pieces.entry(key).or_insert([0; PIECE_BYTES]);
                merged.iter_mut().zip(piece).for_each(|(merged, bits)| *merged |= bits);
            }
        }
    }

    /// The shortest length to which the fork was cut: zero if it was created or dropped.
    pub fn limit_block(&self, relation: RelationFork) -> Option<BlockNumber> {
        self.limit_blocks.get(&relation).copied()
    }

    /// The changed blocks within `range`, ascending. All count from the start of the fork.
    pub fn blocks(&self, relation: RelationFork, range: Range<u64>) -> Vec<BlockNumber> {
        let Ok(start) = u32::try_from(range.start) else {
            return Vec::new();
        };
        let pieces = (relation, start - start % PIECE_BLOCKS)..=(relation, u32::MAX);
        let mut blocks = Vec::new();
        for (&(_, first), piece) in self.pieces.range(pieces) {
            if u64::from(first) >= range.end {
                break;
            }
            for (&word, index) in piece.as_chunks().0.iter().zip(0..) {
                let mut bits = u64::from_le_bytes(word);
                while bits != 0 {
                    let block = first + index * u64::BITS + bits.trailing_zeros();
                    if range.contains(&u64::from(block)) {
                        blocks.push(BlockNumber(block));
                    }
                    bits &= bits - 1;
                }
            }
        }
        blocks
    }

    /// Whether the database's directory was created or dropped as a whole.
    ///
    /// Its files may then have changed without any block being listed.
    pub fn database_was_replaced(&self, tablespace: Oid, database: Oid) -> bool {
        self.replaced_databases.contains(&(tablespace, database))
    }
}
