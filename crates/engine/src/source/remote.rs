//! Backing up a server over the replication protocol, without access to its files.
//!
//! One connection brings the `archives` of `BASE_BACKUP`, and a second the `wal`. Both are cut into
//! the same pieces as local files are.

mod archives;
mod begin;
mod incremental;
mod wal;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use blockio::internal::{Watched, threads};
use blockio::{Mode, RateLimit};
use compress::Codec;
use postgres::connection::{Defaults, Settings};
use postgres::internal::{BrokenCopy, Version};
use postgres::manifest::{Digest, Manifest};
use postgres::wal::SegmentSize;
use postgres::{BLOCK_BYTES, Lsn, Major, SystemIdentifier, Timeline, control, tablespace};
use store::internal::ServerStatus;
use store::{
    ChangeMethod, ClusterFacts, Entry, Format, Kind, Permissions, Place, SourceKind, repository,
};

use self::archives::{Stream, Unpacker};
use self::begin::Begun;
use super::catalog::TablespaceUse;
use super::{Choice, Outcome, hazards, standing};
use crate::error::During;
use crate::history::HistoryFile;
use crate::options::{ChangeDetection, TakeOptions};
use crate::pipeline::{Job, Pipeline, made_up};
use crate::session::{Session, sqlstate};
use crate::{Error, Message, Result, Task, WarningCode};

/// What the server reports after the backup, if pages failed their checksums.
const DATA_CORRUPTED: &str = "XX001";
const NOT_ALLOWED: [&str; 2] = ["28000", "42501"];

/// A server that has answered.
pub struct Remote<'a> {
    session: Session<'a>,
    task: &'a Task,
    /// For people: its host and port.
    pub address: String,
    major: Major,
    system_identifier: SystemIdentifier,
    segment_size: SegmentSize,
    /// In a segment of a relation.
    segment_blocks: u32,
    /// Whether the server would take our word that WAL is flushed for that of a synchronous standby.
    could_be_synchronous: bool,
    /// The one that it was on when we came.
    timeline: Timeline,
    /// Whether it archives, as the primary or standby that it is.
    pub archives: bool,
    pub kind: SourceKind,
    pub permissions: Permissions,
    pub limit: Option<RateLimit>,
}

impl<'a> Remote<'a> {
    pub fn connect(take: &TakeOptions, task: &'a Task) -> Result<Self> {
        if take.as_directory || !take.exclude.is_empty() || take.changes == ChangeDetection::Hashes
        {
            fail!(
                Usage,
                "--as-directory, --exclude and --changes hashes need the files\nhint: Give the data directory."
            );
        }
        // That is the name under which the password file has it.
        let defaults = Defaults { dbname: Some("replication".into()), ..Defaults::default() };
        let mut settings = Settings::resolve(&take.connection.options(), &defaults)?;
        settings.set_replication();
        let address = settings.to_string();
        task.step(format!("connecting to {address} as {}", settings.user().escape_debug()));
        let session = Session::open(settings, &take.connection, task).map_err(|error| match sqlstate(&error) {
            Some(code) if NOT_ALLOWED.contains(&code) => error.during(message!("the server does not let pbackup in for replication\nhint: Without a data directory, pbackup needs a role with REPLICATION, and a line for replication in pg_hba.conf.")),
            _ => error,
        })?;
        let show = |name: &str| session.show(name);
        let major = session.major();
        if !major.is_supported() || show("block_size")? != BLOCK_BYTES.to_string() {
            fail!(
                Server,
                "the server is PostgreSQL {major}, and pbackup reads {} with blocks of {BLOCK_BYTES} bytes",
                Version::known()
            );
        }
        let bytes_of = |name| Ok::<_, Error>(session.show_bytes(name)?.unwrap_or(0));
        let odd = |why: &dyn Display| {
            error!(Server, "the server shows a setting that it cannot have: {why}")
        };
        let (mode, kind) = (show("archive_mode")?, Self::kind(&session)?);
        let identity = session.row("IDENTIFY_SYSTEM")?;
        let standbys = show("synchronous_standby_names")?.to_lowercase();
        Ok(Self {
            could_be_synchronous: standbys.contains('*')
                || standbys.contains(&show("application_name")?.to_lowercase()),
            address,
            major,
            system_identifier: identity.parse(0)?,
            timeline: Timeline(identity.parse(1)?),
            archives: mode == "always" || mode == "on" && kind == SourceKind::Primary,
            segment_size: SegmentSize::new(
                bytes_of("wal_segment_size")?.try_into().map_err(|it| odd(&it))?,
            )?,
            segment_blocks: u32::try_from(bytes_of("segment_size")? / BLOCK_BYTES as u64)
                .map_err(|it| odd(&it))?
                .max(1),
            kind,
            permissions: Permissions::of_cluster(Mode(
                u32::from_str_radix(&show("data_directory_mode")?, 8).map_err(|it| odd(&it))?,
            )),
            limit: take.max_rate.map(RateLimit::new),
            session,
            task,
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
        if blockio::is_object(output) {
            return Ok(());
        }
        let (disk, absolute) = (&self.task.disk, std::path::absolute(output)?);
        // What lies above a member hangs with it.
        let disk = Watched::member_around(disk, &absolute).map_or(disk.clone(), |it| it.disk(disk));
        let existing = absolute.ancestors().find_map(|path| disk.canonicalize(path).ok());
        for directory in existing.iter().flat_map(|path| path.ancestors()) {
            let bytes = disk.read(&directory.join(control::PATH), BLOCK_BYTES).unwrap_or_default();
            if control::ControlFile::parse(&bytes)
                .is_ok_and(|found| found.system_identifier == self.system_identifier)
            {
                fail!(
                    Server,
                    "the output {output:?} lies inside {directory:?}, a data directory of this cluster\nhint: Write somewhere else."
                );
            }
        }
        Ok(())
    }

    fn kind(session: &Session<'_>) -> Result<SourceKind> {
        Ok(if session.show("in_hot_standby")? == "on" {
            SourceKind::Standby
        } else {
            SourceKind::Primary
        })
    }

    /// An entry that we make up.
    fn entry(&self, path: impl Into<PathBuf>, kind: Kind) -> Entry {
        made_up(path, kind, self.permissions)
    }

    /// Feeds the whole backup.
    pub fn read<'p>(
        &'p self,
        begun: &Begun<'_, '_>,
        take: &TakeOptions,
        format: Format,
        pipeline: &Pipeline<'_, 'p>,
    ) -> Result<Outcome> {
        let (stop, ended) = (&self.task.stop, OnceLock::new());
        let mut unpacker = Unpacker::start(self, &begun.tablespaces, begun.bytes, pipeline)?;
        let ((mut sent, end, damage), (created, mut provenance)) = std::thread::scope(|scope| {
            let stream = |channel| {
                let ended = &ended;
                threads::spawn_scoped(scope, move || {
                    stop.guard(|| wal::stream(self, channel, begun.start, ended, pipeline.feeder()))
                })
            };
            let streaming = begun.wal.as_ref().map(stream).transpose()?;
            let receive =
                || self.receive(&mut unpacker, take).inspect(|(_, end, _)| _ = ended.set(*end));
            let received = stop
                .guard(|| begun.catalog.store_names_beside(self.permissions, pipeline, receive));
            let created =
                streaming.map(|thread| thread.join().unwrap_or(Err(blockio::Stopped))).transpose();
            Ok::<_, Error>((received?, created?.unwrap_or_default()))
        })?;
        unpacker.amend(&mut sent);
        self.require_no_move(begun)?;
        created
            .iter()
            .try_for_each(|location| hazards::report_created(location, format, self.task))?;
        let mut alarms = Vec::new();
        for space in begun.tablespaces.iter().filter(|space| unpacker.lacks_folder(space)) {
            let folder = unpacker.version_directory()?;
            let found = begun.catalog.use_of(space.oid);
            match hazards::excuse_empty(space, &folder, &found, self.task) {
                // The server sees nothing wrong in that.
                Err(problem) if matches!(found, TablespaceUse::Unknown) => {
                    alarms.push(problem.message().one_line())
                }
                result => result?,
            }
        }
        alarms
            .iter()
            .for_each(|alarm| self.task.alarm(WarningCode::FileLeftOut, Message::of(alarm)));
        if format == Format::Tar {
            let map = tablespace::render_map(&begun.tablespaces);
            unpacker
                .feeder
                .feed(Job::bytes(self.entry(tablespace::MAP_PATH, Kind::file(0)), map))?;
        }
        let control_bytes = unpacker.finish()?;
        let control = read_control(&control_bytes)?;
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
        provenance.standing = self.standing(begun, &take.writing.outputs);
        let choice = Choice {
            method: ChangeMethod::Summaries,
            reason: "the server chose the blocks".into(),
        };
        alarms.extend(damage.into_iter().flat_map(|(_, alarms)| alarms));
        Ok(Outcome {
            cluster: Some(facts),
            choice: begun.is_incremental.then_some(choice),
            alarms,
            provenance,
            sent: Some(sent),
        })
    }

    fn standing(&self, begun: &Begun<'_, '_>, outputs: &[PathBuf]) -> Option<ServerStatus> {
        let asked = begun.catalog.ask(|session| Ok(standing::standing(session, outputs)));
        asked.ok().flatten().or_else(|| {
            let command = self.session.show("archive_command").ok().filter(|_| self.archives)?;
            Some(ServerStatus {
                archives_here: standing::pushes_to(&command, outputs, self.task),
                has_untried_command: !command.is_empty(),
                ..ServerStatus::default()
            })
        })
    }

    fn require_no_move(&self, begun: &Begun<'_, '_>) -> Result<()> {
        let Some(before) = &begun.places else { return Ok(()) };
        let now = begun.catalog.places().unwrap_or_else(|why| {
            self.task.notice(message!(
                "could not make sure that no database has moved to another tablespace: {why}"
            ));
            Vec::new()
        });
        let before = BTreeMap::from_iter(before.clone());
        let moved =
            now.into_iter().find(|(oid, place)| before.get(oid).is_some_and(|old| old != place));
        hazards::refuse_copy(moved.map(|(oid, _)| BrokenCopy::Moved(oid)))
    }

    /// Returns the server's manifest, where the backup ends, and the damage that the server saw.
    fn receive(
        &self,
        unpacker: &mut Unpacker<'_, '_, '_>,
        take: &TakeOptions,
    ) -> Result<(Manifest, Lsn, Option<Damage>)> {
        let codec = take
            .writing
            .compression
            .filter(|spec| spec.is_on_server())
            .map_or(Codec::None, |spec| spec.codec());
        let mut stream = Stream::new(&self.session);
        let received = unpacker
            .unpack_all(&mut stream, codec)
            .and_then(|()| Ok(Manifest::parse(&mut stream)?));
        let sent = received
            .map_err(|error| stream.take_failure().unwrap_or(error))
            .during(|| message!("the backup broke off"))?;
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
        let message = message!(
            "the source has pages with a wrong checksum\ndetail: They are stored as found.\nhint: Keep your older backups."
        );
        alarms.push(message.one_line());
        self.task.alarm(WarningCode::DamagedPages, message);
        (count, alarms)
    }
}

fn read_control(bytes: &[u8]) -> Result<control::ControlFile> {
    control::ControlFile::parse(bytes)
        .during(|| message!("pbackup cannot use the control file that the server sent"))
}

/// The number of pages, and what to say of them.
type Damage = (u64, Vec<String>);
