//! `pbackup drill`: proving a backup by restoring it, starting it and reading its data.

mod examination;
mod server;
mod settings;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context as _, Result};
use engine::internal::{Options, Prepared, TablespacePlaces, Target, WarningCode};
use postgres::wal::FileName;
use serde_json::json;
use store::Backup;
use store::repository::Selector;
use tempfile::TempDir;

use self::server::{Installation, Server};
use crate::args::{CopyMethod, Drill, Syncing, Writing};
use crate::context::Context;
use crate::rebuild::{self, Request};
use crate::repo::Inputs;
use crate::ui::{Report, units};

pub fn run(drill: &Drill, context: &Context) -> Result<Report> {
    let began = Instant::now();
    let inputs =
        Inputs::find(std::slice::from_ref(&drill.backup), &drill.repo, &drill.search, context)?;
    let temp_dir = drill.temp_dir.clone().unwrap_or_else(std::env::temp_dir);
    let scratch = private_directory(&temp_dir)?;
    let (root, disk) = (context.disk.canonicalize(scratch.path())?, &context.disk);
    let writing = Writing::plain(root.join("data"), Syncing::NONE);
    let mut request =
        Request::bare(writing, CopyMethod::CopyFileRange, Some(temp_dir), drill.jobs.count());
    let chain = rebuild::open(&inputs, &request, context)?;
    let backup = chain.newest();
    let installation = backup
        .cluster()
        .map(|cluster| Installation::find(drill.bindir.as_deref(), cluster.major))
        .transpose()?;
    if let Some(location) = backup.created_tablespaces()?.first() {
        anyhow::bail!(
            "recovery of this backup would write into the source's tablespace {location:?}, so it cannot be drilled; take a new one"
        );
    }
    let mut prepared = prepare(&root, backup, &inputs, drill.jobs.count(), context)?;
    request.writing.mappings = prepared.mappings.clone();
    let restored = rebuild::restore(&chain, &inputs, &request, &mut prepared, context, began)?;
    let restore_seconds = began.elapsed().as_secs_f64();

    let id = backup.record().map(|record| &record.id);
    let mut report = Report::default();
    let bytes = restored.json["bytes"].as_u64().unwrap_or(0);
    report
        .row("restore", format!("{} in {}", units::bytes(bytes), units::duration(restore_seconds)));
    report.extend(
        json!({"id": id, "bytes": bytes, "restore_seconds": restore_seconds, "problems": []}),
    );
    if let Some(installation) = installation {
        fetch_wal(backup, &inputs, &root.join("data/pg_wal"), context)?;
        // A socket's path is short, and --temp-dir may not be.
        let socket = private_directory("/tmp".as_ref())?;
        let recovery_began = Instant::now();
        let mut server = Server::start(&installation, &root, socket.path(), backup, context)?;
        let recovery_seconds = recovery_began.elapsed().as_secs_f64();
        report.row(
            "recovery",
            format!(
                "{}, with {}",
                units::duration(recovery_seconds),
                units::path(&installation.program)
            ),
        );
        report.extend(json!({"recovery_seconds": recovery_seconds}));
        examination::run(&mut server, drill.jobs.count(), context)?.describe(&mut report, context);
    }
    // Not left to the guard, which would say nothing if it failed.
    disk.remove_tree(&root)?;
    let what = id.map_or(units::path(backup.path()), ToString::to_string);
    let verdict = if report.failure.is_some() { "failed" } else { "passed" };
    report.headline(format!("The drill of {what} {verdict}."));

    Ok(report)
}

fn private_directory(parent: &Path) -> Result<TempDir> {
    use std::os::unix::fs::PermissionsExt;
    let mut builder = tempfile::Builder::new();
    builder.prefix("pbackup-drill-").permissions(std::fs::Permissions::from_mode(0o700));
    builder
        .tempdir_in(parent)
        .with_context(|| format!("could not make scratch space in {parent:?}"))
}

/// The copy that `restore --target-immediate` would make.
fn prepare(
    root: &Path,
    backup: &Backup,
    inputs: &Inputs,
    jobs: usize,
    context: &Context,
) -> Result<Prepared> {
    let options = Options {
        output: root.join("data"),
        target: Some(Target::Immediate),
        tablespaces: TablespacePlaces {
            directory: Some(root.join("tablespaces")),
            ..Default::default()
        },
        program: std::env::current_exe()?,
        ..Options::default()
    };
    let locked = inputs.locked.as_ref().zip(backup.record());
    let course = locked.map(|(locked, record)| {
        locked.course(Selector::Id(record.id.as_str()), &options, jobs, context)
    });
    let (course, repository) =
        (course.transpose()?.flatten(), locked.map(|(it, _)| &it.repository));
    let prepared = engine::internal::prepare(
        &options,
        backup,
        course.as_ref(),
        repository,
        context.for_engine(),
    )?;
    Ok(prepared)
}

/// The server never sees the archive, so it cannot write there, and needs no right to read it.
fn fetch_wal(backup: &Backup, inputs: &Inputs, directory: &Path, context: &Context) -> Result<()> {
    let (Some(cluster), Some(facts)) =
        (backup.cluster(), backup.origin().cluster.as_ref().filter(|facts| !facts.wal_included))
    else {
        return Ok(());
    };
    let locked = inputs
        .locked
        .as_ref()
        .context("the backup holds no WAL, so a drill needs its repository; give --repo")?;
    let (archive, size) = (locked.repository.archive(), cluster.control.wal_segment_size);
    let fetch = |name: FileName| {
        context.stop.check()?;
        let found = archive
            .get(&name, |warning| context.console.warn(WarningCode::WalCopyDamaged, warning))?;
        let (_, content) = found
            .with_context(|| format!("the backup holds no WAL, and the archive lacks {name}"))?;
        let file = context
            .disk
            .create(&directory.join(name.as_str()), backup.origin().permissions.file())?;
        anyhow::Ok(file.write_all(&content, 0)?)
    };
    let segments = facts.needed_segments(size).map(|segment| FileName::of_segment(segment, size));
    let later = facts.wal_ranges.iter().filter(|range| range.timeline != facts.timeline);
    let names: BTreeSet<_> =
        segments.chain(later.map(|range| FileName::of_history(range.timeline))).collect();
    let lacks = |name: &FileName| context.disk.metadata(&directory.join(name.as_str())).is_err();
    names.into_iter().filter(lacks).try_for_each(fetch)
}
