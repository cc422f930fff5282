//! What PostgreSQL does with a plan. It finds its segments by its own rules, not by the plan's list.

use std::collections::BTreeMap;
use std::fmt;

use postgres::wal::{Segment, SegmentNumber};
use postgres::{Lsn, Timeline};
use store::BackupId;

use super::{Record, Repository, Server, rows, size};
use crate::history::{
    BackupIndex, HistoryFile, Position, RecoveryEnd, RecoveryPlan, RecoveryRequest, Target, WalFile,
};
use crate::{Result, WarningCode};

/// A server at the end of its recovery.
#[derive(Debug)]
pub struct Restored {
    pub backup: BackupId,
    pub server: Server,
    pub plan: RecoveryPlan,
    /// Why it does not start, or has data that no server ever had.
    pub failure: Option<String>,
    /// Those whose history file it can find.
    pub known_timelines: Vec<Timeline>,
}

impl Restored {
    pub fn rows(&self) -> Vec<u32> {
        rows(&self.server.log)
    }

    /// Those that make the exit status 3.
    pub fn alarms(&self) -> Vec<WarningCode> {
        self.plan.warnings.iter().filter(|it| it.needs_a_person).map(|it| it.code).collect()
    }
}

impl fmt::Display for Restored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} along {}: {:?}", self.backup, self.plan.timeline, self.rows())?;
        self.alarms().iter().try_for_each(|code| write!(f, ", {code}"))?;
        self.failure.iter().try_for_each(|failure| write!(f, ", but {failure}"))
    }
}

impl Repository {
    pub fn restore(&self, request: &RecoveryRequest<'_>) -> Result<Restored> {
        Ok(self.replay(self.planner().plan_recovery(request)?))
    }

    pub fn replay(&self, plan: RecoveryPlan) -> Restored {
        let backup = &self.facts.backups[plan.backup.0];
        let (position, source) = (backup.position.as_ref().unwrap(), &self.contents[&backup.id].1);
        let mut histories = BTreeMap::new();
        for (timeline, text) in &plan.histories {
            histories
                .insert(*timeline, HistoryFile::parse(*timeline, text.as_bytes(), None).unwrap());
        }
        if position.has_wal || position.timeline == Timeline(1) {
            histories.insert(position.timeline, source.history.clone());
        }
        if plan.uses_archive {
            histories.extend(self.facts.histories.clone());
        }
        let history = histories.get(&plan.last_timeline).cloned();
        let mut server = Server {
            history: history.unwrap_or(HistoryFile::alone(plan.last_timeline)),
            log: source.log.iter().take_while(|it| it.lsn < position.start).cloned().collect(),
            checkpoint: position.start,
            is_standby: true,
            copied: None,
            archives: false,
            is_stalled: false,
        };
        let is_reached = self.recover(&mut server, &plan, position, source);
        let failure = match () {
            _ if !self.is_sound(plan.backup) => Some("its chain is broken"),
            _ if server.end() < position.end => Some("it does not become consistent"),
            _ if !server.continues(
                &source.log[..source.log.partition_point(|it| it.lsn < position.end)],
            ) =>
            {
                Some("it replays other WAL than the backup's")
            }
            _ if !is_reached => Some("the WAL ends before the target"),
            _ => None,
        };
        let (backup, known_timelines) = (backup.id.clone(), histories.into_keys().collect());
        Restored { backup, server, plan, failure: failure.map(Into::into), known_timelines }
    }

    pub fn is_sound(&self, backup: BackupIndex) -> bool {
        let backup = &self.facts.backups[backup.0];
        backup.loss.is_none() && backup.parent.is_none_or(|parent| self.is_sound(parent))
    }

    /// Says whether it has reached its target.
    fn recover(
        &self,
        server: &mut Server,
        plan: &RecoveryPlan,
        position: &Position,
        source: &Server,
    ) -> bool {
        let mut lowest = Timeline(0);
        for number in (size().segment_of(position.start).0..).map(SegmentNumber) {
            // The newest timeline that has begun by then and has the file, but never an older one
            // than that of the file before.
            let spans: Vec<_> = server.history.spans().collect();
            let begun = spans.iter().rev().filter(|it| size().segment_of(it.start) <= number);
            let found = begun.take_while(|it| it.timeline >= lowest).find_map(|span| {
                let segment = Segment { timeline: span.timeline, number };
                Some((span.timeline, self.fetch(segment, plan, position, source)?))
            });
            let Some((timeline, records)) = found else { break };
            lowest = timeline;
            for record in records.iter().filter(|record| record.lsn >= position.start) {
                if record.previous != server.log.last().map(|last| last.time) {
                    return plan.end == RecoveryEnd::EndOfWal;
                }
                if matches!(plan.end, RecoveryEnd::Before(end) if record.lsn >= end) {
                    return true;
                }
                server.log.push(record.clone());
                match plan.end {
                    RecoveryEnd::After(end) | RecoveryEnd::Awaiting(Target::Lsn(end))
                        if record.lsn >= end =>
                    {
                        return true;
                    }
                    RecoveryEnd::EndOfBackup if record.end >= position.end => return true,
                    _ => {}
                }
            }
            if server.end() < size().start_of(SegmentNumber(number.0 + 1)) {
                break;
            }
        }
        plan.end == RecoveryEnd::EndOfWal
    }

    /// From the archive, or else from `pg_wal`.
    fn fetch<'a>(
        &'a self,
        segment: Segment,
        plan: &RecoveryPlan,
        position: &Position,
        source: &'a Server,
    ) -> Option<&'a [Record]> {
        if let Some(records) =
            self.files.get(&WalFile::whole(segment)).filter(|_| plan.uses_archive)
        {
            return Some(records);
        }
        if let Some(tail) = plan.tail.iter().chain(&plan.forks).find(|it| it.segment == segment) {
            let records = tail.source.map_or(&[][..], |file| &self.files[&file]);
            let end = tail.end.unwrap_or(Lsn(u64::MAX));
            return Some(&records[..records.partition_point(|record| record.lsn < end)]);
        }
        let is_brought = position.has_wal
            && segment.number <= position.last_segment(size()).number
            && source.history.segment(segment.number, size()) == segment;
        is_brought.then(|| source.records_in(segment.number))
    }
}
