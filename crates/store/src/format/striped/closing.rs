//! The files that close a destination. They get their room at the start and are written in place,
//! so that neither our volumes nor another program can take it.

use std::ffi::OsString;
use std::path::Path;

use blockio::internal::try_reserve;
use blockio::{Disk, File, Mode, Result, StagedFile};
use parking_lot::Mutex;

use crate::PIECE_BYTES;
use crate::layout::{CATALOG, MANIFEST, RECORD};
use crate::writing::{ExpectedSize, SinkSettings};

pub const BALLAST: &str = "pbackup.ballast";
/// For the record with its warnings, and for the entries that come unplanned, such as WAL.
const SPARE_BYTES: u64 = 512 << 10;
/// A filesystem that copies on write does so in records of up to this size.
const RECORD_BYTES: u64 = 1 << 20;

pub struct ClosingFiles {
    pub catalog: File,
    pub manifest: File,
    pub record: StagedFile,
}

/// Noise that makes way for the end of the backup, on a filesystem that cannot reserve room.
/// On ZFS, even writing in place needs new room.
pub struct Ballast {
    /// With its length.
    file: Mutex<(File, u64)>,
    /// What it takes to close one volume.
    volume_bytes: u64,
}

/// What keeps the room for the files that close a destination.
pub enum ClosingRoom {
    /// The filesystem does, or there is no need.
    Usual,
    Ballast(Box<Ballast>),
    /// There was not enough, so the destination must take nothing else.
    Lacking,
}

impl ClosingFiles {
    /// Removes what a failed [`ClosingFiles::create`] has made.
    pub fn clear(directory: &Path, disk: &Disk) -> Result<()> {
        let is_closing = |name: &OsString| {
            [CATALOG, MANIFEST, BALLAST].iter().any(|it| name == it)
                || StagedFile::is_staging_name(name)
        };
        let mut names = disk.list(directory)?.into_iter().filter(is_closing);
        names.try_for_each(|name| disk.remove_file(&directory.join(name)))
    }

    /// With an expected size, they get room for it.
    pub fn create(
        directory: &Path,
        size: Option<ExpectedSize>,
        more_catalog_bytes: u64,
        settings: &SinkSettings,
    ) -> Result<(Self, ClosingRoom)> {
        let (disk, mode) = (&settings.disk, settings.permissions.file());
        let files = Self {
            catalog: disk.create(&directory.join(CATALOG), mode)?,
            manifest: disk.create(&directory.join(MANIFEST), mode)?,
            record: StagedFile::create(disk, &directory.join(RECORD), mode)?,
        };
        let Some(ExpectedSize { entries, bytes, path_bytes }) = size else {
            return Ok((files, ClosingRoom::Usual));
        };
        // The catalog is compressed. A manifest line with SHA-512 has 260 bytes beside its path.
        let frames = bytes / PIECE_BYTES as u64 * settings.copies as u64;
        let catalog_bytes = entries * 80 + path_bytes + frames * 64 + more_catalog_bytes;
        let mut unreserved_bytes = 0;
        for (file, bytes) in [
            (&files.catalog, 2 * SPARE_BYTES + catalog_bytes),
            (&files.manifest, SPARE_BYTES + entries * 260 + path_bytes * 2),
            (files.record.file(), SPARE_BYTES),
        ] {
            if !try_reserve(file, bytes)? {
                unreserved_bytes += bytes;
            }
        }
        let ballast = (unreserved_bytes > 0)
            .then(|| Ballast::create(directory, unreserved_bytes, mode, settings));
        Ok((
            files,
            ballast.transpose()?.map(Box::new).map_or(ClosingRoom::Usual, ClosingRoom::Ballast),
        ))
    }
}

impl Ballast {
    /// It covers `bytes`, and the first volume.
    fn create(directory: &Path, bytes: u64, mode: Mode, settings: &SinkSettings) -> Result<Self> {
        let file = settings.disk.create(&directory.join(BALLAST), mode)?;
        // An encrypted volume still has to take the frame that did not fit.
        let owed_bytes = if settings.recipients.is_empty() { 0 } else { PIECE_BYTES as u64 };
        let ballast = Self { file: Mutex::new((file, 0)), volume_bytes: RECORD_BYTES + owed_bytes };
        ballast.grow(bytes + ballast.volume_bytes)?;
        Ok(ballast)
    }

    pub fn cover_another_volume(&self) -> Result<()> {
        self.grow(self.volume_bytes)
    }

    fn grow(&self, bytes: u64) -> Result<()> {
        let (file, length) = &mut *self.file.lock();
        let (mut noise, end) = (vec![0; SPARE_BYTES as usize], *length + bytes);
        while *length < end {
            // The filesystem may compress, or store equal blocks once.
            fastrand::fill(&mut noise);
            file.write_all(&noise, *length)?;
            *length += SPARE_BYTES;
        }
        // Only now has a file server given the room.
        file.sync()
    }

    pub fn remove(self, disk: &Disk) -> Result<()> {
        let (file, _) = self.file.into_inner();
        // ZFS frees the blocks of a removed file at its leisure.
        file.set_len(0)?;
        file.sync()?;
        let path = file.path().to_owned();
        file.close()?;
        disk.remove_file(&path)
    }
}
