//! All that a repair writes and removes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use blockio::{Disk, Durability, Lock, StagedFile, if_exists};
use parking_lot::Mutex;

use crate::catalog::Volume;
use crate::format::striped::interrupted::own_names;
use crate::layout::{BEGIN, RECORD, REPAIRING};
use crate::outputs::create_durably;
use crate::record::{Begin, guests};
use crate::room::Room;
use crate::{Error, Opener, Record, Result};

/// The directory of one destination.
pub struct RepairSite {
    pub path: PathBuf,
    /// Whether the destination has lain elsewhere so far.
    pub is_new: bool,
}

/// The directories of one backup, locked against another repair.
pub struct RepairShop<'a> {
    /// For each destination, unless it stays missing.
    pub sites: Vec<Option<RepairSite>>,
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

impl<'a> RepairShop<'a> {
    pub fn open(
        sites: Vec<Option<RepairSite>>,
        record: &'a Record,
        opener: &'a Opener,
        is_dry: bool,
    ) -> Result<Self> {
        let (disk, mut locks) = (&opener.disk, Vec::new());
        let mut all: Vec<_> = sites.iter().flatten().filter(|_| !is_dry).collect();
        // Whoever has the old ones may make the new.
        all.sort_by_key(|site| site.is_new);
        for RepairSite { path, is_new } in all {
            if *is_new {
                create_durably(disk, path, record.origin.permissions.directory())?;
            }
            locks.push(
                disk.try_lock_directory(path)?.ok_or_else(|| Error::OutputInUse(path.clone()))?,
            );
        }
        let shop = Self { sites, record, disk, is_dry, added: Mutex::default(), _locks: locks };
        for (_, site) in shop.each().filter(|_| !is_dry) {
            let folder = site.path.join(REPAIRING);
            let mut left =
                own_names(disk, &folder)?.into_iter().filter(|it| StagedFile::is_staging_name(it));
            left.try_for_each(|name| disk.remove_file(&folder.join(name)))?;
            if site.is_new {
                shop.mark(site)?;
            }
        }
        Ok(shop)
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
            disk.create(&mark, permissions.file())?.close()?;
            disk.sync_directory(&folder)?;
        }
        Ok(())
    }

    /// Gives the file `name` the `bytes` that `fill` writes, if that succeeds. Returns their number.
    pub fn replace(
        &self,
        site: &RepairSite,
        name: &str,
        bytes: u64,
        fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<Option<u64>> {
        if self.is_dry {
            return fill(&mut |_| Ok(())).map(|()| Some(bytes));
        }
        let (disk, permissions) = (self.disk, self.record.origin.permissions);
        let folder = site.path.join(REPAIRING);
        disk.ensure_directory(&folder, permissions.directory())?;
        let rooms = Room::of_each(std::slice::from_ref(&site.path), disk)?;
        let _admitted = rooms[0].admit(bytes)?;
        let staged =
            StagedFile::create_in(disk, &folder, &site.path.join(name), permissions.file())?;
        let (file, mut offset) = (staged.file(), 0);
        let filled = file.try_allocate(0..bytes.max(1)).map_err(Error::from).and_then(|_| {
            fill(&mut |content| {
                file.write_all(content, offset)?;
                offset += content.len() as u64;
                Ok(())
            })?;
            Ok(file.set_len(offset)?)
        });
        if let Err(error) = filled {
            // An object has no other name, and shows only once it is published.
            if file.path().starts_with(&folder) {
                let _ = disk.remove_file(file.path());
            }
            return Err(error);
        }
        let path = site.path.join(name);
        let is_added = site.is_new && if_exists(disk.metadata(&path))?.is_none();
        staged.publish(Durability::Fsync)?;
        self.added.lock().extend(is_added.then_some(path));
        Ok(Some(bytes))
    }

    /// For a new directory that could not be made whole.
    pub fn abandon(&self, site: &RepairSite) {
        let added = self.added.lock();
        let own = added.iter().rev().filter(|path| path.parent() == Some(&site.path));
        own.for_each(|path| _ = self.disk.remove_file(path));
    }

    /// Removes its own traces. Once all `volumes` are whole in their places, it also removes what has
    /// moved: a destination inside another, and what a killed repair had meant for another place.
    pub fn close(&self, volumes: &[Volume], is_whole: bool) -> Result<()> {
        let disk = self.disk;
        let homes: HashMap<_, _> =
            volumes.iter().map(|it| (OsStr::new(&it.name), it.destination)).collect();
        for (at, RepairSite { path, is_new }) in self.each().filter(|_| !self.is_dry) {
            let names = own_names(disk, path)?;
            let is_given_up = *is_new && !names.iter().any(|name| name == BEGIN);
            // What is left there has to stay known as ours.
            if !is_given_up || names.iter().all(|name| name == REPAIRING) {
                if_exists(disk.remove_tree(&path.join(REPAIRING)))?;
            }
            if is_given_up {
                // That fails for a mount point, and unless it is empty.
                let _ = disk.remove_directory(path);
            }
            if !is_whole {
                continue;
            }
            let mut strays =
                names.iter().filter(|it| homes.get(it.as_os_str()).is_some_and(|it| *it != at));
            strays.try_for_each(|name| disk.remove_file(&path.join(name)))?;
            for guest in guests(disk, path)?
                .into_iter()
                .filter(|it| self.each().all(|(_, site)| site.path != *it))
            {
                if Begin::read(disk, &guest).is_ok_and(|begin| begin.id != self.record.id) {
                    continue;
                }
                // Without these two, no reader counts on what is left.
                for name in [RECORD, BEGIN] {
                    if_exists(disk.remove_file(&guest.join(name)))?;
                }
                disk.remove_tree(&guest)?;
            }
        }
        Ok(())
    }
}
