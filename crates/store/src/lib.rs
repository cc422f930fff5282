//! pbackup's stored formats.
//!
//! Every backup is logically a tree of [`Entry`] values with a `backup_manifest`. A [`Format`] is
//! only a container for that tree.
//!
//! - Writing: [`Outputs`] are checked and claimed, and a [`sink::Sink`] takes the tree in pieces.
//!   Every new output ends in the one order of `commit`: all else is durable before the [`Record`].
//! - Reading: an [`Opener`] turns a directory in any format, ours or pg_basebackup's, into a
//!   [`Backup`]. Every byte that it hands out is checked, or counted as unverified.
//! - Combining: a [`Chain`] of backups gives the tree that they stand for, as [`Restorable`]
//!   entries. It knows blocks and nothing of containers.
//! - Formats: each has a folder in `format` with its writer and its reader.
//! - Keeping: a [`repository::Repository`] holds the backups and the archived WAL of one source.

mod backup;
mod catalog;
mod chain;
mod commit;
mod compat;
mod digest;
mod dropouts;
mod encryption;
mod entry;
mod envelope;
mod error;
mod fingerprint;
mod format;
mod hashes;
mod id;
#[doc(hidden)]
pub mod internal;
mod layout;
mod margin;
mod outputs;
mod parity;
mod path;
mod record;
mod repair;
pub mod repository;
mod room;
pub mod sink;
mod stream;
mod tar_header;
mod writing;

pub use backup::{Access, Backup, Cluster, Defect, Item, Opener, Overview, StoredFile};
pub use catalog::{Cataloged, FrameNumber, StoredPiece};
pub use chain::{Ancestry, Chain, ChainFile, Restorable};
pub use encryption::{Keys, Recipient};
pub use entry::{Area, Attributes, Entry, FileInfo, Kind, Permissions};
pub use error::{ChainError, Error, Result};
pub use hashes::{BlockHash, HashPacker, HashRange};
pub use id::BackupId;
pub use layout::{Format, MANIFEST, META_DIRECTORY, RECORD, SAVED_CONFIG};
pub use outputs::{Outputs, holds_backups};
pub use path::Place;
pub use record::{
    ChangeMethod, ClusterFacts, Destination, Origin, Parent, Record, SourceKind, SummaryProof,
};
pub use writing::Extent;

/// The most bytes of a file that are read, checksummed and compressed as a unit.
pub const PIECE_BYTES: usize = 4 << 20;
// Pages are checked and hashed piece by piece, so none may straddle two.
const _: () = assert!(PIECE_BYTES.is_multiple_of(postgres::BLOCK_BYTES));
