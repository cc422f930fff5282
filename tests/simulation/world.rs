//! The servers and the repository of one seed, and what an application does to them.

use std::ops::RangeInclusive;

use fastrand::Rng;
use jiff::Timestamp;
use postgres::Lsn;
use testkit::Scratch;

use crate::backups::{BackupOptions, Source};
use crate::client::{Client, Habits};
use crate::failure::{Fault, Result};
use crate::ledger::{BranchId, Commit, Ledger, restore_point_before};
use crate::oracle::Oracle;
use crate::server::{SEGMENT_BYTES, Server, configure};
use crate::workshop::{Installation, Workshop};

const STEP_COUNT: RangeInclusive<u64> = 15..=18;

pub struct World<'a> {
    pub random: Rng,
    pub ledger: Ledger,
    pub client: Client,
    pub oracle: Oracle,
    pub production: Server,
    /// It streams from production, and has caught up at the end of each step.
    pub standby: Option<Server>,
    /// Whether this seed draws mistakes.
    pub is_careless: bool,
    /// Whether some production has run without archiving, so that WAL may be missing.
    pub may_have_gap: bool,
    /// Whether a member has been absent, so that a backup may have less parity.
    pub may_lack_parity: bool,
    pub has_held: bool,
    pub workshop: &'a Workshop,
    installation: &'a Installation,
    last_server: u16,
    /// Last, so that the servers are gone before their files.
    scratch: Scratch,
}

impl<'a> World<'a> {
    pub fn new(seed: u64, workshop: &'a Workshop) -> Self {
        let (mut random, scratch) = (Rng::with_seed(seed), Scratch::new());
        let installations = &workshop.installations;
        let installation = &installations[(seed / 2) as usize % installations.len()];
        let is_careless = seed % 2 == 1;
        Self {
            ledger: Ledger::new(),
            client: Client::new(&workshop.program, scratch.path(), Habits::draw(&mut random)),
            oracle: Oracle::default(),
            production: Server::new(&installation.postgres, scratch.path(), 0),
            standby: None,
            is_careless,
            may_have_gap: false,
            may_lack_parity: false,
            has_held: false,
            workshop,
            installation,
            last_server: 0,
            random,
            scratch,
        }
    }

    pub fn live(&mut self) -> Result {
        let mut seeds = self.random.fork();
        self.set_up()?;
        for number in 1..=seeds.u64(STEP_COUNT) {
            // Some draws depend on timing, as after --keep-within. That must not shift later steps.
            self.random = seeds.fork();
            let step = self.draw_step();
            self.client.note(format!("step {number}: {step:?}"));
            self.client.tally.steps += 1;
            self.play(step)?;
            self.settle()?;
            self.client.note("  judging");
            self.judge_repository()?;
        }
        Ok(())
    }

    /// Ends the servers, and keeps the files.
    pub fn into_scratch(self) -> Scratch {
        self.scratch
    }

    fn set_up(&mut self) -> Result {
        let major = self.installation.postgres.major();
        self.client.note(format!("set-up: PostgreSQL {major}, {:?}", self.client.habits));
        let directory = &self.production.directory;
        self.workshop.copy_template(self.installation, directory);
        let command = self.client.archive_command();
        configure(directory, &format!("archive_mode = on\narchive_command = '{command}'"));
        if self.random.bool() && major >= 17 {
            configure(directory, "summarize_wal = on");
        }
        self.client.init()?;
        if self.client.habits.has_columns {
            self.client.upgrade()?;
        }
        self.production.start(&[])?;
        self.write(1..=2)?;
        self.switch_wal()?;
        self.back_up(BackupOptions::full(Source::Primary))?;
        self.settle()
    }

    /// Names for a server that does not exist yet.
    pub fn new_server(&mut self) -> Server {
        self.last_server += 1;
        Server::new(&self.installation.postgres, self.scratch.path(), self.last_server)
    }

    /// Some commits on production.
    pub fn write(&mut self, count: RangeInclusive<u32>) -> Result {
        for _ in 0..self.random.u32(count) {
            let (branch, is_large) = (self.ledger.production(), self.random.u8(..12) == 0);
            let made = commit(&mut self.production, &mut self.ledger, branch, is_large)?;
            self.note_commit(made);
        }
        Ok(())
    }

    /// One commit on a server that is not production.
    pub fn write_on(&mut self, server: &mut Server, branch: BranchId) -> Result {
        let made = commit(server, &mut self.ledger, branch, false)?;
        self.note_commit(made);
        Ok(())
    }

    fn note_commit(&mut self, Commit { value, xid, time, start, end, branch }: Commit) {
        let timeline = self.ledger[branch].timeline;
        self.client.note(format!(
            "    commit {value} on timeline {timeline}: xid {xid}, {start} to {end}, at {time}"
        ));
    }

    pub fn switch_wal(&mut self) -> Result {
        self.client.note("    production switches its WAL");
        self.production.query("SELECT pg_switch_wal()")?;
        self.settle()
    }

    /// Waits for production's archiver and its standby, so that the ledger knows what each has.
    pub fn settle(&mut self) -> Result {
        let branch = self.ledger.production();
        let branch = &mut self.ledger[branch];
        if branch.archives {
            let flushed = self.production.flushed()?;
            self.production.wait_for_archiver()?;
            branch.archived_to = branch.archived_to.max(Lsn(flushed.0 - flushed.0 % SEGMENT_BYTES));
        }
        if let Some(standby) = &mut self.standby {
            let end = branch.commits.last().map_or(Lsn(0), |commit| commit.end);
            let end = end.max(branch.archived_to);
            standby.wait_for(&format!("pg_last_wal_replay_lsn() >= '{end}'"))?;
        }
        self.standby.iter().chain([&self.production]).try_for_each(|it| self.require_quiet(it))
    }

    /// A clean shutdown, which archives every commit.
    pub fn stop_production(&mut self) -> Result {
        self.client.note("    production stops");
        let (branch, flushed) = (self.ledger.production(), self.production.flushed()?);
        self.production.stop()?;
        if self.ledger[branch].archives {
            self.production.wait_for_archiver()?;
            self.ledger[branch].archived_to = flushed;
        }
        self.require_quiet(&self.production)
    }

    /// The archiver is idle by then, or the ledger could not know what it has archived.
    pub fn crash_production(&mut self) -> Result {
        self.settle()?;
        self.client.note("    production crashes");
        self.production.crash();
        Ok(())
    }

    /// The warnings of `wal-push` and `wal-get` go to the server's log.
    pub fn require_quiet(&self, server: &Server) -> Result {
        if self.client.is_blameless && server.log().contains("pbackup: warning") {
            return Err(server.failure(Fault::FalseAlarm, "its log has a warning"));
        }
        Ok(())
    }
}

/// Each row names the next, so a stale block shows even if no row is missing. A large commit
/// begins in one segment and ends in another.
fn commit(
    server: &mut Server,
    ledger: &mut Ledger,
    branch: BranchId,
    is_large: bool,
) -> Result<Commit> {
    let (value, filler_bytes) = (ledger.next_value(), if is_large { SEGMENT_BYTES } else { 0 });
    let start = server.value("SELECT pg_current_wal_insert_lsn()")?;
    let xid = server.value(&format!(
        "SELECT pg_create_restore_point('{}');
         UPDATE t SET successor = {value} WHERE successor IS NULL;
         INSERT INTO t VALUES ({value});
         SELECT pg_current_xact_id(), pg_logical_emit_message(true, '', repeat('x', {filler_bytes}))",
        restore_point_before(value)
    ))?;
    let end = server.flushed()?;
    let microseconds = server.value(&format!(
        "SELECT (extract(epoch FROM pg_xact_commit_timestamp('{xid}')) * 1000000)::bigint"
    ))?;
    let time = Timestamp::from_microsecond(microseconds).expect("it is about now");
    let commit = Commit { value, xid, time, start, end, branch };
    ledger[branch].commits.push(commit);
    Ok(commit)
}
