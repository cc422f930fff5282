//! Folders in a store that has only keys.
//!
//! What exists is asked by listing. Keys that are limited to a prefix are refused any other
//! question about a missing object, and a refusal must never pass for "missing".

use std::io::ErrorKind;
use std::ops::Range;

use async_trait::async_trait;
use nix::errno::Errno;

use super::backend::{Attempted, FolderEntry, ListingPage, ObjectBytes, Setback, inside};
use crate::Metadata;

#[async_trait]
pub trait KeySpace: Sync {
    /// What starts with `prefix`, up to the next slash. The names are whole keys, and that of a
    /// folder ends with the slash.
    async fn page(&self, prefix: &str, from: Option<String>)
    -> Attempted<ListingPage<FolderEntry>>;

    /// Gives nothing if `range` starts at or past the end.
    async fn get(&self, key: &str, range: &Range<u64>) -> Attempted<Option<ObjectBytes>>;
}

pub async fn list(
    space: &impl KeySpace,
    key: &str,
    from: Option<String>,
) -> Attempted<ListingPage<FolderEntry>> {
    let prefix = inside(key, "");
    let ListingPage { entries, next } = space.page(&prefix, from).await?;
    let shorten = |entry: FolderEntry| {
        let name = entry.name.strip_prefix(&prefix)?.trim_end_matches('/').to_owned();
        (!["", ".", ".."].contains(&&*name) && !name.contains('/'))
            .then_some(FolderEntry { name, ..entry })
    };
    Ok(ListingPage { entries: entries.into_iter().filter_map(shorten).collect(), next })
}

pub async fn stat(space: &impl KeySpace, key: &str) -> Attempted<Metadata> {
    let folder = inside(key, "");
    let found = match first(space, key, |name| name == key || name == folder).await {
        // The keys may list only what lies below it.
        Err(setback) if setback.is(ErrorKind::PermissionDenied) => {
            first(space, &folder, |_| true).await?.map(|_| Metadata::of_prefix())
        }
        found => found?,
    };
    found.ok_or(Errno::ENOENT.into())
}

/// Some stores also list a folder as an empty object.
async fn first(
    space: &impl KeySpace,
    prefix: &str,
    is_meant: impl Fn(&str) -> bool,
) -> Attempted<Option<Metadata>> {
    let mut from = None;
    loop {
        let ListingPage { entries, next } = space.page(prefix, from.clone()).await?;
        let meant =
            entries.iter().filter(|entry| is_meant(&entry.name)).map(|entry| entry.metadata);
        let found = meant.max_by_key(|found| (found.len(), found.is_dir()));
        if found.is_some() || next.is_none() {
            return Ok(found);
        }
        if next == from {
            return Err(Setback::other("the store gives the same page again and again"));
        }
        from = next;
    }
}

pub async fn read(space: &impl KeySpace, key: &str, range: Range<u64>) -> Attempted<ObjectBytes> {
    match space.get(key, &range).await {
        Ok(Some(excerpt)) => Ok(excerpt),
        Ok(None) => match stat(space, key).await?.len() {
            object_bytes if object_bytes <= range.start => {
                Ok(ObjectBytes { bytes: Default::default(), object_bytes, tag: None })
            }
            _ => Err(Setback::Passing("the store refuses a range that the object has".into())),
        },
        Err(refusal) if refusal.is(ErrorKind::PermissionDenied) => {
            Err(match stat(space, key).await {
                Err(setback) if !setback.is(ErrorKind::PermissionDenied) => setback,
                _ => refusal,
            })
        }
        Err(setback) => Err(setback),
    }
}
