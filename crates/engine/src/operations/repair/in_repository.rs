//! Repairing the backups and the WAL of a repository.

use std::collections::BTreeSet;

use jiff::Timestamp;
use store::internal::{Pin, RepairPlaces, resolve, searching_by_name};
use store::repository::{Copier, ListedBackup, Purpose, Repository};
use store::{Access, BackupId};

use super::Repairing;
use crate::repository::{self, Locked};
use crate::survey::Survey;
use crate::{Message, Result, health, wal_mending};

impl Repairing<'_> {
    pub fn repository(&mut self, other: Option<&Locked>) -> Result<()> {
        let Self { options, task, .. } = *self;
        // Only another repository can add a whole backup, and a nightly take should not have to fail.
        let purpose =
            if other.is_some() && !options.dry_run { Purpose::Take } else { Purpose::Read };
        let mut locked = Locked::open_without_failing(&options.repository, purpose, task)?;
        self.done.problems.extend(locked.repository.absences().map(Message::of));
        if !options.dry_run {
            self.done
                .problems
                .extend(repository::spread_small_files(&locked.repository).err().map(Message::of));
        }
        if let Some(other) = other {
            require_same_source(&locked.repository, &other.repository)?;
            self.copy_ancestors(&locked, other)?;
            locked.inventory = locked.repository.inventory()?;
        }
        let wanted = self.wanted(&locked)?.into_iter().rev();
        let backups: Vec<_> = wanted.map(|at| &locked.inventory.backups[at]).collect();
        self.progress.expect(backups.iter().map(|listed| listed.record.stored_bytes()).sum());
        for listed in backups {
            if let Err(error) = self.listed_backup(listed, &locked.repository, other) {
                task.stop.check()?;
                self.done.problems.push(message!("{} could not be repaired: {error}", listed.id()));
            }
            // A dry run has not copied its parent.
            let theirs =
                other.and_then(|it| Some(it.inventory.backups[parent_in(listed, it)?].id()));
            let is_orphan = listed.parent.is_none() && !listed.is_full();
            if is_orphan && !theirs.is_some_and(|id| self.done.copied.contains(id)) {
                self.done.problems.push(message!(
                    "the parent of {} is missing\nhint: If another repository has it, name that with --from.",
                    listed.id()
                ));
            }
        }
        if options.backups.is_empty() {
            self.archive(&locked, other)?;
        }
        Ok(())
    }

    fn listed_backup(
        &mut self,
        listed: &ListedBackup,
        repository: &Repository,
        other: Option<&Locked>,
    ) -> Result<()> {
        let (id, folders, is_complete) =
            (listed.id(), repository.backup_folders(), repository.require_all().is_ok());
        let Some(path) = listed.directories.first() else {
            fail!(Io, "{}", listed.doubt.clone().unwrap_or_default());
        };
        let directories = folders.iter().map(|it| resolve(&self.task.disk, &it.join(id.as_str())));
        let places = RepairPlaces::Members {
            directories: directories.collect::<store::Result<_>>()?,
            is_complete,
            is_mounted: Pin::read(repository, &[])
                .map_or(true, |pins| pins.iter().any(|pin| pin.is_in_use(Timestamp::now()))),
        };
        let opener = searching_by_name(self.task.opener(&folders, Access::Plan));
        let repair = self.repair_backup(path, id, &opener, &places, other)?;
        if !repair.unplaced.is_empty() && is_complete {
            self.done.problems.push(message!(
                "a destination of {id} could not be read, and may be whole\nhint: Run `pbackup verify {id}` to see why."
            ));
        }
        self.report(repair)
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
        let lacking: BTreeSet<_> =
            orphans.filter_map(|it| parent_in(it, other)).flat_map(|it| theirs.chain(it)).collect();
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
        let (files, left) = wal_mending::mend_all(&survey, theirs.as_ref(), is_dry)?;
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
}

/// The place in `other` of the parent that `listed` lacks.
fn parent_in(listed: &ListedBackup, other: &Locked) -> Option<usize> {
    let named = listed.record.origin.parent.as_ref().filter(|_| listed.parent.is_none())?;
    other.inventory.backups.iter().position(|it| it.record.state_id == named.state_id)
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
