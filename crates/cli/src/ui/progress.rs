//! How far a command has come: a bar on a terminal, or a line now and then.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use blockio::internal::threads;
use crossbeam_channel::RecvTimeoutError;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::{Console, units};

const BAR_INTERVAL: Duration = Duration::from_millis(100);
const BAR_COLUMNS_MIN: usize = 12;
const TEXT_COLUMNS_MAX: usize = 60;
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

    /// In at most `columns`, by leaving out the sizes and then the speed.
    fn describe(&self, elapsed: Duration, phase: &str, columns: usize) -> String {
        let (done, total) = self.position();
        if done == 0 {
            return if phase.is_empty() { "starting" } else { phase }.into();
        }
        let (percent, speed) = (
            u128::from(done) * 100 / u128::from(total),
            done as f64 / elapsed.as_secs_f64().max(0.001),
        );
        let parts = [
            format!("{} of {}", units::bytes(done), units::bytes(total)),
            units::speed(speed),
            match phase {
                "" if done == total => "finishing".into(),
                "" => format!("{} left", units::duration((total - done) as f64 / speed)),
                phase => phase.into(),
            },
        ];
        let from = |first: usize| format!("{percent:3} %  {}", parts[first..].join(", "));
        (0..2).map(from).find(|text| text.len() <= columns).unwrap_or_else(|| from(2))
    }
}

impl Console {
    /// Shows the progress that `work` reports, for as long as it runs.
    pub fn track<T, E>(&self, work: impl FnOnce(&Progress) -> Result<T, E>) -> Result<T, E> {
        let progress = Progress::default();
        if !self.reporting.progress && (self.reporting.quiet || !self.draws_bar()) {
            return work(&progress);
        }
        if self.draws_bar() {
            let style = ProgressStyle::with_template("{wide_bar} {msg}").expect("it is constant");
            *self.bar.lock() = Some(ProgressBar::new(1).with_style(style));
        }
        let began = Instant::now();
        let (running, ended) = crossbeam_channel::bounded::<()>(0);
        let result = std::thread::scope(|scope| {
            let draw = || {
                // A slow checkpoint is not part of the rate.
                let (mut waited, mut last_done) = (Duration::ZERO, 0);
                while ended.recv_timeout(self.interval(began)) == Err(RecvTimeoutError::Timeout) {
                    if progress.position().1 == 0 {
                        waited = began.elapsed();
                    }
                    self.draw(&progress, began.elapsed() - waited, &mut last_done);
                }
            };
            // The work matters more than its progress.
            let _ = threads::spawn_scoped(scope, draw);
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

    /// A terminal that cannot move its cursor gets lines, as a log does.
    fn draws_bar(&self) -> bool {
        self.screens.log.columns.is_some() && !ProgressDrawTarget::stderr().is_hidden()
    }

    /// Lines come less often as time goes on, so that a night's log stays short.
    fn interval(&self, began: Instant) -> Duration {
        if self.draws_bar() {
            return BAR_INTERVAL;
        }
        (began.elapsed() / 10).clamp(LINE_INTERVAL_MIN, LINE_INTERVAL_MAX)
    }

    fn draw(&self, progress: &Progress, elapsed: Duration, last_done: &mut u64) {
        let bar = self.bar.lock().clone();
        let ((done, total), mut phase) = (progress.position(), self.phase.lock());
        // It ends when bytes move again.
        if std::mem::replace(last_done, done) != done && done < total {
            *phase = "";
        }
        let phase = *{ phase };
        let (Some(bar), Some(columns)) = (bar, self.screens.log.columns) else {
            return self.line(&progress.describe(elapsed, phase, usize::MAX));
        };
        let room = columns.saturating_sub(BAR_COLUMNS_MIN).min(TEXT_COLUMNS_MAX);
        bar.update(|state| {
            state.set_len(total.max(1));
            state.set_pos(done);
        });
        // Of one length, so that the bar stands still.
        bar.set_message(format!("{:room$.room$}", progress.describe(elapsed, phase, room)));
    }
}
