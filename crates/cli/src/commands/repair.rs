//! `pbackup repair`

use std::time::Instant;

use engine::internal::repair::{RepairOptions, Repaired, RepairedBackup, repair};
use engine::{Context, Result};
use serde_json::{Value, json};

use crate::args::RepairArgs;
use crate::ui::{Report, units};

pub fn run(args: &RepairArgs, context: &Context) -> Result<Report> {
    let (began, dry_run) = (Instant::now(), args.dry_run);
    let options = RepairOptions {
        backups: args.backups.clone(),
        repository: args.repo.options(),
        from: args.from.clone(),
        onto: args.onto.clone(),
        search: args.search.directories.clone(),
        dry_run,
    };
    let Repaired { backups, copied, wal_files, problems } = repair(&options, context)?;

    let files = backups.iter().flat_map(|backup| &backup.files);
    let (count, bytes) = (files.clone().count() as u64, files.map(|(_, bytes)| bytes).sum());
    let is_idle = count == 0 && copied.is_empty() && wal_files.unwrap_or(0) == 0;
    let mut report = Report::saying(match (is_idle, dry_run) {
        (true, _) if problems.is_empty() => "Nothing needs repair.".into(),
        (true, _) => "Nothing could be repaired.".into(),
        (_, true) => format!("Would rebuild {}.", units::size(bytes, count)),
        (_, false) => format!("Rebuilt {}.", units::size(bytes, count)),
    })
    .answering_if(dry_run);
    copied.iter().for_each(|id| report.row("copied", id.as_str()));
    let backups: Vec<_> = backups.iter().map(|it| describe(it, dry_run, &mut report)).collect();
    if let Some(files) = wal_files.filter(|files| *files > 0) {
        report.row("mended", units::count(files, "WAL file"));
    }
    report.list_problems(problems, "");
    report.extend(json!({
        "dry_run": dry_run, "backups": backups, "copied": copied, "wal_files": wal_files.unwrap_or(0),
        "files": count, "stored_bytes": bytes, "seconds": began.elapsed().as_secs_f64(),
    }));
    Ok(report)
}

fn describe(backup: &RepairedBackup, is_dry: bool, report: &mut Report) -> Value {
    let RepairedBackup { id, files, replaced, is_whole, survivable_losses } = backup;
    let state = match (is_whole, is_dry && !files.is_empty()) {
        (true, true) => "would be whole",
        (true, false) => "is whole",
        (false, _) => "is not whole",
    };
    report.row("backup", format!("{id} {state}"));
    for (old, new) in replaced {
        report.row("", format!("{} replaces {}", units::path(new), units::path(old)));
    }
    files
        .iter()
        .filter(|_| replaced.is_empty())
        .for_each(|(it, _)| report.row("", units::path(it)));
    let replaced = replaced
        .iter()
        .map(|(old, new)| json!({"old": old.to_string_lossy(), "new": new.to_string_lossy()}));
    json!({
        "id": id, "whole": is_whole, "destinations_that_may_be_lost": survivable_losses,
        "rebuilt": Vec::from_iter(files.iter().map(|(path, _)| path.to_string_lossy())),
        "replaced": Vec::from_iter(replaced),
    })
}
