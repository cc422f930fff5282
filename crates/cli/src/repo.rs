//! From `--repo` and the names of backups, to the directories that hold them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use blockio::Lock;
use store::repository::{Held, Inventory, Purpose, Repository};
use store::{Access, Opener};

use crate::args::{Repo, Search, Usage};
use crate::context::Context;

/// A repository that `expire` leaves alone for as long as this lives.
pub struct Locked {
    pub repository: Repository,
    pub inventory: Inventory,
    _locks: Vec<Lock>,
}

/// The backups that a command is to read.
pub struct Inputs {
    pub paths: Vec<PathBuf>,
    search: Vec<PathBuf>,
    pub locked: Option<Locked>,
}

pub fn open(flags: &Repo, context: &Context) -> Result<Repository> {
    if flags.repo.is_empty() {
        bail!(Usage("name the repository with --repo, or in PBACKUP_REPO".into()));
    }
    Ok(Repository::open(&context.disk, &flags.repo, &flags.without)?.with_keys(&context.keys))
}

impl Locked {
    pub fn open(flags: &Repo, purpose: Purpose, context: &Context) -> Result<Self> {
        let (repository, mut has_waited) = (open(flags, context)?, false);
        loop {
            if let Some(locks) = repository.lock(purpose)? {
                return Ok(Self { inventory: repository.inventory()?, repository, _locks: locks });
            }
            if !std::mem::replace(&mut has_waited, true) {
                context.console.notice("waiting for `pbackup expire` to end");
            }
            context.stop.sleep(Duration::from_millis(100))?;
        }
    }

    /// For a command that goes on with the members that are there.
    pub fn alarm_absences(&self, context: &Context) {
        self.repository.absences().for_each(|absence| context.console.alarm(absence.to_string()));
    }

    pub fn select(&self, name: &Path) -> Result<usize> {
        Ok(self.inventory.select(&name.to_string_lossy())?)
    }

    /// For `latest`, which became the backup at `chosen`: the newer ones that it should have been.
    pub fn alarm_passed_over(
        &self,
        chosen: usize,
        is_wanted: impl Fn(&Held) -> bool,
        context: &Context,
    ) {
        let Inventory { backups, unfinished } = &self.inventory;
        let broken = backups[chosen + 1..].iter().filter(|held| is_wanted(held));
        let unknown = unfinished.iter().filter(|other| !other.id.predates(backups[chosen].id()));
        let newer = broken
            .map(|held| (held.id(), &held.problem))
            .chain(unknown.map(|other| (&other.id, &other.doubt)));
        for (id, why) in newer {
            why.iter().for_each(|why| {
                context.console.alarm(format!("the newer {id} is passed over: {why}"))
            });
        }
    }

    /// Like `select`, for a command that is about to use the backup.
    pub fn choose(&self, name: &Path, context: &Context) -> Result<usize> {
        let index = self.select(name)?;
        if is_automatic(name) {
            self.alarm_passed_over(index, |held| name == "latest" || held.is_full(), context);
        }
        Ok(index)
    }
}

/// Whether BACKUP leaves the choice to us.
pub fn is_automatic(name: &Path) -> bool {
    name == "latest" || name == "latest-full"
}

/// Whether BACKUP is a path, although there is a repository: PBACKUP_REPO may be set for good.
pub fn is_path(name: &Path) -> bool {
    name.as_os_str().as_encoded_bytes().contains(&b'/')
}

impl Inputs {
    /// With a repository and no names, all its backups.
    pub fn find(
        names: &[PathBuf],
        flags: &Repo,
        search: &Search,
        context: &Context,
    ) -> Result<Self> {
        let mut inputs =
            Self { paths: names.to_vec(), search: search.directories.clone(), locked: None };
        if flags.repo.is_empty() || !names.is_empty() && names.iter().all(|name| is_path(name)) {
            inputs.require_no_repository(context)?;
            return Ok(inputs);
        }
        let locked = Locked::open(flags, Purpose::Read, context)?;
        locked.alarm_absences(context);
        let backups = &locked.inventory.backups;
        for path in inputs.paths.iter_mut().filter(|path| !is_path(path)) {
            *path = backups[locked.choose(path, context)?].path().to_owned();
        }
        if names.is_empty() {
            inputs.paths = backups.iter().rev().map(|held| held.path().to_owned()).collect();
        }
        Ok(inputs.within(locked))
    }

    /// Makes `latest` what it is to a restore: a backup on the newest history, if there is one.
    pub fn prefer_current(&mut self, name: &Path) -> Result<()> {
        let Some(Locked { repository, inventory, .. }) =
            self.locked.as_ref().filter(|_| is_automatic(name))
        else {
            return Ok(());
        };
        let coverage = repository.coverage(inventory)?;
        let current = inventory.restorable().map(|index| &inventory.backups[index]).find(|held| {
            (name == "latest" || held.is_full())
                && coverage.as_ref().is_some_and(|coverage| coverage.is_current(held))
        });
        current.into_iter().for_each(|held| self.paths = vec![held.path().to_owned()]);
        Ok(())
    }

    /// One backup that has been chosen.
    pub fn chosen(path: PathBuf, search: &Search, locked: Locked) -> Self {
        Self { paths: vec![path], search: search.directories.clone(), locked: None }.within(locked)
    }

    fn within(mut self, locked: Locked) -> Self {
        self.search.splice(0..0, locked.repository.backup_folders());
        Self { locked: Some(locked), ..self }
    }

    fn require_no_repository(&self, context: &Context) -> Result<()> {
        for path in &self.paths {
            if Repository::is_member(&context.disk, path) {
                bail!(Usage(format!(
                    "{path:?} is a repository; give it with --repo, and name a backup by its id or as latest"
                )));
            }
            if path == "latest" && context.disk.metadata(path).is_err() {
                bail!(Usage(
                    "latest needs a repository; name it with --repo, or in PBACKUP_REPO".into()
                ));
            }
        }
        Ok(())
    }

    pub fn opener(&self, access: Access, context: &Context) -> Opener {
        context.opener(&self.search, access)
    }

    /// The members of the repository, in which no output may lie.
    pub fn members(&self) -> Vec<PathBuf> {
        self.locked
            .iter()
            .flat_map(|locked| locked.repository.present())
            .map(Path::to_owned)
            .collect()
    }
}
