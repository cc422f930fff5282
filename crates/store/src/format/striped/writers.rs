//! The threads that pull frames from the balancer and append them to volumes.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use blockio::{Disk, Durability, Mode, Stop, SyncQueue, in_parallel};
use compress::Encoding;
use parking_lot::{Condvar, Mutex, RwLock};

use super::balancer::{Balancer, Delivery, DeviceId, Load};
use super::closing::Ballast;
use crate::catalog::Volume;
use crate::layout::volume_name;
use crate::room::Room;
use crate::writing::frame::{self, FinishedFrame};
use crate::writing::threads::{Threads, fit_writers};
use crate::writing::volume::VolumeWriter;
use crate::writing::{SinkSettings, destination};
use crate::{Destination, Error, Recipient, Result};

impl Load for FinishedFrame {
    fn bytes(&self) -> usize {
        self.bytes.len()
    }

    fn source_bytes(&self) -> usize {
        self.frame.decoded_bytes as usize
    }
}

struct VolumeQueueState {
    balancer: Balancer<FinishedFrame>,
    /// For each destination, the volumes that no thread is writing to.
    idle_volumes: Vec<Vec<VolumeWriter>>,
    /// Objects that were ended early, having reached their limit.
    finished: Vec<Volume>,
    /// No more frames will come.
    closed: bool,
    abandoned: bool,
}

struct VolumeQueue {
    state: Mutex<VolumeQueueState>,
    changed: Condvar,
    /// Writers beyond their device's limit wait here, so that not every frame wakes them.
    limit_changed: Condvar,
    stop: Stop,
    disk: Disk,
    paths: Vec<PathBuf>,
    rooms: Vec<Room>,
    ballasts: RwLock<Vec<Option<Ballast>>>,
    mode: Mode,
    encoding: Encoding,
    recipients: Vec<Recipient>,
    /// What ends each volume.
    end: FinishedFrame,
    volume_count: AtomicUsize,
    waiting_max: usize,
    /// Whether the backup can go on when a destination is full.
    has_spare: bool,
}

pub struct Writers {
    shared: Arc<VolumeQueue>,
    threads: Threads,
}

/// Every frame is written, and the volumes are still open.
pub struct Drained(Arc<VolumeQueue>);

impl Writers {
    pub fn start(
        paths: &[PathBuf],
        ballasts: Vec<Option<Ballast>>,
        settings: &SinkSettings,
    ) -> Result<Self> {
        let (mut distinct, mut devices) = (Vec::new(), Vec::new());
        for path in paths {
            let device = settings.disk.device(path)?;
            if !distinct.contains(&device) {
                distinct.push(device.clone());
            }
            devices.extend(distinct.iter().position(|known| *known == device).map(DeviceId));
        }
        let balancer = Balancer::new(&devices, settings.copies, settings.writers);
        let idle_volumes = paths.iter().map(|_| Vec::new()).collect();
        let shared = Arc::new(VolumeQueue {
            state: Mutex::new(VolumeQueueState {
                balancer,
                idle_volumes,
                finished: Vec::new(),
                closed: false,
                abandoned: false,
            }),
            changed: Condvar::new(),
            limit_changed: Condvar::new(),
            stop: settings.stop.clone(),
            disk: settings.disk.clone(),
            paths: paths.to_vec(),
            rooms: Room::of_each(paths, &settings.disk)?,
            ballasts: RwLock::new(ballasts),
            mode: settings.permissions.file(),
            encoding: settings.compression.encoding(),
            recipients: settings.recipients.clone(),
            end: frame::end_of_archive(settings.compression)?,
            volume_count: AtomicUsize::new(0),
            waiting_max: settings.copies + 1,
            has_spare: paths.len() > settings.copies,
        });
        // Each destination has a volume even if it never takes a frame, so that `volume-*` matches.
        for destination in 0..paths.len() {
            let volume = shared.create_volume(destination)?;
            shared.state.lock().idle_volumes[destination].push(volume);
        }
        // From here on, dropping it ends the threads.
        let mut writers = Self { shared, threads: Threads::new(&settings.stop) };
        writers.spawn(distinct.len())?;
        Ok(writers)
    }

    /// Each device needs one, and gets more as the limits allow.
    fn spawn(&mut self, devices: usize) -> Result<()> {
        let writer = |device, rank| {
            let shared = Arc::clone(&self.shared);
            move || shared.write_frames(device, rank)
        };
        (0..devices).try_for_each(|device| self.threads.spawn(writer(DeviceId(device), 0)))?;
        for device in (0..devices).map(DeviceId) {
            let ceiling = self.shared.state.lock().balancer.meter(device).governor().ceiling();
            let wanted = fit_writers(ceiling, devices) - 1;
            let more = self.threads.spawn_writers(wanted, |rank| writer(device, 1 + rank));
            self.shared.state.lock().balancer.restrict(device, 1 + more);
        }
        Ok(())
    }

    pub fn expect(&self, source_bytes: u64) {
        self.shared.state.lock().balancer.expect(source_bytes);
    }

    /// Waits until the queue has room.
    pub fn push(&self, frame: FinishedFrame) -> Result<()> {
        let shared = &self.shared;
        let mut state = shared.state.lock();
        while state.balancer.waiting() >= shared.waiting_max {
            shared.stop.wait(&shared.changed, &mut state)?;
        }
        state.balancer.push(frame).map_err(|_| shared.no_room(&state))?;
        shared.changed.notify_all();
        Ok(())
    }

    pub fn drain(mut self) -> Result<Drained> {
        let mut state = self.shared.state.lock();
        state.closed = true;
        state.balancer.expect(0);
        drop(state);
        self.shared.changed.notify_all();
        self.threads.join()?;
        Ok(Drained(Arc::clone(&self.shared)))
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.shared.state.lock().abandoned = true;
        self.shared.changed.notify_all();
        self.shared.limit_changed.notify_all();
    }
}

impl Drained {
    /// Ends every volume, and hands it to `sync`.
    pub fn close(self, sync: &SyncQueue) -> Result<(Vec<Volume>, Vec<Destination>)> {
        for ballast in self.0.ballasts.write().drain(..).flatten() {
            ballast.remove(&self.0.disk)?;
        }
        let mut state = self.0.state.lock();
        let open: Vec<_> =
            state.idle_volumes.drain(..).flatten().map(|volume| Mutex::new(Some(volume))).collect();
        let mut volumes = in_parallel(&open, open.len(), |volume| {
            self.0.close(volume.lock().take().expect("each is closed once"), sync)
        })?;
        volumes.append(&mut state.finished);
        let shares = state.balancer.shares().iter().zip(&self.0.paths).enumerate();
        let destinations = shares.map(|(index, (share, path))| {
            let bytes = Volume::bytes_on(&volumes, index);
            Destination {
                filled_up: share.full,
                ..destination(path.clone(), bytes, state.balancer.meter(share.device))
            }
        });
        let destinations = destinations.collect();
        volumes.sort_by(|a, b| a.name.cmp(&b.name));
        Ok((volumes, destinations))
    }
}

impl VolumeQueue {
    fn write_frames(&self, device: DeviceId, rank: usize) -> Result<()> {
        let mut state = self.state.lock();
        while !(state.abandoned || state.closed && state.balancer.is_drained()) {
            self.stop.check()?;
            let limit = |state: &VolumeQueueState| state.balancer.meter(device).governor().limit();
            if rank >= limit(&state) {
                self.stop.wait(&self.limit_changed, &mut state)?;
                continue;
            }
            let Some(task) = state.balancer.take(device, Instant::now()) else {
                self.stop.wait(&self.changed, &mut state)?;
                continue;
            };
            self.changed.notify_all();
            let mut volume = state.idle_volumes[task.destination].pop();
            if let Some(full) = volume.take_if(|volume| !volume.can_take(task.frame.bytes.len())) {
                let close = || self.close(full, &SyncQueue::new(&self.disk, Durability::None));
                let finished = parking_lot::MutexGuard::unlocked(&mut state, close)?;
                state.finished.push(finished);
            }
            let result =
                parking_lot::MutexGuard::unlocked(&mut state, || self.write(&task, &mut volume));
            state.idle_volumes[task.destination].extend(volume);
            let old_limit = limit(&state);
            match result {
                Ok(()) => state.balancer.written(task, Instant::now()),
                Err(error) if error.is_out_of_space() => {
                    state
                        .balancer
                        .did_not_fit(task, Instant::now())
                        .map_err(|_| self.no_room(&state))?;
                }
                Err(error) => return Err(error.into()),
            }
            self.changed.notify_all();
            if limit(&state) != old_limit {
                self.limit_changed.notify_all();
            }
        }
        self.limit_changed.notify_all();
        Ok(())
    }

    fn write(
        &self,
        task: &Delivery<FinishedFrame>,
        volume: &mut Option<VolumeWriter>,
    ) -> blockio::Result<()> {
        let _admitted = self.rooms[task.destination].admit(task.frame.bytes.len() as u64)?;
        let volume = match volume {
            Some(volume) => volume,
            None => {
                let ballasts = self.ballasts.read();
                ballasts[task.destination].iter().try_for_each(Ballast::cover_another_volume)?;
                volume.insert(self.create_volume(task.destination)?)
            }
        };
        if self.has_spare {
            volume.make_room(task.frame.bytes.len())?;
        }
        volume.append(&task.frame)
    }

    fn close(&self, mut volume: VolumeWriter, sync: &SyncQueue) -> Result<Volume> {
        volume.append(&self.end)?;
        volume.close(sync)
    }

    fn create_volume(&self, destination: usize) -> blockio::Result<VolumeWriter> {
        let number = self.volume_count.fetch_add(1, Ordering::Relaxed) + 1;
        let name = volume_name(number, self.encoding, !self.recipients.is_empty());
        let path = self.paths[destination].join(&name);
        let (file, codec) = (self.disk.create(&path, self.mode)?, self.encoding.codec);
        let volume = VolumeWriter::new(file, name, destination, codec, &self.recipients);
        let ready = volume.and_then(|volume| volume.make_room(0).map(|()| volume));
        // The backup may go on, and no catalog would list it.
        ready.or_else(|error| self.disk.remove_file(&path).and(Err(error)))
    }

    fn no_room(&self, state: &VolumeQueueState) -> Error {
        let shares = state.balancer.shares().iter().enumerate();
        let full: Vec<_> = shares.filter(|(_, share)| share.full).map(|(at, _)| at).collect();
        match full.iter().find_map(|at| self.rooms[*at].explanation()) {
            Some(error) => error.into(),
            None => Error::DestinationsFull {
                full: full.iter().map(|at| self.paths[*at].clone()).collect(),
            },
        }
    }
}
