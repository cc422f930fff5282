//! From `--repo` and the names of backups, to the directories that hold them.

pub mod health;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use blockio::Lock;
use blockio::internal::Rival;
use engine::internal::{BackupIndex, Course, Options, Survey, WarningCode};
use store::internal::{Obstacle, RecoveringServer};
use store::repository::{Held, Inventory, Purpose, Repository, RepositoryError, Selector};
use store::{Access, BackupId, Opener};

use crate::args::{Repo, Search, Usage};
use crate::context::Context;
use crate::patience::{self, Tools};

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

/// Passes over a member that hangs. If one starts to later, the command fails.
pub fn open(flags: &Repo, context: &Context) -> Result<Repository> {
    let flags = flags.clone();
    let repository = patience::persevere(context, move |tools| open_and_probe(&flags, tools))?;
    patience::keep_watch(&repository, context)?;
    Ok(repository)
}

/// The same, and passes over a member that takes no writes.
pub fn open_to_write(flags: &Repo, context: &Context) -> Result<Repository> {
    let flags = flags.clone();
    let repository = patience::persevere(context, move |tools| {
        let repository = open_and_probe(&flags, tools)?;
        store::internal::write_failures(&repository)
            .pop()
            .map_or(Ok(repository), |it| Err(it.into()))
    })?;
    patience::keep_watch(&repository, context)?;
    Ok(repository)
}

/// For work that `patience` runs.
pub fn open_with(flags: &Repo, tools: &Tools) -> Result<Repository> {
    if flags.repo.is_empty() {
        bail!(Usage("name the repository with --repo, or in PBACKUP_REPO".into()));
    }
    Ok(Repository::open(&tools.disk, &flags.repo, &flags.without)?.with_keys(&tools.keys))
}

/// A cache may still have the marker of a member that hangs. Errors show later.
fn open_and_probe(flags: &Repo, tools: &Tools) -> Result<Repository> {
    let repository = open_with(flags, tools)?;
    for folder in repository.backup_folders().iter().filter(|it| !blockio::is_object(it)) {
        let _ = tools.disk.list(folder);
    }
    Ok(repository)
}

/// What one try to lock a repository has met.
enum Try {
    Locked(Box<Locked>),
    Blocked(Obstacle),
    /// Members were added meanwhile, and a backup on them would look damaged.
    Outdated,
}

fn try_to_lock(flags: &Repo, purpose: Purpose, tools: &Tools) -> Result<Try> {
    let repository = open_with(flags, tools)?;
    let locks = match store::internal::try_lock(&repository, purpose)? {
        Ok(locks) => locks,
        Err(obstacle) => return Ok(Try::Blocked(obstacle)),
    };
    if open_with(flags, tools)?.members().len() > repository.members().len() {
        return Ok(Try::Outdated);
    }
    let inventory = repository.inventory()?;
    Ok(Try::Locked(Box::new(Locked { repository, inventory, _locks: locks })))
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
        let (began, mut has_waited) = (Instant::now(), false);
        loop {
            let flags = flags.clone();
            let obstacle =
                match patience::persevere(context, move |it| try_to_lock(&flags, purpose, it))? {
                    Try::Locked(locked) => {
                        return patience::keep_watch(&locked.repository, context).map(|()| *locked);
                    }
                    Try::Blocked(obstacle) => obstacle,
                    Try::Outdated => continue,
                };
            let (other, gives_up) = match obstacle.rival {
                Rival::Overdue => ("an old lock of another host", false),
                rival if obstacle.is_second_take => {
                    ("a `take` on another host", rival == Rival::Alive)
                }
                _ if purpose == Purpose::Expire => ("another pbackup", began.elapsed() >= patience),
                _ => ("`pbackup expire`", false),
            };
            if gives_up {
                return Err(store::Error::from(RepositoryError::from(obstacle)).into());
            }
            if !std::mem::replace(&mut has_waited, true) {
                context.console.notice(format!("waiting for {other} to end"));
            }
            // Two who have both given way must not meet again.
            context.stop.sleep(Duration::from_millis(fastrand::u64(50..250)))?;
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

/// Has `expire` spare the WAL that a server in the restored `directory` will fetch.
pub fn announce_recovery(
    inputs: &Inputs,
    course: Option<&Course>,
    directory: &Path,
    context: &Context,
) {
    let first = course.and_then(|it| it.files().first()).filter(|it| it.is_segment());
    let Some((locked, first)) = inputs.locked.as_ref().zip(first) else { return };
    let announced = store::internal::resolve(&context.disk, directory)
        .and_then(|it| RecoveringServer::at(&it).announce(&locked.repository, first));
    if announced.is_err() {
        let text = "the repository cannot be written from here, so `expire` will not know of this recovery; let it end before this backup expires";
        context.console.notice(text);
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
