//! Copying backups and WAL into another repository, as they are stored and so without a key.

use std::io::Write;
use std::path::{Path, PathBuf};

use blockio::internal::if_removable;
use blockio::{Appender, Durability, File, StagedFile, Stop, SyncQueue, if_exists, in_parallel};
use postgres::manifest::Digest;

use super::{ListedBackup, Repository, StoredWal};
use crate::backup::{Volumes, copy_whole};
use crate::catalog::{self, BackupCatalog, Volume};
use crate::commit::Claim;
use crate::digest::Digesting;
use crate::error::first_whole;
use crate::format::striped;
use crate::layout::{CATALOG, MANIFEST, RECORD, guest_name, is_volume_name};
use crate::record::{Begin, with_checksum};
use crate::room::Room;
use crate::{Access, Defect, Destination, Error, Opener, Outputs, Record, Result};

/// Copies from one repository into another, which the caller has locked.
pub struct Copier<'a> {
    /// Is only read.
    pub from: &'a Repository,
    /// Is only added to.
    pub to: &'a Repository,
    /// Ends it early.
    pub stop: &'a Stop,
    /// Files at once.
    pub jobs: usize,
    /// Hears of each number of bytes that has been copied.
    pub advance: &'a (dyn Fn(u64) + Sync),
}

impl Copier<'_> {
    /// Copies one archived file, of which the source has `copies` and the target `present`, to the
    /// members that lack it. Returns its size if there was such a member.
    pub fn wal(&self, copies: &[StoredWal], present: &[StoredWal]) -> Result<Option<u64>> {
        self.stop.check()?;
        StoredWal::require_alike(copies.iter().chain(present))?;
        let members = self.to.archive().members_without(present);
        if members.is_empty() {
            return Ok(None);
        }
        let (copy, stored) =
            first_whole(copies, |copy| Ok((copy, copy.read_stored(&self.from.disk)?)))?;
        let is_elsewhere = self.from.id() != self.to.id();
        if is_elsewhere && !copy.is_encrypted && copy.name.history_of().is_none() {
            self.to.admit_encryption(false)?;
        }
        self.to.archive().put(copy, &stored, &members)?;
        Ok(Some(stored.len() as u64))
    }

    /// Fails if `listed`, which the target has, has lost a volume or a part of one.
    pub fn require_volumes(&self, listed: &ListedBackup) -> Result<()> {
        let (disk, mut bytes) = (&self.to.disk, 0u64);
        for directory in &listed.directories {
            let names = disk.list(directory)?.into_iter();
            for name in names.filter(|name| is_volume_name(name)) {
                bytes += disk.metadata(&directory.join(name))?.len();
            }
        }
        if bytes < listed.record.stored_bytes() {
            let detail = "it has lost data\nhint: Delete it from each member, and copy again.";
            return Err(Error::damaged(listed.path(), detail));
        }
        Ok(())
    }

    /// Copies a backup that the target lacks. What an earlier attempt left of it is replaced.
    pub fn backup(&self, listed: &ListedBackup) -> Result<()> {
        self.healed_backup(listed).map(drop)
    }

    /// The same. Returns what is wrong with the original, and was made up for by parity or copies.
    #[doc(hidden)]
    pub fn healed_backup(&self, listed: &ListedBackup) -> Result<Vec<Defect>> {
        let (disk, record, mode) = (&self.to.disk, &listed.record, self.to.permissions.file());
        if !record.is_encrypted() {
            self.to.admit_encryption(false)?;
        }
        let opener =
            Opener::new(&self.from.disk, self.stop, &self.from.backup_folders(), Access::Plan);
        let overview = opener.overview(listed.path())?;
        let mut catalog = striped::read::catalog(&self.from.disk, &overview, record)?;
        let groups = catalog.groups.clone();
        let originals =
            striped::read::volumes(&opener, &overview, record, &catalog.volumes, groups)?;

        // What a store will not remove has no record, and is written over.
        let is_clear = match self.to.remove_backup(&record.id) {
            Err(Error::Io(cause)) if cause.is_kept_by_store() => false,
            removed => removed.map(|()| true)?,
        };
        for folder in self.to.backup_folders().iter().filter(|_| !is_clear) {
            if_exists(if_removable(disk.remove_tree(&folder.join(record.id.as_str()))))?;
        }
        // Each destination goes to one member, so that the first volume of each keeps its number.
        let folders = self.to.backup_folders().into_iter().take(record.destinations.len());
        let mut paths: Vec<_> = folders.map(|folder| folder.join(record.id.as_str())).collect();
        let sync = SyncQueue::new(disk, Durability::Fsync);
        let (outputs, directory_mode) =
            (Outputs::check_apart(disk, &paths, &[])?, self.to.permissions.directory());
        let claim = match is_clear {
            true => Claim::new(disk, &outputs, directory_mode, &sync)?,
            false => Claim::admitting(disk, &outputs, directory_mode, &sync, || Ok(()))?.0,
        };
        // Parity groups need their destinations apart, so that `repair` can spread them again.
        let members = paths.len();
        for guest in (members..record.destinations.len()).filter(|_| record.parity() > 0) {
            let path = paths[guest % members].join(guest_name(guest));
            disk.ensure_directory(&path, directory_mode)?;
            sync.directory(paths.push_mut(path))?;
        }
        let rooms = Room::of_each(&paths, disk)?;
        for destination in 0..paths.len() {
            sync.file(Begin::new(&record.id, &paths, destination).write(disk, mode)?)?;
        }

        catalog.volumes.iter_mut().for_each(|volume| volume.destination %= paths.len());
        in_parallel(&catalog.volumes, self.jobs, |volume| {
            let _admitted = rooms[volume.destination].admit(volume.bytes())?;
            let target = disk.create(&paths[volume.destination].join(&volume.name), mode)?;
            Result::Ok(sync.file(self.volume(&originals, volume, target)?)?)
        })?;
        let digests =
            in_parallel(&paths, paths.len(), |path| self.describe(listed, &catalog, path, &sync))?;

        let place = |it: &Volume| (paths[it.destination].join(&it.name), Some(it.bytes()));
        let volumes = catalog.volumes.iter().map(place);

        let json = with_checksum(&moved(record, &paths, &catalog.volumes, digests[0]));
        let stage =
            |path: &PathBuf| StagedFile::with_content(disk, &path.join(RECORD), mode, &json);
        let records = paths.iter().map(stage).collect::<blockio::Result<_>>()?;
        claim.make_durable(sync, self.stop, volumes, records)?.commit()?;
        Ok(overview.defects())
    }

    /// Returns `target`, which is not yet synced.
    fn volume(&self, originals: &Volumes, volume: &Volume, target: File) -> Result<File> {
        target.try_allocate(0..volume.bytes().max(1))?;
        let mut target = Appender::new(target)?;
        originals.read_rebuilt(volume, |piece| {
            (self.advance)(piece.len() as u64);
            Ok(target.append(piece)?)
        })?;
        Ok(target.finish()?)
    }

    /// Writes the catalog and the manifest, and returns the digest of the first.
    fn describe(
        &self,
        listed: &ListedBackup,
        catalog: &BackupCatalog,
        path: &Path,
        sync: &SyncQueue,
    ) -> Result<Digest> {
        let fill = |name: &str, body: &dyn Fn(&mut dyn Write) -> Result<()>| {
            let file = self.to.disk.create(&path.join(name), self.to.permissions.file())?;
            let mut out = Digesting::new(file.cursor());
            body(&mut out)?;
            let digest = out.finish();
            sync.file(file)?;
            Result::Ok(digest)
        };
        let manifests: Vec<_> = listed.directories.iter().map(|it| it.join(MANIFEST)).collect();
        copy_whole(&self.from.disk, &manifests, listed.record.manifest_sha256, |_, copy| {
            fill(MANIFEST, copy)
        })?;
        fill(CATALOG, &|out| {
            let BackupCatalog { volumes, groups, entries } = catalog;
            let written = catalog::write(out, volumes, groups, entries.iter());
            written.map_err(|error| Error::in_stream(&path.join(CATALOG), error))
        })
    }
}

/// The record of the copy, whose ids are the original's.
fn moved(record: &Record, paths: &[PathBuf], volumes: &[Volume], catalog_sha256: Digest) -> Record {
    let destinations = paths.iter().enumerate().map(|(index, path)| {
        let bytes = Volume::bytes_on(volumes, index);
        Destination { path: path.clone(), bytes, bytes_per_second: 0, writers: 0, filled_up: false }
    });
    // On fewer members, two copies of a piece may lie together.
    let copies = if paths.len() < record.destinations.len() { 1 } else { record.copies };
    Record { destinations: destinations.collect(), copies, catalog_sha256, ..record.clone() }
}
