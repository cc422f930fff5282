//! Finding the parent of an incremental backup.

use std::path::PathBuf;

use super::ChainError;
use super::links::{builds_on, is_same};
use crate::{Backup, Error, Result};

/// Opens a backup that `child` builds on, and that is none of `descendants`.
pub fn find_parent(child: &Backup, descendants: &[Backup], hints: &[PathBuf]) -> Result<Backup> {
    let opener = &child.opener;
    let recorded = child.origin().parent.as_ref().map(|parent| parent.path.clone());
    // A chain that was copied as a whole is read from the copy, not from where it came from.
    let beside = recorded.as_ref().and_then(|recorded| {
        let here = opener.disk.canonicalize(child.path()).ok()?;
        Some(here.parent()?.join(recorded.file_name()?))
    });
    let candidates = hints.iter().cloned().chain(beside).chain(recorded.clone());
    let mut first_failure = None;
    for path in candidates.chain(opener.neighbourhood(child.path())) {
        let is_parent = match opener.overview(&path) {
            Ok(found) => {
                builds_on(child, &found)
                    && !descendants.iter().any(|known| is_same(&known.overview, &found))
            }
            Err(Error::Io(cause)) if cause.is_not_found() => false,
            Err(error) => {
                if Some(&path) == recorded.as_ref() {
                    first_failure.get_or_insert(error);
                }
                false
            }
        };
        if is_parent {
            return opener.open(&path);
        }
    }
    let start = child.cluster().and_then(|cluster| cluster.parent_start());
    let wanted = match (recorded, start) {
        (Some(path), _) => format!("last seen at {path:?}"),
        (None, Some(start)) => format!("which starts at {start}"),
        (None, None) => "unknown".into(),
    };
    let defects = descendants.iter().flat_map(Backup::defects).map(|defect| defect.0);
    let others = first_failure.map(|error| error.to_string()).into_iter().chain(defects);
    let also = others.map(|problem| format!("\n  also: {problem}")).collect();
    Err(ChainError::ParentNotFound { child: child.path().to_owned(), wanted, also }.into())
}
