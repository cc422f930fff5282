//! One line of a configuration file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::Include;

/// Reads a directive that includes other files.
pub fn include(line: &[u8]) -> Option<Include> {
    let (name, path) = assignment(line).filter(|(_, path)| !path.is_empty())?;
    match &name.to_ascii_lowercase()[..] {
        b"include" => Some(Include::File(path.into())),
        b"include_if_exists" => Some(Include::IfExists(path.into())),
        b"include_dir" => Some(Include::Directory(path.into())),
        _ => None,
    }
}

/// Reads `name [=] value [# comment]`.
pub fn assignment(line: &[u8]) -> Option<(&[u8], OsString)> {
    let line = line.trim_ascii();
    let ends_name = |byte: &u8| byte.is_ascii_whitespace() || b"='#".contains(byte);
    let (name, rest) = line.split_at(line.iter().position(ends_name)?);
    let rest = rest.trim_ascii_start();
    let (value, rest) = match rest.strip_prefix(b"=").unwrap_or(rest).trim_ascii_start() {
        [] | [b'#', ..] => return None,
        [b'\'', rest @ ..] => single_quoted(rest)?,
        rest => bare(rest),
    };
    matches!(rest.trim_ascii_start(), [] | [b'#', ..]).then(|| (name, OsString::from_vec(value)))
}

/// Reads up to the closing quote, and returns the value and what follows.
fn single_quoted(mut text: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let mut value = Vec::new();
    loop {
        let (byte, rest) = match text {
            [] => return None,
            [b'\'', b'\'', rest @ ..] => (b'\'', rest),
            [b'\'', rest @ ..] => return Some((value, rest)),
            [b'\\', b'0'..=b'7', ..] => octal(&text[1..]),
            [b'\\', b'b', rest @ ..] => (0x08, rest),
            [b'\\', b'f', rest @ ..] => (0x0C, rest),
            [b'\\', b'n', rest @ ..] => (b'\n', rest),
            [b'\\', b'r', rest @ ..] => (b'\r', rest),
            [b'\\', b't', rest @ ..] => (b'\t', rest),
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => (*byte, rest),
        };
        value.push(byte);
        text = rest;
    }
}

fn octal(text: &[u8]) -> (u8, &[u8]) {
    let length = text.iter().take(3).take_while(|digit| matches!(digit, b'0'..=b'7')).count();
    let (digits, rest) = text.split_at(length);
    (digits.iter().fold(0, |byte, digit| byte << 3 | (digit - b'0')), rest)
}

/// Reads a word, in which the authentication files allow double-quoted stretches.
fn bare(mut text: &[u8]) -> (Vec<u8>, &[u8]) {
    let mut value = Vec::new();
    let mut in_quotes = false;
    loop {
        text = match text {
            [] => return (value, text),
            [b'"', b'"', rest @ ..] if in_quotes => {
                value.push(b'"');
                rest
            }
            [b'"', rest @ ..] => {
                in_quotes = !in_quotes;
                rest
            }
            [b' ' | b'\t' | b'\r' | b'#', ..] if !in_quotes => return (value, text),
            [byte, rest @ ..] => {
                value.push(*byte);
                rest
            }
        };
    }
}

/// The files that `pg_hba.conf` or `pg_ident.conf` names as `@file`.
pub fn listed_files(text: &[u8]) -> impl Iterator<Item = &Path> {
    let lines = crate::decode::lines(text).filter_map(|line| line.split(|it| *it == b'#').next());
    let words = lines.flat_map(|line| line.split(|it| it.is_ascii_whitespace() || *it == b','));
    let names = words.filter_map(|word| word.strip_prefix(b"@")).filter(|name| !name.is_empty());
    names.map(|name| OsStr::from_bytes(name).as_ref())
}
