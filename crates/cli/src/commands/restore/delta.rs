//! Whether a directory may be overwritten in place.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use blockio::if_exists;
use nix::errno::Errno;
use nix::unistd::Pid;
use postgres::control::{self, ControlFile, State};
use postgres::postmaster::{self, PidFile};
use postgres::wal::{self, FileName, History, Segment};
use postgres::{BLOCK_BYTES, Timeline, incremental, label, tablespace};
use store::repository::{self, Repository};
use store::{Area, Backup};

use crate::context::Context;
use crate::rebuild::Edits;
use crate::ui::units;

const FILE_BYTES_MAX: usize = 1 << 20;

/// Whether `output` is a copy of the backup's cluster, and no backup itself.
pub fn would_help(output: &Path, backup: &Backup, context: &Context) -> bool {
    let bytes = context.disk.read(&output.join(control::PATH), FILE_BYTES_MAX).unwrap_or_default();
    let found = ControlFile::parse(&bytes).ok().zip(backup.cluster());
    let is_copy = found.is_some_and(|(found, cluster)| {
        found.system_identifier == cluster.control.system_identifier
    });
    is_copy && matches!(store::holds_backups(&context.disk, output), Ok(false))
}

/// Says no where there is nothing yet, and fails where something would be lost by mistake.
pub fn applies(
    output: &Path,
    backup: &Backup,
    edits: &Edits,
    repository: Option<&Repository>,
    context: &Context,
) -> Result<bool> {
    let disk = &context.disk;
    let names = if_exists(disk.list(output))?.unwrap_or_default();
    if names.iter().all(|name| name == "lost+found") {
        return Ok(false);
    }
    let control_file = if_exists(disk.read(&output.join(control::PATH), FILE_BYTES_MAX))?;
    // No server gets past the marker, though one that tried leaves its lock file. And a run that was
    // cut off may have deleted the proof that a server had started here.
    if control_file.as_deref().and_then(store::sink::marked_cluster).is_none() {
        require_stopped(output, context)?;
        require_no_backup(output, context)?;
    }
    let Some(cluster) = backup.cluster() else {
        if control_file.is_some() && backup.find(Area::Data, control::PATH.as_ref()).is_none() {
            bail!("{output:?} is a cluster, and the backup is not; --delta would delete it");
        }
        return survey(output, backup, edits, context).map(|()| true);
    };
    let parsed = control_file.as_deref().and_then(|bytes| ControlFile::parse(bytes).ok());
    let found = control_file
        .as_deref()
        .and_then(store::sink::marked_cluster)
        .or(parsed.as_ref().map(|found| found.system_identifier));
    match (found, cluster.control.system_identifier) {
        (Some(found), wanted) if found == wanted => {}
        (Some(found), wanted) => bail!(
            "{output:?} is the cluster {found}, and the backup is of {wanted}; restore into an empty directory"
        ),
        (None, _) => bail!(
            "{output:?} has no valid {}, so it may be anything, and --delta would delete it; restore into an empty directory",
            control::PATH
        ),
    }
    if disk.symlink_metadata(&output.join("global"))?.is_symlink() {
        bail!(
            "{:?} is a link, which --delta does not write through; restore into an empty directory",
            output.join("global")
        );
    }
    require_archived(output, repository, context)?;
    // A restore that still has its label was never started, so it has no transactions of its own.
    let has_run = if_exists(disk.metadata(&output.join(label::PATH)))?.is_none();
    if let Some((found, repository)) = parsed.zip(repository).filter(|_| has_run) {
        require_last_segment(output, &found, repository, context)?;
    }
    survey(output, backup, edits, context)?;
    if let Ok(target) = disk.read_link(&output.join("pg_wal")) {
        context.console.warn(format!("pg_wal becomes a directory, since {target:?} may be another server's; move it afterwards if you want it there"));
    }
    Ok(true)
}

fn require_no_backup(output: &Path, context: &Context) -> Result<()> {
    if !store::holds_backups(&context.disk, output)? {
        return Ok(());
    }
    if if_exists(context.disk.metadata(&output.join("PG_VERSION")))?.is_none() {
        bail!("{output:?} holds backups, which --delta would delete; give another directory");
    }
    bail!(
        "{output:?} is a backup, which --delta would overwrite; give another directory, or give the backup up by removing its {}",
        store::MANIFEST
    )
}

fn require_stopped(output: &Path, context: &Context) -> Result<()> {
    let Some(text) =
        if_exists(context.disk.read(&output.join(postmaster::PID_PATH), FILE_BYTES_MAX))?
    else {
        return Ok(());
    };
    // Its process may be in another container, or on another host, so a missing one proves nothing.
    let pid = PidFile::parse(&text).map(|file| Pid::from_raw(file.pid.saturating_abs()));
    if pid.is_ok_and(|pid| nix::sys::signal::kill(pid, None) != Err(Errno::ESRCH)) {
        bail!("a server is running on {output:?}; stop it first");
    }
    bail!(
        "{output:?} has a {}, so a server may be running on it; if you are sure that none is, remove that file",
        postmaster::PID_PATH
    )
}

/// The last transactions before a failure are often only here.
fn require_archived(
    output: &Path,
    repository: Option<&Repository>,
    context: &Context,
) -> Result<()> {
    let folder = output.join("pg_wal/archive_status");
    for status in if_exists(context.disk.list(&folder))?.unwrap_or_default() {
        let name = status
            .to_str()
            .and_then(|status| status.strip_suffix(".ready")?.parse::<FileName>().ok());
        if let Some(name) = name.filter(FileName::is_segment)
            && !repository.map_or(Ok(false), |repository| repository.archive().has(&name))?
        {
            bail!(
                "{:?} was never archived, and --delta would delete it; archive it with `pbackup wal-push`, or give it up by removing the .ready files in {folder:?}",
                output.join("pg_wal").join(name.as_str())
            );
        }
    }
    Ok(())
}

/// The segment that a primary was writing when it crashed has no status file.
fn require_last_segment(
    output: &Path,
    found: &ControlFile,
    repository: &Repository,
    context: &Context,
) -> Result<()> {
    let (archive, size, wal) =
        (repository.archive(), found.wal_segment_size, output.join("pg_wal"));
    let has_crashed =
        matches!(found.state, State::InProduction | State::InCrashRecovery | State::ShuttingDown);
    // A trial restore is on a timeline that the repository has never heard of.
    let history = History::file_name(found.timeline).parse::<FileName>()?;
    if !has_crashed || found.timeline != Timeline(1) && !archive.has(&history)? {
        return Ok(());
    }
    let mut segment = Segment { timeline: found.timeline, number: size.segment_of(found.redo) };
    while let Some(file) = if_exists(context.disk.open(&wal.join(segment.file_name(size))))? {
        let mut page = [0; BLOCK_BYTES];
        file.read_up_to(&mut page, 0)?;
        // What follows the end is recycled, or zeros.
        if wal::check_header(&page, segment.number, size, found.system_identifier).is_err() {
            break;
        }
        if !archive.has(&FileName::of_segment(segment, size))? {
            bail!(
                "the server did not stop cleanly, and {:?} holds its last transactions, which --delta would delete; to have them replayed, archive that file with `pbackup wal-push`, or else move it away",
                file.path()
            );
        }
        segment = segment.next();
    }
    Ok(())
}

/// Says how much will be deleted, and refuses if a cluster or a backup would be among it.
fn survey(output: &Path, backup: &Backup, edits: &Edits, context: &Context) -> Result<()> {
    let (disk, mut pending) = (&context.disk, vec![PathBuf::new()]);
    let (mut count, mut example) = (0, None);
    while let Some(directory) = pending.pop() {
        for path in disk.list(&output.join(&directory))?.iter().map(|name| directory.join(name)) {
            let (full, has) =
                (output.join(&path), |path: &Path| backup.find(Area::Data, path).is_some());
            let stays = has(&path)
                || backup.cluster().is_some() && has(&incremental::stored_path(&path))
                || edits.made.iter().any(|(entry, _)| entry.path == path);
            if path == Path::new("lost+found") {
                continue;
            }
            if disk.symlink_metadata(&full)?.is_dir() {
                require_replaceable(&full, &path, backup, context)?;
                pending.push(path);
            } else if !stays {
                count += 1;
                example.get_or_insert(path);
            }
        }
    }
    if let Some(example) = example {
        context.console.notice(format!(
            "--delta deletes {} that the backup lacks, such as {example:?}",
            units::count(count, "file")
        ));
    }
    Ok(())
}

/// Of the directory `full`, which is `path` in the tree.
fn require_replaceable(full: &Path, path: &Path, backup: &Backup, context: &Context) -> Result<()> {
    let goes = |name: &str| {
        backup.find(Area::Data, &path.join(name)).is_none()
            && context.disk.symlink_metadata(&full.join(name)).is_ok()
    };
    if goes(control::PATH) {
        bail!(
            "{full:?} is a cluster that the backup lacks, and --delta would delete it; move it away"
        );
    }
    // Those in `pg_tblspc` are the copy's own, and go with it.
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    if tablespace::is_version_directory(name)
        && !path.starts_with("pg_tblspc")
        && backup.cluster().is_none()
        && backup.find(Area::Data, path).is_none()
    {
        bail!(
            "{full:?} is a tablespace that the backup lacks, and --delta would delete it; give another directory"
        );
    }
    // What `combine` made keeps its record after it has become a server.
    if goes(store::RECORD) && !path.ends_with(store::META_DIRECTORY)
        || goes(repository::MARKER)
        || goes(store::MANIFEST) && store::holds_backups(&context.disk, full)?
    {
        bail!("{full:?} holds backups, which --delta would delete; move it away");
    }
    Ok(())
}
