//! Backups that the user keeps from `expire`: a file `pbackup-hold.<id>` on each member.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use blockio::{Durability, StagedFile, if_exists};
use jiff::Timestamp;

use super::Repository;
use crate::{BackupId, Result};

const PREFIX: &str = "pbackup-hold.";
const FILE_BYTES_MAX: usize = 1 << 20;

/// Keeps one backup, with its ancestors and the WAL that makes it consistent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hold {
    /// What it keeps.
    pub backup: BackupId,
    /// Absent if it lasts until it is released.
    pub until: Option<Timestamp>,
}

impl Hold {
    /// Where members differ, the longest counts. One whose time is damaged has no end.
    pub fn read(repository: &Repository) -> Result<Vec<Self>> {
        let mut ends = BTreeMap::<BackupId, Option<Timestamp>>::new();
        for member in repository.present() {
            let names = repository.disk.list(member)?;
            let ids = names.iter().filter_map(|name| name.to_str()?.strip_prefix(PREFIX));
            for id in ids.filter_map(BackupId::generated) {
                let text = if_exists(repository.disk.read(&path_in(member, &id), FILE_BYTES_MAX))?;
                let Some(text) = text else { continue };
                let until = String::from_utf8_lossy(&text).trim().parse().ok();
                let longest = ends.entry(id).or_insert(until);
                *longest = longest.zip(until).map(|(one, other)| one.max(other));
            }
        }
        Ok(ends.into_iter().map(|(backup, until)| Self { backup, until }).collect())
    }

    /// Whether it keeps its backup at `now`.
    pub fn lasts(&self, now: Timestamp) -> bool {
        self.until.is_none_or(|until| now < until)
    }

    /// After `Ok`, it is durable on every member that is present.
    pub fn write(&self, repository: &Repository) -> Result<()> {
        let text = self.until.map(|until| until.to_string()).unwrap_or_default() + "\n";
        let (disk, mode) = (repository.disk.for_notes(), repository.permissions.file());
        Ok(repository.present().try_for_each(|member| {
            StagedFile::with_content(&disk, &path_in(member, &self.backup), mode, text.as_bytes())?
                .publish(Durability::Fsync)
        })?)
    }

    /// Gives every member the holds that only others have.
    pub fn spread(repository: &Repository) -> Result<()> {
        let is_lacking = |hold: &&Self| {
            repository.lacking(|member| path_in(member, &hold.backup)).next().is_some()
        };
        Self::read(repository)?
            .iter()
            .filter(is_lacking)
            .try_for_each(|hold| hold.write(repository))
    }

    /// Removes it from every member that is present.
    pub fn release(&self, repository: &Repository) -> Result<()> {
        let disk = repository.disk.for_notes();
        Ok(repository.present().try_for_each(|member| {
            if_exists(disk.remove_file(&path_in(member, &self.backup)))?;
            disk.sync_directory(member)
        })?)
    }
}

fn path_in(member: &Path, id: &BackupId) -> PathBuf {
    member.join(format!("{PREFIX}{id}"))
}
