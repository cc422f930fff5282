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
use store::internal::{
    Commit, GivenUp, Hold, copies, push_beside, remove_logs, remove_wal, tidy_wal,
};
use store::repository::{Fingerprint, Packing, Pushed, Repository, StoredWal};
use store::{BackupId, Record};

pub use self::overwriting::{Clearance, Overwrite, is_copy_of};
pub use self::unfinished::clear_unfinished;
use crate::bounds::SEGMENT_BYTES_MAX;
use crate::history::{Expiry, RetentionRules};
use crate::options::ExpireOptions;
use crate::survey::Survey;
use crate::{Message, Result, Task, resuming, units};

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
    /// For each of those, the rules that keep it.
    pub reasons: Vec<Vec<String>>,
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
    let (holds, lapsed): (Vec<_>, Vec<_>) =
        Hold::read(survey.repository)?.into_iter().partition(|hold| hold.lasts(now));
    let mut rules = RetentionRules {
        calendar: options.keep_periods,
        held: holds.iter().map(|hold| (hold.backup.clone(), why_held(hold))).collect(),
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
    for (backup, reasons) in expiry.kept() {
        let facts = &survey.facts.backups[backup.0];
        if facts.is_degraded && facts.loss.is_none() {
            spared.push(message!(
                "{} lacks a part, so it does not take the place of older backups\nhint: Run `pbackup repair`, or take a new backup.",
                facts.id
            ));
        }
        tracing::info!("{} stays: {}", facts.id, Message::of(&reasons[0]).text);
    }
    let warning = survey.planner().warning_for_standbys().filter(|_| !marks.is_empty());
    // First, so that a run which is cut off leaves no branch that looks live and lacks its WAL.
    if !options.dry_run {
        marks.iter().try_for_each(|mark| mark.write(survey.repository))?;
        record_holes(&survey, &expiry, &wal)?;
        lapsed.iter().try_for_each(|hold| hold.release(survey.repository))?;
    }
    let wal_bytes = remove(&survey, &expiry, &wal, options.dry_run)?;
    survey.task.tell_all(warning.as_slice());
    spared.into_iter().for_each(|notice| survey.task.notice(notice));
    let backups = &survey.inventory.backups;
    let removed = Vec::from_iter(expiry.backups().iter().map(|it| backups[it.0].record.clone()));
    let kept = all.iter().filter(|backup| expiry.kept().contains_key(backup));
    let plainly = |why: &String| Message::of(why).text;
    Ok(Expired {
        stored_bytes: removed.iter().map(Record::stored_bytes).fold(wal_bytes, u64::saturating_add),
        reasons: kept.clone().map(|it| expiry.kept()[it].iter().map(plainly).collect()).collect(),
        kept: kept.map(|backup| backups[backup.0].id().clone()).collect(),
        debris: expiry.debris().into(),
        wal_files: wal.files.len() as u64,
        locked_wal_files: wal.locks.len() as u64,
        locked: rules.locked,
        removed,
    })
}

fn why_held(Hold { backup, until }: &Hold) -> String {
    let until = until.map(|time| format!(" until {}", units::time(time))).unwrap_or_default();
    format!("it is held{until}\nhint: To let it go, run `pbackup hold {backup} --release`.")
}

/// Each mark takes the place of the earlier ones of its timeline.
fn record_holes(survey: &Survey<'_>, expiry: &Expiry, wal: &sparing::DoomedWal<'_>) -> Result<()> {
    let (facts, size) = (&survey.facts, survey.facts.segment_size);
    for hole in expiry.holes(wal.files.iter().filter_map(|(name, _)| name.segment(size)), size) {
        GivenUp::Wal(hole).write(survey.repository)?;
        let is_within = |mark: &&GivenUp| matches!(mark, GivenUp::Wal(it) if it.timeline == hole.timeline && it.end <= hole.end && *it != hole);
        facts.given_up.iter().filter(is_within).for_each(|mark| mark.forget(survey.repository));
    }
    Ok(())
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
        let is_done =
            |segment, _| expiry.covers(segment) || survey.facts.segments.contains_key(&segment);
        remove_logs(repository, size, is_done, &survey.task.stop)?;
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
