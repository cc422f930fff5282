//! Listing a plain backup.

use std::path::Path;

use blockio::internal::belongs_to_filesystem;
use blockio::{Disk, if_exists};
use postgres::tablespace;

use crate::backup::{Container, DefectText, Item, ItemPlace, Opener, Overview, listing};
use crate::layout::{MANIFEST, META_DIRECTORY};
use crate::{Entry, Kind, Result};

pub fn open(opener: &Opener, overview: &mut Overview) -> Result<Container> {
    let mut container = Container::default();
    walk(&opener.disk, overview, Path::new(""), &mut container)?;
    if let Some(catalog) = overview.unstriped_catalog(&opener.disk)? {
        listing::apply_catalog(&mut container.items, catalog.entries, overview);
    }
    let manifest = overview.manifest.as_ref().expect("it commits");
    listing::apply_manifest(&mut container.items, manifest, overview);
    Ok(container)
}

/// Adds the items below `directory` in sorted order.
fn walk(
    disk: &Disk,
    overview: &Overview,
    directory: &Path,
    container: &mut Container,
) -> Result<()> {
    for name in disk.list(&overview.path.join(directory))? {
        let path = directory.join(name);
        let is_listed = || {
            overview.manifest.iter().flat_map(|it| &it.files).any(|it| it.path.starts_with(&path))
        };
        if [MANIFEST, META_DIRECTORY].iter().any(|ours| path == Path::new(ours))
            || belongs_to_filesystem(&path) && !is_listed()
        {
            continue;
        }
        let real = overview.path.join(&path);
        let mut metadata = disk.symlink_metadata(&real)?;
        let is_tablespace =
            tablespace::split_path(&path).is_some_and(|(_, rest)| rest == Path::new(""));
        let mut kind = Kind::Directory;
        if metadata.is_symlink() && (is_tablespace || path == Path::new("pg_wal")) {
            let target = overview.path.join(directory).join(disk.read_link(&real)?);
            if is_tablespace {
                kind = Kind::Tablespace(tablespace::normalize(
                    &std::path::absolute(&target).unwrap_or_default(),
                ));
            }
            match if_exists(disk.metadata(&real))? {
                Some(behind) => metadata = behind,
                None => overview.defects.add_damage(DefectText::BrokenLink(&real, &target)),
            }
            container.linked_directories.push(target);
        } else if metadata.is_file() {
            kind = Kind::file(metadata.len());
        } else if !metadata.is_dir() {
            overview.defects.add_damage(DefectText::SpecialFile(&real));
            continue;
        }
        container
            .items
            .push(Item::new(Entry::new(&path, kind, (&metadata).into()), ItemPlace::Tree));
        if metadata.is_dir() {
            walk(disk, overview, &path, container)?;
        }
    }
    Ok(())
}
