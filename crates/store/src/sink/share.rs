//! Filling a file without writing it: shared blocks, copies in the kernel, and hard links.

use std::ops::Range;
use std::path::{Path, PathBuf};

use blockio::copy::{self, Attempt, Span};
use blockio::{ALIGNMENT, Disk, File, Mode};
use parking_lot::Mutex;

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

    /// Says whether `span` is now in `target`.
    pub fn fill(&self, span: Span<'_>, target: &File) -> Result<bool> {
        if copy::try_clone(span, target)? == Attempt::Done {
            self.traffic.lock().shared_bytes += span.bytes;
            return Ok(true);
        }
        // The target is open for direct I/O, which takes no ragged end.
        let is_copied = self.copies_in_kernel
            && span.bytes.is_multiple_of(UNIT_BYTES)
            && copy::try_copy_range(span, target)? == Attempt::Done;
        if is_copied {
            self.traffic.lock().kernel_bytes += span.bytes;
        }
        Ok(is_copied)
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

/// The parts of `whole` outside `filled`, whose ranges do not overlap.
pub fn gaps(whole: Range<u64>, filled: &mut [Range<u64>]) -> Vec<Range<u64>> {
    filled.sort_unstable_by_key(|range| range.start);
    let starts = [whole.start].into_iter().chain(filled.iter().map(|range| range.end));
    let ends = filled.iter().map(|range| range.start).chain([whole.end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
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
