//! Giving each member a whole copy of every archived file, for `check --mend` and `repair`.

use std::collections::BTreeSet;

use blockio::in_parallel;
use blockio::internal::limits::{self, cores};
use postgres::internal::timeline_of;
use postgres::wal::FileName;
use store::internal::{WalMending, mend_wal};
use store::repository::StoredWal;

use crate::admission::supply_histories;
use crate::repository::Locked;
use crate::survey::Survey;
use crate::{Message, Result, Task};

/// Most of the time is spent waiting for the storage.
pub const FILES_PER_CORE: usize = 4;

/// The number of files that were mended, and what stood in the way of the others.
pub type MendedWal = (u64, Vec<Message>);

/// Reads nothing if there is only one member.
pub fn among_members(locked: &Locked, task: &Task) -> Result<MendedWal> {
    let survey = locked.survey(task)?;
    let names = survey.files().keys().filter(|_| locked.repository.present().count() > 1);
    mend(&survey, &names.collect(), None, false)
}

/// Reads every file. What no member has whole comes from `other`, which is of the same source.
pub fn mend_all(
    survey: &Survey<'_>,
    other: Option<&Survey<'_>>,
    is_dry: bool,
) -> Result<MendedWal> {
    let mut names: BTreeSet<_> = survey.files().keys().collect();
    names.extend(other.into_iter().flat_map(|other| lacking(survey, other)));
    mend(survey, &names, other, is_dry)
}

/// The files of `other` that this archive must have had. A later one, or one of a timeline that is
/// unknown here, may be another server's.
fn lacking<'a>(survey: &Survey<'_>, other: &'a Survey<'_>) -> impl Iterator<Item = &'a FileName> {
    let (facts, size) = (&survey.facts, survey.facts.segment_size);
    let clusters = survey.inventory.backups.iter().filter_map(|listed| listed.cluster());
    let ranges: Vec<_> = clusters.flat_map(|cluster| &cluster.wal_ranges).collect();
    let first = ranges.iter().map(|range| size.segment_of(range.start)).min();
    let archived = facts.segments.keys().map(|segment| segment.number);
    let last = archived.chain(ranges.iter().map(|range| size.segment_of(range.end))).max();
    let known = survey.files().keys().map(timeline_of).chain(ranges.iter().map(|it| it.timeline));
    let unfit = other.facts.timelines_unfit_for(facts);
    let known: BTreeSet<_> = known.filter(|it| !unfit.contains(it)).collect();
    let cuts = survey.planner().cuts();
    other.files().keys().filter(move |name| {
        let is_needed = |number| (first..=last).contains(&Some(number)) && first.is_some();
        known.contains(&timeline_of(name))
            && name.segment(size).is_none_or(|it| {
                let is_given_up = cuts.get(&it.timeline).is_some_and(|cut| it.number >= *cut);
                is_needed(it.number) && !is_given_up && !facts.has_expired(it)
            })
    })
}

fn mend(
    survey: &Survey<'_>,
    names: &BTreeSet<&FileName>,
    other: Option<&Survey<'_>>,
    is_dry: bool,
) -> Result<MendedWal> {
    let (repository, names) = (survey.repository, Vec::from_iter(names));
    let (mut mended, mut left) = (0, Vec::new());
    match if is_dry { Ok(Vec::new()) } else { supply_histories(survey) } {
        Ok(names) => mended += names.len() as u64,
        Err(error) => left.push(message!("could not archive a history file: {error}")),
    }
    // A file is in memory while it is copied.
    let bytes = repository.wal_segment_size()?.map_or(1, |size| size.bytes());
    let results = in_parallel(&names, limits::fit(cores() * FILES_PER_CORE, bytes), |name| {
        let spares = other.map_or(&[][..], |other| copies(other, name));
        let how = WalMending { spares, is_dry };
        survey.task.stop.check().map(|()| mend_wal(repository, copies(survey, name), how))
    })?;
    for (is_mended, failures) in results {
        mended += u64::from(is_mended);
        left.extend(failures.iter().map(Message::of));
    }
    Ok((mended, left))
}

fn copies<'a>(survey: &'a Survey<'_>, name: &FileName) -> &'a [StoredWal] {
    survey.files().get(name).map_or(&[], Vec::as_slice)
}
