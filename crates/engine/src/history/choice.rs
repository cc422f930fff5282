//! Which branch and which backup a name stands for.

use jiff::Timestamp;
use postgres::Timeline;
use store::internal::CHAIN_LENGTH_MAX;
use store::repository::{RepositoryError, Selector};

use super::liveness::BranchUse;
use super::{
    Agreement, BackupIndex, BranchIndex, HistoryFile, LastCommit, Liveness, Planner, Target,
    WalPlace,
};
use crate::refusal::Refusal;
use crate::{Error, Result, Warning, WarningCode, units};

/// How a user names a branch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BranchName {
    /// The archive's branch of this number, or else the only one that has it.
    Timeline(Timeline),
    /// The branch that this backup was taken on.
    Backup(String),
}

impl Planner<'_> {
    /// The backup that `selector` stands for, with what the user should know of that choice.
    pub fn select(&self, selector: Selector<'_>) -> Result<(BackupIndex, Vec<Warning>)> {
        if let Selector::Id(text) = selector {
            return Ok((self.named_backup(text)?, Vec::new()));
        }
        let mut warnings = Vec::new();
        let branch = self.default_branch(&self.live(), &mut warnings)?;
        let backup = self.newest(branch, selector).ok_or_else(|| self.no_backup(branch, None))?;
        warnings.extend(self.passed_over(backup, self.candidates(branch, selector)));
        Ok((backup, warnings))
    }

    /// The same without a refusal: `latest` is one backup of each live branch.
    pub fn select_all(&self, selector: Selector<'_>) -> Result<Vec<BackupIndex>> {
        if let Selector::Id(text) = selector {
            return Ok(vec![self.named_backup(text)?]);
        }
        let newest = |branch| self.newest(branch, selector);
        let found: Vec<_> = self.live().into_iter().filter_map(newest).collect();
        if found.is_empty() { Err(RepositoryError::NoBackup.into()) } else { Ok(found) }
    }

    fn newest(&self, branch: BranchIndex, selector: Selector<'_>) -> Option<BackupIndex> {
        // A repository without WAL leaves that to another archive.
        self.candidates(branch, selector).find(|backup| match self.facts.has_wal() {
            true => self.is_usable(*backup, branch),
            false => self.facts.loss(*backup).is_none(),
        })
    }

    /// Of each branch, the backup that `latest` would be.
    pub fn newest_of_each(&self) -> Vec<BackupIndex> {
        let newest = |branch| {
            self.candidates(branch, Selector::Latest).find(|backup| self.is_usable(*backup, branch))
        };
        self.branches().filter_map(newest).collect()
    }

    /// The newest backup that a new one of the server with this history can build on.
    pub fn parent_for(
        &self,
        selector: Selector<'_>,
        server: Option<&HistoryFile>,
    ) -> Option<BackupIndex> {
        self.order.iter().rev().copied().find(|backup| {
            self.admits(selector, *backup)
                && self.facts.loss(*backup).is_none()
                && server.is_none_or(|server| self.is_past_of(*backup, server))
        })
    }

    /// Two recoveries from one LSN write the same history, and only its time tells them apart. A
    /// needless "no" costs a larger backup, and a wrong "yes" a corrupt one.
    fn is_past_of(&self, backup: BackupIndex, server: &HistoryFile) -> bool {
        let (Some(position), home) = (&self[backup].position, &self[self.home(backup)]) else {
            return false;
        };
        if !server.leads_through(position.timeline, position.end)
            || server.contradicts(&home.history)
        {
            return false;
        }
        let is_same = |history: &HistoryFile| {
            history.is_born_with(server).filter(|_| history.timeline() == server.timeline())
        };
        match (position.history.as_ref().and_then(is_same), home.place) {
            (Some(true), _) => true,
            (_, WalPlace::Archived) if self.facts.agreement(position) == Agreement::Agrees => {
                self.facts.histories.get(&position.timeline).and_then(is_same) != Some(false)
            }
            (Some(false), _) => false,
            (None, WalPlace::Archived) => {
                position.timeline == Timeline(1) || !self.is_doubtful(backup)
            }
            (None, WalPlace::Unarchived) => true,
            (None, WalPlace::Foreign) => {
                self.facts.histories.values().any(|it| server.contradicts(it))
            }
        }
    }

    /// Whether one more backup can build on `backup`.
    pub fn has_room_for_child(&self, backup: BackupIndex) -> bool {
        self.chain(backup).count() < CHAIN_LENGTH_MAX
    }

    /// Whether the newest backup of a primary found it archiving.
    pub fn source_archives(&self) -> Option<bool> {
        self.order
            .iter()
            .rev()
            .flat_map(|backup| &self[*backup].position)
            .find_map(|at| at.archives)
    }

    /// A value for the `order` of a backup that is taken at `now`.
    pub fn next_order(&self, now: Timestamp) -> Timestamp {
        let last = self.facts.backups.iter().map(|backup| backup.order).max();
        let next =
            last.and_then(|last| last.checked_add(jiff::SignedDuration::from_micros(1)).ok());
        next.unwrap_or(now).max(now)
    }

    pub(super) fn named_backup(&self, start: &str) -> Result<BackupIndex> {
        let fits = |backup: &BackupIndex| {
            !start.is_empty() && self[*backup].id.as_str().starts_with(start)
        };
        let mut found = self.order.iter().copied().filter(fits);
        match (found.next(), found.next()) {
            (Some(backup), None) => Ok(backup),
            (Some(one), Some(other)) => {
                let (text, one, other) =
                    (start.into(), self[one].id.clone(), self[other].id.clone());
                Err(RepositoryError::AmbiguousBackup { text, one, other }.into())
            }
            (None, _) => Err(RepositoryError::UnknownBackup(start.into()).into()),
        }
    }

    pub(super) fn named_branch(&self, name: &BranchName) -> Result<BranchIndex> {
        let timeline = match name {
            BranchName::Backup(id) => return Ok(self.home(self.named_backup(id)?)),
            BranchName::Timeline(timeline) => *timeline,
        };
        let found: Vec<_> = self.branches().filter(|it| self[*it].timeline() == timeline).collect();
        let archived = found.iter().find(|branch| self[**branch].place == WalPlace::Archived);
        match (archived, &found[..]) {
            (Some(branch), _) | (None, [branch]) => Ok(*branch),
            (None, []) => Err(Refusal::UnknownTimeline(timeline).into()),
            (None, _) => {
                Err(Refusal::AmbiguousTimeline { timeline, choices: self.choices(&found) }.into())
            }
        }
    }

    /// The one of the `live` branches that is production, if the facts leave no doubt, or little.
    pub(super) fn default_branch(
        &self,
        live: &[BranchIndex],
        warnings: &mut Vec<Warning>,
    ) -> Result<BranchIndex> {
        let (&highest, others) = live.split_last().ok_or(RepositoryError::NoBackup)?;
        if others.is_empty() {
            return Ok(highest);
        }
        let is_behind = |other: &BranchIndex| {
            let fork = self[highest].history.parting_from(&self[*other].history);
            matches!(self.last_commit(highest, fork, Timestamp::MIN), LastCommit::Is(commit)
                if self.use_after(*other, highest, commit.time) == BranchUse::NotLater)
        };
        if !others.iter().all(is_behind) {
            return Err(Refusal::SeveralLive { choices: self.choices(live) }.into());
        }
        let text = message!(
            "more than one timeline is in use\ndetail: Recovery follows timeline {}, which has the newest commit.\nhint: Make sure that it is production.{}",
            self[highest].timeline(),
            self.choices(live)
        );
        warnings.push(Warning::new(WarningCode::SeveralLiveTimelines, text));
        Ok(highest)
    }

    /// A line for each branch, with the words that choose it.
    pub(super) fn choices(&self, branches: &[BranchIndex]) -> String {
        let line = |branch: &BranchIndex| {
            let way = match self.name_of(*branch) {
                BranchName::Timeline(timeline) => format!("--target-timeline {timeline}"),
                BranchName::Backup(id) => format!("name the backup {id}"),
            };
            format!("\n  {way}: {}", self.describe(*branch))
        };
        branches.iter().map(line).collect()
    }

    /// What a user has to type for `branch`.
    pub fn name_of(&self, branch: BranchIndex) -> BranchName {
        match self[branch].own.last().filter(|_| self[branch].place != WalPlace::Archived) {
            Some(backup) => BranchName::Backup(self[*backup].id.to_string()),
            None => BranchName::Timeline(self[branch].timeline()),
        }
    }

    /// Where a branch came from, and when it was last heard of.
    pub fn describe(&self, branch: BranchIndex) -> String {
        let (history, mut text) = (&self[branch].history, String::new());
        text += &format!("timeline {}", history.timeline());
        if let Some((parent, switch)) = history.fork() {
            text += &format!(", which left timeline {parent} at {switch}");
        }
        if let Some(birth) = history.written {
            text += &format!(", began {}", units::time(birth));
        }
        if let Some(seen) = self.last_seen(branch) {
            text += &format!(", last seen {}", units::time(seen));
        }
        text + if self[branch].place == WalPlace::Archived { "" } else { ", only in backups" }
    }

    /// The time of the newest segment or backup of the branch itself.
    pub fn last_seen(&self, branch: BranchIndex) -> Option<Timestamp> {
        let is_archived = self[branch].place == WalPlace::Archived;
        let last = self.facts.segments_of(self[branch].timeline()).next_back();
        let times = self[branch].own.iter().map(|backup| self.time(*backup));
        times.chain(last.filter(|_| is_archived).map(|(_, file)| file.finished)).max()
    }

    /// Newest first.
    pub(super) fn candidates<'s>(
        &'s self,
        branch: BranchIndex,
        selector: Selector<'s>,
    ) -> impl Iterator<Item = BackupIndex> + Clone + 's {
        let backups = self[branch].backups.iter().rev().copied();
        backups.filter(move |backup| self.admits(selector, *backup))
    }

    fn admits(&self, selector: Selector<'_>, backup: BackupIndex) -> bool {
        (selector != Selector::LatestFull || self[backup].is_full)
            && (!self.facts.is_given_up(backup)
                || self[self.home(backup)].state == Liveness::GivenUp)
    }

    /// For `latest`, which became `chosen`: the newer ones that it should have been.
    pub(super) fn passed_over(
        &self,
        chosen: BackupIndex,
        newest_first: impl Iterator<Item = BackupIndex>,
    ) -> Vec<Warning> {
        let newer = newest_first.take_while(|backup| *backup != chosen);
        let broken = newer.filter_map(|backup| Some((&self[backup].id, self.problem(backup)?)));
        // Without its record, only its name tells when it was taken.
        let unknown = self.facts.unfinished.iter().filter(|(id, _)| !id.predates(&self[chosen].id));
        let unknown = unknown.filter_map(|(id, doubt)| Some((id, doubt.clone()?)));
        let warning = |(id, why)| {
            Warning::new(
                WarningCode::BackupPassedOver,
                message!("the newer {id} is passed over: {why}"),
            )
        };
        broken.chain(unknown).map(warning).collect()
    }

    /// Why `branch` has no backup to use.
    pub(super) fn no_backup(&self, branch: BranchIndex, target: Option<&Target>) -> Error {
        let timeline = self[branch].timeline();
        match target {
            _ if self.order.iter().all(|backup| self.facts.loss(*backup).is_some()) => {
                RepositoryError::NoBackup.into()
            }
            Some(Target::Time(_) | Target::Lsn(_)) => Refusal::NoBackupBefore(timeline).into(),
            _ => Refusal::NoBackupOn(timeline).into(),
        }
    }
}
