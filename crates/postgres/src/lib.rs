//! PostgreSQL's backup formats and wire protocol, for pbackup.
//!
//! The format modules cover PostgreSQL 15 to 19 on 64-bit little-endian
//! machines. They parse and render bytes and never open a file. Input is not
//! trusted: whatever is wrong with it comes back as a [`FormatError`].
//!
//! - What describes a backup: [`manifest`], [`checksum`], [`label`], [`tablespace`].
//! - What describes a cluster: [`control`], [`postmaster`], [`config`], [`roles`].
//! - Its files: [`relation`] names them, [`exclusion`] says which to leave
//!   out, and [`page`] checks what they hold.
//! - Its history: [`wal`] has segments and timelines, [`summary`] says which
//!   blocks changed, and [`incremental`] stores just those.
//! - Its numbers: [`Lsn`], [`Timeline`], [`BlockNumber`], [`Oid`], [`Major`], [`SystemIdentifier`].
//!
//! [`connection`] alone does I/O: it talks to a server, with the settings that libpq would use.

pub mod checksum;
pub mod config;
pub mod connection;
pub mod control;
pub mod exclusion;
pub mod incremental;
pub mod label;
pub mod manifest;
pub mod page;
pub mod postmaster;
pub mod relation;
pub mod roles;
pub mod summary;
pub mod tablespace;
pub mod wal;

mod compat;
mod databases;
mod decode;
mod error;
#[cfg(test)]
mod testing;
mod tuple;
mod types;
mod version;

/// For pbackup's other crates. It is not a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::config::lines::{assignment, include, listed_files};
    pub use crate::connection::stream::{StreamMessage, status_update};
    pub use crate::control::raw::{has_full_page_writes, has_minimal_wal, is_big_endian};
    pub use crate::databases::{DatabaseRow, database_file_number, database_of, database_rows};
    pub use crate::label::relabel;
    pub use crate::postmaster::given_setting;
    pub use crate::tuple::{
        PostingList, TupleKind, TupleShape, is_short_varlena, short_varlena_bytes, varlena_bytes,
    };
    pub use crate::version::Version;
    pub use crate::wal::anatomy::{BlockHeader, ImageHeader, InnerHeader};
    pub use crate::wal::catalog::{
        ClassRow, FIRST_USER_OID, FileKey, PG_INHERITS, ParentLink, RelationKey, RelationKind,
    };
    pub use crate::wal::change::{ChangeDecoder, DataChange};
    pub use crate::wal::ending::TransactionEnd;
    pub use crate::wal::event::{WalEvent, Xid, end_of_recovery, origin, previous, timestamp};
    pub use crate::wal::hazards::{BrokenCopy, Hazards};
    pub use crate::wal::name::timeline_of;
    pub use crate::wal::page::PageHeader;
    pub use crate::wal::page::first_timeline;
    pub use crate::wal::reader::SegmentPages;

    pub mod session {
        pub use crate::connection::backup::*;
    }
}

pub use error::FormatError;
pub use types::{BlockNumber, Lsn, Major, Oid, SystemIdentifier, Timeline};

/// The size of a relation block in every standard build of PostgreSQL.
pub const BLOCK_BYTES: usize = 8192;
