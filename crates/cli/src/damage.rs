//! Finding every file that damage affects, instead of stopping at the first.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;
use blockio::Crc;
use parking_lot::Mutex;
use postgres::checksum::Algorithm;
use store::sink::Discard;
use store::{Area, Backup, Entry, Error, Opener, StoredFile};

use crate::context::Context;
use crate::pipeline::{self, Content, Job, Setup};
use crate::ui::{Progress, units};

/// What is wrong with each file that cannot be read. One reason for each is enough.
pub type Losses = BTreeMap<(Area, PathBuf), String>;

/// Collects [`Losses`] from many threads.
#[derive(Default)]
pub struct Ledger(Mutex<Losses>);

impl Ledger {
    /// Turns damage into `None`. Any other failure stays one.
    pub fn note<T>(&self, entry: &Entry, result: store::Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(error @ Error::Unreadable { .. }) => {
                self.0.lock().entry((entry.area, entry.path.clone())).or_insert(error.to_string());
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
pub fn remains(error: &Error, opener: &Opener) -> Option<Backup> {
    let Error::Unreadable { backup, .. } = error else { return None };
    opener.open_remains(backup).ok().flatten()
}

/// One error for all files that cannot be restored, and last the defects that may explain them.
pub fn listing(problems: BTreeSet<String>, backups: &[Backup]) -> anyhow::Error {
    let count = problems.len();
    let defects = backups.iter().flat_map(Backup::defects).map(|defect| defect.0);
    match &problems.into_iter().chain(defects).collect::<Vec<_>>()[..] {
        [only] => anyhow::anyhow!("{only}"),
        lines => anyhow::anyhow!(
            "{} cannot be restored:\n  {}",
            units::count(count as u64, "file"),
            lines.join("\n  ")
        ),
    }
}

/// Reads every stored byte of one backup.
pub fn in_backup(
    backup: &Backup,
    jobs: usize,
    progress: &Progress,
    context: &Context,
) -> Result<Losses> {
    context.console.step(format!("reading {:?}", backup.path()));
    let ledger = Ledger::default();
    let setup =
        Setup { sink: &Discard, stop: &context.stop, progress, jobs, algorithm: Algorithm::None };
    pipeline::run(setup, |pipeline| {
        let files = || backup.items().iter().filter(|item| item.entry.file().is_some());
        let to_read = files().filter(|item| !item.was_streamed());
        pipeline.plan([].into_iter(), to_read.map(|item| item.entry.size()).sum())?;
        let mut feeder = pipeline.feeder();
        for item in files() {
            let (entry, ledger) = (&item.entry, &ledger);
            let open = move || {
                let file = ledger.note(entry, backup.open_file(item))?;
                Ok(file.map(|file| Checked { file, entry, ledger }))
            };
            if !item.was_streamed() {
                feeder.feed(Job::file(entry.clone(), open))?;
            } else if let Some(checked) = open()? {
                checked.finish()?;
            }
        }
        feeder.settle()
    })?;
    backup.audit(jobs)?;
    Ok(ledger.take())
}

struct Checked<'a> {
    file: StoredFile<'a>,
    entry: &'a Entry,
    ledger: &'a Ledger,
}

impl Content for Checked<'_> {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.ledger.note(self.entry, self.file.read(offset, out)).map(drop)
    }

    fn read_ahead(&self, range: Range<u64>) {
        self.file.read_ahead(range);
    }

    fn finish(&self) -> Result<Option<Crc>> {
        self.ledger.note(self.entry, self.file.finish()).map(|_| None)
    }
}
