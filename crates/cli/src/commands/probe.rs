//! `pbackup probe`

use engine::internal::probe::{ProbeOptions, Probed, Together, WRITERS, probe};
use engine::{Context, Result};
use serde_json::json;

use crate::args::ProbeArgs;
use crate::ui::{Report, units};

pub fn run(args: &ProbeArgs, context: &Context) -> Result<Report> {
    let options =
        ProbeOptions { directories: args.directories.clone(), time: args.time, space: args.space };
    let Probed { mounts: all, together, findings } = probe(&options, context)?;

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
    if let Some(Together { even, by_speed, .. }) = &together {
        let [even, by_speed] = [*even, *by_speed].map(units::speed);
        report.say(format!("Together: {even} split evenly, {by_speed} split by speed"));
    }
    findings.iter().for_each(|advice| report.say(advice));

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
        "findings": findings,
    }));
    Ok(report)
}
