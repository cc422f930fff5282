//! Trying on a directory what a backup will need of it.

use std::path::{Path, PathBuf};

use crate::{ALIGNMENT, Buffer, DirectFile, Disk, Durability, Mode, Result};

/// Writes, syncs and renames a small file, and removes it. Fails if one of those does.
///
/// Returns the features that the filesystem lacks. Writing works without any of them.
pub fn probe(disk: &Disk, directory: &Path, durability: Durability) -> Result<Vec<&'static str>> {
    // Taking its lease has shown that it can be written and listed.
    if crate::is_object(directory) {
        return Ok(Vec::new());
    }
    let path = directory.join(format!("pbackup-{:08x}.probe", fastrand::u32(..)));
    let names = [path.with_extension("partial"), path];
    try_with(disk, directory, &names, durability)
        .inspect_err(|_| names.iter().for_each(|name| drop(disk.remove_file(name))))
}

fn try_with(
    disk: &Disk,
    directory: &Path,
    [first, second]: &[PathBuf; 2],
    durability: Durability,
) -> Result<Vec<&'static str>> {
    let file = disk.create(first, Mode(0o600))?;
    let allocates = file.try_allocate(0..ALIGNMENT as u64)?;
    let (file, mut block) = (DirectFile::new(file)?, Buffer::default());
    block.grow(ALIGNMENT).fill(0);
    file.write_aligned(&block, 0)?;
    let (is_direct, file) = (file.is_direct(), file.into_file());
    let mut syncs_directories = true;
    if durability != Durability::None {
        file.sync()?;
        syncs_directories = disk.open(directory)?.try_sync_as_directory()?;
    }
    // CIFS renames no open file, and NFS keeps a removed one under another name.
    file.close()?;
    disk.rename(first, second)?;
    disk.remove_file(second)?;
    let features = [
        (is_direct, "direct I/O"),
        (allocates, "fallocate"),
        (syncs_directories, "fsync of directories"),
    ];
    Ok(features.into_iter().filter(|(has, _)| !has).map(|(_, name)| name).collect())
}
