//! Reaching the server of a data directory, with the rights that a backup needs.

use std::path::Path;

use postgres::Major;
use postgres::connection::{Defaults, Settings, quote_identifier};

use crate::error::During;
use crate::options::TakeOptions;
use crate::session::address::{own_address, read_pid_file};
use crate::session::{Session, outlast_conflicts};
use crate::{Result, Task};

const BACKUP_FUNCTIONS: [&str; 2] = ["pg_backup_start(text, boolean)", "pg_backup_stop(boolean)"];

/// A session that ends on the server when ours does.
pub fn open<'a>(
    root: &Path,
    major: Major,
    take: &TakeOptions,
    task: &'a Task,
) -> Result<Session<'a>> {
    let pid_file = read_pid_file(root, task)?;
    let (pid, flags) =
        (nix::unistd::Pid::from_raw(pid_file.pid.saturating_abs()), &take.connection);
    let defaults = own_address(root, pid_file);
    let settings = Settings::resolve(&flags.options(), &defaults)?;
    let address = settings.to_string();
    task.step(format!("connecting to {address} as {}", settings.user().escape_debug()));
    let session = Session::open_on(Some(major), settings, flags, task).during(|| {
        if nix::sys::signal::kill(pid, None) == Err(nix::errno::Errno::ESRCH) {
            message!("the server of {root:?} seems to have crashed\ndetail: Its process {pid} is gone.\nhint: Either start it so that it recovers, or give --as-directory to copy plain files."
            )
        } else {
            message!("could not back up the running server of {root:?}\nhint: -h, -p, -U, -d and the PG* variables override its postmaster.pid.")
        }
    })?;
    let Some(database) = database_behind_pooler(&session)? else { return Ok(session) };
    // It would keep the session open for its next client, with our slot and our backup.
    let direct = session.at(&Defaults { dbname: Some(database), ..defaults }).during(|| {
        message!("the server itself did not let pbackup in\ndetail: {address} is a connection pooler, through which no backup can be taken.\nhint: Point -h and -p at the server.")
    })?;
    task.notice(message!(
        "{address} is a connection pooler, so pbackup connects to the server itself"
    ));
    Ok(direct)
}

/// Gives nothing if the server itself has answered. A pooler may have its own names for databases.
fn database_behind_pooler(session: &Session<'_>) -> Result<Option<String>> {
    let row = outlast_conflicts(|was_cancelled| {
        if was_cancelled {
            session.reconnect()?;
        }
        session.row("SELECT pg_catalog.pg_backend_pid(), pg_catalog.current_database()")
    })?;
    let is_pooled = Some(row.parse(0)?) != session.process_id();
    Ok(is_pooled.then(|| row.text(1).unwrap_or(session.database()).to_owned()))
}

pub fn require_rights(session: &Session<'_>) -> Result<()> {
    let [start, stop] = BACKUP_FUNCTIONS;
    let row = session.row(&format!(
        "SELECT current_user, current_database(), (rolsuper OR rolreplication)::text,
                (has_function_privilege('{start}', 'EXECUTE') AND has_function_privilege('{stop}', 'EXECUTE'))::text
         FROM pg_roles WHERE rolname = current_user"
    ))?;
    let name =
        |index| quote_identifier(&String::from_utf8_lossy(row.bytes(index).unwrap_or_default()));
    let (role, mut missing) = (name(0), Vec::new());
    if !row.parse::<bool>(3)? {
        missing.push(format!("GRANT EXECUTE ON FUNCTION {start}, {stop} TO {role};"));
    }
    if !row.parse::<bool>(2)? {
        missing.push(format!("ALTER ROLE {role} REPLICATION;"));
    }
    if !missing.is_empty() {
        fail!(
            Server,
            "the role {role} may not take backups\nhint: As a superuser, run this in the database {}: {}",
            name(1),
            missing.join(" ")
        );
    }
    Ok(())
}
