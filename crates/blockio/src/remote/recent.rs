//! What a store has answered a moment ago, and need not be asked again.
//!
//! A command asks many small questions, one after the other, and each would cost a round trip.
//! An old answer could only mislead after something that we know to have happened since. That is a
//! change of ours, a lease that we got, or a folder that could not be listed. Each makes us forget.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backend::{FolderEntry, ObjectBytes, split};
use super::settings::RemoteOptions;
use crate::Metadata;

const VALID_FOR: Duration = Duration::from_secs(10);
/// Whoever lists a folder again may be waiting for something to appear in it.
const LISTED_AGAIN_AFTER: Duration = Duration::from_secs(2);
/// A folder of up to this many takes one request.
const SMALL_FOLDER_ENTRIES: usize = 400;
const CONTENT_BYTES_MAX: usize = 256 << 10;
const KEPT_MAX: usize = 256;

/// Sorted by name.
#[derive(Clone)]
pub struct FolderListing(pub Arc<[FolderEntry]>);

impl FolderListing {
    pub fn find(&self, name: &str) -> Option<&FolderEntry> {
        let first = self.0.partition_point(|entry| *entry.name < *name);
        let same = self.0[first..].iter().take_while(|entry| entry.name == name);
        // Some stores also list a folder as an empty object.
        same.max_by_key(|entry| (entry.metadata.len(), entry.metadata.is_dir()))
    }
}

/// When a question was sent.
#[derive(Clone, Copy)]
pub struct AskedAt {
    time: Instant,
    changes: u64,
}

pub struct RecentAnswers {
    state: Mutex<KeptAnswers>,
    is_on: bool,
    listed_again_after: Duration,
}

#[derive(Default)]
struct KeptAnswers {
    listings: HashMap<String, (FolderListing, AskedAt)>,
    /// Each with the time until which it holds without a listing that confirms it.
    contents: HashMap<String, (ObjectBytes, Instant)>,
    directories: HashMap<String, (Metadata, Instant)>,
    small_folders: HashSet<String>,
    changes: u64,
}

impl RecentAnswers {
    pub fn new(options: &RemoteOptions) -> Self {
        // A brief command waits for nothing.
        let listed_again_after = options.brief_patience.map_or(LISTED_AGAIN_AFTER, |_| VALID_FOR);
        Self { state: Mutex::default(), is_on: options.reuses_answers, listed_again_after }
    }

    pub fn wants_listing(&self, folder: &str) -> bool {
        self.is_on && self.listing(folder).is_none()
    }

    pub fn now(&self) -> AskedAt {
        AskedAt { time: Instant::now(), changes: self.state.lock().changes }
    }

    /// Good enough to tell what a file in it is.
    pub fn listing(&self, folder: &str) -> Option<FolderListing> {
        let state = self.state.lock();
        let (listing, asked) = state.listings.get(folder)?;
        (asked.time.elapsed() < VALID_FOR).then(|| listing.clone())
    }

    /// Good enough to be given as a listing.
    pub fn fresh_listing(&self, folder: &str) -> Option<FolderListing> {
        let state = self.state.lock();
        let (listing, asked) = state.listings.get(folder)?;
        (asked.time.elapsed() < self.listed_again_after && asked.changes == state.changes)
            .then(|| listing.clone())
    }

    /// Whether listing it has worked before, and cost as little as asking about one file.
    pub fn is_small(&self, folder: &str) -> bool {
        self.state.lock().small_folders.contains(folder)
    }

    pub fn note_listing(
        &self,
        folder: &str,
        mut entries: Vec<FolderEntry>,
        asked: AskedAt,
    ) -> FolderListing {
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        let (listing, state) = (FolderListing(entries.into()), &mut *self.state.lock());
        if !self.is_on {
            return listing;
        }
        if listing.0.len() <= SMALL_FOLDER_ENTRIES {
            state.small_folders.insert(folder.into());
        }
        if state.listings.len() >= KEPT_MAX {
            state.listings.clear();
        }
        if asked.changes == state.changes {
            state.listings.insert(folder.into(), (listing.clone(), asked));
        }
        listing
    }

    /// What a directory is, while it is known to be there.
    pub fn directory(&self, key: &str) -> Option<Metadata> {
        let found = self.state.lock().directories.get(key).copied();
        found
            .filter(|(_, when)| when.elapsed() < VALID_FOR && self.listing(key).is_some())
            .map(|it| it.0)
    }

    pub fn note_stat(&self, key: &str, found: Metadata) {
        let directories = &mut self.state.lock().directories;
        if self.is_on && found.is_dir() && directories.len() < KEPT_MAX {
            directories.insert(key.into(), (found, Instant::now()));
        }
    }

    /// All of a small object.
    pub fn content(&self, key: &str) -> Option<ObjectBytes> {
        let ((folder, name), (content, until)) =
            (split(key), self.state.lock().contents.get(key)?.clone());
        let listed_tag = || self.listing(folder)?.find(name)?.tag.clone();
        (Instant::now() < until || content.tag.is_some() && listed_tag() == content.tag)
            .then_some(content)
    }

    /// For a read from the start of an object.
    pub fn note_read(&self, key: &str, read: &ObjectBytes, asked: AskedAt) {
        let (state, bytes) = (&mut *self.state.lock(), read.bytes.len());
        if self.is_on
            && bytes as u64 == read.object_bytes
            && bytes <= CONTENT_BYTES_MAX
            && asked.changes == state.changes
        {
            if state.contents.len() >= KEPT_MAX {
                state.contents.clear();
            }
            state.contents.insert(key.into(), (read.clone(), asked.time + VALID_FOR));
        }
    }

    /// A change to `key` may also have made or ended the folders above it.
    pub fn note_change(&self, key: &str, is_removal: bool) {
        let (state, folder) = (&mut *self.state.lock(), split(key).0);
        state.changes += 1;
        state.contents.remove(key);
        state.listings.remove(key);
        let was_there =
            state.listings.remove(folder).is_some_and(|(listing, _)| !listing.0.is_empty());
        if is_removal || !was_there {
            state.listings.retain(|other, _| !folder.starts_with(other.as_str()));
        }
    }

    /// Whoever had the lease before may have changed anything.
    pub fn note_lease(&self) {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        state.changes += 1;
        state.listings.clear();
        state.contents.values_mut().for_each(|(_, until)| *until = now);
    }
}
