//! The files that describe a finished tree: the catalog, the manifest and the record.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use blockio::{File, StagedFile, SyncQueue};
use compress::internal::FilterName;
use postgres::manifest::{self, Digest};

use super::{Contents, SinkSettings};
use crate::catalog::{self, Volume};
use crate::digest::Digesting;
use crate::layout::{CATALOG, MANIFEST, META_DIRECTORY, RECORD};
use crate::parity::ParityGroup;
use crate::record::{self, FORMAT_VERSION, FORMAT_VERSION_2, Provenance};
use crate::{Area, Destination, Error, Record, Result};

const WRITE_BYTES: usize = 1 << 20;

/// What binds a record to the catalog and the manifest beside it.
#[derive(Clone, Copy)]
pub struct Digests {
    manifest_checksum: Digest,
    manifest_sha256: Digest,
    catalog_sha256: Digest,
}

/// A plain or tar backup that lacks only its commit record.
pub struct Described {
    pub record: Record,
    /// The commit record, under a temporary name.
    pub manifest: StagedFile,
}

impl Described {
    /// Writes our metadata below `root`, and the manifest.
    pub fn write(
        root: &Path,
        contents: &Contents,
        volumes: &[Volume],
        destinations: Vec<Destination>,
        provenance: Option<Provenance>,
        settings: &SinkSettings,
        sync: &SyncQueue,
    ) -> Result<Self> {
        let (disk, mode, meta) =
            (&settings.disk, settings.permissions.file(), root.join(META_DIRECTORY));
        let catalog = disk.create(&meta.join(CATALOG), mode)?;
        // In our own folder, the temporary name cannot clash with a file of the cluster.
        let manifest = StagedFile::create_in(disk, &meta, &root.join(MANIFEST), mode)?;
        let digests = contents.describe(volumes, &[], &catalog, manifest.file())?;
        sync.file(catalog)?;
        let record = contents.record(settings, digests, destinations, provenance);
        let file = disk.create(&meta.join(RECORD), mode)?;
        file.write_all(&record::with_checksum(&record), 0)?;
        sync.file(file)?;
        Ok(Self { record, manifest })
    }

    /// Our own two, which must be there before it is published.
    pub fn files(&self) -> [(PathBuf, Option<u64>); 2] {
        [CATALOG, RECORD].map(|name| (self.manifest.file().path().with_file_name(name), None))
    }
}

impl Contents {
    /// Fills the two files. The same contents always give the same bytes.
    pub(crate) fn describe(
        &self,
        volumes: &[Volume],
        groups: &[ParityGroup],
        catalog: &File,
        manifest: &File,
    ) -> Result<Digests> {
        let entries = self.entries.iter().map(|stored| &stored.cataloged);
        let ((), catalog_sha256) =
            fill(catalog, |out| catalog::write(out, volumes, groups, entries))?;
        let (manifest_checksum, manifest_sha256) = fill(manifest, |out| self.write_manifest(out))?;
        Ok(Digests { manifest_checksum, manifest_sha256, catalog_sha256 })
    }

    fn write_manifest(&self, out: impl Write) -> io::Result<Digest> {
        let cluster = self.origin.cluster.as_ref();
        // The tools of 15 and 16 read only version 1, which has no system identifier.
        let identifier = cluster
            .filter(|facts| facts.major.has_summaries())
            .map(|facts| facts.system_identifier);
        let mut writer = manifest::Writer::new(out, identifier)?;
        for stored in &self.entries {
            let entry = &stored.cataloged.entry;
            // As with pg_basebackup, WAL is not listed. The catalog has its checksums.
            if entry.area == Area::Data
                && entry.file().is_some()
                && !(cluster.is_some() && entry.is_in_wal())
            {
                writer.file(&manifest::ManifestFile {
                    path: entry.path.clone(),
                    size: entry.size(),
                    modified: Some(entry.attributes.modified),
                    checksum: stored.checksum.clone(),
                })?;
            }
        }
        Ok(writer.finish(cluster.map_or(&[], |facts| &facts.wal_ranges))?.1)
    }

    /// No LSN tells two states of an ordinary directory apart, and the manifest of an incremental
    /// says nothing of unchanged content. So its id covers the catalog and the parent too.
    fn first_state_id(&self, digests: Digests) -> Digest {
        if self.origin.cluster.is_some() {
            return digests.manifest_checksum;
        }
        let parent = self.origin.parent.as_ref().map_or([0; 32], |parent| parent.state_id.0);
        Digest::of([digests.manifest_checksum.0, digests.catalog_sha256.0, parent].as_flattened())
    }

    pub(crate) fn record(
        &self,
        settings: &SinkSettings,
        digests: Digests,
        destinations: Vec<Destination>,
        provenance: Option<Provenance>,
    ) -> Record {
        let files =
            self.tree().filter(|entry| entry.area == Area::Data).filter_map(|entry| entry.file());
        let filter = settings.compression.filter_name();
        Record {
            format_version: if filter == Some(FilterName::Columns) {
                FORMAT_VERSION_2
            } else {
                FORMAT_VERSION
            },
            id: settings.id.clone(),
            state_id: self.state_id.unwrap_or_else(|| self.first_state_id(digests)),
            format: settings.format,
            codec: settings.compression.codec(),
            filter,
            compression: settings.compression.to_string(),
            recipients: settings.recipients.iter().map(ToString::to_string).collect(),
            copies: settings.copies,
            origin: self.origin.clone(),
            files: files.clone().count() as u64,
            bytes: files.map(|file| file.size).sum(),
            destinations,
            manifest_checksum: digests.manifest_checksum,
            manifest_sha256: digests.manifest_sha256,
            catalog_sha256: digests.catalog_sha256,
            provenance: provenance.map(Box::new),
            parity: None,
            resumed_bytes: None,
        }
    }
}

fn fill<T>(file: &File, body: impl FnOnce(&mut dyn Write) -> io::Result<T>) -> Result<(T, Digest)> {
    let mut cursor = file.cursor();
    let mut digesting = Digesting::new(&mut cursor);
    let mut out = BufWriter::with_capacity(WRITE_BYTES, &mut digesting);
    let result = body(&mut out).and_then(|value| out.flush().map(|()| value));
    // Dropping the writer would try a failed write again.
    drop(out.into_parts());
    let (value, digest) =
        (result.map_err(|error| Error::in_stream(file.path(), error))?, digesting.finish());
    // The file may have been given room in advance.
    file.set_len(cursor.position())?;
    Ok((value, digest))
}
