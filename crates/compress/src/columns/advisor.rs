//! What was learnt of the last few relations, and when to learn it again.

use postgres::internal::TupleKind;

use super::inference;
use super::layout::RowLayout;
use super::sample::RowSample;
use crate::found_pages::PackedPage;
use crate::values::Coding;

/// Pieces of several files take turns.
const RELATIONS_MAX: usize = 8;
/// Finding a layout costs about as much as coding 50 pages, and a thorough search ten times that.
const PAGES_MIN: usize = 8;
const THOROUGH_PAGES_MIN: usize = 128;
/// Trials cost about as much as 300 pages.
const PAGES_PER_TRIAL: usize = 32 << 10;
/// A sample with so many more misfits is of other rows.
const MISFITS_MARGIN: f64 = 0.03;
/// When the ratio changes by this factor, so have the rows.
const DRIFT_MAX: f64 = 1.3;

pub struct Experience {
    pub layout: RowLayout,
    attributes: usize,
    row_bytes: f64,
    misfits: f64,
    /// Absent until there was a trial, and when it is time for the next.
    pub trial: Option<Trial>,
}

pub struct Trial {
    /// One for each buffer.
    pub codings: Vec<Coding>,
    /// Whether the codec did better alone.
    pub is_useless: bool,
    /// Of the frame that it was made on.
    pub ratio: f64,
    pub pages_left: usize,
}

/// The one that was used last comes first.
#[derive(Default)]
pub struct Advisor(pub Vec<Experience>);

impl Advisor {
    /// Gives nothing for too few pages of an unknown relation.
    pub fn consult(
        &mut self,
        kind: TupleKind,
        pages: &[PackedPage<'_>],
    ) -> Option<&mut Experience> {
        let mut sample = RowSample::of(kind, pages);
        let (attributes, row_bytes) = (sample.attributes(), sample.mean_row_bytes());
        let fits = |known: &Experience| {
            (known.layout.kind, known.attributes) == (kind, attributes)
                && is_near(known.row_bytes, row_bytes, if known.misfits > 0.5 { 1.05 } else { 2.0 })
                && sample.misfits(&known.layout) <= known.misfits + MISFITS_MARGIN
        };
        match self.0.iter().position(fits) {
            _ if pages.len() < PAGES_MIN => return None,
            Some(at) => self.0[..=at].rotate_right(1),
            None => {
                sample.widen(pages);
                let (layout, misfits) =
                    inference::infer(&sample, pages.len() >= THOROUGH_PAGES_MIN);
                self.0.truncate(RELATIONS_MAX - 1);
                self.0
                    .insert(0, Experience { layout, attributes, row_bytes, misfits, trial: None });
            }
        }
        self.0[0].trial.take_if(|trial| trial.pages_left == 0);
        self.0.first_mut()
    }
}

impl Trial {
    /// A trial on few pages says little about many.
    pub fn new(codings: Vec<Coding>, pages: usize) -> Self {
        Self {
            codings,
            is_useless: false,
            ratio: 0.0,
            pages_left: PAGES_PER_TRIAL.min(pages * pages / 8),
        }
    }

    pub fn has_drifted(&self, ratio: f64) -> bool {
        !is_near(self.ratio, ratio, DRIFT_MAX)
    }
}

fn is_near(a: f64, b: f64, factor: f64) -> bool {
    a <= b * factor && b <= a * factor
}
