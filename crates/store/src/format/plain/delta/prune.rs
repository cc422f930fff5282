//! Removing from a tree all that cannot become part of the backup's.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use blockio::internal::belongs_to_filesystem;
use blockio::{Mode, if_exists};
use postgres::tablespace;

use super::Delta;
use crate::layout::LOST_AND_FOUND;
use crate::{Kind, Result};

/// What the backup has at a path.
#[derive(Clone, Copy)]
pub enum WantedKind {
    Directory,
    Tablespace,
    File,
    Symlink,
}

impl WantedKind {
    pub fn of(kind: &Kind) -> Self {
        match kind {
            Kind::Directory => Self::Directory,
            Kind::Tablespace(_) => Self::Tablespace,
            Kind::File(_) => Self::File,
            Kind::Symlink(_) => Self::Symlink,
        }
    }
}

/// Afterwards no link is left below `directory`, but those to tablespaces.
pub fn run(delta: &Delta, wanted: &HashMap<PathBuf, WantedKind>, directory: &Path) -> Result<()> {
    let (disk, permissions) = (delta.disk(), delta.settings.permissions);
    delta.settings.stop.check()?;
    // Other versions of PostgreSQL may have folders in a tablespace's location.
    let is_shared = matches!(wanted.get(directory), Some(WantedKind::Tablespace));
    for name in disk.list(&delta.root.join(directory))? {
        let path = directory.join(&name);
        let real = delta.root.join(&path);
        let found = disk.symlink_metadata(&real)?;
        let open_up = |needed: u32, mode: Mode| match found.mode() & needed == needed {
            true => Ok(()),
            false => disk.set_mode(&real, mode),
        };
        match wanted.get(&path) {
            _ if name == LOST_AND_FOUND && found.is_dir() && found.uid() == 0 => {}
            None if belongs_to_filesystem(&name)
                && !found.is_file()
                && (directory == "" || found.uid() == 0) => {}
            None if is_shared => {}
            // A tablespace inside the data directory is reached through its link.
            _ if delta.tablespaces.values().any(|location| *location == real) => {}
            None if delta.tablespaces.values().any(|location| location.starts_with(&real)) => {
                run(delta, wanted, &path)?
            }
            Some(WantedKind::Directory) if found.is_dir() => {
                open_up(0o700, permissions.directory())?;
                run(delta, wanted, &path)?;
            }
            Some(WantedKind::Tablespace) if found.is_symlink() => {
                let location =
                    tablespace::split_path(&path).and_then(|(oid, _)| delta.tablespaces.get(&oid));
                if if_exists(disk.canonicalize(&real))?.as_ref() == location {
                    run(delta, wanted, &path)?;
                }
            }
            // Writing to a file with a second name would change that one too.
            Some(WantedKind::File) if found.is_file() && found.nlink() == 1 => {
                open_up(0o600, permissions.file())?
            }
            _ => disk.remove_tree(&real)?,
        }
    }
    Ok(())
}
