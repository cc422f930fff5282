//! Finding PostgreSQL. `tests/run` searches the same places in the same order.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use crate::process::{as_server_user, is_slow_run, skip, test_name, try_run};

const MAJORS: RangeInclusive<u32> = 15..=19;

static INSTALLED: LazyLock<Vec<Postgres>> = LazyLock::new(|| {
    let mut by_major = BTreeMap::new();
    for postgres in candidate_bindirs().iter().filter_map(|dir| probe(dir)) {
        by_major.entry(postgres.major).or_insert(postgres);
    }
    by_major.into_values().collect()
});

/// One installation of PostgreSQL.
///
/// A search that finds nothing prints a skip notice, or panics if `CI=true`.
#[derive(Clone, Debug)]
pub struct Postgres {
    major: u32,
    bindir: PathBuf,
}

impl Postgres {
    /// One installation of each supported major version, oldest first. Unless it is a
    /// [slow run](is_slow_run), every second one is left out, but never the newest.
    pub fn all() -> Vec<Self> {
        Self::since(*MAJORS.start())
    }

    /// Like [`Self::all`], from `major` on.
    pub fn since(major: u32) -> Vec<Self> {
        sample(Self::installed_since(major))
    }

    fn installed_since(major: u32) -> Vec<Self> {
        let mut found = INSTALLED.clone();
        found.retain(|postgres| postgres.major >= major);
        if found.is_empty() {
            let reason = format!("needs PostgreSQL {major} or later; tests/run installs it");
            let required = env::var_os("CI").is_some_and(|value| value == "true");
            assert!(!required, "{} {reason}", test_name());
            skip(reason);
        }
        found
    }

    /// Like [`Self::since`], of those with [stock tools](Self::has_stock_tools).
    pub fn with_stock_tools_since(major: u32) -> Vec<Self> {
        sample(Self::installed_since(major).into_iter().filter(Self::has_stock_tools).collect())
    }

    /// The newest installation, of those with [stock tools](Self::has_stock_tools) if there are any.
    pub fn newest() -> Option<Self> {
        Self::newest_since(*MAJORS.start())
    }

    /// Like [`Self::newest`], if that is at least `major`.
    pub fn newest_since(major: u32) -> Option<Self> {
        Self::installed_since(major).into_iter().max_by_key(Self::has_stock_tools)
    }

    /// Whether it has pg_basebackup and the other programs that only work on their own version.
    /// One without them has an older version's psql and pgbench.
    pub fn has_stock_tools(&self) -> bool {
        self.bindir.join("pg_basebackup").exists()
    }

    /// The major version, such as 17.
    pub fn major(&self) -> u32 {
        self.major
    }

    /// The directory of the programs.
    pub fn bindir(&self) -> &Path {
        &self.bindir
    }

    /// One of the programs, run as the servers' user and cut off from the developer's own
    /// settings: no `PG*` variables, no home directory, untranslated messages.
    pub fn command(&self, name: &str) -> Command {
        let mut command = as_server_user(self.bindir.join(name));
        for (variable, _) in env::vars_os() {
            if variable.as_encoded_bytes().starts_with(b"PG") {
                command.env_remove(variable);
            }
        }
        command.env("HOME", "/nonexistent").env("LC_ALL", "C");
        // The servers' user may have no access to the checkout.
        command.current_dir("/");
        command
    }
}

fn sample(all: Vec<Postgres>) -> Vec<Postgres> {
    let count = all.len();
    let is_wanted = |index: usize| is_slow_run() || index.is_multiple_of(2) || index + 1 == count;
    all.into_iter().enumerate().filter_map(|(index, it)| is_wanted(index).then_some(it)).collect()
}

fn candidate_bindirs() -> Vec<PathBuf> {
    if let Some(list) = env::var_os("PBACKUP_TEST_PG_BINDIRS") {
        return env::split_paths(&list).filter(|dir| !dir.as_os_str().is_empty()).collect();
    }
    let prefix = env::var_os("PBACKUP_TEST_PG_PREFIX")
        .filter(|prefix| !prefix.is_empty())
        .unwrap_or_else(|| "/var/tmp/pbackup-postgres".into());
    let mut own_prefix = prefix.clone();
    own_prefix.push(format!("-{}", nix::unistd::geteuid()));

    let mut bindirs = bindirs_under(prefix.as_ref());
    bindirs.extend(bindirs_under(own_prefix.as_ref()));
    if let Ok(bindir) = try_run(Command::new("pg_config").arg("--bindir")) {
        bindirs.push(bindir.trim_end().into());
    }
    bindirs.extend(bindirs_under("/usr/lib/postgresql".as_ref()));
    bindirs
}

fn bindirs_under(prefix: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(prefix).into_iter().flatten().flatten();
    let mut bindirs: Vec<_> = entries.map(|entry| entry.path().join("bin")).collect();
    bindirs.sort();
    bindirs
}

/// Asks as the servers' user, which also rules out installations that it cannot reach.
fn probe(bindir: &Path) -> Option<Postgres> {
    let bindir = std::path::absolute(bindir).ok()?;
    if !bindir.join("initdb").is_file() {
        return None;
    }
    let mut postgres = Postgres { major: 0, bindir };
    let banner = try_run(postgres.command("postgres").arg("--version")).ok()?;
    let mut numbers = banner.split(|c: char| !c.is_ascii_digit());
    postgres.major = numbers.find_map(|digits| digits.parse().ok())?;
    MAJORS.contains(&postgres.major).then_some(postgres)
}
