//! Putting frames back in order, and appending each to its archive.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use blockio::internal::{limits, threads};
use blockio::{Disk, Mode, Stop, SyncQueue};
use compress::stream::SingleFrame;
use compress::{Codec, Spec};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::catalog::Volume;
use crate::layout::TarArchive;
use crate::writing::SinkSettings;
use crate::writing::frame::{self, FinishedFrame};
use crate::writing::meter::Meter;
use crate::writing::threads::Threads;
use crate::writing::volume::VolumeWriter;
use crate::{Error, FrameNumber, Result};

/// A batch that put nothing into an archive still takes its turn.
type Turn = Option<(TarArchive, FinishedFrame)>;

#[derive(Default)]
struct Queue {
    next: u32,
    early: BTreeMap<FrameNumber, Turn>,
    closed: bool,
}

struct OrderedFrames {
    queue: Mutex<Queue>,
    changed: Condvar,
    stop: Stop,
    /// How far ahead of the next frame a worker may deliver.
    window: u32,
}

pub struct Archives {
    shared: Arc<OrderedFrames>,
    thread: Threads<ArchiveWriter>,
}

impl Archives {
    pub fn start(root: &Path, settings: &SinkSettings) -> Result<Self> {
        let (stop, window) = (settings.stop.clone(), settings.jobs as u32 + 2);
        let shared = Arc::new(OrderedFrames {
            queue: Mutex::default(),
            changed: Condvar::new(),
            stop,
            window,
        });
        let writer = ArchiveWriter {
            disk: settings.disk.clone(),
            root: root.to_owned(),
            mode: settings.permissions.file(),
            spec: settings.compression,
            jobs: settings.jobs,
            zstd_workers: 0,
            open: BTreeMap::new(),
            // An archive is one stream.
            meter: Meter::new(Some(1), 1),
        };
        let mut thread = Threads::new(&settings.stop);
        let source = Arc::clone(&shared);
        thread.spawn(move || source.write_in_order(writer))?;
        Ok(Self { shared, thread })
    }

    pub fn push(&self, number: FrameNumber, turn: Turn) -> Result<()> {
        let shared = &self.shared;
        let mut queue = shared.queue.lock();
        while number.0 >= queue.next + shared.window {
            shared.stop.wait(&shared.changed, &mut queue)?;
        }
        queue.early.insert(number, turn);
        shared.changed.notify_all();
        Ok(())
    }

    /// Ends every archive, and hands it to `sync`.
    pub fn close(mut self, sync: &SyncQueue) -> Result<(Vec<Volume>, Meter)> {
        self.shared.close();
        let mut writer = self.thread.join()?.pop().expect("one thread was started");
        let spec =
            if writer.spec.wants_single_frame() { Spec::new(Codec::None) } else { writer.spec };
        let end = frame::end_of_archive(spec)?;
        let mut volumes = Vec::new();
        while let Some((_, mut archive)) = writer.open.pop_first() {
            archive.append(&end, &mut writer.meter)?;
            if let Some(stream) = archive.single_frame {
                archive.volume.append_opaque(&stream.finish().map_err(Error::compress)?)?;
            }
            volumes.push(archive.volume.close(sync)?);
        }
        Ok((volumes, writer.meter))
    }
}

impl Drop for Archives {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl OrderedFrames {
    fn close(&self) {
        self.queue.lock().closed = true;
        self.changed.notify_all();
    }

    fn write_in_order(&self, mut writer: ArchiveWriter) -> Result<ArchiveWriter> {
        let mut queue = self.queue.lock();
        loop {
            let next = FrameNumber(queue.next);
            match queue.early.remove(&next) {
                Some(turn) => {
                    queue.next += 1;
                    self.changed.notify_all();
                    MutexGuard::unlocked(&mut queue, || {
                        turn.map_or(Ok(()), |(archive, frame)| writer.append(archive, &frame))
                    })?;
                }
                None if queue.closed => return Ok(writer),
                None => self.stop.wait(&self.changed, &mut queue)?,
            }
        }
    }
}

struct ArchiveWriter {
    disk: Disk,
    root: PathBuf,
    mode: Mode,
    spec: Spec,
    jobs: usize,
    /// The threads that libzstd has for all open archives together.
    zstd_workers: usize,
    open: BTreeMap<TarArchive, OpenArchive>,
    meter: Meter,
}

struct OpenArchive {
    volume: VolumeWriter,
    /// If present, frames arrive uncompressed and go through it.
    single_frame: Option<SingleFrame>,
}

impl ArchiveWriter {
    fn append(&mut self, archive: TarArchive, frame: &FinishedFrame) -> Result<()> {
        let open = match self.open.entry(archive) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(vacant) => {
                let name = archive.file_name(self.spec.codec());
                let file = self.disk.create(&self.root.join(&name), self.mode)?;
                let single_frame = self.spec.wants_single_frame().then(|| {
                    let workers = fit_zstd_workers(self.spec, self.jobs, self.zstd_workers);
                    self.zstd_workers += workers;
                    SingleFrame::with_workers(self.spec, workers)
                });
                vacant.insert(OpenArchive {
                    volume: VolumeWriter::new(
                        file,
                        Volume::new(name, 0),
                        self.spec.codec(),
                        &[],
                        None,
                    )?,
                    single_frame: single_frame.transpose().map_err(Error::compress)?,
                })
            }
        };
        open.append(frame, &mut self.meter)
    }
}

/// Each archive gets at most half of what the earlier ones have left, which may be none.
fn fit_zstd_workers(spec: Spec, jobs: usize, taken: usize) -> usize {
    let by_memory = limits::memory_budget() / 2 / SingleFrame::worker_bytes(spec);
    let left = threads::spare(by_memory as usize).saturating_sub(taken);
    SingleFrame::workers_wanted(spec, jobs).min(left.div_ceil(2))
}

impl OpenArchive {
    fn append(&mut self, frame: &FinishedFrame, meter: &mut Meter) -> Result<()> {
        let ready = self.single_frame.as_mut().map(|stream| stream.push(&frame.bytes));
        let ready = ready.transpose().map_err(Error::compress)?;
        let bytes = ready.as_ref().map_or(frame.bytes.len(), Vec::len);
        meter.begin(bytes, Instant::now());
        match ready {
            Some(ready) => self.volume.append_opaque(&ready)?,
            None => self.volume.append(frame)?,
        }
        meter.end(bytes, Instant::now());
        Ok(())
    }
}
