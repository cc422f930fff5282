//! Reading without changing what the page cache holds.
//!
//! Before a range is read, or read ahead, we note which of its pages are not in the cache. Those,
//! and only those, are dropped once they have been read. Direct I/O would give up reading ahead,
//! and read again from the disk what the database has in memory.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;

use nix::fcntl::PosixFadviseAdvice::{POSIX_FADV_NOREUSE, POSIX_FADV_RANDOM};
use parking_lot::Mutex;
use rangemap::RangeSet;

use crate::File;
use crate::sys::Mapping;

/// For each file, what was read ahead and not yet read. Another descriptor may do the reading.
#[derive(Default)]
pub struct Borrowed(Mutex<HashMap<PathBuf, RangeSet<u64>>>);

/// What one open file needs for that.
#[derive(Default)]
pub struct Residency(OnceLock<Option<Mapping>>);

impl Residency {
    /// The whole pages of `range` that are not in the cache. None, if that cannot be known.
    fn absent(&self, file: &File, range: Range<u64>) -> RangeSet<u64> {
        let mapping = self.0.get_or_init(|| {
            let file = file.raw().ok()?;
            // The kernel's own reading ahead would bring in pages that we have not noted.
            for advice in [POSIX_FADV_RANDOM, POSIX_FADV_NOREUSE] {
                let _ = nix::fcntl::posix_fadvise(file, 0, 0, advice);
            }
            Mapping::of(file)
        });
        mapping.iter().flat_map(|mapping| mapping.absent(range.clone())).collect()
    }
}

impl Borrowed {
    /// Notes the parts of `range` that reading ahead will bring in, and returns them.
    pub fn borrow(&self, file: &File, residency: &Residency, range: Range<u64>) -> RangeSet<u64> {
        let absent = residency.absent(file, range);
        if !absent.is_empty() {
            self.0.lock().entry(file.path().to_owned()).or_default().extend(absent.clone());
        }
        absent
    }

    /// The parts of `range` to drop once it has been read. Call it before reading.
    pub fn due(&self, file: &File, residency: &Residency, range: Range<u64>) -> RangeSet<u64> {
        let mut due = residency.absent(file, range.clone());
        let mut files = self.0.lock();
        if let Some(borrowed) = files.get_mut(file.path()).filter(|_| !range.is_empty()) {
            let pages = Mapping::whole_pages(range);
            let parts = borrowed.overlapping(&pages);
            due.extend(parts.map(|part| part.start.max(pages.start)..part.end.min(pages.end)));
            borrowed.remove(pages);
            if borrowed.is_empty() {
                files.remove(file.path());
            }
        }
        due
    }
}
