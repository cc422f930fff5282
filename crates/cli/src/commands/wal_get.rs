//! `pbackup wal-get`

use engine::internal::wal_get::{Fetched, WalGetOptions, fill_spool, wal_get};
use engine::{Context, Result};
use serde_json::json;

use crate::args::WalGetArgs;
use crate::ui::Report;

pub fn run(args: &WalGetArgs, context: &Context) -> Result<Report> {
    let WalGetArgs { name, path, repo, ahead, standby, expect, wait, .. } = args.clone();
    let options =
        WalGetOptions { name, path, repository: repo.options(), ahead, standby, expect, wait };
    let mut report = Report::default();
    if args.fill_spool {
        fill_spool(&options, context);
        return Ok(report);
    }
    match wal_get(&options, context)? {
        Fetched::Delivered { was_ready } => {
            report.extend(json!({"name": args.name.as_str(), "was_ready": was_ready}))
        }
        Fetched::Missed(message) => (report.failure, report.is_routine) = (Some(message), true),
    }
    Ok(report)
}
