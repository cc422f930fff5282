//! What `--repo` means for a `take`: where the backup goes, and what it builds on.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use jiff::Timestamp;
use store::repository::{Inventory, Purpose, Source};
use store::{BackupId, Format};

use crate::args::{Take, Usage};
use crate::context::Context;
use crate::repo::{self, Locked};
use crate::source::Parent;
use crate::ui::units;

/// A nightly job never starts on the same second, which must not make a week eight days.
const PUNCTUALITY: f64 = 0.98;

/// `-o` wins over PBACKUP_REPO.
pub fn is_for_repository(take: &Take) -> Result<bool, Usage> {
    let (has_repo, has_outputs) = (!take.repo.repo.is_empty(), !take.writing.outputs.is_empty());
    let problem = match (has_repo, has_outputs) {
        (false, false) => "name a directory to write with -o, or a repository with --repo",
        (true, true) if take.repo.is_on_command_line() => {
            "give either -o or --repo; in a repository, pbackup names the backup"
        }
        (_, true) if take.full_every.is_some() => "--full-every needs --repo",
        (_, true) => return Ok(false),
        _ if take.writing.format.is_some_and(|format| format != Format::Striped) => {
            "a repository holds only the striped format; leave out -F"
        }
        _ => return Ok(true),
    };
    Err(Usage(problem.into()))
}

/// The same command with paths for its outputs and its parent, and the lock that it needs.
pub fn in_repository(
    take: &Take,
    id: &BackupId,
    source: &Source,
    root: Option<&Path>,
    context: &Context,
) -> Result<(Take, Locked)> {
    let locked = Locked::open(&take.repo, Purpose::Take, context)?;
    let (repository, mut placed) = (&locked.repository, take.clone());
    let folders = repository.backup_folders();
    if let Some(inside) =
        folders.iter().find(|folder| root.is_some_and(|root| folder.starts_with(root)))
    {
        bail!(
            "the repository {:?} lies inside the source; keep it on another disk",
            inside.parent().unwrap_or(inside)
        );
    }
    repository.bind(source)?;
    repository.admit_encryption(!take.writing.encryption.recipients.is_empty())?;
    locked.alarm_absences(context);
    placed.writing.outputs = folders.iter().map(|folder| folder.join(id.as_str())).collect();
    if (folders.len() + 1..=repository.members().len()).contains(&take.writing.copies) {
        placed.writing.copies = folders.len();
        context
            .console
            .alarm(format!("this backup has only {} of the copies asked for", folders.len()));
    }
    placed.search.directories.splice(0..0, folders);
    placed.incremental = match take.incremental.as_deref() {
        None => None,
        Some(name) => {
            let is_automatic = repo::selector(name).is_automatic();
            placed.may_be_full = is_automatic;
            let chosen = match locked.select(name) {
                Ok(index) => {
                    parent(index, &locked.inventory, is_automatic, &placed, source, context)
                }
                Err(_) if is_automatic => Err("the repository has no backup to build on".into()),
                Err(error) => return Err(error),
            };
            chosen
                .inspect_err(|why| {
                    context.console.notice(format!("taking a full backup, because {why}"))
                })
                .ok()
        }
    };
    Ok((placed, locked))
}

/// The path of the backup at `index`, or why the new one is better full.
fn parent(
    index: usize,
    inventory: &Inventory,
    is_automatic: bool,
    take: &Take,
    source: &Source,
    context: &Context,
) -> Result<PathBuf, String> {
    let held = &inventory.backups[index];
    let full = &inventory.backups[inventory.chain(index).last().unwrap_or(index)];
    let age = Timestamp::now().duration_since(full.started()).as_secs_f64();
    if take.full_every.is_some_and(|every| age >= every.as_secs_f64() * PUNCTUALITY) {
        return Err(format!("the last one is {} old", units::duration(age)));
    }
    if is_automatic {
        match Parent::open(held.path(), source, take, context) {
            Err(error) => return Err(format!("{} is no usable parent: {error:#}", held.id())),
            Ok(parent) if !parent.is_sound() => {
                return Err(format!("an ancestor of {} is damaged", held.id()));
            }
            Ok(_) if !inventory.may_be_parent(index) => {
                return Err("the chain is as long as it may be".into());
            }
            Ok(_) => {}
        }
    }
    Ok(held.path().to_owned())
}
