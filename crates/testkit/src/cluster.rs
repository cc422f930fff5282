//! The life of one private server.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use crate::process::{PATIENCE, comes_true, try_run};
use crate::{ClusterBuilder, Postgres, Scratch, base_backup, give_to_server_user};

/// Without TCP a port only names the socket. Each cluster gets its own, and never 5432, so
/// that a client which loses the port fails instead of reaching some other server.
static NEXT_SOCKET_PORT: AtomicU16 = AtomicU16::new(20_000);

/// A server with a socket directory of its own, stopped on drop.
///
/// Its superuser is `postgres`, and it trusts every local connection.
#[derive(Debug)]
pub struct Cluster {
    postgres: Postgres,
    data_dir: PathBuf,
    port: u16,
    tcp: bool,
    /// Holds the socket and the log, and the data directory if we made it.
    scratch: Scratch,
}

impl Cluster {
    /// Starts a new cluster with data checksums, 1 MiB WAL segments and, from 17, WAL summaries.
    pub fn new(postgres: &Postgres) -> Self {
        Self::builder(postgres).start()
    }

    /// Like [`Self::new`], with choices.
    pub fn builder(postgres: &Postgres) -> ClusterBuilder {
        ClusterBuilder::new(postgres)
    }

    /// Starts an existing directory, such as a restored backup, and waits until it accepts
    /// writes, or reads if it has a `standby.signal`. The servers' user must be able to reach
    /// the directory, as it can inside a [`Scratch`].
    #[track_caller]
    pub fn start_on(postgres: &Postgres, data_dir: impl AsRef<Path>) -> Self {
        match Self::try_start_on(postgres, &data_dir) {
            Ok(cluster) => cluster,
            Err(log) => panic!("could not start {:?}:\n{log}", data_dir.as_ref()),
        }
    }

    /// Like [`Self::start_on`], but a server that does not come up yields its log.
    pub fn try_start_on(postgres: &Postgres, data_dir: impl AsRef<Path>) -> Result<Self, String> {
        let data_dir = fs::canonicalize(&data_dir).map_err(|error| error.to_string())?;
        give_to_server_user(&data_dir);
        for target in linked_directories(&data_dir) {
            give_to_server_user(target);
        }
        let cluster = Self::stopped(postgres, Scratch::new(), data_dir, false);
        cluster.try_start(&[])?;
        Ok(cluster)
    }

    pub(crate) fn stopped(
        postgres: &Postgres,
        scratch: Scratch,
        data_dir: PathBuf,
        tcp: bool,
    ) -> Self {
        let port = if tcp {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
            let address = listener.and_then(|listener| listener.local_addr());
            address.expect("no free port on 127.0.0.1").port()
        } else {
            NEXT_SOCKET_PORT.fetch_add(1, Ordering::Relaxed)
        };
        Self { postgres: postgres.clone(), data_dir, port, tcp, scratch }
    }

    /// Starts a streaming standby of this server, with its own copies of the tablespaces.
    pub fn standby(&self) -> Self {
        let scratch = Scratch::new();
        let data_dir = base_backup::for_standby(self, &scratch);
        // It has no slot, so a checkpoint here would cut it off whenever it lags.
        if self.sql("SHOW wal_keep_size") == "0" {
            self.set("wal_keep_size", "1GB");
            self.reload();
        }
        let standby = Self::stopped(&self.postgres, scratch, data_dir, false);
        standby.start();
        standby
    }

    /// Waits until this standby has replayed all that `primary` has committed so far.
    #[track_caller]
    pub fn wait_for_replay(&self, primary: &Self) {
        let lsn = primary.sql("SELECT pg_current_wal_flush_lsn()");
        // A flush may end inside a record, which cannot be replayed until the rest follows.
        // The commit makes it follow.
        if primary.sql("SELECT pg_current_wal_insert_lsn()") != lsn {
            primary.sql("SELECT pg_logical_emit_message(true, 'testkit', '')");
        }
        self.wait_for(&format!("SELECT pg_last_wal_replay_lsn() >= '{lsn}'"));
    }

    /// Turns this standby into a primary.
    #[track_caller]
    pub fn promote(&self) {
        self.control(&["promote"]);
    }

    /// The data directory.
    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// The directory of the socket, which is what libpq calls the host.
    pub fn socket_dir(&self) -> &Path {
        self.scratch.path()
    }

    /// The port, which stays the same across restarts.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The installation that runs this cluster.
    pub fn postgres(&self) -> &Postgres {
        &self.postgres
    }

    /// A client program, pointed at this server through its environment.
    pub fn client(&self, name: &str) -> Command {
        let mut command = self.postgres.command(name);
        command
            .env("PGHOST", self.socket_dir())
            .env("PGPORT", self.port.to_string())
            .env("PGUSER", "postgres")
            .env("PGDATABASE", "postgres");
        command
    }

    /// Appends to `postgresql.conf`. Follow with [`Self::reload`] or [`Self::restart`].
    pub fn set(&self, name: &str, value: impl ToString) {
        let path = self.data_dir.join("postgresql.conf");
        let value = value.to_string().replace('\\', "\\\\").replace('\'', "''");
        OpenOptions::new()
            .append(true)
            .open(&path)
            .and_then(|mut file| writeln!(file, "{name} = '{value}'"))
            .unwrap_or_else(|error| panic!("could not append to {path:?}: {error}"));
    }

    /// Rereads the configuration files. New sessions see the result.
    #[track_caller]
    pub fn reload(&self) {
        let before = self.sql("SELECT extract(epoch FROM pg_conf_load_time())");
        self.control(&["reload"]);
        self.wait_for(&format!("SELECT extract(epoch FROM pg_conf_load_time()) <> {before}"));
    }

    /// Shuts down cleanly.
    #[track_caller]
    pub fn stop(&self) {
        self.control(&["stop", "--mode=fast"]);
    }

    /// Shuts down without a checkpoint, so that the next start has to recover.
    #[track_caller]
    pub fn crash(&self) {
        self.control(&["stop", "--mode=immediate"]);
    }

    /// Starts the stopped server and waits as [`Self::start_on`] does.
    #[track_caller]
    pub fn start(&self) {
        self.start_with(&[]);
    }

    /// The same with these `NAME=VALUE` in its environment, which only the server's user gets.
    #[track_caller]
    pub fn start_with(&self, variables: &[String]) {
        if let Err(log) = self.try_start(variables) {
            panic!("could not start {:?}:\n{log}", self.data_dir);
        }
    }

    /// Stops and starts.
    #[track_caller]
    pub fn restart(&self) {
        self.stop();
        self.start();
    }

    /// All that the server has logged.
    pub fn log(&self) -> String {
        let bytes = fs::read(self.log_path()).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn log_path(&self) -> PathBuf {
        self.scratch.join("server.log")
    }

    fn try_start(&self, variables: &[String]) -> Result<(), String> {
        // The command line outranks whatever a copied configuration says. pg_ctl hands it to
        // a shell.
        let options = format!(
            "-p {} -k '{}' -h '{}'",
            self.port,
            self.socket_dir().to_string_lossy().replace('\'', r"'\''"),
            if self.tcp { "127.0.0.1" } else { "" },
        );
        let mut start = self.pg_ctl(&["start", "-o", &options]);
        if !variables.is_empty() {
            let mut through = crate::as_server_user("env");
            through.current_dir("/").args(variables).arg(self.postgres.bindir().join("pg_ctl"));
            through.args(start.get_args().skip_while(|word| *word != "start"));
            start = through;
        }
        try_run(start.arg("--log").arg(self.log_path()))
            .map_err(|failure| format!("{}pg_ctl: {failure}", self.log()))?;
        if self.data_dir.join("standby.signal").exists() {
            return Ok(());
        }
        // Archive recovery accepts reads, which satisfies pg_ctl, and can still fail afterwards.
        // A session that came earlier could deadlock with the replay of a catalog's lock.
        let recovered = || {
            !self.data_dir.join("recovery.signal").exists()
                && self.try_sql("SELECT pg_is_in_recovery()").as_deref() != Ok("t")
        };
        let accepts = || try_run(&mut self.client("pg_isready")).is_ok();
        let settled = comes_true(|| !self.is_running() || (recovered() && accepts()));
        if settled && self.is_running() { Ok(()) } else { Err(self.log()) }
    }

    /// A careless copy of a data directory holds the `postmaster.pid` of its source, which must
    /// not be signalled. The socket directory in that file tells the two apart.
    fn is_running(&self) -> bool {
        let lock = fs::read_to_string(self.data_dir.join("postmaster.pid")).unwrap_or_default();
        lock.lines().nth(4).map(Path::new) == Some(self.socket_dir())
    }

    fn pg_ctl(&self, arguments: &[&str]) -> Command {
        let mut command = self.postgres.command("pg_ctl");
        command.args(arguments).arg("--pgdata").arg(&self.data_dir);
        command.arg(format!("--timeout={}", PATIENCE.as_secs()));
        command
    }

    #[track_caller]
    fn control(&self, arguments: &[&str]) {
        if let Err(failure) = try_run(&mut self.pg_ctl(arguments)) {
            panic!("pg_ctl {arguments:?}: {failure}\n{}", self.log());
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.is_running() {
            let _ = try_run(&mut self.pg_ctl(&["stop", "--mode=immediate"]));
        }
    }
}

/// Where the tablespaces and the WAL are, including links that recovery has yet to make.
fn linked_directories(data_dir: &Path) -> Vec<PathBuf> {
    let tablespaces = fs::read_dir(data_dir.join("pg_tblspc"));
    let tablespaces = tablespaces.into_iter().flatten().flatten();
    let map = fs::read_to_string(data_dir.join("tablespace_map")).unwrap_or_default();
    let mapped = map.lines().filter_map(|line| line.split_once(' '));
    tablespaces
        .map(|entry| entry.path())
        .chain([data_dir.join("pg_wal")])
        .chain(mapped.map(|(_oid, path)| path.into()))
        .filter_map(|path| fs::canonicalize(path).ok())
        .collect()
}
