//! Reading ranges of an object.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::backend::ObjectBytes;
use super::prefetch::Fetch;
use super::runtime::runtime;
use super::site::RemotePlace;
use crate::{Metadata, limits};

/// What a reader gets at once who goes on where it left off, as one of a catalog does.
const WINDOW_BYTES: u64 = 4 << 20;
/// Whoever has read less has read a header, and goes on with one frame.
const HEADER_BYTES_MAX: u64 = 8 << 10;
/// Such a reader gets one more ahead for each that it has read.
const WINDOWS_AHEAD_MAX: usize = 8;

/// An object that is open for reading. Opening makes no request.
pub struct Download {
    pub place: RemotePlace,
    size: OnceLock<u64>,
    course: Mutex<ReadingCourse>,
}

#[derive(Default)]
struct ReadingCourse {
    /// The range that was last read from, and where that read ended.
    last: Option<(Arc<Fetch>, u64)>,
    /// They follow the last one without a gap.
    ahead: VecDeque<Arc<Fetch>>,
    windows_read: usize,
}

impl Download {
    pub fn new(place: RemotePlace) -> Self {
        Self { place, size: OnceLock::new(), course: Mutex::default() }
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        self.size
            .get()
            .map_or_else(|| self.place.metadata(), |size| Ok(Metadata::of_object(*size, 0)))
    }

    pub fn read_ahead(&self, range: Range<u64>) {
        self.place.site.prefetcher.ask(self.place.key(), range);
    }

    /// Reads some bytes, unless the object ends at `offset`.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let range = offset..offset.saturating_add(buffer.len() as u64);
        if range.is_empty() || self.size.get().is_some_and(|size| offset >= *size) {
            return Ok(0);
        }
        let (link, recent, key) = (self.place.link(), &self.place.site.recent, self.place.key());
        let (asked, fetch) = (recent.now(), self.choose(range));
        let ObjectBytes { bytes, object_bytes, .. } = match recent.content(key) {
            Some(all) => ObjectBytes {
                bytes: all.bytes.slice(all.bytes.len().min(offset as usize)..),
                ..all
            },
            None => link.wait(fetch.at(link, offset))?.inspect(|read| {
                if offset == 0 {
                    recent.note_read(key, read, asked);
                }
            })?,
        };
        self.size.get_or_init(|| object_bytes);
        let read = bytes.len().min(buffer.len());
        buffer[..read].copy_from_slice(&bytes[..read]);
        self.course.lock().last = Some((Arc::clone(&fetch), offset + read as u64));
        Ok(read)
    }

    /// Gives a range in which `range` starts.
    fn choose(&self, range: Range<u64>) -> Arc<Fetch> {
        let (key, mut course) = (self.place.key(), self.course.lock());
        let last = course.last.clone();
        if let Some((fetch, _)) = last.as_ref().filter(|(fetch, _)| fetch.covers(key, &range)) {
            return Arc::clone(fetch);
        }
        match (self.place.site.prefetcher.take(key, &range), last) {
            (Some(fetch), _) => fetch,
            (None, Some((fetch, end))) if end == range.start && end < fetch.range.end => fetch,
            (None, Some((_, end))) if end == range.start && end >= HEADER_BYTES_MAX => {
                self.next_window(&mut course, end)
            }
            (None, _) => {
                *course = ReadingCourse::default();
                self.place.site.prefetcher.unasked(key, range)
            }
        }
    }

    fn next_window(&self, course: &mut ReadingCourse, start: u64) -> Arc<Fetch> {
        let window =
            |start: u64| Fetch::new(self.place.key(), start..start.saturating_add(WINDOW_BYTES));
        if course.ahead.front().is_none_or(|next| next.range.start != start) {
            course.ahead = [window(start)].into();
        }
        let wanted = course.windows_read.min(limits::fit(WINDOWS_AHEAD_MAX, 16 * WINDOW_BYTES));
        while let Some(end) = course.ahead.back().map(|it| it.range.end)
            && course.ahead.len() <= wanted
            && self.size.get().is_some_and(|size| end < *size)
        {
            let fetch = Arc::clone(course.ahead.push_back_mut(window(end)));
            let link = Arc::clone(&self.place.site.link);
            runtime().spawn(async move { fetch.ahead(&link).await });
        }
        course.windows_read += 1;
        course.ahead.pop_front().expect("it has one at least")
    }
}
