//! The names of the files that hold tables and indexes.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::decode::{name_number, split_once};
use crate::tablespace::is_version_directory;
use crate::{BlockNumber, Oid};

const DEFAULT_TABLESPACE: Oid = Oid(1663);
const GLOBAL_TABLESPACE: Oid = Oid(1664);

/// One of the parallel files of a relation, with PostgreSQL's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Fork {
    /// The data.
    Main = 0,
    /// The free space map, `_fsm`, whose changes are not in the WAL.
    FreeSpaceMap = 1,
    /// The visibility map, `_vm`.
    VisibilityMap = 2,
    /// `_init`: what an unlogged relation is reset to after a crash.
    Init = 3,
}

impl Fork {
    pub(crate) fn from_number(number: u32) -> Option<Self> {
        let forks = [
            Self::Main,
            Self::FreeSpaceMap,
            Self::VisibilityMap,
            Self::Init,
        ];
        forks.into_iter().find(|&fork| fork as u32 == number)
    }
}

/// A fork of a relation, as the WAL identifies it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RelationFork {
    /// The tablespace.
    pub tablespace: Oid,
    /// The database; zero for shared catalogs.
    pub database: Oid,
    /// The relfilenumber.
    pub number: Oid,
    /// The fork.
    pub fork: Fork,
}

/// One segment of a relation fork.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RelationFile {
    /// The fork that it is part of.
    pub relation: RelationFork,
    /// Its position in the fork, from zero.
    pub segment: u32,
}

impl RelationFile {
    /// Recognises a permanent or unlogged relation's file by its path in the data directory.
    pub fn parse(path: &Path) -> Option<Self> {
        let (number, fork, segment) = parse_name(path.file_name()?.as_bytes())?;
        let (tablespace, database) = parse_directory(path.parent()?)?;
        Some(Self {
            relation: RelationFork {
                tablespace,
                database,
                number,
                fork,
            },
            segment,
        })
    }

    /// The position in the fork of this file's first block, unless that overflows.
    pub fn first_block(&self, segment_blocks: u32) -> Option<BlockNumber> {
        self.segment.checked_mul(segment_blocks).map(BlockNumber)
    }
}

/// Returns the tablespace and database whose relations lie directly in `directory`.
pub(crate) fn parse_directory(directory: &Path) -> Option<(Oid, Oid)> {
    let oid = |name| name_number(name).map(Oid);
    let mut names = directory.iter().map(OsStrExt::as_bytes);
    let found = match names.next()? {
        b"global" => (GLOBAL_TABLESPACE, Oid(0)),
        b"base" => (DEFAULT_TABLESPACE, oid(names.next()?)?),
        b"pg_tblspc" => {
            let tablespace = oid(names.next()?)?;
            names.next().filter(|name| is_version_directory(name))?;
            (tablespace, oid(names.next()?)?)
        }
        _ => return None,
    };
    names.next().is_none().then_some(found)
}

/// Reads `<number>[_<fork>][.<segment>]`.
pub(crate) fn parse_name(name: &[u8]) -> Option<(Oid, Fork, u32)> {
    let (stem, segment) = match split_once(name, b'.') {
        Some((stem, segment)) => (stem, name_number(segment)?),
        None => (name, 0),
    };
    let (number, fork) = match split_once(stem, b'_') {
        None => (stem, Fork::Main),
        Some((number, b"fsm")) => (number, Fork::FreeSpaceMap),
        Some((number, b"vm")) => (number, Fork::VisibilityMap),
        Some((number, b"init")) => (number, Fork::Init),
        Some(_) => return None,
    };
    Some((Oid(name_number(number)?), fork, segment))
}
