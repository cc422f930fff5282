//! How many writes a device gets at once.
//!
//! Some devices need many streams to reach their speed, and others collapse under more than a few.
//! So while a device is the bottleneck, the number is doubled or halved on trial, and the trial is
//! kept if it was faster. This module only decides; it does no I/O and reads no clock.

pub const WRITERS_MAX: usize = 16;
/// A measurement needs this long, and this many writes from each writer.
const PERIOD_SECONDS_MIN: f64 = 0.2;
const PERIOD_WRITES_PER_WRITER: usize = 3;
/// A trial must be faster by this factor, which noise seldom is.
const GAIN_MIN: f64 = 1.1;
/// The rest between trials doubles up to this many periods, so bad ones cost little.
const REST_PERIODS_MAX: usize = 32;
/// A change of speed by this factor ends the rest: the device is not what it was.
const UPHEAVAL: f64 = 1.5;
/// With fewer of the allowed writes in flight on average, the device is not the bottleneck.
const SATURATION_MIN: f64 = 0.75;

#[derive(Clone, Copy, Default)]
struct Period {
    bytes: f64,
    seconds: f64,
    writes: usize,
    in_flight_sum: usize,
}

#[derive(Default)]
pub struct Governor {
    is_fixed: bool,
    ceiling: usize,
    settled: usize,
    /// The number of writers on trial.
    trial: Option<usize>,
    /// The last speed of `settled`, in bytes a second.
    speed: f64,
    tries_more: bool,
    /// Trials in a row that were not kept.
    failures: u32,
    rest_periods: usize,
    /// Writes to leave out, because they began under another limit.
    stale_writes: usize,
    period: Period,
}

impl Governor {
    /// Starts at `usual`, unless the user has `chosen` a number to keep.
    pub fn new(chosen: Option<usize>, usual: usize) -> Self {
        Self {
            is_fixed: chosen.is_some(),
            ceiling: chosen.unwrap_or(WRITERS_MAX),
            settled: chosen.unwrap_or(usual),
            tries_more: true,
            ..Self::default()
        }
    }

    /// The writes that may be in flight now.
    pub fn limit(&self) -> usize {
        self.trial.unwrap_or(self.settled)
    }

    /// The most that [`Governor::limit`] can ever be.
    pub fn ceiling(&self) -> usize {
        self.ceiling
    }

    /// Lowers the ceiling. Call it before the first write.
    pub fn restrict(&mut self, writers: usize) {
        self.ceiling = self.ceiling.min(writers).max(1);
        self.settled = self.settled.min(self.ceiling);
    }

    /// The best number so far.
    pub fn settled(&self) -> usize {
        self.settled
    }

    /// Counts a write that ended `seconds` of the device's work after the last, as one of `in_flight`.
    pub fn note(&mut self, bytes: usize, seconds: f64, in_flight: usize) {
        if self.is_fixed || self.stale_writes > 0 {
            self.stale_writes = self.stale_writes.saturating_sub(1);
            return;
        }
        let (limit, period) = (self.limit(), &mut self.period);
        period.bytes += bytes as f64;
        period.seconds += seconds;
        period.writes += 1;
        period.in_flight_sum += in_flight;
        // Parallel writes end in bursts, so a period is whole rounds of them.
        if period.seconds >= PERIOD_SECONDS_MIN
            && period.writes >= PERIOD_WRITES_PER_WRITER * limit
            && period.writes.is_multiple_of(limit)
        {
            let Period { bytes, seconds, writes, in_flight_sum } = std::mem::take(period);
            let is_saturated = in_flight_sum as f64 >= SATURATION_MIN * (writes * limit) as f64;
            self.conclude(bytes / seconds, is_saturated);
            if self.limit() != limit {
                self.stale_writes = limit.max(self.limit());
            }
        }
    }

    fn conclude(&mut self, speed: f64, is_saturated: bool) {
        if let Some(trial) = self.trial.take() {
            if speed >= self.speed * GAIN_MIN {
                (self.settled, self.speed, self.failures) = (trial, speed, 0);
                self.trial = self.step().filter(|_| is_saturated);
            } else {
                // The first failure is followed at once by the other direction.
                self.rest_periods = (1 << self.failures.min(8)).min(REST_PERIODS_MAX) - 1;
                (self.tries_more, self.failures) = (!self.tries_more, self.failures + 1);
            }
            return;
        }
        if speed > self.speed * UPHEAVAL || self.speed > speed * UPHEAVAL {
            (self.failures, self.rest_periods) = (0, 0);
        }
        self.speed = speed;
        if self.rest_periods > 0 {
            self.rest_periods -= 1;
        } else if is_saturated {
            self.tries_more ^= self.step().is_none();
            self.trial = self.step();
        }
    }

    fn step(&self) -> Option<usize> {
        let next = if self.tries_more { self.settled * 2 } else { self.settled / 2 };
        (1..=self.ceiling).contains(&next).then_some(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRITE_BYTES: usize = 4_000_000;

    /// Writes for ten simulated minutes, with some noise, and returns the megabytes a second.
    fn drive(governor: &mut Governor, wanted: usize, speed_at: impl Fn(usize) -> f64) -> f64 {
        let (mut clock, mut writes, mut random) = (0.0, 0, fastrand::Rng::with_seed(1));
        while clock < 600.0 {
            let in_flight = governor.limit().min(wanted);
            let seconds =
                WRITE_BYTES as f64 / 1e6 / speed_at(in_flight) * (0.9 + random.f64() / 5.0);
            governor.note(WRITE_BYTES, seconds, in_flight);
            (clock, writes) = (clock + seconds, writes + 1);
        }
        (writes * WRITE_BYTES) as f64 / 1e6 / clock
    }

    fn needs_eight(writers: usize) -> f64 {
        50.0 * writers.min(8) as f64
    }

    fn collapses(writers: usize) -> f64 {
        150.0 / writers as f64
    }

    #[test]
    fn finds_what_each_device_likes_and_follows_a_change() {
        let mut governor = Governor::new(None, 2);
        assert!(drive(&mut governor, 99, needs_eight) > 0.95 * 400.0);
        assert_eq!(governor.settled(), 8);
        assert!(drive(&mut governor, 99, collapses) > 0.85 * 150.0);
        assert_eq!(governor.settled(), 1);
        let peaks_at_four = |writers| if writers <= 4 { 60.0 * writers as f64 } else { 70.0 };
        assert!(drive(&mut governor, 99, peaks_at_four) > 0.85 * 240.0);
        assert_eq!(governor.settled(), 4);
    }

    #[test]
    fn leaves_alone_a_device_that_keeps_up_and_a_number_that_the_user_chose() {
        for (chosen, wanted, expected) in [(None, 1, 2), (Some(3), 99, 3)] {
            let mut governor = Governor::new(chosen, 2);
            drive(&mut governor, wanted, needs_eight);
            assert_eq!((governor.settled(), governor.limit()), (expected, expected));
        }
    }
}
