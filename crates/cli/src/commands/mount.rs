//! `pbackup mount`

use std::fs::File;

use engine::internal::is_path;
use engine::internal::mount::{MountOptions, Mounted, mount};
use engine::{Context, RestoreOptions, Result};
use serde_json::json;

use crate::args::MountArgs;
use crate::ui::{Report, units};

pub fn run(
    args: &MountArgs,
    context: &Context,
    announce: impl FnOnce(Report, Option<File>),
) -> Result<Report> {
    let mut restore = RestoreOptions::new(&args.backup, &args.directory);
    restore.repository = args.repo.unless(is_path(&args.backup));
    restore.search = args.search.directories.clone();
    args.recovery.apply(&mut restore)?;
    args.tablespaces.apply(&mut restore);
    let options = MountOptions { restore, into: args.into.clone(), max_rate: args.max_rate };
    mount(&options, context, |mounted| announce(describe(args, &mounted), mounted.log_file))?;
    Ok(Report::default())
}

fn describe(args: &MountArgs, mounted: &Mounted) -> Report {
    let Mounted { id, path, restored, places, missing_bytes, log, .. } = mounted;
    let (what, top) = (id.as_ref().map_or(units::path(path), ToString::to_string), &places[0]);
    let mut report = Report::saying(format!("Mounted {what} on {}.", units::path(&top.shown)));
    let (real, missing) = (units::path(&top.real), units::bytes(*missing_bytes));
    match &args.into {
        None => report.row("changes", "are lost when it is unmounted"),
        Some(_) if *missing_bytes == 0 => report.row("filling", format!("{real} lacks nothing")),
        Some(_) => report.row("filling", format!("{real} still lacks {missing}")),
    }
    places[1..].iter().for_each(|place| report.row("also on", units::path(&place.shown)));
    report.row("messages", units::path(log));
    report.row_of(
        "to end it",
        vec!["stop its server, and run".into(), format!("umount {}", units::path(&top.shown))],
    );
    match restored {
        Some(restored) => {
            restored.cluster.iter().for_each(|it| report.describe_cluster(&args.recovery, it))
        }
        None => report.say("This goes on where the last mount ended, with all its changes."),
    }
    let text = |path: &std::path::Path| path.to_string_lossy().into_owned();
    report.extend(json!({
        "id": id, "mount_points": Vec::from_iter(places.iter().map(|place| text(&place.shown))),
        "into": args.into.as_ref().map(|_| text(&top.real)), "missing_bytes": missing_bytes,
        "resumed": restored.is_none(), "log": text(log), "pid": std::process::id(),
    }));
    report
}
