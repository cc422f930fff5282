//! What must hold of the repository after every step.
//!
//! Two more rules hold all the time. [`crate::client`] allows no objection before the first
//! mistake, and [`crate::restore`] judges the rows of every restore that is used.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use postgres::Timeline;
use serde_json::Value;

use crate::client::{Status, parse};
use crate::failure::{Failure, Fault, Result, require};
use crate::ledger::{BranchId, Target};
use crate::recoveries::midway;
use crate::restore::Request;
use crate::server::Server;
use crate::steps::pick;
use crate::world::World;

/// Starting servers is most of a seed's cost, so what has not changed is not judged again.
#[derive(Default)]
pub struct Oracle {
    /// The repository's files at the last verdict. A name tells a file's content.
    files: BTreeSet<PathBuf>,
    /// Each window that was restored, with the files that it rested on.
    windows: BTreeSet<(Window, BTreeSet<PathBuf>)>,
    /// The production that could be restored before this step's `expire`.
    must_survive: Option<BranchId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Window {
    branch: BranchId,
    from: Timestamp,
    to: Timestamp,
}

impl World<'_> {
    pub fn judge_repository(&mut self) -> Result {
        let (mut files, must_survive) = (BTreeSet::new(), self.oracle.must_survive.take());
        self.client.present_members().for_each(|member| gather_files(member, &mut files));
        if files == self.oracle.files {
            return Ok(());
        }
        self.oracle.files = files;
        let restored = self.judge_latest()?;
        if let Some(branch) = must_survive.filter(|branch| restored != Some(*branch)) {
            self.judge_survival(branch)?;
        }
        for window in self.client.run(&["list"])?.list("windows") {
            let window = self.read_window(window)?;
            let files = self.files_under(window.branch);
            if self.oracle.windows.insert((window, files)) {
                self.judge_window(window)?;
            }
        }
        Ok(())
    }

    /// To be called before `expire`.
    pub fn note_what_must_survive(&mut self) -> Result {
        let (branch, server) = (self.ledger.visible_production(), self.new_server());
        let request = Request::new(branch, Target::EndOfArchive).naming_branch();
        let answer = self.restore(request, &server.directory, &["--dry-run"])?;
        self.oracle.must_survive = Some(branch).filter(|_| answer.status != Status::Refused);
        Ok(())
    }

    /// If `check` passes, `restore latest` must too. If that passes, it must give production's
    /// last archived commit. Gives the branch that was restored.
    fn judge_latest(&mut self) -> Result<Option<BranchId>> {
        let is_in_order = self.client.run(&["check"])?.status == Status::Done;
        let request = Request::new(self.ledger.visible_production(), Target::EndOfArchive);
        let server = self.new_server();
        if self.restore(request, &server.directory, &[])?.status == Status::Done {
            return self.judge_copy(server, request).map(|()| Some(request.branch));
        }
        server.discard();
        require(!is_in_order, Fault::FalseCheck, "see the last two commands").map(|()| None)
    }

    fn judge_survival(&mut self, branch: BranchId) -> Result {
        let has_backup = self.ledger.backups_on(branch).next().is_some();
        require(has_backup, Fault::ExpireLosesProduction, "it has no backup left")?;
        let request = Request::new(branch, Target::EndOfArchive).naming_branch();
        let server = self.new_server();
        let status = self.restore(request, &server.directory, &[])?.status;
        require(status != Status::Refused, Fault::ExpireLosesProduction, "restore refuses")?;
        self.judge_copy(server, request)
            .map_err(|failure| Failure { fault: Fault::ExpireLosesProduction, ..failure })
    }

    fn read_window(&self, json: &Value) -> Result<Window> {
        let timeline = json["timeline"].as_u64().expect("a timeline is a number") as u32;
        let Some(branch) = self.ledger.in_archive(Timeline(timeline)) else {
            return Err(Failure::new(Fault::FalseWindow, format!("no server archived {json}")));
        };
        Ok(Window { branch, from: parse(&json["from"]), to: parse(&json["to"]) })
    }

    fn judge_window(&mut self, window: Window) -> Result {
        let target = Target::Time(self.draw_time(window));
        let (request, server) =
            (Request::new(window.branch, target).naming_branch(), self.new_server());
        let absent = self.client.absent.as_ref();
        let without = absent.map(|member| format!("--without={}", member.display()));
        let answer = self.restore(request, &server.directory, without.as_deref().as_slice())?;
        require(answer.status != Status::Refused, Fault::FalseWindow, format!("{window:?}"))?;
        self.judge_copy(server, request)
    }

    /// One of its ends, the very time of a commit, or a time between two of these.
    fn draw_time(&mut self, Window { branch, from, to }: Window) -> Timestamp {
        let commits = self.ledger[branch].commits.iter().map(|commit| commit.time);
        let inside = commits.filter(|time| (from..to).contains(time));
        let times: Vec<_> = [from].into_iter().chain(inside).chain([to]).collect();
        let index = self.random.usize(1..times.len());
        let between = midway(times[index - 1], times[index]);
        pick(&mut self.random, &[from, to, times[index], between, between])
    }

    fn judge_copy(&mut self, mut server: Server, request: Request) -> Result {
        self.recover(&mut server, request, &[])?;
        server.discard();
        Ok(())
    }

    /// All but the WAL of later timelines, and the backups that do not lie on `branch`.
    fn files_under(&self, branch: BranchId) -> BTreeSet<PathBuf> {
        let is_on_branch = |id: &str| self.ledger.backups_on(branch).any(|backup| backup.id == id);
        let ids = self.ledger.backups.iter().map(|backup| backup.id.as_str());
        let other_backups: Vec<_> = ids.filter(|id| !is_on_branch(id)).collect();
        let matters = |path: &&PathBuf| {
            let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            let timeline = name.get(..8).and_then(|digits| u32::from_str_radix(digits, 16).ok());
            timeline.is_none_or(|timeline| timeline <= self.ledger[branch].timeline.0)
                && !path.iter().any(|part| other_backups.iter().any(|id| part == *id))
        };
        self.oracle.files.iter().filter(matters).cloned().collect()
    }
}

fn gather_files(directory: &Path, files: &mut BTreeSet<PathBuf>) {
    for entry in fs::read_dir(directory).expect("could not list the repository").flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            gather_files(&entry.path(), files);
        } else {
            files.insert(entry.path());
        }
    }
}
