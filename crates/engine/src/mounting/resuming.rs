//! Going on with a real directory that was laid before, with the backup that it recorded.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use blockio::Stop;
use blockio::internal::Folder;
use store::Chain;
use store::internal::{Pin, create_durably};

use super::fetcher::Fetcher;
use super::layout::FileLayout;
use super::overlay::MountOverlay;
use super::pinning::{Pinning, repository_around};
use super::places::open_locked;
use super::presence::PresentBlocks;
use super::record::{self, MountRecord, RecordedTablespace};
use super::root::{RealRoot, held_name, unless_absent};
use super::{Laid, MountPlace};
use crate::directory::MOUNT_BLOCKS;
use crate::error::During;
use crate::options::RestoreOptions;
use crate::rebuild::{self, Request};
use crate::repository::{self, Inputs};
use crate::{ErrorKind, Message, Result, Task, WarningCode, directory};

/// `umount` returns a moment before the process behind the mount has ended.
const ENDING_MAX: Duration = Duration::from_secs(10);

/// The real directory is the `output` of `options`.
pub fn resume(record: &MountRecord, options: &RestoreOptions, task: &Task) -> Result<Laid> {
    let disk = &task.disk;
    let top = MountPlace::of(options, task)?;
    if record.flags != record::flags_of(options) {
        let flags = if record.flags.is_empty() {
            "no target and no role".into()
        } else {
            record.flags.join(" ")
        };
        fail!(
            Refused,
            "{:?} was begun with other flags\ndetail: It may have new commits, so its recovery cannot be changed.\nhint: To go on with it, give what you gave then: {flags}",
            top.real
        );
    }
    if !options.settings.is_empty() {
        task.notice(message!(
            "the directory keeps the settings that it has, whatever --set says now"
        ));
    }
    let folder = await_lock(&top.real, task)?;
    if directory::has_server(&top.real, disk) {
        fail!(
            Refused,
            "a server runs on {:?} itself\ndetail: The directory is full, and needs no mount any more.",
            top.real
        );
    }
    make_mount_point(&top, task)?;
    let blocks = record::open_blocks(&folder)
        .during(|| message!("could not open {:?}", top.real.join(MOUNT_BLOCKS)))?;
    let held = still_held(&folder, record.held.as_ref().map(|held| &*held.0))?;
    let (mut roots, mut places) =
        (vec![RealRoot::new(PathBuf::new(), folder, held, top.hidden_files())], vec![top.clone()]);
    for space in &record.tablespaces {
        if let Some(root) = open_tablespace(space, &roots[0].folder)? {
            roots.push(root);
            places.push(MountPlace {
                shown: space.location.0.clone(),
                real: space.location.0.clone(),
            });
        }
    }
    // What a killed mount had written may not be durable yet, and is about to be relied on.
    roots.iter().try_for_each(|root| root.folder.sync_filesystem())?;

    let (ending, is_cluster) = (Stop::default(), record.held.is_some());
    let pin = record.backup.as_ref().map(|id| Pin::lasting(&record.pin, id, &top.real));
    let Some(blocks) = blocks else {
        if roots.iter().any(RealRoot::is_held) {
            fail!(
                Damaged,
                "{:?} has lost the file that says which blocks it has\nhint: Begin again, with a new directory.",
                top.real
            );
        }
        let flags = Some(options.repository.clone()).filter(|it| !it.members.is_empty());
        let hold =
            Pinning::of_full(flags.or_else(|| repository_around(&record.path.0, task)), pin, task);
        let overlay = Arc::new(MountOverlay::full(roots, task));
        return Ok(Laid { overlay, places, is_cluster, hold, ending });
    };
    let (inputs, chain) = open_backup(record, options, task).during(|| {
        message!("{:?} still needs the backup {}", top.real, name_of(record).display())
    })?;
    let layout = FileLayout::of(&chain)?;
    if layout.fingerprint != record.layout {
        fail!(
            Refused,
            "{:?} was begun from another backup\nhint: Name that one: {}",
            top.real,
            name_of(record).display()
        );
    }
    let bits = PresentBlocks::load(blocks, layout.bits_bytes).map_err(|why| error!(Damaged,
        "could not read {:?}: {why}\ndetail: Only that file tells which blocks have arrived.\nhint: Keep the directory: its pg_wal may have commits that the archive lacks. Archive them with `pbackup wal-push`, and mount into a new directory.",
        top.real.join(MOUNT_BLOCKS)
    ))?;
    let (files, fetcher) = (layout.into_files(&roots), Fetcher::new(chain, &ending, task));
    let overlay = MountOverlay::new(roots, files, bits, Some(fetcher), task);
    overlay.catch_up().during(|| message!("could not look through {:?}", top.real))?;
    warn_of_losses(&overlay, task);
    let hold = Pinning::take(inputs, pin, &ending, task)?;
    Ok(Laid { overlay: Arc::new(overlay), places, is_cluster, hold, ending })
}

fn await_lock(real: &Path, task: &Task) -> Result<Folder> {
    let began = Instant::now();
    loop {
        match open_locked(real) {
            Err(error) if error.kind() == ErrorKind::Busy && began.elapsed() < ENDING_MAX => {
                task.stop.sleep(Duration::from_millis(20))?
            }
            result => return result,
        }
    }
}

fn make_mount_point(MountPlace { shown, real }: &MountPlace, task: &Task) -> Result<()> {
    if shown != real {
        store::Outputs::check(&task.disk, std::slice::from_ref(shown), std::slice::from_ref(real))?;
        let like =
            crate::owner::Ownership::like(real, None, std::slice::from_ref(shown), &task.disk)?;
        like.apply(&task.disk)?;
    }
    Ok(create_durably(&task.disk, shown, store::Permissions::Owner.directory())?)
}

fn still_held(folder: &Folder, path: Option<&Path>) -> Result<Option<PathBuf>> {
    let Some(path) = path else { return Ok(None) };
    // Held or not, the mount shows a `pg_control` that is gone as gone.
    let is_released = unless_absent(folder.metadata(path))?.is_some()
        && unless_absent(folder.metadata(&held_name(path)))?.is_none();
    Ok((!is_released).then(|| path.into()))
}

/// Gives nothing if the server has dropped it.
fn open_tablespace(space: &RecordedTablespace, top: &Folder) -> Result<Option<RealRoot>> {
    let (link, location, name) = (&space.link.0, &space.location.0, &space.held.0);
    if unless_absent(top.read_link(link))?.is_none() {
        return Ok(None);
    }
    // Or its files would count as removed.
    let has = |name: &Path| location.join(name).symlink_metadata().is_ok();
    if !has(name) && !has(&held_name(name)) {
        fail!(
            Refused,
            "the tablespace at {location:?} has lost its files\nhint: Mount its disk first. If the server was dropping that tablespace, remove the link {link:?} from the real directory."
        );
    }
    let folder = open_locked(location)?;
    let held = still_held(&folder, Some(name))?;
    Ok(Some(RealRoot::new(link.clone(), folder, held, &[])))
}

fn name_of(record: &MountRecord) -> PathBuf {
    record.backup.as_ref().map_or(record.path.0.clone(), |id| id.as_str().into())
}

/// `latest` may be another by now.
fn open_backup(
    record: &MountRecord,
    options: &RestoreOptions,
    task: &Task,
) -> Result<(Inputs, Chain)> {
    let is_automatic = repository::selector(&options.backup).is_automatic()
        && !options.repository.members.is_empty();
    let name = if is_automatic { name_of(record) } else { options.backup.clone() };
    let inputs = Inputs::find(&[name], &options.repository, &options.search, task)?;
    let chain = rebuild::open(&inputs, &Request::for_restore(options), task)?;
    Ok((inputs, chain))
}

/// The directory may hold new commits, so it is shown all the same.
fn warn_of_losses(overlay: &MountOverlay, task: &Task) {
    let due = overlay.below("".as_ref()).map(|index| &overlay[index]).filter(|file| file.is_due());
    if let Some(loss) =
        due.into_iter().find_map(|file| overlay.fetcher().chain().find(&file.path).err())
    {
        let why = Message::of(&loss).text;
        task.alarm(WarningCode::BackupDefect, message!(
            "the backup lacks a part that is still needed: {why}\nhint: If a disk is not mounted, mount it. Then unmount, and run this command again."
        ));
    }
}
