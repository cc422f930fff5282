//! Small steps that the parsers share.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;

/// Reads a little-endian field. Like its siblings, it needs the length checked first.
#[inline]
pub(crate) fn u16_at(bytes: &[u8], offset: usize) -> u16 {
    u16::from_le_bytes(array_at(bytes, offset))
}

#[inline]
pub(crate) fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(array_at(bytes, offset))
}

pub(crate) fn u64_at(bytes: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(array_at(bytes, offset))
}

#[inline]
fn array_at<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    *bytes[offset..].first_chunk().expect("the length was checked")
}

/// For a field that may lie beyond the end.
pub(crate) fn try_u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub(crate) fn until_nul(text: &[u8]) -> &[u8] {
    text.split(|byte| *byte == 0).next().unwrap_or(text)
}

pub(crate) fn is_digits(text: &[u8]) -> bool {
    !text.is_empty() && text.iter().all(u8::is_ascii_digit)
}

/// Parses digits alone, where `str::parse` would also take a sign.
pub(crate) fn decimal<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok().filter(|_| is_digits(text))?.parse().ok()
}

/// Parses a number in a file name, which is never zero and never padded.
pub(crate) fn name_number(text: &[u8]) -> Option<u32> {
    decimal(text).filter(|_| !text.starts_with(b"0"))
}

/// Splits a name of exactly `N` groups of eight upper-case hex digits.
pub(crate) fn hex_groups<const N: usize>(name: &[u8]) -> Option<[u32; N]> {
    let is_digit = |byte: &u8| matches!(byte, b'0'..=b'9' | b'A'..=b'F');
    if name.len() != 8 * N || !name.iter().all(is_digit) {
        return None;
    }
    let mut groups = [0; N];
    for (group, digits) in groups.iter_mut().zip(name.chunks(8)) {
        *group = u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?;
    }
    Some(groups)
}

/// Splits around the first `separator`.
pub(crate) fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|&byte| byte == separator)?;
    Some((&text[..at], &text[at + 1..]))
}

/// Yields lines without their LF; text that ends in one gives an empty line last.
pub(crate) fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n')
}

/// Yields the runs between white space.
pub(crate) fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

pub(crate) fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
