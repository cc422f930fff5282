//! What commands do and say about S3's Object Lock.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use blockio::internal::{HiddenVersion, ObjectLock};
use store::internal::{hidden_in_member, prolong_for_backup};
use store::repository::Repository;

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
pub fn prolong(ancestors: &[PathBuf], repository: Option<&Repository>, task: &Task) {
    if task.context.storage.iter().all(|settings| settings.lock_for.is_none()) {
        return;
    }
    let ancestors = Vec::from_iter(BTreeSet::from_iter(ancestors.iter().cloned()));
    if let Err(error) = prolong_for_backup(&task.disk, &ancestors, repository) {
        task.alarm(WarningCode::LockNotExtended, message!(
            "the new backup needs files whose lock may end before its own: {error}\nhint: The keys need s3:GetObjectRetention and s3:PutObjectRetention."
        ));
    }
}

/// A problem for each of `members` in which somebody has hidden what is locked.
pub fn hidden<'a>(members: impl IntoIterator<Item = &'a Path>, task: &Task) -> Vec<Message> {
    let problem = |member: &Path| match hidden_in_member(&task.disk, member) {
        Ok(hidden) => describe(member, &hidden),
        Err(error) => {
            task.notice(message!("could not look for hidden objects: {error}"));
            None
        }
    };
    members.into_iter().filter(|member| blockio::is_object(member)).filter_map(problem).collect()
}

fn describe(member: &Path, hidden: &[HiddenVersion]) -> Option<Message> {
    for HiddenVersion { path, version, .. } in hidden {
        tracing::warn!("the locked version {version} of {path:?} is hidden");
    }
    let HiddenVersion { path, version, is_deleted } = hidden.first()?;
    Some(message!(
        "somebody has deleted or overwritten {} in {member:?}\ndetail: The first is {path:?}, whose locked version {version} is still there, behind {}.\nhint: Find out whose keys did that. To get the objects back, see \"Objects that were deleted or overwritten\" in docs/storage.md.",
        units::count(hidden.len() as u64, "locked object"),
        if *is_deleted { "a delete marker" } else { "a newer version" },
    ))
}
