//! Paths in stored JSON: a string, or `{"hex": …}` for one that is not UTF-8.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The longest path or link target that a backup may hold, as for Linux itself.
pub const BYTES_MAX: usize = 4096;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    Text(String),
    Bytes { hex: String },
}

pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    match path.to_str() {
        Some(text) => serializer.serialize_str(text),
        None => Stored::Bytes { hex: hex::encode(bytes(path)) }.serialize(serializer),
    }
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
    use serde::de::Error;
    let bytes = match Stored::deserialize(deserializer)? {
        Stored::Text(text) => text.into_bytes(),
        Stored::Bytes { hex } => hex::decode(hex).map_err(D::Error::custom)?,
    };
    if bytes.len() > BYTES_MAX || bytes.contains(&0) {
        return Err(D::Error::custom(format!("a path holds NUL or more than {BYTES_MAX} bytes")));
    }
    Ok(OsString::from_vec(bytes).into())
}

pub fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

/// Whether `path` is plain names joined by single slashes, and so stays below where it is joined.
pub fn is_inside(path: &Path) -> bool {
    bytes(path).split(|&byte| byte == b'/').all(|name| !matches!(name, b"" | b"." | b".."))
}
