//! A running `wal-receive`.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::Cluster;

use super::{Run, Runner, Site, wait_until};

/// It is killed when it is dropped.
pub struct Receiver {
    process: Option<Child>,
    log: PathBuf,
}

impl Receiver {
    pub fn line(servers: &[&Cluster], flags: &str) -> String {
        let list = |part: fn(&Cluster) -> String| {
            Vec::from_iter(servers.iter().map(|it| part(it))).join(",")
        };
        let (hosts, ports) =
            (list(|it| it.socket_dir().display().to_string()), list(|it| it.port().to_string()));
        format!("wal-receive -h {hosts} -p {ports} -U postgres -v {flags}")
    }

    /// Returns once the first of `servers` streams to it.
    pub fn start(site: &Site, servers: &[&Cluster], flags: &str) -> Self {
        let log = site.lab.path(format!("receiver-{:08x}", fastrand::u32(..)));
        let mut command = site.command(&Self::line(servers, flags));
        command.stdout(Stdio::piped()).stderr(fs::File::create(&log).unwrap());
        let mut receiver = Self { process: Some(command.spawn().unwrap()), log };
        receiver.wait_for(servers[0]);
        receiver
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Until it has reported all that `primary` has now.
    #[track_caller]
    pub fn wait_for(&mut self, primary: &Cluster) {
        let end = primary.sql("SELECT pg_current_wal_flush_lsn()");
        let query = format!(
            "SELECT bool_or(flush_lsn >= '{end}') FROM pg_stat_replication WHERE application_name = 'pbackup_wal_receive'"
        );
        wait_until(|| {
            assert!(self.process.as_mut().unwrap().try_wait().unwrap().is_none(), "{}", self.log());
            primary.sql(&query) == "t"
        });
    }

    pub fn stop(mut self) -> Run {
        let process = self.process.take().unwrap();
        kill(Pid::from_raw(process.id() as i32), Signal::SIGTERM).unwrap();
        let run = Run::of("wal-receive", process.wait_with_output().unwrap());
        Run { log: self.log(), ..run }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.process.iter_mut().for_each(|it| _ = it.kill().and_then(|()| it.wait()));
        if std::thread::panicking() {
            eprintln!("the receiver's log:\n{}", self.log());
        }
    }
}
