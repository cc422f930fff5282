//! `pbackup hold`: keeping one backup from `expire`, whatever the rules say.

use std::path::PathBuf;

use jiff::Timestamp;
use store::BackupId;
use store::internal::Hold;
use store::repository::Purpose;

use super::{Needs, perform};
use crate::options::RepositoryOptions;
use crate::repository::{self, Locked};
use crate::{Context, Result, Task, units};

pub struct HoldOptions {
    pub repository: RepositoryOptions,
    /// An id, the start of one, or `latest`.
    pub backup: PathBuf,
    pub until: Option<Timestamp>,
    pub release: bool,
}

/// Returns the backup's id, and whether it had a hold before.
pub fn hold(options: &HoldOptions, context: &Context) -> Result<(BackupId, bool)> {
    perform(context, Needs::default(), |task| run(options, task))
}

fn run(options: &HoldOptions, task: &Task) -> Result<(BackupId, bool)> {
    if let Some(past) = options.until.filter(|until| *until <= Timestamp::now()) {
        let time = units::time(past);
        fail!(Usage, "--until is {time}, which has passed\nhint: To end a hold, give --release.");
    }
    // So no `expire` is under way, which has read the holds already.
    let locked = Locked::open(&options.repository, Purpose::Read, task)?;
    let repository = &locked.repository;
    // One that comes back would bring the old hold with it.
    repository.require_all()?;
    if !repository.is_upgraded() {
        return Err(repository::needs_upgrade("a hold", repository));
    }
    let backup = locked.choose(&options.backup, task)?.id().clone();
    let old = Hold::read(repository)?.into_iter().find(|hold| hold.backup == backup);
    let (was_held, hold) = (old.is_some(), Hold { backup, until: options.until });
    if let Some(old) = old.filter(|old| hold.until.is_some_and(|until| old.lasts(until))) {
        let end = old.until.map_or("it was released".into(), units::time);
        task.notice(message!("this shortens the hold, which was to last until {end}"));
    }
    if options.release { hold.release(repository) } else { hold.write(repository) }?;
    Ok((hold.backup, was_held))
}
