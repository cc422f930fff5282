//! `pbackup info`

use std::path::PathBuf;

use engine::internal::info::{BackupInfo, InfoOptions, StockBackup, info};
use engine::{Context, Record, Result};
use serde_json::json;

use crate::args::InfoArgs;
use crate::ui::{Report, units};

pub fn run(args: &InfoArgs, context: &Context) -> Result<Report> {
    let (backup, search) = (args.backup.clone(), args.search.directories.clone());
    let report =
        match info(&InfoOptions { backup, repository: args.repo.options(), search }, context)? {
            BackupInfo::Ours { record, found, has_trouble, survivable_losses } => {
                of_ours(&record, &found, has_trouble, survivable_losses)
            }
            BackupInfo::Stock(backup) => of_stock(*backup),
        };
    Ok(report.answering_if(true))
}

fn of_ours(record: &Record, found: &[Option<PathBuf>], has_trouble: bool, losses: usize) -> Report {
    let origin = &record.origin;
    let kind = if origin.parent.is_some() { "Incremental" } else { "Full" };
    let mut report = Report::saying(format!("{kind} backup {}", record.id));
    report.row("label", format!("{:?}", origin.label));
    if let Some((started, finished)) = origin.started.zip(origin.finished) {
        let seconds = finished.duration_since(started).as_secs_f64().max(0.0);
        report.row("taken", format!("{}, in {}", units::time(started), units::duration(seconds)));
    }
    report.origin(origin);
    report.storage(record);
    for (index, (place, found)) in record.destinations.iter().zip(found).enumerate() {
        let was = units::path(&place.path);
        match found {
            Some(found) if *found == place.path => {}
            Some(found) => report.row("moved", format!("{was} is now {}", units::path(found))),
            None => report.row(if has_trouble { "not read" } else { "missing" }, was),
        }
        report.json["destinations"][index]["found_at"] =
            json!(found.as_ref().map(|it| it.to_string_lossy()));
    }
    report.margin(record, losses);
    report
}

fn of_stock(backup: StockBackup) -> Report {
    let StockBackup { origin, state_id, format, is_incremental, files, bytes, .. } = backup;
    let kind = if is_incremental { "Incremental" } else { "Full" };
    let mut report = Report::saying(format!("{kind} backup by PostgreSQL's own tools"));
    report.row("label", format!("{:?}", origin.label));
    backup.start_time.iter().for_each(|time| report.row("taken", time));
    report.origin(&origin);
    if let Some(start) = backup.parent_start {
        report.row("parent", format!("the backup that starts at {start}"));
    }
    report.row("size", format!("{}, {format}", units::size(bytes, files)));
    report.extend(json!({
        "id": null, "state_id": state_id, "incremental": is_incremental, "format": format, "files": files, "bytes": bytes,
    }));
    report
}
