//! The settings that a restored server keeps after its recovery.

use std::ffi::OsStr;
use std::net::UdpSocket;
use std::path::{Path, PathBuf};

use blockio::if_exists;
use postgres::internal::Version;
use postgres::tablespace;
use store::{Cluster, Kind};

use super::inherited::{Inheritance, TLS_FILES};
use super::{Preparation, Role};
use crate::configuration::is_on;
use crate::refusal::Refusal;
use crate::{Result, Warning, WarningCode};

/// The place of `max_prepared_transactions` among `ControlFile::limits`.
const PREPARED: usize = 3;
const DEFAULT_ORIGINS: u32 = 10;

/// Something that the source did, and that its copy does not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TurnedOff {
    /// In a few words.
    pub what: &'static str,
    /// The setting that turns it off.
    pub setting: &'static str,
    /// The statement that turns it on again, with a restart.
    pub undo: String,
}

/// Lines for `postgresql.auto.conf`.
#[derive(Default)]
pub(super) struct RoleSettings {
    pub lines: Vec<(String, Vec<u8>)>,
    pub turned_off: Vec<TurnedOff>,
}

struct Chooser<'a> {
    job: &'a Preparation<'a>,
    inheritance: &'a Inheritance<'a>,
    settings: RoleSettings,
}

impl RoleSettings {
    pub fn plan(
        job: &Preparation<'_>,
        cluster: &Cluster,
        inheritance: &Inheritance<'_>,
        recovers: bool,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let version = Version::nearest(cluster.major);
        let mut chooser = Chooser { job, inheritance, settings: Self::default() };
        if !job.options.archives() {
            chooser.turn_off("archiving", "archive_mode", "off");
        }
        match job.options.role {
            Role::Copy => chooser.isolate(version),
            _ => warnings.extend(chooser.missing_paths()),
        }
        // The source's slot is the source's, if that was a standby too.
        if job.options.role == Role::Standby && inheritance.may_have("primary_slot_name") {
            chooser.settings.set("primary_slot_name", "");
        }
        if recovers {
            chooser.match_wal(cluster)?;
        } else {
            // Its source may have had this on the command line.
            let (name, needed) = cluster.control.limits[PREPARED];
            chooser.raise(name, needed, version.default_limits[PREPARED]);
        }
        let given =
            job.options.settings.iter().filter(|it| !it.name.starts_with("recovery_target"));
        given.for_each(|it| chooser.settings.set(&it.name, &it.value));
        Ok(chooser.settings)
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.lines.retain(|(other, _)| other != name);
        self.lines.push((name.into(), value.as_ref().into()));
    }

    pub fn has(&self, name: &str) -> bool {
        self.lines.iter().any(|(other, _)| other == name)
    }
}

impl Chooser<'_> {
    fn turn_off(&mut self, what: &'static str, setting: &'static str, value: &str) {
        if self.job.options.setting(setting).is_some() {
            return;
        }
        self.settings.set(setting, value);
        let undo = match self.inheritance.source_auto.get(setting).filter(|old| *old != value) {
            Some(old) => {
                format!(
                    "ALTER SYSTEM SET {setting} = '{}'",
                    old.to_string_lossy().replace('\'', "''")
                )
            }
            None => format!("ALTER SYSTEM RESET {setting}"),
        };
        self.settings.turned_off.push(TurnedOff { what, setting, undo });
    }

    /// A copy waits for no other server, takes nothing from one, and uses no path of its source.
    fn isolate(&mut self, version: &Version) {
        let values = &self.inheritance.values;
        // It would move the publisher's slot past rows that the source has not got.
        self.turn_off("subscriptions", "max_logical_replication_workers", "0");
        if self.inheritance.may_have("synchronous_standby_names") {
            self.turn_off("waiting for standbys", "synchronous_standby_names", "");
        }
        if version.has_setting("synchronized_standby_slots")
            && values.get("synchronized_standby_slots").is_some()
        {
            self.turn_off("waiting for slots", "synchronized_standby_slots", "");
        }
        if values.is_on("huge_pages") == Some(true)
            && values.get("huge_pages") != Some("try".as_ref())
        {
            self.turn_off("the need for huge pages", "huge_pages", "try");
        }
        let libraries = values.get("shared_preload_libraries").unwrap_or_default();
        if libraries.to_string_lossy().contains("pg_cron") {
            self.turn_off("the jobs of pg_cron", "cron.launch_active_jobs", "off");
        }
        let is_own = |path: &PathBuf| self.inheritance.source.own(path).is_some();
        let needs_command = self.uses_tls() && values.get("ssl_passphrase_command").is_some();
        if needs_command || !self.tls_files().iter().all(is_own) {
            self.turn_off("TLS, whose files are the source's", "ssl", "off");
        }
        let can_be_made = |path: &Path| {
            self.inheritance
                .source
                .inside(path)
                .is_some_and(|place| place == "" || path.parent().is_some_and(|it| self.exists(it)))
        };
        let (has_no_log, address) = (
            self.log_directory().is_some_and(|path| !can_be_made(&path)),
            self.foreign_addresses(),
        );
        if address.is_some() {
            self.turn_off("the source's network address", "listen_addresses", "localhost");
        }
        if has_no_log {
            self.turn_off("the source's log directory", "log_directory", "log");
        }
        if self.socket_directories().iter().any(|path| !self.exists(path)) {
            self.turn_off("a socket directory that is missing", "unix_socket_directories", "/tmp");
        }
    }

    /// A replacement or a standby keeps the source's paths, which this host should have.
    fn missing_paths(&self) -> Option<Warning> {
        // The server makes the last folder of the one, and its service those of the other.
        let log = self.log_directory().and_then(|path| path.parent().map(Path::to_owned));
        let sockets = self.socket_directories().into_iter();
        let sockets =
            sockets.filter(|path| !path.starts_with("/run") && !path.starts_with("/var/run"));
        let paths = self.tls_files().into_iter().chain(log).chain(sockets);
        let missing: Vec<_> = paths.filter(|path| !self.exists(path)).collect();
        let missing = missing.iter().map(|it| self.inheritance.source.inside(it).unwrap_or(it));
        let missing: Vec<_> =
            missing.map(Path::as_os_str).chain(self.foreign_addresses()).collect();
        let text = message!(
            "the server's settings name {missing:?}, which neither the backup nor this host has\nhint: Put that in place before you start the server."
        );
        (!missing.is_empty()).then(|| Warning::new(WarningCode::PathMissing, text))
    }

    /// `listen_addresses`, if none of them is this host's. With one, the server starts.
    fn foreign_addresses(&self) -> Option<&OsStr> {
        let is_foreign = |address: &str| match address.trim().trim_matches('"') {
            "" | "*" | "localhost" => false,
            address => UdpSocket::bind((address, 0)).is_err(),
        };
        let list = self.inherited("listen_addresses");
        list.filter(|list| list.to_string_lossy().split(',').all(is_foreign))
    }

    /// One that may not be looked at is taken to be there.
    fn exists(&self, path: &Path) -> bool {
        let Inheritance { source, links, .. } = self.inheritance;
        match source.inside(path) {
            Some(place) => {
                place == "" || source.own(path).is_some() || links.follow(place).is_some()
            }
            None => !matches!(if_exists(self.job.task.disk.metadata(path)), Ok(None)),
        }
    }

    /// Gives nothing where the user has set it.
    fn inherited(&self, name: &str) -> Option<&OsStr> {
        self.inheritance.present.get(name).filter(|_| self.job.options.setting(name).is_none())
    }

    fn uses_tls(&self) -> bool {
        self.inherited("ssl").is_some() && self.inheritance.present.is_on("ssl") == Some(true)
    }

    fn tls_files(&self) -> Vec<PathBuf> {
        let usual = ["server.crt", "server.key"].map(|name| Some(OsStr::new(name)));
        let names = TLS_FILES.iter().zip(usual.into_iter().chain(std::iter::repeat(None)));
        let used =
            names.filter(|(name, _)| self.uses_tls() && self.job.options.setting(name).is_none());
        let paths = used.filter_map(|(name, usual)| self.inherited(name).or(usual));
        paths.map(|path| self.inheritance.source.path(path)).collect()
    }

    fn log_directory(&self) -> Option<PathBuf> {
        let collects = self.inheritance.present.is_on("logging_collector") == Some(true);
        self.inherited("log_directory")
            .filter(|_| collects)
            .map(|it| self.inheritance.source.path(it))
    }

    fn socket_directories(&self) -> Vec<PathBuf> {
        let list = self.inherited("unix_socket_directories").unwrap_or_default().to_string_lossy();
        let parts = list.split(',').map(|part| part.trim().trim_matches('"'));
        let paths = parts.filter(|part| !part.is_empty() && !part.starts_with('@'));
        paths.map(|path| self.inheritance.source.path(path)).collect()
    }

    fn raise(&mut self, name: &str, needed: u32, default: u32) {
        let Inheritance { values, present, is_uncertain, .. } = self.inheritance;
        let [saved, present] = [values, present].map(|it| it.number(name).unwrap_or(default));
        // Debian starts another cluster with that cluster's own file.
        let may_be_default = *is_uncertain && !self.job.is_in_place;
        if saved.min(present) < needed || may_be_default && default < needed {
            self.settings.set(name, needed.max(present).to_string());
        }
    }

    /// Recovery stops at WAL from a server that had higher limits, or tablespaces of another kind.
    fn match_wal(&mut self, cluster: &Cluster) -> Result<()> {
        let (plan, options) = (self.job.replay.map(|replay| &replay.plan), self.job.options);
        let version = Version::nearest(cluster.major);
        for (at, (name, of_backup)) in cluster.control.limits.into_iter().enumerate() {
            let needed = of_backup.max(plan.map_or(0, |plan| plan.limits[at]));
            let given = options.setting(name).and_then(|value| value.parse::<u32>().ok());
            let is_checked = options.setting("hot_standby").is_none_or(|it| is_on(it.as_bytes()));
            if given.is_some_and(|given| given < needed) && is_checked {
                return Err(Refusal::LimitTooLow { name, needed }.into());
            }
            self.raise(name, needed, version.default_limits[at]);
        }
        // A change that waits for a restart.
        if self.inherited("wal_level").is_some_and(|it| it.eq_ignore_ascii_case("minimal")) {
            self.settings.set("wal_level", "replica");
        }
        // No record announces this limit. Those in the backup fit the old one.
        let name = version.origins_setting;
        let limit = self.inheritance.present.number(name).unwrap_or(DEFAULT_ORIGINS);
        if let Some(last) = plan.map(|it| u32::from(it.last_origin)).filter(|last| *last > limit) {
            self.settings.set(name, (limit + last).to_string());
        }
        let is_in_place = |item: &store::Item| {
            item.entry.kind == Kind::Directory
                && tablespace::split_path(&item.entry.path).is_some_and(|(_, rest)| rest == "")
        };
        if self.job.backup.items().iter().any(is_in_place)
            || plan.is_some_and(|plan| plan.tablespaces.contains(&PathBuf::new()))
        {
            self.settings.set("allow_in_place_tablespaces", "on");
        }
        Ok(())
    }
}
