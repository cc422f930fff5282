//! Whether the WAL that a server has left is production's. A test server's would pass for a failover,
//! or for the rest of production's timeline.

use blockio::if_exists;
use postgres::control::{self, ControlFile};
use postgres::internal::timeline_of;
use postgres::wal::FileName;
use postgres::{Timeline, postmaster};
use store::internal::has_receiver;
use store::repository::Repository;

use super::LeftWal;
use crate::configuration::{self, FILE_BYTES_MAX};
use crate::receiving::usual_slot;
use crate::refusal::Refusal;
use crate::survey::ArchivedFiles;
use crate::timeline_owner::TimelineOwner;
use crate::{Result, Task};

/// Who says that it is production's. A file that differs from the archive's outweighs either.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Witness {
    Directory,
    User,
}

/// What to do with the server's last segment.
#[derive(PartialEq, Eq)]
pub(super) enum LastSegment {
    Archive,
    /// It differs from the archive's. The standby is behind, or is not production's.
    LeaveOut,
}

pub(super) fn require_production(
    wal: &LeftWal,
    last: &FileName,
    witness: Witness,
    repository: &Repository,
    archived: &ArchivedFiles,
    task: &Task,
) -> Result<LastSegment> {
    let (disk, root) = (&task.disk, wal.folder.parent().unwrap_or(&wal.folder));
    let timeline = timeline_of(last);
    let owner = TimelineOwner::of(timeline, &wal.folder, Some(last), repository, archived, task)?;
    let options = if_exists(disk.read(&root.join(postmaster::OPTIONS_PATH), FILE_BYTES_MAX))?;
    let control = disk.read(&root.join(control::PATH), FILE_BYTES_MAX).ok();
    let state = control.as_ref().and_then(|bytes| Some(ControlFile::parse(bytes).ok()?.state));
    let is_standby = state.is_some_and(|it| it.is_in_recovery());
    let is_primary = state.is_some_and(|it| !it.is_in_recovery());
    let feeds_archive = || {
        control.is_some()
            && (configuration::archives(root, options.as_deref().unwrap_or_default(), disk)
                || has_receiver(repository) && !matches!(owner, TimelineOwner::Another(_)))
    };
    // No backup has slots, so this is no restore. It may still be a snapshot.
    let has_slot = || disk.metadata(&root.join("pg_replslot").join(usual_slot(repository))).is_ok();
    let is_production = match owner {
        TimelineOwner::ThisServer => true,
        _ if configuration::is_copy(root, disk) => owner == TimelineOwner::Unknown && has_slot(),
        _ if is_done_elsewhere(wal, timeline, archived) && is_primary => false,
        _ => has_marked(wal, timeline, archived) || feeds_archive(),
    };
    match owner {
        _ if !is_production && witness == Witness::Directory => fail!(
            Refused,
            "this may be the WAL of a test server\ndetail: Nothing shows that its server has archived here.\nhint: If you are sure that it was production, add --production."
        ),
        TimelineOwner::Another(name) if name == *last && is_standby => Ok(LastSegment::LeaveOut),
        TimelineOwner::Another(name) => Err(Refusal::OtherServer(name).into()),
        _ => Ok(LastSegment::Archive),
    }
}

/// Whether the archive has that timeline, and the server has archived or streamed it. One that does
/// neither marks none of its files.
fn has_marked(wal: &LeftWal, timeline: Timeline, archived: &ArchivedFiles) -> bool {
    let is_marked = |name: &FileName| wal.is_ready(name) || wal.is_done(name);
    archived.keys().any(|name| timeline_of(name) == timeline)
        && (timeline == Timeline(1)
            || is_marked(&FileName::of_history(timeline))
            || wal.used.iter().any(|name| timeline_of(name) == timeline && is_marked(name)))
}

/// Whether it calls a segment done that has not arrived, and has none left to compare with the archive's.
fn is_done_elsewhere(wal: &LeftWal, timeline: Timeline, archived: &ArchivedFiles) -> bool {
    let is_on_timeline = |name: &&FileName| name.is_segment() && timeline_of(name) == timeline;
    let mut own = wal.segments().filter(is_on_timeline);
    archived.keys().rfind(is_on_timeline).is_some_and(|newest| {
        own.clone().all(|name| name > newest) && own.any(|name| wal.is_done(name))
    })
}
