//! Where tablespaces go: those of the backup, and those that replay will create.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use blockio::if_exists;
use postgres::tablespace::Mapping;
use store::{Backup, Chain};

use super::course::Course;
use crate::args::Restore;
use crate::context::Context;
use crate::rebuild::tablespaces::{below, occupied, occupied_folder};

/// A place for every tablespace, as `-T` would give it.
pub fn mappings(restore: &Restore, chain: &Chain, course: Option<&Course>) -> Result<Vec<Mapping>> {
    let mut mappings = restore.mappings.clone();
    let in_place = |location: PathBuf| Mapping { old: location.clone(), new: location };
    let later = course.map_or(&[][..], |course| &course.created_tablespaces);
    if let Some(directory) = &restore.tablespace_dir {
        mappings.extend(below(directory, chain.newest())?);
    } else if restore.original_tablespaces {
        let existing = chain.newest().tablespaces();
        let created =
            chain.newest().created_tablespaces()?.into_iter().chain(later.iter().cloned());
        mappings
            .extend(existing.into_iter().map(|space| space.location).chain(created).map(in_place));
    }
    if let Some(location) =
        later.iter().find(|location| !mappings.contains(&in_place(location.to_path_buf())))
    {
        bail!(
            "the archived WAL creates a tablespace at {location:?}, and if recovery gets that far, it writes into that very directory; where no live cluster uses it, or the target lies before that, confirm with -T {location:?}={location:?}"
        );
    }
    Ok(mappings)
}

/// Replay takes over the files that it finds in a tablespace that it creates, with rows from after
/// the target. Returns the folders of such files that are the output's own, for `--delta` to delete.
pub fn to_clear(
    restore: &Restore,
    mappings: &[Mapping],
    is_delta: bool,
    backup: &Backup,
    course: Option<&Course>,
    context: &Context,
) -> Result<Vec<PathBuf>> {
    let disk = &context.disk;
    let mut own = if is_delta { linked(&restore.output, context)? } else { Vec::new() };
    for space in backup.tablespaces() {
        let mapping = mappings.iter().find(|mapping| mapping.old == space.location);
        let kept =
            if_exists(disk.canonicalize(mapping.map_or(&space.location, |mapping| &mapping.new)))?;
        own.retain(|location| Some(location) != kept.as_ref());
    }
    let (later, mut cleared) =
        (course.map_or(&[][..], |course| &course.created_tablespaces), Vec::new());
    for location in backup.created_tablespaces()?.iter().chain(later) {
        let Some(folder) = occupied_folder(location, backup, context)? else { continue };
        let is_named = restore.mappings.iter().any(|mapping| mapping.old == *location);
        if own.contains(&disk.canonicalize(location)?) {
            cleared.push(disk.canonicalize(&folder)?);
        } else if !later.contains(location) {
            // The backup's own WAL is always replayed, and rebuilding refuses that.
        } else if is_named && restore.recovery.target().is_some() {
            context.console.alarm(format!("{folder:?} is not empty; start the server only if the target lies before that tablespace was created"));
        } else {
            return Err(occupied(&folder));
        }
    }
    for location in own {
        if let Some(folder) =
            occupied_folder(&location, backup, context)?.filter(|folder| !cleared.contains(folder))
        {
            context.console.alarm(format!(
                "{folder:?} is no part of the restore, and is left; unless another cluster uses it, delete it before you start the server, whose replay could take it over"
            ));
        }
    }
    Ok(cleared)
}

/// Where the links of the cluster at `root` lead.
fn linked(root: &Path, context: &Context) -> Result<Vec<PathBuf>> {
    let (disk, links, mut locations) = (&context.disk, root.join("pg_tblspc"), Vec::new());
    for link in
        if_exists(disk.list(&links))?.unwrap_or_default().iter().map(|name| links.join(name))
    {
        if disk.symlink_metadata(&link)?.is_symlink() {
            locations.extend(if_exists(disk.canonicalize(&link))?);
        }
    }
    Ok(locations)
}
