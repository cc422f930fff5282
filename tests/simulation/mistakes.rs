//! What goes wrong around a repository, and how a DBA mends it.

use std::fs;
use std::path::{Path, PathBuf};

use postgres::Timeline;

use crate::backups::{BackupOptions, Retention, Source};
use crate::client::{Status, parse};
use crate::failure::{Fault, Result, require};
use crate::recoveries::TargetKind;
use crate::restore::Role;
use crate::world::World;

impl World<'_> {
    pub fn rehearse(&mut self) -> Result {
        let Some(mut server) = self.borrow_standby()? else { return Ok(()) };
        let count = self.ledger[self.ledger.production()].commits.len();
        let branch = self.promote(&mut server, count)?;
        if self.random.bool() {
            self.write_on(&mut server, branch)?;
            server.query("SELECT pg_switch_wal()")?;
        }
        server.wait_for_archiver()?;
        server.discard();
        self.show_that_production_lives()
    }

    pub fn run_job_on_clone(&mut self, kind: TargetKind) -> Result {
        let (request, mut clone) = (self.draw_request(Role::Copy, kind)?, self.new_server());
        let Some(request) = self.negotiate(request, &clone, &[])? else { return Ok(()) };
        self.note_what_must_survive()?;
        let count = self.recover(&mut clone, request, &[])?;
        let branch = self.add_branch(&mut clone, request.branch, count, false)?;
        self.write_on(&mut clone, branch)?;
        let is_incremental = self.random.bool();
        let options = BackupOptions { is_incremental, ..BackupOptions::full(Source::Primary) };
        let status = self.take(&options.arguments(&clone), branch)?;
        // Some jobs go on after a warning.
        if self.random.bool() || status == Status::Done {
            let retention = Retention::draw(&mut self.random);
            self.run_expire(&retention.arguments())?;
        }
        clone.discard();
        self.show_that_production_lives()
    }

    /// Until this commit is archived, nothing tells a rehearsal or a clone from a failover.
    fn show_that_production_lives(&mut self) -> Result {
        self.write(1..=1)?;
        self.switch_wal()
    }

    /// A backup follows, since that is what stores a time.
    pub fn set_clock(&mut self, offset: &'static str) -> Result {
        self.client.clock_offset = Some(offset);
        let source = if self.random.u8(..3) == 0 { Source::Stopped } else { Source::Primary };
        let options = BackupOptions::draw(source, &mut self.random);
        self.back_up(BackupOptions { has_wal: true, ..options })?;
        if self.random.bool() {
            self.client.note("    the clock is right again");
            self.client.clock_offset = None;
        }
        Ok(())
    }

    pub fn lose_member(&mut self) -> Result {
        let member = self.random.choice(&self.client.members).expect("there are two").clone();
        fs::rename(&member, hiding_place(&member)).expect("could not move a member away");
        (self.client.absent, self.may_lack_parity) = (Some(member), true);
        self.write(1..=1)?;
        self.switch_wal()
    }

    pub fn return_member(&mut self) -> Result {
        let member = self.client.absent.take().expect("one was lost");
        fs::rename(hiding_place(&member), &member).expect("could not move a member back");
        self.client.run(&["check", "--mend"]).map(drop)
    }

    pub fn start_archiving(&mut self) -> Result {
        let command = self.client.archive_command();
        self.production.query("ALTER SYSTEM SET archive_mode = on")?;
        self.production.query(&format!("ALTER SYSTEM SET archive_command = '{command}'"))?;
        self.stop_production()?;
        self.production.start(&[])?;
        let branch = self.ledger.production();
        self.ledger[branch].archives = true;
        // Some of its WAL may be gone for good, so only a new backup protects it.
        let options = BackupOptions::draw(Source::Primary, &mut self.random);
        self.back_up(options)
    }

    /// Afterwards `check` must pass, or else it could keep its promise by always failing.
    pub fn mend(&mut self) -> Result {
        self.client.clock_offset = None;
        self.note_what_must_survive()?;
        let mut given_up = Vec::new();
        while let Some(name) = self.stray_branch()? {
            require(!given_up.contains(&name), Fault::NotMended, format!("{name} is still live"))?;
            let status = self.run_expire(&["--timeline".into(), name.clone()])?;
            require(status != Status::Refused, Fault::NotMended, "expire refuses")?;
            if let Some(id) = name.parse().ok().and_then(|it| self.ledger.in_archive(Timeline(it)))
            {
                self.ledger[id].is_given_up = true;
            }
            given_up.push(name);
        }
        if std::mem::take(&mut self.may_have_gap) {
            self.back_up(BackupOptions::full(Source::Primary))?;
            self.release_holds()?;
            self.run_expire(&Retention::Full(1).arguments())?;
        }
        let status = self.client.run(&["check"])?.status;
        require(status == Status::Done, Fault::NotMended, "check still objects")
    }

    /// The name of a live branch that is not production.
    fn stray_branch(&mut self) -> Result<Option<String>> {
        let production = self.ledger[self.ledger.production()].timeline.to_string();
        let list = self.client.run(&["list"])?;
        let live = list.list("branches").iter().filter(|branch| branch["state"] == "live");
        Ok(live.map(|branch| parse(&branch["name"])).find(|name| *name != production))
    }
}

fn hiding_place(member: &Path) -> PathBuf {
    member.with_extension("away")
}
