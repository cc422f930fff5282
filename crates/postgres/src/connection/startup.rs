//! Choosing a server, an address and encryption, and starting a session there.

use std::io;
use std::sync::Arc;

use postgres_protocol::message::{backend::Message, frontend};

use super::authentication::{authenticate, receive_during_startup};
use super::cancel::{Canceller, SessionKey};
use super::error::Failure;
use super::route::{ServerRoute, TlsUse};
use super::settings::{ServerEntry, SessionAttrs, Settings, SslMode};
use super::socket::{self, Address};
use super::tls::OpenStream;
use super::wire::{SessionStatus, Wire};
use super::{Connection, SessionState};

const CANNOT_CONNECT_NOW: &str = "57P03";
/// What `pg_hba.conf` answers to the wrong kind of connection.
const INVALID_AUTHORIZATION: &str = "28000";

pub(super) async fn connect(settings: &Settings) -> Result<Connection, Failure> {
    let targets: &[SessionAttrs] = match settings.target {
        SessionAttrs::PreferStandby => &[SessionAttrs::Standby, SessionAttrs::Any],
        ref target => std::slice::from_ref(target),
    };
    let mut failures = Vec::new();
    'passes: for &target in targets {
        failures.clear();
        for server in &settings.servers {
            let cause = match try_server(settings, server, target).await {
                Ok(connection) => return Ok(connection),
                Err(cause) => Box::new(cause),
            };
            let is_final = ends_search(&cause);
            let server = server.to_string();
            failures.push(Failure::Connect { server, cause });
            if is_final {
                break 'passes;
            }
        }
    }
    let failure = failures.into_iter().reduce(Failure::then);
    Err(failure.expect("settings name at least one server"))
}

/// As in libpq, a server that turns us down is not papered over by trying the next one.
fn ends_search(failure: &Failure) -> bool {
    match failure.last() {
        Failure::Server(_) => failure.sqlstate() != Some(CANNOT_CONNECT_NOW),
        Failure::NoPassword { .. } | Failure::Authentication(_) => true,
        _ => false,
    }
}

async fn try_server(
    settings: &Settings,
    server: &ServerEntry,
    target: SessionAttrs,
) -> Result<Connection, Failure> {
    let mut reported = None;
    for address in socket::resolve(server).await? {
        let route = Arc::new(ServerRoute {
            address,
            host: server.host.clone(),
            socket: settings.socket.clone(),
            tls: settings.tls.clone(),
        });
        let attempt = try_route(settings, server, &route);
        let outcome = match settings.connect_timeout {
            Some(limit) => tokio::time::timeout(limit, attempt).await,
            None => Ok(attempt.await),
        };
        match outcome.unwrap_or(Err(Failure::Timeout)) {
            Ok(connection) => {
                let Some(found) = objection(target, &connection.wire.status) else {
                    return Ok(connection);
                };
                connection.close().await;
                return Err(Failure::Unsuitable { found });
            }
            Err(failure) if ends_search(&failure) => return Err(failure),
            // An address that answered has more to say than one where nothing listens.
            Err(Failure::Unreachable(_)) if reported.is_some() => {}
            Err(failure) => reported = Some(failure),
        }
    }
    Err(reported.unwrap_or_else(|| Failure::Resolve(io::Error::other("the host has no address"))))
}

/// What the server is, if that is not what `target` asks for.
fn objection(target: SessionAttrs, status: &SessionStatus) -> Option<&'static str> {
    let is_read_only = status.is_standby || status.defaults_to_read_only;
    match target {
        SessionAttrs::ReadWrite if is_read_only => Some("read-only"),
        SessionAttrs::ReadOnly if !is_read_only => Some("writable"),
        SessionAttrs::Primary if status.is_standby => Some("a standby"),
        SessionAttrs::Standby if !status.is_standby => Some("a primary"),
        _ => None,
    }
}

/// `allow` and `prefer` get a second try with the other kind of connection. A wrong password
/// does not, because that would only send it again without encryption.
async fn try_route(
    settings: &Settings,
    server: &ServerEntry,
    route: &Arc<ServerRoute>,
) -> Result<Connection, Failure> {
    let mode = match route.address {
        Address::Tcp(_) => settings.tls.mode,
        Address::Unix(_) => SslMode::Disable,
    };
    let (first, second) = match mode {
        SslMode::Disable => (TlsUse::Never, None),
        SslMode::Allow => (TlsUse::Never, Some(TlsUse::Always)),
        SslMode::Prefer => (TlsUse::IfOffered, Some(TlsUse::Never)),
        _ => (TlsUse::Always, None),
    };
    let (failure, other_kind_may_work) = match route.open(first).await {
        Ok(channel) => {
            let got_first_choice = channel.is_encrypted == (first != TlsUse::Never);
            match start_session(settings, server, route, channel).await {
                Ok(connection) => return Ok(connection),
                Err(failure) => {
                    let is_kind = failure.sqlstate() == Some(INVALID_AUTHORIZATION);
                    (failure, got_first_choice && is_kind)
                }
            }
        }
        Err(failure @ (Failure::Tls(_) | Failure::TlsFile { .. })) => (failure, true),
        Err(failure) => return Err(failure),
    };
    let Some(second) = second.filter(|_| other_kind_may_work) else {
        return Err(failure);
    };
    let outcome = match route.open(second).await {
        Ok(channel) => start_session(settings, server, route, channel).await,
        Err(later) => Err(later),
    };
    outcome.map_err(|later| match later {
        Failure::NoTls => failure,
        _ if later.to_string() == failure.to_string() => failure,
        _ => failure.then(later),
    })
}

async fn start_session(
    settings: &Settings,
    server: &ServerEntry,
    route: &Arc<ServerRoute>,
    channel: OpenStream,
) -> Result<Connection, Failure> {
    let mut wire = Wire::new(channel.stream);
    wire.queue(|out| frontend::startup_message(settings.startup_parameters(), out))?;
    authenticate(&mut wire, settings, server, channel.binding).await?;
    let mut key = None;
    loop {
        match receive_during_startup(&mut wire).await? {
            Message::BackendKeyData(body) => {
                key = Some(SessionKey { process_id: body.process_id(), secret: body.secret_key() });
            }
            Message::ReadyForQuery(_) => break,
            _ => return Err(Failure::unexpected("at the start of the session")),
        }
    }
    wire.allow_large_messages();
    let Some(server_version) = wire.status.major_version else {
        return Err(Failure::Protocol("it did not state its version".into()));
    };
    let encryption = if channel.is_encrypted { TlsUse::Always } else { TlsUse::Never };
    Ok(Connection {
        wire,
        server: server.clone(),
        canceller: Canceller { route: Arc::clone(route), encryption, key },
        server_version,
        state: SessionState::Idle,
    })
}
