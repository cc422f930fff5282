//! `pbackup repair`: making backups and WAL whole again.

mod in_repository;
mod lone;

use std::path::{Path, PathBuf};

pub use store::internal::Replacement;
use store::internal::{BackupRepair, Margin, RepairPlaces, Repairer, searching_by_name};
use store::repository::Purpose;
use store::{Access, BackupId, Opener, Record};

use super::{Needs, perform};
use crate::options::RepositoryOptions;
use crate::repository::{self, Locked};
use crate::task::ProgressCounter;
use crate::{Context, Message, Result, Task, WarningCode, margins};

/// Most of the time is spent waiting for the storage.
const FILES_PER_JOB: usize = 2;

pub struct RepairOptions {
    /// Paths, or ids in `repository`. Their ancestors are repaired too. Without any, all of its
    /// backups and its WAL.
    pub backups: Vec<PathBuf>,
    pub repository: RepositoryOptions,
    /// Another repository of the same source, which is only read.
    pub from: Vec<PathBuf>,
    /// New places for the lost destinations of a backup outside a repository.
    pub onto: Vec<PathBuf>,
    pub search: Vec<PathBuf>,
    pub dry_run: bool,
}

/// What was repaired, or would be.
#[derive(Default)]
pub struct Repaired {
    pub backups: Vec<RepairedBackup>,
    /// Missing ancestors that came from the other repository.
    pub copied: Vec<BackupId>,
    /// Absent if the WAL was not looked at.
    pub wal_files: Option<u64>,
    /// All that is still not whole.
    pub problems: Vec<Message>,
}

pub struct RepairedBackup {
    pub id: BackupId,
    /// Each file that was written, with its length.
    pub files: Vec<(PathBuf, u64)>,
    pub replaced: Vec<Replacement>,
    /// What earlier repairs and takes had left, and it is whole without.
    pub removed: Vec<PathBuf>,
    pub is_whole: bool,
    /// How many more of its own destinations it may lose. Unknown in a dry run.
    pub survivable_losses: Option<usize>,
}

struct Repairing<'a> {
    options: &'a RepairOptions,
    progress: &'a ProgressCounter,
    task: &'a Task,
    done: Repaired,
}

pub fn repair(options: &RepairOptions, context: &Context) -> Result<Repaired> {
    perform(context, Needs::default(), |task| run(options, task))
}

fn run(options: &RepairOptions, task: &Task) -> Result<Repaired> {
    let RepairOptions { backups, repository, from, onto, .. } = options;
    let are_paths = !backups.is_empty() && backups.iter().all(|name| repository::is_path(name));
    let is_lone = repository.members.is_empty() || are_paths;
    match () {
        _ if is_lone && backups.is_empty() => fail!(Usage, "name a backup, or a repository"),
        _ if !is_lone && !onto.is_empty() => fail!(
            Usage,
            "--onto is for a backup outside a repository\nhint: Add a member with `pbackup init --add-to`, and run `pbackup repair --repo`."
        ),
        _ if backups.len() > 1 && !onto.is_empty() => {
            fail!(Usage, "--onto is for one backup\nhint: Repair them one by one.")
        }
        _ if !is_lone && backups.iter().any(|name| repository::is_path(name)) => {
            fail!(Usage, "name the backups either all by their paths, or all by their ids")
        }
        _ => {}
    }
    let open = |from| Locked::open(&RepositoryOptions::new(from), Purpose::Read, task);
    let other = (!from.is_empty()).then(|| open(from)).transpose()?;
    task.track(|progress| {
        let mut repairing = Repairing { options, progress, task, done: Repaired::default() };
        match is_lone {
            true => repairing.lone_backups(other.as_ref())?,
            false => repairing.repository(other.as_ref())?,
        }
        Ok(repairing.done)
    })
}

impl Repairing<'_> {
    /// `other` may have a copy of the backup.
    fn repair_backup(
        &self,
        path: &Path,
        id: &BackupId,
        opener: &Opener,
        places: &RepairPlaces,
        other: Option<&Locked>,
    ) -> Result<BackupRepair> {
        let task = self.task;
        task.step(format!("checking {path:?}"));
        let twin = other.and_then(|other| {
            let listed = other.inventory.backups.iter().find(|listed| listed.id() == id)?;
            let opener = task.opener(&other.repository.backup_folders(), Access::Plan);
            Some((searching_by_name(opener), listed.directories.first()?))
        });
        let repairer = Repairer {
            opener,
            jobs: task.jobs() * FILES_PER_JOB,
            is_dry: self.options.dry_run,
            advance: &|bytes| self.progress.advance(bytes),
        };
        let twin = twin.as_ref().map(|(opener, path)| (opener, path.as_path()));
        match repairer.repair(path, places, twin) {
            Err(store::Error::OutputInUse(path)) => {
                fail!(
                    Busy,
                    "another pbackup is writing to {path:?}\nhint: Wait until it has ended."
                )
            }
            repair => Ok(repair?),
        }
    }

    /// Adds it to the result, and warns if the backup is now less safe than it looks.
    fn report(&mut self, repair: BackupRepair) -> Result<()> {
        let BackupRepair { record, rebuilt, replaced, removed, unplaced, failures, directories } =
            repair;
        let (id, task, is_whole) =
            (record.id.clone(), self.task, unplaced.is_empty() && failures.is_empty());
        self.done
            .problems
            .extend(failures.into_iter().map(|(path, error)| failure(&path, error, &record)));
        let survives =
            (!self.options.dry_run).then(|| Margin::of(&task.disk, &record, &directories).survives);
        let spare = record.spare_destinations();
        match survives.filter(|_| is_whole && spare > 0 && !replaced.is_empty()) {
            Some(survives) if survives < spare => task.alarm(
                WarningCode::FewerCopies,
                message!(
                    "{id} is whole, but survives only {survives} more lost members, not {spare}\ndetail: A member now holds more than one of its destinations.\nhint: Add a member with `pbackup init --add-to`, and run `pbackup repair` again."
                ),
            ),
            Some(_) => margins::warn_of_shared_devices(&directories, record.parity(), task)?,
            None => {}
        }
        let repaired = RepairedBackup {
            id,
            files: rebuilt,
            replaced,
            removed,
            is_whole,
            survivable_losses: survives,
        };
        self.done.backups.push(repaired);
        Ok(())
    }
}

fn failure(path: &Path, error: store::Error, record: &Record) -> Message {
    match error {
        store::Error::Io(ref cause) if !cause.is_not_found() => {
            message!("{path:?} could not be repaired: {error}")
        }
        _ if record.copies > 1 && !record.can_be_rebuilt() => message!(
            "{path:?} could not be rebuilt: {error}\ndetail: Each encrypted volume has its own key, so another copy cannot stand in for it.\nhint: Name a repository that has it with --from, or take a new backup with --parity."
        ),
        _ => message!(
            "{path:?} could not be rebuilt: {error}\nhint: Name a repository that has it with --from. To list the files that are affected, run `pbackup verify`."
        ),
    }
}
