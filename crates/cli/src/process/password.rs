//! Asking for a password.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::termios::{self, LocalFlags, SetArg};

const POLL_MILLISECONDS: u8 = 50;

/// Gives nothing without a terminal, or once `is_stopped`.
pub fn ask(user: &str, is_stopped: &dyn Fn() -> bool) -> io::Result<Option<String>> {
    let Ok(mut terminal) = File::options().read(true).write(true).open("/dev/tty") else {
        return Ok(None);
    };
    let usual = termios::tcgetattr(&terminal)?;
    let mut silent = usual.clone();
    silent.local_flags.remove(LocalFlags::ECHO);
    termios::tcsetattr(&terminal, SetArg::TCSAFLUSH, &silent)?;
    let line = write!(terminal, "Password for user {user}: ")
        .and_then(|()| read_line(&terminal, is_stopped));
    termios::tcsetattr(&terminal, SetArg::TCSAFLUSH, &usual)?;
    writeln!(terminal)?;
    line
}

/// Waits a moment at a time, so that Ctrl-C ends the wait and the echo comes back.
fn read_line(mut terminal: &File, is_stopped: &dyn Fn() -> bool) -> io::Result<Option<String>> {
    let (mut line, mut byte) = (Vec::new(), [0]);
    while !is_stopped() {
        if poll(&mut [PollFd::new(terminal.as_fd(), PollFlags::POLLIN)], POLL_MILLISECONDS)? == 0 {
            continue;
        }
        if terminal.read(&mut byte)? == 0 || byte == *b"\n" {
            return String::from_utf8(line).map(Some).map_err(io::Error::other);
        }
        line.extend(byte);
    }
    Ok(None)
}
