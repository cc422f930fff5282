//! Reading the values of flags.

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::PathBuf;

use globset::{Glob, GlobBuilder};
use store::Format;

/// pg_basebackup's lower limit.
const RATE_MIN: f64 = 32.0 * 1024.0;
const RATE_MAX: f64 = (1u64 << 50) as f64;

pub fn count<const MAX: usize>(text: &str) -> Result<usize, String> {
    let number = text.trim().parse().ok().filter(|number| (1..=MAX).contains(number));
    number.ok_or_else(|| format!("give a whole number from 1 to {MAX}"))
}

pub fn format(text: &str) -> Result<Format, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "striped" | "s" => Ok(Format::Striped),
        "plain" | "p" => Ok(Format::Plain),
        "tar" | "t" => Ok(Format::Tar),
        _ => Err("use striped, plain or tar"),
    }
}

pub fn output(text: OsString) -> Result<PathBuf, &'static str> {
    match text.as_encoded_bytes() {
        b"" => Err("give a directory"),
        b"-" => Err("pbackup does not write to standard output; give a directory"),
        bytes if bytes.windows(3).any(|three| three == b"://") => {
            Err("that is a URL; give a directory")
        }
        _ => Ok(text.into()),
    }
}

/// In bytes a second. As for pg_basebackup, a bare number counts kilobytes of 1024 bytes.
pub fn rate(text: &str) -> Result<NonZeroU64, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit.strip_suffix("/s").unwrap_or(unit) {
        "" | "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let rate = number.trim().parse::<f64>().ok().zip(shift);
    rate.map(|(number, shift)| number * (1u64 << shift) as f64)
        .filter(|rate| (RATE_MIN..=RATE_MAX).contains(rate))
        .and_then(|rate| NonZeroU64::new(rate as u64))
        .ok_or("give at least 32k, as a number of kB a second or with a suffix: 500k, 80M, 1.5G")
}

pub fn label(text: &str) -> Result<String, postgres::FormatError> {
    postgres::label::check_text(text).map(|()| text.to_owned())
}

/// As in `.gitignore`, a pattern without a slash matches at any depth.
pub fn glob(text: &str) -> Result<Glob, String> {
    let trimmed = text.trim_end_matches('/');
    let pattern = match trimmed.strip_prefix("./").or(trimmed.strip_prefix('/')) {
        _ if trimmed.is_empty() => return Err("give a name or a pattern".into()),
        Some(anchored) => anchored.to_owned(),
        None if trimmed.contains('/') => trimmed.to_owned(),
        None => format!("**/{trimmed}"),
    };
    GlobBuilder::new(&pattern)
        .literal_separator(true)
        .build()
        .map_err(|error| error.kind().to_string())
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
    fn a_bare_name_matches_at_any_depth_and_a_path_from_the_top() {
        let matches = |pattern, path| glob(pattern).unwrap().compile_matcher().is_match(path);
        assert!(matches("*.log", "a/b/c.log") && matches("log/", "log"));
        assert!(matches("/log", "log") && !matches("/log", "a/log"));
        assert!(matches("a/*", "a/b") && !matches("a/*", "x/a/b") && !matches("a/*.c", "a/b/c.c"));
    }
}
