//! Temporary directories that a server can use.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::{give_to_server_user, is_root};

/// A socket's path has 107 bytes; this leaves room for our directories and its name.
const PARENT_BYTES_MAX: usize = 50;

/// A temporary directory owned by the servers' user, removed on drop.
#[derive(Debug)]
pub struct Scratch(TempDir);

impl Scratch {
    /// Creates an empty directory, in `TMPDIR` if a server can use that and in `/tmp` otherwise.
    pub fn new() -> Self {
        let directory = tempfile::Builder::new()
            .prefix("pbackup-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent())
            .expect("could not create a scratch directory");
        give_to_server_user(directory.path());
        Self(directory)
    }

    /// The directory itself.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// A path inside the directory.
    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join(name)
    }
}

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}

impl AsRef<Path> for Scratch {
    fn as_ref(&self) -> &Path {
        self.path()
    }
}

fn parent() -> PathBuf {
    let is_open =
        |path: &Path| fs::metadata(path).is_ok_and(|meta| meta.permissions().mode() & 0o001 != 0);
    fs::canonicalize(std::env::temp_dir())
        .ok()
        .filter(|path| path.as_os_str().len() <= PARENT_BYTES_MAX)
        .filter(|path| !is_root() || path.ancestors().all(is_open))
        .unwrap_or_else(|| "/tmp".into())
}
