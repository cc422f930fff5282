//! Takes that were interrupted: which one a new take goes on from, and which `expire` spares.

use std::path::PathBuf;

use jiff::Timestamp;
use store::internal::{InterruptedTake, ResumeTerms};
use store::repository::{Inventory, Unfinished};
use store::{BackupId, Outputs};

use crate::{Error, Result, Task};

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

/// Gives nothing for one whose state is unknown.
fn in_repository(unfinished: &Unfinished, task: &Task) -> Option<InterruptedTake> {
    unfinished.doubt.is_none().then_some(())?;
    let found = InterruptedTake::find(&task.disk, &unfinished.directories).ok().flatten();
    found.filter(|found| found.id == unfinished.id)
}

/// The newest that a take with `terms` can finish, if its destinations lie in `folders`.
pub fn choose(
    inventory: &Inventory,
    terms: &ResumeTerms,
    folders: &[PathBuf],
    task: &Task,
) -> Option<BackupId> {
    let all = inventory.unfinished.iter().rev().filter_map(|it| in_repository(it, task));
    let fits = |found: &InterruptedTake| {
        let real = |folder: &PathBuf| task.disk.canonicalize(folder).unwrap_or(folder.clone());
        let paths: Vec<_> = folders.iter().map(|it| real(it).join(found.id.as_str())).collect();
        let difference = obstacle(found, terms, &paths);
        let say = |it: &String| task.notice(message!("not resuming {}, because it {it}", found.id));
        difference.inspect(say).is_none()
    };
    all.into_iter().find(fits).map(|found| found.id)
}

/// Those that have something to keep, each with the time until which `expire` spares it.
pub fn resumable(inventory: &Inventory, task: &Task) -> Vec<(BackupId, Timestamp)> {
    let all = inventory.unfinished.iter().filter_map(|it| in_repository(it, task));
    all.filter_map(|found| Some((found.id, found.spared_until?))).collect()
}
