//! Who keeps whom out of a repository. Members are always locked in their order.

use std::path::{Path, PathBuf};
use std::time::Duration;

use blockio::internal::{Rival, await_directory, lock_across_hosts, refresh_listing};
use blockio::{Lock, Sharing};

use super::{BACKUPS, Purpose, Repository, RepositoryError, WAL};
use crate::Result;

/// Shared by all that read or write backups, and exclusive for `expire`.
pub(super) const USE_LOCK: &str = "use.lock";
pub(super) const TAKE_LOCK: &str = "take.lock";
/// A change to the marker takes a moment, unless its host has died.
const MARKER_PATIENCE: Duration = Duration::from_secs(60);

/// Another command that has locked a member.
pub struct LockConflict {
    /// Where it was met.
    pub member: PathBuf,
    /// What is known of it.
    pub rival: Rival,
    /// Whether it adds a backup, as we want to.
    pub is_second_take: bool,
}

impl From<LockConflict> for RepositoryError {
    fn from(LockConflict { member, is_second_take, .. }: LockConflict) -> Self {
        if is_second_take { Self::SecondTake(member) } else { Self::InUse(member) }
    }
}

impl Repository {
    /// Locks every member that is present. Gives nothing while `expire` keeps a reader or a `take` out.
    pub fn lock(&self, purpose: Purpose) -> Result<Option<Vec<Lock>>> {
        match try_lock(self, purpose)? {
            Ok(locks) => Ok(Some(locks)),
            Err(conflict) if purpose != Purpose::Expire && !conflict.is_second_take => Ok(None),
            Err(conflict) => Err(RepositoryError::from(conflict).into()),
        }
    }

    /// With an old listing or size, `expire` would take a backup that another host has just
    /// committed for debris, or for lost. The listings that follow report any error.
    fn forget_cached(&self, member: &Path, purpose: Purpose) {
        let refresh = |folder: &Path| refresh_listing(&self.disk, folder).unwrap_or_default();
        if purpose != Purpose::Expire {
            refresh(&member.join(BACKUPS));
            return;
        }
        for folder in [BACKUPS, WAL].map(|name| member.join(name)) {
            refresh(&folder).iter().for_each(|name| _ = refresh(&folder.join(name)));
        }
    }

    /// For changing the marker, the binding or the mark of encryption. Read them again afterwards.
    pub(super) fn lock_marks(&self) -> Result<Vec<Lock>> {
        let lock = |member| Ok(await_directory(&self.disk, member, MARKER_PATIENCE)?);
        self.present().map(lock).collect()
    }
}

/// Like [`Repository::lock`], with what is known of a command that is in the way.
pub fn try_lock(
    repository: &Repository,
    purpose: Purpose,
) -> Result<std::result::Result<Vec<Lock>, LockConflict>> {
    let wanted: &[_] = match purpose {
        Purpose::Read => &[(USE_LOCK, Sharing::Shared)],
        Purpose::Take => &[(USE_LOCK, Sharing::Shared), (TAKE_LOCK, Sharing::Exclusive)],
        Purpose::Expire => &[(USE_LOCK, Sharing::Exclusive)],
    };
    let mut locks = Vec::new();
    for member in repository.present() {
        for (name, sharing) in wanted {
            match lock_across_hosts(&repository.disk, &member.join(name), *sharing)? {
                Ok(lock) => locks.push(lock),
                Err(rival) => {
                    let (member, is_second_take) = (member.to_owned(), *name == TAKE_LOCK);
                    return Ok(Err(LockConflict { member, rival, is_second_take }));
                }
            }
        }
    }
    repository.present().for_each(|member| repository.forget_cached(member, purpose));
    Ok(Ok(locks))
}
