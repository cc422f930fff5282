//! `pbackup mount`: the directory that `restore` would write, at once.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use blockio::Durability;
use store::BackupId;

use super::{Needs, perform};
pub use crate::mounting::MountPlace;
use crate::mounting::{self, Laid, ListedMount, LiveMount, MountRecord};
use crate::options::{OutputLifetime, RestoreOptions, Role};
use crate::restoration::{Restoration, Restored};
use crate::scratch::Scratch;
use crate::{Context, Result, Task, units};

const TICK: Duration = Duration::from_millis(10);
const RETRIED_AFTER: Duration = Duration::from_millis(500);

pub struct MountOptions {
    /// Its `output` is the mount point.
    pub restore: RestoreOptions,
    /// The directory to fill. Without one, all changes are lost with the mount.
    pub into: Option<PathBuf>,
    /// For the filling, in bytes a second.
    pub max_rate: Option<NonZeroU64>,
}

/// A mount that is ready.
pub struct Mounted {
    pub id: Option<BackupId>,
    pub path: PathBuf,
    /// Absent if the real directory was begun by an earlier run.
    pub restored: Option<Restored>,
    /// The data directory first, and then its tablespaces.
    pub places: Vec<MountPlace>,
    pub missing_bytes: u64,
    /// Where its later messages go.
    pub log: PathBuf,
    /// That file, for appending.
    pub log_file: Option<std::fs::File>,
}

/// Calls `on_mounted` once the mount is ready, and returns when it has been unmounted.
pub fn mount(
    options: &MountOptions,
    context: &Context,
    on_mounted: impl FnOnce(Mounted),
) -> Result<()> {
    perform(context, Needs::default(), |task| run(options, on_mounted, task))
}

fn run(mount: &MountOptions, on_mounted: impl FnOnce(Mounted), task: &Task) -> Result<()> {
    let shown = &mount.restore.output;
    if mount.max_rate.is_some() && mount.into.is_none() {
        fail!(Usage, "--max-rate is for the filling, and needs --into");
    }
    if mount.restore.role == Role::Replacement && mount.into.is_none() {
        fail!(
            Usage,
            "a replacement needs --into\ndetail: Without it, all changes are lost with the mount."
        );
    }
    if mount.into.iter().chain([shown]).any(|path| blockio::is_object(path)) {
        fail!(Usage, "a mount needs a directory, and cannot lie in remote storage");
    }
    clear_dead_mounts(shown, task)?;
    let (mut options, mut scratch) = (mount.restore.clone(), None);
    if let Some(real) = &mount.into {
        (options.output, options.durability) = (real.clone(), Durability::Fsync);
        options.mount = Some((shown.clone(), OutputLifetime::Lasting));
    } else {
        let scratch = scratch.insert(Scratch::new(&task.context.temp_dir, "mount", task)?);
        (options.output, options.durability) = (scratch.join("real"), Durability::None);
        options.mount = Some((shown.clone(), OutputLifetime::Passing));
    }
    let (laid, id, path, restored) = match MountRecord::read(&options.output)? {
        Some(record) => {
            (mounting::resume(&record, &options, task)?, record.backup, record.path.0, None)
        }
        None => {
            let (laid, restored) = begin(&options, task)?;
            (laid, restored.id.clone(), restored.path.clone(), Some(restored))
        }
    };
    let top = &laid.places()[0];
    let log = scratch.as_ref().map_or(MountRecord::log_path(&top.real), |it| it.join("log"));
    let log_file = open_log(&log);
    let served = laid.mount(task)?;
    task.endurance.outlasts_cancellation.store(true, Ordering::Relaxed);
    let (places, missing_bytes) = (served.places().to_vec(), served.missing_bytes());
    on_mounted(Mounted { id, path, restored, places, missing_bytes, log, log_file });
    if mount.into.is_some() {
        served.start_filling(mount.max_rate)?;
    }
    serve(&served, task)?;

    let (damaged, missing_bytes, real) =
        (served.damaged(), served.missing_bytes(), served.places()[0].real.clone());
    let is_full = served.end()?;
    if mount.into.is_some() && !is_full {
        let missing = units::bytes(missing_bytes);
        task.notice(message!(
            "{real:?} still lacks {missing}\nhint: To go on, run the same command again."
        ));
    }
    scratch.iter().try_for_each(Scratch::remove)?;
    match damaged.first().filter(|_| !is_full) {
        Some(file) => Err(error!(Damaged, "the backup has damaged files, such as {file:?}")),
        None => Ok(()),
    }
}

/// Those that a killed run of this command has left.
fn clear_dead_mounts(shown: &Path, task: &Task) -> Result<()> {
    let Some(top) = mounting::mount_point_of(shown) else { return Ok(()) };
    for mount in ListedMount::all().iter().filter(|it| it.top == top || it.point == top) {
        if mount.clear_if_dead()? {
            task.notice(message!(
                "cleared the dead mount at {:?}\nhint: If a server still runs on it, end that with `pg_ctl stop -m immediate` before you start it again.",
                mount.point
            ));
        } else if mount.point == top {
            fail!(
                Busy,
                "{top:?} is mounted already\nhint: To end that mount, stop its server and run `umount {top:?}`."
            );
        }
    }
    Ok(())
}

fn begin(options: &RestoreOptions, task: &Task) -> Result<(Laid, Restored)> {
    let restoration = Restoration::choose(options, task)?;
    let prepared = restoration.prepare(options, task)?;
    restoration.announce(options, &prepared, task)?;
    mounting::lay(restoration, options, prepared, |_, _| Ok(()), task)
}

/// Before the mount, which may lie over it. The directory's owner must not lead root to another file.
fn open_log(path: &Path) -> Option<std::fs::File> {
    use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
    let mut options = std::fs::File::options();
    options
        .create(true)
        .append(true)
        .mode(0o640)
        .custom_flags(nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK);
    let (file, folder) = (options.open(path).ok()?, path.parent()?.metadata().ok()?);
    // So that the owner can go on with what root has begun.
    let _ = std::os::unix::fs::fchown(&file, Some(folder.uid()), Some(folder.gid()));
    Some(file)
}

/// A signal does not pull the directory from under a server.
fn serve(mount: &LiveMount, task: &Task) -> Result<()> {
    let (mut tried, mut has_told) = (None::<Instant>, false);
    while !mount.has_ended() {
        if task.context.cancellation().is_some()
            && tried.is_none_or(|when| when.elapsed() > RETRIED_AFTER)
        {
            if tried.replace(Instant::now()).is_some() && !std::mem::replace(&mut has_told, true) {
                task.notice(message!(
                    "the mount is in use, and ends once it is not\nhint: Stop its server."
                ));
            }
            mount.try_unmount();
        }
        task.stop.sleep(TICK)?;
    }
    Ok(())
}
