//! Whether the repository's WAL of a timeline is a stopped server's, or another's.
//!
//! Two servers that fork at one point write the same history file, so only the WAL after the fork can tell.

use std::path::Path;

use blockio::if_exists;
use postgres::wal::FileName;
use postgres::{Lsn, Timeline};
use store::internal::ReceivedSegment;
use store::repository::{Fingerprint, Repository};

use crate::bounds::SEGMENT_BYTES_MAX;
use crate::configuration::FILE_BYTES_MAX;
use crate::history::HistoryFile;
use crate::survey::ArchivedFiles;
use crate::{Result, Task};

#[derive(PartialEq, Eq)]
pub enum TimelineOwner {
    /// The repository has no history file for it, and no WAL that is known to differ.
    Nobody,
    ThisServer,
    /// This file differs. If the server's WAL ends there, it may just be a standby that is behind.
    Another(FileName),
    /// The history files are the same, and no segment is in both places.
    Unknown,
}

impl TimelineOwner {
    /// `folder` is the server's `pg_wal`. Any file after its `last` segment is a recycled one.
    pub fn of(
        timeline: Timeline,
        folder: &Path,
        last: Option<&FileName>,
        repository: &Repository,
        archived: &ArchivedFiles,
        task: &Task,
    ) -> Result<Self> {
        let read = |name: &FileName, bytes_max| {
            if_exists(task.disk.read(&folder.join(name.as_str()), bytes_max))
        };
        let read_segment = |name: &FileName| match last.is_some_and(|last| name > last) {
            true => Ok(None),
            false => read(name, SEGMENT_BYTES_MAX),
        };
        let is_archived = |name: &FileName, content: &[u8]| {
            let own = Fingerprint::of(content);
            archived.get(name).into_iter().flatten().any(|copy| copy.facts.fingerprint == own)
        };
        let Some(size) = repository.wal_segment_size()? else { return Ok(Self::Nobody) };
        let name = FileName::of_history(timeline);
        let (fork, if_same, if_apart) = if timeline == Timeline(1) {
            // Every clone starts with production's WAL, so only a difference tells anything.
            (Lsn(0), Self::Nobody, Self::Nobody)
        } else if archived.contains_key(&name) {
            let text = read(&name, FILE_BYTES_MAX)?.filter(|text| is_archived(&name, text));
            let fork = text.and_then(|text| HistoryFile::parse(timeline, &text, None).ok()?.fork());
            let Some((_, fork)) = fork else { return Ok(Self::Another(name)) };
            (fork, Self::ThisServer, Self::Unknown)
        } else {
            return Ok(Self::Nobody);
        };
        let verdict = |name, agrees| Ok(if agrees { if_same } else { Self::Another(name) });

        // Newest first: earlier WAL may have come with the restore.
        for (segment, log) in ReceivedSegment::read_all(repository, size)?.iter().rev() {
            let prefix = log.prefix();
            let end = Lsn(size.start_of(segment.number).0 + prefix.bytes as u64);
            let name = FileName::of_segment(*segment, size);
            if segment.timeline == timeline
                && prefix.bytes > 0
                && end > fork
                // A receiver that has stopped leaves its log behind.
                && !archived.contains_key(&name)
                && let Some(own) = read_segment(&name)?
            {
                return verdict(
                    name,
                    own.get(..prefix.bytes).map(Fingerprint::of) == Some(prefix.fingerprint),
                );
            }
        }
        let is_on_timeline = |name: &&FileName| {
            name.is_segment() && name.segment(size).is_some_and(|it| it.timeline == timeline)
        };
        for name in archived.keys().rev().filter(is_on_timeline) {
            if let Some(own) = read_segment(name)? {
                return verdict(name.clone(), is_archived(name, &own));
            }
        }
        Ok(if_apart)
    }
}
