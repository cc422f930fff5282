//! A lock made of objects, which lapses when its holder stops renewing it.
//!
//! Each holder writes an object of its own, and then lists the others. Of two who do that at once
//! at least one sees the other, so it needs no conditional write. Ages are by the store's clock.
//! A lease ends by being removed or, with keys that may not delete, by being overwritten.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::backend::{Draft, FolderEntry, ObjectRole, VersionedKey, inside, split};
use super::link::StoreLink;
use super::recent::RecentAnswers;
use super::runtime::runtime;
use crate::Mode;
use crate::holder::{Holder, PREFIX, Sharing, machine};

const RENEWAL: Duration = Duration::from_secs(30);
const RENEWED_WITHIN: Duration = Duration::from_secs(60);
/// A command on the SFTP server itself breaks a lease after five minutes, and others after ten.
/// One that was renewed within this time cannot have been broken.
const SAFE_FOR: Duration = Duration::from_secs(280);
/// This leaves a request that is under way time to end.
const LAPSES_AFTER_SECONDS: i64 = 600;
/// A listing tells the two apart by their lengths.
const HELD: &[u8] = b"\n";
const ENDED: &[u8] = b"ended\n";

pub fn is_lease(name: &str) -> bool {
    name.starts_with(PREFIX)
}

/// Those of one command in one location.
#[derive(Default)]
pub struct OwnLeases(Mutex<Vec<Weak<RemoteLease>>>);

/// Held until it is dropped.
pub struct RemoteLease {
    object: LeaseObject,
    renewal: Mutex<Option<JoinHandle<()>>>,
}

/// Named `.pbackup-lease.<lock>.<shared|exclusive>.<machine>.<process>.<random>`.
#[derive(Clone)]
struct LeaseObject {
    link: Arc<StoreLink>,
    key: String,
    /// What the names of all leases on this lock start with.
    start: String,
    holder: Arc<Holder>,
}

impl OwnLeases {
    pub fn take(
        &self,
        link: &Arc<StoreLink>,
        recent: &RecentAnswers,
        folder: &str,
        name: &str,
        sharing: Sharing,
    ) -> io::Result<Option<Arc<RemoteLease>>> {
        let kind = if sharing == Sharing::Shared { "shared" } else { "exclusive" };
        let (here, random) = (machine().unwrap_or("0".into()), fastrand::u64(..));
        let holder = format!("{kind}.{here}.{}.{random:x}", std::process::id());
        let start = format!("{PREFIX}{}.", name.replace('.', "-"));
        let (key, holder) = (inside(folder, &format!("{start}{holder}")), Holder::parse(&holder));
        let object = LeaseObject { link: Arc::clone(link), key, start, holder: Arc::new(holder) };
        let (asked, written) =
            (SystemTime::now(), runtime().block_on(object.write(&object.key, HELD)));
        let refusal = written.as_ref().err().map(io::Error::kind);
        let keeper = match refusal {
            None => {
                link.renewals.note(&object.key, asked);
                Some(runtime().spawn(object.clone().keep()))
            }
            // `expire` has to work on a full disk, and a restore wherever it can read.
            Some(io::ErrorKind::StorageFull) => Some(runtime().spawn(object.clone().await_room())),
            Some(io::ErrorKind::PermissionDenied) if sharing == Sharing::Shared => None,
            Some(kind) if sharing == Sharing::Shared && kind != io::ErrorKind::TimedOut => {
                Some(runtime().spawn(object.clone().await_room()))
            }
            Some(_) => return written.map(|()| None),
        };
        let (is_written, lease) = (
            refusal.is_none(),
            Arc::new(RemoteLease { object: object.clone(), renewal: Mutex::new(keeper) }),
        );
        recent.note_lease();
        let (asked, entries) = (recent.now(), runtime().block_on(link.entries(folder))?);
        let is_free = runtime().block_on(object.has_no_rival(&entries, is_written))?;
        if is_free {
            recent.note_listing(folder, entries, asked);
        }
        let mut all = self.0.lock();
        all.retain(|lease| lease.strong_count() > 0);
        all.push(Arc::downgrade(&lease));
        drop(all);
        Ok(is_free.then_some(lease))
    }

    pub fn end_those_in(&self, folder: &str) {
        let all = Vec::from_iter(self.0.lock().iter().filter_map(Weak::upgrade));
        all.iter().filter(|lease| split(&lease.object.key).0 == folder).for_each(|it| it.end());
    }
}

impl RemoteLease {
    /// Gives it up now, for a holder that is stuck and cannot drop it.
    pub fn end(&self) {
        let Some(renewal) = self.renewal.lock().take() else { return };
        renewal.abort();
        runtime().block_on(async {
            let _ = renewal.await;
            self.object.link.renewals.forget(&self.object.key);
            if self.object.remove(std::slice::from_ref(&self.object.key)).await.is_err() {
                let _ = self.object.write(&self.object.key, ENDED).await;
            }
        });
    }
}

impl Drop for RemoteLease {
    fn drop(&mut self) {
        self.end();
    }
}

impl LeaseObject {
    async fn write(&self, key: &str, content: &'static [u8]) -> io::Result<()> {
        let (link, draft) = (&self.link, Draft::new(key, Mode(0o640), ObjectRole::Lease));
        link.retries.run(|| link.backend.put(&draft, Bytes::from_static(content))).await
    }

    async fn remove(&self, keys: &[String]) -> io::Result<()> {
        let (link, target) =
            (&self.link, |key: &String| VersionedKey { key: key.clone(), version: None });
        let targets = Vec::from_iter(keys.iter().map(target));
        link.remove(&targets, |batch| link.retries.run(|| link.backend.remove(batch))).await
    }

    /// Writes it as soon as that can be done. Whoever has come meanwhile could not see us.
    async fn await_room(self) {
        loop {
            sleep(Duration::from_secs(1)).await;
            let (asked, folder) = (SystemTime::now(), split(&self.key).0);
            let written = async {
                self.write(&self.key, HELD).await?;
                self.has_no_rival(&self.link.entries(folder).await?, true).await
            };
            match written.await {
                Ok(true) => break self.link.renewals.note(&self.key, asked),
                Ok(false) => return self.link.renewals.note_loss(&self.key),
                Err(_) => {}
            }
        }
        self.keep().await
    }

    async fn keep(self) {
        let (renewals, mut pause) = (&self.link.renewals, RENEWAL);
        let mut renewed = SystemTime::now();
        loop {
            sleep(pause).await;
            let asked = SystemTime::now();
            match timeout(RENEWED_WITHIN, self.renew(renewed)).await {
                Ok(Ok(true)) => (renewed, pause) = (asked, RENEWAL),
                Ok(Ok(false)) => return renewals.note_loss(&self.key),
                _ => pause = Duration::from_secs(1),
            }
            renewals.note(&self.key, renewed);
        }
    }

    /// Says whether it is still ours. Whoever passes over a lapsed lease ends it, so one that is
    /// still there after a long outage was never passed over.
    async fn renew(&self, renewed: SystemTime) -> io::Result<bool> {
        if self.link.renewals.is_fresh(&self.key, SystemTime::now()) {
            self.write(&self.key, HELD).await?;
            return Ok(renewed.elapsed().unwrap_or_default() < SAFE_FOR);
        }
        let (folder, name) = split(&self.key);
        if !self.link.entries(folder).await?.iter().any(|it| it.name == name && !has_ended(it)) {
            return Ok(false);
        }
        self.write(&self.key, HELD).await?;
        self.has_no_rival(&self.link.entries(folder).await?, true).await
    }

    /// Also ends the leases of the dead, and the lapsed ones.
    async fn has_no_rival(&self, entries: &[FolderEntry], is_written: bool) -> io::Result<bool> {
        let (folder, name) = split(&self.key);
        let now = match entries.iter().find(|entry| entry.name == name) {
            Some(own) => own.metadata.mtime(),
            None if is_written => {
                let text = "the store does not list what was just written\ndetail: Locks cannot work there.";
                return Err(io::Error::other(text));
            }
            None => jiff::Timestamp::now().as_second(),
        };
        // A holder on the SFTP server itself has two files, which differ after a plus sign.
        let mut others = HashMap::<_, Vec<_>>::new();
        for entry in entries.iter().filter(|entry| entry.name != name && !has_ended(entry)) {
            let holder =
                entry.name.strip_prefix(&self.start).and_then(|rest| rest.split('+').next());
            holder.into_iter().for_each(|holder| others.entry(holder).or_default().push(entry));
        }
        let (mut is_free, mut over, mut lapsed) = (true, Vec::new(), Vec::new());
        for (holder, files) in others {
            let (holder, keys) =
                (Holder::parse(holder), files.iter().map(|it| inside(folder, &it.name)));
            let is_in_way = [holder.sharing, self.holder.sharing].contains(&Sharing::Exclusive);
            if holder.runs(&self.holder) == Some(false) {
                over.extend(keys);
            } else if files
                .iter()
                .all(|it| now.saturating_sub(it.metadata.mtime()) > LAPSES_AFTER_SECONDS)
            {
                lapsed.extend(keys.filter(|_| is_in_way));
            } else {
                is_free &= !is_in_way;
            }
        }
        // Those of every lock, since only `expire` may have keys that can delete.
        let ended =
            entries.iter().filter(|it| self.holder.sharing == Sharing::Exclusive && has_ended(it));
        over.extend(ended.map(|entry| inside(folder, &entry.name)));
        let _ = self.remove(&over).await;
        if self.remove(&lapsed).await.is_err() {
            for key in &lapsed {
                self.write(key, ENDED).await?;
            }
        }
        Ok(is_free)
    }
}

fn has_ended(entry: &FolderEntry) -> bool {
    is_lease(&entry.name) && entry.metadata.len() == ENDED.len() as u64
}
