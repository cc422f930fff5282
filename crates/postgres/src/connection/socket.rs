//! From a host to an open socket.

use std::io;
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net;

use nix::unistd::{Uid, User};
use socket2::SockRef;
use tokio::net::{TcpStream, UnixStream};

use super::error::Failure;
use super::settings::{ServerEntry, SocketSettings};
use super::wire::SocketStream;

#[derive(Clone, Debug)]
pub(super) enum Address {
    Tcp(SocketAddr),
    /// A path, or `@` and a name in the abstract namespace.
    Unix(String),
}

/// The addresses to try for `server`, in order.
pub(super) async fn resolve(server: &ServerEntry) -> Result<Vec<Address>, Failure> {
    if let Some(path) = server.socket_path() {
        return Ok(vec![Address::Unix(path)]);
    }
    if let Some(ip) = server.hostaddr {
        return Ok(vec![Address::Tcp((ip, server.port).into())]);
    }
    let found = tokio::net::lookup_host((server.host.as_str(), server.port)).await;
    Ok(found.map_err(Failure::Resolve)?.map(Address::Tcp).collect())
}

pub(super) async fn open(
    address: &Address,
    settings: &SocketSettings,
) -> Result<SocketStream, Failure> {
    match address {
        Address::Tcp(address) => {
            let stream = open_tcp(*address, settings).await;
            Ok(Box::new(stream.map_err(Failure::Unreachable)?))
        }
        Address::Unix(path) => {
            let stream = open_unix(path).await.map_err(Failure::Unreachable)?;
            if let Some(wanted) = &settings.required_peer {
                check_peer(&stream, wanted)?;
            }
            Ok(Box::new(stream))
        }
    }
}

async fn open_tcp(address: SocketAddr, settings: &SocketSettings) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let socket = SockRef::from(&stream);
    if let Some(keepalive) = &settings.keepalive {
        socket.set_tcp_keepalive(keepalive)?;
    }
    if settings.user_timeout.is_some() {
        socket.set_tcp_user_timeout(settings.user_timeout)?;
    }
    Ok(stream)
}

async fn open_unix(path: &str) -> io::Result<UnixStream> {
    let address = match path.strip_prefix('@') {
        Some(name) => net::SocketAddr::from_abstract_name(name)?,
        None => net::SocketAddr::from_pathname(path)?,
    };
    UnixStream::connect_addr(&address.into()).await
}

fn check_peer(stream: &UnixStream, wanted: &str) -> Result<(), Failure> {
    let uid = stream.peer_cred().map_err(Failure::Lost)?.uid();
    match User::from_uid(Uid::from_raw(uid)).ok().flatten() {
        Some(user) if user.name == wanted => Ok(()),
        user => Err(Failure::WrongPeer {
            wanted: wanted.to_owned(),
            found: user.map_or_else(|| uid.to_string(), |user| user.name),
        }),
    }
}
