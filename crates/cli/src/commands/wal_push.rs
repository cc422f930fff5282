//! `pbackup wal-push`

use engine::internal::wal_push::{Archived, WalPushOptions, Witness, rescue, wal_push};
use engine::{Context, Result};
use serde_json::json;

use crate::args::WalPushArgs;
use crate::ui::Report;

pub fn run(args: &WalPushArgs, context: &Context) -> Result<Report> {
    let WalPushArgs { path, repo, compress, encryption, ahead, .. } = args.clone();
    let (repository, recipients) = (repo.options(), encryption.recipients);
    let options = WalPushOptions { path, repository, compress, recipients, ahead };
    if options.path.is_dir() {
        let witness = if args.production { Witness::User } else { Witness::Directory };
        return rescue(&options, witness, context).map(describe_rescue);
    }
    let Archived { name, pushed, ahead } = wal_push(&options, context)?;
    let mut report = Report::default();
    report.extend(json!({"name": name.as_str(), "bytes": pushed.bytes, "stored_bytes": pushed.stored_bytes, "ahead": ahead}));
    Ok(report)
}

fn describe_rescue(files: Vec<Archived>) -> Report {
    let names = Vec::from_iter(files.iter().map(|file| file.name.as_str()));
    let mut report = Report::saying("The archive has the WAL that this server has left.");
    if let Some(last) = names.last() {
        report.row("the last", *last);
    }
    report.extend(json!({"names": names}));
    report
}
