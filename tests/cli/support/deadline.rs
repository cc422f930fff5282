//! Turns a test that hangs into one that fails, and names what it waited for.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{fs, process, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, gettid};

/// Several times what the longest test takes on a busy machine.
const PATIENCE: Duration = Duration::from_secs(600);
/// For the test to fail and clean up, once its programs are dead.
const GRACE: Duration = Duration::from_secs(120);

/// It watches the thread that made it, until it is dropped.
pub struct Deadline {
    _alive: Sender<()>,
}

impl Deadline {
    /// A slow run has none, since its sweeps take as long as they are told to.
    pub fn new() -> Option<Self> {
        if testkit::is_slow_run() {
            return None;
        }
        let (alive, ended) = mpsc::channel();
        let (test, task) = (thread::current().name().unwrap_or("a test").to_owned(), gettid());
        thread::spawn(move || {
            let is_late = |time| ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            if !is_late(PATIENCE) {
                return;
            }
            // libtest would hold back what `eprintln!` writes.
            let say = |text: &str| _ = writeln!(io::stderr(), "{test} hangs: {text}");
            let children = fs::read_to_string(format!("/proc/self/task/{task}/children"));
            for child in children.unwrap_or_default().split_whitespace() {
                let line = fs::read_to_string(format!("/proc/{child}/cmdline")).unwrap_or_default();
                say(&format!("killing {}", line.replace('\0', " ")));
                _ = kill(Pid::from_raw(child.parse().unwrap()), Signal::SIGKILL);
            }
            if is_late(GRACE) {
                say("giving up all tests");
                process::exit(1);
            }
        });
        Some(Self { _alive: alive })
    }
}
