//! The user that the server runs as.

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use engine::{Context, Result, error, fail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Gid, Pid, Uid, User, getegid, geteuid, setegid, seteuid};

pub struct Account {
    /// Its number, if it has no name.
    pub name: String,
    home: Option<PathBuf>,
    /// Present if we are root.
    ids: Option<(Uid, Gid)>,
}

impl Account {
    /// Fails unless we are that user or root, and it can run pbackup.
    pub fn owning(directory: &Path, context: &Context) -> Result<Self> {
        let found = std::fs::metadata(directory)
            .map_err(|why| error!(Io, "could not examine {directory:?}: {why}"))?;
        let (uid, is_root) = (Uid::from_raw(found.uid()), geteuid().is_root());
        let user = User::from_uid(uid).ok().flatten();
        let gid = user.as_ref().map_or(Gid::from_raw(found.gid()), |user| user.gid);
        let (name, home) = user.map_or((uid.to_string(), None), |user| (user.name, Some(user.dir)));
        if !is_root && uid != geteuid() {
            fail!(Refused, "the server runs as {name}\nhint: Run setup as root, or as that user.");
        }
        let account = Self { name, home, ids: is_root.then_some((uid, gid)) };
        account.run(&["--version".into()], false, context)?;
        Ok(account)
    }

    /// The server knows a local client by its user.
    pub fn act<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (Some((uid, gid)), own_group) = (self.ids, getegid()) else { return work() };
        setegid(gid).and_then(|()| seteuid(uid)).map_err(io::Error::from)?;
        let result = work();
        seteuid(Uid::from_raw(0)).and_then(|()| setegid(own_group)).map_err(io::Error::from)?;
        result
    }

    /// Runs pbackup with `words`, and returns its exit status.
    pub fn run(
        &self,
        words: &[OsString],
        is_shown: bool,
        context: &Context,
    ) -> Result<Option<i32>> {
        let mut command = Command::new(&context.program);
        command.args(words).current_dir("/").stdout(if is_shown {
            Stdio::inherit()
        } else {
            Stdio::null()
        });
        // A signal reaches it through us, and only once.
        command.stdin(Stdio::null()).process_group(0);
        if let Some((uid, gid)) = self.ids {
            command
                .uid(uid.as_raw())
                .gid(gid.as_raw())
                .envs(self.home.iter().map(|home| ("HOME", home)));
        }
        let mut child = command.spawn().map_err(|why| {
            error!(
                Refused,
                "the user {} cannot run {:?}: {why}\nhint: Install pbackup in /usr/local/bin.",
                self.name,
                context.program
            )
        })?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status.code());
            } else if let Some(cancellation) = context.cancellation() {
                kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM).map_err(io::Error::from)?;
                child.wait()?;
                return Err(cancellation);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
