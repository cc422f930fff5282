//! Whether each backup of a list builds on the one before it.

use std::path::PathBuf;

use postgres::label::Start;

use crate::{Backup, ChangeMethod, Overview};

/// Why backups do not form a chain.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum ChainError {
    #[error("{0:?} is in the list twice; give each backup once, oldest first")]
    Duplicate(PathBuf),
    #[error("{child:?} comes before {parent:?}, which it builds on; list the backups oldest first")]
    WrongOrder { child: PathBuf, parent: PathBuf },
    #[error(
        "{0:?} is incremental, and the first backup must be full; list the whole chain oldest first, or only its newest backup"
    )]
    FirstIsIncremental(PathBuf),
    #[error("{0:?} is a full backup, and only the first may be; list one chain, oldest first")]
    LaterIsFull(PathBuf),
    #[error("{child:?} is a backup of {child_source}, but {parent:?} is one of {parent_source}")]
    OtherSource { child: PathBuf, child_source: String, parent: PathBuf, parent_source: String },
    #[error(
        "{child:?} builds on a backup that starts at {wanted}, but {parent:?} before it starts at {found}; list every backup of the chain, oldest first"
    )]
    Gap { child: PathBuf, wanted: Start, parent: PathBuf, found: Start },
    #[error(
        "{child:?} does not build on {parent:?}, which holds another state or history of the source; its parent was {recorded:?}"
    )]
    OtherHistory { child: PathBuf, parent: PathBuf, recorded: PathBuf },
    #[error(
        "data checksums were turned on between {parent:?} and {child:?}, which rewrote pages without WAL; take a full backup, or an incremental one with --changes hashes"
    )]
    ChecksumsTurnedOn { child: PathBuf, parent: PathBuf },
    #[error(
        "{child:?} is incremental, and its parent ({wanted}) was not found; name its place with --search, or list the whole chain{also}"
    )]
    ParentNotFound { child: PathBuf, wanted: String, also: String },
    #[error(
        "{child:?} names its parent only by LSN, and {one:?} and {other:?} both start there; list the whole chain, oldest first"
    )]
    AmbiguousParent { child: PathBuf, one: PathBuf, other: PathBuf },
    #[error("{child:?} holds only changes to {file:?}, and its parent {parent:?} lacks that file")]
    MissingFile { file: PathBuf, child: PathBuf, parent: PathBuf },
    #[error("the chain has more than {0} backups; combine its older part first")]
    TooLong(usize),
}

pub fn check(members: &[Backup]) -> Result<(), ChainError> {
    let path = |backup: &Backup| backup.path().to_owned();
    for (index, member) in members.iter().enumerate() {
        if members[..index].iter().any(|earlier| is_same(&earlier.overview, &member.overview)) {
            return Err(ChainError::Duplicate(path(member)));
        }
        if source(member) != source(&members[0]) {
            return Err(ChainError::OtherSource {
                child: path(member),
                child_source: source(member),
                parent: path(&members[0]),
                parent_source: source(&members[0]),
            });
        }
    }
    for (index, child) in members.iter().enumerate() {
        let before = index.checked_sub(1).map(|before| &members[before]);
        let fits = |parent: &&Backup| builds_on(child, &parent.overview);
        if before.filter(fits).is_none()
            && let Some(parent) = members[index + 1..].iter().find(fits)
        {
            return Err(ChainError::WrongOrder { child: path(child), parent: path(parent) });
        }
        match before {
            None if child.is_incremental() => {
                return Err(ChainError::FirstIsIncremental(path(child)));
            }
            None => {}
            Some(parent) => check_link(child, parent)?,
        }
    }
    Ok(())
}

fn check_link(child: &Backup, parent: &Backup) -> Result<(), ChainError> {
    let paths = || (child.path().to_owned(), parent.path().to_owned());
    if !child.is_incremental() {
        return Err(ChainError::LaterIsFull(paths().0));
    }
    let (clusters, recorded) = (child.cluster().zip(parent.cluster()), &child.origin().parent);
    if let Some((later, earlier)) = clusters
        && let Some(wanted) = later.parent_start().filter(|wanted| *wanted != earlier.start())
    {
        let (child, parent) = paths();
        return Err(ChainError::Gap { child, wanted, parent, found: earlier.start() });
    }
    if let Some(recorded) = recorded.as_ref().filter(|named| !parent.overview.holds(named.state_id))
    {
        let (child, parent) = paths();
        return Err(ChainError::OtherHistory { child, parent, recorded: recorded.path.clone() });
    }
    let by_hashes = recorded.as_ref().is_some_and(|named| named.changes == ChangeMethod::Hashes);
    if clusters.is_some_and(|(later, earlier)| {
        later.control.data_checksums && !earlier.control.data_checksums && !by_hashes
    }) {
        let (child, parent) = paths();
        return Err(ChainError::ChecksumsTurnedOn { child, parent });
    }
    Ok(())
}

/// Ours name their parent's state. Only a child by pg_basebackup is matched by LSN and timeline.
pub fn builds_on(child: &Backup, parent: &Overview) -> bool {
    if let Some(named) = &child.origin().parent {
        return parent.holds(named.state_id);
    }
    child.cluster().zip(parent.position()).is_some_and(|(cluster, (identifier, start))| {
        identifier.is_none_or(|identifier| identifier == cluster.control.system_identifier)
            && cluster.parent_start() == Some(start)
    })
}

/// Whether two are one backup, or copies of one.
pub fn is_same(a: &Overview, b: &Overview) -> bool {
    match (&a.record, &b.record) {
        (Some(a), Some(b)) => a.id == b.id,
        (None, None) => a.state_id() == b.state_id(),
        _ => false,
    }
}

fn source(backup: &Backup) -> String {
    backup.cluster().map_or("an ordinary directory".into(), |cluster| {
        format!("the PostgreSQL {} cluster {}", cluster.major, cluster.control.system_identifier)
    })
}
