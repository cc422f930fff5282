//! What `--repo` means for a `take`: where the backup goes, and what it builds on.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use engine::internal::{BackupIndex, HistoryFile, Planner, Survey, WarningCode};
use jiff::Timestamp;
use store::internal::{adopt, require_fit};
use store::repository::{Purpose, Selector, Source};
use store::{Ancestry, BackupId, Format, Record};

use super::ancestors::Ancestors;
use super::archiving::Committed;
use crate::args::{Take, Usage};
use crate::context::Context;
use crate::repo::{self, Locked};
use crate::source::Parent;
use crate::ui::units;

/// A nightly job never starts on the same second, which must not make a week eight days.
const PUNCTUALITY: f64 = 0.98;

/// A backup's place in its repository, which stays locked for as long as this lives.
pub struct Placement {
    locked: Locked,
    /// Later than that of every backup there.
    pub order: Timestamp,
    /// Whether the repository counts on the source to archive.
    expects_archiving: bool,
    source: Source,
    is_encrypted: bool,
}

/// `-o` wins over PBACKUP_REPO.
pub fn is_for_repository(take: &Take) -> Result<bool, Usage> {
    let (has_repo, has_outputs) = (!take.repo.repo.is_empty(), !take.writing.outputs.is_empty());
    let problem = match (has_repo, has_outputs) {
        (false, false) => "name a directory to write with -o, or a repository with --repo",
        (true, true) if take.repo.is_on_command_line() => {
            "give either -o or --repo; in a repository, pbackup names the backup"
        }
        (_, true) if take.full_every.is_some() => "--full-every needs --repo",
        (_, true) => return Ok(false),
        _ if take.writing.format.is_some_and(|format| format != Format::Striped) => {
            "a repository holds only the striped format; leave out -F"
        }
        _ => return Ok(true),
    };
    Err(Usage(problem.into()))
}

/// The same command with paths for its outputs and its parent, and the lock that it needs.
pub fn in_repository(
    take: &Take,
    id: &BackupId,
    source: &Source,
    history: Option<&HistoryFile>,
    root: Option<&Path>,
    context: &Context,
) -> Result<(Take, Placement)> {
    let locked = Locked::open(&take.repo, Purpose::Take, context)?;
    let (repository, mut placed) = (&locked.repository, take.clone());
    let folders = repository.backup_folders();
    if let Some(inside) =
        folders.iter().find(|folder| root.is_some_and(|root| folder.starts_with(root)))
    {
        bail!(
            "the repository {:?} lies inside the source; keep it on another disk",
            inside.parent().unwrap_or(inside)
        );
    }
    let is_encrypted = !take.writing.encryption.recipients.is_empty();
    require_fit(repository, source, is_encrypted)?;
    repo::alarm_absences(repository, context);
    placed.writing.outputs = folders.iter().map(|folder| folder.join(id.as_str())).collect();
    if (folders.len() + 1..=repository.members().len()).contains(&take.writing.copies) {
        placed.writing.copies = folders.len();
        context.console.alarm(
            WarningCode::FewerCopies,
            format!("this backup has only {} of the copies asked for", folders.len()),
        );
    }
    placed.search.directories.splice(0..0, folders);
    // An archive that cannot be listed is a reason to have a backup.
    let mut survey = locked.survey(context).map_err(|error| format!("{error:#}"));
    if let Some(name) = take.incremental.as_deref() {
        let selector = repo::selector(name);
        placed.may_be_full = selector.is_automatic();
        let named =
            (!selector.is_automatic()).then(|| locked.inventory.select(selector)).transpose()?;
        let chosen = survey.as_mut().map_err(|why| why.clone()).and_then(|survey| {
            let backup = named.map_or_else(
                || newest(survey, selector, history, context),
                |it| Ok(BackupIndex(it)),
            )?;
            parent(backup, &survey.planner(), &locked, &placed, source, context)
        });
        let say =
            |why: &String| context.console.notice(format!("taking a full backup, because {why}"));
        placed.incremental = chosen.inspect_err(say).ok();
    }
    let (planner, now) = (survey.as_ref().ok().map(Survey::planner), Timestamp::now());
    let order = planner.as_ref().map_or(now, |planner| planner.next_order(now));
    let expects_archiving = survey.as_ref().is_ok_and(|survey| survey.segment_count() > 0)
        && planner
            .zip(history)
            .is_some_and(|(it, history)| !it.is_fed_otherwise(history.timeline()));
    drop(survey);
    Ok((
        placed,
        Placement { locked, order, expects_archiving, source: source.clone(), is_encrypted },
    ))
}

/// Of those on the way of the server with this `history`.
fn newest(
    survey: &mut Survey<'_>,
    selector: Selector<'_>,
    history: Option<&HistoryFile>,
    context: &Context,
) -> Result<BackupIndex, String> {
    let found =
        survey.settle(|it| Ok(it.parent_for(selector, history)), |_, it| Vec::from_iter(*it));
    let (found, planner) = (found.map_err(|error| error.to_string())?, survey.planner());
    if let Some(&last) = planner.backups().last().filter(|last| Some(**last) != found)
        && let Some(why) = planner.problem(last)
    {
        context.console.notice(format!("{} is no usable parent: {why}", planner[last].id));
    }
    found.ok_or("the repository has no backup to build on".into())
}

/// The path of `backup`, or why the new one is better full.
fn parent(
    backup: BackupIndex,
    planner: &Planner<'_>,
    locked: &Locked,
    take: &Take,
    source: &Source,
    context: &Context,
) -> Result<PathBuf, String> {
    let (held, full) =
        (locked.held(backup), locked.held(planner.chain(backup).last().unwrap_or(backup)));
    // A clock that was wrong then must not put the next full backup off.
    let age = Timestamp::now().duration_since(full.started()).as_secs_f64().abs();
    if take.full_every.is_some_and(|every| age >= every.as_secs_f64() * PUNCTUALITY) {
        return Err(format!("the last one is {} old", units::duration(age)));
    }
    if take.may_be_full {
        let parent = Parent::open(held.path(), source, take, context)
            .map_err(|error| format!("{} is no usable parent: {error:#}", held.id()))?;
        let Ancestry { directories, problems } =
            parent.ancestry().map_err(|trouble| trouble.to_string())?;
        if !problems.is_empty() {
            return Err(format!("an ancestor of {} is damaged", held.id()));
        }
        if !planner.has_room_for_child(backup) {
            return Err("the chain is as long as it may be".into());
        }
        if let Some(why) = Ancestors::read(&directories, context).objection(&take.writing) {
            return Err(why.into());
        }
    }
    Ok(held.path().to_owned())
}

impl Placement {
    /// Runs `commit`. Only with it does the repository become this source's, or an encrypted one.
    pub fn commit<T>(&self, archives: bool, commit: impl FnOnce() -> Result<T>) -> Result<T> {
        // The mark would stop an archive_command that has no key. So then it waits for `conclude`.
        let leaves_mark = self.is_encrypted && (self.expects_archiving || archives);
        adopt(
            &self.locked.repository,
            &self.source,
            (!leaves_mark).then_some(self.is_encrypted),
            commit,
        )
    }

    /// For the backup that was just committed.
    pub fn conclude(&self, record: &Record, context: &Context) {
        let Self { locked: Locked { repository, .. }, expects_archiving, .. } = self;
        Committed { repository, record, expects_archiving: *expects_archiving, context }.examine();
    }
}
