//! Backups that pbackup has mounted.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use testkit::{is_root, run};

use super::{Runner, wait_until};

/// Runs `command` where any user may use FUSE, as on most systems, even if here only root may.
pub fn with_fuse_for_all(command: &Command) -> Command {
    const ALLOW: &str = r#"node=$(mktemp -d -p /tmp) && mount -t tmpfs tmpfs "$node" && mknod -m 666 "$node/fuse" c 10 229 &&
        mount --bind "$node/fuse" /dev/fuse && umount -l "$node" && rmdir "$node" && exec "$@""#;
    let mut wrapped = Command::new(if is_root() { "unshare" } else { "env" });
    if is_root() {
        wrapped.args(["--mount", "/bin/sh", "-c", ALLOW, "sh"]);
    }
    wrapped.arg(command.get_program()).args(command.get_args());
    wrapped.env_clear().env("PATH", "/usr/bin:/bin");
    wrapped.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.get_current_dir().inspect(|directory| _ = wrapped.current_dir(directory));
    wrapped
}

/// The mount points at or below `directory`.
pub fn mounts_below(directory: &Path) -> Vec<PathBuf> {
    let table = fs::read_to_string("/proc/self/mounts").unwrap();
    let ours = table.lines().filter(|line| line.starts_with("pbackup:"));
    let points =
        ours.map(|line| PathBuf::from(line.split(' ').nth(1).unwrap().replace("\\040", " ")));
    points.filter(|point| point.starts_with(directory)).collect()
}

/// Dropping it kills its process, and clears its mounts.
pub struct Mounted {
    pub path: PathBuf,
    pub report: Value,
    process: Option<Pid>,
}

impl Mounted {
    #[track_caller]
    pub fn new(runner: &impl Runner, arguments: &str) -> Self {
        Self::of(runner.json(&format!("mount {arguments}")))
    }

    pub fn of(report: Value) -> Self {
        let process = Some(Pid::from_raw(report["pid"].as_i64().unwrap() as i32));
        Self { path: report["mount_points"][0].as_str().unwrap().into(), report, process }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.report["log"].as_str().unwrap()).unwrap()
    }

    pub fn wait_until_full(&self) {
        wait_until(|| self.log().contains("is full"));
    }

    /// A number from a file of its process in /proc.
    pub fn figure(&self, file: &str, key: &str) -> u64 {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.process.unwrap())).unwrap();
        let line = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
        line.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.process.unwrap(), signal).unwrap();
    }

    pub fn wait_for_end(&mut self) {
        let threads = format!("/proc/{}/task", self.process.take().unwrap());
        // Nobody may be there to reap it.
        let is_dead = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("stat")).map_or(true, |it| it.contains(") Z "))
        };
        wait_until(|| fs::read_dir(&threads).map_or(true, |all| all.flatten().all(is_dead)));
    }

    /// Leaves its mounts dead.
    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.wait_for_end();
    }

    pub fn unmount(mut self) {
        // A child that another test is starting may hold one of our descriptors for a moment.
        wait_until(|| Command::new("umount").arg(&self.path).output().unwrap().status.success());
        self.wait_for_end();
    }

    /// Cuts the power of the XFS at `disk`, and so ends this too.
    pub fn cut_power(&mut self, disk: &Path) {
        run(Command::new("xfs_io").args(["-x", "-c", "shutdown"]).arg(disk));
        self.kill();
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        if self.process.is_some() {
            let _ = kill(self.process.unwrap(), Signal::SIGKILL);
            self.wait_for_end();
        }
        for point in
            self.report["mount_points"].as_array().unwrap().iter().map(|it| it.as_str().unwrap())
        {
            if nix::sys::statfs::statfs(point).err() == Some(nix::errno::Errno::ENOTCONN) {
                let _ = Command::new("umount").args(["--lazy", point]).status();
            }
        }
    }
}
