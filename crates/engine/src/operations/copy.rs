//! `pbackup copy`: bringing another repository up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use blockio::in_parallel;
use blockio::internal::limits;
use jiff::Timestamp;
use postgres::internal::timeline_of;
use postgres::wal::FileName;
use store::internal::{Commit, SMALL_SEGMENT_BYTES_MAX, WhyUnusable, unusable_wal};
use store::repository::{Copier, ListedBackup, Purpose, RepositoryError, Selector, StoredWal};
use store::{BackupId, Error};

use super::{Needs, perform};
use crate::admission::{pass_on_given_up, pass_on_holes};
use crate::history::BackupIndex;
use crate::margins::needs_repair;
use crate::options::RepositoryOptions;
use crate::repository::{self, Locked};
use crate::survey::{ArchivedFiles, Survey};
use crate::{Context, Message, Result, Task, WarningCode, object_lock, units};

/// Most of the time is spent waiting for the other end.
const FILES_PER_JOB: usize = 4;

const ARCHIVER_PATIENCE: Duration = Duration::from_secs(5);

pub struct CopyOptions {
    /// Ids or `latest`, with their ancestors. Without any, all.
    pub backups: Vec<String>,
    pub repository: RepositoryOptions,
    pub to: Vec<PathBuf>,
    pub dry_run: bool,
}

/// What has reached the other repository.
#[derive(Default)]
pub struct Transferred {
    pub backups: Vec<BackupId>,
    pub wal_files: u64,
    pub bytes: u64,
    pub problems: Vec<Message>,
    /// Backups and files that an encrypted target does not take.
    unencrypted: u64,
}

pub fn copy(options: &CopyOptions, context: &Context) -> Result<Transferred> {
    perform(context, Needs { spares_cache: true, ..Needs::default() }, |task| run(options, task))
}

fn run(copy: &CopyOptions, task: &Task) -> Result<Transferred> {
    let from = Locked::open(&copy.repository, Purpose::Read, task)?;
    let purpose = if copy.dry_run { Purpose::Read } else { Purpose::Take };
    let to = Locked::open(&RepositoryOptions::new(&copy.to), purpose, task)?;
    if from.repository.id() == to.repository.id() {
        fail!(
            Usage,
            "--repo and --to are the same repository\nhint: Make another with `pbackup init`."
        );
    }
    [&from, &to].iter().for_each(|locked| repository::alarm_absences(&locked.repository, task));
    let (source, target) = (settled_survey(&from, copy, task)?, to.survey(task)?);
    let wanted = wanted_backups(copy, &source)?;
    let (backups, mut copied) = plan(copy, &wanted, &source, &from, &to)?;
    let (mut wal, mut present) =
        (wanted_wal(copy, &wanted, &from, &source)?, target.files().clone());
    copied.sort_out_odd_files(&mut wal, &mut present, &from, &to)?;
    let unreadable = source.unreadable_histories().chain(target.unreadable_histories());
    copied.problems.extend(unreadable.map(Message::of));
    for timeline in source.facts.timelines_unfit_for(&target.facts) {
        wal.retain(|name, _| timeline_of(name) != timeline);
        copied.problems.push(message!(
            "the WAL of timeline {timeline} was not copied\ndetail: The target has that timeline, or one before it, with other content.\nhint: Find out whether another server archives there."
        ));
    }
    // Of two `.partial` files of one name, the one with more commits counts. It goes beside the other.
    let end = |side: &Locked, copy: &StoredWal| {
        Some(Commit::last_archived(&side.repository, copy).ok()?.map(|it| it.lsn))
    };
    wal.retain(|name, copies| {
        let theirs = present.get(name).filter(|_| name.has_pages() && !name.is_segment());
        let Some(theirs) =
            theirs.filter(|it| it[0].facts.fingerprint != copies[0].facts.fingerprint)
        else {
            return true;
        };
        let is_longer = end(&from, &copies[0])
            .zip(end(&to, &theirs[0]))
            .is_some_and(|(ours, theirs)| ours > theirs);
        is_longer && present.remove(name).is_some()
    });
    if !to.repository.is_upgraded() && wal.values().flatten().any(|copy| copy.is_filtered) {
        return Err(crate::repository::needs_upgrade("filtered WAL", &to.repository));
    }
    if copy.dry_run {
        copied.backups = backups.iter().map(|listed| listed.id().clone()).collect();
        copied.bytes = backups.iter().map(|listed| listed.record.stored_bytes()).sum();
        copied.wal_files = wal.keys().filter(|name| !present.contains_key(name)).count() as u64;
        return Ok(copied);
    }
    from.repository.source()?.map_or(Ok(()), |source| to.repository.bind(&source))?;
    pass_on_holes(&source, &target)?;
    task.track(|progress| {
        progress.expect(backups.iter().map(|listed| listed.record.stored_bytes()).sum());
        let (jobs, advance) = (task.jobs() * FILES_PER_JOB, &|bytes| progress.advance(bytes));
        let copier =
            Copier { from: &from.repository, to: &to.repository, stop: &task.stop, jobs, advance };
        let ours = to.inventory.backups.iter().filter(|listed| from.has(listed.id()));
        for listed in ours.filter(|_| to.repository.require_all().is_ok()) {
            let loss = || copier.require_volumes(listed).err().map(|error| error.to_string());
            copied.problems.extend(listed.doubt.clone().or_else(loss).map(Message::of));
        }
        copied.wal(&copier, &wal, &present, task)?;
        backups.iter().try_for_each(|listed| copied.backup(&copier, listed, &from, &backups, task))
    })?;
    if !copied.backups.is_empty() {
        let folders = to.repository.backup_folders();
        let own =
            copied.backups.iter().flat_map(|id| folders.iter().map(|it| it.join(id.as_str())));
        object_lock::prolong(
            &Vec::from_iter(own),
            &ancestors_in_target(&copied.backups, &from, &to),
            Some(&to.repository),
            task,
        );
    }
    // They let the target's `expire` delete, so only once it has all else.
    if copied.problems.is_empty() && copied.unencrypted == 0 {
        pass_on_given_up(&source, &target)?;
    }
    if from.repository.is_encrypted()? && copied.problems.is_empty() {
        to.repository.admit_encryption(true)?;
    }
    if copied.unencrypted > 0 {
        task.warn(WarningCode::Unencrypted, message!("{} of the backups and WAL files stay out of the target\ndetail: They are not encrypted, and the target is encrypted.", copied.unencrypted));
    }
    Ok(copied)
}

/// The directories of the backups that the target had before, and that those `copied` build on.
fn ancestors_in_target(copied: &[BackupId], from: &Locked, to: &Locked) -> Vec<PathBuf> {
    let all = &from.inventory.backups;
    let chains = (0..all.len())
        .filter(|at| copied.contains(all[*at].id()))
        .flat_map(|at| from.inventory.chain(at));
    let needed: BTreeSet<_> = chains.map(|at| all[at].id()).collect();
    let old = to.inventory.backups.iter().filter(|listed| needed.contains(listed.id()));
    old.flat_map(|listed| listed.directories.clone()).collect()
}

/// Right after a take, the archiver gets a moment to deliver the end of that backup. Without that
/// WAL, the target would look as if archiving had stopped.
fn settled_survey<'a>(from: &'a Locked, copy: &CopyOptions, task: &'a Task) -> Result<Survey<'a>> {
    let began = Instant::now();
    loop {
        let survey = from.survey(task)?;
        if copy.dry_run || !survey.planner().awaits_wal(Timestamp::now()) {
            return Ok(survey);
        }
        if began.elapsed() > ARCHIVER_PATIENCE {
            task.notice(message!(
                "the last WAL of the newest backup is not archived yet\nhint: Copy again later."
            ));
            return Ok(survey);
        }
        task.stop.sleep(began.elapsed() + Duration::from_millis(50))?;
    }
}

/// The backups that the target lacks, each after its parent.
fn plan<'a>(
    copy: &CopyOptions,
    wanted: &BTreeSet<BackupIndex>,
    source: &Survey<'_>,
    from: &'a Locked,
    to: &Locked,
) -> Result<(Vec<&'a ListedBackup>, Transferred)> {
    let (inventory, mut copied) = (&from.inventory, Transferred::default());
    let wanted = wanted.iter().map(|backup| from.listed(*backup));
    let mut backups: Vec<_> = wanted.filter(|listed| !to.has(listed.id())).collect();
    // One whose record is out of sight would be taken for debris, and may be the only good copy.
    let doubts: BTreeMap<_, _> = to.inventory.doubts().collect();
    if backups.iter().any(|listed| listed.problem.is_none() && doubts.contains_key(listed.id())) {
        to.repository.require_all()?;
    }
    let (mut left_out, planner) = (BTreeSet::new(), source.planner());
    let own_doubts: BTreeMap<_, _> = planner.doubts().collect();
    let hidden = inventory
        .unfinished
        .iter()
        .filter(|_| copy.backups.is_empty() && from.repository.require_all().is_ok());
    let hidden =
        hidden.filter_map(|it| Some(message!("{} was not copied: {}", it.id, it.doubt.as_ref()?)));
    copied.problems.extend(hidden);
    backups.retain(|listed| {
        let (id, parent) = (listed.id(), listed.parent.map(|parent| inventory.backups[parent].id()));
        let why = match (&listed.problem, doubts.get(id)) {
            (Some(_), _) if parent.is_some_and(|id| left_out.contains(id)) => "its parent was not".into(),
            (Some(why), _) => own_doubts.get(id).map_or(why.clone(), ToString::to_string),
            (None, Some(why)) => format!(
                "its state in the target is unknown: {why}\nhint: Fix that, or remove it with `pbackup expire --repo {} {id}`.",
                units::path(&copy.to[0])
            ),
            _ if parent.is_some_and(|id| left_out.contains(id)) => "its parent was not".into(),
            _ => return true,
        };
        copied.problems.push(message!("{id} was not copied: {why}"));
        left_out.insert(id);
        false
    });
    Ok((backups, copied))
}

/// With their ancestors. Where more than one timeline is live, `latest` is one backup of each.
fn wanted_backups(copy: &CopyOptions, source: &Survey<'_>) -> Result<BTreeSet<BackupIndex>> {
    let planner = source.planner();
    let mut named = if copy.backups.is_empty() { planner.backups().into() } else { Vec::new() };
    for name in &copy.backups {
        named.extend(planner.select_all(Selector::parse(name))?);
    }
    Ok(named.into_iter().flat_map(|backup| planner.chain(backup)).collect())
}

/// With named backups, only from where their chains start.
fn wanted_wal(
    copy: &CopyOptions,
    backups: &BTreeSet<BackupIndex>,
    from: &Locked,
    source: &Survey<'_>,
) -> Result<ArchivedFiles> {
    let mut files = source.files().clone();
    let start = backups.iter().filter_map(|it| Some(from.listed(*it).cluster()?.start_lsn)).min();
    if let Some((start, size)) =
        start.zip(from.repository.wal_segment_size()?).filter(|_| !copy.backups.is_empty())
    {
        files.retain(|name, _| {
            name.segment(size).is_none_or(|segment| segment.number >= size.segment_of(start))
        });
    }
    Ok(files)
}

impl Transferred {
    /// An empty file of the source is not spread, and one of the target is copied again.
    fn sort_out_odd_files(
        &mut self,
        wal: &mut ArchivedFiles,
        present: &mut ArchivedFiles,
        from: &Locked,
        to: &Locked,
    ) -> Result<()> {
        let odd = unusable_wal(from.repository.archive())
            .map_err(|it| self.problems.push(Message::of(it)));
        for file in odd.unwrap_or_default() {
            wal.get_mut(&file.name)
                .into_iter()
                .for_each(|copies| copies.retain(|it| it.path != file.path));
            self.problems.push(Message::of(file));
        }
        wal.retain(|_, copies| !copies.is_empty());
        for file in unusable_wal(to.repository.archive())? {
            let is_same = |copy: &StoredWal| copy.path.file_name() == file.path.file_name();
            let has_original = wal.get(&file.name).is_some_and(|copies| copies.iter().all(is_same));
            match present
                .get_mut(&file.name)
                .filter(|_| file.form == WhyUnusable::Empty && has_original)
            {
                Some(copies) => copies.retain(|copy| copy.path != file.path),
                None => self.problems.push(Message::of(file)),
            }
        }
        present.retain(|_, copies| !copies.is_empty());
        Ok(())
    }

    fn wal(
        &mut self,
        copier: &Copier<'_>,
        wal: &ArchivedFiles,
        present: &ArchivedFiles,
        task: &Task,
    ) -> Result<()> {
        let files: Vec<_> = wal.iter().collect();
        // A file is in memory while it is copied.
        let bytes_max = copier.from.wal_segment_size()?.map_or(1, |size| size.bytes());
        let copy = |(name, copies): &(&FileName, &Vec<StoredWal>)| {
            if bytes_max > SMALL_SEGMENT_BYTES_MAX
                && !present.contains_key(name)
                && let Ok(found) = task.disk.metadata(&copies[0].path)
                && let Err(limit) = limits::require_memory(found.len(), format!("copying {name}"))
            {
                return Ok(Err(Left::Failed(Message::of(limit))));
            }
            sort(copier, copier.wal(copies, present.get(name).map_or(&[], Vec::as_slice)))
        };
        for result in in_parallel(&files, limits::fit(copier.jobs, bytes_max), copy)? {
            match result {
                Ok(None) => {}
                Ok(Some(bytes)) => {
                    (self.wal_files, self.bytes) = (self.wal_files + 1, self.bytes + bytes)
                }
                Err(Left::Unencrypted) => self.unencrypted += 1,
                Err(Left::Failed(problem)) => self.problems.push(problem),
            }
        }
        Ok(())
    }

    fn backup(
        &mut self,
        copier: &Copier<'_>,
        listed: &ListedBackup,
        from: &Locked,
        planned: &[&ListedBackup],
        task: &Task,
    ) -> Result<()> {
        let parent = listed.parent.map(|parent| from.inventory.backups[parent].id());
        let has_failed = |id: &BackupId| {
            planned.iter().any(|other| other.id() == id) && !self.backups.contains(id)
        };
        // The child of an unencrypted backup is counted as that too, and not as damage.
        let result = match parent.is_some_and(has_failed) {
            true if listed.record.is_encrypted() || !copier.to.is_encrypted()? => {
                Err(Left::Failed(message!("its parent was not")))
            }
            _ => sort(copier, copier.healed_backup(listed))?,
        };
        match result {
            Ok(defects) => {
                if !defects.is_empty() && listed.record.spare_destinations() > 0 {
                    let all = defects.iter().map(|defect| Message::of(&defect.0));
                    all.chain([needs_repair(
                        &listed.record,
                        listed.path(),
                        listed.directories.len(),
                        task,
                    )])
                    .for_each(|it| task.alarm(WarningCode::BackupDefect, it));
                }
                let (members, record) = (copier.to.present().count(), &listed.record);
                if record.spare_destinations() > 0 && members < record.destinations.len() {
                    task.notice(message!(
                        "the copy of {} survives fewer lost members, because the target has only {members}",
                        record.id
                    ));
                }
                self.backups.push(listed.id().clone());
                self.bytes += listed.record.stored_bytes();
            }
            Err(Left::Unencrypted) => self.unencrypted += 1,
            Err(Left::Failed(why)) => {
                self.problems.push(message!("{} was not copied: {why}", listed.id()))
            }
        }
        Ok(())
    }
}

/// Why one backup or file was left out.
enum Left {
    /// By damage, or by trouble with the source.
    Failed(Message),
    Unencrypted,
}

/// Trouble with one thing must not keep the rest from getting off the site.
fn sort<T>(copier: &Copier<'_>, result: store::Result<T>) -> store::Result<Result<T, Left>> {
    copier.stop.check()?;
    let is_source = |path: &Path| copier.from.present().any(|member| path.starts_with(member));
    match result {
        Err(Error::Repository(RepositoryError::Unencrypted)) => Ok(Err(Left::Unencrypted)),
        Err(
            error @ (Error::Damaged { .. } | Error::Repository(RepositoryError::Conflict { .. })),
        ) => Ok(Err(Left::Failed(Message::of(error)))),
        Err(Error::Io(cause)) if is_source(cause.path()) => {
            Ok(Err(Left::Failed(Message::of(Error::Io(cause)))))
        }
        result => result.map(Ok),
    }
}
