//! The logical tree that every format holds.

use std::path::{Path, PathBuf};

use blockio::{Metadata, Mode};
use postgres::tablespace::{self, Tablespace};
use serde::{Deserialize, Serialize};

/// One directory, link or file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Which tree it belongs to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub area: Area,
    /// Relative to the top of its tree. Empty for the top of an ordinary directory itself.
    #[serde(with = "crate::path")]
    pub path: PathBuf,
    /// What it is.
    pub kind: Kind,
    /// As in the source.
    pub attributes: Attributes,
}

/// A backup holds two trees, so that no name of ours is reserved in the user's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Area {
    /// What was backed up.
    #[default]
    Data,
    /// Files of pbackup's own: block hashes and saved configuration. It has no directory entries.
    Meta,
}

/// What an [`Entry`] is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A directory.
    Directory,
    /// `pg_tblspc/<oid>`, which linked to this location. The tree goes on below it.
    Tablespace(#[serde(with = "crate::path")] PathBuf),
    /// A symbolic link with this target, in an ordinary directory.
    Symlink(#[serde(with = "crate::path")] PathBuf),
    /// A regular file.
    File(FileInfo),
}

/// The shape of a regular file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileInfo {
    /// The number of bytes that the backup holds.
    pub size: u64,
    /// The source had holes, so the restored file gets them wherever it is zero.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sparse: bool,
    /// Present if the file holds only changed blocks: the length of the file that it stands for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restored_size: Option<u64>,
}

/// Mode, owner and modification time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    /// Permission bits.
    pub mode: Mode,
    /// Numeric owner.
    pub user: u32,
    /// Numeric group.
    pub group: u32,
    /// Seconds since 1970.
    pub modified: i64,
    /// The fraction of that second.
    pub nanoseconds: u32,
}

impl From<&Metadata> for Attributes {
    fn from(metadata: &Metadata) -> Self {
        Self {
            mode: Mode(metadata.mode() & 0o7777),
            user: metadata.uid(),
            group: metadata.gid(),
            modified: metadata.mtime(),
            nanoseconds: metadata.mtime_nsec() as u32,
        }
    }
}

impl Entry {
    /// An entry of the data tree.
    pub fn new(path: impl Into<PathBuf>, kind: Kind, attributes: Attributes) -> Self {
        Self { area: Area::Data, path: path.into(), kind, attributes }
    }

    /// The shape, if this is a file.
    pub fn file(&self) -> Option<FileInfo> {
        match self.kind {
            Kind::File(info) => Some(info),
            _ => None,
        }
    }

    /// The tablespace, if this is the link to one.
    pub fn tablespace(&self) -> Option<Tablespace> {
        let Kind::Tablespace(location) = &self.kind else { return None };
        Some(Tablespace { oid: tablespace::split_path(&self.path)?.0, location: location.clone() })
    }

    /// The number of bytes that the backup holds for it.
    pub fn size(&self) -> u64 {
        self.file().map_or(0, |info| info.size)
    }

    /// The order of a catalog: each directory comes before what it holds.
    pub fn key(&self) -> (Area, &Path) {
        (self.area, &self.path)
    }

    /// Whether it lies in `pg_wal`, if the tree is a cluster's.
    pub fn is_in_wal(&self) -> bool {
        self.area == Area::Data && self.path.starts_with("pg_wal")
    }
}

impl Kind {
    /// A whole file without holes.
    pub fn file(size: u64) -> Self {
        Self::File(FileInfo { size, ..FileInfo::default() })
    }
}

/// Who may read a backup: its owner, or also the group where the source cluster allows that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Permissions {
    /// 0700 and 0600.
    Owner,
    /// 0750 and 0640.
    Group,
}

impl Permissions {
    /// Follows the mode of a data directory, as PostgreSQL does.
    pub fn of_cluster(data_directory: Mode) -> Self {
        if data_directory.0 & 0o050 == 0o050 { Self::Group } else { Self::Owner }
    }

    /// The mode of a directory.
    pub fn directory(self) -> Mode {
        Mode(if self == Self::Group { 0o750 } else { 0o700 })
    }

    /// The mode for a file of a cluster. A TLS key must stay private, and a script must still run.
    pub(crate) fn file_like(self, source: Attributes) -> Mode {
        Mode(source.mode.0 & self.directory().0 | 0o600)
    }

    /// The mode of a file.
    pub fn file(self) -> Mode {
        Mode(if self == Self::Group { 0o640 } else { 0o600 })
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
