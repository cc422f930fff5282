//! Claiming the destinations of a striped backup, which may hold an earlier run of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use blockio::SyncQueue;

use super::interrupted::{InterruptedTake, is_unused};
use crate::commit::Claim;
use crate::outputs::{own_names, require_empty};
use crate::record::ResumeTerms;
use crate::writing::SinkSettings;
use crate::{Outputs, Result};

/// What earlier runs have left may be out of date, and take the room that a new backup would need.
/// So a run that finds no room in the same destinations keeps nothing, and the next begins anew.
pub struct StripedClaim {
    /// Absent once it is committed.
    pub claim: Option<Claim>,
    /// Present if such volumes are there. The writers raise it when they find no room.
    pub must_discard: Option<Arc<AtomicBool>>,
}

impl StripedClaim {
    pub fn held(&mut self) -> &mut Claim {
        self.claim.as_mut().expect("it is not committed yet")
    }
}

impl Drop for StripedClaim {
    fn drop(&mut self) {
        let is_due = self.must_discard.as_ref().is_some_and(|it| it.load(Ordering::Relaxed));
        if let Some(claim) = self.claim.as_mut().filter(|_| is_due) {
            claim.keep_on_failure(None);
        }
    }
}

/// With the take that was interrupted there, if it is resumed.
pub fn claim(
    outputs: &Outputs,
    settings: &SinkSettings,
    resume: Option<&ResumeTerms>,
    sync: &SyncQueue,
) -> Result<(Claim, Option<InterruptedTake>)> {
    let (disk, mode, paths) = (&settings.disk, settings.permissions.directory(), outputs.paths());
    let Some(terms) = resume else { return Ok((Claim::new(disk, outputs, mode, sync)?, None)) };
    Claim::admitting(disk, outputs, mode, sync, || {
        let found = InterruptedTake::find(disk, paths)?.filter(|it| it.terms == *terms);
        let found = found.filter(|found| found.lacking(paths).is_none());
        for path in paths.iter().filter(|_| found.is_none()) {
            if !is_unused(&own_names(disk, path)?) {
                require_empty(disk, path, paths)?;
            }
        }
        Ok(found)
    })
}
