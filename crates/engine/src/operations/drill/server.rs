//! A private server on a restored copy.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use blockio::Mode;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, User, geteuid};
use postgres::connection::{Defaults, Options, Settings, quote_identifier};
use postgres::postmaster::{self, PidFile};
use postgres::{Major, roles};
use store::{Area, Backup};

use super::settings::Overrides;
use crate::error::During;
use crate::options::{ConnectOptions, PasswordPrompt};
use crate::session::Session;
use crate::{Error, Result, Task};

pub const USUAL_DATABASES: [&str; 3] = ["postgres", "template1", "template0"];
const PORT: u16 = 5432;
/// Twice those of the examination, since a session that has ended may linger.
const CONNECTIONS_MIN: u32 = 100;
const FILE_BYTES_MAX: usize = 256 << 20;
const LOG_LINES_SHOWN: usize = 12;
/// A `postgres` of the right version.
pub struct Installation {
    pub program: PathBuf,
    overrides: Overrides,
}

/// Dropping it ends the server at once.
pub struct DrillServer<'a> {
    child: Option<Child>,
    installation: &'a Installation,
    data: PathBuf,
    log: PathBuf,
    socket: PathBuf,
    /// For the command line, beside the installation's.
    settings: Vec<OsString>,
    /// Whom it runs as, if we are root.
    user: Option<User>,
    task: &'a Task,
}

impl Installation {
    pub fn find(bindir: Option<&Path>, major: Major) -> Result<Self> {
        let usual = [format!("/usr/lib/postgresql/{major}/bin"), format!("/usr/pgsql-{major}/bin")];
        let path = std::env::var_os("PATH").unwrap_or_default();
        let places: Vec<_> = match bindir {
            Some(bindir) => vec![std::path::absolute(bindir)?],
            None => {
                usual.map(PathBuf::from).into_iter().chain(std::env::split_paths(&path)).collect()
            }
        };
        let is_right = |program: &PathBuf| {
            let banner = Command::new(program)
                .arg("--version")
                .output()
                .map(|output| output.stdout)
                .unwrap_or_default();
            let mut numbers =
                banner.split(|byte| !byte.is_ascii_digit()).filter(|digits| !digits.is_empty());
            numbers.next() == Some(major.to_string().as_bytes())
        };
        let program = places
            .iter()
            .map(|place| place.join("postgres"))
            .filter(|program| program.is_absolute())
            .find(is_right);
        let place =
            bindir.map_or("the usual places or PATH".into(), |bindir| format!("{bindir:?}"));
        let program = program.ok_or_else(|| error!(Refused, "there is no `postgres` of version {major} in {place}\nhint: Name its directory with --bindir."))?;
        let described = Command::new(&program).arg("--describe-config").output();
        let described = described.ok().filter(|output| output.status.success());
        let described =
            described.ok_or_else(|| error!(Refused, "{program:?} does not list its settings"))?;
        Ok(Self {
            program,
            overrides: Overrides::known_by(&String::from_utf8_lossy(&described.stdout)),
        })
    }
}

impl<'a> DrillServer<'a> {
    /// Starts on `root/data`, and returns when recovery has ended.
    pub fn start(
        installation: &'a Installation,
        root: &Path,
        socket: &Path,
        backup: &Backup,
        task: &'a Task,
    ) -> Result<Self> {
        // The source's number also sizes the lock table, which its prepared transactions need.
        let connections = backup.cluster().map_or(0, |cluster| cluster.control.limits[0].1);
        let mut server = Self {
            child: None,
            installation,
            data: root.join("data"),
            log: root.join("log"),
            socket: socket.to_owned(),
            settings: vec![format!("max_connections={}", connections.max(CONNECTIONS_MIN)).into()],
            user: geteuid().is_root().then(|| stand_in(backup)).transpose()?,
            task,
        };
        [root, socket].iter().try_for_each(|path| server.give(path))?;
        server.trust_us()?;
        task.step("waiting for recovery");
        server.launch()?;
        Ok(server)
    }

    /// `postgres` on the copy, with the `mode` that has to come first.
    fn command(&self, mode: &[&str]) -> Result<Command> {
        let log = std::fs::File::options().create(true).append(true).open(&self.log);
        let log = log.during(|| message!("could not create {:?}", self.log))?;
        let mut command = Command::new(&self.installation.program);
        command.args(mode).arg("-D").arg(&self.data).current_dir("/");
        let known = self.installation.overrides.of_server.iter().map(OsStr::new);
        for setting in known.chain(self.settings.iter().map(OsString::as_os_str)) {
            command.arg("-c").arg(setting);
        }
        command.env_clear().envs(
            std::env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"PG")),
        );
        if let Some(user) = &self.user {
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
        let (disk, own) =
            (&self.task.disk, Path::new(OsStr::from_bytes(answer.stdout.trim_ascii_end())));
        let rules = [&b"local all all trust\n"[..], &disk.read(own, FILE_BYTES_MAX)?].concat();
        // Beside the other, so that it includes the same files.
        let folder = own.parent().filter(|it| it.starts_with(&self.data)).unwrap_or(&self.data);
        let path = folder.join(format!("pbackup-drill-{:08x}", fastrand::u32(..)));
        disk.create(&path, Mode(0o600))?.write_all(&rules, 0)?;
        self.give(&path)?;
        self.settings.push([OsStr::new("hba_file="), path.as_os_str()].into_iter().collect());
        Ok(())
    }

    fn launch(&mut self) -> Result<()> {
        let mut command = self.command(&[])?;
        command.arg("-k").arg(&self.socket).args(["-p", &PORT.to_string()]);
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
            self.task.stop.sleep(Duration::from_millis(20))?;
        }
        Ok(None)
    }

    fn failure(&self) -> Error {
        let log = self.task.disk.read(&self.log, FILE_BYTES_MAX).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        let last = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n  ");
        error!(
            Refused,
            "the drill failed: the restored server did not start\ndetail: Its log ends with:\n  {last}"
        )
    }

    /// For a cluster in which no superuser may log in, or none of the usual databases takes
    /// connections. Single-user mode asks for neither. Returns a user and a database that do.
    pub fn make_way_in(&mut self) -> Result<(String, &'static str)> {
        self.signal(Signal::SIGINT);
        self.wait_until(|_| false)?;
        let user = format!("pbackup_drill_{:08x}", fastrand::u32(..));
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

    fn give(&self, path: &Path) -> Result<()> {
        self.user.iter().try_for_each(|user| give(path, user, self.task))
    }

    fn is_ready(&self) -> bool {
        let text = self.task.disk.read(&self.data.join(postmaster::PID_PATH), FILE_BYTES_MAX);
        text.is_ok_and(|text| PidFile::parse(&text).is_ok_and(|file| file.is_ready))
    }

    /// The names of the roles to try. Nobody has to know them, or a password.
    pub fn superusers(&self) -> Result<Vec<String>> {
        let disk = &self.task.disk;
        let number =
            roles::file_number(&disk.read(&self.data.join(roles::MAP_PATH), FILE_BYTES_MAX)?);
        let path = self.data.join(format!(
            "global/{}",
            number.ok_or_else(|| error!(Refused, "the cluster's map of catalogs is damaged"))?
        ));
        Ok(roles::superusers(&disk.read(&path, FILE_BYTES_MAX)?))
    }

    /// The environment is ignored, since it may name a live server.
    pub fn connect(&self, user: &str, database: &str) -> Result<Session<'a>> {
        let settings = self.installation.overrides.of_session.join(" -c ");
        let options = Options {
            dbname: Some(format!("options='-c {settings}' passfile=/dev/null/none")),
            user: Some(user.into()),
            ..Options::default()
        };
        let host = Some(self.socket.to_string_lossy().into_owned());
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

impl Drop for DrillServer<'_> {
    fn drop(&mut self) {
        self.signal(Signal::SIGQUIT);
        self.child.iter_mut().for_each(|child| drop(child.wait()));
    }
}

/// PostgreSQL refuses to run as root. The source's owner is the user who could read all this anyway.
fn stand_in(backup: &Backup) -> Result<User> {
    let owner =
        backup.find(Area::Data, "PG_VERSION".as_ref()).map(|item| item.entry.attributes.user);
    let owner =
        owner.filter(|owner| *owner != 0).and_then(|owner| User::from_uid(owner.into()).ok()?);
    owner.or_else(|| User::from_name("postgres").ok()?).ok_or_else(|| error!(Refused, "PostgreSQL does not run as root, and there is no user postgres\nhint: Run the drill as another user."))
}

/// Each directory last, so that the new owner can change nothing that we still walk through.
fn give(path: &Path, user: &User, task: &Task) -> Result<()> {
    let found = task.disk.symlink_metadata(path)?;
    if found.is_dir() {
        task.disk.list(path)?.iter().try_for_each(|name| give(&path.join(name), user, task))?;
    }
    if found.uid() != user.uid.as_raw() {
        task.disk.try_set_owner(path, user.uid.as_raw(), user.gid.as_raw())?;
    }
    Ok(())
}
