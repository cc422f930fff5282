//! What a command knows of one location, and the calls on a path there that move no data.

mod recollection;

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::errno::Errno;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::backend::{FolderEntry, ListingPage, ObjectBytes, split};
use super::lease::{OwnLeases, RemoteLease, is_lease};
use super::link::StoreLink;
use super::pace::TransferPace;
use super::prefetch::Prefetcher;
use super::promises::Promises;
use super::recent::{FolderListing, RecentAnswers};
use super::runtime::runtime;
use super::settings::RemoteOptions;
use crate::address::RemoteAddress;
use crate::metadata::Space;
use crate::{Metadata, Mode, Sharing};

const FIRST_UPLOADS: usize = 4;
const LISTING_LATE_BY_MAX: Duration = Duration::from_millis(200);

pub struct RemoteSite {
    pub link: Arc<StoreLink>,
    pub prefetcher: Arc<Prefetcher>,
    pub uploads: Mutex<TransferPace>,
    pub upload_ended: Notify,
    pub promises: Promises,
    pub leases: OwnLeases,
    /// Whether the store has Object Lock, once that was asked.
    pub has_locks: OnceLock<bool>,
    /// Prefixes that count as directories, although they may hold nothing.
    made: Mutex<HashSet<String>>,
    pub recent: RecentAnswers,
    is_brief: bool,
}

impl RemoteSite {
    pub fn new(link: StoreLink, options: &RemoteOptions) -> Self {
        let link = Arc::new(link);
        Self {
            prefetcher: Prefetcher::new(&link),
            link,
            uploads: Mutex::new(TransferPace::new(FIRST_UPLOADS)),
            upload_ended: Notify::new(),
            promises: Promises::default(),
            leases: OwnLeases::default(),
            has_locks: OnceLock::new(),
            made: Mutex::default(),
            recent: RecentAnswers::new(options),
            is_brief: options.brief_patience.is_some(),
        }
    }

    /// Call it after each try to write `key`.
    pub fn note_write(&self, key: &str) {
        self.prefetcher.forget(key);
        self.recent.note_change(key, false);
    }

    pub fn note_removal(&self, key: &str) {
        self.recent.note_change(key, true);
    }

    async fn list(&self, folder: &str) -> io::Result<FolderListing> {
        let asked = self.recent.now();
        // What lay above a missing folder may have gone with it, as a mount does.
        let entries = self.link.entries(folder).await.inspect_err(|_| self.note_removal(folder))?;
        Ok(self.recent.note_listing(folder, entries, asked))
    }
}

/// One key of one location.
#[derive(Clone)]
pub struct RemotePlace {
    pub site: Arc<RemoteSite>,
    pub address: RemoteAddress,
}

impl RemotePlace {
    pub fn key(&self) -> &str {
        &self.address.key
    }

    pub fn link(&self) -> &StoreLink {
        &self.site.link
    }

    pub fn at(&self, key: &str) -> Self {
        Self { site: Arc::clone(&self.site), address: self.address.with_key(key) }
    }

    fn has_directories(&self) -> bool {
        self.address.scheme.has_directories()
    }

    /// Its address stands in for the inode number.
    pub fn metadata(&self) -> io::Result<Metadata> {
        let (link, key, mut hasher) = (self.link(), self.key(), DefaultHasher::new());
        self.address.path().hash(&mut hasher);
        let (site, (folder, name)) = (&self.site, split(key));
        let is_prefix = !self.has_directories()
            && (key.is_empty()
                || site.made.lock().contains(key)
                || site.recent.listing(key).is_some_and(|listing| !listing.0.is_empty()));
        let beside = || match site.recent.listing(folder) {
            None if site.recent.is_small(folder) => runtime().block_on(site.list(folder)).map(Some),
            known => Ok(known),
        };
        let listing = if is_prefix || key.is_empty() || key == "~" { None } else { beside()? };
        let found = match listing.as_ref().map(|listing| listing.find(name)) {
            _ if is_prefix => Metadata::of_prefix(),
            Some(None) => return Err(Errno::ENOENT.into()),
            Some(Some(entry)) if !entry.metadata.is_symlink() => entry.metadata,
            _ => match site.recent.directory(key) {
                Some(known) => known,
                None => link
                    .ask(|| link.backend.stat(key))
                    .inspect(|it| site.recent.note_stat(key, *it))?,
            },
        };
        Ok(found.with_identity(hasher.finish()))
    }

    fn listing(&self, folder: &str) -> io::Result<FolderListing> {
        let (recent, (outer, name)) = (&self.site.recent, split(folder));
        let is_missing =
            |outer: FolderListing| !["", "~"].contains(&folder) && outer.find(name).is_none();
        match recent.fresh_listing(folder) {
            Some(listing) => Ok(listing),
            None if !recent.fresh_listing(outer).is_some_and(is_missing) => {
                runtime().block_on(self.site.list(folder))
            }
            None if self.has_directories() => Err(Errno::ENOENT.into()),
            None => Ok(FolderListing(Arc::new([]))),
        }
    }

    /// What lies directly below it, other than leases.
    pub fn entries(&self) -> io::Result<Vec<FolderEntry>> {
        Ok(self.listing(self.key())?.0.iter().filter(|it| !is_lease(&it.name)).cloned().collect())
    }

    /// Whether it is a prefix with nothing below it, not even a lease.
    pub fn is_emptied_prefix(&self) -> io::Result<bool> {
        Ok(!self.has_directories() && self.listing(self.key())?.0.is_empty())
    }

    /// All of it. If it has more than `bytes_max`, it says how many.
    pub fn read(&self, bytes_max: u64) -> io::Result<Result<Vec<u8>, u64>> {
        let excerpt = match self.site.recent.content(self.key()) {
            Some(content) => content,
            None if self.is_mark() && self.site.is_brief && !self.has_directories() => {
                recollection::read(self, bytes_max)?
            }
            None => self.fetch(bytes_max)?,
        };
        Ok(if excerpt.object_bytes > bytes_max {
            Err(excerpt.object_bytes)
        } else {
            Ok(excerpt.bytes.into())
        })
    }

    /// Whether it says what its folder is, as a member's marker and a backup's record do.
    fn is_mark(&self) -> bool {
        self.key().ends_with(".json")
    }

    /// Whoever reads a mark is about to ask what else is in its folder.
    fn fetch(&self, bytes_max: u64) -> io::Result<ObjectBytes> {
        let (site, key, folder) = (&self.site, self.key(), split(self.key()).0);
        let (asked, wants_listing) =
            (site.recent.now(), self.is_mark() && site.recent.wants_listing(folder));
        let (own, folder) = (Arc::clone(site), folder.to_owned());
        let listing = wants_listing.then(|| {
            runtime().spawn(async move {
                let page = own.link.retries.run(|| own.link.backend.list(&folder, None)).await;
                if let Ok(ListingPage { entries, next: None }) = page {
                    own.recent.note_listing(&folder, entries, asked);
                }
            })
        });
        let excerpt = site.link.ask(|| site.link.backend.read(key, 0..bytes_max.max(1)))?;
        // It only saves requests.
        if let Some(listing) = listing {
            let _ = runtime().block_on(async { timeout(LISTING_LATE_BY_MAX, listing).await });
        }
        site.recent.note_read(key, &excerpt, asked);
        Ok(excerpt)
    }

    fn listed(&self) -> io::Result<Option<FolderEntry>> {
        let (folder, name) = split(self.key());
        let listing = self.site.recent.listing(folder).map_or_else(|| self.listing(folder), Ok)?;
        Ok(listing.find(name).cloned())
    }

    /// What is missing above it is made too, and all of that is durable.
    pub fn make_directory(&self, mode: Mode) -> io::Result<()> {
        let (link, key) = (self.link(), self.key());
        let is_new = match self.has_directories() {
            true => link.ask(|| link.backend.make_directory(key, mode))?,
            false => self.site.made.lock().insert(key.into()),
        };
        if is_new && self.has_directories() {
            self.site.recent.note_change(key, false);
        }
        is_new.then_some(()).ok_or(Errno::EEXIST.into())
    }

    /// A lease of ours does not keep it from being empty.
    pub fn remove_directory(&self) -> io::Result<()> {
        let (link, key) = (self.link(), self.key());
        self.site.leases.end_those_in(key);
        self.site.made.lock().remove(key);
        let removed = link.ask(|| link.backend.remove_directory(key));
        self.site.note_removal(key);
        removed
    }

    pub fn sync_directory(&self) -> io::Result<()> {
        self.on_directories(|link| link.ask(|| link.backend.sync_directory(self.key())))
    }

    pub fn set_mode(&self, mode: Mode) -> io::Result<()> {
        self.on_directories(|link| link.ask(|| link.backend.set_mode(self.key(), mode)))
    }

    pub fn space(&self) -> io::Result<Option<Space>> {
        self.on_directories(|link| link.ask(|| link.backend.space(self.key())))
    }

    /// A call that makes no request must not pass for an answer of the store.
    fn on_directories<T: Default>(
        &self,
        call: impl FnOnce(&StoreLink) -> io::Result<T>,
    ) -> io::Result<T> {
        if self.has_directories() { call(self.link()) } else { Ok(T::default()) }
    }

    /// Takes the lock called `name` in this folder, unless another holder is in the way.
    pub fn lease(&self, name: &str, sharing: Sharing) -> io::Result<Option<Arc<RemoteLease>>> {
        let (site, folder) = (&self.site, self.key());
        let taken = site.leases.take(&site.link, &site.recent, folder, name, sharing)?;
        site.made.lock().extend(taken.is_some().then(|| folder.to_owned()));
        Ok(taken)
    }
}
