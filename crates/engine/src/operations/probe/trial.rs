//! One measurement: some writers on one mount, who append to a file each and then sync it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use blockio::{ALIGNMENT, Appender, Buffer, Device, Durability, Mode, in_parallel};
use store::PIECE_BYTES;

use crate::{Result, Task, units};

/// Writes start this small, so that a slow mount cannot overrun the time by much.
const WRITE_BYTES_MIN: usize = 64 << 10;
/// They double while one takes less than this fraction of the time.
const WRITE_TIME_DIVISOR: u32 = 16;
/// One of the smallest writes for each of the most writers.
const SPACE_BYTES_MIN: u64 = 1 << 20;

pub struct Mount {
    pub path: PathBuf,
    pub device: Device,
    /// The most bytes that it may hold at once.
    pub space: u64,
    /// The features that its filesystem lacks.
    pub lacks: Vec<&'static str>,
}

/// Writes noise, since a filesystem may compress.
pub struct Bench<'a> {
    task: &'a Task,
    noise: Buffer,
    time: Duration,
}

impl Mount {
    /// Fails unless a backup could be written there.
    pub(super) fn open(path: &Path, space: u64, task: &Task) -> Result<Self> {
        let disk = &task.disk;
        if !disk.metadata(path)?.is_dir() {
            fail!(Refused, "{path:?} is not a directory\nhint: Give a directory on each mount.");
        }
        let free = disk.free_bytes(path)?;
        if free / 2 < SPACE_BYTES_MIN {
            fail!(
                Refused,
                "{path:?} has only {} free, which is too little to measure",
                units::bytes(free)
            );
        }
        Ok(Self {
            path: path.to_owned(),
            device: disk.device(&disk.canonicalize(path)?)?,
            space: space.min(free / 2),
            lacks: blockio::probe(disk, path, Durability::Fsync)?,
        })
    }
}

impl<'a> Bench<'a> {
    pub fn new(time: Duration, task: &'a Task) -> Self {
        let mut noise = Buffer::with_capacity(PIECE_BYTES);
        fastrand::fill(noise.grow(PIECE_BYTES));
        Self { task, noise, time }
    }

    /// Runs each mount with its writers until it has taken its bytes, all at once. Returns the
    /// bytes a second of them all.
    pub fn measure(&self, loads: &[(&Mount, usize, u64)]) -> Result<f64> {
        let left: Vec<_> = loads.iter().map(|(_, _, bytes)| AtomicU64::new(*bytes)).collect();
        let mut streams = Vec::new();
        for ((mount, writers, _), left) in loads.iter().zip(&left) {
            streams.extend(std::iter::repeat_n((&mount.path, left), *writers));
        }
        let began = Instant::now();
        let files = in_parallel(&streams, streams.len(), |(path, left)| {
            self.task.stop.guard(|| self.write(path, left, began))
        })?;
        // Freeing the space is not part of the time.
        let seconds = began.elapsed().as_secs_f64();
        Ok(files.iter().map(|(_, bytes)| *bytes).sum::<u64>() as f64 / seconds)
    }

    fn write(
        &self,
        directory: &Path,
        left: &AtomicU64,
        began: Instant,
    ) -> Result<(blockio::File, u64)> {
        let path = directory.join(format!("pbackup-{:016x}.probe", fastrand::u64(..)));
        let (disk, is_object) = (self.task.disk.for_notes(), blockio::is_object(&path));
        let file = disk.create(&path, Mode(0o600))?;
        // Without a name, it cannot be left behind however we end. An object gets its own when it is synced.
        (!is_object).then(|| disk.remove_file(&path)).transpose()?;
        let (mut file, mut wanted) = (Appender::new(file)?, WRITE_BYTES_MIN);
        loop {
            self.task.stop.check()?;
            let take = |left: u64| Some(left.saturating_sub(wanted as u64));
            let (Ok(had) | Err(had)) =
                left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
            let (bytes, write_began) = (had.min(wanted as u64) as usize, Instant::now());
            file.append(&self.noise[..bytes / ALIGNMENT * ALIGNMENT])?;
            if bytes < wanted || began.elapsed() >= self.time {
                break;
            }
            if write_began.elapsed() < self.time / WRITE_TIME_DIVISOR {
                wanted = PIECE_BYTES.min(wanted * 2);
            }
        }
        let (bytes, file) = (file.position(), file.finish()?);
        file.sync()?;
        is_object.then(|| disk.remove_file(&path)).transpose()?;
        Ok((file, bytes))
    }
}
