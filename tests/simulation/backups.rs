//! The nightly job: `take` and `expire`.

use fastrand::Rng;

use crate::client::{Answer, Status, parse};
use crate::failure::Result;
use crate::ledger::BranchId;
use crate::server::Server;
use crate::steps::pick;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Primary,
    Standby,
    /// One that has stopped replaying, while production went on and was backed up.
    StaleStandby,
    /// Production, shut down for the backup.
    Stopped,
}

#[derive(Clone, Copy, Debug)]
pub struct BackupOptions {
    pub source: Source,
    pub is_incremental: bool,
    pub is_remote: bool,
    pub has_wal: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Retention {
    Full(u8),
    Within(&'static str),
    Daily,
}

impl BackupOptions {
    pub fn full(source: Source) -> Self {
        Self { source, is_incremental: false, is_remote: false, has_wal: true }
    }

    pub fn draw(source: Source, random: &mut Rng) -> Self {
        let is_running = source != Source::Stopped;
        Self {
            source,
            is_incremental: random.bool(),
            is_remote: random.u8(..3) == 0 && is_running,
            has_wal: random.u8(..5) > 0 || !is_running,
        }
    }

    pub fn is_of_standby(self) -> bool {
        matches!(self.source, Source::Standby | Source::StaleStandby)
    }

    /// The command that backs up `server`.
    pub fn arguments(self, server: &Server) -> Vec<String> {
        let mut words = vec!["take".to_owned()];
        if self.is_remote {
            let host = server.sockets.display().to_string();
            words.extend(["-h".into(), host, "-p".into(), server.port.to_string()]);
        } else {
            words.push(server.directory.display().to_string());
        }
        if self.is_incremental {
            words.extend(["-i", "latest"].map(String::from));
        }
        if !self.has_wal {
            words.extend(["-X", "none"].map(String::from));
        }
        words
    }
}

impl Retention {
    /// A seed lasts for seconds, so these durations reach back a few steps.
    pub fn draw(random: &mut Rng) -> Self {
        let rules = [
            Self::Full(1),
            Self::Daily,
            Self::Full(1),
            Self::Full(2),
            Self::Within("1s"),
            Self::Within("4s"),
        ];
        pick(random, &rules)
    }

    pub fn arguments(self) -> [String; 2] {
        match self {
            Self::Full(count) => ["--keep-full".into(), count.to_string()],
            Self::Daily => ["--keep-daily".into(), "1".into()],
            Self::Within(duration) => ["--keep-within".into(), duration.into()],
        }
    }
}

impl World<'_> {
    pub fn back_up(&mut self, options: BackupOptions) -> Result {
        if options.is_of_standby() {
            return self.back_up_standby(options);
        }
        if options.source == Source::Stopped {
            self.stop_production()?;
        }
        self.take(&options.arguments(&self.production), self.ledger.production())?;
        if options.source == Source::Stopped {
            self.production.start(&[])?;
        }
        self.settle()
    }

    fn back_up_standby(&mut self, options: BackupOptions) -> Result {
        let Some(mut standby) = self.borrow_standby()? else { return Ok(()) };
        // Otherwise the backup starts where an earlier one did, since a standby makes no checkpoint.
        if self.random.bool() {
            self.production.query("CHECKPOINT")?;
            let flushed = self.production.flushed()?;
            standby.wait_for(&format!("pg_last_wal_replay_lsn() >= '{flushed}'"))?;
        }
        if options.source == Source::StaleStandby {
            standby.query("SELECT pg_wal_replay_pause()")?;
            standby.wait_for("pg_get_wal_replay_pause_state() = 'paused'")?;
            self.write(1..=2)?;
            self.back_up(BackupOptions::full(Source::Primary))?;
        }
        self.take(&options.arguments(&standby), self.ledger.production())?;
        standby.query("SELECT pg_wal_replay_resume()")?;
        self.standby = Some(standby);
        Ok(())
    }

    /// Runs `take` on a server of `branch`.
    pub fn take(&mut self, arguments: &[String], branch: BranchId) -> Result<Status> {
        let line = Vec::from_iter(arguments.iter().cloned().chain(self.client.storing_flags()));
        let Answer { status, json } = self.client.run(&line)?;
        if status != Status::Refused {
            self.ledger.add_backup(parse(&json["id"]), branch, parse(&json["cluster"]["end_lsn"]));
        }
        Ok(status)
    }

    /// Holds the oldest backup, or the newest.
    pub fn hold(&mut self) -> Result {
        let backups = &self.ledger.backups;
        let Some(backup) = (if self.random.bool() { backups.first() } else { backups.last() })
        else {
            return Ok(());
        };
        let id = backup.id.clone();
        self.has_held = true;
        self.client.upgrade()?;
        self.client.run(&["hold", &id]).map(drop)
    }

    pub fn release_holds(&mut self) -> Result {
        let listed = self.client.run(&["list"])?;
        for backup in listed.list("backups").iter().filter(|backup| backup["held"] == true) {
            self.client.run(&[
                "hold",
                backup["id"].as_str().expect("it has an id"),
                "--release",
            ])?;
        }
        Ok(())
    }

    pub fn combine(&mut self) -> Result {
        let Answer { status, json } = self.client.run(&["combine", "latest", "--into-repo"])?;
        if status != Status::Refused {
            let input = json["inputs"]
                .as_array()
                .and_then(|all| all.last()?.as_str())
                .expect("it has inputs");
            self.ledger.add_combined(parse(&json["id"]), input);
        }
        Ok(())
    }

    pub fn expire(&mut self, retention: Retention) -> Result {
        self.note_what_must_survive()?;
        self.run_expire(&retention.arguments()).map(drop)
    }

    pub fn run_expire(&mut self, [flag, value]: &[String; 2]) -> Result<Status> {
        let answer = self.client.run(&["expire", flag, value])?;
        self.ledger
            .backups
            .retain(|backup| answer.list("removed").iter().all(|id| *id != backup.id));
        if self.has_held || flag == "--keep-daily" {
            self.ledger.note_holes();
        }
        Ok(answer.status)
    }
}
