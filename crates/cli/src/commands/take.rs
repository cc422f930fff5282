//! `pbackup take`: from a source into a new backup.

mod placing;

use std::time::Instant;

use anyhow::{Result, bail};
use blockio::RateLimit;
use jiff::Timestamp;
use serde_json::json;
use store::sink::Contents;
use store::{BackupId, Format, Origin, Record, SourceKind};

use crate::args::{Checkpoint, Take, Usage};
use crate::bottleneck::{self, Activity};
use crate::context::Context;
use crate::output::{self, Output, Tree};
use crate::pipeline::{self, Setup};
use crate::source::{Choice, Parent, Reader, Source};
use crate::ui::Report;

pub fn run(take: &Take, context: &Context) -> Result<Report> {
    let (began, id) = (Instant::now(), BackupId::generate());
    if placing::is_for_repository(take)? {
        let source = Source::recognize(take, context)?;
        let (take, _locked) = placing::in_repository(take, &id, &source, context)?;
        return write(
            &take,
            &Output::new(&take.writing, Format::Striped, context)?,
            &source,
            id,
            began,
            context,
        );
    }
    let output = Output::new(&take.writing, Format::Striped, context)?;
    write(take, &output, &Source::recognize(take, context)?, id, began, context)
}

fn write(
    take: &Take,
    output: &Output<'_>,
    source: &Source,
    id: BackupId,
    began: Instant,
    context: &Context,
) -> Result<Report> {
    let started = Timestamp::now();
    if !source.is_cluster() && output.format != Format::Striped {
        bail!(Usage(format!(
            "{:?} is read as an ordinary directory, which only the striped format holds; leave out -F",
            take.directory
        )));
    }
    if output.format != Format::Plain && !take.writing.mappings.is_empty() {
        context
            .console
            .notice("-T applies only to -F plain; give it to `pbackup combine` when you restore");
    }
    let parent = take
        .incremental
        .as_ref()
        .map(|path| Parent::open(path, source, take, context))
        .transpose()?;
    let tablespaces = source.tablespaces(context)?;
    let mut inputs = source.directories(&tablespaces);
    inputs.extend(parent.iter().flat_map(|parent| parent.survey(context)));

    let ready = source.prepare(take, context)?;
    let (kind, permissions, jobs) = (ready.kind(), source.permissions(context)?, take.jobs.count());
    let (tablespaces, inputs) = (&tablespaces[..], &inputs[..]);
    let tree = Tree {
        id,
        source: kind,
        permissions,
        tablespaces,
        inputs,
        jobs,
        manifest: true,
        copies_in_kernel: false,
        delta: None,
    };
    let sink = output.create(&tree, context)?;
    let reader = Reader::new(source, kind, output.format, take, context)?;

    let (written, choice, timings) = context.console.track(|progress| {
        let algorithm = take.writing.manifest_checksums;
        let setup = Setup { sink: &*sink, stop: &context.stop, progress, jobs, algorithm };
        let (mut entries, outcome, timings) =
            pipeline::run(setup, |pipeline| ready.read(&reader, parent.as_ref(), pipeline))?;
        if output.format == Format::Plain {
            entries.iter_mut().for_each(|stored| output.relocate(&mut stored.cataloged.entry));
        }
        let origin = Origin {
            kind,
            path: source.root.clone(),
            label: take.label.clone(),
            started: Some(started),
            finished: Some(Timestamp::now()),
            permissions,
            cluster: outcome.cluster,
            parent: parent.as_ref().zip(outcome.choice.as_ref()).map(|(parent, choice)| {
                store::Parent {
                    state_id: parent.state_id(),
                    path: parent.path.clone(),
                    changes: choice.method,
                }
            }),
            alarms: reader.alarms(),
        };
        context.console.step("making the backup durable");
        anyhow::Ok((
            sink.commit(Contents { entries, origin, state_id: None })?,
            outcome.choice,
            timings,
        ))
    })?;
    output::warn_of_full_destinations(&written, context);
    let record = written.record.expect("a backup has a record");
    let activity = activity(&record, take, &reader);
    let mut report = report(&record, choice, began);
    let circumstances = output.circumstances(&tree, &record.destinations, activity);
    bottleneck::describe(timings, began, circumstances, &mut report);
    Ok(report)
}

fn activity(record: &Record, take: &Take, reader: &Reader<'_>) -> Activity {
    let Origin { kind, cluster, parent, .. } = &record.origin;
    let could_summarize = *kind != SourceKind::Stopped
        && cluster
            .as_ref()
            .is_some_and(|facts| facts.major.has_summaries() && facts.summary.is_none());
    Activity::Take {
        floor: reader.limit.as_ref().map(RateLimit::floor).unwrap_or_default(),
        spreads_checkpoint: take.checkpoint == Checkpoint::Spread,
        is_incremental: parent.is_some(),
        missed_summaries: could_summarize && parent.is_some(),
    }
}

fn report(record: &Record, choice: Option<Choice>, began: Instant) -> Report {
    let kind = if choice.is_some() { "Incremental" } else { "Full" };
    let mut report =
        Report { text: format!("{kind} backup {} is complete.\n", record.id), ..Report::default() };
    report.origin(&record.origin);
    if let Some(choice) = &choice {
        report.row("", format!("because {}", choice.reason));
    }
    let changes = choice.map(|choice| json!({"method": choice.method, "reason": choice.reason}));
    report.extend(json!({"changes": changes}));
    report.storage(record);
    report.time(record.bytes, began.elapsed().as_secs_f64());
    report
}
