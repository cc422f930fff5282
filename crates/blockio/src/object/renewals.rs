//! Whether our leases in a bucket still hold.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use object_store::path::Path as Key;
use parking_lot::Mutex;

/// A holder who has not renewed for this long changes nothing more.
const HELD_FOR: Duration = Duration::from_secs(180);

/// When each lease of ours in one bucket was last written. It is by the wall clock, which goes on
/// while the machine sleeps, and is compared at each change, since the process may have been stopped.
#[derive(Default)]
pub struct Renewals(Mutex<HashMap<Key, SystemTime>>);

impl Renewals {
    /// Counts a write that was sent at `asked` and answered at `now`. A lapse is for good.
    pub fn note(&self, key: &Key, asked: SystemTime, now: SystemTime) {
        let mut renewals = self.0.lock();
        if !renewals.get(key).is_some_and(|last| has_lapsed(*last, now)) {
            renewals.insert(key.clone(), asked);
        }
    }

    pub fn forget(&self, key: &Key) {
        self.0.lock().remove(key);
    }

    pub fn are_current(&self, now: SystemTime) -> bool {
        !self.0.lock().values().any(|last| has_lapsed(*last, now))
    }
}

fn has_lapsed(renewed: SystemTime, now: SystemTime) -> bool {
    now.duration_since(renewed).is_ok_and(|age| age > HELD_FOR)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_lapses_without_its_renewal_having_run_and_does_not_come_back() {
        let (renewals, key) = (Renewals::default(), Key::from("lease"));
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        renewals.note(&key, at(0), at(0));
        renewals.note(&key, at(100), at(101));
        assert!(renewals.are_current(at(280)) && !renewals.are_current(at(281)));
        renewals.note(&key, at(279), at(282));
        assert!(!renewals.are_current(at(283)));
    }
}
