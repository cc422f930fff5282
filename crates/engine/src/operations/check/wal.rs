//! The files of the archive: those that cannot be right, and mending them from other members.

use blockio::in_parallel;
use blockio::internal::limits::{self, cores};
use store::Error;
use store::internal::{mend_wal, stream_stored, unusable_wal};
use store::repository::StoredWal;

use crate::admission::supply_histories;
use crate::repository::Locked;
use crate::survey::Survey;
use crate::{Message, Result, Task};

/// Most of the time is spent waiting for the storage.
const FILES_PER_CORE: usize = 4;

/// Files that are empty or unknown, and damage to the few that are read: those at the ends of a
/// timeline, which a crash or a failover is likeliest to have cut short.
pub fn faults(survey: &Survey<'_>) -> Result<Vec<Message>> {
    let odd = match unusable_wal(survey.repository.archive()) {
        Err(trouble) if trouble.is_trouble() => return Ok(vec![Message::of(trouble)]),
        odd => odd?,
    };
    let last = survey.files().keys().rfind(|name| name.is_segment());
    let ends = survey.files().values().flatten().filter(|StoredWal { name, path, .. }| {
        (name.history_of().is_some()
            || name.has_pages() && !name.is_segment()
            || Some(name) == last)
            && odd.iter().all(|file| file.path != *path)
    });
    let ends: Vec<_> = ends.collect();
    let results = in_parallel(&ends, cores() * FILES_PER_CORE, |copy| {
        survey.task.stop.check().map(|()| stream_stored(copy, &survey.task.disk, |_| ()))
    })?;
    // `wal-push` may just have replaced it.
    let is_there = |error: &Error| !matches!(error, Error::Io(cause) if cause.is_not_found());
    let failures = results.into_iter().filter_map(Result::err).filter(is_there);
    Ok(odd.iter().map(Message::of).chain(failures.map(Message::of)).collect())
}

/// Gives each member a whole copy of every file that has one. Returns the number of files that
/// were mended, and what stood in the way of the others.
pub fn mend(locked: &Locked, task: &Task) -> Result<(u64, Vec<Message>)> {
    let (repository, survey) = (&locked.repository, locked.survey(task)?);
    let (mut mended, mut left) = (0, Vec::new());
    match supply_histories(&survey) {
        Ok(names) => mended += names.len() as u64,
        Err(error) => left.push(message!("could not archive a history file: {error}")),
    }
    let files: Vec<_> =
        survey.files().values().filter(|_| repository.present().count() > 1).collect();
    // A file is in memory while it is copied.
    let bytes = repository.wal_segment_size()?.map_or(1, |size| size.bytes());
    let results = in_parallel(&files, limits::fit(cores() * FILES_PER_CORE, bytes), |copies| {
        task.stop.check().map(|()| mend_wal(repository, copies))
    })?;
    for (is_mended, failures) in results {
        mended += u64::from(is_mended);
        left.extend(failures.iter().map(Message::of));
    }
    Ok((mended, left))
}
