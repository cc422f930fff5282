//! What a server records about itself in `postmaster.pid` and `postmaster.opts`.

use std::path::PathBuf;

use crate::decode::{as_path, decimal, lines, split_once};
use crate::error::{Result, invalid, quoted};

/// Where the lock file lies in a data directory.
pub const PID_PATH: &str = "postmaster.pid";
/// Stays after the server has stopped, and is in no backup.
pub const OPTIONS_PATH: &str = "postmaster.opts";

/// The lock file of a server. One that is still starting has not written every line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PidFile {
    /// The postmaster's process, or the negated one of a single-user server.
    pub pid: i32,
    /// The port, which also names the Unix socket.
    pub port: Option<u16>,
    /// The first of `unix_socket_directories`.
    pub socket_directory: Option<PathBuf>,
    /// The first of `listen_addresses`, which may be `*`.
    pub listen_address: Option<String>,
    /// Whether it takes connections.
    pub is_ready: bool,
}

impl PidFile {
    /// Reads the file. Only the process id has to be there.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let line = |number: usize| lines(text).nth(number - 1).filter(|line| !line.is_empty());
        let first = line(1).unwrap_or_default();
        let pid = str::from_utf8(first).ok().and_then(|pid| pid.trim().parse().ok());
        // kill(2) takes 0 for a whole process group, and i32::MIN cannot be negated.
        let pid = pid.filter(|pid| !matches!(pid, 0 | &i32::MIN));
        Ok(Self {
            pid: pid.ok_or_else(|| invalid!("{} is not a process id", quoted(first)))?,
            port: line(4).and_then(|port| decimal(port.trim_ascii())).filter(|&port| port != 0),
            socket_directory: line(5).map(|directory| as_path(directory).into()),
            listen_address: line(6).and_then(|address| String::from_utf8(address.into()).ok()),
            is_ready: line(8).is_some_and(|status| status.starts_with(b"ready")),
        })
    }
}

/// The main configuration file, if the server's command line tells where it is.
///
/// A relative result is relative to wherever the server was started from.
pub fn config_file(postmaster_opts: &[u8]) -> Option<PathBuf> {
    let (mut file, mut directory) = (None, None);
    let mut arguments = arguments(postmaster_opts).into_iter();
    while let Some(argument) = arguments.next() {
        let (option, value) = match argument {
            b"-D" | b"-c" => (argument, arguments.next().unwrap_or_default()),
            _ => argument.split_at_checked(2).unwrap_or_default(),
        };
        match (option, split_once(value, b'=')) {
            (b"-D", _) => directory = Some(value),
            (b"-c" | b"--", Some((name, path)))
                if name.eq_ignore_ascii_case(b"config_file")
                    || name.eq_ignore_ascii_case(b"config-file") =>
            {
                file = Some(path);
            }
            _ => {}
        }
    }
    let [file, directory] =
        [file, directory].map(|path| path.filter(|path| !path.is_empty()).map(as_path));
    file.map(PathBuf::from).or_else(|| Some(directory?.join("postgresql.conf")))
}

/// The last value that the server's command line gives the setting `name`.
#[doc(hidden)]
pub fn given_setting<'a>(postmaster_opts: &'a [u8], name: &str) -> Option<&'a [u8]> {
    arguments(postmaster_opts).into_iter().rev().find_map(|argument| {
        let bare = argument.strip_prefix(b"--").or(argument.strip_prefix(b"-c"));
        let (given, value) = split_once(bare.unwrap_or(argument), b'=')?;
        let given = String::from_utf8_lossy(given).replace('-', "_");
        given.trim().eq_ignore_ascii_case(name).then_some(value)
    })
}

/// Splits `program "one" "two"`. The server escapes nothing, so only a quote
/// that is followed by a space and another quote ends an argument early.
fn arguments(command_line: &[u8]) -> Vec<&[u8]> {
    let find = |text: &[u8], mark: &[u8]| text.windows(mark.len()).position(|found| found == mark);
    let line = command_line.trim_ascii_end();
    let line = line.strip_suffix(b"\"").unwrap_or(line);
    let Some(program_bytes) = find(line, b" \"") else {
        return Vec::new();
    };
    let mut rest = &line[program_bytes + 2..];
    let mut arguments = Vec::new();
    while let Some(length) = find(rest, b"\" \"") {
        arguments.push(&rest[..length]);
        rest = &rest[length + 3..];
    }
    arguments.push(rest);
    arguments
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{assert_refused, damaged};

    const PID_FILE: &str = "812\n/data\n1798166233\n5433\n/run/postgresql\n*\n  123  4\nready   \n";

    #[test]
    fn a_lock_file_says_where_to_connect() {
        let expected = PidFile {
            pid: 812,
            port: Some(5433),
            socket_directory: Some("/run/postgresql".into()),
            listen_address: Some("*".into()),
            is_ready: true,
        };
        assert_eq!(PidFile::parse(PID_FILE.as_bytes()), Ok(expected));
    }

    #[test]
    fn only_the_process_id_is_needed() {
        let expected = PidFile {
            pid: -9,
            port: None,
            socket_directory: None,
            listen_address: None,
            is_ready: false,
        };
        assert_eq!(PidFile::parse(b"-9\n/data\n1\n\n\n"), Ok(expected));
        for text in ["", "0\n", "x\n", "-2147483648\n"] {
            assert_refused(PidFile::parse(text.as_bytes()), "not a process id");
        }
    }

    #[test]
    fn a_named_config_file_beats_the_directory() {
        for (arguments, expected) in [
            ("", None),
            (r#" "-c" "hba_file=/h" "-D""#, None),
            (r#" "-D" "/my "data" "-p" "1""#, Some(r#"/my "data/postgresql.conf"#)),
            (r#" "-D/d""#, Some("/d/postgresql.conf")),
            (r#" "-c" "config_file=/a=b" "-D" "/d""#, Some("/a=b")),
            (r#" "-cConfig_File=/a""#, Some("/a")),
            (r#" "--config_file=/a" "--config-file=/b""#, Some("/b")),
        ] {
            let text = format!("/opt/my pg/postgres{arguments}\n");
            assert_eq!(config_file(text.as_bytes()), expected.map(PathBuf::from), "{text}");
        }
    }

    proptest! {
        #[test]
        fn damage_never_yields_an_empty_value(
            lock in damaged(PID_FILE),
            options in damaged(r#"postgres "-D" "/" "-c" "config_file=/""#),
        ) {
            let directory = PidFile::parse(&lock).ok().and_then(|file| file.socket_directory);
            prop_assert_ne!(directory, Some(PathBuf::new()));
            prop_assert_ne!(config_file(&options), Some(PathBuf::new()));
        }
    }
}
