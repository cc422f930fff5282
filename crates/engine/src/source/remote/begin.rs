//! Having the server begin a backup.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use blockio::internal::limits;
use postgres::connection::{ReplicationEvent, Row};
use postgres::label::Start;
use postgres::tablespace::{self, Tablespace};
use postgres::{Oid, SystemIdentifier, Timeline};

use super::wal::Channel;
use super::{Remote, incremental};
use crate::Result;
use crate::error::During;
use crate::options::{Checkpoint, TakeOptions, WalMethod};
use crate::source::ParentBackup;
use crate::source::catalog::ServerCatalog;

/// One job, and the buffers of both connections.
const BESIDE_SEGMENT_BYTES: u64 = 48 << 20;

/// A backup that the server has begun.
pub struct Begun<'s, 'a> {
    pub(super) start: Start,
    pub tablespaces: Vec<Tablespace>,
    pub(super) bytes: u64,
    pub(super) is_incremental: bool,
    pub(super) wal: Option<Channel<'a>>,
    pub(super) catalog: ServerCatalog<'s, 'a>,
    /// Each database with its tablespace, if there is no WAL to show that one moves.
    pub(super) places: Option<Vec<(Oid, Oid)>>,
}

impl<'a> Remote<'a> {
    /// Returns after the checkpoint.
    pub fn begin(
        &self,
        take: &TakeOptions,
        parent: Option<&ParentBackup>,
    ) -> Result<Begun<'_, 'a>> {
        if take.wal_method != WalMethod::None {
            let bytes = self.segment_size.bytes() + BESIDE_SEGMENT_BYTES;
            limits::require_memory(bytes, "a backup that streams its WAL")?;
        }
        let mut wal =
            match (take.wal_method != WalMethod::None).then(|| Channel::open(&self.session)) {
                Some(Err(why)) if take.may_lack_wal => {
                    let cause = why
                        .cause::<postgres::connection::Error>()
                        .map_or(why.to_string(), ToString::to_string);
                    self.task.notice(message!("leaving the WAL out after all: {cause}"));
                    None
                }
                opened => opened.transpose()?,
            };
        let catalog = ServerCatalog::new(&self.session, self.system_identifier);
        let places = wal.is_none().then(|| catalog.places().ok()).flatten();
        self.task.phase("waiting for the checkpoint");
        let (start, is_incremental) = match parent
            .map(|it| incremental::start(self, &catalog, it, take))
        {
            Some(Err(why)) if take.may_be_full && self.task.stop.check().is_ok() => {
                self.task.notice(message!("taking a full backup, because {why}"));
                // A session in which a backup has failed still counts that as running.
                self.reconnect()?;
                (self.start(take, false)?, false)
            }
            Some(start) => (
                start.during(|| {
                    message!(
                        "the server cannot make an incremental backup\nhint: Take a full backup."
                    )
                })?,
                true,
            ),
            None => (self.start(take, false)?, false),
        };
        wal.iter_mut().try_for_each(Channel::hold)?;
        let (mut tablespaces, mut bytes) = (Vec::new(), 0u64);
        for row in self.result_set()? {
            bytes = bytes.saturating_add(row.parse::<u64>(2).unwrap_or(0).saturating_mul(1024));
            let location = PathBuf::from(OsStr::from_bytes(row.bytes(1).unwrap_or_default()));
            // The data directory has none, and a tablespace inside it a relative one.
            if location.is_absolute() {
                let (oid, location) = (Oid(row.parse(0)?), tablespace::normalize(&location));
                tablespaces.push(Tablespace { oid, location });
            }
        }
        Ok(Begun { start, tablespaces, bytes, is_incremental, wal, catalog, places })
    }

    /// Gives up whatever the server has begun.
    pub(super) fn reconnect(&self) -> Result<()> {
        self.session.reconnect()?;
        let identity = self.session.row("IDENTIFY_SYSTEM")?;
        if identity.parse::<SystemIdentifier>(0)? != self.system_identifier
            || self.kind != Self::kind(&self.session)?
        {
            fail!(
                Server,
                "another server now answers at {}\nhint: Take the backup again.",
                self.address
            );
        }
        Ok(())
    }

    pub(super) fn start(&self, take: &TakeOptions, is_incremental: bool) -> Result<Start> {
        let checkpoint = if take.checkpoint == Checkpoint::Fast { "fast" } else { "spread" };
        // The replication grammar knows no backslashes.
        let mut options = format!(
            "LABEL '{}', CHECKPOINT '{checkpoint}', PROGRESS, MANIFEST 'yes', WAIT {}, VERIFY_CHECKSUMS {}",
            take.label.replace('\'', "''"),
            take.wal_method == WalMethod::None,
            take.verify_checksums,
        );
        if let Some(spec) = take.writing.compression.filter(|spec| spec.is_on_server()) {
            options += &format!(
                ", COMPRESSION '{}', COMPRESSION_DETAIL '{}'",
                spec.codec(),
                spec.detail_for_server()
            );
        }
        options += if is_incremental { ", INCREMENTAL" } else { "" };
        self.session.command(&format!("BASE_BACKUP ({options})"))?;
        self.position()
    }

    fn result_set(&self) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        loop {
            match self.session.event()? {
                ReplicationEvent::Row(row) => rows.push(row),
                ReplicationEvent::Complete => return Ok(rows),
                other => fail!(Server, "the server sent {other:?} in place of a row"),
            }
        }
    }

    pub(super) fn position(&self) -> Result<Start> {
        let row = self
            .result_set()?
            .pop()
            .ok_or_else(|| error!(Server, "the server sent no position"))?;
        Ok(Start { lsn: row.parse(0)?, timeline: Timeline(row.parse(1)?) })
    }
}
