//! One restore, from its command line to the verdict on its rows.

use std::ops::RangeInclusive;
use std::path::Path;

use crate::client::Answer;
use crate::failure::{Fault, Result};
use crate::ledger::{BranchId, Target, restore_point_before};
use crate::server::Server;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Copy,
    Replacement,
    Standby,
}

/// What the DBA wants, and how much of that they say.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub branch: BranchId,
    pub target: Target,
    pub role: Role,
    /// Otherwise pbackup has to work out the branch.
    pub names_branch: bool,
}

impl Request {
    /// A copy, with no word on its timeline.
    pub fn new(branch: BranchId, target: Target) -> Self {
        Self { branch, target, role: Role::Copy, names_branch: false }
    }

    pub fn naming_branch(self) -> Self {
        Self { names_branch: true, ..self }
    }
}

impl World<'_> {
    pub fn restore(&mut self, request: Request, output: &Path, flags: &[&str]) -> Result<Answer> {
        let mut words = self.restore_line(request, output);
        words.extend(flags.iter().map(|flag| flag.to_string()));
        self.client.run(&words)
    }

    pub fn restore_line(&mut self, request: Request, output: &Path) -> Vec<String> {
        let branch = &self.ledger[request.branch];
        // A number means the archive's branch. Any other is named by one of its backups.
        let has_number = self.ledger.in_archive(branch.timeline) == Some(request.branch);
        let own_backup = self.ledger.backups_on(request.branch).next_back();
        let own_backup = own_backup.filter(|_| request.names_branch && !has_number);
        let backup = own_backup.map_or("latest", |backup| &backup.id);
        let mut words = ["restore", backup, "-o"].map(String::from).to_vec();
        words.push(output.display().to_string());
        if request.names_branch && has_number {
            words.push(format!("--target-timeline={}", branch.timeline));
        }
        words.extend(match request.target {
            Target::EndOfArchive => None,
            Target::Immediate => Some("--target-immediate".into()),
            Target::Time(time) => Some(format!("--target-time={time}")),
            Target::Lsn(lsn) => Some(format!("--target-lsn={lsn}")),
            Target::Name(value) => Some(format!("--target-name={}", restore_point_before(value))),
            Target::Xid(xid) => Some(format!("--target-xid={xid}")),
        });
        let is_new_spelling = self.random.bool() && self.workshop.knows_replace;
        let role = match request.role {
            Role::Copy => None,
            Role::Replacement if is_new_spelling => Some("--replace"),
            Role::Replacement => Some("--archive-mode=preserve"),
            Role::Standby => Some("--standby"),
        };
        words.extend(role.map(String::from));
        words
    }

    /// Restores into the new directory of `server`. If pbackup objects, the DBA names the branch,
    /// and if it still objects, gives up. Gives the request that worked.
    pub fn negotiate(
        &mut self,
        mut request: Request,
        server: &Server,
        flags: &[&str],
    ) -> Result<Option<Request>> {
        loop {
            if self.restore(request, &server.directory, flags)?.is_usable() {
                return Ok(Some(request));
            }
            let _ = std::fs::remove_dir_all(&server.directory);
            if request.names_branch {
                return Ok(None);
            }
            request = request.naming_branch();
        }
    }

    /// Starts a restored directory, ends its recovery, and judges it. Gives its number of rows.
    pub fn recover(
        &mut self,
        server: &mut Server,
        request: Request,
        settings: &[&str],
    ) -> Result<usize> {
        server.start(settings)?;
        if request.role == Role::Standby {
            server.promote()?;
        }
        self.judge_rows(
            server,
            request.branch,
            self.ledger.expected(request.branch, request.target),
        )
    }

    /// The rows must be those of the first commits of `branch`. Gives how many that is.
    pub fn judge_rows(
        &mut self,
        server: &mut Server,
        branch: BranchId,
        counts: RangeInclusive<usize>,
    ) -> Result<usize> {
        self.client.tally.restores_judged += 1;
        let rows = server.query("SELECT value, coalesce(successor, 0) FROM t ORDER BY 1, 2")?;
        let column = |index| -> Vec<u32> {
            rows.iter().map(|row| row.parse(index).expect("it is a number")).collect()
        };
        let (values, successors) = (column(0), column(1));
        let commits = &self.ledger[branch].commits[..*counts.end()];
        let wanted: Vec<_> = commits.iter().map(|commit| commit.value).collect();
        if !counts.contains(&values.len()) || !wanted.starts_with(&values) {
            let (needed, optional) = wanted.split_at(*counts.start());
            let what =
                format!("it has {values:?}, and should have {needed:?}, then perhaps {optional:?}");
            return Err(server.failure(Fault::WrongRows, &what));
        }
        let next_values = values.iter().copied().chain([0]).skip(1);
        if !next_values.eq(successors.iter().copied()) {
            let what = format!("its rows {values:?} name the successors {successors:?}");
            return Err(server.failure(Fault::WrongRows, &what));
        }
        self.require_quiet(server)?;
        Ok(values.len())
    }
}
