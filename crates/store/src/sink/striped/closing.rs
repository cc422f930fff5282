//! The files that close a destination. They get their room at the start and are written in place,
//! so that neither our volumes nor another program can take it.

use std::path::Path;

use blockio::{File, Result, StagedFile};

use crate::PIECE_BYTES;
use crate::layout::{CATALOG, MANIFEST, RECORD};
use crate::sink::{Outlook, Settings};

/// For the record with its warnings, and for the entries that come unplanned, such as WAL.
const SPARE_BYTES: u64 = 512 << 10;

pub struct ClosingFiles {
    pub catalog: File,
    pub manifest: File,
    pub record: StagedFile,
}

impl ClosingFiles {
    /// With an outlook, they get room for it.
    pub fn create(directory: &Path, outlook: Option<Outlook>, settings: &Settings) -> Result<Self> {
        let (disk, mode) = (&settings.disk, settings.permissions.file());
        let files = Self {
            catalog: disk.create(&directory.join(CATALOG), mode)?,
            manifest: disk.create(&directory.join(MANIFEST), mode)?,
            record: StagedFile::create(disk, &directory.join(RECORD), mode)?,
        };
        if let Some(Outlook { entries, bytes, path_bytes }) = outlook {
            // The catalog is compressed. A manifest line with SHA-512 has 260 bytes beside its path.
            let frames = bytes / PIECE_BYTES as u64 * settings.copies as u64;
            occupy(&files.catalog, 2 * SPARE_BYTES + entries * 80 + path_bytes + frames * 64)?;
            occupy(&files.manifest, SPARE_BYTES + entries * 260 + path_bytes * 2)?;
            occupy(files.record.file(), SPARE_BYTES)?;
        }
        Ok(files)
    }
}

fn occupy(file: &File, bytes: u64) -> Result<()> {
    if file.try_allocate(0..bytes)? {
        return Ok(());
    }
    // Noise, since the filesystem may compress.
    let mut noise = vec![0; SPARE_BYTES as usize];
    fastrand::fill(&mut noise);
    (0..bytes).step_by(noise.len()).try_for_each(|offset| file.write_all(&noise, offset))
}
