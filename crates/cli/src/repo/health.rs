//! What metadata alone shows to be wrong with a repository.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use postgres::Lsn;
use store::SourceKind;
use store::repository::{Coverage, Inventory, Repository};

use crate::context::Context;
use crate::ui::units;

/// An archiver that is this far behind the end of a backup is not merely busy.
const ARCHIVER_LAG_SECONDS_MAX: i64 = 600;
/// For a file that is on its way to reach its other members.
const PUSH_PATIENCE: Duration = Duration::from_secs(3);

/// The WAL that a member has missed while it was away.
pub fn holes(
    repository: &Repository,
    coverage: Option<&Coverage>,
    context: &Context,
) -> Result<Vec<String>> {
    let Some(thin) = coverage.map(|coverage| &coverage.thin).filter(|thin| !thin.is_empty()) else {
        return Ok(Vec::new());
    };
    context.stop.sleep(PUSH_PATIENCE)?;
    let (files, mut lacking) = (repository.archive().list()?, BTreeMap::<_, u64>::new());
    for copies in thin.iter().filter_map(|name| files.get(name)) {
        for member in repository.archive().members_without(copies) {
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

/// Absent members, broken chains and gaps in the WAL.
pub fn problems(
    repository: &Repository,
    inventory: &Inventory,
    coverage: Option<&Coverage>,
) -> Vec<String> {
    let mut problems: Vec<_> = repository.absences().map(|absence| absence.to_string()).collect();
    if problems.is_empty() {
        let doubts = inventory.doubts();
        problems.extend(doubts.map(|(id, why)| format!("the state of {id} is unknown: {why}")));
    }
    for held in &inventory.backups {
        problems.extend(
            held.problem.iter().map(|why| format!("{} cannot be restored: {why}", held.id())),
        );
    }
    problems.extend(coverage.into_iter().flat_map(|coverage| wal_problems(inventory, coverage)));
    problems
}

/// Each backup is followed along the newest history that it is part of.
fn wal_problems(inventory: &Inventory, coverage: &Coverage) -> Vec<String> {
    let (mut problems, mut gaps) = (Vec::new(), Vec::new());
    let mut restorable = inventory.restorable().map(|index| &inventory.backups[index]).peekable();
    if let Some(newest) = restorable.peek().and(coverage.histories().next())
        && !restorable.any(|held| coverage.reach(held, newest.timeline()).is_some())
    {
        problems.push(format!(
            "no backup can be recovered along the newest timeline, {}; take one",
            newest.timeline()
        ));
    }
    for (rank, held) in inventory.restorable().map(|index| &inventory.backups[index]).enumerate() {
        let found =
            coverage.histories().find_map(|history| coverage.reach(held, history.timeline()));
        let (Some(reach), Some(facts), id) = (found, held.cluster(), held.id()) else { continue };
        let missing = coverage.name(reach.missing);
        if !reach.is_consistent {
            problems.push(format!(
                "{id} cannot be restored: it holds no WAL, and the archive lacks {missing}"
            ));
        } else if reach.is_gap && !gaps.contains(&reach.missing) {
            gaps.push(reach.missing);
            problems.push(format!(
                "the archive has a gap at {missing}, so {id} cannot be recovered beyond it; push the file if you have it, or take a new backup and expire the older ones"
            ));
        }
        // A primary archives the last segment of a backup as soon as that has ended.
        let last = coverage.size.segment_of(Lsn(facts.end_lsn.0.saturating_sub(1)));
        let is_due = rank == 0
            && held.record.origin.kind == SourceKind::Primary
            && Timestamp::now().duration_since(held.finished()).as_secs()
                > ARCHIVER_LAG_SECONDS_MAX;
        let is_behind =
            coverage.last_of(facts.timeline).is_none_or(|(segment, _)| segment.number < last);
        if is_due && is_behind && coverage.segment_count() > 0 {
            problems.push(format!(
                "the archive ends before {id} does, so archiving has stopped; see pg_stat_archiver"
            ));
        }
    }
    problems
}
