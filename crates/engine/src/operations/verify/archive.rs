//! Reading every copy of every archived file.

use blockio::in_parallel;
use store::internal::{WhyUnusable, stream_stored, stream_wal, unusable_wal};

use super::Findings;
use crate::health::{self, Health};
use crate::repository::Locked;
use crate::{Error, Message, Result, Task};

pub(super) fn check(locked: &Locked, findings: &mut Findings, task: &Task) -> Result<()> {
    task.phase("reading the archived WAL");
    let (repository, mut survey) = (&locked.repository, locked.survey(task)?);
    let files: Vec<_> = survey.files().iter().collect();
    let results = in_parallel(&files, task.jobs(), |(_, copies)| {
        task.stop.check()?;
        let read = copies.iter().map(|copy| {
            let read = if copy.is_encrypted && task.keys.files().is_empty() {
                stream_stored(copy, &task.disk, |_| ())
            } else {
                stream_wal(copy, &task.disk, &task.keys, |_| ())
            };
            read.map(|((), bytes)| bytes)
        });
        Ok::<_, Error>(read.collect::<Vec<_>>())
    })?;
    let bytes = results.iter().filter_map(|copies| copies.iter().flatten().next()).sum();
    findings.wal = Some((files.len() as u64, bytes));
    findings.bytes += bytes;
    for results in results {
        let (troubles, damage): (Vec<_>, Vec<_>) =
            results.iter().filter_map(|it| it.as_ref().err()).partition(|it| it.is_trouble());
        findings.is_restorable &= damage.len() < results.len();
        findings.is_in_doubt |= !troubles.is_empty() && results.iter().all(Result::is_err);
        findings.problems.extend(damage.iter().map(Message::of));
        findings.troubles.extend(troubles.iter().map(Message::of));
    }
    findings.problems.extend(health::holes(&survey)?);
    let odd = unusable_wal(repository.archive())
        .map_err(|error| _ = findings.troubles.insert(Message::of(error)));
    let unknown = odd.into_iter().flatten().filter(|file| file.form == WhyUnusable::Unknown);
    for file in unknown {
        findings.is_in_doubt = true;
        findings.problems.push(Message::of(file));
    }
    let health = Health::of(&mut survey)?;
    findings.is_restorable &= health.problems.is_empty();
    findings.is_in_doubt |= !health.troubles.is_empty();
    findings.problems.extend(health.problems);
    findings.troubles.extend(health.troubles);
    Ok(())
}
