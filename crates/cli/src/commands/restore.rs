//! `pbackup restore`: from a backup to a directory that a server recovers and runs on.
//!
//! It is a `combine` whose tree is edited on the way, so that the recovery settings are durable
//! before `pg_control` appears.

mod course;
mod delta;
mod inherited;
mod settings;
mod tablespaces;

use std::time::Instant;

use anyhow::{Result, anyhow, bail};
use serde_json::json;
use store::Format;
use store::repository::Purpose;

use self::course::Course;
use self::settings::Recipe;
use crate::args::{Restore, Usage, Writing};
use crate::context::Context;
use crate::output::Output;
use crate::rebuild::{self, Edits, Request};
use crate::repo::{self, Inputs, Locked};
use crate::ui::{Report, units};

pub fn run(restore: &Restore, context: &Context) -> Result<Report> {
    let (began, recovery) = (Instant::now(), &restore.recovery);
    if blockio::is_object(&restore.output) {
        bail!(Usage("a server cannot run on S3; give a directory with -o".into()));
    }
    let (inputs, course) = choose(restore, context)?;
    let writing = Writing::plain(restore.output.clone(), restore.syncing);
    let request =
        Request::bare(writing, restore.method(), restore.temp_dir.clone(), restore.jobs.count());
    let mut request = Request { dry_run: restore.dry_run, ..request };
    let chain = rebuild::open(&inputs, &request, context)?;
    let repository = inputs.locked.as_ref().map(|locked| &locked.repository);
    let (mut edits, mut rows) = (Edits::default(), Report::default());
    if chain.newest().cluster().is_some() {
        request.writing.mappings = tablespaces::mappings(restore, &chain, course.as_ref())?;
        let recipe =
            Recipe::new(recovery, chain.newest(), course.as_ref(), repository, &context.keys)?;
        edits = recipe.edits(chain.newest(), context)?;
        if repository.is_some_and(|repository| repository.present().any(blockio::is_object)) {
            context.console.notice(
                "the server fetches WAL from S3, so start it with the same AWS_* variables",
            );
        }
        recipe.describe(&mut rows);
        course.iter().for_each(|course| course.describe(&mut rows));
    } else if recovery.target().is_some() || recovery.standby || !recovery.settings.is_empty() {
        bail!(Usage(
            "the backup is of an ordinary directory, which has no recovery or settings".into()
        ));
    }
    Output::new(&request.writing, Format::Plain).require_outside_backups(context)?;
    edits.is_delta = restore.delta
        && delta::applies(&restore.output, chain.newest(), &edits, repository, context)?;
    edits.cleared = tablespaces::to_clear(
        restore,
        &request.writing.mappings,
        edits.is_delta,
        chain.newest(),
        course.as_ref(),
        context,
    )?;

    let written = rebuild::write(&chain, &inputs, &request, edits, context, began);
    let mut report = written.map_err(|error| match error.downcast_ref() {
        Some(store::Error::OutputNotEmpty(path)) if delta::would_help(path, chain.newest(), context) => anyhow!(
            "the output {path:?} is not empty; give a new or empty directory, or --delta to overwrite this copy of the cluster and delete what the backup lacks"
        ),
        _ => error,
    })?;
    let verb = if restore.dry_run { "Would restore" } else { "Restored" };
    let id = chain.newest().record().map(|record| &record.id);
    let what = id.map_or(units::path(chain.newest().path()), ToString::to_string);
    report.headline(format!("{verb} {what} into {}.", units::path(&restore.output)));
    report.append(rows);
    report.extend(json!({"id": id, "delta": restore.delta}));
    Ok(report)
}

/// The backup, and with a repository of a cluster, the way that recovery will take.
fn choose(restore: &Restore, context: &Context) -> Result<(Inputs, Option<Course>)> {
    let (name, recovery) = (&restore.backup, &restore.recovery);
    if restore.repo.repo.is_empty() || repo::is_path(name) {
        if restore.repo.is_on_command_line() {
            bail!(Usage(format!(
                "with --repo, name the backup by its id or as latest, not by the path {name:?}"
            )));
        }
        return Ok((
            Inputs::find(std::slice::from_ref(name), &restore.repo, &restore.search, context)?,
            None,
        ));
    }
    let locked = Locked::open(&restore.repo, Purpose::Read, context)?;
    // What it holds is unknown: a newer backup, or the end of the WAL.
    locked.repository.require_all()?;
    let (index, course) = match locked.repository.coverage(&locked.inventory)? {
        Some(coverage) => {
            let (index, course) =
                course::plan(repo::selector(name), recovery, &locked, &coverage, context)?;
            (index, Some(course))
        }
        None => (locked.choose(name, |_| true, context)?, None),
    };
    let path = locked.inventory.backups[index].path().to_owned();
    Ok((Inputs::chosen(path, &restore.search, locked), course))
}
