//! `pbackup verify`: from backups into nothing, through the reader that `combine` uses.

mod archive;
mod reading;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use blockio::in_parallel;
use engine::internal::WarningCode;
use serde_json::{Value, json};
use store::internal::{not_requiring_wal, unchecked_wal_bytes};
use store::{Access, Area, Backup, Chain, Entry, Item, Record, Restorable, SAVED_CONFIG};

use self::reading::Reading;
use crate::args::Verify;
use crate::context::Context;
use crate::damage::{self, Losses};
use crate::repo::Inputs;
use crate::ui::{Progress, Report, units};

const NOT_READ: &str = "could not be read in full";

#[derive(Default)]
struct Findings {
    report: Report,
    backups: Vec<Value>,
    /// Those that have been read, since chains can share ancestors.
    seen: HashMap<PathBuf, Reading>,
    problems: Vec<String>,
    /// What could not be read, and may be whole.
    troubles: BTreeSet<String>,
    /// Whether that leaves open if all can be restored.
    is_in_doubt: bool,
    is_restorable: bool,
    /// Whether WAL that a backup lacks is looked for.
    has_archive: bool,
    /// Whether a member of the repository is absent, so that a missing destination is not lost.
    has_absence: bool,
    bytes: u64,
}

pub fn run(verify: &Verify, context: &Context) -> Result<Report> {
    let began = Instant::now();
    let inputs = Inputs::find(&verify.backups, &verify.repo, &verify.search, context)?;
    let opener = inputs.opener(Access::Check, context);
    let has_own_wal = !verify.no_parse_wal && verify.wal_directory.is_none();
    let opener = if has_own_wal { opener } else { not_requiring_wal(opener) };
    let has_archive = verify.backups.is_empty();
    let has_absence = inputs.locked.as_ref().is_some_and(|it| it.repository.require_all().is_err());
    let mut findings =
        Findings { is_restorable: true, has_archive, has_absence, ..Findings::default() };
    context.console.track(|progress| {
        for path in &inputs.paths {
            let chain = opener.open(path).and_then(|newest| {
                Chain::ending_in(newest, if inputs.locked.is_some() { &[] } else { &inputs.paths })
            });
            context.stop.check()?;
            match chain {
                Ok(chain) => findings.check_chain(&chain, verify, progress, context)?,
                Err(store::Error::NoKey(encrypted)) if encrypted == *path => {
                    match opener.open_as_parent(path) {
                        Ok(backup) => {
                            findings.check_without_key(&backup, verify.jobs.count(), context)?
                        }
                        Err(error) => findings.fail(&error),
                    }
                }
                Err(error) => {
                    if let Some(remains) = damage::remains(&error, &opener) {
                        let reading = Reading::of(&remains, verify, progress, context)?;
                        findings.add(&remains, &reading, context);
                    }
                    findings.fail(&error);
                }
            }
        }
        if let Some(locked) = inputs.locked.as_ref().filter(|_| verify.backups.is_empty()) {
            let checked = archive::check(locked, verify.jobs.count(), context)?;
            checked.describe(&mut findings.report);
            findings.bytes += checked.bytes;
            findings.is_restorable &= !checked.has_loss;
            findings.is_in_doubt |= checked.has_doubt;
            findings.problems.extend(checked.problems);
            findings.troubles.extend(checked.troubles);
        }
        anyhow::Ok(())
    })?;
    Ok(findings.conclude(began, context))
}

impl Findings {
    /// For a backup that could not be opened.
    fn fail(&mut self, error: &store::Error) {
        let text = error.to_string();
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
        verify: &Verify,
        progress: &Progress,
        context: &Context,
    ) -> Result<()> {
        let (mut losses, mut has_trouble) = (HashMap::new(), false);
        let directory = verify.wal_directory.as_deref();
        for member in chain.members() {
            let real = context.disk.canonicalize(member.path())?;
            if !self.seen.contains_key(&real) {
                let mut reading = Reading::of(member, verify, progress, context)?;
                // A directory need not have the WAL of ancestors, which no restore replays.
                let is_named = member.path() == chain.newest().path()
                    || verify.backups.iter().any(|it| it == member.path());
                if !verify.no_parse_wal && (directory.is_none() || is_named) {
                    reading.parse_wal(member, directory, context)?;
                }
                self.add(member, &reading, context);
                self.seen.insert(real.clone(), reading);
            }
            has_trouble |= !self.seen[&real].troubles.is_empty();
            losses.insert(member.path(), self.seen[&real].losses.clone());
        }
        // WAL in a directory is no item of the backup.
        let is_wal = |(_, path): &(Area, PathBuf)| directory.is_some_and(|it| path.starts_with(it));
        self.is_restorable &= !losses[chain.newest().path()].keys().any(is_wal);
        if has_trouble {
            self.is_restorable &=
                losses[chain.newest().path()].keys().all(|key| key.0 != Area::Data);
            return Ok(());
        }
        self.check_fit(chain, &losses, verify.jobs.count(), context)?;
        for location in chain.newest().created_tablespaces().unwrap_or_default() {
            context.console.alarm(WarningCode::TablespaceCreated, format!(
                "recovery of {:?} creates a tablespace in {location:?}, so restore it only where that is free",
                chain.newest().path()
            ));
        }
        if !self.has_archive && !verify.no_parse_wal && directory.is_none() {
            warn_of_missing_wal(chain.newest(), context);
        }
        Ok(())
    }

    /// Whether the members fit together, and have all that the newest needs.
    fn check_fit(
        &mut self,
        chain: &Chain,
        losses: &HashMap<&Path, Losses>,
        jobs: usize,
        context: &Context,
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
        let is_restored = |item: &&Item| {
            item.entry.area == Area::Data || item.entry.path.starts_with(SAVED_CONFIG)
        };
        let mut items: Vec<_> = chain.newest().items().iter().filter(is_restored).collect();
        items.sort_by_key(|item| item.first_frame());
        let results = in_parallel(&items, jobs, |item| {
            context.stop.check().map(|()| chain.restorable(item).and_then(loss))
        })?;
        let known: HashSet<_> = self.problems.iter().cloned().collect();
        for result in results.into_iter().filter_map(Result::transpose) {
            match result {
                Err(trouble) if trouble.is_trouble() => self.fail(&trouble),
                problem => {
                    let problem = problem.unwrap_or_else(|error| error.to_string());
                    self.is_restorable = false;
                    self.problems.extend((!known.contains(&problem)).then_some(problem));
                }
            }
        }
        Ok(())
    }

    /// Returns those that are damage, and whether there are others.
    fn sort_defects(&mut self, backup: &Backup) -> (Vec<String>, bool) {
        let (mut defects, troubles) = (backup.defects(), backup.troubles());
        defects.retain(|defect| !troubles.contains(defect));
        self.troubles.extend(troubles.iter().map(|trouble| trouble.0.clone()));
        (defects.into_iter().map(|defect| defect.0).collect(), !troubles.is_empty())
    }

    fn check_without_key(&mut self, backup: &Backup, jobs: usize, context: &Context) -> Result<()> {
        backup.audit_encrypted(jobs)?;
        let (path, (defects, has_trouble)) = (backup.path(), self.sort_defects(backup));
        let bytes = backup.record().map_or(0, Record::stored_bytes);
        let verdict = match (defects.is_empty(), has_trouble) {
            (true, false) => "is as it was written",
            (true, true) => NOT_READ,
            (false, _) => "is damaged",
        };
        self.report.say(format!(
            "{} {verdict} ({}, not decrypted).",
            units::path(path),
            units::bytes(bytes)
        ));
        if backup.is_incremental() && !self.has_archive {
            context.console.warn(WarningCode::NotVerified, format!(
                "without --identity, the ancestors of {path:?} are checked only if they are named"
            ));
        }
        self.backups.push(json!({
            "path": units::absolute(path),
            "id": backup.record().map(|record| &record.id),
            "intact": known(defects.is_empty(), has_trouble),
            "restorable": null,
            "decrypted": false,
        }));
        self.bytes += bytes;
        self.is_restorable &= defects.is_empty();
        self.problems.extend(defects);
        Ok(())
    }

    fn add(&mut self, backup: &Backup, reading: &Reading, context: &Context) {
        let Reading { losses, troubles, is_wal_parsed } = reading;
        let ((defects, has_trouble), path) = (self.sort_defects(backup), backup.path());
        let (is_intact, is_in_doubt) =
            (losses.is_empty() && defects.is_empty(), !troubles.is_empty());
        let files = backup.items().iter().filter_map(|item| item.entry.file());
        let (count, bytes) =
            files.fold((0, 0), |(count, bytes), file| (count + 1, bytes + file.size));
        let lost_data = losses.keys().filter(|(area, _)| *area == Area::Data);
        let affected: Vec<_> = lost_data.map(|(_, path)| path.to_string_lossy()).collect();
        let found = backup.directories().len();
        let is_away =
            self.has_absence && backup.record().is_some_and(|it| it.destinations.len() > found);
        let state = if is_away { "has a part on a member that is absent" } else { "is damaged" };
        let verdict = match affected.len() as u64 {
            0 if is_intact && is_in_doubt => NOT_READ.to_owned(),
            0 if is_intact && has_trouble => {
                "can be restored, but a spare part could not be read".to_owned()
            }
            0 if is_intact => "is intact".to_owned(),
            0 if is_in_doubt => format!("{state}, and {NOT_READ}"),
            0 => format!("{state}, but can still be restored"),
            lost => format!("{state}: {} cannot be restored", units::count(lost, "file")),
        };
        let size = format!("{} in {}", units::bytes(bytes), units::count(count, "file"));
        self.report.say(format!("{} {verdict} ({size}).", units::path(path)));
        let beside_wal = backup.unverified_bytes().saturating_sub(unchecked_wal_bytes(backup));
        if beside_wal > 0 {
            context.console.warn(
                WarningCode::NotVerified,
                format!(
                    "{} of {path:?} could be read but not verified, having no checksum",
                    units::bytes(beside_wal)
                ),
            );
        }
        for alarm in &backup.origin().alarms {
            context
                .console
                .alarm(WarningCode::TakenWithWarning, format!("when {path:?} was taken: {alarm}"));
        }
        self.backups.push(json!({
            "path": units::absolute(path),
            "id": backup.record().map(|record| &record.id),
            "intact": known(is_intact, has_trouble || is_in_doubt),
            "restorable": known(affected.is_empty(), is_in_doubt),
            "affected_files": affected,
            "files": count,
            "bytes": bytes,
            "unverified_bytes": if *is_wal_parsed { beside_wal } else { backup.unverified_bytes() },
        }));
        self.bytes += bytes;
        // The causes come last, since a thousand files may scroll by.
        self.problems.extend(losses.values().cloned().chain(defects));
        self.troubles.extend(troubles.iter().cloned());
        self.is_in_doubt |= is_in_doubt;
    }

    fn conclude(mut self, began: Instant, context: &Context) -> Report {
        self.problems.retain(|problem| !self.troubles.contains(problem));
        let is_damaged = !self.problems.is_empty();
        self.problems.extend(self.troubles.iter().cloned());
        self.report.failure = match &self.problems[..] {
            [] => None,
            [only] if self.backups.is_empty() => Some(only.clone()),
            problems => {
                problems.iter().for_each(|problem| context.console.problem(problem));
                let outlook = if self.has_absence {
                    "a member is absent, so verify again once it is back, or accept its loss with --without"
                } else if self.is_restorable && self.is_in_doubt && self.troubles.is_empty() {
                    "not all could be checked, so see to what is named above, and verify again"
                } else if !is_damaged || self.is_restorable && self.is_in_doubt {
                    "there was trouble with reading, so verify again once that is over"
                } else if self.is_restorable {
                    "the backup can still be restored, so make a whole one with `pbackup combine` or take a new one"
                } else {
                    "the backup cannot be restored whole; mend that if you can, or take a new full one"
                };
                Some(format!("found {}; {outlook}", units::count(problems.len() as u64, "problem")))
            }
        };
        if !self.backups.is_empty() {
            self.report.time(self.bytes, began.elapsed().as_secs_f64());
        }
        // Whether what was not decrypted restores is unknown.
        self.is_in_doubt |= self.backups.iter().any(|backup| backup["decrypted"] == false);
        let (backups, problems) = (self.backups, self.problems);
        self.report.extend(
            json!({"backups": backups, "bytes": self.bytes, "problems": problems, "troubles": self.troubles, "restorable": known(self.is_restorable, self.is_in_doubt)}),
        );
        self.report
    }
}

/// What was found wrong is so in any case. What was not may lie in a part that was not read.
fn known(is_good: bool, is_in_doubt: bool) -> Option<bool> {
    (!is_good || !is_in_doubt).then_some(is_good)
}

fn warn_of_missing_wal(backup: &Backup, context: &Context) {
    let Some(facts) = backup.origin().cluster.as_ref().filter(|facts| !facts.wal_included) else {
        return;
    };
    let text = format!(
        "{:?} holds no WAL; a restore needs {} to {} from an archive, which was not checked",
        backup.path(),
        facts.start_lsn,
        facts.end_lsn
    );
    // Only our record tells WAL that was left out from WAL that was lost.
    if backup.record().is_some() {
        context.console.warn(WarningCode::NoWal, text)
    } else {
        context.console.alarm(WarningCode::NoWal, text)
    }
}
