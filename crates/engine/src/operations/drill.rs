//! `pbackup drill`: proving a backup by restoring it, starting it and reading its data.

mod examination;
mod server;
mod settings;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use blockio::Durability;
use postgres::wal::FileName;
use store::repository::Selector;
use store::{Backup, BackupId};
use tempfile::TempDir;

pub use self::examination::Examination;
use self::server::{DrillServer, Installation};
use super::{Leftovers, Needs, perform};
use crate::error::During;
use crate::history::Target;
use crate::options::{CopyMethod, RepositoryOptions, RestoreOptions};
use crate::rebuild::{self, Request};
use crate::repository::Inputs;
use crate::{Context, Error, Message, Result, Task, WarningCode, preparation};

pub struct DrillOptions {
    pub backup: PathBuf,
    pub repository: RepositoryOptions,
    pub search: Vec<PathBuf>,
    pub bindir: Option<PathBuf>,
}

pub struct Drilled {
    pub id: Option<BackupId>,
    pub path: PathBuf,
    pub bytes: u64,
    pub restore_time: Duration,
    /// Absent for an ordinary directory.
    pub started: Option<StartedCopy>,
}

pub struct StartedCopy {
    pub program: PathBuf,
    pub recovery_time: Duration,
    pub examination: Examination,
}

pub fn drill(options: &DrillOptions, context: &Context) -> Result<Drilled> {
    let needs = Needs { leaves: Leftovers::Nothing, ..Needs::default() };
    perform(context, needs, |task| run(options, task))
}

fn run(drill: &DrillOptions, task: &Task) -> Result<Drilled> {
    let inputs =
        Inputs::find(std::slice::from_ref(&drill.backup), &drill.repository, &drill.search, task)?;
    let scratch = private_directory(&task.context.temp_dir)?;
    let root = task.disk.canonicalize(scratch.path())?;
    let options = RestoreOptions {
        target: Some(Target::Immediate),
        tablespace_dir: Some(root.join("tablespaces")),
        method: CopyMethod::CopyFileRange,
        durability: Durability::None,
        ..RestoreOptions::new(&drill.backup, root.join("data"))
    };
    let mut request = Request::for_restore(&options);
    let chain = rebuild::open(&inputs, &request, task)?;
    let backup = chain.newest();
    let installation = backup
        .cluster()
        .map(|cluster| Installation::find(drill.bindir.as_deref(), cluster.major))
        .transpose()?;
    if let Some(location) = backup.created_tablespaces()?.first() {
        fail!(
            Refused,
            "this backup cannot be drilled\ndetail: Its recovery would write into the source's tablespace {location:?}.\nhint: Take a new backup."
        );
    }
    let id = backup.record().map(|record| record.id.clone());
    let locked = inputs.locked.as_ref().zip(id.as_ref());
    let replay = locked.map(|(it, id)| it.plan_replay(Selector::Id(id.as_str()), &options, task));
    let (replay, repository) = (replay.transpose()?.flatten(), locked.map(|it| &it.0.repository));
    let mut prepared = preparation::prepare(&options, backup, replay.as_ref(), repository, task)?;
    request.writing.mappings = prepared.mappings.clone();
    let bytes = rebuild::restore(&chain, &inputs, &request, &mut prepared, task)?.bytes;
    let restore_time = task.began.elapsed();

    let start = |installation: Installation| {
        fetch_wal(backup, &inputs, &root.join("data/pg_wal"), task)?;
        // A socket's path is short, and --temp-dir may not be.
        let (socket, began) = (private_directory("/tmp".as_ref())?, Instant::now());
        let mut server = DrillServer::start(&installation, &root, socket.path(), backup, task)?;
        let (program, recovery_time) = (installation.program.clone(), began.elapsed());
        let examination = examination::run(&mut server, task)?;
        Ok::<_, Error>(StartedCopy { program, recovery_time, examination })
    };
    let started = installation.map(start).transpose()?;
    // Not left to the guard, which would say nothing if it failed.
    task.disk.remove_tree(&root)?;
    // Ctrl-C reaches the server too, and what fails then says nothing of the backup.
    task.context.cancellation().map_or(Ok(()), Err)?;
    Ok(Drilled { id, path: backup.path().into(), bytes, restore_time, started })
}

fn private_directory(parent: &Path) -> Result<TempDir> {
    use std::os::unix::fs::PermissionsExt;
    let mut builder = tempfile::Builder::new();
    builder.prefix("pbackup-drill-").permissions(std::fs::Permissions::from_mode(0o700));
    builder.tempdir_in(parent).during(|| message!("could not make scratch space in {parent:?}"))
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
