//! Repairing backups that lie outside a repository.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use store::internal::{RepairPlaces, resolve};
use store::repository::Repository;
use store::{Access, Ancestry, Format, Opener, Outputs, Overview};

use super::{RepairOptions, Repairing};
use crate::options::check_output;
use crate::owner::Ownership;
use crate::repository::{self, Locked};
use crate::{Message, Result, Task};

impl Repairing<'_> {
    pub fn lone_backups(&mut self, other: Option<&Locked>) -> Result<()> {
        let Self { options, task, .. } = *self;
        repository::require_paths(&options.backups, task)?;
        let mut onto = self.new_directories()?;
        let search = [&onto[..], &options.search].concat();
        let (opener, mut seen) = (task.opener(&search, Access::Plan), BTreeSet::new());
        let named = options.backups.iter().map(|path| repairable(path, &opener, task));
        for overview in named.collect::<Result<Vec<_>>>()? {
            let path = overview.path.clone();
            let mut repair = |this: &mut Self, overview: Overview| match overview.record.as_ref() {
                Some(record) if seen.insert(record.id.clone()) => {
                    this.lone_backup(overview, std::mem::take(&mut onto), &opener, other)
                }
                _ => Ok(()),
            };
            repair(self, overview)?;
            // An ancestor in another format or in a repository can only be looked at, below.
            for directory in ancestry(&path, &opener).directories {
                repairable(&directory, &opener, task).map_or(Ok(()), |it| repair(self, it))?;
            }
            // A dry run has left what it would rebuild as it was.
            let is_settled =
                !options.dry_run || self.done.backups.iter().all(|it| it.files.is_empty());
            if self.done.problems.is_empty() && is_settled {
                self.done
                    .problems
                    .extend(ancestry(&path, &opener).problems.iter().map(Message::of));
            }
        }
        Ok(())
    }

    fn lone_backup(
        &mut self,
        overview: Overview,
        onto: Vec<PathBuf>,
        opener: &Opener,
        other: Option<&Locked>,
    ) -> Result<()> {
        let (task, Overview { path, record, located, .. }) = (self.task, overview);
        let record = record.expect("it is striped");
        let lost = located.iter().filter(|place| place.is_none()).count();
        let directories: Vec<_> = located.into_iter().flatten().chain(onto.clone()).collect();
        if !self.options.dry_run {
            Ownership::like(&path, None, &directories, &task.disk)?.apply(&task.disk)?;
        }
        self.progress.expect(record.stored_bytes());
        let repair = self.repair_backup(
            &path,
            &record.id,
            opener,
            &RepairPlaces::Given(onto.clone()),
            other,
        )?;
        for unused in onto.iter().skip(lost).filter(|it| !repair.directories.contains(it)) {
            task.notice(message!(
                "{unused:?} is not used, because no more destinations are lost\nhint: To replace one that is still there, unmount it first."
            ));
        }
        self.done.problems.extend(repair.unplaced.iter().map(|lost| {
            message!(
                "the destination {lost:?} of {path:?} was not found\nhint: Mount it, or give it a new place with `pbackup repair {path:?} --onto DIR`."
            )
        }));
        self.report(repair)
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
}

/// Refuses a backup that is not striped, or that a repository has.
fn repairable(path: &Path, opener: &Opener, task: &Task) -> Result<Overview> {
    let (overview, real) = (opener.overview(path)?, resolve(&task.disk, path)?);
    let Some(record) = overview.record.as_ref().filter(|_| overview.format == Format::Striped)
    else {
        fail!(
            Refused,
            "{path:?} is a {} backup, which has no parity and no copies\nhint: To check it, run `pbackup verify`.",
            overview.format
        );
    };
    if let Some(member) = real.ancestors().find(|it| Repository::is_member(&task.disk, it)) {
        fail!(
            Usage,
            "{path:?} lies in a repository\nhint: Run `pbackup repair {} --repo {member:?}`.",
            record.id
        );
    }
    Ok(overview)
}

fn ancestry(path: &Path, opener: &Opener) -> Ancestry {
    opener.open_remains(path).ok().flatten().map(|it| it.ancestry()).unwrap_or_default()
}
