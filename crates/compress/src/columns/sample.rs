//! A few rows that stand for many.

use postgres::internal::{TupleKind, TupleShape};

use super::layout::RowLayout;
use super::split::{kind_of, length_of, padding_at, posting_of, shape_of};
use crate::found_pages::PackedPage;

const STRETCHES: usize = 6;
const STRETCH_ROWS: usize = 16;
/// Further rows are taken until each attribute is null in so many, and has a value in so many.
const WITNESSES: u8 = 4;
const SEARCHED_PAGES_MAX: usize = 128;
pub const ROWS_MAX: usize = 256;

#[derive(Clone, Copy)]
pub struct SampleRow<'a> {
    /// It goes on to the end of the page.
    pub bytes: &'a [u8],
    pub shape: TupleShape,
    /// Of its values.
    pub end: usize,
}

pub struct RowSample<'a> {
    pub kind: TupleKind,
    pub rows: Vec<SampleRow<'a>>,
}

impl SampleRow<'_> {
    pub fn has(&self, attribute: usize) -> bool {
        self.shape.has(self.bytes, attribute)
    }

    pub fn ends_at(&self, kind: TupleKind, at: usize) -> bool {
        match kind {
            TupleKind::Heap => at == self.end,
            TupleKind::Index => {
                at.next_multiple_of(8) == self.end && padding_at(self.bytes, at) == 0
            }
        }
    }
}

fn rows_of<'a>(
    kind: TupleKind,
    page: &PackedPage<'a>,
) -> impl Iterator<Item = SampleRow<'a>> + use<'a> {
    let (bytes, is_of_kind) = (page.bytes, kind_of(page) == Some(kind));
    // The first item of an index page is mostly a shortened key.
    let pointers = page.pointers().skip((kind == TupleKind::Index).into());
    pointers.filter(move |it| is_of_kind && length_of(*it) > 0).filter_map(move |pointer| {
        let (shape, length) = (shape_of(kind, bytes, pointer)?, length_of(pointer));
        let bytes = &bytes[pointer.item().start..];
        let posting =
            (kind == TupleKind::Index).then(|| posting_of(bytes, shape, length)).flatten();
        Some(SampleRow { bytes, shape, end: posting.map_or(length, |list| list.offset) })
    })
}

impl<'a> RowSample<'a> {
    /// Neighbours from several places.
    pub fn of(kind: TupleKind, pages: &[PackedPage<'a>]) -> Self {
        let rows = pages.chunks(pages.len().div_ceil(STRETCHES).max(1)).flat_map(|stretch| {
            let pages = stretch[stretch.len() / 2..].iter();
            pages.flat_map(move |page| rows_of(kind, page)).take(STRETCH_ROWS)
        });
        Self { kind, rows: rows.collect() }
    }

    /// Of a heap, the most that a row has.
    pub fn attributes(&self) -> usize {
        self.rows.iter().map(|row| row.shape.attributes()).max().unwrap_or(0)
    }

    pub fn mean_row_bytes(&self) -> f64 {
        self.rows.iter().map(|row| row.end).sum::<usize>() as f64 / self.rows.len().max(1) as f64
    }

    /// Adds rows with rare nulls and rare values, which alone show how wide an attribute is.
    pub fn widen(&mut self, pages: &[PackedPage<'a>]) {
        let mut seen = vec![[0; 2]; self.attributes()];
        let mut is_news = |row: &SampleRow<'_>| {
            let states = (0..seen.len()).map(|it| (it, usize::from(row.has(it))));
            let is_news = states.clone().any(|(it, state)| seen[it][state] < WITNESSES);
            if is_news {
                states.for_each(|(it, state)| seen[it][state] = WITNESSES.min(seen[it][state] + 1));
            }
            is_news
        };
        self.rows.iter().for_each(|row| _ = is_news(row));
        let (kind, attributes) = (self.kind, self.attributes());
        let pages = pages.iter().step_by(pages.len().div_ceil(SEARCHED_PAGES_MAX).max(1));
        let rows = pages.flat_map(|page| rows_of(kind, page));
        let rows = rows.filter(|row| row.shape.has_nulls() || row.shape.attributes() != attributes);
        let room = ROWS_MAX - self.rows.len();
        self.rows.extend(rows.filter(is_news).take(room));
    }

    /// The share of the rows that `layout` does not account for.
    pub fn misfits(&self, layout: &RowLayout) -> f64 {
        let fits = |row: &&SampleRow<'_>| {
            let mut fields = layout.fields.iter().filter(|field| row.has(field.attribute.into()));
            let end = fields.try_fold(row.shape.data(), |at, field| {
                field.locate(row.bytes, at, row.end).map(|(start, bytes)| start + bytes)
            });
            end.is_some_and(|end| row.ends_at(self.kind, end))
        };
        1.0 - self.rows.iter().filter(fits).count() as f64 / self.rows.len().max(1) as f64
    }
}
