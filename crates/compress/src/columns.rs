//! The `columns` filter.
//!
//! It reads the rows of heaps and indexes value by value, and codes each column by its kind.
//!
//! - `inference` finds a [`RowLayout`] from a `sample`, and the `advisor` keeps it.
//! - `split` takes pages apart into a `table`, and `join` puts them together.
//! - [`crate::values`] turns each of the table's buffers into [`Strands`].
//!
//! The script has, for each run of pages: their number, their layout, and the buffers. Then come a
//! zero, and all the bytes that are in no such page.

mod advisor;
mod free_space;
mod inference;
mod join;
mod layout;
mod rows;
mod sample;
mod split;
mod surprise;
mod table;
#[cfg(test)]
mod tests;

use postgres::BLOCK_BYTES;

use self::advisor::{Advisor, Trial};
use self::layout::RowLayout;
use self::rows::RowBench;
use self::table::{Part, SplitTable};
use crate::codec::{Compressor, Decompressor};
use crate::error::Malformed;
use crate::found_pages::{FoundPages, PackedPage};
use crate::strands::{StrandReader, Strands};
use crate::values::ValueCoder;
use crate::{Codec, Error};

/// The first byte of a frame of strands. Any other frame is the codec's own.
pub const MAGIC: u8 = 2;
/// Buffers and strands have at most this many bytes for each of the frame.
const EXPANSION_MAX: usize = 3;
/// What the codec makes of so many pages tells whether it could do better alone.
const PROBE_PAGES: usize = 16;
/// A probe has fewer repeats than its frame. Above this share of its size, the frame decides.
const SHARE_BEYOND_DOUBT: f64 = 0.7;
/// Below this gain, a later frame could be larger than without the filter.
const SHARE_MAX: f64 = 0.97;

#[derive(Default)]
pub struct ColumnsEncoder {
    advisor: Advisor,
    /// Its buffers serve for splitting too.
    decoder: ColumnsDecoder,
    rest: Vec<u8>,
}

#[derive(Default)]
pub struct ColumnsDecoder {
    strands: Strands,
    assembly: Assembly,
}

#[derive(Default)]
struct Assembly {
    table: Option<SplitTable>,
    coder: ValueCoder,
    bench: RowBench,
}

/// What went into the strands.
#[derive(Default)]
struct SplitSummary {
    runs: usize,
    /// With those that the advisor has left to the codec.
    known_runs: usize,
    has_trial: bool,
}

impl ColumnsEncoder {
    pub fn encode(
        &mut self,
        compressor: &mut Compressor,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<usize, Error> {
        let found = FoundPages::of(input);
        let SplitSummary { runs, known_runs, has_trial } = self.split(&found, compressor)?;
        let stored = match runs {
            0 => None,
            _ => self.decoder.strands.store(compressor, &mut output[1..])?,
        };
        let Some(bytes) = stored.map(|bytes| 1 + bytes) else {
            return compressor.compress(input, output);
        };
        let ratio = input.len() as f64 / bytes as f64;
        let trial = self.advisor.0[0].trial.as_mut().filter(|_| known_runs == 1);
        let has_drifted = trial.as_ref().is_none_or(|trial| trial.has_drifted(ratio));
        let plain = match has_drifted {
            true => plain_if_smaller(compressor, &found, bytes, &mut self.rest)?,
            false => None,
        };
        match trial {
            Some(trial) if has_trial => (trial.ratio, trial.is_useless) = (ratio, plain.is_some()),
            Some(trial) if has_drifted => trial.pages_left = 0,
            _ => {}
        }
        if let Some(plain) = plain {
            output[..plain.len()].copy_from_slice(plain);
            return Ok(plain.len());
        }
        // A checksum would find a fault of ours only at the restore, when the source is gone.
        let ColumnsDecoder { strands, assembly } = &mut self.decoder;
        if strands.total_bytes() > input.len() * EXPANSION_MAX {
            return compressor.compress(input, output);
        }
        if assembly.join(strands.reader(), &mut Comparison(input, [0; BLOCK_BYTES])).is_err() {
            debug_assert!(false, "the columns filter did not give its input back");
            return compressor.compress(input, output);
        }
        output[0] = MAGIC;
        Ok(bytes)
    }

    fn split(
        &mut self,
        found: &FoundPages<'_>,
        compressor: &mut Compressor,
    ) -> Result<SplitSummary, Error> {
        let ColumnsDecoder { strands, assembly: Assembly { table, coder, bench } } =
            &mut self.decoder;
        let (input, mut done, mut summary) = (found.input, 0, SplitSummary::default());
        strands.clear();
        self.rest.clear();
        // A tar header between two files shifts the second by less than a page.
        let is_one_file =
            |a: &PackedPage<'_>, b: &PackedPage<'_>| (b.at - a.at).is_multiple_of(BLOCK_BYTES);
        for run in found.pages.chunk_by(is_one_file) {
            let kind = split::kind_of(&run[run.len() / 2]);
            let Some(known) = kind.and_then(|kind| self.advisor.consult(kind, run)) else {
                continue;
            };
            summary.known_runs += 1;
            if let Some(trial) = &mut known.trial {
                trial.pages_left = trial.pages_left.saturating_sub(run.len());
                if trial.is_useless {
                    continue;
                }
            }
            let (table, mut pages) = (SplitTable::reset(table, &known.layout), 0);
            for page in run {
                if table.split(page, page.at - done, bench) {
                    self.rest.extend_from_slice(&input[done..page.at]);
                    (done, pages) = (page.at + BLOCK_BYTES, pages + 1);
                }
            }
            if pages == 0 {
                continue;
            }
            let trial = match &mut known.trial {
                Some(trial) => trial,
                none => {
                    summary.has_trial = true;
                    let codings = table.buffers().map(|buffer| coder.choose(buffer, compressor));
                    none.insert(Trial::new(codings.collect::<Result<_, _>>()?, pages))
                }
            };
            strands.count(pages);
            known.layout.write(strands);
            for (buffer, coding) in table.buffers().zip(&trial.codings) {
                coder.encode(buffer, *coding, strands);
            }
            summary.runs += 1;
        }
        if summary.runs > 0 {
            self.rest.extend_from_slice(&input[done..]);
            strands.count(0);
            strands.text(&self.rest);
        }
        Ok(summary)
    }
}

/// The codec's own frame, in `room`, unless the filter's `bytes` are clearly fewer.
fn plain_if_smaller<'a>(
    compressor: &mut Compressor,
    found: &FoundPages<'_>,
    bytes: usize,
    room: &'a mut Vec<u8>,
) -> Result<Option<&'a [u8]>, Error> {
    let input = found.input;
    let mut compress = |part: &[u8], room: &mut Vec<u8>| {
        room.resize(crate::codec::bound(part.len()), 0);
        compressor.compress(part, room)
    };
    let middle = &input[found.pages[found.pages.len() / 2].at..];
    let probe = &middle[..middle.len().min(PROBE_PAGES * BLOCK_BYTES)];
    // Only its second half has had something to repeat, as nearly all of the frame has.
    let added = compress(probe, room)?.saturating_sub(compress(&probe[..probe.len() / 2], room)?);
    let expected = (2 * added) as f64 * input.len() as f64 / probe.len() as f64;
    if (bytes as f64) < expected * SHARE_BEYOND_DOUBT {
        return Ok(None);
    }
    let plain = compress(input, room)?;
    Ok((bytes as f64 > plain as f64 * SHARE_MAX).then_some(&room[..plain]))
}

/// Where the bytes of a frame go as they are put together. Offsets lie inside it.
trait FrameTarget {
    fn bytes(&self) -> usize;

    fn page(
        &mut self,
        at: usize,
        fill: impl FnOnce(&mut [u8; BLOCK_BYTES]) -> Result<(), Malformed>,
    ) -> Result<(), Malformed>;

    fn put(&mut self, at: usize, bytes: &[u8]) -> Result<(), Malformed>;
}

impl FrameTarget for &mut [u8] {
    fn bytes(&self) -> usize {
        self.len()
    }

    fn page(
        &mut self,
        at: usize,
        fill: impl FnOnce(&mut [u8; BLOCK_BYTES]) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        fill(self[at..].first_chunk_mut().ok_or(Malformed)?)
    }

    fn put(&mut self, at: usize, bytes: &[u8]) -> Result<(), Malformed> {
        self[at..at + bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

/// The original, and room for one page, which stays in the cache.
struct Comparison<'a>(&'a [u8], [u8; BLOCK_BYTES]);

impl FrameTarget for Comparison<'_> {
    fn bytes(&self) -> usize {
        self.0.len()
    }

    fn page(
        &mut self,
        at: usize,
        fill: impl FnOnce(&mut [u8; BLOCK_BYTES]) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        fill(&mut self.1)?;
        self.0[at..].starts_with(&self.1).then_some(()).ok_or(Malformed)
    }

    fn put(&mut self, at: usize, bytes: &[u8]) -> Result<(), Malformed> {
        self.0[at..].starts_with(bytes).then_some(()).ok_or(Malformed)
    }
}

impl Assembly {
    fn join(
        &mut self,
        mut reader: StrandReader<'_>,
        target: &mut impl FrameTarget,
    ) -> Result<(), Malformed> {
        let (total, mut done, mut gaps) = (target.bytes(), 0, Vec::new());
        let mut allowance = total * EXPANSION_MAX;
        while let pages @ 1.. = reader.count((total - done) / BLOCK_BYTES)? {
            let table = SplitTable::reset(&mut self.table, &RowLayout::read(&mut reader)?);
            for buffer in table.buffers() {
                self.coder.decode(&mut reader, &mut allowance, buffer)?;
            }
            for _ in 0..pages {
                let at = done + table.parts.take_count(Part::Gap);
                if at + BLOCK_BYTES > total {
                    return Err(Malformed);
                }
                target.page(at, |page| table.join(&mut self.bench, page))?;
                gaps.push(done..at);
                done = at + BLOCK_BYTES;
            }
            table.buffers().all(|buffer| buffer.is_used_up()).then_some(()).ok_or(Malformed)?;
        }
        let mut rest = reader.strand()?;
        for gap in gaps.into_iter().chain(Some(done..total)) {
            target.put(gap.start, rest.split_off(..gap.len()).ok_or(Malformed)?)?;
        }
        rest.is_empty().then_some(()).ok_or(Malformed).and(reader.finish())
    }
}

impl ColumnsDecoder {
    /// `body` follows the [`MAGIC`].
    pub fn decode(
        &mut self,
        decompressor: &mut Decompressor,
        codec: Codec,
        body: &[u8],
        mut output: &mut [u8],
    ) -> Result<(), Error> {
        self.strands
            .load(body, output.len() * EXPANSION_MAX, decompressor, codec)
            .and_then(|()| self.assembly.join(self.strands.reader(), &mut output))
            .map_err(|Malformed| Error::new(codec, "the columns do not fit together"))
    }
}
