//! `pbackup wal-push`

use engine::internal::wal_push::{Archived, WalPushOptions, wal_push};
use engine::{Context, Result};
use serde_json::json;

use crate::args::WalPushArgs;
use crate::ui::Report;

pub fn run(args: &WalPushArgs, context: &Context) -> Result<Report> {
    let WalPushArgs { path, repo, compress, encryption, ahead, .. } = args.clone();
    let (repository, recipients) = (repo.options(), encryption.recipients);
    let options = WalPushOptions { path, repository, compress, recipients, ahead };
    let Archived { name, pushed, ahead } = wal_push(&options, context)?;
    let mut report = Report::default();
    report.extend(json!({"name": name.as_str(), "bytes": pushed.bytes, "stored_bytes": pushed.stored_bytes, "ahead": ahead}));
    Ok(report)
}
