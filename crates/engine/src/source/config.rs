//! Saving the configuration that lies outside the data directory, as it does on Debian.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use blockio::if_exists;
use postgres::config::{self, Include};
use postgres::internal::{Version, listed_files};
use postgres::{Major, postmaster, tablespace};
use store::{Area, Place, SAVED_CONFIG};

use super::SourceReader;
use crate::configuration::{FILE_BYTES_MAX, is_read_from_directory};
use crate::pipeline::Feeder;
use crate::{Result, WarningCode};

const FILES_MAX: usize = 1000;
/// Each setting with its usual file.
const ACCESS_FILES: [(&str, &str); 3] =
    [("hba_file", "pg_hba.conf"), ("ident_file", "pg_ident.conf"), ("hosts_file", "pg_hosts.conf")];

/// `named` are the main file and those for access, user names and host names, as the server reported them, if it did.
pub fn save<'a>(
    reader: &SourceReader<'a>,
    major: Major,
    named: &[PathBuf],
    feeder: &mut Feeder<'_, '_, 'a>,
) -> Result<()> {
    let (disk, task) = (&reader.task.disk, reader.task);
    let mut waiting =
        if named.is_empty() { guess(reader, Version::nearest(major))? } else { named.to_vec() };
    let (mut seen, mut saved) = (BTreeSet::new(), Vec::new());
    let mut access_files: Vec<_> =
        waiting.iter().skip(1).map(|it| tablespace::normalize(it)).collect();
    if let [main, hba, ident, hosts @ ..] = &waiting[..] {
        let recorded = &mut *reader.provenance.lock();
        [recorded.config_file, recorded.hba_file, recorded.ident_file] =
            [main, hba, ident].map(|path| Some(Place(tablespace::normalize(path))));
        recorded.hosts_file = hosts.first().map(|path| Place(tablespace::normalize(path)));
    }
    // A server does without the file for host names.
    if waiting.get(3).is_some_and(|hosts| disk.metadata(hosts).is_err_and(|it| it.is_not_found())) {
        waiting.pop();
    }
    while let Some(path) = waiting.pop().map(|path| tablespace::normalize(&path)) {
        if seen.len() == FILES_MAX || !seen.insert(path.clone()) {
            continue;
        }
        // A link in the data directory is left out, so what it leads to is saved here.
        let is_inside = disk.canonicalize(&path).is_ok_and(|real| real.starts_with(reader.root));
        let text = match disk.read(&path, FILE_BYTES_MAX) {
            Ok(text) => text,
            Err(_) if is_inside => continue,
            Err(error) => {
                task.warn(
                    WarningCode::ConfigurationMissing,
                    message!("a configuration file is not in the backup: {error}"),
                );
                continue;
            }
        };
        let beside = path.parent().unwrap_or(&path);
        let known = waiting.len();
        for include in config::includes(&text) {
            waiting.extend(match include {
                Include::File(name) => vec![beside.join(name)],
                Include::IfExists(name) => Vec::from_iter(
                    Some(beside.join(name)).filter(|path| disk.metadata(path).is_ok()),
                ),
                Include::Directory(name) => included_files(reader, &beside.join(name)),
            });
        }
        if access_files.contains(&path) {
            waiting.extend(listed_files(&text).map(|name| beside.join(name)));
            access_files.extend(waiting[known..].iter().map(|it| tablespace::normalize(it)));
        }
        if !is_inside {
            task.step(format!("saving {path:?}"));
            let stored = Path::new(SAVED_CONFIG).join(path.strip_prefix("/").unwrap_or(&path));
            feeder.feed(reader.job(Area::Meta, stored, text))?;
            saved.extend(disk.canonicalize(&path));
        }
    }
    warn_of_links(reader, &saved);
    Ok(())
}

/// Those to the WAL and to the `saved` files lose nothing.
fn warn_of_links(reader: &SourceReader<'_>, saved: &[PathBuf]) {
    let (disk, task) = (&reader.task.disk, reader.task);
    for link in
        reader.provenance.lock().links.iter().filter(|link| link.path != Path::new("pg_wal"))
    {
        let real = disk.canonicalize(&link.target);
        if !real.is_ok_and(|real| saved.iter().any(|path| path.starts_with(&real))) {
            let text =
                message!("{:?} is left out: it is a symbolic link", reader.root.join(&link.path));
            task.warn(WarningCode::FileLeftOut, text);
        }
    }
}

/// Finds the files as the server would, from the command line that it was last started with.
fn guess(reader: &SourceReader<'_>, version: &Version) -> Result<Vec<PathBuf>> {
    let disk = &reader.task.disk;
    let options =
        if_exists(disk.read(&reader.root.join(postmaster::OPTIONS_PATH), FILE_BYTES_MAX))?;
    let given = options.and_then(|options| postmaster::config_file(&options));
    let main =
        given.filter(|path| path.is_absolute()).unwrap_or(reader.root.join("postgresql.conf"));
    let text = disk.read(&main, FILE_BYTES_MAX).unwrap_or_default();
    let others = ACCESS_FILES.into_iter().filter(|(name, _)| version.has_setting(name)).map(
        |(name, usual)| {
            let set = config::setting(&text, name).map(PathBuf::from);
            set.filter(|path| path.is_absolute()).unwrap_or(main.with_file_name(usual))
        },
    );
    Ok([main.clone()].into_iter().chain(others).collect())
}

fn included_files(reader: &SourceReader<'_>, directory: &Path) -> Vec<PathBuf> {
    let names = reader.task.disk.list(directory).unwrap_or_else(|error| {
        reader.task.warn(
            WarningCode::ConfigurationMissing,
            message!("a configuration folder is not in the backup: {error}"),
        );
        Vec::new()
    });
    names.iter().filter(|it| is_read_from_directory(it)).map(|it| directory.join(it)).collect()
}
