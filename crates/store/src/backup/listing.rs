//! Matching what a container holds with what its manifest and catalog list.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use blockio::{Crc, Mode};
use postgres::manifest::Manifest;
use postgres::tablespace;

use super::{DefectText, Item, ItemPlace, Overview, Volumes};
use crate::layout::META_DIRECTORY;
use crate::{Area, Attributes, Cataloged, Entry, Kind, path};

/// `pg_basebackup -R` adds or extends these after the manifest is written.
const WRITTEN_LATER: [&str; 3] = ["postgresql.auto.conf", "recovery.signal", "standby.signal"];

/// An entry that is listed and absent, or only implied, and so has no attributes of its own.
pub fn made_up(path: impl Into<PathBuf>, kind: Kind, place: ItemPlace) -> Item {
    let unknown = Attributes { mode: Mode(0o700), user: 0, group: 0, modified: 0, nanoseconds: 0 };
    Item::new(Entry::new(path, kind, unknown), place)
}

fn position(items: &[Item], area: Area, path: &Path) -> Option<usize> {
    items.binary_search_by(|item| item.entry.key().cmp(&(area, path))).ok()
}

/// `items` must be sorted.
pub fn find<'a>(items: &'a [Item], area: Area, path: &Path) -> Option<&'a Item> {
    position(items, area, path).map(|at| &items[at])
}

/// Adds `more` and the directories that anything implies, and sorts.
pub fn merge(items: &mut Vec<Item>, more: Vec<Item>) {
    items.extend(more);
    let data = || items.iter().map(|item| &item.entry).filter(|entry| entry.area == Area::Data);
    let mut known: HashSet<&Path> =
        data().filter(|entry| entry.file().is_none()).map(|entry| &*entry.path).collect();
    known.insert(Path::new(""));
    let implied =
        data().flat_map(|entry| entry.path.ancestors().skip(1)).filter(|path| known.insert(path));
    let implied: Vec<_> =
        implied.map(|path| made_up(path, Kind::Directory, ItemPlace::Tree)).collect();
    items.extend(implied);
    items.sort_by(|a, b| a.entry.key().cmp(&b.entry.key()));
}

/// The items of a catalog whose files lie in frames. Those without pieces lie in the tree.
pub fn from_frames(entries: Vec<Cataloged>, volumes: &Volumes) -> Result<Vec<Item>, String> {
    let item = |Cataloged { entry, crc, hashes, pieces }| {
        if pieces.is_empty() && entry.area == Area::Meta {
            return Ok(Item { crc, hashes, ..Item::new(entry, ItemPlace::Tree) });
        }
        let (bytes, joined) = pieces.iter().fold((0, Crc::default()), |(bytes, joined), piece| {
            (bytes + u64::from(piece.bytes), joined.followed_by(piece.crc, piece.bytes.into()))
        });
        if bytes != entry.size()
            || joined != crc.unwrap_or_default()
            || !pieces.iter().all(|piece| volumes.covers(piece))
        {
            let path = entry.path;
            return Err(format!("the catalog's pieces of {path:?} do not make up that file"));
        }
        Ok(Item { crc, hashes, ..Item::new(entry, ItemPlace::Pieces(pieces)) })
    };
    entries.into_iter().map(item).collect()
}

/// Gives the sorted `items` that were found what our catalog knows of them, and marks what is gone.
pub fn apply_catalog(items: &mut Vec<Item>, entries: Vec<Cataloged>, overview: &Overview) {
    let mut more = Vec::new();
    for Cataloged { entry, crc, hashes, .. } in entries {
        match position(items, entry.area, &entry.path).map(|at| &mut items[at]) {
            Some(item) if entry.file().is_some() => {
                check_size(item, entry.size());
                (item.entry.kind, item.crc, item.hashes) = (entry.kind, crc, hashes);
            }
            Some(_) => {}
            None if entry.area == Area::Meta => {
                more.push(Item { crc, ..Item::new(entry, ItemPlace::Tree) })
            }
            None if entry.file().is_some() => {
                more.push(Item::new(entry, ItemPlace::Lost("it is missing".into())))
            }
            None => {
                overview.defects.add_damage(DefectText::NoDirectory(&entry.path, &overview.path));
                more.push(Item::new(entry, ItemPlace::Tree));
            }
        }
    }
    merge(items, more);
}

/// Gives the sorted `items` their checksums, marks what is gone, and reports what is not listed.
pub fn apply_manifest(items: &mut Vec<Item>, manifest: &Manifest, overview: &Overview) {
    let is_written_later = |path: &Path| {
        overview.record.is_none() && WRITTEN_LATER.iter().any(|name| path == Path::new(name))
    };
    let mut more = Vec::new();
    // pg_combinebackup lists the folder of ours that it carries along. That protects itself.
    let is_ours = |path: &Path| overview.record.is_none() && path.starts_with(META_DIRECTORY);
    for listed in manifest.files.iter().filter(|listed| !is_ours(&listed.path)) {
        match position(items, Area::Data, &listed.path).map(|at| &mut items[at]) {
            Some(item) if is_written_later(&listed.path) && item.entry.size() > listed.size => {}
            Some(item) => {
                check_size(item, listed.size);
                item.checksum = listed.checksum.clone();
                if item.crc.is_some_and(|crc| item.expected_crc() != Some(crc)) {
                    item.place = ItemPlace::Lost(
                        "the manifest and the catalog give it different checksums".into(),
                    );
                }
            }
            None if is_written_later(&listed.path) && listed.size == 0 => {}
            None => {
                let place = ItemPlace::Lost("it is missing".into());
                more.push(made_up(&listed.path, Kind::file(listed.size), place));
            }
        }
    }
    for entry in items.iter().map(|item| &item.entry) {
        let may_be_unlisted = entry.area == Area::Meta
            || entry.is_in_wal()
            || WRITTEN_LATER.iter().any(|name| entry.path == Path::new(name));
        if entry.file().is_some() && !may_be_unlisted && manifest.find(&entry.path).is_none() {
            overview.defects.add_damage(DefectText::Unlisted(&entry.path, &overview.path));
        }
    }
    merge(items, more);
}

pub fn check_size(item: &mut Item, expected: u64) {
    match item.entry.file() {
        Some(info) if info.size == expected => return,
        Some(info) => {
            item.place = ItemPlace::Lost(DefectText::Size(info.size, expected).to_string())
        }
        None => item.place = ItemPlace::Lost("it is not a regular file".into()),
    }
    item.entry.kind = Kind::file(expected);
}

/// Fails unless writing the sorted `items` in order stays inside the output.
pub fn check_shape(items: &[Item], is_cluster: bool) -> Result<(), String> {
    if let Some(pair) = items.windows(2).find(|pair| pair[0].entry.key() == pair[1].entry.key()) {
        return Err(format!("it holds {:?} twice", pair[0].entry.path));
    }
    let mut total: u64 = 0;
    for entry in items.iter().map(|item| &item.entry) {
        let is_top = entry.key() == (Area::Data, Path::new("")) && entry.kind == Kind::Directory;
        if !is_top && !path::is_inside(&entry.path) {
            return Err(format!("the path {:?} leads outside the backup", entry.path));
        }
        let kind_fits = match (&entry.kind, entry.area) {
            (Kind::File(_), _) | (Kind::Directory, Area::Data) => true,
            (Kind::Symlink(_), Area::Data) => !is_cluster,
            (Kind::Tablespace(_), Area::Data) => {
                is_cluster
                    && tablespace::split_path(&entry.path)
                        .is_some_and(|(oid, _)| tablespace::link_path(oid) == entry.path)
            }
            (_, Area::Meta) => false,
        };
        let parent = entry.path.parent().filter(|it| entry.area == Area::Data && *it != "");
        let is_directory =
            |item: &Item| matches!(item.entry.kind, Kind::Directory | Kind::Tablespace(_));
        let has_directory = |path| find(items, Area::Data, path).is_some_and(is_directory);
        if !kind_fits || !parent.is_none_or(has_directory) {
            return Err(format!(
                "{:?} is a link where none may be, or lies below something that is no directory",
                entry.path
            ));
        }
        total = total
            .checked_add(entry.size())
            .filter(|total| *total < 1 << 60)
            .ok_or("its files claim more than 1 EiB")?;
    }
    Ok(())
}
