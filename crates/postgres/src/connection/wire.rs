//! Messages over a stream. This layer knows nothing of queries.
//!
//! All progress is kept in the two buffers: a future may be dropped at any point without losing
//! a byte in either direction.

use std::{io, mem};

use bytes::BytesMut;
use postgres_protocol::message::backend::{Header, Message, ParameterStatusBody};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::error::{Failure, ServerReport};

/// Whatever answers on the port must not cost much memory before it has authenticated us.
const STARTUP_MESSAGE_BYTES_MAX: usize = 64 << 10;
const MESSAGE_BYTES_MAX: usize = 256 << 20;
const READ_BYTES_MIN: usize = 16 << 10;
/// A backup comes in messages of 32 KiB, too small to read one by one.
const READ_BYTES_MAX: usize = 512 << 10;
const WARNINGS_MAX: usize = 100;

pub(super) trait Transport: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Transport for T {}
pub(super) type SocketStream = Box<dyn Transport>;

/// What the server has said about the session.
#[derive(Default)]
pub(super) struct SessionStatus {
    pub(super) major_version: Option<u32>,
    pub(super) is_standby: bool,
    pub(super) defaults_to_read_only: bool,
}

pub(super) struct Wire {
    stream: SocketStream,
    incoming: BytesMut,
    outgoing: BytesMut,
    message_bytes_max: usize,
    warnings: Vec<String>,
    warnings_dropped: u64,
    pub(super) status: SessionStatus,
}

impl Wire {
    pub(super) fn new(stream: SocketStream) -> Self {
        Self {
            stream,
            incoming: BytesMut::new(),
            outgoing: BytesMut::new(),
            message_bytes_max: STARTUP_MESSAGE_BYTES_MAX,
            warnings: Vec::new(),
            warnings_dropped: 0,
            status: SessionStatus::default(),
        }
    }

    pub(super) fn allow_large_messages(&mut self) {
        self.message_bytes_max = MESSAGE_BYTES_MAX;
    }

    /// Adds a whole message, or nothing, to what the next [`Self::receive`] sends first.
    pub(super) fn queue(
        &mut self,
        encode: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> Result<(), Failure> {
        let length = self.outgoing.len();
        encode(&mut self.outgoing).map_err(|cause| {
            self.outgoing.truncate(length);
            Failure::Unsendable(cause)
        })
    }

    pub(super) async fn send_queued(&mut self) -> Result<(), Failure> {
        if let Err(cause) = self.flush().await {
            // A server that has hung up has usually said why, and that is still there to read.
            use io::ErrorKind::{BrokenPipe, ConnectionReset};
            if !matches!(cause.kind(), BrokenPipe | ConnectionReset) {
                return Err(Failure::Lost(cause));
            }
        }
        Ok(())
    }

    /// The next message, other than those that may come at any time.
    pub(super) async fn receive(&mut self) -> Result<Message, Failure> {
        self.send_queued().await?;
        loop {
            let mut frame = self.read_frame().await?;
            // The parser lacks CopyBothResponse, which has the body of CopyOutResponse.
            if frame[0] == b'W' {
                frame[0] = b'H';
            }
            match Message::parse(&mut frame).map_err(Failure::malformed)? {
                Some(Message::NoticeResponse(body)) => {
                    self.note(&ServerReport::new(body.fields())?)
                }
                Some(Message::ParameterStatus(body)) => self.update_status(&body),
                Some(Message::NotificationResponse(_)) => {}
                Some(message) => return Ok(message),
                None => return Err(Failure::Protocol("incomplete message".into())),
            }
        }
    }

    pub(super) fn take_warnings(&mut self) -> Vec<String> {
        let mut warnings = mem::take(&mut self.warnings);
        match mem::take(&mut self.warnings_dropped) {
            0 => {}
            count => warnings.push(format!("{count} more warnings are in the server's log")),
        }
        warnings
    }

    /// Says goodbye and waits for the server to hang up.
    pub(super) async fn terminate(&mut self) {
        frontend::terminate(&mut self.outgoing);
        if self.flush().await.is_ok() {
            let _ = tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await;
        }
    }

    async fn flush(&mut self) -> io::Result<()> {
        self.stream.write_all_buf(&mut self.outgoing).await?;
        self.stream.flush().await
    }

    async fn read_frame(&mut self) -> Result<BytesMut, Failure> {
        loop {
            if let Some(header) = Header::parse(&self.incoming).map_err(Failure::malformed)? {
                // The length counts itself but not the tag.
                let frame_bytes = header.len() as usize + 1;
                if frame_bytes > self.message_bytes_max {
                    return Err(Failure::Protocol(format!(
                        "a message of {frame_bytes} bytes exceeds the limit of {}",
                        self.message_bytes_max
                    )));
                }
                if self.incoming.len() >= frame_bytes {
                    return Ok(self.incoming.split_to(frame_bytes));
                }
            }
            if self.incoming.capacity() - self.incoming.len() < READ_BYTES_MIN {
                self.incoming.reserve(READ_BYTES_MAX.min(self.message_bytes_max));
            }
            match self.stream.read_buf(&mut self.incoming).await {
                Ok(1..) => {}
                Err(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => {
                    return Err(Failure::Lost(cause));
                }
                _ => return Err(Failure::Lost(io::Error::other("the server closed it"))),
            }
        }
    }

    fn note(&mut self, notice: &ServerReport) {
        if notice.is_warning && self.warnings.len() < WARNINGS_MAX {
            self.warnings.push(notice.to_string());
        } else if notice.is_warning {
            self.warnings_dropped += 1;
        }
    }

    fn update_status(&mut self, body: &ParameterStatusBody) {
        let (Ok(name), Ok(value)) = (body.name(), body.value()) else {
            return;
        };
        match name {
            "server_version" => {
                let digits = value.split(|c: char| !c.is_ascii_digit()).next();
                self.status.major_version = digits.and_then(|digits| digits.parse().ok());
            }
            "in_hot_standby" => self.status.is_standby = value == "on",
            "default_transaction_read_only" => self.status.defaults_to_read_only = value == "on",
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::connection::Row;

    /// Reads `input` to its end, and returns the failure that is bound to come.
    fn consume(input: Vec<u8>) -> Failure {
        let stream = tokio::io::join(io::Cursor::new(input), tokio::io::sink());
        let mut wire = Wire::new(Box::new(stream));
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        runtime.unwrap().block_on(async {
            loop {
                match wire.receive().await {
                    Ok(Message::DataRow(body)) => drop(Row::new(&body)),
                    Ok(Message::ErrorResponse(body)) => drop(ServerReport::new(body.fields())),
                    Ok(_) => {}
                    Err(failure) => return failure,
                }
            }
        })
    }

    #[test]
    fn another_protocol_is_refused_at_its_first_bytes() {
        let failure = consume(b"HTTP/1.1 400 Bad Request\r\n".to_vec()).to_string();
        assert!(failure.contains("exceeds the limit of 65536"), "{failure}");
    }

    proptest! {
        #[test]
        fn any_input_ends_in_an_error_without_control_codes(
            frames in prop::collection::vec(
                ("[RSKZTDCENAW\n]", prop::collection::vec(prop_oneof![0..3u8, any::<u8>()], 0..24)),
                0..4,
            ),
            tail in prop::collection::vec(any::<u8>(), 0..8),
        ) {
            let mut input = Vec::new();
            for (tag, body) in frames {
                input.extend(tag.bytes());
                input.extend((body.len() as u32 + 4).to_be_bytes());
                input.extend(body);
            }
            input.extend(tail);
            let text = consume(input).to_string();
            let text = text.replace("\ndetail: ", "").replace("\nhint: ", "");
            prop_assert!(!text.contains(char::is_control));
        }
    }
}
