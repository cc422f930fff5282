//! A volume as it lies on disk, which may be less than the catalog says.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use blockio::{Disk, if_exists};

use super::super::{DefectText, Overview};
use crate::catalog::{SizeAndCrc, Volume};
use crate::encryption::Layout;
use crate::{Error, Result};

pub struct FoundVolume {
    /// Where it should be.
    pub path: PathBuf,
    /// Its length on disk, or why it has none.
    pub size: std::result::Result<u64, String>,
    /// It could not be measured, and is taken to be whole until a read shows more.
    pub has_trouble: bool,
    /// A read has met trouble. Each may be a long time-out, so parity is then asked first.
    pub has_failed: AtomicBool,
    /// Present if it is encrypted, with its header once that has been read: as the file has it, and
    /// as parity has it.
    pub encrypted: Option<(Layout, [OnceLock<Vec<u8>>; 2])>,
    pub whole: SizeAndCrc,
}

impl FoundVolume {
    /// `path` is absent if its destination is. What is wrong goes to the defects of `overview`.
    pub fn measure(
        volume: &Volume,
        path: Option<PathBuf>,
        overview: &Overview,
        disk: &Disk,
    ) -> Result<Self> {
        let (defects, mut has_trouble) = (&overview.defects, false);
        let mut destinations = overview.record.iter().flat_map(|it| &it.destinations);
        let recorded = destinations.nth(volume.destination).map_or(Path::new(""), |it| &it.path);
        let size = match &path {
            None => Err(format!("it needs the destination {recorded:?}, which is not available")),
            Some(path) => match if_exists(disk.metadata(path)) {
                Ok(Some(found)) => Ok(found.len()),
                Ok(None) => {
                    let missing = || DefectText::NoVolume(path, volume.bytes());
                    defects.add_damage(missing());
                    Err(missing().to_string())
                }
                Err(trouble) => {
                    defects.add(&trouble.into());
                    has_trouble = true;
                    Ok(volume.bytes())
                }
            },
        };
        let path = path.unwrap_or_else(|| recorded.join(&volume.name));
        if let Some(size) = size.as_ref().ok().filter(|size| **size != volume.bytes()) {
            defects.add(&Error::damaged(&path, DefectText::Size(*size, volume.bytes())));
        }
        let encrypted = volume.encrypted.map(|whole| {
            let content_bytes = volume.frames.iter().map(|frame| u64::from(frame.bytes)).sum();
            Layout::new(whole.bytes, content_bytes)
                .map(|layout| (layout, Default::default()))
                .ok_or_else(|| Error::damaged(&path, "its size does not fit its frames"))
        });
        let (encrypted, whole) = (encrypted.transpose()?, volume.whole());
        Ok(Self { path, size, has_trouble, has_failed: has_trouble.into(), encrypted, whole })
    }

    /// The part of the file that holds `range` of its content.
    pub fn stored(&self, range: Range<u64>) -> Range<u64> {
        self.encrypted.as_ref().map_or(range.clone(), |(layout, _)| layout.stored(range))
    }

    /// Whether the file is there, and reaches the end of `range`.
    pub fn has(&self, range: &Range<u64>) -> bool {
        self.size.as_ref().is_ok_and(|size| range.end <= *size)
    }

    /// Why it lacks a range that it does not [have](Self::has).
    pub fn lack(&self) -> String {
        self.size.clone().err().unwrap_or_else(|| format!("{:?} is cut short", self.path))
    }
}
