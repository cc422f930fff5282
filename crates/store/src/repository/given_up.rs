//! What was given up, mostly by `expire`: empty files in each member's `given-up`, named for it.

use std::collections::BTreeSet;
use std::fmt;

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
    /// The WAL of a timeline before this position, but for what makes kept backups consistent.
    Wal(Timeline, Lsn),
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
            repository.publish(&member.join(FOLDER).join(self.to_string()), b"\n")
        })
    }

    /// Removes it, once a later one says more. One that stays does no harm.
    pub fn forget(&self, repository: &Repository) {
        for member in repository.present() {
            let _ = repository.disk.remove_file(&member.join(FOLDER).join(self.to_string()));
        }
    }

    /// Whether it explains why the archive lacks `segment`.
    pub fn has_expired(&self, segment: Segment, size: SegmentSize) -> bool {
        matches!(self, Self::Wal(timeline, end)
            if *timeline == segment.timeline && size.start_of(segment.number) < *end)
    }

    /// Gives every member what only others have.
    pub fn spread(repository: &Repository) -> Result<()> {
        Self::read(repository)?.iter().try_for_each(|given_up| given_up.write(repository))
    }

    fn parse(name: &str) -> Option<Self> {
        let [timeline, kind, end] = Vec::from_iter(name.split('.'))[..] else {
            return BackupId::generated(name).map(Self::Backup);
        };
        let timeline = Timeline(u32::from_str_radix(timeline, 16).ok()?);
        let end = Lsn(u64::from_str_radix(end, 16).ok()?);
        match kind {
            "timeline" => Some(Self::Timeline(timeline, end)),
            "wal" => Some(Self::Wal(timeline, end)),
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
            Self::Wal(timeline, end) => write!(f, "{:08X}.wal.{:016X}", timeline.0, end.0),
            Self::Backup(id) => id.fmt(f),
        }
    }
}
