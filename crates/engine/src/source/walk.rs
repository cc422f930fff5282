//! Listing what a backup holds.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use blockio::{Disk, if_exists};
use globset::{GlobSet, GlobSetBuilder};
use postgres::exclusion::{Directory, Treatment};
use postgres::relation::RelationFile;
use postgres::tablespace::{self, Tablespace};
use postgres::{Oid, control, incremental, postmaster};
use store::internal::Provenance;
use store::{FileInfo, Kind};

use super::catalog::{ServerCatalog, TablespaceUse};
use super::cluster::SourceCluster;
use super::reader::Listed;
use super::{SourceReader, hazards};
use crate::directory::link;
use crate::{Result, WarningCode};

/// Linux's limit on a path, which is also that of a backup.
const PATH_BYTES_MAX: usize = 4095;

struct Walk<'a> {
    reader: &'a SourceReader<'a>,
    disk: &'a Disk,
    excludes: GlobSet,
    listed: Vec<Listed>,
}

/// The tablespaces that lie outside `pg_tblspc`.
pub fn tablespaces(root: &Path, disk: &Disk) -> Result<Vec<Tablespace>> {
    let mut found = Vec::new();
    for name in if_exists(disk.list(&root.join("pg_tblspc")))?.unwrap_or_default() {
        let path = Path::new("pg_tblspc").join(name);
        if let Some((oid, _)) = tablespace::split_path(&path)
            && if_exists(disk.symlink_metadata(&root.join(&path)))?
                .is_some_and(|link| link.is_symlink())
            && let Some(target) = if_exists(disk.read_link(&root.join(&path)))?
        {
            found.push(Tablespace {
                oid,
                location: tablespace::normalize(&root.join("pg_tblspc").join(target)),
            });
        }
    }
    Ok(found)
}

/// All of an ordinary directory, itself first.
pub fn directory(reader: &SourceReader<'_>) -> Result<Vec<Listed>> {
    let mut walk = Walk::new(reader)?;
    walk.listed.push(Listed::new(
        PathBuf::new(),
        Kind::Directory,
        &walk.disk.metadata(reader.root)?,
    ));
    walk.plain_files(Path::new(""))?;
    if walk.listed.len() == 1 && !reader.take.exclude.is_empty() {
        reader.task.warn(
            WarningCode::FileLeftOut,
            message!("the backup is empty\nhint: Check whether --exclude matches too much."),
        );
    }
    Ok(walk.listed)
}

/// What PostgreSQL would back up, without `pg_wal` and `global/pg_control`. A cluster has a
/// `catalog` if it runs; otherwise its unlogged tables are kept.
pub fn cluster(
    reader: &SourceReader<'_>,
    cluster: &SourceCluster,
    catalog: Option<&ServerCatalog<'_, '_>>,
) -> Result<Vec<Listed>> {
    let mut walk = Walk::new(reader)?;
    let (spaces, version) = (tablespaces(reader.root, walk.disk)?, cluster.version_directory());
    walk.note_link("pg_wal".as_ref())?;
    let mut linked = Vec::new();
    for space in &spaces {
        let inside = if_exists(walk.disk.metadata(&space.location.join(&version)))?;
        linked.extend(inside.map(|metadata| (metadata.dev(), metadata.ino())));
    }
    let use_of = |tablespace| catalog.map_or(TablespaceUse::Unknown, |it| it.use_of(tablespace));
    walk.cluster_files(
        Path::new(""),
        &Rules { spaces, version, linked, keeps_unlogged: catalog.is_none(), use_of: &use_of },
    )?;
    Ok(walk.listed)
}

struct Rules<'r> {
    spaces: Vec<Tablespace>,
    version: String,
    /// The tablespaces' directories, in case one lies inside the data directory.
    linked: Vec<(u64, u64)>,
    keeps_unlogged: bool,
    use_of: &'r dyn Fn(Oid) -> TablespaceUse,
}

impl<'a> Walk<'a> {
    fn new(reader: &'a SourceReader<'a>) -> Result<Self> {
        let mut excludes = GlobSetBuilder::new();
        for glob in &reader.take.exclude {
            excludes.add(glob.0.clone());
        }
        Ok(Self {
            reader,
            disk: &reader.task.disk,
            excludes: excludes.build().map_err(|why| error!(Usage, "{why}"))?,
            listed: Vec::new(),
        })
    }

    /// Empty if the directory has vanished.
    fn names(&self, directory: &Path) -> Result<Vec<std::ffi::OsString>> {
        self.reader.task.stop.check()?;
        if directory.as_os_str().len() > PATH_BYTES_MAX - 256 {
            fail!(
                Refused,
                "{directory:?} lies too deep for the names in it to fit a path\nhint: Leave it out with --exclude."
            );
        }
        match if_exists(self.disk.list(&self.reader.root.join(directory))) {
            // At the top of a mount it is root's, and holds nothing of ours.
            Err(error) if error.is_permission_denied() && directory.ends_with("lost+found") => {
                Ok(Vec::new())
            }
            result => Ok(result?.unwrap_or_default()),
        }
    }

    fn pass_over(&self, path: &Path, why: &str) {
        self.reader.task.warn(
            WarningCode::FileLeftOut,
            message!("{:?} is left out: {why}", self.reader.root.join(path)),
        );
    }

    /// Says whether `path` is a link, and was recorded for a replacement to make again.
    fn note_link(&self, path: &Path) -> Result<bool> {
        let links = &mut self.reader.provenance.lock().links;
        let link = link(self.reader.root, path, self.disk)?;
        let link = link.filter(|_| links.len() < Provenance::LINKS_MAX);
        Ok(link.map(|link| links.push(link)).is_some())
    }

    fn plain_files(&mut self, directory: &Path) -> Result<()> {
        let names = self.names(directory)?;
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        if has("PG_VERSION") && has(postmaster::PID_PATH) && !self.reader.take.as_directory {
            fail!(
                Refused,
                "{:?} is a running cluster\ndetail: A plain copy of it would not start.\nhint: Back it up by itself and --exclude it here, or give --as-directory.",
                self.reader.root.join(directory)
            );
        }
        for path in names.iter().map(|name| directory.join(name)) {
            let real = self.reader.root.join(&path);
            if self.excludes.is_match(&path) {
                continue;
            }
            let Some(metadata) = if_exists(self.disk.symlink_metadata(&real))? else { continue };
            let kind = if metadata.is_dir() {
                Kind::Directory
            } else if metadata.is_file() {
                let (size, sparse) =
                    (metadata.len(), metadata.blocks() * 512 + 4096 <= metadata.len());
                Kind::File(FileInfo { size, sparse, restored_size: None })
            } else if metadata.is_symlink() {
                let Some(target) = if_exists(self.disk.read_link(&real))? else { continue };
                Kind::Symlink(target)
            } else {
                self.pass_over(&path, "it is a socket, a pipe or a device");
                continue;
            };
            self.listed.push(Listed::new(path.clone(), kind, &metadata));
            if metadata.is_dir() {
                self.plain_files(&path)?;
            }
        }
        Ok(())
    }

    fn cluster_files(&mut self, directory: &Path, rules: &Rules<'_>) -> Result<()> {
        let names = self.names(directory)?;
        let all = names.iter().map(|name| name.as_os_str());
        let exclusions = Directory::new(directory, all, rules.keeps_unlogged);
        for name in &names {
            let (path, treatment) = (directory.join(name), exclusions.treatment(name));
            if treatment == Treatment::Skip
                || self.is_excluded(&path)?
                || [Path::new("pg_wal"), Path::new(control::PATH)].contains(&path.as_path())
            {
                continue;
            }
            let real = self.reader.root.join(&path);
            let Some(metadata) = if_exists(self.disk.symlink_metadata(&real))? else { continue };
            let space = rules.spaces.iter().find(|space| tablespace::link_path(space.oid) == path);
            if let Some(space) = space {
                self.tablespace(path, space, rules)?;
            } else if treatment == Treatment::EmptyDirectory && !metadata.is_file() {
                let like = if metadata.is_dir() {
                    metadata
                } else {
                    self.disk.metadata(self.reader.root)?
                };
                self.listed.push(Listed::new(path, Kind::Directory, &like));
            } else if metadata.is_dir() {
                if !rules.linked.contains(&(metadata.dev(), metadata.ino())) {
                    self.listed.push(Listed::new(path.clone(), Kind::Directory, &metadata));
                    self.cluster_files(&path, rules)?;
                }
            } else if metadata.is_symlink() && is_essential(&path) {
                fail!(
                    Refused,
                    "{real:?} is a symbolic link\ndetail: A backup of a cluster does not follow it, and a restore would not work without it.\nhint: Use a tablespace or a mount instead."
                );
            } else if !metadata.is_file() {
                // A server's socket may lie here.
                if !self.note_link(&path)? && !name.as_encoded_bytes().starts_with(b".s.PGSQL.") {
                    self.pass_over(&path, "it is a symbolic link or a special file");
                }
            } else if incremental::original_path(&path).is_some() {
                self.pass_over(&path, "PostgreSQL reserves that name for backups");
            } else {
                self.listed.push(Listed::new(path, Kind::file(metadata.len()), &metadata));
            }
        }
        Ok(())
    }

    /// Other versions of PostgreSQL may share the location, each in a folder of its own.
    fn tablespace(&mut self, link: PathBuf, space: &Tablespace, rules: &Rules<'_>) -> Result<()> {
        let inside = link.join(&rules.version);
        let Some(metadata) = if_exists(self.disk.metadata(&self.reader.root.join(&inside)))? else {
            // DROP TABLESPACE removes the folder, and then the link.
            self.reader.task.stop.sleep(std::time::Duration::from_secs(1))?;
            if if_exists(self.disk.symlink_metadata(&self.reader.root.join(&link)))?.is_some() {
                hazards::excuse_empty(
                    space,
                    &rules.version,
                    &(rules.use_of)(space.oid),
                    self.reader.task,
                )?;
                let like = self.disk.metadata(self.reader.root)?;
                self.listed.push(Listed::new(
                    link,
                    Kind::Tablespace(space.location.clone()),
                    &like,
                ));
                self.listed.push(Listed::new(inside, Kind::Directory, &like));
            }
            return Ok(());
        };
        self.listed.push(Listed::new(link, Kind::Tablespace(space.location.clone()), &metadata));
        self.is_excluded(&inside)?;
        self.listed.push(Listed::new(inside.clone(), Kind::Directory, &metadata));
        self.cluster_files(&inside, rules)
    }

    fn is_excluded(&self, path: &Path) -> Result<bool> {
        let is_excluded = self.excludes.is_match(path);
        if is_excluded && is_essential(path) {
            fail!(
                Refused,
                "--exclude matches {path:?}, without which a restore would not work\nhint: Narrow the pattern."
            );
        }
        if is_excluded && ["postgresql.conf", "pg_hba.conf"].iter().any(|name| path == *name) {
            self.pass_over(path, "--exclude matches it, so a restore needs a new one to start");
        }
        Ok(is_excluded)
    }
}

/// Whether the path is part of the cluster itself, not a log, a setting or a stray file.
fn is_essential(path: &Path) -> bool {
    const TREES: [&str; 8] = [
        "pg_commit_ts",
        "pg_logical",
        "pg_multixact",
        "pg_stat",
        "pg_twophase",
        "pg_wal",
        "pg_xact",
        "PG_VERSION",
    ];
    let (top, name) =
        (path.iter().next().unwrap_or_default(), path.file_name().unwrap_or_default());
    let is = |name: &OsStr, names: &[&str]| names.iter().any(|wanted| name == *wanted);
    if !is(top, &["base", "global", "pg_tblspc"]) {
        let is_emptied = Directory::new(Path::new(""), [].into_iter(), true).treatment(name)
            == Treatment::EmptyDirectory;
        return is(top, &TREES) || top == name && is_emptied;
    }
    let bytes = name.as_encoded_bytes();
    top == name
        || RelationFile::parse(path).is_some()
        || bytes.iter().all(u8::is_ascii_digit)
        || bytes.starts_with(b"PG_")
        || is(name, &["pg_filenode.map", "pg_control"])
}
