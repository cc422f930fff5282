//! Whose a file is that a server offers, and whether it is what its name says.
//!
//! Archiving must go on with a major that we do not know. Its header is searched for the fields
//! that every major has had, and `pg_control` has always started with the system identifier.

use std::path::Path;

use blockio::Disk;
use postgres::control::{self, ControlFile};
use postgres::wal::{self, FileName, SegmentSize};
use postgres::{Lsn, SystemIdentifier};

use super::{Repository, RepositoryError, Source};
use crate::{Error, Result};

const CONTROL_BYTES_MAX: usize = 1 << 20;
/// Three times today's header.
const SEARCHED_BYTES: usize = 120;
/// Every page magic since PostgreSQL 7.1 has had this first digit.
const MAGIC_FAMILY: u8 = 0xD;
/// The upper half of a system identifier is the time of `initdb`, here from the year 2001 on.
const EARLIEST_INITDB: u64 = 1_000_000_000;

/// What is known of where a file comes from.
#[derive(Default)]
pub struct WalOrigin {
    pub source: Option<Source>,
    /// Present for WAL pages that we can read.
    pub start: Option<Lsn>,
    /// Whether it is a history file that came without its time.
    pub is_time_estimated: bool,
}

/// That of the file at `path`, which has this `content`.
pub fn of(
    repository: &Repository,
    path: &Path,
    name: &FileName,
    content: &[u8],
) -> Result<WalOrigin> {
    let not_wal = |detail| Error::from(RepositoryError::NotWal { path: path.to_owned(), detail });
    if !name.has_pages() {
        if content.trim_ascii().is_empty() && name.history_of().is_some() {
            return Err(not_wal("it is empty".into()));
        }
        return Ok(WalOrigin { source: server_beside(repository, path)?, ..WalOrigin::default() });
    }
    if !has_known_magic(content) {
        let bound = match repository.source()? {
            Some(Source::Cluster { system_identifier, .. }) => Some(system_identifier),
            _ => None,
        };
        let beside = control_beside(&repository.disk, path).and_then(|it| identifier_in(&it));
        let source = of_unknown_major(name, content, bound, beside).map_err(not_wal)?;
        return Ok(WalOrigin { source, ..WalOrigin::default() });
    }
    let (system_identifier, size) = wal::identify(content).map_err(|it| not_wal(it.to_string()))?;
    let segment = name.segment(size).filter(|_| content.len() as u64 == size.bytes());
    let segment = segment.ok_or_else(|| {
        not_wal(format!("it has {} bytes, in a WAL with segments of {size}", content.len()))
    })?;
    wal::check_header(content, segment.number, size, system_identifier)
        .map_err(|error| not_wal(error.to_string()))?;
    let source = Some(Source::Cluster { system_identifier, wal_segment_size: size });
    Ok(WalOrigin { source, start: Some(size.start_of(segment.number)), is_time_estimated: false })
}

/// The cluster in whose `pg_wal` the file at `path` lies, as far as that can be known.
pub fn server_beside(repository: &Repository, path: &Path) -> Result<Option<Source>> {
    let Some(control) = control_beside(&repository.disk, path) else { return Ok(None) };
    let found = match ControlFile::parse(&control) {
        Ok(parsed) => Some((parsed.system_identifier, parsed.wal_segment_size)),
        Err(_) => identifier_in(&control).zip(repository.wal_segment_size()?),
    };
    Ok(found.map(|(system_identifier, wal_segment_size)| Source::Cluster {
        system_identifier,
        wal_segment_size,
    }))
}

/// Whatever else is wrong with its header.
fn has_known_magic(content: &[u8]) -> bool {
    let mut header = [0; wal::HEADER_BYTES];
    header[..2].copy_from_slice(content.get(..2).unwrap_or(&[0; 2]));
    header[32..36].copy_from_slice(&(1u32 << 24).to_le_bytes());
    wal::identify(&header).is_ok()
}

fn control_beside(disk: &Disk, path: &Path) -> Option<Vec<u8>> {
    let root = path.parent()?.parent().unwrap_or("..".as_ref());
    disk.read(&root.join(control::PATH), CONTROL_BYTES_MAX).ok()
}

fn identifier_in(bytes: &[u8]) -> Option<SystemIdentifier> {
    let number = u64::from_le_bytes(*bytes.first_chunk()?);
    (number >> 32 >= EARLIEST_INITDB).then_some(SystemIdentifier(number))
}

/// `bound` is the repository's cluster, and `beside` that of the server's `pg_control`.
fn of_unknown_major(
    name: &FileName,
    content: &[u8],
    bound: Option<SystemIdentifier>,
    beside: Option<SystemIdentifier>,
) -> std::result::Result<Option<Source>, String> {
    let size = u32::try_from(content.len()).ok().and_then(|bytes| SegmentSize::new(bytes).ok());
    let Some((size, segment)) = size.and_then(|size| Some((size, name.segment(size)?))) else {
        return Err(format!("no WAL segment of that name has {} bytes", content.len()));
    };
    let places_of = |bytes: Vec<u8>| {
        (4..SEARCHED_BYTES).step_by(4).filter(move |at| content[*at..].starts_with(&bytes))
    };
    let has = |number: u64| places_of(number.to_le_bytes().into()).next().is_some();
    let sizes = [size.bytes() as u32, wal::PAGE_BYTES as u32].map(u32::to_le_bytes).concat();
    let sizes_at = places_of(sizes).next();
    let start = size.start_of(segment.number);
    if !has(start.0) {
        // A recycled file has its new name long before it has new contents.
        if sizes_at == Some(wal::HEADER_BYTES - 8) {
            return Err(format!("the WAL segment does not start at {start}"));
        }
        if content[1] >> 4 != MAGIC_FAMILY && !beside.is_some_and(|it| has(it.0)) {
            return Err("it does not start as a WAL segment does".into());
        }
    }
    let named = [beside, bound].into_iter().flatten().find(|it| has(it.0));
    let before_sizes = sizes_at.and_then(|at| identifier_in(&content[at.checked_sub(8)?..]));
    let is_as_ever = sizes_at == Some(wal::HEADER_BYTES - 8);
    let found = named.or(before_sizes.filter(|_| is_as_ever)).or(beside).or(before_sizes);
    match (found, bound) {
        (None, Some(bound)) => Err(format!("nothing shows that it is of the cluster {bound}")),
        _ => Ok(found.map(|system_identifier| Source::Cluster {
            system_identifier,
            wal_segment_size: size,
        })),
    }
}
