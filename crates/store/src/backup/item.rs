//! One entry of a backup, and where its bytes are.

use std::sync::Arc;

use blockio::{Crc, File};
use compress::Codec;
use postgres::checksum::Checksum;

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
