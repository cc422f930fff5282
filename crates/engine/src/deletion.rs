//! All that removes or overwrites what a user has stored. Each way asks for a proof.
//!
//! - `expire` takes the planner's [`Expiry`].
//! - `--delta` takes a [`Clearance`], which `overwriting` makes, with `unarchived` for the WAL.

mod overwriting;
mod sparing;
mod unarchived;

use std::collections::BTreeSet;
use std::path::Path;

use jiff::Timestamp;
use postgres::wal::FileName;
use store::BackupId;
use store::internal::{Commit, copies, push_beside, remove_wal, tidy_wal};
use store::repository::{Fingerprint, Packing, Pushed, Repository, StoredWal};

pub use self::overwriting::{Clearance, Overwrite, is_copy_of};
use self::sparing::Spared;
use crate::history::{BackupIndex, BranchName, Expiry, RetentionRules};
use crate::survey::Survey;
use crate::{Message, Result, Task, Warning};

const SEGMENT_BYTES_MAX: usize = 1 << 30;

/// What `expire` is to remove.
pub struct ExpiryRequest {
    /// What stays.
    pub rules: RetentionRules,
    /// The branches to give up.
    pub branches: Vec<BranchName>,
    /// Whether to remove also the WAL that a recovering server may still fetch.
    pub ignores_recoveries: bool,
    /// Whether only to count.
    pub is_dry: bool,
    /// By this host's clock.
    pub now: Timestamp,
}

/// What it has removed.
pub struct Removal {
    /// Each child before its parent.
    pub backups: Vec<BackupIndex>,
    /// Directories without a commit record.
    pub debris: Vec<BackupId>,
    /// How many archived files.
    pub wal_files: u64,
    /// The size of all their copies.
    pub wal_bytes: u64,
    /// The servers for which WAL has stayed.
    pub spared: Vec<Spared>,
    /// What the user should know.
    pub warnings: Vec<Warning>,
}

/// Unless it is dry, the caller has locked the repository against all others.
pub fn expire(mut survey: Survey<'_>, options: &ExpiryRequest, task: &Task) -> Result<Removal> {
    survey.require_complete()?;
    survey.check_wal_too();
    let mut marks = BTreeSet::new();
    for name in &options.branches {
        let all_in_use = |planner: &crate::history::Planner<'_>, _: &_| planner.newest_of_each();
        let given_up = survey.settle(|planner| planner.give_up(name), all_in_use)?;
        marks.extend(given_up.iter().cloned());
        survey.facts.given_up.extend(given_up);
    }
    let mut expiry = survey.settle(
        |planner| planner.expiry(&options.rules, options.now),
        |_, expiry| expiry.relied_on().into(),
    )?;
    sparing::require_no_unknown_file(&survey, &expiry, options)?;
    let spared = sparing::spare_recoveries(&survey, &mut expiry, options)?;
    for (backup, why) in expiry.kept() {
        tracing::info!("{} stays: {}", survey.facts.backups[backup.0].id, Message::of(why).text);
    }
    let warning = survey.planner().warning_for_standbys().filter(|_| !marks.is_empty());
    // First, so that a run which is cut off leaves no branch that looks live and lacks its WAL.
    for mark in marks.iter().filter(|_| !options.is_dry) {
        mark.write(survey.repository)?;
    }
    let expired = remove(&survey, &expiry, options.is_dry, task)?;
    Ok(Removal { spared, warnings: Vec::from_iter(warning), ..expired })
}

/// The backups go before their WAL.
fn remove(survey: &Survey<'_>, expiry: &Expiry, is_dry: bool, task: &Task) -> Result<Removal> {
    let (repository, size) = (survey.repository, survey.facts.segment_size);
    let ids = expiry.backups().iter().map(|backup| &survey.facts.backups[backup.0].id);
    for id in ids.chain(expiry.debris()).filter(|_| !is_dry) {
        task.stop.check()?;
        task.step(format!("removing {id}, which no rule keeps"));
        repository.remove_backup(id)?;
    }
    let goes = |name: &FileName| name.segment(size).is_some_and(|segment| expiry.covers(segment));
    let files: Vec<_> = survey.files().iter().filter(|(name, _)| goes(name)).collect();
    let copies: Vec<_> = files.iter().flat_map(|(_, copies)| *copies).collect();
    let wal_bytes = remove_wal(repository.archive(), &copies, is_dry)?;
    if survey.is_of_cluster() && !is_dry {
        tidy_wal(repository.archive(), expiry.first_segment(), size)?;
    }
    Ok(Removal {
        backups: expiry.backups().into(),
        debris: expiry.debris().into(),
        wal_files: files.len() as u64,
        wal_bytes,
        spared: Vec::new(),
        warnings: Vec::new(),
    })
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
    remove_wal(repository.archive(), &Vec::from_iter(&others), false)?;
    Ok(Some(pushed))
}
