//! What a command is told about the stores that it uses.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::address::{RemoteAddress, Scheme};

/// Settings for all that lies at or below one address. None of them is a secret.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LocationSettings {
    /// The address.
    pub location: PathBuf,
    /// How long an outage is waited out; by default five minutes.
    pub patience: Option<Duration>,
    /// S3 and Azure: the URL of the service.
    pub endpoint: Option<String>,
    /// S3 and Azure: the storage class, or the access tier.
    pub storage_class: Option<String>,
    /// S3: a profile of AWS's configuration, which then wins over the environment.
    pub profile: Option<String>,
    /// S3: the bucket's region.
    pub region: Option<String>,
    /// S3: how long Object Lock keeps each object that is written.
    pub lock_for: Option<Duration>,
    /// S3: the kind of that lock; by default [`LockMode::Compliance`].
    pub lock_mode: Option<LockMode>,
    /// Azure: a file that holds a connection string.
    pub connection_file: Option<PathBuf>,
    /// SFTP: a file to use in place of `~/.ssh/config`.
    pub ssh_config: Option<PathBuf>,
    /// SFTP: `false` accepts a server that cannot sync files.
    pub fsync: Option<bool>,
}

/// Who can lift an Object Lock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LockMode {
    /// Nobody.
    #[default]
    Compliance,
    /// A user with the right to bypass it.
    Governance,
}

/// What applies to all stores of a command.
#[derive(Clone, Default)]
pub struct RemoteOptions {
    /// A later or longer location wins, setting by setting.
    pub locations: Vec<LocationSettings>,
    /// Present for a command that a server runs for each file. It waits out an outage only for
    /// this long.
    pub brief_patience: Option<Duration>,
    /// Whether a question may get the answer that the store gave a moment ago. That suits one
    /// command, which locks what others must not change.
    pub reuses_answers: bool,
    /// Hears that an outage is being waited out. It must not block.
    pub on_outage: Option<Arc<dyn Fn(String) + Send + Sync>>,
}

impl LocationSettings {
    /// None yet, for `location`.
    pub fn new(location: impl Into<PathBuf>) -> Self {
        Self { location: location.into(), ..Self::default() }
    }

    /// Whether they are for the address `path`. Those for SFTP say how to reach a server, and so
    /// hold for all of it, and for any user and port unless they name one.
    #[doc(hidden)]
    pub fn apply_at(&self, path: &Path) -> bool {
        let (Ok(own), Ok(other)) =
            (RemoteAddress::parse(&self.location), RemoteAddress::parse(path))
        else {
            return false;
        };
        if [own.scheme, other.scheme] != [Scheme::Sftp; 2] {
            return other.path().starts_with(own.path());
        }
        let ((user, host, port), theirs) = (own.login(), other.login());
        host == theirs.1 && user.or(theirs.0) == theirs.0 && port.or(theirs.2) == theirs.2
    }

    /// Those of `all` that apply at `address`, under the location that all of them are for.
    pub(super) fn at(address: &RemoteAddress, all: &[Self]) -> Self {
        let mut around = Vec::from_iter(all.iter().filter(|it| it.apply_at(&address.path())));
        around.sort_by_key(|it| it.location.as_os_str().len());
        let root = Self::new(address.with_key("").path());
        around.into_iter().cloned().fold(root, |outer, inner| Self {
            location: if address.scheme == Scheme::Sftp { outer.location } else { inner.location },
            patience: inner.patience.or(outer.patience),
            endpoint: inner.endpoint.or(outer.endpoint),
            storage_class: inner.storage_class.or(outer.storage_class),
            profile: inner.profile.or(outer.profile),
            region: inner.region.or(outer.region),
            lock_for: inner.lock_for.or(outer.lock_for),
            lock_mode: inner.lock_mode.or(outer.lock_mode),
            connection_file: inner.connection_file.or(outer.connection_file),
            ssh_config: inner.ssh_config.or(outer.ssh_config),
            fsync: inner.fsync.or(outer.fsync),
        })
    }
}

/// As `--storage` takes them.
impl fmt::Display for LocationSettings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |time: Duration| match time.subsec_nanos() {
            0 => format!("{}s", time.as_secs()),
            _ => format!("{}ms", time.as_millis()),
        };
        let file = |file: &PathBuf| file.display().to_string();
        let all = [
            ("patience", self.patience.map(time)),
            ("endpoint", self.endpoint.clone()),
            ("storage-class", self.storage_class.clone()),
            ("profile", self.profile.clone()),
            ("region", self.region.clone()),
            ("lock-for", self.lock_for.map(time)),
            ("lock-mode", self.lock_mode.map(|mode| format!("{mode:?}").to_lowercase())),
            ("connection-file", self.connection_file.as_ref().map(file)),
            ("ssh-config", self.ssh_config.as_ref().map(file)),
            ("fsync", self.fsync.map(|is_on| if is_on { "on" } else { "off" }.into())),
        ];
        write!(out, "{}", self.location.display())?;
        all.iter().try_for_each(|(name, value)| {
            value.iter().try_for_each(|it| write!(out, ",{name}={it}"))
        })
    }
}

/// The environment, without the white space that a secret file or Windows leaves around a value.
/// An empty variable counts as unset.
pub struct Variables(pub HashMap<String, String>);

impl Variables {
    pub fn read() -> Self {
        let all = std::env::vars_os().map(|(name, value)| {
            (name.to_string_lossy().into_owned(), value.to_string_lossy().trim().to_owned())
        });
        Self(all.filter(|(_, value)| !value.is_empty()).collect())
    }

    /// The first of `names` that is set.
    pub fn first(&self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|name| self.0.get(*name)).cloned()
    }

    pub fn is_on(&self, name: &str) -> bool {
        let is_yes = |it: String| ["1", "true", "yes", "on"].contains(&&*it.to_ascii_lowercase());
        self.first(&[name]).is_some_and(is_yes)
    }
}
