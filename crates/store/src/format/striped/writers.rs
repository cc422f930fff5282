//! The threads that pull frames and parity from the balancer, and how they start and end.

mod queue;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use blockio::in_parallel;
use parking_lot::{Mutex, RwLock};

use self::queue::{VolumeQueue, VolumeQueueState};
use super::balancer::{Balancer, DeviceId};
use super::closing::ClosingRoom;
use super::grouping::{Intake, LEAD_STRETCHES};
use super::kept::KeptVolumes;
use super::open_files::{EndedFile, StripedFrame, VolumeFactory};
use crate::catalog::Volume;
use crate::dropouts::Dropouts;
use crate::layout::VolumeNumber;
use crate::parity::{ParityGroup, Stretch};
use crate::room::Room;
use crate::writing::cutter::CutStretch;
use crate::writing::destination;
use crate::writing::threads::{Threads, fit_writers};
use crate::{Destination, Error, Result};

pub struct Writers {
    shared: Arc<VolumeQueue>,
    threads: Threads,
}

/// All that the writers have written, with what they kept.
pub struct Stripes {
    pub volumes: Vec<Volume>,
    pub groups: Vec<ParityGroup>,
    pub destinations: Vec<Destination>,
    /// Of the volumes, what an older backup has too.
    pub shared_bytes: u64,
}

impl Writers {
    pub fn start(
        factory: VolumeFactory,
        volume_bytes: u64,
        reserves: Vec<ClosingRoom>,
        kept: KeptVolumes,
        dropouts: &Arc<Dropouts>,
        must_discard: Option<Arc<AtomicBool>>,
    ) -> Result<Self> {
        let (settings, paths) = (Arc::clone(&factory.settings), &factory.paths);
        let (mut distinct, mut devices) = (Vec::new(), Vec::new());
        for path in paths {
            let device = settings.disk.device(path)?;
            if !distinct.contains(&device) {
                distinct.push(device.clone());
            }
            devices.extend(distinct.iter().position(|known| *known == device).map(DeviceId));
        }
        let mut balancer =
            Balancer::new(&devices, settings.copies, settings.writers).with_parity(factory.parity);
        let mut ballasts = Vec::new();
        for (at, reserve) in reserves.into_iter().enumerate() {
            if matches!(reserve, ClosingRoom::Lacking) {
                balancer.retire(at, Intake::Full).expect("no frame is waiting");
            }
            ballasts.push(if let ClosingRoom::Ballast(ballast) = reserve {
                Some(*ballast)
            } else {
                None
            });
        }
        let rooms = Room::of_each(paths, &settings.disk)?;
        let mut state = VolumeQueueState::new(balancer, kept.volumes, kept.groups);
        // Each destination has a volume even if it never takes a frame, so that `volume-*` matches.
        for destination in 0..paths.len() {
            let number = VolumeNumber::first_on(destination);
            if state.closed.iter().all(|volume| volume.number() != Some(number)) {
                let volume = dropouts.tolerate(factory.volume(destination, number))?;
                state.idle_volumes[destination].extend(volume);
            }
        }
        let shared = Arc::new(VolumeQueue {
            state: Mutex::new(state),
            changed: Default::default(),
            limit_changed: Default::default(),
            rooms,
            ballasts: RwLock::new(ballasts),
            has_spare: paths.len() > settings.copies + factory.parity,
            dropouts: Arc::clone(dropouts),
            must_discard,
            volume_bytes,
            factory,
        });
        // From here on, dropping it ends the threads.
        let mut writers = Self { shared, threads: Threads::new(&settings.stop) };
        writers.spawn(distinct.len())?;
        writers.regroup(kept.ungrouped)?;
        Ok(writers)
    }

    /// Each device needs one, and gets more as the limits allow.
    fn spawn(&mut self, devices: usize) -> Result<()> {
        let writer = |device, rank| {
            let shared = Arc::clone(&self.shared);
            move || shared.serve(device, rank)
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

    /// Gives new parity to kept stretches, one from each destination at a time.
    fn regroup(&self, mut ungrouped: BTreeMap<usize, Vec<(PathBuf, Stretch)>>) -> Result<()> {
        let (shared, VolumeFactory { settings, pool, .. }) = (&self.shared, &self.shared.factory);
        while ungrouped.values().any(|left| !left.is_empty()) {
            for (destination, left) in &mut ungrouped {
                let Some((path, stretch)) = left.pop() else { continue };
                let (file, mut bytes) = (settings.disk.open(&path)?, pool.take());
                file.read_exact(bytes.reset_to(stretch.bytes as usize), stretch.offset)?;
                if !stretch.matches(&bytes) {
                    return Err(Error::OutputChanged(path));
                }
                shared.state.lock().add_cuts(*destination, vec![CutStretch { stretch, bytes }]);
            }
            let mut state = shared.state.lock();
            shared.form_groups(&mut state, Some(LEAD_STRETCHES / 2))?;
            while state.balancer.grouping.as_ref().is_some_and(|it| it.unwritten() > LEAD_STRETCHES)
            {
                settings.stop.wait(&shared.changed, &mut state)?;
            }
        }
        Ok(())
    }

    pub fn expect(&self, source_bytes: u64) {
        self.shared.state.lock().balancer.expect(source_bytes);
    }

    /// Waits until the queue has room.
    pub fn push(&self, mut frame: StripedFrame) -> Result<()> {
        frame.homes = self.shared.factory.sharing.homes(&frame.finished, &frame.twins);
        let (shared, settings) = (&self.shared, &self.shared.factory.settings);
        let mut state = shared.state.lock();
        while state.balancer.waiting() > settings.copies {
            settings.stop.wait(&shared.changed, &mut state)?;
        }
        state.balancer.push(frame).map_err(|_| shared.no_room(&state))?;
        shared.changed.notify_all();
        Ok(())
    }

    /// Waits until every frame is written. Then it ends every volume, has the last parity written,
    /// and hands all files to the sync.
    pub fn close(mut self) -> Result<Stripes> {
        let (shared, factory) = (&self.shared, &self.shared.factory);
        let mut state = shared.state.lock();
        state.balancer.expect(0);
        shared.changed.notify_all();
        while !state.balancer.is_drained() {
            factory.settings.stop.wait(&shared.changed, &mut state)?;
        }
        for (destination, volumes) in
            std::mem::take(&mut state.idle_volumes).into_iter().enumerate()
        {
            for mut volume in volumes {
                factory.seal(&mut volume);
                state.add_cuts(destination, volume.writer.take_cuts());
                state.ended.push((destination, EndedFile::Volume(volume.into())));
            }
        }
        state.is_sealed = true;
        drop(state);
        shared.changed.notify_all();
        self.threads.join()?;

        for ballast in shared.ballasts.write().drain(..).flatten() {
            shared.dropouts.tolerate(ballast.remove(&factory.settings.disk))?;
        }
        let state = &mut *shared.state.lock();
        for (destination, files) in state.idle_parity.drain(..).enumerate() {
            state
                .ended
                .extend(files.into_iter().map(|it| (destination, EndedFile::Parity(it.into()))));
        }
        let ended: Vec<_> = state.ended.drain(..).map(|file| Mutex::new(Some(file))).collect();
        let mut volumes = in_parallel(&ended, ended.len(), |file| {
            let (destination, mut file) = file.lock().take().expect("each is closed once");
            let finished = (!shared.dropouts.has(destination)).then(|| factory.finish(&mut file));
            shared.close(file, finished)
        })?;
        volumes.append(&mut state.closed);
        volumes.sort_by_key(Volume::number);
        let (destinations, mut groups) = (
            destinations(&state.balancer, &factory.paths, &volumes),
            std::mem::take(&mut state.kept_groups),
        );
        groups.extend(state.balancer.grouping.iter_mut().flat_map(|it| it.take_groups()));
        Ok(Stripes { volumes, groups, destinations, shared_bytes: factory.sharing.shared_bytes() })
    }
}

fn destinations(
    balancer: &Balancer<StripedFrame>,
    paths: &[PathBuf],
    volumes: &[Volume],
) -> Vec<Destination> {
    let described =
        balancer.shares().iter().zip(paths).enumerate().map(|(index, (share, path))| {
            let (bytes, meter) = (Volume::bytes_on(volumes, index), balancer.meter(share.device));
            let place = destination(path.clone(), bytes, meter);
            match share.intake {
                Intake::Dropped => Destination { bytes_per_second: 0, writers: 0, ..place },
                intake => Destination { filled_up: intake == Intake::Full, ..place },
            }
        });
    described.collect()
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.shared.state.lock().is_abandoned = true;
        self.shared.changed.notify_all();
        self.shared.limit_changed.notify_all();
    }
}
