//! All that a repair writes and removes.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use blockio::internal::if_removable;
use blockio::{Disk, Durability, Lock, StagedFile, if_exists};
use parking_lot::Mutex;

use super::AllWhole;
use crate::catalog::Volume;
use crate::layout::{BEGIN, CATALOG, MANIFEST, RECORD, REPAIRING, VolumeNumber, index_name};
use crate::outputs::{create_durably, own_names};
use crate::record::{Begin, guests};
use crate::room::Room;
use crate::{Error, Record, Result};

/// The directory of one destination.
pub struct RepairSite {
    pub path: PathBuf,
    /// Whether the destination has lain elsewhere so far.
    pub is_new: bool,
}

pub enum FileState {
    Whole,
    Rebuilt { bytes: u64 },
}

/// The directories of one backup, locked against another repair.
pub struct RepairSites<'a> {
    /// For each destination, unless it stays missing.
    sites: Vec<Option<RepairSite>>,
    record: &'a Record,
    disk: &'a Disk,
    is_dry: bool,
    /// The files that new directories have got.
    added: Mutex<Vec<PathBuf>>,
    _locks: Vec<Lock>,
}

/// Whether `directory` is new or empty, or has only what a repair of this backup has put there.
pub fn is_free_for(directory: &Path, record: &Record, disk: &Disk) -> Result<bool> {
    let (names, begun) =
        (own_names(disk, directory)?, own_names(disk, &directory.join(REPAIRING))?);
    Ok(begun.iter().any(|name| name == record.id.as_str())
        || begun.is_empty() && names.iter().all(|name| name == REPAIRING))
}

impl<'a> RepairSites<'a> {
    pub fn open(
        sites: Vec<Option<RepairSite>>,
        record: &'a Record,
        disk: &'a Disk,
        is_dry: bool,
    ) -> Result<Self> {
        let (mut all, mut locks) =
            (Vec::from_iter(sites.iter().flatten().filter(|_| !is_dry)), Vec::new());
        // Whoever has the old ones may make the new, and a directory goes before one inside it.
        all.sort_by_key(|site| (site.is_new, site.path.components().count()));
        for RepairSite { path, is_new } in all {
            if *is_new {
                create_durably(disk, path, record.origin.permissions.directory())?;
            }
            locks.push(
                disk.try_lock_directory(path)?.ok_or_else(|| Error::OutputInUse(path.clone()))?,
            );
        }
        let opened = Self { sites, record, disk, is_dry, added: Mutex::default(), _locks: locks };
        for (_, site) in opened.each().filter(|_| !is_dry) {
            let folder = site.path.join(REPAIRING);
            let mut left =
                own_names(disk, &folder)?.into_iter().filter(|it| StagedFile::is_staging_name(it));
            left.try_for_each(|name| disk.remove_file(&folder.join(name)))?;
            if site.is_new {
                opened.mark(site)?;
            }
        }
        Ok(opened)
    }

    pub fn get(&self, destination: usize) -> Option<&RepairSite> {
        self.sites.get(destination)?.as_ref()
    }

    pub fn each(&self) -> impl Iterator<Item = (usize, &RepairSite)> {
        self.sites.iter().enumerate().filter_map(|(at, site)| Some((at, site.as_ref()?)))
    }

    /// Lets a repair that is run again know the directory as its own.
    fn mark(&self, site: &RepairSite) -> Result<()> {
        let (disk, permissions) = (self.disk, self.record.origin.permissions);
        match disk.set_mode(&site.path, permissions.directory()) {
            Err(error) if error.is_permission_denied() => {}
            result => result?,
        }
        let folder = site.path.join(REPAIRING);
        create_durably(disk, &folder, permissions.directory())?;
        let mark = folder.join(self.record.id.as_str());
        if if_exists(disk.metadata(&mark))?.is_none() {
            disk.for_notes().create(&mark, permissions.file())?.close()?;
            disk.sync_directory(&folder)?;
        }
        Ok(())
    }

    /// Gives the file `name` the `bytes` that `fill` writes, if that succeeds.
    pub fn replace(
        &self,
        site: &RepairSite,
        name: &str,
        bytes: u64,
        fill: &dyn Fn(&mut dyn Write) -> Result<()>,
    ) -> Result<FileState> {
        if self.is_dry {
            return fill(&mut io::sink()).map(|()| FileState::Rebuilt { bytes });
        }
        let (disk, permissions) = (self.disk, self.record.origin.permissions);
        let (folder, path) = (site.path.join(REPAIRING), site.path.join(name));
        disk.ensure_directory(&folder, permissions.directory())?;
        let rooms = Room::of_each(std::slice::from_ref(&site.path), disk)?;
        let _admitted = rooms[0].admit(bytes)?;
        let staged = StagedFile::create_in(disk, &folder, &path, permissions.file())?;
        let write = |file: &blockio::File| {
            file.try_allocate(0..bytes.max(1))?;
            let mut cursor = file.cursor();
            fill(&mut cursor)?;
            Result::Ok(file.set_len(cursor.position())?)
        };
        if let Err(error) = write(staged.file()) {
            // An object has no other name, and shows only once it is published.
            if staged.file().path() != path {
                let _ = disk.remove_file(staged.file().path());
            }
            return Err(error);
        }
        let is_added = site.is_new && if_exists(disk.metadata(&path))?.is_none();
        staged.publish(Durability::Fsync)?;
        self.added.lock().extend(is_added.then_some(path));
        Ok(FileState::Rebuilt { bytes })
    }

    /// For a new directory that could not be made whole.
    pub fn abandon(&self, site: &RepairSite) {
        let added = self.added.lock();
        let own = added.iter().rev().filter(|path| path.parent() == Some(&site.path));
        own.for_each(|path| _ = self.disk.remove_file(path));
    }

    /// Removes the folders that it has written in, and each new directory that has stayed empty.
    pub fn remove_traces(&self) -> Result<()> {
        for (_, RepairSite { path, is_new }) in self.each().filter(|_| !self.is_dry) {
            let names = own_names(self.disk, path)?;
            let is_abandoned = *is_new && !names.iter().any(|name| name == BEGIN);
            // What is left in one has to stay known as ours.
            if !is_abandoned || names.iter().all(|name| name == REPAIRING) {
                if_exists(if_removable(self.disk.for_notes().remove_tree(&path.join(REPAIRING))))?;
            }
            if is_abandoned {
                // That fails for a mount point, and unless it is empty.
                let _ = self.disk.remove_directory(path);
            }
        }
        Ok(())
    }

    /// Removes and returns what is this backup's, and no longer has a use: a destination that has
    /// moved out of another, and the files of a take or a repair that was cut off.
    pub(super) fn remove_leftovers(&self, volumes: &[Volume], _: AllWhole) -> Result<Vec<PathBuf>> {
        let listed: HashSet<_> = volumes.iter().map(|it| OsStr::new(&it.name)).collect();
        let mut leftovers = Vec::new();
        for (_, RepairSite { path, .. }) in self.each() {
            leftovers.extend(self.left_by_takes(path, &listed)?);
            // A dry run has not made a new one.
            let is_there = if_exists(self.disk.metadata(path))?.is_some();
            for guest in if is_there { guests(self.disk, path)? } else { Vec::new() } {
                leftovers.extend(self.is_vacated(&guest)?.then_some(guest));
            }
        }
        if leftovers.is_empty() || self.has_links()? {
            return Ok(Vec::new());
        }
        leftovers.iter().filter(|_| !self.is_dry).try_for_each(|path| self.remove(path))?;
        Ok(leftovers)
    }

    /// A volume and its index are the proof of each other.
    fn left_by_takes(&self, directory: &Path, listed: &HashSet<&OsStr>) -> Result<Vec<PathBuf>> {
        let (names, mut left) = (own_names(self.disk, directory)?, Vec::new());
        for volume in names.iter().filter(|name| self.record.may_have_volume(name)) {
            let index = volume.to_str().and_then(VolumeNumber::in_name).map(index_name);
            if let Some(index) = index.filter(|it| names.binary_search(&it.into()).is_ok()) {
                left.extend((!listed.contains(volume.as_os_str())).then(|| directory.join(volume)));
                left.push(directory.join(index));
            }
        }
        Ok(left)
    }

    /// Whether `guest` has only files of this backup, which has no use for it.
    fn is_vacated(&self, guest: &Path) -> Result<bool> {
        let (disk, record) = (self.disk, self.record);
        let is_own = |name: &OsString| {
            record.may_have_volume(name)
                || [BEGIN, CATALOG, MANIFEST, RECORD, REPAIRING].iter().any(|it| name == it)
        };
        let is_ours = Begin::read(disk, guest).is_ok_and(|begin| begin.id == record.id)
            || is_free_for(guest, record, disk)?;
        Ok(is_ours
            && self.each().all(|(_, site)| !site.path.starts_with(guest))
            && disk.list(guest)?.iter().all(is_own))
    }

    /// We make none. Through somebody else's, the backup may need any file.
    fn has_links(&self) -> Result<bool> {
        for (_, RepairSite { path, .. }) in self.each() {
            for name in own_names(self.disk, path)? {
                if self.disk.symlink_metadata(&path.join(name))?.is_symlink() {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// A destination loses its record first, and last what shows it to be ours.
    fn remove(&self, path: &Path) -> Result<()> {
        let is_directory = self.disk.symlink_metadata(path)?.is_dir();
        let mut names = if is_directory { self.disk.list(path)? } else { Vec::new() };
        names.sort_by_key(|name| (name != RECORD, name == BEGIN || name == REPAIRING));
        names.iter().try_for_each(|name| self.remove(&path.join(name)))?;
        Ok(if is_directory {
            self.disk.remove_directory(path)
        } else {
            self.disk.remove_file(path)
        }?)
    }
}
