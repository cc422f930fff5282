//! `pbackup wal-push`: archiving a file, and with it those that wait behind it.
//!
//! The server runs one command at a time. Working ahead makes most of them a mere comparison,
//! without a daemon or a spool whose state could be lost.

mod rescue;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use blockio::Disk;
use blockio::internal::limits;
use compress::{Codec, Spec};
use jiff::Timestamp;
use postgres::wal::{FileName, Segment, SegmentSize};
use store::Recipient;
use store::internal::is_being_received;
use store::repository::{Packing, Pushed, Repository};

use self::rescue::LeftFile;
pub use self::rescue::Witness;
use super::{Needs, perform};
use crate::admission::Admission;
use crate::error::During;
use crate::options::{RepositoryOptions, check_recipients, check_wal_codec};
use crate::{Context, Message, Result, Task, WarningCode, patience, repository};

/// A segment is held in memory, so large ones go fewer at a time.
const IN_MEMORY_BYTES_MAX: u64 = 256 << 20;
/// The least that packing a segment takes beside it.
const PACKING_BYTES: u64 = 32 << 20;
/// An encoder's tables, and the room for one frame. zstd's higher levels have larger tables.
const THREAD_BYTES: u64 = 8 << 20;
const THOROUGH_THREAD_BYTES: u64 = 48 << 20;
const FILTER_BYTES: u64 = 24 << 20;
const RECEIVER_PATIENCE: Duration = Duration::from_secs(2);
/// A `wal-receive` that runs writes to its log more often.
const RECEIVER_SILENCE_MAX: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct WalPushOptions {
    pub path: PathBuf,
    pub repository: RepositoryOptions,
    pub compress: Spec,
    pub recipients: Vec<Recipient>,
    /// How many later segments that are ready to archive too.
    pub ahead: usize,
}

pub struct Archived {
    pub name: FileName,
    pub pushed: Pushed,
    /// How many later ones went with it.
    pub ahead: usize,
}

/// For a `path` that is the directory of a dead server. Gives what it has archived.
pub fn rescue(push: &WalPushOptions, witness: Witness, context: &Context) -> Result<Vec<Archived>> {
    let left = perform(context, Needs::default(), |task| {
        rescue::left_in(&push.path, witness, &push.repository, task)
    })?;
    let archive = |LeftFile { path, is_last }| {
        push_file(&WalPushOptions { path, ..push.clone() }, is_last, context)
    };
    left.into_iter().map(archive).collect()
}

pub fn wal_push(push: &WalPushOptions, context: &Context) -> Result<Archived> {
    push_file(push, false, context)
}

fn push_file(push: &WalPushOptions, is_last: bool, context: &Context) -> Result<Archived> {
    check_wal_codec(push.compress)?;
    let name: FileName = push
        .path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .parse()
        .map_err(|error| error!(Usage, "{error}\nhint: Give %p in archive_command."))?;
    check_recipients(&push.recipients)?;
    let (push, needs) =
        (push.clone(), Needs { spares_cache: true, is_brief: true, ..Needs::default() });
    perform(context, needs, |task| {
        patience::persevere_for_server(task, move |task| archive(&push, &name, is_last, task))
    })
}

fn archive(push: &WalPushOptions, name: &FileName, is_last: bool, task: &Task) -> Result<Archived> {
    let disk = &task.disk;
    let repository = repository::open_with(&push.repository, task)?;
    if push.compress.filter_name().is_some() && !repository.is_upgraded() {
        let refusal = repository::needs_upgrade("filtered WAL", &repository);
        // Some members were upgraded, or may have been. That is no reason to stop archiving.
        if !repository.has_version_2() && repository.present().count() == repository.members().len()
        {
            return Err(refusal);
        }
        task.notice(message!("{name} is stored without the filter: {refusal}"));
    }
    // Any status but 0 would make the server keep its WAL until its disk is full.
    for absence in repository.absences() {
        task.warn(WarningCode::MemberAbsent, Message::of(absence));
    }
    if !is_last {
        let_receiver_finish(&repository, name, task)?;
    }
    let (is_new, bytes) = (!repository.archive().has(name)?, disk.metadata(&push.path)?.len());
    let mut files = vec![name.clone()];
    let (mut at_once, mut threads) = (1, 1);
    if is_new && name.has_pages() {
        limits::require_memory(bytes + PACKING_BYTES, "a WAL segment")?;
        files.extend(ready_after(name, bytes, push, disk));
        (at_once, threads) = parallelism(files.len(), bytes, push, task.jobs());
    }
    let packing = Packing { spec: push.compress, recipients: &push.recipients, threads };
    let wal = &push.path.with_file_name("");
    let admission = Admission { repository: &repository, wal, packing, is_last, task };
    let admitted = if is_new { admission.admit(name) } else { Ok(()) };
    let pushed = admitted.and_then(|()| admission.push(&files, at_once));
    let pushed = pushed.during(|| message!("could not archive {name}"))?;
    let ahead = pushed.len().saturating_sub(1);
    let Some(own) = pushed.into_iter().next() else {
        // Without every member, a longer one cannot take the place of the archive's.
        if is_last {
            repository.require_all().during(|| message!("could not archive {name}"))?;
        }
        let segment = name.as_str().trim_end_matches(".partial");
        let text = message!(
            "the archive keeps its own {segment}.partial\ndetail: That file is from an earlier promotion, or from another server that has died."
        );
        task.warn(WarningCode::PartialKept, text);
        return Ok(Archived {
            name: name.clone(),
            pushed: Pushed { bytes, stored_bytes: None },
            ahead,
        });
    };
    task.step(match own.stored_bytes {
        Some(_) => format!("archived {name}, and {ahead} more ahead"),
        None => format!("{name} is in the archive already"),
    });
    Ok(Archived { name: name.clone(), pushed: own, ahead })
}

/// Two that pack a segment at once would both store it. The receiver removes its log when it is done.
fn let_receiver_finish(repository: &Repository, name: &FileName, task: &Task) -> Result<()> {
    let (began, since) = (Instant::now(), Timestamp::now() - RECEIVER_SILENCE_MAX);
    while name.is_segment()
        && began.elapsed() < RECEIVER_PATIENCE
        && is_being_received(repository, name, since)
    {
        task.stop.sleep(Duration::from_millis(10))?;
    }
    Ok(())
}

/// How many files of `bytes` each are packed at once, and on how many threads each.
fn parallelism(files: usize, bytes: u64, push: &WalPushOptions, jobs: usize) -> (usize, usize) {
    let is_encrypted = !push.recipients.is_empty();
    let file_bytes = bytes * if is_encrypted { 3 } else { 2 };
    let is_thorough = push.compress.codec() == Codec::Zstd && push.compress.level() > 5;
    let thread_bytes = if is_thorough { THOROUGH_THREAD_BYTES } else { THREAD_BYTES };
    let thread_bytes = thread_bytes + push.compress.filter_name().map_or(0, |_| FILTER_BYTES);
    // One more than the cores, since one is always waiting for its sync.
    let wanted = files.min(jobs + 1).min((IN_MEMORY_BYTES_MAX / bytes.max(1)) as usize);
    let at_once = limits::fit(wanted, file_bytes + thread_bytes);
    let room = (limits::memory_budget() / at_once as u64).saturating_sub(file_bytes);
    (at_once, jobs.div_ceil(at_once).min((room / thread_bytes) as usize).max(1))
}

/// The segments that follow `name` without a gap, and that the server has finished.
fn ready_after(name: &FileName, bytes: u64, push: &WalPushOptions, disk: &Disk) -> Vec<FileName> {
    let size = u32::try_from(bytes).ok().and_then(|bytes| SegmentSize::new(bytes).ok());
    let Some(size) = size.filter(|_| name.is_segment()) else { return Vec::new() };
    let statuses = push.path.with_file_name("archive_status");
    let is_ready = |name: &FileName| disk.metadata(&statuses.join(format!("{name}.ready"))).is_ok();
    let later = std::iter::successors(name.segment(size), |it| Some(Segment::next(*it))).skip(1);
    later.take(push.ahead).map(|it| FileName::of_segment(it, size)).take_while(is_ready).collect()
}
