//! Enough of the configuration files' syntax to find a setting or an included file.
//!
//! Lines that the server would not read as a name and one value are passed over.

pub(crate) mod lines;

use std::ffi::OsString;
use std::path::PathBuf;

use self::lines::{assignment, include};
use crate::decode::lines;

/// A directive that reads other files. A relative path starts at the including file's directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Include {
    /// `include`.
    File(PathBuf),
    /// `include_if_exists`.
    IfExists(PathBuf),
    /// `include_dir`: the directory's `*.conf` files, hidden ones aside, in order of name.
    Directory(PathBuf),
}

/// The last value that this one file gives `name`.
pub fn setting(text: &[u8], name: &str) -> Option<OsString> {
    let assignments = lines(text).filter_map(assignment);
    let named = assignments.filter(|(found, _)| found.eq_ignore_ascii_case(name.as_bytes()));
    named.last().map(|(_, value)| value)
}

/// The directives, in order, of a `postgresql.conf`, `pg_hba.conf` or `pg_ident.conf`.
pub fn includes(text: &[u8]) -> Vec<Include> {
    lines(text).filter_map(include).collect()
}

/// `text` with the lines commented out that set a name for which `is_unwanted` holds.
pub fn without(text: &[u8], is_unwanted: impl Fn(&str) -> bool) -> Vec<u8> {
    let keep = |line: &[u8]| {
        let name = assignment(line).map(|(name, _)| String::from_utf8_lossy(name).to_lowercase());
        [if name.is_some_and(|name| is_unwanted(&name)) { &b"# "[..] } else { b"" }, line].concat()
    };
    text.split_inclusive(|byte| *byte == b'\n').flat_map(keep).collect()
}

/// The line that gives `name` this value, whatever bytes it has.
pub fn line(name: &str, value: &[u8]) -> Vec<u8> {
    let escape = |byte: &u8| match byte {
        b'\'' | b'\\' => vec![*byte; 2],
        ..b' ' => format!("\\{byte:03o}").into(),
        _ => vec![*byte],
    };
    [name.as_bytes(), b" = '", &value.iter().flat_map(escape).collect::<Vec<_>>(), b"'\n"].concat()
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{byte, damaged};

    const INCLUDES: &str = "include 'a.conf'\n#include 'no'\nInclude_Dir = 'conf.d' # x\r\n\
    include_if_exists \"my \"\"hba\"\"\"\ninclude /etc/plain\ninclude system_user role\nincluded 'no'\n";

    #[test]
    fn every_form_of_assignment_is_read() {
        for (text, expected) in [
            ("port=1", Some("1")),
            ("  PORT\t 1#c\r\n", Some("1")),
            ("port = 1\nport = 2\n#port = 3\nports = 4\nport.x = 5", Some("2")),
            ("port'a # b' # it's", Some("a # b")),
            (r"port = 'it''s \'\\\t\1012\q'", Some("it's '\\\tA2q")),
            ("port = ''", Some("")),
            ("port = 'open", None),
            ("port = # nothing", None),
            ("port = 1 2", None),
        ] {
            assert_eq!(setting(text.as_bytes(), "port"), expected.map(OsString::from), "{text}");
        }
    }

    #[test]
    fn includes_are_found_in_both_syntaxes() {
        let expected = [
            Include::File("a.conf".into()),
            Include::Directory("conf.d".into()),
            Include::IfExists("my \"hba\"".into()),
            Include::File("/etc/plain".into()),
        ];
        assert_eq!(includes(INCLUDES.as_bytes()), expected);
    }

    proptest! {
        #[test]
        fn any_value_can_be_quoted(value in vec(byte(), 0..20)) {
            let escaped = value.iter().flat_map(|&byte| match byte {
                b'\'' => b"''".to_vec(),
                b'\\' | b'\n' => format!("\\{byte:03o}").into_bytes(),
                _ => vec![byte],
            });
            let text = [b"x = '".to_vec(), escaped.collect(), b"'\n".to_vec()].concat();
            prop_assert_eq!(setting(&text, "x"), Some(OsString::from_vec(value)));
        }

        #[test]
        fn a_damaged_line_never_swallows_the_next(mut text in damaged(INCLUDES)) {
            text.extend(b"\ninclude last\n");
            prop_assert_eq!(includes(&text).pop(), Some(Include::File("last".into())));
        }
    }

    #[test]
    fn a_written_line_reads_back_and_can_be_taken_out() {
        let value = b"it's \\n a\nline # \xff";
        let text = [line("a", value), line("B.c", b"1")].concat();
        assert_eq!(setting(&text, "a").unwrap().into_vec(), value);
        let rest = without(&text, |name| name == "b.c");
        assert_eq!((setting(&rest, "a").is_some(), setting(&rest, "b.c")), (true, None));
    }
}
