//! The numbers that PostgreSQL's formats are made of.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::decode::{decimal, split_once};
use crate::error::{FormatError, Result, invalid, quoted};

/// A position in the write-ahead log, written `HI/LO`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

/// A branch of a cluster's history. Every promotion starts a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timeline(pub u32);

/// The number that `initdb` gave a cluster, which all its copies share.
///
/// It is serialised as a string, because many JSON readers round above 2^53.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SystemIdentifier(pub u64);

/// An object identifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Oid(pub u32);

/// The position of a block in a relation fork or in one of its segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockNumber(pub u32);

/// A major version of PostgreSQL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Major(pub u32);

/// Displays newtypes as the number inside.
macro_rules! display_as_number {
    ($($name:ty),+) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(&self.0, formatter)
            }
        }
    )+};
}

/// Implements serde through `Display` and `FromStr`.
macro_rules! serde_as_string {
    ($($name:ty),+) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let text = <String as serde::Deserialize>::deserialize(input)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    )+};
}

pub(crate) use {display_as_number, serde_as_string};

display_as_number!(Timeline, SystemIdentifier, Oid, BlockNumber, Major);
serde_as_string!(Lsn, SystemIdentifier);

impl Lsn {
    pub(crate) fn from_halves(high: u32, low: u32) -> Self {
        Self(u64::from(high) << 32 | u64::from(low))
    }

    pub(crate) fn from_text(text: &[u8]) -> Result<Self> {
        let half = |digits: &[u8]| {
            let is_hex = digits.len() <= 8 && digits.iter().all(u8::is_ascii_hexdigit);
            u32::from_str_radix(str::from_utf8(digits).ok().filter(|_| is_hex)?, 16).ok()
        };
        split_once(text, b'/')
            .and_then(|(high, low)| Some(Self::from_halves(half(high)?, half(low)?)))
            .ok_or_else(|| invalid!("{} is not an LSN such as 0/A000028", quoted(text)))
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{:X}/{:X}", self.0 >> 32, self.0 as u32))
    }
}

impl FromStr for Lsn {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_text(text.as_bytes())
    }
}

impl Timeline {
    pub(crate) fn from_text(text: &[u8]) -> Result<Self> {
        decimal(text)
            .filter(|&number| number != 0)
            .map(Self)
            .ok_or_else(|| invalid!("{} is not a timeline", quoted(text)))
    }
}

impl FromStr for SystemIdentifier {
    type Err = FormatError;

    /// SQL shows the identifier as a `bigint`, which is negative for clusters made from 2038.
    fn from_str(text: &str) -> Result<Self> {
        text.parse()
            .or_else(|_| text.parse().map(i64::cast_unsigned))
            .map(Self)
            .map_err(|_| invalid!("{} is not a system identifier", quoted(text)))
    }
}

impl Major {
    /// Reads a `PG_VERSION` file. An old two-part version such as 9.6 gives its first part.
    pub fn parse(pg_version_file: &[u8]) -> Result<Self> {
        let text = pg_version_file.trim_ascii();
        let number = match split_once(text, b'.') {
            Some((first, second)) => decimal::<u32>(second)
                .and(decimal(first))
                .filter(|&n| n < 10),
            None => decimal(text),
        };
        number
            .map(Self)
            .ok_or_else(|| invalid!("{} is not a major version", quoted(text)))
    }

    /// Whether this crate knows the version's formats.
    pub fn is_supported(self) -> bool {
        (15..=18).contains(&self.0)
    }

    /// Whether the version has WAL summaries and incremental backups of its own.
    pub fn has_summaries(self) -> bool {
        self.0 >= 17
    }
}
