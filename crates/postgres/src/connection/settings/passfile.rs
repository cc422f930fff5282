//! The password file: lines of `host:port:database:user:password`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{Password, Settings, read_file, servers};
use crate::connection::error::describe;

/// Gives each server its password, if the file has one.
pub(super) fn apply(settings: &mut Settings) {
    let Some((path, defaults)) = &settings.passfile else { return };
    let contents = read(path).unwrap_or_else(|problem| {
        settings.warnings.push(format!("ignoring password file {path:?}: {problem}"));
        Vec::new()
    });
    for server in &mut settings.servers {
        let name = match server.hostaddr {
            Some(address) if server.host.is_empty() => address.to_string(),
            _ => server.host.clone(),
        };
        // `localhost` stands for the socket that one gets without asking. It must not stand for
        // every socket: anybody can make one.
        let is_default =
            name == servers::system_socket_directory() || defaults.host.as_ref() == Some(&name);
        let mut hosts = vec![name.as_str()];
        if is_default && server.socket_path().is_some() {
            hosts.push("localhost");
        }
        let port = server.port.to_string();
        let wanted = [&hosts[..], &[&port], &[&settings.dbname], &[&settings.user]];
        // A role has one password, so that for another database is the best guess.
        server.password =
            find(&contents, wanted).and_then(Password::new).or(server.password.take());
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    match fs::metadata(path) {
        Err(_) => Ok(Vec::new()),
        Ok(metadata) if !metadata.is_file() => Err("it is not a regular file".into()),
        Ok(metadata) if metadata.mode() & 0o077 != 0 => {
            Err("others have access to it\nhint: Run chmod 600 on it.".into())
        }
        Ok(_) => read_file(path).map_err(|cause| describe(&cause)),
    }
}

/// The password on the first line whose four fields are each `*` or among the `wanted`.
/// Spaces and letter case count.
pub(super) fn find(contents: &[u8], wanted: [&[&str]; 4]) -> Option<Vec<u8>> {
    let lines = contents.split(|byte| *byte == b'\n');
    lines.filter(|line| !line.starts_with(b"#")).find_map(|mut line| {
        while let Some(shorter) = line.strip_suffix(b"\r") {
            line = shorter;
        }
        for choices in wanted {
            let (field, rest) = take_field(line);
            let is_wanted = choices.iter().any(|choice| choice.as_bytes() == field);
            line = rest.filter(|_| is_wanted || line.starts_with(b"*:"))?;
        }
        Some(take_field(line).0)
    })
}

/// Returns the unescaped field, and what follows its colon if it has one.
fn take_field(mut line: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let mut field = Vec::new();
    loop {
        match line {
            [] => return (field, None),
            [b':', rest @ ..] => return (field, Some(rest)),
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
                field.push(*byte);
                line = rest;
            }
        }
    }
}
