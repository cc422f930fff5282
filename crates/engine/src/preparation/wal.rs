//! What a restore puts into `pg_wal`.

use std::path::Path;

use postgres::internal::timeline_of;
use postgres::wal::FileName;
use store::SourceKind;

use super::edits::Edited;
use super::{Preparation, Role};
use crate::history::RecoveryEnd;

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
