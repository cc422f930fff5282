//! `pbackup combine --into-repo`: a new full backup of a repository, without the server.

use std::collections::BTreeSet;

use store::internal::{GivenUp, require_fit};
use store::repository::{ListedBackup, Purpose};
use store::{BackupId, Format};

use super::CombineOptions;
use crate::options::{CopyMethod, WriteOptions};
use crate::output::Output;
use crate::preparation::Edits;
use crate::rebuild::{self, Rebuilt, Request};
use crate::repository::{self, Inputs, Locked};
use crate::{Result, Task, object_lock};

pub(super) fn run(combine: &CombineOptions, task: &Task) -> Result<Rebuilt> {
    let name = match &combine.backups[..] {
        _ if !combine.writing.outputs.is_empty() => fail!(Usage, "give either -o or --into-repo"),
        _ if combine.writing.format.is_some_and(|it| it != Format::Striped)
            || combine.no_manifest =>
        {
            fail!(
                Usage,
                "a repository holds only the striped format\nhint: Leave out -F and --no-manifest."
            )
        }
        _ if matches!(combine.method, CopyMethod::Clone | CopyMethod::Link)
            || combine.trust_inputs =>
        {
            fail!(
                Usage,
                "--into-repo checks what it reads, and shares blocks where it can\nhint: Leave out --clone, --link and --trust-inputs."
            )
        }
        [name] if !repository::is_path(name) => name,
        _ => fail!(Usage, "with --into-repo, name one backup, by its id or as latest"),
    };
    let purpose = if combine.dry_run { Purpose::Read } else { Purpose::Take };
    let locked = Locked::open(&combine.repository, purpose, task)?;
    // An absent member may have a newer backup, and would get no share of this one.
    locked.repository.require_all()?;
    let (chosen, mut survey) = (locked.choose(name, task)?, locked.survey(task)?);
    let mut writing = like_chain(&combine.writing, chosen, &locked)?;
    let is_same = |it: &ListedBackup| {
        it.is_full() && it.record.state_id == chosen.record.state_id && has_form(it, &writing)
    };
    let done = survey.settle(
        |planner| {
            let sound = planner.backups().iter().filter(|it| planner.problem(**it).is_none());
            Ok(sound.copied().find(|it| is_same(locked.listed(*it))))
        },
        |_, found| Vec::from_iter(*found),
    )?;
    let done = done.map(|backup| locked.listed(backup));
    let id = BackupId::generate();
    let folders = locked.repository.backup_folders();
    writing.outputs = folders.iter().map(|folder| folder.join(id.as_str())).collect();
    Output::validate(&writing, Format::Striped, task)?;
    if let Some(source) = locked.repository.source()? {
        require_fit(&locked.repository, &source, !writing.recipients.is_empty())?;
    }
    let is_given_up = survey.facts.given_up.contains(&GivenUp::Backup(chosen.id().clone()));
    // Otherwise no rule would ever let the new one go.
    if is_given_up && !combine.dry_run && done.is_none() {
        GivenUp::Backup(id.clone()).write(&locked.repository)?;
        task.notice(message!(
            "{} was given up with its timeline, and so is the new backup\nhint: To keep that, hold it before the next `pbackup expire`.",
            chosen.id()
        ));
    }
    let request = Request {
        writing,
        dry_run: combine.dry_run || done.is_some(),
        debug: combine.debug,
        manifest: true,
        placement: Some(id),
        ..Request::default()
    };
    let (path, done) = (done.unwrap_or(chosen).path().to_owned(), done.map(|it| it.record.clone()));
    drop(survey);
    let inputs = Inputs::chosen(path, &combine.search, locked);
    let chain = rebuild::open(&inputs, &request, task)?;
    // The archive has the WAL that a backup lacks, as it has for the chain.
    let edits = Edits { judges_wal: true, ..Edits::default() };
    let rebuilt = rebuild::write(&chain, &inputs, &request, edits, None, task)?;
    if let Some(record) = &rebuilt.record {
        let directories = Vec::from_iter(record.destinations.iter().map(|it| it.path.clone()));
        let repository = inputs.locked.as_ref().map(|locked| &locked.repository);
        object_lock::prolong(&directories, &[], repository, task);
    }
    Ok(Rebuilt { record: rebuilt.record.clone().or(done), ..rebuilt })
}

fn has_form(ListedBackup { record, .. }: &ListedBackup, writing: &WriteOptions) -> bool {
    let keys = BTreeSet::from_iter(writing.recipients.iter().map(ToString::to_string));
    record.compression.parse().ok() == writing.compression
        && (record.copies, record.parity()) == (writing.copies, writing.parity)
        && BTreeSet::from_iter(record.recipients.iter().cloned()) == keys
}

/// A forgotten flag must not cost the encryption or the parity. The codec is that of the chain's
/// full backup, whose frames can then be used again.
fn like_chain(
    asked: &WriteOptions,
    newest: &ListedBackup,
    locked: &Locked,
) -> Result<WriteOptions> {
    let (mut writing, backups) = (asked.clone(), &locked.inventory.backups);
    let ancestors = std::iter::successors(Some(newest), |it| Some(&backups[it.parent?]));
    let full = ancestors.last().unwrap_or(newest);
    writing.format = Some(Format::Striped);
    writing.compression = asked.compression.or(full.record.compression.parse().ok());
    if asked.recipients.is_empty() {
        let recorded = newest.record.recipients.iter().map(|key| key.parse());
        writing.recipients = recorded.collect::<Result<_, _>>().map_err(|why| {
            error!(
                Refused,
                "could not use the keys of {}: {why}\nhint: Give --encrypt-to.",
                newest.id()
            )
        })?;
    }
    if (asked.copies, asked.parity) == (1, 0) {
        (writing.copies, writing.parity) = (newest.record.copies, newest.record.parity());
    }
    Ok(writing)
}
