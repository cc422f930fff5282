//! The balancer with parity, against simulated disks on a simulated clock.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use blockio::Buffer;

use super::*;
use crate::layout::VolumeNumber;
use crate::parity::{ParityGroup, STRETCH_BYTES};
use crate::writing::cutter::CutStretch;

/// Its number of stretches.
struct Stretches(usize);

impl Load for Stretches {
    fn bytes(&self) -> usize {
        self.0 * STRETCH_BYTES
    }

    fn source_bytes(&self) -> usize {
        self.bytes()
    }
}

enum SimulatedWrite {
    Frame(Delivery<Stretches>),
    Parity(ParityTask),
}

/// After this many stretches, a destination meets this end.
type Fates = HashMap<usize, (u64, Intake)>;

/// A stretch's volume is its destination. Speeds are in stretches a second.
fn simulate(
    speeds: &[f64],
    parity: usize,
    frames: &[usize],
    fates: &Fates,
) -> Result<(f64, Vec<ParityGroup>), NoRoom> {
    let devices: Vec<_> = (0..speeds.len()).map(DeviceId).collect();
    let mut balancer = Balancer::new(&devices, 1, None).with_parity(parity);
    balancer.expect((frames.iter().sum::<usize>() * STRETCH_BYTES) as u64);
    let (start, mut clock, mut left) = (Instant::now(), 0.0, frames.iter());
    let mut writes: Vec<_> =
        speeds.iter().map(|_| VecDeque::<(f64, SimulatedWrite)>::new()).collect();
    let mut held = vec![0; speeds.len()];
    loop {
        let now = start + Duration::from_secs_f64(clock);
        while balancer.waiting() < 2
            && let Some(frame) = left.next()
        {
            balancer.push(Stretches(*frame))?;
        }
        let is_sealed = left.len() == 0 && balancer.is_drained();
        if is_sealed && balancer.grouping.as_ref().unwrap().is_drained() {
            return Ok((clock, balancer.grouping.unwrap().take_groups()));
        }
        for (at, speed) in speeds.iter().enumerate() {
            let fate = fates.get(&at).filter(|(room, _)| held[at] >= *room).map(|(_, it)| *it);
            let mut next = || {
                held[at] += 1;
                Stretch::from((VolumeNumber(at as u32), held[at], STRETCH_BYTES as u32, 0))
            };
            match (writes[at].pop_front_if(|write| write.0 <= clock).map(|it| it.1), fate) {
                (None, _) => {}
                (Some(SimulatedWrite::Frame(task)), None) => {
                    let cuts = (0..task.frame.0)
                        .map(|_| CutStretch { stretch: next(), bytes: Buffer::default() });
                    balancer.grouping.as_mut().unwrap().add(at, cuts);
                    balancer.written(task, now);
                }
                (Some(SimulatedWrite::Frame(task)), Some(intake)) => {
                    balancer.hand_back(task, now);
                    balancer.retire(at, intake)?;
                }
                (Some(SimulatedWrite::Parity(task)), fate) => {
                    balancer.end_parity(task, (fate != Some(Intake::Full)).then(next), now);
                    fate.map_or(Ok(()), |intake| balancer.retire(at, intake))?;
                }
            }
            balancer.form_groups(is_sealed.then_some(0), now)?;
            let write = match balancer.take_parity(DeviceId(at), now) {
                Some(task) => Some((1, SimulatedWrite::Parity(task))),
                None => balancer
                    .take(DeviceId(at), now)
                    .map(|it| (it.frame.0, SimulatedWrite::Frame(it))),
            };
            let free_at = writes[at].back().map_or(clock, |write| write.0);
            writes[at].extend(write.map(|(size, write)| (free_at + size as f64 / speed, write)));
            assert!(balancer.grouping.as_ref().unwrap().unwritten() < 100, "memory has no bound");
        }
        clock += 0.001;
        assert!(clock < 1000.0, "the balancer is stuck");
    }
}

#[track_caller]
fn assert_covers(groups: &[ParityGroup], stretches: usize, parity: usize) {
    for group in groups {
        let places = BTreeSet::from_iter(group.stretches().map(|stretch| stretch.volume));
        assert_eq!((places.len(), group.parity.len()), (group.data.len() + parity, parity));
    }
    let data: Vec<_> = groups.iter().flat_map(|group| &group.data).collect();
    assert_eq!((data.len(), BTreeSet::from_iter(&data).len()), (stretches, stretches));
}

#[test]
fn all_but_the_fastest_write_at_their_speed_and_groups_are_as_wide_as_that_allows() {
    let shapes: [(&[f64], usize); 6] = [
        (&[40.0; 4], 1),
        (&[10.0, 20.0, 40.0, 80.0], 1),
        (&[38.0, 40.0, 41.0, 42.0], 1),
        (&[30.0; 6], 2),
        (&[5.0, 5.0, 20.0, 40.0, 40.0, 200.0], 2),
        (&[20.0, 100.0], 1),
    ];
    for ((speeds, parity), frame) in
        shapes.into_iter().flat_map(|it| [1, 2, 4].map(|size| (it, size)))
    {
        let (seconds, groups) =
            simulate(speeds, parity, &vec![frame; 2000 / frame], &Fates::new()).unwrap();
        assert_covers(&groups, 2000, parity);
        let paced = &speeds[..speeds.len() - parity];
        let ideal_seconds = 2000.0 / paced.iter().sum::<f64>();
        let ideal_groups = ideal_seconds * paced[paced.len() - 1];
        let what = format!("{speeds:?}, frames of {frame}: {seconds} s, {} groups", groups.len());
        assert!(ideal_seconds / seconds > 0.93, "{what}, ideally {ideal_seconds} s");
        assert!((groups.len() as f64) < ideal_groups * 1.06, "{what}, ideally {ideal_groups}");
    }
}

#[test]
fn whatever_fills_up_or_fails_each_stretch_gets_its_parity_elsewhere() {
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let speeds: Vec<_> = (0..random.usize(2..8)).map(|_| random.u32(10..400).into()).collect();
        let parity = random.usize(1..speeds.len());
        let (dropped, full) = (random.usize(..=parity), random.usize(..speeds.len() - parity));
        let ends = [vec![Intake::Dropped; dropped], vec![Intake::Full; full]].concat();
        let fates = ends.into_iter().map(|end| (random.u64(..60), end)).enumerate().collect();
        let frames: Vec<_> = (0..random.usize(1..80)).map(|_| random.usize(1..5)).collect();
        let (_, groups) =
            simulate(&speeds, parity, &frames, &fates).unwrap_or_else(|_| panic!("{seed}"));
        assert_covers(&groups, frames.iter().sum(), parity);
    }
}

#[test]
fn without_room_for_a_whole_group_it_fails() {
    let fates = Fates::from([(0, (20, Intake::Full)), (2, (30, Intake::Full))]);
    assert!(simulate(&[50.0; 3], 1, &[2; 100], &fates).is_err());
}
