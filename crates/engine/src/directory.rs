//! What a directory holds, and whether a server uses it.

use std::path::{Path, PathBuf};

use blockio::{Disk, if_exists};
use nix::errno::Errno;
use nix::unistd::Pid;
use postgres::control::{self, ControlFile};
use postgres::postmaster::{self, PidFile};
use postgres::{SystemIdentifier, tablespace};
use store::internal::{Link, resolve};

use crate::Result;
use crate::refusal::Refusal;

const FILE_BYTES_MAX: usize = 1 << 20;

/// What a mount keeps at the top of its real directory. docs/reference/format.md describes them.
pub const MOUNT_FILES: [&str; 4] = [MOUNT_RECORD, MOUNT_BEGUN, MOUNT_BLOCKS, MOUNT_LOG];
pub const MOUNT_RECORD: &str = "pbackup-mount.json";
pub const MOUNT_BEGUN: &str = "pbackup-mount.begun";
pub const MOUNT_BLOCKS: &str = "pbackup-mount.blocks";
pub const MOUNT_LOG: &str = "pbackup-mount.log";

/// What a directory is, not counting those below it.
#[derive(Clone, PartialEq)]
pub enum Holding {
    /// A member of a repository, or a backup in any format by any tool.
    Backups,
    /// A data directory.
    Cluster(ControlFile),
    /// One that `--delta` has not finished. No server starts on it.
    HalfRestored(SystemIdentifier),
    /// One whose control file cannot be read as such.
    DamagedCluster,
    Files,
}

impl Holding {
    /// Fails for one that a mount has not filled, which no other command may judge.
    pub fn of(directory: &Path, disk: &Disk) -> Result<Self> {
        require_filled(directory, disk)?;
        let is_directory = |found: blockio::Metadata| found.is_dir();
        let has_global =
            if_exists(disk.metadata(&directory.join("global")))?.is_some_and(is_directory);
        let read = has_global
            .then(|| if_exists(disk.read(&directory.join(control::PATH), FILE_BYTES_MAX)));
        let bytes = read.transpose()?.flatten();
        // A run that was cut off may have deleted the proof that a server had started here.
        if let Some(cluster) = bytes.as_deref().and_then(store::sink::marked_cluster) {
            return Ok(Self::HalfRestored(cluster));
        }
        Ok(match bytes {
            _ if store::holds_backups(disk, directory)? => Self::Backups,
            Some(bytes) => ControlFile::parse(&bytes).map_or(Self::DamagedCluster, Self::Cluster),
            None => Self::Files,
        })
    }

    pub fn cluster(&self) -> Option<SystemIdentifier> {
        match self {
            Self::Cluster(control) => Some(control.system_identifier),
            Self::HalfRestored(cluster) => Some(*cluster),
            _ => None,
        }
    }
}

/// Fails for the real directory of a mount, whose files have holes.
pub fn require_filled(root: &Path, disk: &Disk) -> Result<()> {
    if [MOUNT_BLOCKS, MOUNT_BEGUN]
        .iter()
        .any(|name| disk.symlink_metadata(&root.join(name)).is_ok())
    {
        fail!(
            Refused,
            "{root:?} is not yet filled\ndetail: It lies behind a mount, and its files have holes. It may have new commits.\nhint: Run the same `pbackup mount` again, and use the mount."
        );
    }
    Ok(())
}

/// Whether a process of this host runs a server on the data directory `root`.
pub fn has_server(root: &Path, disk: &Disk) -> bool {
    running_servers(disk).iter().any(|other| is_same(other, root, disk))
}

/// Whether a process of this host runs a server whose `pg_wal` is `folder`.
pub fn has_writer(folder: &Path, disk: &Disk) -> bool {
    running_servers(disk).iter().any(|root| is_same(&root.join("pg_wal"), folder, disk))
}

/// Fails if a server runs on the data directory `root`, by any path, or may.
pub fn require_stopped(root: &Path, holding: &Holding, disk: &Disk) -> Result<()> {
    // Its lock file may have been removed.
    if has_server(root, disk) {
        return Err(Refusal::ServerRuns(root.into()).into());
    }
    // No server gets past the marker, though one that tried leaves its lock file.
    if matches!(holding, Holding::HalfRestored(_)) {
        return Ok(());
    }
    let Some(text) = if_exists(disk.read(&root.join(postmaster::PID_PATH), FILE_BYTES_MAX))? else {
        return Ok(());
    };
    // Its process may be in another container, or on another host, so a missing one proves nothing.
    let pid = PidFile::parse(&text).map(|file| Pid::from_raw(file.pid.saturating_abs()));
    let runs = pid.is_ok_and(|pid| nix::sys::signal::kill(pid, None) != Err(Errno::ESRCH));
    Err(if runs { Refusal::ServerRuns } else { Refusal::ServerMayRun }(root.into()).into())
}

/// The data directories of this host that can be found, and all that each reaches through links.
pub struct Neighbours<'a> {
    /// Each place with its data directory.
    places: Vec<(PathBuf, PathBuf)>,
    disk: &'a Disk,
}

impl<'a> Neighbours<'a> {
    /// Those that a server runs on, and the `known` ones, other than `own`.
    pub fn find(own: &Path, known: &[PathBuf], disk: &'a Disk) -> Self {
        let running = running_servers(disk);
        let has_cluster = |root: &PathBuf| disk.metadata(&root.join(control::PATH)).is_ok();
        let known = known.iter().filter(|root| root.is_absolute());
        let known: Vec<_> =
            known.filter_map(|it| disk.canonicalize(it).ok()).filter(has_cluster).collect();
        let others = running.iter().chain(&known).filter(|root| !is_same(root, own, disk));
        let places = others.flat_map(|root| {
            let places =
                links(root, disk).into_iter().filter_map(|link| place_of(&link, root, disk));
            places.chain([root.clone()]).map(|place| (place, root.clone())).collect::<Vec<_>>()
        });
        Self { places: places.collect(), disk }
    }

    /// The cluster that has `path`, or something in it or around it.
    pub fn user_of(&self, path: &Path) -> Option<&Path> {
        let path = resolve(self.disk, path).ok()?;
        let holds =
            |outer: &Path, inner: &Path| inner.ancestors().any(|it| is_same(it, outer, self.disk));
        let found =
            self.places.iter().find(|(place, _)| holds(place, &path) || holds(&path, place));
        found.map(|(_, root)| root.as_path())
    }
}

/// A server's working directory is its data directory.
fn running_servers(disk: &Disk) -> Vec<PathBuf> {
    let processes = disk.list("/proc".as_ref()).unwrap_or_default();
    let root_of = |process: PathBuf| {
        let program = std::fs::read(process.join("comm")).ok()?;
        let is_server = [&b"postgres"[..], b"postmaster"].contains(&program.trim_ascii());
        is_server.then(|| disk.canonicalize(&process.join("cwd")).ok())?
    };
    let mut roots: Vec<_> =
        processes.iter().filter_map(|it| root_of(Path::new("/proc").join(it))).collect();
    roots.sort();
    roots.dedup();
    roots.retain(|root| disk.metadata(&root.join("PG_VERSION")).is_ok());
    roots
}

/// The symbolic links at the top of a data directory, and those to its tablespaces.
pub fn links(root: &Path, disk: &Disk) -> Vec<PathBuf> {
    let entries = |folder: PathBuf| {
        disk.list(&folder).unwrap_or_default().into_iter().map(move |name| folder.join(name))
    };
    let all = entries(root.into()).chain(entries(root.join("pg_tblspc")));
    all.filter(|path| disk.symlink_metadata(path).is_ok_and(|found| found.is_symlink())).collect()
}

/// The symbolic link at `path` in the data directory `root`, if that is one.
pub fn link(root: &Path, path: &Path, disk: &Disk) -> Result<Option<Link>> {
    let full = root.join(path);
    if !if_exists(disk.symlink_metadata(&full))?.is_some_and(|found| found.is_symlink()) {
        return Ok(None);
    }
    let target = tablespace::normalize(&full.with_file_name("").join(disk.read_link(&full)?));
    // We write there, so it has the form of our other outputs.
    let target = if path == "pg_wal" { resolve(disk, &target)? } else { target };
    Ok(Some(Link { path: path.into(), target }))
}

/// Other versions of PostgreSQL may share the location of a tablespace, each in a folder of its own.
fn place_of(link: &Path, root: &Path, disk: &Disk) -> Option<PathBuf> {
    let target = disk.canonicalize(link).ok()?;
    if link.parent() == Some(root) {
        return Some(target);
    }
    let major = postgres::Major::parse(&disk.read(&root.join("PG_VERSION"), FILE_BYTES_MAX).ok()?);
    let control = ControlFile::parse(&disk.read(&root.join(control::PATH), FILE_BYTES_MAX).ok()?);
    let version = major.ok().zip(control.ok());
    let folder =
        version.map(|(major, it)| tablespace::version_directory(major, it.catalog_version));
    Some(folder.map_or(target.clone(), |folder| target.join(folder)))
}

/// Identities see through links and bind mounts, which paths do not.
pub fn is_same(one: &Path, other: &Path, disk: &Disk) -> bool {
    let identity = |path| disk.metadata(path).ok().map(|found| (found.dev(), found.ino()));
    one == other || identity(one).is_some_and(|one| Some(one) == identity(other))
}
