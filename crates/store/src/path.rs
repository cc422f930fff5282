//! Paths in stored JSON: a string, or `{"hex": …}` for one that is not UTF-8.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The longest path or link target that a backup may hold, as for Linux itself.
pub const BYTES_MAX: usize = 4096;

/// A directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place(#[serde(with = "self")] pub PathBuf);

#[derive(Serialize, Deserialize)]
struct HexPath {
    hex: String,
}

/// An untagged enum would first copy whatever stands there, however large.
struct EitherSpelling;

impl<'de> Visitor<'de> for EitherSpelling {
    type Value = Vec<u8>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a path")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<u8>, E> {
        Ok(text.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Vec<u8>, A::Error> {
        hex::decode(HexPath::deserialize(MapAccessDeserializer::new(map))?.hex)
            .map_err(A::Error::custom)
    }
}

pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    match path.to_str() {
        Some(text) => serializer.serialize_str(text),
        None => HexPath { hex: hex::encode(bytes(path)) }.serialize(serializer),
    }
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
    let bytes = deserializer.deserialize_any(EitherSpelling)?;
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
