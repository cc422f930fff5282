//! Ending all threads of a command early.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::sys::Allocator;

/// How long a waiting thread may take to notice a [`Stop`].
const POLL_INTERVAL: Duration = Duration::from_millis(50);

type Cause = Box<dyn Error + Send + Sync>;

/// Work ended because of a [`Stop`], which holds the cause.
#[derive(Debug, thiserror::Error)]
#[error("stopped")]
pub struct Stopped;

/// Raised by a signal or by the first thread that fails. Every wait looks at it, so none hangs.
#[derive(Clone, Default)]
pub struct Stop(Arc<(AtomicBool, Mutex<Option<Cause>>)>);

impl Stop {
    /// Tells every holder to give up. Only the first cause is kept: the others follow from it.
    pub fn raise(&self, cause: impl Into<Cause>) {
        let (raised, first_cause) = &*self.0;
        let mut first_cause = first_cause.lock();
        if !raised.swap(true, Ordering::SeqCst) {
            *first_cause = Some(cause.into());
        }
    }

    /// Takes the first cause, to report it.
    pub fn take_cause(&self) -> Option<Cause> {
        self.0.1.lock().take()
    }

    /// Fails once raised, or once memory has run out.
    pub fn check(&self) -> Result<(), Stopped> {
        if Allocator::has_run_out() {
            self.raise(crate::process::out_of_memory());
        }
        if self.0.0.load(Ordering::SeqCst) { Err(Stopped) } else { Ok(()) }
    }

    /// Waits for a notification or a moment. The caller tests its condition again.
    pub fn wait<T>(
        &self,
        condition: &Condvar,
        guard: &mut MutexGuard<'_, T>,
    ) -> Result<(), Stopped> {
        self.check()?;
        condition.wait_for(guard, POLL_INTERVAL);
        self.check()
    }

    /// Sleeps for `duration`, unless raised first.
    pub fn sleep(&self, mut duration: Duration) -> Result<(), Stopped> {
        while !duration.is_zero() {
            self.check()?;
            let step = duration.min(POLL_INTERVAL);
            std::thread::sleep(step);
            duration -= step;
        }
        self.check()
    }

    /// Runs `body`, and raises the stop if it fails or panics.
    pub fn guard<T, E: Into<Cause>>(
        &self,
        body: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, Stopped> {
        struct OnPanic<'a>(&'a Stop);
        impl Drop for OnPanic<'_> {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0.raise("a thread panicked\ndetail: This is a bug in pbackup.");
                }
            }
        }
        let _on_panic = OnPanic(self);
        body().map_err(|cause| {
            self.raise(cause);
            Stopped
        })
    }
}
