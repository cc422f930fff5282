//! Reading ranges of an object, some of them ahead of need.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use object_store::ObjectStoreExt;
use parking_lot::Mutex;

use super::Location;
use super::bucket::runtime;
use super::fetch::Fetch;

/// Of all that has been asked for and not yet read. The oldest goes first.
const PREFETCHED_BYTES_MAX: u64 = 96 << 20;
/// What a reader gets at once who goes on where it left off, as one of a catalog does.
const WINDOW_BYTES: u64 = 4 << 20;

/// An object that is open for reading. Opening makes no request.
pub struct Download {
    location: Location,
    size: OnceLock<u64>,
    /// The range that was last read from, and where that read ended.
    last: Mutex<Option<(Arc<Fetch>, u64)>>,
}

impl Download {
    pub fn new(location: Location) -> Self {
        Self { location, size: OnceLock::new(), last: Mutex::default() }
    }

    pub fn size(&self) -> io::Result<u64> {
        let Location { bucket, key } = &self.location;
        match self.size.get() {
            Some(size) => Ok(*size),
            None => bucket
                .ask(|| bucket.store.head(key))
                .map(|found| *self.size.get_or_init(|| found.size)),
        }
    }

    /// Gives nothing if it has more than `bytes_max`, and then says how many it has.
    pub fn read_all(&self, bytes_max: u64) -> io::Result<Result<Vec<u8>, u64>> {
        let Location { bucket, key } = &self.location;
        bucket.ask(|| async {
            let answer = bucket.store.get(key).await?;
            Ok(match answer.meta.size {
                size if size > bytes_max => Err(size),
                _ => Ok(answer.bytes().await?.into()),
            })
        })
    }

    pub fn read_ahead(&self, range: Range<u64>) {
        let (bucket, fetch) = (&self.location.bucket, Fetch::new(&self.location.key, range));
        let mut waiting = bucket.prefetched.lock();
        if fetch.range.is_empty()
            || waiting.iter().any(|other| other.covers(&fetch.key, &fetch.range))
        {
            return;
        }
        waiting.push_back(Arc::clone(&fetch));
        while waiting.iter().map(|fetch| fetch.range.end - fetch.range.start).sum::<u64>()
            > PREFETCHED_BYTES_MAX.min(crate::limits::memory_budget() / 4)
        {
            waiting.pop_front();
        }
        let store = Arc::clone(&bucket.store);
        // After a failure, the reader tries for itself.
        runtime().spawn(async move { fetch.get(&*store).await.is_ok() });
    }

    /// Fills `buffer` unless the object ends first.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let range = offset..offset.saturating_add(buffer.len() as u64);
        if range.is_empty() || self.size.get().is_some_and(|size| offset >= *size) {
            return Ok(0);
        }
        let (bucket, fetch) = (&self.location.bucket, self.choose(&range));
        let (bytes, size) = match bucket.wait(fetch.get(&*bucket.store))? {
            Ok(fetched) => fetched,
            // A store refuses a range that starts at the end.
            Err(error) if error.to_string().contains("416") && offset >= self.size()? => {
                return Ok(0);
            }
            Err(error) => return Err(error),
        };
        self.size.get_or_init(|| *size);
        let bytes = bytes.get((offset - fetch.range.start) as usize..).unwrap_or_default();
        let read = bytes.len().min(buffer.len());
        buffer[..read].copy_from_slice(&bytes[..read]);
        *self.last.lock() = Some((Arc::clone(&fetch), offset + read as u64));
        Ok(read)
    }

    fn choose(&self, range: &Range<u64>) -> Arc<Fetch> {
        let (Location { bucket, key }, last) = (&self.location, self.last.lock().clone());
        let mut waiting = bucket.prefetched.lock();
        let prefetched = waiting.iter().position(|fetch| fetch.covers(key, range));
        match (prefetched.and_then(|at| waiting.remove(at)), last) {
            (Some(fetch), _) => fetch,
            (_, Some((fetch, _))) if fetch.covers(key, range) => fetch,
            (_, Some((_, end))) if end == range.start => {
                Fetch::new(key, end..range.end.max(end + WINDOW_BYTES))
            }
            _ => Fetch::new(key, range.clone()),
        }
    }
}
