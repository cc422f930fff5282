//! `pbackup wal-push DIR`: archiving what a dead server has left in its `pg_wal`.

use std::path::{Path, PathBuf};

use blockio::if_exists;
use postgres::wal::{self, FileName};

use crate::options::RepositoryOptions;
use crate::{Result, Task, directory, repository};

/// The files to archive, oldest first. `given` is the data directory, or its `pg_wal`.
pub fn left_in(given: &Path, repository: &RepositoryOptions, task: &Task) -> Result<Vec<PathBuf>> {
    let (disk, inside) = (&task.disk, given.join("pg_wal"));
    let folder = if disk.metadata(&inside).is_ok() { inside } else { given.into() };
    // The server would finish its segment differently, and could then never archive it.
    if directory::has_writer(&folder, disk) {
        fail!(
            Refused,
            "a server is running on {given:?}\nhint: To have it archive its WAL, run `pbackup check` with -d."
        );
    }
    let archived = repository::open(repository, task)?.archive().list()?;
    let newest = archived.keys().rfind(|name| name.is_segment());
    let statuses = if_exists(disk.list(&folder.join("archive_status")))?.unwrap_or_default();
    let has =
        |name: &FileName, status| statuses.iter().any(|it| *it == *format!("{name}.{status}"));
    let names = disk.list(&folder)?;
    let mut names =
        Vec::from_iter(names.iter().filter_map(|it| it.to_str()?.parse::<FileName>().ok()));
    if !names.iter().any(FileName::is_segment) {
        fail!(
            Usage,
            "{given:?} has no WAL\nhint: Give the server's data directory, or its pg_wal."
        );
    }
    names.sort();
    let mut left = Vec::new();
    for name in names {
        let path = folder.join(name.as_str());
        // A standby marks what it has streamed as done, whether or not its primary archived that.
        let is_owed = name.is_segment() && (!has(&name, "done") || Some(&name) > newest);
        if has(&name, "ready") || is_owed && !is_unused(&name, &path, task)? {
            left.push(path);
        }
    }
    Ok(left)
}

/// Whether it was made ahead of time, or is an old segment that waits to be used again.
fn is_unused(name: &FileName, path: &Path, task: &Task) -> Result<bool> {
    let mut header = [0; wal::HEADER_BYTES];
    task.disk.open(path)?.read_up_to(&mut header, 0)?;
    let Ok((system, size)) = wal::identify(&header) else {
        return Ok(header == [0; wal::HEADER_BYTES]);
    };
    Ok(name
        .segment(size)
        .is_some_and(|it| wal::check_header(&header, it.number, size, system).is_err()))
}
