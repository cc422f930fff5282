//! Finding changed blocks by reading them all, and comparing hashes with the parent's.

use std::iter;
use std::ops::Range;
use std::sync::Once;

use blockio::{BufferPool, in_parallel};
use postgres::BlockNumber;
use store::{BlockHash, Chain, ChainFile, PIECE_BYTES};

use super::{BLOCK, may_be_incremental};
use crate::Result;
use crate::pipeline::Content;
use crate::source::SourceReader;
use crate::source::devices::Portion;
use crate::source::reader::Listed;
use crate::task::ProgressCounter;

const PIECE: u64 = PIECE_BYTES as u64;

/// The parent's version of a file.
struct Older<'a> {
    file: ChainFile<'a>,
    /// The length up to which it has blocks to compare with.
    bytes: u64,
}

/// For each file its changed blocks, or nothing if it has to be stored whole.
pub fn scan<'a>(
    reader: &'a SourceReader<'a>,
    chain: &Chain,
    &Portion { entries, threads: jobs, depth }: &Portion<'_, 'a>,
    progress: &ProgressCounter,
) -> Result<Vec<Option<Vec<BlockNumber>>>> {
    let older = in_parallel(entries, jobs, |listed| open_older(reader, chain, listed))?;
    let pieces: Vec<_> = (entries.iter().copied().zip(&older).enumerate())
        .filter_map(|(index, (listed, older))| Some((index, listed, older.as_ref()?)))
        .flat_map(|(index, listed, older)| {
            (0..listed.entry.size())
                .step_by(PIECE_BYTES)
                .map(move |offset| (index, listed, older, offset))
        })
        .collect();
    let pool = BufferPool::new(PIECE_BYTES);
    let requested: Vec<_> = pieces.iter().map(|_| Once::new()).collect();
    let request = |number: usize| {
        let Some(&(_, listed, older, offset)) = pieces.get(number) else { return };
        let range = offset..listed.entry.size().min(offset + PIECE);
        if offset < older.bytes {
            requested[number].call_once(|| drop(reader.read_ahead(listed, iter::once(range))));
        }
    };
    let ahead = jobs + depth.batches();
    (0..ahead).for_each(request);
    let numbered: Vec<_> = pieces.iter().enumerate().collect();
    let changed = in_parallel(&numbered, jobs, |&(number, &(_, listed, older, offset))| {
        reader.task.stop.check()?;
        // A request that came after the read would leave its pages in the cache.
        request(number);
        request(number + ahead);
        let range = offset..listed.entry.size().min(offset + PIECE);
        let blocks = compare(reader, listed, older, range.clone(), &pool);
        progress.advance(range.end - range.start);
        blocks
    })?;
    in_parallel(&older, jobs, |older| older.as_ref().map_or(Ok(()), |older| older.file.finish()))?;

    let mut blocks: Vec<_> = older.iter().map(|older| older.as_ref().map(|_| Vec::new())).collect();
    for ((index, ..), changed) in pieces.into_iter().zip(changed) {
        blocks[index].get_or_insert_default().extend(changed);
    }
    Ok(blocks)
}

fn open_older<'c>(
    reader: &SourceReader<'_>,
    chain: &'c Chain,
    listed: &Listed,
) -> Result<Option<Older<'c>>> {
    if !may_be_incremental(reader, listed) {
        return Ok(None);
    }
    let Some(older) = chain.find(&listed.entry.path)? else { return Ok(None) };
    // Half a block of a relation does not count when a chain is combined.
    let unit = if reader.segment_blocks.is_some() { BLOCK } else { 1 };
    Ok(Some(Older { file: older.open()?, bytes: older.entry.size() / unit * unit }))
}

/// A block beyond the parent's length has changed, even if it is all zeros.
fn compare<'a>(
    reader: &'a SourceReader<'a>,
    listed: &'a Listed,
    older: &Older<'_>,
    range: Range<u64>,
    pool: &BufferPool,
) -> Result<Vec<BlockNumber>> {
    let numbers =
        (range.start / BLOCK..range.end.div_ceil(BLOCK)).map(|block| BlockNumber(block as u32));
    let shared = range.start..range.end.next_multiple_of(BLOCK).min(older.bytes);
    let file = if shared.is_empty() { None } else { reader.open(listed)? };
    let Some(file) = file else { return Ok(numbers.collect()) };
    if let Some(limit) = &reader.limit {
        limit.admit((range.end - range.start) as usize, &reader.task.stop)?;
    }
    let mut bytes = pool.take();
    file.read(range.start, bytes.reset_to((range.end - range.start) as usize))?;
    let (new, old) = (BlockHash::of_blocks(&bytes), older.file.hashes(shared)?);
    let changed = numbers.enumerate().filter(|(index, _)| old.get(*index) != Some(&new[*index]));
    Ok(changed.map(|(_, block)| block).collect())
}
