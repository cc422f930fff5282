//! `pbackup take`: from a source into a new backup.

mod ancestors;
mod archiving;
mod placing;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, bail};
use blockio::RateLimit;
use engine::internal::{HistoryFile, WarningCode};
use jiff::Timestamp;
use postgres::checksum::Checksum;
use postgres::manifest::Manifest;
use postgres::tablespace::Tablespace;
use serde_json::json;
use store::internal::Provenance;
use store::sink::{Contents, Sink, Stored};
use store::{Area, BackupId, Format, Origin, Permissions, Record, SourceKind, repository};

use self::ancestors::Ancestors;
use self::placing::Placement;
use crate::args::{Checkpoint, Take, Usage, WalMethod};
use crate::bottleneck::{self, Activity};
use crate::context::Context;
use crate::output::{self, Output, Tree};
use crate::pipeline::{self, Pipeline, Setup};
use crate::repo;
use crate::source::{Choice, Outcome, Parent, Reader, Remote, Source};
use crate::ui::Report;

/// A command whose outputs and parent are settled.
struct Taking<'a> {
    take: Take,
    id: BackupId,
    parent: Option<Parent>,
    /// The directories of the parent's chain.
    inputs: Vec<PathBuf>,
    began: Instant,
    started: Timestamp,
    context: &'a Context,
    placement: Option<Placement>,
}

pub fn run(take: &Take, context: &Context) -> Result<Report> {
    let (began, is_for_repository) = (Instant::now(), placing::is_for_repository(take)?);
    if !is_for_repository {
        Output::validate(&take.writing, Format::Striped, context)?
            .require_outside_backups(context)?;
        repo::require_paths(take.incremental.as_slice(), context)?;
    }
    let settle = |source: &repository::Source,
                  history: Option<HistoryFile>,
                  root: Option<&Path>| {
        let id = BackupId::generate();
        let placed = is_for_repository
            .then(|| placing::in_repository(take, &id, source, history.as_ref(), root, context));
        let (take, placement) =
            placed.transpose()?.map_or((take.clone(), None), |(take, it)| (take, Some(it)));
        if is_for_repository {
            Output::validate(&take.writing, Format::Striped, context)?;
        }
        let parent = take
            .incremental
            .as_ref()
            .map(|path| Parent::open(path, source, &take, context))
            .transpose()?;
        if parent.as_ref().is_some_and(Parent::is_encrypted)
            && take.writing.encryption.recipients.is_empty()
        {
            bail!(
                "the parent is encrypted, and this backup would not be; give --encrypt-to, or take a full one"
            );
        }
        let inputs = parent.iter().flat_map(|parent| parent.survey(context)).collect();
        anyhow::Ok(Taking {
            take,
            id,
            parent,
            inputs,
            began,
            started: Timestamp::now(),
            context,
            placement,
        })
    };
    if take.writing.format != Some(Format::Plain) && !take.writing.mappings.is_empty() {
        context
            .console
            .notice("-T applies only to -F plain; give it to `pbackup combine` when you restore");
    }
    let Some(directory) = &take.directory else {
        let remote = Remote::connect(take, context)?;
        return settle(&remote.identity(), Some(remote.history()), None)?.remote(&remote);
    };
    if take.writing.compress.is_some_and(|spec| spec.is_on_server()) {
        bail!(Usage("the server compresses only what it sends, and pbackup reads DIR itself; leave out \"server-\"".into()));
    }
    let source = Source::recognize(directory, take, context)?;
    if !source.is_cluster() && take.writing.format.is_some_and(|format| format != Format::Striped) {
        bail!(Usage(format!(
            "{directory:?} is read as an ordinary directory, which only the striped format holds; leave out -F"
        )));
    }
    settle(&source.identity(), source.history(context)?, Some(&source.root))?.local(&source)
}

impl Taking<'_> {
    /// A standby that does not archive cannot have its last segment archived, and an idle primary never does that.
    fn choose_wal_method(&mut self, kind: SourceKind, archives: bool) {
        if kind == SourceKind::Standby
            && !archives
            && self.placement.is_some()
            && self.take.wal_method == WalMethod::None
        {
            self.context.console.notice(
                "a standby cannot have the end of its WAL archived, so the backup includes its WAL",
            );
            (self.take.wal_method, self.take.may_lack_wal) = (WalMethod::Stream, true);
        }
    }

    fn local(mut self, source: &Source) -> Result<Report> {
        let tablespaces = source.tablespaces(self.context)?;
        let inputs = [source.directories(&tablespaces), self.inputs.clone()].concat();
        let ready = source.prepare(&self.take, self.context)?;
        self.choose_wal_method(ready.kind(), ready.archives());
        let (take, context, output) = (&self.take, self.context, self.output());
        let tree = self.tree(ready.kind(), source.permissions(context)?, &tablespaces, &inputs);
        let sink = output.create(&tree, context)?;
        let reader = Reader::new(source, tree.source, output.format, take, context)?;
        self.store(sink, &tree, &source.root, reader.limit.as_ref(), |pipeline| {
            ready.read(&reader, self.parent.as_ref(), pipeline)
        })
    }

    fn remote(mut self, remote: &Remote<'_>) -> Result<Report> {
        self.choose_wal_method(remote.kind, remote.archives);
        let (take, context, output) = (&self.take, self.context, self.output());
        // Before the checkpoint, although only the server's answer names the tablespaces.
        store::Outputs::check(&context.disk, &take.writing.outputs, &self.inputs)?;
        let places = take.writing.mappings.iter().map(|mapping| &mapping.new);
        take.writing
            .outputs
            .iter()
            .chain(places)
            .try_for_each(|path| remote.require_outside(path))?;
        let begun = remote.begin(take, self.parent.as_ref())?;
        let tree = self.tree(remote.kind, remote.permissions, &begun.tablespaces, &self.inputs);
        let sink = output.create(&tree, context)?;
        self.store(sink, &tree, remote.address.as_ref(), remote.limit.as_ref(), |pipeline| {
            remote.read(&begun, take, output.format, pipeline)
        })
    }

    fn output(&self) -> Output<'_> {
        Output::new(&self.take.writing, Format::Striped)
    }

    fn tree<'t>(
        &self,
        source: SourceKind,
        permissions: Permissions,
        tablespaces: &'t [Tablespace],
        inputs: &'t [PathBuf],
    ) -> Tree<'t> {
        let (id, jobs) = (self.id.clone(), self.take.jobs.count());
        Tree {
            id,
            source,
            permissions,
            tablespaces,
            inputs,
            jobs,
            manifest: true,
            copies_in_kernel: false,
            delta: None,
        }
    }

    /// Commits what `read` feeds from the source at `path`.
    fn store<'j>(
        &self,
        mut sink: Box<dyn Sink>,
        tree: &Tree<'_>,
        path: &Path,
        limit: Option<&RateLimit>,
        read: impl FnOnce(&Pipeline<'_, 'j>) -> Result<Outcome>,
    ) -> Result<Report> {
        let (take, context, output) = (&self.take, self.context, self.output());
        let (written, choice, timings) = context.console.track(|progress| {
            let algorithm = take.writing.manifest_checksums;
            let setup =
                Setup { sink: &*sink, stop: &context.stop, progress, jobs: tree.jobs, algorithm };
            let (mut entries, Outcome { cluster, choice, alarms, provenance, sent }, timings) =
                pipeline::run(setup, read)?;
            sent.map_or(Ok(()), |sent| require_received(&sent, &entries))?;
            if output.format == Format::Plain {
                entries.iter_mut().for_each(|stored| output.relocate(&mut stored.cataloged.entry));
            }
            let origin = Origin {
                kind: tree.source,
                path: path.to_owned(),
                label: take.label.clone(),
                started: Some(self.started),
                finished: Some(Timestamp::now()),
                permissions: tree.permissions,
                cluster,
                parent: self.parent.as_ref().zip(choice.as_ref()).map(|(parent, choice)| {
                    store::Parent {
                        state_id: parent.state_id(),
                        path: parent.path.clone(),
                        changes: choice.method,
                    }
                }),
                alarms,
            };
            let order = self.placement.as_ref().map(|placement| placement.order);
            let archives = provenance.archives == Some(true)
                || provenance.standing.is_some_and(|it| it.may_archive_here());
            sink.record_provenance(Provenance { order, ..provenance });
            context.console.phase("making the backup durable");
            let commit = || Ok(sink.commit(Contents { entries, origin, state_id: None })?);
            let written = match &self.placement {
                Some(placement) => placement.commit(archives, commit)?,
                None => commit()?,
            };
            anyhow::Ok((written, choice, timings))
        })?;
        output::warn_of_full_destinations(&written, context);
        let record = written.record.expect("a backup has a record");
        match &self.placement {
            Some(placement) => placement.conclude(&record, context),
            None => mention_missing_wal(&record, context),
        }
        let ancestors = Ancestors::read(choice.as_ref().map_or(&[], |_| &self.inputs), context);
        context.console.tell_all(&ancestors.warnings(&take.writing));
        let mut report = report(&record, choice, ancestors.fewer_copies(&take.writing), self.began);
        let circumstances =
            output.circumstances(tree, &record.destinations, activity(&record, take, limit));
        bottleneck::describe(timings, self.began, circumstances, &mut report);
        Ok(report)
    }
}

/// Outside a repository, only the user knows where the WAL goes.
fn mention_missing_wal(record: &Record, context: &Context) {
    if record.origin.cluster.as_ref().is_none_or(|facts| facts.wal_included) {
        return;
    }
    match Provenance::of(record).and_then(|recorded| recorded.archives) {
        Some(false) => context.console.warn(
            WarningCode::NoWal,
            "the backup has no WAL, and the server does not archive any; unless you keep its WAL in another way, this backup cannot be restored",
        ),
        _ => context.console.notice("with -X none, a restore needs this backup's WAL from your archive"),
    }
}

/// The server's own checksums cover the way from its disk to our workers.
fn require_received(sent: &Manifest, entries: &[Stored]) -> Result<()> {
    for file in &sent.files {
        let at = entries
            .binary_search_by(|stored| stored.cataloged.entry.key().cmp(&(Area::Data, &file.path)));
        let received = at.ok().map(|at| &entries[at].cataloged);
        let found = received.map(|received| {
            (received.entry.size(), received.crc.map(|crc| Checksum::Crc32c(crc.0)))
        });
        if found != Some((file.size, file.checksum.clone())) {
            bail!(
                "{:?} did not arrive as the server's manifest describes it; check the network, and take the backup again",
                file.path
            );
        }
    }
    Ok(())
}

fn activity(record: &Record, take: &Take, limit: Option<&RateLimit>) -> Activity {
    let Origin { kind, cluster, parent, .. } = &record.origin;
    let could_summarize = *kind != SourceKind::Stopped
        && cluster
            .as_ref()
            .is_some_and(|facts| facts.major.has_summaries() && facts.summary.is_none());
    Activity::Take {
        floor: limit.map(RateLimit::floor).unwrap_or_default(),
        spreads_checkpoint: take.checkpoint == Checkpoint::Spread,
        is_remote: take.directory.is_none(),
        is_incremental: parent.is_some(),
        missed_summaries: could_summarize
            && parent.as_ref().is_some_and(|parent| parent.changes == store::ChangeMethod::Hashes),
    }
}

/// `fewer_copies` are those of its weakest ancestor.
fn report(
    record: &Record,
    choice: Option<Choice>,
    fewer_copies: Option<usize>,
    began: Instant,
) -> Report {
    let kind = if choice.is_some() { "Incremental" } else { "Full" };
    let mut report = Report::saying(format!("{kind} backup {} is complete.", record.id));
    report.origin(&record.origin);
    if let Some(choice) = &choice {
        report.row("", format!("because {}", choice.reason));
    }
    let changes = choice.map(|choice| json!({"method": choice.method, "reason": choice.reason}));
    report.extend(json!({"changes": changes}));
    report.storage(record);
    if let Some(copies) = fewer_copies {
        report.row(
            "ancestors",
            format!("only {copies} of {} copies, so the chain survives less", record.copies),
        );
    }
    report.time(record.bytes, began.elapsed().as_secs_f64());
    report
}
