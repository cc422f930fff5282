//! S3 objects under paths of the form `s3://BUCKET/KEY`.
//!
//! A prefix stands for a directory, which exists while it holds something. There is no renaming
//! and no syncing: an object appears whole and durable when its `upload` ends. `download` reads
//! ranges, and a `lease` takes the place of a lock.

mod bucket;
mod download;
mod fetch;
mod lease;
mod renewals;
mod request;
mod upload;

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use object_store::ObjectStoreExt;
use object_store::path::Path as Key;
use parking_lot::Mutex;

use self::bucket::Bucket;
pub use self::download::Download;
pub use self::lease::ObjectLease;
pub use self::upload::Upload;
use crate::scheme::SCHEME;
use crate::{Metadata, Stop};

/// The buckets that one command uses. None is contacted before it is needed.
#[derive(Default)]
pub struct Objects {
    buckets: Mutex<HashMap<String, Arc<Bucket>>>,
    /// Directories that we have made, and that may still hold nothing.
    made: Mutex<HashSet<PathBuf>>,
    stop: Stop,
}

/// One key of one bucket.
#[derive(Clone)]
pub struct Location {
    bucket: Arc<Bucket>,
    key: Key,
}

/// Without doubled or trailing slashes.
pub fn normalize(path: &Path) -> io::Result<PathBuf> {
    let (bucket, key) = split(path)?;
    Ok(format!("{SCHEME}//{bucket}/{key}").trim_end_matches('/').into())
}

fn split(path: &Path) -> io::Result<(&str, Key)> {
    let invalid = || {
        io::Error::other(
            "the S3 address is not valid\nhint: Give s3://BUCKET/PREFIX, without . or .. in it.",
        )
    };
    let mut names =
        path.to_str().ok_or_else(invalid)?.split('/').skip(1).filter(|name| !name.is_empty());
    let bucket = names.next().ok_or_else(invalid)?;
    Ok((bucket, Key::parse(names.collect::<Vec<_>>().join("/")).map_err(|_| invalid())?))
}

impl Objects {
    pub fn new(stop: &Stop) -> Self {
        Self { stop: stop.clone(), ..Self::default() }
    }

    pub fn locate(&self, path: &Path) -> io::Result<Location> {
        let ((name, key), mut buckets) = (split(path)?, self.buckets.lock());
        if !buckets.contains_key(name) {
            buckets.insert(name.into(), Arc::new(Bucket::new(name, self.stop.clone())?));
        }
        Ok(Location { bucket: Arc::clone(&buckets[name]), key })
    }

    pub fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        let (location, normal) = (self.locate(path)?, normalize(path)?);
        let mut hasher = DefaultHasher::new();
        normal.hash(&mut hasher);
        let Location { bucket, key } = &location;
        if key.is_root() || self.made.lock().contains(&normal) {
            return Ok(Metadata::of_prefix(hasher.finish()));
        }
        match bucket.ask(|| bucket.store.head(key)) {
            // Some stores answer for a prefix as for an empty object.
            Ok(found) if found.size > 0 => {
                Ok(Metadata::of_object(found.size, found.last_modified.timestamp()))
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ if !location.names()?.is_empty() => Ok(Metadata::of_prefix(hasher.finish())),
            found => found.map(|found| Metadata::of_object(0, found.last_modified.timestamp())),
        }
    }

    pub fn make_directory(&self, path: &Path) -> io::Result<()> {
        self.locate(path)?;
        self.made.lock().insert(normalize(path)?).then_some(()).ok_or(Errno::EEXIST.into())
    }

    pub fn remove_directory(&self, path: &Path) -> io::Result<()> {
        self.made.lock().remove(&normalize(path)?);
        Ok(())
    }
}

impl Location {
    /// What lies directly below it, other than leases.
    pub fn names(&self) -> io::Result<Vec<OsString>> {
        let names = self.all_names()?.into_iter();
        Ok(names.filter(|name| !lease::is_lease(name)).map(Into::into).collect())
    }

    /// What lies directly below it, over as many pages as that takes.
    pub fn all_names(&self) -> io::Result<Vec<String>> {
        let listed = self.bucket.list(&self.key)?;
        let keys =
            listed.objects.iter().map(|object| &object.location).chain(&listed.common_prefixes);
        Ok(keys.filter(|key| **key != self.key).filter_map(Key::filename).map(Into::into).collect())
    }

    /// The objects directly below it that have no bytes.
    pub fn empty_names(&self) -> io::Result<Vec<OsString>> {
        let listed = self.bucket.list(&self.key)?;
        let empty = listed.objects.iter().filter(|object| object.size == 0);
        Ok(empty.filter_map(|object| object.location.filename().map(OsString::from)).collect())
    }

    pub fn remove(&self) -> io::Result<()> {
        self.bucket.require_leases()?;
        self.bucket.ask(|| self.bucket.store.delete(&self.key))
    }

    /// All that lies below it too.
    pub fn remove_tree(&self) -> io::Result<()> {
        let listed = self.bucket.list(&self.key)?;
        let below = |key| Self { bucket: Arc::clone(&self.bucket), key };
        listed.common_prefixes.into_iter().try_for_each(|key| below(key).remove_tree())?;
        let objects: Vec<_> =
            listed.objects.into_iter().map(|object| below(object.location)).collect();
        crate::in_parallel(&objects, bucket::REQUESTS_AT_ONCE, Self::remove)?;
        self.remove().or_else(|error| {
            if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
        })
    }
}
