//! What a repository takes: the backups of one source, and perhaps only encrypted ones.

use std::fmt;
use std::path::Path;

use blockio::if_exists;
use postgres::SystemIdentifier;
use postgres::wal::SegmentSize;
use serde::{Deserialize, Serialize};

use super::{Repository, RepositoryError};
use crate::record::{FORMAT_VERSION, Sealed, read_sealed, seal};
use crate::{Place, Result};

/// Apart from the marker, since any command may be the first to write it.
const BINDING: &str = "pbackup-source.json";

/// There from the first encrypted write on.
const ENCRYPTED: &str = "pbackup-encrypted";

/// The one thing that a repository holds backups of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// A cluster, with its standbys and its restores.
    Cluster {
        /// What they have in common.
        system_identifier: SystemIdentifier,
        /// Without it, the names of segments do not say which follows which.
        wal_segment_size: SegmentSize,
    },
    /// An ordinary directory.
    Directory(Place),
}

#[derive(Serialize, Deserialize)]
struct Binding {
    format_version: u32,
    source: Source,
}

impl Sealed for Binding {
    fn contradiction(&self) -> Option<&'static str> {
        None
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster { system_identifier, wal_segment_size } => {
                let mebibytes = wal_segment_size.bytes() >> 20;
                write!(f, "the cluster {system_identifier} (WAL segments of {mebibytes} MiB)")
            }
            Self::Directory(Place(path)) => write!(f, "the directory {path:?}"),
        }
    }
}

impl Repository {
    /// Unknown until the first backup or WAL segment.
    pub fn source(&self) -> Result<Option<Source>> {
        let mut sources = self.present().filter_map(|member| self.source_in(member).transpose());
        let first = sources.next();
        // One member's damaged file must not keep a restore from the others.
        match first {
            Some(Err(error)) => sources.find(Result::is_ok).unwrap_or(Err(error)).map(Some),
            first => first.transpose(),
        }
    }

    /// Fails if the repository is another source's. From now on it is this one's.
    pub fn bind(&self, offered: &Source) -> Result<()> {
        let mut unbound = Vec::new();
        for member in self.present() {
            match self.source_in(member)? {
                Some(held) if held != *offered => {
                    return Err(
                        RepositoryError::OtherSource { held, offered: offered.clone() }.into()
                    );
                }
                Some(_) => {}
                None => unbound.push(member.join(BINDING)),
            }
        }
        let binding = seal(&Binding { format_version: FORMAT_VERSION, source: offered.clone() });
        unbound.iter().try_for_each(|path| self.publish(path, &binding))
    }

    /// Whether it takes only what is encrypted.
    pub fn is_encrypted(&self) -> Result<bool> {
        let has_mark = |member: &Path| if_exists(self.disk.metadata(&member.join(ENCRYPTED)));
        self.present().try_fold(false, |found, member| Ok(found || has_mark(member)?.is_some()))
    }

    /// Call it before a write. One job that forgets its key must not give the data away.
    pub fn admit_encryption(&self, is_encrypted: bool) -> Result<()> {
        if !is_encrypted {
            return if self.is_encrypted()? {
                Err(RepositoryError::Unencrypted.into())
            } else {
                Ok(())
            };
        }
        for path in self.present().map(|member| member.join(ENCRYPTED)) {
            if if_exists(self.disk.metadata(&path))?.is_none() {
                self.publish(
                    &path,
                    b"While this file is here, pbackup refuses to write what is not encrypted.\n",
                )?;
            }
        }
        Ok(())
    }

    /// That of its cluster, if it has one yet.
    pub fn wal_segment_size(&self) -> Result<Option<SegmentSize>> {
        Ok(match self.source()? {
            Some(Source::Cluster { wal_segment_size, .. }) => Some(wal_segment_size),
            _ => None,
        })
    }

    fn source_in(&self, member: &Path) -> Result<Option<Source>> {
        let path = member.join(BINDING);
        let binding = if_exists(self.disk.metadata(&path))?
            .map(|_| read_sealed::<Binding>(&self.disk, &path));
        Ok(binding.transpose()?.map(|binding| binding.source))
    }
}
