//! Which destination takes which frame.
//!
//! Nothing is assigned. A device's writer pulls a frame when its last write has reached the
//! device, so each device gets as much as it absorbs. Parity is pulled in the same way, and `grouping`
//! says whose it is. This module only decides; it does no I/O and reads no clock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::grouping::{Grouping, GroupingNeed, Intake, NoRoom, ParityTask};
use crate::parity::Stretch;
use crate::writing::meter::Meter;

/// While one write is finishing, the next is already queued at the device.
const USUAL_WRITERS: usize = 2;

/// What the balancer needs to know of a frame.
pub trait Load {
    /// Its length as stored.
    fn bytes(&self) -> usize;
    /// Its length before compression.
    fn source_bytes(&self) -> usize;
    /// The destinations that get it if they are open, since it takes no room there.
    fn homes(&self) -> &[usize] {
        &[]
    }
}

/// An index into the devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceId(pub usize);

pub struct Share {
    pub device: DeviceId,
    /// Written or being written.
    pub bytes: u64,
    pub intake: Intake,
}

struct FrameJob<T> {
    frame: Arc<T>,
    /// The destinations that have it or are writing it.
    holders: Vec<usize>,
    written: usize,
}

/// One copy of a frame, for a writer to put on `destination`.
pub struct Delivery<T> {
    pub frame: Arc<T>,
    pub destination: usize,
}

pub struct Balancer<T> {
    shares: Vec<Share>,
    meters: Vec<Meter>,
    copies: usize,
    /// Present with parity.
    pub grouping: Option<Grouping>,
    /// A job stays until all its copies are written, so that a full disk can hand one back.
    jobs: VecDeque<FrameJob<T>>,
    expected_source_bytes: u64,
    seen_source_bytes: u64,
    seen_bytes: u64,
}

impl<T: Load> Balancer<T> {
    /// `devices` gives the device of each destination; their numbers have no gaps.
    pub fn new(devices: &[DeviceId], copies: usize, writers: Option<usize>) -> Self {
        let device_count = devices.iter().map(|device| device.0 + 1).max().unwrap_or(0);
        let share = |&device| Share { device, bytes: 0, intake: Intake::Open };
        Self {
            shares: devices.iter().map(share).collect(),
            meters: (0..device_count).map(|_| Meter::new(writers, USUAL_WRITERS)).collect(),
            copies,
            grouping: None,
            jobs: VecDeque::new(),
            expected_source_bytes: 0,
            seen_source_bytes: 0,
            seen_bytes: 0,
        }
    }

    #[must_use]
    pub fn with_parity(self, parity: usize) -> Self {
        Self { grouping: (parity > 0).then(|| Grouping::new(self.shares.len(), parity)), ..self }
    }

    pub fn expect(&mut self, source_bytes: u64) {
        self.expected_source_bytes = source_bytes;
    }

    pub fn push(&mut self, frame: T) -> Result<(), NoRoom> {
        self.seen_source_bytes += frame.source_bytes() as u64;
        self.seen_bytes += frame.bytes() as u64;
        self.jobs.push_back(FrameJob { frame: Arc::new(frame), holders: Vec::new(), written: 0 });
        self.check_room()
    }

    /// The number of frames that still need a writer.
    pub fn waiting(&self) -> usize {
        self.jobs.iter().filter(|job| job.holders.len() < self.copies).count()
    }

    pub fn is_drained(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn shares(&self) -> &[Share] {
        &self.shares
    }

    pub fn meter(&self, device: DeviceId) -> &Meter {
        &self.meters[device.0]
    }

    /// There are only this many threads to write to `device` with.
    pub fn restrict(&mut self, device: DeviceId, writers: usize) {
        self.meters[device.0].governor.restrict(writers);
    }

    fn has_free_writer(&self, device: DeviceId) -> bool {
        self.meter(device).writes_in_flight() < self.meter(device).governor.limit()
    }

    /// How far `destination` is ahead with data, for parity's sake.
    fn lead(&self, destination: usize) -> usize {
        let writes = self.meter(self.shares[destination].device).writes_in_flight();
        self.grouping.as_ref().map_or(0, |grouping| grouping.lead(destination) + writes)
    }

    /// The oldest job that `device` could write now, and the destination for it.
    fn offer(&self, device: DeviceId, now: Instant) -> Option<(usize, usize)> {
        self.has_free_writer(device).then_some(())?;
        self.jobs.iter().enumerate().find_map(|(index, job)| {
            let on_device = self.candidates(job).filter(|&at| self.shares[at].device == device);
            let destination = on_device.min_by_key(|&at| (self.lead(at), self.shares[at].bytes))?;
            self.is_in_time(device, job, now).then_some((index, destination))
        })
    }

    /// Whether a destination would take a frame now, and has less than this lead.
    fn has_offer_below(&self, lead: usize, now: Instant) -> bool {
        (0..self.shares.len())
            .filter(|&at| self.lead(at) < lead)
            .any(|at| self.offer(self.shares[at].device, now).is_some_and(|it| it.1 == at))
    }

    /// Forms the parity groups that are due, and says whether there were any. With `lead_max`, no
    /// destination keeps more stretches than that outside a group.
    pub fn form_groups(&mut self, lead_max: Option<usize>, now: Instant) -> Result<bool, NoRoom> {
        let is_stalled = || self.waiting() > 0 && !self.has_offer_below(usize::MAX, now);
        let need = match lead_max {
            _ if self.grouping.is_none() => return Ok(false),
            Some(lead_max) => GroupingNeed::Drain(lead_max),
            None if is_stalled() => GroupingNeed::Stalled,
            None => GroupingNeed::None,
        };
        self.grouping.as_mut().map_or(Ok(false), |grouping| grouping.form(need))
    }

    /// Parity that `device` should write now. It goes before frames.
    pub fn take_parity(&mut self, device: DeviceId, now: Instant) -> Option<ParityTask> {
        self.has_free_writer(device).then_some(())?;
        let (grouping, shares) = (self.grouping.as_mut()?, &self.shares);
        let mut on_device = (0..shares.len()).filter(|&at| shares[at].device == device);
        let task = on_device.find_map(|at| grouping.take(at))?;
        self.meters[device.0].begin(task.bytes(), now);
        Some(task)
    }

    /// After a failure, its destination has to be retired.
    pub fn end_parity(&mut self, task: ParityTask, written: Option<Stretch>, now: Instant) {
        self.meters[self.shares[task.destination].device.0].end(task.bytes(), now);
        let grouping = self.grouping.as_mut().expect("it gave the task");
        match written {
            Some(stretch) => grouping.written(task, stretch),
            None => grouping.hand_back(task),
        }
    }

    /// The oldest frame that `device` should write now. With parity, it leaves that to a
    /// destination that is further behind, which makes for wider groups.
    pub fn take(&mut self, device: DeviceId, now: Instant) -> Option<Delivery<T>> {
        let (index, destination) = self.offer(device, now)?;
        if self.has_offer_below(self.lead(destination), now) {
            return None;
        }
        let job = &mut self.jobs[index];
        job.holders.push(destination);
        self.shares[destination].bytes += job.frame.bytes() as u64;
        self.meters[device.0].begin(job.frame.bytes(), now);
        Some(Delivery { frame: Arc::clone(&job.frame), destination })
    }

    pub fn written(&mut self, task: Delivery<T>, now: Instant) {
        let index = self.end(&task, now);
        self.jobs[index].written += 1;
        if self.jobs[index].written == self.copies {
            self.jobs.remove(index);
        }
    }

    /// Hands the frame to the others. The task's destination has to be retired.
    pub fn hand_back(&mut self, task: Delivery<T>, now: Instant) {
        let index = self.end(&task, now);
        self.jobs[index].holders.retain(|&holder| holder != task.destination);
        self.shares[task.destination].bytes -= task.frame.bytes() as u64;
    }

    /// It gets no more frames.
    pub fn retire(&mut self, destination: usize, intake: Intake) -> Result<(), NoRoom> {
        self.shares[destination].intake = self.shares[destination].intake.max(intake);
        self.grouping.iter_mut().for_each(|grouping| grouping.retire(destination, intake));
        self.check_room()
    }

    fn end(&mut self, task: &Delivery<T>, now: Instant) -> usize {
        self.meters[self.shares[task.destination].device.0].end(task.frame.bytes(), now);
        let index = self.jobs.iter().position(|job| Arc::ptr_eq(&job.frame, &task.frame));
        index.expect("a job stays while it is being written")
    }

    fn check_room(&self) -> Result<(), NoRoom> {
        let stuck = |job: &FrameJob<T>| {
            let may_hold =
                |at: &usize| self.shares[*at].intake == Intake::Open || job.holders.contains(at);
            (0..self.shares.len()).filter(may_hold).count() < self.copies
        };
        if self.jobs.iter().any(stuck) { Err(NoRoom) } else { Ok(()) }
    }

    /// The destinations that may take the next copy: on a device without one, if there is any.
    fn candidates(&self, job: &FrameJob<T>) -> impl Iterator<Item = usize> {
        let is_open = move |at: &usize| {
            job.holders.len() < self.copies
                && self.shares[*at].intake == Intake::Open
                && !job.holders.contains(at)
                && !self.grouping.as_ref().is_some_and(|grouping| grouping.is_ahead(*at))
        };
        let is_apart = move |at: usize| {
            job.holders.iter().all(|&held| self.shares[held].device != self.shares[at].device)
        };
        let open = (0..self.shares.len()).filter(is_open);
        let any_apart = open.clone().any(is_apart);
        let fit = open.filter(move |&at| !any_apart || is_apart(at));
        let any_home = fit.clone().any(|at| job.frame.homes().contains(&at));
        fit.filter(move |at| !any_home || job.frame.homes().contains(at))
    }

    /// Near the end, a slow device must leave a frame to those that will have it written sooner.
    /// The device that would be first passes at the latest when it is idle, so every frame is taken.
    fn is_in_time(&self, device: DeviceId, job: &FrameJob<T>, now: Instant) -> bool {
        let (meter, bytes) = (self.meter(device), job.frame.bytes() as f64);
        let Some(speed) = meter.speed_for(bytes) else {
            return meter.writes_in_flight() == 0;
        };
        let (mut soonest, mut rival_speed, mut rival_backlog) = (f64::INFINITY, 0.0, 0.0);
        for (index, rival) in self.meters.iter().enumerate().filter(|(index, _)| *index != device.0)
        {
            let may_take = self.candidates(job).any(|at| self.shares[at].device.0 == index);
            if let Some(speed) = rival.recent_speed().filter(|_| may_take) {
                soonest = soonest.min((rival.backlog_bytes(now) + bytes) / speed);
                rival_speed += speed;
                rival_backlog += rival.backlog_bytes(now);
            }
        }
        let rivals_end = (self.remaining_bytes() + rival_backlog) / rival_speed;
        rival_speed == 0.0 || (meter.backlog_bytes(now) + bytes) / speed <= rivals_end.max(soonest)
    }

    /// All that no writer has taken yet, supposing that the rest compresses as the start did.
    fn remaining_bytes(&self) -> f64 {
        let unseen = self.expected_source_bytes.saturating_sub(self.seen_source_bytes) as f64;
        let ratio = self.seen_bytes as f64 / self.seen_source_bytes.max(1) as f64;
        let queued: usize =
            self.jobs.iter().map(|job| job.frame.bytes() * (self.copies - job.holders.len())).sum();
        unseen * ratio * self.copies as f64 + queued as f64
    }
}

#[cfg(test)]
mod parity_tests;
#[cfg(test)]
mod tests;
