//! `pbackup verify`: from backups into nothing, through the reader that `combine` uses.

mod archive;
mod reading;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use blockio::in_parallel;
use store::internal::{not_requiring_wal, unchecked_wal_bytes};
use store::{Access, Area, Backup, BackupId, Chain, Entry, Item, Record, Restorable, SAVED_CONFIG};

use self::reading::BackupReading;
use super::{Needs, perform};
use crate::damage::{self, Losses};
use crate::options::RepositoryOptions;
use crate::repository::Inputs;
use crate::task::ProgressCounter;
use crate::{Context, Error, Message, Result, Task, WarningCode, units};

/// What [`verify`] reads.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// Paths, or ids in `repository`. Without any, all of its backups and its WAL.
    pub backups: Vec<PathBuf>,
    /// Where the ids are looked up.
    pub repository: RepositoryOptions,
    /// More places to look for destinations and parents that have moved.
    pub search: Vec<PathBuf>,
    /// Leaves the WAL records of a backup by pg_basebackup unchecked.
    pub no_parse_wal: bool,
    /// Checks the WAL records that a backup needs here, in place of its own.
    pub wal_directory: Option<PathBuf>,
}

/// What [`verify`] has found. An answer is `None` where trouble or a missing key leaves it open.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Verified {
    /// Without any, all is intact.
    pub problems: Vec<Message>,
    /// Those of them that are no damage: what could not be read, and may be whole.
    pub troubles: Vec<Message>,
    /// What the problems come to, and what to do.
    pub failure: Option<Message>,
    /// Whether all can be restored in spite of them.
    pub restorable: Option<bool>,
    /// With their ancestors.
    pub backups: Vec<VerifiedBackup>,
    /// How many archived files were read, and their bytes.
    pub wal: Option<(u64, u64)>,
    /// How much was read in all.
    pub bytes: u64,
}

/// One backup that [`verify`] has read.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct VerifiedBackup {
    /// Where it is.
    pub path: PathBuf,
    /// One by pg_basebackup has none.
    pub id: Option<BackupId>,
    /// Whether every part is as it was written.
    pub intact: Option<bool>,
    /// Whether every file has a whole copy.
    pub restorable: Option<bool>,
    /// Those that have not.
    pub affected_files: Vec<PathBuf>,
    /// Whether a part of it lies on a member that is absent.
    pub has_absent_part: bool,
    /// Whether its key was missing, so that only its stored bytes were checked and counted.
    pub lacks_key: bool,
    /// How many files it has.
    pub files: u64,
    /// Their size.
    pub bytes: u64,
    /// Of that, what has no checksum.
    pub unverified_bytes: u64,
}

#[derive(Default)]
struct Findings {
    backups: Vec<VerifiedBackup>,
    wal: Option<(u64, u64)>,
    /// Those that have been read, since chains can share ancestors.
    seen: HashMap<PathBuf, BackupReading>,
    /// Those of them that fit onto their ancestors, which have all that they need.
    fitting: HashSet<PathBuf>,
    problems: Vec<Message>,
    /// What could not be read, and may be whole.
    troubles: BTreeSet<Message>,
    /// Whether that leaves open if all can be restored.
    is_in_doubt: bool,
    is_restorable: bool,
    /// Whether WAL that a backup lacks is looked for.
    has_archive: bool,
    /// Whether a member of the repository is absent, so that a missing destination is not lost.
    has_absence: bool,
    /// Whether a backup has damage that `repair` has nothing to rebuild from.
    lacks_redundancy: bool,
    bytes: u64,
}

/// Reads every byte of backups and their ancestors, and checks it.
pub fn verify(options: &VerifyOptions, context: &Context) -> Result<Verified> {
    perform(context, Needs::default(), |task| {
        let result = run(options, task);
        if !options.backups.iter().any(|name| crate::repository::is_path(name)) {
            crate::last_run::note(
                "verify",
                &options.repository,
                &result,
                |it| it.problems.is_empty(),
                task,
            );
        }
        result
    })
}

fn run(verify: &VerifyOptions, task: &Task) -> Result<Verified> {
    if verify.backups.is_empty() && verify.repository.members.is_empty() {
        fail!(Usage, "name a backup, or a repository");
    }
    if verify.backups.is_empty() && verify.wal_directory.is_some() {
        fail!(Usage, "--wal-directory needs the name of a backup");
    }
    let inputs = Inputs::find(&verify.backups, &verify.repository, &verify.search, task)?;
    inputs.locked.iter().for_each(|it| crate::object_lock::warn_of_hidden(&it.repository, task));
    let opener = inputs.opener(Access::Check, task);
    let has_own_wal = !verify.no_parse_wal && verify.wal_directory.is_none();
    let opener = if has_own_wal { opener } else { not_requiring_wal(opener) };
    let has_archive = verify.backups.is_empty();
    let has_absence = inputs.locked.as_ref().is_some_and(|it| it.repository.require_all().is_err());
    let mut findings =
        Findings { is_restorable: true, has_archive, has_absence, ..Findings::default() };
    task.track(|progress| {
        let (hints, mut last) =
            (if inputs.locked.is_some() { &[][..] } else { &inputs.paths }, None::<Chain>);
        for path in &inputs.paths {
            let chain = opener.open(path).and_then(|newest| match last.take() {
                Some(chain) => chain.moved_to(newest, hints),
                None => Chain::ending_in(newest, hints),
            });
            task.stop.check()?;
            match chain {
                Ok(chain) => findings.check_chain(last.insert(chain), verify, progress, task)?,
                Err(store::Error::NoKey(encrypted)) if encrypted == *path => {
                    match opener.open_as_parent(path) {
                        Ok(backup) => findings.check_without_key(&backup, task)?,
                        Err(error) => findings.fail(&error),
                    }
                }
                Err(error) => {
                    if let Some(remains) = damage::remains(&error, &opener) {
                        let reading = BackupReading::of(&remains, progress, task)?;
                        findings.add(&remains, &reading, task);
                    }
                    findings.fail(&error);
                }
            }
        }
        if let Some(locked) = inputs.locked.as_ref().filter(|_| verify.backups.is_empty()) {
            archive::check(locked, &mut findings, task)?;
        }
        Ok::<_, Error>(())
    })?;
    Ok(findings.conclude())
}

impl Findings {
    /// For a backup that could not be opened.
    fn fail(&mut self, error: &store::Error) {
        let text = Message::of(error);
        if error.is_trouble() {
            self.is_in_doubt = true;
            self.troubles.insert(text);
            return;
        }
        self.is_restorable = false;
        if !self.problems.contains(&text) {
            self.problems.push(text);
        }
    }

    fn check_chain(
        &mut self,
        chain: &Chain,
        verify: &VerifyOptions,
        progress: &ProgressCounter,
        task: &Task,
    ) -> Result<()> {
        let (mut losses, mut has_trouble) = (HashMap::new(), false);
        let directory = verify.wal_directory.as_deref();
        for backup in chain.backups() {
            let real = task.disk.canonicalize(backup.path())?;
            if !self.seen.contains_key(&real) {
                let mut reading = BackupReading::of(backup, progress, task)?;
                // A directory need not have the WAL of ancestors, which no restore replays.
                let is_named = backup.path() == chain.newest().path()
                    || verify.backups.iter().any(|it| it == backup.path());
                if !verify.no_parse_wal && (directory.is_none() || is_named) {
                    reading.parse_wal(backup, directory, task)?;
                }
                self.add(backup, &reading, task);
                self.seen.insert(real.clone(), reading);
            }
            has_trouble |= !self.seen[&real].troubles.is_empty();
            losses.insert(backup.path(), self.seen[&real].losses.clone());
        }
        // WAL in a directory is no item of the backup.
        let is_wal = |(_, path): &(Area, PathBuf)| directory.is_some_and(|it| path.starts_with(it));
        self.is_restorable &= !losses[chain.newest().path()].keys().any(is_wal);
        if has_trouble {
            self.is_restorable &=
                losses[chain.newest().path()].keys().all(|key| key.0 != Area::Data);
            return Ok(());
        }
        if !self.fits_link_by_link(chain, &losses, task)? {
            self.check_fit(chain, &losses, task)?;
        }
        for location in chain.newest().created_tablespaces().unwrap_or_default() {
            task.alarm(WarningCode::TablespaceCreated, message!(
                "recovery of {:?} creates a tablespace in {location:?}\nhint: Restore it only on a host where that directory is free.",
                chain.newest().path()
            ));
        }
        if !self.has_archive && !verify.no_parse_wal && directory.is_none() {
            warn_of_missing_wal(chain.newest(), task);
        }
        Ok(())
    }

    /// Whether each backup is whole, and fits onto its parent. That is checked once for each, while
    /// following every file down its chain would make a backup cost as much as all before it.
    fn fits_link_by_link(
        &mut self,
        chain: &Chain,
        losses: &HashMap<&Path, Losses>,
        task: &Task,
    ) -> Result<bool> {
        for (index, backup) in chain.backups().iter().enumerate() {
            if self.fitting.contains(backup.path()) {
                continue;
            }
            if !losses[backup.path()].is_empty() {
                return Ok(false);
            }
            let fits = in_parallel(&restored_items(backup), task.jobs(), |item| {
                task.stop.check().map(|()| chain.check_link(index, item).is_ok())
            })?;
            if fits.contains(&false) {
                return Ok(false);
            }
            self.fitting.insert(backup.path().to_owned());
        }
        Ok(true)
    }

    /// Whether the backups fit together, and have all that the newest needs.
    fn check_fit(
        &mut self,
        chain: &Chain,
        losses: &HashMap<&Path, Losses>,
        task: &Task,
    ) -> Result<()> {
        let loss = |file: Restorable<'_>| {
            let known = |(backup, part): (&Backup, &Entry)| {
                losses[backup.path()].get(&(part.area, part.path.clone())).cloned()
            };
            match file.parts().find_map(known) {
                None if file.sources().nth(1).is_some() => file.open().map(|_| None),
                loss => Ok(loss),
            }
        };
        let results = in_parallel(&restored_items(chain.newest()), task.jobs(), |item| {
            task.stop.check().map(|()| chain.restorable(item).and_then(loss))
        })?;
        let known: HashSet<_> = self.problems.iter().cloned().collect();
        for result in results.into_iter().filter_map(Result::transpose) {
            match result {
                Err(trouble) if trouble.is_trouble() => self.fail(&trouble),
                problem => {
                    let problem = problem.unwrap_or_else(Message::of);
                    self.is_restorable = false;
                    self.problems.extend((!known.contains(&problem)).then_some(problem));
                }
            }
        }
        Ok(())
    }

    /// Returns those that are damage, and whether there are others.
    fn sort_defects(&mut self, backup: &Backup) -> (Vec<Message>, bool) {
        let (mut defects, troubles) = (backup.defects(), backup.troubles());
        defects.retain(|defect| !troubles.contains(defect));
        self.troubles.extend(troubles.iter().map(|trouble| Message::of(&trouble.0)));
        (defects.into_iter().map(|defect| Message::of(defect.0)).collect(), !troubles.is_empty())
    }

    fn check_without_key(&mut self, backup: &Backup, task: &Task) -> Result<()> {
        let is_healable = backup.audit_stored(task.jobs())?;
        let (path, (defects, has_trouble)) = (backup.path(), self.sort_defects(backup));
        let bytes = backup.record().map_or(0, Record::stored_bytes);
        if backup.is_incremental() && !self.has_archive {
            task.warn(WarningCode::NotVerified, message!(
                "without --identity, the ancestors of {path:?} are checked only if they are named"
            ));
        }
        self.backups.push(VerifiedBackup {
            path: path.into(),
            id: backup.record().map(|record| record.id.clone()),
            intact: known(defects.is_empty(), has_trouble),
            lacks_key: true,
            bytes,
            ..VerifiedBackup::default()
        });
        self.bytes += bytes;
        self.is_restorable &= defects.is_empty() || is_healable;
        self.lacks_redundancy |= !defects.is_empty() && !is_healable;
        self.problems.extend(defects);
        Ok(())
    }

    fn add(&mut self, backup: &Backup, reading: &BackupReading, task: &Task) {
        let BackupReading { losses, troubles, is_wal_parsed } = reading;
        let ((defects, has_trouble), path) = (self.sort_defects(backup), backup.path());
        let (is_intact, is_in_doubt) =
            (losses.is_empty() && defects.is_empty(), !troubles.is_empty());
        let files = backup.items().iter().filter_map(|item| item.entry.file());
        let (count, bytes) =
            files.fold((0, 0), |(count, bytes), file| (count + 1, bytes + file.size));
        let lost_data = losses.keys().filter(|(area, _)| *area == Area::Data);
        let affected: Vec<_> = lost_data.map(|(_, path)| path.clone()).collect();
        let found = backup.directories().len();
        self.lacks_redundancy |= !is_intact && !backup.record().is_some_and(Record::can_be_rebuilt);
        let is_away =
            self.has_absence && backup.record().is_some_and(|it| it.destinations.len() > found);
        let beside_wal = backup.unverified_bytes().saturating_sub(unchecked_wal_bytes(backup));
        if beside_wal > 0 {
            task.warn(
                WarningCode::NotVerified,
                message!(
                    "{} of {path:?} could be read but not verified\ndetail: They have no checksum.",
                    units::bytes(beside_wal)
                ),
            );
        }
        for alarm in &backup.origin().alarms {
            task.alarm(WarningCode::TakenWithWarning, message!("when {path:?} was taken: {alarm}"));
        }
        self.backups.push(VerifiedBackup {
            path: path.into(),
            id: backup.record().map(|record| record.id.clone()),
            intact: known(is_intact, has_trouble || is_in_doubt),
            restorable: known(affected.is_empty(), is_in_doubt),
            affected_files: affected,
            has_absent_part: is_away,
            lacks_key: false,
            files: count,
            bytes,
            unverified_bytes: if *is_wal_parsed { beside_wal } else { backup.unverified_bytes() },
        });
        self.bytes += bytes;
        // The causes come last, since a thousand files may scroll by.
        self.problems.extend(losses.values().cloned().chain(defects));
        self.troubles.extend(troubles.iter().cloned());
        self.is_in_doubt |= is_in_doubt;
    }

    fn conclude(mut self) -> Verified {
        self.problems.retain(|problem| !self.troubles.contains(problem));
        let is_damaged = !self.problems.is_empty();
        self.problems.extend(self.troubles.iter().cloned());
        let found = units::count(self.problems.len() as u64, "problem");
        let is_open = self.is_restorable && self.is_in_doubt;
        let are_intact = self.backups.iter().all(|backup| backup.intact == Some(true));
        let failure = match &self.problems[..] {
            [] => None,
            [only] if self.backups.is_empty() => Some(only.clone()),
            _ if self.has_absence => Some(message!(
                "found {found}, and a member is absent\nhint: Verify again once it is back, or accept its loss with --without."
            )),
            _ if is_open && self.troubles.is_empty() => Some(message!(
                "found {found}\ndetail: Not all could be checked.\nhint: Fix what is named above, and verify again."
            )),
            _ if !is_damaged || is_open => Some(message!(
                "found {found}\ndetail: There was trouble with reading.\nhint: Verify again once that is over."
            )),
            _ if self.is_restorable && self.has_archive && are_intact => Some(message!(
                "found {found}, but the backup can still be restored\ndetail: Each archived file has a whole copy.\nhint: Run `pbackup check --mend`."
            )),
            _ if self.is_restorable && !self.lacks_redundancy => Some(message!(
                "found {found}, but the backup can still be restored\nhint: To make it whole again, run `pbackup repair` with the same backup or repository."
            )),
            _ if self.is_restorable => Some(message!(
                "found {found}, but the backup can still be restored\nhint: Make a whole backup of it with `pbackup combine`, or take a new one."
            )),
            _ => Some(message!(
                "found {found}, and the backup cannot be restored whole\nhint: Try `pbackup repair`, or take a new full backup."
            )),
        };
        // Whether what was not decrypted restores is unknown.
        let is_in_doubt = self.is_in_doubt || self.backups.iter().any(|backup| backup.lacks_key);
        let (restorable, troubles) =
            (known(self.is_restorable, is_in_doubt), Vec::from_iter(self.troubles));
        let Self { problems, backups, wal, bytes, .. } = self;
        Verified { problems, troubles, failure, restorable, backups, wal, bytes }
    }
}

/// In the order in which they are quickest to read.
fn restored_items(backup: &Backup) -> Vec<&Item> {
    let is_restored =
        |item: &&Item| item.entry.area == Area::Data || item.entry.path.starts_with(SAVED_CONFIG);
    let mut items: Vec<_> = backup.items().iter().filter(is_restored).collect();
    items.sort_by_key(|item| item.first_frame());
    items
}

/// What was found wrong is so in any case. What was not may lie in a part that was not read.
fn known(is_good: bool, is_in_doubt: bool) -> Option<bool> {
    (!is_good || !is_in_doubt).then_some(is_good)
}

fn warn_of_missing_wal(backup: &Backup, task: &Task) {
    let Some(facts) = backup.origin().cluster.as_ref().filter(|facts| !facts.wal_included) else {
        return;
    };
    let text = message!(
        "{:?} holds no WAL\ndetail: A restore needs {} to {} from an archive, which was not checked.",
        backup.path(),
        facts.start_lsn,
        facts.end_lsn
    );
    // Only our record tells WAL that was left out from WAL that was lost.
    if backup.record().is_some() {
        task.warn(WarningCode::NoWal, text)
    } else {
        task.alarm(WarningCode::NoWal, text)
    }
}
