//! Interrupting a query, which takes a second connection.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::error::{Error, Failure};
use super::route::{ServerRoute, TlsUse};

const CANCEL_PATIENCE: Duration = Duration::from_secs(10);

/// Names a session to the server, and proves that it is ours.
#[derive(Clone, Copy)]
pub(super) struct SessionKey {
    pub(super) process_id: i32,
    pub(super) secret: i32,
}

/// Interrupts the queries of one [`Connection`](super::Connection).
#[derive(Clone)]
pub struct Canceller {
    pub(super) route: Arc<ServerRoute>,
    /// The key travels under TLS if the session does.
    pub(super) encryption: TlsUse,
    pub(super) key: Option<SessionKey>,
}

impl Canceller {
    /// Asks the server to cancel the current query, which then fails with SQLSTATE 57014.
    /// Does nothing to a session that is idle or gone.
    pub async fn cancel(&self) -> Result<(), Error> {
        let outcome = tokio::time::timeout(CANCEL_PATIENCE, self.send_request()).await;
        Ok(outcome.unwrap_or(Err(Failure::CancelTimeout))?)
    }

    async fn send_request(&self) -> Result<(), Failure> {
        let Some(key) = self.key else {
            return Err(Failure::Protocol("no key to cancel queries with".into()));
        };
        let mut stream = self.route.open(self.encryption).await?.stream;
        let mut request = BytesMut::new();
        frontend::cancel_request(key.process_id, key.secret, &mut request);
        stream.write_all(&request).await.map_err(Failure::Lost)?;
        stream.flush().await.map_err(Failure::Lost)?;
        // The server hangs up once it has acted. Returning earlier could cancel the next query.
        let _ = stream.read_u8().await;
        Ok(())
    }
}

impl fmt::Debug for Canceller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Canceller").finish_non_exhaustive()
    }
}
