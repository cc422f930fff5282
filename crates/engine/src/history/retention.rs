//! What may go. An [`Expiry`] is the proof that deleting asks for, and only this module makes one.

mod expiry;
mod giving_up;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use postgres::wal::SegmentNumber;
use postgres::{Lsn, Timeline};
use store::BackupId;
use store::repository::{RepositoryError, Selector};

pub use self::expiry::Expiry;
use self::expiry::Island;
use super::calendar::{CalendarRules, Dated};
use super::health::ARCHIVER_LAG_MAX;
use super::{BackupIndex, BranchIndex, Liveness, Planner, WalPlace};
use crate::Result;

/// What to keep. Whatever any rule keeps stays; with no rule, all that is not named or given up.
#[derive(Clone, Debug, Default)]
pub struct RetentionRules {
    /// On each live branch, this many good full backups, and all that came after the oldest of them.
    pub keep_full: Option<usize>,
    /// All that restoring to any moment in this time needs.
    pub keep_within: Option<Duration>,
    /// The newest backup of some periods. With any of these, ancestors keep no continuous WAL.
    pub calendar: CalendarRules,
    /// The backups that the user holds, each with the reason that it stays.
    pub held: Vec<(BackupId, String)>,
    /// The ids of backups to remove, or the starts of them.
    pub named: Vec<String>,
    /// Whether every backup that cannot be restored counts as named.
    pub removes_broken: bool,
    /// The backups that mounts are reading, each with the reason that it stays.
    pub pinned: Vec<(BackupId, String)>,
    /// The backups and the debris that a store will not delete. They stay even if they are named.
    pub locked: Vec<BackupId>,
    /// The interrupted takes that stay for now, unless they are named.
    pub resumable: Vec<BackupId>,
}

/// For each backup that stays, why.
#[derive(Default)]
struct Keeping {
    reasons: BTreeMap<BackupIndex, Vec<String>>,
    relied_on: Vec<BackupIndex>,
}

impl Keeping {
    fn keep(&mut self, backups: impl IntoIterator<Item = BackupIndex>, why: &str) {
        for backup in backups {
            let reasons = self.reasons.entry(backup).or_default();
            reasons.extend(reasons.iter().all(|known| known != why).then(|| why.into()));
        }
    }

    /// For a reason that is worth telling only where there is no other.
    fn keep_otherwise(&mut self, backups: impl IntoIterator<Item = BackupIndex>, why: &str) {
        for backup in backups {
            self.reasons.entry(backup).or_insert_with(|| vec![why.into()]);
        }
    }

    fn rely_on(&mut self, backups: impl IntoIterator<Item = BackupIndex>, why: &str) {
        for backup in backups {
            self.keep([backup], why);
            self.relied_on.push(backup);
        }
    }
}

impl Planner<'_> {
    /// Nothing may be writing to the repository.
    pub fn expiry(&self, rules: &RetentionRules, now: Timestamp) -> Result<Expiry> {
        let (named, mut debris) = self.named_for_removal(rules)?;
        let mut keeping = Keeping::default();
        let guarded: Vec<_> = self.branches().filter(|it| self.may_be_production(*it)).collect();
        for &branch in &guarded {
            self.keep_newest(branch, &named, guarded.len() > 1, &mut keeping);
        }
        if let Some(count) = rules.keep_full {
            self.keep_full(count, &guarded, &mut keeping);
        }
        if let Some(within) = rules.keep_within {
            self.keep_since(self.since(within, now), &guarded, &mut keeping);
        }
        // With nothing to restore, or nothing newer, a backup stays: its trouble may pass.
        let is_hopeless = keeping.relied_on.is_empty();
        let has_calendar = !rules.calendar.is_empty();
        let has_rule = rules.keep_full.is_some() || rules.keep_within.is_some() || has_calendar;
        let unnamed = self.order.iter().copied().filter(|backup| !named.contains(backup));
        let is_newest = |backup: &BackupIndex| {
            guarded.iter().any(|branch| self[*branch].backups.last() == Some(backup))
        };
        keeping.keep_otherwise(
            unnamed.filter(|it| !has_rule || is_hopeless || is_newest(it)),
            "it is not named",
        );
        keeping.reasons.retain(|backup, _| {
            let is_broken = named.contains(backup) && self.problem(*backup).is_some();
            (is_hopeless || !self.facts.is_given_up(*backup)) && !is_broken
        });
        let find = |id: &BackupId| self.order.iter().copied().find(|it| self[*it].id == *id);
        let pinned = Vec::from_iter(rules.pinned.iter().filter_map(|(id, _)| find(id)));
        rules.pinned.iter().for_each(|(id, why)| keeping.keep(find(id), why));
        let mut continuous = BTreeSet::from_iter(keeping.reasons.keys().copied());
        self.keep_periods(rules.calendar, &guarded, &named, &mut keeping);
        rules.held.iter().for_each(|(id, why)| keeping.keep(find(id), why));
        self.keep_ancestors(&mut keeping);
        if let Some((backup, reasons)) = keeping.reasons.iter().find(|(it, _)| named.contains(it)) {
            let (id, why) = (self[*backup].id.clone(), reasons[0].clone());
            let hinted = reasons.iter().rfind(|why| why.contains("\nhint: ")).cloned();
            return Err(RepositoryError::Needed { id, why: hinted.unwrap_or(why) }.into());
        }
        let locked = Vec::from_iter(rules.locked.iter().filter_map(find));
        keeping.keep(locked.iter().copied(), "it is locked");
        self.keep_ancestors(&mut keeping);
        debris.retain(|id| !rules.locked.contains(id));
        if !has_calendar {
            continuous = continuous.iter().chain(&locked).flat_map(|it| self.chain(*it)).collect();
        }
        let stays = continuous.iter().copied().filter(|it| !self.facts.is_given_up(*it));
        let first_segment = self.first_needed(stays.chain(pinned.iter().copied()), &guarded);
        let apart = keeping.reasons.keys().filter(|backup| !continuous.contains(backup));
        let held = rules.held.iter().filter_map(|(id, _)| find(id));
        let islands = apart.copied().chain(held).filter_map(|it| self.island(it)).collect();
        let mut cuts = if is_hopeless { BTreeMap::new() } else { self.cuts() };
        for branch in &self.branches {
            if pinned.iter().any(|backup| branch.backups.contains(backup)) {
                cuts.remove(&branch.timeline());
            }
        }
        let backups = (0..self.facts.backups.len()).rev().map(BackupIndex);
        Ok(Expiry {
            backups: backups.filter(|backup| !keeping.reasons.contains_key(backup)).collect(),
            debris,
            kept: keeping.reasons,
            relied_on: keeping.relied_on,
            first_segment,
            cuts,
            islands,
        })
    }

    fn keep_ancestors(&self, keeping: &mut Keeping) {
        for backup in (0..self.facts.backups.len()).rev().map(BackupIndex) {
            if keeping.reasons.contains_key(&backup) {
                keeping.keep_otherwise(
                    self[backup].parent,
                    &format!("{} builds on it", self[backup].id),
                );
            }
        }
    }

    /// The backups that the user has named, and the debris.
    fn named_for_removal(
        &self,
        rules: &RetentionRules,
    ) -> Result<(BTreeSet<BackupIndex>, Vec<BackupId>)> {
        let is_named = |id: &BackupId| rules.named.iter().any(|text| text == id.as_str());
        if let Some((id, why)) = self.doubts().find(|(id, _)| !is_named(id)) {
            return Err(RepositoryError::Unreadable { id: id.clone(), why: why.into() }.into());
        }
        let unfinished = self.facts.unfinished.iter().map(|(id, _)| id.clone());
        let debris: Vec<_> =
            unfinished.filter(|id| is_named(id) || !rules.resumable.contains(id)).collect();
        let is_broken = |backup: &BackupIndex| rules.removes_broken && self.is_lost(*backup);
        let mut named: BTreeSet<_> = self.order.iter().copied().filter(is_broken).collect();
        for text in rules.named.iter().filter(|text| debris.iter().all(|id| id.as_str() != *text)) {
            named.insert(self.select(Selector::parse(text))?.0);
        }
        Ok((named, debris))
    }

    /// A branch that only backups show to have ended may be a production that was idle.
    pub(super) fn may_be_production(&self, branch: BranchIndex) -> bool {
        let mut state = self[branch].state;
        while let Liveness::Ended(successor) = state
            && self.facts.has_wal()
            && self[successor].place != WalPlace::Archived
        {
            if self[branch].place != WalPlace::Archived {
                return false;
            }
            state = self[successor].state;
        }
        matches!(state, Liveness::Live | Liveness::PerhapsEnded(_))
    }

    /// One that was given up is about to go, even if its branch is live again.
    fn can_rely_on(&self, backup: BackupIndex, branch: BranchIndex) -> bool {
        !self.facts.is_given_up(backup) && self.is_usable(backup, branch)
    }

    /// Newest first.
    fn usable(&self, branch: BranchIndex) -> impl Iterator<Item = BackupIndex> {
        self[branch].backups.iter().rev().copied().filter(move |it| self.can_rely_on(*it, branch))
    }

    /// Newest first: the backups that count for the rules.
    fn good(&self, branch: BranchIndex) -> impl Iterator<Item = BackupIndex> {
        self[branch].backups.iter().rev().copied().filter(move |it| self.is_good(*it, branch))
    }

    fn is_good(&self, backup: BackupIndex, branch: BranchIndex) -> bool {
        let is_flawed = |it: BackupIndex| self[it].has_damaged_pages || self[it].is_degraded;
        self.can_rely_on(backup, branch) && !self.chain(backup).any(is_flawed)
    }

    fn keep_newest(
        &self,
        branch: BranchIndex,
        named: &BTreeSet<BackupIndex>,
        has_rival: bool,
        keeping: &mut Keeping,
    ) {
        // Naming its backups is a way to give up a branch that has nothing else.
        let may_go = has_rival && self[branch].place != WalPlace::Archived;
        let stays = |backup: &BackupIndex| !(may_go && named.contains(backup));
        keeping.rely_on(
            self.usable(branch).find(stays),
            "it is the newest backup that can be restored\nhint: Take a newer backup first.",
        );
        let is_archived = self[branch].place == WalPlace::Archived;
        let fitting = self.good(branch).find(|backup| is_archived && !self.is_doubtful(*backup));
        for (backup, why) in [
            (self.good(branch).find(stays), "it is the best backup for its timeline"),
            (fitting, "it is the newest backup that is known to fit the archive"),
        ] {
            keeping.keep_otherwise(backup, why);
            keeping.relied_on.extend(backup);
        }
    }

    /// On each guarded branch, and among all: a recovery to an earlier time must not cost the months
    /// that it has left behind.
    fn keep_periods(
        &self,
        rules: CalendarRules,
        guarded: &[BranchIndex],
        named: &BTreeSet<BackupIndex>,
        keeping: &mut Keeping,
    ) {
        let dated = |backup: BackupIndex, branch: BranchIndex| Dated {
            backup,
            time: self.time(backup),
            is_usable: self.is_usable(backup, branch),
            is_good: self.is_good(backup, branch),
        };
        let may_stay = |it: &&BackupIndex| {
            !(self.facts.is_given_up(**it) || named.contains(it) && self.problem(**it).is_some())
        };
        let on = |branch: &BranchIndex| {
            self[*branch]
                .backups
                .iter()
                .rev()
                .filter(may_stay)
                .map(|it| dated(*it, *branch))
                .collect()
        };
        let all = self.order.iter().rev().filter(may_stay);
        let all: Vec<_> = all.map(|backup| dated(*backup, self.home(*backup))).collect();
        for backups in guarded.iter().map(on).chain([all]) {
            for (backup, why) in rules.choose(&backups) {
                keeping.rely_on([backup], &why);
            }
        }
    }

    fn island(&self, backup: BackupIndex) -> Option<Island> {
        let (position, size) = (self[backup].position.as_ref()?, self.size());
        Some(Island {
            numbers: size.segment_of(position.start)..=position.last_segment(size).number,
            timelines: self[self.home(backup)].history.ends().map(|(it, _)| it).collect(),
        })
    }

    fn keep_full(&self, count: usize, guarded: &[BranchIndex], keeping: &mut Keeping) {
        const WHY: &str = "--keep-full keeps it";
        let mut firsts = Vec::new();
        for &branch in guarded {
            let fulls = self.good(branch).filter(|backup| self[*backup].is_full).take(count);
            let fulls: Vec<_> = fulls.collect();
            let first = fulls.last().copied().filter(|_| fulls.len() == count);
            keeping.rely_on(fulls, WHY);
            keeping.keep(from(&self[branch].backups, first), WHY);
            firsts.push(first);
        }
        keeping.keep(self.abandoned_after(&firsts, guarded), WHY);
    }

    fn keep_since(&self, since: Timestamp, guarded: &[BranchIndex], keeping: &mut Keeping) {
        const WHY: &str = "--keep-within keeps it";
        let was_live = |branch: &BranchIndex| match self[*branch].state {
            Liveness::Ended(successor) => self[successor].birth() >= Some(since),
            _ => false,
        };
        let ended = self.branches().filter(was_live);
        let mut firsts = Vec::new();
        for branch in guarded.iter().copied().chain(ended) {
            // Without a good one from before, any backup of that branch may be the one needed.
            let is_base = |it: &BackupIndex| self.time(*it) <= since && self.is_good(*it, branch);
            let base = self[branch].backups.iter().copied().rfind(is_base);
            keeping.rely_on(base, WHY);
            keeping.keep(from(&self[branch].backups, base), WHY);
            firsts.push(base.or(self[branch].backups.first().copied()));
        }
        keeping.keep(self.abandoned_after(&firsts, guarded), WHY);
        keeping.keep(self.order.iter().copied().filter(|it| self.time(*it) >= since), WHY);
    }

    /// The backups off the `guarded` branches that come after any of `firsts`, or all for a `None`.
    fn abandoned_after(
        &self,
        firsts: &[Option<BackupIndex>],
        guarded: &[BranchIndex],
    ) -> Vec<BackupIndex> {
        let on_guarded: BTreeSet<_> = guarded.iter().flat_map(|it| &self[*it].backups).collect();
        let is_early =
            |backup: &&BackupIndex| !firsts.contains(&None) && !firsts.contains(&Some(**backup));
        let later = self.order.iter().skip_while(is_early);
        later.filter(|backup| !on_guarded.contains(backup)).copied().collect()
    }

    /// A clock that has jumped ahead must not empty the repository. So time stops soon after the
    /// last sign of a server.
    fn since(&self, within: Duration, now: Timestamp) -> Timestamp {
        let seen = self.branches().filter_map(|branch| self.last_seen(branch)).max();
        let latest = seen.and_then(|seen| seen.checked_add(ARCHIVER_LAG_MAX).ok()).unwrap_or(now);
        now.min(latest).checked_sub(within).unwrap_or(Timestamp::MIN)
    }

    fn first_needed(
        &self,
        kept: impl Iterator<Item = BackupIndex>,
        guarded: &[BranchIndex],
    ) -> SegmentNumber {
        let starts = kept.filter_map(|backup| Some(self[backup].position.as_ref()?.start));
        // Without a backup here, the WAL is for backups that lie elsewhere.
        let start = starts.min().unwrap_or(Lsn(0));
        // Its standbys may be all that such a branch has.
        let has_no_backup = |branch: &&BranchIndex| self.usable(**branch).next().is_none();
        let forks = guarded.iter().filter(has_no_backup);
        let forks = forks.map(|it| self[*it].history.fork().map_or(Lsn(0), |(_, switch)| switch));
        // The last segment stays, as the sign that a server archives here.
        let last = self.facts.segments.keys().map(|segment| segment.number).max();
        last.into_iter().fold(self.size().segment_of(forks.fold(start, Lsn::min)), Ord::min)
    }

    /// For each timeline that was given up, the first segment that no other branch needs.
    pub fn cuts(&self) -> BTreeMap<Timeline, SegmentNumber> {
        let (given_up, others): (Vec<_>, Vec<_>) =
            self.branches.iter().partition(|branch| branch.state == Liveness::GivenUp);
        let cut = |timeline: Timeline| {
            let ways = others.iter().filter(|branch| branch.place != WalPlace::Foreign);
            let ends =
                ways.flat_map(|branch| branch.history.ends()).filter(|end| end.0 == timeline);
            let needed = ends.map(|(_, end)| end.0.div_ceil(self.size().bytes())).max();
            (timeline, SegmentNumber(needed.unwrap_or(0)))
        };
        let archived = given_up.iter().filter(|branch| branch.place == WalPlace::Archived);
        archived.map(|branch| cut(branch.timeline())).collect()
    }
}

/// `first` and all after it, or without one all.
fn from(backups: &[BackupIndex], first: Option<BackupIndex>) -> impl Iterator<Item = BackupIndex> {
    backups.iter().copied().skip_while(move |backup| first.is_some_and(|first| *backup != first))
}
