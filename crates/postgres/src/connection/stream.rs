//! The messages inside a stream of physical replication.

use jiff::Timestamp;

use crate::Lsn;
use crate::wal::event::timestamp;

/// What the server sends.
pub struct StreamMessage<'a> {
    /// Where `wal` starts. A keepalive has none.
    pub start: Option<Lsn>,
    /// Empty in a keepalive.
    pub wal: &'a [u8],
    /// How far the server had WAL to send. In a keepalive, how far it has sent it.
    pub server_end: Lsn,
    /// By the server's clock.
    pub sent: Timestamp,
    /// Whether the server asks for a [`status_update`] now.
    pub wants_reply: bool,
}

impl<'a> StreamMessage<'a> {
    /// Gives nothing for one that is cut short, or of an unknown kind.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let (kind, mut rest) = message.split_first()?;
        let mut number = || Some(u64::from_be_bytes(*rest.split_off(..8)?.first_chunk()?));
        let start = match kind {
            b'w' => Some(Lsn(number()?)),
            b'k' => None,
            _ => return None,
        };
        let (server_end, sent) = (Lsn(number()?), timestamp(number()? as i64)?);
        let (wal, wants_reply) =
            if start.is_some() { (rest, false) } else { (&[][..], rest == [1]) };
        Some(Self { start, wal, server_end, sent, wants_reply })
    }
}

/// Says that all before `durable` is written and flushed, and that nothing is applied.
pub fn status_update(durable: Lsn, wants_reply: bool) -> Vec<u8> {
    let position = durable.0.to_be_bytes();
    [b"r", &position[..], &position, &[0; 16], &[wants_reply.into()]].concat()
}
