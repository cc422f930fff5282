//! Programs that must not outlive us.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};

/// The program gets `signal` when the thread that starts it ends, even by SIGKILL. It hears all
/// signals, whichever we block.
pub fn tether(command: &mut Command, signal: Signal) {
    let tie = move || Ok(SigSet::empty().thread_set_mask().and(prctl::set_pdeathsig(signal))?);
    // SAFETY: The child makes two system calls, which neither allocate nor lock.
    unsafe { command.pre_exec(tie) };
}

/// The program gets a session of its own, and hears all signals.
#[cfg(feature = "sftp")]
pub fn without_terminal(command: &mut Command) {
    let leave = || Ok(SigSet::empty().thread_set_mask().and(nix::unistd::setsid()).map(drop)?);
    // SAFETY: The child makes two system calls, which neither allocate nor lock.
    unsafe { command.pre_exec(leave) };
}
