//! How many transfers a link has under way in one direction.
//!
//! It is judged in rounds, each as long as it takes to end as many transfers as are allowed. The
//! number climbs while that brings speed, and falls while that costs none. So latency is covered,
//! and a slow link is not given minutes of work.

use std::time::{Duration, Instant};

const TRANSFERS_MIN: usize = 2;
const TRANSFERS_MAX: usize = 256;
/// With a round this short, more transfers cost little, even if they bring nothing.
const SHORT_ROUND: Duration = Duration::from_millis(500);
/// A smaller change of speed is chance.
const NOTABLE: f64 = 1.1;

pub struct TransferPace {
    allowed: usize,
    under_way: usize,
    round: PaceRound,
    is_climbing: bool,
    /// In the last round in which a transfer had to wait.
    bytes_per_second: Option<f64>,
}

#[derive(Default)]
struct PaceRound {
    began: Option<Instant>,
    transfers: usize,
    bytes: u64,
    /// Otherwise the link was not the limit, and its speed says nothing.
    was_full: bool,
}

impl TransferPace {
    pub fn new(allowed: usize) -> Self {
        let round = PaceRound::default();
        Self { allowed, under_way: 0, round, is_climbing: true, bytes_per_second: None }
    }

    pub fn bytes_per_second(&self) -> Option<f64> {
        self.bytes_per_second
    }

    pub fn allowed(&self) -> usize {
        self.allowed
    }

    pub fn is_idle(&self) -> bool {
        self.under_way == 0
    }

    pub fn try_begin(&mut self, now: Instant) -> bool {
        if self.under_way >= self.allowed {
            self.round.was_full = true;
            return false;
        }
        if self.is_idle() && !self.round.was_full {
            self.round = PaceRound { began: Some(now), ..PaceRound::default() };
        }
        self.under_way += 1;
        true
    }

    pub fn end(&mut self, bytes: u64, now: Instant) {
        self.under_way -= 1;
        self.round.transfers += 1;
        self.round.bytes += bytes;
        if self.round.transfers >= self.allowed {
            let next = PaceRound { began: Some(now), ..PaceRound::default() };
            let PaceRound { began, bytes, was_full, .. } = std::mem::replace(&mut self.round, next);
            if let Some(began) = began.filter(|_| was_full) {
                self.judge(bytes, now - began);
            }
        }
    }

    fn judge(&mut self, bytes: u64, length: Duration) {
        let speed = bytes as f64 / length.as_secs_f64().max(0.001);
        self.is_climbing = match self.bytes_per_second.replace(speed) {
            _ if length < SHORT_ROUND => true,
            None => true,
            Some(before) if self.is_climbing => speed > before * NOTABLE,
            // At the least number, only a try shows whether the link has become faster.
            Some(before) => speed * NOTABLE < before || self.allowed == TRANSFERS_MIN,
        };
        let allowed = if self.is_climbing { self.allowed * 3 / 2 } else { self.allowed * 3 / 4 };
        self.allowed = allowed.clamp(TRANSFERS_MIN, TRANSFERS_MAX);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends parts of 8 MB for ten minutes. Returns the MB a second, and the most under way in
    /// the second half.
    fn simulate(link_megabytes: f64, connection_megabytes: f64, latency: f64) -> (f64, usize) {
        const STEP: f64 = 0.005;
        let (mut pace, start) = (TransferPace::new(4), Instant::now());
        let (mut transfers, mut sent, mut most) = (Vec::<(f64, f64)>::new(), 0.0, 0);
        for step in 0..(600.0 / STEP) as usize {
            let seconds = step as f64 * STEP;
            let now = start + Duration::from_secs_f64(seconds);
            while pace.try_begin(now) {
                transfers.push((seconds + latency, 8.0));
            }
            let moving = transfers.iter().filter(|(from, _)| *from <= seconds).count();
            let share = connection_megabytes.min(link_megabytes / moving as f64) * STEP;
            transfers.iter_mut().filter(|it| it.0 <= seconds).for_each(|it| it.1 -= share);
            for _ in transfers.extract_if(.., |(_, left)| *left <= 0.0) {
                pace.end(8_000_000, now);
                sent += 8.0;
            }
            most = if seconds > 300.0 { most.max(transfers.len()) } else { 0 };
        }
        (sent / 600.0, most)
    }

    #[test]
    fn a_fast_link_is_filled_and_a_slow_one_is_not_flooded() {
        let (fast, _) = simulate(5000.0, 80.0, 0.05);
        assert!(fast > 4000.0, "{fast}");
        let (far, _) = simulate(100.0, 4.0, 0.3);
        assert!(far > 80.0, "{far}");
        let (slow, most) = simulate(2.0, 80.0, 0.05);
        assert!(slow > 1.8 && most <= 4, "{slow} {most}");
    }
}
