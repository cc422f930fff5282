//! From `--repo` and the names of backups, to the directories that hold them.

pub mod health;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use blockio::Lock;
use engine::internal::{BackupIndex, Course, Options, Survey, WarningCode};
use store::repository::{Held, Inventory, Purpose, Repository, RepositoryError, Selector};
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
    /// Waits for `expire` to end.
    pub fn open(flags: &Repo, purpose: Purpose, context: &Context) -> Result<Self> {
        Self::open_within(flags, purpose, Duration::ZERO, context)
    }

    /// `expire` itself waits for the others, for as long as its `patience` lasts.
    pub fn open_within(
        flags: &Repo,
        purpose: Purpose,
        patience: Duration,
        context: &Context,
    ) -> Result<Self> {
        let (repository, began, mut has_waited) = (open(flags, context)?, Instant::now(), false);
        loop {
            let other = match repository.lock(purpose) {
                Ok(Some(locks)) => {
                    return Ok(Self {
                        inventory: repository.inventory()?,
                        repository,
                        _locks: locks,
                    });
                }
                Ok(None) => "`pbackup expire`",
                Err(store::Error::Repository(RepositoryError::InUse(_)))
                    if began.elapsed() < patience =>
                {
                    "another pbackup"
                }
                Err(error) => return Err(error.into()),
            };
            if !std::mem::replace(&mut has_waited, true) {
                context.console.notice(format!("waiting for {other} to end"));
            }
            context.stop.sleep(Duration::from_millis(100))?;
        }
    }

    pub fn survey<'a>(&'a self, context: &'a Context) -> Result<Survey<'a>> {
        Ok(Survey::gather(&self.repository, &self.inventory, context.for_engine())?)
    }

    /// For a command that is about to use the backup.
    pub fn choose(&self, name: &Path, context: &Context) -> Result<&Held> {
        let selector = selector(name);
        if !selector.is_automatic() {
            return Ok(&self.inventory.backups[self.inventory.select(selector)?]);
        }
        let mut survey = self.survey(context)?;
        match survey.settle(|planner| planner.select(selector), |_, (backup, _)| vec![*backup]) {
            Ok((backup, warnings)) => {
                context.console.tell_all(&warnings);
                Ok(self.held(backup))
            }
            // Only `restore` has a flag for the timeline.
            Err(engine::internal::Error::SeveralLive { .. }) => {
                let all = survey.planner().select_all(selector)?;
                let ids: Vec<_> = all.into_iter().map(|it| self.held(it).id().as_str()).collect();
                bail!(
                    "more than one timeline is in use, as `pbackup list` shows, so name the backup: {}",
                    ids.join(" or ")
                )
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Gives nothing unless the repository is a cluster's.
    pub fn course(
        &self,
        selector: Selector<'_>,
        options: &Options,
        jobs: usize,
        context: &Context,
    ) -> Result<Option<Course>> {
        let engine = engine::internal::Context { jobs, ..context.for_engine() };
        let mut survey = Survey::gather(&self.repository, &self.inventory, engine)?;
        let plan = |_: &_| {
            context.console.phase("reading the WAL that recovery will replay");
            anyhow::Ok(
                survey
                    .is_of_cluster()
                    .then(|| Course::plan(&mut survey, selector, options))
                    .transpose()?,
            )
        };
        context.console.track(plan)
    }

    pub fn held(&self, backup: BackupIndex) -> &Held {
        &self.inventory.backups[backup.0]
    }
}

/// For a command that goes on with the members that are there.
pub fn alarm_absences(repository: &Repository, context: &Context) {
    for absence in repository.absences() {
        context.console.alarm(WarningCode::MemberAbsent, absence.to_string());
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
        alarm_absences(&locked.repository, context);
        let backups = &locked.inventory.backups;
        for path in inputs.paths.iter_mut().filter(|path| !is_path(path)) {
            *path = locked.choose(path, context)?.path().to_owned();
        }
        if names.is_empty() {
            inputs.paths = backups.iter().rev().map(|held| held.path().to_owned()).collect();
        }
        Ok(inputs.within(locked))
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
