//! Which branches a server still writes to.
//!
//! The birth of a branch ends the one before it, as in a failover or a recovery. If that one is
//! used afterwards, as after a rehearsal, both are live. Only here are two servers' clocks compared.

use jiff::Timestamp;
use postgres::Lsn;
use store::SourceKind;

use super::{BackupIndex, BranchIndex, LastCommit, Liveness, Planner};

/// Whether a branch was used after some time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BranchUse {
    Later,
    NotLater,
    Unknown,
}

impl Planner<'_> {
    pub(super) fn judge_liveness(&mut self) {
        for (branch, state) in self.endings(Timestamp::MAX) {
            self.branches[branch.0].state = state;
        }
    }

    /// In the order of their birth.
    pub fn live(&self) -> Vec<BranchIndex> {
        self.branches().filter(|branch| self[*branch].state == Liveness::Live).collect()
    }

    /// The branches that were live at `time`, or may have been. A recovery has the keys at hand,
    /// so what it still cannot read is a doubt.
    pub(super) fn perhaps_live_at(&self, time: Timestamp) -> Vec<BranchIndex> {
        let mut ended = self.endings(time);
        ended.retain(|(_, state)| matches!(state, Liveness::Ended(_)));
        self.born_by(time).filter(|branch| ended.iter().all(|(other, _)| other != branch)).collect()
    }

    /// The same for now.
    pub(super) fn perhaps_live(&self) -> Vec<BranchIndex> {
        self.perhaps_live_at(Timestamp::MAX)
    }

    fn born_by(&self, time: Timestamp) -> impl Iterator<Item = BranchIndex> {
        let is_kept = |branch: &BranchIndex| self[*branch].state != Liveness::GivenUp;
        let is_past_of_heir = move |branch: BranchIndex| {
            self.branches().filter(is_kept).any(|heir| self.left_at(heir, branch) > Some(time))
        };
        self.branches().filter(move |branch| {
            self[*branch].birth() <= Some(time) && (is_kept(branch) || is_past_of_heir(*branch))
        })
    }

    /// When the way of `heir` left `ancestor`, if it led through that.
    fn left_at(&self, heir: BranchIndex, ancestor: BranchIndex) -> Option<Timestamp> {
        let history = &self[heir].history;
        let mut steps = history.ends().zip(history.ends().skip(1));
        let ((child, _), _) = steps.find(|(_, parent)| parent.0 == self[ancestor].timeline())?;
        let archived = self.facts.histories.get(&child).filter(|_| child != history.timeline());
        archived.unwrap_or(history).written.filter(|_| self.descends_from(heir, ancestor))
    }

    /// The branches that had ended by `time`, and how.
    fn endings(&self, time: Timestamp) -> Vec<(BranchIndex, Liveness)> {
        let (mut live, mut endings) = (Vec::<BranchIndex>::new(), Vec::new());
        for new in self.born_by(time) {
            // Of several, it takes the place of its parent only. The others are still in doubt.
            let (parent, is_alone) = (self[new].history.fork().map(|fork| fork.0), live.len() == 1);
            live.retain(|old| {
                let is_replaced = is_alone || parent == Some(self[*old].timeline());
                let Some(birth) = self[new].birth().filter(|_| is_replaced) else { return true };
                match self.use_after(*old, new, birth) {
                    BranchUse::Later => return true,
                    BranchUse::NotLater => endings.push((*old, Liveness::Ended(new))),
                    BranchUse::Unknown => endings.push((*old, Liveness::PerhapsEnded(new))),
                }
                false
            });
            live.push(new);
        }
        endings
    }

    /// Whether `branch` was used after `time`, beyond what it shares with `rival`.
    pub(super) fn use_after(
        &self,
        branch: BranchIndex,
        rival: BranchIndex,
        time: Timestamp,
    ) -> BranchUse {
        let fork = self[branch].history.parting_from(&self[rival].history);
        let shows_a_primary = |backup: &BackupIndex| {
            let position = self[*backup].position.as_ref();
            position.is_some_and(|at| at.kind == SourceKind::Primary && at.end > fork)
                && self.time(*backup) > time
                && !self.facts.is_given_up(*backup)
        };
        if self[branch].birth() > Some(time) || self[branch].own.iter().any(shows_a_primary) {
            return BranchUse::Later;
        }
        match self.last_commit(branch, fork, time) {
            LastCommit::Is(commit) if commit.time > time => BranchUse::Later,
            LastCommit::Unreadable => BranchUse::Later,
            LastCommit::Unknown => BranchUse::Unknown,
            _ => BranchUse::NotLater,
        }
    }

    /// The last commit of `branch` from `fork` on, in the files that were finished after `time`.
    pub(super) fn last_commit(
        &self,
        branch: BranchIndex,
        fork: Lsn,
        time: Timestamp,
    ) -> LastCommit {
        let files = self.files_backwards(branch, self.size().segment_of(fork));
        let later = files.take_while(|(_, found)| found.finished > time);
        let found = later.map(|(file, _)| self.wal.last_commit(file));
        match found.into_iter().find(|found| *found != LastCommit::None) {
            Some(LastCommit::Is(commit)) if commit.lsn < fork => LastCommit::None,
            found => found.unwrap_or(LastCommit::None),
        }
    }
}
