//! The user that the server runs as.

use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use engine::{Context, Result, error, fail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{
    Gid, Pid, Uid, User, getegid, geteuid, getgrouplist, getgroups, setgroups, setresgid, setresuid,
};

pub struct Account {
    /// Its number, if it has no name.
    pub name: String,
    home: Option<PathBuf>,
    /// Present if we are root.
    ids: Option<(Uid, Gid, Vec<Gid>)>,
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
        let groups = CString::new(&*name).ok().and_then(|name| getgrouplist(&name, gid).ok());
        let account =
            Self { name, home, ids: is_root.then(|| (uid, gid, groups.unwrap_or_default())) };
        account.run(&["--version".into()], None, false, context)?;
        Ok(account)
    }

    /// The server knows a local client by its user. A program that `work` starts stays that user.
    pub fn act<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some((uid, gid, groups)) = &self.ids else { return work() };
        let (root, own_group) = (Uid::from_raw(0), getegid());
        let own_groups = getgroups().map_err(io::Error::from)?;
        let lowered = setgroups(groups).and_then(|()| setresgid(*gid, *gid, own_group));
        lowered.and_then(|()| setresuid(*uid, *uid, root)).map_err(io::Error::from)?;
        let result = work();
        let raised =
            setresuid(root, root, root).and_then(|()| setresgid(own_group, own_group, own_group));
        raised.and_then(|()| setgroups(&own_groups)).map_err(io::Error::from)?;
        result
    }

    /// Runs pbackup with `words`, and returns its exit status. Any `variables` replace ours.
    pub fn run(
        &self,
        words: &[OsString],
        variables: Option<&[(OsString, OsString)]>,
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
        if let Some(variables) = variables {
            command.env_clear().envs(variables.iter().cloned());
        } else if self.ids.is_some() {
            command.envs(self.home.iter().map(|home| ("HOME", home)));
        }
        let mut child = self.act(|| Ok(command.spawn()))?.map_err(|why| {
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

/// The environment of the server that runs on `directory`, if we can see that process.
pub fn server_variables(directory: &Path) -> Option<Vec<(OsString, OsString)>> {
    let pid_file = std::fs::read(directory.join("postmaster.pid")).ok()?;
    let pid: u32 = String::from_utf8_lossy(&pid_file).lines().next()?.parse().ok()?;
    // In a container, that number means another process.
    let process = Path::new("/proc").join(pid.to_string());
    let is_server = process.join("cwd").canonicalize().ok()? == directory.canonicalize().ok()?;
    let all = std::fs::read(process.join("environ")).ok().filter(|_| is_server)?;
    let split = |pair: &[u8]| {
        let at = pair.iter().position(|byte| *byte == b'=')?;
        Some((OsStr::from_bytes(&pair[..at]).into(), OsStr::from_bytes(&pair[at + 1..]).into()))
    };
    Some(all.split(|byte| *byte == 0).filter_map(split).collect())
}
