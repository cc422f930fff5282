//! `pbackup check`: whether a repository is whole and current, from its metadata alone.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use jiff::Timestamp;
use postgres::connection::{Defaults, Settings};
use postgres::wal::FileName;
use postgres::{Lsn, SystemIdentifier};
use serde_json::json;
use store::SourceKind;
use store::repository::{Coverage, Inventory, Purpose, Repository, Source};

use crate::args::Check;
use crate::context::Context;
use crate::repo::Locked;
use crate::session::Session;
use crate::ui::{Report, units};

/// An archiver that is this far behind the end of a backup is not merely busy.
const ARCHIVER_LAG_SECONDS_MAX: i64 = 600;
/// For a file that is on its way to reach its other members.
const PUSH_PATIENCE: Duration = Duration::from_secs(3);

pub fn run(check: &Check, context: &Context) -> Result<Report> {
    let locked = Locked::open(&check.repo, Purpose::Read, context)?;
    let (Locked { repository, inventory, .. }, mut report) = (&locked, Report::default());
    let mut found = Vec::new();
    let options = check.connect.options();
    if [&options.dbname, &options.host, &options.port, &options.user]
        .iter()
        .any(|flag| flag.is_some())
    {
        match try_archiving(check, repository, context) {
            Ok(name) => {
                report.row("archiving", format!("works: the server has just archived {name}"))
            }
            Err(error) => found.push(format!("{error:#}")),
        }
        context.stop.check()?;
    }
    if check.mend {
        report.row("mended", units::count(repository.archive().spread(&context.stop)?, "WAL file"));
    }
    let coverage = repository.coverage(inventory)?;
    found.extend(holes(repository, coverage.as_ref(), context)?);
    found.extend(problems(repository, inventory, coverage.as_ref()));
    let newest = inventory.restorable().next().map(|index| &inventory.backups[index]);
    let age =
        newest.map(|held| Timestamp::now().duration_since(held.finished()).as_secs_f64().max(0.0));
    match (newest.zip(age), check.max_age) {
        (None, None) if inventory.backups.is_empty() && !report.text.is_empty() => {
            context.console.warn("the repository has no backup yet");
        }
        (None, _) => {
            found.push("the repository has no backup that can be restored; take one".into())
        }
        (Some((held, age)), max_age) => {
            let said = format!("{}, which is {} old", held.id(), units::duration(age));
            found.extend(
                max_age
                    .filter(|max| age > max.as_secs_f64())
                    .map(|_| format!("the newest backup is {said}")),
            );
            report.row("newest", said);
        }
    }
    if coverage.as_ref().is_some_and(|coverage| coverage.segment_count() == 0) {
        context.console.warn("the repository has no WAL, so a backup restores only to its own end; set archive_command");
    }
    if found.is_empty() {
        report.text.insert_str(0, "The repository is in order.\n");
    }
    context.console.list_problems(found, "", &mut report);
    report.extend(json!({"newest": newest.map(|held| held.id()), "age_seconds": age}));
    Ok(report)
}

/// The WAL that a member has missed while it was away.
pub fn holes(
    repository: &Repository,
    coverage: Option<&Coverage>,
    context: &Context,
) -> Result<Vec<String>> {
    let Some(thin) = coverage.map(|coverage| &coverage.thin).filter(|thin| !thin.is_empty()) else {
        return Ok(Vec::new());
    };
    context.stop.sleep(PUSH_PATIENCE)?;
    let (files, mut lacking) = (repository.archive().list()?, BTreeMap::<_, u64>::new());
    for copies in thin.iter().filter_map(|name| files.get(name)) {
        for member in repository.archive().members_without(copies) {
            *lacking.entry(member).or_default() += 1;
        }
    }
    let describe = |(member, count)| {
        format!(
            "{member:?} lacks {} that another member has; run `pbackup check --mend`",
            units::count(count, "WAL file")
        )
    };
    Ok(lacking.into_iter().map(describe).collect())
}

/// Absent members, broken chains and gaps in the WAL.
pub fn problems(
    repository: &Repository,
    inventory: &Inventory,
    coverage: Option<&Coverage>,
) -> Vec<String> {
    let mut problems: Vec<_> = repository.absences().map(|absence| absence.to_string()).collect();
    if problems.is_empty() {
        let doubts = inventory
            .unfinished
            .iter()
            .filter_map(|other| Some((&other.id, other.doubt.as_ref()?)));
        problems.extend(doubts.map(|(id, why)| format!("the state of {id} is unknown: {why}")));
    }
    for held in &inventory.backups {
        problems.extend(
            held.problem.iter().map(|why| format!("{} cannot be restored: {why}", held.id())),
        );
    }
    problems.extend(coverage.into_iter().flat_map(|coverage| wal_problems(inventory, coverage)));
    problems
}

/// Each backup is followed along the newest history that it is part of.
fn wal_problems(inventory: &Inventory, coverage: &Coverage) -> Vec<String> {
    let (mut problems, mut gaps) = (Vec::new(), Vec::new());
    let mut restorable = inventory.restorable().map(|index| &inventory.backups[index]).peekable();
    if let Some(newest) = restorable.peek().and(coverage.histories().next())
        && !restorable.any(|held| coverage.reach(held, newest.timeline()).is_some())
    {
        problems.push(format!(
            "no backup can be recovered along the newest timeline, {}; take one",
            newest.timeline()
        ));
    }
    for (rank, held) in inventory.restorable().map(|index| &inventory.backups[index]).enumerate() {
        let found =
            coverage.histories().find_map(|history| coverage.reach(held, history.timeline()));
        let (Some(reach), Some(facts), id) = (found, held.cluster(), held.id()) else { continue };
        let missing = coverage.name(reach.missing);
        if !reach.is_consistent {
            problems.push(format!(
                "{id} cannot be restored: it holds no WAL, and the archive lacks {missing}"
            ));
        } else if reach.is_gap && !gaps.contains(&reach.missing) {
            gaps.push(reach.missing);
            problems.push(format!(
                "the archive has a gap at {missing}, so {id} cannot be recovered beyond it; push the file if you have it, or take a new backup and expire the older ones"
            ));
        }
        // A primary archives the last segment of a backup as soon as that has ended.
        let last = coverage.size.segment_of(Lsn(facts.end_lsn.0.saturating_sub(1)));
        let is_due = rank == 0
            && held.record.origin.kind == SourceKind::Primary
            && Timestamp::now().duration_since(held.finished()).as_secs()
                > ARCHIVER_LAG_SECONDS_MAX;
        let is_behind =
            coverage.last_of(facts.timeline).is_none_or(|(segment, _)| segment.number < last);
        if is_due && is_behind && coverage.segment_count() > 0 {
            problems.push(format!(
                "the archive ends before {id} does, so archiving has stopped; see pg_stat_archiver"
            ));
        }
    }
    problems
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
    let name: FileName = session.row("SELECT pg_walfile_name(pg_switch_wal() - 1)")?.parse(0)?;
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
