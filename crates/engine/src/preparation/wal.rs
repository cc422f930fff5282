//! What a restore puts into `pg_wal`.

use std::path::Path;

use blockio::internal::limits;
use postgres::internal::timeline_of;
use postgres::wal::FileName;
use store::{Cluster, SourceKind};

use super::edits::Edited;
use super::{Preparation, Role};
use crate::Result;
use crate::history::RecoveryEnd;

/// For a recovery without a target that is to end with the backup. A standby that lags sends a
/// remote backup all the WAL that it has received, and the server would replay that too.
pub(super) fn cut_at_end(
    job: &Preparation<'_>,
    cluster: &Cluster,
    edited: &mut Edited<'_>,
) -> Result<()> {
    let (facts, size) = (job.backup.origin().cluster.as_ref(), cluster.control.wal_segment_size);
    let Some(end) = facts.and_then(|it| Some(it.last_range()?.end)) else { return Ok(()) };
    let folder = Path::new("pg_wal");
    for name in edited.names_in(folder) {
        let segment = name
            .parse::<FileName>()
            .ok()
            .filter(FileName::is_segment)
            .and_then(|it| it.segment(size));
        let Some(segment) = segment.filter(|it| it.number >= size.segment_of(end)) else {
            continue;
        };
        let (path, kept) =
            (folder.join(&name), end.0.saturating_sub(size.start_of(segment.number).0));
        if kept == 0 {
            edited.leave_out(folder.join(format!("archive_status/{name}.done")));
            edited.leave_out(path);
        } else if let Some(item) = edited.entry(&path) {
            limits::require_memory(2 * size.bytes(), "a WAL segment")?;
            let mut content = job.backup.read_small(item, size.bytes() as usize)?;
            content.iter_mut().skip(kept as usize).for_each(|byte| *byte = 0);
            edited.put(path, content);
        }
    }
    Ok(())
}

/// For a server that recovers.
pub(super) fn supply(job: &Preparation<'_>, edited: &mut Edited<'_>) {
    let folder = Path::new("pg_wal");
    if let Some(replay) = job.replay {
        for (timeline, text) in &replay.plan.histories {
            let path = folder.join(FileName::of_history(*timeline).as_str());
            // The source's own is the very file, which the archive may get one day.
            if edited.entry(&path).is_none() {
                edited.put(path, text.clone().into());
            }
        }
        for (name, content) in &replay.segments {
            edited.put(folder.join(name.as_str()), content.clone());
        }
    }
    let names = edited.names_in(folder).into_iter().filter_map(|name| name.parse().ok());
    let names: Vec<FileName> = names.collect();
    let last = names.iter().filter(|name| name.is_segment()).max();
    let open = last.filter(|last| is_streamed_into(last, job));
    // Or the server would archive an unfinished segment under the name of the whole one.
    for name in &names {
        edited.leave_out(folder.join(format!("archive_status/{name}.ready")));
        let status = folder.join(format!("archive_status/{name}.done"));
        if Some(name) == open {
            edited.leave_out(status);
        } else if edited.entry(&status).is_none() {
            edited.put(status, Vec::new());
        }
    }
}

/// Whether a standby goes on with its `last` segment. If it is promoted there, it has to archive
/// that as a `.partial` file.
fn is_streamed_into(last: &FileName, job: &Preparation<'_>) -> bool {
    let Some(replay) = job.replay else { return false };
    let is_supplied = replay.segments.iter().any(|(name, _)| name == last);
    job.options.role == Role::Standby
        && replay.plan.end == RecoveryEnd::EndOfWal
        && timeline_of(last) == replay.plan.timeline
        && (is_supplied || job.backup.origin().kind != SourceKind::Primary)
}
