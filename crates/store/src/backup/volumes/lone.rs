//! Frames that hold one piece and nothing else, which another backup can take as they are stored.

use std::ops::Range;
use std::path::PathBuf;

use blockio::is_object;
use compress::Encoding;

use super::Volumes;
use crate::catalog::Frame;
use crate::{Result, StoredPiece};

/// The frame around one piece of a file.
#[doc(hidden)]
pub struct LoneFrame<'a> {
    volumes: &'a Volumes,
    pub(crate) frame: Frame,
    pub(crate) piece: StoredPiece,
    /// Whether the piece is all of its file, which its name in the frame tells.
    pub(crate) is_whole_file: bool,
}

/// A place at which a frame lies as it is.
pub struct FramePlace {
    pub path: PathBuf,
    pub offset: u64,
}

impl Volumes {
    /// Only the size of its header tells whether the frame has more, so the taker has to judge that.
    pub fn frame_around(&self, piece: &StoredPiece, is_whole_file: bool) -> Option<LoneFrame<'_>> {
        let frame = self.present_copies(piece.frame).next()?.frame;
        Some(LoneFrame { volumes: self, frame, piece: *piece, is_whole_file })
    }
}

impl LoneFrame<'_> {
    pub(crate) fn encoding(&self) -> Encoding {
        self.volumes.encoding
    }

    /// Fills `out` with the checked bytes of the frame, from any copy or from parity.
    pub(crate) fn read(&self, out: &mut [u8]) -> Result<()> {
        self.volumes.opener.stop.check()?;
        let copies = self.volumes.present_copies(self.piece.frame);
        self.volumes.try_each(copies, |copy| self.volumes.read_stored(copy, out))
    }

    /// Those on a disk. Nothing says that they are whole.
    pub(crate) fn places(&self) -> Vec<FramePlace> {
        let place = |copy| {
            let (volume, Range { start, .. }) =
                (self.volumes.volume_of(copy), self.volumes.range_of(copy));
            (volume.encrypted.is_none() && !is_object(&volume.path))
                .then(|| FramePlace { path: volume.path.clone(), offset: start })
        };
        self.volumes.present_copies(self.piece.frame).filter_map(place).collect()
    }
}
