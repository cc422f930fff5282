//! `pbackup wal-push DIR`: archiving what a dead server has left in its `pg_wal`.
//!
//! Its last segment is stored as a `.partial` file. So that never hides a longer one, from
//! `wal-receive` or from another server, and never stands in the way of the whole segment.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use blockio::if_exists;
use postgres::internal::{first_timeline, timeline_of};
use postgres::wal::{self, FileName, Segment, SegmentSize};
use postgres::{Timeline, control, postmaster};
use store::internal::has_receiver;
use store::repository::Repository;

use crate::bounds::SEGMENT_BYTES_MAX;
use crate::configuration::{self, FILE_BYTES_MAX};
use crate::options::RepositoryOptions;
use crate::receiving::usual_slot;
use crate::refusal::Refusal;
use crate::timeline_owner::TimelineOwner;
use crate::{Result, Task, directory, repository};

/// At the start of a segment's name.
const TIMELINE_DIGITS: usize = 8;

pub struct LeftFile {
    pub path: PathBuf,
    /// Of its timeline. Only its content tells whether it is finished: `restore` marks any as done.
    pub is_last: bool,
}

/// The files to archive, oldest first. `given` is the data directory, or its `pg_wal`.
pub fn left_in(given: &Path, flags: &RepositoryOptions, task: &Task) -> Result<Vec<LeftFile>> {
    let (disk, inside) = (&task.disk, given.join("pg_wal"));
    let folder = if disk.metadata(&inside).is_ok() { inside } else { std::path::absolute(given)? };
    if directory::has_writer(&folder, disk) {
        fail!(
            Refused,
            "a server is running on {given:?}\nhint: To have it archive its WAL, run `pbackup check` with -d."
        );
    }
    let repository = repository::open(flags, task)?;
    let archived = repository.archive().list()?;
    let newest = archived.keys().rfind(|name| name.is_segment());
    let statuses = if_exists(disk.list(&folder.join("archive_status")))?.unwrap_or_default();
    let statuses = BTreeSet::from_iter(statuses.iter().filter_map(|it| it.to_str()));
    let has = |name: &FileName, status| statuses.contains(&*format!("{name}.{status}"));
    let mut used = BTreeSet::new();
    let names = disk.list(&folder)?;
    for name in
        BTreeSet::from_iter(names.iter().filter_map(|it| it.to_str()?.parse::<FileName>().ok()))
    {
        let before = used.iter().rfind(|it: &&FileName| it.is_segment());
        let is_first = before.is_none_or(|it| timeline_of(it) != timeline_of(&name));
        if has(&name, "ready") || name.is_segment() && !is_unused(&name, &folder, is_first, task)? {
            used.insert(name);
        }
    }
    let Some(last) = used.iter().rfind(|name| name.is_segment()) else {
        fail!(
            Usage,
            "{given:?} has no WAL\nhint: Give the server's data directory, or its pg_wal."
        );
    };
    let timeline = timeline_of(last);
    let owner = TimelineOwner::of(timeline, &folder, &repository, &archived, task)?;
    // A server that neither archives nor streams a timeline marks none of its files.
    let is_marked = |name: &FileName| has(name, "ready") || has(name, "done");
    let is_known = archived.keys().any(|name| timeline_of(name) == timeline)
        && (timeline == Timeline(1)
            || is_marked(&FileName::of_history(timeline))
            || used.iter().any(|name| timeline_of(name) == timeline && is_marked(name)));
    if !is_production(folder.parent().unwrap_or(&folder), &owner, is_known, &repository, task)? {
        fail!(
            Refused,
            "this may be the WAL of a test server\ndetail: Nothing shows that its server has archived here.\nhint: If it was production, give `pbackup wal-push` each file of its pg_wal, oldest first."
        );
    }
    // What it wrote after that would pass for the other server's.
    if let TimelineOwner::Another(differing) = owner
        && differing < *last
    {
        return Err(Refusal::OtherServer(differing).into());
    }
    // A standby marks what it has streamed as done, whether or not its primary archived that.
    let is_owed =
        |name: &&FileName| !has(name, "done") || has(name, "ready") || Some(*name) > newest;
    let left = |name: &FileName| {
        let next = used.range(name..).skip(1).find(|it| it.is_segment());
        // On whichever timeline the WAL has gone on in a later segment, this one is whole.
        let is_last = name.is_segment()
            && next.is_none_or(|next| {
                next.as_str()[TIMELINE_DIGITS..] <= name.as_str()[TIMELINE_DIGITS..]
            });
        LeftFile { path: folder.join(name.as_str()), is_last: is_last && !has(name, "ready") }
    };
    Ok(used.iter().filter(is_owed).map(left).collect())
}

/// A test server's timeline would pass for a failover. `is_known` if the archive has that timeline,
/// and the server has archived or streamed it.
fn is_production(
    root: &Path,
    owner: &TimelineOwner,
    is_known: bool,
    repository: &Repository,
    task: &Task,
) -> Result<bool> {
    let disk = &task.disk;
    let options = if_exists(disk.read(&root.join(postmaster::OPTIONS_PATH), FILE_BYTES_MAX))?;
    let feeds_archive = disk.metadata(&root.join(control::PATH)).is_ok()
        && (configuration::archives(root, &options.unwrap_or_default(), disk)
            || has_receiver(repository) && !matches!(owner, TimelineOwner::Another(_)));
    // No backup has slots, so the receiver has been on this very server.
    let has_slot = || disk.metadata(&root.join("pg_replslot").join(usual_slot(repository))).is_ok();
    Ok(match owner {
        TimelineOwner::ThisServer => true,
        _ if configuration::is_copy(root, disk) => *owner == TimelineOwner::Unknown && has_slot(),
        _ => is_known || feeds_archive,
    })
}

/// Whether it was made ahead of time, or is an old segment that waits to be used again. After a
/// recovery, that may have its old number. Only the first of a timeline starts as another's.
fn is_unused(name: &FileName, folder: &Path, is_first: bool, task: &Task) -> Result<bool> {
    let (path, mut header) = (&folder.join(name.as_str()), [0; wal::HEADER_BYTES]);
    task.disk.open(path)?.read_up_to(&mut header, 0)?;
    let Ok((system, size)) = wal::identify(&header) else {
        // Anything else is damage, which archiving it will report.
        let content = task.disk.read(path, SEGMENT_BYTES_MAX)?;
        return Ok(
            SegmentSize::new(content.len() as u32).is_ok() && content.iter().all(|byte| *byte == 0)
        );
    };
    let is_renamed = |it: Segment| wal::check_header(&header, it.number, size, system).is_err();
    Ok(name.segment(size).is_some_and(is_renamed)
        || !is_first && first_timeline(&header) != timeline_of(name))
}
