//! The server at the other end of a stream of WAL.

use postgres::internal::Version;
use postgres::wal::SegmentSize;
use postgres::{Lsn, SystemIdentifier, Timeline};
use store::repository::Source;

use crate::Result;
use crate::error::During;
use crate::history::HistoryFile;
use crate::session::Session;

/// A server as it was when we came.
pub struct WalSender<'a> {
    pub session: Session<'a>,
    pub slot: String,
    pub system_identifier: SystemIdentifier,
    pub size: SegmentSize,
    /// That of the timeline that it was on.
    pub history: HistoryFile,
    /// Of its WAL.
    pub end: Lsn,
    pub is_standby: bool,
    /// Whether it runs `wal-push` too.
    pub pushes: bool,
    /// Whether it is a primary with `archive_mode = off`.
    pub has_archiving_off: bool,
    /// Whether `synchronous_standby_names` names us.
    pub waits_for_us: bool,
    /// Whether that takes any client.
    pub waits_for_any: bool,
}

impl<'a> WalSender<'a> {
    pub fn ask(session: Session<'a>, slot: String) -> Result<Self> {
        if !session.major().is_supported() {
            fail!(
                Refused,
                "the server is PostgreSQL {}, and pbackup reads {}",
                session.major(),
                Version::known()
            );
        }
        let identity = session.row("IDENTIFY_SYSTEM")?;
        let bytes = session.show_bytes("wal_segment_size")?.and_then(|it| it.try_into().ok());
        let is_standby = session.show("in_hot_standby")? == "on";
        let mode = session.show("archive_mode")?;
        let (standbys, name) =
            (session.show("synchronous_standby_names")?, session.show("application_name")?);
        Ok(Self {
            system_identifier: identity.parse(0)?,
            size: SegmentSize::new(bytes.unwrap_or(0))?,
            history: history_of(&session, Timeline(identity.parse(1)?))?,
            end: identity.parse(2)?,
            pushes: (mode == "always" || mode == "on" && !is_standby)
                && session.show("archive_command")?.contains("wal-push"),
            has_archiving_off: !is_standby && mode == "off",
            waits_for_us: !is_standby && standbys.to_lowercase().contains(&name.to_lowercase()),
            waits_for_any: !is_standby && standbys.contains('*'),
            is_standby,
            slot,
            session,
        })
    }

    /// Fails if its address has moved to another server, of which we have proved nothing.
    pub fn reconnect(&self) -> Result<()> {
        self.session.reconnect()?;
        let now = self.session.row("IDENTIFY_SYSTEM")?;
        if (now.parse(0)?, Timeline(now.parse(1)?))
            != (self.system_identifier, self.history.timeline())
        {
            fail!(Server, "the server is on another timeline now");
        }
        Ok(())
    }

    /// What a repository knows it by.
    pub fn identity(&self) -> Source {
        Source::Cluster { system_identifier: self.system_identifier, wal_segment_size: self.size }
    }

    pub fn history_of(&self, timeline: Timeline) -> Result<HistoryFile> {
        history_of(&self.session, timeline)
    }

    /// Makes the slot if the server lacks it, or has given its WAL up. Returns where that WAL starts.
    pub fn hold_wal(&self) -> Result<Lsn> {
        let (session, slot) = (&self.session, &self.slot);
        let read = || session.row(&format!("READ_REPLICATION_SLOT \"{slot}\""));
        let found = read()?;
        if let Ok(start) = found.parse(1) {
            return Ok(start);
        }
        if found.bytes(0).is_some() {
            self.drop_slot()?;
        }
        session
            .rows(&format!("CREATE_REPLICATION_SLOT \"{slot}\" PHYSICAL (RESERVE_WAL)"))
            .during(|| message!("could not create the slot {slot}"))?;
        session.task.notice(message!(
            "created the slot {slot}\ndetail: The server keeps all WAL that this command has not received.\nhint: If you stop it for good, run SELECT pg_drop_replication_slot('{slot}')."
        ));
        Ok(read()?.parse(1)?)
    }

    pub fn drop_slot(&self) -> Result<()> {
        self.session.rows(&format!("DROP_REPLICATION_SLOT \"{}\"", self.slot)).map(drop)
    }

    pub fn start(&self, position: Lsn, timeline: Timeline, uses_slot: bool) -> Result<()> {
        self.session.task.step(format!("streaming from {position} on timeline {timeline}"));
        let slot = if uses_slot { format!("SLOT \"{}\" ", self.slot) } else { String::new() };
        self.session
            .command(&format!("START_REPLICATION {slot}PHYSICAL {position} TIMELINE {timeline}"))
    }
}

fn history_of(session: &Session<'_>, timeline: Timeline) -> Result<HistoryFile> {
    if timeline == Timeline(1) {
        return Ok(HistoryFile::alone(timeline));
    }
    let row = session.row(&format!("TIMELINE_HISTORY {timeline}"))?;
    Ok(HistoryFile::parse(timeline, row.bytes(1).unwrap_or_default(), None)?)
}
