//! For pbackup's other crates. It is not a stable interface.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use blockio::{Crc, Disk};
use postgres::Timeline;
use postgres::wal::{FileName, SegmentNumber, SegmentSize};

pub use crate::record::{Link, Provenance, WholeSegment};
pub use crate::repository::given_up::GivenUp;
pub use crate::repository::last_commit::Commit;
pub use crate::repository::presence::{has_whole_catalog, lost_volumes};
use crate::repository::{Archive, Packing, Pushed, StoredWal};
use crate::{Item, Outputs, Result};

/// The most backups that a chain may have.
pub const CHAIN_LENGTH_MAX: usize = crate::chain::MEMBERS_MAX;

/// The checksum of a file, which the catalog tells without a key.
pub fn crc(item: &Item) -> Option<Crc> {
    item.expected_crc()
}

/// Every copy of an archived file.
pub fn copies(archive: Archive<'_>, name: &FileName) -> Result<Vec<StoredWal>> {
    archive.copies(name)
}

/// Every archived file with its copies, but for those that a longer one has replaced.
pub fn current_wal(archive: Archive<'_>) -> Result<BTreeMap<FileName, Vec<StoredWal>>> {
    archive.current()
}

/// Archives a file beside the `others` of its name, which the caller then removes.
pub fn push_beside<'a>(
    archive: Archive<'a>,
    others: &'a [StoredWal],
    path: &Path,
    name: &FileName,
    packing: Packing<'_>,
) -> Result<Pushed> {
    archive.ignoring(others).push(path, name, packing)
}

/// The history files, each with its copies.
pub fn histories(archive: Archive<'_>) -> Result<BTreeMap<Timeline, Vec<StoredWal>>> {
    archive.histories()
}

/// Removes copies of archived files. Returns the number of their bytes. A dry run only counts.
pub fn remove_wal(archive: Archive<'_>, files: &[&StoredWal], is_dry: bool) -> Result<u64> {
    archive.remove(files, is_dry)
}

/// Removes what crashes left in the archive, and its empty folders before `first`.
pub fn tidy_wal(archive: Archive<'_>, first: SegmentNumber, size: SegmentSize) -> Result<()> {
    archive.tidy(first, size)
}

/// The absolute path without links that `path` will have once it is created.
pub fn resolve(disk: &Disk, path: &Path) -> Result<PathBuf> {
    crate::outputs::resolve(disk, path)
}

/// Creates a directory and what is missing above it, durably.
pub fn create_durably(disk: &Disk, path: &Path, mode: blockio::Mode) -> Result<()> {
    crate::outputs::create_durably(disk, path, mode)
}

/// Like [`Outputs::check`] for a data directory and its tablespaces, which may lie in each other.
/// With `may_hold_files`, like [`Outputs::check_apart`].
pub fn cluster_outputs(
    disk: &Disk,
    outputs: &[PathBuf],
    inputs: &[PathBuf],
    may_hold_files: bool,
) -> Result<Outputs> {
    let outputs = Outputs::locate(disk, outputs, inputs, |one, other| one == other)?;
    if may_hold_files { Ok(outputs) } else { outputs.require_empty() }
}
