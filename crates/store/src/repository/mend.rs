//! Which key an archived file has, and mending one that is not whole.

use std::io::BufReader;
use std::path::Path;

use blockio::internal::if_removable;

use super::stored_wal::stream_stored;
use super::{Repository, RepositoryError, StoredWal};
use crate::error::first_whole;
use crate::{Error, Result};

/// Whether `copy` is encrypted to one of `recipients`. Only a secret key of theirs can tell.
pub fn is_encrypted_to(
    repository: &Repository,
    copy: &StoredWal,
    recipients: &[String],
) -> Option<bool> {
    let (keys, file) = (repository.keys.of(recipients)?, repository.disk.open(&copy.path).ok()?);
    match keys.reader(BufReader::new(file.cursor()), &copy.path) {
        Ok(_) => Some(true),
        Err(error) => matches!(error, Error::WrongKey(_)).then_some(false),
    }
}

/// How to mend an archived file.
#[derive(Clone, Copy, Default)]
pub struct WalMending<'a> {
    /// The same file in another repository, for when no member has it whole.
    pub spares: &'a [StoredWal],
    /// It writes nothing.
    pub is_dry: bool,
}

/// Gives each member that lacks a whole one of `copies` another member's. Returns whether any got
/// one, and what stood in the way of the rest.
pub fn mend_wal(
    repository: &Repository,
    copies: &[StoredWal],
    how: WalMending<'_>,
) -> (bool, Vec<Error>) {
    // Nothing tells which is right.
    if StoredWal::require_alike(copies).is_err() {
        return (false, Vec::new());
    }
    let read = |copy| (copy, stream_stored(copy, &repository.disk, |_| ()));
    let mut results: Vec<_> = copies.iter().map(read).collect();
    let (mut is_mended, mut failures) = (false, Vec::new());
    let mut whole = results.iter().find(|(_, result)| result.is_ok()).map(|(copy, _)| *copy);
    if whole.is_none() && !how.spares.is_empty() {
        let spare = StoredWal::require_alike(copies.iter().chain(how.spares))
            .and_then(|()| first_whole(how.spares, |spare| read(spare).1.map(|_| spare)));
        whole =
            spare.and_then(|it| admit(repository, it)).map_err(|error| failures.push(error)).ok();
    }
    for member in repository.present() {
        let own: Vec<_> =
            results.extract_if(.., |(copy, _)| copy.path.starts_with(member)).collect();
        // Trouble with a copy is no reason to replace it.
        let is_needed = own.iter().all(|(_, it)| it.as_ref().is_err_and(|it| !it.is_trouble()));
        let Some(whole) = whole.filter(|_| is_needed) else {
            failures.extend(own.into_iter().filter_map(|(_, result)| result.err()));
            continue;
        };
        let damaged: Vec<_> = own.iter().map(|(copy, _)| *copy).collect();
        match if how.is_dry { Ok(()) } else { replace(repository, whole, member, &damaged) } {
            Ok(()) => is_mended = true,
            Err(error) => failures.push(error),
        }
    }
    (is_mended, failures)
}

/// Fails if the repository is encrypted, and `spare` is not.
fn admit<'a>(repository: &Repository, spare: &'a StoredWal) -> Result<&'a StoredWal> {
    let is_plain = !spare.is_encrypted && spare.name.history_of().is_none();
    if is_plain && repository.is_encrypted()? {
        return Err(RepositoryError::Unencrypted.into());
    }
    Ok(spare)
}

/// Puts `whole` on `member`, in place of its `damaged` copies.
fn replace(
    repository: &Repository,
    whole: &StoredWal,
    member: &Path,
    damaged: &[&StoredWal],
) -> Result<()> {
    repository.archive().put(whole, &whole.read_stored(&repository.disk)?, &[member])?;
    let mut left = damaged.iter().filter(|copy| copy.path.file_name() != whole.path.file_name());
    Ok(left.try_for_each(|copy| if_removable(repository.disk.remove_file(&copy.path)))?)
}
