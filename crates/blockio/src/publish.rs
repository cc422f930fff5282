//! Making a file appear whole or not at all.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::disk::{STAGING_SUFFIX, is_staging_name};
use crate::{Disk, Durability, File, Mode, Result};

/// A file under a temporary name. Dropping it leaves that name for the owner's clean-up.
pub struct StagedFile {
    disk: Disk,
    pub(crate) file: File,
    final_path: PathBuf,
}

impl StagedFile {
    /// Creates the file beside `final_path`.
    pub fn create(disk: &Disk, final_path: &Path, mode: Mode) -> Result<Self> {
        Self::create_in(disk, final_path.parent().unwrap_or(Path::new("")), final_path, mode)
    }

    /// Creates the file in `directory`, which is on the filesystem of `final_path`.
    pub fn create_in(disk: &Disk, directory: &Path, final_path: &Path, mode: Mode) -> Result<Self> {
        let mut name = final_path.file_name().unwrap_or_default().to_owned();
        name.push(STAGING_SUFFIX);
        let file = create(disk, &directory.join(name), final_path, mode)?;
        Ok(Self { disk: disk.clone(), file, final_path: final_path.to_owned() })
    }

    /// Holds `bytes`, under a name that neither a rival nor an earlier crash can have taken.
    /// After a failure nothing is left.
    pub fn with_content(disk: &Disk, final_path: &Path, mode: Mode, bytes: &[u8]) -> Result<Self> {
        let mut path = final_path.as_os_str().to_owned();
        path.push(format!(".{:016x}{STAGING_SUFFIX}", fastrand::u64(..)));
        let file = create(disk, path.as_ref(), final_path, mode)?;
        // An object has the final name, under which an older one may lie.
        let temporary = Some(file.path()).filter(|path| *path != final_path);
        file.write_all(bytes, 0).inspect_err(|_| drop(temporary.map(|it| disk.remove_file(it))))?;
        Ok(Self { disk: disk.clone(), file, final_path: final_path.to_owned() })
    }

    /// Whether `name` is that of a file which was never published.
    pub fn is_staging_name(name: &OsStr) -> bool {
        is_staging_name(name)
    }

    /// The file to write.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// After `Ok`, the file survives power loss under its final name, unless `durability` waives it.
    /// After a failure, the temporary name is gone.
    pub fn publish(self, durability: Durability) -> Result<()> {
        let (Self { disk, file, final_path }, is_durable) = (self, durability != Durability::None);
        let staging_path = file.path().to_owned();
        // CIFS renames no open file.
        let ended = if is_durable { file.sync_for_good() } else { file.close() };
        match staging_path == final_path {
            true => ended?,
            false => ended
                .and_then(|()| disk.rename(&staging_path, &final_path))
                .inspect_err(|_| drop(disk.remove_file(&staging_path)))?,
        }
        match final_path.parent() {
            Some(parent) if is_durable => {
                disk.sync_directory(if parent == "" { ".".as_ref() } else { parent })
            }
            _ => Ok(()),
        }
    }
}

fn create(disk: &Disk, staging_path: &Path, final_path: &Path, mode: Mode) -> Result<File> {
    let needs_no_other = disk.on_storage(final_path, |storage| storage.publishes_on_close());
    disk.create(if needs_no_other { final_path } else { staging_path }, mode)
}
