//! `pbackup prefetch`

use engine::internal::prefetch::{ReadAhead, prefetch};
use engine::{Context, Result};
use serde_json::json;

use crate::args::PrefetchArgs;
use crate::ui::{Report, units};

pub fn run(args: &PrefetchArgs, context: &Context) -> Result<Report> {
    let ReadAhead { records, blocks_requested: requested, blocks_skipped: skipped } =
        prefetch(&args.directory, args.distance, context)?;
    let mut report =
        Report::saying(format!("Followed {} of WAL.", units::count(records, "record")));
    report.row("blocks", format!("{requested} requested, {skipped} needed no read"));
    report.extend(
        json!({"records": records, "blocks_requested": requested, "blocks_skipped": skipped}),
    );
    Ok(report)
}
