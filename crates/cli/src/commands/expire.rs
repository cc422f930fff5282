//! `pbackup expire`

use engine::{Context, ExpireOptions, Expired, Result};
use serde_json::json;

use crate::args::ExpireArgs;
use crate::ui::{Report, units};

pub fn run(args: &ExpireArgs, context: &Context) -> Result<Report> {
    let mut options = ExpireOptions::default();
    options.repository = args.repo.options();
    (options.keep_full, options.keep_within) = (args.keep_full, args.keep_within);
    let periods = &mut options.keep_periods;
    [periods.daily, periods.weekly, periods.monthly, periods.yearly] =
        [args.keep_daily, args.keep_weekly, args.keep_monthly, args.keep_yearly]
            .map(|count| count.unwrap_or(0));
    (options.backups, options.timelines) = (args.backups.clone(), args.timeline.clone());
    (options.unrestorable, options.ignore_recoveries) = (args.unrestorable, args.ignore_recoveries);
    options.unpinned = args.unpin.clone();
    (options.wait, options.dry_run) = (args.wait, args.dry_run);
    let Expired {
        removed,
        debris,
        kept,
        reasons,
        wal_files,
        stored_bytes,
        locked,
        locked_wal_files,
        ..
    } = engine::expire(&options, context)?;

    let text = format!(
        "{} {} and {} ({}), which leaves {}.",
        if args.dry_run { "Would remove" } else { "Removed" },
        units::count(removed.len() as u64, "backup"),
        units::count(wal_files, "WAL file"),
        units::bytes(stored_bytes),
        units::count(kept.len() as u64, "backup"),
    );
    let mut report = Report::saying(text).answering_if(args.dry_run);
    for record in removed.iter().rev() {
        report
            .row(if record.origin.parent.is_none() { "full" } else { "incr" }, record.id.as_str());
    }
    debris.iter().for_each(|id| report.row("debris", id.as_str()));
    locked.iter().for_each(|id| report.row("locked", id.as_str()));
    let reasons = Vec::from_iter(kept.iter().zip(&reasons));
    for (id, reasons) in reasons.iter().filter(|_| args.dry_run) {
        report.row("stays", format!("{id}: {}", reasons.join("; ")));
    }
    report.extend(json!({
        "kept_because": Vec::from_iter(reasons.iter().map(|(id, reasons)| json!({"id": id, "reasons": reasons}))),
        "dry_run": args.dry_run, "debris": debris, "kept": kept, "wal_files": wal_files, "stored_bytes": stored_bytes,
        "locked": locked, "locked_wal_files": locked_wal_files,
        "removed": Vec::from_iter(removed.iter().map(|record| &record.id)),
    }));
    Ok(report)
}
