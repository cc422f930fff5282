//! The temporary slot that keeps the backup's WAL, and the session that asks while files are read.
//!
//! Any error drops a session's temporary slots, and a standby may cancel any query or even end its
//! session. So on a standby the slot has a session of its own, which can be replaced. The one that
//! the backup belongs to stays silent.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockio::if_exists;
use parking_lot::Mutex;
use postgres::Lsn;
use postgres::connection::Row;

use crate::error::During;
use crate::session::{Session, outlast_conflicts, sqlstate};
use crate::source::slot_limits::{SlotLimits, slot_name};
use crate::{Error, Message, Result};

const TERMINATED: &str = "57P01";

fn lost() -> Message {
    message!(
        "the backup lost its session\ndetail: That happens when the server stops, or when its WAL passes max_slot_wal_keep_size."
    )
}

pub struct Slot<'a> {
    /// That of the backup.
    backup: Arc<Session<'a>>,
    own: Option<Session<'a>>,
    name: String,
    /// Where it shows in the source.
    directory: PathBuf,
    is_standby: bool,
    pub limits: SlotLimits,
    /// Whether it should exist. Locked while it may not.
    is_held: Mutex<bool>,
}

impl<'a> Slot<'a> {
    /// Gives nothing if the server does not run on `root`.
    pub fn open(backup: Arc<Session<'a>>, root: &Path, is_standby: bool) -> Result<Option<Self>> {
        let (name, limits) = (slot_name(), SlotLimits::of(&backup)?);
        // A role with only one connection has to do with that.
        let own = is_standby.then(|| backup.another().ok()).flatten();
        let directory = root.join("pg_replslot").join(&name);
        let slot =
            Self { backup, own, name, directory, is_standby, limits, is_held: Mutex::new(false) };
        slot.hold()?;
        if if_exists(slot.backup.task.disk.metadata(&slot.directory))?.is_none() {
            return Ok(None);
        }
        // It begins at the last checkpoint. A primary's backup needs none of that WAL.
        if limits.can_end_slot() && !is_standby {
            slot.release(slot.wal_position()?)?;
        }
        Ok(Some(slot))
    }

    fn creation(&self) -> String {
        format!(
            "SELECT pg_create_physical_replication_slot('{0}', true, true)
             WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = '{0}')",
            self.name
        )
    }

    /// Keeps the WAL from the latest checkpoint on, unless it keeps some already.
    pub fn hold(&self) -> Result<()> {
        let created = match (self.ask(&self.creation()), &self.own) {
            (Err(error), Some(own)) if self.ended_its_session(&error) => {
                own.reconnect().and_then(|()| self.ask(&self.creation()))
            }
            (created, _) => created,
        };
        created.during(|| {
            message!("could not create the temporary slot that keeps the backup's WAL")
        })?;
        *self.is_held.lock() = true;
        Ok(())
    }

    /// Whether `error` may be the server enforcing its limits on this slot.
    pub fn ended_its_session(&self, error: &Error) -> bool {
        self.limits.can_end_slot() && sqlstate(error) == Some(TERMINATED)
    }

    /// Runs a query, in spite of recovery conflicts.
    pub fn ask(&self, query: &str) -> Result<Vec<Row>> {
        self.ask_while(*self.is_held.lock(), query)
    }

    fn ask_while(&self, is_held: bool, query: &str) -> Result<Vec<Row>> {
        let session = self.own.as_ref().unwrap_or(&self.backup);
        outlast_conflicts(|was_cancelled| {
            if was_cancelled {
                self.own.iter().try_for_each(Session::reconnect)?;
                if is_held {
                    session.rows(&self.creation())?;
                }
            }
            session.rows(query)
        })
    }

    /// Up to where the WAL on disk is final. Fails once the backup can no longer succeed.
    pub fn wal_position(&self) -> Result<Lsn> {
        // The server may drop the slot just after its answer. Then its next one has the cause.
        for _ in 0..2 {
            let position = self.ask_wal_position()?;
            if if_exists(self.backup.task.disk.metadata(&self.directory))?.is_some() {
                return Ok(position);
            }
        }
        fail!(
            Server,
            "{:?} is gone, so the source is no longer the server's directory",
            self.directory
        )
    }

    fn ask_wal_position(&self) -> Result<Lsn> {
        if self.own.is_some() {
            // An empty query takes no snapshot, and so conflicts with nothing.
            self.backup.rows("").during(lost)?;
        }
        let position =
            if self.is_standby { "pg_last_wal_replay_lsn()" } else { "pg_current_wal_flush_lsn()" };
        let query = format!(
            "SELECT {position}, pg_is_in_recovery()::text, EXISTS (SELECT FROM pg_replication_slots
               WHERE slot_name = '{}' AND wal_status <> 'lost')::text",
            self.name
        );
        let is_held = self.is_held.lock();
        let row = self
            .ask_while(*is_held, &query)
            .during(lost)?
            .pop()
            .ok_or_else(|| error!(Server, "the server sent no row"))?;
        if row.parse::<bool>(1)? != self.is_standby {
            fail!(
                Server,
                "the standby was promoted during the backup\nhint: Take the backup again."
            );
        }
        if !row.parse::<bool>(2)? {
            fail!(
                Server,
                "the server gave up the backup's WAL\nhint: Raise max_slot_wal_keep_size, and take the backup again."
            );
        }
        Ok(row.parse(0)?)
    }

    /// Lets the server recycle the WAL before `lsn`. The slot then counts as used, even if it stays put.
    pub fn release(&self, lsn: Lsn) -> Result<()> {
        let advance = format!(
            "SELECT pg_replication_slot_advance(slot_name, greatest(restart_lsn, '{lsn}'))
             FROM pg_replication_slots WHERE slot_name = '{}' AND restart_lsn IS NOT NULL",
            self.name
        );
        self.ask(&advance).during(lost).map(drop)
    }

    pub fn release_all(&self) -> Result<()> {
        *self.is_held.lock() = false;
        let drop_it = format!(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = '{}'",
            self.name
        );
        self.ask(&drop_it).during(lost).map(drop)
    }
}
