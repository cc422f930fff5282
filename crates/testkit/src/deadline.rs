//! Turns a test that hangs into one that fails, and names what it waited for.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{fs, process, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, gettid};

use crate::process::{is_slow_run, test_name};

/// For the test to fail and clean up, once its programs are dead.
const GRACE: Duration = Duration::from_secs(120);

/// It watches the thread that made it, until it is dropped.
#[derive(Debug)]
pub struct Deadline {
    _alive: Sender<()>,
}

impl Deadline {
    /// Allows several times what the longest test takes on a busy machine.
    #[expect(clippy::disallowed_methods, reason = "a test may panic")]
    pub fn start() -> Self {
        let patience = Duration::from_mins(if is_slow_run() { 90 } else { 10 });
        let ((alive, ended), test, task) = (mpsc::channel(), test_name(), gettid());
        thread::spawn(move || {
            let is_late = |time| ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            if !is_late(patience) {
                return;
            }
            // libtest would hold back what `eprintln!` writes.
            let say = |text: &str| _ = writeln!(io::stderr(), "{test} hangs: {text}");
            for program in descendants(task) {
                let line =
                    fs::read_to_string(format!("/proc/{program}/cmdline")).unwrap_or_default();
                say(&format!("killing {}", line.replace('\0', " ")));
                _ = kill(program, Signal::SIGKILL);
            }
            if is_late(GRACE) {
                say("giving up all tests");
                process::exit(1);
            }
        });
        Self { _alive: alive }
    }
}

/// What the thread `task` has started, and what the main threads of those have.
fn descendants(task: Pid) -> Vec<Pid> {
    let children =
        fs::read_to_string(format!("/proc/{task}/task/{task}/children")).unwrap_or_default();
    let children = children.split_whitespace().filter_map(|it| it.parse().ok()).map(Pid::from_raw);
    children.flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}
