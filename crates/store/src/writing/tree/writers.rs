//! The threads that write the pieces of large files.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use blockio::{ALIGNMENT, Buffer, DirectFile, Disk, File, Stop, SyncQueue};
use crossbeam_channel::{Receiver, Sender};
use parking_lot::{Condvar, Mutex};

use super::apply_owner_and_time;
use crate::writing::SinkSettings;
use crate::writing::meter::Meter;
use crate::writing::share::Sharer;
use crate::writing::threads::{Threads, fit_writers};
use crate::{Entry, Permissions, Result, SourceKind};

/// Nothing is compressed, so the device is the bottleneck from the start.
const USUAL_WRITERS: usize = 4;

pub struct TreeState {
    pub disk: Disk,
    pub permissions: Permissions,
    pub sync: SyncQueue,
    pub meter: Mutex<Meter>,
    pub sharer: Sharer,
    /// Whether files get the mode, time and owner of their entries.
    keeps_attributes: bool,
    pub stop: Stop,
    /// Whether the queue has ended. Writers beyond the limit wait for that, or for a higher limit.
    has_ended: Mutex<bool>,
    changed: Condvar,
}

/// A large file. Whoever drops the last reference has written its last piece, and closes it.
pub struct OpenFile {
    pub entry: Arc<Entry>,
    pub file: DirectFile,
}

pub struct Write {
    pub file: Arc<OpenFile>,
    pub offset: u64,
    pub bytes: Buffer,
    /// The parts of the file to write. Each starts aligned.
    pub parts: Vec<Range<u64>>,
}

/// Dropping the sender ends the threads. There is none if no thread could be started.
pub fn start(
    settings: &SinkSettings,
    sync: SyncQueue,
) -> (Option<Sender<Write>>, Threads, Arc<TreeState>) {
    let meter = Meter::new(settings.writers, USUAL_WRITERS);
    let ceiling = meter.governor.ceiling();
    let shared = Arc::new(TreeState {
        disk: settings.disk.clone(),
        permissions: settings.permissions,
        sync,
        meter: Mutex::new(meter),
        sharer: Sharer::new(settings.copies_in_kernel),
        keeps_attributes: settings.source == SourceKind::Directory,
        stop: settings.stop.clone(),
        has_ended: Mutex::new(false),
        changed: Condvar::new(),
    });
    let (sender, receiver) = crossbeam_channel::bounded(1);
    let mut threads = Threads::new(&settings.stop);
    let count = threads.spawn_writers(fit_writers(ceiling, 1), |rank| {
        let (shared, receiver) = (Arc::clone(&shared), receiver.clone());
        move || shared.serve(rank, &receiver)
    });
    shared.meter.lock().governor.restrict(count);
    ((count > 0).then_some(sender), threads, shared)
}

impl TreeState {
    fn serve(&self, rank: usize, writes: &Receiver<Write>) -> Result<()> {
        let limit = || self.meter.lock().governor.limit();
        loop {
            let mut has_ended = self.has_ended.lock();
            while rank >= limit() && !*has_ended {
                self.stop.wait(&self.changed, &mut has_ended)?;
            }
            drop(has_ended);
            let Ok(write) = writes.recv() else {
                *self.has_ended.lock() = true;
                self.changed.notify_all();
                return Ok(());
            };
            let old_limit = limit();
            self.write(write)?;
            if limit() > old_limit {
                self.changed.notify_all();
            }
        }
    }

    pub fn write(&self, Write { file, offset, mut bytes, parts }: Write) -> Result<()> {
        bytes.pad_to(ALIGNMENT);
        for part in parts {
            let end = ((part.end - offset) as usize).next_multiple_of(ALIGNMENT);
            let bytes = &bytes[(part.start - offset) as usize..end];
            self.meter.lock().begin(bytes.len(), Instant::now());
            for run in runs_to_write(&file.entry, bytes) {
                file.file.write_aligned(&bytes[run.clone()], part.start + run.start as u64)?;
            }
            self.meter.lock().end(bytes.len(), Instant::now());
        }
        let Some(OpenFile { entry, file }) = Arc::into_inner(file) else { return Ok(()) };
        if !entry.size().is_multiple_of(ALIGNMENT as u64) {
            file.file().set_len(entry.size())?;
        }
        self.close(&entry, file.into_file())
    }

    pub fn close(&self, entry: &Entry, file: File) -> Result<()> {
        if self.keeps_attributes {
            apply_owner_and_time(&self.disk, file.path(), entry.attributes)?;
            file.set_mode(entry.attributes.mode)?;
        }
        Ok(self.sync.file(file)?)
    }
}

pub fn is_sparse(entry: &Entry) -> bool {
    entry.file().is_some_and(|info| info.sparse)
}

/// All of `bytes`, or for a sparse file the runs of blocks that are not zero.
pub fn runs_to_write(entry: &Entry, bytes: &[u8]) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (index, block) in bytes.chunks(ALIGNMENT).enumerate() {
        let range = index * ALIGNMENT..index * ALIGNMENT + block.len();
        match runs.last_mut() {
            _ if is_sparse(entry) && *block == [0; ALIGNMENT][..block.len()] => {}
            Some(run) if run.end == range.start => run.end = range.end,
            _ => runs.push(range),
        }
    }
    runs
}
