//! What the writers share, and the loop of one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use blockio::File;
use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use super::super::balancer::{Balancer, Delivery, DeviceId, Load};
use super::super::closing::Ballast;
use super::super::grouping::{Grouping, Intake, ParityTask};
use super::super::open_files::{EndedFile, OpenParity, OpenVolume, StripedFrame, VolumeFactory};
use crate::catalog::Volume;
use crate::dropouts::Dropouts;
use crate::parity::ParityGroup;
use crate::room::Room;
use crate::writing::cutter::CutStretch;
use crate::{Error, Result};

pub struct VolumeQueueState {
    pub balancer: Balancer<StripedFrame>,
    /// For each destination, the files that no thread is writing to.
    pub idle_volumes: Vec<Vec<OpenVolume>>,
    pub idle_parity: Vec<Vec<OpenParity>>,
    /// Files that are closed once the ballast has made room, each with its destination.
    pub ended: Vec<(usize, EndedFile)>,
    pub closed: Vec<Volume>,
    pub kept_groups: Vec<ParityGroup>,
    /// No more frames or stretches will come.
    pub is_sealed: bool,
    pub is_abandoned: bool,
}

pub struct VolumeQueue {
    pub state: Mutex<VolumeQueueState>,
    pub changed: Condvar,
    /// Writers beyond their device's limit wait here, so that not every frame wakes them.
    pub limit_changed: Condvar,
    pub factory: VolumeFactory,
    pub volume_bytes: u64,
    pub rooms: Vec<Room>,
    pub ballasts: RwLock<Vec<Option<Ballast>>>,
    pub dropouts: Arc<Dropouts>,
    /// Whether the backup can go on when a destination is full.
    pub has_spare: bool,
    /// Raised if the backup fails for want of room.
    pub must_discard: Option<Arc<AtomicBool>>,
}

type HeldQueue<'a> = MutexGuard<'a, VolumeQueueState>;

impl VolumeQueueState {
    pub fn new(
        balancer: Balancer<StripedFrame>,
        closed: Vec<Volume>,
        kept_groups: Vec<ParityGroup>,
    ) -> Self {
        Self {
            idle_volumes: balancer.shares().iter().map(|_| Vec::new()).collect(),
            idle_parity: balancer.shares().iter().map(|_| Vec::new()).collect(),
            balancer,
            ended: Vec::new(),
            closed,
            kept_groups,
            is_sealed: false,
            is_abandoned: false,
        }
    }

    pub fn add_cuts(&mut self, destination: usize, cuts: Vec<CutStretch>) {
        if let Some(grouping) = &mut self.balancer.grouping {
            grouping.add(destination, cuts);
        }
    }

    fn is_over(&self) -> bool {
        self.is_abandoned
            || self.is_sealed && self.balancer.grouping.as_ref().is_none_or(Grouping::is_drained)
    }
}

impl VolumeQueue {
    pub fn serve(&self, device: DeviceId, rank: usize) -> Result<()> {
        let stop = &self.factory.settings.stop;
        let limit = |state: &VolumeQueueState| state.balancer.meter(device).governor.limit();
        let mut state = self.state.lock();
        while !state.is_over() {
            stop.check()?;
            let old_limit = limit(&state);
            if rank >= old_limit {
                stop.wait(&self.limit_changed, &mut state)?;
                continue;
            }
            // A sync may have found it out.
            for destination in self.dropouts.all() {
                self.retire(&mut state, destination, Intake::Dropped)?;
            }
            let lead_max = state.is_sealed.then_some(0);
            self.form_groups(&mut state, lead_max)?;
            if let Some(task) = state.balancer.take_parity(device, Instant::now()) {
                self.changed.notify_all();
                self.write_parity(&mut state, task)?;
            } else if let Some(task) = state.balancer.take(device, Instant::now()) {
                self.changed.notify_all();
                self.write_frame(&mut state, task)?;
            } else {
                stop.wait(&self.changed, &mut state)?;
                continue;
            }
            self.changed.notify_all();
            if limit(&state) != old_limit {
                self.limit_changed.notify_all();
            }
        }
        self.limit_changed.notify_all();
        Ok(())
    }

    pub fn form_groups(&self, state: &mut VolumeQueueState, lead_max: Option<usize>) -> Result<()> {
        if state.balancer.form_groups(lead_max, Instant::now()).map_err(|_| self.no_room(state))? {
            self.changed.notify_all();
        }
        Ok(())
    }

    fn write_frame(&self, state: &mut HeldQueue<'_>, task: Delivery<StripedFrame>) -> Result<()> {
        let (at, bytes) = (task.destination, task.frame.bytes());
        let mut volume = state.idle_volumes[at].pop();
        let is_another = volume.is_none();
        if let Some(mut full) = volume.take_if(|it| !it.writer.can_take(bytes, self.volume_bytes)) {
            self.factory.seal(&mut full);
            state.add_cuts(at, full.writer.take_cuts());
            self.close_full(state, at, EndedFile::Volume(full.into()))?;
        }
        let result = MutexGuard::unlocked(state, || {
            let _admitted = self.rooms[at].admit(bytes as u64)?;
            let volume = match &mut volume {
                Some(volume) => volume,
                None => {
                    let ballasts = self.ballasts.read();
                    let mut ballast = ballasts[at].iter().filter(|_| is_another);
                    ballast.try_for_each(Ballast::cover_another_volume)?;
                    volume.insert(self.factory.volume(at, self.factory.next_number())?)
                }
            };
            volume.append(&task.frame, &self.factory.sharing, self.has_spare)
        });
        if let Some(mut volume) = volume {
            state.add_cuts(at, volume.writer.take_cuts());
            state.idle_volumes[at].push(volume);
        }
        match result {
            Ok(()) => state.balancer.written(task, Instant::now()),
            Err(error) => {
                state.balancer.hand_back(task, Instant::now());
                self.give_up(state, at, error)?;
            }
        }
        Ok(())
    }

    fn write_parity(&self, state: &mut HeldQueue<'_>, task: ParityTask) -> Result<()> {
        let (at, bytes) = (task.destination, task.bytes());
        let mut file = state.idle_parity[at].pop();
        if let Some(full) = file.take_if(|file| !file.can_take(bytes, self.volume_bytes)) {
            self.close_full(state, at, EndedFile::Parity(full.into()))?;
        }
        let result = MutexGuard::unlocked(state, || {
            let is_dropped = self.dropouts.has(at);
            let _admitted = if is_dropped { None } else { self.rooms[at].admit(bytes as u64)? };
            let file = match &mut file {
                Some(file) => file,
                None => file.insert(self.factory.parity_file(at, is_dropped)?),
            };
            if is_dropped {
                file.abandon();
            }
            file.append(&task, &self.factory)
        });
        state.idle_parity[at].extend(file);
        state.balancer.end_parity(task, result.as_ref().ok().copied(), Instant::now());
        result.map(drop).or_else(|error| self.give_up(state, at, error))
    }

    /// Retires a destination on which a write has failed, if the backup can go on without it.
    fn give_up(
        &self,
        state: &mut VolumeQueueState,
        at: usize,
        error: blockio::Error,
    ) -> Result<()> {
        self.factory.note_failure(&error);
        match error {
            error if error.is_out_of_space() => self.retire(state, at, Intake::Full),
            error if self.dropouts.try_drop(&error) => self.retire(state, at, Intake::Dropped),
            error => Err(error.into()),
        }
    }

    fn retire(&self, state: &mut VolumeQueueState, at: usize, intake: Intake) -> Result<()> {
        state.balancer.retire(at, intake).map_err(|_| self.no_room(state))
    }

    /// For a file that has reached its size.
    fn close_full(&self, state: &mut HeldQueue<'_>, at: usize, mut file: EndedFile) -> Result<()> {
        let finish = || (!self.dropouts.has(at)).then(|| self.factory.finish(&mut file));
        match MutexGuard::unlocked(state, finish) {
            Some(Err(error)) if error.is_out_of_space() => state.ended.push((at, file)),
            finished => {
                let volume = MutexGuard::unlocked(state, || self.close(file, finished))?;
                state.closed.push(volume);
            }
        }
        Ok(())
    }

    /// `finished` is absent on a destination that was dropped.
    pub fn close(
        &self,
        file: EndedFile,
        finished: Option<blockio::Result<File>>,
    ) -> Result<Volume> {
        let finished = finished.transpose().inspect_err(|error| self.factory.note_failure(error));
        let finished = self.dropouts.tolerate(finished)?.flatten();
        let (volume, result) = self.factory.close(file, finished);
        self.dropouts.tolerate(result).map(|_| volume)
    }

    pub fn no_room(&self, state: &VolumeQueueState) -> Error {
        self.must_discard.iter().for_each(|it| it.store(true, Ordering::Relaxed));
        let shares = state.balancer.shares().iter().enumerate();
        let full = shares.filter(|(_, share)| share.intake == Intake::Full).map(|(at, _)| at);
        match full.clone().find_map(|at| self.rooms[at].explanation()) {
            Some(error) => error.into(),
            None => Error::DestinationsFull {
                full: full.map(|at| self.factory.paths[at].clone()).collect(),
            },
        }
    }
}
