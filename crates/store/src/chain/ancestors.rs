//! Finding the parent of an incremental backup.

use std::path::{Path, PathBuf};

use compress::Spec;

use super::CHAIN_LENGTH_MAX;
use super::links::{builds_on, is_same};
use crate::backup::DefectText;
use crate::error::split_message;
use crate::{Area, Backup, ChainError, Error, Format, Opener, Overview, Result};

/// A backup that `child` builds on, and that is none of `descendants`.
pub fn find_parent(child: &Backup, descendants: &[Backup], hints: &[PathBuf]) -> Result<Overview> {
    let opener = &child.opener;
    let fits = |found: &Overview| {
        builds_on(child, found) && !descendants.iter().any(|known| is_same(&known.overview, found))
    };
    let recorded = child.origin().parent.as_ref().map(|parent| parent.path.as_path());
    let mut found: Vec<_> =
        hints.iter().filter_map(|path| opener.overview(path).ok()).filter(fits).collect();
    if found.is_empty() {
        // A state id is proof. An LSN is not, so then every candidate has to be seen.
        let wanted = if recorded.is_some() { 1 } else { usize::MAX };
        found = candidates(opener, child.path(), recorded).filter(fits).take(wanted).collect();
    }
    let Some(parent) = found.first() else {
        let trouble = trouble(opener, child.path(), recorded, hints);
        return Err(trouble.unwrap_or_else(|| not_found(child, descendants, recorded).into()));
    };
    if let Some(other) =
        found.iter().find(|other| recorded.is_none() && other.state_id() != parent.state_id())
    {
        let (child, one, other) =
            (child.path().to_owned(), parent.path.clone(), other.path.clone());
        return Err(ChainError::AmbiguousParent { child, one, other }.into());
    }
    Ok(found.swap_remove(0))
}

/// Whether `backup` is the very one that was `found`, and no copy of it.
pub fn lies_at(backup: &Backup, found: &Overview) -> bool {
    let real = |path| backup.opener.disk.canonicalize(path).ok();
    is_same(&backup.overview, found)
        && real(backup.path()).is_some_and(|path| Some(path) == real(&found.path))
}

/// The complete backups in the places where the parent of `child` may be, the likeliest first.
fn candidates<'a>(
    opener: &'a Opener,
    child: &'a Path,
    recorded: Option<&Path>,
) -> impl Iterator<Item = Overview> + use<'a> {
    let places = likely_places(opener, child, recorded).chain(opener.neighbourhood(child));
    places.filter_map(|path| opener.overview(&path).ok())
}

/// What keeps a likely place of the parent from being read, so that it may lie there.
fn trouble(
    opener: &Opener,
    child: &Path,
    recorded: Option<&Path>,
    hints: &[PathBuf],
) -> Option<Error> {
    let places = hints.iter().cloned().chain(likely_places(opener, child, recorded));
    places.filter_map(|path| opener.overview(&path).err()).find(Error::is_trouble)
}

fn likely_places(
    opener: &Opener,
    child: &Path,
    recorded: Option<&Path>,
) -> impl Iterator<Item = PathBuf> + use<> {
    // A chain that was copied as a whole is read from the copy, not from where it came from.
    let beside = recorded.and_then(|recorded| {
        let here = opener.disk.canonicalize(child).ok()?;
        Some(here.parent()?.join(recorded.file_name()?))
    });
    beside
        .into_iter()
        .chain(recorded.map(|recorded| opener.namesakes(recorded)).unwrap_or_default())
        .chain(recorded.map(Path::to_owned))
}

/// Says all that is known to be missing.
fn not_found(child: &Backup, descendants: &[Backup], recorded: Option<&Path>) -> ChainError {
    let start = child.cluster().and_then(|cluster| cluster.parent_start());
    let wanted = match (recorded, start) {
        (Some(path), _) => format!("last seen at {path:?}"),
        (None, Some(start)) => format!("which starts at {start}"),
        (None, None) => "unknown".into(),
    };
    let failure = recorded.and_then(|path| child.opener.overview(path).err());
    let failure =
        failure.filter(|error| !matches!(error, Error::Io(cause) if cause.is_not_found()));
    let defects = descendants.iter().flat_map(Backup::defects).map(|defect| defect.0);
    let others = failure.map(|error| error.to_string()).into_iter().chain(defects);
    let also = others.fold(String::new(), |also, problem| {
        let (message, rest) = split_message(&problem);
        format!("{also}\ndetail: There is also this problem: {message}.{rest}")
    });
    ChainError::ParentNotFound { child: child.path().to_owned(), wanted, also }
}

/// What records and catalogs tell of a backup's ancestors.
#[derive(Default)]
pub struct Ancestry {
    /// The destinations of those that were found.
    pub directories: Vec<PathBuf>,
    /// Those that are missing, or have lost files.
    pub problems: Vec<String>,
}

impl Backup {
    /// Fails if a file that a later backup may build on is known to be lost.
    pub fn require_data(&self) -> Result<()> {
        let mut items = self.items().iter();
        items.try_for_each(|item| match item.entry.area {
            Area::Data if !item.entry.is_in_wal() => self.require(item),
            _ => Ok(()),
        })
    }

    /// Follows our records back. A backup by pg_basebackup names no parent, and ends the search.
    pub fn ancestry(&self) -> Ancestry {
        let mut ancestry = Ancestry::default();
        if let Err(trouble) = self.trace(&mut ancestry) {
            ancestry.problems.push(trouble.to_string());
        }
        ancestry
    }

    /// Fails at the first trouble.
    fn trace(&self, ancestry: &mut Ancestry) -> Result<()> {
        let mut found = Vec::<Overview>::new();
        while found.len() < CHAIN_LENGTH_MAX {
            let child = found.last().unwrap_or(&self.overview);
            let Some(named) =
                child.record.as_ref().and_then(|record| record.origin.parent.as_ref())
            else {
                break;
            };
            let is_known = |candidate: &Overview| {
                found.iter().chain([&self.overview]).any(|known| is_same(known, candidate))
            };
            let parent = candidates(&self.opener, &child.path, Some(&named.path))
                .find(|candidate| candidate.holds(named.state_id) && !is_known(candidate));
            let Some(mut parent) = parent else {
                let path = &named.path;
                trouble(&self.opener, &child.path, Some(path), &[]).map_or(Ok(()), Err)?;
                ancestry.problems.push(DefectText::NoAncestor(path).to_string());
                break;
            };
            ancestry.directories.extend(parent.located.iter().flatten().cloned());
            // Without an index, a tar would have to be read whole.
            let is_indexed = parent.record.as_ref().is_some_and(|record| {
                record.compression.parse().is_ok_and(|spec: Spec| !spec.wants_single_frame())
            });
            if parent.format != Format::Tar || is_indexed {
                match self.opener.open_as_parent(&parent.path).and_then(|it| it.require_data()) {
                    Err(trouble) if trouble.is_trouble() => return Err(trouble),
                    loss => ancestry.problems.extend(loss.err().map(|loss| loss.to_string())),
                }
            }
            if let Some(manifest) = &mut parent.manifest {
                manifest.files = Vec::new();
            }
            found.push(parent);
        }
        Ok(())
    }
}

/// Like [`Backup::ancestry`], but fails if trouble with reading hides an ancestor.
pub fn ancestry(backup: &Backup) -> Result<Ancestry> {
    let mut ancestry = Ancestry::default();
    backup.trace(&mut ancestry).map(|()| ancestry)
}
