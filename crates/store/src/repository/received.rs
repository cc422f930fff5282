//! The start of a segment that `wal-receive` is still streaming: `receiving/<segment>.<log>.<part>`.
//!
//! Each connection writes a *log* of its own, which only grows, so none can harm what another has
//! reported as durable. On a disk a log is one file, and on another host each sync adds a part.
//! The logs of a segment go once the archive has all of it.

mod chunk;
mod places;
mod writer;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use blockio::internal::remove_files;
use blockio::{Stop, if_exists, in_parallel};
use jiff::Timestamp;
use postgres::wal::{FileName, Segment, SegmentSize};

use self::chunk::{ChunkHead, ChunkKind, ChunkScan, LogKey};
pub use self::writer::LogWriter;
use super::{Fingerprint, Repository, RepositoryError};
use crate::{Error, Keys, Result};

const FOLDER: &str = "receiving";
/// The largest segment, in chunks of the smallest commits.
const LOG_BYTES_MAX: usize = 4 << 30;
const PARTS_AT_ONCE: usize = 32;

/// Tells one log of a segment from another. It also starts each of its chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogId(u64);

impl LogId {
    fn random() -> Self {
        Self(fastrand::u64(1 << 63..))
    }
}

impl fmt::Display for LogId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// How much of a segment was received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReceivedPrefix {
    /// From the start of the segment.
    pub bytes: usize,
    /// Of those.
    pub fingerprint: Fingerprint,
    /// By the server's clock, it had no more until then.
    pub time: Timestamp,
}

/// What the logs of one segment hold.
pub struct ReceivedSegment {
    name: FileName,
    /// One of the longest log's files.
    path: PathBuf,
    longest: ChunkScan,
    /// The other logs, which have to agree with that.
    others: Vec<(PathBuf, ReceivedPrefix)>,
    /// Why some log may have had more.
    doubt: Option<(PathBuf, String)>,
}

#[derive(Clone)]
struct LogPart {
    segment: Segment,
    log: LogId,
    number: u32,
    path: PathBuf,
}

impl ReceivedSegment {
    /// Read them before the archive is listed: a log goes when its segment has arrived there.
    pub fn read_all(repository: &Repository, size: SegmentSize) -> Result<BTreeMap<Segment, Self>> {
        let mut logs = BTreeMap::<_, Vec<_>>::new();
        for member in repository.present() {
            for (first, scan) in logs_in(repository, member, size)? {
                logs.entry(first.segment).or_default().push((first.path, scan));
            }
        }
        let gather =
            |(segment, logs)| Some((segment, Self::of(FileName::of_segment(segment, size), logs)?));
        Ok(logs.into_iter().filter_map(gather).collect())
    }

    fn of(name: FileName, mut logs: Vec<(PathBuf, ChunkScan)>) -> Option<Self> {
        logs.sort_by_key(|(_, scan)| (scan.prefix.bytes, scan.prefix.time));
        let bytes = logs.last()?.1.prefix.bytes;
        let had_more = |(_, scan): &&(_, ChunkScan)| scan.bytes_beyond_damage > Some(bytes);
        let doubt = logs.iter().find(had_more).map(|(path, scan)| {
            (path.clone(), format!(
                "only its first {} bytes of WAL are whole, and it had more\nhint: To do without the last commits, move the files of that segment out of this folder.",
                scan.prefix.bytes
            ))
        });
        let (path, longest) = logs.pop()?;
        let others = logs.into_iter().map(|(path, scan)| (path, scan.prefix)).collect();
        Some(Self { name, path, longest, others, doubt })
    }

    /// It needs no key.
    pub fn prefix(&self) -> ReceivedPrefix {
        self.longest.prefix
    }

    /// A file that a message can name.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fails if WAL that was reported as durable is known to be lost. It needs no key.
    pub fn require_whole(&self) -> Result<()> {
        self.doubt.as_ref().map_or(Ok(()), |(path, why)| Err(Error::damaged(path, why)))
    }

    /// The segment, filled up with zeros.
    pub fn content(&self, keys: &Keys, size: SegmentSize) -> Result<Vec<u8>> {
        self.require_whole()?;
        let damaged = || Error::damaged(&self.path, "its WAL does not match its fingerprint");
        let (mut content, mut key) = (Vec::with_capacity(size.bytes() as usize), None);
        for (ChunkHead { kind, .. }, payload) in self.longest.chunks() {
            match (kind, &key) {
                (ChunkKind::Key, _) => {
                    let mut bytes = [0; 32];
                    keys.reader(payload, &self.path)?
                        .read_exact(&mut bytes)
                        .map_err(|_| damaged())?;
                    key = Some(LogKey(bytes));
                }
                (ChunkKind::Wal, Some(key)) => {
                    content.extend(key.open(content.len(), payload).ok_or_else(damaged)?)
                }
                (ChunkKind::Wal, None) => content.extend(payload),
            }
        }
        let has = |it: &ReceivedPrefix| {
            content.get(..it.bytes).map(Fingerprint::of) == Some(it.fingerprint)
        };
        if content.len() != self.prefix().bytes || !has(&self.prefix()) {
            return Err(damaged());
        }
        if let Some((other, _)) =
            self.others.iter().find(|(_, it)| *it != self.prefix() && !has(it))
        {
            return Err(RepositoryError::Conflict {
                name: self.name.clone(),
                stored: other.clone(),
            }
            .into());
        }
        content.resize(size.bytes() as usize, 0);
        Ok(content)
    }
}

/// Each with its first part.
fn logs_in(
    repository: &Repository,
    member: &Path,
    size: SegmentSize,
) -> Result<Vec<(LogPart, ChunkScan)>> {
    let (parts, mut logs) = (parts_in(repository, member, size)?, Vec::new());
    for parts in parts.chunk_by(|a, b| (a.segment, a.log) == (b.segment, b.log)) {
        let LogPart { segment, path, .. } = &parts[0];
        // Keys that cannot delete leave logs behind, and each part costs a request.
        if blockio::is_object(path)
            && repository.archive().has(&FileName::of_segment(*segment, size))?
        {
            continue;
        }
        logs.extend(scan(repository, parts, size)?.map(|scan| (parts[0].clone(), scan)));
    }
    Ok(logs)
}

/// Gives nothing if the log has gone meanwhile.
fn scan(
    repository: &Repository,
    parts: &[LogPart],
    size: SegmentSize,
) -> Result<Option<ChunkScan>> {
    let once = || {
        let read = |part: &LogPart| if_exists(repository.disk.read(&part.path, LOG_BYTES_MAX));
        let contents: Option<Vec<_>> =
            in_parallel(parts, PARTS_AT_ONCE, read)?.into_iter().collect();
        Result::Ok(contents.map(|contents| ChunkScan::of(contents.concat(), parts[0].log, size)))
    };
    let first = once()?;
    let Some(first) = first.as_ref().filter(|it| it.bytes_beyond_damage.is_some()) else {
        return Ok(first);
    };
    // The writer may have overtaken our read. Damage stays where it is.
    Ok(once()?.map(|mut second| {
        second.bytes_beyond_damage.take_if(|_| second.prefix != first.prefix);
        second
    }))
}

/// In order.
fn parts_in(repository: &Repository, member: &Path, size: SegmentSize) -> Result<Vec<LogPart>> {
    let folder = member.join(FOLDER);
    let parse = |name: &str| {
        let [segment, log, number] = Vec::from_iter(name.split('.'))[..] else { return None };
        Some(LogPart {
            segment: Segment::parse(segment.as_ref(), size)?,
            log: LogId(u64::from_str_radix(log, 16).ok()?),
            number: number.parse().ok()?,
            path: folder.join(name),
        })
    };
    let names = repository.names(&folder)?;
    let mut parts = Vec::from_iter(names.iter().filter_map(|name| parse(name.to_str()?)));
    parts.sort_by_key(|part| (part.segment, part.log, part.number));
    Ok(parts)
}

/// Whether `wal-receive` has written to the repository.
pub fn has_receiver(repository: &Repository) -> bool {
    repository.present().any(|member| repository.disk.metadata(&member.join(FOLDER)).is_ok())
}

/// Whether a disk has a log of `segment` that was written after `since`.
pub fn is_being_received(repository: &Repository, segment: &FileName, since: Timestamp) -> bool {
    let (disk, stem) = (&repository.disk, format!("{segment}."));
    let folders =
        repository.present().filter(|it| !blockio::is_object(it)).map(|it| it.join(FOLDER));
    folders.take(1).any(|folder| {
        let names = disk.list(&folder).unwrap_or_default();
        let mut logs =
            names.iter().filter(|name| name.as_encoded_bytes().starts_with(stem.as_bytes()));
        logs.any(|name| {
            disk.metadata(&folder.join(name)).is_ok_and(|it| it.mtime() > since.as_second())
        })
    })
}

/// Gives each member that takes logs as much as any has. A copy is a new log, since a receiver may
/// have the old one's file open.
pub fn spread_logs(repository: &Repository) -> Result<()> {
    let Some(size) = repository.wal_segment_size()? else { return Ok(()) };
    let (disk, members, mut all) =
        (&repository.disk, places::members_with_logs(repository), Vec::new());
    for member in &members {
        all.extend(logs_in(repository, member, size)?);
    }
    all.retain(|(_, scan)| scan.prefix.bytes > 0 || scan.bytes_beyond_damage.is_some());
    all.sort_by_key(|(_, scan)| Reverse(scan.prefix.bytes));
    for member in members {
        // Read again, so that none seems behind that a receiver is writing to.
        let (own, folder) = (logs_in(repository, member, size)?, member.join(FOLDER));
        let mut held = Vec::from_iter(&own);
        for log @ (LogPart { segment, .. }, scan) in &all {
            if held.iter().any(|(first, own)| first.segment == *segment && own.covers(scan)) {
                continue;
            }
            disk.ensure_directory(&folder, repository.permissions.directory())?;
            disk.sync_directory(member)?;
            let (name, id) = (FileName::of_segment(*segment, size), LogId::random());
            repository.publish(&folder.join(format!("{name}.{id}.0")), &scan.stored_as(id))?;
            held.push(log);
        }
    }
    Ok(())
}

/// Removes the logs that `goes` names.
pub fn remove_logs(
    repository: &Repository,
    size: SegmentSize,
    goes: impl Fn(Segment, LogId) -> bool,
    stop: &Stop,
) -> Result<()> {
    repository.present().try_for_each(|member| {
        let parts = parts_in(repository, member, size)?;
        // From the end, so that what a kill leaves is a shorter log, and not a damaged one.
        let doomed = parts.iter().rev().filter(|part| goes(part.segment, part.log));
        let paths = Vec::from_iter(doomed.map(|part| &*part.path));
        if paths.is_empty() {
            return Ok(());
        }
        if_exists(remove_files(&repository.disk.for_notes(), &member.join(FOLDER), &paths, stop))?;
        Ok(())
    })
}
