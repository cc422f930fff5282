//! Whether a server can pause at its target. One that takes no connections yet is promoted instead.

use std::ops::ControlFlow;

use postgres::internal::{WalEvent, Xid};

use super::{BackupIndex, BranchIndex, Planner, RecoveryEnd};
use crate::Result;

impl Planner<'_> {
    /// Says no only if the archive shows that the server still waits for a transaction at `end`.
    pub(super) fn can_pause(
        &self,
        backup: BackupIndex,
        branch: BranchIndex,
        end: &RecoveryEnd,
    ) -> Result<bool> {
        let Some(position) = &self[backup].position else { return Ok(true) };
        let first = self.stretches_from(branch, position.start).next();
        let Some(stretch) = first.filter(|it| it.start <= position.start) else { return Ok(true) };
        let mut awaited: Option<Xid> = None;
        self.wal.read(&stretch, &mut |lsn, event| match event {
            _ if !end.replays(lsn, position.end) => ControlFlow::Break(()),
            WalEvent::Running { is_complete: false, oldest, next }
                if oldest.precedes(*awaited.get_or_insert(next)) =>
            {
                ControlFlow::Continue(())
            }
            WalEvent::Running { .. } | WalEvent::Restart => {
                awaited = None;
                ControlFlow::Break(())
            }
            _ => ControlFlow::Continue(()),
        })?;
        Ok(awaited.is_none())
    }
}
