//! Whether each backup of a list builds on the one before it.

use crate::{Backup, ChainError, ChangeMethod, Overview};

pub fn check(backups: &[Backup]) -> Result<(), ChainError> {
    let path = |backup: &Backup| backup.path().to_owned();
    for (index, backup) in backups.iter().enumerate() {
        if backups[..index].iter().any(|earlier| is_same(&earlier.overview, &backup.overview)) {
            return Err(ChainError::Duplicate(path(backup)));
        }
        if source(backup) != source(&backups[0]) {
            return Err(ChainError::OtherSource {
                child: path(backup),
                child_source: source(backup),
                parent: path(&backups[0]),
                parent_source: source(&backups[0]),
            });
        }
    }
    for (index, child) in backups.iter().enumerate() {
        let before = index.checked_sub(1).map(|before| &backups[before]);
        let fits = |parent: &&Backup| builds_on(child, &parent.overview);
        if before.filter(fits).is_none()
            && let Some(parent) = backups[index + 1..].iter().find(fits)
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
