//! Where each byte of a file comes from. This module does no I/O.

use std::ops::Range;

use postgres::BLOCK_BYTES;
use postgres::incremental::Header;

const BLOCK: u64 = BLOCK_BYTES as u64;

/// What one backup stores of the file.
pub enum LayerShape {
    /// All of it, of which this many bytes count.
    Whole(u64),
    Incremental(Header),
}

/// Neighbouring bytes with one origin.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub target: Range<u64>,
    /// Absent for zeros.
    pub source: Option<RunSource>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunSource {
    /// Counted from the newest backup.
    pub layer: usize,
    /// In the stored file.
    pub offset: u64,
}

pub struct Plan {
    /// They cover the file exactly once, in order.
    pub runs: Vec<Run>,
    /// pg_combinebackup would take some of our zeros from a backup before a truncation.
    pub differs_from_stock: bool,
}

impl Run {
    pub fn bytes(&self) -> u64 {
        self.target.end - self.target.start
    }

    /// The part within `range`, which must overlap it.
    fn clip(&self, range: &Range<u64>) -> Self {
        let target = self.target.start.max(range.start)..self.target.end.min(range.end);
        let skipped = target.start - self.target.start;
        let source =
            self.source.map(|source| RunSource { offset: source.offset + skipped, ..source });
        Self { target, source }
    }
}

impl Plan {
    /// `layers` are newest first, and only the last is whole.
    pub fn new(layers: &[LayerShape], file_bytes: u64) -> Self {
        let runs = resolve(layers, file_bytes, true);
        let has_zeros = runs.iter().any(|run| run.source.is_none());
        let differs_from_stock = has_zeros && runs != resolve(layers, file_bytes, false);
        Self { runs, differs_from_stock }
    }

    /// The runs that make up `range`, cut to it.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = Run> {
        let first = self.runs.partition_point(|run| run.target.end <= range.start);
        let end = if range.is_empty() { 0 } else { range.end };
        let runs = self.runs[first..].iter().take_while(move |run| run.target.start < end);
        runs.map(move |run| run.clip(&range))
    }
}

/// With `honours_lengths`, a block that any backup cut off is not looked for in the ones before it.
fn resolve(layers: &[LayerShape], file_bytes: u64, honours_lengths: bool) -> Vec<Run> {
    let (mut runs, mut wanted) = (Vec::new(), Vec::new());
    wanted.extend(Some(0..file_bytes).filter(|all| !all.is_empty()));
    for (layer, shape) in layers.iter().enumerate() {
        let stored = stored_runs(layer, shape);
        let inherited_end = match shape {
            LayerShape::Whole(_) => 0,
            LayerShape::Incremental(_) if layer > 0 && !honours_lengths => u64::MAX,
            LayerShape::Incremental(header) => u64::from(header.truncation_blocks) * BLOCK,
        };
        let mut still_wanted = Vec::new();
        let mut pass_on = |gap: Range<u64>, runs: &mut Vec<Run>| {
            let cut = inherited_end.clamp(gap.start, gap.end);
            still_wanted.extend(Some(gap.start..cut).filter(|older| !older.is_empty()));
            if cut < gap.end {
                runs.push(Run { target: cut..gap.end, source: None });
            }
        };
        for range in wanted {
            let mut at = range.start;
            for run in stored.within(range.clone()) {
                pass_on(at..run.target.start, &mut runs);
                at = run.target.end;
                runs.push(run);
            }
            pass_on(at..range.end, &mut runs);
        }
        wanted = still_wanted;
    }
    runs.sort_unstable_by_key(|run| run.target.start);
    coalesce(runs)
}

fn stored_runs(layer: usize, shape: &LayerShape) -> Plan {
    let run = |target, offset| Run { target, source: Some(RunSource { layer, offset }) };
    let mut runs: Vec<Run> = match shape {
        LayerShape::Whole(0) => Vec::new(),
        LayerShape::Whole(bytes) => vec![run(0..*bytes, 0)],
        LayerShape::Incremental(header) => {
            let offsets = (header.header_bytes()..).step_by(BLOCK_BYTES);
            let starts = header.blocks.iter().map(|block| u64::from(block.0) * BLOCK);
            starts.zip(offsets).map(|(start, offset)| run(start..start + BLOCK, offset)).collect()
        }
    };
    runs.sort_by_key(|run| run.target.start);
    runs.dedup_by_key(|run| run.target.start);
    Plan { runs: coalesce(runs), differs_from_stock: false }
}

/// A clone costs far more for each call than for each block.
fn coalesce(mut runs: Vec<Run>) -> Vec<Run> {
    runs.dedup_by(|next, run| {
        let continued =
            run.source.map(|source| RunSource { offset: source.offset + run.bytes(), ..source });
        let joins = run.target.end == next.target.start && next.source == continued;
        if joins {
            run.target.end = next.target.end;
        }
        joins
    });
    runs.shrink_to_fit();
    runs
}

#[cfg(test)]
mod tests;
