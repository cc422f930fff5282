//! What pbackup's own sessions need beyond libpq's settings.

use std::time::Duration;

use bytes::Bytes;

use super::settings::SessionAttrs;
use super::{Connection, Defaults, Error, ReplicationEvent, Settings, SettingsError};
use crate::Major;
use crate::version::Version;

/// The start-up packet outranks the server's files and `ALTER ROLE … SET`, and holds from the
/// first statement on.
const OVERRIDES: [(&str, &str); 10] = [
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("transaction_timeout", "0"),
    // It also ends a session whose client does not read, as behind a slow disk.
    ("tcp_user_timeout", "0"),
    // A standby refuses `serializable`.
    ("default_transaction_isolation", "read committed"),
    // A login trigger that writes would wait for a synchronous standby that is away.
    ("synchronous_commit", "local"),
    ("client_min_messages", "warning"),
    // Text comes and goes as it is. Paths and shared names have no encoding to convert from.
    ("client_encoding", "SQL_ASCII"),
];

/// `settings` for a session that no time-out or default of the server gets in the way of.
/// Without its `major`, only what every supported version knows is set.
pub fn with_overrides(settings: &Settings, major: Option<Major>) -> Settings {
    let (mut settings, version) = (settings.clone(), Version::nearest(major.unwrap_or(Major(0))));
    for (name, value) in OVERRIDES.into_iter().filter(|(name, _)| version.has_setting(name)) {
        settings.set_parameter(name, Some(value));
    }
    settings
}

/// What cannot be set at the login, where it would hold for the database's login triggers too.
pub async fn finish_login(connection: &mut Connection, settings: &Settings) -> Result<(), Error> {
    if !settings.is_replication() {
        connection.query("SET search_path = pg_catalog").await?;
    }
    Ok(())
}

/// Whether a session on `major` needs more than `with_overrides` sets without knowing that.
pub fn needs_major(settings: &Settings, major: Major) -> bool {
    !settings.is_replication()
        && with_overrides(settings, Some(major)).startup_parameters().len()
            > with_overrides(settings, None).startup_parameters().len()
}

/// `settings` for an SQL session in `database`, which must begin within `patience`.
pub fn in_database(settings: &Settings, database: &str, patience: Duration) -> Settings {
    let mut settings = settings.clone();
    settings.set_parameter("replication", None);
    settings.connect_timeout = Some(patience);
    settings.set_database(database);
    settings
}

/// `settings` for a stream of WAL that lasts. Of several servers it takes the primary. It is called
/// `name`, unless the user has chosen one.
pub fn for_receiving(settings: &Settings, name: &str, patience: Duration) -> Settings {
    let mut settings = settings.clone();
    settings.set_parameter("replication", Some("true"));
    settings.connect_timeout.get_or_insert(patience);
    if settings.startup_parameters().contains(&("application_name", "pbackup")) {
        settings.set_parameter("application_name", Some(name));
    }
    if settings.servers.len() > 1 && matches!(settings.target, SessionAttrs::Any) {
        settings.target = SessionAttrs::Primary;
    }
    settings
}

/// `settings` for the server and the database that `defaults` name, whichever they named before.
pub fn at_default_server(
    settings: &Settings,
    defaults: &Defaults,
) -> Result<Settings, SettingsError> {
    let mut settings = settings.clone();
    settings.set_server(defaults)?;
    Ok(settings)
}

/// `settings` with only that one of their servers which `connection` has reached.
pub fn at_same_server(settings: &Settings, connection: &Connection) -> Settings {
    let mut settings = settings.clone();
    settings.servers = vec![connection.server.clone()];
    settings
}

/// The database that `settings` name.
pub fn database(settings: &Settings) -> &str {
    &settings.dbname
}

/// As the server stated it at the start. A pooler makes one up.
pub fn process_id(connection: &Connection) -> Option<i32> {
    connection.canceller.key.map(|key| key.process_id)
}

/// Runs statements that end in `COPY … TO STDOUT`, and gives `each` its rows.
pub async fn copy_out(
    connection: &mut Connection,
    statements: &str,
    mut each: impl FnMut(Bytes),
) -> Result<(), Error> {
    connection.command(statements).await?;
    loop {
        match connection.event().await? {
            ReplicationEvent::Data(row) => each(row),
            ReplicationEvent::Ready => return Ok(()),
            _ => {}
        }
    }
}
