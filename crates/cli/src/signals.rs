//! Turning signals into an orderly stop.

use std::sync::Arc;

use blockio::internal::hang_up;
use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{SignalKind, signal};

use crate::context::Context;

/// The first signal makes the command clean up and fail. A second one ends it at once.
pub fn watch(context: &Context, consequence: &'static str) {
    let _entered = context.runtime.enter();
    let hangup = (!is_ignored(Signal::SIGHUP)).then_some(Signal::SIGHUP);
    for kind in [Signal::SIGINT, Signal::SIGTERM].into_iter().chain(hangup) {
        let Ok(mut arrivals) = signal(SignalKind::from_raw(kind as i32)) else { continue };
        let (stop, watchlist) = (context.stop.clone(), Arc::clone(&context.watchlist));
        context.runtime.spawn(async move {
            while arrivals.recv().await.is_some() {
                // A closing terminal sends SIGHUP more than once.
                if !watchlist.interrupt() && kind != Signal::SIGHUP {
                    hang_up();
                    std::process::exit(1);
                }
                stop.raise(format!("interrupted by {kind}; {consequence}"));
            }
        });
    }
    // The kernel picks any thread that does not block a signal, even one that hangs on a disk. The
    // threads to come inherit this, which leaves the runtime's. A server that we start sets its own.
    let _ = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]).thread_block();
}

/// A handler would undo `nohup`.
fn is_ignored(signal: Signal) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_none_or(|mask| mask >> (signal as u32 - 1) & 1 == 1)
}
