//! Finding every file that damage affects, instead of stopping at the first.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use blockio::Crc;
use parking_lot::Mutex;
use postgres::checksum::Algorithm;
use store::sink::Discard;
use store::{Area, Backup, Defect, Entry, Opener, StoredFile};

use crate::pipeline::{self, Content, Depth, Job, Setup};
use crate::task::ProgressCounter;
use crate::{Error, Message, Result, Task, WarningCode, margins, units};

/// Each may be a long time-out, so a backup is left after this many failed reads.
const TROUBLES_MAX: usize = 20;

/// What is wrong with each file that cannot be read. One reason for each is enough.
pub type Losses = BTreeMap<(Area, PathBuf), Message>;

/// Collects [`Losses`] from many threads.
#[derive(Default)]
pub struct Ledger(Mutex<Losses>);

impl Ledger {
    /// Turns damage into `None`. Any other failure stays one.
    pub fn note<T>(&self, entry: &Entry, result: store::Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(error @ store::Error::Unreadable { .. }) => {
                self.0.lock().entry((entry.area, entry.path.clone())).or_insert(Message::of(error));
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    pub fn take(&self) -> Losses {
        std::mem::take(&mut self.0.lock())
    }
}

/// The backup that could not be opened because one of its key files is lost, if that is the error.
pub fn remains(error: &store::Error, opener: &Opener) -> Option<Backup> {
    let store::Error::Unreadable { backup, .. } = error else { return None };
    opener.open_remains(backup).ok().flatten()
}

/// One error for all files that cannot be restored, and last the defects that may explain them.
pub fn listing(problems: BTreeSet<Message>, backups: &[Backup]) -> Error {
    let count = problems.len();
    let defects = backups.iter().flat_map(Backup::defects).map(|defect| Message::of(defect.0));
    let all: Vec<_> = problems.into_iter().chain(defects).collect();
    if let [only] = &all[..] {
        return error!(Damaged, "{only}");
    }
    let lines: String = all.iter().map(|it| format!("\n  {}", it.one_line())).collect();
    error!(Damaged, "{} cannot be restored:{lines}", units::count(count as u64, "file"))
}

/// Reads every stored byte of one backup. Also returns the trouble that has kept files from being
/// read, which may be whole.
pub fn read_all(
    backup: &Backup,
    progress: &ProgressCounter,
    task: &Task,
) -> Result<(Losses, BTreeSet<Message>)> {
    task.step(format!("reading {:?}", backup.path()));
    let jobs = task.jobs();
    let (ledger, troubles) = (Ledger::default(), Mutex::default());
    let setup =
        Setup { sink: &Discard, stop: &task.stop, progress, jobs, algorithm: Algorithm::None };
    pipeline::run(setup, |pipeline| {
        let mut files: Vec<_> =
            backup.items().iter().filter(|item| item.entry.file().is_some()).collect();
        files.sort_by_key(|item| item.first_frame());
        let to_read = files.iter().filter(|item| !item.was_streamed());
        pipeline.plan([].into_iter(), to_read.map(|item| item.entry.size()).sum())?;
        let mut feeder = pipeline.feeder_with(Depth::for_backups(std::slice::from_ref(backup), 1));
        for item in files {
            let (entry, ledger, troubles) = (&item.entry, &ledger, &troubles);
            let open = move || {
                let attempts = Attempts { entry, ledger, troubles, has_trouble: false.into() };
                Ok(attempts
                    .make(|| backup.open_file(item))?
                    .map(|file| CheckedFile { file, attempts }))
            };
            if !item.was_streamed() {
                feeder.feed(Job::file(entry.clone(), open).with_read_ahead(|| {
                    backup.read_ahead(item, entry.size());
                    None
                }))?;
            } else if let Some(checked) = open()? {
                checked.finish()?;
            }
        }
        feeder.settle()
    })?;
    let mut troubles: Vec<Message> = troubles.into_inner();
    if troubles.len() < TROUBLES_MAX {
        backup.audit(jobs)?;
    } else {
        troubles.push(message!(
            "the rest of {:?} was not read\ndetail: Too many reads of it had failed.",
            backup.path()
        ));
    }
    Ok((ledger.take(), troubles.into_iter().collect()))
}

/// For a command that can do without the parts that these are about.
pub fn warn_of_defects(backup: &Backup, task: &Task) {
    let (defects, troubles) = (backup.defects(), backup.troubles());
    let has_parity = backup.record().is_some_and(|record| record.parity() > 0);
    for defect in &defects {
        let (code, text) = (code_of(defect, &troubles), Message::of(&defect.0));
        if has_parity { task.alarm(code, text) } else { task.warn(code, text) }
    }
    if let Some(record) = backup.record().filter(|_| has_parity && defects.len() > troubles.len()) {
        let text = margins::needs_repair(record, backup.path(), backup.directories().len(), task);
        task.alarm(WarningCode::BackupDefect, text);
    }
}

pub fn code_of(defect: &Defect, troubles: &[Defect]) -> WarningCode {
    if troubles.contains(defect) { WarningCode::Trouble } else { WarningCode::BackupDefect }
}

/// The reads of one file.
struct Attempts<'a> {
    entry: &'a Entry,
    ledger: &'a Ledger,
    troubles: &'a Mutex<Vec<Message>>,
    has_trouble: AtomicBool,
}

impl Attempts<'_> {
    /// Gives nothing after damage or trouble.
    fn make<T>(&self, read: impl FnOnce() -> store::Result<T>) -> Result<Option<T>> {
        if self.has_trouble.load(Ordering::Relaxed) || self.troubles.lock().len() >= TROUBLES_MAX {
            return Ok(None);
        }
        match read() {
            Err(trouble) if trouble.is_trouble() => {
                self.has_trouble.store(true, Ordering::Relaxed);
                self.troubles.lock().push(Message::of(trouble));
                Ok(None)
            }
            result => self.ledger.note(self.entry, result),
        }
    }
}

struct CheckedFile<'a> {
    file: StoredFile<'a>,
    attempts: Attempts<'a>,
}

impl Content for CheckedFile<'_> {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.attempts.make(|| self.file.read(offset, out)).map(drop)
    }

    fn read_ahead(&self, range: Range<u64>) {
        self.file.read_ahead(range);
    }

    fn finish(&self) -> Result<Option<Crc>> {
        self.attempts.make(|| self.file.finish()).map(|_| None)
    }
}
