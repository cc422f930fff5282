//! The configuration that a restored server inherits from its source.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use postgres::config::{self, Include};
use postgres::tablespace;
use store::{Area, Kind, SAVED_CONFIG};

use crate::context::Context;
use crate::rebuild::Edited;

pub const MAIN: &str = "postgresql.conf";
pub const AUTO: &str = "postgresql.auto.conf";
const DATA_DIRECTORY: &str = "data_directory";
/// Stands for the data directory while a relative path is resolved.
const ROOT: &str = "/$PGDATA";

/// Comments out what is the source's own, in the main file and in all that it includes:
/// data_directory cannot be overridden from another file.
pub fn detach(edited: &mut Edited<'_>, context: &Context) -> Result<()> {
    let is_sources = |name: &str| {
        name.starts_with("recovery_target") || [DATA_DIRECTORY, "external_pid_file"].contains(&name)
    };
    let (mut pending, mut seen, mut outside) =
        (vec![PathBuf::from(MAIN)], BTreeSet::from([AUTO.into()]), Vec::new());
    while let Some(path) = pending.pop() {
        let Some(text) = edited.read(&path)?.filter(|_| seen.insert(path.clone())) else {
            continue;
        };
        for include in config::includes(&text) {
            let (Include::File(named) | Include::IfExists(named) | Include::Directory(named)) =
                &include;
            let resolved =
                tablespace::normalize(&Path::new(ROOT).join(&path).with_file_name("").join(named));
            match (resolved.strip_prefix(ROOT), &include) {
                (Ok(folder), Include::Directory(_)) => pending.extend(
                    edited.files(Area::Data).map(|item| item.entry.path.clone()).filter(|path| {
                        path.parent() == Some(folder) && path.extension() == Some("conf".as_ref())
                    }),
                ),
                (Ok(file), _) => pending.push(file.into()),
                (Err(_), _) => outside.push(named.clone()),
            }
        }
        let detached = config::without(&text, is_sources);
        if detached != text {
            edited.put(path, detached);
        }
    }
    if !outside.is_empty() && names_data_directory(edited, &seen)? {
        context.console.alarm(format!(
                "the configuration includes {outside:?} from outside the restore, and may get the source's {DATA_DIRECTORY} from there; see what `postgres -D DIR -C {DATA_DIRECTORY}` prints before you start it"
            ));
    }
    Ok(())
}

/// Whether a configuration file other than `known` does.
fn names_data_directory(edited: &Edited<'_>, known: &BTreeSet<PathBuf>) -> Result<bool> {
    let saved = edited.files(Area::Meta).filter(|item| item.entry.path.starts_with(SAVED_CONFIG));
    let inside = edited
        .files(Area::Data)
        .filter(|item| item.entry.path.extension() == Some("conf".as_ref()));
    saved
        .chain(inside)
        .filter(|item| !known.contains(&item.entry.path))
        .try_fold(false, |found, item| {
            Ok(found || config::setting(&edited.content(item)?, DATA_DIRECTORY).is_some())
        })
}

/// Puts what lay outside the source's data directory where no server reads it.
pub fn add_saved(edited: &mut Edited<'_>) -> Result<()> {
    let saved: Vec<_> =
        edited.files(Area::Meta).filter(|item| item.entry.path.starts_with(SAVED_CONFIG)).collect();
    let folders: BTreeSet<_> =
        saved.iter().flat_map(|item| item.entry.path.ancestors().skip(1)).collect();
    for folder in folders.into_iter().filter(|folder| *folder != "") {
        edited.add(folder, Kind::Directory, Vec::new());
    }
    for item in &saved {
        edited.put(&item.entry.path, edited.content(item)?);
    }
    // The source may itself have been restored.
    edited.edits.dropped.extend(saved.first().map(|_| SAVED_CONFIG.into()));
    Ok(())
}
