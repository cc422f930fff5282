//! `pbackup repair`

use std::path::Path;
use std::time::Instant;

use engine::internal::repair::{RepairOptions, Repaired, RepairedBackup, Replacement, repair};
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
    let (wal_files, has_removed) =
        (wal_files.unwrap_or(0), backups.iter().any(|it| !it.removed.is_empty()));
    let amounts = [
        (count > 0).then(|| units::size(bytes, count)),
        (!copied.is_empty()).then(|| units::count(copied.len() as u64, "missing backup")),
        (wal_files > 0).then(|| units::count(wal_files, "WAL file")),
    ];
    let amounts = Vec::from_iter(amounts.into_iter().flatten()).join(", and ");
    let mut report = Report::saying(match (amounts.is_empty(), dry_run) {
        (true, _) if !problems.is_empty() => "Nothing could be repaired.".into(),
        (true, _) if has_removed => "Nothing needs to be rebuilt.".into(),
        (true, _) => "Nothing needs repair.".into(),
        (_, true) => format!("Would rebuild {amounts}."),
        (_, false) => format!("Rebuilt {amounts}."),
    })
    .answering_if(dry_run);
    copied.iter().for_each(|id| {
        report.row("backup", format!("{id} comes from {}", units::path(&args.from[0])))
    });
    let backups: Vec<_> = backups.iter().map(|it| describe(it, dry_run, &mut report)).collect();
    report.list_problems(problems, "");
    report.extend(json!({
        "dry_run": dry_run, "backups": backups, "copied": copied, "wal_files": wal_files,
        "files": count, "stored_bytes": bytes, "seconds": began.elapsed().as_secs_f64(),
    }));
    Ok(report)
}

fn describe(backup: &RepairedBackup, is_dry: bool, report: &mut Report) -> Value {
    let RepairedBackup { id, files, replaced, removed, is_whole, survivable_losses } = backup;
    let state = match (is_whole, is_dry && !files.is_empty()) {
        (true, true) => "would be whole",
        (true, false) => "is whole",
        (false, _) => "is not whole",
    };
    report.row("backup", format!("{id} {state}"));
    for Replacement { old, new } in replaced {
        report.row("", format!("{} replaces {}", units::path(new), units::path(old)));
    }
    // Each destination is told of a new one.
    let is_implied = |path: &Path| {
        replaced.iter().any(|it| path.starts_with(&it.new) || path.ends_with("pbackup.begin"))
    };
    for (path, _) in files.iter().filter(|(path, _)| !is_implied(path)) {
        report.row("", units::path(path));
    }
    for path in removed {
        report.row(
            "",
            format!(
                "{} is left over, and {}",
                units::path(path),
                if is_dry { "would go" } else { "was removed" }
            ),
        );
    }
    let replaced = replaced
        .iter()
        .map(|it| json!({"old": it.old.to_string_lossy(), "new": it.new.to_string_lossy()}));
    json!({
        "id": id, "whole": is_whole, "destinations_that_may_be_lost": survivable_losses,
        "rebuilt": Vec::from_iter(files.iter().map(|(path, _)| path.to_string_lossy())),
        "removed": Vec::from_iter(removed.iter().map(|path| path.to_string_lossy())),
        "replaced": Vec::from_iter(replaced),
    })
}
