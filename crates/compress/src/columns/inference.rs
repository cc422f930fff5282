//! Finding a layout from the rows alone, so that the filter needs no catalog.
//!
//! A *guess* has a type for each of the first attributes, and so an offset in each sampled row. Its
//! cost is the [`surprise`] of the values so far. A wrong type shifts later values against each other,
//! which is surprising, and leaves rows that do not end where they should. Guesses are extended in
//! the order of how far they have come, and dropped if another has come as far for much less.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};
use std::rc::Rc;

use postgres::internal::TupleKind;

use super::layout::{FIELDS_MAX, Field, RowLayout, VARLENA};
use super::sample::{RowSample, SampleRow};
use super::surprise;

/// Alignment, and the width of each field.
type AttributeType = (u8, &'static [u8]);

/// The first wins a tie. Then come uuid, and point or interval.
const USUAL_TYPES: &[AttributeType] = &[
    (4, &[VARLENA]),
    (4, &[4]),
    (8, &[8]),
    (2, &[2]),
    (1, &[1]),
    (8, &[VARLENA]),
    UUID,
    (8, &[8, 8]),
];
const UUID: AttributeType = (1, &[8, 8]);
const NAME: AttributeType = (1, &[8; 8]);
/// Then timetz, macaddr, macaddr8, tid, circle and box.
const RARE_TYPES: &[AttributeType] =
    &[NAME, (8, &[8, 4]), (4, &[4, 2]), (4, &[8]), (2, &[2; 3]), (8, &[8; 3]), (8, &[8; 4])];
/// An index tuple does not say how many it has.
const INDEX_ATTRIBUTES_MAX: usize = 12;
/// For a row that a guess cannot read, beside 1 for each byte that is left of it.
const MISFIT_COST: usize = 24;
/// In place of the offset of such a row.
const LOST: u16 = u16::MAX;

/// A share of the sample.
const MISFITS_ACCEPTED: f64 = 0.02;
/// A column of zeros is cheaper as the upper half of its neighbour, and yet it is a column.
const SLACK_COST_PER_ATTRIBUTE: usize = 2;
/// Extending a guess by what was read before is about this much quicker.
const READING_WORK: usize = 16;
/// Many columns of zeros can be cut in any way, and nothing tells the guesses apart.
const GUESSES_MAX: usize = 20_000;

/// How hard to search.
struct Effort {
    types: &'static [&'static [AttributeType]],
    /// How much dearer than another a guess may be.
    slack_cost: usize,
    /// How many are extended of those with as many attributes that have come about as far.
    rivals: usize,
    readings_per_attribute: usize,
}

const EFFORTS: [Effort; 2] = [
    Effort { types: &[USUAL_TYPES], slack_cost: 6, rivals: 3, readings_per_attribute: 24 },
    Effort {
        types: &[USUAL_TYPES, RARE_TYPES],
        slack_cost: 16,
        rivals: 8,
        readings_per_attribute: 60,
    },
];

#[derive(Clone, Copy)]
struct Guess {
    /// The one that it extends, and by what.
    last: Option<(usize, AttributeType)>,
    attributes: usize,
    /// An index into [`Cuts`].
    cut: usize,
    cost: usize,
}

/// An offset in each row.
struct Cut {
    offsets: Rc<[u16]>,
    /// Their sum. A lost row counts whole.
    progress: usize,
    /// What it would cost to end here.
    leftover_cost: usize,
}

/// A type that can be read at a cut, with the cut after it and its cost.
type Extension = (AttributeType, usize, usize);

/// Many guesses meet at one cut, and what lies there is read once for all of them.
struct Cuts<'a> {
    sample: &'a RowSample<'a>,
    all: Vec<Cut>,
    by_offsets: HashMap<Rc<[u16]>, usize>,
    /// For each attribute, the first that the same rows have.
    alike: Vec<usize>,
    extensions: HashMap<(usize, usize), Rc<[Extension]>>,
    work: usize,
}

/// Returns the share of the sample that does not fit, too.
pub fn infer(sample: &RowSample<'_>, is_thorough: bool) -> (RowLayout, f64) {
    let mut best: Option<(RowLayout, f64)> = None;
    for effort in &EFFORTS {
        let layout = search(sample, effort);
        let misfits = sample.misfits(&layout);
        best = best.filter(|best| best.1 <= misfits).or(Some((layout, misfits)));
        if misfits < MISFITS_ACCEPTED || !is_thorough {
            break;
        }
    }
    best.expect("there is an effort")
}

fn search(sample: &RowSample<'_>, effort: &Effort) -> RowLayout {
    let (rows, is_heap) = (sample.rows.len().max(1), sample.kind == TupleKind::Heap);
    let wanted = if is_heap { sample.attributes() } else { INDEX_ATTRIBUTES_MAX };
    let mut cuts = Cuts::new(sample, wanted);
    let mut guesses = vec![Guess { last: None, attributes: 0, cut: 0, cost: 0 }];
    let (start, allowance) =
        (cuts.all[0].progress / rows, READING_WORK * effort.readings_per_attribute * (wanted + 4));
    let goal = sample.rows.iter().map(|row| row.end).sum::<usize>() / rows - start + wanted;
    let mut waiting = BinaryHeap::from([Reverse((start, 0, 0, 0))]);
    let (mut extended, mut rivals, mut best) = (HashSet::new(), HashMap::new(), (usize::MAX, 0));
    while let Some(Reverse((reach, _, _, index))) = waiting.pop() {
        let Guess { attributes, cut, cost, .. } = guesses[index];
        let missing = if is_heap { (wanted - attributes) * MISFIT_COST } else { 0 };
        best = best.min((cost + missing + cuts.all[cut].leftover_cost, index));
        if guesses.len() > GUESSES_MAX {
            continue;
        }
        // A search that is behind its plan narrows, so that it still comes to an end.
        let is_behind = cuts.work * goal > allowance * (goal / 3 + reach - start + attributes);
        let (slack, rivals_max) =
            if is_behind { (effort.slack_cost / 3, 2) } else { (effort.slack_cost, effort.rivals) };
        let outruns = |Reverse((.., other)): &Reverse<(_, _, _, usize)>| {
            let other = &guesses[*other];
            let lead = if is_heap { attributes.saturating_sub(other.attributes) } else { 0 };
            // One that is far ahead may have leapt to a dead end.
            let ahead = cuts.all[other.cut].progress.checked_sub(cuts.all[cut].progress);
            ahead.is_some_and(|ahead| {
                other.cost + slack + lead * SLACK_COST_PER_ATTRIBUTE + (ahead / rows).min(24) < cost
            })
        };
        let rank: &mut usize = rivals.entry((reach, attributes)).or_default();
        if attributes == wanted
            || cost >= best.0
            || *rank >= rivals_max
            || cuts.work > 2 * allowance
            || !extended.insert((attributes, cut))
            || waiting.iter().any(outruns)
        {
            continue;
        }
        *rank += 1;
        for (kind, cut, added) in cuts.extend(cut, attributes, effort).iter().copied() {
            let (attributes, cost, progress) =
                (attributes + 1, cost + added, cuts.all[cut].progress);
            waiting.push(Reverse((progress / rows, attributes, cost, guesses.len())));
            guesses.push(Guess { last: Some((index, kind)), attributes, cut, cost });
        }
    }
    let chain = std::iter::successors(guesses[best.1].last, |(before, _)| guesses[*before].last);
    let types = Vec::from_iter(chain.map(|(_, kind)| kind));
    let fields = types
        .into_iter()
        .rev()
        .enumerate()
        .flat_map(|(attribute, kind)| fields_of(attribute, kind));
    RowLayout { kind: sample.kind, fields: fields.take(FIELDS_MAX).collect() }
}

fn fields_of(attribute: usize, (alignment, widths): AttributeType) -> impl Iterator<Item = Field> {
    widths.iter().enumerate().map(move |(index, width)| Field {
        attribute: attribute as u16,
        alignment: if index == 0 { alignment } else { 1 },
        width: *width,
    })
}

impl<'a> Cuts<'a> {
    /// The first is where the values start.
    fn new(sample: &'a RowSample<'a>, attributes: usize) -> Self {
        let mut firsts = HashMap::new();
        let alike = (0..attributes).map(|attribute| {
            let present = Vec::from_iter(sample.rows.iter().map(|row| row.has(attribute)));
            *firsts.entry(present).or_insert(attribute)
        });
        let (all, by_offsets, extensions) = Default::default();
        let mut cuts =
            Self { sample, all, by_offsets, alike: alike.collect(), extensions, work: 0 };
        cuts.index_of(&Vec::from_iter(sample.rows.iter().map(|row| row.shape.data() as u16)));
        cuts
    }

    fn index_of(&mut self, offsets: &[u16]) -> usize {
        if let Some(index) = self.by_offsets.get(offsets) {
            return *index;
        }
        let mut cut = Cut { offsets: offsets.into(), progress: 0, leftover_cost: 0 };
        for (row, at) in self.sample.rows.iter().zip(offsets) {
            cut.progress += row.end.min(usize::from(*at));
            if *at != LOST && !row.ends_at(self.sample.kind, usize::from(*at)) {
                cut.leftover_cost += misfit_cost(row, usize::from(*at));
            }
        }
        self.by_offsets.insert(Rc::clone(&cut.offsets), self.all.len());
        self.all.push(cut);
        self.all.len() - 1
    }

    fn extend(&mut self, cut: usize, attribute: usize, effort: &Effort) -> Rc<[Extension]> {
        self.work += 1;
        if let Some(known) = self.extensions.get(&(cut, self.alike[attribute])) {
            return Rc::clone(known);
        }
        let (rows, start) = (&self.sample.rows, Rc::clone(&self.all[cut].offsets));
        let present = Vec::from_iter(
            (0..rows.len()).filter(|it| start[*it] != LOST && rows[*it].has(attribute)),
        );
        self.work += READING_WORK * (present.len() + rows.len() / 4) / rows.len().max(1);
        let (mut found, mut offsets) = (Vec::<Extension>::new(), start.to_vec());
        for kind in effort.types.iter().copied().flatten() {
            offsets.copy_from_slice(&start);
            let Some(cost) = read(rows, &present, *kind, &mut offsets) else { continue };
            let next = self.index_of(&offsets);
            if found.iter().all(|(_, cut, cheaper)| *cut != next || *cheaper > cost) {
                found.push((*kind, next, cost));
            }
        }
        Rc::clone(self.extensions.entry((cut, self.alike[attribute])).or_insert(found.into()))
    }
}

fn misfit_cost(row: &SampleRow<'_>, at: usize) -> usize {
    MISFIT_COST + (row.end - at).min(256)
}

/// Reads one attribute in the rows that have it, and returns its cost; nothing if many cannot be read.
fn read(
    rows: &[SampleRow<'_>],
    present: &[usize],
    kind: AttributeType,
    offsets: &mut [u16],
) -> Option<usize> {
    let (mut losses_left, mut cost) = (present.len() / 8, kind.1.len() / 2);
    let mut values = Vec::with_capacity(present.len());
    for (index, field) in fields_of(0, kind).enumerate() {
        let is_first = index == 0;
        values.clear();
        for index in present {
            let (row, offset) = (&rows[*index], &mut offsets[*index]);
            match field.locate(row.bytes, usize::from(*offset), row.end) {
                Some((start, bytes)) => {
                    *offset = (start + bytes) as u16;
                    values.push((&row.bytes[start..], bytes));
                }
                None if *offset == LOST => {}
                None => {
                    losses_left = losses_left.checked_sub(1)?;
                    cost += misfit_cost(row, std::mem::replace(offset, LOST).into());
                }
            }
        }
        cost += match field.width {
            VARLENA => surprise::of_texts(&values),
            // The rest of a name is zeros, or more letters.
            _ if kind == NAME => values
                .iter()
                .filter(|(bytes, _)| !bytes[..8].is_ascii() || (1..b' ').contains(&bytes[0]))
                .count(),
            // The second half of a uuid is no new surprise.
            width if kind == UUID && !is_first => surprise::of_numbers(&values, width.into()) / 3,
            width => surprise::of_numbers(&values, width.into()),
        };
    }
    Some(cost)
}
