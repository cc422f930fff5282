//! From `--repo` and the names of backups, to the directories that hold them.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use blockio::Lock;
use blockio::internal::{LocationSettings, Rival};
use store::internal::{GivenUp, Hold, LockConflict, RecoveringServer};
use store::repository::{
    Inventory, ListedBackup, Member, Purpose, Repository, RepositoryError, Selector,
};
use store::{Access, BackupId, Opener};

use crate::history::BackupIndex;
use crate::options::{RepositoryOptions, RestoreOptions, check_scheme};
use crate::preparation::ReplayPlan;
use crate::refusal::Refusal;
use crate::survey::Survey;
use crate::{Error, Message, Result, Task, WarningCode, patience};

/// A repository that `expire` leaves alone for as long as this lives.
pub struct Locked {
    pub repository: Repository,
    pub inventory: Inventory,
    _locks: Vec<Lock>,
}

/// A repository and its members.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RepositoryStatus {
    /// What all its members have in their markers.
    pub id: BackupId,
    /// Present or not.
    pub members: Vec<Member>,
    /// 1, or 2 after an [upgrade](crate::InitOptions::upgrade).
    pub format_version: u32,
}

impl RepositoryStatus {
    pub(crate) fn of(repository: &Repository) -> Self {
        let format_version = if repository.has_version_2() { 2 } else { 1 };
        Self { id: repository.id().clone(), members: repository.members().to_vec(), format_version }
    }
}

/// The backups that a command is to read.
pub struct Inputs {
    pub paths: Vec<PathBuf>,
    search: Vec<PathBuf>,
    pub locked: Option<Locked>,
}

/// Passes over a member that hangs. If one starts to later, the command fails.
pub fn open(flags: &RepositoryOptions, task: &Task) -> Result<Repository> {
    let flags = flags.clone();
    let repository = patience::persevere(task, move |task| open_and_probe(&flags, task))?;
    patience::keep_watch(&repository, task);
    Ok(repository)
}

/// The same, and passes over a member that takes no writes.
pub fn open_to_write(flags: &RepositoryOptions, task: &Task) -> Result<Repository> {
    let flags = flags.clone();
    let repository = patience::persevere(task, move |task| open_writable(&flags, task))?;
    patience::keep_watch(&repository, task);
    Ok(repository)
}

/// The same for work that commits wait for. It gives up a member that hangs soon, and the last one never.
pub fn open_to_receive(flags: &RepositoryOptions, task: &Task) -> Result<Repository> {
    let flags = flags.clone();
    let repository = patience::persevere_for_server(task, move |task| open_writable(&flags, task))?;
    if repository.present().filter(|member| !blockio::is_object(member)).count() > 1 {
        patience::keep_watch_within(&repository, Duration::ZERO, task);
    }
    Ok(repository)
}

fn open_writable(flags: &RepositoryOptions, task: &Task) -> Result<Repository> {
    let repository = open_and_probe(flags, task)?;
    store::internal::write_failures(&repository).pop().map_or(Ok(repository), |it| Err(it.into()))
}

/// For work that `patience` runs.
pub fn open_with(flags: &RepositoryOptions, task: &Task) -> Result<Repository> {
    if flags.members.is_empty() {
        fail!(Usage, "name the repository with --repo, or in PBACKUP_REPO");
    }
    flags.members.iter().try_for_each(|member| check_scheme(member))?;
    let repository = Repository::open(&task.disk, &flags.members, &flags.without)?;
    // A member's lease guards only what is reached with the same settings.
    for settings @ LocationSettings { location, .. } in &task.context.storage {
        let is_around = |it: &&Path| location.starts_with(it) && !settings.apply_at(it);
        if let Some(member) = repository.present().find(is_around) {
            fail!(
                Usage,
                "{location:?} lies inside the member {member:?}\nhint: In --storage, name the whole member."
            );
        }
    }
    Ok(repository.with_keys(&task.keys))
}

/// A cache may still have the marker of a member that hangs. Errors show later.
fn open_and_probe(flags: &RepositoryOptions, task: &Task) -> Result<Repository> {
    let repository = open_with(flags, task)?;
    for folder in repository.backup_folders().iter().filter(|it| !blockio::is_object(it)) {
        let _ = task.disk.list(folder);
    }
    Ok(repository)
}

/// What one try to lock a repository has met.
enum Try {
    Locked(Box<Locked>),
    Blocked(LockConflict),
    /// Members were added meanwhile, and a backup on them would look damaged.
    Outdated,
}

/// How often a take tries again for a lease before it believes in its rival.
const CONTESTS_MAX: u32 = 5;

fn try_to_lock(flags: &RepositoryOptions, purpose: Purpose, task: &Task) -> Result<Try> {
    let repository = open_with(flags, task)?;
    let locks = match store::internal::try_lock(&repository, purpose)? {
        Ok(locks) => locks,
        Err(obstacle) => return Ok(Try::Blocked(obstacle)),
    };
    if open_with(flags, task)?.members().len() > repository.members().len() {
        return Ok(Try::Outdated);
    }
    let inventory = repository.inventory()?;
    Ok(Try::Locked(Box::new(Locked { repository, inventory, _locks: locks })))
}

impl Locked {
    /// Waits for `expire` to end.
    pub fn open(flags: &RepositoryOptions, purpose: Purpose, task: &Task) -> Result<Self> {
        Self::open_within(flags, purpose, Duration::ZERO, task)
    }

    /// The same, without a member that was given up and takes no writes, although it can be read.
    pub fn open_without_failing(
        flags: &RepositoryOptions,
        purpose: Purpose,
        task: &Task,
    ) -> Result<Self> {
        let locked = Self::open(flags, purpose, task)?;
        if !store::internal::shun_given_up(&locked.repository) {
            return Ok(locked);
        }
        drop(locked);
        Self::open(flags, purpose, task)
    }

    /// `expire` itself waits for the others, for as long as its `patience` lasts.
    pub fn open_within(
        flags: &RepositoryOptions,
        purpose: Purpose,
        patience: Duration,
        task: &Task,
    ) -> Result<Self> {
        let (began, mut has_waited, mut contests) = (Instant::now(), false, 0);
        loop {
            let (flags, tried) = (flags.clone(), Instant::now());
            let obstacle =
                match patience::persevere(task, move |it| try_to_lock(&flags, purpose, it))? {
                    Try::Locked(locked) => {
                        patience::keep_watch(&locked.repository, task);
                        return Ok(*locked);
                    }
                    Try::Blocked(obstacle) => obstacle,
                    Try::Outdated => continue,
                };
            // Two takes that write their leases at once see each other, and both give way.
            if obstacle.is_second_take
                && blockio::is_object(&obstacle.member)
                && contests < CONTESTS_MAX
            {
                contests += 1;
                task.stop.sleep(
                    tried.elapsed().min(Duration::from_secs(2)).mul_f64(3.0 * fastrand::f64()),
                )?;
                continue;
            }
            let (other, gives_up) = match obstacle.rival {
                Rival::Overdue => ("an old lock of another host", false),
                rival if obstacle.is_second_take => {
                    ("a `take` on another host", rival == Rival::Alive)
                }
                _ if purpose == Purpose::Expire => ("another pbackup", began.elapsed() >= patience),
                _ => ("`pbackup expire`", false),
            };
            if gives_up {
                return Err(RepositoryError::from(obstacle).into());
            }
            if !std::mem::replace(&mut has_waited, true) {
                task.notice(message!("waiting for {other} to end"));
            }
            // Two who have both given way must not meet again.
            task.stop.sleep(Duration::from_millis(fastrand::u64(50..250)))?;
        }
    }

    /// The repository stays locked for as long as the locks live.
    pub fn into_parts(self) -> (Repository, Vec<Lock>) {
        (self.repository, self._locks)
    }

    pub fn survey<'a>(&'a self, task: &'a Task) -> Result<Survey<'a>> {
        Survey::gather(&self.repository, &self.inventory, task)
    }

    /// For a command that is about to use the backup.
    pub fn choose(&self, name: &Path, task: &Task) -> Result<&ListedBackup> {
        let selector = selector(name);
        if !selector.is_automatic() {
            return Ok(&self.inventory.backups[self.inventory.select(selector)?]);
        }
        let mut survey = self.survey(task)?;
        match survey.settle(|planner| planner.select(selector), |_, (backup, _)| vec![*backup]) {
            Ok((backup, warnings)) => {
                task.tell_all(&warnings);
                let listed = self.listed(backup);
                task.step(format!(
                    "{} is {}, by timeline and position",
                    name.display(),
                    listed.id()
                ));
                Ok(listed)
            }
            // Only `restore` has a flag for the timeline.
            Err(error) if matches!(error.cause(), Some(Refusal::SeveralLive { .. })) => {
                let all = survey.planner().select_all(selector)?;
                let ids: Vec<_> = all.into_iter().map(|it| self.listed(it).id().as_str()).collect();
                fail!(
                    Refused,
                    "more than one timeline is in use\ndetail: `pbackup list` shows them.\nhint: You have to name the backup: {}",
                    ids.join(" or ")
                )
            }
            Err(error) => Err(error),
        }
    }

    /// Gives nothing unless the repository is a cluster's.
    pub fn plan_replay(
        &self,
        selector: Selector<'_>,
        options: &RestoreOptions,
        task: &Task,
    ) -> Result<Option<ReplayPlan>> {
        let mut survey = self.survey(task)?;
        task.track(|_| {
            task.phase("reading the WAL that recovery will replay");
            survey
                .is_of_cluster
                .then(|| ReplayPlan::plan(&mut survey, selector, options))
                .transpose()
        })
    }

    pub fn has(&self, id: &BackupId) -> bool {
        self.inventory.backups.iter().any(|listed| listed.id() == id)
    }

    pub fn listed(&self, backup: BackupIndex) -> &ListedBackup {
        &self.inventory.backups[backup.0]
    }
}

/// For a command that goes on with the members that are there.
pub fn alarm_absences(repository: &Repository, task: &Task) {
    for absence in repository.absences() {
        task.alarm(WarningCode::MemberAbsent, Message::of(absence));
    }
}

/// For a `feature` that release 1 would misread, or ignore at the cost of data.
pub fn needs_upgrade(feature: &str, repository: &Repository) -> Error {
    let member = repository.present().next().unwrap_or(Path::new(""));
    error!(
        Refused,
        "{feature} needs a repository of format version 2\nhint: Once no host uses it with release 1, run `pbackup init --upgrade {member:?}`."
    )
}

/// Has `expire` spare the WAL that a server in the restored `directory` will fetch.
pub fn announce_recovery(
    inputs: &Inputs,
    replay: Option<&ReplayPlan>,
    directory: &Path,
    task: &Task,
) {
    let first = replay.and_then(|it| it.files.first()).filter(|it| it.is_segment());
    let Some((locked, first)) = inputs.locked.as_ref().zip(first) else { return };
    let announced = store::internal::resolve(&task.disk, directory)
        .and_then(|it| RecoveringServer::at(&it).announce(&locked.repository, first));
    if announced.is_err() {
        let text = message!(
            "`expire` will not know of this recovery\ndetail: The repository cannot be written from here.\nhint: Let the recovery end before this backup expires."
        );
        task.notice(text);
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
pub fn require_paths(names: &[PathBuf], task: &Task) -> Result<()> {
    for path in names {
        check_scheme(path)?;
        if Repository::is_member(&task.disk, path) {
            fail!(
                Usage,
                "{path:?} is a repository\nhint: Name it with --repo, and name a backup by its id or as latest."
            );
        }
        let is_id = path.to_str().and_then(BackupId::generated).is_some();
        if (is_id || selector(path).is_automatic()) && task.disk.metadata(path).is_err() {
            fail!(
                Usage,
                "{} needs a repository\nhint: Name it with --repo, or in PBACKUP_REPO.",
                path.display()
            );
        }
    }
    Ok(())
}

impl Inputs {
    /// With a repository and no names, all its backups.
    pub fn find(
        names: &[PathBuf],
        flags: &RepositoryOptions,
        search: &[PathBuf],
        task: &Task,
    ) -> Result<Self> {
        let mut inputs = Self { paths: names.to_vec(), search: search.to_vec(), locked: None };
        if flags.members.is_empty() || !names.is_empty() && names.iter().all(|name| is_path(name)) {
            require_paths(names, task)?;
            return Ok(inputs);
        }
        let locked = Locked::open(flags, Purpose::Read, task)?;
        alarm_absences(&locked.repository, task);
        let backups = &locked.inventory.backups;
        for path in inputs.paths.iter_mut().filter(|path| !is_path(path)) {
            *path = locked.choose(path, task)?.path().to_owned();
        }
        if names.is_empty() {
            inputs.paths = backups.iter().rev().map(|listed| listed.path().to_owned()).collect();
        }
        Ok(inputs.within(locked))
    }

    /// One backup that has been chosen.
    pub fn chosen(path: PathBuf, search: &[PathBuf], locked: Locked) -> Self {
        Self { paths: vec![path], search: search.to_vec(), locked: None }.within(locked)
    }

    fn within(mut self, locked: Locked) -> Self {
        self.search.splice(0..0, locked.repository.backup_folders());
        Self { locked: Some(locked), ..self }
    }

    pub fn opener(&self, access: Access, task: &Task) -> Opener {
        task.opener(&self.search, access)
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

/// Gives them all that every member has.
pub fn add_members(
    flags: &RepositoryOptions,
    directories: &[PathBuf],
    task: &Task,
) -> Result<Repository> {
    let grown = open_to_write(flags, task)?.add_members(directories)?;
    // `expire` must not remove what is being copied.
    let locked = Locked::open(&RepositoryOptions::new(grown.present()), Purpose::Read, task)?;
    task.step("copying the WAL to the new members");
    locked.repository.archive().spread(&task.stop)?;
    GivenUp::spread(&locked.repository)?;
    Hold::read(&locked.repository)?.iter().try_for_each(|hold| hold.write(&locked.repository))?;
    Ok(locked.repository)
}
