//! What `expire` leaves although no backup needs it, and what keeps it from judging.

use std::time::Duration;

use jiff::Timestamp;
use postgres::internal::timeline_of;
use postgres::wal::FileName;
use store::internal::{RecoveryNote, unknown_wal};

use super::ExpiryRequest;
use crate::Result;
use crate::history::Expiry;
use crate::survey::Survey;

/// A server that has fetched nothing for this long counts as abandoned.
const RECOVERY_HOLDS_FOR: Duration = Duration::from_secs(24 * 3600);

/// A recovering server, for whose sake WAL has stayed.
pub struct Spared {
    /// Its host and directory.
    pub server: String,
    /// The first that it may still fetch.
    pub segment: FileName,
    /// When it counts as abandoned, unless it fetches more.
    pub until: Timestamp,
}

/// Takes out of `expiry` what servers may still fetch. Forgets those that were abandoned.
pub(super) fn spare_recoveries(
    survey: &Survey<'_>,
    expiry: &mut Expiry,
    options: &ExpiryRequest,
) -> Result<Vec<Spared>> {
    let (repository, size) = (survey.repository, survey.facts.segment_size);
    let (mut listed, mut spared) = (Vec::new(), Vec::new());
    for recovery in RecoveryNote::read(repository)? {
        let until = recovery.heard.saturating_add(RECOVERY_HOLDS_FOR).unwrap_or(Timestamp::MAX);
        let is_current = options.now < until && !options.ignores_recoveries;
        match recovery.segment.segment(size).filter(|_| is_current) {
            Some(first) => {
                let mut doomed = survey.facts.segments.keys().filter(|it| expiry.covers(**it));
                if doomed.any(|segment| expiry.is_on_the_way(first, *segment)) {
                    let server = recovery.server(repository);
                    spared.push(Spared { server, segment: recovery.segment, until });
                }
                listed.push(first);
            }
            None if options.is_dry => {}
            None => recovery.forget(repository)?,
        }
    }
    listed.into_iter().for_each(|first| expiry.spare_from(first));
    Ok(spared)
}

/// The planner takes a file of an unknown form for a gap. On one timeline that only makes it keep
/// more. It could also make a backup look lost, or a timeline ended, and then nothing may go.
pub(super) fn require_no_unknown_file(
    survey: &Survey<'_>,
    expiry: &Expiry,
    options: &ExpiryRequest,
) -> Result<()> {
    let mut unknown = unknown_wal(survey.repository.archive())?;
    unknown.retain(|odd| !survey.files().contains_key(&odd.name));
    let mut timelines =
        survey.files().keys().chain(unknown.iter().map(|it| &it.name)).map(timeline_of);
    let first = timelines.next();
    let can_mislead = timelines.any(|other| Some(other) != first)
        || options.rules.removes_broken
        || !options.rules.named.is_empty();
    let matters = |name: &FileName| match name.segment(survey.facts.segment_size) {
        Some(segment) => {
            can_mislead
                && name.has_pages()
                && (options.rules.removes_broken || !expiry.covers(segment))
        }
        None => true,
    };
    match unknown.into_iter().find(|odd| matters(&odd.name)) {
        Some(odd) => Err(store::Error::from(odd).into()),
        None => Ok(()),
    }
}
