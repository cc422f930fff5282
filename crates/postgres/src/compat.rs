//! The names that release 1 had. The module of each shows it at its old path.

/// The old name of [`ManifestFile`](crate::manifest::ManifestFile).
#[deprecated = "use `ManifestFile`"]
pub type File = crate::manifest::ManifestFile;

/// The old name of [`WalRecord`](crate::wal::WalRecord).
#[deprecated = "use `WalRecord`"]
pub type Record<'a> = crate::wal::WalRecord<'a>;

/// The old name of [`ReplicationEvent`](crate::connection::ReplicationEvent).
#[deprecated = "use `ReplicationEvent`"]
pub type Event = crate::connection::ReplicationEvent;
