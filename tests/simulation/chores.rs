//! What else a DBA does with a repository. None of it may change what a restore gives.

use std::process::Command;
use std::time::Duration;
use std::{fs, mem, thread};

use nix::sys::signal::Signal;
use testkit::{has_fuse, run, wait_until};

use crate::backups::{BackupOptions, Retention, Source};
use crate::client::Status;
use crate::failure::{Fault, Result, require};
use crate::ledger::Target;
use crate::recoveries::TargetKind;
use crate::restore::{Request, Role};
use crate::steps::pick;
use crate::world::World;

impl World<'_> {
    /// A later take may resume it, after whatever happens in between.
    pub fn interrupt_take(&mut self) -> Result {
        let mut arguments = BackupOptions::full(Source::Primary).arguments(&self.production);
        // At this rate it cannot finish.
        arguments.extend(self.client.storing_flags().chain(["--max-rate=1M".into()]));
        let take = self.client.start(&arguments);
        thread::sleep(Duration::from_millis(self.random.u64(100..1500)));
        let status = take.end(Signal::SIGKILL);
        require(status.code().is_none() || !self.client.is_blameless, Fault::FalseAlarm, "take")?;
        self.production.wait_for("NOT EXISTS (SELECT FROM pg_replication_slots)")
    }

    /// `wal-receive` runs for a few commits, which are safe from then on.
    pub fn receive(&mut self) -> Result {
        let directory = self.production.directory.display().to_string();
        let receiver = self.client.start(&["wal-receive", &directory, "--synchronous"]);
        let is_ours = "FROM pg_stat_replication WHERE application_name = 'pbackup_wal_receive'";
        self.production.wait_for(&format!("EXISTS (SELECT {is_ours} AND state = 'streaming')"))?;
        self.write(1..=3)?;
        let flushed = self.production.flushed()?;
        self.production
            .wait_for(&format!("EXISTS (SELECT {is_ours} AND flush_lsn >= '{flushed}')"))?;
        let signal = pick(&mut self.random, &[Signal::SIGTERM, Signal::SIGKILL]);
        let is_content = receiver.end(signal).success() || signal == Signal::SIGKILL;
        require(is_content || !self.client.is_blameless, Fault::FalseAlarm, "wal-receive")?;
        let branch = self.ledger.production();
        self.ledger[branch].note_stored(flushed);
        self.ledger[branch].received = self.ledger[branch].count_until(flushed);
        self.production.wait_for("NOT EXISTS (SELECT FROM pg_replication_slots WHERE active)")?;
        self.production
            .query("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
            .map(drop)
    }

    /// A member is wiped, and a new one at its path is filled from the parity.
    pub fn replace_disk(&mut self) -> Result {
        self.note_what_must_survive()?;
        let lost = self.random.usize(..self.client.members.len());
        self.client.replace_member(lost)?;
        let status = self.client.run(&["repair"])?.status;
        require(status != Status::Refused, Fault::NotMended, "repair fails")
    }

    /// If `check` passes, so must the commands that look deeper.
    pub fn prove(&mut self) -> Result {
        if self.client.run(&["check"])?.status != Status::Done {
            return Ok(());
        }
        let bindir = format!("--bindir={}", self.production.bindir().display());
        for line in [&["verify"][..], &["drill", "latest", "--target-end", &bindir], &["find"]] {
            require(self.client.run(line)?.status != Status::Refused, Fault::FalseCheck, line[0])?;
        }
        Ok(())
    }

    /// Whatever the repository can restore, a new copy of it can.
    pub fn restore_from_copy(&mut self) -> Result {
        self.switch_wal()?;
        let (branch, mut server) = (self.ledger.visible_production(), self.new_server());
        let request = Request::new(branch, Target::EndOfArchive).naming_branch();
        if self.restore(request, &server.directory, &["--dry-run"])?.status != Status::Done {
            return Ok(());
        }
        let far = server.directory.with_extension("far");
        let near = mem::replace(&mut self.client.members, vec![far.clone()]);
        self.client.init()?;
        self.client.upgrade()?;
        self.client.members = near;
        let status = self.client.run(&["copy", "--to", &far.display().to_string()])?.status;
        require(status != Status::Refused, Fault::FalseCopy, "copy fails")?;
        let near = mem::replace(&mut self.client.members, vec![far.clone()]);
        let status = self.restore(request, &server.directory, &[])?.status;
        require(status != Status::Refused, Fault::FalseCopy, "restore refuses")?;
        self.recover(&mut server, request, &[])?;
        server.discard();
        self.client.members = near;
        fs::remove_dir_all(far).expect("could not remove the copy");
        Ok(())
    }

    /// A server recovers on a mount, while `expire` runs beside it.
    pub fn inspect_mount(&mut self, kind: TargetKind) -> Result {
        if !has_fuse() {
            return self.inspect(Role::Copy, kind);
        }
        let (request, mut server) = (self.draw_request(Role::Copy, kind)?, self.new_server());
        let Some(request) = self.negotiate(request, &server, &["--dry-run"])? else {
            return Ok(());
        };
        let mut words = self.restore_line(request, &server.directory);
        words.retain(|word| word != "-o");
        words[0] = "mount".into();
        let answer = self.client.run_as_ourselves(&words)?;
        require(answer.is_usable(), Fault::FalseDryRun, "mount")?;
        let counts = self.ledger.expected(request.branch, request.target);
        let judged = (|| {
            let retention = Retention::draw(&mut self.random);
            self.expire(retention)?;
            server.start(&[])?;
            self.judge_rows(&mut server, request.branch, counts)
        })();
        server.crash();
        run(Command::new("umount").arg("--lazy").arg(&server.directory));
        // Its pin ends with it.
        let process = answer.json["pid"].as_u64().expect("a mount has a process");
        wait_until(|| fs::read_link(format!("/proc/{process}/cwd")).is_err());
        judged.map(drop)
    }
}
