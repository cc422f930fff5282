//! Gathering what a repository holds, for the planner.
//!
//! Names and commit records tell nearly all. A backup is looked into only if an answer rests on it.

mod archive;
mod examination;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use blockio::in_parallel;
use postgres::Timeline;
use postgres::wal::{FileName, Segment, SegmentSize};
use store::internal::{
    GivenUp, Provenance, ReceivedSegment, VolumeLosses, current_wal, hidden_record, lost_volumes,
};
use store::repository::{Inventory, ListedBackup, Repository, StoredWal};

pub use self::archive::{ArchivedFiles, ArchivedWal};
use crate::history::{
    BackupFacts, BackupIndex, HistoryFacts, HistoryFile, Planner, Position, SegmentFile,
};
use crate::refusal::Refusal;
use crate::{Error, Result, Task};

/// On NFS and S3, each lookup costs a round trip.
const LOOKUPS_AT_ONCE: usize = 8;
const USUAL_SEGMENT_BYTES: u32 = 16 << 20;

/// A repository at one moment. A [`BackupIndex`] is also a place in its [`Inventory`].
pub struct Survey<'a> {
    pub repository: &'a Repository,
    pub inventory: &'a Inventory,
    pub facts: HistoryFacts,
    pub wal: ArchivedWal<'a>,
    /// Whether it has WAL and timelines.
    pub is_of_cluster: bool,
    unreadable_histories: Vec<(Timeline, Error)>,
    examined: BTreeSet<BackupIndex>,
    catalogs_read: BTreeSet<BackupIndex>,
    checks_wal: bool,
    pub task: &'a Task,
}

impl<'a> Survey<'a> {
    /// Lists the archive after the backups, so that none is newer than the WAL that goes with it.
    pub fn gather(
        repository: &'a Repository,
        inventory: &'a Inventory,
        task: &'a Task,
    ) -> Result<Self> {
        let size = repository.wal_segment_size()?;
        let received = size.map(|size| ReceivedSegment::read_all(repository, size));
        let received = received.transpose()?.unwrap_or_default();
        let files =
            size.map(|_| current_wal(repository.archive())).transpose()?.unwrap_or_default();
        let segment_size =
            size.unwrap_or(SegmentSize::new(USUAL_SEGMENT_BYTES).expect("it is a power of two"));
        let hidden = hidden_record(repository, &inventory.unfinished);
        let Ok(mut backups) = in_parallel(&inventory.backups, LOOKUPS_AT_ONCE, |listed| {
            let state = loss_or_doubt(repository, inventory, listed, hidden.as_ref());
            Ok::<_, Infallible>(backup_facts(listed, state, segment_size))
        });
        mark_announced(&mut backups, inventory, &files, segment_size);
        let mut facts = HistoryFacts {
            segment_size,
            backups,
            unfinished: inventory
                .unfinished
                .iter()
                .map(|it| (it.id.clone(), it.doubt.clone()))
                .collect(),
            histories: BTreeMap::new(),
            segments: segments(&files, segment_size, FileName::is_segment),
            partials: segments(&files, segment_size, |name| name.has_pages() && !name.is_segment()),
            given_up: GivenUp::read(repository)?,
        };
        let mut unreadable_histories = Vec::new();
        for (timeline, copies) in files
            .iter()
            .filter_map(|(name, it)| Some((name.history_of().filter(|it| *it != Timeline(1))?, it)))
        {
            let history = read_history(timeline, copies, task).unwrap_or_else(|error| {
                unreadable_histories.push((timeline, error));
                HistoryFile::alone(timeline)
            });
            facts.histories.insert(timeline, history);
        }
        let mut wal = ArchivedWal::new(repository, files, segment_size, task);
        wal.add_received(received, &mut facts);
        let mut survey = Self {
            repository,
            inventory,
            facts,
            wal,
            is_of_cluster: size.is_some(),
            unreadable_histories,
            examined: BTreeSet::new(),
            catalogs_read: BTreeSet::new(),
            checks_wal: false,
            task,
        };
        survey.settle(|_| Ok(()), |_, ()| Vec::new())?;
        Ok(survey)
    }

    /// For the facts as they are known so far.
    pub fn planner(&self) -> Planner<'_> {
        Planner::new(&self.facts, &self.wal)
    }

    /// Then a server that does not archive may be a restored copy. WAL in the archive counts as a
    /// sign, unless a receiver may have brought all of it.
    pub fn production_archives(&self) -> bool {
        let found = self.planner().source_archives();
        let has_only_receiver = self.wal.last_received.is_some()
            && (found == Some(false) || self.facts.backups.is_empty());
        found == Some(true) || self.facts.has_wal() && !has_only_receiver
    }

    /// Asks the planner, examines the backups that its answer `rests_on`, and asks again until
    /// that shows nothing new.
    pub fn settle<T>(
        &mut self,
        ask: impl Fn(&Planner<'_>) -> Result<T>,
        rests_on: impl Fn(&Planner<'_>, &T) -> Vec<BackupIndex>,
    ) -> Result<T> {
        loop {
            let planner = self.planner();
            // A timeline that cannot be read counts as live, which it may not be.
            let answer = ask(&planner).map_err(|error| match error.cause() {
                Some(Refusal::SeveralLive { .. }) => self.wal.trouble().unwrap_or(error),
                _ => error,
            })?;
            let mut named = rests_on(&planner, &answer);
            named.extend(planner.decisive_backups());
            named.retain(|backup| !self.examined.contains(backup));
            let chains: BTreeSet<_> = named.iter().flat_map(|it| planner.chain(*it)).collect();
            let mut is_changed = self.check_catalogs(chains);
            for backup in BTreeSet::from_iter(named) {
                self.task.stop.check()?;
                self.examined.insert(backup);
                is_changed |= self.examine(backup);
            }
            if !is_changed {
                return Ok(answer);
            }
        }
    }

    /// From now on, a backup without WAL counts only if the archive's copies of that are whole.
    pub fn check_wal_too(&mut self) {
        self.checks_wal = true;
        let has_wal = |it: &BackupIndex| {
            self.facts.backups[it.0].position.as_ref().is_none_or(|at| at.has_wal)
        };
        self.examined.retain(has_wal);
    }

    /// An error for each history file that cannot be read. No answer about its timeline holds.
    pub fn unreadable_histories(&self) -> impl Iterator<Item = Error> {
        let unreadable = self.unreadable_histories.iter();
        unreadable.map(|(timeline, why)| match why.cause().is_some_and(store::Error::is_trouble) {
            true => Refusal::Trouble(*timeline, why.to_string()).into(),
            false => Refusal::UnreadableHistory(*timeline, why.to_string()).into(),
        })
    }

    /// Fails unless every member is there, and every history file can be read.
    pub fn require_complete(&self) -> Result<()> {
        self.repository.require_all()?;
        self.unreadable_histories().next().map_or(Ok(()), Err)
    }

    /// Every archived file, with its copies.
    pub fn files(&self) -> &ArchivedFiles {
        &self.wal.files
    }

    /// The number of whole segments.
    pub fn segment_count(&self) -> usize {
        self.facts.segments.len()
    }
}

/// The first copy of a history file that can be read.
pub fn read_history(timeline: Timeline, copies: &[StoredWal], task: &Task) -> Result<HistoryFile> {
    let text = archive::read_any(copies, 0, task)?;
    let times = copies.iter().map(|copy| (copy.has_estimated_time(), copy.facts.finished));
    let (is_estimated, written) = times.min().unzip();
    let mut history = HistoryFile::parse(timeline, &text, written).map_err(|error| {
        store::Error::Damaged { path: copies[0].path.clone(), detail: error.to_string() }
    })?;
    history.is_estimated = is_estimated == Some(true);
    Ok(history)
}

fn segments(
    files: &ArchivedFiles,
    size: SegmentSize,
    is_wanted: impl Fn(&FileName) -> bool,
) -> BTreeMap<Segment, SegmentFile> {
    let described =
        files.iter().filter(|(name, _)| is_wanted(name)).filter_map(|(name, copies)| {
            let store::repository::Facts { fingerprint, finished, .. } = copies.first()?.facts;
            Some((name.segment(size)?, SegmentFile { fingerprint, finished }))
        });
    described.collect()
}

/// What `listed` has lost, and what leaves that unknown. `hidden` keeps some record from being read.
fn loss_or_doubt(
    repository: &Repository,
    inventory: &Inventory,
    listed: &ListedBackup,
    hidden: Option<&store::Error>,
) -> (VolumeLosses, Option<String>) {
    let lost = |fatal| VolumeLosses { fatal, is_degraded: true };
    let doubt = |listed: &ListedBackup| {
        let hidden = hidden.filter(|_| listed.parent.is_none() && !listed.is_full());
        listed.doubt.clone().or(hidden.map(|why| format!("its parent may be out of reach: {why}")))
    };
    if let Some(doubt) = doubt(listed) {
        return (
            lost(listed.problem.clone().filter(|_| listed.directories.is_empty())),
            Some(doubt),
        );
    }
    let mut ancestors = listed.parent.into_iter().flat_map(|parent| inventory.chain(parent));
    match &listed.problem {
        Some(problem) if ancestors.all(|it| doubt(&inventory.backups[it]).is_none()) => {
            let absence = repository.absences().next();
            let detail =
                absence.map(|_| "\ndetail: A member is absent, and may have what is missing.");
            (lost(Some(problem.clone() + detail.unwrap_or_default())), None)
        }
        _ => lost_volumes(repository, listed)
            .map_or_else(|trouble| (lost(None), Some(trouble.to_string())), |loss| (loss, None)),
    }
}

fn backup_facts(
    listed: &ListedBackup,
    (VolumeLosses { fatal: loss, is_degraded }, doubt): (VolumeLosses, Option<String>),
    size: SegmentSize,
) -> BackupFacts {
    BackupFacts {
        id: listed.id().clone(),
        is_full: listed.is_full(),
        parent: listed.parent.map(BackupIndex),
        loss,
        doubt,
        is_degraded,
        has_damaged_pages: listed.cluster().is_some_and(|facts| facts.damaged_pages > 0),
        client_time: listed.finished(),
        order: Provenance::of(&listed.record).and_then(|it| it.order).unwrap_or(listed.started()),
        position: position(listed, size),
    }
}

fn position(listed: &ListedBackup, size: SegmentSize) -> Option<Position> {
    let (facts, recorded) = (listed.cluster()?, Provenance::of(&listed.record));
    let timeline = facts.last_range().map_or(facts.timeline, |range| range.timeline);
    let history = recorded.and_then(|recorded| {
        let text = recorded.history.as_ref()?;
        HistoryFile::parse(timeline, text.as_bytes(), recorded.history_written).ok()
    });
    let segments = recorded.into_iter().flat_map(|recorded| &recorded.segments);
    Some(Position {
        kind: listed.record.origin.kind,
        start: facts.start_lsn,
        end: facts.end_lsn,
        timeline,
        has_wal: facts.wal_included,
        is_unrecorded: recorded.is_none(),
        history,
        segments: segments
            .filter_map(|it| Some((Segment::parse(it.name.as_ref(), size)?, it.fingerprint)))
            .collect(),
        server_time: recorded.and_then(|recorded| recorded.server_time),
        archives: recorded.and_then(|recorded| recorded.archives),
        standing: recorded.and_then(|recorded| recorded.standing).unwrap_or_default(),
        is_announced: false,
        compared: None,
        last_commit: None,
    })
}

/// A primary archives a `.backup` file that is named after the start of each backup.
fn mark_announced(
    backups: &mut [BackupFacts],
    inventory: &Inventory,
    files: &ArchivedFiles,
    size: SegmentSize,
) {
    let mut by_name: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (backup, listed) in backups.iter_mut().zip(&inventory.backups) {
        let (Some(position), Some(facts)) = (&mut backup.position, listed.cluster()) else {
            continue;
        };
        let segment =
            Segment { timeline: facts.timeline, number: size.segment_of(facts.start_lsn) };
        let name =
            format!("{}.{:08X}.backup", segment.file_name(size), facts.start_lsn.0 % size.bytes());
        by_name.entry(name).or_default().push(position);
    }
    for (name, mut positions) in by_name {
        if let [position] = &mut positions[..] {
            position.is_announced = position.is_unrecorded
                && name.parse().is_ok_and(|name: FileName| files.contains_key(&name));
        }
    }
}
