//! `pbackup wal-push`: archiving a file, and with it those that wait behind it.
//!
//! The server runs one command at a time. Working ahead makes most of them a mere comparison,
//! without a daemon or a spool whose state could be lost.

use std::path::Path;

use anyhow::{Context as _, Result, bail};
use blockio::in_parallel;
use engine::internal::{Admission, WarningCode};
use postgres::internal::timeline_of;
use postgres::wal::FileName;
use serde_json::json;
use store::repository::{Packing, Pushed};

use crate::args::{Usage, WalPush};
use crate::context::Context;
use crate::repo;
use crate::ui::Report;

/// A segment is held in memory, so large ones go fewer at a time.
const IN_MEMORY_BYTES_MAX: u64 = 256 << 20;

pub fn run(push: &WalPush, context: &Context) -> Result<Report> {
    if push.compress.encoding().filter.is_some() || push.compress.is_on_server() {
        bail!(Usage("for WAL, -Z takes only a codec and a level".into()));
    }
    let name: FileName = push
        .path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .parse()
        .map_err(|error| Usage(format!("{error}; give %p in archive_command")))?;
    push.encryption.validate()?;
    let repository = repo::open(&push.repo, context)?;
    // Any status but 0 would make the server keep its WAL until its disk is full.
    for absence in repository.absences() {
        context.console.warn(WarningCode::MemberAbsent, absence.to_string());
    }
    let (is_new, jobs) = (!repository.archive().has(&name)?, push.jobs.count());
    let mut files = vec![name.clone()];
    if name.is_segment() && push.ahead > 0 && is_new {
        files.extend(ready_after(&name, &push.path, context).into_iter().take(push.ahead));
    }
    // One more than the cores, since one is always waiting for its sync.
    let bytes = context.disk.metadata(&push.path)?.len();
    let fit = IN_MEMORY_BYTES_MAX / bytes.max(1);
    let at_once = files.len().min(jobs + 1).min(fit.max(1) as usize);
    let packing = Packing {
        spec: push.compress,
        recipients: &push.encryption.recipients,
        threads: jobs.div_ceil(at_once),
    };
    let wal = &push.path.with_file_name("");
    let admission =
        Admission { repository: &repository, wal, packing, context: context.for_engine() };
    let push_each = |each: &FileName| match admission.push(each) {
        // Its own turn will come, and say what is wrong.
        Err(_) if *each != name => Ok(None),
        result => result,
    };
    let admitted = if is_new { admission.admit(&name) } else { Ok(()) };
    let pushed = admitted.and_then(|()| in_parallel(&files, at_once, push_each));
    let pushed = pushed.with_context(|| format!("could not archive {name}"))?;
    let ahead = pushed[1..].iter().flatten().count();
    let Some(own) = &pushed[0] else {
        let segment = name.as_str().trim_end_matches(".partial");
        let text = format!(
            "the archive has {segment}.partial from an earlier promotion, and keeps that one"
        );
        context.console.warn(WarningCode::PartialKept, text);
        return Ok(report(&name, &Pushed { bytes, stored_bytes: None }, ahead));
    };
    context.console.step(match own.stored_bytes {
        Some(_) => format!("archived {name}, and {ahead} more ahead"),
        None => format!("{name} is in the archive already"),
    });
    Ok(report(&name, own, ahead))
}

fn report(name: &FileName, own: &Pushed, ahead: usize) -> Report {
    let mut report = Report::default();
    report.extend(json!({"name": name.as_str(), "bytes": own.bytes, "stored_bytes": own.stored_bytes, "ahead": ahead}));
    report
}

/// The later segments of its timeline beside `path` that the server has finished, in order.
fn ready_after(name: &FileName, path: &Path, context: &Context) -> Vec<FileName> {
    let statuses = context.disk.list(&path.with_file_name("archive_status")).unwrap_or_default();
    let ready =
        statuses.iter().filter_map(|status| status.to_str()?.strip_suffix(".ready")?.parse().ok());
    let is_later = |other: &FileName| other > name && timeline_of(other) == timeline_of(name);
    ready.filter(|other: &FileName| other.is_segment() && is_later(other)).collect()
}
