//! The one layer that repeats requests, and decides when a store is given up.

use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::backend::{Attempted, BackendTraits, PULSE, Pulse, Setback};
use super::settings::{LocationSettings, RemoteOptions};
use crate::{Stop, Stopped};

const USUAL_PATIENCE: Duration = Duration::from_secs(300);
const USUAL_SILENCE_MAX: Duration = Duration::from_secs(30);
/// Buffers on the way can hide all of an upload. Until one has ended, it may be this slow.
const SLOWEST_BYTES_PER_SECOND: u64 = 32 << 10;
/// Afterwards it may take this many times as long as the last one did.
const SLOWER_AT_MOST: u32 = 4;
/// A smaller upload says nothing about the link's speed.
const TELLING_BYTES_MIN: u64 = 1 << 20;
/// A store that has never answered is more likely named wrongly than away.
const FIRST_PATIENCE: Duration = Duration::from_secs(5);
/// For its first attempt and its second: one connection may stall on the way to a sound store.
const FIRST_SILENCES_MAX: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(15)];
/// What a request gets once the command is stopping, so that it can still clean up.
const GRACE: Duration = Duration::from_secs(5);
/// A store that was given up for its silence is left alone for this long.
const SHUNNED_FOR: Duration = Duration::from_secs(60);
const PAUSE_MIN: Duration = Duration::from_millis(50);
const PAUSE_MAX: Duration = Duration::from_secs(5);
/// A silent request is soon made again, to find the store's return. One in so many gets longer,
/// in case the store is only slow.
const PATIENT_EVERY: u32 = 5;
const PATIENT_FACTOR: u32 = 4;
/// One long transfer that breaks off must not use up all patience.
const ATTEMPTS_MIN: u32 = 3;
const ANNOUNCED_AFTER: Duration = Duration::from_secs(5);
const ANNOUNCED_EVERY: Duration = Duration::from_secs(60);
/// Silence is counted in these, so that a process that was stopped blames no store for it.
const TICK: Duration = Duration::from_millis(100);
const SILENT: &str = "the store does not answer";

pub struct Retries {
    location: PathBuf,
    patience: Duration,
    /// A server is waiting, and runs the command again if it fails.
    is_brief: bool,
    traits: BackendTraits,
    standing: Mutex<StoreStanding>,
    last_upload_took: Mutex<Option<Duration>>,
    announced: Mutex<Option<Instant>>,
    on_outage: Option<Arc<dyn Fn(String) + Send + Sync>>,
    pub stop: Stop,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StoreStanding {
    Untried,
    Answering,
    /// It was given up. Each request gets one attempt, and the first answer restores it.
    Failing,
    /// The same, after it has been shunned.
    Silent(Instant),
}

enum AttemptEnd<T> {
    Ended(Attempted<T>),
    /// For how long nothing has moved.
    Silent(Duration),
    Stopped,
}

impl Retries {
    pub fn new(
        settings: &LocationSettings,
        traits: BackendTraits,
        options: &RemoteOptions,
        stop: &Stop,
    ) -> Self {
        let patience = settings.patience.unwrap_or(USUAL_PATIENCE);
        Self {
            location: settings.location.clone(),
            patience: options.brief_patience.map_or(patience, |brief| brief.min(patience)),
            is_brief: options.brief_patience.is_some(),
            traits,
            standing: Mutex::new(StoreStanding::Untried),
            last_upload_took: Mutex::default(),
            announced: Mutex::default(),
            on_outage: options.on_outage.clone(),
            stop: stop.clone(),
        }
    }

    pub fn has_given_up(&self) -> bool {
        matches!(*self.standing.lock(), StoreStanding::Failing | StoreStanding::Silent(_))
    }

    /// Makes `request` until it succeeds, fails for good, or has failed for too long.
    pub async fn run<T, F: Future<Output = Attempted<T>>>(
        &self,
        request: impl Fn() -> F,
    ) -> io::Result<T> {
        self.upload(0, request).await
    }

    /// The same for a request that sends `bytes`.
    pub async fn upload<T, F: Future<Output = Attempted<T>>>(
        &self,
        bytes: u64,
        request: impl Fn() -> F,
    ) -> io::Result<T> {
        let (mut failing_since, mut silences, mut attempts) = (None, 0, 0);
        loop {
            if matches!(*self.standing.lock(), StoreStanding::Silent(since) if since.elapsed() < SHUNNED_FOR)
            {
                return Err(self.verdict(SILENT));
            }
            let began = Instant::now();
            let (why, silent_for) = match self
                .watch(request(), || self.silence_max(bytes, silences))
                .await
            {
                AttemptEnd::Ended(Ok(value)) => {
                    if bytes >= TELLING_BYTES_MIN {
                        *self.last_upload_took.lock() = Some(began.elapsed());
                    }
                    return self.answered(Ok(value));
                }
                AttemptEnd::Ended(Err(Setback::Final(error))) => return self.answered(Err(error)),
                AttemptEnd::Ended(Err(Setback::Passing(why))) => (why, None),
                AttemptEnd::Silent(silent_for) => (SILENT.into(), Some(silent_for)),
                AttemptEnd::Stopped => return Err(io::Error::other(Stopped)),
            };
            tracing::debug!("a request to {:?} has failed: {why}", self.location);
            let is_silent = silent_for.is_some();
            (silences, attempts) = (silences + u32::from(is_silent), attempts + 1);
            let failed = Instant::now() - silent_for.unwrap_or_default();
            let since = *failing_since.get_or_insert(failed);
            // Silence shows only that the store was away when it began.
            let known_for =
                (failed - since).max(since.elapsed().saturating_sub(2 * USUAL_SILENCE_MAX));
            if self.gives_up(known_for, attempts, is_silent) {
                return Err(self.verdict(&why));
            }
            self.announce(&why, since.elapsed());
            let pause = PAUSE_MIN.saturating_mul(1 << (attempts - 1).min(10));
            let pause = pause.min(PAUSE_MAX).min(self.patience_now() / 4);
            sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    fn silence_max(&self, sent_bytes: u64, silences: u32) -> Duration {
        let usual = self.traits.silence_max.unwrap_or(USUAL_SILENCE_MAX);
        let standing = *self.standing.lock();
        if standing != StoreStanding::Answering {
            let is_last = standing != StoreStanding::Untried || silences > 0;
            return usual.min(FIRST_SILENCES_MAX[usize::from(is_last)]);
        }
        // A brief command never learns the speed of its link, and must get through all the same.
        let unseen_max = if self.is_brief { USUAL_PATIENCE } else { self.patience };
        let unseen = match *self.last_upload_took.lock() {
            Some(took) if sent_bytes >= TELLING_BYTES_MIN => took * SLOWER_AT_MOST,
            _ if self.traits.silence_max.is_some() => Duration::ZERO,
            _ => Duration::from_secs(sent_bytes / SLOWEST_BYTES_PER_SECOND).min(unseen_max),
        };
        let is_patient = silences % PATIENT_EVERY == PATIENT_EVERY - 1;
        usual.saturating_mul(if is_patient { PATIENT_FACTOR } else { 1 }).saturating_add(unseen)
    }

    fn answered<T>(&self, result: io::Result<T>) -> io::Result<T> {
        *self.standing.lock() = StoreStanding::Answering;
        result
    }

    fn patience_now(&self) -> Duration {
        match *self.standing.lock() {
            StoreStanding::Answering if self.stop.check().is_ok() => self.patience,
            StoreStanding::Answering | StoreStanding::Untried => self.patience.min(FIRST_PATIENCE),
            StoreStanding::Failing | StoreStanding::Silent(_) => Duration::ZERO,
        }
    }

    fn gives_up(&self, failing_for: Duration, attempts: u32, is_silent: bool) -> bool {
        let (patience, mut standing) = (self.patience_now(), self.standing.lock());
        let is_trusted =
            *standing == StoreStanding::Answering && self.stop.check().is_ok() && !self.is_brief;
        let is_over = match is_trusted {
            true => failing_for >= patience && attempts + u32::from(is_silent) >= ATTEMPTS_MIN,
            false if is_silent => {
                *standing != StoreStanding::Untried || attempts > 1 || self.stop.check().is_err()
            }
            false => failing_for >= patience,
        };
        if is_over && is_silent {
            *standing = StoreStanding::Silent(Instant::now());
        } else if is_over {
            *standing = StoreStanding::Failing;
        }
        is_over
    }

    fn verdict(&self, why: &str) -> io::Error {
        let hint = if why.contains("\nhint: ") { "" } else { self.traits.advice };
        io::Error::new(io::ErrorKind::TimedOut, format!("{why}{hint}"))
    }

    fn announce(&self, why: &str, failing_for: Duration) {
        let mut announced = self.announced.lock();
        if let Some(listener) = &self.on_outage
            && failing_for >= ANNOUNCED_AFTER
            && *self.standing.lock() == StoreStanding::Answering
            && announced.is_none_or(|last| last.elapsed() >= ANNOUNCED_EVERY)
        {
            *announced = Some(Instant::now());
            let patience = SignedDuration::try_from(self.patience).unwrap_or(SignedDuration::MAX);
            listener(format!(
                "waiting for {:?}: {}\ndetail: pbackup keeps trying for up to {patience:#}.",
                self.location,
                why.lines().next().unwrap_or_default()
            ));
        }
    }

    async fn watch<T>(
        &self,
        attempt: impl Future<Output = Attempted<T>>,
        silence_max: impl Fn() -> Duration,
    ) -> AttemptEnd<T> {
        let pulse = Pulse::default();
        let mut attempt = pin!(PULSE.scope(pulse.clone(), attempt));
        let (mut silent_for, mut stopped_for) = (Duration::ZERO, Duration::ZERO);
        loop {
            if let Ok(result) = timeout(TICK, &mut attempt).await {
                return AttemptEnd::Ended(result);
            }
            silent_for = if pulse.take() { Duration::ZERO } else { silent_for + TICK };
            stopped_for += if self.stop.check().is_err() { TICK } else { Duration::ZERO };
            if silent_for >= silence_max() || stopped_for >= GRACE && silent_for >= GRACE / 2 {
                return AttemptEnd::Silent(silent_for);
            }
            if stopped_for >= GRACE {
                return AttemptEnd::Stopped;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    async fn retries(has_answered: bool) -> Retries {
        let traits = BackendTraits {
            parts_max: 0,
            part_bytes_min: 0,
            part_bytes_usual: 0,
            part_bytes_max: 0,
            removals_max: 0,
            silence_max: None,
            advice: "",
        };
        let retries = Retries::new(
            &LocationSettings::default(),
            traits,
            &RemoteOptions::default(),
            &Stop::default(),
        );
        if has_answered {
            retries.run(async || Ok(())).await.unwrap();
        }
        retries
    }

    /// Whether a request outlasts an outage of `seconds`, and when it ends.
    async fn outage(retries: &Retries, seconds: u64, is_silent: bool) -> (bool, u64) {
        let began = Instant::now();
        let request = async || match began.elapsed().as_secs() < seconds {
            true if is_silent => pending().await,
            true => Err(Setback::Passing("away".into())),
            false => Ok(()),
        };
        (retries.run(request).await.is_ok(), began.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_has_answered_is_waited_for_and_then_given_up_until_it_is_back() {
        let retries = retries(true).await;
        assert!(matches!(outage(&retries, 290, false).await, (true, 290..296)));
        assert!(matches!(outage(&retries, 119, true).await, (true, ..125)));
        for seconds in (0..300).step_by(7) {
            assert!(outage(&retries, seconds, true).await.0, "{seconds}");
        }
        assert!(matches!(outage(&retries, 9999, false).await, (false, 300..306)));
        assert_eq!(outage(&retries, 1, false).await, (false, 0));
        assert_eq!(outage(&retries, 0, false).await, (true, 0));
        assert!(outage(&retries, 100, false).await.0);
    }

    #[tokio::test(start_paused = true)]
    async fn silence_ends_soon_after_the_patience_and_a_slow_answer_is_still_heard() {
        let mut retries = retries(true).await;
        let slow = async || {
            sleep(Duration::from_secs(100)).await;
            Ok(())
        };
        retries.run(slow).await.unwrap();
        retries.patience = Duration::from_secs(10);
        let began = Instant::now();
        retries.upload(8 << 20, pending::<Attempted<()>>).await.unwrap_err();
        assert_eq!(began.elapsed().as_secs(), 80);
    }

    #[tokio::test(start_paused = true)]
    async fn the_time_in_which_a_transfer_has_moved_uses_up_no_patience() {
        let (retries, began) = (retries(true).await, Instant::now());
        let request = async || {
            while began.elapsed().as_secs() < 400 {
                sleep(Duration::from_secs(1)).await;
                Pulse::current().beat();
            }
            if began.elapsed().as_secs() < 690 { pending().await } else { Ok(()) }
        };
        retries.run(request).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_that_has_never_answered_gets_seconds() {
        assert!(matches!(outage(&retries(false).await, 3, false).await, (true, 3..5)));
        assert!(matches!(outage(&retries(false).await, 60, false).await, (false, 5..7)));
        assert_eq!(outage(&retries(false).await, 1, true).await, (true, 10));
        let silent = retries(false).await;
        assert_eq!(outage(&silent, 60, true).await, (false, 25));
        assert_eq!(outage(&silent, 60, true).await, (false, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_upload_needs_one_attempt_whether_or_not_it_is_seen_to_move() {
        let retries = retries(true).await;
        for (steps, step_seconds) in [(1, 200), (1, 700), (500, 20)] {
            let began = Instant::now();
            let upload = async || {
                for _ in 0..steps {
                    sleep(Duration::from_secs(step_seconds)).await;
                    Pulse::current().beat();
                }
                Ok(())
            };
            retries.upload(8 << 20, upload).await.unwrap();
            assert_eq!(began.elapsed().as_secs(), steps * step_seconds);
        }
    }
}
