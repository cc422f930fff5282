//! `pbackup check`: whether a repository is whole and current, from its metadata alone.

#[doc(hidden)]
pub mod figures;
mod wal;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use postgres::SystemIdentifier;
use postgres::connection::{Defaults, Settings};
use postgres::wal::FileName;
use store::internal::Margin;
use store::repository::{Presence, Purpose, Repository, RepositoryError, Selector, Source};
use store::{BackupId, SourceKind};

use self::figures::RepositoryFigures;
use super::{Needs, perform};
use crate::error::During;
use crate::health::{self, Health};
use crate::history::{BackupIndex, Planner};
use crate::options::{ConnectOptions, RepositoryOptions};
use crate::repository::Locked;
use crate::session::{Session, address};
use crate::{
    Context, Error, Message, Result, Task, Warning, WarningCode, margins, object_lock, units,
    wal_mending,
};

pub(super) const ARCHIVE_WAIT: Duration = Duration::from_secs(60);

/// What [`check`] looks at.
#[derive(Clone)]
#[non_exhaustive]
pub struct CheckOptions {
    /// The repository.
    pub repository: RepositoryOptions,
    /// It is a problem if the newest backup is older.
    pub max_age: Option<Duration>,
    /// It is a problem if no WAL has arrived for so long.
    pub max_wal_age: Option<Duration>,
    /// First reads each member's WAL, mends it from the others, and archives lacking history files.
    pub mend: bool,
    /// If it names a server, that has to archive a segment.
    pub connection: ConnectOptions,
    /// How long it may take for that; by default a minute.
    pub archive_wait: Duration,
    /// The data directory of that server, if `connection` has no host.
    #[doc(hidden)]
    pub directory: Option<PathBuf>,
    #[doc(hidden)]
    pub wants_figures: bool,
}

impl CheckOptions {
    /// For the metadata alone.
    pub fn new(repository: RepositoryOptions) -> Self {
        let (connection, archive_wait) = (ConnectOptions::default(), ARCHIVE_WAIT);
        Self {
            repository,
            max_age: None,
            max_wal_age: None,
            mend: false,
            connection,
            archive_wait,
            directory: None,
            wants_figures: false,
        }
    }
}

/// What [`check`] has found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct Checked {
    /// Without any, the repository is in order.
    pub problems: Vec<Message>,
    /// The newest backup that can be restored, and its age.
    pub newest: Option<(BackupId, Duration)>,
    /// The segment that the server has just archived.
    pub archived: Option<FileName>,
    /// How many archived files were mended, if that was asked for.
    pub mended_files: Option<u64>,
    /// For each backup that can be restored, oldest first.
    pub margins: Vec<BackupMargin>,
    /// By the server's clock, the time of the newest WAL.
    pub last_wal: Option<Timestamp>,
    #[doc(hidden)]
    pub figures: Option<RepositoryFigures>,
}

/// How a backup stands against the loss of destinations.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackupMargin {
    /// The backup.
    pub id: BackupId,
    /// How many more it and its ancestors may lose.
    pub survivable_losses: usize,
    /// How many its own parity or copies were meant for.
    pub spare_destinations: usize,
}

/// Tells, from metadata alone, whether a repository is whole and current.
pub fn check(options: &CheckOptions, context: &Context) -> Result<Checked> {
    perform(context, Needs::default(), |task| {
        run(options, task).map_err(|error| blame_hidden(error, &options.repository, task))
    })
}

/// The marker or the binding may itself be deleted or overwritten.
fn blame_hidden(error: Error, repository: &RepositoryOptions, task: &Task) -> Error {
    use store::Error::{Damaged, Repository};
    if !matches!(error.cause(), Some(Damaged { .. } | Repository(RepositoryError::NotFound { .. })))
    {
        return error;
    }
    let answering = repository.members.iter().filter(|it| task.disk.list(it).is_ok());
    let hidden = object_lock::hidden(answering.map(|it| &**it), task);
    hidden.first().map_or(error, |problem| error!(Refused, "{problem}"))
}

fn run(check: &CheckOptions, task: &Task) -> Result<Checked> {
    let locked = Locked::open_without_failing(&check.repository, Purpose::Read, task)?;
    let (repository, mut checked) = (&locked.repository, Checked::default());
    let failures = store::internal::write_failures(repository).into_iter();
    let mut found: Vec<_> =
        failures.map(|why| message!("a member takes no writes: {why}")).collect();
    object_lock::warn_of_cold_storage(&locked.inventory, task);
    let members = repository.members().iter().filter(|member| member.presence != Presence::GivenUp);
    let members = members.map(|member| &*member.path).filter(|it| blockio::is_object(it));
    found.extend(object_lock::hidden(members.filter(|it| task.disk.list(it).is_ok()), task));
    if repository.has_version_2() && !repository.is_upgraded() {
        let member = repository.present().next().unwrap_or(Path::new(""));
        found.push(message!(
            "only some members are upgraded, so WAL cannot be stored with the filter\nhint: Run `pbackup init --upgrade {member:?}`."
        ));
    }
    if check.connection.names_server() {
        let archived = try_archiving(check, repository, task);
        checked.archived = archived.map_err(|error| found.push(Message::of(error))).ok();
        task.stop.check()?;
    }
    if check.mend {
        let (files, left) = wal_mending::among_members(&locked, task)?;
        checked.mended_files = Some(files);
        found.extend(left);
        found.extend(crate::repository::spread_small_files(repository).err().map(Message::of));
    }
    crate::pins::tell(repository, task);
    let mut survey = locked.survey(task)?;
    object_lock::warn_of_unlocked_wal(&survey);
    found.extend(wal::faults(&survey)?);
    found.extend(health::holes(&survey)?);
    let Health { problems, troubles, damaged_pages } = Health::of(&mut survey)?;
    found.extend([problems, troubles, damaged_pages].concat());
    checked.last_wal = wal::newest(&survey);
    found.extend(check.max_wal_age.and_then(|max| wal::too_old(checked.last_wal, max)));
    checked.figures = check.wants_figures.then(|| RepositoryFigures::of(&survey));
    let planner = survey.planner();
    checked.margins = judge_margins(&locked, &planner, task);
    let newest = planner.select_all(Selector::Latest).unwrap_or_default().into_iter();
    let newest = newest.map(|backup| (planner.fresh_at(backup), backup)).max();
    let age = newest.map(|(time, _)| Timestamp::now().duration_since(time).as_secs_f64().max(0.0));
    let newest = newest.map(|(_, backup)| locked.listed(backup));
    match (newest.zip(age), check.max_age) {
        (None, None)
            if planner.backups().is_empty() && (check.connection.names_server() || check.mend) =>
        {
            task.warn(WarningCode::NoBackup, message!("the repository has no backup yet"));
        }
        (None, _) => found.push(message!(
            "the repository has no backup that can be restored\nhint: Take a backup."
        )),
        (Some((listed, age)), max_age) => {
            let said = format!("{}, which is {} old", listed.id(), units::duration(age));
            found.extend(max_age.filter(|max| age > max.as_secs_f64()).map(|max| {
                let since = Timestamp::now().duration_since(listed.finished()).as_secs_f64();
                match listed.record.origin.kind == SourceKind::Standby && since <= max.as_secs_f64() {
                    true => message!("the newest backup is {said}, because its standby is stale\nhint: Find out why the standby does not follow its primary."),
                    false => message!("the newest backup is {said}\nhint: Take a backup, and find out why the scheduled job has not."),
                }
            }));
            checked.newest = Some((listed.id().clone(), Duration::from_secs_f64(age)));
        }
    }
    if survey.is_of_cluster
        && survey.segment_count() == 0
        && found.is_empty()
        && !planner.awaits_wal(Timestamp::now())
    {
        task.warn(WarningCode::NoWal, message!("the repository has no WAL\ndetail: A backup can be restored only to its own end.\nhint: On the server, set archive_command to `pbackup wal-push`."));
    }
    let mut said = HashSet::new();
    found.retain(|problem| said.insert(problem.clone()));
    Ok(Checked { problems: found, ..checked })
}

/// Warns of each backup that `repair` would make safer.
fn judge_margins(locked: &Locked, planner: &Planner<'_>, task: &Task) -> Vec<BackupMargin> {
    let (margins, members) =
        (margins::of_inventory(&locked.inventory, task), locked.repository.present().count());
    let judge = |backup: &BackupIndex| {
        let (listed, margin) = (locked.listed(*backup), margins[backup.0]);
        let (record, id) = (&listed.record, listed.id().clone());
        let text = match margin {
            // What an absent member or trouble hides has been said, and may be whole.
            _ if locked.repository.require_all().is_err() || planner[*backup].doubt.is_some() => None,
            _ if !record.can_be_rebuilt() => None,
            Margin { lost: 1.., .. } => Some(margins::needs_repair(record, listed.path(), listed.directories.len(), task)),
            Margin { hosts, .. } => (hosts < members.min(record.destinations.len())).then(|| {
                message!("one member holds two shares of {id}, and another has none\nhint: To let it survive more losses, run `pbackup repair {id}`.")
            }),
        };
        // Release 1 passed a backup that its copies still restore.
        let warning = |text| Warning {
            needs_a_person: record.parity() > 0,
            ..Warning::new(WarningCode::BackupDefect, text)
        };
        task.tell_all(text.map(warning).as_slice());
        BackupMargin {
            id,
            survivable_losses: margin.survives,
            spare_destinations: record.spare_destinations(),
        }
    };
    planner.backups().iter().filter(|it| planner.problem(**it).is_none()).map(judge).collect()
}

/// Has the server finish a segment, and waits until that is in the archive.
fn try_archiving(check: &CheckOptions, repository: &Repository, task: &Task) -> Result<FileName> {
    let directory = check.directory.as_ref().filter(|_| check.connection.host.is_none());
    let own = directory.map(|root| address::of_running_server(root, task)).transpose()?;
    let defaults = Defaults { dbname: Some("postgres".into()), ..own.unwrap_or_default() };
    let settings = Settings::resolve(&check.connection.options(), &defaults)?;
    let session = Session::open(settings, &check.connection, task)?;
    let row = session.row(
        "SET search_path = pg_catalog;
         SELECT system_identifier, pg_is_in_recovery()::text, current_setting('archive_mode') FROM pg_control_system()",
    )?;
    let found: SystemIdentifier = row.parse(0)?;
    match repository.source()? {
        Some(Source::Cluster { system_identifier, .. }) if system_identifier == found => {}
        Some(other) => {
            fail!(Refused, "the repository is for {other}, and the server is the cluster {found}")
        }
        None => {}
    }
    if row.parse(1)? {
        fail!(
            Refused,
            "the server is a standby, which cannot switch its WAL\nhint: Connect to the primary."
        );
    }
    if row.text(2)? == "off" && !store::internal::has_receiver(repository) {
        fail!(
            Refused,
            "the server has archive_mode = off\nhint: Set it to on, and restart the server."
        );
    }
    await_segment(switch_wal(&session)?, repository, check.archive_wait, task)
}

/// Returns the segment that the server has finished.
pub(super) fn switch_wal(session: &Session<'_>) -> Result<FileName> {
    // A commit first, since an idle server does not switch.
    session.rows("SET synchronous_commit = local; SELECT pg_current_xact_id()")?;
    let switched = session.row("SELECT pg_walfile_name(pg_switch_wal() - 1)");
    Ok(switched
        .during(|| message!("could not switch the WAL\nhint: A role other than a superuser needs GRANT EXECUTE ON FUNCTION pg_switch_wal()."))?
        .parse(0)?)
}

pub(super) fn await_segment(
    name: FileName,
    repository: &Repository,
    wait: Duration,
    task: &Task,
) -> Result<FileName> {
    let began = Instant::now();
    while !repository.archive().has(&name)? {
        if began.elapsed() > wait {
            let waited = units::duration(wait.as_secs_f64());
            fail!(
                Refused,
                "{name} has not reached the archive in {waited}\nhint: See archive_command, and the server's log."
            );
        }
        task.stop.sleep(Duration::from_millis(50))?;
    }
    Ok(name)
}
