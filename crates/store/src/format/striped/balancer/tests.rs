//! The balancer against simulated disks, on a simulated clock.

use std::time::Duration;

use super::*;

const FRAME_BYTES: usize = 4_000_000;

struct Numbered(usize);

impl Load for Numbered {
    fn bytes(&self) -> usize {
        FRAME_BYTES
    }

    fn source_bytes(&self) -> usize {
        FRAME_BYTES
    }
}

#[derive(Clone, Copy)]
struct SimulatedDisk {
    megabytes_per_second: f64,
    room_frames: usize,
    /// From when on it has which other speed.
    change: Option<(f64, f64)>,
}

fn disks(speeds: &[f64]) -> Vec<SimulatedDisk> {
    speeds
        .iter()
        .map(|&speed| SimulatedDisk {
            megabytes_per_second: speed,
            room_frames: usize::MAX,
            change: None,
        })
        .collect()
}

/// The seconds taken, and the frames that each disk holds.
fn simulate(
    disks: &[SimulatedDisk],
    frames: usize,
    copies: usize,
) -> Result<(f64, Vec<Vec<usize>>), NoRoom> {
    let devices: Vec<_> = (0..disks.len()).map(DeviceId).collect();
    let mut balancer = Balancer::new(&devices, copies, None);
    balancer.expect((frames * FRAME_BYTES) as u64);
    let start = Instant::now();
    let (mut clock, mut pushed) = (0.0, 0);
    let mut writes: Vec<VecDeque<(f64, Delivery<Numbered>)>> =
        disks.iter().map(|_| VecDeque::new()).collect();
    let mut held = vec![Vec::new(); disks.len()];
    while pushed < frames || !balancer.is_drained() {
        let now = start + Duration::from_secs_f64(clock);
        for (at, disk) in disks.iter().enumerate() {
            while pushed < frames && balancer.waiting() < 3 {
                balancer.push(Numbered(pushed))?;
                pushed += 1;
            }
            if let Some((_, task)) = writes[at].pop_front_if(|write| write.0 <= clock) {
                if held[at].len() < disk.room_frames {
                    held[at].push(task.frame.0);
                    balancer.written(task, now);
                } else {
                    balancer.hand_back(task, now);
                    balancer.retire(at, Intake::Full)?;
                }
            }
            if let Some(task) = balancer.take(DeviceId(at), now) {
                let speed = match disk.change {
                    Some((since, speed)) if clock >= since => speed,
                    _ => disk.megabytes_per_second,
                };
                let free_at = writes[at].back().map_or(clock, |write| write.0);
                writes[at].push_back((free_at + FRAME_BYTES as f64 / 1e6 / speed, task));
            }
        }
        clock += 0.001;
        assert!(clock < 1000.0, "the balancer is stuck");
    }
    Ok((clock, held))
}

fn assert_copies(held: &[Vec<usize>], frames: usize, copies: usize) {
    for frame in 0..frames {
        assert_eq!(
            held.iter().filter(|disk| disk.contains(&frame)).count(),
            copies,
            "frame {frame}"
        );
    }
    assert_eq!(held.iter().map(Vec::len).sum::<usize>(), frames * copies);
}

#[test]
fn uneven_disks_finish_together() {
    for speeds in [&[10.0, 20.0, 40.0, 80.0][..], &[2.0, 200.0], &[50.0; 3]] {
        for frames in [150, 173, 201] {
            let (seconds, held) = simulate(&disks(speeds), frames, 1).unwrap();
            let ideal = (frames * FRAME_BYTES) as f64 / 1e6 / speeds.iter().sum::<f64>();
            assert!(
                ideal / seconds > 0.97,
                "{speeds:?}, {frames} frames: {seconds} s, ideally {ideal}"
            );
            assert_copies(&held, frames, 1);
        }
    }
}

#[test]
fn disks_that_swap_their_speeds_midway_get_their_new_shares() {
    let mut disks = disks(&[10.0, 90.0]);
    (disks[0].change, disks[1].change) = (Some((5.0, 90.0)), Some((5.0, 10.0)));
    let (seconds, held) = simulate(&disks, 500, 1).unwrap();
    assert!(20.0 / seconds > 0.9, "{seconds} s");
    assert!(held[0].len() > 2 * held[1].len());
}

#[test]
fn copies_lie_on_different_disks_and_stay_balanced() {
    let (seconds, held) = simulate(&disks(&[20.0, 40.0, 40.0, 60.0]), 200, 2).unwrap();
    assert_copies(&held, 200, 2);
    assert!(10.0 / seconds > 0.95, "{seconds} s");
}

#[test]
fn a_full_disk_leaves_the_rest_to_the_others() {
    let mut disks = disks(&[100.0, 10.0, 10.0]);
    disks[0].room_frames = 5;
    for copies in [1, 2] {
        let (_, held) = simulate(&disks, 40, copies).unwrap();
        assert_eq!(held[0].len(), 5);
        assert_copies(&held, 40, copies);
    }
    assert!(simulate(&disks, 40, 3).is_err());
}

#[test]
fn a_second_copy_avoids_the_device_of_the_first() {
    let mut balancer = Balancer::new(&[DeviceId(0), DeviceId(0), DeviceId(1)], 2, None);
    balancer.push(Numbered(0)).unwrap();
    let now = Instant::now();
    let first = balancer.take(DeviceId(0), now).unwrap();
    balancer.written(first, now + Duration::from_secs(1));
    assert!(balancer.take(DeviceId(0), now).is_none());
    assert_eq!(balancer.take(DeviceId(1), now).unwrap().destination, 2);
}

#[test]
fn a_disk_whose_small_first_writes_took_long_still_gets_large_frames() {
    struct OfSize(usize);
    impl Load for OfSize {
        fn bytes(&self) -> usize {
            self.0
        }

        fn source_bytes(&self) -> usize {
            self.0
        }
    }
    let (mut balancer, mut now) =
        (Balancer::new(&[DeviceId(0), DeviceId(1)], 1, None), Instant::now());
    balancer.expect(100 * FRAME_BYTES as u64);
    // Each write takes as long, whatever its size.
    for (device, bytes) in [(1, FRAME_BYTES), (0, 8 << 10), (0, 8 << 10), (0, FRAME_BYTES)] {
        balancer.push(OfSize(bytes)).unwrap();
        let task = balancer.take(DeviceId(device), now).expect("the disk is idle");
        now += Duration::from_millis(100);
        balancer.written(task, now);
    }
    assert_eq!(balancer.shares()[0].bytes, FRAME_BYTES as u64 + (16 << 10));
}
