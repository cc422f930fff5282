//! The backup that an incremental one builds on.

use std::borrow::Cow;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use postgres::incremental::stored_path;
use postgres::label::Start;
use postgres::manifest::{Digest, Manifest, WalRange};
use store::internal::thinning_chains;
use store::{
    Access, Ancestry, Backup, Chain, ClusterFacts, Error, Opener, SourceKind, SummaryProof,
    repository,
};

use crate::damage::warn_of_defects;
use crate::error::During;
use crate::options::TakeOptions;
use crate::source::SourceReader;
use crate::{Result, Task, WarningCode};

pub struct ParentBackup {
    /// Absolute.
    pub path: PathBuf,
    known: Known,
}

enum Known {
    Backup(Box<Backup>),
    Manifest(Manifest),
}

/// What the parent has of a file.
pub enum Length {
    Absent,
    Bytes(u64),
    /// A lone manifest lists only the size of the incremental file.
    Unknown,
}

impl ParentBackup {
    /// Fails unless `given` is a complete backup of `source`.
    pub fn open(
        given: &Path,
        source: &repository::Source,
        take: &TakeOptions,
        task: &Task,
    ) -> Result<Self> {
        let opener = task.opener(&take.search, Access::Plan);
        let path = task.disk.canonicalize(given)?;
        let parent = if task.disk.metadata(&path)?.is_dir() {
            Self { known: Known::Backup(Box::new(opener.open_as_parent(&path)?)), path }
        } else {
            Self::of_manifest(path, &opener)?
        };
        let ours = match source {
            repository::Source::Cluster { system_identifier, .. } => Some(*system_identifier),
            repository::Source::Directory(_) => None,
        };
        let is_of_source = match &parent.known {
            Known::Backup(_) => ours == parent.facts().map(|facts| facts.system_identifier),
            // Only summaries could use it, and the versions that have those name their cluster.
            Known::Manifest(manifest)
                if manifest.system_identifier.is_none() || manifest.start().is_none() =>
            {
                fail!(
                    Refused,
                    "{given:?} is a manifest by itself\ndetail: Such a parent needs PostgreSQL 17 or later.\nhint: Give the backup's directory."
                )
            }
            Known::Manifest(manifest) => ours == manifest.system_identifier,
        };
        if !is_of_source {
            fail!(
                Refused,
                "{given:?} is a backup of another cluster or directory than {source}\nhint: Take a full backup."
            );
        }
        if let Known::Backup(backup) = &parent.known {
            backup
                .require_data()
                .during(|| message!("the parent cannot be restored, so nothing can build on it"))?;
            warn_of_defects(backup, task);
        }
        Ok(parent)
    }

    /// A manifest that lies in its backup stands for that backup, which says more.
    fn of_manifest(path: PathBuf, opener: &Opener) -> Result<Self> {
        let manifest = opener.manifest(&path)?;
        let directory = path.parent().unwrap_or(&path);
        match opener.overview(directory) {
            Ok(found) if found.holds(manifest.checksum) => match opener.open_as_parent(directory) {
                Ok(backup) => {
                    return Ok(Self {
                        path: directory.to_owned(),
                        known: Known::Backup(Box::new(backup)),
                    });
                }
                // It was copied into a directory of its own.
                Err(Error::Damaged { .. }) if found.record.is_none() => {}
                Err(error) => return Err(error.into()),
            },
            Err(error @ (Error::Incomplete { .. } | Error::StateUnknown { .. }))
                if path.ends_with("backup_manifest") =>
            {
                return Err(error.into());
            }
            _ => {}
        }
        Ok(Self { path, known: Known::Manifest(manifest) })
    }

    pub fn state_id(&self) -> Digest {
        match &self.known {
            Known::Backup(backup) => backup.state_id(),
            Known::Manifest(manifest) => manifest.checksum,
        }
    }

    /// With the parent's own directories. Fails if trouble hides an ancestor.
    pub fn ancestry(&self) -> store::Result<Ancestry> {
        let Some(backup) = self.backup() else { return Ok(Ancestry::default()) };
        let mut ancestry = store::internal::ancestry(backup)?;
        ancestry.directories.splice(0..0, backup.directories());
        Ok(ancestry)
    }

    /// The directories of it and its ancestors. Warns of what is wrong with those.
    pub fn chain_directories(&self, task: &Task) -> Vec<PathBuf> {
        let alarm = |code, why: &dyn Display| {
            let text =
                message!("the new backup may be of no use: {why}\nhint: Consider a full backup.");
            task.alarm(code, text);
        };
        let ancestry = self.ancestry().unwrap_or_else(|trouble| {
            alarm(WarningCode::Trouble, &trouble);
            let directories = self.backup().map(Backup::directories).unwrap_or_default();
            Ancestry { directories, problems: Vec::new() }
        });
        ancestry.problems.iter().for_each(|problem| alarm(WarningCode::ParentDamaged, problem));
        ancestry.directories
    }

    /// Absent for an ordinary directory.
    pub fn start(&self) -> Option<Start> {
        match &self.known {
            Known::Backup(_) => {
                self.facts().map(|facts| Start { lsn: facts.start_lsn, timeline: facts.timeline })
            }
            Known::Manifest(manifest) => manifest.start(),
        }
    }

    /// For a server to compare with.
    pub fn manifest(&self, task: &Task) -> Result<Cow<'_, Manifest>> {
        Ok(match &self.known {
            Known::Backup(backup) => {
                let path = backup.path().join(store::MANIFEST);
                Cow::Owned(task.opener(&[], Access::Plan).manifest(&path)?)
            }
            Known::Manifest(manifest) => Cow::Borrowed(manifest),
        })
    }

    pub fn is_encrypted(&self) -> bool {
        self.backup().is_some_and(Backup::is_encrypted)
    }

    /// Whether its blocks cannot be read, for want of its key.
    pub(super) fn lacks_key(&self) -> bool {
        self.backup().is_some_and(|backup| backup.require_key().is_err())
    }

    fn facts(&self) -> Option<&ClusterFacts> {
        self.backup()?.origin().cluster.as_ref()
    }

    fn backup(&self) -> Option<&Backup> {
        match &self.known {
            Known::Backup(backup) => Some(backup),
            Known::Manifest(_) => None,
        }
    }

    pub(super) fn wal_ranges(&self) -> &[WalRange] {
        match &self.known {
            Known::Backup(_) => self.facts().map_or(&[], |facts| &facts.wal_ranges),
            Known::Manifest(manifest) => &manifest.wal_ranges,
        }
    }

    pub(super) fn summary_proof(&self) -> Option<&SummaryProof> {
        self.facts()?.summary.as_ref()
    }

    /// Whether we took it from a running server.
    pub(super) fn could_have_proof(&self) -> bool {
        let origin = self.backup().map(Backup::origin);
        origin.is_some_and(|origin| origin.started.is_some() && origin.kind != SourceKind::Stopped)
    }

    /// Unknown for a lone manifest.
    pub fn has_data_checksums(&self) -> Option<bool> {
        let of_control = self.backup()?.cluster().map(|cluster| cluster.control.data_checksums);
        of_control.or(self.facts()?.data_checksums)
    }

    pub(super) fn length_of(&self, path: &Path) -> Result<Length> {
        Ok(match &self.known {
            Known::Backup(backup) => {
                backup.restored_size(path)?.map_or(Length::Absent, Length::Bytes)
            }
            Known::Manifest(manifest) => match manifest.find(path) {
                Some(file) => Length::Bytes(file.size),
                None => {
                    manifest.find(&stored_path(path)).map_or(Length::Absent, |_| Length::Unknown)
                }
            },
        })
    }

    /// The parent with its ancestors, to compare blocks with. `why` says why that is needed.
    pub(super) fn chain(&self, reader: &SourceReader<'_>, why: &str) -> Result<Chain> {
        let (take, task) = (reader.take, reader.task);
        if self.backup().is_none() {
            fail!(
                Refused,
                "WAL summaries cannot be used: {why}\ndetail: {:?} is a manifest by itself, which allows only WAL summaries.\nhint: Give the backup's directory.",
                self.path
            );
        }
        let opener = thinning_chains(task.opener(&take.search, task.read_access()));
        let chain = Chain::ending_in(opener.open(&self.path)?, &[])?;
        if chain.newest().state_id() != self.state_id() {
            fail!(
                Refused,
                "the parent {:?} was replaced while the backup began\nhint: Take the backup again.",
                self.path
            );
        }
        Ok(chain)
    }
}
