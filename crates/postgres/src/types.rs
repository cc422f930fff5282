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

/// A stretch of WAL on one timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WalRange {
    /// The timeline that it lies on.
    pub timeline: Timeline,
    /// Its first byte.
    pub start: Lsn,
    /// The byte after its last.
    pub end: Lsn,
}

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
            Some((first, second)) => decimal::<u32>(second).and(decimal(first)).filter(|&n| n < 10),
            None => decimal(text),
        };
        number.map(Self).ok_or_else(|| invalid!("{} is not a major version", quoted(text)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{assert_refused, damaged};

    #[test]
    fn an_lsn_is_read_with_or_without_padding() {
        assert_eq!(Lsn(0x1_00A0_0028).to_string(), "1/A00028");
        assert_eq!("00000001/00a00028".parse(), Ok(Lsn(0x1_00A0_0028)));
        for text in ["", "1", "/", "1/", "+1/0", "1/2/3", "100000000/0", " 1/0", "G/0"] {
            assert_refused(text.parse::<Lsn>(), "is not an LSN");
        }
    }

    #[test]
    fn a_negative_bigint_is_a_large_system_identifier() {
        assert_eq!("-1".parse(), Ok(SystemIdentifier(u64::MAX)));
        assert_refused(
            "18446744073709551616".parse::<SystemIdentifier>(),
            "not a system identifier",
        );
    }

    #[test]
    fn only_numbers_that_fit_a_double_are_json_numbers() {
        let value = (Lsn(0x28), SystemIdentifier(u64::MAX), Timeline(2), Major(17));
        let json = r#"["0/28","18446744073709551615",2,17]"#;
        assert_eq!(serde_json::to_string(&value).unwrap(), json);
        assert_eq!(value, serde_json::from_str(json).unwrap());
    }

    #[test]
    fn old_versions_are_read_but_not_supported() {
        assert_eq!(Major::parse(b"18\n"), Ok(Major(18)));
        assert_eq!(Major::parse(b"9.6\n"), Ok(Major(9)));
        assert_refused(Major::parse(b"17.2\n"), "not a major version");
        assert!((0..30).filter(|&number| Major(number).is_supported()).eq(15..=19));
        assert!(Major(17).has_summaries() && !Major(16).has_summaries());
    }

    proptest! {
        #[test]
        fn lsns_round_trip(number: u64) {
            prop_assert_eq!(Lsn(number).to_string().parse(), Ok(Lsn(number)));
        }

        #[test]
        fn damaged_text_is_refused_or_round_trips(lsn in damaged("1A/B28"), major in damaged("17\n")) {
            if let Ok(lsn) = Lsn::from_text(&lsn) {
                prop_assert_eq!(lsn.to_string().parse(), Ok(lsn));
            }
            if let Ok(major) = Major::parse(&major) {
                prop_assert_eq!(Major::parse(major.to_string().as_bytes()), Ok(major));
            }
        }
    }
}
