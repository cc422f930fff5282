//! All that we ask of the server.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use blockio::if_exists;
use jiff::Timestamp;
use postgres::connection::{Defaults, Settings, quote_identifier, quote_literal};
use postgres::label::Label;
use postgres::postmaster::{self, PidFile};
use postgres::{Lsn, SystemIdentifier};

use crate::args::{Checkpoint, Take};
use crate::context::Context;
use crate::session::Session;
use crate::source::cluster::Cluster;

const BACKUP_FUNCTIONS: [&str; 2] = ["pg_backup_start(text, boolean)", "pg_backup_stop(boolean)"];

/// The server that owns the source, with a temporary slot that keeps its WAL for us.
pub struct Server<'a> {
    session: Session<'a>,
    context: &'a Context,
    slot: String,
    /// Where the slot shows in the source.
    slot_directory: PathBuf,
    pub is_standby: bool,
    pub summarizes_wal: bool,
    /// Whether its `archive_mode` is on.
    pub archives: bool,
    /// How far a standby had got its primary's WAL when we came.
    received: Lsn,
    /// Empty if the role may not see them.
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
        cluster: &Cluster,
        take: &Take,
        context: &'a Context,
    ) -> Result<Self> {
        let session = open_session(root, take, context)?;
        let stranger = |why: &str| {
            anyhow::anyhow!(
                "the server that answered does not run on {root:?}: {why}; point -h and -p (or PGHOST and PGPORT) at the one that does"
            )
        };
        if session.major() != cluster.major {
            return Err(stranger(&format!(
                "it is PostgreSQL {}, not {}",
                session.major(),
                cluster.major
            )));
        }
        // The backup belongs to the session, so nothing may end that early.
        session.rows(
            "SET search_path = pg_catalog; SET client_min_messages = warning;
             SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN ('statement_timeout',
               'lock_timeout', 'idle_session_timeout', 'idle_in_transaction_session_timeout', 'transaction_timeout')",
        )?;
        let row = session.row(
            "SELECT system_identifier, pg_is_in_recovery()::text, current_setting('wal_level'),
                    (current_setting('summarize_wal', true) IS NOT DISTINCT FROM 'on')::text,
                    (current_setting('archive_mode') <> 'off')::text,
                    coalesce(pg_last_wal_receive_lsn(), '0/0')
             FROM pg_control_system()",
        )?;
        if row.parse::<SystemIdentifier>(0)? != cluster.control.system_identifier {
            return Err(stranger("it is another cluster"));
        }
        if row.text(2)? == "minimal" {
            bail!(
                "the server runs with wal_level = minimal, which allows no online backup; set it to replica, or stop the server first"
            );
        }
        require_rights(&session)?;
        let files = session.rows("SELECT setting FROM pg_settings WHERE name IN ('config_file', 'hba_file', 'ident_file') ORDER BY name");
        let config_files = files
            .iter()
            .flatten()
            .filter_map(|row| Some(OsStr::from_bytes(row.bytes(0)?).into()))
            .collect();

        // Only the directory of the server that made it can hold a slot of this name.
        let slot = format!("pbackup_{:016x}", fastrand::u64(..));
        session
            .rows(&format!("SELECT pg_create_physical_replication_slot('{slot}', true, true)"))
            .context("could not create the temporary slot that keeps the backup's WAL")?;
        let slot_directory = root.join("pg_replslot").join(&slot);
        if if_exists(context.disk.metadata(&slot_directory))?.is_none() {
            return Err(stranger("it runs on a copy or a standby of it"));
        }
        let (is_standby, summarizes_wal) = (row.parse(1)?, row.parse(3)?);
        Ok(Self {
            session,
            context,
            slot,
            slot_directory,
            is_standby,
            summarizes_wal,
            archives: row.parse(4)?,
            received: row.parse(5)?,
            config_files,
        })
    }

    /// Returns after a checkpoint.
    pub(super) fn start_backup(&self, take: &Take) -> Result<Lsn> {
        let is_fast = take.checkpoint == Checkpoint::Fast;
        self.context.console.phase("waiting for the checkpoint");
        let start = format!("SELECT pg_backup_start({}, {is_fast})", quote_literal(&take.label));
        let start = self.session.row(&start).context("could not start the backup")?.parse(0)?;
        self.context.console.step(format!("the backup starts at {start}"));
        Ok(start)
    }

    /// Returns where the backup ends, and its label.
    pub(super) fn stop_backup(&self, waits_for_archive: bool) -> Result<(Lsn, Label)> {
        self.wal_position()?;
        if waits_for_archive {
            self.context.console.notice(
                "with -X none, a restore needs this backup's WAL from your archive; waiting for the archiver, if there is one",
            );
        }
        let stop = format!("SELECT lsn, labelfile FROM pg_backup_stop({waits_for_archive})");
        let row = self.session.row(&stop).context("could not end the backup")?;
        let label = Label::parse(row.bytes(1).unwrap_or_default())
            .context("the server's label is malformed")?;
        Ok((row.parse(0)?, label))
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
        let row =
            self.session.row(&format!("SELECT (extract(epoch FROM {time}) * 1e6)::bigint"))?;
        Ok(Timestamp::from_microsecond(row.parse(0)?).ok())
    }

    /// Up to where the WAL on disk is final. Fails once the backup can no longer succeed.
    pub(super) fn wal_position(&self) -> Result<Lsn> {
        let position =
            if self.is_standby { "pg_last_wal_replay_lsn()" } else { "pg_current_wal_flush_lsn()" };
        let query = format!(
            "SELECT {position}, pg_is_in_recovery()::text, EXISTS (SELECT FROM pg_replication_slots
               WHERE slot_name = '{}' AND wal_status <> 'lost')::text",
            self.slot
        );
        let row = self.session.row(&query).context(
            "the backup lost its session, as it does when the server stops or its WAL passes max_slot_wal_keep_size",
        )?;
        if row.parse::<bool>(1)? != self.is_standby {
            bail!("the standby was promoted during the backup; take it again");
        }
        if !row.parse::<bool>(2)? {
            bail!(
                "the server gave up the backup's WAL; raise max_slot_wal_keep_size, and take the backup again"
            );
        }
        if if_exists(self.context.disk.metadata(&self.slot_directory))?.is_none() {
            bail!(
                "{:?} is gone, so the source is no longer the server's directory",
                self.slot_directory
            );
        }
        Ok(row.parse(0)?)
    }

    /// Lets the server recycle the WAL before `lsn`.
    pub(super) fn release_wal(&self, lsn: Lsn) -> Result<()> {
        let advance = format!(
            "SELECT pg_replication_slot_advance(slot_name, '{lsn}') FROM pg_replication_slots
             WHERE slot_name = '{}' AND restart_lsn < '{lsn}'",
            self.slot
        );
        self.session.rows(&advance).context("could not advance the backup's slot").map(drop)
    }

    /// Gives nothing if it is not running.
    pub fn summarizer(&self) -> Result<Option<Summarizer>> {
        let state = "SELECT summarized_lsn, pending_lsn FROM pg_get_wal_summarizer_state()
                     WHERE current_setting('summarize_wal')::boolean";
        let Some(row) = self.session.rows(state)?.pop() else { return Ok(None) };
        Ok(Some(Summarizer { summarized: row.parse(0)?, pending: row.parse(1)? }))
    }
}

fn open_session<'a>(root: &Path, take: &Take, context: &'a Context) -> Result<Session<'a>> {
    let path = root.join(postmaster::PID_PATH);
    let pid_file = PidFile::parse(&context.disk.read(&path, 1 << 20)?).with_context(|| {
        format!("{path:?} is malformed; if no server runs, start one so that it recovers")
    })?;
    let address = pid_file.listen_address.map(|address| match address.as_str() {
        "*" => "localhost".to_owned(),
        "0.0.0.0" => "127.0.0.1".to_owned(),
        "::" => "::1".to_owned(),
        _ => address,
    });
    // The server resolves a relative directory against its own; "@" marks an abstract socket.
    let socket = pid_file.socket_directory.map(|directory| {
        let is_abstract = directory.as_os_str().as_bytes().starts_with(b"@");
        if is_abstract { directory } else { root.join(directory) }.to_string_lossy().into_owned()
    });
    let defaults =
        Defaults { host: socket.or(address), port: pid_file.port, dbname: Some("postgres".into()) };
    let flags = &take.connect;
    let settings = Settings::resolve(&flags.options(), &defaults)?;
    context.console.step(format!("connecting to {settings} as {}", settings.user()));
    Session::open(settings, flags, context).with_context(|| {
        let pid = nix::unistd::Pid::from_raw(pid_file.pid.saturating_abs());
        if nix::sys::signal::kill(pid, None) == Err(nix::errno::Errno::ESRCH) {
            format!(
                "the server of {root:?} seems to have crashed, as its process {pid} is gone (start it so that it recovers, or give --as-directory to copy plain files)"
            )
        } else {
            format!("could not back up the running server of {root:?} (-h, -p, -U, -d and the PG* variables override its postmaster.pid)")
        }
    })
}

fn require_rights(session: &Session<'_>) -> Result<()> {
    let [start, stop] = BACKUP_FUNCTIONS;
    let row = session.row(&format!(
        "SELECT current_user, current_database(), (rolsuper OR rolreplication)::text,
                (has_function_privilege('{start}', 'EXECUTE') AND has_function_privilege('{stop}', 'EXECUTE'))::text
         FROM pg_roles WHERE rolname = current_user"
    ))?;
    let role = quote_identifier(row.text(0)?);
    let mut missing = Vec::new();
    if !row.parse::<bool>(3)? {
        missing.push(format!("GRANT EXECUTE ON FUNCTION {start}, {stop} TO {role};"));
    }
    if !row.parse::<bool>(2)? {
        missing.push(format!("ALTER ROLE {role} REPLICATION;"));
    }
    if !missing.is_empty() {
        bail!(
            "the role {role} may not take backups; as a superuser, run this in the database {}: {}",
            quote_identifier(row.text(1)?),
            missing.join(" ")
        );
    }
    Ok(())
}
