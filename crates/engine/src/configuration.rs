//! A server's settings, as it would read them from a tree of included files.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use blockio::{Disk, if_exists};
use postgres::config::Include;
use postgres::internal::given_setting;
use postgres::internal::{assignment, include};
use postgres::postmaster;
use postgres::tablespace::normalize;

use crate::Result;
use crate::refusal::Refusal;

pub const MAIN: &str = "postgresql.conf";
pub const AUTO: &str = "postgresql.auto.conf";
pub const FILE_BYTES_MAX: usize = 16 << 20;
/// The server's own limit.
const DEPTH_MAX: usize = 10;
const FILES_MAX: usize = 10_000;

/// Where configuration files are read from, by their absolute paths.
pub trait ConfigFiles {
    /// Gives nothing if it is not there.
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>>;

    /// What lies in a directory, in any order.
    fn list(&self, directory: &Path) -> Result<Option<Vec<PathBuf>>>;
}

impl ConfigFiles for Disk {
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        Ok(if_exists(Disk::read(self, path, FILE_BYTES_MAX))?)
    }

    fn list(&self, directory: &Path) -> Result<Option<Vec<PathBuf>>> {
        let names = if_exists(Disk::list(self, directory))?;
        Ok(names.map(|names| names.iter().map(|name| directory.join(name)).collect()))
    }
}

/// A configuration file with all that it includes.
pub struct ConfigFile {
    pub path: PathBuf,
    pub lines: Vec<ConfigLine>,
}

pub struct ConfigLine {
    /// With its end.
    pub text: Vec<u8>,
    pub included: Option<Included>,
}

/// What a directive brings in.
pub struct Included {
    /// The file or the directory that it names, made absolute.
    pub path: PathBuf,
    pub is_relative: bool,
    pub is_directory: bool,
    /// Whether the server would refuse to start for the lack of it.
    pub is_missing: bool,
    pub files: Vec<ConfigFile>,
}

/// The last value of each setting, by its name in lower case.
#[derive(Default)]
pub struct Values(BTreeMap<String, OsString>);

impl ConfigFile {
    /// Gives nothing if `path` is not there.
    pub fn read(files: &dyn ConfigFiles, path: &Path) -> Result<Option<Self>> {
        Self::read_within(files, path, DEPTH_MAX, &mut { FILES_MAX })
    }

    fn read_within(
        files: &dyn ConfigFiles,
        path: &Path,
        depth: usize,
        count: &mut usize,
    ) -> Result<Option<Self>> {
        let Some(text) = files.read(path)? else { return Ok(None) };
        let endless = || Refusal::EndlessConfiguration(path.into());
        *count = count.checked_sub(1).ok_or_else(endless)?;
        let mut lines = Vec::new();
        for text in text.split_inclusive(|byte| *byte == b'\n') {
            let included = include(text).map(|directive| {
                Included::read(
                    files,
                    path,
                    &directive,
                    depth.checked_sub(1).ok_or_else(endless)?,
                    count,
                )
            });
            let end = if text.ends_with(b"\n") { &b""[..] } else { b"\n" };
            lines.push(ConfigLine { text: [text, end].concat(), included: included.transpose()? });
        }
        Ok(Some(Self { path: path.into(), lines }))
    }

    /// Every line in the order in which the server meets it.
    pub fn each_line(&self, visit: &mut dyn FnMut(&ConfigLine)) {
        for line in &self.lines {
            visit(line);
            line.included.iter().flat_map(|it| &it.files).for_each(|file| file.each_line(visit));
        }
    }
}

impl Included {
    fn read(
        files: &dyn ConfigFiles,
        from: &Path,
        directive: &Include,
        depth: usize,
        count: &mut usize,
    ) -> Result<Self> {
        let (Include::File(named) | Include::IfExists(named) | Include::Directory(named)) =
            directive;
        let path = normalize(&from.with_file_name("").join(named));
        let is_read = |it: &&PathBuf| it.file_name().is_some_and(is_read_from_directory);
        let (paths, is_missing) = match directive {
            Include::Directory(_) => {
                let listed = files.list(&path)?;
                let mut paths: Vec<_> = listed.iter().flatten().filter(is_read).cloned().collect();
                paths.sort();
                (paths, listed.is_none())
            }
            _ => (vec![path.clone()], false),
        };
        let read = paths
            .iter()
            .filter_map(|it| ConfigFile::read_within(files, it, depth, count).transpose());
        let files = read.collect::<Result<Vec<_>>>()?;
        let is_missing = is_missing || files.is_empty() && matches!(directive, Include::File(_));
        let is_directory = matches!(directive, Include::Directory(_));
        Ok(Self { path, is_relative: named.is_relative(), is_directory, is_missing, files })
    }
}

impl ConfigLine {
    /// The name in lower case, and the value.
    pub fn setting(&self) -> Option<(String, OsString)> {
        let (name, value) = assignment(&self.text).filter(|_| self.included.is_none())?;
        Some((String::from_utf8_lossy(name).to_lowercase(), value))
    }
}

impl Values {
    /// Later files win.
    pub fn of<'f>(files: impl IntoIterator<Item = &'f ConfigFile>) -> Self {
        let mut values = BTreeMap::new();
        files
            .into_iter()
            .for_each(|file| file.each_line(&mut |line| values.extend(line.setting())));
        Self(values)
    }

    /// Gives nothing for one that is unset or empty.
    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(name).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    /// Gives nothing for one that is unset.
    pub fn is_on(&self, name: &str) -> Option<bool> {
        self.get(name).map(|value| is_on(value.as_encoded_bytes()))
    }

    /// For `postgresql.auto.conf`: whether it has what `restore` turns off in every copy.
    pub fn is_of_copy(&self) -> bool {
        self.is_on("archive_mode") == Some(false)
            && self.number("max_logical_replication_workers") == Some(0)
    }

    /// As the server reads it: decimal, octal or hexadecimal.
    pub fn number(&self, name: &str) -> Option<u32> {
        let text = self.get(name)?.to_str()?.trim().to_ascii_lowercase();
        match text.strip_prefix("0x") {
            Some(digits) => u32::from_str_radix(digits, 16).ok(),
            None => u32::from_str_radix(&text, if text.starts_with('0') { 8 } else { 10 }).ok(),
        }
    }
}

/// Whether `restore` has made `root` a copy.
pub fn is_copy(root: &Path, disk: &Disk) -> bool {
    Values::of(&ConfigFile::read(disk, &root.join(AUTO)).ok().flatten()).is_of_copy()
}

/// Whether `include_dir` reads a file of this name.
pub fn is_read_from_directory(name: &OsStr) -> bool {
    name.as_encoded_bytes().ends_with(b".conf") && !name.as_encoded_bytes().starts_with(b".")
}

/// Whether a standby that has reached the end of the archive goes on to stream at once. Settings
/// from outside its data directory are not seen.
pub fn streams_when_caught_up(disk: &Disk, data_directory: &Path) -> bool {
    let files =
        [MAIN, AUTO].map(|name| ConfigFile::read(disk, &data_directory.join(name)).ok().flatten());
    let values = Values::of(files.iter().flatten());
    let is_positive =
        |it: &OsStr| it.as_encoded_bytes().iter().any(|it| (b'1'..=b'9').contains(it));
    values.get("primary_conninfo").is_some()
        && !values.get("recovery_min_apply_delay").is_some_and(is_positive)
}

/// Whether the server of `root`, last started with these `options`, archives. Says yes where the configuration cannot be read.
pub fn archives(root: &Path, options: &[u8], disk: &Disk) -> bool {
    if let Some(mode) = given_setting(options, "archive_mode") {
        return is_on(mode);
    }
    let main = postmaster::config_file(options).filter(|path| path.is_absolute());
    // The directory may have been moved or copied since.
    let main = main.filter(|_| {
        given_setting(options, "config_file").is_some() || disk.metadata(&root.join(MAIN)).is_err()
    });
    let files =
        [main.unwrap_or(root.join(MAIN)), root.join(AUTO)].map(|it| ConfigFile::read(disk, &it));
    let [Ok(main), Ok(auto)] = files else { return true };
    Values::of(main.iter().chain(&auto)).is_on("archive_mode").unwrap_or(main.is_none())
}

/// For a switch, or a choice of which `off` is one. The server takes any start of a word.
pub fn is_on(value: &[u8]) -> bool {
    let value = value.trim_ascii().to_ascii_lowercase();
    !["off", "false", "no", "0"].iter().any(|word| word.as_bytes().starts_with(&value))
}
