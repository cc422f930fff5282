//! A back end with its retries: all requests to one location go through here.

use std::io;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::backend::{Attempted, Backend, FolderEntry, ListingPage, VersionedKey};
use super::renewals::Renewals;
use super::retry::Retries;
use super::runtime::runtime;
use crate::{Stopped, limits};

/// Of requests that move no data.
const REQUESTS_AT_ONCE: usize = 64;

pub struct StoreLink {
    pub backend: Box<dyn Backend>,
    pub retries: Retries,
    pub renewals: Renewals,
}

impl StoreLink {
    pub fn new(backend: Box<dyn Backend>, retries: Retries) -> Self {
        Self { backend, retries, renewals: Renewals::default() }
    }

    /// Waits for a request.
    pub fn ask<T, F: Future<Output = Attempted<T>>>(
        &self,
        request: impl Fn() -> F,
    ) -> io::Result<T> {
        runtime().block_on(self.retries.run(request))
    }

    /// A request that changes `key`, and sends `bytes`. No attempt is made unless our leases above that hold.
    pub async fn change<T, F: Future<Output = Attempted<T>>>(
        &self,
        key: &str,
        bytes: u64,
        request: impl Fn() -> F,
    ) -> io::Result<T> {
        let guarded = || async {
            self.renewals.require(key, SystemTime::now())?;
            request().await
        };
        self.retries.upload(bytes, guarded).await
    }

    /// Waits for `work` on each of `items`, many at once. The results are in order.
    pub fn for_each<I, T, F: Future<Output = io::Result<T>>>(
        &self,
        items: impl IntoIterator<Item = I>,
        work: impl FnMut(I) -> F,
    ) -> io::Result<Vec<T>> {
        let numbered = stream::iter(items.into_iter().map(work).enumerate())
            .map(|(at, work)| async move { work.await.map(|value| (at, value)) });
        let mut results: Vec<_> =
            runtime().block_on(numbered.buffer_unordered(at_once()).try_collect())?;
        results.sort_unstable_by_key(|(at, _)| *at);
        Ok(results.into_iter().map(|(_, value)| value).collect())
    }

    /// Has `request` remove `targets`, as many at a time as the store takes.
    pub async fn remove<'a, F: Future<Output = io::Result<()>>>(
        &self,
        targets: &'a [VersionedKey],
        request: impl Fn(&'a [VersionedKey]) -> F,
    ) -> io::Result<()> {
        let in_batches = |size| {
            let requests = Vec::from_iter(targets.chunks(size).map(&request));
            stream::iter(requests).buffer_unordered(at_once()).try_collect::<()>()
        };
        match in_batches(self.backend.traits().removals_max).await {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => in_batches(1).await,
            result => result,
        }
    }

    /// Waits for data that is on its way, unless the command stops.
    pub fn wait<T>(&self, transfer: impl Future<Output = T>) -> io::Result<T> {
        let stopped = async {
            while self.retries.stop.check().is_ok() {
                sleep(Duration::from_millis(100)).await;
            }
        };
        runtime().block_on(async {
            tokio::select! {
                biased;
                result = transfer => Ok(result),
                () = stopped => Err(io::Error::other(Stopped)),
            }
        })
    }

    /// The entries of all pages. Each page is a request of its own.
    pub async fn all_pages<T, C: Clone + PartialEq, F>(
        &self,
        page: impl Fn(Option<C>) -> F,
    ) -> io::Result<Vec<T>>
    where
        F: Future<Output = Attempted<ListingPage<T, C>>>,
    {
        let (mut all, mut from) = (Vec::new(), None);
        loop {
            let ListingPage { entries, next } = self.retries.run(|| page(from.clone())).await?;
            all.extend(entries);
            match next {
                None => return Ok(all),
                next if next == from => {
                    return Err(io::Error::other("the store gives the same page again and again"));
                }
                next => from = next,
            }
        }
    }

    /// All that lies directly in the folder `key`, leases too.
    pub async fn entries(&self, key: &str) -> io::Result<Vec<FolderEntry>> {
        self.all_pages(|from| self.backend.list(key, from)).await
    }
}

fn at_once() -> usize {
    limits::fit_descriptors(REQUESTS_AT_ONCE, 1)
}
