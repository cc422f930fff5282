//! `pbackup check`: whether a repository is whole and current, from its metadata alone.

mod wal;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use engine::internal::WarningCode;
use jiff::Timestamp;
use postgres::SystemIdentifier;
use postgres::connection::{Defaults, Settings};
use postgres::wal::FileName;
use serde_json::json;
use store::SourceKind;
use store::repository::{Purpose, Repository, Selector, Source};

use crate::args::Check;
use crate::context::Context;
use crate::repo::Locked;
use crate::repo::health::{self, Health};
use crate::session::Session;
use crate::ui::{Report, units};

pub fn run(check: &Check, context: &Context) -> Result<Report> {
    let locked = Locked::open(&check.repo, Purpose::Read, context)?;
    let (repository, mut report) = (&locked.repository, Report::default());
    let failures = store::internal::write_failures(repository).into_iter();
    let mut found: Vec<_> =
        failures.map(|why| format!("a member takes no writes: {why}")).collect();
    if check.connect.is_given() {
        match try_archiving(check, repository, context) {
            Ok(name) => {
                report.row("archiving", format!("works: the server has just archived {name}"))
            }
            Err(error) => found.push(format!("{error:#}")),
        }
        context.stop.check()?;
    }
    if check.mend {
        let (files, left) = wal::mend(&locked, context)?;
        report.row("mended", units::count(files, "WAL file"));
        report.extend(json!({"wal_files": files}));
        found.extend(left);
    }
    let mut survey = locked.survey(context)?;
    found.extend(wal::faults(repository, &survey, context)?);
    found.extend(health::holes(repository, &survey, context)?);
    let Health { problems, troubles, damaged_pages } = Health::of(repository, &mut survey)?;
    found.extend([problems, troubles, damaged_pages].concat());
    let planner = survey.planner();
    let newest = planner.select_all(Selector::Latest).unwrap_or_default().into_iter();
    let newest = newest.map(|backup| (planner.fresh_at(backup), backup)).max();
    let age = newest.map(|(time, _)| Timestamp::now().duration_since(time).as_secs_f64().max(0.0));
    let newest = newest.map(|(_, backup)| locked.held(backup));
    match (newest.zip(age), check.max_age) {
        (None, None)
            if planner.backups().is_empty() && (check.connect.is_given() || check.mend) =>
        {
            context.console.warn(WarningCode::NoBackup, "the repository has no backup yet");
        }
        (None, _) => {
            found.push("the repository has no backup that can be restored; take one".into())
        }
        (Some((held, age)), max_age) => {
            let said = format!("{}, which is {} old", held.id(), units::duration(age));
            found.extend(max_age.filter(|max| age > max.as_secs_f64()).map(|max| {
                let since = Timestamp::now().duration_since(held.finished()).as_secs_f64();
                match held.record.origin.kind == SourceKind::Standby && since <= max.as_secs_f64() {
                    true => format!("the newest backup is {said}, because its standby is stale; see why that does not follow its primary"),
                    false => format!("the newest backup is {said}; take one, and see why the job has not"),
                }
            }));
            report.row("newest", said);
        }
    }
    if survey.is_of_cluster()
        && survey.segment_count() == 0
        && found.is_empty()
        && !planner.awaits_wal(Timestamp::now())
    {
        context.console.warn(WarningCode::NoWal, "the repository has no WAL, so a backup restores only to its own end; set archive_command");
    }
    let mut said = HashSet::new();
    found.retain(|problem| said.insert(problem.clone()));
    if found.is_empty() {
        report.headline("The repository is in order.");
    }
    context.console.list_problems(found, "", &mut report);
    report.extend(json!({"newest": newest.map(|held| held.id()), "age_seconds": age}));
    Ok(report)
}

/// Has the server finish a segment, and waits until that is in the archive.
fn try_archiving(check: &Check, repository: &Repository, context: &Context) -> Result<FileName> {
    let defaults = Defaults { dbname: Some("postgres".into()), ..Defaults::default() };
    let session = Session::open(
        Settings::resolve(&check.connect.options(), &defaults)?,
        &check.connect,
        context,
    )?;
    let row = session.row(
        "SET search_path = pg_catalog;
         SELECT system_identifier, pg_is_in_recovery()::text, current_setting('archive_mode') FROM pg_control_system()",
    )?;
    let found: SystemIdentifier = row.parse(0)?;
    match repository.source()? {
        Some(Source::Cluster { system_identifier, .. }) if system_identifier == found => {}
        Some(other) => {
            bail!("the repository is for {other}, and the server is the cluster {found}")
        }
        None => {}
    }
    if row.parse(1)? {
        bail!("the server is a standby, which cannot switch its WAL; connect to the primary");
    }
    if row.text(2)? == "off" {
        bail!("the server has archive_mode = off; set it to on, and restart the server");
    }
    // A commit first, since an idle server does not switch.
    session.rows("SET synchronous_commit = local; SELECT pg_current_xact_id()")?;
    let switched = session.row("SELECT pg_walfile_name(pg_switch_wal() - 1)");
    let name: FileName = switched
        .context("could not switch the WAL (a role other than a superuser needs GRANT EXECUTE ON FUNCTION pg_switch_wal() TO it)")?
        .parse(0)?;
    let began = Instant::now();
    while !repository.archive().has(&name)? {
        if began.elapsed() > check.archive_wait {
            let waited = units::duration(check.archive_wait.as_secs_f64());
            bail!(
                "{name} has not reached the archive in {waited}; see archive_command, and the server's log"
            );
        }
        context.stop.sleep(Duration::from_millis(50))?;
    }
    Ok(name)
}
