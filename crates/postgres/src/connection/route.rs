//! The way to one address of a server.

use super::error::Failure;
use super::settings::{SocketSettings, TlsSettings};
use super::socket::{self, Address};
use super::tls::{self, OpenStream};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum TlsUse {
    Never,
    IfOffered,
    Always,
}

/// All that it takes to reach one address, and to reach it again for a cancel request.
pub(super) struct ServerRoute {
    pub(super) address: Address,
    pub(super) host: String,
    pub(super) socket: SocketSettings,
    pub(super) tls: TlsSettings,
}

impl ServerRoute {
    pub(super) async fn open(&self, encryption: TlsUse) -> Result<OpenStream, Failure> {
        let stream = socket::open(&self.address, &self.socket).await?;
        let (Address::Tcp(address), false) = (&self.address, encryption == TlsUse::Never) else {
            return Ok(OpenStream::plain(stream));
        };
        let channel = tls::negotiate(stream, &self.tls, &self.host, address.ip()).await?;
        if encryption == TlsUse::Always && !channel.is_encrypted {
            return Err(Failure::NoTls);
        }
        Ok(channel)
    }
}
