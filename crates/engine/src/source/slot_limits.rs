//! What can take a replication slot's WAL away.

use std::time::Duration;

use postgres::internal::Version;

use crate::Result;
use crate::session::Session;

const POLL_INTERVAL_MAX: Duration = Duration::from_millis(250);
const POLL_INTERVAL_MIN: Duration = Duration::from_millis(10);
/// More than a server writes.
const WAL_BYTES_PER_SECOND_MAX: f64 = 2e9;

/// The server's settings for that. It enforces both at the end of a checkpoint.
#[derive(Clone, Copy)]
pub struct SlotLimits {
    /// `max_slot_wal_keep_size`.
    pub kept_bytes: Option<u64>,
    /// Whether `idle_replication_slot_timeout` is set.
    pub expires_when_idle: bool,
}

impl SlotLimits {
    pub fn of(session: &Session<'_>) -> Result<Self> {
        const IDLE: &str = "idle_replication_slot_timeout";
        Ok(Self {
            kept_bytes: session.show_bytes("max_slot_wal_keep_size")?,
            expires_when_idle: Version::nearest(session.major()).has_setting(IDLE)
                && session.show(IDLE)? != "0",
        })
    }

    /// Whether the backup's own checkpoint can end a slot, and the session that holds it.
    ///
    /// The slot is made first all the same. One made afterwards starts too late if the next
    /// checkpoint has begun by then, so that is only the second choice.
    pub fn can_end_slot(self) -> bool {
        self.kept_bytes.is_some() || self.expires_when_idle
    }

    /// How often a slot has to move to stay within them.
    pub fn poll_interval(self) -> Duration {
        let to_fill = |bytes| Duration::from_secs_f64(bytes as f64 / WAL_BYTES_PER_SECOND_MAX);
        self.kept_bytes
            .map_or(POLL_INTERVAL_MAX, to_fill)
            .clamp(POLL_INTERVAL_MIN, POLL_INTERVAL_MAX)
    }
}

/// Only the directory of the server that made it can hold a slot of this name.
pub fn slot_name() -> String {
    format!("pbackup_{:016x}", fastrand::u64(..))
}
