//! `pbackup init`: a new repository, or more members for one.

use std::path::PathBuf;

use store::repository::Repository;

use super::{Needs, perform};
use crate::options::{RepositoryOptions, check_output};
use crate::owner::Ownership;
use crate::repository::{self, RepositoryStatus};
use crate::{Context, Result, Task};

/// What [`init`] makes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InitOptions {
    /// A new or empty directory on each mount, or an address such as `s3://BUCKET/PREFIX`.
    pub directories: Vec<PathBuf>,
    /// The repository to add them to. Its absent members in `without` are given up for good, unless
    /// this is an `upgrade`.
    pub add_to: RepositoryOptions,
    /// Raises the repository to format version 2, which filtered WAL needs and release 1 refuses.
    /// `directories` are then members of one that exists.
    pub upgrade: bool,
}

impl InitOptions {
    /// For a new repository.
    pub fn new(directories: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        let directories = directories.into_iter().map(Into::into).collect();
        Self { directories, add_to: RepositoryOptions::default(), upgrade: false }
    }
}

/// Makes a repository for the backups and the WAL of one source, or adds members to one.
pub fn init(options: &InitOptions, context: &Context) -> Result<RepositoryStatus> {
    perform(context, Needs::default(), |task| run(options, task))
}

fn run(init: &InitOptions, task: &Task) -> Result<RepositoryStatus> {
    if init.directories.is_empty() {
        fail!(Usage, "name a directory for the repository");
    }
    if init.upgrade {
        return upgrade(init, task);
    }
    if init.add_to.members.is_empty() && !init.add_to.without.is_empty() {
        fail!(Usage, "--without needs --add-to or --upgrade");
    }
    for directory in &init.directories {
        check_output(directory)?;
        let model = init.add_to.members.first().unwrap_or(directory);
        let ownership = Ownership::like(model, None, std::slice::from_ref(directory), &task.disk)?;
        if ownership.is_roots() {
            task.notice(message!(
                "root owns {directory:?}\nhint: For a server to archive there, give it to the server's user with chown -R."
            ));
        }
        ownership.apply(&task.disk)?;
    }
    let repository = match &init.add_to.members[..] {
        [] => Repository::create(&task.disk, &init.directories)?,
        _ => repository::add_members(&init.add_to, &init.directories, task)?,
    };
    Ok(RepositoryStatus::of(&repository))
}

fn upgrade(init: &InitOptions, task: &Task) -> Result<RepositoryStatus> {
    if !init.add_to.members.is_empty() {
        fail!(Usage, "give either --upgrade or --add-to");
    }
    let options = RepositoryOptions { members: init.directories.clone(), ..init.add_to.clone() };
    Ok(RepositoryStatus::of(&repository::open_to_write(&options, task)?.upgrade()?))
}
