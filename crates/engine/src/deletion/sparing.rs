//! What `expire` leaves although no backup needs it, and what keeps it from judging.

use std::time::Duration;

use blockio::internal::ObjectLock;
use jiff::Timestamp;
use postgres::internal::timeline_of;
use postgres::wal::FileName;
use store::BackupId;
use store::internal::{Pin, RecoveryNote, lock_on_backup, locks_on_wal, unknown_wal};
use store::repository::StoredWal;

use super::ExpireOptions;
use crate::history::Expiry;
use crate::object_lock::in_words;
use crate::pins::{describe, why_pinned};
use crate::survey::Survey;
use crate::{Message, Result, units};

/// A server that has fetched nothing for this long counts as abandoned.
const RECOVERY_HOLDS_FOR: Duration = Duration::from_secs(24 * 3600);

/// The pins of mounts.
pub(super) struct Pins {
    holding: Vec<Pin>,
    /// The ids of those that have lapsed, or that the user gives up.
    ended: Vec<String>,
}

impl Pins {
    pub fn read(survey: &Survey<'_>, options: &ExpireOptions, now: Timestamp) -> Result<Self> {
        let (ids, given_up) = (Pin::ids(survey.repository)?, &options.unpinned);
        if let Some(id) = given_up.iter().find(|id| !ids.contains(id)) {
            fail!(
                Refused,
                "the repository has no pin {id:?}\nhint: `pbackup list` shows the pins."
            );
        }
        let mut pins = Pin::read(survey.repository, given_up)?;
        if let Some(Pin { holder, .. }) =
            pins.iter().find(|it| given_up.contains(&it.id) && it.is_mounted() == Some(true))
        {
            fail!(
                Refused,
                "the mount for {holder} is still running\nhint: Stop its server, and unmount it first."
            );
        }
        pins.retain(|pin| !pin.has_lapsed(now) && !given_up.contains(&pin.id));
        let ended = ids.into_iter().filter(|id| pins.iter().all(|pin| pin.id != *id)).collect();
        pins.retain(|pin| !pin.is_full);
        Ok(Self { holding: pins, ended })
    }

    pub fn reasons(&self) -> Vec<(BackupId, String)> {
        self.holding.iter().map(|pin| (pin.backup.clone(), why_pinned(pin))).collect()
    }

    /// Removes those that have ended. Returns a notice for each other.
    pub fn settle(&self, survey: &Survey<'_>, options: &ExpireOptions) -> Result<Vec<Message>> {
        for id in self.ended.iter().filter(|_| !options.dry_run) {
            Pin::remove(survey.repository, id)?;
        }
        Ok(self.holding.iter().map(describe).collect())
    }
}

/// Takes out of `expiry` what servers may still fetch. Forgets those that were abandoned.
/// Returns a notice for each server for whose sake WAL stays.
pub(super) fn spare_recoveries(
    survey: &Survey<'_>,
    expiry: &mut Expiry,
    options: &ExpireOptions,
    now: Timestamp,
) -> Result<Vec<Message>> {
    let (repository, size) = (survey.repository, survey.facts.segment_size);
    let (mut listed, mut spared) = (Vec::new(), Vec::new());
    for recovery in RecoveryNote::read(repository)? {
        let until = recovery.heard.saturating_add(RECOVERY_HOLDS_FOR).unwrap_or(Timestamp::MAX);
        let is_current = now < until && !options.ignore_recoveries;
        match recovery.segment.segment(size).filter(|_| is_current) {
            Some(first) => {
                let mut doomed = survey.facts.segments.keys().filter(|it| expiry.covers(**it));
                if doomed.any(|segment| expiry.is_on_the_way(first, *segment)) {
                    spared.push(message!(
                        "the WAL from {} on stays for the recovery of {}\ndetail: It stays until that recovery ends, or until {}.\nhint: If the recovery was abandoned, give --ignore-recoveries.",
                        recovery.segment,
                        recovery.server(repository),
                        until.strftime("%Y-%m-%d %H:%M UTC"),
                    ));
                }
                listed.push(first);
            }
            None if options.dry_run => {}
            None => recovery.forget(repository)?,
        }
    }
    listed.into_iter().for_each(|first| expiry.spare_from(first));
    Ok(spared)
}

/// The backups and the debris of `expiry` that a store will not delete yet, each with a notice.
pub(super) fn locked_backups(
    survey: &Survey<'_>,
    expiry: &Expiry,
) -> Result<Vec<(BackupId, Message)>> {
    let (backups, mut locked) = (expiry.backups().iter().rev(), Vec::new());
    for id in backups.map(|backup| &survey.facts.backups[backup.0].id).chain(expiry.debris()) {
        let notice = |lock| (id.clone(), message!("{id} stays, because it {}", in_words(lock)));
        locked.extend(lock_on_backup(survey.repository, id)?.map(notice));
    }
    Ok(locked)
}

/// The archived files that no backup needs.
pub(super) struct DoomedWal<'a> {
    /// Those that can go, with their copies.
    pub files: Vec<(&'a FileName, &'a Vec<StoredWal>)>,
    /// For each other, the strongest lock on a copy. It stays on every member.
    pub locks: Vec<ObjectLock>,
}

impl<'a> DoomedWal<'a> {
    pub fn of(survey: &'a Survey<'_>, expiry: &Expiry) -> Result<Self> {
        let goes = |name: &FileName| {
            name.segment(survey.facts.segment_size).is_some_and(|it| expiry.covers(it))
        };
        let mut files: Vec<_> = survey.files().iter().filter(|(name, _)| goes(name)).collect();
        let copies: Vec<_> = files.iter().flat_map(|(_, copies)| *copies).collect();
        let (by_path, mut locks) = (locks_on_wal(survey.repository, &copies)?, Vec::new());
        files.retain(|(_, copies)| {
            let lock = copies.iter().filter_map(|copy| by_path.get(&copy.path).copied()).max();
            locks.extend(lock);
            lock.is_none()
        });
        Ok(Self { files, locks })
    }

    pub fn notice(&self) -> Option<Message> {
        let (count, lock) =
            (units::count(self.locks.len() as u64, "WAL file"), self.locks.iter().max()?);
        Some(message!(
            "the store's Object Lock keeps {count} that no backup needs\ndetail: The last to go {}.",
            in_words(*lock)
        ))
    }
}

/// The planner takes a file of an unknown form for a gap. On one timeline that only makes it keep
/// more. It could also make a backup look lost, or a timeline ended, and then nothing may go.
pub(super) fn require_no_unknown_file(
    survey: &Survey<'_>,
    expiry: &Expiry,
    options: &ExpireOptions,
) -> Result<()> {
    let mut unknown = unknown_wal(survey.repository.archive())?;
    unknown.retain(|odd| !survey.files().contains_key(&odd.name));
    let mut timelines =
        survey.files().keys().chain(unknown.iter().map(|it| &it.name)).map(timeline_of);
    let first = timelines.next();
    let can_mislead = timelines.any(|other| Some(other) != first)
        || options.unrestorable
        || !options.backups.is_empty();
    let matters = |name: &FileName| match name.segment(survey.facts.segment_size) {
        Some(segment) => {
            can_mislead && name.has_pages() && (options.unrestorable || !expiry.covers(segment))
        }
        None => true,
    };
    match unknown.into_iter().find(|odd| matters(&odd.name)) {
        Some(odd) => Err(store::Error::from(odd).into()),
        None => Ok(()),
    }
}
