//! Files that are written in any order, and have to appear in a certain one.

use std::path::{Path, PathBuf};

use crate::{Disk, Mode, Result, StagedFile};

/// A durable file under a temporary name. Dropping it removes that. It is not for objects.
pub struct SyncedFile {
    disk: Disk,
    /// Absent once it has its name.
    staging_path: Option<PathBuf>,
    final_path: PathBuf,
}

impl SyncedFile {
    /// Holds `bytes`, beside `final_path`.
    pub fn with_content(disk: &Disk, final_path: &Path, mode: Mode, bytes: &[u8]) -> Result<Self> {
        let file = StagedFile::with_content(disk, final_path, mode, bytes)?.file;
        let staging_path = Some(file.path().to_owned());
        // CIFS renames no open file.
        let ended = file.sync_for_good();
        let synced = Self { disk: disk.clone(), staging_path, final_path: final_path.to_owned() };
        ended.map(|()| synced)
    }

    /// Gives it its name, which is durable once the caller has synced the directory.
    pub fn rename(mut self) -> Result<()> {
        if let Some(staging_path) = &self.staging_path {
            self.disk.rename(staging_path, &self.final_path)?;
        }
        self.staging_path = None;
        Ok(())
    }
}

impl Drop for SyncedFile {
    fn drop(&mut self) {
        self.staging_path.iter().for_each(|path| _ = self.disk.remove_file(path));
    }
}
