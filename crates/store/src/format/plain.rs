//! The plain format: the tree itself.

pub mod delta;
pub mod read;
pub mod write;

use std::path::Path;

use blockio::{Disk, Durability};

use crate::writing::tree::apply_owner_and_time;
use crate::writing::{Contents, SinkSettings};
use crate::{Kind, Result};

fn make_links(disk: &Disk, root: &Path, contents: &Contents) -> Result<()> {
    for entry in contents.tree() {
        if let Kind::Symlink(target) = &entry.kind {
            disk.symlink(target, &root.join(&entry.path))?;
            apply_owner_and_time(disk, &root.join(&entry.path), entry.attributes)?;
        }
    }
    Ok(())
}

/// Gives the finished directories their attributes, durably. They may then be closed to us.
fn close_directories(root: &Path, contents: &Contents, settings: &SinkSettings) -> Result<()> {
    for entry in contents.tree().rev().filter(|entry| entry.kind == Kind::Directory) {
        let directory = settings.disk.open(&root.join(&entry.path))?;
        apply_owner_and_time(&settings.disk, directory.path(), entry.attributes)?;
        match directory.set_mode(entry.attributes.mode) {
            // A mount point, or its lost+found, may be another user's.
            Err(error) if error.is_permission_denied() => {}
            result => result?,
        }
        if settings.durability != Durability::None {
            directory.sync_as_directory()?;
        }
    }
    Ok(())
}
