//! Reading the files of a source, which may grow, shrink or vanish meanwhile.

use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use blockio::{Crc, File, Metadata, RateLimit, if_exists};
use parking_lot::Mutex;
use postgres::relation::RelationFile;
use postgres::{BlockNumber, Lsn};
use store::internal::Provenance;
use store::{Area, Attributes, ClusterFacts, Entry, Format, Kind, Permissions, SourceKind};

use super::cluster::history_file;
use super::pages::PageCheck;
use super::{Choice, LocalSource, Outcome};
use crate::options::TakeOptions;
use crate::pipeline::{Arrival, Content, Job, made_up};
use crate::{Message, Result, Task, WarningCode};

/// A record stays small however much went wrong.
const ALARMS_MAX: usize = 100;
/// Beside relations, these change in place, and the WAL has each change.
const LOGGED_TREES: [&str; 3] = ["pg_xact", "pg_multixact", "pg_commit_ts"];
const HELD_BYTES_MAX: u64 = 1 << 20;

/// An entry as it was when listed.
pub struct Listed {
    pub entry: Entry,
    /// Its `st_dev`.
    pub filesystem: u64,
    /// No program can set this time back, as it can the time of modification.
    changed: (i64, i64),
}

impl Listed {
    pub fn new(path: PathBuf, kind: Kind, metadata: &Metadata) -> Self {
        let changed = (metadata.ctime(), metadata.ctime_nsec());
        Self { entry: Entry::new(path, kind, metadata.into()), filesystem: metadata.dev(), changed }
    }

    pub fn is_still(&self, now: &Metadata) -> bool {
        now.len() == self.entry.size() && (now.ctime(), now.ctime_nsec()) == self.changed
    }
}

/// What the jobs of one `take` share.
pub struct SourceReader<'a> {
    pub(super) root: &'a Path,
    pub(super) take: &'a TakeOptions,
    pub(super) task: &'a Task,
    pub(super) format: Format,
    pub(super) kind: SourceKind,
    /// Absent for an ordinary directory.
    pub(super) segment_blocks: Option<u32>,
    pub(super) pages: Option<PageCheck>,
    pub(super) permissions: Permissions,
    /// Those of the source's top directory.
    attributes: Attributes,
    pub limit: Option<RateLimit>,
    alarms: Mutex<Vec<String>>,
    /// What is known so far.
    pub(super) provenance: Mutex<Provenance>,
    listing: OnceLock<Vec<Listed>>,
}

/// A file of the source, cut or filled up with zeros to the size that its entry has.
/// In a running cluster, replay repairs either.
pub struct SourceFile<'a> {
    reader: &'a SourceReader<'a>,
    listed: &'a Listed,
    file: File,
    bytes: u64,
    /// Present if its pages are checked.
    first_block: Option<BlockNumber>,
}

impl<'a> SourceReader<'a> {
    pub fn new(
        source: &'a LocalSource,
        kind: SourceKind,
        format: Format,
        take: &'a TakeOptions,
        task: &'a Task,
    ) -> Result<Self> {
        let control = source.cluster.as_ref().map(|cluster| &cluster.control);
        let checks_pages =
            control.is_some_and(|control| control.data_checksums) && take.verify_checksums;
        Ok(Self {
            root: &source.root,
            take,
            task,
            format,
            kind,
            segment_blocks: control.map(|control| control.segment_blocks),
            pages: checks_pages.then(|| PageCheck::new(source.is_running)),
            permissions: source.permissions(task)?,
            attributes: (&task.disk.metadata(&source.root)?).into(),
            limit: take.max_rate.map(RateLimit::new),
            alarms: Mutex::default(),
            provenance: Mutex::default(),
            listing: OnceLock::new(),
        })
    }

    /// Holds the one listing of the source for as long as jobs may refer to it.
    pub(super) fn keep(&self, listing: Vec<Listed>) -> &[Listed] {
        self.listing.get_or_init(|| listing)
    }

    /// Warns, and keeps the warning with the backup.
    pub(super) fn alarm(&self, code: WarningCode, message: Message) {
        let mut alarms = self.alarms.lock();
        let text = message.one_line();
        match alarms.len() {
            _ if alarms.contains(&text) => {}
            ..ALARMS_MAX => alarms.push(text),
            ALARMS_MAX => alarms.push("there were more warnings than the backup keeps".into()),
            _ => {}
        }
        self.task.alarm(code, message);
    }

    /// Raises an alarm for each file with damaged pages, and counts those.
    pub(super) fn report_damage(&self, replayed: Option<RangeInclusive<Lsn>>) -> u64 {
        let (total, messages) =
            self.pages.as_ref().map(|it| it.damage(replayed)).unwrap_or_default();
        messages.into_iter().for_each(|message| self.alarm(WarningCode::DamagedPages, message));
        total
    }

    pub(super) fn outcome(
        &self,
        cluster: Option<ClusterFacts>,
        choice: Option<Choice>,
    ) -> Result<Outcome> {
        let mut provenance = self.provenance.lock().clone();
        let timeline = cluster.as_ref().and_then(|facts| Some(facts.last_range()?.timeline));
        if let Some(timeline) = timeline
            && let Some((text, written)) = history_file(self.root, timeline, self.task)?
        {
            provenance.history = Some(text);
            // A standby's is as old as its download.
            provenance.history_written = written.filter(|_| self.kind != SourceKind::Standby);
        }
        Ok(Outcome { provenance, cluster, choice, alarms: self.alarms.lock().clone(), sent: None })
    }

    /// An entry that we make up, owned as the source is.
    pub(super) fn entry(&self, path: impl Into<PathBuf>, kind: Kind) -> Entry {
        let (entry, Attributes { user, group, .. }) =
            (made_up(path, kind, self.permissions), self.attributes);
        Entry { attributes: Attributes { user, group, ..entry.attributes }, ..entry }
    }

    /// A file that we make up, or have read already.
    pub(super) fn job(&self, area: Area, path: impl Into<PathBuf>, bytes: Vec<u8>) -> Job<'a> {
        Job::bytes(Entry { area, ..self.entry(path, Kind::file(0)) }, bytes)
    }

    /// Gives nothing if the file has vanished.
    pub(super) fn open(&'a self, listed: &'a Listed) -> Result<Option<SourceFile<'a>>> {
        let Some(file) = if_exists(self.task.disk.open(&self.root.join(&listed.entry.path)))?
        else {
            return self.confirm(listed).map(|()| None);
        };
        let first_block =
            self.pages.as_ref().zip(self.segment_blocks).and_then(|(_, blocks)| {
                RelationFile::parse(&listed.entry.path)?.first_block(blocks)
            });
        Ok(Some(SourceFile { reader: self, listed, file, bytes: listed.entry.size(), first_block }))
    }

    /// Has `ranges` of a file read ahead, and gives the last. Whoever reads them meets any error.
    pub(super) fn read_ahead(
        &self,
        listed: &Listed,
        ranges: impl Iterator<Item = Range<u64>>,
    ) -> Option<Arrival> {
        let file = self.task.disk.open(&self.root.join(&listed.entry.path)).ok()?;
        let range = ranges.inspect(|range| file.read_ahead(range.clone())).last()?;
        Some(Arrival { file, range })
    }

    /// Whether the server may put another file in its place, which replay would not repair.
    pub(super) fn may_be_replaced(&self, listed: &Listed) -> bool {
        let path = &listed.entry.path;
        matches!(self.kind, SourceKind::Primary | SourceKind::Standby)
            && RelationFile::parse(path).is_none()
            && !LOGGED_TREES.iter().any(|tree| path.starts_with(tree))
    }

    /// The file that has the name now, with its own size. Gives nothing if it has vanished.
    pub(super) fn as_it_is_now(&'a self, listed: &'a Listed) -> Result<Option<Job<'a>>> {
        let Some(opened) = self.open(listed)? else { return Ok(None) };
        let (entry, bytes) = (listed.entry.clone(), opened.file.metadata()?.len());
        if bytes > HELD_BYTES_MAX {
            let entry = Entry { kind: Kind::file(bytes), ..entry };
            return Ok(Some(Job::file(entry, move || Ok(Some(SourceFile { bytes, ..opened })))));
        }
        // Small files wait in batches, too many to keep each open.
        let mut content = vec![0; bytes as usize];
        let read = opened.file.read_up_to(&mut content, 0)?;
        content.truncate(read);
        Ok(Some(Job::bytes(entry, content)))
    }

    /// Without WAL to repair it, a file must be as it was listed once it has been read.
    pub(super) fn confirm(&self, listed: &Listed) -> Result<()> {
        if matches!(self.kind, SourceKind::Primary | SourceKind::Standby) {
            return Ok(());
        }
        let path = self.root.join(&listed.entry.path);
        let what = match if_exists(self.task.disk.symlink_metadata(&path))? {
            Some(now) if listed.is_still(&now) => return Ok(()),
            Some(_) => "changed while it was read, so its copy may mix old and new",
            None => "vanished during the backup",
        };
        if self.kind == SourceKind::Stopped {
            fail!(
                Refused,
                "{path:?} {what}\nhint: Keep the cluster stopped, or start it before the backup."
            );
        }
        self.alarm(WarningCode::SourceChanged, message!("{path:?} {what}"));
        Ok(())
    }
}

impl Content for SourceFile<'_> {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let SourceReader { task, pages, .. } = self.reader;
        let wanted = self.bytes.saturating_sub(offset).min(out.len() as u64) as usize;
        let read = self.file.read_up_to(&mut out[..wanted], offset)?;
        out[read..].fill(0);
        match (pages, self.first_block) {
            (Some(pages), Some(first)) => pages.check(
                &self.file,
                &self.listed.entry.path,
                first,
                offset,
                &mut out[..read],
                &task.stop,
            ),
            _ => Ok(()),
        }
    }

    fn read_ahead(&self, range: Range<u64>) {
        self.file.read_ahead(range);
    }

    fn await_arrival(&self, range: Range<u64>) {
        self.file.await_arrival(range);
    }

    fn finish(&self) -> Result<Option<Crc>> {
        self.reader.confirm(self.listed).map(|()| None)
    }
}
