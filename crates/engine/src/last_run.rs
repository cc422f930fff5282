//! Noting for monitoring that a repository was verified or drilled.

use jiff::Timestamp;
use store::internal::LastRun;

use crate::options::RepositoryOptions;
use crate::{ErrorKind, Result, Task, patience, repository};

/// A run that was cancelled, or asked for wrongly, says nothing of the repository.
pub fn note<T>(
    command: &'static str,
    options: &RepositoryOptions,
    result: &Result<T>,
    has_passed: impl FnOnce(&T) -> bool,
    task: &Task,
) {
    let is_void = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Usage);
    if is_void || options.members.is_empty() || task.context.cancellation().is_some() {
        return;
    }
    let (seconds, has_passed) =
        (task.began.elapsed().as_secs_f64(), result.as_ref().is_ok_and(has_passed));
    let (run, options) =
        (LastRun { finished: Timestamp::now(), seconds, has_passed }, options.clone());
    let _ = patience::persevere(task, move |task| {
        repository::open_with(&options, task).map(|repository| run.write(command, &repository))
    });
}
