//! What is kept of a record: a [`Preface`], its inner headers, its main data, and the data of each
//! block. That puts what has a fixed length first.

use postgres::internal::{BlockHeader, InnerHeader};

use super::images::Image;

pub const RECORD_HEADER_BYTES: usize = 24;
pub const PREFACE_BYTES: usize = 8;

/// What is left of the record's own header.
#[derive(Clone, Copy)]
pub struct Preface {
    /// From the last record that had one. Absent if this has none.
    pub xid_step: Option<i32>,
    /// `xl_info` and `xl_rmid`.
    pub operation: u16,
    pub headers_bytes: usize,
    /// The main data starts with the record's xid, for which the item has zeros.
    pub echoes_xid: bool,
    /// The data of its only block is stored apart, as a page.
    pub has_tuples: bool,
}

impl Preface {
    pub const HEADERS_BYTES_MAX: usize = (1 << 13) - 1;

    #[inline(always)]
    pub fn to_word(self) -> u64 {
        let step = self.xid_step.map_or(0, |step| (step << 1 ^ step >> 31) as u32);
        let flags = u64::from(self.has_tuples)
            | u64::from(self.xid_step.is_some()) << 1
            | u64::from(self.echoes_xid) << 2;
        u64::from(step)
            | u64::from(self.operation) << 32
            | (self.headers_bytes as u64) << 48
            | flags << 61
    }

    #[inline(always)]
    pub fn of_word(word: u64) -> Self {
        let step = (word as u32 >> 1) as i32 ^ -(word as i32 & 1);
        Self {
            xid_step: (word >> 62 & 1 == 1).then_some(step),
            operation: (word >> 32) as u16,
            headers_bytes: (word >> 48) as usize & Self::HEADERS_BYTES_MAX,
            echoes_xid: word >> 63 == 1,
            has_tuples: word >> 61 & 1 == 1,
        }
    }
}

/// How the bytes after a record's headers divide.
#[derive(Default)]
pub struct Anatomy {
    pub headers_bytes: usize,
    /// For each block: the image that is stored apart, and the length of what follows that.
    pub blocks: Vec<(Option<Image>, usize)>,
    /// Of all that, with the images.
    pub block_bytes: usize,
    pub main_bytes: usize,
    /// The file number of the first block, or zero.
    pub relation: u32,
}

impl Anatomy {
    /// Reads headers from the start of `bytes` for as long as `has_more` holds, which is given the
    /// length of the rest and of the data so far.
    #[inline(always)]
    pub fn read(&mut self, bytes: &[u8], has_more: impl Fn(usize, usize) -> bool) -> Option<()> {
        let (mut rest, mut relation) = (bytes, 0);
        self.blocks.clear();
        (self.block_bytes, self.main_bytes, self.relation) = (0, 0, 0);
        while has_more(rest.len(), self.block_bytes) {
            match InnerHeader::take(&mut rest)? {
                InnerHeader::Other => {}
                InnerHeader::MainData(bytes) => {
                    self.main_bytes = bytes;
                    break;
                }
                InnerHeader::Block(block @ BlockHeader { image, locator, .. }) => {
                    relation = locator.map_or(relation, |[.., number]| number);
                    self.relation = if self.blocks.is_empty() { relation } else { self.relation };
                    let image = image.and_then(|image| Image::of(image, relation));
                    self.blocks.push((image, block.total_bytes() - image.map_or(0, |it| it.bytes)));
                    self.block_bytes += block.total_bytes();
                }
            }
        }
        self.headers_bytes = bytes.len() - rest.len();
        Some(())
    }

    /// Has the data of its only block stored apart, if it is long enough and `is_tuples` for its length.
    #[inline(always)]
    pub fn set_tuples_apart(&mut self, is_tuples: impl Fn(usize) -> bool) -> bool {
        let [(image @ None, bytes)] = &mut self.blocks[..] else { return false };
        *image = Image::of_tuples(*bytes, self.relation).filter(|_| is_tuples(*bytes));
        image.inspect(|_| *bytes = 0).is_some()
    }

    pub fn record_bytes(&self) -> usize {
        RECORD_HEADER_BYTES + self.headers_bytes + self.block_bytes + self.main_bytes
    }
}
