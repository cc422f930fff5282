//! `pbackup restore`: from a backup to a directory that a server recovers and runs on.
//!
//! It is a `combine` whose tree is edited on the way, so that the recovery settings are durable
//! before `pg_control` appears.

mod course;
mod delta;
mod settings;
mod tablespaces;

use std::time::Instant;

use anyhow::{Result, bail};
use serde_json::json;
use store::repository::Purpose;

use self::course::Course;
pub use self::settings::{Edited, Recipe};
pub use self::tablespaces::below;
use super::combine::{self, Edits};
use crate::args::{Recovery, Restore, Usage};
use crate::context::Context;
use crate::repo::{self, Inputs, Locked};
use crate::ui::{Report, units};

pub fn run(restore: &Restore, context: &Context) -> Result<Report> {
    let (began, recovery) = (Instant::now(), &restore.recovery);
    if blockio::is_object(&restore.output) {
        bail!(Usage("a server cannot run on S3; give a directory with -o".into()));
    }
    let (inputs, course) = choose(restore, context)?;
    let mut combine = restore.as_combine(Vec::new());
    combine.temp_dir.clone_from(&restore.temp_dir);
    let chain = combine::open(&inputs, &combine, context)?;
    let repository = inputs.locked.as_ref().map(|locked| &locked.repository);
    let (mut edits, mut rows) = (Edits::default(), Report::default());
    if chain.newest().cluster().is_some() {
        combine.writing.mappings = tablespaces::mappings(restore, &chain, course.as_ref())?;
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
    edits.is_delta =
        restore.delta && delta::applies(&restore.output, chain.newest(), repository, context)?;
    edits.cleared =
        tablespaces::to_clear(restore, edits.is_delta, chain.newest(), course.as_ref(), context)?;

    let mut report = combine::write(&chain, &inputs, &combine, edits, context, began)?;
    let verb = if restore.dry_run { "Would restore" } else { "Restored" };
    let id = chain.newest().record().map(|record| &record.id);
    let what = id.map_or(units::path(chain.newest().path()), ToString::to_string);
    let heading = format!("{verb} {what} into {}.", units::path(&restore.output));
    report.text.replace_range(..report.text.find('\n').unwrap_or(0), &heading);
    report.text += &rows.text;
    report.json.extend(rows.json);
    report.extend(json!({"id": id, "delta": restore.delta}));
    Ok(report)
}

/// The backup, and with a repository of a cluster, the way that recovery will take.
fn choose(restore: &Restore, context: &Context) -> Result<(Inputs, Option<Course>)> {
    let (name, recovery): (_, &Recovery) = (&restore.backup, &restore.recovery);
    if restore.repo.repo.is_empty() || repo::is_path(name) {
        let is_ambient =
            std::env::var_os("PBACKUP_REPO").is_some_and(|path| restore.repo.repo == [path]);
        if !restore.repo.repo.is_empty() && !is_ambient {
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
            let (index, course) = course::plan(name, recovery, &locked, &coverage, context)?;
            (index, Some(course))
        }
        None => (locked.choose(name, context)?, None),
    };
    let path = locked.inventory.backups[index].path().to_owned();
    Ok((Inputs::chosen(path, &restore.search, locked), course))
}
