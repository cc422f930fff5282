//! JSON files whose last line holds the SHA-256 of all lines before it.

use std::fmt;
use std::marker::PhantomData;
use std::path::Path;

use blockio::Disk;
use compress::Codec;
use compress::internal::FilterName;
use postgres::manifest::Digest;
use serde::de::{DeserializeOwned, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::FORMAT_VERSION;
use crate::{Error, Result, parity};

const BYTES_MAX: usize = 16 << 20;
const MESSAGE_CHARS_MAX: usize = 200;

/// A file that ends in its own checksum.
pub(crate) trait Checksummed: DeserializeOwned {
    const VERSION_MAX: u32 = FORMAT_VERSION;

    /// How its fields disagree, if they do.
    fn contradiction(&self) -> Option<&'static str>;
}

pub(crate) fn with_checksum(value: &impl Serialize) -> Vec<u8> {
    let text = serde_json::to_string_pretty(value).expect("our types always serialize");
    let body = format!("{},\n", text.strip_suffix("\n}").expect("a struct is an object"));
    [body.as_bytes(), last_line(body.as_bytes()).as_bytes()].concat()
}

pub(super) fn last_line(body: &[u8]) -> String {
    format!("  \"checksum\": \"{}\"}}\n", Digest::of(body))
}

pub(crate) fn read_checksummed<T: Checksummed>(disk: &Disk, path: &Path) -> Result<T> {
    parse_checksummed(&disk.read(path, BYTES_MAX)?, path)
}

pub(super) fn parse_checksummed<T: Checksummed>(bytes: &[u8], path: &Path) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        format_version: u32,
        codec: Option<String>,
        filter: Option<String>,
        parity: Option<NamedCode>,
    }
    #[derive(Deserialize)]
    struct NamedCode {
        code: String,
    }
    let (body, last) = bytes.split_at(bytes.len().saturating_sub(last_line(b"").len()));
    if last != last_line(body).as_bytes() {
        return Err(Error::damaged(path, "its checksum does not match"));
    }
    let too_new = |what| Err(Error::TooNew { path: path.to_owned(), what });
    let lacks = |what: &str, name: &str| {
        let name = &name[..name.floor_char_boundary(MESSAGE_CHARS_MAX)];
        too_new(format!("this one lacks the {what} {name:?}"))
    };
    let malformed = |error| Error::damaged(path, describe_json_error(&error));
    match serde_json::from_slice(bytes).map_err(malformed)? {
        Versioned { format_version, .. }
            if !(FORMAT_VERSION..=T::VERSION_MAX).contains(&format_version) =>
        {
            too_new(format!(
                "it has format version {format_version}, and this one reads up to {}",
                T::VERSION_MAX
            ))
        }
        Versioned { codec: Some(name), .. }
            if Codec::ALL.iter().all(|codec| codec.to_string() != name) =>
        {
            lacks("codec", &name)
        }
        Versioned { filter: Some(name), .. } if name.parse::<FilterName>().is_err() => {
            lacks("filter", &name)
        }
        Versioned { parity: Some(NamedCode { code }), .. } if code != parity::CODE => {
            lacks("parity code", &code)
        }
        _ => {
            let value: T = serde_json::from_slice(bytes).map_err(malformed)?;
            value.contradiction().map_or(Ok(value), |what| Err(Error::damaged(path, what)))
        }
    }
}

/// Reads a list, and stops at the first item too many.
pub(crate) fn at_most<'de, const MAX: usize, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> std::result::Result<Vec<T>, D::Error> {
    struct BoundedList<T>(usize, PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for BoundedList<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(
            self,
            mut list: A,
        ) -> std::result::Result<Vec<T>, A::Error> {
            let mut items = Vec::new();
            while let Some(item) = list.next_element()? {
                if items.len() == self.0 {
                    let limit = format!("a list has more than {} items", self.0);
                    return Err(serde::de::Error::custom(limit));
                }
                items.push(item);
            }
            Ok(items)
        }
    }
    deserializer.deserialize_seq(BoundedList(MAX, PhantomData))
}

/// serde repeats an unknown name as it is, at any length and with its control characters.
pub(crate) fn describe_json_error(error: &serde_json::Error) -> String {
    let show = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    error.to_string().chars().take(MESSAGE_CHARS_MAX).map(show).collect()
}
