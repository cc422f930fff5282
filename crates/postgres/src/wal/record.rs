//! One WAL record, as far as it says which blocks it changes.

use std::path::PathBuf;

use super::RECORD_HEADER_BYTES;
use super::anatomy::{BlockHeader, InnerHeader};
use crate::decode::{as_path, u32_at, until_nul};
use crate::error::{Result, invalid};
use crate::relation::{Fork, RelationFork};
use crate::version::Version;
use crate::{BlockNumber, Lsn, Oid};

const CRC_OFFSET: usize = 20;
pub(super) const FORK_MASK: u8 = 0x0F;
const WILL_INITIALIZE: u8 = 0x40;

/// A whole record whose checksum is right.
pub struct WalRecord<'a> {
    /// Where it starts.
    pub lsn: Lsn,
    pub(super) bytes: &'a [u8],
    /// As its pages say.
    pub(super) version: &'static Version,
}

/// A block that a record changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockReference {
    /// Its fork.
    pub relation: RelationFork,
    /// Its position there.
    pub block: BlockNumber,
    /// Replay puts an image from the record in its place.
    pub has_image: bool,
    /// Replay starts it afresh.
    pub is_initialized: bool,
}

impl BlockReference {
    /// Whether replay has to read the block.
    pub fn is_read(&self) -> bool {
        !self.has_image && !self.is_initialized
    }
}

impl<'a> WalRecord<'a> {
    /// Gives nothing unless `bytes` carry their checksum.
    pub(super) fn new(lsn: Lsn, bytes: &'a [u8], version: &'static Version) -> Option<Self> {
        let (header, body) = bytes.split_at_checked(RECORD_HEADER_BYTES as usize)?;
        let crc = crc32c::crc32c_append(crc32c::crc32c(body), &header[..CRC_OFFSET]);
        (crc == u32_at(header, CRC_OFFSET)).then_some(Self { lsn, bytes, version })
    }

    /// Whether the rest of its segment is unused.
    pub(super) fn is_switch(&self) -> bool {
        self.bytes[17] == 0 && self.bytes[16] & 0xF0 == 0x40
    }

    /// Calls `each` for its blocks, in order.
    pub fn blocks(&self, mut each: impl FnMut(BlockReference)) -> Result<()> {
        blocks(self.bytes, self.lsn, &mut each)
    }
}

/// The first block of the record that starts with `bytes`.
pub(super) fn first_block(bytes: &[u8]) -> Option<BlockReference> {
    let mut first = None;
    let _ = blocks(bytes, Lsn(0), &mut |block| _ = first.get_or_insert(block));
    first
}

/// Whether the record that starts with `bytes` changes a visibility map.
pub(super) fn changes_visibility_map(bytes: &[u8]) -> bool {
    let mut found = false;
    let _ = blocks(bytes, Lsn(0), &mut |block| found |= block.relation.fork == Fork::VisibilityMap);
    found
}

/// Of a record without blocks. Tagged fields come first, of which the last announces the data.
pub(super) fn main_data(record: &[u8]) -> Option<&[u8]> {
    let mut rest = record.get(RECORD_HEADER_BYTES as usize..)?;
    loop {
        match InnerHeader::take(&mut rest)? {
            InnerHeader::MainData(_) => return Some(rest),
            InnerHeader::Other => {}
            InnerHeader::Block(_) => return None,
        }
    }
}

/// Of `CREATE TABLESPACE`, whose main data is an OID and a path.
pub(super) fn created_location(record: &[u8]) -> Option<PathBuf> {
    Some(as_path(until_nul(main_data(record)?.get(4..)?)).into())
}

fn blocks(record: &[u8], lsn: Lsn, each: &mut impl FnMut(BlockReference)) -> Result<()> {
    let mut rest = record.get(RECORD_HEADER_BYTES as usize..).unwrap_or_default();
    // The headers end where only the data that they announce is left.
    let (mut data_bytes, mut last) = (0, None);
    let length = record.first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes) as usize);
    let cut_off_bytes = length.saturating_sub(record.len());
    while rest.len() + cut_off_bytes > data_bytes {
        let header = InnerHeader::take(&mut rest);
        match header
            .ok_or_else(|| invalid!("the record at {lsn} has a header that cannot be read"))?
        {
            InnerHeader::Other => {}
            InnerHeader::MainData(_) => break,
            InnerHeader::Block(header) => {
                data_bytes += header.total_bytes();
                each(*last.insert(reference(header, last)?));
            }
        }
    }
    Ok(())
}

fn reference(header: BlockHeader, last: Option<BlockReference>) -> Result<BlockReference> {
    let BlockHeader { flags, image, locator, block, .. } = header;
    let fork = Fork::from_number((flags & FORK_MASK).into());
    let fork = fork.ok_or_else(|| invalid!("a record names fork {}", flags & FORK_MASK))?;
    let relation = match locator.map(|numbers| numbers.map(Oid)) {
        Some([tablespace, database, number]) => RelationFork { tablespace, database, number, fork },
        None => {
            let last = last.ok_or_else(|| invalid!("a record's first block names no relation"))?;
            RelationFork { fork, ..last.relation }
        }
    };
    let (has_image, is_initialized) =
        (image.is_some_and(|it| it.is_applied), flags & WILL_INITIALIZE != 0);
    Ok(BlockReference { relation, block: BlockNumber(block), has_image, is_initialized })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_record_panics_and_each_block_takes_bytes(body in prop::collection::vec(prop_oneof![0..3u8, any::<u8>()], 0..99)) {
            let (bytes, mut blocks) = ([&[0; 24][..], &body].concat(), 0);
            let _ = WalRecord { lsn: Lsn(0), bytes: &bytes, version: &Version::ALL[0] }.blocks(|_| blocks += 1);
            prop_assert!(blocks * 8 <= body.len());
        }
    }
}
