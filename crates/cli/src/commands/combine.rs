//! `pbackup combine`: from a chain into a full backup, or the bare tree of an ordinary directory.

use std::time::Instant;

use anyhow::{Result, bail};
use engine::internal::{Edits, WarningCode};
use store::{Backup, Format};

use crate::args::{Combine, CopyMethod, Usage};
use crate::context::Context;
use crate::output::Output;
use crate::rebuild::{self, Request};
use crate::repo::Inputs;
use crate::ui::{Report, units};

pub fn run(combine: &Combine, context: &Context) -> Result<Report> {
    let began = Instant::now();
    let output = Output::validate(&combine.writing, Format::Plain, context)?;
    check_flags(combine, output.format)?;
    output.require_outside_backups(context)?;
    let inputs = Inputs::find(&combine.backups, &combine.repo, &combine.search, context)?;
    let request = Request {
        writing: combine.writing.clone(),
        method: combine.method(),
        trust_inputs: combine.trust_inputs,
        temp_dir: combine.temp_dir.clone(),
        dry_run: combine.dry_run,
        debug: combine.debug,
        manifest: !combine.no_manifest,
        jobs: combine.jobs.count(),
    };
    let chain = rebuild::open(&inputs, &request, context)?;
    let writing = &combine.writing;
    if chain.members().iter().any(Backup::is_encrypted) && writing.encryption.recipients.is_empty()
    {
        if writing.outputs.iter().any(|path| blockio::is_object(path)) {
            bail!("the backup is encrypted, and what goes to S3 would not be; give --encrypt-to");
        }
        if writing.format.is_some_and(|format| format != Format::Plain) {
            context
                .console
                .warn(WarningCode::Unencrypted, "the backup is encrypted, and the output is not");
        }
    }
    let mut report =
        rebuild::write(&chain, &inputs, &request, Edits::default(), None, context, began)?;
    let verb = if combine.dry_run { "Would combine" } else { "Combined" };
    let backups = units::count(chain.members().len() as u64, "backup");
    report.headline(format!("{verb} {backups} into {}.", units::path(&writing.outputs[0])));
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
