//! Programs that must not outlive us.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::prctl;
use nix::sys::signal::Signal;

/// The program gets `signal` when the thread that starts it ends, even by SIGKILL.
pub fn tether(command: &mut Command, signal: Signal) {
    // SAFETY: The child makes one system call, which neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(prctl::set_pdeathsig(signal)?)) };
}
