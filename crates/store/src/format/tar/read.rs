//! Listing a tar backup: from our index where it has one, or else by going through its archives.

use std::path::Path;

use postgres::tablespace;

use super::scan::Scanner;
use crate::backup::{Container, Item, ItemPlace, Opener, Overview, Volumes, listing};
use crate::layout::TarArchive;
use crate::{Error, Kind, Result};

pub fn open(opener: &Opener, overview: &mut Overview) -> Result<Container> {
    let catalog = overview.unstriped_catalog(&opener.disk)?;
    let manifest = overview.manifest.as_ref().expect("it commits");
    let mut container = Container::default();
    match catalog.zip(overview.record.as_ref()) {
        Some((catalog, record)) => {
            let place = |volume: &crate::catalog::Volume| Some(overview.path.join(&volume.name));
            let volumes = Volumes::new(
                opener,
                record.encoding(),
                &catalog.volumes,
                Vec::new(),
                overview,
                place,
            )?;
            if catalog.entries.iter().any(|entry| !entry.pieces.is_empty()) {
                let items = listing::from_frames(catalog.entries, &volumes);
                container.items = items.map_err(|detail| Error::damaged(&overview.path, detail))?;
            } else {
                container.items = scan_archives(opener, overview)?;
                listing::apply_catalog(&mut container.items, catalog.entries, overview);
            }
            container.volumes = Some(volumes);
        }
        None => container.items = scan_archives(opener, overview)?,
    }
    listing::apply_manifest(&mut container.items, manifest, overview);
    Ok(container)
}

/// The sorted items of all archives in the directory.
fn scan_archives(opener: &Opener, overview: &Overview) -> Result<Vec<Item>> {
    let names = opener.disk.list(&overview.path)?;
    let archives: Vec<_> = names
        .iter()
        .filter_map(|name| Some((overview.path.join(name), TarArchive::parse(name)?)))
        .collect();
    if !archives.iter().any(|(_, (archive, _))| *archive == TarArchive::Base) {
        let detail = "it has a manifest, but neither base.tar nor PG_VERSION";
        return Err(Error::damaged(&overview.path, detail));
    }
    let mut scanner = Scanner::new(opener, overview.manifest.as_ref().expect("it commits"));
    for (path, (archive, codec)) in &archives {
        scanner.scan(path, *archive, *codec)?;
    }
    let (mut items, map) = scanner.finish();
    let tablespaces = tablespace::parse_map(&map)
        .map_err(|error| Error::damaged(&overview.path.join(tablespace::MAP_PATH), error))?;
    let links = tablespaces.into_iter().map(|tablespace| {
        let kind = Kind::Tablespace(tablespace::normalize(&tablespace.location));
        listing::made_up(tablespace::link_path(tablespace.oid), kind, ItemPlace::Tree)
    });
    // Two archives may both list a directory, and a link goes before a directory of its name.
    items.splice(0..0, links);
    items.retain(|item| item.entry.path != Path::new(""));
    listing::merge(&mut items, Vec::new());
    items.dedup_by(|later, first| {
        later.entry.path == first.entry.path && later.entry.file().or(first.entry.file()).is_none()
    });
    Ok(items)
}
