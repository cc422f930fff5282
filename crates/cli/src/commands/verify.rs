//! `pbackup verify`: from backups into nothing, through the reader that `combine` uses.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use blockio::{Crc, in_parallel};
use parking_lot::Mutex;
use postgres::checksum::Algorithm;
use serde_json::{Value, json};
use store::sink::Discard;
use store::{Access, Area, Backup, Chain, Entry, Error, Item, Opener, Restorable, StoredFile};

use crate::args::Verify;
use crate::context::Context;
use crate::pipeline::{self, Content, Job, Setup};
use crate::ui::{Progress, Report, units};

/// What is wrong with files, by area and path. One reason for each is enough.
#[derive(Default)]
struct Losses(Mutex<BTreeMap<(Area, PathBuf), String>>);

#[derive(Default)]
struct Findings {
    report: Report,
    backups: Vec<Value>,
    /// Those that have been read, since chains can share ancestors.
    seen: HashSet<PathBuf>,
    problems: Vec<String>,
    is_restorable: bool,
    bytes: u64,
}

pub fn run(verify: &Verify, context: &Context) -> Result<Report> {
    let began = Instant::now();
    let opener =
        Opener::new(&context.disk, &context.stop, &verify.search.directories, Access::Check);
    let mut findings = Findings { is_restorable: true, ..Findings::default() };
    context.console.track(|progress| {
        for path in &verify.backups {
            let chain =
                opener.open(path).and_then(|newest| Chain::ending_in(newest, &verify.backups));
            context.stop.check()?;
            match chain {
                Ok(chain) => {
                    findings.check_chain(&chain, verify.jobs.count(), progress, context)?
                }
                Err(error) => {
                    findings.problems.push(error.to_string());
                    findings.is_restorable = false;
                }
            }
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
        for member in chain.members() {
            if self.seen.insert(context.disk.canonicalize(member.path())?) {
                let losses = read_all(member, jobs, progress, context)?;
                self.add(member, &losses, context);
            }
        }
        // Each member is whole. What is left is whether they fit together, file by file.
        let problems = in_parallel(chain.newest().items(), jobs, |item| {
            context.stop.check()?;
            let plan = |file: Restorable<'_>| {
                file.sources().nth(1).map_or(Ok(()), |_| file.open().map(drop))
            };
            let problem = chain
                .restorable(item)
                .and_then(plan)
                .err()
                .filter(|_| item.entry.area == Area::Data);
            anyhow::Ok(problem.map(|problem| problem.to_string()))
        })?;
        let known: HashSet<_> = self.problems.iter().cloned().collect();
        for problem in problems.into_iter().flatten().filter(|problem| !known.contains(problem)) {
            self.problems.push(problem);
            self.is_restorable = false;
        }
        warn_of_missing_wal(chain.newest(), context);
        Ok(())
    }

    fn add(&mut self, backup: &Backup, losses: &Losses, context: &Context) {
        let (losses, defects, path) = (losses.0.lock(), backup.defects(), backup.path());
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
        self.report.text += &format!("{} {verdict} ({size}).\n", units::path(path));
        if backup.unverified_bytes() > 0 {
            context.console.warn(format!(
                "{} of {path:?} could be read but not verified, having no checksum (pg_basebackup gives WAL none)",
                units::bytes(backup.unverified_bytes())
            ));
        }
        for alarm in &backup.origin().alarms {
            context.console.alarm(format!("when {path:?} was taken: {alarm}"));
        }
        self.backups.push(json!({
            "path": path.to_string_lossy(),
            "id": backup.record().map(|record| &record.id),
            "intact": losses.is_empty() && defects.is_empty(),
            "restorable": affected.is_empty(),
            "affected_files": affected,
            "files": count,
            "bytes": bytes,
            "unverified_bytes": backup.unverified_bytes(),
        }));
        self.is_restorable &= affected.is_empty();
        self.bytes += bytes;
        self.problems
            .extend(defects.into_iter().map(|defect| defect.0).chain(losses.values().cloned()));
    }

    fn conclude(mut self, began: Instant, context: &Context) -> Report {
        self.report.failure = match &self.problems[..] {
            [] => None,
            [only] if self.backups.is_empty() => Some(only.clone()),
            problems => {
                problems
                    .iter()
                    .for_each(|problem| context.console.line(&format!("problem: {problem}")));
                let outlook = if self.is_restorable {
                    "the backup can still be restored, so make a whole one with `pbackup combine` or take a new one"
                } else {
                    "the backup cannot be restored whole, so take a new full one"
                };
                Some(format!("found {}; {outlook}", units::count(problems.len() as u64, "problem")))
            }
        };
        if !self.backups.is_empty() {
            self.report.time(self.bytes, began.elapsed().as_secs_f64());
        }
        let (backups, problems) = (self.backups, self.problems);
        self.report.extend(
            json!({"backups": backups, "problems": problems, "restorable": self.is_restorable}),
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
    if backup.record().is_some() { context.console.warn(text) } else { context.console.alarm(text) }
}

fn read_all(
    backup: &Backup,
    jobs: usize,
    progress: &Progress,
    context: &Context,
) -> Result<Losses> {
    context.console.step(format!("reading {:?}", backup.path()));
    let losses = Losses::default();
    let setup =
        Setup { sink: &Discard, stop: &context.stop, progress, jobs, algorithm: Algorithm::None };
    pipeline::run(setup, |pipeline| {
        let files = || backup.items().iter().filter(|item| item.entry.file().is_some());
        let to_read = files().filter(|item| !item.was_streamed());
        pipeline.plan([].into_iter(), to_read.map(|item| item.entry.size()).sum())?;
        let mut feeder = pipeline.feeder();
        for item in files() {
            let open = || {
                losses
                    .note(item, backup.open_file(item))
                    .map(|file| file.map(|file| Checked { file, item, losses: &losses }))
            };
            if item.was_streamed() {
                open()?.map(|checked| checked.finish()).transpose()?;
            } else {
                feeder.feed(Job::file(Entry::clone(&item.entry), open))?;
            }
        }
        feeder.settle()
    })?;
    backup.audit(jobs)?;
    Ok(losses)
}

impl Losses {
    /// Keeps a failure, so that one run finds them all.
    fn note<T>(&self, item: &Item, result: store::Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(Error::Stopped(stopped)) => Err(stopped.into()),
            Err(error) => {
                self.0
                    .lock()
                    .entry((item.entry.area, item.entry.path.clone()))
                    .or_insert(error.to_string());
                Ok(None)
            }
        }
    }
}

struct Checked<'a> {
    file: StoredFile<'a>,
    item: &'a Item,
    losses: &'a Losses,
}

impl Content for Checked<'_> {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.losses.note(self.item, self.file.read(offset, out)).map(drop)
    }

    fn read_ahead(&self, range: Range<u64>) {
        self.file.read_ahead(range);
    }

    fn finish(&self) -> Result<Option<Crc>> {
        self.losses.note(self.item, self.file.finish()).map(|_| None)
    }
}
