//! `pbackup drill`: proving a backup by restoring it, starting it and reading its data.

mod examination;
mod sql;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use postgres::wal::FileName;
use store::repository::Selector;
use store::{Backup, BackupId};

pub use self::examination::Examination;
use self::sql::SqlChecks;
pub use self::sql::SqlOutcome;
use super::{Leftovers, Needs, perform};
use crate::history::Target;
use crate::options::RestoreOptions;
use crate::private_copy::{PrivateCopy, Workplace};
use crate::private_server::{Installation, PrivateServer, ServerUse};
use crate::rebuild::{self, Request};
use crate::repository::Inputs;
use crate::restoration::Restoration;
use crate::{Context, Error, Message, Result, Task, WarningCode, last_run, repository};

pub struct DrillOptions {
    /// What to recover, and how far. Its `output` is not used.
    pub restore: RestoreOptions,
    /// Files with the user's own checks.
    pub sql: Vec<PathBuf>,
    pub bindir: Option<PathBuf>,
    /// Whether the backup is mounted, and not restored.
    pub mounts: bool,
}

pub struct Drilled {
    pub id: Option<BackupId>,
    pub path: PathBuf,
    pub bytes: u64,
    pub restore_time: Duration,
    /// How many archived files the server could replay.
    pub wal_files: usize,
    /// Absent for an ordinary directory.
    pub started: Option<StartedCopy>,
}

pub struct StartedCopy {
    pub program: PathBuf,
    pub recovery_time: Duration,
    pub examination: Examination,
    pub sql: Vec<SqlOutcome>,
}

pub fn drill(options: &DrillOptions, context: &Context) -> Result<Drilled> {
    let needs = Needs { leaves: Leftovers::Nothing, ..Needs::default() };
    perform(context, needs, |task| {
        let result = run(options, task);
        let has_passed =
            |it: &Drilled| it.started.as_ref().is_none_or(|it| it.examination.problems.is_empty());
        if !repository::is_path(&options.restore.backup) {
            last_run::note("drill", &options.restore.repository, &result, has_passed, task);
        }
        result
    })
}

/// Without replay it needs no member but the backup's, and so goes on beside an absent one.
fn open_alone(options: &RestoreOptions, task: &Task) -> Result<Restoration> {
    let RestoreOptions { backup, repository, search, .. } = options;
    let inputs = Inputs::find(std::slice::from_ref(backup), repository, search, task)?;
    let chain = rebuild::open(&inputs, &Request::for_restore(options), task)?;
    Ok(Restoration { inputs, replay: None, chain })
}

fn run(drill: &DrillOptions, task: &Task) -> Result<Drilled> {
    let fetches_wal = drill.restore.target != Some(Target::Immediate);
    if fetches_wal && drill.restore.repository.members.is_empty() {
        fail!(Usage, "a drill beyond the backup needs archived WAL\nhint: Give --repo.");
    }
    let mut place = Workplace::new("drill", task)?;
    drill.mounts.then(|| place.use_mount(task)).transpose()?;
    let options = place.options(drill.restore.clone());
    let mut restoration = if fetches_wal {
        Restoration::choose(&options, task)?
    } else {
        open_alone(&options, task)?
    };
    let (backup, id) = (restoration.chain.newest(), restoration.id().cloned());
    let purpose = ServerUse::Drill { fetches_wal, runs_sql: !drill.sql.is_empty() };
    let find =
        |major| Installation::find(drill.bindir.as_deref(), major, purpose, &options.settings);
    let installation = backup.cluster().map(|cluster| find(cluster.major)).transpose()?;
    if installation.is_none() && !drill.sql.is_empty() {
        fail!(Usage, "the backup is of an ordinary directory, which has no server for --sql");
    }
    let checks =
        installation.as_ref().map(|it| SqlChecks::prepare(&drill.sql, it, task)).transpose()?;
    if let Some(location) = backup.created_tablespaces()?.first() {
        fail!(
            Refused,
            "this backup cannot be drilled\ndetail: Its recovery would write into the source's tablespace {location:?}.\nhint: Take a new backup."
        );
    }
    match (&installation, drill.mounts) {
        (Some(_), _) => place.give_to_server_user(backup, task)?,
        (None, true) => fail!(
            Usage,
            "--mount would read nothing of an ordinary directory\nhint: Use `pbackup verify`."
        ),
        (None, false) => {}
    }
    let path = backup.path().to_owned();
    if let Some((locked, id)) =
        restoration.inputs.locked.as_ref().zip(id.as_ref()).filter(|_| !fetches_wal)
    {
        restoration.replay = locked.plan_replay(Selector::Id(id.as_str()), &options, task)?;
    }
    let mut prepared = restoration.prepare(&options, task)?;
    // They are about a server that is to go on.
    prepared.warnings.clear();
    if fetches_wal {
        restoration.announce(&options, &prepared, task)?;
    }
    // `expire` need not know of a server that fetches nothing.
    prepared.recovers &= fetches_wal;
    let wal_files = restoration.replay.as_ref().map_or(0, |replay| replay.files.len());
    let add_wal = |it: &Restoration, data: &Path| {
        if fetches_wal {
            Ok(())
        } else {
            fetch_wal(it.chain.newest(), &it.inputs, &data.join("pg_wal"), task)
        }
    };
    let copy = PrivateCopy::make(place, restoration, &options, prepared, add_wal, task)?;
    let (bytes, restore_time) = (copy.bytes, task.began.elapsed());

    let start = |(installation, checks): (Installation, SqlChecks)| {
        let began = Instant::now();
        let mut server = PrivateServer::start(&installation, &copy, task)?;
        let (program, recovery_time) = (installation.program.clone(), began.elapsed());
        let mut examination = examination::run(&mut server, task)?;
        let sql = checks.run(&mut server, &options.databases, task)?;
        examination.problems.extend(sql.iter().filter_map(|outcome| outcome.problem.clone()));
        let damaged = copy.damaged().into_iter();
        examination
            .problems
            .extend(damaged.map(|file| message!("{file:?} is damaged in the backup")));
        Ok::<_, Error>(StartedCopy { program, recovery_time, examination, sql })
    };
    let started = installation.zip(checks).map(start).transpose()?;
    copy.remove()?;
    // What fails after a signal says nothing of the backup.
    task.context.cancellation().map_or(Ok(()), Err)?;
    Ok(Drilled { id, path, bytes, restore_time, wal_files, started })
}

/// The server never sees the archive, so it cannot write there, and needs no right to read it.
fn fetch_wal(backup: &Backup, inputs: &Inputs, directory: &Path, task: &Task) -> Result<()> {
    let (Some(cluster), Some(facts)) =
        (backup.cluster(), backup.origin().cluster.as_ref().filter(|facts| !facts.wal_included))
    else {
        return Ok(());
    };
    let locked = inputs.locked.as_ref().ok_or_else(|| {
        error!(
            Refused,
            "the backup holds no WAL, so a drill needs its repository\nhint: Give --repo."
        )
    })?;
    let (archive, size) = (locked.repository.archive(), cluster.control.wal_segment_size);
    let fetch = |name: FileName| {
        task.stop.check()?;
        let found = archive
            .get(&name, |warning| task.warn(WarningCode::WalCopyDamaged, Message::of(warning)))?;
        let (_, content) = found.ok_or_else(|| {
            error!(Refused, "the backup holds no WAL, and the archive lacks {name}")
        })?;
        let file =
            task.disk.create(&directory.join(name.as_str()), backup.origin().permissions.file())?;
        Ok::<_, Error>(file.write_all(&content, 0)?)
    };
    let segments = facts.needed_segments(size).map(|segment| FileName::of_segment(segment, size));
    let later = facts.wal_ranges.iter().filter(|range| range.timeline != facts.timeline);
    let names: BTreeSet<_> =
        segments.chain(later.map(|range| FileName::of_history(range.timeline))).collect();
    let lacks = |name: &FileName| task.disk.metadata(&directory.join(name.as_str())).is_err();
    names.into_iter().filter(lacks).try_for_each(fetch)
}
