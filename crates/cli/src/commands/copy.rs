//! `pbackup copy`

use std::time::Instant;

use engine::internal::copy::{CopyOptions, Transferred, copy};
use engine::{Context, Result};
use serde_json::json;

use crate::args::CopyArgs;
use crate::ui::{Report, units};

pub fn run(args: &CopyArgs, context: &Context) -> Result<Report> {
    let (began, repository, dry_run) = (Instant::now(), args.repo.options(), args.dry_run);
    let options =
        CopyOptions { backups: args.backups.clone(), repository, to: args.to.clone(), dry_run };
    let Transferred { backups, wal_files, bytes, problems, .. } = copy(&options, context)?;

    let text = format!(
        "{} {} and {} ({}) to {}.",
        if dry_run { "Would copy" } else { "Copied" },
        units::count(backups.len() as u64, "backup"),
        units::count(wal_files, "WAL file"),
        units::bytes(bytes),
        units::path(&args.to[0])
    );
    let mut report = Report::saying(text).answering_if(dry_run);
    backups.iter().for_each(|id| report.row("backup", id.as_str()));
    if !dry_run {
        report.time(bytes, began);
    }
    report.list_problems(problems, "");
    report.extend(json!({"dry_run": dry_run, "copied": backups, "wal_files": wal_files, "stored_bytes": bytes}));
    Ok(report)
}
