//! The threads that pull frames from the balancer and append them to volumes.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use blockio::{Durability, SyncQueue, in_parallel};
use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use super::balancer::{Balancer, Delivery, DeviceId, Load};
use super::closing::Ballast;
use crate::catalog::Volume;
use crate::layout::volume_name;
use crate::room::Room;
use crate::writing::frame::{self, FinishedFrame};
use crate::writing::threads::{Threads, fit_writers};
use crate::writing::volume::VolumeWriter;
use crate::writing::{SinkSettings, destination};
use crate::{Destination, Error, Result};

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
    settings: Arc<SinkSettings>,
    paths: Vec<PathBuf>,
    rooms: Vec<Room>,
    ballasts: RwLock<Vec<Option<Ballast>>>,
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

impl Writers {
    pub fn start(
        paths: &[PathBuf],
        ballasts: Vec<Option<Ballast>>,
        settings: &Arc<SinkSettings>,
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
            settings: Arc::clone(settings),
            paths: paths.to_vec(),
            rooms: Room::of_each(paths, &settings.disk)?,
            ballasts: RwLock::new(ballasts),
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
            let ceiling = self.shared.state.lock().balancer.meter(device).governor.ceiling();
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
            shared.settings.stop.wait(&shared.changed, &mut state)?;
        }
        state.balancer.push(frame).map_err(|_| shared.no_room(&state))?;
        shared.changed.notify_all();
        Ok(())
    }

    /// Waits until every frame is written. Then it ends every volume, and hands it to `sync`.
    pub fn close(mut self, sync: &SyncQueue) -> Result<(Vec<Volume>, Vec<Destination>)> {
        let shared = &self.shared;
        let mut state = shared.state.lock();
        state.closed = true;
        state.balancer.expect(0);
        drop(state);
        shared.changed.notify_all();
        self.threads.join()?;

        for ballast in shared.ballasts.write().drain(..).flatten() {
            ballast.remove(&shared.settings.disk)?;
        }
        let mut state = shared.state.lock();
        let open: Vec<_> =
            state.idle_volumes.drain(..).flatten().map(|volume| Mutex::new(Some(volume))).collect();
        let mut volumes = in_parallel(&open, open.len(), |volume| {
            shared.close(volume.lock().take().expect("each is closed once"), sync)
        })?;
        volumes.append(&mut state.finished);
        let shares = state.balancer.shares().iter().zip(&shared.paths).enumerate();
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

impl Drop for Writers {
    fn drop(&mut self) {
        self.shared.state.lock().abandoned = true;
        self.shared.changed.notify_all();
        self.shared.limit_changed.notify_all();
    }
}

impl VolumeQueue {
    fn write_frames(&self, device: DeviceId, rank: usize) -> Result<()> {
        let SinkSettings { disk, stop, .. } = &*self.settings;
        let mut state = self.state.lock();
        while !(state.abandoned || state.closed && state.balancer.is_drained()) {
            stop.check()?;
            let limit = |state: &VolumeQueueState| state.balancer.meter(device).governor.limit();
            if rank >= limit(&state) {
                stop.wait(&self.limit_changed, &mut state)?;
                continue;
            }
            let Some(task) = state.balancer.take(device, Instant::now()) else {
                stop.wait(&self.changed, &mut state)?;
                continue;
            };
            self.changed.notify_all();
            let mut volume = state.idle_volumes[task.destination].pop();
            if let Some(full) = volume.take_if(|volume| !volume.can_take(task.frame.bytes.len())) {
                let close = || self.close(full, &SyncQueue::new(disk, Durability::None));
                let finished = MutexGuard::unlocked(&mut state, close)?;
                state.finished.push(finished);
            }
            let result = MutexGuard::unlocked(&mut state, || self.write(&task, &mut volume));
            state.idle_volumes[task.destination].extend(volume);
            let old_limit = limit(&state);
            match result {
                Ok(()) => state.balancer.written(task, Instant::now()),
                Err(error) if error.is_out_of_space() => {
                    let handed_on = state.balancer.did_not_fit(task, Instant::now());
                    handed_on.map_err(|_| self.no_room(&state))?;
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
        let SinkSettings { disk, compression, recipients, permissions, .. } = &*self.settings;
        let number = self.volume_count.fetch_add(1, Ordering::Relaxed) + 1;
        let name = volume_name(number, compression.encoding(), !recipients.is_empty());
        let path = self.paths[destination].join(&name);
        let file = disk.create(&path, permissions.file())?;
        let volume = VolumeWriter::new(file, name, destination, compression.codec(), recipients);
        let ready = volume.and_then(|volume| volume.make_room(0).map(|()| volume));
        // The backup may go on, and no catalog would list it.
        ready.or_else(|error| disk.remove_file(&path).and(Err(error)))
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
