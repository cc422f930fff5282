//! Where tablespaces go: those of the backup, and those that replay will create.

use std::path::{Path, PathBuf};

use blockio::{Disk, if_exists};
use postgres::tablespace::{self, Mapping};
use store::internal::resolve;
use store::{Backup, Cluster};

use super::Preparation;
use crate::refusal::Refusal;
use crate::{Result, Warning, WarningCode};

pub(super) struct Places {
    pub mappings: Vec<Mapping>,
    /// Where the backup's go.
    pub locations: Vec<PathBuf>,
    /// Where replay creates one.
    pub created: Vec<PathBuf>,
    /// The cluster's folders in all of those.
    pub folders: Vec<PathBuf>,
    /// Replay takes over the files that it finds in a tablespace that it creates, with rows from
    /// after the target. These folders hold such files, and are the output's own.
    pub cleared: Vec<PathBuf>,
}

pub(super) fn plan(
    job: &Preparation<'_>,
    cluster: &Cluster,
    warnings: &mut Vec<Warning>,
) -> Result<Places> {
    let (wanted, disk, spaces) = (job.options, &job.task.disk, job.backup.tablespaces());
    let later = job.replay.iter().flat_map(|replay| &replay.plan.tablespaces);
    let later: Vec<_> =
        later.filter(|it| it.is_absolute()).map(|it| tablespace::normalize(it)).collect();
    let created = [job.backup.created_tablespaces()?, later.clone()].concat();
    let (mut mappings, in_place) =
        (wanted.mappings.clone(), |it: &PathBuf| Mapping { old: it.clone(), new: it.clone() });
    if let Some(directory) = &wanted.tablespace_dir {
        let directory = resolve(disk, directory)?;
        mappings.extend(spaces.iter().map(|space| Mapping {
            old: space.location.clone(),
            new: directory.join(space.oid.to_string()),
        }));
    } else if wanted.original_tablespaces {
        mappings.extend(spaces.iter().map(|space| &space.location).chain(&created).map(in_place));
    }
    if let Some(location) = later.iter().find(|location| !mappings.contains(&in_place(location))) {
        return Err(Refusal::TablespaceToCome(location.clone()).into());
    }
    let mapped =
        spaces.iter().filter_map(|it| mappings.iter().find(|mapping| mapping.old == it.location));
    let locations =
        mapped.map(|mapping| resolve(disk, &mapping.new)).collect::<store::Result<Vec<_>>>()?;
    let version = tablespace::version_directory(cluster.major, cluster.control.catalog_version);
    // A tablespace that is still empty is in use all the same.
    for path in created.iter().map(|it| it.join(&version)).filter(|it| disk.metadata(it).is_ok()) {
        if let Some(cluster) = job.neighbours.user_of(&path) {
            return Err(Refusal::TablespaceInUse { cluster: cluster.into(), path }.into());
        }
    }
    let folders = locations.iter().chain(&created).map(|it| it.join(&version)).collect();
    let cleared = to_clear(job, &locations, &created, &later, warnings)?;
    Ok(Places { mappings, locations, created, folders, cleared })
}

fn to_clear(
    job: &Preparation<'_>,
    kept: &[PathBuf],
    created: &[PathBuf],
    later: &[PathBuf],
    warnings: &mut Vec<Warning>,
) -> Result<Vec<PathBuf>> {
    let (disk, mut cleared) = (&job.task.disk, Vec::new());
    let links = crate::directory::links(&job.output, disk).into_iter();
    let links = links.filter(|link| job.overwrites && link.parent() != Some(&job.output));
    let own: Vec<_> = links.filter_map(|link| disk.canonicalize(&link).ok()).collect();
    for location in created {
        let Some(folder) = occupied_folder(location, job.backup, disk)? else { continue };
        let location = disk.canonicalize(location)?;
        if own.contains(&location) && !kept.contains(&location) {
            cleared.push(disk.canonicalize(&folder)?);
        } else if !own.contains(&location) && later.iter().any(|it| folder.starts_with(it)) {
            return Err(Refusal::Occupied(folder).into());
        }
    }
    for location in own.iter().filter(|it| !kept.contains(it) && !it.starts_with(&job.output)) {
        if let Some(folder) = occupied_folder(location, job.backup, disk)?
            && !cleared.contains(&folder)
        {
            let text = message!(
                "{folder:?} already has files, which were not restored\ndetail: It is left as it is. If WAL replay creates a tablespace there, it takes them over.\nhint: If no other cluster uses them, delete them before you start the server."
            );
            warnings.push(Warning::new(WarningCode::TablespaceInUse, text));
        }
    }
    Ok(cleared)
}

/// The folder of the tablespace at `location` that a restore of `backup` would use, if it has files.
pub fn occupied_folder(location: &Path, backup: &Backup, disk: &Disk) -> Result<Option<PathBuf>> {
    let Some(cluster) = backup.cluster() else { return Ok(None) };
    let folder = location
        .join(tablespace::version_directory(cluster.major, cluster.control.catalog_version));
    let names = if_exists(disk.list(&folder))?;
    Ok(names.is_some_and(|names| !names.is_empty()).then_some(folder))
}
