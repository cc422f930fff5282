//! A private server on a restored copy.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use blockio::Mode;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, User, geteuid};
use postgres::connection::{Defaults, Options, Settings};
use postgres::postmaster::{self, PidFile};
use postgres::{Major, roles};
use store::{Area, Backup};

use crate::args::Connect;
use crate::context::Context;
use crate::session::Session;

const PORT: u16 = 5432;
const FILE_BYTES_MAX: usize = 256 << 20;
const LOG_LINES_SHOWN: usize = 12;
/// On the command line, where they outrank the copy's own. Nothing may reach beyond the copy, or
/// take more of this host than a drill needs.
const ISOLATION: [&str; 20] = [
    "listen_addresses=",
    "unix_socket_group=",
    "restore_command=false",
    "logging_collector=off",
    "log_destination=stderr",
    "log_min_messages=warning",
    "log_statement=none",
    "lc_messages=C",
    // An extension's workers may call other hosts. Only a hot standby needs as many as its primary.
    "max_worker_processes=0",
    "hot_standby=off",
    "autovacuum=off",
    "fsync=off",
    "full_page_writes=off",
    "jit=off",
    "shared_buffers=256MB",
    "huge_pages=off",
    "max_wal_size=16GB",
    "max_connections=100",
    "superuser_reserved_connections=0",
    "temp_file_limit=-1",
];
/// These outrank what ALTER ROLE and ALTER DATABASE have set. As a replica, no trigger fires.
const SESSION_OPTIONS: &str = "-c session_replication_role=replica -c session_preload_libraries= -c local_preload_libraries= \
    -c statement_timeout=0 -c idle_session_timeout=0 -c default_transaction_read_only=off -c role=none \
    -c zero_damaged_pages=off -c ignore_checksum_failure=off -c search_path=pg_catalog -c client_min_messages=error";

/// A `postgres` of the right version.
pub struct Installation {
    pub program: PathBuf,
    major: Major,
}

/// Dropping it ends the server at once.
pub struct Server<'a> {
    child: Child,
    data: PathBuf,
    socket: PathBuf,
    major: Major,
    context: &'a Context,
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
        Ok(Self { major, program: program.with_context(|| format!("there is no `postgres` of version {major} in {place}; name its directory with --bindir"))? })
    }
}

impl<'a> Server<'a> {
    /// Starts on `root/data`, and returns when recovery has ended.
    pub fn start(
        installation: &Installation,
        root: &Path,
        socket: &Path,
        backup: &Backup,
        context: &'a Context,
    ) -> Result<Self> {
        let (data, log_path) = (root.join("data"), root.join("log"));
        let log = std::fs::File::create(&log_path)
            .with_context(|| format!("could not create {log_path:?}"))?;
        let mut command = Command::new(&installation.program);
        command
            .arg("-D")
            .arg(&data)
            .arg("-k")
            .arg(socket)
            .args(["-p", &PORT.to_string()])
            .current_dir("/");
        let access = root.join("pg_hba.conf");
        context.disk.create(&access, Mode(0o600))?.write_all(b"local all all trust\n", 0)?;
        let mut access_setting = OsString::from("hba_file=");
        access_setting.push(access);
        for setting in ISOLATION.map(OsString::from).into_iter().chain([access_setting]) {
            command.arg("-c").arg(setting);
        }
        command.env_clear().envs(
            std::env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"PG")),
        );
        if geteuid().is_root() {
            let user = stand_in(backup)?;
            [root, socket].iter().try_for_each(|path| give(path, &user, context))?;
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let child = command
            .spawn()
            .with_context(|| format!("could not start {:?}", installation.program))?;
        let mut server =
            Self { child, data, socket: socket.to_owned(), major: installation.major, context };
        context.console.step("waiting for recovery");
        while !server.is_ready() {
            if server.child.try_wait()?.is_some() {
                let log = String::from_utf8_lossy(&context.disk.read(&log_path, FILE_BYTES_MAX)?)
                    .into_owned();
                let lines: Vec<_> = log.lines().collect();
                let last = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n  ");
                bail!(
                    "the drill failed: the restored server did not start. Its log ends with:\n  {last}"
                );
            }
            context.stop.sleep(Duration::from_millis(20))?;
        }
        Ok(server)
    }

    fn is_ready(&self) -> bool {
        let text = self.context.disk.read(&self.data.join(postmaster::PID_PATH), FILE_BYTES_MAX);
        text.is_ok_and(|text| PidFile::parse(&text).is_ok_and(|file| file.is_ready))
    }

    /// The names of the roles to try. Nobody has to know them, or a password.
    pub fn superusers(&self) -> Result<Vec<String>> {
        let disk = &self.context.disk;
        let number =
            roles::file_number(&disk.read(&self.data.join(roles::MAP_PATH), FILE_BYTES_MAX)?);
        let path = self.data.join(format!(
            "global/{}",
            number.context("the cluster's map of catalogs is damaged")?
        ));
        Ok(roles::superusers(&disk.read(&path, FILE_BYTES_MAX)?))
    }

    /// The environment is ignored, since it may name a live server.
    pub fn connect(&self, user: &str, database: &str) -> Result<Session<'a>> {
        let login_triggers = if self.major >= Major(17) { " -c event_triggers=off" } else { "" };
        let options = Options {
            dbname: Some(format!(
                "options='{SESSION_OPTIONS}{login_triggers}' passfile=/dev/null/none"
            )),
            user: Some(user.into()),
            ..Options::default()
        };
        let host = Some(self.socket.to_string_lossy().into_owned());
        let settings = Settings::resolve_with(
            &options,
            &Defaults { host, port: Some(PORT), dbname: Some(database.into()) },
            |_| None,
        )?;
        Session::open(settings, &Connect { no_password: true, ..Connect::default() }, self.context)
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill(Pid::from_raw(self.child.id() as i32), Signal::SIGQUIT);
            let _ = self.child.wait();
        }
    }
}

/// PostgreSQL refuses to run as root. The source's owner is the user who could read all this anyway.
fn stand_in(backup: &Backup) -> Result<User> {
    let owner =
        backup.find(Area::Data, "PG_VERSION".as_ref()).map(|item| item.entry.attributes.user);
    let owner =
        owner.filter(|owner| *owner != 0).and_then(|owner| User::from_uid(owner.into()).ok()?);
    owner.or_else(|| User::from_name("postgres").ok()?).context("PostgreSQL does not run as root, and there is no user postgres; run the drill as another user")
}

/// Each directory last, so that the new owner can change nothing that we still walk through.
fn give(path: &Path, user: &User, context: &Context) -> Result<()> {
    let found = context.disk.symlink_metadata(path)?;
    if found.is_dir() {
        context
            .disk
            .list(path)?
            .iter()
            .try_for_each(|name| give(&path.join(name), user, context))?;
    }
    if found.uid() != user.uid.as_raw() {
        context.disk.try_set_owner(path, user.uid.as_raw(), user.gid.as_raw())?;
    }
    Ok(())
}
