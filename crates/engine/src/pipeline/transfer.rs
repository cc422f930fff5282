//! One entry on its way through the workers.

use std::sync::Arc;

use blockio::{Crc, Stop};
use parking_lot::{Condvar, Mutex};
use postgres::checksum::{Algorithm, Checksum, Hasher};
use store::sink::{Packer, Piece, Stored};
use store::{BlockHash, Cataloged, Entry, FrameNumber, StoredPiece};

use super::{Content, Job, Setup, Shared};
use crate::Result;

pub struct Transfer<'a> {
    entry: Arc<Entry>,
    content: Box<dyn Content + 'a>,
    piece_bytes: usize,
    hashed_from: Option<usize>,
    is_linked: bool,
    sha: Option<(Mutex<Sha>, Condvar)>,
    moved: Mutex<Vec<Moved>>,
}

/// SHA cannot be joined, so the pieces take turns.
struct Sha {
    hasher: Hasher,
    next_piece: usize,
}

/// What was learned of one piece.
struct Moved {
    index: usize,
    bytes: u32,
    crc: Crc,
    /// Where it lies, if that is in frames.
    places: Vec<StoredPiece>,
    hashes: Vec<BlockHash>,
}

impl<'a> Transfer<'a> {
    /// Gives nothing if the file has vanished, or is hollow.
    pub fn open(job: Job<'a>, piece_bytes: usize, setup: &Setup<'_>) -> Result<Option<Self>> {
        let Job { entry, open, hashed_from, is_hollow, .. } = job;
        if is_hollow {
            setup.sink.leave_hollow(&entry)?;
        }
        let Some(content) = open()? else {
            setup.progress.advance(entry.size());
            return Ok(None);
        };
        let is_linked = match content.linkable() {
            Some(original) => setup.sink.link(&entry, &original)?,
            None => false,
        };
        let wants_sha = !matches!(setup.algorithm, Algorithm::None | Algorithm::Crc32c);
        let sha = wants_sha.then(|| {
            (
                Mutex::new(Sha { hasher: Hasher::new(setup.algorithm), next_piece: 0 }),
                Condvar::new(),
            )
        });
        let (entry, moved) = (Arc::new(entry), Mutex::default());
        Ok(Some(Self { entry, content, piece_bytes, hashed_from, is_linked, sha, moved }))
    }

    /// An entry without content is one empty piece.
    pub fn piece_count(&self) -> usize {
        self.entry.size().div_ceil(self.piece_bytes as u64).max(1) as usize
    }

    pub fn piece(&self, index: usize) -> Piece {
        let offset = index as u64 * self.piece_bytes as u64;
        let bytes = (self.entry.size() - offset).min(self.piece_bytes as u64) as usize;
        Piece { entry: Arc::clone(&self.entry), offset, bytes }
    }

    pub fn read_ahead(&self, index: usize) {
        if !self.content.is_trusted() {
            self.content.read_ahead(self.piece(index).range());
        }
    }

    pub fn await_arrival(&self, index: usize) {
        self.content.await_arrival(self.piece(index).range());
    }

    /// For a piece that has a batch to itself. Gives false if it has to be moved.
    pub fn try_pass_frame(
        &self,
        index: usize,
        frame: FrameNumber,
        packer: &mut dyn Packer,
        shared: &Shared<'_>,
    ) -> Result<bool> {
        let piece = self.piece(index);
        let Some(stored) = self.content.frame(piece.range()).filter(|_| self.sha.is_none()) else {
            return Ok(false);
        };
        let hashes =
            self.hashed_from.map_or(Some(Vec::new()), |_| self.content.hashes(piece.range()));
        let Some(hashes) = hashes else { return Ok(false) };
        let place = match packer.try_adopt(frame, &piece, &stored) {
            // Reading it then lists it with all other damage.
            Ok(None) | Err(store::Error::Damaged { .. }) => return Ok(false),
            place => place?.expect("it was adopted"),
        };
        let moved =
            Moved { index, bytes: place.bytes, crc: place.crc, places: vec![place], hashes };
        self.note(moved, shared).map(|()| true)
    }

    pub fn move_piece(
        &self,
        index: usize,
        frame: FrameNumber,
        packer: &mut dyn Packer,
        shared: &Shared<'_>,
    ) -> Result<()> {
        let piece = self.piece(index);
        let (mut crc, mut hashes) = (Crc::default(), Vec::new());
        if !self.content.is_trusted() {
            let bytes = packer.reserve(&piece)?;
            shared.clock.reading(|| self.content.read(piece.offset, bytes))?;
            crc = Crc::of(bytes);
            if self.hashed_from.is_some() {
                hashes = BlockHash::of_blocks(bytes);
            }
            self.add_to_sha(index, bytes, shared.setup.stop)?;
            // Only after the read, which finds out if one copy of an input is damaged.
            self.share(&piece, packer)?;
        } else if !self.is_linked {
            self.share(&piece, packer)?;
            let gaps = packer.unshared(&piece);
            let bytes = packer.reserve(&piece)?;
            for gap in gaps {
                let within = (gap.start - piece.offset) as usize..(gap.end - piece.offset) as usize;
                shared.clock.reading(|| self.content.read(gap.start, &mut bytes[within]))?;
            }
        }
        let places = if self.is_linked {
            Vec::new()
        } else {
            packer.keep_in(frame, &piece, crc, &hashes)?
        };
        self.note(Moved { index, bytes: piece.bytes as u32, crc, places, hashes }, shared)
    }

    /// Whoever moves the last piece finishes the file.
    fn note(&self, piece: Moved, shared: &Shared<'_>) -> Result<()> {
        shared.setup.progress.advance(piece.bytes.into());
        let mut moved = self.moved.lock();
        moved.push(piece);
        if moved.len() == self.piece_count() {
            self.finish(std::mem::take(&mut moved), shared)?;
        }
        Ok(())
    }

    fn share(&self, piece: &Piece, packer: &mut dyn Packer) -> Result<()> {
        if self.is_linked {
            return Ok(());
        }
        self.content.extents(piece.range(), &mut |extent| packer.share(piece, extent))
    }

    fn add_to_sha(&self, index: usize, bytes: &[u8], stop: &Stop) -> Result<()> {
        let Some((state, changed)) = &self.sha else { return Ok(()) };
        let mut state = state.lock();
        // Pieces leave the queue in order, so the one before is with a worker.
        while state.next_piece != index {
            stop.wait(changed, &mut state)?;
        }
        state.hasher.update(bytes);
        state.next_piece += 1;
        changed.notify_all();
        Ok(())
    }

    fn finish(&self, mut moved: Vec<Moved>, shared: &Shared<'_>) -> Result<()> {
        moved.sort_unstable_by_key(|piece| piece.index);
        let joined = moved
            .iter()
            .fold(Crc::default(), |crc, piece| crc.followed_by(piece.crc, piece.bytes.into()));
        let crc = self.content.finish()?.unwrap_or(joined);
        let checksum = match &self.sha {
            Some((state, _)) => {
                std::mem::replace(&mut state.lock().hasher, Hasher::new(Algorithm::None)).finish()
            }
            None => {
                (shared.setup.algorithm == Algorithm::Crc32c).then_some(Checksum::Crc32c(crc.0))
            }
        };
        let hashes = self.hashed_from.map(|header_blocks| {
            let all = moved.iter().flat_map(|piece| piece.hashes.iter().copied());
            shared.hashes.lock().add(all.skip(header_blocks))
        });
        let pieces = moved.iter().flat_map(|piece| &piece.places).filter(|it| it.bytes > 0);
        let cataloged = Cataloged {
            entry: Entry::clone(&self.entry),
            crc: self.entry.file().map(|_| crc),
            hashes,
            pieces: pieces.copied().collect(),
        };
        shared.stored.lock().push(Stored { cataloged, checksum });
        Ok(())
    }
}
