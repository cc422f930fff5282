//! Reading a volume from end to end as it is stored, without decoding or decrypting it.

use blockio::{Buffer, Crc, File, Stop};

use super::SizeAndCrc;
use crate::{Error, PIECE_BYTES, Result};

/// Pieces that are on their way while one is used.
const PIECES_AHEAD: u64 = 4;
/// A store fetches as many of these at once as its link needs.
const PIECES_AHEAD_OF_OBJECT: u64 = 64;

impl SizeAndCrc {
    /// Hands over the bytes of `file`, and then fails unless they were the ones described.
    pub(crate) fn read(
        self,
        file: &File,
        stop: &Stop,
        mut each: impl FnMut(&Buffer) -> Result<()>,
    ) -> Result<()> {
        let (piece, mut buffer, mut found) =
            (PIECE_BYTES as u64, Buffer::default(), Self::default());
        let ask =
            |offset: u64| file.read_ahead(offset.min(self.bytes)..(offset + piece).min(self.bytes));
        let ahead =
            if blockio::is_object(file.path()) { PIECES_AHEAD_OF_OBJECT } else { PIECES_AHEAD };
        (0..ahead).for_each(|index| ask(index * piece));
        for offset in (0..self.bytes).step_by(PIECE_BYTES) {
            stop.check()?;
            ask(offset + ahead * piece);
            file.read_exact(buffer.reset_to((self.bytes - offset).min(piece) as usize), offset)?;
            found = found.followed_by(buffer.len() as u64, Crc::of(&buffer));
            each(&buffer)?;
        }
        if found != self {
            let detail = "it does not match its checksums in the catalog";
            return Err(Error::damaged(file.path(), detail));
        }
        Ok(())
    }
}
