//! What can happen to a cluster. A step that is not possible at its moment does nothing.

use std::time::Duration;

use fastrand::Rng;
use jiff::SignedDuration;
use postgres::internal::WalEvent;
use store::internal::GivenUp;

use super::promises::target_at;
use super::{Life, Verdict};
use crate::history::world::{LATEST, Restored, ServerIndex, Take};
use crate::history::{
    BranchName, CalendarRules, RecoveryRequest, RetentionRules, Target, TargetTimeline,
};

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Production(Work),
    Wait {
        seconds: i64,
    },
    ClientClockJumps {
        seconds: i64,
    },
    /// The standby gets all that production has.
    Stream,
    /// A new standby comes from `restore --standby`.
    RestoreStandby,
    TakeFromStandby {
        is_incremental: bool,
        is_stale: bool,
    },
    Failover {
        is_lagging: bool,
    },
    /// Production is replaced by a restore.
    Recover {
        goal: Goal,
        archives: bool,
    },
    KeepFull(usize),
    /// With a hold on the backup of this number, if there is one.
    KeepDaily {
        days: usize,
        held: usize,
    },
    KeepWithin {
        seconds: u64,
    },
    /// A restore beside production: a rehearsal if it archives, or else a clone.
    StartRival {
        goal: Goal,
        archives: bool,
    },
    /// A second standby is promoted beside production.
    PromoteRival,
    /// A failover, after which the old primary goes on.
    SplitBrain,
    Rival(Work),
    /// The rivals are thrown away, and given up with `expire --timeline`.
    GiveUpRivals,
    StartArchiving,
    LoseFile(usize),
    LoseBackup(usize),
    /// From here on, this release writes to a repository of release 1.
    Upgrade,
}

/// What a primary does.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    Commit,
    Publish,
    Switch,
    Bulk,
    RestorePoint,
    Crash,
    Backup { is_incremental: bool, how: How },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum How {
    Local,
    Remote,
    Busy,
    WithoutWal,
    Stopped,
}

/// Where a recovery ends.
#[derive(Clone, Copy, Debug)]
pub enum Goal {
    End,
    Immediate,
    /// At the record that so many others follow.
    Back(usize, Kind),
}

/// How a target names a record.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Time,
    Lsn,
    /// By its xid or its name, if it has one.
    Itself,
}

impl Work {
    fn draw(rng: &mut Rng) -> Self {
        let ways = [How::Local, How::Local, How::Remote, How::Busy, How::WithoutWal, How::Stopped];
        match rng.u8(..13) {
            0..3 => Self::Commit,
            3..5 => Self::Publish,
            5..7 => Self::Switch,
            7 => Self::Bulk,
            8 => Self::RestorePoint,
            9 => Self::Crash,
            _ => Self::Backup { is_incremental: rng.bool(), how: rng.choice(ways).unwrap() },
        }
    }
}

impl Goal {
    fn draw(rng: &mut Rng) -> Self {
        match rng.u8(..6) {
            0 | 1 => Self::End,
            2 => Self::Immediate,
            _ => Self::Back(
                rng.usize(..12),
                rng.choice([Kind::Time, Kind::Lsn, Kind::Itself]).unwrap(),
            ),
        }
    }
}

impl Step {
    pub fn ordinary(rng: &mut Rng) -> Self {
        match rng.u8(..26) {
            0..13 => Self::Production(Work::draw(rng)),
            13 => Self::Wait { seconds: rng.i64(0..3600) },
            14 => Self::ClientClockJumps { seconds: rng.i64(-100_000..100_000) },
            15 => Self::Stream,
            16 => Self::RestoreStandby,
            17 | 18 => Self::TakeFromStandby { is_incremental: rng.bool(), is_stale: false },
            19 | 20 => Self::Failover { is_lagging: rng.bool() },
            21 | 22 => Self::Recover { goal: Goal::draw(rng), archives: true },
            23 | 24 => Self::KeepFull(rng.usize(1..3)),
            _ => Self::KeepWithin { seconds: rng.u64(1..60) },
        }
    }

    pub fn with_rivals(rng: &mut Rng) -> Self {
        match rng.u8(..25) {
            0 | 1 => Self::StartRival { goal: Goal::draw(rng), archives: rng.bool() },
            2 => Self::PromoteRival,
            3..7 => Self::Rival(Work::draw(rng)),
            7 => Self::GiveUpRivals,
            8 => Self::SplitBrain,
            _ => Self::ordinary(rng),
        }
    }

    pub fn any(rng: &mut Rng) -> Self {
        match rng.u8(..32) {
            0 => Self::Recover { goal: Goal::draw(rng), archives: false },
            1 => Self::StartArchiving,
            2 | 3 => Self::LoseFile(rng.usize(..6)),
            4 => Self::LoseBackup(rng.usize(..3)),
            5 => Self::TakeFromStandby { is_incremental: rng.bool(), is_stale: true },
            _ => Self::with_rivals(rng),
        }
    }
}

impl Life {
    pub fn apply(&mut self, step: Step) -> Verdict {
        match step {
            Step::Production(work) => return self.work(self.production, work),
            Step::Rival(work) => {
                return self.running_rival.map_or(Ok(()), |it| self.work(it, work));
            }
            Step::Wait { seconds } => self.world.wait(seconds),
            // Release 1 recorded no other time, so with it nothing can make up for a wrong one.
            Step::ClientClockJumps { .. } if self.world.is_release_1 => {}
            Step::ClientClockJumps { seconds } => {
                self.world.client_error = SignedDuration::from_secs(seconds)
            }
            Step::Stream => _ = self.standby(false),
            Step::RestoreStandby => self.restore_standby(),
            Step::TakeFromStandby { is_incremental, is_stale } => {
                self.is_damaged |= is_stale;
                let standby = self.standby(is_stale);
                return self.take(standby, is_incremental, How::Local);
            }
            Step::Failover { is_lagging } => self.fail_over(is_lagging),
            Step::Recover { goal, archives } => {
                if let Some(restored) = self.restore_production(goal) {
                    self.is_damaged |= !archives;
                    let server = self.world.start(restored, archives);
                    self.crown(server);
                }
            }
            Step::KeepFull(count) => {
                return self
                    .expire(&RetentionRules { keep_full: Some(count), ..Default::default() });
            }
            Step::KeepDaily { days, held } => {
                let calendar = CalendarRules { daily: days, ..Default::default() };
                let held = self.world.repository.facts.backups.get(held);
                let held = Vec::from_iter(held.map(|it| (it.id.clone(), "it is held".into())));
                return self.expire(&RetentionRules { calendar, held, ..Default::default() });
            }
            Step::KeepWithin { seconds } => {
                let keep_within = Some(Duration::from_secs(seconds));
                return self.expire(&RetentionRules { keep_within, ..Default::default() });
            }
            Step::StartRival { goal, archives } => {
                let restored = self.restore_production(goal);
                self.running_rival = restored.map(|it| self.world.start(it, archives));
                self.rivals.extend(self.running_rival);
            }
            Step::PromoteRival => {
                let rival = self.world.standby_of(self.production);
                self.world.promote(rival);
                self.running_rival = Some(rival);
                self.rivals.push(rival);
            }
            Step::SplitBrain => {
                self.running_rival = Some(self.production);
                self.rivals.push(self.production);
                self.fail_over(false);
            }
            Step::GiveUpRivals => return self.give_up_rivals(),
            Step::StartArchiving => self.world[self.production].archives = true,
            Step::Upgrade => self.world.is_release_1 = false,
            Step::LoseFile(back) => self.lose_file(back),
            Step::LoseBackup(back) => {
                if let Some(backup) = self.world.repository.facts.backups.iter_mut().nth_back(back)
                {
                    (backup.loss, self.is_damaged) = (Some("a member is lost".into()), true);
                }
            }
        }
        Ok(())
    }

    fn number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    fn work(&mut self, server: ServerIndex, work: Work) -> Verdict {
        let (number, world) = (self.number(), &mut self.world);
        match work {
            Work::Commit => _ = world.commit(server, number),
            Work::Publish => world.publish(server, number),
            Work::Switch => world.switch(server),
            Work::Bulk => _ = world.write_bytes(server, WalEvent::Other, 600 << 10),
            Work::RestorePoint => {
                _ = world.write(server, WalEvent::RestorePoint(number.to_string().into()))
            }
            Work::Crash => _ = world.checkpoint(server, WalEvent::Restart),
            Work::Backup { is_incremental, how } => return self.take(server, is_incremental, how),
        }
        Ok(())
    }

    fn take(&mut self, server: ServerIndex, is_incremental: bool, how: How) -> Verdict {
        let number = self.number();
        let take = Take {
            is_incremental,
            is_stopped: how == How::Stopped,
            // Without an archiver that works, such a backup fails.
            lacks_wal: how == How::WithoutWal
                && self.world[server].archives
                && !self.world[server].is_stalled,
            is_remote: how == How::Remote,
            straggler: (how == How::Busy).then_some(number),
        };
        self.take_checked(server, &format!("b{number}x"), take)
    }

    /// One that has all, unless it `may_lag` and there is one.
    fn standby(&mut self, may_lag: bool) -> ServerIndex {
        let lagging = self.standby.filter(|_| may_lag);
        *self.standby.insert(lagging.unwrap_or_else(|| self.world.standby_of(self.production)))
    }

    fn restore_standby(&mut self) {
        let restored =
            self.world.repository.restore(&RecoveryRequest { is_standby: true, ..LATEST });
        if let Some(restored) = restored.ok().filter(|it| self.is_of_production(it)) {
            self.standby = Some(self.world.start_standby(restored));
        }
    }

    fn fail_over(&mut self, is_lagging: bool) {
        let standby = self.standby(is_lagging);
        // A standby that is behind every backup leaves none that fits.
        let repository = &self.world.repository;
        let mut backups =
            repository.facts.backups.iter().filter(|it| !repository.is_before_hole(it));
        self.is_damaged |= !backups.any(|backup| self.is_past_of(backup, standby));
        self.world.promote(standby);
        self.crown(standby);
    }

    fn crown(&mut self, server: ServerIndex) {
        (self.production, self.standby) = (server, None);
        self.reigns.push(server);
        self.is_damaged |= self.world[server].is_stalled;
    }

    fn is_of_production(&self, restored: &Restored) -> bool {
        let production = &self.world[self.production];
        restored.failure.is_none()
            && production.continues(&restored.server.log)
            && restored.server.history.text == production.history.text
    }

    /// The operator knows production's timeline, and sees whether the data is right.
    fn restore_production(&self, goal: Goal) -> Option<Restored> {
        let production = &self.world[self.production];
        let target = match goal {
            Goal::End => None,
            Goal::Immediate => Some(Target::Immediate),
            Goal::Back(count, kind) => {
                Some(target_at(production.log.iter().nth_back(count)?, kind))
            }
        };
        let timeline = Some(TargetTimeline::Number(production.history.timeline()));
        let request = RecoveryRequest { target: target.as_ref(), timeline, ..LATEST };
        let restored = self.world.repository.restore(&request).ok()?;
        (restored.failure.is_none() && production.continues(&restored.server.log))
            .then_some(restored)
    }

    fn give_up_rivals(&mut self) -> Verdict {
        self.running_rival = None;
        while let Some(&rival) = self.rivals.last()
            && self.give_up(rival).is_ok()
        {
            self.rivals.pop();
        }
        self.expire(&RetentionRules::default())
    }

    /// By its number if that is its own in the archive, and else by each backup that is left.
    fn give_up(&mut self, rival: ServerIndex) -> crate::Result<()> {
        let (timeline, repository) =
            (self.world[rival].history.timeline(), &mut self.world.repository);
        if repository.owners.get(&timeline) == Some(&rival) {
            return repository.give_up(&BranchName::Timeline(timeline));
        }
        let backups = repository.contents.iter().filter(|(_, (server, _))| *server == rival);
        for id in Vec::from_iter(backups.map(|(id, _)| id.clone())) {
            if !repository.facts.given_up.contains(&GivenUp::Backup(id.clone())) {
                repository.give_up(&BranchName::Backup(id.to_string()))?;
            }
        }
        Ok(())
    }

    fn lose_file(&mut self, back: usize) {
        if let Some(lost) = self.world.repository.files.keys().nth_back(back).copied() {
            self.world.repository.remove_files(|file| file == lost);
            self.is_damaged = true;
        }
    }
}
