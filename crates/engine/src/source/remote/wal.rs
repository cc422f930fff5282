//! Streaming the backup's WAL, and releasing each segment once it has been fed.

use std::path::PathBuf;
use std::sync::OnceLock;

use postgres::connection::ReplicationEvent;
use postgres::internal::{Hazards, StreamMessage, status_update};
use postgres::label::Start;
use postgres::wal::{self, History, Segment};
use postgres::{Lsn, Timeline};
use store::internal::Provenance;
use store::repository::Fingerprint;
use store::{Kind, SourceKind};

use super::Remote;
use crate::error::During;
use crate::pipeline::{Feeder, Job};
use crate::session::Session;
use crate::source::hazards;
use crate::source::slot_limits::{SlotLimits, slot_name};
use crate::{Error, Result};

/// A second connection, with a temporary slot.
pub struct Channel<'a> {
    session: Session<'a>,
    limits: SlotLimits,
    slot: String,
    /// Where the slot began.
    held_from: Option<Lsn>,
}

impl<'a> Channel<'a> {
    /// Call it before the checkpoint, and [`Self::hold`] after.
    pub fn open(first: &Session<'a>) -> Result<Self> {
        let session = first.another().during(|| {
            message!(
                "the WAL needs a second connection\nhint: Raise max_wal_senders, or give -X none."
            )
        })?;
        let channel =
            Self { limits: SlotLimits::of(&session)?, session, slot: slot_name(), held_from: None };
        channel.create_slot()?;
        Ok(channel)
    }

    fn create_slot(&self) -> Result<()> {
        let create =
            format!("CREATE_REPLICATION_SLOT {} TEMPORARY PHYSICAL (RESERVE_WAL)", self.slot);
        self.session
            .rows(&create)
            .during(|| message!("could not create the temporary slot that keeps the backup's WAL"))
            .map(drop)
    }

    /// Makes the slot again if the checkpoint has ended it.
    pub fn hold(&mut self) -> Result<()> {
        if !self.limits.can_end_slot() {
            return Ok(());
        }
        let start = || {
            Ok::<_, Error>(
                self.session.row(&format!("READ_REPLICATION_SLOT {}", self.slot))?.parse(1)?,
            )
        };
        self.held_from = Some(start().or_else(|_| {
            self.session.reconnect()?;
            self.create_slot()?;
            start()
        })?);
        Ok(())
    }
}

struct Receiver<'r, 'f, 'p, 'a> {
    remote: &'r Remote<'r>,
    session: &'r Session<'r>,
    feeder: Feeder<'f, 'p, 'a>,
    /// Until it is given up.
    slot: Option<&'r str>,
    /// Where a slot that cannot move comes close to `max_slot_wal_keep_size`.
    give_up_at: Option<Lsn>,
    hazards: Hazards,
    provenance: Provenance,
    /// The one that `bytes` are the start of.
    segment: Segment,
    bytes: Vec<u8>,
}

/// Returns when it has all up to `ended`, with the tablespaces that this WAL creates, and what
/// it tells of the server.
pub fn stream(
    remote: &Remote<'_>,
    channel: &Channel<'_>,
    start: Start,
    ended: &OnceLock<Lsn>,
    feeder: Feeder<'_, '_, '_>,
) -> Result<(Vec<PathBuf>, Provenance)> {
    let segment =
        Segment { timeline: start.timeline, number: remote.segment_size.segment_of(start.lsn) };
    let kept_bytes = channel.limits.kept_bytes.filter(|_| remote.could_be_synchronous);
    let mut receiver = Receiver {
        remote,
        session: &channel.session,
        feeder,
        slot: Some(&channel.slot),
        give_up_at: kept_bytes
            .zip(channel.held_from)
            .map(|(bytes, from)| Lsn(from.0.saturating_add(bytes / 2))),
        hazards: Hazards::new(start.lsn),
        provenance: Provenance::default(),
        segment,
        bytes: Vec::new(),
    };
    // A standby may follow its primary onto a new timeline. The segment of the switch starts anew there.
    while let Some(timeline) =
        receiver.follow(ended).during(|| message!("the stream of WAL broke off"))?
    {
        if timeline <= receiver.segment.timeline {
            fail!(
                Server,
                "the server says that timeline {timeline} follows {}",
                receiver.segment.timeline
            );
        }
        receiver.segment.timeline = timeline;
        receiver.bytes.clear();
    }
    let start = remote.segment_size.start_of(receiver.segment.number);
    if let Some(rest) =
        ended.get().and_then(|end| end.0.checked_sub(start.0)).filter(|rest| *rest > 0)
    {
        receiver.bytes.truncate(rest as usize);
        receiver.feed_segment()?;
    }
    receiver.feeder.settle()?;
    Ok((receiver.hazards.created_tablespaces(), receiver.provenance))
}

impl Receiver<'_, '_, '_, '_> {
    fn position(&self) -> Lsn {
        Lsn(self.remote.segment_size.start_of(self.segment.number).0 + self.bytes.len() as u64)
    }

    /// A primary ends a backup by switching segments, and others count on that one being whole.
    fn has_all(&self, end: Lsn) -> bool {
        let whole = self.remote.segment_size.start_of(self.segment.number);
        end <= if self.remote.kind == SourceKind::Primary { whole } else { self.position() }
    }

    /// Streams one timeline. Returns the next, if this one ends too early.
    fn follow(&mut self, ended: &OnceLock<Lsn>) -> Result<Option<Timeline>> {
        let (session, timeline) = (self.session, self.segment.timeline);
        if timeline != Timeline(1) {
            let row = session.row(&format!("TIMELINE_HISTORY {timeline}"))?;
            self.feed(
                &History::file_name(timeline),
                row.bytes(1).unwrap_or_default().into(),
                true,
            )?;
        }
        self.start_replication()?;
        while !ended.get().is_some_and(|end| self.has_all(*end)) {
            match session.poll_event()? {
                Some(ReplicationEvent::Data(message)) if message.first() == Some(&b'w') => {
                    self.receive(&message)?;
                    if self.give_up_at.is_some_and(|lsn| lsn < self.position()) {
                        self.give_up_slot()?;
                    }
                }
                // The slot is older than the backup.
                Some(ReplicationEvent::CopyStart) => self.release()?,
                Some(ReplicationEvent::CopyDone) => session.send(None)?,
                Some(ReplicationEvent::Row(row)) => {
                    return session.rest().and_then(|_| Ok(Some(Timeline(row.parse(0)?))));
                }
                Some(ReplicationEvent::Complete | ReplicationEvent::Ready) => {
                    fail!(Server, "the server ended it, as it does when it shuts down")
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn start_replication(&self) -> Result<()> {
        let slot = self.slot.map(|name| format!("SLOT {name}")).unwrap_or_default();
        let (position, timeline) = (self.position(), self.segment.timeline);
        self.session
            .command(&format!("START_REPLICATION {slot} PHYSICAL {position} TIMELINE {timeline}"))
    }

    /// The server would end the stream with the slot. Without one, it keeps the WAL since its last
    /// checkpoint, which is enough while we keep up.
    fn give_up_slot(&mut self) -> Result<()> {
        self.give_up_at = None;
        self.session.send(None)?;
        self.session.rest()?;
        if let Some(slot) = self.slot.take() {
            self.session.rows(&format!("DROP_REPLICATION_SLOT {slot}"))?;
        }
        self.start_replication()
    }

    fn receive(&mut self, message: &[u8]) -> Result<()> {
        let Some(StreamMessage { start: Some(start), wal: mut data, sent, .. }) =
            StreamMessage::parse(message)
        else {
            fail!(Server, "a message is cut short")
        };
        if start != self.position() {
            fail!(Server, "the server sent {start} in place of {}", self.position());
        }
        self.provenance.server_time = Some(sent);
        let size = self.remote.segment_size.bytes() as usize;
        while !data.is_empty() {
            if self.bytes.is_empty() {
                self.bytes = blockio::roomy_vec(size);
            }
            self.bytes.extend(
                data.split_off(..data.len().min(size - self.bytes.len()))
                    .expect("it has that many"),
            );
            if self.bytes.len() == size {
                self.feed_segment()?;
                self.release()?;
            }
        }
        Ok(())
    }

    /// The slot moves with the position that is reported as flushed.
    fn release(&self) -> Result<()> {
        if self.remote.could_be_synchronous {
            return Ok(());
        }
        self.session.send(Some(&status_update(self.position(), false)))
    }

    /// Fills it up with zeros if it is not whole.
    fn feed_segment(&mut self) -> Result<()> {
        let (size, mut bytes) = (self.remote.segment_size, std::mem::take(&mut self.bytes));
        let is_whole = bytes.len() as u64 == size.bytes();
        wal::check_header(&bytes, self.segment.number, size, self.remote.system_identifier)
            .during(|| message!("the second connection may have reached another server"))?;
        self.hazards.read(size.start_of(self.segment.number), &bytes);
        hazards::refuse_copy(self.hazards.broken_copy())?;
        if is_whole {
            self.provenance.add_segment(self.segment.file_name(size), Fingerprint::of(&bytes));
        }
        bytes.resize(size.bytes() as usize, 0);
        self.feed(&self.segment.file_name(size), bytes, is_whole)?;
        self.segment = self.segment.next();
        Ok(())
    }

    /// Archiving a finished file is the source's job, and a restored server must not do it again.
    fn feed(&mut self, name: &str, bytes: Vec<u8>, is_finished: bool) -> Result<()> {
        let job = |path: String, bytes| Job::bytes(self.remote.entry(path, Kind::file(0)), bytes);
        self.feeder.feed(job(format!("pg_wal/{name}"), bytes))?;
        if is_finished {
            self.feeder.feed(job(format!("pg_wal/archive_status/{name}.done"), Vec::new()))?;
        }
        Ok(())
    }
}
