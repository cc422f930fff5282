//! Opening and locking the repository that `--repo` names.

mod inputs;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use blockio::Lock;
use blockio::internal::{LocationSettings, Rival};
use store::BackupId;
use store::internal::{GivenUp, Hold, LockConflict, Pin, RecoveringServer};
use store::repository::{
    Inventory, ListedBackup, Member, Purpose, Repository, RepositoryError, Selector,
};

pub use self::inputs::{Inputs, is_path, require_paths};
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

/// Gives them all that every member has.
pub fn add_members(
    flags: &RepositoryOptions,
    directories: &[PathBuf],
    task: &Task,
) -> Result<Repository> {
    let grown = open_to_write(flags, task)?.add_members(directories)?;
    // `expire` must not remove what is being copied.
    let locked = Locked::open(&RepositoryOptions::new(grown.present()), Purpose::Read, task)?;
    spread_small_files(&locked.repository)?;
    task.step("copying the WAL to the new members");
    locked.repository.archive().spread(&task.stop)?;
    Ok(locked.repository)
}

/// Gives each member the receiver's logs and all that tells `expire` what to keep, so that any other member may be lost.
pub fn spread_small_files(repository: &Repository) -> Result<()> {
    store::internal::spread_logs(repository)?;
    Hold::spread(repository)?;
    Pin::spread(repository)?;
    Ok(GivenUp::spread(repository)?)
}
