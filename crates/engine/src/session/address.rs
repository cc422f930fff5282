//! Where the server of a data directory listens.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use postgres::connection::Defaults;
use postgres::postmaster::{self, PidFile};

use crate::error::During;
use crate::{Result, Task};

pub fn read_pid_file(root: &Path, task: &Task) -> Result<PidFile> {
    let path = root.join(postmaster::PID_PATH);
    PidFile::parse(&task.disk.read(&path, 1 << 20)?).during(|| {
        message!("{path:?} is malformed\nhint: If no server runs, start one so that it recovers.")
    })
}

/// For a command that needs that server to run.
pub fn of_running_server(root: &Path, task: &Task) -> Result<Defaults> {
    task.disk
        .metadata(&root.join("PG_VERSION"))
        .during(|| message!("{root:?} is no data directory"))?;
    if task.disk.metadata(&root.join(postmaster::PID_PATH)).is_err() {
        fail!(Server, "no server runs on {root:?}\nhint: Start it first.");
    }
    Ok(own_address(&task.disk.canonicalize(root)?, read_pid_file(root, task)?))
}

pub fn own_address(root: &Path, pid_file: PidFile) -> Defaults {
    let address = pid_file.listen_address.map(|address| match address.as_str() {
        "*" => "localhost".to_owned(),
        "0.0.0.0" => "127.0.0.1".to_owned(),
        "::" => "::1".to_owned(),
        _ => address,
    });
    // The server resolves a relative directory against its own; "@" marks an abstract socket.
    let socket = pid_file.socket_directory.map(|directory| {
        let is_abstract = directory.as_os_str().as_bytes().starts_with(b"@");
        if is_abstract { directory } else { root.join(directory) }.to_string_lossy().into_owned()
    });
    Defaults { host: socket.or(address), port: pid_file.port, dbname: Some("postgres".into()) }
}
