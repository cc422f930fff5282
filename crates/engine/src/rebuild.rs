//! From a chain of backups into one tree: the work that `combine` and every restore share.
//!
//! A [`Request`] says how to write, and [`Edits`] how the result is to differ from the backup.
//! `tree` plans every entry, `method` tries the way of copying, and `content` feeds the pipeline.

mod content;
mod method;
mod tablespaces;
mod tree;

use std::collections::BTreeSet;
use std::path::PathBuf;

use postgres::checksum::Algorithm;
use store::internal::{Provenance, thinning_chains};
use store::sink::{Contents, Discard};
use store::{Access, Backup, BackupId, Chain, Format, Origin, Place, Record};

use self::content::Copying;
pub use self::method::Copied;
use self::method::Method;
use self::tree::Planned;
use crate::bottleneck::{self, Activity, Bottleneck};
use crate::deletion::Clearance;
use crate::options::{CopyMethod, RestoreOptions, WriteOptions};
use crate::output::{self, Output, Tree};
use crate::pipeline::{self, Setup};
use crate::preparation::{Edits, Prepared};
use crate::repository::Inputs;
use crate::{Error, Message, Result, Task, damage};

/// Of all backups together, so that a record stays small.
const ALARMS_MAX: usize = 1000;

#[derive(Default)]
pub struct Request {
    pub writing: WriteOptions,
    pub method: CopyMethod,
    pub trust_inputs: bool,
    pub dry_run: bool,
    pub debug: bool,
    /// Whether the output is a backup.
    pub manifest: bool,
    /// Present if that is one more backup of the repository.
    pub placement: Option<BackupId>,
}

/// The tree that was made of a chain of backups, or that a dry run would have made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rebuilt {
    /// The chain, oldest first.
    pub inputs: Vec<(PathBuf, Format)>,
    /// What it was taken from.
    pub origin: Origin,
    /// Present if the output is a backup.
    pub record: Option<Record>,
    /// How many files it has.
    pub files: u64,
    /// Their size.
    pub bytes: u64,
    /// What was read from the inputs and had no checksum.
    pub unverified_bytes: u64,
    /// Which way the bytes went, and what held them up. Absent after a dry run.
    pub written: Option<(Copied, Bottleneck)>,
}

impl Request {
    /// For a plain tree that is no backup, and so needs no checksums for a manifest.
    pub fn for_restore(options: &RestoreOptions) -> Self {
        let writing = WriteOptions {
            outputs: vec![options.output.clone()],
            manifest_checksums: Algorithm::None,
            durability: options.durability,
            ..WriteOptions::default()
        };
        Self { writing, method: options.method, dry_run: options.dry_run, ..Self::default() }
    }
}

/// If the chain cannot be opened, the error lists all that is lost.
pub fn open(inputs: &Inputs, request: &Request, task: &Task) -> Result<Chain> {
    let access = if request.dry_run { Access::Plan } else { task.read_access() };
    let opener = thinning_chains(inputs.opener(access, task));
    Chain::open(&opener, &inputs.paths).map_err(|error| {
        let Some(remains) = damage::remains(&error, &opener) else { return error.into() };
        let find = |progress: &_| damage::read_all(&remains, progress, task);
        let (losses, _) = task.track(find).unwrap_or_default();
        let problems = losses.into_values().chain([Message::of(&error)]);
        damage::listing(problems.collect(), &[remains])
    })
}

/// Writes the chain's tree, changed by `edits`.
pub fn write(
    chain: &Chain,
    inputs: &Inputs,
    request: &Request,
    edits: Edits,
    prepared: Option<&Prepared>,
    task: &Task,
) -> Result<Rebuilt> {
    let (output, newest) = (&Output::new(&request.writing, Format::Plain), chain.newest());
    let delta = prepared.and_then(|it| it.clearance.as_ref()).map(Clearance::overwriting);
    let (judges_wal, origin) = (edits.judges_wal, origin(chain, output)?);
    if output.format == Format::Plain {
        tablespaces::require_places(newest, &origin, output, &edits.cleared, task)?;
    }
    let is_hollow = edits.is_hollow;
    let planned = Planned::new(chain, output, request, edits)?;
    let placement = request.placement.as_ref();
    let members = inputs.members().into_iter().filter(|_| placement.is_none());
    let inputs: Vec<_> =
        chain.backups().iter().flat_map(Backup::directories).chain(members).collect();
    let tree = Tree {
        id: placement.map_or_else(BackupId::generate, BackupId::clone),
        delta,
        is_hollow,
        source: origin.kind,
        permissions: origin.permissions,
        tablespaces: &newest.tablespaces(),
        inputs: &inputs,
        jobs: task.jobs(),
        manifest: request.manifest,
        copies_in_kernel: method::copies_in_kernel(request, chain, task)?,
    };
    if request.dry_run {
        output.check(&tree, task)?;
        method::check_inputs(request, &planned)?;
        let copying = Copying::new(Method::copy(), false, request, task);
        planned.files().try_for_each(|file| copying.open(file).map(drop))?;
        copying.require_whole(chain)?;
        copying.warn(chain, &origin, judges_wal);
        return Ok(Rebuilt::planned(chain, origin, &planned));
    }

    if let Some(prepared) = prepared.filter(|_| delta.is_some()) {
        output.check(&tree, task)?;
        check_all(chain, &planned, request, task)?;
        prepared.begin(task)?;
    }
    let mut sink = output.create(&tree, task)?;
    if let Some(provenance) = newest.record().and_then(Provenance::of) {
        sink.record_provenance(provenance.clone());
    }
    let method = Method::probe(request, &planned, &*sink, &tree, task)?;
    let stores_hashes =
        output.format != Format::Plain && chain.backups().iter().any(Backup::has_hashes);
    let copying = Copying::new(method, stores_hashes, request, task);
    let (written, timings) = task.track(|progress| {
        let algorithm = request.writing.manifest_checksums;
        let setup = Setup { sink: &*sink, stop: &task.stop, progress, jobs: tree.jobs, algorithm };
        let (entries, (), timings) =
            pipeline::run(setup, |pipeline| planned.feed(|it| copying.job(it), pipeline))?;
        copying.require_whole(chain)?;
        task.phase("making the output durable");
        let state_id = Some(newest.state_id());
        Ok::<_, Error>((
            sink.commit(Contents { entries, origin: origin.clone(), state_id })?,
            timings,
        ))
    })?;
    output::warn_of_full_destinations(&written, task);
    copying.warn(chain, &origin, judges_wal);
    let shares_blocks = request.method != CopyMethod::Copy || delta.is_some();
    let circumstances =
        output.circumstances(&tree, &written.destinations, Activity::Combine { shares_blocks });
    let bottleneck = bottleneck::judge(timings, task.began, circumstances);
    let copied = copying.method.outcome(request, written.traffic, planned.size().1);
    let rebuilt = Rebuilt::planned(chain, origin, &planned);
    Ok(Rebuilt { record: written.record, written: Some((copied, bottleneck)), ..rebuilt })
}

/// Reads all that is to be written. A damaged backup must not cost a copy that is whole.
fn check_all(chain: &Chain, planned: &Planned<'_>, request: &Request, task: &Task) -> Result<()> {
    let copying = Copying::new(Method::copy(), false, request, task);
    task.track(|progress| {
        task.phase("checking the backup before anything is changed");
        let (stop, algorithm) = (&task.stop, request.writing.manifest_checksums);
        let setup = Setup { sink: &Discard, stop, progress, jobs: task.jobs(), algorithm };
        pipeline::run(setup, |pipeline| planned.feed(|it| copying.job(it), pipeline))
    })?;
    copying.require_whole(chain)
}

/// That of the newest backup, as a full one.
fn origin(chain: &Chain, output: &Output<'_>) -> Result<Origin> {
    // What was wrong with the source of any backup may be in the result.
    let alarms: BTreeSet<_> =
        chain.backups().iter().flat_map(|backup| &backup.origin().alarms).collect();
    let alarms = alarms.into_iter().take(ALARMS_MAX).cloned().collect();
    let mut origin = Origin { parent: None, alarms, ..chain.newest().origin().clone() };
    match &mut origin.cluster {
        Some(facts) => {
            facts.created_tablespaces =
                chain.newest().created_tablespaces()?.into_iter().map(Place).collect()
        }
        None if output.format == Format::Tar => {
            fail!(
                Usage,
                "an ordinary directory cannot be stored as tar\nhint: Use -F plain or -F striped."
            )
        }
        None => {}
    }
    Ok(origin)
}

impl Rebuilt {
    fn planned(chain: &Chain, origin: Origin, planned: &Planned<'_>) -> Self {
        let ((files, bytes), backups) = (planned.size(), chain.backups().iter());
        let inputs = backups.clone().map(|it| (it.path().to_owned(), it.format())).collect();
        let unverified_bytes = backups.map(Backup::unverified_bytes).sum();
        Self { inputs, origin, record: None, files, bytes, unverified_bytes, written: None }
    }
}
