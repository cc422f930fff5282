//! The options of `restore`.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use blockio::Durability;
use postgres::tablespace::Mapping;

use super::{CopyMethod, RepositoryOptions};
use crate::history::{Target, TargetTimeline};
use crate::{Error, Result, configuration};

/// What [`restore`](crate::restore) makes, and from what.
#[derive(Clone)]
#[non_exhaustive]
pub struct RestoreOptions {
    /// Any one destination of the backup; in a repository its id, the start of that, or `latest`.
    pub backup: PathBuf,
    /// The data directory to make; new or empty, unless `delta`.
    pub output: PathBuf,
    /// Where the backup and the archived WAL are.
    pub repository: RepositoryOptions,
    /// More places to look for destinations and parents that have moved.
    pub search: Vec<PathBuf>,
    /// What the server is to be.
    pub role: Role,
    /// Whether a replacement or a standby archives as its source did, as by default.
    pub keeps_archiving: bool,
    /// Without one, all the WAL is replayed.
    pub target: Option<Target>,
    /// Whether recovery ends just before a time, a position or a transaction, and not after it.
    pub exclusive: bool,
    /// Without one, a standby pauses at its target and any other is promoted.
    pub action: Option<TargetAction>,
    /// Without one, the branch that was live at the target.
    pub timeline: Option<TargetTimeline>,
    /// For the server, such as `primary_conninfo`. A later one wins, and all win over pbackup's.
    pub settings: Vec<Setting>,
    /// If any are named, the files of all others but `postgres` and the templates are holes.
    pub databases: Vec<String>,
    /// Where tablespaces go. To map a place to itself confirms it for one that replay creates.
    pub mappings: Vec<Mapping>,
    /// The other tablespaces go below this, each under its OID.
    pub tablespace_dir: Option<PathBuf>,
    /// Or they go where they were.
    pub original_tablespaces: bool,
    /// Changes an existing copy in place: writes only what differs, and deletes all else.
    pub delta: bool,
    /// Any but [`CopyMethod::Link`], since the server would write into the backup.
    pub method: CopyMethod,
    /// By default `fsync`.
    pub durability: Durability,
    /// Checks and plans all, but writes nothing.
    pub dry_run: bool,
    /// Where a mount shows the output, and whether the output outlasts that.
    pub(crate) mount: Option<(PathBuf, OutputLifetime)>,
    /// Whether only our own server is going to run on it.
    pub(crate) is_private: bool,
}

/// How long the real directory of a mount is there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OutputLifetime {
    /// It is filled, and survives crashes.
    Lasting,
    /// It lies in scratch space, and goes with the mount.
    Passing,
}

/// What the restored server is to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Role {
    /// Harmless and self-sufficient, beside its source. The default.
    Copy,
    /// The source again, on a new timeline.
    Replacement,
    /// It goes on replaying, and can be promoted.
    Standby,
}

/// What the server does at its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TargetAction {
    /// It waits, and can be read.
    Pause,
    /// It ends recovery.
    Promote,
    /// It stops.
    Shutdown,
}

/// One setting for a restored server. It also parses from `NAME=VALUE`.
#[derive(Clone)]
pub struct Setting {
    /// In lower case.
    pub(crate) name: String,
    pub(crate) value: String,
}

impl RestoreOptions {
    /// For a copy with all the commits that there are.
    pub fn new(backup: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self {
            backup: backup.into(),
            output: output.into(),
            repository: RepositoryOptions::default(),
            search: Vec::new(),
            role: Role::Copy,
            keeps_archiving: true,
            target: None,
            exclusive: false,
            action: None,
            timeline: None,
            settings: Vec::new(),
            databases: Vec::new(),
            mappings: Vec::new(),
            tablespace_dir: None,
            original_tablespaces: false,
            delta: false,
            method: CopyMethod::Copy,
            durability: Durability::Fsync,
            dry_run: false,
            mount: None,
            is_private: false,
        }
    }

    /// Where the server is started.
    pub(crate) fn shown(&self) -> &Path {
        self.mount.as_ref().map_or(&self.output, |(point, _)| point)
    }

    pub(crate) fn lasts(&self) -> bool {
        self.mount.as_ref().is_none_or(|(_, lifetime)| *lifetime == OutputLifetime::Lasting)
    }

    pub(crate) fn setting(&self, name: &str) -> Option<&str> {
        self.settings.iter().rfind(|it| it.name == name).map(|it| &*it.value)
    }

    pub(crate) fn archives(&self) -> bool {
        self.keeps_archiving && self.role != Role::Copy
    }

    pub(crate) fn action(&self) -> TargetAction {
        let is_standby = self.role == Role::Standby;
        self.action.unwrap_or(if is_standby { TargetAction::Pause } else { TargetAction::Promote })
    }

    pub(crate) fn has_own_wal_source(&self) -> bool {
        let streams = self.role == Role::Standby && self.setting("primary_conninfo").is_some();
        streams || self.setting("restore_command").is_some()
    }

    pub(crate) fn is_exclusive(&self) -> bool {
        let inclusive = self.setting("recovery_target_inclusive");
        self.exclusive || inclusive.is_some_and(|value| !configuration::is_on(value.as_bytes()))
    }
}

impl Setting {
    /// The value is taken as it is, and quoted when it is written.
    pub fn new(name: &str, value: impl Into<String>) -> Result<Self> {
        let name = name.trim().to_ascii_lowercase();
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
        };
        if !name.split('.').all(is_word) {
            fail!(Usage, "that is not the name of a setting");
        }
        if name.starts_with("recovery_target") && name != "recovery_target_inclusive" {
            fail!(Usage, "use the --target flags, so that a fitting backup is chosen");
        }
        Ok(Self { name, value: value.into() })
    }
}

impl FromStr for Setting {
    type Err = Error;

    /// The value is quoted as in postgresql.conf, or not at all.
    fn from_str(text: &str) -> Result<Self> {
        let Some((name, value)) = text.split_once('=') else {
            fail!(Usage, "give NAME=VALUE, such as port=5433")
        };
        let mut setting = Self::new(name, value.trim())?;
        if setting.value.starts_with('\'')
            && let Some(unquoted) = postgres::config::setting(text.as_bytes(), &setting.name)
        {
            setting.value = unquoted.to_string_lossy().into_owned();
        }
        Ok(setting)
    }
}

#[doc(hidden)]
pub fn check_restore_point(name: &str) -> Result<String> {
    let is_fit = (1..64).contains(&name.len());
    is_fit.then(|| name.into()).ok_or_else(|| error!(Usage, "a restore point has 1 to 63 bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_may_be_quoted_as_in_the_configuration() {
        for text in ["Search_Path=a, b", "search_path = 'a, b'"] {
            let Setting { name, value } = text.parse().unwrap();
            assert_eq!([name, value], ["search_path", "a, b"]);
        }
        for text in ["port", "a b=1", "=1", "recovery_target_time=now"] {
            assert!(Setting::from_str(text).is_err(), "{text}");
        }
    }
}
