//! `pbackup repair`: making backups and WAL whole again.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use store::internal::{Homes, Margin, MendedBackup, Mender, resolve};
use store::repository::{Copier, ListedBackup, Purpose, Repository};
use store::{Access, BackupId, Format, Outputs};

use super::{Needs, perform};
use crate::options::{RepositoryOptions, check_output};
use crate::owner::Ownership;
use crate::repository::{self, Locked};
use crate::survey::Survey;
use crate::task::ProgressCounter;
use crate::{Context, Message, Result, Task, WarningCode, health, wal_mending};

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
    /// Each destination that has a new place: where it was, and where it is.
    pub replaced: Vec<(PathBuf, PathBuf)>,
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
    fn lone_backups(&mut self, other: Option<&Locked>) -> Result<()> {
        let Self { options, task, .. } = *self;
        repository::require_paths(&options.backups, task)?;
        let mut onto = self.new_directories()?;
        let search = [&onto[..], &options.search].concat();
        let (opener, mut seen) = (task.opener(&search, Access::Plan), BTreeSet::new());
        let mut waiting: Vec<_> = options.backups.iter().rev().cloned().collect();
        while let Some(path) = waiting.pop() {
            let overview = opener.overview(&path)?;
            let is_named = options.backups.contains(&path);
            let Some(record) = overview.record.filter(|_| overview.format == Format::Striped)
            else {
                if is_named {
                    fail!(
                        Refused,
                        "{path:?} is a {} backup, which has no parity and no copies\nhint: To check it, run `pbackup verify`.",
                        overview.format
                    );
                }
                continue;
            };
            if !seen.insert(record.id.clone()) {
                continue;
            }
            let real = resolve(&task.disk, &path)?;
            if let Some(member) = real.ancestors().find(|it| Repository::is_member(&task.disk, it))
            {
                if is_named {
                    fail!(
                        Usage,
                        "{path:?} lies in a repository\nhint: Run `pbackup repair {} --repo {member:?}`.",
                        record.id
                    );
                }
                continue;
            }
            let directories: Vec<_> =
                overview.located.into_iter().flatten().chain(onto.clone()).collect();
            if !options.dry_run {
                Ownership::like(&path, None, &directories, &task.disk)?.apply(&task.disk)?;
            }
            self.progress.expect(record.stored_bytes());
            let mended =
                self.mend(&path, &record.id, &search, &Homes::Given(onto.clone()), other)?;
            for unused in onto
                .drain(..)
                .filter(|it| mended.failures.is_empty() && !mended.directories.contains(it))
            {
                task.notice(message!(
                    "{unused:?} is not used, because no more destinations are lost"
                ));
            }
            self.done.problems.extend(mended.homeless.iter().map(|lost| {
                message!(
                    "the destination {lost:?} of {path:?} was not found\nhint: Mount it, or give it a new place with `pbackup repair {path:?} --onto DIR`."
                )
            }));
            self.note(mended);
            if is_named && record.origin.parent.is_some() {
                let ancestry = opener.open_remains(&path).ok().flatten().map(|it| it.ancestry());
                let ancestry = ancestry.unwrap_or_default();
                // An ancestor that was found says for itself what it has lost.
                let unfound = ancestry.problems.iter().filter(|_| ancestry.directories.is_empty());
                self.done.problems.extend(unfound.map(Message::of));
                waiting.extend(ancestry.directories.into_iter().rev());
            }
        }
        Ok(())
    }

    /// Those of `--onto`, absolute and without links.
    fn new_directories(&self) -> Result<Vec<PathBuf>> {
        let (RepairOptions { onto, backups, .. }, disk) = (self.options, &self.task.disk);
        for path in onto {
            check_output(path)?;
            self.task.watch(path);
            Outputs::require_outside_backups(disk, path)?;
        }
        // It may be given as the backup too, when a repair is run again.
        let is_apart = |given: &&PathBuf| onto.iter().all(|it| it != *given);
        let inputs: Vec<_> = backups.iter().filter(is_apart).cloned().collect();
        Ok(Outputs::check_apart(disk, onto, &inputs)?.paths().to_vec())
    }

    fn repository(&mut self, other: Option<&Locked>) -> Result<()> {
        let Self { options, task, .. } = *self;
        // Only another repository can add a whole backup, and a nightly take should not have to fail.
        let purpose =
            if other.is_some() && !options.dry_run { Purpose::Take } else { Purpose::Read };
        let mut locked = Locked::open(&options.repository, purpose, task)?;
        self.done.problems.extend(locked.repository.absences().map(Message::of));
        if let Some(other) = other {
            require_same_source(&locked.repository, &other.repository)?;
            self.copy_ancestors(&locked, other)?;
            locked.inventory = locked.repository.inventory()?;
        }
        let (inventory, folders) = (&locked.inventory, locked.repository.backup_folders());
        let backups: Vec<_> =
            self.wanted(&locked)?.into_iter().rev().map(|at| &inventory.backups[at]).collect();
        self.progress.expect(backups.iter().map(|listed| listed.record.stored_bytes()).sum());
        for listed in backups {
            let id = listed.id();
            let directories = folders.iter().map(|it| resolve(&task.disk, &it.join(id.as_str())));
            let homes = Homes::Members {
                directories: directories.collect::<store::Result<_>>()?,
                is_complete: locked.repository.require_all().is_ok(),
            };
            let mended = match listed.directories.first() {
                Some(path) => self.mend(path, id, &folders, &homes, other),
                None => Err(error!(Io, "{}", listed.doubt.clone().unwrap_or_default())),
            };
            task.stop.check()?;
            match mended {
                Ok(mended) => {
                    let is_unexplained =
                        !mended.homeless.is_empty() && locked.repository.require_all().is_ok();
                    self.done.problems.extend(is_unexplained.then(|| {
                        message!("a destination of {id} could not be read, and may be whole\nhint: Run `pbackup verify {id}` to see why.")
                    }));
                    self.note(mended)
                }
                Err(error) => {
                    self.done.problems.push(message!("{id} could not be repaired: {error}"))
                }
            }
            if listed.parent.is_none() && !listed.is_full() && self.done.copied.is_empty() {
                self.done.problems.push(message!("the parent of {id} is missing\nhint: If another repository has it, name that with --from."));
            }
        }
        if options.backups.is_empty() {
            self.archive(&locked, other)?;
        }
        Ok(())
    }

    /// Their places in the inventory.
    fn wanted(&self, locked: &Locked) -> Result<BTreeSet<usize>> {
        let inventory = &locked.inventory;
        if self.options.backups.is_empty() {
            return Ok((0..inventory.backups.len()).collect());
        }
        let mut wanted = BTreeSet::new();
        for name in &self.options.backups {
            let selector = repository::selector(name);
            // Other commands pass over a broken one, which here is the one that is meant.
            let survey = selector.is_automatic().then(|| locked.survey(self.task)).transpose()?;
            let newest = survey.and_then(|survey| {
                let all = survey.planner().backups().to_vec();
                all.into_iter().rfind(|it| selector.admits(locked.listed(*it)))
            });
            wanted.extend(
                inventory.chain(newest.map_or_else(|| inventory.select(selector), |it| Ok(it.0))?),
            );
        }
        Ok(wanted)
    }

    fn copy_ancestors(&mut self, locked: &Locked, other: &Locked) -> Result<()> {
        let (task, theirs) = (self.task, &other.inventory);
        let orphans = self.wanted(locked)?.into_iter().map(|at| &locked.inventory.backups[at]);
        let parent_of = |orphan: &ListedBackup| {
            let named = orphan.record.origin.parent.as_ref().filter(|_| orphan.parent.is_none())?;
            theirs.backups.iter().position(|it| it.record.state_id == named.state_id)
        };
        let lacking: BTreeSet<_> =
            orphans.filter_map(parent_of).flat_map(|it| theirs.chain(it)).collect();
        let (from, to, advance) = (&other.repository, &locked.repository, &|_| ());
        let copier = Copier { from, to, stop: &task.stop, jobs: task.jobs(), advance };
        // One whose record is out of sight may be whole, and copying would remove it.
        let is_lacking =
            |id: &BackupId| !locked.has(id) && locked.inventory.doubts().all(|it| it.0 != id);
        for listed in
            lacking.into_iter().map(|at| &theirs.backups[at]).filter(|it| is_lacking(it.id()))
        {
            match if self.options.dry_run { Ok(()) } else { copier.backup(listed) } {
                Ok(()) => self.done.copied.push(listed.id().clone()),
                Err(error) => {
                    self.done.problems.push(message!("{} was not copied: {error}", listed.id()))
                }
            }
            task.stop.check()?;
        }
        Ok(())
    }

    fn archive(&mut self, locked: &Locked, other: Option<&Locked>) -> Result<()> {
        let (task, is_dry) = (self.task, self.options.dry_run);
        let unknown =
            locked.inventory.unfinished.iter().filter(|_| locked.repository.require_all().is_ok());
        self.done.problems.extend(unknown.filter_map(|it| {
            Some(message!("{} could not be repaired: {}", it.id, it.doubt.as_ref()?))
        }));
        let survey = locked.survey(task)?;
        if !survey.is_of_cluster {
            return Ok(());
        }
        task.phase("checking the archived WAL");
        let theirs = other.map(|other| other.survey(task)).transpose()?;
        let (files, left) = wal_mending::thoroughly(&survey, theirs.as_ref(), is_dry)?;
        self.done.wal_files = Some(files);
        self.done.problems.extend(left);
        // A file that no member has shows only as a gap.
        if self.done.problems.is_empty() && !is_dry {
            let inventory = locked.repository.inventory()?;
            let mut survey = Survey::gather(&locked.repository, &inventory, task)?;
            self.done.problems.extend(health::gaps(&mut survey)?);
        }
        Ok(())
    }

    fn mend(
        &self,
        path: &Path,
        id: &BackupId,
        search: &[PathBuf],
        homes: &Homes,
        other: Option<&Locked>,
    ) -> Result<MendedBackup> {
        let task = self.task;
        task.step(format!("checking {path:?}"));
        let twin = other.and_then(|other| {
            let listed = other.inventory.backups.iter().find(|listed| listed.id() == id)?;
            let opener = task.opener(&other.repository.backup_folders(), Access::Plan);
            Some((opener, listed.directories.first()?))
        });
        let mender = Mender {
            opener: &task.opener(search, Access::Plan),
            jobs: task.jobs() * FILES_PER_JOB,
            is_dry: self.options.dry_run,
            advance: &|bytes| self.progress.advance(bytes),
        };
        Ok(mender.mend(
            path,
            homes,
            twin.as_ref().map(|(opener, path)| (opener, path.as_path())),
        )?)
    }

    fn note(&mut self, mended: MendedBackup) {
        let MendedBackup { record, rebuilt, replaced, homeless, failures, directories } = mended;
        let (id, is_whole) = (record.id.clone(), homeless.is_empty() && failures.is_empty());
        let has_no_source = record.parity() == 0 && (record.copies == 1 || record.is_encrypted());
        self.done.problems.extend(failures.into_iter().map(|(path, error)| match error {
            store::Error::Io(cause) if !cause.is_not_found() => {
                message!("{path:?} could not be repaired: {}", store::Error::Io(cause))
            }
            _ if has_no_source && record.copies > 1 => message!(
                "{path:?} could not be rebuilt: {error}\ndetail: Each encrypted volume has its own key, so another copy cannot stand in for it.\nhint: Name a repository that has it with --from, or take a new backup with --parity."
            ),
            _ => message!(
                "{path:?} could not be rebuilt: {error}\nhint: Name a repository that has it with --from. To list the files that are affected, run `pbackup verify`."
            ),
        }));
        let survives = (!self.options.dry_run)
            .then(|| Margin::of(&self.task.disk, &record, &directories).survives);
        if let Some(survives) = survives
            .filter(|it| is_whole && !replaced.is_empty() && *it < record.spare_destinations())
        {
            let text = message!(
                "{id} is whole, but survives only {survives} more lost members, not {}\ndetail: A member now holds more than one of its destinations.\nhint: Add a member with `pbackup init --add-to`, and run `pbackup repair` again.",
                record.spare_destinations()
            );
            self.task.alarm(WarningCode::FewerCopies, text);
        }
        self.done.backups.push(RepairedBackup {
            id,
            files: rebuilt,
            replaced,
            is_whole,
            survivable_losses: survives,
        });
    }
}

fn require_same_source(ours: &Repository, other: &Repository) -> Result<()> {
    if ours.id() == other.id() {
        fail!(
            Usage,
            "--repo and --from are the same repository\nhint: Its own members are used without --from."
        );
    }
    if let Some((own, theirs)) = ours.source()?.zip(other.source()?).filter(|(own, it)| own != it) {
        fail!(Refused, "the repository is for {own}, and that of --from is for {theirs}");
    }
    Ok(())
}
