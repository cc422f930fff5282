//! What a repository takes: the backups of one source, and perhaps only encrypted ones.

use std::path::{Path, PathBuf};

use blockio::if_exists;
use postgres::wal::SegmentSize;
use serde::{Deserialize, Serialize};

use super::{Repository, RepositoryError, Source};
use crate::record::{Checksummed, FORMAT_VERSION, read_checksummed, with_checksum};
use crate::{Error, Result};

/// Apart from the marker, since any command may be the first to write it.
pub(super) const BINDING: &str = "pbackup-source.json";

/// There from the first encrypted write on.
pub(super) const ENCRYPTED: &str = "pbackup-encrypted";
const ENCRYPTED_TEXT: &str =
    "While this file is here, pbackup refuses to write what is not encrypted.\n";

/// Stands in for that while it could stop an archiver that has no key.
const BACKUPS_ENCRYPTED: &str = "pbackup-encrypted-backups";
const BACKUPS_ENCRYPTED_TEXT: &str =
    "While this file is here, pbackup refuses to take a backup that is not encrypted.\n";

/// What a write says of the repository that takes it. What is absent, it leaves open.
#[derive(Clone, Copy)]
pub(crate) struct IncomingWrite<'a> {
    pub source: Option<&'a Source>,
    pub is_encrypted: Option<bool>,
}

#[derive(Serialize, Deserialize)]
struct BindingFile {
    format_version: u32,
    source: Source,
}

impl Checksummed for BindingFile {
    fn contradiction(&self) -> Option<&'static str> {
        None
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
        self.adopt(IncomingWrite { source: Some(offered), is_encrypted: None }, |_| Ok(()))
    }

    /// Whether it takes only what is encrypted.
    pub fn is_encrypted(&self) -> Result<bool> {
        self.has_mark(ENCRYPTED)
    }

    fn has_mark(&self, name: &str) -> Result<bool> {
        let has_mark = |member: &Path| if_exists(self.disk.metadata(&member.join(name)));
        self.present().try_fold(false, |found, member| Ok(found || has_mark(member)?.is_some()))
    }

    /// Call it before a write. One job that forgets its key must not give the data away.
    pub fn admit_encryption(&self, is_encrypted: bool) -> Result<()> {
        self.adopt(IncomingWrite { source: None, is_encrypted: Some(is_encrypted) }, |_| Ok(()))
    }

    /// Fails if the repository would not take such a write. It changes nothing.
    pub(crate) fn require_fit(&self, write: IncomingWrite<'_>) -> Result<()> {
        self.lacking_marks(write).map(drop)
    }

    /// Marks the repository for a write, and has `commit` make that visible. If that fails, the
    /// new marks go again. `commit` is told whether there are any, and others wait for it then.
    pub(crate) fn adopt<T, E: From<Error>>(
        &self,
        write: IncomingWrite<'_>,
        commit: impl FnOnce(bool) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        if self.lacking_marks(write)?.is_empty() {
            return commit(false);
        }
        let _locks = self.lock_marks()?;
        // The look above has left "not found" in an NFS client's cache, which listing the
        // directory for its lock has cleared.
        let lacking = self.lacking_marks(write)?;
        let written = lacking.iter().try_for_each(|(path, bytes)| self.publish(path, bytes));
        let result = written.map_err(E::from).and_then(|()| commit(!lacking.is_empty()));
        for (path, _) in lacking.iter().filter(|it| result.is_ok() && it.0.ends_with(ENCRYPTED)) {
            let _ = self.disk.remove_file(&path.with_file_name(BACKUPS_ENCRYPTED));
        }
        result.inspect_err(|_| {
            for (path, _) in &lacking {
                let _ = self.disk.remove_file(path);
                let _ = path.parent().map(|member| self.disk.sync_directory(member));
            }
        })
    }

    /// The files that members lack for such a write, each with its content.
    pub(super) fn lacking_marks(
        &self,
        write: IncomingWrite<'_>,
    ) -> Result<Vec<(PathBuf, Vec<u8>)>> {
        let mut lacking = Vec::new();
        for (member, offered) in self.present().filter_map(|it| Some((it, write.source?))) {
            match self.source_in(member)? {
                Some(held) if held != *offered => {
                    let offered = offered.clone();
                    return Err(RepositoryError::OtherSource { held, offered }.into());
                }
                Some(_) => {}
                None => {
                    let binding =
                        BindingFile { format_version: FORMAT_VERSION, source: offered.clone() };
                    lacking.push((member.join(BINDING), with_checksum(&binding)));
                }
            }
        }
        if write.is_encrypted == Some(false) && self.is_encrypted()? {
            return Err(RepositoryError::Unencrypted.into());
        }
        for member in self.present().filter(|_| write.is_encrypted == Some(true)) {
            if if_exists(self.disk.metadata(&member.join(ENCRYPTED)))?.is_none() {
                lacking.push((member.join(ENCRYPTED), ENCRYPTED_TEXT.into()));
            }
        }
        Ok(lacking)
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
            .map(|_| read_checksummed::<BindingFile>(&self.disk, &path));
        Ok(binding.transpose()?.map(|binding| binding.source))
    }
}

/// Binds and marks the repository, and runs `commit`. If that fails, the new marks go again.
/// The first `wal-push` waits for it, so it should be brief. Without `is_encrypted`, that mark stays as it is.
pub fn adopt<T, E: From<Error>>(
    repository: &Repository,
    source: &Source,
    is_encrypted: Option<bool>,
    commit: impl FnOnce() -> std::result::Result<T, E>,
) -> std::result::Result<T, E> {
    repository.adopt(IncomingWrite { source: Some(source), is_encrypted }, |_| commit())
}

/// Makes [`require_fit`] refuse a backup without a key, and leaves the WAL alone.
pub fn close_to_plain_backups(repository: &Repository) -> Result<()> {
    repository.present().try_for_each(|member| {
        repository.publish(&member.join(BACKUPS_ENCRYPTED), BACKUPS_ENCRYPTED_TEXT.as_bytes())
    })
}

/// Fails if the repository is another source's, or takes only what is encrypted. It writes nothing.
pub fn require_fit(repository: &Repository, source: &Source, is_encrypted: bool) -> Result<()> {
    repository
        .require_fit(IncomingWrite { source: Some(source), is_encrypted: Some(is_encrypted) })?;
    if !is_encrypted && repository.has_mark(BACKUPS_ENCRYPTED)? {
        return Err(RepositoryError::Unencrypted.into());
    }
    Ok(())
}
