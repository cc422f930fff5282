//! What a base backup leaves out, by the same rules as the server's.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use crate::Oid;
use crate::decode::{is_digits, split_once};
use crate::relation::{Fork, parse_directory, parse_name};

/// The server empties or rebuilds these at startup.
const EMPTIED: &[&str] = &[
    "pg_dynshmem",
    "pg_notify",
    "pg_replslot",
    "pg_serial",
    "pg_snapshots",
    "pg_stat_tmp",
    "pg_subtrans",
];

/// These describe a running server or an earlier backup, or are half written.
const SKIPPED: &[&str] = &[
    ".DS_Store",
    "backup_label",
    "backup_manifest",
    "current_logfiles.tmp",
    "postgresql.auto.conf.tmp",
    "postmaster.opts",
    "postmaster.pid",
    "tablespace_map",
];

const SKIPPED_PREFIXES: &[&str] = &["pg_internal.init", "pgsql_tmp"];

/// What to do with a directory entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// Back it up.
    Copy,
    /// Leave it out, with anything below it.
    Skip,
    /// Store a real, empty directory, even if the entry is a link.
    EmptyDirectory,
}

/// The rules for the entries of one directory.
#[derive(Clone, Debug)]
pub struct Directory {
    is_top: bool,
    holds_relations: bool,
    /// The relations of which only the init fork is wanted.
    unlogged: HashSet<Oid>,
}

impl Directory {
    /// Takes the directory's path in the data directory (empty for the top) and all its names.
    ///
    /// Recovery resets unlogged relations, so `keep_unlogged` is only of use for
    /// a backup that will start without recovery.
    pub fn new<'a>(
        path: &Path,
        names: impl Iterator<Item = &'a OsStr>,
        keep_unlogged: bool,
    ) -> Self {
        let holds_relations = parse_directory(path).is_some();
        let mut unlogged = HashSet::new();
        if holds_relations && !keep_unlogged {
            unlogged.extend(names.filter_map(|name| match parse_name(name.as_bytes())? {
                (number, Fork::Init, 0) => Some(number),
                _ => None,
            }));
        }
        let is_top = path.components().all(|component| component == Component::CurDir);
        Self { is_top, holds_relations, unlogged }
    }

    /// Decides about one entry.
    pub fn treatment(&self, name: &OsStr) -> Treatment {
        let name = name.as_bytes();
        let is_in = |list: &[&str]| list.iter().any(|listed| listed.as_bytes() == name);
        if is_in(EMPTIED) || (self.is_top && name == b"pg_wal") {
            Treatment::EmptyDirectory
        } else if is_in(SKIPPED)
            || SKIPPED_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
            || (self.holds_relations && (is_temporary(name) || self.is_unlogged_data(name)))
        {
            Treatment::Skip
        } else {
            Treatment::Copy
        }
    }

    fn is_unlogged_data(&self, name: &[u8]) -> bool {
        parse_name(name)
            .is_some_and(|(number, fork, _)| fork != Fork::Init && self.unlogged.contains(&number))
    }
}

/// Matches `t<backend>_<relation file name>`.
fn is_temporary(name: &[u8]) -> bool {
    name.strip_prefix(b"t")
        .and_then(|rest| split_once(rest, b'_'))
        .is_some_and(|(backend, rest)| is_digits(backend) && parse_name(rest).is_some())
}

#[cfg(test)]
mod tests {
    use super::Treatment::{Copy, EmptyDirectory, Skip};
    use super::*;

    fn treatment(directory: &str, name: &str, keep_unlogged: bool) -> Treatment {
        let names = ["7", "7_init", name].map(OsStr::new).into_iter();
        Directory::new(Path::new(directory), names, keep_unlogged).treatment(OsStr::new(name))
    }

    #[test]
    fn names_are_treated_as_the_server_treats_them() {
        for (directory, name, expected) in [
            ("", "pg_wal", EmptyDirectory),
            ("log", "pg_wal", Copy),
            ("log", "pg_notify", EmptyDirectory),
            ("", "backup_label", Skip),
            ("", "backup_label.old", Copy),
            ("base", "pgsql_tmp", Skip),
            ("global", "pg_internal.init.123", Skip),
            ("base/5", "t3_16384_vm.1", Skip),
            ("base/5", "t_16384", Copy),
            ("log", "t3_16384", Copy),
        ] {
            assert_eq!(treatment(directory, name, false), expected, "{directory}/{name}");
        }
    }

    #[test]
    fn unlogged_data_is_skipped_unless_it_is_wanted() {
        for directory in ["base/5", "pg_tblspc/9/PG_18_202506291/5"] {
            for name in ["7", "7.1", "7_vm", "7_fsm"] {
                assert_eq!(treatment(directory, name, false), Skip);
                assert_eq!(treatment(directory, name, true), Copy);
            }
            assert_eq!(treatment(directory, "7_init", false), Copy);
            assert_eq!(treatment(directory, "77", false), Copy);
        }
        assert_eq!(treatment("log", "7", false), Copy);
    }
}
