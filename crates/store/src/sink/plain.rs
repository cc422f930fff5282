//! The plain format: the tree itself.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use blockio::copy::Attempt;
use blockio::{Durability, StagedFile, SyncQueue};
use postgres::{Oid, tablespace};

use super::tree::{self, Flushed, Tree};
use super::{Contents, Lane, Packer, Settings, Sink, Written, destination, share};
use crate::catalog::Volume;
use crate::layout::{CATALOG, MANIFEST, META_DIRECTORY, RECORD};
use crate::outputs::Claim;
use crate::{
    Area, Destination, Entry, Error, Extent, Kind, Outputs, Record, Result, SourceKind, record,
};

pub struct Plain {
    // Dropped in this order: nothing may still write when the claim cleans up.
    tree: Tree,
    claim: Claim,
    root: PathBuf,
    tablespaces: HashMap<Oid, PathBuf>,
    settings: Settings,
}

impl Plain {
    pub fn create(outputs: &Outputs, settings: Settings) -> Result<Self> {
        let sync = SyncQueue::new(&settings.disk, settings.durability);
        let claim = outputs.claim(settings.permissions.directory(), &sync)?;
        let (root, locations) = outputs.paths().split_first().expect("there is an output");
        let tablespaces =
            settings.tablespaces.iter().copied().zip(locations.iter().cloned()).collect();
        Ok(Self {
            tree: Tree::new(root, &settings, sync),
            claim,
            root: root.clone(),
            tablespaces,
            settings,
        })
    }

    /// The claimed directory that `entry` goes into.
    fn output_of(&self, entry: &Entry) -> &Path {
        let oid = tablespace::split_path(&entry.path).map(|(oid, _)| oid);
        oid.and_then(|oid| self.tablespaces.get(&oid)).unwrap_or(&self.root)
    }
}

impl Sink for Plain {
    fn admit(&self, entry: &Entry) -> Result<()> {
        match entry.kind {
            Kind::Symlink(_) if self.settings.source != SourceKind::Directory => {
                Err(Error::LinkInCluster(entry.path.clone()))
            }
            _ => Ok(()),
        }
    }

    fn announce(&self, entry: &Entry) -> Result<Lane> {
        match entry.kind {
            Kind::Directory => self.tree.ensure_directory(&self.tree.path_of(entry))?,
            Kind::Tablespace(_) => {
                let location = tablespace::split_path(&entry.path)
                    .and_then(|(oid, _)| self.tablespaces.get(&oid));
                self.tree.link_directory(
                    &self.tree.path_of(entry),
                    location.expect("every tablespace is mapped"),
                )?;
            }
            // Links are made last, so that nothing is ever written through one.
            Kind::Symlink(_) | Kind::File(_) => {}
        }
        Ok(Lane::default())
    }

    fn probe_clone(&self, entry: &Entry, source: &Extent<'_>) -> Result<Attempt> {
        share::probe_clone(&self.settings.disk, self.output_of(entry), source)
    }

    fn probe_link(&self, entry: &Entry, original: &Path) -> Result<()> {
        share::probe_link(&self.settings.disk, self.output_of(entry), original)
    }

    fn link(&self, entry: &Entry, original: &Path) -> Result<bool> {
        self.tree.link_file(entry, original).map(|()| true)
    }

    fn packer(&self) -> Result<Box<dyn Packer + '_>> {
        Ok(Box::new(self.tree.packer()))
    }

    fn commit(self: Box<Self>, contents: Contents) -> Result<Written> {
        let Self { claim, tree, root, settings, .. } = *self;
        let is_bare = settings.source == SourceKind::Directory;
        let is_backup = settings.manifest && !is_bare;
        if is_backup {
            tree.ensure_directory(&root.join(META_DIRECTORY))?;
        }
        let Flushed { sync, meter, held_control, traffic } = tree.flush()?;
        let entries = || contents.entries.iter().map(|stored| &stored.cataloged.entry);
        let destinations =
            vec![destination(root.clone(), entries().map(Entry::size).sum(), &meter)];
        for entry in entries() {
            if let Kind::Symlink(target) = &entry.kind {
                settings.disk.symlink(target, &root.join(&entry.path))?;
                tree::apply_owner_and_time(
                    &settings.disk,
                    &root.join(&entry.path),
                    entry.attributes,
                )?;
            }
        }
        claim.confirm()?;
        let described = is_backup
            .then(|| describe(&root, &contents, &[], destinations.clone(), &settings, &sync));
        let described = described.transpose()?;
        sync.finish()?;
        settings.stop.check()?;
        let control = Path::new(postgres::control::PATH);
        let place = |entry: &Entry| {
            (tree::path_of(&root, &held_control, entry), entry.file().map(|file| file.size))
        };
        claim.confirm_with(
            entries().map(place).chain(described.iter().flat_map(Described::files)),
        )?;

        // Everything else is durable, so from here on the tree may start.
        if entries().any(|entry| entry.key() == (Area::Data, control) && entry.file().is_some()) {
            settings.disk.rename(&held_control, &root.join(control))?;
            if settings.durability != Durability::None {
                settings.disk.sync_directory(&root.join("global"))?;
            }
        }
        if is_bare {
            for entry in entries().rev().filter(|entry| entry.kind == Kind::Directory) {
                tree::close_directory(
                    &settings.disk,
                    &root.join(&entry.path),
                    entry.attributes,
                    settings.durability,
                )?;
            }
        }
        let record = described.map(|described| described.publish(&settings)).transpose()?;
        claim.keep()?;
        Ok(Written { record, destinations, traffic, left_out: Vec::new() })
    }
}

/// A plain or tar backup that lacks only its commit record, the manifest.
pub struct Described {
    record: Record,
    manifest: StagedFile,
}

/// Writes our metadata, and the manifest under a temporary name.
pub fn describe(
    root: &Path,
    contents: &Contents,
    volumes: &[Volume],
    destinations: Vec<Destination>,
    settings: &Settings,
    sync: &SyncQueue,
) -> Result<Described> {
    let (disk, mode, meta) =
        (&settings.disk, settings.permissions.file(), root.join(META_DIRECTORY));
    let catalog = disk.create(&meta.join(CATALOG), mode)?;
    // In our own folder, the temporary name cannot clash with a file of the cluster.
    let manifest = StagedFile::create_in(disk, &meta, &root.join(MANIFEST), mode)?;
    let digests = contents.describe(volumes, &catalog, manifest.file())?;
    sync.file(catalog)?;
    let record = contents.record(settings.id.clone(), settings, digests, destinations);
    let file = disk.create(&meta.join(RECORD), mode)?;
    file.write_all(&record::seal(&record), 0)?;
    sync.file(file)?;
    Ok(Described { record, manifest })
}

impl Described {
    /// Our own two, which must be there before it is published.
    pub fn files(&self) -> impl Iterator<Item = (PathBuf, Option<u64>)> {
        [CATALOG, RECORD]
            .into_iter()
            .map(|name| (self.manifest.file().path().with_file_name(name), None))
    }

    /// Call it when all else is durable.
    pub fn publish(self, settings: &Settings) -> Result<Record> {
        self.manifest.publish(settings.durability)?;
        Ok(self.record)
    }
}
