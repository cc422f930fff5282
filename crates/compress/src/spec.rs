//! What `--compress` takes, spelled as for pg_basebackup.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

const WORKERS: RangeInclusive<i32> = 0..=256;

/// A compression format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Codec {
    /// Bytes as they are.
    None,
    /// Zstandard frames.
    Zstd,
    /// LZ4 frames.
    Lz4,
    /// One gzip stream, with a single header and trailer.
    Gzip,
}

impl Codec {
    /// Every codec.
    pub const ALL: [Self; 4] = [Self::None, Self::Zstd, Self::Lz4, Self::Gzip];

    /// What follows `.tar` in a file name.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Zstd => ".zst",
            Self::Lz4 => ".lz4",
            Self::Gzip => ".gz",
        }
    }

    fn levels(self) -> RangeInclusive<i32> {
        match self {
            Self::None => 0..=0,
            Self::Zstd => zstd::compression_level_range(),
            Self::Lz4 => 0..=12,
            Self::Gzip => 1..=9,
        }
    }

    fn default_level(self) -> i32 {
        match self {
            Self::None | Self::Lz4 => 0,
            Self::Zstd => 3,
            Self::Gzip => 6,
        }
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Zstd => "zstd",
            Self::Lz4 => "lz4",
            Self::Gzip => "gzip",
        })
    }
}

/// A lossless rearrangement in front of the codec.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Filter {
    /// Regroups the items of heap and index pages, so that like bytes lie together. That stands for
    /// `columns` too, since each frame says how it was made.
    Pages,
}

/// The filter as the user names it. [`Filter`] is released, and cannot grow.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum FilterName {
    /// Byte planes of the start of each item.
    Pages,
    /// Each column by itself. Release 1 cannot read it.
    Columns,
}

/// All that decoding a frame has to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// What compressed it.
    pub codec: Codec,
    /// What came before that.
    pub filter: Option<Filter>,
}

impl From<Codec> for Encoding {
    fn from(codec: Codec) -> Self {
        Self { codec, filter: None }
    }
}

/// A codec with its settings: `[client-|server-]CODEC[:LEVEL | :level=N,workers=N,long,pages,columns]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    pub(crate) codec: Codec,
    pub(crate) level: i32,
    pub(crate) workers: u32,
    pub(crate) long: bool,
    pub(crate) filter: Option<FilterName>,
    is_on_server: bool,
}

/// Why a text is no [`Spec`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum SpecError {
    #[error(
        "unknown compression {0:?}\nhint: You can use none, zstd, lz4 or gzip, for example zstd:3."
    )]
    Codec(String),
    #[error(
        "{codec} has no option {option:?}\
         \nhint: With zstd, use level=N, columns, pages, workers=N or long. With lz4, use level=N, \
         columns or pages. With gzip, use level=N."
    )]
    Option { codec: Codec, option: String },
    #[error("the {name} for {codec} must be a whole number from {} to {}, not {value:?}", .range.start(), .range.end())]
    Number { codec: Codec, name: &'static str, value: String, range: RangeInclusive<i32> },
    #[error("{name} must be on or off, not {value:?}")]
    Switch { name: &'static str, value: String },
}

impl Spec {
    /// `codec` at its usual level.
    pub fn new(codec: Codec) -> Self {
        Self {
            codec,
            level: codec.default_level(),
            workers: 0,
            long: false,
            filter: None,
            is_on_server: false,
        }
    }

    /// The format of the result.
    pub fn codec(self) -> Codec {
        self.codec
    }

    /// The codec and the filter.
    pub fn encoding(self) -> Encoding {
        Encoding { codec: self.codec, filter: self.filter.map(|_| Filter::Pages) }
    }

    #[doc(hidden)]
    pub fn filter_name(self) -> Option<FilterName> {
        self.filter
    }

    #[doc(hidden)]
    #[must_use]
    pub fn unfiltered(self) -> Self {
        Self { filter: None, ..self }
    }

    /// Whether a remote server is to compress what it sends.
    pub fn is_on_server(self) -> bool {
        self.is_on_server
    }

    /// The same codec, level and filter, without what is meant for the server.
    #[must_use]
    pub fn on_client(self) -> Self {
        Self { workers: 0, long: false, is_on_server: false, ..self }
    }

    /// As `COMPRESSION_DETAIL` takes it.
    pub fn detail_for_server(self) -> String {
        let workers =
            if self.workers > 0 { format!(",workers={}", self.workers) } else { String::new() };
        format!("level={}{workers}{}", self.level, if self.long { ",long" } else { "" })
    }

    /// Zero for a codec without levels.
    pub fn level(self) -> i32 {
        self.level
    }

    /// Whether the user asked for what only one long zstd frame can give.
    pub fn wants_single_frame(self) -> bool {
        self.workers > 0 || self.long
    }

    /// Whether the user gave a level that the codec does not have here.
    pub fn has_idle_level(self) -> bool {
        self.codec == Codec::Lz4 && self.level > 1
    }

    fn set(&mut self, option: &str) -> Result<(), SpecError> {
        let (key, value) =
            option.split_once('=').map_or((option, None), |(k, v)| (k, Some(v.trim())));
        let codec = self.codec;
        let number = |name, range: RangeInclusive<i32>| {
            let value = value.unwrap_or_default();
            let number = value.parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| SpecError::Number { codec, name, value: value.into(), range })
        };
        let switch = |name| match value.unwrap_or("on") {
            "on" | "yes" | "1" => Ok(true),
            "off" | "no" | "0" => Ok(false),
            other => Err(SpecError::Switch { name, value: other.into() }),
        };
        match (key.trim(), codec) {
            ("level", Codec::Zstd | Codec::Lz4 | Codec::Gzip) => {
                self.level = number("level", codec.levels())?
            }
            ("workers", Codec::Zstd) => self.workers = number("number of workers", WORKERS)? as u32,
            ("long", Codec::Zstd) => self.long = switch("long")?,
            ("pages", Codec::Zstd | Codec::Lz4) => {
                self.switch_filter(FilterName::Pages, switch("pages")?)
            }
            ("columns", Codec::Zstd | Codec::Lz4) => {
                self.switch_filter(FilterName::Columns, switch("columns")?)
            }
            _ => return Err(SpecError::Option { codec, option: option.into() }),
        }
        Ok(())
    }

    /// A later filter replaces an earlier one, as a later level does.
    fn switch_filter(&mut self, name: FilterName, is_on: bool) {
        self.filter = if is_on { Some(name) } else { self.filter.filter(|it| *it != name) };
    }
}

impl FromStr for Spec {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Self, SpecError> {
        let text = text.trim().to_ascii_lowercase();
        // As with pg_basebackup, a bare number is a gzip level, and zero is no compression.
        let text = match text.parse::<i32>() {
            Ok(0) => "none".into(),
            Ok(level) => format!("gzip:{level}"),
            Err(_) => text,
        };
        let on_server = text.strip_prefix("server-");
        let text = on_server.or(text.strip_prefix("client-")).unwrap_or(&text);
        let (name, detail) =
            text.split_once(':').map_or((text, None), |(n, d)| (n.trim(), Some(d.trim())));
        let codec = Codec::ALL.into_iter().find(|codec| codec.to_string() == name);
        let mut spec = Self::new(codec.ok_or_else(|| SpecError::Codec(name.into()))?);
        for option in detail.iter().flat_map(|options| options.split(',')) {
            match option.trim().parse::<i64>() {
                Ok(level) => spec.set(&format!("level={level}"))?,
                Err(_) => spec.set(option)?,
            }
        }
        Ok(Self { is_on_server: on_server.is_some() && spec.codec != Codec::None, ..spec })
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { codec, level, workers, long, filter, is_on_server } = *self;
        f.write_str(if is_on_server { "server-" } else { "" })?;
        let options = [
            (workers > 0).then(|| format!("workers={workers}")),
            long.then(|| "long".into()),
            filter.map(|name| name.to_string()),
        ];
        let options = options.into_iter().flatten().collect::<Vec<_>>().join(",");
        match (codec, options.is_empty()) {
            (Codec::None | Codec::Lz4, true) => write!(f, "{codec}"),
            (Codec::None | Codec::Lz4, false) => write!(f, "{codec}:{options}"),
            (_, true) => write!(f, "{codec}:{level}"),
            (_, false) => write!(f, "{codec}:level={level},{options}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn takes_the_spellings_of_pg_basebackup() {
        for (typed, meant) in [
            ("zstd", "zstd:3"),
            (" Client-ZSTD : 9 ", "zstd:9"),
            ("zstd:-5", "zstd:-5"),
            ("zstd:level=1, workers=4,long", "zstd:level=1,workers=4,long"),
            ("zstd:long=off", "zstd:3"),
            ("lz4:9", "lz4"),
            ("server-zstd:workers=2", "server-zstd:level=3,workers=2"),
            ("zstd:1,pages", "zstd:level=1,pages"),
            ("zstd:pages=off", "zstd:3"),
            ("lz4: Pages", "lz4:pages"),
            ("gzip", "gzip:6"),
            ("4", "gzip:4"),
            ("0", "none"),
        ] {
            assert_eq!(typed.parse::<Spec>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn says_what_is_wrong() {
        for (typed, complaint) in [
            ("", "unknown compression \"\""),
            ("brotli", "unknown compression \"brotli\""),
            ("zstd:99", "to 22, not \"99\""),
            ("gzip:0", "from 1 to 9"),
            ("zstd:", "no option \"\""),
            ("zstd:level", "whole number"),
            ("gzip:workers=2", "gzip has no option \"workers=2\""),
            ("gzip:pages", "gzip has no option \"pages\""),
            ("none:1", "none has no option"),
            ("zstd:long=maybe", "on or off"),
        ] {
            let message = typed.parse::<Spec>().unwrap_err().to_string();
            assert!(message.contains(complaint), "{typed}: {message}");
        }
    }

    proptest! {
        #[test]
        fn whatever_parses_prints_as_the_same_codec(text in "(client-|server-)?(zstd|lz4|gzip|none|.{0,3})(:(level|workers|long|[-=, 0-9]|.){0,8})?") {
            if let Ok(spec) = text.parse::<Spec>() {
                prop_assert_eq!(spec.to_string().parse::<Spec>().unwrap().codec(), spec.codec());
            }
        }
    }
}
