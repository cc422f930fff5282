//! The files of a chain, as the pipeline reads them.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Once;

use blockio::Crc;
use postgres::relation::RelationFile;
use store::internal::LoneFrame;
use store::{BlockHash, Chain, ChainFile, Entry, Extent, Origin, Restorable};

use super::Request;
use super::method::{Method, may_be_linked};
use crate::damage::{self, Ledger};
use crate::pipeline::{Content, Job};
use crate::{Event, Result, Task, WarningCode, units};

/// How all files are copied.
pub struct Copying<'a> {
    pub method: Method,
    stores_hashes: bool,
    request: &'a Request,
    task: &'a Task,
    ledger: Ledger,
    first_damage: Once,
}

pub struct Combined<'a> {
    copying: &'a Copying<'a>,
    entry: &'a Entry,
    file: ChainFile<'a>,
    original: Option<PathBuf>,
    is_trusted: bool,
}

impl<'a> Copying<'a> {
    pub fn new(method: Method, stores_hashes: bool, request: &'a Request, task: &'a Task) -> Self {
        Self {
            method,
            stores_hashes,
            request,
            task,
            ledger: Ledger::default(),
            first_damage: Once::new(),
        }
    }

    pub fn job(&'a self, restorable: &'a Restorable<'a>) -> Job<'a> {
        let entry = restorable.entry.clone();
        if entry.file().is_none() {
            return Job::bare(entry);
        }
        let is_of_cluster = restorable.sources().all(|backup| backup.cluster().is_some());
        let wants_hashes =
            self.stores_hashes && (!is_of_cluster || RelationFile::parse(&entry.path).is_some());
        let job = Job::file(entry, || self.open(restorable)).with_read_ahead(|| {
            if !self.method.trusts {
                restorable.read_ahead();
            }
            None
        });
        if wants_hashes { job.with_hashes(0) } else { job }
    }

    /// Damage dooms the output, but the work goes on, to find all of it.
    fn note<T>(&self, entry: &Entry, result: store::Result<T>) -> Result<Option<T>> {
        let value = self.ledger.note(entry, result)?;
        if value.is_none() {
            self.first_damage.call_once(|| {
                let path = &entry.path;
                self.task.notice(message!(
                    "{path:?} is damaged\ndetail: pbackup is reading on, to list all damaged files."
                ));
            });
        }
        Ok(value)
    }

    /// Fails if any file was found damaged. The output must not be committed before this.
    pub fn require_whole(&self, chain: &Chain) -> Result<()> {
        let losses = self.ledger.take();
        if losses.is_empty() {
            return Ok(());
        }
        Err(damage::listing(losses.into_values().collect(), chain.backups()))
    }

    /// Gives nothing if the file is damaged.
    pub fn open(&'a self, restorable: &'a Restorable<'a>) -> Result<Option<Combined<'a>>> {
        self.task.stop.check()?;
        let (entry, path, task) = (&restorable.entry, &restorable.entry.path, self.task);
        let Some(file) = self.note(entry, restorable.open())? else { return Ok(None) };
        if file.differs_from_stock() {
            task.warn(WarningCode::DiffersFromStock, message!(
                "{path:?} was cut short and grew again within the chain\ndetail: pg_combinebackup would bring its deleted blocks back. This output does not have them."
            ));
        }
        if self.request.debug {
            let parts =
                restorable.sources().zip(file.bytes_by_source()).filter(|(_, bytes)| *bytes > 0);
            let parts = parts.map(|(backup, bytes)| (backup.path().to_owned(), bytes)).collect();
            task.emit(Event::FileParts { path: path.clone(), bytes: entry.size(), parts });
        }
        let original =
            file.identical_file().filter(|_| self.method.links && may_be_linked(&restorable.entry));
        let is_trusted = self.method.trusts
            && (self.method.shares || original.is_some())
            && file.can_derive_crc();
        Ok(Some(Combined { copying: self, entry, file, original, is_trusted }))
    }

    /// Says what the user should know about the inputs, now that they have been read.
    pub fn warn(&self, chain: &Chain, origin: &Origin, judges_wal: bool) {
        let task = self.task;
        for backup in chain.backups() {
            damage::warn_of_defects(backup, self.task);
            if backup.unverified_bytes() > 0 && !self.request.dry_run {
                let bytes = units::bytes(backup.unverified_bytes());
                let text =
                    message!("{bytes} of {:?} have no checksum, and are unverified", backup.path());
                if backup.has_lost_metadata() {
                    task.alarm(WarningCode::NotVerified, text)
                } else {
                    task.notice(text)
                }
            }
        }
        for alarm in &origin.alarms {
            task.alarm(
                WarningCode::TakenWithWarning,
                message!("when the backup was taken: {alarm}"),
            );
        }
        if let Some(facts) =
            origin.cluster.as_ref().filter(|facts| !facts.wal_included && !judges_wal)
        {
            let (start, end) = (facts.start_lsn, facts.end_lsn);
            task.warn(
                WarningCode::NoWal,
                message!(
                    "the backup holds no WAL\ndetail: To start, it needs {start} to {end} from your archive."
                ),
            );
        }
    }
}

impl Content for Combined<'_> {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.copying.note(self.entry, self.file.read(offset, out)).map(drop)
    }

    fn read_ahead(&self, range: Range<u64>) {
        self.file.read_ahead(range);
    }

    fn extents(
        &self,
        range: Range<u64>,
        each: &mut dyn FnMut(Extent<'_>) -> store::Result<()>,
    ) -> Result<()> {
        if self.copying.method.shares {
            self.copying.note(self.entry, self.file.extents(range, each))?;
        }
        Ok(())
    }

    fn frame(&self, range: Range<u64>) -> Option<LoneFrame<'_>> {
        self.copying.request.placement.as_ref().and_then(|_| self.file.unchanged_frame(range))
    }

    fn hashes(&self, range: Range<u64>) -> Option<Vec<BlockHash>> {
        // Damage to the old hashes is no damage to the data.
        self.file.hashes(range).ok()
    }

    fn linkable(&self) -> Option<PathBuf> {
        self.original.clone()
    }

    fn is_trusted(&self) -> bool {
        self.is_trusted
    }

    fn finish(&self) -> Result<Option<Crc>> {
        if self.is_trusted {
            return self.copying.note(self.entry, self.file.derive_crc());
        }
        self.copying.note(self.entry, self.file.finish()).map(|_| None)
    }
}
