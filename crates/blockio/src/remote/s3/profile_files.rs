//! AWS's `config` and `credentials` files, in all the spellings that AWS's own command takes.

use std::io::ErrorKind;
use std::path::PathBuf;

use reqsign_core::{Error, FileRead};

use crate::remote::settings::Variables;

/// Reads files for the signing library, whose parser is stricter.
#[derive(Clone, Debug)]
pub struct ProfileFiles([PathBuf; 2]);

impl ProfileFiles {
    pub fn new(variables: &Variables) -> Self {
        let home = std::env::home_dir().unwrap_or_default();
        let usual = [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")];
        Self(usual.map(|(variable, name)| {
            let path = variables.first(&[variable]).unwrap_or(format!("~/.aws/{name}"));
            path.strip_prefix("~/").map_or(PathBuf::from(&path), |rest| home.join(rest))
        }))
    }

    pub fn hint(&self) -> String {
        format!("Check {:?} and {:?}.", self.0[0], self.0[1])
    }

    /// A line of detail for each that cannot be read. The library takes those for empty.
    pub fn troubles(&self) -> String {
        let trouble = |path: &PathBuf| {
            let error =
                std::fs::File::open(path).err().filter(|it| it.kind() != ErrorKind::NotFound)?;
            Some(format!("\ndetail: Could not read {path:?}: {error}."))
        };
        self.0.iter().filter_map(trouble).collect()
    }
}

impl FileRead for ProfileFiles {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        let unreadable = |error| Error::config_invalid(format!("could not read {path:?}: {error}"));
        let bytes = std::fs::read(path).map_err(unreadable)?;
        let is_profiles = self.0.iter().any(|it| it.as_os_str() == path);
        Ok(if is_profiles { respell(&String::from_utf8_lossy(&bytes)).into() } else { bytes })
    }
}

/// A key may be indented and may end in a colon, and a profile's name may be quoted.
fn respell(text: &str) -> String {
    let mut key_indent = None;
    let lines = text.trim_start_matches('\u{feff}').lines().map(|line| {
        let bare = line.trim_start();
        let indent = line.len() - bare.len();
        if bare.starts_with('[') {
            key_indent = None;
            return bare.replace(['"', '\''], "");
        }
        // What is indented further belongs to the key before it.
        if bare.is_empty()
            || bare.starts_with(['#', ';'])
            || key_indent.is_some_and(|it| indent > it)
        {
            return line.into();
        }
        key_indent = Some(indent);
        bare.split_once(['=', ':']).map_or(bare.into(), |(key, value)| format!("{key}={value}"))
    });
    lines.map(|line| line + "\n").collect()
}
