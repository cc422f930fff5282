//! Backing up a server over the replication protocol, without access to its files.
//!
//! One connection brings the `archives` of `BASE_BACKUP`, and a second the `wal`. Both are cut into
//! the same pieces as local files are.

mod archives;
mod wal;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context as _, Result, bail};
use blockio::{Mode, RateLimit};
use compress::Codec;
use engine::internal::{HistoryFile, WarningCode};
use postgres::connection::{self, Defaults, Event, Row, Settings};
use postgres::label::Start;
use postgres::manifest::{Digest, Manifest};
use postgres::tablespace::{self, Tablespace};
use postgres::wal::SegmentSize;
use postgres::{BLOCK_BYTES, Lsn, Major, Oid, SystemIdentifier, Timeline, control};
use store::{
    ChangeMethod, ClusterFacts, Entry, Format, Kind, Permissions, Place, SourceKind, repository,
};

use self::archives::{Stream, Unpacker};
use super::{Choice, Outcome, Parent, online};
use crate::args::{Changes, Checkpoint, Take, Usage, WalMethod};
use crate::context::Context;
use crate::pipeline::{Job, Pipeline, made_up};
use crate::session::Session;

/// What the server reports after the backup, if pages failed their checksums.
const DATA_CORRUPTED: &str = "XX001";
const NOT_ALLOWED: [&str; 2] = ["28000", "42501"];
const MANIFEST_CHUNK_BYTES: usize = 64 << 10;

/// A server that has answered.
pub struct Remote<'a> {
    session: Session<'a>,
    context: &'a Context,
    /// For people: its host and port.
    pub address: String,
    major: Major,
    system_identifier: SystemIdentifier,
    segment_size: SegmentSize,
    /// Whether the server would take our word that WAL is flushed for that of a synchronous standby.
    could_be_synchronous: bool,
    /// The one that it was on when we came.
    timeline: Timeline,
    archives: bool,
    pub kind: SourceKind,
    pub permissions: Permissions,
    pub limit: Option<RateLimit>,
}

/// A backup that the server has begun.
pub struct Begun<'a> {
    start: Start,
    pub tablespaces: Vec<Tablespace>,
    bytes: u64,
    is_incremental: bool,
    /// With the name of its temporary slot.
    wal: Option<(Session<'a>, String)>,
}

impl<'a> Remote<'a> {
    pub fn connect(take: &Take, context: &'a Context) -> Result<Self> {
        if take.as_directory || !take.exclude.is_empty() || take.changes == Changes::Hashes {
            bail!(Usage("--as-directory, --exclude and --changes hashes need the files; give the data directory".into()));
        }
        // That is the name under which the password file has it.
        let defaults = Defaults { dbname: Some("replication".into()), ..Defaults::default() };
        let mut settings = Settings::resolve(&take.connect.options(), &defaults)?;
        settings.set_replication();
        let address = settings.to_string();
        context.console.step(format!("connecting to {address} as {}", settings.user()));
        let session = Session::open(settings, &take.connect, context).map_err(|error| match sqlstate(&error) {
            Some(code) if NOT_ALLOWED.contains(&code) => error.context(
                "without a data directory, pbackup needs a role with REPLICATION, and a line for replication in pg_hba.conf",
            ),
            _ => error,
        })?;
        let show =
            |name: &str| anyhow::Ok(session.row(&format!("SHOW {name}"))?.text(0)?.to_owned());
        let major = session.major();
        if !major.is_supported() || show("block_size")? != BLOCK_BYTES.to_string() {
            bail!(
                "the server is PostgreSQL {major}, and pbackup reads {} with blocks of {BLOCK_BYTES} bytes",
                postgres::internal::Version::known()
            );
        }
        let size = show("wal_segment_size")?;
        let in_unit = |unit: &str, shift: u32| {
            size.strip_suffix(unit)?.parse::<u32>().ok()?.checked_mul(1 << shift)
        };
        let bytes = in_unit("MB", 20)
            .or(in_unit("GB", 30))
            .with_context(|| format!("the server's WAL segments are of {size:?}"))?;
        let identity = session.row("IDENTIFY_SYSTEM")?;
        let standbys = show("synchronous_standby_names")?.to_lowercase();
        Ok(Self {
            could_be_synchronous: standbys.contains('*')
                || standbys.contains(&show("application_name")?.to_lowercase()),
            address,
            major,
            system_identifier: identity.parse(0)?,
            timeline: Timeline(identity.parse(1)?),
            archives: show("archive_mode")? != "off",
            segment_size: SegmentSize::new(bytes)?,
            kind: if show("in_hot_standby")? == "on" {
                SourceKind::Standby
            } else {
                SourceKind::Primary
            },
            permissions: Permissions::of_cluster(Mode(u32::from_str_radix(
                &show("data_directory_mode")?,
                8,
            )?)),
            limit: take.max_rate.map(RateLimit::new),
            session,
            context,
        })
    }

    /// What a repository knows it by.
    pub fn identity(&self) -> repository::Source {
        repository::Source::Cluster {
            system_identifier: self.system_identifier,
            wal_segment_size: self.segment_size,
        }
    }

    /// That of the timeline that it is on.
    pub fn history(&self) -> HistoryFile {
        let text = self.history_text(self.timeline).unwrap_or_default();
        let parsed = HistoryFile::parse(self.timeline, text.as_bytes(), None);
        parsed.unwrap_or(HistoryFile::alone(self.timeline))
    }

    /// Gives nothing if the server has lost the file.
    fn history_text(&self, timeline: Timeline) -> Option<String> {
        if timeline == Timeline(1) {
            return Some(String::new());
        }
        let row = self.session.row(&format!("TIMELINE_HISTORY {timeline}")).ok()?;
        Some(String::from_utf8_lossy(row.bytes(1)?).into())
    }

    /// The server may be on this host, and `output` in its data directory.
    pub fn require_outside(&self, output: &Path) -> Result<()> {
        let (disk, absolute) = (&self.context.disk, std::path::absolute(output)?);
        if blockio::is_object(output) {
            return Ok(());
        }
        let existing = absolute.ancestors().find_map(|path| disk.canonicalize(path).ok());
        for directory in existing.iter().flat_map(|path| path.ancestors()) {
            let bytes = disk.read(&directory.join(control::PATH), BLOCK_BYTES).unwrap_or_default();
            if control::ControlFile::parse(&bytes)
                .is_ok_and(|found| found.system_identifier == self.system_identifier)
            {
                bail!(
                    "the output {output:?} lies inside {directory:?}, a data directory of this cluster; write somewhere else"
                );
            }
        }
        Ok(())
    }

    /// Returns after the checkpoint.
    pub fn begin(&self, take: &Take, parent: Option<&Parent>) -> Result<Begun<'a>> {
        // First, so that it keeps all the WAL from the checkpoint on.
        let wal = (take.wal_method != WalMethod::None)
            .then(|| wal::reserve(&self.session))
            .transpose()?;
        self.context.console.phase("waiting for the checkpoint");
        let incremental =
            parent.map(|parent| self.upload(parent).and_then(|()| self.start(take, true)));
        let (start, is_incremental) = match incremental {
            Some(Err(why)) if take.may_be_full && self.context.stop.check().is_ok() => {
                self.context.console.notice(format!("taking a full backup, because {why:#}"));
                (self.start(take, false)?, false)
            }
            Some(start) => (
                start.context("the server cannot make an incremental backup; take a full one")?,
                true,
            ),
            None => (self.start(take, false)?, false),
        };
        let (mut tablespaces, mut bytes) = (Vec::new(), 0u64);
        for row in self.result_set()? {
            bytes = bytes.saturating_add(row.parse::<u64>(2).unwrap_or(0).saturating_mul(1024));
            let location = PathBuf::from(OsStr::from_bytes(row.bytes(1).unwrap_or_default()));
            // The data directory has none, and a tablespace inside it a relative one.
            if location.is_absolute() {
                tablespaces.push(Tablespace {
                    oid: Oid(row.parse(0)?),
                    location: tablespace::normalize(&location),
                });
            }
        }
        Ok(Begun { start, tablespaces, bytes, is_incremental, wal })
    }

    fn upload(&self, parent: &Parent) -> Result<()> {
        if !self.major.has_summaries() {
            bail!(
                "PostgreSQL {} has none over a connection; from its data directory, pbackup can compare blocks",
                self.major
            );
        }
        let (file, mut chunk) =
            (self.context.disk.open(&parent.manifest_path())?, vec![0; MANIFEST_CHUNK_BYTES]);
        let (mut read, mut offset) = (file.read_up_to(&mut chunk, 0)?, 0);
        self.session.command("UPLOAD_MANIFEST")?;
        self.session.event()?;
        while read > 0 {
            self.session.send(Some(&chunk[..read]))?;
            offset += read as u64;
            read = file.read_up_to(&mut chunk, offset)?;
        }
        self.session.send(None)?;
        self.session.rest().map(drop)
    }

    fn start(&self, take: &Take, is_incremental: bool) -> Result<Start> {
        let checkpoint = if take.checkpoint == Checkpoint::Fast { "fast" } else { "spread" };
        // The replication grammar knows no backslashes.
        let mut options = format!(
            "LABEL '{}', CHECKPOINT '{checkpoint}', PROGRESS, MANIFEST 'yes', WAIT {}, VERIFY_CHECKSUMS {}",
            take.label.replace('\'', "''"),
            take.wal_method == WalMethod::None,
            !take.no_verify_checksums,
        );
        if let Some(spec) = take.writing.compress.filter(|spec| spec.is_on_server()) {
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
                Event::Row(row) => rows.push(row),
                Event::Complete => return Ok(rows),
                other => bail!("the server sent {other:?} in place of a row"),
            }
        }
    }

    fn position(&self) -> Result<Start> {
        let row = self.result_set()?.pop().context("the server sent no position")?;
        Ok(Start { lsn: row.parse(0)?, timeline: Timeline(row.parse(1)?) })
    }

    /// An entry that we make up.
    fn entry(&self, path: impl Into<PathBuf>, kind: Kind) -> Entry {
        made_up(path, kind, self.permissions)
    }

    /// Feeds the whole backup.
    pub fn read<'p>(
        &'p self,
        begun: &Begun<'_>,
        take: &Take,
        format: Format,
        pipeline: &Pipeline<'_, 'p>,
    ) -> Result<Outcome> {
        let (stop, ended) = (&self.context.stop, OnceLock::new());
        let mut unpacker = Unpacker::start(self, &begun.tablespaces, begun.bytes, pipeline)?;
        let ((sent, end, damage), (created, mut provenance)) = std::thread::scope(|scope| {
            let streaming = begun.wal.as_ref().map(|(session, slot)| {
                scope.spawn(|| {
                    stop.guard(|| {
                        wal::stream(self, (session, slot), begun.start, &ended, pipeline.feeder())
                    })
                })
            });
            let received = stop
                .guard(|| self.receive(&mut unpacker, take))
                .inspect(|(_, end, _)| _ = ended.set(*end));
            let created =
                streaming.map(|thread| thread.join().unwrap_or(Err(blockio::Stopped))).transpose();
            anyhow::Ok((received?, created?.unwrap_or_default()))
        })?;
        created
            .iter()
            .try_for_each(|location| online::report_created(location, format, self.context))?;
        if format == Format::Tar {
            let map = tablespace::render_map(&begun.tablespaces);
            unpacker
                .feeder
                .feed(Job::bytes(self.entry(tablespace::MAP_PATH, Kind::file(0)), map))?;
        }
        let control_bytes = unpacker.finish()?;
        let control = control::ControlFile::parse(&control_bytes)
            .context("the server sent a damaged control file")?;
        let facts = ClusterFacts {
            system_identifier: control.system_identifier,
            major: self.major,
            timeline: begun.start.timeline,
            start_lsn: begun.start.lsn,
            end_lsn: end,
            wal_ranges: sent.wal_ranges.clone(),
            wal_included: begun.wal.is_some(),
            data_checksums: Some(control.data_checksums),
            damaged_pages: damage.as_ref().map_or(0, |(count, _)| *count),
            control_sha256: Digest::of(&control_bytes),
            summary: None,
            created_tablespaces: created.into_iter().map(Place).collect(),
        };
        provenance.history = facts.last_range().and_then(|range| self.history_text(range.timeline));
        provenance.archives = (self.kind == SourceKind::Primary).then_some(self.archives);
        let choice = Choice {
            method: ChangeMethod::Summaries,
            reason: "the server chose the blocks".into(),
        };
        let alarms = damage.map(|(_, alarms)| alarms).unwrap_or_default();
        Ok(Outcome {
            cluster: Some(facts),
            choice: begun.is_incremental.then_some(choice),
            alarms,
            provenance,
            sent: Some(sent),
        })
    }

    /// Returns the server's manifest, where the backup ends, and the damage that the server saw.
    fn receive(
        &self,
        unpacker: &mut Unpacker<'_, '_, '_>,
        take: &Take,
    ) -> Result<(Manifest, Lsn, Option<Damage>)> {
        let codec = take
            .writing
            .compress
            .filter(|spec| spec.is_on_server())
            .map_or(Codec::None, |spec| spec.codec());
        let mut stream = Stream::new(&self.session);
        let received = unpacker
            .unpack_all(&mut stream, codec)
            .and_then(|()| Ok(Manifest::parse(&mut stream)?));
        let sent = received
            .map_err(|error| stream.take_failure().unwrap_or(error))
            .context("the backup broke off")?;
        stream.finish()?;
        let end = self.position()?.lsn;
        match self.session.rest() {
            Err(error) if sqlstate(&error) == Some(DATA_CORRUPTED) => {
                Ok((sent, end, Some(self.damage())))
            }
            result => result.map(|_| (sent, end, None)),
        }
    }

    /// Its warnings name the pages. If there are several, the last starts with their number.
    fn damage(&self) -> Damage {
        let mut alarms = self.session.warnings();
        let number =
            |text: &String| text.split_whitespace().take(2).find_map(|word| word.parse().ok());
        let count = alarms.last().and_then(number).unwrap_or(1);
        alarms.push(
            "the source has pages with a wrong checksum, stored as found; keep your older backups"
                .into(),
        );
        alarms
            .last()
            .into_iter()
            .for_each(|alarm| self.context.console.alarm(WarningCode::DamagedPages, alarm));
        (count, alarms)
    }
}

fn sqlstate(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<connection::Error>()?.sqlstate()
}

/// The number of pages, and what to say of them.
type Damage = (u64, Vec<String>);
