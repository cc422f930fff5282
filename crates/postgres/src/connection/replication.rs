//! Commands whose answer is more than rows: several result sets, and copies in either direction.

use bytes::Bytes;
use postgres_protocol::message::{backend::Message, frontend};

use super::error::{Failure, ServerReport};
use super::{Connection, Error, Row, SessionState};

/// One step of an answer.
#[derive(Debug)]
pub enum ReplicationEvent {
    /// One row of a result set.
    Row(Row),
    /// The end of a result set, or of a command.
    Complete,
    /// A copy begins.
    CopyStart,
    /// One message of it.
    Data(Bytes),
    /// The server's side of it has ended.
    CopyDone,
    /// The answer has ended.
    Ready,
}

impl Connection {
    /// The future may be dropped at any point.
    pub async fn event(&mut self) -> Result<ReplicationEvent, Error> {
        loop {
            let message =
                self.wire.receive().await.inspect_err(|_| self.state = SessionState::Broken)?;
            return Ok(match message {
                Message::RowDescription(_) => continue,
                Message::DataRow(body) => ReplicationEvent::Row(Row::new(&body)?),
                Message::CommandComplete(_) => ReplicationEvent::Complete,
                Message::CopyInResponse(_) | Message::CopyOutResponse(_) => {
                    ReplicationEvent::CopyStart
                }
                Message::CopyData(body) => ReplicationEvent::Data(body.into_bytes()),
                Message::CopyDone => ReplicationEvent::CopyDone,
                Message::ErrorResponse(body) => {
                    return Err(Failure::Server(ServerReport::new(body.fields())?).into());
                }
                Message::ReadyForQuery(_) => {
                    self.state = SessionState::Idle;
                    ReplicationEvent::Ready
                }
                _ => return Err(Failure::unexpected("in answer to a replication command").into()),
            });
        }
    }

    /// Sends one message of a copy, or with `None` ends our side of it.
    pub async fn send(&mut self, data: Option<&[u8]>) -> Result<(), Error> {
        self.wire.queue(|out| {
            match data {
                Some(data) => frontend::CopyData::new(data)?.write(out),
                None => frontend::copy_done(out),
            }
            Ok(())
        })?;
        Ok(self.wire.send_queued().await?)
    }
}
