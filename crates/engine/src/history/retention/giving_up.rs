//! Giving up a branch that is not production.

use std::collections::BTreeSet;

use postgres::Lsn;
use store::internal::GivenUp;

use crate::history::{
    Agreement, BackupIndex, BranchIndex, BranchName, Liveness, Planner, WalPlace,
};
use crate::refusal::Refusal;
use crate::{Result, Warning, WarningCode};

impl Planner<'_> {
    /// What has to be recorded to give a branch up.
    pub fn give_up(&self, name: &BranchName) -> Result<Vec<GivenUp>> {
        // A run that was cut off may have removed it already.
        if let BranchName::Backup(id) = name
            && self.facts.backups.iter().all(|it| !it.id.as_str().starts_with(id))
            && self
                .facts
                .given_up
                .iter()
                .any(|it| matches!(it, GivenUp::Backup(gone) if gone.as_str().starts_with(id)))
        {
            return Ok(Vec::new());
        }
        let branch = self.named_branch(name)?;
        if let BranchName::Backup(id) = name
            && self[branch].place == WalPlace::Archived
            && let named = self.named_backup(id)?
            && let Some(position) = self[named].position.as_ref().filter(|_| self.facts.has_wal())
            && self.facts.agreement(position) != Agreement::Agrees
        {
            return self.give_up_strays(named, branch);
        }
        let stays =
            |other: &BranchIndex| *other != branch && self[*other].state != Liveness::GivenUp;
        let others: Vec<_> = self.branches().filter(stays).collect();
        let has_backup = |other: &BranchIndex| self.usable(*other).next().is_some();
        if !others.iter().any(has_backup) {
            return Err(Refusal::LastBranch(self[branch].timeline()).into());
        }
        let shared: BTreeSet<_> = others.iter().flat_map(|other| &self[*other].backups).collect();
        let own = self[branch].backups.iter().filter(|backup| !shared.contains(backup));
        let mut marks: Vec<_> = own.map(|it| GivenUp::Backup(self[*it].id.clone())).collect();
        if self[branch].place == WalPlace::Archived {
            let (timeline, own) = (self[branch].timeline(), self[branch].own.iter());
            let last = self.facts.segments_of(timeline).next_back();
            let last = last.map(|(segment, _)| self.size().start_of(segment.next().number));
            let ends = own.filter_map(|backup| Some(self[*backup].position.as_ref()?.end));
            marks.push(GivenUp::Timeline(timeline, ends.chain(last).max().unwrap_or(Lsn(0))));
        }
        Ok(marks)
    }

    /// Nothing shows that `named` is of the archive's `branch`. It may be a clone's, and then
    /// that branch is production. So only the backups of such a server are given up.
    fn give_up_strays(&self, named: BackupIndex, branch: BranchIndex) -> Result<Vec<GivenUp>> {
        let is_silent = |backup: BackupIndex| {
            self[backup].position.as_ref().is_some_and(|at| at.archives == Some(false))
                && self.is_doubtful(backup)
        };
        let is_stray = |backup: &BackupIndex| {
            self.chain(*backup).any(|it| it == named || self.home(it) == branch && is_silent(it))
        };
        if self.usable(branch).all(|backup| is_stray(&backup)) {
            return Err(Refusal::LastBranch(self[branch].timeline()).into());
        }
        let strays = self[branch].own.iter().copied().filter(is_stray);
        Ok(strays.map(|backup| GivenUp::Backup(self[backup].id.clone())).collect())
    }

    /// For after a branch was given up: standbys still take the archive's highest timeline.
    pub fn warning_for_standbys(&self) -> Option<Warning> {
        let live = self.live().into_iter().rfind(|it| self[*it].place == WalPlace::Archived)?;
        let (higher, timeline) = (self.higher_timeline(live)?, self[live].timeline());
        let text = message!(
            "the history file of timeline {higher} stays, so that its number is not used again\nhint: Until the next failover, set recovery_target_timeline = {timeline} on each standby that reads this archive."
        );
        Some(Warning::new(WarningCode::TimelinePinned, text))
    }
}
