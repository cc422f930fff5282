//! One entry of a backup, and where its bytes are.

use std::sync::Arc;

use blockio::{Crc, File};
use compress::Codec;
use postgres::BLOCK_BYTES;
use postgres::checksum::Checksum;
use postgres::incremental::Header;

use crate::{Entry, FrameNumber, HashRange, StoredPiece};

/// One entry of a backup, and where its bytes are.
pub struct Item {
    /// What it is.
    pub entry: Entry,
    /// From the manifest.
    pub(super) checksum: Option<Checksum>,
    /// From our catalog.
    pub(super) crc: Option<Crc>,
    pub(crate) hashes: Option<HashRange>,
    pub(super) place: ItemPlace,
}

pub enum ItemPlace {
    /// In the file of that name.
    Tree,
    /// In frames.
    Pieces(Vec<StoredPiece>),
    /// In an uncompressed archive, or a scratch file.
    Range { file: Arc<File>, offset: u64 },
    /// They streamed past; this is what was kept.
    Streamed(Box<Streamed>),
    /// Nowhere, for this reason.
    Lost(String),
}

pub struct Streamed {
    pub head: Vec<u8>,
    pub crc: Crc,
    pub checksum: Option<Checksum>,
    pub archive: (Arc<File>, Codec),
    /// Where they start in the decoded archive.
    pub offset: u64,
}

impl Item {
    pub(crate) fn new(entry: Entry, place: ItemPlace) -> Self {
        Self { entry, checksum: None, crc: None, hashes: None, place }
    }

    /// Whether its bytes were checked when the backup was opened, and cannot be read again.
    pub fn was_streamed(&self) -> bool {
        matches!(self.place, ItemPlace::Streamed(_))
    }

    /// Small files share frames, so reading them in this order decodes each frame once.
    #[doc(hidden)]
    pub fn first_frame(&self) -> Option<FrameNumber> {
        let ItemPlace::Pieces(pieces) = &self.place else { return None };
        Some(pieces.first()?.frame)
    }

    /// All the bytes of an incremental file without blocks, if the catalog tells them.
    pub(crate) fn as_unchanged_file(&self) -> Option<Vec<u8>> {
        let info = self.entry.file().filter(|info| info.size == Header::PREFIX_BYTES as u64)?;
        let truncation_blocks = info.restored_size?.div_ceil(BLOCK_BYTES as u64).try_into().ok()?;
        let bytes = Header { truncation_blocks, blocks: Vec::new() }.encode();
        // Only these four bytes are in question, and no two values of them have one CRC.
        (self.expected_crc()? == Crc::of(&bytes)).then_some(bytes)
    }

    pub(super) fn has_checksum(&self) -> bool {
        self.crc.is_some() || self.checksum.is_some()
    }

    pub(crate) fn expected_crc(&self) -> Option<Crc> {
        match self.checksum {
            Some(Checksum::Crc32c(crc)) => Some(Crc(crc)),
            _ => self.crc,
        }
    }
}
