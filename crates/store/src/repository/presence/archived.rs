//! Whether an archived file is whole, found in little memory, and mending one that is not.

use std::io::{BufReader, Read};
use std::path::Path;

use blockio::{Crc, Disk};

use crate::backup::stream::Watched;
use crate::repository::stored_wal::CONTENT_BYTES_MAX;
use crate::repository::{Repository, StoredWal};
use crate::{Error, Keys, Result};

const BUFFER_BYTES: usize = 1 << 20;

/// What `consume` makes of an archived file as it is stored, if that matches its checksum.
pub fn stream_stored<T>(
    copy: &StoredWal,
    disk: &Disk,
    consume: impl FnOnce(&mut dyn Read) -> T,
) -> Result<(T, u64)> {
    let (file, mut crc, mut total) = (disk.open(&copy.path)?, Crc::default(), 0);
    let mut stored = Watched::new(BufReader::with_capacity(BUFFER_BYTES, file.cursor()), |bytes| {
        crc = crc.followed_by(Crc::of(bytes), bytes.len() as u64);
        total += bytes.len() as u64;
    });
    let value = consume(&mut stored);
    stored.finish().map_err(|error| Error::in_stream(&copy.path, error))?;
    if crc != copy.crc {
        let detail =
            if total == 0 { "it is empty" } else { "it does not match the checksum in its name" };
        return Err(Error::damaged(&copy.path, detail));
    }
    Ok((value, total))
}

/// The same for the file as the server wrote it. Also returns its length.
pub fn stream_wal<T>(
    copy: &StoredWal,
    disk: &Disk,
    keys: &Keys,
    consume: impl FnOnce(&mut dyn Read) -> T,
) -> Result<(T, u64)> {
    let (mut hasher, mut total) = (blake3::Hasher::new(), 0);
    let damaged = |error| Error::in_stream(&copy.path, error);
    let decode = |stored: &mut dyn Read| {
        let packed: Box<dyn Read> = match copy.is_encrypted {
            true => Box::new(keys.reader(stored, &copy.path)?),
            false => Box::new(stored),
        };
        let packed = BufReader::with_capacity(BUFFER_BYTES / 4, packed);
        let content = compress::stream::decode(copy.codec, packed).map_err(damaged)?;
        let mut content = Watched::new(content.take(CONTENT_BYTES_MAX as u64), |bytes| {
            hasher.update(bytes);
            total += bytes.len() as u64;
        });
        let value = consume(&mut content);
        content.finish().map(|()| value).map_err(damaged)
    };
    let value = stream_stored(copy, disk, decode)?.0?;
    if !hasher.finalize().to_hex().starts_with(&copy.facts.fingerprint.to_string()) {
        let detail = "its content does not match the fingerprint in its name";
        return Err(Error::damaged(&copy.path, detail));
    }
    Ok((value, total))
}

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

/// Puts `whole` on `member`, in place of its `damaged` copies.
pub fn mend_wal(
    repository: &Repository,
    whole: &StoredWal,
    member: &Path,
    damaged: &[&StoredWal],
) -> Result<()> {
    repository.archive().put(whole, &whole.read_stored(&repository.disk)?, &[member])?;
    let mut left = damaged.iter().filter(|copy| copy.path.file_name() != whole.path.file_name());
    Ok(left.try_for_each(|copy| repository.disk.remove_file(&copy.path))?)
}
