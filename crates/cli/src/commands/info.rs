//! `pbackup info`: what a backup is.

use anyhow::Result;
use engine::internal::WarningCode;
use serde_json::{Value, json};
use store::{Access, Area, Backup, Overview, Record};

use crate::args::Info;
use crate::context::Context;
use crate::damage;
use crate::repo::Inputs;
use crate::ui::{Report, units};

pub fn run(info: &Info, context: &Context) -> Result<Report> {
    let inputs =
        Inputs::find(std::slice::from_ref(&info.backup), &info.repo, &info.search, context)?;
    let opener = inputs.opener(Access::Plan, context);
    let overview = opener.overview(&inputs.paths[0])?;
    let mut report = Report::default().answering_if(true);
    // Our record says it all, even when volumes are lost. Without one, the backup has to be opened.
    match &overview.record {
        Some(record) => describe_ours(record, &overview, &mut report, context),
        None => describe_stock(&opener.open(&overview.path)?, &mut report),
    }
    for defect in overview.defects() {
        context.console.alarm(damage::code_of(&defect, &overview.troubles()), defect.0);
    }
    Ok(report)
}

fn describe_ours(record: &Record, overview: &Overview, report: &mut Report, context: &Context) {
    let origin = &record.origin;
    let kind = if origin.parent.is_some() { "Incremental" } else { "Full" };
    report.say(format!("{kind} backup {}", record.id));
    report.row("label", format!("{:?}", origin.label));
    if let Some((started, finished)) = origin.started.zip(origin.finished) {
        let seconds = finished.duration_since(started).as_secs_f64().max(0.0);
        report.row("taken", format!("{}, in {}", units::time(started), units::duration(seconds)));
    }
    report.origin(origin);
    report.storage(record);
    for (index, (place, found)) in record.destinations.iter().zip(&overview.located).enumerate() {
        let found =
            found.as_ref().map(|found| context.disk.canonicalize(found).unwrap_or(found.clone()));
        match &found {
            Some(found) if *found == place.path => {}
            Some(found) => report.row(
                "moved",
                format!("{} is now {}", units::path(&place.path), units::path(found)),
            ),
            None if overview.troubles().is_empty() => {
                report.row("missing", units::path(&place.path))
            }
            None => report.row("not read", units::path(&place.path)),
        }
        report.json["destinations"][index]["found_at"] =
            found.map_or(Value::Null, |found| found.to_string_lossy().into());
    }
    for alarm in &origin.alarms {
        context.console.alarm(WarningCode::TakenWithWarning, format!("when it was taken: {alarm}"));
    }
}

fn describe_stock(backup: &Backup, report: &mut Report) {
    let (origin, cluster) = (backup.origin(), backup.cluster());
    let kind = if backup.is_incremental() { "Incremental" } else { "Full" };
    report.say(format!("{kind} backup by PostgreSQL's own tools"));
    report.row("label", format!("{:?}", origin.label));
    if let Some(time) = cluster.and_then(|cluster| cluster.label.as_ref()?.start_time()) {
        report.row("taken", time);
    }
    report.origin(origin);
    if let Some(start) = cluster.and_then(store::Cluster::parent_start) {
        report.row("parent", format!("the backup that starts at {start}"));
    }
    let entries =
        backup.items().iter().map(|item| &item.entry).filter(|entry| entry.area == Area::Data);
    let sizes: Vec<_> = entries.filter_map(|entry| Some(entry.file()?.size)).collect();
    let (files, bytes) = (sizes.len() as u64, sizes.iter().sum());
    report.row(
        "size",
        format!("{} in {}, {}", units::bytes(bytes), units::count(files, "file"), backup.format()),
    );
    report.extend(json!({
        "id": null,
        "state_id": backup.state_id(),
        "incremental": backup.is_incremental(),
        "format": backup.format(),
        "files": files,
        "bytes": bytes,
    }));
}
