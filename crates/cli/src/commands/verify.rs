//! `pbackup verify`

use std::time::Instant;

use engine::{Context, Message, Result, VerifiedBackup, VerifyOptions};
use serde_json::{Value, json};

use crate::args::VerifyArgs;
use crate::ui::{Report, units};

const NOT_READ: &str = "could not be read in full";

pub fn run(args: &VerifyArgs, context: &Context) -> Result<Report> {
    let (began, mut options) = (Instant::now(), VerifyOptions::default());
    options.backups = args.backups.clone();
    options.repository = args.repo.options();
    options.search = args.search.directories.clone();
    (options.no_parse_wal, options.wal_directory) = (args.no_parse_wal, args.wal_directory.clone());
    let verified = engine::verify(&options, context)?;

    let mut report = Report::default();
    let backups: Vec<_> = verified.backups.iter().map(|it| describe(it, &mut report)).collect();
    if let Some((files, bytes)) = verified.wal {
        report.say(format!("Read the archived WAL ({}).", units::size(bytes, files)));
        report.extend(json!({"wal_files": files}));
    }
    if !backups.is_empty() {
        report.time(verified.bytes, began);
    }
    report.list_problems(verified.problems, "");
    report.failure = verified.failure;
    report.extend(json!({
        "backups": backups,
        "bytes": verified.bytes,
        "troubles": Vec::from_iter(verified.troubles.iter().map(Message::one_line)),
        "restorable": verified.restorable,
    }));
    Ok(report)
}

fn describe(backup: &VerifiedBackup, report: &mut Report) -> Value {
    let VerifiedBackup { path, id, intact, restorable, affected_files, files, bytes, .. } = backup;
    let state =
        if backup.has_absent_part { "has a part on a member that is absent" } else { "is damaged" };
    let verdict = match (intact, restorable) {
        (Some(true), _) if backup.lacks_key => "is as it was written".into(),
        (Some(true), _) => "is intact".into(),
        (None, None) => NOT_READ.into(),
        (None, _) => "can be restored, but a spare part could not be read".into(),
        _ if backup.lacks_key => state.into(),
        (_, None) => format!("{state}, and {NOT_READ}"),
        (_, Some(true)) => format!("{state}, but can still be restored"),
        _ => format!(
            "{state}: {} cannot be restored",
            units::count(affected_files.len() as u64, "file")
        ),
    };
    let (shown, path) = (units::path(path), units::absolute(path));
    if backup.lacks_key {
        report.say(format!("{shown} {verdict} ({}, not decrypted).", units::bytes(*bytes)));
        return json!({"path": path, "id": id, "intact": intact, "restorable": null, "decrypted": false});
    }
    report.say(format!("{shown} {verdict} ({}).", units::size(*bytes, *files)));
    json!({
        "path": path, "id": id, "intact": intact, "restorable": restorable, "files": files, "bytes": bytes,
        "affected_files": Vec::from_iter(affected_files.iter().map(|it| it.to_string_lossy())),
        "unverified_bytes": backup.unverified_bytes,
    })
}
