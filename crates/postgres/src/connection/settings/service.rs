//! Connection service files.

use std::path::{Path, PathBuf};

use super::conninfo::is_space;
use super::keywords::{self, Pairs};
use super::{Environment, SettingsProblem, read_file};

/// libpq has one of these compiled in: Debian's, that of the PGDG RPMs, or most others'.
const SYSTEM_DIRECTORIES: [&str; 3] = ["/etc/postgresql-common", "/etc/sysconfig/pgsql", "/etc"];

/// The settings of the service `name`, from the first file that defines it.
pub(super) fn load(
    name: &str,
    file: Option<&str>,
    environment: Environment<'_>,
    home: &Path,
) -> Result<Pairs, SettingsProblem> {
    let own = match file {
        Some(path) => Some(PathBuf::from(path)),
        None => Some(home.join(".pg_service.conf")).filter(|path| path.exists()),
    };
    let directories = match environment("PGSYSCONFDIR") {
        Some(directory) => vec![PathBuf::from(directory)],
        None => SYSTEM_DIRECTORIES.map(PathBuf::from).into(),
    };
    let system = directories.iter().map(|dir| dir.join("pg_service.conf"));
    for path in own.into_iter().chain(system.filter(|path| path.exists())) {
        let unreadable = |cause| SettingsProblem::ServiceFile { path: path.clone(), cause };
        let contents = read_file(&path).map_err(unreadable)?;
        if let Some(pairs) = parse(&path, &contents, name)? {
            return Ok(pairs);
        }
    }
    Err(SettingsProblem::NoService(name.to_owned()))
}

/// Only the first section called `name` is read, so mistakes elsewhere do no harm.
pub(super) fn parse(
    path: &Path,
    contents: &[u8],
    name: &str,
) -> Result<Option<Pairs>, SettingsProblem> {
    let header = format!("[{name}]");
    let lines = contents.split(|byte| *byte == b'\n').map(trim);
    let mut lines = lines.zip(1..);
    if !lines.any(|(text, _)| text.starts_with(header.as_bytes())) {
        return Ok(None);
    }
    lines
        .take_while(|(text, _)| !text.starts_with(b"["))
        .filter(|(text, _)| !text.is_empty() && !text.starts_with(b"#"))
        .map(|(text, line)| {
            parse_line(text).map_err(|problem| SettingsProblem::ServiceLine {
                path: path.to_owned(),
                line,
                problem,
            })
        })
        .collect::<Result<_, _>>()
        .map(Some)
}

fn trim(line: &[u8]) -> &[u8] {
    let is_text = |byte: &u8| !is_space(char::from(*byte));
    let line = &line[line.iter().position(is_text).unwrap_or(line.len())..];
    &line[..line.iter().rposition(is_text).map_or(0, |last| last + 1)]
}

/// A value runs to the end of its line: quotes and `#` are part of it.
fn parse_line(text: &[u8]) -> Result<(&'static str, String), &'static str> {
    let text = str::from_utf8(text).map_err(|_| "is not UTF-8 text")?;
    if text.starts_with("ldap") {
        return Err("asks for an LDAP lookup, which is not supported\
             \nhint: Write the settings in the file.");
    }
    let (name, value) = text.split_once('=').ok_or("is not keyword=value")?;
    match keywords::find(name) {
        Some("service" | "servicefile") => {
            Err("names another service\ndetail: In this file, services cannot be nested.")
        }
        Some(keyword) => Ok((keyword, value.to_owned())),
        None if name.ends_with(is_space) => {
            Err("has a space before \"=\"\nhint: Remove the space.")
        }
        None => {
            Err("has an unknown keyword\nhint: Check its spelling. Keywords are in lower case.")
        }
    }
}
