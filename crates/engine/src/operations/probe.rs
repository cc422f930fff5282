//! `pbackup probe`: how fast mounts write, alone and together.

mod trial;

use std::path::PathBuf;
use std::time::Duration;

use self::trial::Bench;
pub use self::trial::Mount;
use super::{Needs, perform};
use crate::{Context, Result, Task, units};

pub const WRITERS: [usize; 5] = [1, 2, 4, 8, 16];
/// Speeds within this share of the best count as equal to it.
const AS_GOOD: f64 = 0.9;
/// Below this share of what could be expected, something is in the way.
const CLEARLY_WORSE: f64 = 0.75;

/// A mount, with its bytes a second for each of [`WRITERS`].
pub struct Measured {
    pub mount: Mount,
    pub speeds: [f64; WRITERS.len()],
}

/// Bytes a second over all devices.
pub struct Together {
    pub even: f64,
    pub by_speed: f64,
    /// Of their speeds alone.
    sum: f64,
}

pub struct ProbeOptions {
    pub directories: Vec<PathBuf>,
    /// Of each measurement.
    pub time: Duration,
    /// The most bytes that a mount holds at once.
    pub space: u64,
}

pub struct Probed {
    pub mounts: Vec<Measured>,
    /// Absent with one device.
    pub together: Option<Together>,
    /// In whole sentences.
    pub findings: Vec<String>,
}

pub fn probe(options: &ProbeOptions, context: &Context) -> Result<Probed> {
    perform(context, Needs::default(), |task| run(options, task))
}

fn run(probe: &ProbeOptions, task: &Task) -> Result<Probed> {
    let open = |path| Mount::open(path, probe.space, task);
    let mounts = probe.directories.iter().map(|path| open(path)).collect::<Result<Vec<_>>>()?;
    let (bench, mut measured) = (Bench::new(probe.time, task), Vec::new());
    for mount in mounts {
        task.notice(message!("measuring {:?}", mount.path));
        let mut speeds = [0.0; WRITERS.len()];
        for (speed, writers) in speeds.iter_mut().zip(WRITERS) {
            *speed = bench.measure(&[(&mount, writers, mount.space)])?;
        }
        measured.push(Measured { mount, speeds });
    }
    // As in a backup, a device counts once.
    let distinct: Vec<_> = measured.iter().filter(|one| twin(one, &measured).is_none()).collect();
    let together = (distinct.len() > 1).then(|| measure_together(&distinct, &bench, probe));
    let together = together.transpose()?;
    Ok(Probed { findings: advice(&measured, together.as_ref()), mounts: measured, together })
}

/// An earlier mount on the same device.
fn twin<'a>(one: &Measured, all: &'a [Measured]) -> Option<&'a Measured> {
    let first = all.iter().find(|other| other.mount.device == one.mount.device);
    first.filter(|first| !std::ptr::eq(*first, one))
}

fn measure_together(
    all: &[&Measured],
    bench: &Bench<'_>,
    probe: &ProbeOptions,
) -> Result<Together> {
    let slowest = all.iter().map(|one| one.best().1).fold(f64::INFINITY, f64::min);
    let split = |speed_of: &dyn Fn(&Measured) -> f64| {
        // Shortened for all if one lacks the space, so that the proportions hold.
        let fits = all.iter().map(|one| one.mount.space as f64 / speed_of(one));
        let seconds = fits.fold(probe.time.as_secs_f64() * AS_GOOD, f64::min);
        let load = |one: &&Measured| (speed_of(one) * seconds) as u64;
        let loads: Vec<_> = all.iter().map(|one| (&one.mount, one.best().0, load(one))).collect();
        bench.measure(&loads)
    };
    let sum = all.iter().map(|one| one.best().1).sum();
    Ok(Together { even: split(&|_| slowest)?, by_speed: split(&|one| one.best().1)?, sum })
}

impl Measured {
    /// The fewest writers that are as good as any, and their speed.
    pub fn best(&self) -> (usize, f64) {
        let top = self.speeds.into_iter().fold(0.0, f64::max);
        let mut trials = WRITERS.into_iter().zip(self.speeds);
        trials.find(|(_, speed)| *speed >= top * AS_GOOD).expect("the top is among them")
    }

    fn advice(&self) -> String {
        let (writers, speed) = self.best();
        let collapse = WRITERS
            .into_iter()
            .zip(self.speeds)
            .find(|(more, slower)| *more > writers && *slower < speed * CLEARLY_WORSE);
        let collapse = collapse.map(|(more, _)| format!(", and slows down with {more}"));
        format!(
            "{} reaches {} with {}{}.",
            units::path(&self.mount.path),
            units::speed(speed),
            units::count(writers as u64, "writer"),
            collapse.unwrap_or_default()
        )
    }
}

fn advice(all: &[Measured], together: Option<&Together>) -> Vec<String> {
    let mut advice: Vec<_> = all.iter().map(Measured::advice).collect();
    for one in all {
        let path = units::path(&one.mount.path);
        advice.extend(twin(one, all).map(|first| {
            let first = units::path(&first.mount.path);
            format!("{path} is on the device of {first}, so it adds neither speed nor safety.")
        }));
        if !one.mount.lacks.is_empty() {
            advice.push(format!(
                "{path} has no {}; pbackup does without.",
                one.mount.lacks.join(", no ")
            ));
        }
    }
    advice.extend(together.map(|Together { even, by_speed, sum }| {
        if *by_speed < sum * CLEARLY_WORSE {
            let sum = units::speed(*sum);
            format!("Together they stay well below their sum of {sum}: they share a controller, a link or a disk.")
        } else {
            format!(
                "Give each to `pbackup take` with -o. It splits by speed, at {:.1} times an even split.",
                by_speed / even
            )
        }
    }));
    advice.push("pbackup finds the number of writers as it runs; --writers N fixes it.".into());
    advice
}
