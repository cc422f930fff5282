//! How far a command has come: a bar on a terminal, or a line now and then.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;
use indicatif::{ProgressBar, ProgressStyle};

use super::{Console, units};

const BAR_INTERVAL: Duration = Duration::from_millis(100);
const LINE_INTERVAL_MIN: Duration = Duration::from_secs(1);
const LINE_INTERVAL_MAX: Duration = Duration::from_secs(30);

/// Counts bytes of the source.
#[derive(Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    pub fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Ordering::Relaxed);
    }

    pub fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Ordering::Relaxed);
    }

    /// WAL and metadata come on top of what was expected.
    fn position(&self) -> (u64, u64) {
        let done = self.done.load(Ordering::Relaxed);
        (done, self.total.load(Ordering::Relaxed).max(done))
    }

    fn describe(&self, elapsed: Duration) -> String {
        let (done, total) = self.position();
        if done == 0 {
            return "starting".into();
        }
        let speed = done as f64 / elapsed.as_secs_f64().max(0.001);
        format!(
            "{:3} %  {} of {}, {}, {} left",
            u128::from(done) * 100 / u128::from(total),
            units::bytes(done),
            units::bytes(total),
            units::speed(speed),
            units::duration((total - done) as f64 / speed),
        )
    }
}

impl Console {
    /// Shows the progress that `work` reports, for as long as it runs.
    pub fn track<T, E>(&self, work: impl FnOnce(&Progress) -> Result<T, E>) -> Result<T, E> {
        let progress = Progress::default();
        if !self.reporting.progress && (self.reporting.quiet || !self.is_terminal) {
            return work(&progress);
        }
        if self.is_terminal {
            let style = ProgressStyle::with_template("{msg} {wide_bar}").expect("it is constant");
            *self.bar.lock() = Some(ProgressBar::new(1).with_style(style));
        }
        let began = Instant::now();
        let (running, ended) = crossbeam_channel::bounded::<()>(0);
        let result = std::thread::scope(|scope| {
            scope.spawn(|| {
                // A slow checkpoint is not part of the rate.
                let mut waited = Duration::ZERO;
                while ended.recv_timeout(self.interval(began)) == Err(RecvTimeoutError::Timeout) {
                    if progress.position().1 == 0 {
                        waited = began.elapsed();
                    }
                    self.draw(&progress, began.elapsed() - waited);
                }
            });
            let _running = running;
            work(&progress)
        });
        let bar = self.bar.lock().take();
        match bar {
            Some(bar) => bar.finish_and_clear(),
            None if result.is_ok() => {
                let done = units::bytes(progress.position().0);
                self.line(&format!(
                    "100 %  {done} in {}",
                    units::duration(began.elapsed().as_secs_f64())
                ));
            }
            None => {}
        }
        result
    }

    /// Lines come less often as time goes on, so that a night's log stays short.
    fn interval(&self, began: Instant) -> Duration {
        if self.is_terminal {
            return BAR_INTERVAL;
        }
        (began.elapsed() / 10).clamp(LINE_INTERVAL_MIN, LINE_INTERVAL_MAX)
    }

    fn draw(&self, progress: &Progress, elapsed: Duration) {
        let bar = self.bar.lock().clone();
        let Some(bar) = bar else { return self.line(&progress.describe(elapsed)) };
        let (done, total) = progress.position();
        bar.update(|state| {
            state.set_len(total.max(1));
            state.set_pos(done);
        });
        bar.set_message(progress.describe(elapsed));
    }
}
