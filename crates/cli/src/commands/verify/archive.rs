//! Reading every copy of every archived file.

use anyhow::Result;
use blockio::in_parallel;
use serde_json::json;
use store::internal::{OddForm, odd_wal, stream_stored, stream_wal};

use crate::context::Context;
use crate::repo::Locked;
use crate::repo::health::{self, Health};
use crate::ui::{Report, units};

#[derive(Default)]
pub struct Checked {
    files: u64,
    pub bytes: u64,
    pub problems: Vec<String>,
    pub troubles: Vec<String>,
    /// Whether something has no whole copy.
    pub has_loss: bool,
    /// Whether trouble leaves that unknown.
    pub has_doubt: bool,
}

pub fn check(locked: &Locked, jobs: usize, context: &Context) -> Result<Checked> {
    context.console.phase("reading the archived WAL");
    let (repository, mut survey) = (&locked.repository, locked.survey(context)?);
    let files: Vec<_> = survey.files().iter().collect();
    let results = in_parallel(&files, jobs, |(_, copies)| {
        context.stop.check()?;
        let read = copies.iter().map(|copy| {
            let read = if copy.is_encrypted && context.keys.files().is_empty() {
                stream_stored(copy, &context.disk, |_| ())
            } else {
                stream_wal(copy, &context.disk, &context.keys, |_| ())
            };
            read.map(|((), bytes)| bytes)
        });
        anyhow::Ok(read.collect::<Vec<_>>())
    })?;
    let mut checked = Checked { files: files.len() as u64, ..Checked::default() };
    for results in results {
        checked.bytes += results.iter().flatten().next().unwrap_or(&0);
        let (troubles, damage): (Vec<_>, Vec<_>) =
            results.iter().filter_map(|it| it.as_ref().err()).partition(|it| it.is_trouble());
        checked.has_loss |= damage.len() == results.len();
        checked.has_doubt |= !troubles.is_empty() && results.iter().all(Result::is_err);
        checked.problems.extend(damage.iter().map(ToString::to_string));
        checked.troubles.extend(troubles.iter().map(ToString::to_string));
    }
    checked.problems.extend(health::holes(repository, &survey, context)?);
    let odd =
        odd_wal(repository.archive()).map_err(|error| checked.troubles.push(error.to_string()));
    let unknown = odd.into_iter().flatten().filter(|file| file.form == OddForm::Unknown);
    for file in unknown {
        checked.has_doubt = true;
        checked.problems.push(file.to_string());
    }
    let health = Health::of(repository, &mut survey)?;
    checked.has_loss |= !health.problems.is_empty();
    checked.has_doubt |= !health.troubles.is_empty();
    checked.problems.extend(health.problems);
    checked.troubles.extend(health.troubles);
    Ok(checked)
}

impl Checked {
    pub fn describe(&self, report: &mut Report) {
        let (files, bytes) = (units::count(self.files, "file"), units::bytes(self.bytes));
        report.say(format!("Read the archived WAL ({bytes} in {files})."));
        report.extend(json!({"wal_files": self.files}));
    }
}
