//! How fast a device writes while it has something to write, and how many writes it may have.

use std::time::Instant;

use super::governor::Governor;

/// What is left of a finished write's weight after the next one.
const DECAY: f64 = 0.85;

#[derive(Default)]
pub struct Meter {
    pub governor: Governor,
    writes_in_flight: usize,
    bytes_in_flight: u64,
    /// When the last write ended, or the device last stopped being idle.
    mark: Option<Instant>,
    overall: Sample,
    recent: Sample,
}

#[derive(Clone, Copy, Default)]
struct Sample {
    bytes: f64,
    seconds: f64,
}

impl Sample {
    fn speed(self) -> Option<f64> {
        (self.bytes > 0.0 && self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }
}

impl Meter {
    /// With `usual` writers to start with, unless the user has `chosen` a number to keep.
    pub fn new(chosen: Option<usize>, usual: usize) -> Self {
        Self { governor: Governor::new(chosen, usual), ..Self::default() }
    }

    pub fn begin(&mut self, bytes: usize, now: Instant) {
        if self.writes_in_flight == 0 {
            self.mark = Some(now);
        }
        self.writes_in_flight += 1;
        self.bytes_in_flight += bytes as u64;
    }

    pub fn end(&mut self, bytes: usize, now: Instant) {
        let seconds = self.seconds_since_mark(now);
        self.mark = Some(now);
        self.governor.note(bytes, seconds, self.writes_in_flight);
        self.writes_in_flight -= 1;
        self.bytes_in_flight -= bytes as u64;
        for (sample, kept) in [(&mut self.overall, 1.0), (&mut self.recent, DECAY)] {
            *sample = Sample {
                bytes: sample.bytes * kept + bytes as f64,
                seconds: sample.seconds * kept + seconds,
            };
        }
    }

    pub fn writes_in_flight(&self) -> usize {
        self.writes_in_flight
    }

    /// In bytes a second; zero before the first write has ended.
    pub fn overall_speed(&self) -> f64 {
        self.overall.speed().unwrap_or(0.0)
    }

    /// In bytes a second, over the last few writes.
    pub fn recent_speed(&self) -> Option<f64> {
        self.recent.speed()
    }

    /// The same, if it says anything about a write of `bytes`. Much smaller writes have measured
    /// only the device's delay, which one that is then passed over could never disprove.
    pub fn speed_for(&self, bytes: f64) -> Option<f64> {
        self.recent_speed().filter(|_| 2.0 * self.recent.bytes >= bytes)
    }

    /// The bytes in flight that the device has probably not written yet.
    pub fn backlog_bytes(&self, now: Instant) -> f64 {
        let done = self.seconds_since_mark(now) * self.recent_speed().unwrap_or(0.0);
        (self.bytes_in_flight as f64 - done).max(0.0)
    }

    fn seconds_since_mark(&self, now: Instant) -> f64 {
        self.mark.map_or(0.0, |mark| now.saturating_duration_since(mark).as_secs_f64())
    }
}
