//! Choosing the prediction by trial on a sample, and keeping it while the pages stay alike.

use postgres::BLOCK_BYTES;

use super::Regrouper;
use super::sections::PLANES_EXPANSION_MAX;
use crate::Error;
use crate::codec::{Compressor, bound};
use crate::found_pages::FoundPages;
use crate::planes::{HEAD_BYTES_MAX, Prediction, WORD_BYTES};

/// A trial costs about as much as half a frame.
const FRAMES_PER_TRIAL: usize = 64;
const SAMPLE_PAGES_MIN: usize = 8;
const SAMPLE_PAGES_MAX: usize = 48;
const SAMPLE_ITEMS_MAX: usize = 1024;
/// The search for longer heads ends after this many that were no better.
const MISSES_MAX: usize = 3;
/// A sample has fewer repeats than its frame. Above this share of the plain size, the frame decides.
const SHARE_BEYOND_DOUBT: f64 = 0.8;
/// When the length of the items or the ratio changes by this factor, the pages are of another kind.
const DRIFT_MAX: f64 = 1.15;

pub struct TunerChoice {
    pub prediction: Prediction,
    /// The frame must also be compressed without the filter, to see which is smaller.
    pub is_in_doubt: bool,
}

/// What pages of one relation have in common.
#[derive(Clone, Copy)]
struct PageShape {
    special_bytes: usize,
    mean_item_bytes: f64,
    /// Of the input, the share that is in items.
    fill: f64,
}

struct TunerVerdict {
    shape: PageShape,
    /// Absent if the filter does not help.
    prediction: Option<Prediction>,
    frames_left: usize,
    /// Of the first frame that it was used for.
    ratio: Option<f64>,
}

#[derive(Default)]
pub struct Tuner(Option<TunerVerdict>);

impl Tuner {
    /// Gives nothing if the frame should be passed over.
    pub fn choose(
        &mut self,
        survey: &FoundPages<'_>,
        regrouper: &mut Regrouper,
        compressor: &mut Compressor,
    ) -> Result<Option<TunerChoice>, Error> {
        let Some(shape) = PageShape::of(survey) else { return Ok(None) };
        if let Some(verdict) = &mut self.0
            && verdict.frames_left > 0
            && verdict.shape.is_like(shape)
        {
            verdict.frames_left -= 1;
            return Ok(verdict
                .prediction
                .clone()
                .map(|prediction| TunerChoice { prediction, is_in_doubt: false }));
        }
        let choice = try_predictions(survey, shape, regrouper, compressor)?;
        let prediction = choice.as_ref().map(|choice| choice.prediction.clone());
        // A small frame is a small file, and says little about the next.
        let frames_left = FRAMES_PER_TRIAL.min(survey.pages.len() / SAMPLE_PAGES_MIN);
        self.0 = Some(TunerVerdict { shape, prediction, frames_left, ratio: None });
        Ok(choice)
    }

    /// The last choice was no better than none.
    pub fn reject(&mut self) {
        self.0.iter_mut().for_each(|verdict| verdict.prediction = None);
    }

    /// What came of the last choice.
    pub fn note(&mut self, input_bytes: usize, stored_bytes: usize) {
        let ratio = input_bytes as f64 / stored_bytes as f64;
        if let Some(verdict) = &mut self.0
            && !is_near(*verdict.ratio.get_or_insert(ratio), ratio)
        {
            verdict.frames_left = 0;
        }
    }
}

impl PageShape {
    /// Gives nothing if there is too little to regroup.
    fn of(survey: &FoundPages<'_>) -> Option<Self> {
        let middle = survey.pages.get(survey.pages.len() / 2)?;
        let item_bytes = survey.item_bytes() as f64;
        (survey.pages.len() * BLOCK_BYTES >= survey.input.len() / 16).then(|| Self {
            special_bytes: middle.bounds.special().len(),
            mean_item_bytes: item_bytes / survey.item_count() as f64,
            fill: item_bytes / survey.input.len() as f64,
        })
    }

    fn is_like(self, other: Self) -> bool {
        self.special_bytes == other.special_bytes
            && is_near(self.mean_item_bytes, other.mean_item_bytes)
            && is_near(self.fill, other.fill)
    }

    /// Ever coarser steps, up to what fits any frame of a like shape.
    fn head_lengths(self) -> impl Iterator<Item = usize> + Clone {
        let limit = (self.mean_item_bytes * PLANES_EXPANSION_MAX as f64 / DRIFT_MAX) as usize - 1;
        let next = |bytes: &usize| Some(bytes + (bytes / 8).next_multiple_of(WORD_BYTES));
        std::iter::successors(Some(WORD_BYTES), next)
            .take_while(move |bytes| *bytes <= limit.min(HEAD_BYTES_MAX))
    }
}

fn is_near(a: f64, b: f64) -> bool {
    a <= b * DRIFT_MAX && b <= a * DRIFT_MAX
}

fn try_predictions(
    survey: &FoundPages<'_>,
    shape: PageShape,
    regrouper: &mut Regrouper,
    compressor: &mut Compressor,
) -> Result<Option<TunerChoice>, Error> {
    let total = survey.pages.len();
    let count = (total / 8).clamp(SAMPLE_PAGES_MIN, SAMPLE_PAGES_MAX).min(total);
    let sample = survey.part((total - count) / 2..(total + count) / 2);
    let items: Vec<_> =
        sample.pages.iter().flat_map(|page| page.items()).take(SAMPLE_ITEMS_MAX).collect();
    let longest = items.iter().map(|item| item.len()).max().unwrap_or(0);
    let lengths = shape.head_lengths().filter(|bytes| *bytes <= longest);
    let full = Prediction::fit(&items, lengths.clone().last().unwrap_or(0));

    let plain_bytes = compressor.compress(sample.input, &mut vec![0; bound(sample.input.len())])?;
    let (mut best, mut best_bytes, mut misses) = (None, usize::MAX, 0);
    for prediction in lengths.map(|bytes| full.cut_to(bytes)) {
        let bytes = regrouper.regroup(compressor, &sample, &prediction)?.len();
        // Planes of noise cost the same as tails of noise, and better ones may follow.
        misses += usize::from(bytes > best_bytes.saturating_add(best_bytes / 50));
        if bytes < best_bytes {
            (best, best_bytes, misses) = (Some(prediction), bytes, 0);
        } else if misses == MISSES_MAX {
            break;
        }
    }
    let share = best_bytes as f64 / plain_bytes as f64;
    let is_in_doubt = share > SHARE_BEYOND_DOUBT;
    Ok(best.filter(|_| share < 1.0).map(|prediction| TunerChoice { prediction, is_in_doubt }))
}
