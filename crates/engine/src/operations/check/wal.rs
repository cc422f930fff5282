//! The files of the archive that cannot be right.

use std::time::Duration;

use blockio::in_parallel;
use blockio::internal::limits::cores;
use jiff::Timestamp;
use store::Error;
use store::internal::{stream_stored, unusable_wal};
use store::repository::StoredWal;

use crate::survey::Survey;
use crate::wal_mending::FILES_PER_CORE;
use crate::{Message, Result, units};

/// Files that are empty or unknown, and damage to the few that are read: those at the ends of a
/// timeline, which a crash or a failover is likeliest to have cut short, and those that disagree.
pub fn faults(survey: &Survey<'_>) -> Result<Vec<Message>> {
    let odd = match unusable_wal(survey.repository.archive()) {
        Err(trouble) if trouble.is_trouble() => return Ok(vec![Message::of(trouble)]),
        odd => odd?,
    };
    let last = survey.files().keys().rfind(|name| name.is_segment());
    let files = survey.repository.archive().list()?;
    let is_disputed = |name| {
        let copies: &Vec<StoredWal> = &files[name];
        copies.iter().any(|copy| copy.facts.fingerprint != copies[0].facts.fingerprint)
    };
    let ends = files.values().flatten().filter(|StoredWal { name, path, .. }| {
        (is_disputed(name)
            || name.history_of().is_some()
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

/// The time of the newest WAL of a live timeline, by the server's clock.
pub fn newest(survey: &Survey<'_>) -> Option<Timestamp> {
    let planner = survey.planner();
    let live = planner.live().into_iter().map(|branch| &planner[branch].history);
    let timelines =
        Vec::from_iter(live.flat_map(|history| history.ends().map(|(timeline, _)| timeline)));
    let files = survey.facts.segments.iter().chain(&survey.facts.partials);
    let times = files.filter(|(it, _)| timelines.contains(&it.timeline)).map(|(_, it)| it.finished);
    times.chain(survey.wal.last_received).max()
}

pub fn too_old(newest: Option<Timestamp>, age_max: Duration) -> Option<Message> {
    let Some(newest) = newest else {
        return Some(message!(
            "no WAL has arrived\nhint: See archive_command, and the server's log."
        ));
    };
    let age = Timestamp::now().duration_since(newest).as_secs_f64();
    (age > age_max.as_secs_f64()).then(|| message!(
        "the newest WAL is {} old\nhint: See pg_stat_archiver. A server that writes little needs archive_timeout, or `pbackup wal-receive`.",
        units::duration(age)
    ))
}
