//! Connection settings, from the sources that libpq reads and in its order.
//!
//! No password is ever printed. Nor is text that a slip of the keyboard could have made out of
//! one, which is why errors name keywords and positions but no values.

mod conninfo;
mod keywords;
mod passfile;
mod security;
mod servers;
mod service;
#[cfg(test)]
mod tests;
mod values;

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, io};

use nix::unistd::{User, geteuid};

use super::error::describe;
pub(super) use security::{AuthMethod, BindingPolicy, Roots, SslMode, TlsSettings};
pub(super) use servers::{ServerEntry, SessionAttrs, SocketSettings};
use values::KeywordValues;

/// For a service file or a password file.
const FILE_BYTES_MAX: u64 = 16 << 20;

type Environment<'a> = &'a dyn Fn(&str) -> Option<OsString>;

/// What the command line says. Empty values count as absent.
#[derive(Clone, Default)]
pub struct Options {
    /// `-d`: a name, a `keyword=value` string or a URI. The last two override the other fields.
    pub dbname: Option<String>,
    /// `-h`: hosts or socket directories, separated by commas.
    pub host: Option<String>,
    /// `-p`: one port, or one for each host.
    pub port: Option<String>,
    /// `-U`.
    pub user: Option<String>,
}

/// What to use when no other source has a value.
#[derive(Clone, Debug, Default)]
pub struct Defaults {
    /// A host or socket directory. Otherwise `/var/run/postgresql` if it exists, or `/tmp`.
    pub host: Option<String>,
    /// Otherwise 5432.
    pub port: Option<u16>,
    /// Otherwise the user's name.
    pub dbname: Option<String>,
}

/// Why the settings cannot be used.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct SettingsError(#[from] SettingsProblem);

#[derive(Debug, thiserror::Error)]
enum SettingsProblem {
    #[error("invalid connection string: setting {position} {problem}")]
    String { position: usize, problem: &'static str },
    #[error("invalid connection URI: {0}")]
    Uri(&'static str),
    #[error(
        "unknown connection setting {0:?}\nhint: Check its spelling. Keywords are in lower case."
    )]
    Unknown(String),
    #[error("invalid connection setting {setting}: expected {expected}")]
    Invalid { setting: String, expected: String },
    #[error("connection setting {setting} is not supported\nhint: Remove it.")]
    Unsupported { setting: String },
    #[error(
        "connection setting {setting} is not supported\nhint: Remove it, or set it to {allowed}."
    )]
    UnsupportedValue { setting: String, allowed: String },
    #[error("{0}")]
    Conflict(&'static str),
    #[error("could not read service file {path:?}: {}", describe(.cause))]
    ServiceFile { path: PathBuf, cause: io::Error },
    #[error("line {line} of service file {path:?} {problem}")]
    ServiceLine { path: PathBuf, line: usize, problem: &'static str },
    #[error(
        "no service file defines {0:?}\nhint: Add it to ~/.pg_service.conf, or set PGSERVICEFILE."
    )]
    NoService(String),
    #[error("this process's user has no name\nhint: Give the database user with -U or PGUSER.")]
    NoUser,
}

#[derive(Clone)]
struct Password(Vec<u8>);

impl Password {
    /// An empty password is no password.
    fn new(bytes: impl Into<Vec<u8>>) -> Option<Self> {
        Some(Self(bytes.into())).filter(|password| !password.0.is_empty())
    }
}

/// Where and how to connect. Displays as the server's socket, or its host and port.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Never empty.
    pub(super) servers: Vec<ServerEntry>,
    pub(super) target: SessionAttrs,
    pub(super) connect_timeout: Option<Duration>,
    pub(super) socket: SocketSettings,
    pub(super) tls: TlsSettings,
    pub(super) binding: BindingPolicy,
    pub(super) allowed_methods: Vec<AuthMethod>,
    user: String,
    pub(super) dbname: String,
    password: Option<Password>,
    session: Vec<(&'static str, String)>,
    warnings: Vec<String>,
    /// The password file, with the host that `localhost` stands for there.
    passfile: Option<(PathBuf, Defaults)>,
}

impl Settings {
    /// Takes each setting from the first source that has it: `options`, the service file, the
    /// `PG*` variables, `defaults`. Passwords may also come from the password file.
    pub fn resolve(options: &Options, defaults: &Defaults) -> Result<Self, SettingsError> {
        Self::resolve_with(options, defaults, |name| std::env::var_os(name))
    }

    /// Like [`Self::resolve`], looking up variables, `HOME` among them, in `environment`.
    pub fn resolve_with(
        options: &Options,
        defaults: &Defaults,
        environment: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self, SettingsError> {
        let account = || User::from_uid(geteuid()).ok().flatten();
        let home = environment("HOME").filter(|home| !home.is_empty());
        let home = home.map(PathBuf::from).or_else(|| Some(account()?.dir));
        let home = home.unwrap_or_else(|| "/nonexistent".into());
        let values = KeywordValues::gather(options, &environment, &home)?;

        let user = values.get("user").map(str::to_owned);
        let user = user.or_else(|| Some(account()?.name)).ok_or(SettingsProblem::NoUser)?;
        let dbname = values.get("dbname").or(defaults.dbname.as_deref());
        let mut warnings = Vec::new();
        let mut settings = Self {
            servers: servers::list(&values, defaults)?,
            target: SessionAttrs::new(&values)?,
            connect_timeout: values.positive("connect_timeout")?.map(Duration::from_secs),
            socket: SocketSettings::new(&values)?,
            tls: TlsSettings::new(&values, &home, &mut warnings)?,
            binding: BindingPolicy::new(&values)?,
            allowed_methods: AuthMethod::allowed(&values)?,
            dbname: dbname.unwrap_or(&user).to_owned(),
            user,
            password: values.get("password").and_then(Password::new),
            session: session_parameters(&values),
            warnings,
            passfile: None,
        };
        let is_unnamed = |server: &ServerEntry| server.host.is_empty();
        if settings.tls.mode == SslMode::VerifyFull && settings.servers.iter().any(is_unnamed) {
            let conflict =
                "sslmode=verify-full has no name to verify\nhint: Give host as well as hostaddr.";
            return Err(SettingsProblem::Conflict(conflict).into());
        }
        if settings.password.is_none() {
            let path = values.get("passfile").map_or(home.join(".pgpass"), PathBuf::from);
            settings.passfile = Some((path, defaults.clone()));
            passfile::apply(&mut settings);
        }
        Ok(settings)
    }

    /// Uses `password` for every server, whatever the other sources said.
    pub fn set_password(&mut self, password: String) {
        self.password = Password::new(password);
    }

    /// Makes it a connection for physical replication, which a slow disk of ours cannot time out.
    pub fn set_replication(&mut self) {
        self.session.extend([("replication", "true".into()), ("wal_sender_timeout", "0".into())]);
    }

    /// The database user.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// Files that were ignored, and why.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// `None` takes it out of the start-up packet.
    pub(super) fn set_parameter(&mut self, name: &'static str, value: Option<&str>) {
        self.session.retain(|(other, _)| *other != name);
        self.session.extend(value.map(|value| (name, value.to_owned())));
    }

    pub(super) fn is_replication(&self) -> bool {
        self.session.iter().any(|(name, _)| *name == "replication")
    }

    pub(super) fn set_database(&mut self, name: &str) {
        self.dbname = name.to_owned();
        passfile::apply(self);
    }

    pub(super) fn set_server(&mut self, defaults: &Defaults) -> Result<(), SettingsError> {
        let password = self.servers[0].password.clone();
        self.servers = servers::list(&KeywordValues::default(), defaults)?;
        self.servers[0].password = password;
        self.dbname = defaults.dbname.clone().unwrap_or(std::mem::take(&mut self.dbname));
        passfile::apply(self);
        Ok(())
    }

    pub(super) fn password_for<'a>(&'a self, server: &'a ServerEntry) -> Option<&'a [u8]> {
        let password = self.password.as_ref().or(server.password.as_ref())?;
        Some(&password.0)
    }

    pub(super) fn startup_parameters(&self) -> Vec<(&str, &str)> {
        let mut parameters = vec![("user", &*self.user), ("database", &*self.dbname)];
        parameters.extend(self.session.iter().map(|(name, value)| (*name, &**value)));
        parameters
    }
}

fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    if File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut contents)? as u64
        > FILE_BYTES_MAX
    {
        return Err(io::Error::other(format!("it has more than {FILE_BYTES_MAX} bytes")));
    }
    Ok(contents)
}

fn session_parameters(values: &KeywordValues) -> Vec<(&'static str, String)> {
    let name = values.get("application_name");
    let name = name.or(values.get("fallback_application_name"));
    let mut parameters = vec![
        ("application_name", name.unwrap_or("pbackup").to_owned()),
        // PGCLIENTENCODING describes a terminal. What we send and expect is UTF-8.
        ("client_encoding", "UTF8".to_owned()),
    ];
    parameters.extend(values.get("options").map(|text| ("options", text.to_owned())));
    parameters
}

impl fmt::Display for Settings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let servers: Vec<_> = self.servers.iter().map(ServerEntry::to_string).collect();
        formatter.write_str(&servers.join(", "))
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<hidden>")
    }
}

/// Shows no values: until they are parsed, any of them may hold a password.
impl fmt::Debug for Options {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Options").finish_non_exhaustive()
    }
}
