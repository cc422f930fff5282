//! A limit on the bytes that all threads together move each second.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Stop, Stopped};

/// How much of a pause may be made up for afterwards.
const BURST: Duration = Duration::from_millis(100);

/// Paces its callers.
pub struct RateLimit {
    bytes_per_second: NonZeroU64,
    /// When all that was admitted so far is paid for.
    paid_at: Mutex<Option<Instant>>,
    admitted_bytes: AtomicU64,
}

impl RateLimit {
    /// The clock starts with the first call.
    pub fn new(bytes_per_second: NonZeroU64) -> Self {
        Self { bytes_per_second, paid_at: Mutex::default(), admitted_bytes: AtomicU64::new(0) }
    }

    /// Waits until `bytes` more may be moved.
    pub fn admit(&self, bytes: usize, stop: &Stop) -> Result<(), Stopped> {
        self.admitted_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
        let now = Instant::now();
        stop.sleep(self.book(bytes, now).saturating_duration_since(now))
    }

    /// The least time that all admitted bytes can have taken.
    pub fn floor(&self) -> Duration {
        let bytes = self.admitted_bytes.load(Ordering::Relaxed);
        Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.get() as f64)
    }

    fn book(&self, bytes: usize, now: Instant) -> Instant {
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.get() as f64);
        let mut paid_at = self.paid_at.lock();
        let earliest = now.checked_sub(BURST).unwrap_or(now);
        let from = paid_at.map_or(now, |paid_at| paid_at.max(earliest));
        *paid_at.insert(from + cost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_spaced_by_the_rate_and_a_pause_earns_only_a_short_burst() {
        let (limit, start) = (RateLimit::new(NonZeroU64::new(1000).unwrap()), Instant::now());
        let seconds = Duration::from_secs;
        assert_eq!(limit.book(1000, start), start + seconds(1));
        assert_eq!(limit.book(2000, start), start + seconds(3));
        assert_eq!(limit.book(1000, start + seconds(60)), start + seconds(61) - BURST);
    }
}
