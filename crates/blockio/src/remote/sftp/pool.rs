//! The connections to one server, each through the system's `ssh`.
//!
//! SSH lets a channel have 2 MB under way, which on a far link is slow. So there are more when
//! data has to wait.

use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::connection::SftpConnection;
use crate::address::RemoteAddress;
use crate::remote::backend::{Attempted, Pulse, Setback};
use crate::{limits, sys};

/// A server lets in ten at once, by default.
const CONNECTIONS_MAX: usize = 8;
/// With this much waiting on each connection, another is made.
const BACKLOG_BYTES: u64 = 2 << 20;
/// Data waits for a connection that has less, which may be one that is still being made.
const BACKLOG_BYTES_MAX: u64 = 6 << 20;
const LOOKED_FOR_EVERY: Duration = Duration::from_millis(3);
/// After one more was refused, the server is not asked again for this long.
const SATED_FOR: Duration = Duration::from_secs(60);
/// The library takes a handle for text, which OpenSSH's are only up to the 127th.
const CALLS_MAX: usize = 64;
/// These win over the user's configuration. Nobody is there to answer a question.
const OPTIONS: [&str; 11] = [
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "ConnectTimeout=10",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "RequestTTY=no",
];

pub struct ConnectionPool(Arc<SshTarget>);

struct SshTarget {
    user: Option<String>,
    host: String,
    port: Option<u16>,
    config: Option<PathBuf>,
    state: Mutex<PoolState>,
    /// Held while the first connection is made.
    first: tokio::sync::Mutex<()>,
    /// Keeps data that waits for a connection in its order.
    queue: tokio::sync::Mutex<()>,
    /// A server that has let us in before may refuse while it starts or stops.
    has_connected: AtomicBool,
}

#[derive(Default)]
struct PoolState {
    open: Vec<Arc<Pooled>>,
    connecting: usize,
    refused: Option<Instant>,
}

struct Pooled {
    connection: SftpConnection,
    calls: Semaphore,
    backlog_bytes: AtomicU64,
    /// It takes no new calls, and ends with its last.
    is_retired: AtomicBool,
    ssh: Mutex<Child>,
}

impl Pooled {
    fn has_ended(&self) -> bool {
        !matches!(self.ssh.lock().try_wait(), Ok(None))
    }
}

/// A call's hold on a connection.
struct PoolTurn {
    pooled: Arc<Pooled>,
    bytes: u64,
    has_ended: bool,
}

impl Drop for PoolTurn {
    /// One that is given up leaves a file open, on a connection that may hang.
    fn drop(&mut self) {
        self.pooled.backlog_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
        self.pooled.is_retired.fetch_or(!self.has_ended, Ordering::Relaxed);
    }
}

impl ConnectionPool {
    pub fn new(address: &RemoteAddress, config: Option<PathBuf>) -> io::Result<Self> {
        let (user, host, port) = address.login();
        let port = port.map(|port| port.parse().ok().filter(|port| *port > 0));
        if host.is_empty() || host.starts_with('-') || user == Some("") || port == Some(None) {
            return Err(io::Error::other(
                "the address is not valid\nhint: Give sftp://USER@HOST[:PORT]/PATH.",
            ));
        }
        let (state, first, queue, has_connected) = Default::default();
        let (user, host, port) = (user.map(Into::into), host.into(), port.flatten());
        Ok(Self(Arc::new(SshTarget {
            user,
            host,
            port,
            config,
            state,
            first,
            queue,
            has_connected,
        })))
    }

    /// Makes `call`, which moves `bytes`, on the connection that has least to do.
    pub async fn run<T>(
        &self,
        bytes: u64,
        call: impl AsyncFnOnce(&SftpConnection) -> Attempted<T>,
    ) -> Attempted<T> {
        let pooled = if bytes < BACKLOG_BYTES / 32 {
            self.choose(0).await?
        } else {
            self.with_room(bytes).await?
        };
        pooled.backlog_bytes.fetch_add(bytes, Ordering::Relaxed);
        let mut turn = PoolTurn { pooled: Arc::clone(&pooled), bytes, has_ended: false };
        let mut work = pin!(async {
            let _place = pooled.calls.acquire().await;
            call(&pooled.connection).await
        });
        // It may wait behind other calls, so each answer on the connection is a sign of life.
        let (pulse, mut answers) = (Pulse::current(), pooled.connection.answers());
        loop {
            if let Ok(result) = timeout(Duration::from_millis(500), &mut work).await {
                turn.has_ended = !matches!(result, Err(Setback::Passing(_)));
                return result;
            }
            // The library never answers a request that was made just as the connection ended.
            if pooled.has_ended() {
                return Err(Setback::Passing("the connection was lost".into()));
            }
            if std::mem::replace(&mut answers, pooled.connection.answers()) != answers {
                pulse.beat();
            }
        }
    }

    /// The calls in front of it have their own time-outs, so waiting is a sign of life.
    async fn with_room(&self, bytes: u64) -> Attempted<Arc<Pooled>> {
        let (pulse, mut turn) = (Pulse::current(), pin!(self.0.queue.lock()));
        let _first_in_line = loop {
            match timeout(Duration::from_millis(500), &mut turn).await {
                Ok(turn) => break turn,
                Err(_) => pulse.beat(),
            }
        };
        loop {
            let pooled = self.choose(bytes).await?;
            if pooled.backlog_bytes.load(Ordering::Relaxed) < BACKLOG_BYTES_MAX {
                return Ok(pooled);
            }
            pulse.beat();
            tokio::time::sleep(LOOKED_FOR_EVERY).await;
        }
    }

    async fn choose(&self, bytes: u64) -> Attempted<Arc<Pooled>> {
        if let Some(pooled) = self.least_busy(bytes) {
            return Ok(pooled);
        }
        let _alone = self.0.first.lock().await;
        if let Some(pooled) = self.least_busy(bytes) {
            return Ok(pooled);
        }
        let pooled = self.0.connect().await?;
        self.0.state.lock().open.push(Arc::clone(&pooled));
        Ok(pooled)
    }

    fn least_busy(&self, bytes: u64) -> Option<Arc<Pooled>> {
        let (state, backlog) =
            (&mut *self.0.state.lock(), |it: &Pooled| it.backlog_bytes.load(Ordering::Relaxed));
        state.open.retain(|pooled| !pooled.is_retired.load(Ordering::Relaxed));
        let best = Arc::clone(state.open.iter().min_by_key(|pooled| backlog(pooled))?);
        let planned = state.open.len() + state.connecting;
        if bytes > 0
            && backlog(&best) >= BACKLOG_BYTES
            && planned < limits::fit_descriptors(CONNECTIONS_MAX, 4)
            && state.refused.is_none_or(|when| when.elapsed() > SATED_FOR)
        {
            state.connecting += 1;
            let target = Arc::clone(&self.0);
            tokio::spawn(async move {
                let made = timeout(SATED_FOR, target.connect()).await;
                let state = &mut *target.state.lock();
                state.connecting -= 1;
                match made {
                    Ok(Ok(pooled)) => state.open.push(pooled),
                    _ => state.refused = Some(Instant::now()),
                }
            });
        }
        Some(best)
    }
}

impl SshTarget {
    fn command(&self) -> Command {
        let mut ssh = Command::new("ssh");
        self.config.iter().for_each(|file| _ = ssh.arg("-F").arg(file));
        self.user.iter().for_each(|user| _ = ssh.arg("-l").arg(user));
        self.port.iter().for_each(|port| _ = ssh.arg("-p").arg(port.to_string()));
        ssh.args(OPTIONS.map(|option| format!("-o{option}")))
            .args(["-s", "--", &self.host, "sftp"]);
        // Out of reach of Ctrl-C, after which we still clean up through it. And the `ssh` for a jump
        // host, which gets none of our options, has nowhere to ask a question.
        sys::without_terminal(ssh.as_std_mut());
        ssh.env("SSH_ASKPASS_REQUIRE", "never").kill_on_drop(true);
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        ssh
    }

    async fn connect(&self) -> Attempted<Arc<Pooled>> {
        let mut ssh = self.command().spawn().map_err(|error| {
            let hint = match error.kind() {
                std::io::ErrorKind::NotFound => "\nhint: SFTP needs OpenSSH's client in the PATH.",
                _ => "",
            };
            Setback::other(format!("could not run ssh: {error}{hint}"))
        })?;
        let ((input, output), mut complaints) = (ssh.stdin.take().zip(ssh.stdout.take()))
            .zip(ssh.stderr.take())
            .expect("all three are piped");
        let said = tokio::spawn(async move {
            let mut said = Vec::new();
            let _ = (&mut complaints).take(64 << 10).read_to_end(&mut said).await;
            let _ = tokio::io::copy(&mut complaints, &mut tokio::io::sink()).await;
            said
        });
        let Ok(connection) = SftpConnection::begin(tokio::io::join(output, input)).await else {
            let said = timeout(Duration::from_secs(2), said).await;
            return Err(self.judge(&String::from_utf8_lossy(
                &said.ok().and_then(Result::ok).unwrap_or_default(),
            )));
        };
        self.has_connected.store(true, Ordering::Relaxed);
        let (calls, (backlog_bytes, is_retired)) = (Semaphore::new(CALLS_MAX), Default::default());
        Ok(Arc::new(Pooled { connection, calls, backlog_bytes, is_retired, ssh: Mutex::new(ssh) }))
    }

    /// By what `ssh` has said.
    fn judge(&self, said: &str) -> Setback {
        let mut lines = said.lines().map(str::trim).filter(|line| !line.is_empty());
        let last: String = lines
            .next_back()
            .unwrap_or("the server does not speak SFTP")
            .chars()
            .filter(|it| !it.is_control())
            .collect();
        let (host, last) = (&self.host, last.trim_start_matches("ssh: ").trim_end_matches('.'));
        let has = |words: &[&str]| words.iter().any(|words| said.contains(words));
        if has(&["HOST IDENTIFICATION HAS CHANGED", "REVOKED HOST KEY"]) {
            return Setback::other(format!(
                "the host key of {host} is not the known one\ndetail: Another machine may be posing as the server.\
                 \nhint: If the key was really changed, replace it in this user's known_hosts."
            ));
        }
        let text = if has(&["Host key verification failed"]) {
            format!(
                "the host key of {host} is not known\nhint: Connect once with `sftp` as this user and compare the fingerprint, to add it to known_hosts."
            )
        } else if has(&["Permission denied (", "Too many authentication failures"]) {
            format!(
                "the server refuses this user's keys ({last})\nhint: Check the user in the address, IdentityFile in ssh's configuration, and authorized_keys on the server."
            )
        } else if has(&["subsystem request failed"]) {
            "the server does not offer SFTP\nhint: Check Subsystem in its sshd_config.".into()
        } else if has(&["config file", "configuration option", "Bad owner or permissions"]) {
            format!(
                "could not use ssh's configuration: {last}\nhint: Check ~/.ssh/config, or ssh-config in --storage."
            )
        } else {
            return Setback::Passing(format!("could not connect: {last}"));
        };
        if self.has_connected.load(Ordering::Relaxed) {
            Setback::Passing(text)
        } else {
            Setback::other(text)
        }
    }
}
