//! For pbackup's other crates. It is not a stable interface.

use std::path::{Path, PathBuf};

use blockio::{Crc, Disk};
use postgres::wal::FileName;

pub use crate::backup::wal::{parse_wal, unchecked_wal_bytes};
pub use crate::backup::{not_requiring_wal, stream_file};
pub use crate::chain::CHAIN_LENGTH_MAX;
pub use crate::chain::ancestors::ancestry;
pub use crate::error::first_whole;
pub use crate::layout::NAMES;
pub use crate::outputs::{create_durably, resolve};
pub use crate::record::{Link, Provenance, ServerStatus, WholeSegment};
pub use crate::repository::archive::{
    copies, current_wal, histories, remove_wal, tidy_wal, unknown_wal, unusable_wal,
};
use crate::repository::binding::IncomingWrite;
pub use crate::repository::binding::{close_to_plain_backups, require_fit};
pub use crate::repository::given_up::GivenUp;
pub use crate::repository::last_commit::Commit;
pub use crate::repository::locking::{LockConflict, try_lock};
pub use crate::repository::mend::{is_encrypted_to, mend_wal};
pub use crate::repository::origin::server_beside;
pub use crate::repository::presence::{has_whole_catalog, hidden_record, lost_volumes};
pub use crate::repository::push::StagedWal;
pub use crate::repository::recovery::{RecoveringServer, RecoveryNote};
pub use crate::repository::stored_wal::{SMALL_SEGMENT_BYTES_MAX, stream_stored, stream_wal};
pub use crate::repository::unusable::{UnusableWal, WhyUnusable};
use crate::repository::{Archive, Packing, Pushed, Repository, Source, StoredWal};
pub use crate::stream::{crc_of, hash_of};
use crate::{Item, Outputs, Result};

/// The checksum of a file, which the catalog tells without a key.
pub fn crc(item: &Item) -> Option<Crc> {
    item.expected_crc()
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

/// Does all the work of a push that no other command can see.
pub fn stage_wal<'a>(
    archive: Archive<'a>,
    path: &Path,
    name: &FileName,
    packing: Packing<'_>,
) -> Result<StagedWal<'a>> {
    archive.stage(path, name, packing)
}

/// Publishes each file after the one before it. Fails only for the first, and may leave out later ones.
pub fn publish_wal<'a>(archive: Archive<'a>, files: Vec<StagedWal<'a>>) -> Result<Vec<Pushed>> {
    archive.publish_in_order(files)
}

/// Binds and marks the repository, and runs `commit`. If that fails, the new marks go again.
/// The first `wal-push` waits for it, so it should be brief. Without `is_encrypted`, that mark stays as it is.
pub fn adopt<T, E: From<crate::Error>>(
    repository: &Repository,
    source: &Source,
    is_encrypted: Option<bool>,
    commit: impl FnOnce() -> std::result::Result<T, E>,
) -> std::result::Result<T, E> {
    repository.adopt(IncomingWrite { source: Some(source), is_encrypted }, |_| commit())
}

/// Tries a write on each member, and gives the errors.
pub fn write_failures(repository: &Repository) -> Vec<crate::Error> {
    repository.write_failures().into_iter().map(Into::into).collect()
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

/// The commit record in a destination of a striped backup.
pub fn striped_record(disk: &Disk, directory: &Path) -> crate::Result<crate::Record> {
    crate::record::read_checksummed(disk, &directory.join(crate::RECORD))
}
