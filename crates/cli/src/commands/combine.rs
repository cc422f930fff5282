//! `pbackup combine`

use std::time::Instant;

use engine::{CombineOptions, Context, Result};

use crate::args::CombineArgs;
use crate::ui::{Report, units};

pub fn run(args: &CombineArgs, context: &Context) -> Result<Report> {
    let (began, mut options) = (Instant::now(), CombineOptions::default());
    options.backups = args.backups.clone();
    options.repository = args.repo.options();
    options.search = args.search.directories.clone();
    options.writing = args.writing.options();
    options.method = args.method();
    (options.trust_inputs, options.no_manifest) = (args.trust_inputs, args.no_manifest);
    (options.dry_run, options.debug) = (args.dry_run, args.debug);
    options.into_repository = args.into_repo;
    let rebuilt = engine::combine(&options, context)?;

    let mut report = Report::of_rebuilt(&rebuilt, began);
    let verb = if args.dry_run { "Would combine" } else { "Combined" };
    let backups = units::count(rebuilt.inputs.len() as u64, "backup");
    report.headline(match (args.writing.outputs.first(), &rebuilt.record) {
        (Some(output), _) => format!("{verb} {backups} into {}.", units::path(output)),
        (None, Some(record)) if rebuilt.written.is_none() => {
            format!("{} is a full backup of that already, so nothing was written.", record.id)
        }
        (None, Some(record)) => format!("{verb} {backups} into the full backup {}.", record.id),
        (None, None) => format!("{verb} {backups} into a full backup."),
    });
    report.extend(serde_json::json!({"dry_run": args.dry_run}));
    Ok(report)
}
