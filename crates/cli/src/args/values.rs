//! Reading the values of flags.

use std::ffi::{OsStr, OsString};
use std::num::{NonZeroU64, NonZeroUsize};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use engine::{BranchName, FileName, Format, Recipient, TargetTimeline, Timeline, WarningCode};

/// pg_basebackup's lower limit.
const RATE_MIN: u64 = 32 << 10;
const SIZE_MIN: u64 = 1 << 20;
const BYTES_MAX: f64 = (1u64 << 50) as f64;

pub fn count<const MAX: usize>(text: &str) -> Result<usize, String> {
    let number = text.trim().parse().ok().filter(|number| (1..=MAX).contains(number));
    number.ok_or_else(|| format!("give a whole number from 1 to {MAX}"))
}

pub fn nonzero<const MAX: usize>(text: &str) -> Result<NonZeroUsize, String> {
    count::<MAX>(text).map(|count| count.try_into().expect("it is at least 1"))
}

/// The value that `table` has for a word. The help leaves out the words that start with `~`.
pub fn one_of<T: Copy + Send + Sync>(
    table: &'static [(&str, T)],
) -> impl TypedValueParser<Value = T> {
    let word = |entry: &'static str| entry.trim_start_matches('~');
    let words = table.iter().map(|(it, _)| PossibleValue::new(word(it)).hide(it.starts_with('~')));
    PossibleValuesParser::new(words).map(move |given| {
        table.iter().find(|(it, _)| word(it).eq_ignore_ascii_case(&given)).expect("it is listed").1
    })
}

pub fn count_or_zero<const MAX: usize>(text: &str) -> Result<usize, String> {
    let number = text.trim().parse().ok().filter(|number| *number <= MAX);
    number.ok_or_else(|| format!("give a whole number from 0 to {MAX}"))
}

pub fn warning_codes(text: &str) -> Result<&'static [WarningCode], &'static str> {
    let text = text.trim().replace('_', "-");
    let is_named = |code: &&WarningCode| code.to_string().eq_ignore_ascii_case(&text);
    match WarningCode::ALL.iter().find(is_named) {
        Some(code) => Ok(std::slice::from_ref(code)),
        None if text.eq_ignore_ascii_case("all") => Ok(WarningCode::ALL),
        None => Err("give all, or a code as a warning shows it in brackets, such as member-absent"),
    }
}

/// No timeline has a number as long as the date that an id starts with.
pub fn branch(text: &str) -> Result<BranchName, &'static str> {
    let text = text.trim();
    match timeline(text) {
        Ok(TargetTimeline::Number(timeline)) if text.len() < 8 => {
            Ok(BranchName::Timeline(timeline))
        }
        _ if text.len() >= 8 && !text.starts_with('0') => Ok(BranchName::Backup(text.into())),
        _ => Err(
            "give a decimal number as `pbackup list` shows it, or the id of a backup on that timeline",
        ),
    }
}

/// By the server's own rule.
pub fn slot(text: &str) -> Result<String, &'static str> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
    let is_name = (1..64).contains(&text.len()) && text.bytes().all(is_allowed);
    is_name.then(|| text.into()).ok_or("give up to 63 small letters, digits and underscores")
}

pub fn segments(text: &str) -> Result<RangeInclusive<FileName>, &'static str> {
    let name = |text: &str| text.parse().ok().filter(FileName::is_segment);
    let ends = text.split_once("..").and_then(|(first, last)| name(first).zip(name(last)));
    ends.map(|(first, last)| first..=last).ok_or("give the names of two segments, as FIRST..LAST")
}

pub fn duration_or_zero(text: &str) -> Result<Duration, &'static str> {
    let number =
        text.trim().trim_end_matches(|letter: char| letter.is_alphabetic() || letter == ' ');
    if number == "0" { Ok(Duration::ZERO) } else { duration(text) }
}

/// Unlike clap's own errors, this one does not repeat the value, which may be a secret key.
#[derive(Clone)]
pub struct Recipients;

impl TypedValueParser for Recipients {
    type Value = Recipient;

    fn parse_ref(
        &self,
        _: &clap::Command,
        _: Option<&clap::Arg>,
        text: &OsStr,
    ) -> Result<Recipient, clap::Error> {
        let refuse = |why| {
            clap::Error::raw(
                ErrorKind::InvalidValue,
                format!("invalid value for --encrypt-to: {why}\n"),
            )
        };
        text.to_string_lossy().parse().map_err(refuse)
    }
}

pub fn timeline(text: &str) -> Result<TargetTimeline, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "current" => Ok(TargetTimeline::Current),
        "latest" => Ok(TargetTimeline::Latest),
        // File names pad it, and count in hexadecimal.
        number
            if !number.starts_with('0')
                && let Ok(number) = number.parse() =>
        {
            Ok(TargetTimeline::Number(Timeline(number)))
        }
        _ => Err("give current, latest, or a decimal number as `pbackup list` shows it"),
    }
}

pub fn format(text: &str) -> Result<Format, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "striped" | "s" => Ok(Format::Striped),
        "plain" | "p" => Ok(Format::Plain),
        "tar" | "t" => Ok(Format::Tar),
        _ => Err("use striped, plain or tar"),
    }
}

pub fn output(text: OsString) -> Result<PathBuf, engine::Error> {
    engine::internal::check_output(text.as_ref()).map(|()| text.into())
}

/// In bytes a second. As for pg_basebackup, a bare number counts kilobytes of 1024 bytes.
pub fn rate(text: &str) -> Result<NonZeroU64, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    bytes(text.strip_suffix("/s").unwrap_or(&text), Some(10))
        .filter(|rate| *rate >= RATE_MIN)
        .and_then(NonZeroU64::new)
        .ok_or("give at least 32k, as a number of kB a second or with a suffix: 500k, 80M, 1.5G")
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    bytes(&text.trim().to_ascii_lowercase(), None)
        .filter(|size| *size >= SIZE_MIN)
        .ok_or("give at least 1M, with a unit: 512M, 1.5G")
}

/// `bare_shift` is the power of two that a number without a unit counts.
fn bytes(text: &str, bare_shift: Option<u32>) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit {
        "" => bare_shift?,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return None,
    };
    let bytes = number.trim().parse::<f64>().ok()? * (1u64 << shift) as f64;
    (0.0..=BYTES_MAX).contains(&bytes).then_some(bytes as u64)
}

/// A day has 24 hours. Months and years, which have no one length, are refused.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let span = text.trim().to_ascii_lowercase().parse::<jiff::Span>().ok();
    // Elsewhere "1m" is a month, and a minute taken for one would expire every backup.
    if text.trim().ends_with(['M', 'm']) {
        return Err("m could be minutes or months, so write minutes as 90min, and months as 30d");
    }
    span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok())
        .and_then(|duration| Duration::try_from(duration).ok())
        .filter(|duration| !duration.is_zero())
        .ok_or("give a time with a unit, from milliseconds to weeks: 500ms, 2s, 90min, 36h, 7d, 2w")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("32", 32 << 10),
            ("100k", 100 << 10),
            ("80M", 80 << 20),
            (" 80 mb/s\r", 80 << 20),
            ("1.5G", 3 << 29),
        ] {
            assert_eq!(rate(text).unwrap().get(), bytes, "{text:?}");
        }
        for text in ["", "31", "0", "-5M", "M", "1e9", "nan", "inf", "5T", "80 M M", "1,5M"] {
            assert!(rate(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn sizes_and_durations_need_a_unit() {
        assert_eq!([size("1.5 GiB"), size("512m")], [Ok(3 << 29), Ok(512 << 20)]);
        let seconds =
            ["2s", " 90 min", "1d 12H", "2 weeks"].map(|text| duration(text).unwrap().as_secs());
        assert_eq!(seconds, [2, 5400, 36 * 3600, 14 * 86400]);
        for text in ["", "7", "0s", "-1d", "1 month", "1y", "3 days ago", "12k"] {
            assert!(duration(text).is_err() && size(text).is_err(), "{text:?}");
        }
        assert!(duration("1M").is_err() && duration("1m").is_err());
    }
}
