//! Finding the commits that only a data directory has. Those before a failure are often only there.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use blockio::{Disk, if_exists, in_parallel};
use postgres::control::ControlFile;
use postgres::wal::{self, FileName, Segment, SegmentNumber, SegmentSize};
use postgres::{Lsn, Timeline, label, postmaster};
use store::internal::{Commit, GivenUp, Provenance, ReceivedSegment, has_receiver};
use store::repository::{Fingerprint, Repository, StoredWal};
use store::{Area, Backup};

use crate::configuration::{self, FILE_BYTES_MAX};
use crate::history::{HistoryFile, WalFile};
use crate::refusal::Refusal;
use crate::survey::ArchivedFiles;
use crate::timeline_owner::TimelineOwner;
use crate::{Result, Task};

/// Each holds up to three segments in memory.
const FILES_AT_ONCE_MAX: usize = 4;

/// The `pg_wal` of a stopped server, and the places where its commits may be kept.
struct LocalWal<'a> {
    folder: PathBuf,
    /// The names in its `archive_status`.
    statuses: BTreeSet<OsString>,
    control: &'a ControlFile,
    size: SegmentSize,
    /// For each timeline on the backup's way, up to where the backup has its commits.
    in_backup: Vec<(Timeline, Lsn)>,
    repository: Option<&'a Repository>,
    archived: ArchivedFiles,
    received: BTreeMap<Segment, ReceivedSegment>,
    /// The archive's timelines, and its first segment.
    timelines: BTreeSet<Timeline>,
    first: Option<SegmentNumber>,
    given_up: BTreeSet<GivenUp>,
    task: &'a Task,
}

/// Fails if the server of `root` should have archived a commit that neither `backup` nor the
/// archive has. Before a replacement, a standby answers for its primary.
pub fn require_none(
    root: &Path,
    control: &ControlFile,
    backup: &Backup,
    repository: Option<&Repository>,
    is_replacement: bool,
    task: &Task,
) -> Result<()> {
    let (disk, folder, size) = (&task.disk, root.join("pg_wal"), control.wal_segment_size);
    let options = if_exists(disk.read(&root.join(postmaster::OPTIONS_PATH), FILE_BYTES_MAX))?;
    // One that still has its label was never started, so it has no transactions of its own.
    let has_run = options.is_some() && if_exists(disk.metadata(&root.join(label::PATH)))?.is_none();
    let is_standby = control.state.is_in_recovery();
    let archived = repository.map(|it| it.archive().list()).transpose()?.unwrap_or_default();
    let segments = || archived.keys().filter(|it| it.has_pages()).filter_map(|it| it.segment(size));
    let archives = || configuration::archives(root, options.as_deref().unwrap_or_default(), disk);
    let may_be_production = |repository| {
        TimelineOwner::of(control.current_timeline(), &folder, None, repository, &archived, task)
            .map(|owner| matches!(owner, TimelineOwner::ThisServer | TimelineOwner::Unknown))
    };
    let archives_all = has_run
        && match is_standby {
            // Its primary may still be writing its last segment.
            true => is_replacement && (segments().next().is_some() || archives()),
            // A receiver may stand in for its archiving, even if it has not reached this server yet.
            false => {
                archives()
                    || match repository.filter(|it| has_receiver(it)) {
                        Some(it) => !configuration::is_copy(root, disk) || may_be_production(it)?,
                        None => false,
                    }
            }
        };
    let mut statuses = if_exists(disk.list(&folder.join("archive_status")))?.unwrap_or_default();
    if is_standby && segments().next().is_none() {
        // A standby marks what it has streamed as done, whether or not its primary archived that.
        statuses.retain(|name| !name.as_encoded_bytes().ends_with(b".done"));
    }
    let wal = LocalWal {
        statuses: statuses.into_iter().collect(),
        in_backup: in_backup(&folder, backup, disk),
        timelines: segments().map(|segment| segment.timeline).collect(),
        first: segments().map(|segment| segment.number).min(),
        given_up: repository.map(GivenUp::read).transpose()?.unwrap_or_default(),
        received: repository
            .map(|it| ReceivedSegment::read_all(it, size))
            .transpose()?
            .unwrap_or_default(),
        folder,
        control,
        size,
        repository,
        archived,
        task,
    };
    let names = if_exists(disk.list(&wal.folder))?.unwrap_or_default();
    let names = names.iter().filter_map(|name| name.to_str()?.parse::<FileName>().ok());
    let names: Vec<_> = names.filter(|name| wal.is_owed(name, archives_all)).collect();
    let at_once = task.jobs().min(FILES_AT_ONCE_MAX);
    let kept = in_parallel(&names, at_once, |name| wal.is_kept(name))?;
    let lost = names.iter().zip(kept).filter(|(_, is_kept)| !is_kept);
    let lost: Vec<_> = lost.map(|(name, _)| wal.folder.join(name.as_str())).collect();
    if lost.is_empty() { Ok(()) } else { Err(Refusal::Unarchived(lost).into()) }
}

fn in_backup(folder: &Path, backup: &Backup, disk: &Disk) -> Vec<(Timeline, Lsn)> {
    let Some(range) = backup.origin().cluster.as_ref().and_then(|facts| facts.last_range()) else {
        return Vec::new();
    };
    let name = FileName::of_history(range.timeline);
    let item = backup.find(Area::Data, &Path::new("pg_wal").join(name.as_str()));
    let stored = item.and_then(|item| backup.read_small(item, FILE_BYTES_MAX).ok());
    let recorded = || Some(Provenance::of(backup.record()?)?.history.clone()?.into_bytes());
    let parse = |timeline, text: Vec<u8>| HistoryFile::parse(timeline, &text, None).ok();
    let history = stored.or_else(recorded).and_then(|text| parse(range.timeline, text));
    let history = history.unwrap_or(HistoryFile::alone(range.timeline));
    let is_ours = |timeline: Timeline| {
        let text = disk.read(&folder.join(FileName::of_history(timeline).as_str()), FILE_BYTES_MAX);
        text.ok().and_then(|text| parse(timeline, text)).is_none_or(|it| !history.contradicts(&it))
    };
    let ends = history.ends().filter(|(timeline, _)| is_ours(*timeline));
    ends.map(|(timeline, end)| (timeline, end.min(range.end))).collect()
}

impl LocalWal<'_> {
    /// Whether the archive should have the commits of this file.
    fn is_owed(&self, name: &FileName, archives_all: bool) -> bool {
        let Some(segment) = name.segment(self.size).filter(|_| name.has_pages()) else {
            return false;
        };
        let has_status = |status| self.statuses.contains(OsStr::new(&format!("{name}.{status}")));
        let end = self.size.start_of(segment.next().number);
        let is_given_up = |mark: &GivenUp| matches!(mark, GivenUp::Timeline(timeline, last) if *timeline == segment.timeline && end <= *last);
        let has_expired = self.first.is_none_or(|first| segment.number < first)
            || self.given_up.iter().any(|mark| mark.has_expired(segment, self.size));
        match () {
            () if self.is_in_backup(segment.timeline, Lsn(end.0 - 1)) => false,
            () if has_status("ready") => true,
            // It went to another archive, or has expired from this one.
            () if has_status("done") && has_expired => false,
            () => archives_all && !self.given_up.iter().any(is_given_up),
        }
    }

    fn is_in_backup(&self, timeline: Timeline, lsn: Lsn) -> bool {
        self.in_backup.iter().any(|(other, end)| *other == timeline && lsn < *end)
    }

    /// Whether its last commit, and so each before that, is kept elsewhere.
    fn is_kept(&self, name: &FileName) -> Result<bool> {
        self.task.stop.check()?;
        let segment = name.segment(self.size).expect("it has pages");
        let Some(content) = self.read(name.as_str(), segment.number)? else { return Ok(true) };
        let fingerprint = Fingerprint::of(&content);
        let is_whole = |copy: &StoredWal| copy.read_stored(&self.task.disk).is_ok();
        if self.copies(segment.number).any(|it| it.facts.fingerprint == fingerprint && is_whole(it))
        {
            return Ok(true);
        }
        let Some(last) = Commit::last_in(&content) else {
            return self
                .commit_into(segment, &content)
                .map(|last| last.is_none_or(|last| self.is_in_backup(segment.timeline, last.lsn)));
        };
        // The segment of a failover has the same start under another name.
        let has_it = |copy: &StoredWal| {
            let noted = self.repository.map(|repository| Commit::last_archived(repository, copy));
            let read = || copy.read(&self.task.disk, &self.task.keys, content.len());
            matches!(noted, Some(Ok(Some(theirs))) if theirs == last) && is_whole(copy)
                || read().is_ok_and(|theirs| Commit::all_in(&theirs).any(|it| it == last))
        };
        let is_logged = |(other, log): (&Segment, &ReceivedSegment)| {
            let read =
                || log.require_whole().and_then(|()| log.content(&self.task.keys, self.size));
            other.number == segment.number
                && read().is_ok_and(|theirs| Commit::all_in(&theirs).any(|it| it == last))
        };
        Ok(self.is_in_backup(segment.timeline, last.lsn)
            || self.copies(segment.number).any(has_it)
            || self.received.iter().any(is_logged))
    }

    /// A commit that begins in the segment before, and that no archived file completes.
    fn commit_into(&self, segment: Segment, content: &[u8]) -> Result<Option<Commit>> {
        let before =
            Segment { number: SegmentNumber(segment.number.0.saturating_sub(1)), ..segment };
        let Some(earlier) = self.read(&before.file_name(self.size), before.number)? else {
            return Ok(None);
        };
        let last_with = |later: &[u8]| Commit::last_in(&[&earlier, later].concat());
        let last = last_with(content).filter(|last| Some(*last) != Commit::last_in(&earlier));
        let completes = |copy: &StoredWal| {
            let theirs = copy.read(&self.task.disk, &self.task.keys, content.len());
            theirs.is_ok_and(|theirs| {
                Commit::all_in(&[&earlier[..], &theirs].concat()).any(|it| Some(it) == last)
            })
        };
        Ok(last.filter(|_| !self.copies(segment.number).any(completes)))
    }

    /// Gives nothing for a file that waits to be used again.
    fn read(&self, name: &str, number: SegmentNumber) -> Result<Option<Vec<u8>>> {
        let (disk, path) = (&self.task.disk, self.folder.join(name));
        let Some(file) = if_exists(disk.open(&path))? else { return Ok(None) };
        let mut header = [0; wal::HEADER_BYTES];
        file.read_up_to(&mut header, 0)?;
        let is_current =
            wal::check_header(&header, number, self.size, self.control.system_identifier).is_ok();
        Ok(is_current.then(|| disk.read(&path, self.size.bytes() as usize)).transpose()?)
    }

    /// Of every archived file for that stretch of WAL, on any timeline.
    fn copies(&self, number: SegmentNumber) -> impl Iterator<Item = &StoredWal> {
        let files = self.timelines.iter().flat_map(move |timeline| {
            let segment = Segment { timeline: *timeline, number };
            [false, true].map(|is_partial| WalFile { segment, is_partial })
        });
        files.filter_map(|file| self.archived.get(&file.name(self.size))).flatten()
    }
}
