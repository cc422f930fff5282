//! What metadata alone shows to be wrong with a repository.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use engine::internal::{Problem, Survey};
use jiff::Timestamp;
use store::repository::Repository;

use crate::context::Context;
use crate::ui::units;

/// For a file that is on its way to reach its other members.
const PUSH_PATIENCE: Duration = Duration::from_secs(3);

/// The WAL that a member has missed while it was away.
pub fn holes(
    repository: &Repository,
    survey: &Survey<'_>,
    context: &Context,
) -> Result<Vec<String>> {
    let (archive, members) = (repository.archive(), repository.present().count());
    let thin: Vec<_> = survey.files().iter().filter(|(_, copies)| copies.len() < members).collect();
    if thin.is_empty() {
        return Ok(Vec::new());
    }
    context.stop.sleep(PUSH_PATIENCE)?;
    let (files, mut lacking) = (archive.list()?, BTreeMap::<_, u64>::new());
    for copies in thin.iter().filter_map(|(name, _)| files.get(name)) {
        for member in archive.members_without(copies) {
            *lacking.entry(member).or_default() += 1;
        }
    }
    let describe = |(member, count)| {
        format!(
            "{member:?} lacks {} that another member has; run `pbackup check --mend`",
            units::count(count, "WAL file")
        )
    };
    Ok(lacking.into_iter().map(describe).collect())
}

/// Absent members, and all that stands between the rest and a restore of the latest commit.
pub fn problems(repository: &Repository, survey: &mut Survey<'_>) -> Result<Vec<String>> {
    let now = Timestamp::now();
    let mut found =
        survey.settle(|planner| Ok(planner.problems(now)), |it, _| it.newest_of_each())?;
    let mut problems: Vec<_> = repository.absences().map(|absence| absence.to_string()).collect();
    // Those only follow from the absence.
    found.retain(|problem| problems.is_empty() || !matches!(problem, Problem::Unreadable(..)));
    problems.extend(survey.unreadable_histories().map(|error| error.to_string()));
    problems.extend(survey.unreadable_segments());
    problems.extend(found.iter().map(ToString::to_string));
    Ok(problems)
}
