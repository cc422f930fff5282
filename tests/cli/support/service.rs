//! A server of the test's own, on loopback.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread::sleep;
use std::time::Duration;

use testkit::Scratch;

use super::wait_until;

/// It is killed when it is dropped.
pub struct Service {
    process: Child,
    pub scratch: Scratch,
}

/// Below the range that the kernel hands out, so that no connection takes it meanwhile. None is
/// given twice, since its server may not be listening yet.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..19_000).into());
    std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed))
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

/// Skips the test if it is not in the PATH.
pub fn program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|it| it.join(name)).find(|path| path.exists());
    if found.is_none() {
        testkit::skip(format!("needs {name}"));
    }
    found
}

impl Service {
    pub fn start(scratch: Scratch, command: &mut Command, mut is_up: impl FnMut() -> bool) -> Self {
        let log = fs::File::create(scratch.join("log")).unwrap();
        command.current_dir(&scratch).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        let mut service = Self { process: command.spawn().unwrap(), scratch };
        wait_until(|| {
            sleep(Duration::from_millis(100));
            assert!(service.process.try_wait().unwrap().is_none(), "the server has ended");
            is_up()
        });
        service
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.scratch.join("log")).unwrap_or_default();
            let lines = Vec::from_iter(log.lines());
            eprintln!(
                "the server's log ends:\n{}",
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
        }
    }
}

/// A client other than ours. It fails on an error's status, and on a server that stays silent.
pub fn curl() -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-qsf", "--noproxy", "*", "--max-time", "60"]);
    curl
}
