//! A server on a private copy, which reaches nothing outside and which only we can enter.

pub mod client;
mod installation;
mod settings;

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use blockio::Mode;
use blockio::internal::Owner;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use postgres::connection::{Defaults, Options, Settings, quote_identifier};
use postgres::postmaster::{self, PidFile};
use postgres::roles;

pub use self::installation::Installation;
pub use self::settings::ServerUse;
use crate::error::During;
use crate::options::{ConnectOptions, PasswordPrompt};
use crate::private_copy::PrivateCopy;
use crate::scratch::Scratch;
use crate::session::Session;
use crate::{Error, Result, Task};

const USUAL_DATABASES: [&str; 3] = ["postgres", "template1", "template0"];
pub const PORT: u16 = 5432;
/// Twice those of the examination, since a session that has ended may linger.
const CONNECTIONS_MIN: u32 = 100;
const FILE_BYTES_MAX: usize = 256 << 20;
const LOG_LINES_SHOWN: usize = 12;

/// Dropping it ends the server at once.
pub struct PrivateServer<'a> {
    child: Option<Child>,
    installation: &'a Installation,
    copy: &'a PrivateCopy,
    /// Holds the socket, whose path has to be short. That of the copy may not be.
    near: Scratch,
    /// For the command line, beside the installation's.
    settings: Vec<OsString>,
    task: &'a Task,
}

impl<'a> PrivateServer<'a> {
    /// Returns when recovery has ended.
    pub fn start(
        installation: &'a Installation,
        copy: &'a PrivateCopy,
        task: &'a Task,
    ) -> Result<Self> {
        // The source's number also sizes the lock table, which its prepared transactions need.
        let connections = format!("max_connections={}", copy.connections.max(CONNECTIONS_MIN));
        let (near, settings) =
            (Scratch::new("/tmp".as_ref(), "socket", task)?, vec![connections.into()]);
        let mut server = Self { child: None, installation, copy, near, settings, task };
        copy.place.user.iter().try_for_each(|user| {
            server.near.give_to(Owner { user: user.uid.as_raw(), group: user.gid.as_raw() }, task)
        })?;
        server.trust_us()?;
        task.step("waiting for recovery");
        server.launch()?;
        Ok(server)
    }

    /// The directory of its socket.
    pub fn socket(&self) -> &Path {
        self.near.path()
    }

    /// What the server has at `path`, which may be relative to its data directory.
    fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let path = self.copy.own_path(&self.copy.place.data().join(path))?;
        Ok(self.task.disk.read(&path, FILE_BYTES_MAX)?)
    }

    /// `postgres` on the copy, with the `mode` that has to come first.
    fn command(&self, mode: &[&str]) -> Result<Command> {
        let place = &self.copy.place;
        let log = std::fs::File::options().create(true).append(true).mode(0o600).open(place.log());
        let log = log.during(|| message!("could not create {:?}", place.log()))?;
        let mut command = Command::new(&self.installation.program);
        command.args(mode).arg("-D").arg(place.data()).current_dir("/");
        // Out of reach of the terminal's Ctrl-C.
        command.process_group(0);
        let known = self.installation.overrides.of_server.iter().map(OsStr::new);
        for setting in known.chain(self.settings.iter().map(OsString::as_os_str)) {
            command.arg("-c").arg(setting);
        }
        command.env_clear().envs(
            std::env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"PG")),
        );
        // Its `restore_command` names all that it needs, and its user may not read the configuration.
        command.env_remove("PBACKUP_CLUSTER");
        if let Some(user) = &place.user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        blockio::internal::tether(&mut command, Signal::SIGQUIT);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        Ok(command)
    }

    fn spawn(&self, command: &mut Command) -> Result<Child> {
        command.spawn().during(|| message!("could not start {:?}", self.installation.program))
    }

    /// Puts one rule before the copy's own. Those stay, since a bad one keeps a server from starting.
    fn trust_us(&mut self) -> Result<()> {
        let asked = self.spawn(self.command(&["-C", "hba_file"])?.stdout(Stdio::piped()))?;
        let answer = asked.wait_with_output()?;
        if !answer.status.success() {
            return Err(self.failure());
        }
        let (data, own) =
            (self.copy.place.data(), Path::new(OsStr::from_bytes(answer.stdout.trim_ascii_end())));
        let rules = [&b"local all all trust\n"[..], &self.read(own)?].concat();
        // Beside the other, so that it includes the same files.
        let folder = own.parent().filter(|it| it.starts_with(&data)).unwrap_or(&data);
        let path = folder.join(format!("pbackup-rules-{:08x}", fastrand::u32(..)));
        self.task.disk.create(&self.copy.own_path(&path)?, Mode(0o600))?.write_all(&rules, 0)?;
        self.settings.push([OsStr::new("hba_file="), path.as_os_str()].into_iter().collect());
        Ok(())
    }

    fn launch(&mut self) -> Result<()> {
        let mut command = self.command(&[])?;
        command.arg("-k").arg(self.socket()).args(["-p", &PORT.to_string()]);
        self.child = Some(self.spawn(&mut command)?);
        match self.wait_until(Self::is_ready)? {
            None => Ok(()),
            Some(_) => Err(self.failure()),
        }
    }

    /// Returns the child's exit status if it ends first.
    fn wait_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<Option<ExitStatus>> {
        while !is_done(self) {
            if let Some(status) = self.child.as_mut().map(Child::try_wait).transpose()?.flatten() {
                return Ok(Some(status));
            }
            self.task.stop.sleep(Duration::from_millis(5))?;
        }
        Ok(None)
    }

    fn failure(&self) -> Error {
        let log = self.task.disk.read(&self.copy.place.log(), FILE_BYTES_MAX).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        let last = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n  ");
        error!(Refused, "the restored server did not start\ndetail: Its log ends with:\n  {last}")
    }

    /// For a cluster in which no superuser may log in, or none of the usual databases takes
    /// connections. Single-user mode asks for neither. Returns a user and a database that do.
    fn make_way_in(&mut self) -> Result<(String, &'static str)> {
        self.signal(Signal::SIGINT);
        self.wait_until(|_| false)?;
        let user = format!("pbackup_{:08x}", fastrand::u32(..));
        let script = format!(
            "CREATE ROLE {user} SUPERUSER LOGIN\nUPDATE pg_database SET datallowconn = true WHERE datname = current_database()\n"
        );
        for database in USUAL_DATABASES {
            let mut command = self.command(&["--single"])?;
            command.args(["-c", "exit_on_error=on"]);
            let child = self.spawn(command.arg(database).stdin(Stdio::piped()))?;
            let input = self.child.insert(child).stdin.take();
            // It has ended already if it lacks that database.
            let _ = input.expect("it is piped").write_all(script.as_bytes());
            if self.wait_until(|_| false)?.is_some_and(|status| status.success()) {
                return self.launch().map(|()| (user, database));
            }
        }
        Err(self.failure())
    }

    fn signal(&mut self, signal: Signal) {
        if let Some(child) = &mut self.child
            && matches!(child.try_wait(), Ok(None))
        {
            let _ = kill(Pid::from_raw(child.id() as i32), signal);
        }
    }

    fn is_ready(&self) -> bool {
        let text = self.read(postmaster::PID_PATH);
        text.is_ok_and(|text| PidFile::parse(&text).is_ok_and(|file| file.is_ready))
    }

    /// The names of the roles to try. Nobody has to know them, or a password.
    fn superusers(&self) -> Result<Vec<String>> {
        let number = roles::file_number(&self.read(roles::MAP_PATH)?);
        let number =
            number.ok_or_else(|| error!(Refused, "the cluster's map of catalogs is damaged"))?;
        Ok(roles::superusers(&self.read(format!("global/{number}"))?))
    }

    /// A superuser, a database that takes connections, and a session there.
    pub fn enter(&mut self) -> Result<(String, &'static str, Session<'a>)> {
        for user in self.superusers()? {
            let enter = |database| Some((database, self.connect(&user, database).ok()?));
            if let Some((database, session)) = USUAL_DATABASES.into_iter().find_map(enter) {
                return Ok((user, database, session));
            }
        }
        let (user, database) = self.make_way_in()?;
        let session = self
            .connect(&user, database)
            .during(|| message!("could not connect to the restored server"))?;
        Ok((user, database, session))
    }

    /// Nobody else is going to end them. A drill ends all, and `open` those that lock a table.
    pub fn roll_back_prepared(&self, user: &str, session: &Session<'_>) -> Result<()> {
        let condition = match self.installation.purpose {
            ServerUse::Drill { .. } => "true",
            ServerUse::Open => {
                "EXISTS (SELECT FROM pg_locks own JOIN pg_locks held USING (virtualtransaction)
                WHERE own.transactionid = transaction AND held.mode = 'AccessExclusiveLock')"
            }
        };
        for row in session
            .rows(&format!("SELECT database, gid FROM pg_prepared_xacts WHERE {condition}"))?
        {
            let bytes = row.bytes(1).unwrap_or_default().iter();
            let gid: String = bytes.map(|byte| format!("\\x{byte:02x}")).collect();
            self.connect(user, row.text(0)?)?.rows(&format!("ROLLBACK PREPARED E'{gid}'"))?;
        }
        Ok(())
    }

    /// The environment is ignored, since it may name a live server.
    pub fn connect(&self, user: &str, database: &str) -> Result<Session<'a>> {
        let settings = self.installation.overrides.of_session.join(" -c ");
        let options = Options {
            dbname: Some(format!("options='-c {settings}' passfile=/dev/null/none")),
            user: Some(user.into()),
            ..Options::default()
        };
        let host = Some(self.socket().to_string_lossy().into_owned());
        let settings = Settings::resolve_with(
            &options,
            &Defaults { host, port: Some(PORT), dbname: Some(database.into()) },
            |_| None,
        )?;
        let flags = ConnectOptions { prompt: PasswordPrompt::Never, ..ConnectOptions::default() };
        let session = Session::open(settings, &flags, self.task)?;
        // ALTER ROLE can set this too.
        session.rows(&format!("SET SESSION AUTHORIZATION {}", quote_identifier(user)))?;
        Ok(session)
    }
}

impl Drop for PrivateServer<'_> {
    fn drop(&mut self) {
        self.signal(Signal::SIGQUIT);
        self.child.iter_mut().for_each(|child| drop(child.wait()));
    }
}
