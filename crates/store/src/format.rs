//! The stored formats, and the choice between them.
//!
//! Each has a folder with its `write` and its `read`. The writers build on `writing`, and the
//! readers on `backup`. No format uses another.

pub mod plain;
pub mod striped;
mod tar;

use std::ffi::OsString;
use std::path::Path;

use postgres::manifest::Manifest;

use self::striped::options::StripeOptions;
use crate::backup::read_manifest;
use crate::layout::{BEGIN, CATALOG, MANIFEST, RECORD, TarArchive, is_volume_name};
use crate::writing::{Sink, SinkSettings};
use crate::{Backup, Error, Format, Opener, Outputs, Overview, Result};

/// Claims `outputs`, and starts to write there.
pub fn create(outputs: &Outputs, settings: SinkSettings) -> Result<Box<dyn Sink>> {
    create_with(outputs, settings, StripeOptions::default())
}

/// The same with `options`, which only the striped format looks at.
pub fn create_with(
    outputs: &Outputs,
    settings: SinkSettings,
    options: StripeOptions,
) -> Result<Box<dyn Sink>> {
    Ok(match settings.format {
        Format::Striped => Box::new(striped::write::Striped::create(outputs, settings, options)?),
        Format::Plain => Box::new(plain::write::Plain::create(outputs, settings)?),
        Format::Tar => Box::new(tar::write::Tar::create(outputs, settings)?),
    })
}

impl Opener {
    /// Opens a backup to build on. Without its key, it has its list of files and no cluster.
    pub fn open_as_parent(&self, path: &Path) -> Result<Backup> {
        match self.open(path) {
            Err(error @ (Error::NoKey(_) | Error::WrongKey(_))) => {
                self.open_remains(path)?.ok_or(error)
            }
            result => result,
        }
    }

    /// Reads only what says what the backup at `path` is. Fails unless it is complete.
    pub fn overview(&self, path: &Path) -> Result<Overview> {
        let is_directory = self.disk.metadata(path)?.is_dir();
        let format = if is_directory { detect(&self.disk.list(path)?) } else { None };
        let mut overview = Overview::new(path, format.ok_or(Error::NotABackup(path.to_owned()))?);
        match overview.format {
            Format::Striped => striped::read::locate(self, &mut overview)?,
            Format::Plain | Format::Tar => overview.read_unstriped(&self.disk)?,
        }
        Ok(overview)
    }

    /// Reads a `backup_manifest` by itself.
    pub fn manifest(&self, path: &Path) -> Result<Manifest> {
        Ok(read_manifest(&self.disk, path)?.0)
    }

    /// Opens the backup that `path` is a destination of.
    pub fn open(&self, path: &Path) -> Result<Backup> {
        self.list(path)?.identify()
    }

    /// Opens a backup of ours without reading its cluster's key files, to see what is left of it.
    pub fn open_remains(&self, path: &Path) -> Result<Option<Backup>> {
        Ok(Some(self.list(path)?).filter(|backup| backup.record().is_some()))
    }

    fn list(&self, path: &Path) -> Result<Backup> {
        let mut overview = self.overview(path)?;
        let container = match overview.format {
            Format::Striped => striped::read::open(self, &overview)?,
            Format::Plain => plain::read::open(self, &mut overview)?,
            Format::Tar => tar::read::open(self, &mut overview)?,
        };
        Backup::new(self, overview, container)
    }
}

fn detect(names: &[OsString]) -> Option<Format> {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    if has("PG_VERSION") || has("global") {
        Some(Format::Plain)
    } else if has(BEGIN) || has(RECORD) || has(CATALOG) || names.iter().any(|it| is_volume_name(it))
    {
        Some(Format::Striped)
    } else {
        let has_archive = names.iter().any(|name| TarArchive::parse(name).is_some());
        (has_archive || has(MANIFEST) || has("pg_wal")).then_some(Format::Tar)
    }
}
