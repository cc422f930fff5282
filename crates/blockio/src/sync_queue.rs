//! Making many files durable without holding up the writers.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Sender, TrySendError};
use parking_lot::Mutex;

use crate::sys::Writeback;
use crate::{Disk, Error, File, Result, in_parallel, is_object};

/// Syncs that are in flight together share one journal commit.
const THREADS: usize = 8;
/// Files that wait with their descriptor open. With [`THREADS`], this is the descriptor budget.
const WAITING_OPEN_MAX: usize = 32;

/// How written files are made durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Not at all.
    None,
    /// One `fsync` for each file and directory.
    Fsync,
    /// One `syncfs` for each filesystem, which also waits for other programs' writes.
    Syncfs,
}

enum Request {
    Open(File),
    Closed(PathBuf),
    Directory(PathBuf),
}

#[derive(Default)]
struct State {
    requested: HashSet<PathBuf>,
    /// Directories, which can gain names until the end, and files that found the queue full.
    deferred: Vec<Request>,
    /// A descriptor from before the first write, so that `syncfs` reports every error since.
    filesystems: BTreeMap<u64, File>,
    failure: Option<Error>,
}

/// Collects requests to sync, each keyed by its path, and serves each path once.
///
/// A request never blocks on the disk. Nothing is known to be durable before [`SyncQueue::finish`].
pub struct SyncQueue {
    disk: Disk,
    durability: Durability,
    state: Arc<Mutex<State>>,
    sender: Option<Sender<Request>>,
    threads: Vec<JoinHandle<()>>,
}

impl SyncQueue {
    /// Starts the threads that sync.
    pub fn new(disk: &Disk, durability: Durability) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let (sender, receiver) = crossbeam_channel::bounded(WAITING_OPEN_MAX);
        let count = if durability == Durability::Fsync { THREADS } else { 0 };
        let threads = (0..count).map(|_| {
            let (disk, state, receiver) = (disk.clone(), Arc::clone(&state), receiver.clone());
            thread::spawn(move || {
                for request in receiver {
                    if let Err(error) = serve(&disk, request) {
                        state.lock().failure.get_or_insert(error);
                    }
                }
            })
        });
        let threads = threads.collect();
        Self { disk: disk.clone(), durability, state, sender: Some(sender), threads }
    }

    /// What it was made with.
    pub fn durability(&self) -> Durability {
        self.durability
    }

    /// Takes a file whose writing is complete, and starts its writeback.
    /// Its directory must be requested too. An earlier sync's failure is returned here.
    pub fn file(&self, file: File) -> Result<()> {
        if is_object(file.path()) || self.durability == Durability::None {
            return file.close();
        }
        file.write_back(Writeback::Start)?;
        if self.durability == Durability::Syncfs {
            return Ok(());
        }
        let mut state = self.state.lock();
        if let Some(failure) = &state.failure {
            return Err(failure.duplicate());
        }
        if !state.requested.insert(file.path().to_owned()) {
            return Ok(());
        }
        let sender = self.sender.as_ref().expect("present until the queue is consumed");
        if let Err(TrySendError::Full(Request::Open(file))) = sender.try_send(Request::Open(file)) {
            state.deferred.push(Request::Closed(file.path().to_owned()));
        }
        Ok(())
    }

    /// Notes a directory whose names change. Call it before writing the files in it.
    pub fn directory(&self, path: &Path) -> Result<()> {
        let mut state = self.state.lock();
        match self.durability {
            Durability::None => {}
            _ if is_object(path) => {}
            _ if !state.requested.insert(path.to_owned()) => {}
            Durability::Fsync => state.deferred.push(Request::Directory(path.to_owned())),
            Durability::Syncfs => {
                let directory = self.disk.open(path)?;
                state.filesystems.entry(directory.metadata()?.dev()).or_insert(directory);
            }
        }
        Ok(())
    }

    /// After `Ok`, all that was requested survives power loss. A failure is final.
    pub fn finish(mut self) -> Result<()> {
        let deferred = std::mem::take(&mut self.state.lock().deferred);
        let sender = self.sender.take().expect("present until the queue is consumed");
        for request in deferred {
            sender.send(request).expect("the threads outlive the sender");
        }
        drop(sender);
        self.threads.drain(..).for_each(|thread| thread.join().expect("a sync thread panicked"));
        let state = std::mem::take(&mut *self.state.lock());
        if let Some(failure) = state.failure {
            return Err(failure);
        }
        let filesystems: Vec<_> = state.filesystems.into_values().collect();
        in_parallel(&filesystems, THREADS, File::sync_filesystem).map(drop)
    }
}

impl Drop for SyncQueue {
    fn drop(&mut self) {
        self.sender = None;
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn serve(disk: &Disk, request: Request) -> Result<()> {
    match request {
        Request::Open(file) => file.sync_for_good(),
        Request::Closed(path) => disk.open(&path)?.sync_for_good(),
        Request::Directory(path) => disk.sync_directory(&path),
    }
}
