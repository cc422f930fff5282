//! Folders in which one command leaves word for the next.

use std::fs;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use nix::unistd::geteuid;

/// `$TMPDIR/pbackup-<purpose>-<user>`, if it is there or may be made, and no other user can change it.
pub fn private_folder(purpose: &str, may_make: bool) -> Option<PathBuf> {
    let path = std::env::temp_dir().join(format!("pbackup-{purpose}-{}", geteuid()));
    if may_make {
        let _ = fs::DirBuilder::new().mode(0o700).create(&path);
    }
    let found = fs::symlink_metadata(&path).ok()?;
    (found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0)
        .then_some(path)
}
