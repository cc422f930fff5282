//! The plan of one recovery: its branch, its backup, the WAL that it replays, and where it ends.

use std::ops::ControlFlow;

use postgres::wal::{FileName, SegmentNumber};
use postgres::{Lsn, Timeline};
use store::repository::Selector;

use super::route::Route;
use super::stop::Search;
use super::{
    BackupIndex, BranchIndex, Liveness, Planner, Position, RecoveryEnd, RecoveryPlan,
    RecoveryRequest, Target, TargetTimeline, TimelineStretch, WalFile, WalPlace,
};
use crate::refusal::Refusal;
use crate::{Message, Result, Warning, WarningCode, units};

/// One backup's way, as far as it was read.
struct RecoveryWalk<'a> {
    backup: BackupIndex,
    position: &'a Position,
    route: Route,
    files: Vec<WalFile>,
    search: Search<'a>,
    /// Where the valid WAL ends, unless the search ended first.
    reached: Lsn,
    last_origin: u16,
}

impl Planner<'_> {
    /// For a repository of a cluster. It reads all the WAL that the server will replay.
    pub fn plan_recovery(&self, request: &RecoveryRequest<'_>) -> Result<RecoveryPlan> {
        let mut warnings = Vec::new();
        let named = match request.selector {
            Selector::Id(text) => Some(self.named_backup(text)?),
            _ => None,
        };
        let branch = self.choose_branch(request, named, &mut warnings)?;
        let walk = self.choose_backup(request, named, branch, &mut warnings)?;
        let end = walk.search.by_position(self.choose_end(request, &walk, &mut warnings)?);
        let RecoveryWalk { backup, position, mut route, mut files, search, last_origin, .. } = walk;
        let findings = search.findings(&end);
        if let Some(lsn) = findings.minimal_wal {
            return Err(Refusal::MinimalWal(lsn).into());
        }
        let is_before_hole = request.target.is_none() && self.facts.has_expired(route.missing);
        let ends_with_backup = is_before_hole && self.has_hole_at_once(position, &route);
        let hole_from = is_before_hole.then(|| {
            let replayed = self.end_time(&route).filter(|_| !ends_with_backup);
            replayed.map_or(self.time(backup), |time| time.max(self.time(backup)))
        });
        if findings.ends_early && !ends_with_backup {
            let text = message!(
                "a DROP DATABASE was under way at the target\ndetail: Recovery ends before it began. So it lacks what others committed since then."
            );
            warnings.push(Warning::new(WarningCode::EndsBeforeDrop, text));
        }
        if request.target.is_none() && !request.is_standby && !(is_before_hole && named.is_some()) {
            let is_implied = named.is_none() && request.timeline.is_none();
            warnings.extend(
                self.shortfall(&route, is_implied)
                    .map(|text| Warning::new(WarningCode::ArchiveBehind, text)),
            );
        }
        let stops_instead = request.pauses && !self.can_pause(backup, branch, &end)?;
        if stops_instead {
            let text = message!(
                "the server cannot pause at the target, and shuts down there\ndetail: A transaction with over 64 subtransactions is open from the backup until the target.\nhint: To read the data, restore a copy with --target-action promote."
            );
            warnings.push(Warning::new(WarningCode::CannotPause, text));
        }
        let is_self_sufficient =
            end == RecoveryEnd::EndOfBackup && position.has_wal && !request.is_standby;
        let uses_archive = self[branch].place != WalPlace::Foreign && !is_self_sufficient;
        if uses_archive {
            self.wal.require_readable(&self.also_fetched(position, &route))?;
            route.tail = self.tail_to_supply(position, &route)?;
        } else {
            (route.branch, route.tail, files) = (self.home(backup), None, Vec::new());
        }
        let (history, stop) = (&self[route.branch].history, end.position());
        let last = history.spans().take_while(|span| Some(span.start) <= stop).last();
        Ok(RecoveryPlan {
            backup,
            timeline: history.timeline(),
            last_timeline: last.map_or(history.timeline(), |span| span.timeline),
            follows_promotions: stop.is_none()
                && self.follows_promotions(request, branch, &mut warnings),
            uses_archive,
            fits_archive: self[branch].place != WalPlace::Foreign,
            end,
            forks: self.forks_to_supply(position, route.branch, &files),
            files,
            tail: route.tail,
            histories: self.histories_to_bring(route.branch, uses_archive),
            limits: findings.limits,
            last_origin,
            stops_instead,
            hole_from,
            tablespaces: findings.tablespaces,
            has_commits: findings.has_commits,
            warnings,
        })
    }

    fn ends_before(&self, backup: BackupIndex, target: Option<&Target>) -> bool {
        match target {
            Some(Target::Time(time)) => self.time(backup) <= *time,
            Some(Target::Lsn(lsn)) => {
                self[backup].position.as_ref().is_some_and(|at| at.end <= *lsn)
            }
            _ => true,
        }
    }

    pub(super) fn fits(
        &self,
        backup: BackupIndex,
        branch: BranchIndex,
        target: Option<&Target>,
    ) -> bool {
        self.ends_before(backup, target) && self.is_usable(backup, branch)
    }

    fn choose_backup<'w>(
        &'w self,
        request: &'w RecoveryRequest<'_>,
        named: Option<BackupIndex>,
        branch: BranchIndex,
        warnings: &mut Vec<Warning>,
    ) -> Result<RecoveryWalk<'w>> {
        let (target, timeline) = (request.target, self[branch].timeline());
        if let Some(backup) = named {
            let id = self[backup].id.clone();
            if !self.ends_before(backup, target) {
                return Err(
                    Refusal::EndsAfterTarget { id, ended: units::time(self.time(backup)) }.into()
                );
            }
            if !self.lies_on(backup, branch) {
                return Err(Refusal::NotOnTimeline { id, timeline }.into());
            }
            return self.walk(backup, branch, request);
        }
        let wanted = self.candidates(branch, request.selector);
        let wanted = wanted.filter(|backup| self.ends_before(*backup, target));
        let mut usable = wanted.clone().filter(|backup| self.is_usable(*backup, branch));
        // Where a window covers the time, a backup from which the WAL ends earlier is a twin's.
        let covering = match target {
            Some(Target::Time(time)) => usable.clone().find(|it| self.reach(*it, branch) >= *time),
            _ => None,
        };
        let newest = covering.or(usable.next()).ok_or_else(|| self.no_backup(branch, target))?;
        let walk = self.walk(newest, branch, request)?;
        // Only the WAL tells where a name or an xid lies, so it is read from the newest backup back.
        if matches!(target, Some(Target::Name(_) | Target::Xid(_))) && walk.search.found().is_none()
        {
            let mut searched_from = walk.position.end;
            for older in usable {
                let position = self.position(older)?;
                if self.shows_target(position, branch, request, searched_from)? {
                    return self.walk(older, branch, request);
                }
                searched_from = position.end;
            }
        }
        warnings.extend(self.passed_over(newest, wanted));
        Ok(walk)
    }

    fn position(&self, backup: BackupIndex) -> Result<&Position> {
        self[backup]
            .position
            .as_ref()
            .ok_or_else(|| Refusal::NoCluster(self[backup].id.clone()).into())
    }

    /// Whether the target lies between the end of a backup and `until`.
    fn shows_target(
        &self,
        position: &Position,
        branch: BranchIndex,
        request: &RecoveryRequest<'_>,
        until: Lsn,
    ) -> Result<bool> {
        let route = self.route(position, branch).up_to(self.size().segment_of(until));
        let stretch = self.stretch(position, &route);
        let mut search =
            Search::new(request.target, request.is_exclusive, position.end, stretch.start);
        self.wal.read(&stretch, &mut |lsn, event| {
            if lsn < until { search.visit(lsn, event) } else { ControlFlow::Break(()) }
        })?;
        Ok(search.found().is_some())
    }

    /// Reads the WAL after `backup` until the target shows.
    fn walk<'w>(
        &'w self,
        backup: BackupIndex,
        branch: BranchIndex,
        request: &'w RecoveryRequest<'_>,
    ) -> Result<RecoveryWalk<'w>> {
        let position = self.position(backup)?;
        let mut route = self.route(position, branch);
        let mut stretch = self.stretch(position, &route);
        let mut search =
            Search::new(request.target, request.is_exclusive, position.end, stretch.start);
        if position.has_wal && request.target == Some(&Target::Immediate) && !request.is_standby {
            stretch.files.clear();
        }
        let reading = self.wal.read(&stretch, &mut |lsn, event| search.visit(lsn, event));
        let reading = reading.or_else(|error| {
            // Damage after the target matters only to a drop that is known to be under way.
            let end = search.found().filter(|_| search.is_settled()).ok_or(error)?;
            let end = Some(end.position().map_or(position.end, |last| Lsn(last.0 + 1)));
            let replayed =
                TimelineStretch { files: stretch.files.clone(), start: stretch.start, end };
            self.wal.read(&replayed, &mut |_, _| ControlFlow::Continue(()))
        })?;
        let reached = if stretch.files.is_empty() { position.end } else { reading.end };
        if search.found().is_none() {
            if let Some(broken) = reading.broken_at {
                let missing = self[branch].history.segment(broken, self.size());
                route = Route { missing, tail: None, is_gap: true, ..route };
                stretch.files.retain(|file| file.segment.number <= broken);
            }
            route.is_consistent &= position.has_wal || reached >= position.end;
        }
        if !route.is_consistent {
            let missing = FileName::of_segment(route.missing, self.size());
            return Err(Refusal::NotConsistent { id: self[backup].id.clone(), missing }.into());
        }
        Ok(RecoveryWalk {
            backup,
            position,
            route,
            files: stretch.files,
            search,
            reached,
            last_origin: reading.last_origin,
        })
    }

    fn choose_end(
        &self,
        request: &RecoveryRequest<'_>,
        walk: &RecoveryWalk<'_>,
        warnings: &mut Vec<Warning>,
    ) -> Result<RecoveryEnd> {
        if let Some(end) = walk.search.found() {
            return Ok(end);
        }
        let (route, reached) = (&walk.route, walk.reached.max(walk.position.end));
        let end_time = self.end_time(route).max(Some(self.time(walk.backup))).expect("it has one");
        match request.target {
            Some(Target::Immediate) => return Ok(RecoveryEnd::EndOfBackup),
            Some(Target::Time(time)) if *time <= end_time => {
                return Ok(walk.search.at_last_record());
            }
            Some(Target::Lsn(lsn)) if *lsn <= reached => return Ok(walk.search.at_last_record()),
            _ => {}
        }
        let missing = FileName::of_segment(route.missing, self.size());
        let at = format!("{reached}, about {}", units::time(end_time));
        let (timeline, can_grow) = (self[route.branch].timeline(), self.can_grow(route.branch));
        let is_at_hole = self.facts.has_expired(route.missing);
        // A standby may stream its way to a target, but not on a branch that has ended.
        let may_arrive = request.target.is_none() || self.may_be_production(route.branch);
        match request.target {
            Some(_) if is_at_hole => {
                return Err(Refusal::Expired { id: self[walk.backup].id.clone(), at }.into());
            }
            _ if request.is_standby && (route.is_gap || is_at_hole) => {
                let text = message!(
                    "the archive has a gap at {missing}, which the standby has to get from its primary"
                );
                warnings.push(Warning::new(WarningCode::ArchiveGap, text));
            }
            // Unlike a time or an LSN, these do not tell whether they are still to come.
            Some(target @ (Target::Name(_) | Target::Xid(_)))
                if request.is_standby && may_arrive =>
            {
                let text = message!(
                    "the archive does not have {target} after {}\ndetail: The standby stops there only if that is still to come.\nhint: If it has passed, check the target. `pbackup list` shows the times that can be restored.",
                    self[walk.backup].id
                );
                warnings.push(Warning::new(WarningCode::TargetNotArchived, text));
            }
            _ if request.is_standby && may_arrive => {}
            None if is_at_hole => {
                return Ok(match self.has_hole_at_once(walk.position, route) {
                    true => RecoveryEnd::EndOfBackup,
                    false => walk.search.at_last_record(),
                });
            }
            _ if route.is_gap => return Err(Refusal::Gap { missing, at }.into()),
            None if self.forks_in_backup(walk.position, route) => {
                return Ok(RecoveryEnd::EndOfBackup);
            }
            None => {}
            Some(Target::Time(_) | Target::Lsn(_)) if can_grow => {
                let text = message!(
                    "the archive ends at {at}, before the target\ndetail: Recovery fails unless more WAL arrives.\nhint: On the primary, commit something and run SELECT pg_switch_wal()."
                );
                warnings.push(Warning::new(WarningCode::TargetNotArchived, text));
            }
            Some(target) => {
                let id = self[walk.backup].id.clone();
                let after = (!request.selector.is_automatic()).then_some(id);
                return Err(Refusal::TargetNotFound {
                    target: target.to_string(),
                    timeline,
                    after,
                    at,
                }
                .into());
            }
        }
        Ok(request.target.cloned().map_or(RecoveryEnd::EndOfWal, RecoveryEnd::Awaiting))
    }

    /// Whether a hole starts right after the backup. What is left inside one may go at any time.
    fn has_hole_at_once(&self, position: &Position, route: &Route) -> bool {
        let next = position.last_segment(self.size()).next().number.min(route.missing.number);
        self.facts.has_expired(self[route.branch].history.segment(next, self.size()))
    }

    fn can_grow(&self, branch: BranchIndex) -> bool {
        self[branch].state == Liveness::Live && self[branch].place != WalPlace::Foreign
    }

    /// The server prefers the archive's copy even of the segments that the backup brings.
    fn also_fetched(&self, position: &Position, route: &Route) -> Vec<WalFile> {
        let numbers = (self.size().segment_of(position.start).0..route.first.0).map(SegmentNumber);
        let segments =
            numbers.map(|number| self[route.branch].history.segment(number, self.size()));
        segments.map(WalFile::whole).filter(|file| self.facts.file(*file).is_some()).collect()
    }

    /// Why the cluster is known to have gone on after the end of `route`.
    fn shortfall(&self, route: &Route, is_implied: bool) -> Option<Message> {
        let end = self.size().start_of(route.missing.number);
        let is_beyond = |backup: &&BackupIndex| {
            self[**backup].position.as_ref().is_some_and(|position| {
                self.size().segment_of(position.start) > route.missing.number
            })
        };
        let newer = self[route.branch].backups.last().filter(is_beyond);
        match newer.filter(|_| self.facts.has_wal()) {
            Some(backup) => Some(message!("the archive ends at {end}, so recovery stops short of what {} holds",
                self[*backup].id
            )),
            None if self.ends_at_hole(route) => Some(message!("the WAL after {end} was not kept, so recovery stops short of the later WAL")),
            None => self.silent_server(route.branch).filter(|_| is_implied).map(|backup| {
                message!("the server of {} does not archive its WAL here\ndetail: Recovery lacks what it committed after that backup.",
                    self[backup].id
                )
            }),
        }
    }

    /// A standby that follows `latest` takes the archive's highest timeline, whatever that is.
    fn follows_promotions(
        &self,
        request: &RecoveryRequest<'_>,
        branch: BranchIndex,
        warnings: &mut Vec<Warning>,
    ) -> bool {
        if !request.is_standby || request.timeline.is_some_and(|it| it != TargetTimeline::Latest) {
            return false;
        }
        let Some(higher) = self.higher_timeline(branch) else { return true };
        let timeline = self[branch].timeline();
        let text = message!(
            "the standby is set to stay on timeline {timeline}\ndetail: The archive also has timeline {higher}, which it would follow otherwise.\nhint: After the next failover, set its recovery_target_timeline to latest."
        );
        warnings.push(Warning::new(WarningCode::TimelinePinned, text));
        false
    }

    /// The archive's highest timeline, if a standby of `branch` must not follow that.
    pub(super) fn higher_timeline(&self, branch: BranchIndex) -> Option<Timeline> {
        let highest = self.facts.histories.keys().next_back().copied();
        highest.filter(|highest| *highest > self[branch].timeline())
    }

    fn histories_to_bring(
        &self,
        branch: BranchIndex,
        uses_archive: bool,
    ) -> Vec<(Timeline, String)> {
        let history = &self[branch].history;
        let is_fetched = |timeline| uses_archive && self.facts.histories.contains_key(&timeline);
        let own = history.ends().filter(|(timeline, _)| !is_fetched(*timeline));
        let own = own.map(|(timeline, _)| match self.facts.histories.get(&timeline) {
            _ if timeline == history.timeline() => (timeline, history.text.clone()),
            Some(known) if !history.contradicts(known) => (timeline, known.text.clone()),
            _ => (timeline, history.of_ancestor(timeline)),
        });
        // They keep the server from using a number again.
        let higher =
            self.facts.histories.iter().filter(|(timeline, _)| **timeline > history.timeline());
        let higher =
            higher.filter(|_| !uses_archive).map(|(number, it)| (*number, it.text.clone()));
        own.filter(|(_, text)| !text.is_empty()).chain(higher).collect()
    }
}
