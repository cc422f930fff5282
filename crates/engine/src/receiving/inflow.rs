//! One stream of WAL: what is stored when, and what may be reported as durable.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use postgres::connection::ReplicationEvent;
use postgres::internal::{StreamMessage, status_update};
use postgres::wal::{self, FileName, Segment, SegmentNumber};
use postgres::{Lsn, Timeline};
use store::internal::{Commit, LogWriter, ReceivedSegment, remove_logs};
use store::repository::Fingerprint;

use super::{Reception, StreamPlan, WalReceiver};
use crate::Result;
use crate::error::During;

/// How long WAL may wait for its sync while no commit does.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
const STATUS_INTERVAL: Duration = Duration::from_secs(5);
/// How often the log says that an idle server has no more.
const IDLE_NOTE_INTERVAL: Duration = Duration::from_secs(30);
const SILENCE_MAX: Duration = Duration::from_secs(30);

/// One stream, from the start of a segment on.
pub struct Inflow<'a> {
    receiver: &'a WalReceiver<'a>,
    plan: &'a mut StreamPlan,
    reception: &'a mut Reception,
    segment: Segment,
    /// Where a detour ends. It has no slot and reports nothing, since earlier WAL may still be lacking.
    end: Option<SegmentNumber>,
    /// The start of `segment`.
    bytes: Vec<u8>,
    log: Option<LogWriter>,
    /// What this stream may report, if anything yet.
    durable: Option<Lsn>,
    /// By the server's clock: the last message, and the last at which it had no more WAL.
    last_sent: Timestamp,
    complete_until: Timestamp,
    is_caught_up: bool,
    last_sync: Option<Instant>,
}

impl<'a> Inflow<'a> {
    pub fn new(
        receiver: &'a WalReceiver<'a>,
        plan: &'a mut StreamPlan,
        reception: &'a mut Reception,
        segment: Segment,
    ) -> Self {
        Self {
            receiver,
            complete_until: plan.complete_until(segment),
            plan,
            reception,
            segment,
            end: None,
            bytes: Vec::new(),
            log: None,
            durable: None,
            last_sent: Timestamp::UNIX_EPOCH,
            is_caught_up: false,
            last_sync: None,
        }
    }

    /// Makes it a detour.
    pub fn ending_at(self, end: SegmentNumber) -> Self {
        Self { end: Some(end), ..self }
    }

    /// Whether any WAL has come since it began at `first`.
    pub fn has_moved_from(&self, first: Segment) -> bool {
        self.segment != first || !self.bytes.is_empty()
    }

    fn position(&self) -> Lsn {
        Lsn(self.receiver.sender.size.start_of(self.segment.number).0 + self.bytes.len() as u64)
    }

    fn has_ended(&self) -> bool {
        self.end == Some(self.segment.number)
    }

    /// Streams one timeline, and returns the segment that the next one starts in, or that a detour ends at.
    pub fn run(&mut self) -> Result<Segment> {
        let (sender, session) = (self.receiver.sender, &self.receiver.sender.session);
        self.plan.add_history(self.segment.timeline, sender)?;
        sender.start(self.position(), self.segment.timeline, self.end.is_none())?;
        let (mut last_heard, mut last_status, mut is_copying) =
            (Instant::now(), None::<Instant>, false);
        loop {
            let is_urgent = self.receiver.is_synchronous && self.is_caught_up && self.has_news();
            let event = if is_urgent { session.ready_event()? } else { session.poll_event()? };
            let (is_drained, mut owes_status) = (event.is_none(), false);
            match event {
                Some(ReplicationEvent::CopyStart) => is_copying = true,
                Some(ReplicationEvent::Data(message)) => {
                    owes_status = self.take(&message)?;
                    if self.has_ended() {
                        return Ok(self.segment);
                    }
                }
                Some(ReplicationEvent::CopyDone) => {
                    is_copying = false;
                    self.sync()?;
                    session.send(None)?;
                }
                Some(ReplicationEvent::Row(row)) => {
                    let (timeline, fork) = (Timeline(row.parse(0)?), row.parse(1)?);
                    if timeline <= self.segment.timeline {
                        fail!(
                            Server,
                            "the server says that timeline {timeline} follows {}",
                            self.segment.timeline
                        );
                    }
                    session.rest()?;
                    return Ok(Segment { timeline, number: sender.size.segment_of(fork) });
                }
                Some(ReplicationEvent::Complete | ReplicationEvent::Ready) => {
                    fail!(Server, "the server has shut down")
                }
                None if last_heard.elapsed() > SILENCE_MAX => {
                    fail!(Server, "the server does not answer")
                }
                None => {}
            }
            let interval = if self.has_news() { SYNC_INTERVAL } else { IDLE_NOTE_INTERVAL };
            let is_due =
                self.last_sync.map_or(self.is_caught_up, |last| last.elapsed() >= interval);
            if is_due || owes_status || is_urgent && is_drained {
                self.sync()?;
                owes_status = true;
            }
            let asks = last_status.is_none_or(|last| last.elapsed() >= STATUS_INTERVAL);
            if is_copying && (owes_status || asks) {
                session.send(Some(&status_update(self.durable.unwrap_or(Lsn(0)), asks)))?;
                last_status = asks.then(Instant::now).or(last_status);
            }
            // After our own work, whose time is not the server's silence.
            last_heard = if is_drained { last_heard } else { Instant::now() };
        }
    }

    /// Whether a sync would make more durable.
    fn has_news(&self) -> bool {
        self.bytes.len() > self.log.as_ref().map_or(0, LogWriter::bytes) && self.may_store()
    }

    /// Not while the repository has more of this segment, which is still to be compared.
    fn may_store(&self) -> bool {
        let earlier = self.plan.received.get(&self.segment);
        !self.plan.is_archived(self.segment)
            && earlier.is_none_or(|it| it.prefix().bytes <= self.bytes.len())
    }

    /// Returns whether the server has to be told at once what is durable.
    fn take(&mut self, message: &[u8]) -> Result<bool> {
        let (sender, size) = (self.receiver.sender, self.receiver.sender.size.bytes() as usize);
        let StreamMessage { start, mut wal, server_end, sent, mut wants_reply } =
            StreamMessage::parse(message)
                .ok_or_else(|| error!(Server, "a message is cut short"))?;
        if let Some(start) = start.filter(|start| *start != self.position()) {
            fail!(Server, "the server sent {start} in place of {}", self.position());
        }
        let end = Lsn(self.position().0 + wal.len() as u64);
        // A keepalive names only what was sent, which may be less than the server has.
        self.is_caught_up = end >= server_end.max(sender.end)
            && self.segment.timeline >= sender.history.timeline()
            && (start.is_some() || self.is_caught_up || end == sender.end);
        self.last_sent = sent;
        if self.is_caught_up {
            self.complete_until = sent;
        }
        while !wal.is_empty() {
            if self.bytes.is_empty() {
                self.bytes = blockio::roomy_vec(size);
                // The log tells the server's `wal-push` to let us go first.
                if sender.pushes && self.may_store() {
                    self.open_log()?;
                }
            }
            self.bytes.extend(
                wal.split_off(..wal.len().min(size - self.bytes.len())).expect("it has that many"),
            );
            if self.bytes.len() == size {
                self.finish_segment()?;
                wants_reply = true;
                if self.has_ended() {
                    return Ok(false);
                }
            }
        }
        match self.plan.received.get(&self.segment) {
            Some(earlier) if self.is_caught_up && !self.may_store() && !sender.is_standby => {
                Err(stranger(earlier))
            }
            // One that shuts down would ask for ever until we confirm what it has sent.
            Some(_) if start.is_none() && wants_reply && end >= server_end && !self.may_store() => {
                fail!(Server, "the standby is behind the WAL that the repository has")
            }
            _ => Ok(wants_reply),
        }
    }

    /// Before the first byte of a segment is stored.
    fn admit(&mut self) -> Result<()> {
        let WalReceiver { sender, archive, .. } = self.receiver;
        if !self.bytes.is_empty() {
            wal::check_header(
                &self.bytes,
                self.segment.number,
                sender.size,
                sender.system_identifier,
            )
            .during(|| message!("the server has sent WAL that is not its own"))?;
        }
        if let Some(earlier) = self.plan.received.remove(&self.segment) {
            let prefix = earlier.prefix();
            if self.bytes.get(..prefix.bytes).map(Fingerprint::of) != Some(prefix.fingerprint) {
                return Err(stranger(&earlier));
            }
        }
        for (history, born) in
            self.plan.take_histories(self.segment.timeline, &self.bytes, self.last_sent)
        {
            archive(&FileName::of_history(history.timeline()), history.text.into_bytes(), born)?;
        }
        Ok(())
    }

    fn open_log(&mut self) -> Result<()> {
        let WalReceiver { sender, repository, recipients, task, .. } = self.receiver;
        if self.log.is_none() {
            let name = FileName::of_segment(self.segment, sender.size);
            self.log =
                Some(LogWriter::create(&repository.borrow(), &name, recipients, &task.stop)?);
        }
        Ok(())
    }

    fn sync(&mut self) -> Result<()> {
        let WalReceiver { sender, repository, task, .. } = self.receiver;
        self.last_sync = Some(Instant::now());
        if !self.may_store() || !self.has_news() && !self.is_caught_up {
            return Ok(());
        }
        if self.log.as_ref().is_none_or(|log| log.bytes() == 0) {
            self.admit()?;
        }
        self.open_log()?;
        let log = self.log.as_mut().expect("it was opened");
        log.sync(&self.bytes, self.complete_until)?;
        let own = (self.segment, log.id());
        if let Some(old) =
            self.reception.log.replace(own).filter(|old| old.0 == own.0 && *old != own)
        {
            // One that stays does no harm.
            let _ = remove_logs(
                &repository.borrow(),
                sender.size,
                |segment, log| (segment, log) == old,
                &task.stop,
            );
        }
        self.note_durable();
        Ok(())
    }

    fn finish_segment(&mut self) -> Result<()> {
        let WalReceiver { sender, archive, .. } = self.receiver;
        self.admit()?;
        // While we catch up, only the commits tell how far we are.
        let last = (!self.is_caught_up).then(|| Commit::last_in(&self.bytes)).flatten();
        self.complete_until =
            last.map_or(self.complete_until, |it| it.time.max(self.complete_until));
        let (name, is_new) =
            (FileName::of_segment(self.segment, sender.size), !self.plan.is_archived(self.segment));
        self.log = None;
        archive(&name, std::mem::take(&mut self.bytes), self.complete_until)?;
        self.reception.segments += u64::from(is_new);
        self.segment = self.segment.next();
        self.note_durable();
        Ok(())
    }

    fn note_durable(&mut self) {
        if self.end.is_none() {
            self.durable = Some(self.position());
            self.reception.durable = self.durable;
        }
    }
}

fn stranger(earlier: &ReceivedSegment) -> crate::Error {
    error!(
        Refused,
        "the repository has WAL that this server has not written, in {:?}\nhint: Check whether this is production, and not a copy of it.",
        earlier.path()
    )
}
