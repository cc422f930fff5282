//! Servers that are recovering: a file `pbackup-recovery.<server>.<segment>` on one member.
//!
//! A server holds no lock between two fetches, so it leaves a note of how far it has got.

use std::path::{Path, PathBuf};

use blockio::{Durability, Metadata, StagedFile, if_exists, is_object};
use jiff::Timestamp;
use postgres::wal::FileName;

use super::{Fingerprint, Repository};
use crate::Result;

const PREFIX: &str = "pbackup-recovery.";
const DESCRIPTION_BYTES_MAX: usize = 8192;
/// Takes the place of a note that our keys may not delete. No description is as short.
const WITHDRAWN: &[u8] = b"\n";

/// A data directory on a host.
pub struct RecoveringServer(String);

/// The note that such a server has left.
#[derive(Clone, Debug)]
pub struct RecoveryNote {
    /// The first that it may still fetch.
    pub segment: FileName,
    /// When it was last heard of.
    pub heard: Timestamp,
    path: PathBuf,
}

impl RecoveringServer {
    /// The one in `directory` of this host. The path is absolute and without links.
    pub fn at(directory: &Path) -> Self {
        Self(on_this_host(directory))
    }

    fn prefix(&self) -> String {
        format!("{PREFIX}{}.", Fingerprint::of(self.0.as_bytes()))
    }

    /// Says that it may fetch `segment` and later ones, on the first member that takes a file.
    pub fn announce(&self, repository: &Repository, segment: &FileName) -> Result<()> {
        let (name, mode) = (format!("{}{segment}", self.prefix()), repository.permissions.file());
        let mut result = Ok(());
        for member in repository.present() {
            let (path, text) = (member.join(&name), format!("{}\n", self.0));
            result = StagedFile::with_content(
                &repository.disk.for_notes(),
                &path,
                mode,
                text.as_bytes(),
            )
            .and_then(|staged| staged.publish(Durability::None));
            if result.is_ok() {
                return self.withdraw_but(repository, Some(&path));
            }
        }
        Ok(result?)
    }

    /// Says that it needs nothing more.
    pub fn withdraw(&self, repository: &Repository) -> Result<()> {
        self.withdraw_but(repository, None)
    }

    fn withdraw_but(&self, repository: &Repository, kept: Option<&Path>) -> Result<()> {
        // One on a read-only member must not keep the others.
        let (mut result, mut notes) = (Ok(()), files(repository, &self.prefix())?);
        // Before any removal, while the listing still answers this.
        let was_withdrawn = |path: &Path| {
            is_object(path) && repository.disk.metadata(path).is_ok_and(|it| is_withdrawn(&it))
        };
        notes.retain(|(path, _)| Some(&**path) != kept && !was_withdrawn(path));
        for (path, _) in notes {
            result = result.and(if_exists(withdraw_note(repository, &path)).map(drop));
        }
        Ok(result?)
    }
}

impl RecoveryNote {
    /// All that any member has.
    pub fn read(repository: &Repository) -> Result<Vec<Self>> {
        // A server that moves on replaces its file, perhaps just after our listing.
        'listing: loop {
            let mut all = Vec::new();
            for (path, segment) in files(repository, PREFIX)? {
                let heard = match if_exists(repository.disk.symlink_metadata(&path))? {
                    Some(found) if is_withdrawn(&found) => Timestamp::UNIX_EPOCH,
                    Some(found) => Timestamp::from_second(found.mtime()).unwrap_or_default(),
                    None if files(repository, PREFIX)?.iter().all(|it| it.0 != path) => {
                        continue 'listing;
                    }
                    None => Timestamp::now(),
                };
                all.push(Self { segment, heard, path });
            }
            let is_new = |file: &(PathBuf, _)| all.iter().all(|note| note.path != file.0);
            let has_withdrawn = all.iter().any(|note| note.heard == Timestamp::UNIX_EPOCH);
            if !(has_withdrawn && files(repository, PREFIX)?.iter().any(is_new)) {
                return Ok(all);
            }
        }
    }

    /// Its host and directory, for a message.
    pub fn server(&self, repository: &Repository) -> String {
        let text = repository.disk.read(&self.path, DESCRIPTION_BYTES_MAX).unwrap_or_default();
        match String::from_utf8_lossy(&text).trim() {
            "" => self.path.display().to_string(),
            text => text.into(),
        }
    }

    /// Removes the note.
    pub fn forget(&self, repository: &Repository) -> Result<()> {
        Ok(if_exists(repository.disk.for_notes().remove_file(&self.path)).map(drop)?)
    }
}

fn withdraw_note(repository: &Repository, path: &Path) -> blockio::Result<()> {
    let disk = repository.disk.for_notes();
    match disk.remove_file(path) {
        Err(error) if error.is_kept_by_store() => {
            let withdrawn =
                StagedFile::with_content(&disk, path, repository.permissions.file(), WITHDRAWN);
            // Keys that may only read cannot have written it.
            withdrawn.and_then(|staged| staged.publish(Durability::None)).or(Ok(()))
        }
        removed => removed,
    }
}

fn is_withdrawn(note: &Metadata) -> bool {
    note.len() == WITHDRAWN.len() as u64
}

/// As `host:directory`.
pub(super) fn on_this_host(directory: &Path) -> String {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    format!("{}:{}", host.trim(), directory.display())
}

/// Those whose names start with `prefix`, each with its segment.
fn files(repository: &Repository, prefix: &str) -> Result<Vec<(PathBuf, FileName)>> {
    let mut found = Vec::new();
    for member in repository.present() {
        let names = repository.disk.list(member)?;
        let ours =
            names.iter().filter_map(|name| name.to_str()).filter(|it| it.starts_with(prefix));
        let segment_of = |name: &str| name.rsplit_once('.')?.1.parse().ok();
        found.extend(ours.filter_map(|name| Some((member.join(name), segment_of(name)?))));
    }
    Ok(found)
}
