//! From a chain of backups into one tree: the work that `combine`, `restore` and `drill` share.
//!
//! A [`Request`] says how to write, and [`Edits`] how the result is to differ from the backup.
//! `tree` plans every entry, `method` tries the way of copying, and `content` feeds the pipeline.

mod content;
mod discard;
mod method;
mod tablespaces;
mod tree;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail};
use engine::internal::{Clearance, Edits, Prepared};
use serde_json::json;
use store::internal::Provenance;
use store::sink::{Contents, Written};
use store::{Access, Backup, BackupId, Chain, Format, Origin, Place};

use self::content::Copying;
use self::discard::Discard;
use self::method::Method;
use self::tree::Planned;
use crate::args::{CopyMethod, Usage, Writing};
use crate::bottleneck::{self, Activity};
use crate::context::Context;
use crate::damage;
use crate::output::{self, Output, Tree};
use crate::pipeline::{self, Setup};
use crate::repo::Inputs;
use crate::ui::{Report, units};

/// Of all members together, so that a record stays small.
const ALARMS_MAX: usize = 1000;

pub struct Request {
    pub writing: Writing,
    pub method: CopyMethod,
    pub trust_inputs: bool,
    pub temp_dir: Option<PathBuf>,
    pub dry_run: bool,
    pub debug: bool,
    /// Whether the output is a backup.
    pub manifest: bool,
    pub jobs: usize,
}

impl Request {
    /// For a plain tree that is no backup.
    pub fn bare(
        writing: Writing,
        method: CopyMethod,
        temp_dir: Option<PathBuf>,
        jobs: usize,
    ) -> Self {
        Self {
            writing,
            method,
            temp_dir,
            jobs,
            trust_inputs: false,
            dry_run: false,
            debug: false,
            manifest: false,
        }
    }
}

/// If the chain cannot be opened, the error lists all that is lost.
pub fn open(inputs: &Inputs, request: &Request, context: &Context) -> Result<Chain> {
    let temp_dir = request.temp_dir.clone().unwrap_or_else(std::env::temp_dir);
    let opener = inputs
        .opener(if request.dry_run { Access::Plan } else { Access::Read { temp_dir } }, context);
    Chain::open(&opener, &inputs.paths).map_err(|error| {
        let Some(remains) = damage::remains(&error, &opener) else { return error.into() };
        let find = |progress: &_| damage::in_backup(&remains, request.jobs, progress, context);
        let losses = context.console.track(find).unwrap_or_default();
        let problems = losses.into_values().chain([error.to_string()]);
        damage::listing(problems.collect(), &[remains])
    })
}

/// Like [`write()`], with all that a restore does before and after.
pub fn restore(
    chain: &Chain,
    inputs: &Inputs,
    request: &Request,
    prepared: &mut Prepared,
    context: &Context,
    began: Instant,
) -> Result<Report> {
    let (edits, is_real) = (std::mem::take(&mut prepared.edits), !request.dry_run);
    is_real.then(|| prepared.become_owner(context.for_engine())).transpose()?;
    let report = write(chain, inputs, request, edits, Some(prepared), context, began)?;
    is_real.then(|| prepared.finish(context.for_engine())).transpose()?;
    Ok(report)
}

/// Writes the chain's tree, changed by `edits`. The report lacks its headline.
pub fn write(
    chain: &Chain,
    inputs: &Inputs,
    request: &Request,
    edits: Edits,
    prepared: Option<&Prepared>,
    context: &Context,
    began: Instant,
) -> Result<Report> {
    let (output, newest) = (&Output::new(&request.writing, Format::Plain), chain.newest());
    let delta = prepared.and_then(Prepared::clearance).map(Clearance::overwriting);
    let (judges_wal, origin) = (edits.judges_wal, origin(chain, output)?);
    if output.format == Format::Plain {
        tablespaces::require_places(newest, &origin, output, &edits.cleared, context)?;
    }
    let planned = Planned::new(chain, output, request, edits)?;
    let inputs: Vec<_> =
        chain.members().iter().flat_map(Backup::directories).chain(inputs.members()).collect();
    let tree = Tree {
        id: BackupId::generate(),
        delta,
        source: origin.kind,
        permissions: origin.permissions,
        tablespaces: &newest.tablespaces(),
        inputs: &inputs,
        jobs: request.jobs,
        manifest: request.manifest,
        copies_in_kernel: method::copies_in_kernel(request, chain, context)?,
    };
    if request.dry_run {
        output.check(&tree, context)?;
        method::check_inputs(request, &planned)?;
        let copying = Copying::new(Method::copy(), false, request, context);
        planned.files().try_for_each(|file| copying.open(file).map(drop))?;
        copying.require_whole(chain)?;
        copying.warn(chain, &origin, judges_wal);
        return Ok(report(chain, &origin, &planned, None, request, began));
    }

    if let Some(prepared) = prepared.filter(|_| delta.is_some()) {
        output.check(&tree, context)?;
        check_all(chain, &planned, request, context)?;
        prepared.begin(context.for_engine())?;
    }
    let mut sink = output.create(&tree, context)?;
    if let Some(provenance) = newest.record().and_then(Provenance::of) {
        sink.record_provenance(provenance.clone());
    }
    let method = Method::probe(request, &planned, &*sink, &tree, context)?;
    let stores_hashes =
        output.format != Format::Plain && chain.members().iter().any(Backup::has_hashes);
    let copying = Copying::new(method, stores_hashes, request, context);
    let (written, timings) = context.console.track(|progress| {
        let algorithm = request.writing.manifest_checksums;
        let setup =
            Setup { sink: &*sink, stop: &context.stop, progress, jobs: tree.jobs, algorithm };
        let (entries, (), timings) =
            pipeline::run(setup, |pipeline| planned.feed(&copying, pipeline))?;
        copying.require_whole(chain)?;
        context.console.phase("making the output durable");
        let state_id = Some(newest.state_id());
        anyhow::Ok((sink.commit(Contents { entries, origin: origin.clone(), state_id })?, timings))
    })?;
    output::warn_of_full_destinations(&written, context);
    copying.warn(chain, &origin, judges_wal);
    let outcome = Some((&written, &copying.method));
    let mut report = report(chain, &origin, &planned, outcome, request, began);
    let shares_blocks = request.method != CopyMethod::Copy || delta.is_some();
    let circumstances =
        output.circumstances(&tree, &written.destinations, Activity::Combine { shares_blocks });
    bottleneck::describe(timings, began, circumstances, &mut report);
    Ok(report)
}

/// Reads all that is to be written. A damaged backup must not cost a copy that is whole.
fn check_all(
    chain: &Chain,
    planned: &Planned<'_>,
    request: &Request,
    context: &Context,
) -> Result<()> {
    let copying = Copying::new(Method::copy(), false, request, context);
    context.console.track(|progress| {
        context.console.phase("checking the backup before anything is changed");
        let (stop, algorithm) = (&context.stop, request.writing.manifest_checksums);
        let setup = Setup { sink: &Discard, stop, progress, jobs: request.jobs, algorithm };
        pipeline::run(setup, |pipeline| planned.feed(&copying, pipeline))
    })?;
    copying.require_whole(chain)
}

/// That of the newest backup, as a full one.
fn origin(chain: &Chain, output: &Output<'_>) -> Result<Origin> {
    // What was wrong with the source of any member may be in the result.
    let alarms: BTreeSet<_> =
        chain.members().iter().flat_map(|member| &member.origin().alarms).collect();
    let alarms = alarms.into_iter().take(ALARMS_MAX).cloned().collect();
    let mut origin = Origin { parent: None, alarms, ..chain.newest().origin().clone() };
    match &mut origin.cluster {
        Some(facts) => {
            facts.created_tablespaces =
                chain.newest().created_tablespaces()?.into_iter().map(Place).collect()
        }
        None if output.format == Format::Tar => {
            bail!(Usage(
                "an ordinary directory cannot be stored as tar; use -F plain or -F striped".into()
            ))
        }
        None => {}
    }
    Ok(origin)
}

/// `outcome` is absent after a dry run.
fn report(
    chain: &Chain,
    origin: &Origin,
    planned: &Planned<'_>,
    outcome: Option<(&Written, &Method)>,
    request: &Request,
    began: Instant,
) -> Report {
    let (files, bytes) = planned.size();
    let mut report = Report::default().answering_if(request.dry_run);
    for (index, member) in chain.members().iter().enumerate() {
        report.row(
            if index == 0 { "from" } else { "" },
            format!("{} ({})", units::path(member.path()), member.format()),
        );
    }
    report.origin(origin);
    match outcome.and_then(|(written, _)| written.record.as_ref()) {
        Some(record) => report.storage(record),
        None => report
            .row("size", format!("{} in {}", units::bytes(bytes), units::count(files, "file"))),
    }
    report.extend(json!({
        "inputs": chain.members().iter().map(|member| units::absolute(member.path())).collect::<Vec<_>>(),
        "dry_run": request.dry_run,
        "files": files,
        "bytes": bytes,
        "unverified_bytes": chain.members().iter().map(Backup::unverified_bytes).sum::<u64>(),
    }));
    if let Some((written, method)) = outcome {
        method.describe(request, written.traffic, bytes, &mut report);
        report.time(bytes, began.elapsed().as_secs_f64());
    }
    report
}
