//! The symbolic links of a data directory, other than those to tablespaces. A backup holds none.
//!
//! A copy gets none. Any other server keeps the links that its directory had, and a replacement
//! gets those of its source, wherever no other cluster uses the target.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use blockio::internal::belongs_to_filesystem;
use blockio::{Disk, Durability, StagedFile, if_exists};
use store::internal::{Link, Provenance, create_durably};
use store::{Area, Kind, Permissions};

use super::{Preparation, Role};
use crate::bounds::SEGMENT_BYTES_MAX;
use crate::configuration::{ConfigFile, ConfigFiles, FILE_BYTES_MAX, Values};
use crate::deletion::Clearance;
use crate::{Result, Warning, WarningCode, directory};

const WAL: &str = "pg_wal";
const NOTE: &str = "pbackup-links";

/// Those that are made once the tree is written.
#[derive(Default)]
pub(super) struct Links {
    root: PathBuf,
    links: Vec<Link>,
}

impl Links {
    pub fn plan(job: &Preparation<'_>, warnings: &mut Vec<Warning>) -> Self {
        let (disk, root, role) = (&job.task.disk, &job.output, job.options.role);
        let found = directory::links(root, disk).into_iter().filter(|_| job.overwrites);
        let own = found.filter(|link| link.parent() == Some(root));
        let own =
            own.filter_map(|link| directory::link(root, link.file_name()?.as_ref(), disk).ok()?);
        let mut own: Vec<_> = own.collect();
        let noted = disk.read(&root.join(NOTE), FILE_BYTES_MAX).unwrap_or_default();
        let mut paths =
            noted.split(|byte| *byte == 0).map(|it| PathBuf::from(OsStr::from_bytes(it)));
        while let Some((path, target)) = paths.next().zip(paths.next()) {
            own.extend(own.iter().all(|it| it.path != path).then_some(Link { path, target }));
        }
        let recorded =
            job.backup.record().and_then(Provenance::of).filter(|_| role == Role::Replacement);
        let recorded = recorded.iter().flat_map(|recorded| &recorded.links);
        let recorded = recorded.filter(|link| own.iter().all(|other| other.path != link.path));
        let mut links = Vec::new();
        for link in own.iter().chain(recorded).filter(|link| has_room(job, link)) {
            match obstacle(job, link, own.contains(link)) {
                None => links.push(link.clone()),
                Some(why) => {
                    let Link { path, target } = link;
                    let becomes = if path == WAL { "becomes a directory, and " } else { "" };
                    let text =
                        message!("{} {becomes}is not linked to {target:?}: {why}", path.display());
                    warnings.push(Warning::harmless(WarningCode::LinkNotMade, text));
                }
            }
        }
        Self { root: root.clone(), links }
    }

    /// `--delta` removes the links first. With this file, a second run knows them too.
    pub fn note(&self) -> Option<(&'static str, Vec<u8>)> {
        let paths = self.links.iter().flat_map(|link| [&link.path, &link.target]);
        let text = paths.flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat());
        (!self.links.is_empty()).then(|| (NOTE, text.collect()))
    }

    pub fn write_note(&self, permissions: Permissions, disk: &Disk) -> Result<()> {
        let Some((name, text)) = self.note() else { return Ok(()) };
        let staged =
            StagedFile::with_content(disk, &self.root.join(name), permissions.file(), &text)?;
        Ok(staged.publish(Durability::Fsync)?)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.links.iter().map(|link| link.path.as_path())
    }

    /// Where `pg_wal` will be, if not in the output.
    pub fn wal(&self) -> Option<&PathBuf> {
        self.links.iter().find(|link| link.path == Path::new(WAL)).map(|link| &link.target)
    }

    /// Where `path` in the output will lead, if through a link.
    pub fn follow(&self, path: &Path) -> Option<PathBuf> {
        self.links.iter().find_map(|link| {
            let rest = path.strip_prefix(&link.path).ok()?;
            Some(link.target.components().chain(rest.components()).collect())
        })
    }

    /// Each takes the place of what the restore has put there.
    pub fn make(
        &self,
        permissions: Permissions,
        clearance: Option<&Clearance>,
        disk: &Disk,
    ) -> Result<()> {
        for Link { path, target } in &self.links {
            let link = self.root.join(path);
            if path == WAL {
                create_durably(disk, target, permissions.directory())?;
                if let Some(clearance) = clearance {
                    clearance.empty_wal_folder(target, disk)?;
                }
                copy_durably(&link, target, permissions, disk)?;
            }
            // At once, so that no server ever finds a part of it.
            let old = self.root.join("pbackup-replaced");
            if_exists(disk.rename(&link, &old))?;
            disk.symlink(target, &link)?;
            if_exists(disk.remove_tree(&old))?;
            disk.sync_directory(link.parent().unwrap_or(&self.root))?;
        }
        if clearance.is_some() && !self.links.is_empty() {
            if_exists(disk.remove_file(&self.root.join(NOTE)))?;
        }
        Ok(())
    }
}

/// No stored path may lead out of the output, or replace what the backup has.
fn has_room(job: &Preparation<'_>, link: &Link) -> bool {
    let find = |path| job.backup.find(Area::Data, path).map(|item| &item.entry.kind);
    let is_in_folder =
        link.path.parent().is_some_and(|it| it == "" || find(it) == Some(&Kind::Directory));
    link.path.components().all(|part| matches!(part, Component::Normal(_)))
        && is_in_folder
        && link.target.is_absolute()
        && (link.path == Path::new(WAL) || find(&link.path).is_none())
}

fn obstacle(job: &Preparation<'_>, link: &Link, is_own: bool) -> Option<String> {
    let (disk, target) = (&job.task.disk, &link.target);
    if job.options.role == Role::Copy {
        return Some("that may be another server's, and a copy uses no path of its source".into());
    }
    if let Some(cluster) = job.neighbours.user_of(target) {
        return Some(format!("the cluster in {cluster:?} uses that"));
    }
    let is_wal = link.path == Path::new(WAL);
    let exists = |path: &Path| disk.metadata(path).is_ok();
    let is_free = match if_exists(disk.list(target)) {
        Ok(Some(names)) => names.iter().all(belongs_to_filesystem),
        found => found.is_ok() && target.parent().is_some_and(exists),
    };
    let why = match () {
        () if is_wal && !job.options.lasts() => "this mount is to leave nothing behind",
        () if is_wal && (target.starts_with(&job.output) || job.output.starts_with(target)) => {
            "that lies in the output, or around it"
        }
        () if is_wal && (is_own || is_free) => return None,
        () if !exists(target) => "this host lacks that",
        () if is_wal => "that is not empty",
        () if !job.is_in_place && names_data_directory(target, disk) => {
            "that sets data_directory, which may be the source's"
        }
        () => return None,
    };
    Some(why.into())
}

/// Whether this host's configuration file does, or one in that directory, or one that they include.
pub(super) fn names_data_directory(path: &Path, disk: &Disk) -> bool {
    let paths = ConfigFiles::list(disk, path).ok().flatten().unwrap_or(vec![path.into()]);
    let is_read = |it: &&PathBuf| *it == path || it.extension() == Some("conf".as_ref());
    let files: Vec<_> =
        paths.iter().filter(is_read).filter_map(|it| ConfigFile::read(disk, it).ok()?).collect();
    Values::of(&files).get("data_directory").is_some()
}

fn copy_durably(from: &Path, to: &Path, permissions: Permissions, disk: &Disk) -> Result<()> {
    for name in disk.list(from)? {
        let (from, to) = (from.join(&name), to.join(&name));
        if disk.metadata(&from)?.is_dir() {
            disk.make_directory(&to, permissions.directory())?;
            copy_durably(&from, &to, permissions, disk)?;
        } else {
            let file = disk.create(&to, permissions.file())?;
            file.write_all(&disk.read(&from, SEGMENT_BYTES_MAX)?, 0)?;
            file.sync()?;
            file.close()?;
        }
    }
    Ok(disk.sync_directory(to)?)
}
