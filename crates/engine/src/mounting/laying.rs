//! Making a real directory: a restore that leaves each file of the backup one hole.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockio::{Metadata, Stop};
use postgres::relation::RelationFile;
use postgres::{control, tablespace};
use store::internal::Pin;
use store::{Area, Backup, Kind, Place};

use super::fetcher::Fetcher;
use super::layout::FileLayout;
use super::overlay::MountOverlay;
use super::pinning::{self, Pinning};
use super::places::{self, open_locked};
use super::presence::{BLOCK, PresentBlocks};
use super::record::{self, MountRecord, RecordedTablespace};
use super::root::{RealRoot, held_name, unless_absent, without_held_names};
use super::{Laid, MountPlace, filling, probe};
use crate::directory::{MOUNT_BEGUN, MOUNT_FILES};
use crate::error::During;
use crate::options::RestoreOptions;
use crate::pipeline::made_up;
use crate::preparation::{Fate, Prepared};
use crate::restoration::{Restoration, Restored};
use crate::{Result, Task, deletion};

/// The real directory is the `output` of `options`. `amend` may add files to it.
pub fn lay(
    restoration: Restoration,
    options: &RestoreOptions,
    mut prepared: Prepared,
    amend: impl FnOnce(&Restoration, &Path) -> Result<()>,
    task: &Task,
) -> Result<(Laid, Restored)> {
    let (backup, layout) = (restoration.chain.newest(), FileLayout::of(&restoration.chain)?);
    let places = places::choose(backup, options, &mut prepared.mappings, task)?;
    let (top, is_cluster) = (&places[0], backup.cluster().is_some());
    let record = describe(&restoration, options, &layout, &places);
    let needs_at_once = needs_at_once(&prepared, &top.real);
    prepared.edits.is_hollow = true;
    if options.lasts() {
        pinning::require_no_pin(&restoration.inputs, &top.real, task)?;
        add_record(&record, backup, &mut prepared)?;
        clear_unfinished(&restoration, &places, &prepared, task)?;
    }
    places::make_mount_points(&restoration, &places, &prepared, task)?;
    probe(&top.shown)?;

    let bits = layout.first_bits(prepared.edits.fates(is_cluster));
    // No byte of the backup moves, so there is no progress to show.
    let mut quiet = task.clone();
    quiet.context.progress_interval = None;
    let restored = restoration.write(options, &mut prepared, &quiet)?;
    amend(&restoration, &top.real)?;
    restoration.announce_recovery(options, &prepared, task);

    let (Restoration { inputs, chain, .. }, ending) = (restoration, Stop::default());
    let roots = match options.lasts() {
        true => hold_back(&record, &places)?,
        false => link_to_mounts(&record, &places, task)?,
    };
    let (files, fetcher) = (layout.into_files(&roots), Fetcher::new(chain, &ending, task));
    let mut overlay =
        MountOverlay::new(roots, files, PresentBlocks::new(bits), Some(fetcher), task);
    for path in
        overlay.below("".as_ref()).map(|index| &overlay[index].path).filter(|it| needs_at_once(it))
    {
        overlay.complete(path).during(|| message!("could not fetch {path:?}"))?;
    }
    prepared.finish(task)?;
    let pin = if options.lasts() {
        overlay
            .start_storing(record::note_laid)
            .during(|| message!("could not write in {:?}", top.real))?;
        filling::warn_of_room(&overlay, &top.real, task);
        record.backup.as_ref().map(|id| Pin::lasting(&record.pin, id, &top.real))
    } else {
        record.backup.as_ref().map(|id| Pin::passing(id, &top.shown))
    };
    let hold = Pinning::take(inputs, pin, &ending, task)?;
    task.tell_all(&prepared.warnings);
    Ok((Laid { overlay: Arc::new(overlay), places, is_cluster, hold, ending }, restored))
}

fn describe(
    restoration: &Restoration,
    options: &RestoreOptions,
    layout: &FileLayout,
    places: &[MountPlace],
) -> MountRecord {
    let backup = restoration.chain.newest();
    let tablespaces = backup.tablespaces().into_iter().zip(&places[1..]).map(|(space, place)| {
        RecordedTablespace {
            link: Place(tablespace::link_path(space.oid)),
            location: Place(place.shown.clone()),
            held: Place(version_directory(backup)),
        }
    });
    MountRecord {
        version: record::VERSION,
        backup: restoration.id().cloned(),
        path: Place(backup.path().into()),
        layout: layout.fingerprint.clone(),
        flags: record::flags_of(options),
        pin: Pin::new_id(),
        held: backup.cluster().map(|_| Place(control::PATH.into())),
        tablespaces: tablespaces.collect(),
    }
}

fn version_directory(backup: &Backup) -> PathBuf {
    let cluster = backup.cluster().expect("only a cluster has tablespaces");
    tablespace::version_directory(cluster.major, cluster.control.catalog_version).into()
}

/// Tells the files that the server will not read through the mount: a `pg_wal` that goes to another
/// disk, and what a setting names in the real directory, as `hba_file` does, which is absolute.
fn needs_at_once(prepared: &Prepared, real: &Path) -> impl Fn(&Path) -> bool + use<> {
    let (real, links_wal) = (real.as_os_str().as_bytes(), prepared.links_wal());
    let mut settings = prepared.edits.made.iter().filter(|(entry, _)| !entry.is_in_wal());
    let names_real = settings.any(|(_, text)| text.windows(real.len()).any(|part| part == real));
    move |path| match path.parent().and_then(|folder| folder.iter().next()).map(OsStrExt::as_bytes)
    {
        Some(b"pg_wal") => links_wal,
        Some(b"base" | b"global" | b"log" | [b'p', b'g', b'_', ..]) => false,
        _ => names_real,
    }
}

/// What was laid has only the backup's names, and no byte of a table.
fn clear_unfinished(
    restoration: &Restoration,
    places: &[MountPlace],
    prepared: &Prepared,
    task: &Task,
) -> Result<()> {
    let (backup, edits) = (restoration.chain.newest(), &prepared.edits);
    let (is_cluster, fate) = (backup.cluster().is_some(), edits.fates(backup.cluster().is_some()));
    let is_as_laid = |path: &Path, found: &Metadata| {
        let path = &if is_cluster { without_held_names(path) } else { path.into() };
        let is_hole = found.blocks() * 512 < BLOCK;
        MOUNT_FILES.iter().any(|name| path == *name)
            || is_cluster && fate(path) == Fate::Gone
            || backup.restored_size(path).is_ok_and(|size| size.is_some())
                && (is_hole || is_cluster && RelationFile::parse(path).is_none())
    };
    let spaces: Vec<_> = places[1..].iter().map(|place| place.real.clone()).collect();
    deletion::clear_unfinished(&places[0].real, &spaces, is_as_laid, task)
}

/// The record is the first file that is written.
fn add_record(record: &MountRecord, backup: &Backup, prepared: &mut Prepared) -> Result<()> {
    if let Some(name) = MOUNT_FILES
        .iter()
        .find(|it| backup.cluster().is_none() && backup.find(Area::Data, it.as_ref()).is_some())
    {
        fail!(
            Refused,
            "the backup has a file {name}, and --into needs that name\nhint: Use `pbackup restore`."
        );
    }
    let (text, permissions) = (record.to_bytes(), backup.origin().permissions);
    prepared
        .edits
        .made
        .insert(0, (made_up(MOUNT_BEGUN, Kind::file(text.len() as u64), permissions), text));
    prepared.edits.control_path = record.held.as_ref().map(|held| held_name(&held.0));
    Ok(())
}

/// Gives each tablespace's folder its other name. `pg_control` has had that from the start.
fn hold_back(record: &MountRecord, places: &[MountPlace]) -> Result<Vec<RealRoot>> {
    let (top, held) = (&places[0], record.held.as_ref().map(|held| held.0.clone()));
    let mut roots =
        vec![RealRoot::new(PathBuf::new(), open_locked(&top.real)?, held, top.hidden_files())];
    for (RecordedTablespace { link, held, .. }, place) in
        record.tablespaces.iter().zip(&places[1..])
    {
        let folder = open_locked(&place.real)?;
        unless_absent(folder.rename(&held.0, &held_name(&held.0)))?;
        folder.sync()?;
        roots.push(RealRoot::new(link.0.clone(), folder, Some(held.0.clone()), &[]));
    }
    Ok(roots)
}

/// The restore has linked to the real directories, which lie in scratch space.
fn link_to_mounts(
    record: &MountRecord,
    places: &[MountPlace],
    task: &Task,
) -> Result<Vec<RealRoot>> {
    let top = &places[0].real;
    let mut roots = vec![RealRoot::new(PathBuf::new(), open_locked(top)?, None, &[])];
    for (RecordedTablespace { link, .. }, place) in record.tablespaces.iter().zip(&places[1..]) {
        task.disk.remove_file(&top.join(&link.0))?;
        task.disk.symlink(&place.shown, &top.join(&link.0))?;
        roots.push(RealRoot::new(link.0.clone(), open_locked(&place.real)?, None, &[]));
    }
    Ok(roots)
}
