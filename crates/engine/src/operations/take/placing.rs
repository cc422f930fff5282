//! What `--repo` means for a `take`: where the backup goes, and what it builds on.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use store::internal::{adopt, require_fit, sound_part};
use store::repository::{Purpose, Repository, Selector, Source};
use store::{Ancestry, BackupId, Format, Record};

use super::ancestors::Ancestors;
use super::archiving::Committed;
use crate::history::{BackupIndex, HistoryFile, Planner};
use crate::options::TakeOptions;
use crate::output::Output;
use crate::repository::{self, Locked};
use crate::source::ParentBackup;
use crate::survey::Survey;
use crate::{Result, Task, WarningCode, resuming, units};

/// A nightly job never starts on the same second, which must not make a week eight days.
const PUNCTUALITY: f64 = 0.98;

/// A backup's place in its repository, which stays locked for as long as this lives.
pub struct Placement {
    locked: Locked,
    /// That of the take that it resumes, or a new one.
    pub id: BackupId,
    /// Later than that of every backup there.
    pub order: Timestamp,
    /// Whether the repository counts on the source to archive.
    expects_archiving: bool,
    source: Source,
    is_encrypted: bool,
    has_parity: bool,
}

pub fn is_for_repository(take: &TakeOptions) -> Result<bool> {
    match (!take.repository.members.is_empty(), !take.writing.outputs.is_empty()) {
        (false, false) => {
            fail!(Usage, "name a directory to write with -o, or a repository with --repo")
        }
        (true, true) => {
            fail!(
                Usage,
                "give either -o or --repo\ndetail: In a repository, pbackup chooses the backup's directory."
            )
        }
        (_, true) if take.full_every.is_some() => fail!(Usage, "--full-every needs --repo"),
        (_, true) => Ok(false),
        _ if take.writing.format.is_some_and(|format| format != Format::Striped) => {
            fail!(Usage, "a repository holds only the striped format\nhint: Leave out -F.")
        }
        _ => Ok(true),
    }
}

/// The same command with paths for its outputs and its parent, and the lock that it needs.
pub fn in_repository(
    take: &TakeOptions,
    source: &Source,
    history: Option<&HistoryFile>,
    root: Option<&Path>,
    task: &Task,
) -> Result<(TakeOptions, Placement)> {
    let locked = Locked::open(&take.repository, Purpose::Take, task)?;
    let (repository, mut placed) = (&locked.repository, take.clone());
    let folders = repository.backup_folders();
    if let Some(inside) =
        folders.iter().find(|folder| root.is_some_and(|root| folder.starts_with(root)))
    {
        fail!(
            Refused,
            "the repository {:?} lies inside the source\nhint: Keep it on another disk.",
            inside.parent().unwrap_or(inside)
        );
    }
    let is_encrypted = !take.writing.recipients.is_empty();
    require_fit(repository, source, is_encrypted)?;
    repository::alarm_absences(repository, task);
    if (folders.len() + 1..=repository.members().len()).contains(&take.writing.copies) {
        placed.writing.copies = folders.len();
        task.alarm(
            WarningCode::FewerCopies,
            message!("this backup has only {} of the copies asked for", folders.len()),
        );
    }
    if (folders.len()..repository.members().len()).contains(&take.writing.parity) {
        placed.writing.parity = folders.len() - 1;
        task.alarm(
            WarningCode::FewerCopies,
            message!(
                "this backup survives only {} of the losses that --parity asks for",
                folders.len() - 1
            ),
        );
    }
    placed.search.splice(0..0, folders.clone());
    // An archive that cannot be listed is a reason to have a backup.
    let mut survey = locked.survey(task).map_err(|error| format!("{error}"));
    if let Some(name) = take.parent.as_deref() {
        let selector = repository::selector(name);
        placed.may_be_full = selector.is_automatic();
        let named =
            (!selector.is_automatic()).then(|| locked.inventory.select(selector)).transpose()?;
        let chosen = survey.as_mut().map_err(|why| why.clone()).and_then(|survey| {
            let backup = named.map_or_else(
                || newest(survey, selector, history, task),
                |it| Ok(BackupIndex(it)),
            )?;
            parent(backup, &survey.planner(), &locked, &placed, source, task)
        });
        let say = |why: &String| task.notice(message!("taking a full backup, because {why}"));
        placed.parent = chosen.inspect_err(say).ok();
        placed
            .parent
            .iter()
            .for_each(|it| task.step(format!("building on {it:?}, for -i {}", name.display())));
    }
    let terms =
        || Output::new(&placed.writing, Format::Striped).terms(source, placed.parent.is_some());
    let resumed =
        take.resume.then(|| resuming::choose(&locked.inventory, &terms(), &folders, task));
    let id = resumed.flatten().unwrap_or_else(BackupId::generate);
    placed.writing.outputs = folders.iter().map(|folder| folder.join(id.as_str())).collect();
    let (planner, now) = (survey.as_ref().ok().map(Survey::planner), Timestamp::now());
    let order = planner.as_ref().map_or(now, |planner| planner.next_order(now));
    let expects_archiving = survey.as_ref().is_ok_and(|survey| survey.segment_count() > 0)
        && planner
            .zip(history)
            .is_some_and(|(it, history)| !it.is_fed_otherwise(history.timeline()));
    drop(survey);
    let (source, has_parity) = (source.clone(), placed.writing.parity > 0);
    Ok((
        placed,
        Placement { locked, id, order, expects_archiving, source, is_encrypted, has_parity },
    ))
}

/// Of those on the way of the server with this `history`.
fn newest(
    survey: &mut Survey<'_>,
    selector: Selector<'_>,
    history: Option<&HistoryFile>,
    task: &Task,
) -> Result<BackupIndex, String> {
    let found =
        survey.settle(|it| Ok(it.parent_for(selector, history)), |_, it| Vec::from_iter(*it));
    let (found, planner) = (found.map_err(|error| error.to_string())?, survey.planner());
    if let Some(&last) = planner.backups().last().filter(|last| Some(**last) != found) {
        let id = &planner[last].id;
        match planner.problem(last) {
            Some(why) => task.notice(message!("{id} is no usable parent: {why}")),
            None if selector == Selector::Latest => {
                tracing::info!("{id} is no usable parent: it is not in this server's history")
            }
            None => {}
        }
    }
    found.ok_or("the repository has no backup to build on".into())
}

/// The path of `backup`, or why the new one is better full.
fn parent(
    backup: BackupIndex,
    planner: &Planner<'_>,
    locked: &Locked,
    take: &TakeOptions,
    source: &Source,
    task: &Task,
) -> Result<PathBuf, String> {
    let (listed, full) =
        (locked.listed(backup), locked.listed(planner.chain(backup).last().unwrap_or(backup)));
    // A clock that was wrong then must not put the next full backup off.
    let age = Timestamp::now().duration_since(full.started()).as_secs_f64().abs();
    if take.full_every.is_some_and(|every| age >= every.as_secs_f64() * PUNCTUALITY) {
        return Err(format!(
            "the last one is {} old, which reaches --full-every",
            units::duration(age)
        ));
    }
    if take.may_be_full {
        let parent = ParentBackup::open(listed.path(), source, take, task)
            .map_err(|error| format!("{} is no usable parent: {error}", listed.id()))?;
        let Ancestry { directories, problems } =
            parent.ancestry().map_err(|trouble| trouble.to_string())?;
        if !problems.is_empty() {
            return Err(format!("an ancestor of {} is damaged", listed.id()));
        }
        if !planner.has_room_for_child(backup) {
            return Err("the chain is as long as it may be".into());
        }
        if let Some(why) = Ancestors::read(&directories, task).objection(&take.writing) {
            return Err(why.into());
        }
    }
    Ok(listed.path().to_owned())
}

impl Placement {
    /// Runs `commit`. Only with it does the repository become this source's, or an encrypted one.
    pub fn commit<T>(&self, archives: bool, commit: impl FnOnce() -> Result<T>) -> Result<T> {
        // The mark would stop an archive_command that has no key. So then it waits for `conclude`.
        let leaves_mark = self.is_encrypted && (self.expects_archiving || archives);
        adopt(
            self.sound_part().as_ref().unwrap_or(&self.locked.repository),
            &self.source,
            (!leaves_mark).then_some(self.is_encrypted),
            commit,
        )
    }

    pub fn repository(&self) -> &Repository {
        &self.locked.repository
    }

    /// For the backup that was just committed.
    pub fn conclude(&self, record: &Record, task: &Task) {
        let sound = self.sound_part();
        let repository = sound.as_ref().unwrap_or(&self.locked.repository);
        Committed { repository, record, expects_archiving: self.expects_archiving, task }.examine();
    }

    /// A backup with parity does without a member that has failed, and so must all around it.
    fn sound_part(&self) -> Option<Repository> {
        self.has_parity.then(|| sound_part(&self.locked.repository))
    }
}
