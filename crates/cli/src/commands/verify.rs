//! `pbackup verify`: from backups into nothing, through the reader that `combine` uses.

mod archive;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use blockio::in_parallel;
use engine::internal::WarningCode;
use serde_json::{Value, json};
use store::{Access, Area, Backup, Chain, Record, Restorable, SAVED_CONFIG};

use crate::args::Verify;
use crate::context::Context;
use crate::damage::{self, Losses};
use crate::repo::Inputs;
use crate::ui::{Progress, Report, units};

#[derive(Default)]
struct Findings {
    report: Report,
    backups: Vec<Value>,
    /// Those that have been read, since chains can share ancestors.
    seen: HashMap<PathBuf, Losses>,
    problems: Vec<String>,
    is_restorable: bool,
    /// Whether WAL that a backup lacks is looked for.
    has_archive: bool,
    bytes: u64,
}

pub fn run(verify: &Verify, context: &Context) -> Result<Report> {
    let began = Instant::now();
    let inputs = Inputs::find(&verify.backups, &verify.repo, &verify.search, context)?;
    let opener = inputs.opener(Access::Check, context);
    let has_archive = verify.backups.is_empty();
    let mut findings = Findings { is_restorable: true, has_archive, ..Findings::default() };
    context.console.track(|progress| {
        for path in &inputs.paths {
            let chain = opener.open(path).and_then(|newest| {
                Chain::ending_in(newest, if inputs.locked.is_some() { &[] } else { &inputs.paths })
            });
            context.stop.check()?;
            match chain {
                Ok(chain) => {
                    findings.check_chain(&chain, verify.jobs.count(), progress, context)?
                }
                Err(store::Error::NoKey(encrypted)) if encrypted == *path => {
                    let backup = opener.open_as_parent(path)?;
                    findings.check_without_key(&backup, verify.jobs.count(), context)?
                }
                Err(error) => {
                    if let Some(remains) = damage::remains(&error, &opener) {
                        let losses =
                            damage::in_backup(&remains, verify.jobs.count(), progress, context)?;
                        findings.add(&remains, &losses, context);
                    }
                    if !findings.problems.contains(&error.to_string()) {
                        findings.problems.push(error.to_string());
                    }
                    findings.is_restorable = false;
                }
            }
        }
        if let Some(locked) = inputs.locked.as_ref().filter(|_| verify.backups.is_empty()) {
            let checked = archive::check(locked, verify.jobs.count(), context)?;
            checked.describe(&mut findings.report);
            findings.bytes += checked.bytes;
            findings.is_restorable &= !checked.has_loss;
            findings.problems.extend(checked.problems);
        }
        anyhow::Ok(())
    })?;
    Ok(findings.conclude(began, context))
}

impl Findings {
    fn check_chain(
        &mut self,
        chain: &Chain,
        jobs: usize,
        progress: &Progress,
        context: &Context,
    ) -> Result<()> {
        let mut losses = HashMap::new();
        for member in chain.members() {
            let real = context.disk.canonicalize(member.path())?;
            if !self.seen.contains_key(&real) {
                let found = damage::in_backup(member, jobs, progress, context)?;
                self.add(member, &found, context);
                self.seen.insert(real.clone(), found);
            }
            losses.insert(member.path(), self.seen[&real].clone());
        }
        // What is left is whether the members fit together, and have all that the newest needs.
        let problems = in_parallel(chain.newest().items(), jobs, |item| {
            context.stop.check()?;
            let check = |file: Restorable<'_>| {
                let mut parts = file.parts();
                match parts.find_map(|(backup, part)| {
                    losses[backup.path()].get(&(part.area, part.path.clone()))
                }) {
                    Some(loss) => Some(loss.clone()),
                    None => {
                        file.sources().nth(1).and_then(|_| Some(file.open().err()?.to_string()))
                    }
                }
            };
            let problem =
                chain.restorable(item).map_or_else(|error| Some(error.to_string()), check);
            anyhow::Ok(problem.filter(|_| {
                item.entry.area == Area::Data || item.entry.path.starts_with(SAVED_CONFIG)
            }))
        })?;
        let known: HashSet<_> = self.problems.iter().cloned().collect();
        self.is_restorable &= problems.iter().all(Option::is_none);
        self.problems
            .extend(problems.into_iter().flatten().filter(|problem| !known.contains(problem)));
        for location in chain.newest().created_tablespaces().unwrap_or_default() {
            context.console.alarm(WarningCode::TablespaceCreated, format!(
                "recovery of {:?} creates a tablespace in {location:?}, so restore it only where that is free",
                chain.newest().path()
            ));
        }
        if !self.has_archive {
            warn_of_missing_wal(chain.newest(), context);
        }
        Ok(())
    }

    fn check_without_key(&mut self, backup: &Backup, jobs: usize, context: &Context) -> Result<()> {
        backup.audit_encrypted(jobs)?;
        let (path, defects) = (backup.path(), backup.defects());
        let bytes = backup.record().map_or(0, Record::stored_bytes);
        let verdict = if defects.is_empty() { "is as it was written" } else { "is damaged" };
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
            "intact": defects.is_empty(),
            "restorable": null,
            "decrypted": false,
        }));
        self.bytes += bytes;
        self.is_restorable &= defects.is_empty();
        self.problems.extend(defects.into_iter().map(|defect| defect.0));
        Ok(())
    }

    fn add(&mut self, backup: &Backup, losses: &Losses, context: &Context) {
        let (defects, path) = (backup.defects(), backup.path());
        let files = backup.items().iter().filter_map(|item| item.entry.file());
        let (count, bytes) =
            files.fold((0, 0), |(count, bytes), file| (count + 1, bytes + file.size));
        let lost_data = losses.keys().filter(|(area, _)| *area == Area::Data);
        let affected: Vec<_> = lost_data.map(|(_, path)| path.to_string_lossy()).collect();
        let verdict = match affected.len() as u64 {
            0 if losses.is_empty() && defects.is_empty() => "is intact".to_owned(),
            0 => "is damaged, but can still be restored".to_owned(),
            lost => format!("is damaged: {} cannot be restored", units::count(lost, "file")),
        };
        let size = format!("{} in {}", units::bytes(bytes), units::count(count, "file"));
        self.report.say(format!("{} {verdict} ({size}).", units::path(path)));
        if backup.unverified_bytes() > 0 {
            context.console.warn(WarningCode::NotVerified, format!(
                "{} of {path:?} could be read but not verified, having no checksum (pg_basebackup gives WAL none)",
                units::bytes(backup.unverified_bytes())
            ));
        }
        for alarm in &backup.origin().alarms {
            context
                .console
                .alarm(WarningCode::TakenWithWarning, format!("when {path:?} was taken: {alarm}"));
        }
        self.backups.push(json!({
            "path": units::absolute(path),
            "id": backup.record().map(|record| &record.id),
            "intact": losses.is_empty() && defects.is_empty(),
            "restorable": affected.is_empty(),
            "affected_files": affected,
            "files": count,
            "bytes": bytes,
            "unverified_bytes": backup.unverified_bytes(),
        }));
        self.bytes += bytes;
        // The causes come last, since a thousand files may scroll by.
        self.problems
            .extend(losses.values().cloned().chain(defects.into_iter().map(|defect| defect.0)));
    }

    fn conclude(mut self, began: Instant, context: &Context) -> Report {
        self.report.failure = match &self.problems[..] {
            [] => None,
            [only] if self.backups.is_empty() => Some(only.clone()),
            problems => {
                problems.iter().for_each(|problem| context.console.problem(problem));
                let outlook = if self.is_restorable {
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
        let is_known =
            !self.is_restorable || self.backups.iter().all(|backup| backup["decrypted"] != false);
        let (backups, problems) = (self.backups, self.problems);
        self.report.extend(
            json!({"backups": backups, "bytes": self.bytes, "problems": problems, "restorable": is_known.then_some(self.is_restorable)}),
        );
        self.report
    }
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
