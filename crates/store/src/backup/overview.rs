//! What a directory holds: which format, whether it is complete, and where its other parts are.

use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};

use blockio::{Disk, if_exists};
use postgres::SystemIdentifier;
use postgres::label::Start;
use postgres::manifest::{Digest, Manifest};

use super::{Defect, Defects};
use crate::catalog::{self, BackupCatalog};
use crate::digest::Digesting;
use crate::error::first_whole;
use crate::layout::{CATALOG, MANIFEST, META_DIRECTORY, RECORD};
use crate::stream::ObservedReader;
use crate::{Error, Format, Record, Result, record};

const READ_BYTES: usize = 256 << 10;

/// A complete backup, as far as its commit record tells.
pub struct Overview {
    /// The directory that was given.
    pub path: PathBuf,
    /// Its container.
    pub format: Format,
    /// Our record; absent if PostgreSQL's tools wrote the backup.
    pub record: Option<Record>,
    /// The commit record of a plain or tar backup.
    pub manifest: Option<Manifest>,
    /// Where each destination is now, if it was found.
    pub located: Vec<Option<PathBuf>>,
    /// The record of the last input, in a backup that pg_combinebackup made.
    carried: Option<Record>,
    /// Places that could not be read, in which a destination that was not found may lie.
    pub(crate) unreachable: Vec<PathBuf>,
    pub(crate) has_lost_metadata: bool,
    pub(crate) defects: Defects,
}

impl Overview {
    /// Before the reader of `format` has filled it in.
    pub(crate) fn new(path: &Path, format: Format) -> Self {
        Self {
            path: path.to_owned(),
            format,
            record: None,
            manifest: None,
            located: vec![Some(path.to_owned())],
            carried: None,
            unreachable: Vec::new(),
            has_lost_metadata: false,
            defects: Defects::default(),
        }
    }

    /// Names the state of the source that the backup holds.
    pub fn state_id(&self) -> Digest {
        match &self.record {
            Some(record) => record.state_id,
            None => self.manifest.as_ref().expect("one of the two commits").checksum,
        }
    }

    /// Whether an incremental backup that names `state_id` as its parent applies to this one.
    pub fn holds(&self, state_id: Digest) -> bool {
        // A child that saw only the manifest names that.
        let own = self.record.iter().flat_map(|record| [record.state_id, record.manifest_checksum]);
        let ranges = self.manifest.as_ref().map(|manifest| &manifest.wal_ranges);
        let carried = self.carried.iter().filter(|carried| {
            carried.origin.cluster.as_ref().map(|facts| &facts.wal_ranges) == ranges
        });
        own.chain(self.manifest.iter().map(|manifest| manifest.checksum))
            .chain(carried.map(|carried| carried.state_id))
            .any(|held| held == state_id)
    }

    /// The cluster, if the backup names it, and where recovery begins.
    pub fn position(&self) -> Option<(Option<SystemIdentifier>, Start)> {
        match (&self.record, &self.manifest) {
            (Some(record), _) => record.origin.cluster.as_ref().map(|facts| {
                let start = Start { lsn: facts.start_lsn, timeline: facts.timeline };
                (Some(facts.system_identifier), start)
            }),
            (None, manifest) => {
                let manifest = manifest.as_ref()?;
                Some((manifest.system_identifier, manifest.start()?))
            }
        }
    }

    /// What has been found wrong so far.
    pub fn defects(&self) -> Vec<Defect> {
        self.defects.all()
    }

    /// Those of its defects that are only trouble with reading.
    #[doc(hidden)]
    pub fn troubles(&self) -> Vec<Defect> {
        self.defects.troubles()
    }

    /// Reads the commit record of a plain or tar backup, and our record if it has one.
    pub(crate) fn read_unstriped(&mut self, disk: &Disk) -> Result<()> {
        let (manifest_path, meta) = (self.path.join(MANIFEST), self.path.join(META_DIRECTORY));
        if if_exists(disk.metadata(&manifest_path))?.is_none() {
            // A server leaves the one, and a restore the other.
            for name in [postgres::postmaster::OPTIONS_PATH, "recovery.signal"] {
                if if_exists(disk.metadata(&self.path.join(name)))?.is_some() {
                    return Err(Error::LiveCluster(self.path.clone()));
                }
            }
            return Err(Error::Incomplete { path: self.path.clone(), commit_record: MANIFEST });
        }
        let (manifest, sha256) = read_manifest(disk, &manifest_path)?;
        if if_exists(disk.metadata(&meta))?.is_some() {
            match record::read_checksummed::<Record>(disk, &meta.join(RECORD)) {
                Ok(record) if record.manifest_checksum == manifest.checksum => {
                    if record.manifest_sha256 != sha256 {
                        self.defects
                            .add(&Error::damaged(&manifest_path, "its last line was changed"));
                    }
                    self.record = Some(record);
                }
                Ok(_) if manifest.find(&Path::new(META_DIRECTORY).join(RECORD)).is_none() => {
                    let detail = format!("it and {MANIFEST} belong to different backups");
                    self.lose_metadata(Error::damaged(&meta.join(RECORD), detail))?;
                }
                // pg_combinebackup carries its last input's folder along, and lists it.
                Ok(stale) => match read_catalog(disk, &meta, &stale) {
                    Ok(_) => self.carried = Some(stale),
                    Err(error) => self.defects.add(&error),
                },
                Err(error @ Error::TooNew { .. }) => return Err(error),
                Err(error) => self.lose_metadata(error)?,
            }
        }
        self.manifest = Some(manifest);
        Ok(())
    }

    /// The catalog of a plain or tar backup, if it has one that is whole.
    pub(crate) fn unstriped_catalog(&mut self, disk: &Disk) -> Result<Option<BackupCatalog>> {
        let Some(record) = &self.record else { return Ok(None) };
        match read_catalog(disk, &self.path.join(META_DIRECTORY), record) {
            Ok(catalog) => Ok(Some(catalog)),
            Err(error) => self.lose_metadata(error).map(|()| None),
        }
    }

    /// The manifest is enough to restore from, so damage to our own files is only a defect.
    fn lose_metadata(&mut self, error: Error) -> Result<()> {
        match error {
            error if error.is_trouble() => return Err(error),
            error => self.defects.add(&error),
        }
        self.has_lost_metadata = true;
        Ok(())
    }
}

/// Also returns the SHA-256 of the whole file.
pub fn read_manifest(disk: &Disk, path: &Path) -> Result<(Manifest, Digest)> {
    let file = disk.open(path)?;
    let mut observed = ObservedReader::new(file.cursor(), |_| ());
    let mut input = Digesting::new(BufReader::with_capacity(READ_BYTES, &mut observed));
    match Manifest::parse(&mut input).map(|manifest| (manifest, input.finish_reading())) {
        Ok((manifest, Ok(digest))) => Ok((manifest, digest)),
        Ok((_, Err(error))) => Err(Error::in_stream(path, observed.failure.unwrap_or(error))),
        Err(error) => match observed.failure {
            Some(cause) => Err(Error::in_stream(path, cause)),
            None => Err(Error::damaged(path, error)),
        },
    }
}

/// Fails unless the file at `path` is the one that the record vouches for.
pub fn require_digest(disk: &Disk, path: &Path, expected: Digest) -> Result<()> {
    let file = disk.open(path)?;
    let input = Digesting::new(BufReader::with_capacity(READ_BYTES, file.cursor()));
    if input.finish_reading().map_err(|error| Error::in_stream(path, error))? != expected {
        return Err(Error::damaged(path, format!("it does not match its checksum in {RECORD}")));
    }
    Ok(())
}

/// Finds the first of `copies` that has this digest. `write` gets its length, and a way to copy it.
pub fn copy_whole<T>(
    disk: &Disk,
    copies: &[PathBuf],
    digest: Digest,
    write: impl FnOnce(u64, &dyn Fn(&mut dyn Write) -> Result<()>) -> Result<T>,
) -> Result<T> {
    let path = first_whole(copies, |path| require_digest(disk, path, digest).map(|()| path))?;
    let file = disk.open(path)?;
    write(file.metadata()?.len(), &|out| {
        let mut input = Digesting::new(BufReader::with_capacity(READ_BYTES, file.cursor()));
        io::copy(&mut input, out).map_err(|error| Error::in_stream(path, error))?;
        let changed = || Error::damaged(path, "it changed while it was read");
        (input.finish() == digest).then_some(()).ok_or_else(changed)
    })
}

pub fn read_catalog(disk: &Disk, directory: &Path, record: &Record) -> Result<BackupCatalog> {
    let path = directory.join(CATALOG);
    require_digest(disk, &path, record.catalog_sha256)?;
    let file = disk.open(&path)?;
    catalog::read(file.cursor()).map_err(|error| Error::in_stream(&path, error))
}
