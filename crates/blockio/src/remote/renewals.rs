//! Whether our leases in a store still hold.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::backend::{Attempted, Setback, inside, split};

/// A holder who has not renewed for this long changes nothing until it has.
const HELD_FOR: Duration = Duration::from_secs(180);

/// For the key of each lease of ours, when it was last written, or nothing once it is lost. It is
/// by the wall clock, which goes on while the machine sleeps, and is compared at each change, since
/// the process may have been stopped.
#[derive(Default)]
pub struct Renewals(Mutex<HashMap<String, Option<SystemTime>>>);

impl Renewals {
    /// Counts a write that was sent at `asked`.
    pub fn note(&self, lease: &str, asked: SystemTime) {
        self.0.lock().insert(lease.into(), Some(asked));
    }

    pub fn note_loss(&self, lease: &str) {
        self.0.lock().insert(lease.into(), None);
    }

    pub fn forget(&self, lease: &str) {
        self.0.lock().remove(lease);
    }

    pub fn is_fresh(&self, lease: &str, now: SystemTime) -> bool {
        matches!(self.0.lock().get(lease), Some(Some(renewed)) if is_fresh(*renewed, now))
    }

    /// Call it before each attempt to change `key`.
    pub fn require(&self, key: &str, now: SystemTime) -> Attempted<()> {
        let all = self.0.lock();
        let mut above =
            all.iter().filter(|(lease, _)| key.starts_with(&inside(split(lease).0, "")));
        above.try_for_each(|(_, renewed)| match renewed {
            Some(renewed) if is_fresh(*renewed, now) => Ok(()),
            Some(_) => Err(Setback::Passing("our lock on it could not be renewed".into())),
            None => Err(Setback::other(
                "our lock on it was lost\ndetail: Another command may be using it.\
                 \nhint: Run this command again.",
            )),
        })
    }
}

fn is_fresh(renewed: SystemTime, now: SystemTime) -> bool {
    now.duration_since(renewed).unwrap_or_default() <= HELD_FOR
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_lease_holds_up_changes_below_it_and_a_lost_one_fails_them() {
        let renewals = Renewals::default();
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        renewals.note("pg/lease", at(100));
        assert!(renewals.require("pg/x", at(280)).is_ok());
        assert!(matches!(renewals.require("pg/x", at(281)), Err(Setback::Passing(_))));
        renewals.note_loss("pg/lease");
        assert!(matches!(renewals.require("pg/x", at(100)), Err(Setback::Final(_))));
        assert!(renewals.require("pg2/x", at(281)).is_ok());
    }
}
