//! Which branch a recovery follows.

use std::ops::ControlFlow;

use jiff::Timestamp;
use postgres::Lsn;
use postgres::internal::WalEvent;

use super::{
    BackupIndex, BranchIndex, BranchName, Liveness, Planner, RecoveryRequest, Target,
    TargetTimeline, WalPlace,
};
use crate::{Result, Warning, WarningCode};

impl Planner<'_> {
    pub(super) fn choose_branch(
        &self,
        request: &RecoveryRequest<'_>,
        named: Option<BackupIndex>,
        warnings: &mut Vec<Warning>,
    ) -> Result<BranchIndex> {
        let home = named.map(|backup| self.home(backup));
        match (request.timeline, home) {
            (Some(TargetTimeline::Number(timeline)), _) => {
                let own = home.filter(|home| self[*home].timeline() == timeline);
                let own = own.filter(|home| self[*home].place != WalPlace::Foreign);
                own.map_or_else(|| self.named_branch(&BranchName::Timeline(timeline)), Ok)
            }
            (Some(TargetTimeline::Current), Some(home)) => Ok(home),
            (Some(TargetTimeline::Current), None) => {
                let branch = self.default_branch(&self.perhaps_live(), warnings)?;
                let mut backups = self.candidates(branch, request.selector);
                let newest = backups.find(|backup| self.fits(*backup, branch, request.target));
                Ok(self.home(newest.ok_or_else(|| self.no_backup(branch, request.target))?))
            }
            (_, Some(home)) if request.target == Some(&Target::Immediate) => Ok(home),
            (None, _) if let Some(Target::Time(time)) = request.target => {
                self.branch_at(*time, named, warnings)
            }
            _ => self.live_branch(named, warnings),
        }
    }

    /// The live branch, of those that a `named` backup lies on.
    fn live_branch(
        &self,
        named: Option<BackupIndex>,
        warnings: &mut Vec<Warning>,
    ) -> Result<BranchIndex> {
        let leads_there = |branch: &BranchIndex| named.is_none_or(|it| self.lies_on(it, *branch));
        let ways: Vec<_> = self.branches().filter(leads_there).collect();
        let live: Vec<_> = self.perhaps_live().into_iter().filter(leads_there).collect();
        let Some(backup) = named.filter(|_| live.is_empty()) else {
            return self.default_branch(&live, warnings);
        };
        let kept = ways.into_iter().rfind(|branch| self[*branch].state != Liveness::GivenUp);
        let branch = kept.unwrap_or(self.home(backup));
        let text = message!(
            "the live timeline branched off before {} ended, so recovery follows timeline {}",
            self[backup].id,
            self[branch].timeline()
        );
        warnings.push(Warning::harmless(WarningCode::AbandonedTimeline, text));
        Ok(branch)
    }

    /// The branch that the cluster was on at `time`, or a live one that has the same data for then.
    fn branch_at(
        &self,
        time: Timestamp,
        named: Option<BackupIndex>,
        warnings: &mut Vec<Warning>,
    ) -> Result<BranchIndex> {
        let leads_there = |branch: &BranchIndex| named.is_none_or(|it| self.lies_on(it, *branch));
        let then: Vec<_> = self.perhaps_live_at(time).into_iter().filter(leads_there).collect();
        let then = match then[..] {
            [] => return self.live_branch(named, warnings),
            [only] => only,
            _ => return self.default_branch(&then, warnings),
        };
        let live: Vec<_> = self.perhaps_live().into_iter().filter(leads_there).collect();
        let mut alike = self.alike_at(time, then, &live)?;
        // The last commits of `then` may be archived only in the first segment of its successor.
        let parting = |now: &BranchIndex| self[*now].history.parting_from(&self[then].history);
        if let Some(closest) =
            alike.iter().copied().max_by_key(parting).filter(|_| !alike.contains(&then))
        {
            alike = self.alike_at(time, closest, &alike)?;
        }
        let archived = alike.iter().rfind(|branch| self[**branch].place == WalPlace::Archived);
        let chosen = archived.filter(|_| !alike.contains(&then)).copied().unwrap_or(then);
        let number = self[chosen].timeline();
        if let ([now], []) = (&live[..], &alike[..]) {
            let text = message!(
                "at the target time the cluster was on timeline {number}, which was abandoned later\ndetail: Recovery follows that timeline, because it has the data of that time.\nhint: Confirm with --target-timeline {number}, or stay on today's history with --target-timeline {}.",
                self[*now].timeline()
            );
            warnings.push(Warning::new(WarningCode::AbandonedTimeline, text));
        } else if alike.len() < live.len() {
            let text = message!(
                "more than one timeline is in use, and they differ at the target time\ndetail: Recovery follows timeline {number}, which has the data of that time.\nhint: Make sure that it is production.{}",
                self.choices(&live)
            );
            warnings.push(Warning::new(WarningCode::SeveralLiveTimelines, text));
        }
        Ok(chosen)
    }

    /// Those of `branches` that have the same commits as `model` up to `time`.
    fn alike_at(
        &self,
        time: Timestamp,
        model: BranchIndex,
        branches: &[BranchIndex],
    ) -> Result<Vec<BranchIndex>> {
        let mut alike = Vec::new();
        for &branch in branches {
            if branch == model || !self.differ_by(model, branch, time)? {
                alike.push(branch);
            }
        }
        Ok(alike)
    }

    /// Whether one of the two had a commit by `time` that the other lacks.
    fn differ_by(&self, one: BranchIndex, other: BranchIndex, time: Timestamp) -> Result<bool> {
        let fork = self[one].history.parting_from(&self[other].history);
        for branch in [one, other] {
            // Of a branch that the archive lacks, any backup may hold one.
            let has_backup = self[branch].place != WalPlace::Archived
                && self[branch].own.iter().any(|backup| self.time(*backup) <= time);
            if has_backup || self.first_commit(branch, fork)?.is_some_and(|first| first <= time) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The time of the first commit of `branch` from `start` on.
    fn first_commit(&self, branch: BranchIndex, start: Lsn) -> Result<Option<Timestamp>> {
        let mut first = None;
        for stretch in self.stretches_from(branch, start) {
            self.wal.read(&stretch, &mut |_, event| {
                let WalEvent::Commit(_, time) = event else { return ControlFlow::Continue(()) };
                first = Some(time);
                ControlFlow::Break(())
            })?;
            if first.is_some() {
                break;
            }
        }
        Ok(first)
    }
}
