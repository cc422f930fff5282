//! All that removes or overwrites what a user has stored. Each way asks for a proof.
//!
//! - `expire` takes the planner's [`Expiry`].
//! - `--delta` takes a [`Clearance`], which `overwriting` makes, with `unarchived` for the WAL.
//! - `unfinished` removes a tree that a mount had only begun.

mod overwriting;
mod sparing;
mod unarchived;
mod unfinished;

use std::collections::BTreeSet;
use std::path::Path;

use jiff::Timestamp;
use postgres::wal::FileName;
use store::internal::{Commit, copies, push_beside, remove_wal, tidy_wal};
use store::repository::{Fingerprint, Packing, Pushed, Repository, StoredWal};
use store::{BackupId, Record};

pub use self::overwriting::{Clearance, Overwrite, is_copy_of};
pub use self::unfinished::clear_unfinished;
use crate::history::{Expiry, RetentionRules};
use crate::options::ExpireOptions;
use crate::survey::Survey;
use crate::{Message, Result, Task, resuming};

const SEGMENT_BYTES_MAX: usize = 1 << 30;

/// What [`expire`](crate::expire) has removed, or would have.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Expired {
    /// Each child before its parent.
    pub removed: Vec<Record>,
    /// Directories without a commit record, which went too.
    pub debris: Vec<BackupId>,
    /// Oldest first.
    pub kept: Vec<BackupId>,
    /// How many archived files went.
    pub wal_files: u64,
    /// The space that they and the backups took.
    pub stored_bytes: u64,
    /// The backups and the debris that would have gone, but for Object Lock.
    pub locked: Vec<BackupId>,
    /// The same for archived files.
    pub locked_wal_files: u64,
}

/// Unless it is dry, the caller has locked the repository against all others.
pub fn expire(mut survey: Survey<'_>, options: &ExpireOptions) -> Result<Expired> {
    let (all, now) = (survey.planner().backups().to_vec(), Timestamp::now());
    survey.require_complete()?;
    let pins = sparing::Pins::read(&survey, options, now)?;
    let mut resumable = resuming::resumable(survey.inventory, survey.task);
    resumable.retain(|(_, until)| until.as_ref().ok().is_none_or(|until| now < *until));
    let mut rules = RetentionRules {
        locked: Vec::new(),
        resumable: resumable.iter().map(|(id, _)| id.clone()).collect(),
        pinned: pins.reasons(),
        keep_full: options.keep_full.map(usize::from),
        keep_within: options.keep_within,
        named: options.backups.clone(),
        removes_broken: options.unrestorable,
    };
    survey.check_wal_too();
    let mut marks = BTreeSet::new();
    for name in &options.timelines {
        let given_up = survey.settle(|it| it.give_up(name), |it, _| it.newest_of_each())?;
        marks.extend(given_up.iter().cloned());
        survey.facts.given_up.extend(given_up);
    }
    let mut expiry =
        survey.settle(|it| it.expiry(&rules, now), |_, expiry| expiry.relied_on().into())?;
    let (locked, mut spared): (Vec<_>, Vec<_>) =
        sparing::locked_backups(&survey, &expiry)?.into_iter().unzip();
    if !locked.is_empty() {
        rules.locked = locked;
        expiry =
            survey.settle(|it| it.expiry(&rules, now), |_, expiry| expiry.relied_on().into())?;
    }
    sparing::require_no_unknown_file(&survey, &expiry, options)?;
    spared.extend(sparing::spare_recoveries(&survey, &mut expiry, options, now)?);
    let wal = sparing::DoomedWal::of(&survey, &expiry)?;
    spared.extend(wal.notice());
    spared.extend(pins.settle(&survey, options)?);
    resumable.retain(|(id, _)| !expiry.debris().contains(id));
    spared.extend(resumable.iter().map(|(id, until)| resuming::why_spared(id, until)));
    for (backup, why) in expiry.kept() {
        let facts = &survey.facts.backups[backup.0];
        if facts.is_degraded && facts.loss.is_none() {
            spared.push(message!(
                "{} lacks a part, so it does not take the place of older backups\nhint: Run `pbackup repair`, or take a new backup.",
                facts.id
            ));
        }
        tracing::info!("{} stays: {}", facts.id, Message::of(why).text);
    }
    let warning = survey.planner().warning_for_standbys().filter(|_| !marks.is_empty());
    // First, so that a run which is cut off leaves no branch that looks live and lacks its WAL.
    for mark in marks.iter().filter(|_| !options.dry_run) {
        mark.write(survey.repository)?;
    }
    let wal_bytes = remove(&survey, &expiry, &wal, options.dry_run)?;
    survey.task.tell_all(warning.as_slice());
    spared.into_iter().for_each(|notice| survey.task.notice(notice));
    let backups = &survey.inventory.backups;
    let removed = Vec::from_iter(expiry.backups().iter().map(|it| backups[it.0].record.clone()));
    let kept = all.into_iter().filter(|backup| !expiry.backups().contains(backup));
    Ok(Expired {
        stored_bytes: removed.iter().map(Record::stored_bytes).fold(wal_bytes, u64::saturating_add),
        kept: kept.map(|backup| backups[backup.0].id().clone()).collect(),
        debris: expiry.debris().into(),
        wal_files: wal.files.len() as u64,
        locked_wal_files: wal.locks.len() as u64,
        locked: rules.locked,
        removed,
    })
}

/// The backups go before their WAL. Returns the bytes of that.
fn remove(
    survey: &Survey<'_>,
    expiry: &Expiry,
    wal: &sparing::DoomedWal<'_>,
    is_dry: bool,
) -> Result<u64> {
    let (repository, size) = (survey.repository, survey.facts.segment_size);
    let ids = expiry.backups().iter().map(|backup| &survey.facts.backups[backup.0].id);
    for id in ids.chain(expiry.debris()).filter(|_| !is_dry) {
        survey.task.stop.check()?;
        survey.task.step(format!("removing {id}, which was given up or which no rule keeps"));
        repository.remove_backup(id)?;
    }
    let files = &wal.files;
    let copies: Vec<_> = files.iter().flat_map(|(_, copies)| *copies).collect();
    if let Some(((first, _), (last, _))) = files.first().zip(files.last()).filter(|_| !is_dry) {
        survey.task.step(format!("removing WAL from {first} to {last} that no backup needs"));
    }
    let wal_bytes = remove_wal(repository.archive(), &copies, is_dry, &survey.task.stop)?;
    if survey.is_of_cluster && !is_dry {
        tidy_wal(repository.archive(), expiry.first_segment(), size)?;
    }
    Ok(wal_bytes)
}

/// Puts the `.partial` segment at `path` in place of the archive's, if it has all the commits of
/// that and more. An absent member would come back with the old one.
pub fn replace_shorter(
    repository: &Repository,
    name: &FileName,
    path: &Path,
    packing: Packing<'_>,
    task: &Task,
) -> Result<Option<Pushed>> {
    let content = task.disk.read(path, SEGMENT_BYTES_MAX)?;
    let (ours, fingerprint): (Vec<_>, _) =
        (Commit::all_in(&content).collect(), Fingerprint::of(&content));
    let is_shorter = |copy: &StoredWal| {
        Commit::last_archived(repository, copy).is_ok_and(|theirs| {
            theirs.as_ref() != ours.last() && theirs.is_none_or(|theirs| ours.contains(&theirs))
        })
    };
    let mut others = copies(repository.archive(), name)?;
    others.retain(|copy| copy.facts.fingerprint != fingerprint);
    if repository.require_all().is_err() || !others.iter().all(is_shorter) {
        return Ok(None);
    }
    let pushed = push_beside(repository.archive(), &others, path, name, packing)?;
    match remove_wal(repository.archive(), &Vec::from_iter(&others), false, &task.stop) {
        // Readers take the longer one.
        Err(store::Error::Io(cause)) if cause.is_kept_by_store() => Ok(Some(pushed)),
        removed => Ok(removed.map(|_| Some(pushed))?),
    }
}
