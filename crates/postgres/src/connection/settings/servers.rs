//! The settings that say which servers to try and how to reach them.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::path::Path;
use std::time::Duration;

use socket2::TcpKeepalive;

use super::conninfo::is_space;
use super::{Defaults, KeywordValues, Password, SettingsProblem};

const DEFAULT_PORT: u16 = 5432;

#[derive(Clone, Debug)]
pub(crate) struct ServerEntry {
    /// A name, an address or a socket directory. Empty only beside a `hostaddr`.
    pub(crate) host: String,
    pub(crate) hostaddr: Option<IpAddr>,
    pub(crate) port: u16,
    /// From the password file.
    pub(super) password: Option<Password>,
}

impl ServerEntry {
    pub(crate) fn socket_path(&self) -> Option<String> {
        let is_socket = self.hostaddr.is_none() && self.host.starts_with(['/', '@']);
        is_socket.then(|| format!("{}/.s.PGSQL.{}", self.host, self.port))
    }
}

impl fmt::Display for ServerEntry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = self.socket_path() {
            return write!(formatter, "socket {path:?}");
        }
        let host = match self.hostaddr {
            Some(address) => address.to_string(),
            None => self.host.escape_debug().to_string(),
        };
        match host.contains(':') {
            true => write!(formatter, "[{host}]:{}", self.port),
            false => write!(formatter, "{host}:{}", self.port),
        }
    }
}

/// libpq has this compiled in: the first by distributions, the second by PostgreSQL itself.
pub(super) fn system_socket_directory() -> &'static str {
    let packaged = "/var/run/postgresql";
    if Path::new(packaged).is_dir() { packaged } else { "/tmp" }
}

/// Pairs up the lists in `host`, `hostaddr` and `port`. An empty item means the default.
pub(super) fn list(
    values: &KeywordValues,
    defaults: &Defaults,
) -> Result<Vec<ServerEntry>, SettingsProblem> {
    let items = |keyword| values.get(keyword).map_or(Vec::new(), |text| text.split(',').collect());
    let (hosts, addresses, mut ports) = (items("host"), items("hostaddr"), items("port"));
    let count = hosts.len().max(addresses.len()).max(1);
    if !hosts.is_empty() && !addresses.is_empty() && hosts.len() != addresses.len() {
        return Err(values.invalid("hostaddr", "one address for each host"));
    }
    if let [port] = ports[..] {
        ports = vec![port; count];
    } else if !ports.is_empty() && ports.len() != count {
        return Err(values.invalid("port", "one port, or one for each host"));
    }
    let server = |index: usize| {
        let [host, address, port] = [&hosts, &addresses, &ports]
            .map(|list| list.get(index).filter(|text| !text.is_empty()));
        let hostaddr = address.map(|text| text.parse::<IpAddr>()).transpose();
        let hostaddr = hostaddr.map_err(|_| values.invalid("hostaddr", "a numeric address"))?;
        let port = port.map(|text| text.trim_matches(is_space).parse::<NonZeroU16>()).transpose();
        let port = port.map_err(|_| values.invalid("port", "a number from 1 to 65535"))?;
        let host = match (host, hostaddr) {
            (Some(host), _) => host,
            (None, Some(_)) => "",
            (None, None) => defaults.host.as_deref().unwrap_or_else(|| system_socket_directory()),
        };
        Ok(ServerEntry {
            host: host.to_owned(),
            hostaddr,
            port: port.map(u16::from).or(defaults.port).unwrap_or(DEFAULT_PORT),
            password: None,
        })
    };
    (0..count).map(server).collect()
}

/// `target_session_attrs`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum SessionAttrs {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

impl SessionAttrs {
    pub(super) fn new(values: &KeywordValues) -> Result<Self, SettingsProblem> {
        let choices = [
            ("any", Self::Any),
            ("read-write", Self::ReadWrite),
            ("read-only", Self::ReadOnly),
            ("primary", Self::Primary),
            ("standby", Self::Standby),
            ("prefer-standby", Self::PreferStandby),
        ];
        Ok(values.choice("target_session_attrs", &choices)?.unwrap_or(Self::Any))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct SocketSettings {
    pub(crate) keepalive: Option<TcpKeepalive>,
    pub(crate) user_timeout: Option<Duration>,
    pub(crate) required_peer: Option<String>,
}

impl SocketSettings {
    pub(super) fn new(values: &KeywordValues) -> Result<Self, SettingsProblem> {
        // The kernel's limits, which it would report only as "invalid argument".
        let at_most = |keyword, max: u32| match values.positive(keyword)? {
            Some(number) if number > max.into() => {
                Err(values.invalid(keyword, &format!("at most {max}")))
            }
            number => Ok(number),
        };
        let mut keepalive = TcpKeepalive::new();
        if let Some(seconds) = at_most("keepalives_idle", 32767)? {
            keepalive = keepalive.with_time(Duration::from_secs(seconds));
        }
        if let Some(seconds) = at_most("keepalives_interval", 32767)? {
            keepalive = keepalive.with_interval(Duration::from_secs(seconds));
        }
        if let Some(count) = at_most("keepalives_count", 127)? {
            keepalive = keepalive.with_retries(count as u32);
        }
        Ok(Self {
            keepalive: (values.integer("keepalives")? != Some(0)).then_some(keepalive),
            user_timeout: values.positive("tcp_user_timeout")?.map(Duration::from_millis),
            required_peer: values.get("requirepeer").map(str::to_owned),
        })
    }
}
