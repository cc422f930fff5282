//! One file of a chain, open for reading as if it were whole.

use std::cell::RefCell;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use blockio::copy::Span;
use blockio::{Buffer, Crc, Overlay};
use postgres::BLOCK_BYTES;
use postgres::incremental::Header;

use super::FileVersion;
use super::plan::{LayerShape, Plan, Run};
use crate::backup::{FileWindow, LoneFrame};
use crate::{BlockHash, Extent, PIECE_BYTES, Result, StoredFile};

const BLOCK: u64 = BLOCK_BYTES as u64;
/// How many scattered reads are asked for at once, so that a cold disk can reorder them.
const READS_AHEAD: usize = 256;

thread_local! {
    static SCRATCH: RefCell<Buffer> = RefCell::default();
}

/// Reads any ranges, from any threads. What was read is confirmed by [`ChainFile::finish`].
pub struct ChainFile<'a> {
    /// Newest first; the last is the base, a whole file.
    layers: Vec<Layer<'a>>,
    plan: Plan,
    size: u64,
    base_was_read: AtomicBool,
}

struct Layer<'a> {
    version: FileVersion<'a>,
    file: StoredFile<'a>,
    header_bytes: u64,
}

/// The runs of one layer within some range: where each goes, and where it is stored.
type Moves = Vec<(Range<u64>, u64)>;

pub(super) fn read_header(version: &FileVersion<'_>, file: &StoredFile<'_>) -> Result<Header> {
    let FileVersion { backup, item, .. } = version;
    let size = item.entry.size();
    let segment_blocks =
        backup.cluster().map_or(u32::MAX, |cluster| cluster.control.segment_blocks);
    let malformed = |error| backup.unreadable(item, error);
    let mut bytes = vec![0; size.min(Header::PREFIX_BYTES as u64) as usize];
    file.read(0, &mut bytes)?;
    let (prefix, length) =
        (bytes.len(), Header::length(&bytes, size, segment_blocks).map_err(malformed)?);
    if length > prefix {
        bytes.resize(length, 0);
        file.read(prefix as u64, &mut bytes[prefix..])?;
    }
    Header::parse(&bytes, size, segment_blocks).map_err(malformed)
}

/// The header of the newest version of a file that is said to have `size` bytes.
pub(super) fn newest_header(
    version: &FileVersion<'_>,
    file: &StoredFile<'_>,
    size: u64,
) -> Result<Header> {
    let header = read_header(version, file)?;
    if u64::from(header.length_blocks()) != size.div_ceil(BLOCK) {
        let detail = format!("its header does not describe a file of {size} bytes");
        return Err(version.backup.unreadable(version.item, detail));
    }
    Ok(header)
}

impl<'a> ChainFile<'a> {
    pub(super) fn open(versions: &[FileVersion<'a>], size: u64) -> Result<Self> {
        let (mut layers, mut shapes) = (Vec::new(), Vec::new());
        for version in versions {
            let (file, stored) =
                (version.backup.open_file(version.item)?, version.item.entry.size());
            let (shape, header_bytes) = if version.is_incremental {
                let header = if layers.is_empty() {
                    newest_header(version, &file, size)?
                } else {
                    read_header(version, &file)?
                };
                let header_bytes = header.header_bytes();
                (LayerShape::Incremental(header), header_bytes)
            } else if versions.len() > 1 && version.backup.cluster().is_some() {
                // Half a block of a relation is one that was being added; replay brings it.
                (LayerShape::Whole(stored / BLOCK * BLOCK), 0)
            } else {
                (LayerShape::Whole(stored), 0)
            };
            layers.push(Layer { version: *version, file, header_bytes });
            shapes.push(shape);
        }
        Ok(Self { layers, plan: Plan::new(&shapes, size), size, base_was_read: false.into() })
    }

    /// Whether pg_combinebackup would bring back blocks that a backup of the chain had cut off.
    pub fn differs_from_stock(&self) -> bool {
        self.plan.differs_from_stock
    }

    /// The number of bytes that come from each backup, newest first. The rest are zeros.
    pub fn bytes_by_source(&self) -> Vec<u64> {
        let moves = self.moves(0..self.size).into_iter();
        moves.map(|moves| moves.iter().map(|(target, _)| target.end - target.start).sum()).collect()
    }

    fn base(&self) -> &Layer<'a> {
        self.layers.last().expect("a file has a layer")
    }

    /// For each layer.
    fn moves(&self, range: Range<u64>) -> Vec<Moves> {
        let mut moves = vec![Moves::new(); self.layers.len()];
        for Run { target, source } in self.plan.within(range) {
            if let Some(source) = source {
                moves[source.layer].push((target, source.offset));
            }
        }
        moves
    }

    /// Fills `out` from `offset`, with one read from each backup that has a part of it.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let range = offset..offset + out.len() as u64;
        let place =
            |target: &Range<u64>| (target.start - offset) as usize..(target.end - offset) as usize;
        let mut moves = self.moves(range.clone());
        // The replaced blocks come along, since the checksum of the base needs them too.
        if moves.pop().is_some_and(|of_base| !of_base.is_empty()) {
            self.base_was_read.store(true, Ordering::Relaxed);
            let end = range.end.min(self.base().version.item.entry.size());
            self.base().file.read(offset, &mut out[place(&(offset..end))])?;
        }
        for (layer, moves) in self.layers.iter().zip(&moves) {
            let Some(span) = stored_span(moves) else { continue };
            // Only a file that lists its blocks out of order spreads them so far.
            if moves.len() == 1 || span.end - span.start > out.len() as u64 {
                for (target, stored) in moves {
                    layer.file.read(*stored, &mut out[place(target)])?;
                }
                continue;
            }
            SCRATCH.with_borrow_mut(|scratch| {
                layer.file.read(span.start, scratch.reset_to((span.end - span.start) as usize))?;
                for (target, stored) in moves {
                    let (to, from) = (&mut out[place(target)], (stored - span.start) as usize);
                    to.copy_from_slice(&scratch[from..from + to.len()]);
                }
                Result::Ok(())
            })?;
        }
        for run in self.plan.within(range).filter(|run| run.source.is_none()) {
            out[place(&run.target)].fill(0);
        }
        Ok(())
    }

    /// Says that `range` will soon be read.
    pub fn read_ahead(&self, range: Range<u64>) {
        for (layer, moves) in self.layers.iter().zip(self.moves(range)) {
            if let Some(span) = stored_span(&moves) {
                layer.file.read_ahead(span);
            }
        }
    }

    /// Whether each read checks its own bytes, so that they count without [`ChainFile::finish`].
    #[doc(hidden)]
    pub fn is_checked_as_read(&self) -> bool {
        self.layers.iter().all(|layer| layer.file.is_checked_as_read())
    }

    /// About how much memory it holds.
    #[doc(hidden)]
    pub fn memory_bytes(&self) -> usize {
        size_of_val(&self.layers[..]) + size_of_val(&self.plan.runs[..])
    }

    /// Confirms all that was read, and the headers that the plan came from.
    pub fn finish(&self) -> Result<()> {
        let needs_base = self.size == 0 || self.base_was_read.load(Ordering::Relaxed);
        let used = self.layers.iter().filter(|layer| layer.version.is_incremental || needs_base);
        used.into_iter().try_for_each(|layer| layer.file.finish())
    }

    /// Gives `each` the parts of `range` that lie uncompressed in a file. A later extent overrides
    /// an earlier one: sharing the base in one go, and the changes over it, halves the calls.
    pub fn extents(
        &self,
        range: Range<u64>,
        each: &mut dyn FnMut(Extent<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut moves = self.moves(range.clone());
        // Asked once, since another thread may find out meanwhile that a backup needs its parity.
        let are_plain: Vec<_> = self.layers.iter().map(|it| it.file.lies_uncompressed()).collect();
        if !are_plain.contains(&false)
            && self.plan.within(range).all(|run| run.source.is_some())
            && let Some(of_base) = moves.last_mut()
            && let Some(span) = stored_span(of_base)
        {
            *of_base = vec![(span.clone(), span.start)];
        }
        let oldest_first = self.layers.iter().zip(moves).zip(are_plain).rev();
        let mut plain = oldest_first.filter_map(|(layer, is_plain)| is_plain.then_some(layer));
        plain.try_for_each(|(layer, moves)| layer.extents(moves, each))
    }

    /// The stored frame that has all of `range`, if no later backup has changed any of that.
    #[doc(hidden)]
    pub fn unchanged_frame(&self, range: Range<u64>) -> Option<LoneFrame<'a>> {
        let is_from_base =
            |run: Run| run.source.is_some_and(|it| it.layer == self.layers.len() - 1);
        self.plan
            .within(range.clone())
            .all(is_from_base)
            .then(|| self.base().file.frame_of(range))?
    }

    /// A file in a plain backup that has exactly this content, if there is one.
    pub fn identical_file(&self) -> Option<PathBuf> {
        let is_from_base =
            |run: &Run| run.source.is_some_and(|at| at.layer == self.layers.len() - 1);
        let is_identical = self.base().version.item.entry.size() == self.size
            && self.plan.runs.iter().all(is_from_base);
        self.base().file.own_path().filter(|_| is_identical)
    }

    /// Whether [`ChainFile::derive_crc`] has a stored checksum to start from.
    pub fn can_derive_crc(&self) -> bool {
        self.base().version.item.expected_crc().is_some()
    }

    /// Takes the place of `finish`. Works out the checksum that the file must have from the base's
    /// stored one, reading only the incremental files and the blocks that they replace or cut off.
    pub fn derive_crc(&self) -> Result<Crc> {
        let (base, mut overlay) = (self.base(), Overlay::new(self.size));
        let base_bytes = base.version.item.entry.size();
        let mut moves = self.moves(0..self.size);
        let kept = moves.pop().expect("a file has a layer");
        if !kept.is_empty() {
            overlay.toggle(0..base_bytes, base.version.item.expected_crc().expect("it was asked"));
            let starts = [0].into_iter().chain(kept.iter().map(|(target, _)| target.end));
            let ends = kept.iter().map(|(target, _)| target.start).chain([base_bytes]);
            let dropped: Moves = starts.zip(ends).map(|(start, end)| (start..end, start)).collect();
            toggle_all(&mut overlay, &base.file, &dropped, StoredFile::read_unchecked)?;
        }
        for (layer, moves) in self.layers.iter().zip(&moves) {
            toggle_all(&mut overlay, &layer.file, moves, StoredFile::read)?;
            layer.file.finish()?;
        }
        Ok(overlay.finish())
    }

    /// The hashes of the blocks in `range`, which starts at a block and is at most a piece long.
    /// Where a backup has none, its blocks are read.
    pub fn hashes(&self, range: Range<u64>) -> Result<Vec<BlockHash>> {
        let mut hashes = Vec::new();
        for run in self.plan.within(range.clone()) {
            let blocks = run.target.end.div_ceil(BLOCK) - run.target.start.div_ceil(BLOCK);
            let Some(source) = run.source else {
                let zeros = BlockHash::of(&[0; BLOCK_BYTES]);
                hashes.extend((0..blocks).map(|_| zeros));
                continue;
            };
            let Layer { version, header_bytes, .. } = &self.layers[source.layer];
            let first = (source.offset - header_bytes) / BLOCK;
            let Some(stored) = version.backup.hashes(version.item, first..first + blocks)? else {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                self.read(range.start, &mut bytes)?;
                return Ok(BlockHash::of_blocks(&bytes));
            };
            hashes.extend(stored);
        }
        Ok(hashes)
    }
}

impl Layer<'_> {
    fn extents(&self, moves: Moves, each: &mut dyn FnMut(Extent<'_>) -> Result<()>) -> Result<()> {
        let mut last: Option<FileWindow> = None;
        for (mut target, mut stored) in moves {
            while !target.is_empty() {
                let window = match last.take().filter(|window| window.stored.contains(&stored)) {
                    Some(window) => window,
                    None => self.file.window(stored)?,
                };
                let bytes = (target.end - target.start).min(window.stored.end - stored);
                let span = Span {
                    source: &window.file,
                    source_offset: window.at + stored - window.stored.start,
                    target_offset: target.start,
                    bytes,
                };
                let ends_source = window.ends_file && stored + bytes == window.stored.end;
                each(Extent { span, ends_source })?;
                (target.start, stored, last) = (target.start + bytes, stored + bytes, Some(window));
            }
        }
        Ok(())
    }
}

/// From the first stored byte that `moves` need to the last.
fn stored_span(moves: &Moves) -> Option<Range<u64>> {
    let start = moves.iter().map(|(_, stored)| *stored).min()?;
    let end = moves.iter().map(|(target, stored)| stored + (target.end - target.start)).max()?;
    Some(start..end)
}

fn toggle_all<'a>(
    overlay: &mut Overlay,
    file: &StoredFile<'a>,
    moves: &Moves,
    read: fn(&StoredFile<'a>, u64, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let chunks = moves.iter().flat_map(|(target, stored)| {
        target.clone().step_by(PIECE_BYTES).map(move |start| {
            let bytes = (target.end - start).min(PIECE_BYTES as u64);
            (start..start + bytes, stored + start - target.start)
        })
    });
    let mut buffer = Buffer::default();
    for group in chunks.collect::<Moves>().chunks(READS_AHEAD) {
        for (target, stored) in group {
            file.read_ahead(*stored..stored + (target.end - target.start));
        }
        for (target, stored) in group {
            read(file, *stored, buffer.reset_to((target.end - target.start) as usize))?;
            overlay.toggle(target.clone(), Crc::of(&buffer));
        }
    }
    Ok(())
}
