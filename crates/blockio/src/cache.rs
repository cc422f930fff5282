//! Reading without changing what the page cache holds.
//!
//! Before a range is read, or read ahead, we note which of its pages are not in the cache. Those,
//! and only those, are dropped once they have been read. Direct I/O would give up reading ahead,
//! and read again from the disk what the database has in memory.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::fcntl::PosixFadviseAdvice::{POSIX_FADV_NOREUSE, POSIX_FADV_RANDOM};
use nix::unistd::geteuid;
use parking_lot::Mutex;
use rangemap::RangeSet;

use crate::limits;
use crate::sys::MappedRange;

/// For each file, what was read ahead and not yet read. Another descriptor may do the reading.
#[derive(Default)]
pub struct Borrowed(Mutex<HashMap<PathBuf, RangeSet<u64>>>);

/// What one open file needs for that.
#[derive(Default)]
pub struct Residency(OnceLock<View>);

/// An open file, as the cache sees it.
pub struct CachedFile<'a> {
    pub path: &'a Path,
    /// An object has none.
    pub raw: Option<&'a fs::File>,
    pub residency: &'a Residency,
}

/// How we see which pages of a file are cached.
enum View {
    Whole(MappedRange),
    /// Under a limit on address space, which whole files would use up.
    ByRange {
        file_bytes: u64,
    },
    /// The kernel does not tell. The file is then read as any program would read it.
    Hidden,
}

impl View {
    fn of(file: &fs::File) -> Option<Self> {
        let advise = |advice| _ = nix::fcntl::posix_fadvise(file, 0, 0, advice);
        advise(POSIX_FADV_NOREUSE);
        let found = file.metadata().ok()?;
        // No file has this page, but the kernel says so only to a user whom it tells the truth.
        let far = 1 << 42..(1 << 42) + 1;
        let is_told = || {
            MappedRange::of(file, far.clone()).is_some_and(|it| !it.absent(far.clone()).is_empty())
        };
        let view = match *limits::ADDRESS_SPACE {
            None if found.uid() == geteuid().as_raw() || is_told() => {
                Self::Whole(MappedRange::of(file, 0..found.len())?)
            }
            Some(_) if is_told() => Self::ByRange { file_bytes: found.len() },
            _ => return None,
        };
        // The kernel's own reading ahead would bring in pages that we have not noted.
        advise(POSIX_FADV_RANDOM);
        Some(view)
    }
}

impl CachedFile<'_> {
    /// The whole pages of `range` that are not in the cache, if that can be known.
    fn absent(&self, range: Range<u64>) -> Option<RangeSet<u64>> {
        let file = self.raw?;
        let absent = match self.residency.0.get_or_init(|| View::of(file).unwrap_or(View::Hidden)) {
            View::Whole(mapping) => mapping.absent(range),
            View::ByRange { file_bytes } => {
                MappedRange::of(file, range.start..range.end.min(*file_bytes))?.absent(range)
            }
            View::Hidden => return None,
        };
        Some(absent.into_iter().collect())
    }
}

impl Borrowed {
    /// Notes the parts of `range` that reading ahead will bring in, and returns them.
    pub fn borrow(&self, file: CachedFile<'_>, range: Range<u64>) -> RangeSet<u64> {
        let Some(absent) = file.absent(range.clone()) else {
            return Some(range).filter(|range| !range.is_empty()).into_iter().collect();
        };
        if !absent.is_empty() {
            self.0.lock().entry(file.path.to_owned()).or_default().extend(absent.clone());
        }
        absent
    }

    /// The parts of `range` to drop once it has been read. Call it before reading.
    pub fn due(&self, file: CachedFile<'_>, range: Range<u64>) -> RangeSet<u64> {
        let mut due = file.absent(range.clone()).unwrap_or_default();
        let mut files = self.0.lock();
        if let Some(borrowed) = files.get_mut(file.path).filter(|_| !range.is_empty()) {
            let pages = MappedRange::whole_pages(range);
            let parts = borrowed.overlapping(&pages);
            due.extend(parts.map(|part| part.start.max(pages.start)..part.end.min(pages.end)));
            borrowed.remove(pages);
            if borrowed.is_empty() {
                files.remove(file.path);
            }
        }
        due
    }
}
