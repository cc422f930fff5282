//! The client against real servers, with `psql` as the judge of what settings mean.

mod authentication;
mod certificates;
mod impostor;
mod session;
mod settings;
mod tls;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use pbackup_postgres::connection::{Connection, Defaults, Options, Settings, SettingsError};
use testkit::{Cluster, give_to_server_user};

type Variables<'a> = &'a [(&'a str, &'a str)];

/// Settings that default to `cluster` and see nothing of the developer's environment.
fn resolve(
    cluster: &Cluster,
    dbname: &str,
    variables: Variables,
) -> Result<Settings, SettingsError> {
    let options = Options { dbname: Some(dbname.into()), ..Options::default() };
    let (host, port) = (cluster.socket_dir().to_str().unwrap(), cluster.port().to_string());
    let fixed = [
        ("PGHOST", host),
        ("PGPORT", &port),
        ("PGUSER", "postgres"),
        ("PGDATABASE", "postgres"),
        ("PGSYSCONFDIR", "/nonexistent"),
        ("HOME", "/nonexistent"),
    ];
    Settings::resolve_with(&options, &Defaults::default(), |name| {
        let found = variables.iter().chain(&fixed).find(|pair| pair.0 == name);
        found.map(|pair| pair.1.into())
    })
}

async fn connect(cluster: &Cluster, dbname: &str) -> Connection {
    Connection::connect(&resolve(cluster, dbname, &[]).unwrap()).await.unwrap()
}

async fn value(connection: &mut Connection, query: &str) -> String {
    connection.query(query).await.unwrap()[0].text(0).unwrap().to_owned()
}

/// Connects and runs `query`, both with our client and with `psql`, which must agree.
async fn ask_both(
    cluster: &Cluster,
    dbname: &str,
    variables: Variables<'_>,
    query: &str,
) -> Result<String, String> {
    let ours = async {
        let settings = resolve(cluster, dbname, variables).map_err(|error| error.to_string())?;
        let connected = Connection::connect(&settings).await;
        let mut connection = connected.map_err(|error| error.to_string())?;
        Ok(value(&mut connection, query).await)
    }
    .await;
    let mut psql = cluster.client("psql");
    psql.env("PGSYSCONFDIR", "/nonexistent").envs(variables.iter().copied());
    let output = psql.args(["-AtXw", "-d", dbname, "-c", query]).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let theirs = output.status.success().then(|| stdout.trim_end_matches('\n'));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(ours.as_deref().ok(), theirs, "{dbname}\nours: {ours:?}\npsql: {stderr}");
    ours
}

/// `Ok` holds the exact answer, `Err` a part of the message.
#[track_caller]
fn assert_outcome(outcome: Result<String, String>, expected: Result<&str, &str>, case: &str) {
    match (&outcome, expected) {
        (Ok(answer), Ok(expected)) if answer == expected => {}
        (Err(message), Err(part)) if message.contains(part) => {}
        _ => panic!("{case}: got {outcome:?}, expected {expected:?}"),
    }
}

fn write_private(path: &Path, contents: impl AsRef<[u8]>) {
    fs::write(path, contents).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
    give_to_server_user(path);
}

/// Replaces `pg_hba.conf`, keeping the superuser's way in through the socket.
fn set_rules(cluster: &Cluster, rules: &str) {
    let rules = format!("local all postgres trust\n{rules}\n");
    fs::write(cluster.data_dir().join("pg_hba.conf"), rules).unwrap();
    cluster.reload();
}
