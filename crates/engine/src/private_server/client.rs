//! Programs that are run against a private server.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use blockio::internal::tether;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::installation::Installation;
use crate::error::During;
use crate::{Result, Task};

const TICK: Duration = Duration::from_millis(5);
/// For a command to end after SIGTERM.
const GRACE: Duration = Duration::from_secs(3);
/// Each would lead a client to another server, or keep it from this one.
const MISLEADING: [&str; 9] = [
    "PGHOSTADDR",
    "PGSERVICE",
    "PGCLUSTER",
    "PGDATA",
    "PGTARGETSESSIONATTRS",
    "PGREQUIREPEER",
    "PGREQUIREAUTH",
    "PGCHANNELBINDING",
    "PGGSSENCMODE",
];

/// By default psql. A mistyped program is refused before the recovery, which may take long.
pub fn command(words: &[OsString], installation: &Installation) -> Result<Command> {
    let program = words.first().map_or("psql".as_ref(), Path::new);
    // First, since a pg_dump refuses a server that is newer than itself.
    let path = std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    let folders = [installation.program.with_file_name("")].into_iter();
    let folders = Vec::from_iter(folders.chain(std::env::split_paths(&path)));
    let is_there = match program.as_os_str().as_encoded_bytes().contains(&b'/') {
        true => program.is_file(),
        false => folders.iter().any(|folder| folder.join(program).is_file()),
    };
    if !is_there {
        fail!(
            Refused,
            "could not run {program:?}: there is no such program\nhint: For a pipe or several commands, give `-- sh -c '…'`."
        );
    }
    let mut command = Command::new(program);
    command.args(words.iter().skip(1)).env("PATH", std::env::join_paths(folders).unwrap_or(path));
    MISLEADING.iter().for_each(|name| _ = command.env_remove(name));
    Ok(command)
}

pub fn attend(command: &mut Command, task: &Task) -> Result<ExitStatus> {
    tether(command, Signal::SIGTERM);
    let mut child =
        command.spawn().during(|| message!("could not run {:?}", command.get_program()))?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        task.stop.sleep(TICK).inspect_err(|_| end(&mut child))?;
    }
}

fn end(child: &mut Child) {
    let (began, _) = (Instant::now(), kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM));
    while matches!(child.try_wait(), Ok(None)) && began.elapsed() < GRACE {
        std::thread::sleep(TICK);
    }
    let _ = child.kill().and_then(|()| child.wait());
}
