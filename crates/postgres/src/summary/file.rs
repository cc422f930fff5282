//! The layout of one summary file.
//!
//! A magic number is followed by an entry for each fork, an all-zero entry and
//! a CRC. An entry divides its fork into chunks, and gives the changed blocks
//! of each as a list of offsets or, when that would be no shorter, as a bitmap.

use crate::decode::u32_at;
use crate::error::{Result, invalid, require};
use crate::relation::{Fork, RelationFork};
use crate::{BlockNumber, Oid};

pub(super) const CHUNK_BLOCKS: u32 = 1 << 16;
/// Bit `i % 8` of byte `i / 8` stands for block `i` of the chunk.
pub(super) type Bitmap = [u8; BITMAP_BYTES];

const BITMAP_BYTES: usize = CHUNK_BLOCKS as usize / 8;
/// That many chunks reach the highest block number.
const CHUNKS_MAX: u32 = 1 << 16;
const MAGIC: u32 = 0x652B_137B;
const NO_LIMIT: u32 = u32::MAX;
const ENTRY_HEADER_BYTES: usize = 24;
const EMPTY_FILE_BYTES: usize = 4 + ENTRY_HEADER_BYTES + 4;

pub(super) struct SummaryEntry<'a> {
    pub(super) relation: RelationFork,
    pub(super) limit_block: Option<BlockNumber>,
    /// The chunks with any changed block.
    pub(super) chunks: Vec<Chunk<'a>>,
}

pub(super) struct Chunk<'a> {
    pub(super) first_block: u32,
    data: &'a [u8],
}

impl Chunk<'_> {
    pub(super) fn bitmap(&self) -> Bitmap {
        self.data.try_into().unwrap_or_else(|_| {
            let mut bitmap = [0; BITMAP_BYTES];
            for &offset in self.data.as_chunks().0 {
                let offset = usize::from(u16::from_le_bytes(offset));
                bitmap[offset / 8] |= 1 << (offset % 8);
            }
            bitmap
        })
    }
}

/// Checks a summary file's magic number and CRC, and returns the CRC.
pub fn crc(file: &[u8]) -> Result<u32> {
    require!(
        file.len() >= EMPTY_FILE_BYTES,
        "the WAL summary has {} bytes, but needs at least {EMPTY_FILE_BYTES}",
        file.len()
    );
    let magic = u32_at(file, 0);
    require!(magic == MAGIC, "the WAL summary has magic {magic:#010x}, not {MAGIC:#010x}");
    let covered = file.len() - 4;
    let (stored, computed) = (u32_at(file, covered), crc32c::crc32c(&file[..covered]));
    require!(
        stored == computed,
        "the WAL summary's CRC is {computed:08x}, but it records {stored:08x}"
    );
    Ok(stored)
}

/// Checks the whole file, and returns its entries and its CRC.
pub(super) fn parse(file: &[u8]) -> Result<(Vec<SummaryEntry<'_>>, u32)> {
    let crc = crc(file)?;
    let mut rest = &file[4..file.len() - 4];
    let mut entries = Vec::new();
    loop {
        let header = take(&mut rest, ENTRY_HEADER_BYTES)?;
        if header == [0; ENTRY_HEADER_BYTES] {
            require!(rest.is_empty(), "the WAL summary has {} bytes after its end", rest.len());
            return Ok((entries, crc));
        }
        entries.push(parse_entry(header, &mut rest)?);
    }
}

fn parse_entry<'a>(header: &[u8], rest: &mut &'a [u8]) -> Result<SummaryEntry<'a>> {
    let [tablespace, database, number, fork, limit_block, chunk_count] =
        std::array::from_fn(|index| u32_at(header, 4 * index));
    let relation = RelationFork {
        tablespace: Oid(tablespace),
        database: Oid(database),
        number: Oid(number),
        fork: Fork::from_number(fork)
            .ok_or_else(|| invalid!("the WAL summary names fork {fork}, not one of 0 to 3"))?,
    };
    require!(
        chunk_count <= CHUNKS_MAX,
        "the WAL summary gives a fork {chunk_count} chunks, above the limit of {CHUNKS_MAX}"
    );
    let mut chunks = Vec::new();
    let usages = take(rest, 2 * chunk_count as usize)?;
    for (index, &usage) in (0..chunk_count).zip(usages.as_chunks().0) {
        let bytes = 2 * usize::from(u16::from_le_bytes(usage));
        require!(
            bytes <= BITMAP_BYTES,
            "the WAL summary has a chunk of {bytes} bytes, above the limit of {BITMAP_BYTES}"
        );
        if bytes > 0 {
            chunks.push(Chunk { first_block: index * CHUNK_BLOCKS, data: take(rest, bytes)? });
        }
    }
    let limit_block = (limit_block != NO_LIMIT).then_some(BlockNumber(limit_block));
    Ok(SummaryEntry { relation, limit_block, chunks })
}

fn take<'a>(rest: &mut &'a [u8], bytes: usize) -> Result<&'a [u8]> {
    let left = rest.len();
    rest.split_off(..bytes)
        .ok_or_else(|| invalid!("the WAL summary has {left} bytes left where it needs {bytes}"))
}
