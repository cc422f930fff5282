//! `pbackup probe`: how fast mounts write, alone and together.

mod trial;

use anyhow::Result;
use serde_json::json;

use self::trial::{Bench, Mount};
use crate::args::Probe;
use crate::context::Context;
use crate::ui::{Report, units};

const WRITERS: [usize; 5] = [1, 2, 4, 8, 16];
/// Speeds within this share of the best count as equal to it.
const AS_GOOD: f64 = 0.9;
/// Below this share of what could be expected, something is in the way.
const CLEARLY_WORSE: f64 = 0.75;

/// A mount, with its bytes a second for each of [`WRITERS`].
struct Measured {
    mount: Mount,
    speeds: [f64; WRITERS.len()],
}

/// Bytes a second over all devices.
struct Together {
    even: f64,
    by_speed: f64,
    /// Of their speeds alone.
    sum: f64,
}

pub fn run(probe: &Probe, context: &Context) -> Result<Report> {
    let open = |path| Mount::open(path, probe.space, context);
    let mounts = probe.directories.iter().map(|path| open(path)).collect::<Result<Vec<_>>>()?;
    let (bench, mut measured) = (Bench::new(probe.time, context), Vec::new());
    for mount in mounts {
        context.console.notice(format!("measuring {:?}", mount.path));
        let mut speeds = [0.0; WRITERS.len()];
        for (speed, writers) in speeds.iter_mut().zip(WRITERS) {
            *speed = bench.measure(&[(&mount, writers, mount.space)])?;
        }
        measured.push(Measured { mount, speeds });
    }
    // As in a backup, a device counts once.
    let distinct: Vec<_> = measured.iter().filter(|one| twin(one, &measured).is_none()).collect();
    let together = (distinct.len() > 1).then(|| measure_together(&distinct, &bench, probe));
    Ok(report(&measured, together.transpose()?.as_ref()))
}

/// An earlier mount on the same device.
fn twin<'a>(one: &Measured, all: &'a [Measured]) -> Option<&'a Measured> {
    let first = all.iter().find(|other| other.mount.device == one.mount.device);
    first.filter(|first| !std::ptr::eq(*first, one))
}

fn measure_together(all: &[&Measured], bench: &Bench<'_>, probe: &Probe) -> Result<Together> {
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
    fn best(&self) -> (usize, f64) {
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

fn report(all: &[Measured], together: Option<&Together>) -> Report {
    let paths: Vec<_> = all.iter().map(|one| units::path(&one.mount.path)).collect();
    let width = paths.iter().map(|path| path.chars().count()).max().unwrap_or(0).clamp(16, 200);
    let mut report = Report::default().answering_if(true);
    let heads = WRITERS.map(|writers| format!("{writers:>7}"));
    report.cells([format!("{:width$}", "MiB/s by writers"), heads.join(" ")]);
    for (one, path) in all.iter().zip(&paths) {
        let speeds = one.speeds.map(|speed| format!("{:>7.1}", speed / f64::from(1 << 20)));
        report.cells([format!("{path:width$}"), speeds.join(" ")]);
    }
    report.say("");
    if let Some(Together { even, by_speed, .. }) = together {
        let [even, by_speed] = [*even, *by_speed].map(units::speed);
        report.say(format!("Together: {even} split evenly, {by_speed} split by speed"));
    }
    let advice = advice(all, together);
    advice.iter().for_each(|advice| report.say(advice));

    let mounts = all.iter().map(|one| {
        let trials = WRITERS
            .iter()
            .zip(one.speeds)
            .map(|(writers, speed)| json!({"writers": writers, "bytes_per_second": speed as u64}));
        json!({
            "path": units::absolute(&one.mount.path),
            "trials": trials.collect::<Vec<_>>(),
            "writers": one.best().0,
            "bytes_per_second": one.best().1 as u64,
        })
    });

    report.extend(json!({
        "mounts": mounts.collect::<Vec<_>>(),
        "together": together.map(|together| json!({
            "even_bytes_per_second": together.even as u64,
            "by_speed_bytes_per_second": together.by_speed as u64,
        })),
        "findings": advice,
    }));
    report
}
