//! Making the frames of a striped backup out of one worker's pieces.

use std::iter;
use std::ops::Range;
use std::time::Duration;

use blockio::{ALIGNMENT, Buffer, Crc};
use compress::Codec;
use postgres::BLOCK_BYTES;

use super::index::{FrameContents, IndexedRun};
use super::open_files::StripedFrame;
use super::reuse::{KeptBlocks, RecentHashes, Reused};
use crate::backup::LoneFrame;
use crate::catalog::Frame;
use crate::tar_header::{TAR_BLOCK_BYTES, TarEntry, TarEntryKind};
use crate::writing::frame::FrameBuilder;
use crate::writing::{Lane, Packer, Piece, SinkSettings, timed};
use crate::{Area, Attributes, BlockHash, FrameNumber, Kind, Place, Result, StoredPiece, path};

pub struct StripedPacker<'a> {
    builder: FrameBuilder,
    settings: &'a SinkSettings,
    /// Present if the take can be resumed.
    kept: Option<&'a KeptBlocks>,
    send: Box<dyn Fn(StripedFrame) -> Result<()> + 'a>,
    contents: FrameContents,
    recent: RecentHashes,
    /// A piece of which only parts are stored.
    aside: Buffer,
    last_attributes: Option<Attributes>,
    waited: Duration,
}

impl<'a> StripedPacker<'a> {
    pub fn new(
        builder: FrameBuilder,
        settings: &'a SinkSettings,
        kept: Option<&'a KeptBlocks>,
        send: impl Fn(StripedFrame) -> Result<()> + 'a,
    ) -> Self {
        let (contents, recent, aside, last_attributes, waited) = Default::default();
        let send = Box::new(send);
        Self { builder, settings, kept, send, contents, recent, aside, last_attributes, waited }
    }

    fn renumber(&self, batch: FrameNumber) -> FrameNumber {
        self.kept.map_or(batch, |kept| kept.renumber(batch))
    }

    /// It is dropped unless the builder keeps it.
    fn write_header(&mut self, piece: &Piece) {
        let entry = &piece.entry;
        let kind = match &entry.kind {
            // A link would make tar unpack into the live tablespace.
            Kind::Directory | Kind::Tablespace(_) => TarEntryKind::Directory,
            Kind::Symlink(target) => TarEntryKind::Symlink(target),
            Kind::File(_) => TarEntryKind::File { size: piece.bytes as u64 },
        };
        let tar_entry = TarEntry { name: &entry_name(piece), kind, attributes: entry.attributes };
        if self.builder.is_compressed() || piece.bytes < BLOCK_BYTES {
            tar_entry.write_header(self.builder.entries());
        } else {
            tar_entry.write_header_aligned(self.builder.entries());
        }
    }

    /// Keeps the reserved `piece`, and notes it for the index if it has `hashes`.
    fn store(
        &mut self,
        frame: FrameNumber,
        piece: &Piece,
        crc: Crc,
        hashes: &[BlockHash],
    ) -> StoredPiece {
        let (at, bytes) = (self.builder.keep(crc), piece.bytes as u32);
        if !hashes.is_empty() {
            let path = Place(piece.entry.path.clone());
            self.contents.runs.push(IndexedRun {
                path,
                offset: piece.offset,
                bytes,
                frame,
                at,
                hashes_at: 0,
            });
            // A short file may be no more than a password, which its hash would let one guess.
            let is_secret = !self.settings.recipients.is_empty();
            let shown =
                hashes.iter().take(if is_secret { piece.bytes / BLOCK_BYTES } else { usize::MAX });
            let filled =
                shown.copied().chain(iter::repeat(BlockHash::default())).take(hashes.len());
            self.contents.hashes.extend(filled.flat_map(|hash| hash.0));
        }
        StoredPiece { frame, at, bytes, crc }
    }

    /// Keeps of the reserved `piece` only what lies between the `reused` parts.
    fn store_between(
        &mut self,
        frame: FrameNumber,
        piece: &Piece,
        hashes: &[BlockHash],
        reused: Vec<Reused>,
    ) -> Result<Vec<StoredPiece>> {
        let (mut content, mut places) = (std::mem::take(&mut self.aside), Vec::new());
        content.reset_to(piece.bytes).copy_from_slice(self.builder.payload());
        let mut start = 0;
        for next in reused.into_iter().map(Some).chain([None]) {
            let Range { start: end, end: after } =
                next.as_ref().map_or(piece.bytes..piece.bytes, |next| next.range.clone());
            if start < end {
                let offset = piece.offset + start as u64;
                let (part, bytes) =
                    (Piece { offset, bytes: end - start, ..piece.clone() }, &content[start..end]);
                self.reserve(&part)?.copy_from_slice(bytes);
                let hashes = &hashes[start / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES)];
                places.push(self.store(frame, &part, Crc::of(bytes), hashes));
            }
            places.extend(next.map(|Reused { range, frame, at }| StoredPiece {
                frame,
                at,
                bytes: range.len() as u32,
                crc: Crc::of(&content[range]),
            }));
            start = after;
        }
        self.aside = content;
        Ok(places)
    }
}

impl Packer for StripedPacker<'_> {
    fn reserve(&mut self, piece: &Piece) -> Result<&mut [u8]> {
        self.last_attributes = Some(piece.entry.attributes);
        self.write_header(piece);
        Ok(self.builder.reserve_payload(piece.bytes))
    }

    fn keep(&mut self, _: &Piece, crc: Crc) -> Result<Option<u32>> {
        Ok(Some(self.builder.keep(crc)))
    }

    fn keep_in(
        &mut self,
        batch: FrameNumber,
        piece: &Piece,
        crc: Crc,
        hashes: &[BlockHash],
    ) -> Result<Vec<StoredPiece>> {
        let frame = self.renumber(batch);
        let Some(kept) = self.kept.filter(|_| piece.entry.area == Area::Data) else {
            return Ok(vec![self.store(frame, piece, crc, &[])]);
        };
        let own = hashes.is_empty().then(|| BlockHash::of_blocks(self.builder.payload()));
        let hashes = own.as_deref().unwrap_or(hashes);
        match kept.find(piece, hashes, &mut self.recent) {
            reused if reused.is_empty() => Ok(vec![self.store(frame, piece, crc, hashes)]),
            reused => self.store_between(frame, piece, hashes, reused),
        }
    }

    fn try_adopt(
        &mut self,
        batch: FrameNumber,
        piece: &Piece,
        stored: &LoneFrame<'_>,
    ) -> Result<Option<StoredPiece>> {
        self.write_header(piece);
        let (header_bytes, encoding) = (self.builder.drop_unkept(), stored.encoding());
        let decoded_bytes = header_bytes + piece.bytes.next_multiple_of(TAR_BLOCK_BYTES);
        // The end of a gzip stream sums up what its frames decode to.
        let fits = encoding == self.settings.compression.encoding()
            && encoding.codec != Codec::Gzip
            && self.kept.is_none()
            && stored.is_whole_file == piece.is_whole()
            && (stored.piece.at as usize, stored.frame.decoded_bytes as usize)
                == (header_bytes, decoded_bytes)
            && (self.builder.is_compressed() || decoded_bytes.is_multiple_of(ALIGNMENT));
        if !fits {
            return Ok(None);
        }
        let finished = self
            .builder
            .adopt(Frame { number: Some(batch), ..stored.frame }, |out| stored.read(out))?;
        let frame = StripedFrame {
            twins: stored.places(),
            ..StripedFrame::new(finished, FrameContents::default())
        };
        timed(&mut self.waited, || (self.send)(frame))?;
        Ok(Some(StoredPiece { frame: batch, ..stored.piece }))
    }

    fn finish_batch(&mut self, batch: FrameNumber, _: Lane) -> Result<()> {
        // An uncompressed frame ends aligned, so that its payloads are aligned in any volume.
        if let Some(attributes) = self.last_attributes.take()
            && !self.builder.is_compressed()
            && !self.builder.entries().len().is_multiple_of(ALIGNMENT)
        {
            let attributes =
                Attributes { mode: self.settings.permissions.directory(), ..attributes };
            let filler = TarEntry { name: b"parts/", kind: TarEntryKind::Directory, attributes };
            filler.write_header_aligned(self.builder.entries());
            self.builder.reserve_payload(0);
            self.builder.keep(Crc::default());
        }
        let Some(finished) = self.builder.finish(Some(self.renumber(batch)))? else {
            return Ok(());
        };
        let frame = StripedFrame::new(finished, std::mem::take(&mut self.contents));
        timed(&mut self.waited, || (self.send)(frame))
    }

    fn waited(&self) -> Duration {
        self.waited
    }
}

fn entry_name(piece: &Piece) -> Vec<u8> {
    let (whole, parts) = match piece.entry.area {
        Area::Data => ("data/", "parts/"),
        Area::Meta => ("meta/", "meta-parts/"),
    };
    let path = path::bytes(&piece.entry.path);
    if piece.is_whole() {
        [whole.as_bytes(), path].concat()
    } else {
        [parts.as_bytes(), path, format!("/{:016x}", piece.offset).as_bytes()].concat()
    }
}
