//! What was given up, mostly by `expire`: empty files in each member's `given-up`, named for it.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use postgres::wal::{Segment, SegmentSize};
use postgres::{Lsn, Timeline};

use super::Repository;
use crate::{BackupId, Result};

const FOLDER: &str = "given-up";

/// Something that is gone, or is to go, on purpose.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GivenUp {
    /// The archive's timeline, as far as it went. If it grows beyond that, it is in use after all.
    Timeline(Timeline, Lsn),
    /// A backup of such a branch. It stays for as long as another builds on it.
    Backup(BackupId),
    /// A stretch of one timeline.
    Wal(WalHole),
}

/// WAL that may be gone, but for what makes kept backups consistent. Holes sort by their ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WalHole {
    /// Its ancestors have holes of their own.
    pub timeline: Timeline,
    /// The start of the first segment after it.
    pub end: Lsn,
    /// Zero, unless this is a copy that has WAL from before it.
    pub start: Lsn,
}

impl WalHole {
    /// All of `timeline` up to `end`.
    pub fn before(timeline: Timeline, end: Lsn) -> Self {
        Self { timeline, end, start: Lsn(0) }
    }
}

impl GivenUp {
    /// All that any member has.
    pub fn read(repository: &Repository) -> Result<BTreeSet<Self>> {
        let mut all = BTreeSet::new();
        for member in repository.present() {
            let names = repository.names(&member.join(FOLDER))?;
            all.extend(names.iter().filter_map(|name| Self::parse(name.to_str()?)));
        }
        Ok(all)
    }

    /// After `Ok`, it is durable on every member that is present.
    pub fn write(&self, repository: &Repository) -> Result<()> {
        let Repository { disk, permissions, .. } = repository;
        repository.present().try_for_each(|member| {
            disk.ensure_directory(&member.join(FOLDER), permissions.directory())?;
            disk.sync_directory(member)?;
            repository.publish(&self.path_in(member), b"\n")
        })
    }

    /// Removes it, once a later one says more. One that stays does no harm.
    pub fn forget(&self, repository: &Repository) {
        for member in repository.present() {
            let _ = repository.disk.remove_file(&self.path_in(member));
        }
    }

    /// Whether it explains why the archive lacks `segment`.
    pub fn has_expired(&self, segment: Segment, size: SegmentSize) -> bool {
        matches!(self, Self::Wal(hole) if hole.timeline == segment.timeline
            && (hole.start..hole.end).contains(&size.start_of(segment.number)))
    }

    /// Gives every member what only others have.
    pub fn spread(repository: &Repository) -> Result<()> {
        let is_lacking =
            |mark: &&Self| repository.lacking(|member| mark.path_in(member)).next().is_some();
        Self::read(repository)?
            .iter()
            .filter(is_lacking)
            .try_for_each(|mark| mark.write(repository))
    }

    fn path_in(&self, member: &Path) -> PathBuf {
        member.join(FOLDER).join(self.to_string())
    }

    fn parse(name: &str) -> Option<Self> {
        let [timeline, kind, place] = Vec::from_iter(name.split('.'))[..] else {
            return BackupId::generated(name).map(Self::Backup);
        };
        let timeline = Timeline(u32::from_str_radix(timeline, 16).ok()?);
        let (start, end) = place.split_once('-').unwrap_or(("0", place));
        let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).ok().map(Lsn));
        match kind {
            "timeline" => Some(Self::Timeline(timeline, end?)),
            "wal" => Some(Self::Wal(WalHole { timeline, end: end?, start: start? })),
            _ => None,
        }
    }
}

impl fmt::Display for GivenUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Timeline(timeline, end) => {
                write!(f, "{:08X}.timeline.{:016X}", timeline.0, end.0)
            }
            Self::Wal(WalHole { timeline, end, start: Lsn(0) }) => {
                write!(f, "{:08X}.wal.{:016X}", timeline.0, end.0)
            }
            Self::Wal(WalHole { timeline, end, start }) => {
                write!(f, "{:08X}.wal.{:016X}-{:016X}", timeline.0, start.0, end.0)
            }
            Self::Backup(id) => id.fmt(f),
        }
    }
}
