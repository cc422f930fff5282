//! The room that a backup leaves free on a destination.
//!
//! `wal-push` writes to every member of a repository. So one that a backup has filled stops the
//! server's archiving, however much room the others have.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockio::internal::{Space, no_room};
use blockio::{Disk, Error, Result, if_exists, is_object};
use parking_lot::{Condvar, Mutex};

use crate::layout::{MARKER, is_guest_name};

const MEBIBYTE: u64 = 1 << 20;
const FOR_WAL_BYTES_MIN: u64 = 1 << 30;
const FOR_WAL_BYTES_MAX: u64 = 16 << 30;
/// Others write there too, so the filesystem is asked again after this much.
const UNMEASURED_BYTES_MAX: u64 = 256 << 20;

/// A hundredth of the filesystem, within bounds. A small one still has two thirds for backups.
fn for_wal(total_bytes: u64) -> u64 {
    (total_bytes / 100).clamp(FOR_WAL_BYTES_MIN, FOR_WAL_BYTES_MAX).min(total_bytes / 3)
}

/// What a backup at `destination` leaves free of `space`: nothing, unless it lies in a repository.
pub(crate) fn kept_bytes(destination: &Path, space: Space, disk: &Disk) -> Result<u64> {
    let is_guest = destination.file_name().is_some_and(is_guest_name);
    let Some(member) = destination.ancestors().nth(2 + usize::from(is_guest)) else { return Ok(0) };
    let marker = if_exists(disk.metadata(&member.join(MARKER)))?;
    Ok(marker.map_or(0, |_| for_wal(space.total_bytes)))
}

/// Decides whether one destination may take more.
pub(crate) struct Room {
    disk: Disk,
    path: PathBuf,
    kept_bytes: u64,
    shared: Arc<SharedBalance>,
}

/// Shared by the destinations on one filesystem.
#[derive(Default)]
struct SharedBalance {
    balance: Mutex<Balance>,
    changed: Condvar,
}

#[derive(Default)]
struct Balance {
    /// What may be admitted before the filesystem is asked again.
    credit_bytes: u64,
    being_written_bytes: u64,
}

/// Lives until its bytes are written.
pub(crate) struct AdmittedBytes<'a>(&'a SharedBalance, u64);

impl Room {
    /// One for each of `destinations`, which exist.
    pub fn of_each(destinations: &[PathBuf], disk: &Disk) -> Result<Vec<Self>> {
        let mut by_device = HashMap::<u64, Arc<SharedBalance>>::new();
        let room = |path: &PathBuf| {
            let kept_bytes =
                Space::of(path, disk)?.map_or(Ok(0), |it| kept_bytes(path, it, disk))?;
            let shared = match is_object(path) {
                true => Arc::default(),
                false => Arc::clone(by_device.entry(disk.metadata(path)?.dev()).or_default()),
            };
            Ok(Self { disk: disk.clone(), path: path.clone(), kept_bytes, shared })
        };
        destinations.iter().map(room).collect()
    }

    /// Fails as a full disk does, if `bytes` more would take the room that is kept.
    pub fn admit(&self, bytes: u64) -> Result<Option<AdmittedBytes<'_>>> {
        if self.kept_bytes == 0 {
            return Ok(None);
        }
        let mut balance = self.shared.balance.lock();
        while balance.credit_bytes < bytes {
            let usable = self.disk.free_bytes(&self.path)?.saturating_sub(self.kept_bytes);
            match usable.checked_sub(balance.being_written_bytes + bytes) {
                Some(rest) => balance.credit_bytes = bytes + (rest / 4).min(UNMEASURED_BYTES_MAX),
                None if balance.being_written_bytes == 0 => return Err(self.refusal()),
                // The filesystem may have counted those bytes already.
                None => self.shared.changed.wait(&mut balance),
            }
        }
        balance.credit_bytes -= bytes;
        balance.being_written_bytes += bytes;
        Ok(Some(AdmittedBytes(&self.shared, bytes)))
    }

    /// Says why a destination is full although `df` shows room, if that is so.
    pub fn explanation(&self) -> Option<Error> {
        (self.kept_bytes > 0).then(|| self.refusal())
    }

    fn refusal(&self) -> Error {
        let why = format!(
            "no room is left for the backup\n\
            detail: {} MiB of this member stay free for WAL.\n\
            hint: Expire some backups, or add a member.",
            self.kept_bytes.div_ceil(MEBIBYTE)
        );
        no_room(&self.path, why)
    }
}

impl Drop for AdmittedBytes<'_> {
    fn drop(&mut self) {
        self.0.balance.lock().being_written_bytes -= self.1;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wal_gets_a_third_of_a_small_member_and_a_hundredth_of_a_large_one() {
        let totals = [30, 3 << 10, 50 << 10, 400 << 10, 100 << 20];
        let kept = totals.map(|total| for_wal(total * MEBIBYTE) / MEBIBYTE);
        assert_eq!(kept, [10, 1 << 10, 1 << 10, 4 << 10, 16 << 10]);
    }
}
