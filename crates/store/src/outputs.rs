//! Output directories, which are refused before anything is written.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use blockio::internal::{Space, belongs_to_filesystem};
use blockio::{Disk, Mode, if_exists, is_object};
use postgres::{label, postmaster};

use crate::layout::{BEGIN, CATALOG, MANIFEST, MARKER, META_DIRECTORY, RECORD, TarArchive};
use crate::{Error, PIECE_BYTES, Result, room};

/// With less, a destination could hold its catalog and hardly a piece.
const FREE_BYTES_MIN: u64 = 8 << 20;

/// Directories that are distinct, and outside every input. Nothing is written yet.
pub struct Outputs {
    disk: Disk,
    paths: Vec<PathBuf>,
}

impl Outputs {
    /// Checks that `outputs` are new or empty, and apart from each other and from `inputs`, the
    /// directories that are read.
    pub fn check(disk: &Disk, outputs: &[PathBuf], inputs: &[PathBuf]) -> Result<Self> {
        Self::check_apart(disk, outputs, inputs)?.require_empty()
    }

    fn require_empty(self) -> Result<Self> {
        for path in &self.paths {
            if if_exists(self.disk.metadata(path))?.is_some() {
                require_empty(&self.disk, path, &self.paths)?;
            }
        }
        Ok(self)
    }

    /// The same for directories that may hold files, which must then hold no input either.
    pub fn check_apart(disk: &Disk, outputs: &[PathBuf], inputs: &[PathBuf]) -> Result<Self> {
        Self::locate(disk, outputs, inputs, |one, other| {
            one.starts_with(other) || other.starts_with(one)
        })
    }

    /// Checks that no two of `outputs` `clash`, and that none lies in an input or holds one.
    fn locate(
        disk: &Disk,
        outputs: &[PathBuf],
        inputs: &[PathBuf],
        clash: fn(&Path, &Path) -> bool,
    ) -> Result<Self> {
        let mut input_ids = Vec::new();
        for input in inputs.iter().filter(|input| !is_object(input)) {
            input_ids.extend(identity(disk, input)?.map(|id| (id, input)));
        }
        let mut paths: Vec<PathBuf> = Vec::new();
        for output in outputs {
            let path = resolve(disk, output)?;
            if let Some(at) = paths.iter().position(|other| clash(&path, other)) {
                return Err(Error::OutputsOverlap(outputs[at].clone(), output.clone()));
            }
            require_addresses_apart(disk, &path, inputs)?;
            // Identities see through bind mounts, which paths do not.
            for ancestor in path.ancestors().filter(|_| !is_object(&path)) {
                let id = identity(disk, ancestor)?;
                if let Some((_, input)) =
                    input_ids.iter().find(|(input_id, _)| Some(*input_id) == id)
                {
                    return Err(Error::OutputInsideInput {
                        output: output.clone(),
                        input: input.to_path_buf(),
                    });
                }
            }
            match if_exists(disk.metadata(&path))? {
                Some(metadata) if !metadata.is_dir() => {
                    return Err(Error::OutputNotDirectory(output.clone()));
                }
                Some(metadata) => {
                    require_outside(disk, (metadata.dev(), metadata.ino()), output, inputs)?
                }
                None => {}
            }
            paths.push(path);
        }
        Ok(Self { disk: disk.clone(), paths })
    }

    /// Fails if a directory that the user named would become part of a backup or of a repository.
    pub fn require_outside_backups(disk: &Disk, output: &Path) -> Result<()> {
        if is_object(output) {
            return Ok(());
        }
        for outer in resolve(disk, output)?.ancestors().skip(1) {
            if holds_backups(disk, outer)? {
                return Err(Error::OutputInsideBackup {
                    output: output.into(),
                    outer: outer.into(),
                });
            }
        }
        Ok(())
    }

    /// The outputs in their order, absolute and without links.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Leaves out the outputs that have almost no room, unless fewer than `needed` would remain.
    /// Returns those.
    pub fn leave_out_full(&mut self, needed: usize) -> Result<Vec<PathBuf>> {
        let (mut roomy, mut full) = (Vec::new(), Vec::new());
        for path in &self.paths {
            let exists = |path| if_exists(Space::of(path, &self.disk)).transpose();
            let space = ancestors(path).find_map(exists).transpose()?.flatten();
            let kept_bytes = space.map_or(Ok(0), |it| room::kept_bytes(path, it, &self.disk))?;
            let needed_bytes = FREE_BYTES_MIN.max(kept_bytes + PIECE_BYTES as u64);
            let is_full = space.is_some_and(|space| space.free_bytes < needed_bytes);
            if is_full { &mut full } else { &mut roomy }.push(path.clone());
        }
        if roomy.len() < needed {
            return Ok(Vec::new());
        }
        self.paths = roomy;
        Ok(full)
    }
}

/// Like [`Outputs::check`] for a data directory and its tablespaces, which may lie in each other.
/// With `may_hold_files`, like [`Outputs::check_apart`].
pub fn cluster_outputs(
    disk: &Disk,
    outputs: &[PathBuf],
    inputs: &[PathBuf],
    may_hold_files: bool,
) -> Result<Outputs> {
    let outputs = Outputs::locate(disk, outputs, inputs, |one, other| one == other)?;
    if may_hold_files { Ok(outputs) } else { outputs.require_empty() }
}

/// Whether `directory` is a member of a repository, or a backup in any format by any tool.
pub fn holds_backups(disk: &Disk, directory: &Path) -> Result<bool> {
    let has = |name| if_exists(disk.metadata(&directory.join(name))).map(|found| found.is_some());
    if has(BEGIN)? || has(RECORD)? && has(CATALOG)? || has(MARKER)? {
        return Ok(true);
    }
    // A server that starts on a plain backup keeps the manifest. One that only tried keeps the label too.
    if !has(MANIFEST)? || has(postmaster::OPTIONS_PATH)? && !has(label::PATH)? {
        return Ok(false);
    }
    // A manifest alone may be kept anywhere, for the next incremental.
    Ok(has("PG_VERSION")?
        || has(META_DIRECTORY)?
        || disk.list(directory)?.iter().any(|name| TarArchive::parse(name).is_some()))
}

/// Creates `path` and what is missing above it, durably.
pub fn create_durably(disk: &Disk, path: &Path, mode: Mode) -> Result<()> {
    if if_exists(disk.metadata(path))?.is_none() {
        parent_to_make(path).map(|parent| create_durably(disk, parent, mode)).transpose()?;
        disk.ensure_directory(path, mode)?;
        parent_to_make(path).map(|parent| disk.sync_directory(parent)).transpose()?;
    }
    Ok(())
}

/// Another host makes the parents of a directory by itself, and our keys may not reach above it.
pub(crate) fn parent_to_make(path: &Path) -> Option<&Path> {
    path.parent().filter(|_| !is_object(path))
}

/// What lies on another host is known by its address alone.
fn require_addresses_apart(disk: &Disk, output: &Path, inputs: &[PathBuf]) -> Result<()> {
    for input in inputs.iter().filter(|input| is_object(input)) {
        let (address, (output, input)) =
            (resolve(disk, input)?, (output.to_owned(), input.clone()));
        if output.starts_with(&address) {
            return Err(Error::OutputInsideInput { output, input });
        }
        if address.starts_with(&output) {
            return Err(Error::InputInsideOutput { output, input });
        }
    }
    Ok(())
}

fn require_outside(disk: &Disk, id: (u64, u64), output: &Path, inputs: &[PathBuf]) -> Result<()> {
    for input in inputs.iter().filter(|input| !is_object(input)) {
        for ancestor in resolve(disk, input)?.ancestors() {
            if identity(disk, ancestor)? == Some(id) {
                return Err(Error::InputInsideOutput {
                    output: output.to_owned(),
                    input: input.clone(),
                });
            }
        }
    }
    Ok(())
}

/// `lost+found` and its kin aside, and the ways to those of `outputs` that lie inside it.
pub(crate) fn require_empty(disk: &Disk, path: &Path, outputs: &[PathBuf]) -> Result<()> {
    let names = disk.list(path)?;
    if names.iter().any(|name| name == MARKER) {
        return Err(Error::OutputIsRepository(path.to_owned()));
    }
    for name in names {
        let inner = path.join(&name);
        if belongs_to_filesystem(name)
            && !disk.symlink_metadata(&inner).is_ok_and(|it| it.is_file())
        {
            continue;
        }
        if !outputs.iter().any(|output| output.starts_with(&inner)) {
            return Err(Error::OutputNotEmpty(path.to_owned()));
        }
        require_empty(disk, &inner, outputs)?;
    }
    Ok(())
}

/// `path` first, up to the root or the bucket.
fn ancestors(path: &Path) -> impl Iterator<Item = &Path> {
    path.ancestors().filter(move |ancestor| is_object(ancestor) == is_object(path))
}

pub(crate) fn identity(disk: &Disk, path: &Path) -> Result<Option<(u64, u64)>> {
    Ok(if_exists(disk.metadata(path))?.map(|metadata| (metadata.dev(), metadata.ino())))
}

/// The absolute path without links that `path` will have once it is created.
pub fn resolve(disk: &Disk, path: &Path) -> Result<PathBuf> {
    if is_object(path) {
        return Ok(disk.canonicalize(path)?);
    }
    let mut resolved =
        if path.is_absolute() { PathBuf::new() } else { disk.canonicalize(".".as_ref())? };
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(resolved.pop()),
            name => {
                resolved.push(name);
                resolved = if_exists(disk.canonicalize(&resolved))?.unwrap_or(resolved);
            }
        }
    }
    Ok(resolved)
}

/// The names in `directory`, if it exists, without what the filesystem has put there. That includes
/// NFS's and FUSE's names for a file that was removed while it was open.
pub(crate) fn own_names(disk: &Disk, directory: &Path) -> Result<Vec<OsString>> {
    let is_removed = |name: &OsString| {
        [".nfs", ".fuse_hidden"].iter().any(|it| name.as_encoded_bytes().starts_with(it.as_bytes()))
    };
    let mut names = if_exists(disk.list(directory))?.unwrap_or_default();
    names.retain(|name| !belongs_to_filesystem(name) && !is_removed(name));
    Ok(names)
}
