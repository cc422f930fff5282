//! `pbackup expire`: removing the backups that no rule keeps, and then their WAL.

use store::repository::Purpose;

use super::{Needs, perform};
use crate::deletion::Expired;
use crate::error::During;
use crate::options::ExpireOptions;
use crate::repository::Locked;
use crate::{Context, Result, Task, deletion, object_lock};

/// Removes old backups, and the WAL that only they need.
pub fn expire(options: &ExpireOptions, context: &Context) -> Result<Expired> {
    perform(context, Needs::default(), |task| run(options, task))
}

fn run(expire: &ExpireOptions, task: &Task) -> Result<Expired> {
    let names = [
        expire.backups.len(),
        expire.timelines.len(),
        expire.unpinned.len(),
        expire.unrestorable.into(),
    ];
    let has_rule = expire.keep_full.is_some()
        || expire.keep_within.is_some()
        || !expire.keep_periods.is_empty();
    if names == [0; 4] && !has_rule {
        fail!(Usage, "no rule says what to keep, and no backup is named");
    }
    if expire.keep_within.is_some_and(|time| time.is_zero()) {
        fail!(Usage, "--keep-within cannot be zero");
    }
    let purpose = if expire.dry_run { Purpose::Read } else { Purpose::Expire };
    let locked = Locked::open_within(&expire.repository, purpose, expire.wait, task)?;
    // A backup that is hidden may build on one that would go.
    if let Some(hidden) = object_lock::hidden(locked.repository.present(), task).first() {
        fail!(Refused, "nothing was deleted: {hidden}");
    }
    let survey = locked.survey(task).and_then(|it| it.require_complete().map(|()| it));
    deletion::expire(survey.during(|| message!("nothing was deleted"))?, expire)
}
