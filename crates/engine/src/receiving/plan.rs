//! Where a stream starts, and what it has to agree with.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use postgres::Timeline;
use postgres::wal::Segment;
use store::internal::{Commit, ReceivedSegment};

use super::sender::WalSender;
use crate::Result;
use crate::history::HistoryFile;
use crate::refusal::Refusal;
use crate::survey::Survey;

pub struct StreamPlan {
    /// Each is tried if the server no longer has the one before it.
    pub(super) starts: Vec<Segment>,
    /// The archive's last on the server's way. It is streamed again: only that shows a copy of
    /// production, which has its identity and its timeline.
    last_archived: Option<Segment>,
    /// When that was finished.
    pub(super) complete_until: Timestamp,
    /// The logs that the stream has yet to be compared with.
    pub(super) received: BTreeMap<Segment, ReceivedSegment>,
    /// The archive's, and those that are on their way there.
    known: Vec<HistoryFile>,
    lacking: Vec<HistoryFile>,
    /// What backups tell of the births of timelines.
    births: BTreeMap<Timeline, Timestamp>,
}

impl StreamPlan {
    /// Fails if the server's WAL does not fit the archive. Only otherwise does it get our slot.
    pub fn new(survey: Survey<'_>, sender: &WalSender<'_>) -> Result<Self> {
        let (facts, size, history) = (&survey.facts, sender.size, &sender.history);
        let on_the_way =
            facts.segments.iter().filter(|(it, _)| history.segment(it.number, size) == **it);
        let last = on_the_way.max_by_key(|(segment, _)| segment.number);
        if let Some((last, _)) = last.filter(|(it, _)| size.start_of(it.next().number) > sender.end)
        {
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
        let births = ours.filter_map(|branch| Some((branch.timeline(), branch.birth()?))).collect();
        let mut plan = Self {
            starts: Vec::new(),
            last_archived: last.map(|(segment, _)| *segment),
            complete_until: last.map_or(Timestamp::UNIX_EPOCH, |(_, file)| file.finished),
            received: BTreeMap::new(),
            known: facts.histories.values().cloned().collect(),
            lacking: Vec::new(),
            births,
        };
        plan.add_history(history.timeline(), sender)?;
        let resumed =
            plan.last_archived.into_iter().flat_map(|last| [last.number, last.next().number]);
        let unfinished =
            facts.partials.keys().filter(|it| history.segment(it.number, size) == **it);
        let resumed = BTreeSet::from_iter(
            resumed.chain(unfinished.map(|it| it.number).max().filter(|_| last.is_none())),
        );
        let held = [sender.hold_wal()?, sender.end].map(|lsn| size.segment_of(lsn));
        let later = held.into_iter().filter(|number| Some(number) > resumed.last());
        let numbers = BTreeSet::from_iter(resumed.iter().copied().chain(later));
        plan.starts = numbers.into_iter().map(|number| history.segment(number, size)).collect();
        Ok(Self { received: survey.wal.received, ..plan })
    }

    pub(super) fn is_archived(&self, segment: Segment) -> bool {
        Some(segment) == self.last_archived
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
            let first = Commit::all_in(&padded).find(|commit| Some(commit.lsn) >= fork);
            let signs = first
                .map(|commit| commit.time)
                .into_iter()
                .chain(self.births.get(&history.timeline()).copied());
            born = signs.fold(born, Ord::min);
            dated.push((history, born));
        }
        dated.reverse();
        dated
    }
}
