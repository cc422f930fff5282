//! Where a stream starts, and what it has to agree with.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use postgres::internal::{SegmentPages, WalEvent, end_of_recovery};
use postgres::wal::{self, Reader, Segment, SegmentNumber};
use postgres::{Lsn, Timeline};
use store::internal::ReceivedSegment;

use super::sender::WalSender;
use crate::Result;
use crate::history::HistoryFile;
use crate::refusal::Refusal;
use crate::survey::Survey;

pub struct StreamPlan {
    /// Each is tried if the server no longer has the one before it.
    pub(super) starts: Vec<Segment>,
    /// What is fetched first, as far as the server has it. The first is the archive's last segment,
    /// which proves the server. The others are the archive's gaps, the newest first.
    pub(super) detours: Vec<Detour>,
    /// The archive's segments on the server's way, and when each was finished. The last is streamed
    /// again: only that shows a copy of production, which has its identity and its timeline.
    archived: BTreeMap<Segment, Timestamp>,
    /// The logs that the stream has yet to be compared with.
    pub(super) received: BTreeMap<Segment, ReceivedSegment>,
    /// The archive's, and those that are on their way there.
    known: Vec<HistoryFile>,
    lacking: Vec<HistoryFile>,
    /// What backups tell of the births of timelines.
    births: BTreeMap<Timeline, Timestamp>,
}

/// WAL that lies before the stream's start.
pub(super) struct Detour {
    /// Each is tried if the server no longer has the one before it.
    pub starts: Vec<Segment>,
    pub end: SegmentNumber,
}

impl StreamPlan {
    /// Fails if the server's WAL does not fit the archive. Only otherwise does it get our slot.
    /// `has_followed` says whether an earlier connection has found production at its address.
    pub fn new(survey: Survey<'_>, sender: &WalSender<'_>, has_followed: bool) -> Result<Self> {
        let (facts, size, history) = (&survey.facts, sender.size, &sender.history);
        let on_the_way =
            facts.segments.iter().filter(|(it, _)| history.segment(it.number, size) == **it);
        let archived = BTreeMap::from_iter(on_the_way.map(|(it, file)| (*it, file.finished)));
        let last = archived.keys().copied().max_by_key(|segment| segment.number);
        if let Some(last) = last.filter(|it| size.start_of(it.next().number) > sender.end) {
            let name = last.file_name(size);
            // It may have finished that since it was asked.
            let now = sender.session.row("IDENTIFY_SYSTEM")?.parse(2)?;
            match size.start_of(last.next().number) > now {
                true if sender.is_standby => {
                    fail!(Server, "the standby is behind the archive, which has {name}")
                }
                true => fail!(
                    Refused,
                    "the archive has {name}, which this server has not finished\nhint: Check whether this is production, and not a copy of it."
                ),
                false => {}
            }
        }
        let planner = survey.planner();
        let branches = planner.branches().map(|branch| &planner[branch]);
        let ours = branches.filter(|branch| !branch.history.clashes_with(history));
        let births = BTreeMap::from_iter(
            ours.filter_map(|branch| Some((branch.timeline(), branch.birth()?))),
        );
        let is_new = history.fork().is_some() && !births.contains_key(&history.timeline());
        if is_new && !has_followed && sender.has_archiving_off && survey.production_archives() {
            fail!(
                Refused,
                "this server looks like a restored copy\ndetail: It has archive_mode = off, unlike production, and a timeline that the repository does not know.\nhint: If it is production now, turn its archiving on, or take a backup of it."
            );
        }
        let mut plan = Self {
            starts: Vec::new(),
            detours: Vec::new(),
            archived,
            received: BTreeMap::new(),
            known: facts.histories.values().cloned().collect(),
            lacking: Vec::new(),
            births,
        };
        plan.add_history(history.timeline(), sender)?;
        let resumed = last.into_iter().flat_map(|last| [last.number, last.next().number]);
        let unfinished =
            facts.partials.keys().filter(|it| history.segment(it.number, size) == **it);
        let resumed = BTreeSet::from_iter(
            resumed.chain(unfinished.map(|it| it.number).max().filter(|_| last.is_none())),
        );
        let held = [sender.hold_wal()?, sender.end].map(|lsn| size.segment_of(lsn));
        let later = held.into_iter().filter(|number| Some(number) > resumed.last());
        let numbers = BTreeSet::from_iter(resumed.iter().copied().chain(later));
        // A promoted standby does not archive what its primary had left.
        let on_the_way = |number| history.segment(number, size);
        let stored = Vec::from_iter(BTreeSet::from_iter(plan.archived.keys().map(|it| it.number)));
        let gaps = stored.windows(2).rev().filter_map(|pair| {
            let (first, end) = (on_the_way(pair[0]).next().number, pair[1]);
            // Our slot may have kept the rest of it.
            let kept = Some(held[0]).filter(|it| first < *it && *it < end);
            let starts = [first].into_iter().chain(kept).map(on_the_way).collect();
            (first < end && !facts.has_expired(on_the_way(first))).then_some(Detour { starts, end })
        });
        plan.detours = gaps.collect();
        if let Some(last) = last.filter(|_| !plan.detours.is_empty()) {
            plan.detours.insert(0, Detour { starts: vec![last], end: last.next().number });
        }
        plan.starts = numbers.into_iter().map(|number| history.segment(number, size)).collect();
        Ok(Self { received: survey.wal.received, ..plan })
    }

    pub(super) fn is_archived(&self, segment: Segment) -> bool {
        self.archived.contains_key(&segment)
    }

    /// Whether the archive goes on after `segment`, so that its lack is known.
    pub(super) fn is_passed(&self, segment: Segment) -> bool {
        self.archived.keys().any(|it| it.number >= segment.number)
    }

    /// When the last archived segment up to `segment` was finished.
    pub(super) fn complete_until(&self, segment: Segment) -> Timestamp {
        let earlier = self.archived.iter().filter(|(it, _)| it.number <= segment.number);
        earlier.map(|(_, finished)| *finished).max().unwrap_or(Timestamp::UNIX_EPOCH)
    }

    /// Fails if the archive has another history for `timeline` or one of its ancestors.
    pub(super) fn add_history(&mut self, timeline: Timeline, sender: &WalSender<'_>) -> Result<()> {
        let history = sender.history_of(timeline)?;
        if let Some(theirs) = self.known.iter().find(|known| known.clashes_with(&history)) {
            return Err(Refusal::OtherHistory { ours: timeline, theirs: theirs.timeline() }.into());
        }
        for (step, _) in history.ends().filter(|(step, _)| *step != Timeline(1)) {
            // A server need not have the files of its ancestors.
            if self.known.iter().all(|known| known.timeline() != step)
                && let Ok(history) = sender.history_of(step)
            {
                self.known.push(history.clone());
                self.lacking.push(history);
            }
        }
        Ok(())
    }

    /// Those that the archive needs before it gets `wal` of `timeline`, the oldest first. The server
    /// does not tell their times. Each gets the earliest sign of its timeline, at the latest `sent`.
    pub(super) fn take_histories(
        &mut self,
        timeline: Timeline,
        wal: &[u8],
        sent: Timestamp,
    ) -> Vec<(HistoryFile, Timestamp)> {
        let mut due = Vec::from_iter(self.lacking.extract_if(.., |it| it.timeline() <= timeline));
        due.sort_by_key(HistoryFile::timeline);
        let (mut born, mut dated) = (sent, Vec::new());
        for history in due.into_iter().rev() {
            let fork = history.fork().map(|(_, lsn)| lsn);
            let mut padded = wal.to_vec();
            padded.resize(wal.len().next_multiple_of(postgres::wal::PAGE_BYTES as usize), 0);
            let first = fork.and_then(|fork| first_time_from(&padded, fork));
            let signs = first.into_iter().chain(self.births.get(&history.timeline()).copied());
            born = signs.fold(born, Ord::min);
            dated.push((history, born));
        }
        dated.reverse();
        dated
    }
}

/// The time of the record that starts a timeline at `fork`, or else of its first commit in `segment`.
/// A commit may come long after, and that would hide that the old timeline has gone on beside it.
fn first_time_from(segment: &[u8], fork: Lsn) -> Option<Timestamp> {
    let mut pages = SegmentPages::new(segment)?;
    let mut reader = Reader::new(pages.start(), wal::identify(segment).ok()?.1);
    let mut born = None;
    while let Some(record) = reader.next(&mut pages) {
        match WalEvent::of(&record) {
            _ if record.lsn < fork => {}
            WalEvent::Commit(_, time) => return Some(born.unwrap_or(time).min(time)),
            _ => born = born.or(end_of_recovery(&record)),
        }
    }
    born
}
