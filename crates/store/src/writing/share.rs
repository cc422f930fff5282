//! Filling a file without writing it: shared blocks, copies in the kernel, and hard links.

use std::ops::Range;
use std::path::{Path, PathBuf};

use blockio::copy::{self, Attempt, Span};
use blockio::{ALIGNMENT, Disk, File, Mode};
use parking_lot::Mutex;
use rangemap::RangeMap;

use crate::{Extent, Result};

const UNIT_BYTES: u64 = ALIGNMENT as u64;

/// The bytes of an output that went another way than through our own writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// In blocks that the output shares with an input.
    pub shared_bytes: u64,
    /// Copied by `copy_file_range`.
    pub kernel_bytes: u64,
    /// In files that are hard links.
    pub linked_bytes: u64,
    /// That a delta restore found in place.
    pub unchanged_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Shared,
    Kernel,
}

/// The parts of a piece that the filesystem has given their final content.
#[derive(Default)]
pub struct Filled(RangeMap<u64, Way>);

impl Filled {
    /// Notes that what `span` covers has to be other than it is so far.
    pub fn forget(&mut self, span: Span<'_>) {
        // Gaps are written with direct I/O, so they stay aligned.
        let end = (span.target_offset + span.bytes).next_multiple_of(UNIT_BYTES);
        self.0.remove(span.target_offset / UNIT_BYTES * UNIT_BYTES..end);
    }

    pub fn add(&mut self, span: Span<'_>, way: Way) {
        self.0.insert(span.target_offset..span.target_offset + span.bytes, way);
    }

    pub fn gaps(&self, whole: Range<u64>) -> Vec<Range<u64>> {
        self.0.gaps(&whole).collect()
    }
}

pub struct Sharer {
    copies_in_kernel: bool,
    traffic: Mutex<Traffic>,
}

impl Sharer {
    pub fn new(copies_in_kernel: bool) -> Self {
        Self { copies_in_kernel, traffic: Mutex::default() }
    }

    pub fn traffic(&self) -> Traffic {
        *self.traffic.lock()
    }

    /// Says which way `span` went into `target`, if it did.
    pub fn fill(&self, span: Span<'_>, target: &File) -> Result<Option<Way>> {
        if copy::try_clone(span, target)? == Attempt::Done {
            return Ok(Some(Way::Shared));
        }
        // The target is open for direct I/O, which takes no ragged end.
        let is_copied = self.copies_in_kernel
            && span.bytes.is_multiple_of(UNIT_BYTES)
            && copy::try_copy_range(span, target)? == Attempt::Done;
        Ok(is_copied.then_some(Way::Kernel))
    }

    /// Counts a finished piece.
    pub fn count(&self, filled: Filled) {
        let mut traffic = self.traffic.lock();
        for (range, way) in filled.0.iter() {
            match way {
                Way::Shared => traffic.shared_bytes += range.end - range.start,
                Way::Kernel => traffic.kernel_bytes += range.end - range.start,
            }
        }
    }

    pub fn link(&self, disk: &Disk, original: &Path, path: &Path, bytes: u64) -> Result<()> {
        disk.hard_link(original, path)?;
        self.traffic.lock().linked_bytes += bytes;
        Ok(())
    }
}

/// What a filesystem can share of `extent`: whole blocks, and a last one that ends both files.
pub fn aligned_part(extent: Extent<'_>, target_bytes: u64) -> Option<Span<'_>> {
    let Extent { span, ends_source } = extent;
    let ends_both = ends_source && span.target_offset + span.bytes == target_bytes;
    let bytes = if ends_both { span.bytes } else { span.bytes / UNIT_BYTES * UNIT_BYTES };
    let is_aligned = (span.source_offset | span.target_offset).is_multiple_of(UNIT_BYTES);
    (is_aligned && bytes > 0 && target_bytes >= UNIT_BYTES).then_some(Span { bytes, ..span })
}

pub fn probe_clone(disk: &Disk, directory: &Path, source: &Extent<'_>) -> Result<Attempt> {
    let target = disk.create(&probe_path(directory), Mode(0o600))?;
    // The largest block of any filesystem that shares is 64 KiB; a whole file always fits.
    let size = source.span.source.metadata()?.len();
    let span =
        Span { source_offset: 0, target_offset: 0, bytes: size.clamp(1, 1 << 20), ..source.span };
    let attempt = copy::try_clone(span, &target)?;
    disk.remove_file(target.path())?;
    Ok(attempt)
}

pub fn probe_link(disk: &Disk, directory: &Path, original: &Path) -> Result<()> {
    let path = probe_path(directory);
    disk.hard_link(original, &path)?;
    Ok(disk.remove_file(&path)?)
}

fn probe_path(directory: &Path) -> PathBuf {
    directory.join(format!("pbackup-{:08x}.probe", fastrand::u32(..)))
}
