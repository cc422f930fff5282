//! The steps that make a new primary: recoveries and failovers.

use jiff::Timestamp;
use postgres::Lsn;

use crate::client::Status;
use crate::failure::{Fault, Result, require};
use crate::ledger::{BranchId, Commit, Target};
use crate::restore::{Request, Role};
use crate::server::{SEGMENT_BYTES, Server};
use crate::steps::pick;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetKind {
    None,
    Immediate,
    Time,
    Lsn,
    Name,
    Xid,
}

/// What becomes of the old production, and where its replacement goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It stops, and the replacement gets an empty directory.
    Stop,
    /// It stops, and `--delta` overwrites it.
    StopAndOverwrite,
    /// It is gone, with all that it had not archived.
    Lost,
    /// It crashes. The DBA archives its last segment, and then `--delta` overwrites it.
    CrashAndRescue,
    /// The same, but the DBA tries `--delta` first.
    CrashAndHurry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failover {
    /// The primary stops cleanly.
    Planned,
    /// It crashes, and the standby has every commit.
    CaughtUp,
    /// The standby missed the last commits, and gets from the archive what that has.
    Behind,
    /// It cannot reach the archive either, so the old timeline has commits beyond the fork.
    CutOff,
}

impl TargetKind {
    pub const ALL: [Self; 6] =
        [Self::None, Self::Immediate, Self::Time, Self::Lsn, Self::Name, Self::Xid];
}

impl Ending {
    pub const ALL: [Self; 5] =
        [Self::Stop, Self::StopAndOverwrite, Self::Lost, Self::CrashAndRescue, Self::CrashAndHurry];
}

impl Failover {
    pub const ALL: [Self; 4] = [Self::Planned, Self::CaughtUp, Self::Behind, Self::CutOff];
}

impl World<'_> {
    pub fn inspect(&mut self, role: Role, kind: TargetKind) -> Result {
        let (request, mut server) = (self.draw_request(role, kind)?, self.new_server());
        if let Some(request) = self.negotiate(request, &server, &[])? {
            // A standby is promoted to see where it ends, which must not make it a rehearsal.
            let settings: &[_] = if role == Role::Standby { &["archive_mode=off"] } else { &[] };
            self.recover(&mut server, request, settings)?;
        }
        server.discard();
        Ok(())
    }

    pub fn replace(&mut self, role: Role, kind: TargetKind, ending: Ending) -> Result {
        let (request, mut server) = (self.draw_request(role, kind)?, self.new_server());
        // The simulation cannot go on without a production, so it asks before it ends this one.
        let Some(request) = self.negotiate(request, &server, &["--dry-run"])? else {
            return Ok(());
        };
        if let Some(standby) = self.standby.take() {
            standby.discard();
        }
        let is_restored = self.end_production(ending, request)?;
        let is_in_place = !matches!(ending, Ending::Stop | Ending::Lost);
        if is_in_place {
            server.directory = self.production.directory.clone();
        }
        if !is_restored {
            let flags: &[_] = if is_in_place { &["--delta"] } else { &[] };
            let answer = self.restore(request, &server.directory, flags)?;
            require(answer.is_usable(), Fault::FalseDryRun, format!("{ending:?}"))?;
        }
        let count = self.recover(&mut server, request, &[])?;
        let branch = self.add_branch(&mut server, request.branch, count, role != Role::Copy)?;
        self.ledger[request.branch].note_successor(count);
        self.may_have_gap |= role == Role::Copy;
        self.make_production(server, branch);
        Ok(())
    }

    /// Gives whether a hurried DBA has restored over it already.
    fn end_production(&mut self, ending: Ending, request: Request) -> Result<bool> {
        if matches!(ending, Ending::Stop | Ending::StopAndOverwrite) {
            return self.stop_production().map(|()| false);
        }
        let (id, directory) = (self.ledger.production(), self.production.directory.clone());
        let (flushed, segment) = (self.production.flushed()?, self.production.current_segment()?);
        self.crash_production()?;
        if ending == Ending::Lost || !self.ledger[id].archives {
            return Ok(false);
        }
        if ending == Ending::CrashAndHurry {
            let answer = self.restore(request, &directory, &["--delta"])?;
            if answer.status != Status::Refused {
                let branch = &self.ledger[id];
                // The backup of a standby may have what the archive lacks.
                let restored = self.ledger.backups_on(id).find(|it| answer.json["id"] == *it.id);
                let kept = restored.map_or(0, |backup| branch.count_until(backup.end));
                let lost = &branch.commits
                    [branch.archived_commits().len().max(kept).max(branch.received)..];
                let own = lost.iter().filter(|commit| commit.branch == id);
                let values: Vec<_> = own.map(|commit| commit.value).collect();
                require(values.is_empty(), Fault::DeltaLosesCommits, format!("{values:?}"))?;
                return Ok(true);
            }
        }
        if flushed.0 % SEGMENT_BYTES > 0 {
            let path =
                if self.random.bool() { directory } else { directory.join("pg_wal").join(segment) };
            let answer = self.client.run(&["wal-push", &path.display().to_string()])?;
            require(answer.status != Status::Refused, Fault::ArchivingFails, "by hand")?;
            self.ledger[id].archived_to = flushed;
        }
        Ok(false)
    }

    pub fn fail_over(&mut self, kind: Failover) -> Result {
        let Some(mut standby) = self.borrow_standby()? else { return Ok(()) };
        let old = self.ledger.production();
        let mut fewest = self.ledger[old].commits.len();
        match kind {
            Failover::Planned => self.stop_production()?,
            Failover::CaughtUp => self.crash_production()?,
            Failover::Behind | Failover::CutOff => {
                standby.stop()?;
                self.write(1..=2)?;
                self.switch_wal()?;
                self.write(0..=1)?;
                self.crash_production()?;
                // Only the archive could tell it that the next number is taken.
                let next = postgres::Timeline(self.ledger[old].timeline.0 + 1);
                if kind == Failover::CutOff && self.ledger.is_unused(next) {
                    standby.start(&["restore_command=false"])?;
                } else {
                    fewest = self.ledger[old].archived_commits().len();
                    standby.start(&[])?;
                }
            }
        }
        let branch = self.promote(&mut standby, fewest)?;
        self.make_production(standby, branch);
        Ok(())
    }

    /// Promotes production's standby, which must then have the `fewest` commits, or more.
    pub fn promote(&mut self, standby: &mut Server, fewest: usize) -> Result<BranchId> {
        let old = self.ledger.production();
        standby.promote()?;
        let count = self.judge_rows(standby, old, fewest..=self.ledger[old].commits.len())?;
        // It archives what it has of the old timeline's last segment, as a `.partial` file.
        let fork = standby.fork()?.expect("a promotion begins a timeline");
        self.ledger[old].archived_to = self.ledger[old].archived_to.max(fork);
        self.add_branch(standby, old, count, true)
    }

    /// Takes the standby out of the world, after making one if there is none and pbackup agrees.
    pub fn borrow_standby(&mut self) -> Result<Option<Server>> {
        if self.standby.is_some() {
            return Ok(self.standby.take());
        }
        let (branch, standby) = (self.ledger.production(), self.new_server());
        let (host, port) = (self.production.sockets.display(), self.production.port);
        let primary = format!("--primary-conninfo=host={host} port={port} user=postgres");
        let request = Request { role: Role::Standby, ..Request::new(branch, Target::EndOfArchive) };
        if self.negotiate(request, &standby, &[&primary])?.is_none() {
            return Ok(None);
        }
        self.standby.insert(standby).start(&[])?;
        self.settle()?;
        let mut standby = self.standby.take().expect("it was just put there");
        let count = self.ledger[branch].commits.len();
        self.judge_rows(&mut standby, branch, count..=count)?;
        Ok(Some(standby))
    }

    /// For a `server` whose recovery along `parent` has just ended, with `count` commits.
    pub fn add_branch(
        &mut self,
        server: &mut Server,
        parent: BranchId,
        count: usize,
        archives: bool,
    ) -> Result<BranchId> {
        let timeline = server.timeline()?;
        // The copy of a stopped cluster may start without recovery, just after its newest backup.
        let newest = self.ledger.backups_on(parent).map(|backup| backup.end).max();
        let fork = server.fork()?.or(newest).unwrap_or(Lsn(0));
        self.client.note(format!("    timeline {timeline} begins at {fork}"));
        if archives && !self.ledger.is_unused(timeline) {
            return Err(server.failure(Fault::TimelineReused, &format!("it is on {timeline}")));
        }
        let branch = self.ledger.add_branch(parent, timeline, fork, count);
        self.ledger[branch].archives = archives;
        Ok(branch)
    }

    fn make_production(&mut self, server: Server, branch: BranchId) {
        let old = std::mem::replace(&mut self.production, server);
        if old.directory != self.production.directory {
            old.discard();
        }
        self.ledger.productions.push(branch);
    }

    /// A target that the repository should reach, mostly on production's history.
    pub fn draw_request(&mut self, role: Role, kind: TargetKind) -> Result<Request> {
        let needs_commits = !matches!(kind, TargetKind::None | TargetKind::Immediate);
        let production = self.ledger.production();
        if needs_commits && self.reachable_commits(production).len() < 2 {
            self.write(2..=3)?;
            self.switch_wal()?;
        }
        let is_possible = |id: &BranchId| {
            let (branch, has_backup) = (&self.ledger[*id], self.ledger.first_base(*id).is_some());
            let has_commits = !needs_commits || self.reachable_commits(*id).len() >= 2;
            branch.archives && !branch.is_given_up && has_backup && has_commits
        };
        let branches: Vec<_> =
            self.ledger.productions.iter().copied().filter(is_possible).collect();
        let visible = self.ledger.visible_production();
        let Some(&newest) = branches.last() else {
            return Ok(Request { role, ..Request::new(visible, Target::EndOfArchive) });
        };
        let branch =
            if self.random.u8(..3) == 0 { pick(&mut self.random, &branches) } else { newest };
        let (target, is_implied) = self.draw_target(branch, kind);
        let names_branch = !is_implied || self.random.u8(..5) == 0;
        Ok(Request { branch, target, role, names_branch })
    }

    /// Also gives whether the target means that branch without being told.
    fn draw_target(&mut self, branch: BranchId, kind: TargetKind) -> (Target, bool) {
        let is_production = branch == self.ledger.visible_production();
        let commits = self.reachable_commits(branch).to_vec();
        let mut any_commit = || pick(&mut self.random, &commits);
        let target = match kind {
            TargetKind::None => Target::EndOfArchive,
            TargetKind::Immediate => Target::Immediate,
            TargetKind::Lsn => Target::Lsn(any_commit().start),
            TargetKind::Name => Target::Name(any_commit().value),
            TargetKind::Xid => Target::Xid(any_commit().xid),
            TargetKind::Time => {
                let index = self.random.usize(1..commits.len());
                let (before, after) = (commits[index - 1], commits[index]);
                // Between two of its commits a branch was production, so the time alone means its
                // rows. If it was abandoned since, pbackup wants that confirmed.
                let may_object = !self.client.is_blameless;
                let is_implied = before.branch == after.branch && (is_production || may_object);
                return (Target::Time(midway(before.time, after.time)), is_implied);
            }
        };
        (target, is_production)
    }

    /// The archived commits of `branch` that came after one of its backups.
    fn reachable_commits(&self, branch: BranchId) -> &[Commit] {
        let oldest = self.ledger.first_base(branch);
        let since = oldest.map_or(Timestamp::MAX, |backup| backup.finished);
        let commits = self.ledger[branch].archived_commits();
        &commits[commits.partition_point(|commit| commit.time < since)..]
    }
}

/// In whole microseconds, as a server counts.
pub fn midway(from: Timestamp, to: Timestamp) -> Timestamp {
    let microseconds = from.as_microsecond().midpoint(to.as_microsecond());
    Timestamp::from_microsecond(microseconds).expect("it lies between two times").max(from)
}
