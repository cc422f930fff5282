//! The planes, and the way of the heads into and out of them.
//!
//! Heads are staged a few hundred at a time, so that only the planes are larger than the cache.

use super::prediction::{Prediction, Predictor, WORD_BYTES};
use super::transpose::{self, HeadLane, LANE_BYTES, Strip, TILE_ITEMS};

const STAGE_TILES: usize = 6;
const STAGE_ITEMS: usize = STAGE_TILES * TILE_ITEMS;

/// For each position of a head, that byte of every item. A short item counts as ending in zeros.
#[derive(Default)]
pub struct Planes {
    strips: Vec<Strip>,
    /// The strips from one plane to the next.
    stride: usize,
    item_count: usize,
}

impl Planes {
    /// Makes room, with stale content.
    pub fn reset(&mut self, item_count: usize, prediction: &Prediction) {
        // An odd number of stages keeps the planes from competing for one set of the cache.
        self.stride = (item_count.div_ceil(STAGE_ITEMS) | 1) * STAGE_TILES;
        self.item_count = item_count;
        let strips = prediction.head_bytes().next_multiple_of(LANE_BYTES) * self.stride;
        if self.strips.len() < strips {
            self.strips.resize(strips, [0; TILE_ITEMS]);
        }
    }

    pub fn item_count(&self) -> usize {
        self.item_count
    }

    pub fn plane(&self, position: usize) -> &[u8] {
        &self.strips[position * self.stride..].as_flattened()[..self.item_count]
    }

    pub fn plane_mut(&mut self, position: usize) -> &mut [u8] {
        &mut self.strips[position * self.stride..].as_flattened_mut()[..self.item_count]
    }

    /// The first strip of `lane` for the stage that starts at `item`.
    fn start_of(&self, lane: usize, item: usize) -> usize {
        lane * LANE_BYTES * self.stride + item / TILE_ITEMS
    }
}

/// One lane of the staged heads.
struct Stage {
    lanes: [HeadLane; STAGE_ITEMS],
    predictor: Predictor,
    /// That of the last item before these.
    before: HeadLane,
}

fn stages(prediction: &Prediction) -> Vec<Stage> {
    let stage = |predictor| Stage {
        lanes: [HeadLane::default(); STAGE_ITEMS],
        predictor,
        before: HeadLane::default(),
    };
    prediction.predictors().map(stage).collect()
}

/// Fills the planes.
pub struct HeadWriter<'a> {
    planes: &'a mut Planes,
    stages: Vec<Stage>,
    flushed: usize,
    staged: usize,
}

impl<'a> HeadWriter<'a> {
    pub fn new(planes: &'a mut Planes, prediction: &Prediction) -> Self {
        Self { planes, stages: stages(prediction), flushed: 0, staged: 0 }
    }

    /// `head` is whole words, and no longer than the prediction says.
    #[inline(always)]
    pub fn push(&mut self, mut head: &[u8]) {
        for stage in &mut self.stages {
            let lane = &mut stage.lanes[self.staged];
            if let Some((whole, rest)) = head.split_first_chunk() {
                (*lane, head) = (*whole, rest);
            } else {
                let word = head.first_chunk().copied().unwrap_or([0; WORD_BYTES]);
                (*lane, head) = (bytemuck::cast([word, [0; WORD_BYTES]]), &[]);
            }
        }
        self.staged += 1;
        if self.staged == STAGE_ITEMS {
            self.flush();
        }
    }

    pub fn finish(mut self) {
        if self.staged > 0 {
            self.flush();
        }
    }

    fn flush(&mut self) {
        for (index, Stage { lanes, predictor, before }) in self.stages.iter_mut().enumerate() {
            if !predictor.is_idle() {
                for lane in lanes.iter_mut() {
                    (*lane, *before) = (predictor.subtract(*lane, *before), *lane);
                }
            }
            let (start, stride) = (self.planes.start_of(index, self.flushed), self.planes.stride);
            transpose::scatter(lanes.as_chunks().0, &mut self.planes.strips[start..], stride);
        }
        (self.flushed, self.staged) = (self.flushed + STAGE_ITEMS, 0);
    }
}

/// Takes heads out of the planes.
pub struct HeadReader<'a> {
    planes: &'a Planes,
    stages: Vec<Stage>,
    taken: usize,
    /// The index of the next head in the stages.
    next: usize,
}

impl<'a> HeadReader<'a> {
    pub fn new(planes: &'a Planes, prediction: &Prediction) -> Self {
        Self { planes, stages: stages(prediction), taken: 0, next: STAGE_ITEMS }
    }

    pub fn is_exhausted(&self) -> bool {
        self.taken == self.planes.item_count
    }

    /// Fills `head`, which is whole words. There must be one left.
    #[inline(always)]
    pub fn pop(&mut self, head: &mut [u8]) {
        if self.next == STAGE_ITEMS {
            self.refill();
        }
        let (lanes, rest) = head.as_chunks_mut();
        for (lane, stage) in lanes.iter_mut().zip(&self.stages) {
            *lane = stage.lanes[self.next];
        }
        if let Some(word) = rest.first_chunk_mut::<WORD_BYTES>() {
            word.copy_from_slice(&self.stages[lanes.len()].lanes[self.next][..WORD_BYTES]);
        }
        (self.taken, self.next) = (self.taken + 1, self.next + 1);
    }

    fn refill(&mut self) {
        for (index, Stage { lanes, predictor, before }) in self.stages.iter_mut().enumerate() {
            let strips = &self.planes.strips[self.planes.start_of(index, self.taken)..];
            transpose::gather(strips, self.planes.stride, lanes.as_chunks_mut().0);
            if !predictor.is_idle() {
                let (predictor, mut last) = (*predictor, *before);
                for lane in lanes.iter_mut() {
                    last = predictor.add(*lane, last);
                    *lane = last;
                }
                *before = last;
            }
        }
        self.next = 0;
    }
}
