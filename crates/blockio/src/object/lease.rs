//! A lock made of objects, which lapses when its holder stops renewing it.
//!
//! Each holder writes an object of its own, and then lists the others. Of two who do that at once
//! at least one sees the other, so it needs no conditional write. Ages are by the store's clock.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use object_store::{ObjectStoreExt, PutPayload};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::Location;
use super::bucket::runtime;
use crate::holder::{PREFIX, Sharing, is_gone, machine};

const RENEWAL: Duration = Duration::from_secs(30);
/// Others wait this long, which leaves a request that is under way time to end.
const LAPSES_AFTER_SECONDS: i64 = 600;

/// Named `.pbackup-lease.<lock>.<shared|exclusive>.<machine>.<process>.<random>`.
pub struct ObjectLease {
    own: Location,
    renewal: Mutex<Option<JoinHandle<()>>>,
}

pub fn is_lease(name: &str) -> bool {
    name.starts_with(PREFIX)
}

impl ObjectLease {
    /// Takes the lock called `name` in `directory`, unless another holder is in the way.
    pub fn take(directory: Location, name: &str, sharing: Sharing) -> io::Result<Option<Self>> {
        let kind = if sharing == Sharing::Shared { "shared" } else { "exclusive" };
        let (start, here) = (format!("{PREFIX}{}.", name.replace('.', "-")), machine());
        let holder = format!(
            "{}.{}.{:x}",
            here.as_deref().unwrap_or("0"),
            std::process::id(),
            fastrand::u64(..)
        );
        let (bucket, key) =
            (&directory.bucket, directory.key.clone().join(format!("{start}{kind}.{holder}")));
        let asked = SystemTime::now();
        match bucket.ask(|| bucket.store.put(&key, PutPayload::from_static(b"\n"))) {
            // A restore must work with keys that may only read.
            Err(error)
                if error.kind() == io::ErrorKind::PermissionDenied
                    && sharing == Sharing::Shared =>
            {
                return Ok(Some(Self {
                    own: Location { key, ..directory },
                    renewal: Mutex::default(),
                }));
            }
            result => result?,
        };
        bucket.renewals.note(&key, asked, asked);
        let own = Location { bucket: Arc::clone(bucket), key };
        let lease = Self { renewal: Mutex::new(Some(runtime().spawn(renew(own.clone())))), own };

        let listed = bucket.list(&directory.key)?.objects;
        let now = listed
            .iter()
            .find(|object| object.location == lease.own.key)
            .map(|object| object.last_modified);
        let now = now.ok_or_else(|| {
            io::Error::other(
                "the store does not list what was just written\ndetail: Locks cannot work there.",
            )
        })?;
        for other in listed.iter().filter(|object| object.location != lease.own.key) {
            let Some(rest) = other.location.filename().and_then(|name| name.strip_prefix(&start))
            else {
                continue;
            };
            let [kind, machine, process, ..] = rest.split('.').collect::<Vec<_>>()[..] else {
                continue;
            };
            let has_died = here.as_deref() == Some(machine) && is_gone(process);
            if has_died || (now - other.last_modified).num_seconds() > LAPSES_AFTER_SECONDS {
                let _ = bucket.ask(|| bucket.store.delete(&other.location));
            } else if kind != "shared" || sharing == Sharing::Exclusive {
                return Ok(None);
            }
        }
        Ok(Some(lease))
    }

    /// Gives it up now, for a holder that is stuck and cannot drop it.
    pub fn end(&self) {
        let Some(renewal) = self.renewal.lock().take() else { return };
        let Location { bucket, key } = &self.own;
        renewal.abort();
        let _ = runtime().block_on(renewal);
        bucket.renewals.forget(key);
        let _ = bucket.ask(|| bucket.store.delete(key));
    }
}

async fn renew(Location { bucket, key }: Location) {
    loop {
        tokio::time::sleep(RENEWAL).await;
        let (asked, put) =
            (SystemTime::now(), bucket.store.put(&key, PutPayload::from_static(b"\n")));
        if let Ok(Ok(_)) = tokio::time::timeout(RENEWAL, put).await {
            bucket.renewals.note(&key, asked, SystemTime::now());
        }
    }
}

impl Drop for ObjectLease {
    fn drop(&mut self) {
        self.end();
    }
}
