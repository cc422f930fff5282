//! Reading one backup: its files, and the records of WAL that has no checksum.

use std::collections::BTreeSet;
use std::path::Path;

use store::internal::parse_wal;
use store::{Area, Backup};

use crate::damage::{self, Losses};
use crate::task::ProgressCounter;
use crate::{Message, Result, Task, WarningCode};

/// What that has found.
pub struct BackupReading {
    pub losses: Losses,
    /// What has kept files from being read.
    pub troubles: BTreeSet<Message>,
    pub is_wal_parsed: bool,
}

impl BackupReading {
    pub fn of(backup: &Backup, progress: &ProgressCounter, task: &Task) -> Result<Self> {
        let (losses, troubles) = damage::read_all(backup, progress, task)?;
        Ok(Self { losses, troubles, is_wal_parsed: false })
    }

    pub fn parse_wal(
        &mut self,
        backup: &Backup,
        directory: Option<&Path>,
        task: &Task,
    ) -> Result<()> {
        let parsed = parse_wal(backup, directory);
        task.stop.check()?;
        match parsed {
            Ok(()) => self.is_wal_parsed = directory.is_none(),
            Err(ref error @ store::Error::Unreadable { ref file, .. }) => {
                self.losses.entry((Area::Data, file.clone())).or_insert(Message::of(error));
            }
            Err(error @ store::Error::TooNew { .. }) => {
                task.alarm(WarningCode::NotVerified, Message::of(error))
            }
            Err(trouble) if trouble.is_trouble() => _ = self.troubles.insert(Message::of(trouble)),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}
