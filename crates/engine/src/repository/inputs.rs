//! From the names of backups to their directories, in a repository or outside one.

use std::path::{Path, PathBuf};

use store::repository::{Purpose, Repository};
use store::{Access, BackupId, Opener};

use super::{Locked, alarm_absences, selector};
use crate::options::{RepositoryOptions, check_scheme};
use crate::{Result, Task};

/// The backups that a command is to read.
pub struct Inputs {
    pub paths: Vec<PathBuf>,
    search: Vec<PathBuf>,
    pub locked: Option<Locked>,
}

/// Whether BACKUP is a path, although there is a repository: PBACKUP_REPO may be set for good.
pub fn is_path(name: &Path) -> bool {
    name.as_os_str().as_encoded_bytes().contains(&b'/')
}

/// For names of backups that were given without a repository.
pub fn require_paths(names: &[PathBuf], task: &Task) -> Result<()> {
    for path in names {
        check_scheme(path)?;
        if Repository::is_member(&task.disk, path) {
            fail!(
                Usage,
                "{path:?} is a repository\nhint: Name it with --repo, and name a backup by its id or as latest."
            );
        }
        let is_id = path.to_str().and_then(BackupId::generated).is_some();
        if (is_id || selector(path).is_automatic()) && task.disk.metadata(path).is_err() {
            fail!(
                Usage,
                "{} needs a repository\nhint: Name it with --repo, or in PBACKUP_REPO.",
                path.display()
            );
        }
    }
    Ok(())
}

impl Inputs {
    /// With a repository and no names, all its backups.
    pub fn find(
        names: &[PathBuf],
        flags: &RepositoryOptions,
        search: &[PathBuf],
        task: &Task,
    ) -> Result<Self> {
        let mut inputs = Self { paths: names.to_vec(), search: search.to_vec(), locked: None };
        if flags.members.is_empty() || !names.is_empty() && names.iter().all(|name| is_path(name)) {
            require_paths(names, task)?;
            return Ok(inputs);
        }
        let locked = Locked::open(flags, Purpose::Read, task)?;
        alarm_absences(&locked.repository, task);
        let backups = &locked.inventory.backups;
        for path in inputs.paths.iter_mut().filter(|path| !is_path(path)) {
            *path = locked.choose(path, task)?.path().to_owned();
        }
        if names.is_empty() {
            inputs.paths = backups.iter().rev().map(|listed| listed.path().to_owned()).collect();
        }
        Ok(inputs.within(locked))
    }

    /// One backup that has been chosen.
    pub fn chosen(path: PathBuf, search: &[PathBuf], locked: Locked) -> Self {
        Self { paths: vec![path], search: search.to_vec(), locked: None }.within(locked)
    }

    fn within(mut self, locked: Locked) -> Self {
        self.search.splice(0..0, locked.repository.backup_folders());
        Self { locked: Some(locked), ..self }
    }

    pub fn opener(&self, access: Access, task: &Task) -> Opener {
        task.opener(&self.search, access)
    }

    /// The members of the repository, in which no output may lie.
    pub fn members(&self) -> Vec<PathBuf> {
        self.locked
            .iter()
            .flat_map(|locked| locked.repository.present())
            .map(Path::to_owned)
            .collect()
    }
}
