//! `pbackup wal-get`: one file for a recovering server, and the next ones in the background.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use blockio::internal::{Owner, Watched, forget_members};
use blockio::{Durability, StagedFile, if_exists};
use postgres::wal::FileName;
use store::repository::RepositoryError;

use super::{Needs, perform};
use crate::error::During;
use crate::options::RepositoryOptions;
use crate::spool::{self, Spool};
use crate::{Context, Error, Message, Result, Task, WarningCode, patience, repository};

#[derive(Clone)]
pub struct WalGetOptions {
    pub name: FileName,
    pub path: PathBuf,
    pub repository: RepositoryOptions,
    /// How many later segments to keep ready for a recovering server.
    pub ahead: usize,
    /// Whether a repository that cannot be reached is only a miss.
    pub standby: bool,
    /// Segments that recovery needs, so that their absence is an error.
    pub expect: Vec<RangeInclusive<FileName>>,
    /// How long to go on trying while a store on another host is away.
    pub wait: Duration,
}

pub enum Fetched {
    Delivered {
        /// In the spool.
        was_ready: bool,
    },
    /// An everyday answer, and no error.
    Missed(Message),
}

/// Whether it is one of the two names under which a server asks for a file.
pub fn is_recovery_path(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name == "RECOVERYXLOG" || name == "RECOVERYHISTORY")
}

pub fn wal_get(get: &WalGetOptions, context: &Context) -> Result<Fetched> {
    for_server(get, context, |get, task| match fetch_patiently(get, task) {
        Err(error) if get.standby && is_outage(&error) => {
            task.warn(WarningCode::MemberAbsent, Message::of(error));
            Ok(Fetched::Missed(message!("{} cannot be fetched now", get.name)))
        }
        result => result,
    })
}

/// Fetches ahead into the spool at `get.path`, as the process that [`wal_get`] has started for it.
pub fn fill_spool(get: &WalGetOptions, context: &Context) {
    // It is only ever a saving. And a postmaster that is process 1 takes a failed orphan for a crash.
    let _ = for_server(get, context, |get, task| {
        let repository = repository::open_with(&get.repository, task)?;
        spool::fill(&get.path, &get.name, get.ahead, &repository, task)
    });
}

fn for_server<T: Send + 'static>(
    get: &WalGetOptions,
    context: &Context,
    work: fn(&WalGetOptions, &Task) -> Result<T>,
) -> Result<T> {
    perform(context, Needs { is_brief: true, ..Needs::default() }, |task| {
        Owner::inherit(get.path.parent().unwrap_or(Path::new("")), &task.disk);
        let get = get.clone();
        patience::persevere_for_server(task, move |task| work(&get, task))
    })
}

/// Whether the repository could not be reached. Nothing is known to be wrong with it.
fn is_outage(error: &Error) -> bool {
    use RepositoryError::{Absent, NotFound};
    matches!(
        error.cause(),
        Some(store::Error::Io(_) | store::Error::Repository(NotFound { .. } | Absent { .. }))
    )
}

/// A failure stops the recovery, and each fetch is a new command, which gives a store little time.
fn fetch_patiently(get: &WalGetOptions, task: &Task) -> Result<Fetched> {
    let mut has_said = false;
    loop {
        match fetch(get, task) {
            Err(error)
                if is_outage(&error) && task.began.elapsed() < get.wait && forgive_outage(task) =>
            {
                if !std::mem::replace(&mut has_said, true) {
                    task.notice(message!("waiting for the repository: {}", error.message().text));
                }
                task.stop.sleep(Duration::from_secs(1))?;
            }
            result => return result,
        }
    }
}

/// Whether a store on another host was given up, by its retries or as a member. It then gets a new chance.
fn forgive_outage(task: &Task) -> bool {
    let is_away = |it: &Arc<Watched>| blockio::is_object(it.path()) && it.verdict().is_some();
    let was_absent = Watched::all(&task.disk).iter().any(is_away);
    if was_absent {
        forget_members(&task.disk);
    }
    task.disk.forgive_outage() || was_absent
}

fn fetch(get: &WalGetOptions, task: &Task) -> Result<Fetched> {
    let (repository, name) = (repository::open_with(&get.repository, task)?, &get.name);
    let is_for_server = is_recovery_path(&get.path);
    let spool = Spool::of(get.path.parent().unwrap_or(Path::new("")), &task.disk);
    let size = repository
        .wal_segment_size()
        .unwrap_or(None)
        .filter(|_| is_for_server && name.is_segment() && get.ahead > 0);
    let was_ready = size.is_some() && spool.deliver(name, &get.path);
    if !was_ready {
        let found = repository
            .archive()
            .get(name, |warning| task.warn(WarningCode::WalCopyDamaged, Message::of(warning)));
        let Some((_, content)) = found.during(|| message!("could not fetch {name}"))? else {
            if name.is_segment() && get.expect.iter().any(|range| range.contains(name)) {
                fail!(
                    Refused,
                    "{name} was in the archive at the restore, and is gone, perhaps expired\nhint: Run the restore again."
                );
            }
            if is_for_server {
                spool.note_miss(name, &repository);
            }
            return Ok(Fetched::Missed(message!("{name} is not in the archive")));
        };
        deliver(&content, &get.path, task)?;
    }
    if is_for_server {
        spool.note_delivery(name, &repository);
    }
    if let Some(size) = size
        && let Err(error) = spool.keep_filled(name, get.ahead, size, &repository, task)
    {
        task.warn(WarningCode::FetchAhead, message!("could not fetch ahead: {error}"));
    }
    Ok(Fetched::Delivered { was_ready })
}

/// The server syncs what it keeps.
fn deliver(content: &[u8], path: &Path, task: &Task) -> blockio::Result<()> {
    let (disk, directory) = (&task.disk, path.parent().unwrap_or(path));
    let mode = spool::permissions(directory, disk).file();
    if !is_recovery_path(path) {
        return StagedFile::with_content(disk, path, mode, content)?.publish(Durability::None);
    }
    // A shutdown kills us. With one name, the next fetch removes what that has left.
    let staging = path.with_added_extension("partial");
    if_exists(disk.remove_file(&staging))?;
    let staged = StagedFile::create(disk, path, mode)?;
    staged.file().write_all(content, 0).inspect_err(|_| _ = disk.remove_file(&staging))?;
    staged.publish(Durability::None)
}
