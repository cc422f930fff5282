//! From `--repo` and the names of backups, to the directories that hold them.

pub mod health;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use blockio::Lock;
use store::repository::{Held, Inventory, Purpose, Repository, Selector};
use store::{Access, BackupId, Opener};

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
        Ok(self.inventory.select(selector(name))?)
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

    /// Like `select`, for a command that is about to use the backup. Where the choice is ours, the
    /// newest that it `prefers` goes first.
    pub fn choose(
        &self,
        name: &Path,
        prefers: impl Fn(&Held) -> bool,
        context: &Context,
    ) -> Result<usize> {
        let (selector, newest) = (selector(name), self.select(name)?);
        if !selector.is_automatic() {
            return Ok(newest);
        }
        let fits = |held: &Held| selector.admits(held) && prefers(held);
        let index = self
            .inventory
            .restorable()
            .find(|index| fits(&self.inventory.backups[*index]))
            .unwrap_or(newest);
        self.alarm_passed_over(index, |held| selector.admits(held), context);
        Ok(index)
    }
}

pub fn selector(name: &Path) -> Selector<'_> {
    Selector::parse(name.to_str().unwrap_or_default())
}

/// Whether BACKUP is a path, although there is a repository: PBACKUP_REPO may be set for good.
pub fn is_path(name: &Path) -> bool {
    name.as_os_str().as_encoded_bytes().contains(&b'/')
}

/// For names of backups that were given without a repository.
pub fn require_paths(names: &[PathBuf], context: &Context) -> Result<()> {
    for path in names {
        if Repository::is_member(&context.disk, path) {
            bail!(Usage(format!(
                "{path:?} is a repository; give it with --repo, and name a backup by its id or as latest"
            )));
        }
        let is_id = path.to_str().and_then(BackupId::generated).is_some();
        if (is_id || selector(path).is_automatic()) && context.disk.metadata(path).is_err() {
            bail!(Usage(format!(
                "{} needs a repository; name it with --repo, or in PBACKUP_REPO",
                path.display()
            )));
        }
    }
    Ok(())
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
            require_paths(names, context)?;
            return Ok(inputs);
        }
        let locked = Locked::open(flags, Purpose::Read, context)?;
        locked.alarm_absences(context);
        let backups = &locked.inventory.backups;
        for path in inputs.paths.iter_mut().filter(|path| !is_path(path)) {
            *path = backups[locked.choose(path, |_| true, context)?].path().to_owned();
        }
        if names.is_empty() {
            inputs.paths = backups.iter().rev().map(|held| held.path().to_owned()).collect();
        }
        Ok(inputs.within(locked))
    }

    /// One backup. `latest` is what it is to a restore: on the newest history, if any backup is.
    pub fn current(name: &Path, flags: &Repo, search: &Search, context: &Context) -> Result<Self> {
        if flags.repo.is_empty() || !selector(name).is_automatic() {
            return Self::find(&[name.to_owned()], flags, search, context);
        }
        let locked = Locked::open(flags, Purpose::Read, context)?;
        locked.alarm_absences(context);
        let coverage = locked.repository.coverage(&locked.inventory)?;
        let is_current =
            |held: &Held| coverage.as_ref().is_some_and(|coverage| coverage.is_current(held));
        let path =
            locked.inventory.backups[locked.choose(name, is_current, context)?].path().to_owned();
        Ok(Self::chosen(path, search, locked))
    }

    /// One backup that has been chosen.
    pub fn chosen(path: PathBuf, search: &Search, locked: Locked) -> Self {
        Self { paths: vec![path], search: search.directories.clone(), locked: None }.within(locked)
    }

    fn within(mut self, locked: Locked) -> Self {
        self.search.splice(0..0, locked.repository.backup_folders());
        Self { locked: Some(locked), ..self }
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
