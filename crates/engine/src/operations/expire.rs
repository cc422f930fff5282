//! `pbackup expire`: removing the backups that no rule keeps, and then their WAL.

use std::num::NonZeroUsize;
use std::time::Duration;

use jiff::Timestamp;
use store::repository::Purpose;
use store::{BackupId, Record};

use super::{Needs, perform};
use crate::deletion::{self, ExpiryRequest};
use crate::error::During;
use crate::history::{BranchName, RetentionRules};
use crate::options::RepositoryOptions;
use crate::repository::Locked;
use crate::{Context, Result, Task};

/// What [`expire`] removes. A backup stays if any rule keeps it, or if one that stays needs it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExpireOptions {
    /// The repository.
    pub repository: RepositoryOptions,
    /// Keeps this many good full backups, and all that came after the oldest of them.
    pub keep_full: Option<NonZeroUsize>,
    /// Keeps what restoring to any moment in this time needs.
    pub keep_within: Option<Duration>,
    /// The ids of backups to remove.
    pub backups: Vec<String>,
    /// The branches to give up.
    pub timelines: Vec<BranchName>,
    /// Removes every backup that has lost a part, or the WAL that it needs.
    pub unrestorable: bool,
    /// Also removes WAL that a recovering server may still fetch.
    pub ignore_recoveries: bool,
    /// How long to wait for other operations to leave the repository; by default not at all.
    pub wait: Duration,
    /// Only says what would go.
    pub dry_run: bool,
}

/// What [`expire`] has removed, or would have.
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
}

/// Removes old backups, and the WAL that only they need.
pub fn expire(options: &ExpireOptions, context: &Context) -> Result<Expired> {
    perform(context, Needs::default(), |task| run(options, task))
}

fn run(expire: &ExpireOptions, task: &Task) -> Result<Expired> {
    let names = [expire.backups.len(), expire.timelines.len(), expire.unrestorable.into()];
    if names == [0; 3] && expire.keep_full.is_none() && expire.keep_within.is_none() {
        fail!(Usage, "no rule says what to keep, and no backup is named");
    }
    let purpose = if expire.dry_run { Purpose::Read } else { Purpose::Expire };
    let locked = Locked::open_within(&expire.repository, purpose, expire.wait, task)?;
    let survey = locked.survey(task).and_then(|it| it.require_complete().map(|()| it));
    let survey = survey.during(|| message!("nothing was deleted"))?;
    let all = survey.planner().backups().to_vec();
    let request = ExpiryRequest {
        rules: RetentionRules {
            keep_full: expire.keep_full.map(usize::from),
            keep_within: expire.keep_within,
            named: expire.backups.clone(),
            removes_broken: expire.unrestorable,
        },
        branches: expire.timelines.clone(),
        ignores_recoveries: expire.ignore_recoveries,
        is_dry: expire.dry_run,
        now: Timestamp::now(),
    };
    let gone = deletion::expire(survey, &request, task)?;
    task.tell_all(&gone.warnings);
    for spared in &gone.spared {
        task.notice(message!(
            "the WAL from {} on stays for the recovery of {}\ndetail: It stays until that recovery ends, or until {}.\nhint: If the recovery was abandoned, give --ignore-recoveries.",
            spared.segment,
            spared.server,
            spared.until.strftime("%Y-%m-%d %H:%M UTC"),
        ));
    }
    let removed = Vec::from_iter(gone.backups.iter().map(|it| locked.listed(*it).record.clone()));
    let kept = all.into_iter().filter(|backup| !gone.backups.contains(backup));
    Ok(Expired {
        stored_bytes: removed
            .iter()
            .map(Record::stored_bytes)
            .fold(gone.wal_bytes, u64::saturating_add),
        kept: kept.map(|backup| locked.listed(backup).id().clone()).collect(),
        debris: gone.debris,
        wal_files: gone.wal_files,
        removed,
    })
}
