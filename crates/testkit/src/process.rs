//! Running programs, and the operating-system user that servers run as.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::{fs::lchown, process::CommandExt};
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::unistd::{User, geteuid};

/// Only a hung server should reach this, however busy the machine is.
pub const PATIENCE: Duration = Duration::from_secs(300);
const SETPRIV: &str = "/usr/bin/setpriv";

/// PostgreSQL refuses to run as root. `None` when the tests' own user will do.
static SERVER_USER: LazyLock<Option<User>> = LazyLock::new(|| {
    is_root().then(|| {
        ["postgres", "nobody"]
            .into_iter()
            .find_map(|name| User::from_name(name).ok().flatten())
            .expect("tests that run as root need a user called postgres or nobody")
    })
});

/// Whether the tests run as root.
pub fn is_root() -> bool {
    geteuid().is_root()
}

/// Whether the tests may use FUSE. Says that the test is skipped if not.
pub fn has_fuse() -> bool {
    let has = fs::File::options().read(true).write(true).open("/dev/fuse").is_ok();
    if !has {
        skip("needs FUSE");
    }
    has
}

/// Whether the slow sweeps are wanted, as with `tests/run --slow`.
pub fn is_slow_run() -> bool {
    std::env::var_os("PBACKUP_TEST_SLOW").is_some()
}

/// A command that runs `program` as the user that owns the servers.
pub fn as_server_user(program: impl AsRef<OsStr>) -> Command {
    let Some(user) = &*SERVER_USER else { return Command::new(program) };
    // Changing the user ourselves needs a fork, which is slow beside tests that fill memory.
    if Path::new(SETPRIV).exists() {
        let mut command = Command::new(SETPRIV);
        command.args([format!("--reuid={}", user.uid), format!("--regid={}", user.gid)]);
        command.arg("--clear-groups").arg(program);
        return command;
    }
    let mut command = Command::new(program);
    command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    command
}

/// Hands a tree to the user that owns the servers, without following symbolic links.
pub fn give_to_server_user(path: impl AsRef<Path>) {
    let path = path.as_ref();
    if let Some(user) = &*SERVER_USER {
        change_owner(path, user)
            .unwrap_or_else(|error| panic!("could not give {path:?} to {}: {error}", user.name));
    }
}

fn change_owner(path: &Path, user: &User) -> io::Result<()> {
    lchown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?;
    if fs::symlink_metadata(path)?.is_dir() {
        for entry in fs::read_dir(path)? {
            match change_owner(&entry?.path(), user) {
                // A running server removes files as it pleases.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                result => result?,
            }
        }
    }
    Ok(())
}

/// Runs `command`, asserts that it succeeds and returns its standard output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    match try_run(command) {
        Ok(stdout) => stdout,
        Err(failure) => panic!("{command:?}\n{failure}"),
    }
}

pub(crate) fn try_run(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| format!("could not start: {error}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    if output.status.success() {
        return Ok(stdout);
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    Err(format!("{}\n{stdout}{stderr}", output.status))
}

/// Says that the current test does not run: `skipped: <test name> <reason>`.
pub fn skip(reason: impl AsRef<str>) {
    // libtest counts an early return as a pass and hides what `eprintln!` writes.
    let line = format!("skipped: {} {}\n", test_name(), reason.as_ref());
    let _ = io::stderr().write_all(line.as_bytes());
}

pub(crate) fn test_name() -> String {
    thread::current().name().unwrap_or("a test").to_owned()
}

/// Waits for what another process is about to do.
#[track_caller]
pub fn wait_until(is_so: impl FnMut() -> bool) {
    assert!(comes_true(is_so), "it never happened");
}

/// Polls until `done`, and returns false if patience ran out first.
pub(crate) fn comes_true(mut done: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while !done() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(10));
    }
    true
}
