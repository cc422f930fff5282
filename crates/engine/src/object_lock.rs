//! What commands do and say about Object Lock and cold storage.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use blockio::internal::{HiddenVersion, ObjectLock, count_cold};
use store::Record;
use store::internal::{
    hidden_in_member, is_locked_in_part, left_unlocked, prolong_for_backup, record_in,
};
use store::repository::{Inventory, Repository};

use crate::survey::Survey;
use crate::{Message, Task, WarningCode, units};

/// Follows "it" or a name.
pub fn in_words(lock: ObjectLock) -> String {
    match lock {
        ObjectLock::Until(time) => {
            format!("is locked until {}", time.strftime("%Y-%m-%d %H:%M:%S UTC"))
        }
        ObjectLock::LegalHold => "is under a legal hold".into(),
    }
}

/// For a backup that is complete, and so must not fail any more.
pub fn prolong(
    own: &[PathBuf],
    ancestors: &[PathBuf],
    repository: Option<&Repository>,
    task: &Task,
) {
    let records = Vec::from_iter(own.iter().map(|directory| record_in(directory)));
    if let Some(Ok(Some(record))) = repository.map(|it| left_unlocked(it, &records)) {
        let directory = record.parent().unwrap_or(record);
        task.alarm(WarningCode::LockMissing, message!(
            "the new backup {directory:?} is not locked, although its repository is\nhint: Give lock-for in --storage or PBACKUP_STORAGE, also in archive_command."
        ));
    }
    if task.context.storage.iter().all(|settings| settings.lock_for.is_none()) {
        return;
    }
    let directories = Vec::from_iter(own.iter().chain(BTreeSet::from_iter(ancestors)).cloned());
    if let Err(error) = prolong_for_backup(&task.disk, &directories, repository) {
        task.alarm(WarningCode::LockMissing, message!(
            "the new backup, or what it needs, may not be locked for as long as was asked: {error}\nhint: The keys need s3:GetObjectRetention and s3:PutObjectRetention."
        ));
    }
}

/// Whoever can delete the rest of such a backup has destroyed it.
pub fn warn_of_locked_share(record: &Record, task: &Task) {
    if is_locked_in_part(&task.disk, record).unwrap_or(false) {
        task.alarm(WarningCode::LockMissing, message!(
            "only a share of the new backup is locked, and that cannot be restored alone\nhint: Make the bucket a repository of its own, and `pbackup copy` to it."
        ));
    }
}

/// `archive_command` has settings of its own, and nobody reads what it prints.
pub fn warn_of_unlocked_wal(survey: &Survey<'_>) {
    let segments = survey.files().iter().filter(|(name, _)| name.is_segment());
    let newest = segments.map(|(_, copies)| copies).max_by_key(|it| it[0].facts.finished);
    let files = Vec::from_iter(newest.into_iter().flatten().map(|copy| copy.path.clone()));
    if let Ok(Some(file)) = left_unlocked(survey.repository, &files) {
        survey.task.alarm(WarningCode::LockMissing, message!(
            "the newest WAL file {file:?} is not locked, although its repository is\nhint: Give lock-for in the --storage of archive_command."
        ));
    }
}

/// A lifecycle rule may have moved volumes, and left the small files that `check` reads.
pub fn warn_of_cold_storage(inventory: &Inventory, task: &Task) {
    let is_cold =
        |directory: &PathBuf| count_cold(&task.disk, directory).is_ok_and(|count| count > 0);
    let cold =
        Vec::from_iter(inventory.backups.iter().filter(|it| it.directories.iter().any(is_cold)));
    if let Some(newest) = cold.last() {
        task.alarm(WarningCode::ColdStorage, message!(
            "cold storage has files of {}, of which the newest is {}\ndetail: No backup that needs those files can be restored until the store has brought them back.\nhint: If that is not meant, change the lifecycle rule.",
            units::count(cold.len() as u64, "backup"),
            newest.id()
        ));
    }
}

/// A problem for each of `members` in which somebody has hidden what is locked.
pub fn hidden<'a>(members: impl IntoIterator<Item = &'a Path>, task: &Task) -> Vec<Message> {
    let problem = |member: &Path| match hidden_in_member(&task.disk, member) {
        Ok(hidden) => describe(member, &hidden),
        Err(error) => {
            task.alarm(
                WarningCode::Trouble,
                message!("could not look for hidden objects: {error}"),
            );
            None
        }
    };
    members.into_iter().filter(|member| blockio::is_object(member)).filter_map(problem).collect()
}

/// What is hidden may be a newer backup, or the end of the WAL. Nothing else would show that.
pub fn warn_of_hidden(repository: &Repository, task: &Task) {
    for member in repository.present().filter(|member| blockio::is_object(member)) {
        match hidden_in_member(&task.disk, member).map(|hidden| describe(member, &hidden)) {
            Ok(None) => {}
            Ok(Some(problem)) => task.alarm(WarningCode::HiddenObjects, problem),
            // The keys of the database host may do no more than back up.
            Err(error) => task.notice(message!("could not look for hidden objects: {error}")),
        }
    }
}

fn describe(member: &Path, hidden: &[HiddenVersion]) -> Option<Message> {
    for HiddenVersion { path, version, .. } in hidden {
        tracing::warn!("the locked version {version} of {path:?} is hidden");
    }
    let HiddenVersion { path, version, is_deleted } = hidden.first()?;
    Some(message!(
        "somebody has deleted or overwritten {} in {member:?}\ndetail: The first is {path:?}, whose locked version {version} is still there, behind {}.\nhint: Find out whose keys did that. To get the objects back, see \"Objects that were deleted or overwritten\" in docs/reference/storage.md.",
        units::count(hidden.len() as u64, "locked object"),
        if *is_deleted { "a delete marker" } else { "a newer version" },
    ))
}
