//! All that we ask of the server.

mod login;
mod slot;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use postgres::connection::{Row, quote_literal};
use postgres::internal::relabel;
use postgres::label::Label;
use postgres::{Lsn, SystemIdentifier};

use self::slot::Slot;
use crate::error::During;
use crate::options::{Checkpoint, TakeOptions};
use crate::session::{Session, is_conflict, outlast_conflicts};
use crate::source::cluster::SourceCluster;
use crate::{Result, Task};

const START_PAUSE_MAX: Duration = Duration::from_secs(2);

/// The server that owns the source.
pub struct Server<'a> {
    /// The backup belongs to it.
    pub session: Arc<Session<'a>>,
    pub(super) slot: Slot<'a>,
    pub is_standby: bool,
    pub summarizes_wal: bool,
    /// Whether it archives, as the primary or standby that it is.
    pub archives: bool,
    /// How far a standby had got its primary's WAL when we came.
    received: Lsn,
    /// Whether any text of ours is valid in the session's database.
    takes_utf8: bool,
    /// The main one and those for access. Empty if the role may not see them.
    pub config_files: Vec<PathBuf>,
}

/// How far the WAL summarizer has come.
pub struct Summarizer {
    pub summarized: Lsn,
    pub pending: Lsn,
}

impl<'a> Server<'a> {
    pub fn connect(
        root: &Path,
        cluster: &SourceCluster,
        take: &TakeOptions,
        task: &'a Task,
    ) -> Result<Self> {
        let session = Arc::new(login::open(root, cluster.major, take, task)?);
        outlast_conflicts(|was_cancelled| {
            if was_cancelled {
                session.reconnect()?;
            }
            Self::examine(Arc::clone(&session), root, cluster)
        })
    }

    fn examine(session: Arc<Session<'a>>, root: &Path, cluster: &SourceCluster) -> Result<Self> {
        let stranger = |why: &str| {
            error!(
                Server,
                "the server that answered does not run on {root:?}: {why}\nhint: Point -h and -p (or PGHOST and PGPORT) at the one that does."
            )
        };
        if session.major() != cluster.major {
            return Err(stranger(&format!(
                "it is PostgreSQL {}, not {}",
                session.major(),
                cluster.major
            )));
        }
        let row = session.row(
            "SELECT system_identifier, pg_is_in_recovery()::text, current_setting('wal_level'),
                    (current_setting('summarize_wal', true) IS NOT DISTINCT FROM 'on')::text,
                    current_setting('archive_mode'), coalesce(pg_last_wal_receive_lsn(), '0/0'),
                    current_setting('server_encoding')
             FROM pg_control_system()",
        )?;
        if row.parse::<SystemIdentifier>(0)? != cluster.control.system_identifier {
            return Err(stranger("it is another cluster"));
        }
        if row.text(2)? == "minimal" {
            fail!(
                Server,
                "the server runs with wal_level = minimal, which allows no online backup\nhint: Set it to replica, or stop the server first."
            );
        }
        login::require_rights(&session)?;
        let files = session.rows(
            "SELECT setting FROM unnest('{config_file,hba_file,ident_file,hosts_file}'::text[])
               WITH ORDINALITY AS wanted(name, place) JOIN pg_settings USING (name) ORDER BY place",
        )?;
        let is_standby: bool = row.parse(1)?;
        let slot = Slot::open(Arc::clone(&session), root, is_standby)?;
        Ok(Self {
            slot: slot.ok_or_else(|| stranger("it runs on a copy or a standby of it"))?,
            session,
            is_standby,
            summarizes_wal: row.parse(3)?,
            archives: row.text(4)? == "always" || row.text(4)? == "on" && !is_standby,
            received: row.parse(5)?,
            takes_utf8: row.text(6)? == "UTF8",
            config_files: files
                .iter()
                .filter_map(|row| Some(OsStr::from_bytes(row.bytes(0)?).into()))
                .collect(),
        })
    }

    fn ask_row(&self, query: &str) -> Result<Row> {
        self.slot.ask(query)?.pop().ok_or_else(|| error!(Server, "the server sent no row"))
    }

    /// Returns after a checkpoint.
    pub(super) fn start_backup(&self, take: &TakeOptions) -> Result<Lsn> {
        let is_fast = take.checkpoint == Checkpoint::Fast;
        self.session.task.phase("waiting for the checkpoint");
        let label = take.label.replace(|it: char| !it.is_ascii() && !self.takes_utf8, "?");
        let query = format!("SELECT pg_backup_start({}, {is_fast})", quote_literal(&label));
        let (mut pause, mut has_lost_slot) = (Duration::from_millis(10), false);
        let start = loop {
            match self.session.row(&query) {
                // A restartpoint goes on without us, however long it takes.
                Err(error) if is_conflict(&error) => {
                    self.session.task.stop.sleep(pause)?;
                    pause = (pause * 2).min(START_PAUSE_MAX);
                }
                Err(error) if !has_lost_slot && self.slot.ended_its_session(&error) => {
                    self.session.task.step(
                        "the checkpoint has ended the slot, so that will be made after another",
                    );
                    has_lost_slot = true;
                }
                start => break start,
            }
            self.session.reconnect()?;
        };
        let start = start.during(|| message!("could not start the backup"))?.parse(0)?;
        self.slot.hold()?;
        self.session.task.step(format!("the backup starts at {start}"));
        Ok(start)
    }

    /// Returns where the backup ends, and its label.
    pub(super) fn stop_backup(&self, take: &TakeOptions) -> Result<(Lsn, Label)> {
        self.slot.wal_position()?;
        let row = outlast_conflicts(|was_cancelled| {
            if was_cancelled {
                self.slot.hold()?;
            }
            self.session.row("SELECT lsn, labelfile FROM pg_backup_stop(false)")
        });
        let row = row.during(|| message!("could not end the backup"))?;
        let label = Label::parse(row.bytes(1).unwrap_or_default())
            .during(|| message!("the server's label is malformed"))?;
        Ok((row.parse(0)?, relabel(label, &take.label)))
    }

    /// By the server's clock, a time that no commit so far is later than. A standby that is not
    /// keeping up is as old as its last commit.
    pub(super) fn time(&self) -> Result<Option<Timestamp>> {
        let time = match self.is_standby {
            true => format!(
                "CASE WHEN pg_last_wal_replay_lsn() < '{}' THEN coalesce(pg_last_xact_replay_timestamp(), clock_timestamp())
                 ELSE greatest(pg_last_xact_replay_timestamp(), clock_timestamp()) END",
                self.received
            ),
            false => "clock_timestamp()".into(),
        };
        let row = self.ask_row(&format!("SELECT (extract(epoch FROM {time}) * 1e6)::bigint"))?;
        Ok(Timestamp::from_microsecond(row.parse(0)?).ok())
    }

    /// Gives nothing if it is not running.
    pub fn summarizer(&self) -> Result<Option<Summarizer>> {
        let state = "SELECT summarized_lsn, pending_lsn FROM pg_get_wal_summarizer_state()
                     WHERE current_setting('summarize_wal')::boolean";
        let Some(row) = self.slot.ask(state)?.pop() else { return Ok(None) };
        Ok(Some(Summarizer { summarized: row.parse(0)?, pending: row.parse(1)? }))
    }
}
