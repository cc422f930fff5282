//! `pbackup wal-push`: archiving a file, and with it those that wait behind it.
//!
//! The server runs one command at a time. Working ahead makes most of them a mere comparison,
//! without a daemon or a spool whose state could be lost.

use anyhow::{Context as _, Result, bail};
use blockio::Disk;
use blockio::internal::limits;
use compress::Codec;
use engine::internal::{Admission, WarningCode};
use postgres::wal::{FileName, Segment, SegmentSize};
use serde_json::json;
use store::repository::{Packing, Pushed};

use crate::args::{Usage, WalPush};
use crate::context::Context;
use crate::patience::{self, Tools};
use crate::repo;
use crate::ui::Report;

/// A segment is held in memory, so large ones go fewer at a time.
const IN_MEMORY_BYTES_MAX: u64 = 256 << 20;
/// The least that packing a segment takes beside it.
const PACKING_BYTES: u64 = 32 << 20;
/// An encoder's tables, and the room for one frame. zstd's higher levels have larger tables.
const THREAD_BYTES: u64 = 8 << 20;
const THOROUGH_THREAD_BYTES: u64 = 48 << 20;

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
    let push = push.clone();
    patience::persevere_for_server(context, move |tools| archive(&push, &name, tools))
}

fn archive(push: &WalPush, name: &FileName, tools: &Tools) -> Result<Report> {
    let Tools { disk, stop, keys, console } = tools;
    let repository = repo::open_with(&push.repo, tools)?;
    // Any status but 0 would make the server keep its WAL until its disk is full.
    for absence in repository.absences() {
        console.warn(WarningCode::MemberAbsent, absence.to_string());
    }
    let (is_new, bytes) = (!repository.archive().has(name)?, disk.metadata(&push.path)?.len());
    let mut files = vec![name.clone()];
    let (mut at_once, mut threads) = (1, 1);
    if is_new && name.has_pages() {
        limits::require_memory(bytes + PACKING_BYTES, "a WAL segment")?;
        files.extend(ready_after(name, bytes, push, disk));
        (at_once, threads) = parallelism(files.len(), bytes, push);
    }
    let packing = Packing { spec: push.compress, recipients: &push.encryption.recipients, threads };
    let context = engine::internal::Context { disk, stop, keys, jobs: threads };
    let wal = &push.path.with_file_name("");
    let admission = Admission { repository: &repository, wal, packing, context };
    let admitted = if is_new { admission.admit(name) } else { Ok(()) };
    let pushed = admitted.and_then(|()| admission.push(&files, at_once));
    let pushed = pushed.with_context(|| format!("could not archive {name}"))?;
    let ahead = pushed.len().saturating_sub(1);
    let Some(own) = pushed.first() else {
        let segment = name.as_str().trim_end_matches(".partial");
        let text = format!(
            "the archive has {segment}.partial from an earlier promotion, and keeps that one"
        );
        console.warn(WarningCode::PartialKept, text);
        return Ok(report(name, &Pushed { bytes, stored_bytes: None }, ahead));
    };
    console.step(match own.stored_bytes {
        Some(_) => format!("archived {name}, and {ahead} more ahead"),
        None => format!("{name} is in the archive already"),
    });
    Ok(report(name, own, ahead))
}

fn report(name: &FileName, own: &Pushed, ahead: usize) -> Report {
    let mut report = Report::default();
    report.extend(json!({"name": name.as_str(), "bytes": own.bytes, "stored_bytes": own.stored_bytes, "ahead": ahead}));
    report
}

/// How many files of `bytes` each are packed at once, and on how many threads each.
fn parallelism(files: usize, bytes: u64, push: &WalPush) -> (usize, usize) {
    let (jobs, is_encrypted) = (push.jobs.count(), !push.encryption.recipients.is_empty());
    let file_bytes = bytes * if is_encrypted { 3 } else { 2 };
    let is_thorough = push.compress.codec() == Codec::Zstd && push.compress.level() > 5;
    let thread_bytes = if is_thorough { THOROUGH_THREAD_BYTES } else { THREAD_BYTES };
    // One more than the cores, since one is always waiting for its sync.
    let wanted = files.min(jobs + 1).min((IN_MEMORY_BYTES_MAX / bytes.max(1)) as usize);
    let at_once = limits::fit(wanted, file_bytes + thread_bytes);
    let room = (limits::memory_budget() / at_once as u64).saturating_sub(file_bytes);
    (at_once, jobs.div_ceil(at_once).min((room / thread_bytes) as usize).max(1))
}

/// The segments that follow `name` without a gap, and that the server has finished.
fn ready_after(name: &FileName, bytes: u64, push: &WalPush, disk: &Disk) -> Vec<FileName> {
    let size = u32::try_from(bytes).ok().and_then(|bytes| SegmentSize::new(bytes).ok());
    let Some(size) = size.filter(|_| name.is_segment()) else { return Vec::new() };
    let statuses = push.path.with_file_name("archive_status");
    let is_ready = |name: &FileName| disk.metadata(&statuses.join(format!("{name}.ready"))).is_ok();
    let later = std::iter::successors(name.segment(size), |it| Some(Segment::next(*it))).skip(1);
    later.take(push.ahead).map(|it| FileName::of_segment(it, size)).take_while(is_ready).collect()
}
