//! Checking the stored bytes of volumes that reading their files does not touch.

use std::sync::atomic::Ordering;

use blockio::in_parallel;

use super::{FrameCopy, SCRATCH, Volumes};
use crate::{Error, Result};

impl Volumes {
    /// Checks the frames that have not been read, or with parity every stretch.
    pub fn audit(&self, jobs: usize) -> Result<()> {
        if let Some(healer) = self.healer() {
            return healer.audit(jobs).map(drop);
        }
        let is_due = |copy: &&FrameCopy| {
            !copy.is_checked.load(Ordering::Relaxed)
                && self.is_on_disk(copy)
                && !self.volume_of(copy).has_trouble
        };
        let due: Vec<_> = self.copies.iter().filter(is_due).collect();
        let checked = in_parallel(&due, jobs, |copy| {
            self.opener.stop.check()?;
            let result = SCRATCH.with_borrow_mut(|scratch| {
                self.read_stored(copy, scratch.stored.reset_to(copy.frame.bytes as usize))
            });
            result.unwrap_or_else(|error| self.defects.add(&error));
            Ok(())
        });
        checked.map(drop)
    }

    /// Checks each volume as it is stored, which needs no key. Says whether it has parity that
    /// makes up for all that is wrong.
    pub fn audit_whole(&self, jobs: usize) -> Result<bool> {
        if let Some(healer) = self.healer() {
            return healer.audit(jobs);
        }
        let (disk, stop) = (&self.opener.disk, &self.opener.stop);
        let present: Vec<_> = self.volumes.iter().filter(|volume| volume.size.is_ok()).collect();
        let checked = in_parallel(&present, jobs, |volume| {
            let file = disk.open(&volume.path).map_err(Error::from);
            let result = file.and_then(|file| volume.whole.read(&file, stop, |_| Ok(())));
            stop.check()?;
            result.unwrap_or_else(|error| self.defects.add(&error));
            Ok(())
        });
        checked.map(|_| false)
    }
}
