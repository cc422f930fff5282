//! The grammar of a manifest.

use std::cmp::Ordering;
use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use jiff::civil::DateTime;
use jiff::tz::Offset;

use super::lexer::Lexer;
use super::{Digest, Limits, Manifest, ManifestFile, WAL_RANGES_MAX, WalRange, check_path};
use crate::checksum::{Algorithm, Checksum};
use crate::decode::decimal;
use crate::error::{Result, invalid, quoted, require};
use crate::{SystemIdentifier, Timeline};

/// Beside one for each file. A reader keeps them all, and one path can imply two thousand.
const DIRECTORIES_MAX: usize = 100_000;

const OBJECT: [u8; 2] = *b"{}";
const ARRAY: [u8; 2] = *b"[]";

const VERSION_KEY: &str = "PostgreSQL-Backup-Manifest-Version";
const TOP_KEYS: &[&str] =
    &[VERSION_KEY, "System-Identifier", "Files", "WAL-Ranges", "Manifest-Checksum"];
const FILE_KEYS: &[&str] =
    &["Path", "Size", "Last-Modified", "Checksum-Algorithm", "Checksum", "Encoded-Path"];
const WAL_RANGE_KEYS: &[&str] = &["Timeline", "Start-LSN", "End-LSN"];

#[derive(Default)]
struct TopLevel {
    version: Option<u32>,
    system_identifier: Option<SystemIdentifier>,
    files: Option<Vec<ManifestFile>>,
    wal_ranges: Option<Vec<WalRange>>,
    checksum: Option<Digest>,
}

pub(super) fn parse(input: &mut dyn Read, limits: Limits) -> Result<Manifest> {
    let mut lexer = Lexer::new(input, limits.bytes);
    let mut top = TopLevel::default();
    let outcome = lexer.list(OBJECT, |lexer| top.read_field(lexer, limits.files));
    outcome.map_err(|error| invalid!("{error} (at byte {})", lexer.offset()))?;

    let checksum = needed(top.checksum, "Manifest-Checksum")?;
    let computed = lexer.finish()?;
    require!(
        computed == checksum,
        "the manifest's checksum is {computed}, but its last line says {checksum}"
    );
    if top.version == Some(2) {
        needed(top.system_identifier, "System-Identifier")?;
    }

    let mut files = top.files.unwrap_or_default();
    files.sort_unstable_by(|left, right| compare_checked_paths(&left.path, &right.path));
    for pair in files.windows(2) {
        let path = pair[0].path.as_os_str();
        require!(
            path != pair[1].path.as_os_str(),
            "path {} is listed twice",
            quoted(path.as_bytes())
        );
    }
    require!(
        count_directories(&files) <= files.len() + DIRECTORIES_MAX,
        "its paths imply over {DIRECTORIES_MAX} more directories than it has files"
    );
    Ok(Manifest {
        system_identifier: top.system_identifier,
        files,
        wal_ranges: top.wal_ranges.unwrap_or_default(),
        checksum,
    })
}

fn count_directories(sorted: &[ManifestFile]) -> usize {
    let (mut count, mut previous) = (0, &[][..]);
    for path in sorted.iter().map(|file| file.path.as_os_str().as_bytes()) {
        let shared = path.iter().zip(previous).take_while(|(left, right)| left == right).count();
        count += path[shared..].iter().filter(|byte| **byte == b'/').count();
        previous = path;
    }
    count
}

impl TopLevel {
    fn read_field(&mut self, lexer: &mut Lexer, files_max: usize) -> Result<()> {
        let key = lexer.key(TOP_KEYS)?;
        require!(
            self.version.is_some() || key == VERSION_KEY,
            "the first key is {key:?}, not {VERSION_KEY:?}"
        );
        require!(self.checksum.is_none(), "key {key:?} follows \"Manifest-Checksum\"");
        match key {
            VERSION_KEY => {
                let text = lexer.scalar()?;
                let version = decimal(text.as_bytes()).filter(|number| matches!(number, 1 | 2));
                let unknown = || invalid!("manifest version {} is not 1 or 2", quoted(&*text));
                set(&mut self.version, key, version.ok_or_else(unknown)?)
            }
            "System-Identifier" => set(&mut self.system_identifier, key, lexer.scalar()?.parse()?),
            "Files" => set(&mut self.files, key, array(lexer, key, files_max, file)?),
            "WAL-Ranges" => {
                set(&mut self.wal_ranges, key, array(lexer, key, WAL_RANGES_MAX, wal_range)?)
            }
            _ => set(&mut self.checksum, key, lexer.scalar()?.parse()?),
        }
    }
}

fn array<T>(
    lexer: &mut Lexer,
    key: &str,
    length_max: usize,
    element: fn(&mut Lexer) -> Result<T>,
) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    lexer.list(ARRAY, |lexer| {
        require!(elements.len() < length_max, "{key:?} has over {length_max} entries");
        elements.push(element(lexer)?);
        Ok(())
    })?;
    Ok(elements)
}

fn file(lexer: &mut Lexer) -> Result<ManifestFile> {
    let (mut plain, mut encoded, mut size, mut modified) = (None, None, None, None);
    let (mut algorithm, mut checksum) = (None::<Algorithm>, None);
    lexer.list(OBJECT, |lexer| {
        let key = lexer.key(FILE_KEYS)?;
        let text = lexer.scalar()?;
        let malformed = || invalid!("{} is not a valid {key:?}", quoted(&*text));
        match key {
            "Path" => set(&mut plain, key, text.into_owned().into_bytes()),
            "Encoded-Path" => set(&mut encoded, key, hex::decode(&*text).map_err(|_| malformed())?),
            "Size" => set(&mut size, key, decimal(text.as_bytes()).ok_or_else(malformed)?),
            "Last-Modified" => set(&mut modified, key, epoch_seconds(&text)),
            "Checksum-Algorithm" => set(&mut algorithm, key, text.parse()?),
            _ => set(&mut checksum, key, text.into_owned()),
        }
    })?;

    let path = match (plain, encoded) {
        (Some(path), None) | (None, Some(path)) => path,
        _ => {
            return Err(invalid!("a file needs exactly one of \"Path\" and \"Encoded-Path\""));
        }
    };
    check_path(&path)?;
    let checksum = match checksum {
        Some(text) => {
            Checksum::from_hex(needed(algorithm, "Checksum-Algorithm")?, text.as_bytes())?
        }
        None if matches!(algorithm, None | Some(Algorithm::None)) => None,
        None => needed(None, "Checksum")?,
    };
    Ok(ManifestFile {
        path: PathBuf::from(OsString::from_vec(path)),
        size: needed(size, "Size")?,
        modified: modified.flatten(),
        checksum,
    })
}

fn wal_range(lexer: &mut Lexer) -> Result<WalRange> {
    let (mut timeline, mut start, mut end) = (None, None, None);
    lexer.list(OBJECT, |lexer| {
        let key = lexer.key(WAL_RANGE_KEYS)?;
        let text = lexer.scalar()?;
        match key {
            "Timeline" => set(&mut timeline, key, Timeline::from_text(text.as_bytes())?),
            "Start-LSN" => set(&mut start, key, text.parse()?),
            _ => set(&mut end, key, text.parse()?),
        }
    })?;
    Ok(WalRange {
        timeline: needed(timeline, "Timeline")?,
        start: needed(start, "Start-LSN")?,
        end: needed(end, "End-LSN")?,
    })
}

/// PostgreSQL never reads the time, so text that is no time is not an error.
fn epoch_seconds(text: &str) -> Option<i64> {
    let time: DateTime = text.strip_suffix(" GMT")?.parse().ok()?;
    Some(Offset::UTC.to_timestamp(time).ok()?.as_second())
}

fn set<T>(slot: &mut Option<T>, key: &str, value: T) -> Result<()> {
    require!(slot.replace(value).is_none(), "key {key:?} appears twice");
    Ok(())
}

fn needed<T>(slot: Option<T>, key: &str) -> Result<T> {
    slot.ok_or_else(|| invalid!("key {key:?} is missing"))
}

/// Agrees with `Path::cmp` on paths that passed `check_path`, without splitting
/// them into components: a slash just has to sort before every other byte.
fn compare_checked_paths(left: &Path, right: &Path) -> Ordering {
    let (left, right) = (left.as_os_str().as_bytes(), right.as_os_str().as_bytes());
    match left.iter().zip(right).find(|(left, right)| left != right) {
        Some((b'/', _)) => Ordering::Less,
        Some((_, b'/')) => Ordering::Greater,
        Some((left, right)) => left.cmp(right),
        None => left.len().cmp(&right.len()),
    }
}
