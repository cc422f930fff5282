//! `pbackup restore`: from a backup to a directory that a server recovers and runs on.
//!
//! It is a `combine` whose tree the engine edits on the way.

use std::time::Instant;

use anyhow::{Result, anyhow, bail};
use engine::internal::{Course, Options, Prepared, Role, TablespacePlaces, Target, is_copy_of};
use serde_json::json;
use store::Format;
use store::repository::Purpose;

use crate::args::{Recovery, Restore, Usage, Writing};
use crate::context::Context;
use crate::output::Output;
use crate::rebuild::{self, Request};
use crate::repo::{self, Inputs, Locked};
use crate::ui::{Report, units};

pub fn run(restore: &Restore, context: &Context) -> Result<Report> {
    let (began, options) = (Instant::now(), options(restore)?);
    let (inputs, course) = choose(restore, &options, context)?;
    let writing = Writing::plain(restore.output.clone(), restore.syncing);
    let request =
        Request::bare(writing, restore.method(), restore.temp_dir.clone(), restore.jobs.count());
    let mut request = Request { dry_run: restore.dry_run, ..request };
    let chain = rebuild::open(&inputs, &request, context)?;
    let (backup, repository) = (chain.newest(), inputs.locked.as_ref().map(|it| &it.repository));
    require_sense(&options, backup.cluster().is_some(), repository.is_some())?;
    let engine = context.for_engine();
    let mut prepared =
        engine::internal::prepare(&options, backup, course.as_ref(), repository, engine)?;
    request.writing.mappings = prepared.mappings.clone();
    Output::new(&request.writing, Format::Plain).require_outside_backups(context)?;
    course.iter().for_each(|course| context.console.tell_all(course.warnings()));
    if let Some((count, example)) = prepared.clearance().and_then(|it| it.deleted()) {
        context.console.notice(format!(
            "--delta deletes {} that the backup lacks, such as {example:?}",
            units::count(count, "file")
        ));
    }
    if prepared.recovers && repository.is_some_and(|it| it.present().any(blockio::is_object)) {
        let text = "the server fetches WAL from S3, so start it with the same AWS_* variables";
        context.console.notice(text);
    }

    let written = rebuild::restore(&chain, &inputs, &request, &mut prepared, context, began);
    let mut report = written.map_err(|error| match error.downcast_ref() {
        Some(store::Error::OutputNotEmpty(path)) if is_copy_of(path, backup, engine) => anyhow!(
            "the output {path:?} is not empty; give a new or empty directory, or --delta to overwrite this copy of the cluster and delete what the backup lacks"
        ),
        _ => error,
    })?;
    context.console.tell_all(&prepared.warnings);
    if prepared.recovers && !restore.dry_run {
        repo::announce_recovery(&inputs, course.as_ref(), &restore.output, context);
    }
    let verb = if restore.dry_run { "Would restore" } else { "Restored" };
    let id = backup.record().map(|record| &record.id);
    let what = id.map_or(units::path(backup.path()), ToString::to_string);
    report.headline(format!("{verb} {what} into {}.", units::path(&restore.output)));
    if backup.cluster().is_some() {
        let has_archive = repository.is_some() || sets_restore_command(&options);
        describe_recovery(&restore.recovery, prepared.recovers, has_archive, &mut report);
        course.iter().for_each(|course| describe_course(course, &mut report));
        describe_role(options.role, &prepared, &mut report);
    }
    report.extend(json!({"id": id, "delta": restore.delta}));
    Ok(report)
}

fn options(restore: &Restore) -> Result<Options> {
    if blockio::is_object(&restore.output) {
        bail!(Usage("a server cannot run on S3; give a directory with -o".into()));
    }
    let recovery = &restore.recovery;
    Ok(Options {
        output: restore.output.clone(),
        is_delta: restore.delta,
        role: recovery.role(),
        archives: recovery.archives(),
        target: recovery.target(),
        action: recovery.action(),
        timeline: recovery.target_timeline,
        settings: recovery.all_settings(),
        tablespaces: TablespacePlaces {
            mappings: restore.mappings.clone(),
            directory: restore.tablespace_dir.clone(),
            keeps_original: restore.original_tablespaces,
        },
        program: std::env::current_exe()?,
    })
}

fn sets_restore_command(options: &Options) -> bool {
    options.settings.iter().any(|(name, _)| name == "restore_command")
}

fn require_sense(options: &Options, is_cluster: bool, has_repository: bool) -> Result<(), Usage> {
    let is_standby = options.role == Role::Standby;
    let needs_archive = options.target.as_ref().is_some_and(|target| *target != Target::Immediate);
    let problem = match is_cluster {
        false if options.target.is_some() || is_standby || !options.settings.is_empty() => {
            "the backup is of an ordinary directory, which has no recovery or settings"
        }
        true if needs_archive
            && !is_standby
            && !has_repository
            && !sets_restore_command(options) =>
        {
            "a target after the backup needs archived WAL; give --repo, or --set restore_command=…"
        }
        _ => return Ok(()),
    };
    Err(Usage(problem.into()))
}

/// The backup, and with a repository of a cluster, the way that recovery will take.
fn choose(
    restore: &Restore,
    options: &Options,
    context: &Context,
) -> Result<(Inputs, Option<Course>)> {
    let name = &restore.backup;
    if restore.repo.repo.is_empty() || repo::is_path(name) {
        if restore.repo.is_on_command_line() {
            bail!(Usage(format!(
                "with --repo, name the backup by its id or as latest, not by the path {name:?}"
            )));
        }
        let inputs =
            Inputs::find(std::slice::from_ref(name), &restore.repo, &restore.search, context)?;
        return Ok((inputs, None));
    }
    let locked = Locked::open(&restore.repo, Purpose::Read, context)?;
    // What an absent member holds is unknown: a newer backup, or the end of the WAL.
    locked.repository.require_all()?;
    let course = locked.course(repo::selector(name), options, restore.jobs.count(), context)?;
    let held = match &course {
        Some(course) => locked.held(course.backup()),
        None => locked.choose(name, context)?,
    };
    Ok((Inputs::chosen(held.path().to_owned(), &restore.search, locked), course))
}

fn describe_recovery(recovery: &Recovery, recovers: bool, has_archive: bool, report: &mut Report) {
    let target = recovery.target().map(|target| target.to_string());
    let typed = recovery.target_time.as_ref().filter(|time| !time.offset().is_zero());
    let typed = typed.map(|time| time.strftime(" (%Y-%m-%d %H:%M:%S%:z)").to_string());
    let text = match &target {
        Some(target) => format!("to {target}{}", typed.unwrap_or_default()),
        None if recovery.standby => "as a standby".into(),
        None if has_archive => "to the end of the archive".into(),
        None => "to the end of the backup".to_owned(),
    };
    match recovers {
        true => report.row("recovery", text + ", when the server is started"),
        false => report.row("recovery", "none: it starts as the stopped source would have"),
    }
    report.extend(
        json!({"recovery": {"recovers": recovers, "standby": recovery.standby, "target": target}}),
    );
}

fn describe_course(course: &Course, report: &mut Report) {
    let (timeline, first, last) =
        (course.timeline(), course.files().first(), course.files().last());
    report.row(
        "archive",
        match first.zip(last) {
            Some((first, last)) => format!("has {first} to {last} for timeline {timeline}"),
            None => format!("adds nothing to the backup, on timeline {timeline}"),
        },
    );
    if let Some(earlier) = course.earlier_timeline() {
        let text = format!("{earlier}, where the target is. To go on to {timeline}, restore again");
        report.row("timeline", text);
    }
    report.extend(json!({"archive": {
        "timeline": timeline,
        "first_segment": first.map(|name| name.as_str()),
        "last_segment": last.map(|name| name.as_str()),
    }}));
}

/// Last, since a forgotten `--replace` leaves production without an archive.
fn describe_role(role: Role, prepared: &Prepared, report: &mut Report) {
    let turned_off = &prepared.turned_off;
    for (index, off) in turned_off.iter().enumerate() {
        let cells = [format!("{}; undo with", off.what), off.undo.clone()];
        report.row_of(if index == 0 { "now off" } else { "" }, cells.into());
    }
    let is_silent = turned_off.iter().any(|off| off.setting == "archive_mode");
    let (name, text) = match role {
        Role::Copy if is_silent => (
            "copy",
            "This is a copy, and it does not archive its WAL. If it is to replace its source, restore with --replace.",
        ),
        Role::Copy => {
            ("copy", "This is a copy. If it is to replace its source, restore with --replace.")
        }
        Role::Replacement => ("replacement", "This replaces its source. Keep the source stopped."),
        Role::Standby => ("standby", "This is a standby."),
    };
    report.say(text);
    let turned_off = turned_off
        .iter()
        .map(|off| json!({"what": off.what, "setting": off.setting, "undo": off.undo}));
    report.extend(json!({"role": name, "turned_off": turned_off.collect::<Vec<_>>()}));
}
