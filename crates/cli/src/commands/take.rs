//! `pbackup take`

use std::time::Instant;

use engine::{Context, Result, TakeOptions, Taken};
use serde_json::json;

use crate::args::TakeArgs;
use crate::ui::Report;

pub fn run(args: &TakeArgs, context: &Context) -> Result<Report> {
    let (began, mut options) = (Instant::now(), TakeOptions::default());
    TakeArgs {
        directory: options.directory,
        incremental: options.parent,
        full_every: options.full_every,
        changes: options.changes,
        max_rate: options.max_rate,
        checkpoint: options.checkpoint,
        label: options.label,
        wal_method: options.wal_method,
        as_directory: options.as_directory,
        exclude: options.exclude,
        resume: options.resume,
        ..
    } = args.clone();
    options.connection = args.connect.options();
    options.repository = args.repo.unless(!args.writing.outputs.is_empty());
    options.writing = args.writing.options();
    options.search = args.search.directories.clone();
    options.verify_checksums = !args.no_verify_checksums;
    let Taken { record, change_reason, ancestor_copies, survivable_losses, bottleneck, .. } =
        engine::take(&options, context)?;

    let changes = record.origin.parent.as_ref().map(|parent| parent.changes).zip(change_reason);
    let kind = if changes.is_some() { "Incremental" } else { "Full" };
    let mut report = Report::saying(format!("{kind} backup {} is complete.", record.id));
    report.origin(&record.origin);
    changes.iter().for_each(|(_, reason)| report.row("", format!("because {reason}")));
    let changes = changes.map(|(method, reason)| json!({"method": method, "reason": reason}));
    report.extend(json!({"changes": changes}));
    report.storage(&record);
    report.margin(&record, survivable_losses);
    if let Some(copies) = ancestor_copies {
        let text = format!("only {copies} of {} copies, so the chain survives less", record.copies);
        report.row("ancestors", text);
    }
    report.time(record.bytes, began);
    report.bottleneck(&bottleneck);
    Ok(report)
}
