//! Which key an archived file has, and mending one that is not whole.

use std::io::BufReader;
use std::path::Path;

use super::stored_wal::stream_stored;
use super::{Repository, StoredWal};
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

/// Gives each member that lacks a whole one of `copies` another member's. Returns whether any got
/// one, and what stood in the way of the rest.
pub fn mend_wal(repository: &Repository, copies: &[StoredWal]) -> (bool, Vec<Error>) {
    // Nothing tells which is right.
    if StoredWal::require_alike(copies).is_err() {
        return (false, Vec::new());
    }
    let read = |copy| (copy, stream_stored(copy, &repository.disk, |_| ()));
    let mut results: Vec<_> = copies.iter().map(read).collect();
    let whole = results.iter().find(|(_, result)| result.is_ok()).map(|(copy, _)| *copy);
    let (mut is_mended, mut failures) = (false, Vec::new());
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
        match replace(repository, whole, member, &damaged) {
            Ok(()) => is_mended = true,
            Err(error) => failures.push(error),
        }
    }
    (is_mended, failures)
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
    Ok(left.try_for_each(|copy| repository.disk.remove_file(&copy.path))?)
}
