//! `pbackup expire`: removing the backups that no rule keeps, and then their WAL.

use anyhow::{Context as _, Result};
use jiff::Timestamp;
use postgres::wal::History;
use serde_json::json;
use store::repository::{Coverage, Held, Inventory, Purpose, Rules};

use crate::args::Expire;
use crate::context::Context;
use crate::repo::Locked;
use crate::ui::{Report, units};

pub fn run(expire: &Expire, context: &Context) -> Result<Report> {
    let purpose = if expire.dry_run { Purpose::Read } else { Purpose::Expire };
    let locked = Locked::open(&expire.repo, purpose, context)?;
    let Locked { repository, inventory, .. } = &locked;
    repository.require_all().context("nothing was deleted")?;
    let coverage = repository.coverage(inventory).context("nothing was deleted")?;
    let since = expire
        .keep_within
        .map(|within| Timestamp::now().checked_sub(within).unwrap_or(Timestamp::MIN));
    let histories = since
        .zip(coverage.as_ref())
        .map(|(since, coverage)| live_histories(since, inventory, coverage));
    let rules = Rules {
        full: expire.keep_full,
        since,
        histories: histories.unwrap_or_default(),
        newest_history: coverage.as_ref().and_then(|coverage| coverage.histories().next().cloned()),
        named: expire.backups.clone(),
    };
    let is_whole = |held: &Held| {
        let Some(coverage) =
            coverage.as_ref().filter(|_| held.cluster().is_some_and(|facts| !facts.wal_included))
        else {
            return true;
        };
        coverage
            .histories()
            .filter_map(|history| coverage.reach(held, history.timeline()))
            .any(|reach| reach.is_consistent)
    };
    let expiry = rules.apply(inventory, is_whole)?;

    let removed: Vec<_> = expiry.backups.iter().map(|index| &inventory.backups[*index]).collect();
    for id in removed.iter().map(|held| held.id()).chain(&expiry.debris).filter(|_| !expire.dry_run)
    {
        context.stop.check()?;
        context.console.step(format!("removing {id}"));
        repository.remove_backup(id)?;
    }
    let (wal_files, wal_bytes) =
        match expiry.wal_before.zip(coverage.as_ref().map(|coverage| coverage.size)) {
            Some((lsn, size)) => {
                repository.archive().remove_before(size.segment_of(lsn), size, expire.dry_run)?
            }
            None => (0, 0),
        };

    let bytes =
        removed.iter().fold(wal_bytes, |sum, held| sum.saturating_add(held.record.stored_bytes()));
    let kept =
        inventory.backups.iter().enumerate().filter(|(index, _)| !expiry.backups.contains(index));
    let kept: Vec<_> = kept.map(|(_, held)| held.id()).collect();
    let text = format!(
        "{} {} and {} ({}), which leaves {}.",
        if expire.dry_run { "Would remove" } else { "Removed" },
        units::count(removed.len() as u64, "backup"),
        units::count(wal_files, "WAL file"),
        units::bytes(bytes),
        units::count(kept.len() as u64, "backup"),
    );
    let mut report = Report::saying(text).answering_if(expire.dry_run);
    for held in removed.iter().rev() {
        report.row(if held.is_full() { "full" } else { "incr" }, held.id().as_str());
    }
    expiry.debris.iter().for_each(|id| report.row("debris", id.as_str()));
    report.extend(json!({
        "dry_run": expire.dry_run,
        "removed": removed.iter().map(|held| held.id()).collect::<Vec<_>>(),
        "debris": expiry.debris,
        "kept": kept,
        "wal_files": wal_files,
        "stored_bytes": bytes,
    }));
    Ok(report)
}

/// The histories on which the cluster may have been at some moment after `since`. A timeline lives
/// until another has followed it, which its last segment cannot show if the server was idle.
fn live_histories(since: Timestamp, inventory: &Inventory, coverage: &Coverage) -> Vec<History> {
    let (mut live, mut successor_is_old) = (Vec::new(), false);
    for history in coverage.histories() {
        let timeline = history.timeline();
        let is_own = |held: &&Held| held.cluster().is_some_and(|facts| facts.timeline == timeline);
        let backup_times: Vec<_> =
            inventory.backups.iter().filter(is_own).map(Held::finished).collect();
        let last_archived = coverage.last_of(timeline).map(|(_, time)| time);
        if !successor_is_old || backup_times.iter().chain(&last_archived).any(|time| *time >= since)
        {
            live.push(history.clone());
        }
        successor_is_old |= backup_times.iter().chain(&last_archived).any(|time| *time < since);
    }
    live
}
