//! One record, divided into what it has for each block, and its main data.

use super::RECORD_HEADER_BYTES;
use super::anatomy::{BlockHeader, ImageHeader, InnerHeader};
use super::catalog::FileKey;
use super::record::FORK_MASK;
use crate::Oid;

pub(super) struct RecordParts<'a> {
    /// Only those of main forks.
    pub blocks: Vec<BlockPart<'a>>,
    pub main_data: &'a [u8],
}

pub(super) struct BlockPart<'a> {
    /// Its role in the record.
    pub id: u8,
    pub file: FileKey,
    pub block: u32,
    /// The page as the record leaves it.
    pub image: Option<(ImageHeader, &'a [u8])>,
    pub data: &'a [u8],
}

impl<'a> RecordParts<'a> {
    /// Gives nothing if the record is shorter than its headers say.
    pub fn of(record: &'a [u8]) -> Option<Self> {
        let mut rest = record.get(RECORD_HEADER_BYTES as usize..)?;
        let (mut headers, mut data_bytes) = (Vec::<(u8, BlockHeader)>::new(), 0);
        // The headers end where only the data that they announce is left.
        while rest.len() > data_bytes {
            let id = rest[0];
            match InnerHeader::take(&mut rest)? {
                InnerHeader::Other => {}
                InnerHeader::MainData(_) => break,
                InnerHeader::Block(header) => {
                    data_bytes += header.total_bytes();
                    headers.push((id, header));
                }
            }
        }
        let (mut blocks, mut locator) = (Vec::with_capacity(headers.len()), None);
        for (id, header) in headers {
            locator = header.locator.or(locator);
            let [_, database, number] = locator?.map(Oid);
            let image = rest.split_off(..header.image.map_or(0, |it| it.bytes))?;
            let data = rest.split_off(..header.data_bytes)?;
            if header.flags & FORK_MASK == 0 {
                let (file, image) = (FileKey { database, number }, header.image.zip(Some(image)));
                blocks.push(BlockPart { id, file, block: header.block, image, data });
            }
        }
        Some(Self { blocks, main_data: rest })
    }

    pub fn block(&self, id: u8) -> Option<&BlockPart<'a>> {
        self.blocks.iter().find(|block| block.id == id)
    }
}
