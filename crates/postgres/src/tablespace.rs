//! Tablespaces: their paths, the `tablespace_map` file, and relocation.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::decode::{as_path, is_digits, name_number, split_once};
use crate::error::{Result, invalid, quoted, require};
use crate::{Major, Oid};

/// Where the map lies in a backup. A server recreates its links from it at startup.
pub const MAP_PATH: &str = "tablespace_map";

const LINK_DIRECTORY: &str = "pg_tblspc";

/// A tablespace outside the data directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tablespace {
    /// The name of its link in `pg_tblspc`.
    pub oid: Oid,
    /// The absolute target of that link.
    pub location: PathBuf,
}

/// Reads a `tablespace_map`, keeping its order.
pub fn parse_map(text: &[u8]) -> Result<Vec<Tablespace>> {
    let mut tablespaces = Vec::new();
    let mut seen = HashSet::new();
    let mut line = Vec::new();
    let mut bytes = text.iter().copied();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => line.push(bytes.next().unwrap_or(byte)),
            b'\n' | b'\r' if line.is_empty() => {}
            b'\n' | b'\r' => {
                let tablespace = parse_map_line(&line)?;
                require!(
                    seen.insert(tablespace.oid),
                    "tablespace {} is listed twice",
                    tablespace.oid
                );
                tablespaces.push(tablespace);
                line.clear();
            }
            _ => line.push(byte),
        }
    }
    require!(line.is_empty(), "line {} does not end in a newline", quoted(&line));
    Ok(tablespaces)
}

fn parse_map_line(line: &[u8]) -> Result<Tablespace> {
    split_once(line, b' ')
        .filter(|(_, location)| location.starts_with(b"/") && !location.contains(&0))
        .and_then(|(oid, location)| {
            Some(Tablespace { oid: Oid(name_number(oid)?), location: as_path(location).into() })
        })
        .ok_or_else(|| invalid!("line {} is not an OID and an absolute path", quoted(line)))
}

/// Writes a `tablespace_map`.
pub fn render_map(tablespaces: &[Tablespace]) -> Vec<u8> {
    let mut text = Vec::new();
    for Tablespace { oid, location } in tablespaces {
        text.extend_from_slice(format!("{oid} ").as_bytes());
        for &byte in location.as_os_str().as_bytes() {
            if matches!(byte, b'\\' | b'\n' | b'\r') {
                text.push(b'\\');
            }
            text.push(byte);
        }
        text.push(b'\n');
    }
    text
}

/// The directory inside a tablespace that belongs to this version of PostgreSQL.
pub fn version_directory(major: Major, catalog_version: u32) -> String {
    format!("PG_{major}_{catalog_version}")
}

/// Whether `name` is one that [`version_directory`] gives.
pub fn is_version_directory(name: &[u8]) -> bool {
    name.strip_prefix(b"PG_")
        .and_then(|numbers| split_once(numbers, b'_'))
        .is_some_and(|(major, catalog_version)| is_digits(major) && is_digits(catalog_version))
}

/// The tablespace's link, relative to the data directory.
pub fn link_path(oid: Oid) -> PathBuf {
    Path::new(LINK_DIRECTORY).join(oid.to_string())
}

/// Splits `pg_tblspc/<oid>/<rest>`. The rest is empty for the link itself.
pub fn split_path(path: &Path) -> Option<(Oid, &Path)> {
    let mut names = path.strip_prefix(LINK_DIRECTORY).ok()?.iter();
    let oid = name_number(names.next()?.as_bytes())?;
    Some((Oid(oid), names.as_path()))
}

/// A request to put a tablespace somewhere else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// Where the backup has it.
    pub old: PathBuf,
    /// Where it is to go.
    pub new: PathBuf,
}

impl Mapping {
    /// Reads `OLD=NEW` as PostgreSQL's `-T` options do: `\=` is a literal `=`,
    /// and both sides must be absolute and are passed through [`normalize`].
    pub fn parse(argument: &OsStr) -> Result<Self> {
        let argument = argument.as_bytes();
        let (mut old, mut side) = (None, Vec::new());
        let mut bytes = argument.iter().copied().peekable();
        while let Some(byte) = bytes.next() {
            match byte {
                b'\\' => side.push(bytes.next_if_eq(&b'=').unwrap_or(byte)),
                b'=' => require!(
                    old.replace(std::mem::take(&mut side)).is_none(),
                    "tablespace mapping {} has more than one \"=\"\
                     \nhint: Write \\= for an \"=\" that is part of a path.",
                    quoted(argument)
                ),
                _ => side.push(byte),
            }
        }
        let old = old.filter(|old| !old.is_empty() && !side.is_empty()).ok_or_else(|| {
            invalid!("tablespace mapping {} is not of the form OLDDIR=NEWDIR", quoted(argument))
        })?;
        for path in [&old, &side] {
            require!(
                path.starts_with(b"/"),
                "directory {} in a tablespace mapping is not an absolute path",
                quoted(path)
            );
        }
        Ok(Self { old: normalize(as_path(&old)), new: normalize(as_path(&side)) })
    }
}

/// Resolves `.`, `..` and spare slashes in an absolute path, as text alone.
///
/// A link's target needs this before it is compared with [`Mapping::old`].
pub fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir && path.is_absolute() {
            normal.pop();
        } else {
            normal.push(component);
        }
    }
    normal
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{assert_refused, damaged};

    const MAP: &[u8] = b"16384 /srv/a b\n7 /x\\\\y\\\nz\\\r\xff\n";

    #[test]
    fn a_map_escapes_backslashes_and_line_breaks() {
        let tablespaces = [(16384, &b"/srv/a b"[..]), (7, b"/x\\y\nz\r\xff")]
            .map(|(oid, path)| Tablespace { oid: Oid(oid), location: as_path(path).into() });
        assert_eq!(parse_map(MAP).unwrap(), tablespaces);
        assert_eq!(render_map(&tablespaces), MAP);
        assert_eq!(parse_map(b"16384 /srv/a b\r\n").unwrap(), tablespaces[..1]);
    }

    #[test]
    fn a_bad_map_is_refused() {
        assert_refused(parse_map(b"1 /a"), "does not end in a newline");
        assert_refused(parse_map(b"1 /a\n\\"), "does not end in a newline");
        assert_refused(parse_map(b"1 /a\n1 /b\n"), "listed twice");
        for line in ["1 a\n", "../1 /a\n", "1\n", "1 /a\0\n"] {
            assert_refused(parse_map(line.as_bytes()), "not an OID and an absolute path");
        }
    }

    #[test]
    fn paths_split_after_the_link() {
        let (link, rest) = (link_path(Oid(9)), version_directory(Major(17), 202_406_281));
        assert_eq!(split_path(&link), Some((Oid(9), Path::new(""))));
        assert_eq!(split_path(&link.join(rest)), Some((Oid(9), Path::new("PG_17_202406281"))));
        for other in ["pg_tblspc", "pg_tblspc/09", "pg_tblspc/x/1", "base/9"] {
            assert_eq!(split_path(Path::new(other)), None, "{other}");
        }
    }

    #[test]
    fn a_mapping_is_unescaped_and_normalised() {
        let parse = |text| Mapping::parse(OsStr::new(text));
        let Mapping { old, new } = parse(r"/a\=b//./c/=/../x/../y\z").unwrap();
        assert_eq!([old.as_os_str(), new.as_os_str()], ["/a=b/c", r"/y\z"]);
        assert_refused(parse("/a=/b=/c"), "more than one");
        assert_refused(parse("/a=b"), "\"b\" in a tablespace mapping is not an absolute path");
        for text in ["/a", "/a=", "=/b", r"/a\=/b"] {
            assert_refused(parse(text), "OLDDIR=NEWDIR");
        }
    }

    proptest! {
        #[test]
        fn an_accepted_map_round_trips(text in damaged(MAP)) {
            if let Ok(tablespaces) = parse_map(&text) {
                prop_assert_eq!(parse_map(&render_map(&tablespaces)), Ok(tablespaces));
            }
        }

        #[test]
        fn an_accepted_mapping_is_absolute(text in damaged(r"/a/../b\==/..")) {
            if let Ok(mapping) = Mapping::parse(OsStr::from_bytes(&text)) {
                prop_assert!(mapping.old.is_absolute() && mapping.new.is_absolute());
            }
        }
    }
}
