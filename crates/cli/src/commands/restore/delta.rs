//! Whether a directory may be overwritten in place.

use std::path::Path;

use anyhow::{Result, bail};
use blockio::if_exists;
use nix::errno::Errno;
use nix::unistd::Pid;
use postgres::control::{self, ControlFile};
use postgres::postmaster::{self, PidFile};
use postgres::wal::FileName;
use store::repository::Repository;
use store::{Access, Backup, Format};

use crate::context::Context;

const FILE_BYTES_MAX: usize = 1 << 20;

/// Says no where there is nothing yet, and fails where something would be lost by mistake.
pub fn applies(
    output: &Path,
    backup: &Backup,
    repository: Option<&Repository>,
    context: &Context,
) -> Result<bool> {
    let disk = &context.disk;
    let names = if_exists(disk.list(output))?.unwrap_or_default();
    if names.iter().all(|name| name == "lost+found") {
        return Ok(false);
    }
    let control_file = if_exists(disk.read(&output.join(control::PATH), FILE_BYTES_MAX))?;
    // No server gets past the marker, though one that tried leaves its lock file.
    if control_file.as_deref().and_then(store::sink::marked_cluster).is_none() {
        require_stopped(output, context)?;
    }
    let Some(cluster) = backup.cluster() else {
        let found = context.opener(&[], Access::Plan).overview(output);
        if Repository::is_member(disk, output)
            || found.is_ok_and(|found| found.format != Format::Plain)
        {
            bail!("{output:?} holds backups, which --delta would delete; give another directory");
        }
        if control_file.is_some()
            && backup.find(store::Area::Data, control::PATH.as_ref()).is_none()
        {
            bail!("{output:?} is a cluster, and the backup is not; --delta would delete it");
        }
        return Ok(true);
    };
    let found = control_file.and_then(|bytes| {
        store::sink::marked_cluster(&bytes)
            .or(ControlFile::parse(&bytes).ok().map(|found| found.system_identifier))
    });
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
    if let Some(repository) = repository {
        require_archived(output, repository, context)?;
    }
    if let Ok(target) = disk.read_link(&output.join("pg_wal")) {
        context.console.warn(format!("pg_wal becomes a directory, since {target:?} may be another server's; move it afterwards if you want it there"));
    }
    Ok(true)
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
fn require_archived(output: &Path, repository: &Repository, context: &Context) -> Result<()> {
    let folder = output.join("pg_wal/archive_status");
    for status in if_exists(context.disk.list(&folder))?.unwrap_or_default() {
        let name = status
            .to_str()
            .and_then(|status| status.strip_suffix(".ready")?.parse::<FileName>().ok());
        if let Some(name) = name.filter(FileName::is_segment)
            && !repository.archive().has(&name)?
        {
            bail!(
                "{:?} was never archived, and --delta would delete it; archive it with `pbackup wal-push`, or give it up by removing the .ready files in {folder:?}",
                output.join("pg_wal").join(name.as_str())
            );
        }
    }
    Ok(())
}
