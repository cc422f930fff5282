//! Reading every copy of every archived file.

use anyhow::Result;
use blockio::in_parallel;
use serde_json::json;

use crate::context::Context;
use crate::repo::{Locked, health};
use crate::ui::{Report, units};

#[derive(Default)]
pub struct Checked {
    files: u64,
    pub bytes: u64,
    pub problems: Vec<String>,
    /// Whether something has no whole copy.
    pub has_loss: bool,
}

pub fn check(locked: &Locked, jobs: usize, context: &Context) -> Result<Checked> {
    context.console.phase("reading the archived WAL");
    let (repository, mut survey) = (&locked.repository, locked.survey(context)?);
    let files: Vec<_> = survey.files().iter().collect();
    let results = in_parallel(&files, jobs, |(_, copies)| {
        context.stop.check()?;
        let read = copies.iter().map(|copy| {
            let read = if copy.is_encrypted && context.keys.files().is_empty() {
                copy.read_stored(&context.disk)
            } else {
                copy.read(&context.disk, &context.keys, 0)
            };
            read.map(|content| content.len() as u64)
        });
        anyhow::Ok(read.collect::<Vec<_>>())
    })?;
    let mut checked = Checked { files: files.len() as u64, ..Checked::default() };
    for ((name, copies), results) in files.iter().zip(results) {
        let is_split =
            copies.iter().any(|copy| copy.facts.fingerprint != copies[0].facts.fingerprint);
        checked
            .problems
            .extend(is_split.then(|| format!("the members have different files called {name}")));
        checked.bytes += results.iter().flatten().next().unwrap_or(&0);
        checked.has_loss |= is_split || results.iter().all(Result::is_err);
        checked
            .problems
            .extend(results.iter().filter_map(|result| Some(result.as_ref().err()?.to_string())));
    }
    checked.problems.extend(health::holes(repository, &survey, context)?);
    let missing = health::problems(repository, &mut survey)?;
    checked.has_loss |= !missing.is_empty();
    checked.problems.extend(missing);
    Ok(checked)
}

impl Checked {
    pub fn describe(&self, report: &mut Report) {
        let (files, bytes) = (units::count(self.files, "file"), units::bytes(self.bytes));
        report.say(format!("Read the archived WAL ({bytes} in {files})."));
        report.extend(json!({"wal_files": self.files}));
    }
}
