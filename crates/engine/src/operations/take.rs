//! `pbackup take`: from a source into a new backup.

mod ancestors;
mod archiving;
mod placing;

use std::path::{Path, PathBuf};

use blockio::RateLimit;
use jiff::Timestamp;
use postgres::checksum::Checksum;
use postgres::manifest::Manifest;
use postgres::tablespace::Tablespace;
use store::internal::{Margin, Provenance, ResumeTerms};
use store::sink::{Contents, Sink, Stored};
use store::{Area, BackupId, Format, Origin, Permissions, Record, SourceKind};

use self::ancestors::Ancestors;
use self::placing::Placement;
use super::{Leftovers, Needs, perform};
use crate::bottleneck::{self, Activity, Bottleneck};
use crate::history::HistoryFile;
use crate::options::{Checkpoint, TakeOptions, WalMethod, check_label};
use crate::output::{self, Output, Tree};
use crate::pipeline::{self, Pipeline, Setup};
use crate::source::{LocalSource, Outcome, ParentBackup, Remote, SourceReader};
use crate::{Context, Error, Result, Task, WarningCode, object_lock, repository};

/// A backup that is complete and durable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Taken {
    /// What it is, and where.
    pub record: Record,
    /// For an incremental backup, why its changes were found as they were.
    pub change_reason: Option<String>,
    /// The copies of its weakest ancestor, if those are fewer than its own.
    pub ancestor_copies: Option<usize>,
    /// How many more destinations it and its ancestors may lose.
    pub survivable_losses: usize,
    /// What held it up.
    pub bottleneck: Bottleneck,
}

/// A command whose outputs and parent are settled.
struct Taking<'a> {
    take: TakeOptions,
    id: BackupId,
    parent: Option<ParentBackup>,
    /// The directories of the parent's chain.
    inputs: Vec<PathBuf>,
    started: Timestamp,
    task: &'a Task,
    placement: Option<Placement>,
    /// Present with `--resume`.
    terms: Option<ResumeTerms>,
}

/// Backs up a running server, a stopped cluster or an ordinary directory.
pub fn take(options: &TakeOptions, context: &Context) -> Result<Taken> {
    let leaves = if options.resume { Leftovers::Resumable } else { Leftovers::Nothing };
    let needs = Needs { spares_cache: true, looks_up_hosts: true, is_brief: false, leaves };
    perform(context, needs, |task| run(options, task))
}

fn run(take: &TakeOptions, task: &Task) -> Result<Taken> {
    check_label(&take.label)?;
    if take.directory.is_none() && !take.connection.names_server() {
        fail!(Usage, "name the data directory, or a remote server");
    }
    if take.full_every.is_some() && take.parent.is_none() {
        fail!(Usage, "--full-every needs -i");
    }
    if take.resume && take.writing.format.is_some_and(|format| format != Format::Striped) {
        fail!(Usage, "only the striped format can be resumed\nhint: Leave out -F or --resume.");
    }
    let is_for_repository = placing::is_for_repository(take)?;
    if !is_for_repository {
        Output::validate(&take.writing, Format::Striped, task)?.require_outside_backups(task)?;
        repository::require_paths(take.parent.as_slice(), task)?;
    }
    let settle = |source: &store::repository::Source,
                  history: Option<HistoryFile>,
                  root: Option<&Path>| {
        let placed = is_for_repository
            .then(|| placing::in_repository(take, source, history.as_ref(), root, task));
        let (take, placement) =
            placed.transpose()?.map_or((take.clone(), None), |(take, it)| (take, Some(it)));
        if is_for_repository {
            Output::validate(&take.writing, Format::Striped, task)?;
        }
        let parent = take
            .parent
            .as_ref()
            .map(|path| ParentBackup::open(path, source, &take, task))
            .transpose()?;
        if parent.as_ref().is_some_and(ParentBackup::is_encrypted)
            && take.writing.recipients.is_empty()
        {
            fail!(
                Refused,
                "the parent is encrypted, and this backup would not be\nhint: Either give --encrypt-to, or take a full backup."
            );
        }
        let inputs = parent.iter().flat_map(|parent| parent.chain_directories(task)).collect();
        let terms = || Output::new(&take.writing, Format::Striped).terms(source, parent.is_some());
        Ok::<_, Error>(Taking {
            terms: take.resume.then(terms),
            take,
            id: placement.as_ref().map_or_else(BackupId::generate, |it| it.id.clone()),
            parent,
            inputs,
            started: Timestamp::now(),
            task,
            placement,
        })
    };
    if take.writing.format != Some(Format::Plain) && !take.writing.mappings.is_empty() {
        task.notice(message!(
            "-T applies only to -F plain\nhint: Give it to `pbackup combine` when you restore."
        ));
    }
    let Some(directory) = &take.directory else {
        let remote = Remote::connect(take, task)?;
        return settle(&remote.identity(), Some(remote.history()), None)?.remote(&remote);
    };
    if take.writing.compression.is_some_and(|spec| spec.is_on_server()) {
        fail!(
            Usage,
            "the server compresses only what it sends, and pbackup reads DIR itself\nhint: In -Z, leave out \"server-\"."
        );
    }
    let source = LocalSource::recognize(directory, take, task)?;
    if !source.is_cluster() && take.writing.format.is_some_and(|format| format != Format::Striped) {
        fail!(
            Usage,
            "{directory:?} is read as an ordinary directory, which only the striped format holds\nhint: Leave out -F."
        );
    }
    settle(&source.identity(), source.history(task)?, Some(&source.root))?.local(&source)
}

impl Taking<'_> {
    /// A standby that does not archive cannot have its last segment archived, and an idle primary never does that.
    fn choose_wal_method(&mut self, kind: SourceKind, archives: bool) {
        if kind == SourceKind::Standby
            && !archives
            && self.placement.is_some()
            && self.take.wal_method == WalMethod::None
        {
            self.task.notice(message!(
                "a standby cannot have the end of its WAL archived, so the backup includes its WAL"
            ));
            (self.take.wal_method, self.take.may_lack_wal) = (WalMethod::Stream, true);
        }
    }

    fn local(mut self, source: &LocalSource) -> Result<Taken> {
        let tablespaces = source.tablespaces(self.task)?;
        let directories = source.directories(&tablespaces);
        directories.iter().for_each(|directory| _ = self.task.watch(directory));
        let inputs = [directories, self.inputs.clone()].concat();
        let ready = source.prepare(&self.take, self.task)?;
        self.choose_wal_method(ready.kind(), ready.archives());
        let (take, task, output) = (&self.take, self.task, self.output());
        let tree = self.tree(ready.kind(), source.permissions(task)?, &tablespaces, &inputs);
        let sink = output.create(&tree, task)?;
        let reader = SourceReader::new(source, tree.source, output.format, take, task)?;
        self.store(sink, &tree, &source.root, reader.limit.as_ref(), |pipeline| {
            ready.read(&reader, self.parent.as_ref(), pipeline)
        })
    }

    fn remote(mut self, remote: &Remote<'_>) -> Result<Taken> {
        self.choose_wal_method(remote.kind, remote.archives);
        let (take, task, output) = (&self.take, self.task, self.output());
        // Before the checkpoint, although only the server's answer names the tablespaces.
        output.check_new(&take.writing.outputs, &self.inputs, task)?;
        let places = take.writing.mappings.iter().map(|mapping| &mapping.new);
        take.writing
            .outputs
            .iter()
            .chain(places)
            .try_for_each(|path| remote.require_outside(path))?;
        let begun = remote.begin(take, self.parent.as_ref())?;
        let tree = self.tree(remote.kind, remote.permissions, &begun.tablespaces, &self.inputs);
        let sink = output.create(&tree, task)?;
        self.store(sink, &tree, remote.address.as_ref(), remote.limit.as_ref(), |pipeline| {
            remote.read(&begun, take, output.format, pipeline)
        })
    }

    fn output(&self) -> Output<'_> {
        let mut output = Output::new(&self.take.writing, Format::Striped);
        output.resume = self.terms.clone();
        output
    }

    fn tree<'t>(
        &self,
        source: SourceKind,
        permissions: Permissions,
        tablespaces: &'t [Tablespace],
        inputs: &'t [PathBuf],
    ) -> Tree<'t> {
        let (id, jobs) = (self.id.clone(), self.task.jobs());
        Tree {
            id,
            source,
            permissions,
            tablespaces,
            inputs,
            jobs,
            manifest: true,
            copies_in_kernel: false,
            is_hollow: false,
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
    ) -> Result<Taken> {
        let (take, task, output) = (&self.take, self.task, self.output());
        let (written, choice, timings) = task.track(|progress| {
            let algorithm = take.writing.manifest_checksums;
            let setup =
                Setup { sink: &*sink, stop: &task.stop, progress, jobs: tree.jobs, algorithm };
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
            task.phase("making the backup durable");
            let commit = || Ok(sink.commit(Contents { entries, origin, state_id: None })?);
            let written = match &self.placement {
                Some(placement) => placement.commit(archives, commit)?,
                None => commit()?,
            };
            Ok::<_, Error>((written, choice, timings))
        })?;
        output::warn_of_full_destinations(&written, task);
        let record = written.record.expect("a backup has a record");
        let ancestors = choice.as_ref().map_or(&[][..], |_| &self.inputs);
        let directories: Vec<_> = record.destinations.iter().map(|it| it.path.clone()).collect();
        object_lock::prolong(
            &directories,
            ancestors,
            self.placement.as_ref().map(Placement::repository),
            task,
        );
        object_lock::warn_of_locked_share(&record, task);
        match &self.placement {
            Some(placement) => placement.conclude(&record, task),
            None => mention_missing_wal(&record, task),
        }
        let ancestors = Ancestors::read(ancestors, task);
        task.tell_all(&ancestors.warnings(&take.writing));
        let circumstances =
            output.circumstances(tree, &record.destinations, activity(&record, take, limit));
        // Only with parity can a destination have been dropped.
        let own = match record.parity() {
            0 => record.spare_destinations(),
            _ => Margin::of(&task.disk, &record, &directories).survives,
        };
        Ok(Taken {
            survivable_losses: ancestors.survivable_losses().map_or(own, |theirs| own.min(theirs)),
            change_reason: choice.map(|choice| choice.reason),
            ancestor_copies: ancestors.fewer_copies(&take.writing),
            bottleneck: bottleneck::judge(timings, task.began, circumstances),
            record,
        })
    }
}

/// Outside a repository, only the user knows where the WAL goes.
fn mention_missing_wal(record: &Record, task: &Task) {
    if record.origin.cluster.as_ref().is_none_or(|facts| facts.wal_included) {
        return;
    }
    match Provenance::of(record).and_then(|recorded| recorded.archives) {
        Some(false) => task.warn(
            WarningCode::NoWal, message!("the backup has no WAL, and the server does not archive any\ndetail: Unless you keep its WAL in another way, this backup cannot be restored."),
        ),
        _ => task.notice(message!("with -X none, a restore needs this backup's WAL from your archive")),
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
            fail!(
                Refused,
                "{:?} did not arrive as the server's manifest describes it\nhint: Check the network, and take the backup again.",
                file.path
            );
        }
    }
    Ok(())
}

fn activity(record: &Record, take: &TakeOptions, limit: Option<&RateLimit>) -> Activity {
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
