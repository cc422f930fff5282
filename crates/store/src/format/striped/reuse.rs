//! Which blocks of a piece an earlier run has stored already.
//!
//! A resumed take reads all of its source, as any other does. A block is left out only if a kept
//! volume has one with the same hash. So the backup holds just what a new one would, whatever has
//! happened to the source in between.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use blockio::Disk;
use postgres::BLOCK_BYTES;

use super::index::IndexedRun;
use crate::catalog::PIECES_MAX;
use crate::writing::Piece;
use crate::{BlockHash, FrameNumber, PIECE_BYTES};

/// Each block that has changed since moves the later ones of an incremental file back.
const SHIFT_BYTES_MAX: u64 = 32 << 20;
/// A shorter run is stored again, since it would cost as much to list and to read.
const KEPT_BYTES_MIN: usize = 4 * BLOCK_BYTES;

/// The runs in the kept volumes. Their hashes stay in the indexes until they are needed.
#[derive(Default)]
pub struct KeptBlocks {
    disk: Disk,
    indexes: Vec<PathBuf>,
    /// Each sorted by offset.
    files: HashMap<PathBuf, Vec<KeptRun>>,
    last_frame: Option<FrameNumber>,
    /// The lines that splitting has added to the catalog.
    splits: AtomicUsize,
}

struct KeptRun {
    offset: u64,
    bytes: u32,
    frame: FrameNumber,
    at: u32,
    /// Which index has its hashes, and where.
    hashes: (usize, u64),
    /// A catalog may not take more from a frame than it holds, as equal blocks could.
    unused_bytes: AtomicU32,
}

/// The hashes that one worker has read last.
#[derive(Default)]
pub struct RecentHashes(HashMap<(usize, u64), Vec<BlockHash>>);

/// Bytes of a piece that a kept frame has at `at`.
pub struct Reused {
    pub range: Range<usize>,
    pub frame: FrameNumber,
    pub at: u32,
}

/// Bytes of a piece that are those of a run, from one of its blocks on.
#[derive(Debug, PartialEq)]
struct Match {
    range: Range<usize>,
    run: usize,
    block: usize,
}

/// A run that a piece is compared with.
struct Candidate<'a> {
    offset: u64,
    bytes: usize,
    hashes: &'a [BlockHash],
}

impl KeptBlocks {
    pub fn new(disk: &Disk, last_frame: Option<FrameNumber>) -> Self {
        Self { disk: disk.clone(), last_frame, ..Self::default() }
    }

    /// `runs` are all those of the index at `path`.
    pub fn add(
        &mut self,
        path: PathBuf,
        runs: Vec<IndexedRun>,
        is_usable: impl Fn(FrameNumber) -> bool,
    ) {
        for IndexedRun { path, offset, bytes, frame, at, hashes_at } in runs {
            let hashes = (self.indexes.len(), hashes_at);
            if is_usable(frame) {
                let run = KeptRun { offset, bytes, frame, at, hashes, unused_bytes: bytes.into() };
                self.files.entry(path.0).or_default().push(run);
            }
        }
        self.indexes.push(path);
    }

    #[must_use]
    pub fn sorted(mut self) -> Self {
        self.files.values_mut().for_each(|runs| runs.sort_by_key(|run| run.offset));
        self
    }

    /// The frames of this run come after those that are kept.
    pub fn renumber(&self, batch: FrameNumber) -> FrameNumber {
        FrameNumber(batch.0 + self.last_frame.map_or(0, |last| last.0 + 1))
    }

    /// In order. `hashes` are those of the blocks of `piece`.
    pub fn find(
        &self,
        piece: &Piece,
        hashes: &[BlockHash],
        recent: &mut RecentHashes,
    ) -> Vec<Reused> {
        let may_shift = piece.entry.file().is_some_and(|info| info.restored_size.is_some())
            || postgres::incremental::original_path(&piece.entry.path).is_some();
        let start = piece.offset.saturating_sub(if may_shift { SHIFT_BYTES_MAX } else { 0 });
        let all = self.files.get(&piece.entry.path).map_or(&[][..], Vec::as_slice);
        let near =
            all[all.partition_point(|run| run.offset + PIECE_BYTES as u64 <= start)..].iter();
        let near = near.take_while(|run| run.offset < piece.range().end);
        let runs: Vec<_> = near.filter(|run| run.offset + u64::from(run.bytes) > start).collect();
        let mut before = std::mem::take(&mut recent.0);
        let known = |run: &&KeptRun| {
            (run.hashes, before.remove(&run.hashes).unwrap_or_else(|| self.read_hashes(run)))
        };
        recent.0 = runs.iter().map(known).collect();
        let candidates = runs.iter().map(|run| Candidate {
            offset: run.offset,
            bytes: run.bytes as usize,
            hashes: &recent.0[&run.hashes],
        });
        let mut found = matches(piece.range(), hashes, &Vec::from_iter(candidates), may_shift);
        found.retain(|it| it.range.len() >= KEPT_BYTES_MIN.min(piece.bytes));
        // A restore would decode a whole frame for a few blocks.
        let is_worth_it = 4 * found.iter().map(|it| it.range.len()).sum::<usize>() >= piece.bytes;
        let is_whole = found.first().is_some_and(|it| it.range.len() == piece.bytes);
        let has_lines =
            || self.splits.fetch_add(2 * found.len(), Ordering::Relaxed) < PIECES_MAX / 2;
        if !(is_whole || is_worth_it && has_lines()) {
            return Vec::new();
        }
        let claim = |Match { range, run, block }| {
            let (run, bytes): (&KeptRun, _) = (runs[run], Range::len(&range) as u32);
            let rest = |unused: u32| unused.checked_sub(bytes);
            run.unused_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, rest).ok()?;
            Some(Reused { range, frame: run.frame, at: run.at + (block * BLOCK_BYTES) as u32 })
        };
        found.into_iter().filter_map(claim).collect()
    }

    /// Without them, the blocks are only stored again.
    fn read_hashes(&self, run: &KeptRun) -> Vec<BlockHash> {
        let mut hashes = vec![[0; BlockHash::BYTES]; (run.bytes as usize).div_ceil(BLOCK_BYTES)];
        let file = self.disk.open(&self.indexes[run.hashes.0]);
        let read = file.and_then(|file| file.read_exact(hashes.as_flattened_mut(), run.hashes.1));
        read.map(|()| hashes.into_iter().map(BlockHash).collect()).unwrap_or_default()
    }
}

/// The longest matches that are found block by block, for the `range` of a file that has `hashes`.
fn matches(
    range: Range<u64>,
    hashes: &[BlockHash],
    runs: &[Candidate<'_>],
    may_shift: bool,
) -> Vec<Match> {
    let mut anywhere = HashMap::new();
    for (at, run) in runs.iter().enumerate().filter(|_| may_shift) {
        anywhere.extend(run.hashes.iter().enumerate().map(|(block, hash)| (hash.0, (at, block))));
    }
    let (mut found, piece_bytes) = (Vec::<Match>::new(), (range.end - range.start) as usize);
    for (start, hash) in (0..piece_bytes).step_by(BLOCK_BYTES).zip(hashes) {
        let end = piece_bytes.min(start + BLOCK_BYTES);
        // A short block hashes as if zeros followed it.
        let is_same = |&(run, block): &(usize, usize)| {
            runs[run].hashes.get(block) == Some(hash)
                && (runs[run].bytes - block * BLOCK_BYTES).min(BLOCK_BYTES) == end - start
        };
        let goes_on = |last: &&mut Match| {
            last.range.end == start
                && is_same(&(last.run, last.block + last.range.len() / BLOCK_BYTES))
        };
        if let Some(last) = found.last_mut().filter(goes_on) {
            last.range.end = end;
            continue;
        }
        let in_place = runs.iter().enumerate().filter_map(|(at, run)| {
            let within = (range.start + start as u64).checked_sub(run.offset)?;
            Some((at, (within / BLOCK_BYTES as u64) as usize))
        });
        let place = in_place.chain(anywhere.get(&hash.0).copied()).find(is_same);
        found.extend(place.map(|(run, block)| Match { range: start..end, run, block }));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A block for each letter, and then `tail`.
    fn file(blocks: &str, tail: &[u8]) -> Vec<u8> {
        blocks.bytes().flat_map(|byte| [byte; BLOCK_BYTES]).chain(tail.iter().copied()).collect()
    }

    /// Each match as its first block, its length in bytes, and its first block in `old`.
    fn found(old: &[u8], new: &[u8], may_shift: bool) -> Vec<(usize, usize, usize)> {
        let hashes = BlockHash::of_blocks(old);
        let run = Candidate { offset: 0, bytes: old.len(), hashes: &hashes };
        let all = matches(0..new.len() as u64, &BlockHash::of_blocks(new), &[run], may_shift);
        all.iter().map(|it| (it.range.start / BLOCK_BYTES, it.range.len(), it.block)).collect()
    }

    #[test]
    fn only_equal_blocks_match() {
        let (old, two) = (file("abcde", b""), 2 * BLOCK_BYTES);
        assert_eq!(found(&old, &file("abXdef", b""), false), [(0, two, 0), (3, two, 3)]);
        assert_eq!(found(&old, &file("ab", b""), false), [(0, two, 0)]);
        assert_eq!(found(&old, &file("aXbc", b""), true), [(0, BLOCK_BYTES, 0), (2, two, 1)]);
    }

    #[test]
    fn a_short_block_does_not_match_one_that_zeros_have_filled_up() {
        let (short, longer) = (file("a", b"x"), file("a", b"x\0"));
        assert_eq!(found(&short, &short, false), [(0, BLOCK_BYTES + 1, 0)]);
        assert_eq!(found(&short, &longer, true), [(0, BLOCK_BYTES, 0)]);
        assert_eq!(found(&longer, &short, true), [(0, BLOCK_BYTES, 0)]);
    }
}
