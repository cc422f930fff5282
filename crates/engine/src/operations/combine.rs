//! `pbackup combine`: from a chain into a full backup, or the bare tree of an ordinary directory.

mod into_repository;

use std::path::PathBuf;

use store::{Backup, Format};

use super::{Leftovers, Needs, perform};
use crate::options::{CopyMethod, RepositoryOptions, WriteOptions};
use crate::output::Output;
use crate::preparation::Edits;
use crate::rebuild::{self, Rebuilt, Request};
use crate::repository::Inputs;
use crate::{Context, Result, Task, WarningCode};

/// What [`combine`] joins, and how.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct CombineOptions {
    /// The chain, oldest first; or only its newest backup. Paths, or ids in `repository`.
    pub backups: Vec<PathBuf>,
    /// Where the ids are looked up.
    pub repository: RepositoryOptions,
    /// More places to look for destinations and parents that have moved.
    pub search: Vec<PathBuf>,
    /// How the full backup is stored.
    pub writing: WriteOptions,
    /// How its bytes get there.
    pub method: CopyMethod,
    /// Leaves what is shared or linked unread, and derives its checksum from the stored one.
    pub trust_inputs: bool,
    /// Writes no `backup_manifest`, so that the output can only be started.
    pub no_manifest: bool,
    /// Checks the chain and plans every file, but writes nothing.
    pub dry_run: bool,
    /// Stores the result in `repository`, unless that has a full backup of this state. What
    /// `writing` leaves at its default is as in the chain.
    pub into_repository: bool,
    #[doc(hidden)]
    pub debug: bool,
}

/// Joins a chain of backups into a full one, as pg_combinebackup does.
pub fn combine(options: &CombineOptions, context: &Context) -> Result<Rebuilt> {
    let needs = Needs { leaves: Leftovers::Nothing, ..Needs::default() };
    perform(context, needs, |task| run(options, task))
}

fn run(combine: &CombineOptions, task: &Task) -> Result<Rebuilt> {
    if combine.into_repository {
        return into_repository::run(combine, task);
    }
    let output = Output::validate(&combine.writing, Format::Plain, task)?;
    check_flags(combine, output.format)?;
    output.require_outside_backups(task)?;
    let inputs = Inputs::find(&combine.backups, &combine.repository, &combine.search, task)?;
    let request = Request {
        writing: combine.writing.clone(),
        method: combine.method,
        trust_inputs: combine.trust_inputs,
        dry_run: combine.dry_run,
        debug: combine.debug,
        manifest: !combine.no_manifest,
        placement: None,
    };
    let chain = rebuild::open(&inputs, &request, task)?;
    let writing = &combine.writing;
    if chain.backups().iter().any(Backup::is_encrypted) && writing.recipients.is_empty() {
        if writing.outputs.iter().any(|path| blockio::is_object(path)) {
            fail!(
                Refused,
                "the backup is encrypted, and what goes to remote storage would not be\nhint: To encrypt it, give --encrypt-to."
            );
        }
        if writing.format.is_some_and(|format| format != Format::Plain) {
            task.warn(
                WarningCode::Unencrypted,
                message!("the backup is encrypted, and the output is not"),
            );
        }
    }
    rebuild::write(&chain, &inputs, &request, Edits::default(), None, task)
}

fn check_flags(combine: &CombineOptions, format: Format) -> Result<()> {
    match combine.method {
        _ if combine.backups.is_empty() => fail!(Usage, "name a backup"),
        _ if combine.writing.compression.is_some_and(|spec| spec.is_on_server()) => {
            fail!(
                Usage,
                "there is no server to compress the output\nhint: In -Z, leave out \"server-\"."
            )
        }
        _ if format == Format::Plain => Ok(()),
        _ if combine.no_manifest => {
            fail!(
                Usage,
                "--no-manifest needs -F plain\ndetail: The other formats cannot be read without their manifest."
            )
        }
        CopyMethod::Clone | CopyMethod::Link => fail!(Usage, "--clone and --link need -F plain"),
        CopyMethod::Copy | CopyMethod::CopyFileRange => Ok(()),
    }
}
