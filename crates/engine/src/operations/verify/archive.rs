//! Reading every copy of every archived file.

use blockio::in_parallel;
use store::internal::{WhyUnusable, stream_stored, stream_wal, unusable_wal};

use crate::health::{self, Health};
use crate::repository::Locked;
use crate::{Error, Message, Result, Task};

#[derive(Default)]
pub struct ArchiveReading {
    pub files: u64,
    pub bytes: u64,
    pub problems: Vec<Message>,
    pub troubles: Vec<Message>,
    /// Whether something has no whole copy.
    pub has_loss: bool,
    /// Whether trouble leaves that unknown.
    pub has_doubt: bool,
}

pub fn check(locked: &Locked, task: &Task) -> Result<ArchiveReading> {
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
    let mut checked = ArchiveReading { files: files.len() as u64, ..ArchiveReading::default() };
    for results in results {
        checked.bytes += results.iter().flatten().next().unwrap_or(&0);
        let (troubles, damage): (Vec<_>, Vec<_>) =
            results.iter().filter_map(|it| it.as_ref().err()).partition(|it| it.is_trouble());
        checked.has_loss |= damage.len() == results.len();
        checked.has_doubt |= !troubles.is_empty() && results.iter().all(Result::is_err);
        checked.problems.extend(damage.iter().map(Message::of));
        checked.troubles.extend(troubles.iter().map(Message::of));
    }
    checked.problems.extend(health::holes(repository, &survey, task)?);
    let odd = unusable_wal(repository.archive())
        .map_err(|error| checked.troubles.push(Message::of(error)));
    let unknown = odd.into_iter().flatten().filter(|file| file.form == WhyUnusable::Unknown);
    for file in unknown {
        checked.has_doubt = true;
        checked.problems.push(Message::of(file));
    }
    let health = Health::of(repository, &mut survey)?;
    checked.has_loss |= !health.problems.is_empty();
    checked.has_doubt |= !health.troubles.is_empty();
    checked.problems.extend(health.problems);
    checked.troubles.extend(health.troubles);
    Ok(checked)
}
