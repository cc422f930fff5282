//! Reading one backup: its files, and the records of WAL that has no checksum.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use engine::internal::WarningCode;
use store::internal::parse_wal;
use store::{Area, Backup};

use crate::args::Verify;
use crate::context::Context;
use crate::damage::{self, Losses};
use crate::ui::Progress;

/// What that has found.
pub struct Reading {
    pub losses: Losses,
    /// What has kept files from being read.
    pub troubles: BTreeSet<String>,
    pub is_wal_parsed: bool,
}

impl Reading {
    pub fn of(
        backup: &Backup,
        verify: &Verify,
        progress: &Progress,
        context: &Context,
    ) -> Result<Self> {
        let (losses, troubles) = damage::read_all(backup, verify.jobs.count(), progress, context)?;
        Ok(Self { losses, troubles, is_wal_parsed: false })
    }

    pub fn parse_wal(
        &mut self,
        backup: &Backup,
        directory: Option<&Path>,
        context: &Context,
    ) -> Result<()> {
        let parsed = parse_wal(backup, directory);
        context.stop.check()?;
        match parsed {
            Ok(()) => self.is_wal_parsed = directory.is_none(),
            Err(ref error @ store::Error::Unreadable { ref file, .. }) => {
                self.losses.entry((Area::Data, file.clone())).or_insert(error.to_string());
            }
            Err(error @ store::Error::TooNew { .. }) => {
                context.console.alarm(WarningCode::NotVerified, error.to_string())
            }
            Err(trouble) if trouble.is_trouble() => _ = self.troubles.insert(trouble.to_string()),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}
