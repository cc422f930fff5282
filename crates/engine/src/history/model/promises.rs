//! What has to hold after each step, judged by the servers' own logs.

use jiff::Timestamp;
use postgres::Timeline;
use postgres::internal::WalEvent;
use store::repository::Selector;

use super::steps::Kind;
use super::{Life, Verdict};
use crate::WarningCode;
use crate::history::world::{
    LATEST, Record, Repository, Restored, SECOND, ServerIndex, Take, rows,
};
use crate::history::{
    Agreement, BackupFacts, Planner, RecoveryRequest, RestoreWindow, RetentionRules, Target,
    TargetTimeline,
};

macro_rules! promise {
    ($holds:expr, $($text:tt)*) => {
        if !$holds {
            return Err(format!($($text)*));
        }
    };
}

/// A target that includes `record`, and no commit after it.
pub fn target_at(record: &Record, kind: Kind) -> Target {
    match (kind, &record.event) {
        (Kind::Time, _) => Target::Time(record.time),
        (Kind::Itself, WalEvent::Commit(xid, _)) => Target::Xid(xid.0.into()),
        (Kind::Itself, WalEvent::RestorePoint(name)) => {
            Target::Name(String::from_utf8_lossy(name).into())
        }
        _ => Target::Lsn(record.lsn),
    }
}

fn rows_by(log: &[Record], time: Timestamp) -> Vec<u32> {
    rows(log.iter().take_while(|record| record.time <= time))
}

fn words(request: &RecoveryRequest<'_>) -> String {
    format!("{:?} to {:?} along {:?}", request.selector, request.target, request.timeline)
}

fn restore(
    repository: &Repository,
    planner: &Planner<'_>,
    request: RecoveryRequest<'_>,
) -> Result<Restored, String> {
    let plan = planner
        .plan_recovery(&request)
        .map_err(|error| format!("{} is refused: {error}", words(&request)))?;
    let restored = repository.replay(plan);
    match &restored.failure {
        Some(_) => Err(format!("{} gives {restored}", words(&request))),
        None => Ok(restored),
    }
}

impl Life {
    /// Windows and named backups depend on the repository alone, so they wait until that `has_changed`.
    pub fn check(&self, has_changed: bool) -> Verdict {
        let planner = self.world.repository.planner();
        if has_changed {
            planner.windows().iter().try_for_each(|window| self.check_window(&planner, window))?;
            self.check_named_backups(&planner)?;
        }
        self.check_latest(&planner)?;
        self.check_targets(&planner)
    }

    fn restore(
        &self,
        planner: &Planner<'_>,
        request: RecoveryRequest<'_>,
    ) -> Result<Restored, String> {
        restore(&self.world.repository, planner, request)
    }

    /// Nothing if it is refused, or warns. A restore that exits 0 has to start.
    fn quiet_restore(
        &self,
        planner: &Planner<'_>,
        request: RecoveryRequest<'_>,
    ) -> Result<Option<Restored>, String> {
        let restored =
            planner.plan_recovery(&request).map(|plan| self.world.repository.replay(plan));
        let restored = restored.ok().filter(|it| it.alarms().is_empty());
        if let Some(restored) = restored.as_ref().filter(|it| it.failure.is_some()) {
            return Err(format!("{} gives {restored}", words(&request)));
        }
        Ok(restored)
    }

    fn check_window(&self, planner: &Planner<'_>, window: &RestoreWindow) -> Verdict {
        let owner = self.world.repository.owners.get(&window.timeline);
        let log = &self.world[*owner.ok_or(format!("nothing was archived for {window:?}"))?].log;
        let middle = window.from + window.to.duration_since(window.from) / 2;
        for time in [window.from, middle, window.to] {
            let (target, timeline) =
                (Target::Time(time), Some(TargetTimeline::Number(window.timeline)));
            let request = RecoveryRequest { target: Some(&target), timeline, ..LATEST };
            let restored =
                self.restore(planner, request).map_err(|it| format!("{window:?}: {it}"))?;
            let wanted = rows_by(log, time);
            promise!(
                restored.rows() == wanted,
                "{window:?} at {time} is {restored}, not {wanted:?}"
            );
        }
        Ok(())
    }

    /// The last of production's records that the archive has.
    fn last_archived(&self) -> Option<&Record> {
        let (log, files) = (&self.world[self.production].log, &self.world.repository.files);
        let way: Vec<_> = self.world[self.production].history.ends().map(|it| it.0).collect();
        let on_the_way = files.iter().filter(|(file, _)| way.contains(&file.segment.timeline));
        let is_ours =
            |record: &&Record| log.binary_search_by_key(&record.time, |it| it.time).is_ok();
        on_the_way.filter_map(|(_, records)| records.iter().rfind(is_ours)).max_by_key(|it| it.lsn)
    }

    pub fn taken_at(&self, backup: &BackupFacts) -> Timestamp {
        backup.position.as_ref().unwrap().server_time.unwrap_or(backup.client_time)
    }

    fn check_latest(&self, planner: &Planner<'_>) -> Verdict {
        let problems = planner.problems(self.world.now);
        let passes = problems.is_empty() && planner.select_all(Selector::Latest).is_ok();
        promise!(
            passes || !self.is_without_mistakes(),
            "check fails without a mistake: {problems:?}"
        );
        if passes {
            let alarms = self
                .restore(planner, LATEST)
                .map_err(|it| format!("check passes, but {it}"))?
                .alarms();
            promise!(alarms.is_empty(), "check passes, but restore warns of {alarms:?}");
        }
        let production = &self.world[self.production];
        if let Some(restored) = self.quiet_restore(planner, LATEST)?
            && self.is_production_evident()
        {
            let archived =
                self.last_archived().map_or(Vec::new(), |it| rows_by(&production.log, it.time));
            let (found, all) = (restored.rows(), rows(&production.log));
            promise!(
                found.starts_with(&archived) && all.starts_with(&found),
                "latest is {restored}; production has {all:?}, and archived {archived:?}"
            );
        }
        if self.is_without_mistakes() {
            let standby = self.restore(planner, RecoveryRequest { is_standby: true, ..LATEST })?;
            let highest = self.world.repository.facts.histories.keys().max();
            let is_pinned = highest > Some(&production.history.timeline());
            let wanted = Vec::from_iter(is_pinned.then_some(WarningCode::TimelinePinned));
            promise!(standby.alarms() == wanted, "a standby warns of {:?}", standby.alarms());
            promise!(production.continues(&standby.server.log), "a standby cannot stream");
        }
        Ok(())
    }

    /// Tries a few of production's records, with each kind of target.
    fn check_targets(&self, planner: &Planner<'_>) -> Verdict {
        let production = &self.world[self.production];
        let mut rng = fastrand::Rng::with_seed(self.world.now.as_second() as u64);
        let repository = &self.world.repository;
        for kind in [Kind::Time, Kind::Lsn, Kind::Itself] {
            let record = rng.choice(&production.log).unwrap();
            let (target, wanted) = (target_at(record, kind), rows_by(&production.log, record.time));
            let request = RecoveryRequest { target: Some(&target), ..LATEST };
            let is_before = |backup: &BackupFacts| {
                let log = &repository.contents[&backup.id].1.log;
                production.continues(log)
                    && self.taken_at(backup) < record.time
                    && !repository.is_before_hole(backup)
            };
            let is_reachable = repository.facts.backups.iter().any(is_before)
                && self.last_archived().is_some_and(|last| record.lsn <= last.lsn);
            let restored = self.quiet_restore(planner, request)?;
            promise!(
                restored.is_some() || !is_reachable || !self.is_without_mistakes(),
                "{target} is refused or warned of: {:?}",
                repository.restore(&request).map(|it| it.to_string())
            );
            // A lost file may be all that showed which server was production at that time.
            let is_evident =
                self.is_production_evident() && (!self.is_damaged || self.rivals.is_empty());
            if let Some(restored) = restored.filter(|_| is_evident) {
                // Where the WAL ends at an LSN, that stands for all before it.
                let ends_there = target == Target::Lsn(restored.server.end());
                promise!(
                    restored.rows() == wanted || ends_there,
                    "{target} is {restored}, not {wanted:?}"
                );
            }
        }
        Ok(())
    }

    /// A named backup gives its own data, and then only what some server went on to commit.
    fn check_named_backups(&self, planner: &Planner<'_>) -> Verdict {
        // It is not the planner that refuses a broken backup, but opening it.
        let whole = planner.backups().iter().filter(|it| self.world.repository.is_sound(**it));
        for backup in whole.map(|it| &planner[*it]) {
            let request = RecoveryRequest { selector: Selector::Id(backup.id.as_str()), ..LATEST };
            let restored = self.quiet_restore(planner, request)?;
            promise!(
                restored.is_some() || !self.is_without_mistakes(),
                "{} is refused or warned of: {:?}",
                backup.id,
                self.world.repository.restore(&request).map(|it| it.to_string())
            );
        }
        Ok(())
    }

    /// Takes a backup, which has to build on its own past, and on some backup if that is proved safe.
    pub fn take_checked(&mut self, index: ServerIndex, name: &str, take: Take) -> Verdict {
        let written = |older: &BackupFacts| older.position.as_ref()?.history.as_ref()?.written;
        let (server, repository) = (&self.world[index], &self.world.repository);
        let ours = server.history_file().written.filter(|_| !take.is_remote);
        // A standby's copy of the history file looks like that of a twin.
        let is_proved = |older: &&BackupFacts| {
            let position = older.position.as_ref().unwrap();
            position.timeline == Timeline(1)
                || ours.is_some() && ours == written(older)
                || !server.is_standby && repository.facts.agreement(position) == Agreement::Agrees
        };
        let mut proved = repository.facts.backups.iter().filter(is_proved);
        let needs_parent = take.is_incremental
            && self.is_without_mistakes()
            && proved.any(|older| self.is_past_of(older, index));

        self.world.take_with(index, name, take);
        let repository = &self.world.repository;
        let Some(parent) = repository.facts.backups.last().unwrap().parent else {
            promise!(!needs_parent, "{name} has no parent");
            return Ok(());
        };
        let parent = &repository.facts.backups[parent.0];
        // Without the times of both history files, nothing shows which twin a server is. Of an
        // ancestor's file no time is known.
        let (theirs, server) = (&repository.contents[&parent.id].1, &self.world[index]);
        let timeline = theirs.history.timeline();
        let is_hidden_twin = if timeline == server.history.timeline() {
            theirs.is_twin_of(server) && ours.and(written(parent)).is_none()
        } else {
            server.history.ends().any(|end| end.0 == timeline)
                && theirs.is_twin_of(&self.world[self.world.founder(index, timeline)])
        };
        promise!(
            self.is_past_of(parent, index) || is_hidden_twin,
            "{name} builds on {}",
            parent.id
        );
        Ok(())
    }

    pub fn is_past_of(&self, backup: &BackupFacts, server: ServerIndex) -> bool {
        let log = &self.world.repository.contents[&backup.id].1.log;
        let end = backup.position.as_ref().unwrap().end;
        self.world[server].continues(&log[..log.partition_point(|record| record.lsn < end)])
    }

    /// What the rules keep restores afterwards as it did before.
    pub fn expire(&mut self, rules: &RetentionRules) -> Verdict {
        let before = self.world.repository.clone();
        let was_evident = self.is_production_evident();
        let result = self.world.repository.expire(rules, self.world.now + self.world.client_error);
        result.map_err(|error| format!("expire is refused: {error}"))?;
        let (after, production) = (&self.world.repository, &self.world[self.production]);
        let (old, new) = (before.planner(), after.planner());
        let same = |request: RecoveryRequest<'_>| {
            let Ok(was) = restore(&before, &old, request) else { return Ok(()) };
            let is = restore(after, &new, request).map_err(|it| format!("after expire, {it}"))?;
            promise!(
                was.rows() == is.rows(),
                "expire changes {} from {was} to {is}",
                words(&request)
            );
            Ok(())
        };
        for window in old.windows() {
            let id = &old[window.backup].id;
            let timeline = Some(TargetTimeline::Number(window.timeline));
            if after.contents.contains_key(id) && !after.is_before_hole(&old[window.backup]) {
                same(RecoveryRequest { selector: Selector::Id(id.as_str()), timeline, ..LATEST })?;
            }
        }
        for (id, _) in &rules.held {
            promise!(after.contents.contains_key(id), "expire removes the held {id}");
        }
        for id in after.contents.keys() {
            let (selector, timeline) = (Selector::Id(id.as_str()), Some(TargetTimeline::Current));
            let request =
                RecoveryRequest { selector, timeline, target: Some(&Target::Immediate), ..LATEST };
            if !rules.calendar.is_empty() {
                same(request)?;
            }
        }
        let timeline = production.history.timeline();
        if !was_evident || before.owners.get(&timeline) != Some(&self.production) {
            self.is_damaged |= !was_evident;
            return Ok(());
        }
        let request =
            RecoveryRequest { timeline: Some(TargetTimeline::Number(timeline)), ..LATEST };
        same(request)?;
        // A client's clock that is ahead shortens the time, within a limit.
        if let Some(within) = rules.keep_within.filter(|_| !self.world.client_error.is_positive()) {
            for time in
                [self.world.now - within, self.world.now - within / 2, self.world.now - SECOND]
            {
                same(RecoveryRequest { target: Some(&Target::Time(time)), ..request })?;
            }
        }
        let fulls = |repository: &Repository, planner: &Planner<'_>| {
            let restores = |backup: &&BackupFacts| {
                let selector = Selector::Id(backup.id.as_str());
                backup.is_full
                    && restore(repository, planner, RecoveryRequest { selector, ..request }).is_ok()
            };
            repository.facts.backups.iter().filter(restores).count()
        };
        let wanted = rules.keep_full.map_or(0, |count| count.min(fulls(&before, &old)));
        promise!(fulls(after, &new) >= wanted, "expire keeps fewer than {wanted} full backups");
        Ok(())
    }
}
