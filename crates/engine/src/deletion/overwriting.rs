//! Whether a directory may be overwritten in place.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use blockio::{Disk, if_exists};
use postgres::wal::FileName;
use postgres::{control, incremental, tablespace};
use store::repository::Repository;
use store::sink::Overwriting;
use store::{Area, Backup};

use super::unarchived;
use crate::directory::{Holding, Neighbours, require_stopped};
use crate::refusal::Refusal;
use crate::{Result, Task};

/// What `--delta` is about to do.
pub struct Overwrite<'a> {
    pub output: &'a Path,
    pub backup: &'a Backup,
    /// The paths in the output that the restore adds to those of the backup.
    pub added: BTreeSet<&'a Path>,
    /// The folders outside the output that it changes.
    pub changed: Vec<PathBuf>,
    /// Those of them that it deletes first.
    pub cleared: Vec<PathBuf>,
    pub repository: Option<&'a Repository>,
    /// Whether the cluster's primary is gone, so that nobody will archive what a standby has.
    pub is_replacement: bool,
    pub neighbours: &'a Neighbours<'a>,
}

/// The proof that nothing is lost by overwriting a directory.
pub struct Clearance {
    overwriting: Overwriting,
    /// How many files that the backup lacks will go, and one of them.
    pub deleted: Option<(u64, PathBuf)>,
    /// Each data directory that will be changed, as it was found.
    clusters: Vec<(PathBuf, Holding)>,
}

impl Clearance {
    /// For the sink.
    pub fn overwriting(&self) -> &Overwriting {
        &self.overwriting
    }

    /// Fails if a server has run since. Call it just before the first write.
    pub(crate) fn confirm(&self, task: &Task) -> Result<()> {
        for (root, holding) in &self.clusters {
            require_stopped(root, holding, &task.disk)?;
            if Holding::of(root, &task.disk)? != *holding {
                return Err(Refusal::ServerRan(root.clone()).into());
            }
        }
        Ok(())
    }

    /// Removes the server's files from the `folder` that its `pg_wal` linked to. A disk for WAL
    /// may hold other things too.
    pub fn empty_wal_folder(&self, folder: &Path, disk: &Disk) -> Result<()> {
        let starts = ["archive_status", "summaries", "pbackup-spool", "xlogtemp.", "RECOVERY"];
        let is_the_servers = |name: &str| {
            name.parse::<FileName>().is_ok() || starts.iter().any(|start| name.starts_with(start))
        };
        for name in disk.list(folder)?.iter().filter(|it| it.to_str().is_some_and(is_the_servers)) {
            disk.remove_tree(&folder.join(name))?;
        }
        Ok(())
    }
}

/// Whether `directory` holds the cluster of `backup`, and is no backup itself.
pub fn is_copy_of(directory: &Path, backup: &Backup, task: &Task) -> bool {
    let found = Holding::of(directory, &task.disk).ok().and_then(|found| found.cluster());
    found.is_some() && found == backup.cluster().map(|cluster| cluster.control.system_identifier)
}

impl Overwrite<'_> {
    /// Fails where something would be lost by mistake.
    pub fn clear(self, task: &Task) -> Result<Clearance> {
        let (output, disk) = (self.output, &task.disk);
        let holding = Holding::of(output, disk)?;
        require_stopped(output, &holding, disk)?;
        if matches!(holding, Holding::Backups) {
            let is_plain = if_exists(disk.metadata(&output.join("PG_VERSION")))?.is_some();
            let refusal = if is_plain { Refusal::IsBackup } else { Refusal::HoldsBackups };
            return Err(refusal(output.into()).into());
        }
        let wanted = self.backup.cluster().map(|cluster| cluster.control.system_identifier);
        match (holding.cluster(), wanted) {
            (_, None) if matches!(holding, Holding::Files) || self.has(control::PATH.as_ref()) => {}
            (_, None) => return Err(Refusal::IsCluster(output.into()).into()),
            (None, Some(_)) => return Err(Refusal::NoControlFile(output.into()).into()),
            (Some(found), Some(wanted)) if found != wanted => {
                return Err(Refusal::OtherCluster { path: output.into(), found, wanted }.into());
            }
            _ if disk.symlink_metadata(&output.join("global"))?.is_symlink() => {
                return Err(Refusal::IsLink(output.join("global")).into());
            }
            _ => {}
        }
        let mut clusters = Vec::new();
        let deleted = self.look_through(&mut clusters, task)?;
        for path in self.changed.iter().map(PathBuf::as_path).chain([output]) {
            if let Some(cluster) = self.neighbours.user_of(path) {
                return Err(
                    Refusal::UsedByCluster { path: path.into(), cluster: cluster.into() }.into()
                );
            }
        }
        if let Holding::Cluster(control) = &holding {
            unarchived::require_none(
                output,
                control,
                self.backup,
                self.repository,
                self.is_replacement,
                task,
            )?;
        }
        clusters.push((output.into(), holding));
        Ok(Clearance {
            clusters,
            overwriting: Overwriting { cluster: wanted, cleared: self.cleared },
            deleted,
        })
    }

    fn has(&self, path: &Path) -> bool {
        self.backup.find(Area::Data, path).is_some()
    }

    /// Counts what will be deleted, and looks at every directory that will be changed.
    fn look_through(
        &self,
        clusters: &mut Vec<(PathBuf, Holding)>,
        task: &Task,
    ) -> Result<Option<(u64, PathBuf)>> {
        let (disk, mut pending) = (&task.disk, vec![PathBuf::new()]);
        let mut deleted: Option<(u64, PathBuf)> = None;
        while let Some(directory) = pending.pop() {
            task.stop.check()?;
            let names = disk.list(&self.output.join(&directory))?;
            let paths = names.iter().map(|name| directory.join(name));
            for path in paths.filter(|path| !blockio::internal::belongs_to_filesystem(path)) {
                let stays = self.has(&path)
                    || self.backup.cluster().is_some()
                        && self.has(&incremental::stored_path(&path))
                    || self.added.contains(path.as_path());
                if disk.symlink_metadata(&self.output.join(&path))?.is_dir() {
                    let full = self.output.join(&path);
                    let holding = Holding::of(&full, disk)?;
                    self.require_replaceable(&path, &holding, task)?;
                    clusters.extend((holding != Holding::Files).then_some((full, holding)));
                    pending.push(path);
                } else if !stays {
                    deleted.get_or_insert((0, path)).0 += 1;
                }
            }
        }
        Ok(deleted)
    }

    fn require_replaceable(&self, path: &Path, holding: &Holding, task: &Task) -> Result<()> {
        let full = self.output.join(path);
        let goes = |name: &str| {
            !self.has(&path.join(name)) && task.disk.symlink_metadata(&full.join(name)).is_ok()
        };
        if goes(control::PATH) {
            return Err(Refusal::HoldsCluster(full).into());
        }
        // What `combine` made keeps its record after it has become a server.
        if goes(store::RECORD) && !path.ends_with(store::META_DIRECTORY)
            || matches!(holding, Holding::Backups)
                && [store::repository::MARKER, store::MANIFEST].into_iter().any(goes)
        {
            return Err(Refusal::HoldsBackups(full).into());
        }
        if !matches!(holding, Holding::Files) {
            require_stopped(&full, holding, &task.disk)?;
        }
        if let Holding::Cluster(control) = holding {
            unarchived::require_none(&full, control, self.backup, None, false, task)?;
        }
        if self.backup.cluster().is_some() {
            return Ok(());
        }
        // Those in `pg_tblspc` are the copy's own, and go with it.
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        if tablespace::is_version_directory(name)
            && !path.starts_with("pg_tblspc")
            && !self.has(path)
        {
            return Err(Refusal::HoldsTablespace(full).into());
        }
        Ok(())
    }
}
