//! `pbackup expire`: removing the backups that no rule keeps, and then their WAL.

use anyhow::{Context as _, Result};
use engine::internal::{Expired, ExpiryOptions, RetentionRules};
use jiff::Timestamp;
use serde_json::json;
use store::repository::Purpose;

use crate::args::Expire;
use crate::context::Context;
use crate::repo::Locked;
use crate::ui::{Report, units};

pub fn run(expire: &Expire, context: &Context) -> Result<Report> {
    let purpose = if expire.dry_run { Purpose::Read } else { Purpose::Expire };
    let locked = Locked::open_within(&expire.repo, purpose, expire.wait, context)?;
    let survey = locked.survey(context).context("nothing was deleted")?;
    survey.require_complete().context("nothing was deleted")?;
    let all = survey.planner().backups().to_vec();
    let options = ExpiryOptions {
        rules: RetentionRules {
            keep_full: expire.keep_full,
            keep_within: expire.keep_within,
            named: expire.backups.clone(),
            removes_broken: expire.unrestorable,
        },
        branches: expire.timeline.clone(),
        ignores_recoveries: expire.ignore_recoveries,
        is_dry: expire.dry_run,
        now: Timestamp::now(),
    };
    let Expired { backups, debris, wal_files, wal_bytes, spared, warnings, .. } =
        engine::internal::expire(survey, &options, context.for_engine())?;
    context.console.tell_all(&warnings);
    for spared in &spared {
        context.console.notice(format!(
            "the WAL from {} on stays for the recovery of {}, until that ends or {}. If it was abandoned, give --ignore-recoveries",
            spared.segment,
            spared.server,
            spared.until.strftime("%Y-%m-%d %H:%M UTC"),
        ));
    }

    let removed: Vec<_> = backups.iter().map(|backup| locked.held(*backup)).collect();
    let bytes =
        removed.iter().fold(wal_bytes, |sum, held| sum.saturating_add(held.record.stored_bytes()));
    let kept = all.into_iter().filter(|backup| !backups.contains(backup));
    let kept: Vec<_> = kept.map(|backup| locked.held(backup).id()).collect();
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
    debris.iter().for_each(|id| report.row("debris", id.as_str()));
    report.extend(json!({
        "dry_run": expire.dry_run,
        "removed": removed.iter().map(|held| held.id()).collect::<Vec<_>>(),
        "debris": debris,
        "kept": kept,
        "wal_files": wal_files,
        "stored_bytes": bytes,
    }));
    Ok(report)
}
