//! What Object Lock keeps, and what lies hidden behind later versions.

use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::backend::{Locking, ObjectVersion, Protection, VersionedKey, inside, split};
use super::lease::is_lease;
use super::runtime::runtime;
use super::site::RemotePlace;

/// Why the store would not delete an object. The stronger is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectLock {
    /// Its retention ends then.
    Until(Timestamp),
    /// Somebody has to lift that.
    LegalHold,
}

impl ObjectLock {
    fn of(protection: &Protection) -> Option<Self> {
        let retention = protection.retention.as_ref().map(|(until, _)| Self::Until(*until));
        protection.is_held.then_some(Self::LegalHold).or(retention)
    }
}

/// A locked version that readers no longer get.
#[derive(Clone, Debug)]
pub struct HiddenVersion {
    /// The object.
    pub path: PathBuf,
    /// The id of the version.
    pub version: String,
    /// Whether a delete marker hides it, rather than other content.
    pub is_deleted: bool,
}

impl RemotePlace {
    /// Gives nothing unless the store has Object Lock.
    pub(super) fn locking(&self) -> io::Result<Option<&dyn Locking>> {
        let Some(locking) = self.link().backend.locking() else { return Ok(None) };
        if self.site.has_locks.get().is_none() {
            let _ = self.site.has_locks.set(self.link().ask(|| locking.is_enabled())?);
        }
        Ok((self.site.has_locks.get() == Some(&true)).then_some(locking))
    }

    pub(super) fn versions(
        &self,
        locking: &dyn Locking,
        prefix: &str,
    ) -> io::Result<Vec<ObjectVersion>> {
        runtime().block_on(self.link().all_pages(|from| locking.versions(prefix, from)))
    }

    /// Gives nothing for a version that has gone meanwhile.
    async fn protection(&self, locking: &dyn Locking, id: &VersionedKey) -> io::Result<Protection> {
        self.link().retries.stop.check().map_err(io::Error::other)?;
        match self.link().retries.run(|| locking.protection(id)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Protection::default()),
            result => result,
        }
    }

    fn path_of(&self, id: &VersionedKey) -> PathBuf {
        self.address.with_key(&id.key).path()
    }

    /// The versions below it, of the objects that are wanted, other than leases.
    fn versions_below(
        &self,
        locking: &dyn Locking,
        is_wanted: &dyn Fn(&Path) -> bool,
    ) -> io::Result<Vec<ObjectVersion>> {
        let mut all = self.versions(locking, &inside(self.key(), ""))?;
        all.retain(|it| !is_lease(split(&it.id.key).1) && is_wanted(&self.path_of(&it.id)));
        Ok(all)
    }

    /// Each version below it that is locked, among the objects that are wanted.
    pub fn locks(
        &self,
        is_wanted: &dyn Fn(&Path) -> bool,
    ) -> io::Result<Vec<(PathBuf, ObjectLock)>> {
        let Some(locking) = self.locking()? else { return Ok(Vec::new()) };
        let versions = self.versions_below(locking, is_wanted)?;
        let locks =
            self.link().for_each(versions.iter().filter(|it| it.tag.is_some()), async |it| {
                let lock = ObjectLock::of(&self.protection(locking, &it.id).await?);
                Ok(lock.map(|lock| (self.path_of(&it.id), lock)))
            })?;
        Ok(locks.into_iter().flatten().collect())
    }

    /// Whether this object has a retention time left. It asks only a store that has shown us a lock before.
    pub fn is_retained(&self) -> io::Result<bool> {
        let locking = self.link().backend.locking().filter(|it| it.has_shown_lock());
        let Some(locking) = locking else { return Ok(false) };
        let id = VersionedKey { key: self.key().into(), version: None };
        Ok(runtime().block_on(self.protection(locking, &id))?.retention.is_some())
    }

    /// Whether this object was ever given a retention time.
    pub fn was_retained(&self) -> io::Result<bool> {
        let Some(locking) = self.link().backend.locking() else { return Ok(false) };
        let id = VersionedKey { key: self.key().into(), version: None };
        Ok(runtime().block_on(self.protection(locking, &id))?.was_retained)
    }

    /// For each wanted object below it, the locked version that somebody else has hidden.
    pub fn hidden(&self, is_wanted: &dyn Fn(&Path) -> bool) -> io::Result<Vec<HiddenVersion>> {
        let Some(locking) = self.locking()? else { return Ok(Vec::new()) };
        let mut versions = self.versions_below(locking, is_wanted)?;
        versions.sort_by(|a, b| (&a.id.key, !a.is_latest).cmp(&(&b.id.key, !b.is_latest)));
        let histories = versions.chunk_by(|one, other| one.id.key == other.id.key);
        let hidden = self.link().for_each(histories, |history| self.hidden_in(locking, history))?;
        Ok(hidden.into_iter().flatten().collect())
    }

    /// `history` starts with the latest version.
    async fn hidden_in(
        &self,
        locking: &dyn Locking,
        history: &[ObjectVersion],
    ) -> io::Result<Option<HiddenVersion>> {
        let [latest, earlier @ ..] = history else { return Ok(None) };
        // A request that was repeated leaves two versions with one content.
        let others =
            Vec::from_iter(earlier.iter().filter(|it| it.tag.is_some() && it.tag != latest.tag));
        if others.is_empty() {
            return Ok(None);
        }
        // One that was encrypted to a stranger's key cannot even be examined.
        let examine = async |version: &ObjectVersion| match self
            .protection(locking, &version.id)
            .await
        {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(Protection::default()),
            result => result,
        };
        if latest.tag.is_some() && examine(latest).await?.is_ours {
            // A copy onto itself keeps our stamp, and may be under a key of the store that we lack.
            match self.link().retries.run(|| self.link().backend.read(&latest.id.key, 0..1)).await {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => return Err(error),
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidInput
                    ) => {}
                _ => return Ok(None),
            }
        }
        let mut best = None;
        for version in others {
            let protection = examine(version).await?;
            if ObjectLock::of(&protection).is_some() {
                best = Some(version);
                if protection.is_ours {
                    break;
                }
            }
        }
        Ok(best.map(|it| HiddenVersion {
            path: self.path_of(&it.id),
            version: it.id.version.clone().unwrap_or_default(),
            is_deleted: latest.tag.is_none(),
        }))
    }

    /// Locks the wanted objects directly in it for as long as one that is written now.
    pub fn prolong(&self, is_wanted: &dyn Fn(&Path) -> bool) -> io::Result<()> {
        let link = self.link();
        let wanted = link.backend.locking().and_then(|it| Some((it, it.wanted_until()?)));
        let Some((locking, until)) = wanted else { return Ok(()) };
        let files = self.entries()?.into_iter().filter(|entry| entry.metadata.is_file());
        let ids = files.map(|it| VersionedKey { key: inside(self.key(), &it.name), version: None });
        let ids = Vec::from_iter(ids.filter(|id| is_wanted(&self.path_of(id))));
        let protections = link.for_each(&ids, |id| self.protection(locking, id))?;
        // A store that has no locks may take the request for one as the object's new content.
        if !ids.is_empty() && !locking.has_shown_lock() {
            return Err(io::Error::other(
                "the store shows no lock on what was written\nhint: Make sure that it has Object Lock.",
            ));
        }
        let retain = async |(id, protection): (&VersionedKey, Protection)| {
            let (end, mode) = protection.retention.unzip();
            match end.is_some_and(|end| end >= until) {
                true => Ok(()),
                false => link.retries.run(|| locking.retain(&id.key, until, mode.as_deref())).await,
            }
        };
        link.for_each(ids.iter().zip(protections), retain).map(drop)
    }
}
