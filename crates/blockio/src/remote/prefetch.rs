//! Ranges of objects that are fetched ahead of need.
//!
//! They start in the order in which they were asked for, while there is room. None that a reader
//! is still coming to is dropped for a later one, so each byte is fetched once.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::backend::ObjectBytes;
use super::link::StoreLink;
use super::pace::TransferPace;
use super::runtime::runtime;
use crate::limits;

const FIRST_TRANSFERS: usize = 16;
/// For what is fetched and not yet read. A link that allows more transfers gets more.
const ROOM_BYTES_MIN: u64 = 64 << 20;
const ROOM_BYTES_PER_TRANSFER: u64 = 4 << 20;
const WISHES_MAX: usize = 4096;
/// Of what readers have just taken. A frame is often asked for only after its neighbour was taken.
const TAKEN_BYTES_MAX: u64 = 32 << 20;
const TAKEN_MAX: usize = 256;
/// What readers have passed over this long ago will not be read.
const PASSED_OVER_FOR: Duration = Duration::from_secs(5);

/// A range that whoever comes first fetches.
pub struct Fetch {
    key: String,
    pub range: Range<u64>,
    /// What no neighbour brings.
    own: Arc<FetchedPortion>,
    /// Encrypted frames that follow each other share a chunk.
    borrowed: Vec<Arc<FetchedPortion>>,
}

/// What one request brings.
struct FetchedPortion {
    range: Range<u64>,
    result: OnceCell<ObjectBytes>,
}

impl Fetch {
    pub fn new(key: &str, range: Range<u64>) -> Arc<Self> {
        Self::beside(key, range, [])
    }

    fn beside<'a>(
        key: &str,
        range: Range<u64>,
        others: impl IntoIterator<Item = &'a Arc<Self>>,
    ) -> Arc<Self> {
        let (mut own, mut borrowed) = (range.clone(), Vec::new());
        for other in others.into_iter().filter(|other| other.key == key).map(|other| &other.own) {
            match (other.range.contains(&own.start), other.range.contains(&(own.end - 1))) {
                (true, false) => own.start = other.range.end,
                (false, true) => own.end = other.range.start,
                (true, true) => {
                    return Arc::new(Self {
                        key: key.into(),
                        range,
                        own: Arc::clone(other),
                        borrowed,
                    });
                }
                (false, false) => continue,
            }
            borrowed.push(Arc::clone(other));
        }
        let own = Arc::new(FetchedPortion { range: own, result: OnceCell::new() });
        Arc::new(Self { key: key.into(), range, own, borrowed })
    }

    pub fn covers(&self, key: &str, range: &Range<u64>) -> bool {
        self.range.start <= range.start && range.end <= self.range.end && self.key == key
    }

    fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Some of the bytes from `offset` on, unless the object ends there.
    pub async fn at(&self, link: &StoreLink, offset: u64) -> io::Result<ObjectBytes> {
        let portion =
            self.borrowed.iter().find(|it| it.range.contains(&offset)).unwrap_or(&self.own);
        let read = || link.retries.run(|| link.backend.read(&self.key, portion.range.clone()));
        let all = portion.result.get_or_try_init(read).await?;
        let skipped = ((offset - portion.range.start) as usize).min(all.bytes.len());
        Ok(ObjectBytes {
            bytes: all.bytes.slice(skipped..),
            object_bytes: all.object_bytes,
            tag: None,
        })
    }

    /// Returns how many bytes have come. After a failure, the reader tries for itself.
    pub async fn ahead(&self, link: &StoreLink) -> u64 {
        self.at(link, self.own.range.start).await.map_or(0, |it| it.bytes.len() as u64)
    }
}

pub struct Prefetcher {
    link: Arc<StoreLink>,
    state: Mutex<PrefetchQueue>,
}

struct PrefetchQueue {
    /// Each with the moment at which a reader first took a later one.
    started: VecDeque<(Arc<Fetch>, Option<Instant>)>,
    wished: VecDeque<Arc<Fetch>>,
    taken: VecDeque<Arc<Fetch>>,
    pace: TransferPace,
}

impl PrefetchQueue {
    fn pending(&self) -> impl Iterator<Item = &Arc<Fetch>> {
        self.wished.iter().rev().chain(self.started.iter().rev().map(|it| &it.0))
    }

    fn note_taken(&mut self, fetch: &Arc<Fetch>) {
        self.taken.push_front(Arc::clone(fetch));
        let mut room = TAKEN_BYTES_MAX.min(limits::memory_budget() / 16);
        let fitting =
            self.taken.iter().take(TAKEN_MAX).take_while(|it| {
                room.checked_sub(it.bytes()).inspect(|left| room = *left).is_some()
            });
        self.taken.truncate(fitting.count());
    }
}

impl Prefetcher {
    pub fn new(link: &Arc<StoreLink>) -> Arc<Self> {
        let (started, wished, taken) = Default::default();
        let state =
            PrefetchQueue { started, wished, taken, pace: TransferPace::new(FIRST_TRANSFERS) };
        Arc::new(Self { link: Arc::clone(link), state: Mutex::new(state) })
    }

    pub fn ask(self: &Arc<Self>, key: &str, range: Range<u64>) {
        let state = &mut *self.state.lock();
        if range.is_empty() || state.pending().any(|fetch| fetch.range == range && fetch.key == key)
        {
            return;
        }
        let fetch = Fetch::beside(key, range, state.pending().chain(&state.taken));
        if state.wished.len() == WISHES_MAX {
            state.wished.pop_front();
        }
        state.wished.push_back(fetch);
        self.start_more(state);
    }

    /// Hands over what was asked for and covers `range`.
    pub fn take(self: &Arc<Self>, key: &str, range: &Range<u64>) -> Option<Arc<Fetch>> {
        let state = &mut *self.state.lock();
        // A larger one is another reader's.
        let all = state.started.iter().map(|it| &it.0).chain(&state.wished).enumerate();
        let (at, _) =
            all.filter(|(_, it)| it.covers(key, range)).min_by_key(|(_, it)| it.bytes())?;
        let (passed, fetch) = match at.checked_sub(state.started.len()) {
            None => (at, state.started.remove(at)?.0),
            Some(at) => (state.started.len(), state.wished.remove(at)?),
        };
        for (_, since) in state.started.iter_mut().take(passed) {
            since.get_or_insert_with(Instant::now);
        }
        state.note_taken(&fetch);
        self.start_more(state);
        Some(fetch)
    }

    /// For a reader that is ahead of what was asked for.
    pub fn unasked(&self, key: &str, range: Range<u64>) -> Arc<Fetch> {
        let state = &mut *self.state.lock();
        let fetch = Fetch::beside(key, range, state.pending().chain(&state.taken));
        // Nothing else of a small file is asked for, and another host may replace it.
        if fetch.range.start > 0 {
            state.note_taken(&fetch);
        }
        fetch
    }

    /// For an object that has been replaced.
    pub fn forget(&self, key: &str) {
        let mut state = self.state.lock();
        state.started.retain(|(fetch, _)| fetch.key != key);
        state.wished.retain(|fetch| fetch.key != key);
        state.taken.retain(|fetch| fetch.key != key);
    }

    fn start_more(self: &Arc<Self>, state: &mut PrefetchQueue) {
        let room = ROOM_BYTES_MIN.max(state.pace.allowed() as u64 * ROOM_BYTES_PER_TRANSFER);
        let room = room.min(limits::memory_budget() / 4);
        while let Some(next) = state.wished.front().cloned() {
            let fits = |state: &PrefetchQueue| {
                state.started.iter().map(|it| it.0.bytes()).sum::<u64>() + next.bytes() <= room
            };
            if !fits(state) {
                state
                    .started
                    .retain(|it| it.1.is_none_or(|since| since.elapsed() < PASSED_OVER_FOR));
            }
            if !fits(state) || !state.pace.try_begin(Instant::now()) {
                return;
            }
            state.wished.pop_front();
            state.started.push_back((Arc::clone(&next), None));
            let own = Arc::clone(self);
            runtime().spawn(async move {
                let bytes = next.ahead(&own.link).await;
                let state = &mut *own.state.lock();
                state.pace.end(bytes, Instant::now());
                if own.link.retries.stop.check().is_ok() {
                    own.start_more(state);
                }
            });
        }
    }
}
