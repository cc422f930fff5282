//! `pbackup combine`: from a chain into a full backup, or the bare tree of an ordinary directory.

mod content;
mod method;
mod tree;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail};
use serde_json::json;
use store::sink::{Contents, Overwriting, Written};
use store::{Access, Backup, BackupId, Chain, Format, Origin, Place};

use self::content::Copying;
use self::method::Method;
pub use self::tree::Edits;
use self::tree::Planned;
use super::damage;
use crate::args::{Combine, CopyMethod, Usage};
use crate::bottleneck::{self, Activity};
use crate::context::Context;
use crate::output::{self, Output, Tree};
use crate::pipeline::{self, Setup};
use crate::repo::Inputs;
use crate::ui::{Report, units};

pub fn run(combine: &Combine, context: &Context) -> Result<Report> {
    let began = Instant::now();
    check_flags(combine, Output::validate(&combine.writing, Format::Plain, context)?.format)?;
    let inputs = Inputs::find(&combine.backups, &combine.repo, &combine.search, context)?;
    let chain = open(&inputs, combine, context)?;
    let writing = &combine.writing;
    if chain.members().iter().any(Backup::is_encrypted) && writing.encryption.recipients.is_empty()
    {
        if writing.outputs.iter().any(|path| blockio::is_object(path)) {
            bail!("the backup is encrypted, and what goes to S3 would not be; give --encrypt-to");
        }
        if writing.format.is_some_and(|format| format != Format::Plain) {
            context.console.warn("the backup is encrypted, and the output is not");
        }
    }
    write(&chain, &inputs, combine, Edits::default(), context, began)
}

/// If the chain cannot be opened, the error lists all that is lost.
pub fn open(inputs: &Inputs, combine: &Combine, context: &Context) -> Result<Chain> {
    let temp_dir = combine.temp_dir.clone().unwrap_or_else(std::env::temp_dir);
    let opener = inputs
        .opener(if combine.dry_run { Access::Plan } else { Access::Read { temp_dir } }, context);
    Chain::open(&opener, &inputs.paths).map_err(|error| {
        let Some(remains) = damage::remains(&error, &opener) else { return error.into() };
        let find =
            |progress: &_| damage::in_backup(&remains, combine.jobs.count(), progress, context);
        let losses = context.console.track(find).unwrap_or_default();
        let problems = losses.into_values().chain([error.to_string()]);
        damage::listing(problems.collect(), &[remains])
    })
}

/// Writes the chain's tree, changed by `edits`.
pub fn write(
    chain: &Chain,
    inputs: &Inputs,
    combine: &Combine,
    edits: Edits,
    context: &Context,
    began: Instant,
) -> Result<Report> {
    let output = &Output::new(&combine.writing, Format::Plain);
    let delta = edits.is_delta.then(|| Overwriting {
        cluster: chain.newest().cluster().map(|cluster| cluster.control.system_identifier),
        cleared: edits.cleared.clone(),
    });
    let brings_wal = edits.brings_wal;
    let origin = origin(chain, output)?;
    if origin.cluster.is_none() && output.format == Format::Tar {
        bail!(Usage(
            "an ordinary directory cannot be stored as tar; use -F plain or -F striped".into()
        ));
    }
    for location in
        chain.newest().created_tablespaces()?.iter().filter(|_| output.format == Format::Plain)
    {
        if let Some(folder) = output::occupied_folder(location, chain.newest(), context)?
            && !edits.cleared.contains(&context.disk.canonicalize(&folder)?)
        {
            return Err(output::occupied(&folder));
        }
    }
    let planned = Planned::new(chain, output, combine, edits)?;
    let inputs: Vec<_> =
        chain.members().iter().flat_map(Backup::directories).chain(inputs.members()).collect();
    let tree = Tree {
        id: BackupId::generate(),
        delta: delta.as_ref(),
        source: origin.kind,
        permissions: origin.permissions,
        tablespaces: &output::tablespaces(chain.newest().items().iter().map(|item| &item.entry)),
        inputs: &inputs,
        jobs: combine.jobs.count(),
        manifest: !combine.no_manifest,
        copies_in_kernel: method::copies_in_kernel(combine, chain, context)?,
    };
    if combine.dry_run {
        output.check(&tree, context)?;
        method::check_inputs(combine, &planned)?;
        let copying = Copying::new(Method::copy(), false, combine, context);
        planned.files().try_for_each(|file| copying.open(file).map(drop))?;
        copying.require_whole(chain)?;
        copying.warn(chain, &origin, brings_wal);
        return Ok(report(chain, &origin, &planned, None, combine, began));
    }

    let sink = output.create(&tree, context)?;
    let method = Method::probe(combine, &planned, &*sink, &tree, context)?;
    let stores_hashes =
        output.format != Format::Plain && chain.members().iter().any(Backup::has_hashes);
    let copying = Copying::new(method, stores_hashes, combine, context);
    let (written, timings) = context.console.track(|progress| {
        let algorithm = combine.writing.manifest_checksums;
        let setup =
            Setup { sink: &*sink, stop: &context.stop, progress, jobs: tree.jobs, algorithm };
        let (entries, (), timings) =
            pipeline::run(setup, |pipeline| planned.feed(&copying, pipeline))?;
        copying.require_whole(chain)?;
        context.console.step("making the output durable");
        let state_id = Some(chain.newest().state_id());
        anyhow::Ok((sink.commit(Contents { entries, origin: origin.clone(), state_id })?, timings))
    })?;
    output::warn_of_full_destinations(&written, context);
    copying.warn(chain, &origin, brings_wal);
    let outcome = Some((&written, &copying.method));
    let mut report = report(chain, &origin, &planned, outcome, combine, began);
    let activity = Activity::Combine {
        shares_blocks: combine.method() != CopyMethod::Copy || delta.is_some(),
    };
    let circumstances = output.circumstances(&tree, &written.destinations, activity);
    bottleneck::describe(timings, began, circumstances, &mut report);
    Ok(report)
}

fn check_flags(combine: &Combine, format: Format) -> Result<(), Usage> {
    let problem = match combine.method() {
        _ if combine.writing.compress.is_some_and(|spec| spec.is_on_server()) => {
            "no server takes part; leave out \"server-\""
        }
        _ if format == Format::Plain => return Ok(()),
        _ if combine.no_manifest => {
            "--no-manifest needs -F plain: the other formats cannot be read without it"
        }
        CopyMethod::Clone | CopyMethod::Link => "--clone and --link need -F plain",
        CopyMethod::Copy | CopyMethod::CopyFileRange => return Ok(()),
    };
    Err(Usage(problem.into()))
}

/// That of the newest backup, as a full one.
fn origin(chain: &Chain, output: &Output<'_>) -> Result<Origin> {
    // What was wrong with the source of any member may be in the result.
    let alarms: BTreeSet<_> =
        chain.members().iter().flat_map(|member| &member.origin().alarms).collect();
    let alarms = alarms.into_iter().take(1000).cloned().collect();
    let mut origin = Origin { parent: None, alarms, ..chain.newest().origin().clone() };
    let created = chain.newest().created_tablespaces()?;
    let is_unasked = |location: &&PathBuf| output.mapped(location) != Some(location);
    if let Some(location) =
        created.iter().find(is_unasked).filter(|_| output.format == Format::Plain)
    {
        bail!(
            "the backup's WAL creates a tablespace at {location:?}, and recovery would write into that very directory, whatever -T says; where no live cluster uses it, confirm with -T {location:?}={location:?}"
        );
    }
    if let Some(facts) = &mut origin.cluster {
        facts.created_tablespaces = created.into_iter().map(Place).collect();
    }
    Ok(origin)
}

/// `outcome` is absent after a dry run.
fn report(
    chain: &Chain,
    origin: &Origin,
    planned: &Planned<'_>,
    outcome: Option<(&Written, &Method)>,
    combine: &Combine,
    began: Instant,
) -> Report {
    let (files, bytes) = planned.size();
    let backups = units::count(chain.members().len() as u64, "backup");
    let verb = if outcome.is_some() { "Combined" } else { "Would combine" };
    let text = format!("{verb} {backups} into {}.\n", units::path(&combine.writing.outputs[0]));
    let mut report = Report { text, ..Report::default() };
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
        "inputs": chain.members().iter().map(|member| member.path().to_string_lossy()).collect::<Vec<_>>(),
        "dry_run": combine.dry_run,
        "files": files,
        "bytes": bytes,
        "unverified_bytes": chain.members().iter().map(Backup::unverified_bytes).sum::<u64>(),
    }));
    if let Some((written, method)) = outcome {
        method.describe(combine, written.traffic, bytes, &mut report);
        report.time(bytes, began.elapsed().as_secs_f64());
    }
    report
}
