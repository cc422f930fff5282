//! What a restore puts into `pg_wal`.

use std::path::Path;

use postgres::wal::FileName;

use super::Course;
use super::edits::Edited;

/// For a server that recovers.
pub(super) fn supply(course: Option<&Course>, edited: &mut Edited<'_>) {
    let folder = Path::new("pg_wal");
    if let Some(course) = course {
        for (timeline, text) in &course.plan.histories {
            let path = folder.join(FileName::of_history(*timeline).as_str());
            // The source's own is the very file, which the archive may get one day.
            if edited.entry(&path).is_none() {
                edited.put(path, text.clone().into());
            }
        }
        for (name, content) in &course.segments {
            edited.put(folder.join(name.as_str()), content.clone());
        }
    }
    // Or the server would archive an unfinished segment under the name of the whole one.
    for name in edited.names_in(folder).iter().filter(|name| name.parse::<FileName>().is_ok()) {
        edited.leave_out(folder.join(format!("archive_status/{name}.ready")));
        let status = folder.join(format!("archive_status/{name}.done"));
        if edited.entry(&status).is_none() {
            edited.put(status, Vec::new());
        }
    }
}
