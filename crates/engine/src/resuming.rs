//! Takes that were interrupted: which one a new take goes on from, and which `expire` spares.

use std::path::PathBuf;

use jiff::Timestamp;
use store::internal::{InterruptedTake, ResumeTerms};
use store::repository::{Inventory, Unfinished};
use store::{BackupId, Outputs};

use crate::{Error, Message, Result, Task, units};

/// Accepts `paths` if they are empty, or hold a take that one with `terms` can finish.
pub fn check_outputs(
    paths: &[PathBuf],
    inputs: &[PathBuf],
    terms: &ResumeTerms,
    task: &Task,
) -> Result<Outputs> {
    // What else they hold is refused under their locks.
    let outputs = Outputs::check_apart(&task.disk, paths, inputs)?;
    let Some(found) = InterruptedTake::find(&task.disk, outputs.paths())? else {
        return Ok(outputs);
    };
    if let Some(difference) = obstacle(&found, terms, outputs.paths()) {
        fail!(
            Refused,
            "the take that was interrupted in {:?} cannot be resumed, because it {difference}\nhint: Either run it as it was, or delete its directories.",
            found.destinations[0]
        );
    }
    Ok(outputs)
}

/// Why a take with `terms` to `paths` cannot go on from `found`, to follow "it".
fn obstacle(found: &InterruptedTake, terms: &ResumeTerms, paths: &[PathBuf]) -> Option<String> {
    let lacking = found.lacking(paths);
    found.terms.difference(terms).or(lacking.map(|path| format!("had the destination {path:?}")))
}

/// For a take without `--resume`, whose output was refused.
pub fn explain(error: store::Error, task: &Task) -> Error {
    match &error {
        store::Error::OutputNotEmpty(path)
            if InterruptedTake::find(&task.disk, std::slice::from_ref(path))
                .is_ok_and(|it| it.is_some()) =>
        {
            error!(
                Refused,
                "the output {path:?} is not empty\ndetail: It holds a take that was interrupted.\nhint: To go on from that, add --resume."
            )
        }
        _ => error.into(),
    }
}

fn in_repository(unfinished: &Unfinished, task: &Task) -> Result<Option<InterruptedTake>, Message> {
    match InterruptedTake::find(&task.disk, &unfinished.directories) {
        Err(trouble) if trouble.is_trouble() => Err(Message::of(trouble)),
        found => Ok(found.ok().flatten().filter(|found| found.id == unfinished.id)),
    }
}

/// The newest that a take with `terms` can finish, if its destinations lie in `folders`.
pub fn choose(
    inventory: &Inventory,
    terms: &ResumeTerms,
    folders: &[PathBuf],
    task: &Task,
) -> Option<BackupId> {
    let real = |folder: &PathBuf| task.disk.canonicalize(folder).unwrap_or(folder.clone());
    for unfinished @ Unfinished { id, doubt, .. } in inventory.unfinished.iter().rev() {
        let paths: Vec<_> = folders.iter().map(|it| real(it).join(id.as_str())).collect();
        let why = match (in_repository(unfinished, task), doubt) {
            (Ok(None), _) => continue,
            (Err(trouble), _) => format!("could not be read: {}", trouble.text),
            (_, Some(doubt)) => format!("may be complete: {}", Message::of(doubt).text),
            (Ok(Some(found)), None) => match obstacle(&found, terms, &paths) {
                Some(why) => why,
                None => return Some(found.id),
            },
        };
        task.notice(message!("not resuming {id}, because it {why}"));
    }
    None
}

/// Those that have something to keep, each with the time until which `expire` spares it, or with
/// the trouble that leaves that unknown.
pub fn resumable(
    inventory: &Inventory,
    task: &Task,
) -> Vec<(BackupId, Result<Timestamp, Message>)> {
    let until = |unfinished: &Unfinished| {
        let found = in_repository(unfinished, task).map(|found| found?.spared_until);
        Some((unfinished.id.clone(), found.transpose()?))
    };
    inventory.unfinished.iter().filter(|it| it.doubt.is_none()).filter_map(until).collect()
}

/// For one of [`resumable`] that `expire` leaves.
pub fn why_spared(id: &BackupId, until: &Result<Timestamp, Message>) -> Message {
    let why = match until {
        Ok(until) => format!("until {} for `take --resume`", units::time(*until)),
        Err(trouble) => format!("because it could not be read: {}", trouble.text),
    };
    message!(
        "{id} is incomplete, and stays {why}\nhint: To remove it now, run `pbackup expire {id}`."
    )
}
