//! `pbackup wal-get`: one file for a recovering server, and the next ones in the background.

use std::path::Path;

use anyhow::{Context as _, Result, bail};
use blockio::internal::Owner;
use blockio::{Durability, StagedFile, if_exists};
use engine::internal::WarningCode;
use serde_json::json;
use store::Error;
use store::repository::RepositoryError;

use crate::args::WalGet;
use crate::context::Context;
use crate::patience::{self, Tools};
use crate::repo;
use crate::spool::{self, Spool};
use crate::ui::Report;

/// Whether it is one of the two names under which a server asks for a file.
pub fn is_recovery_path(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name == "RECOVERYXLOG" || name == "RECOVERYHISTORY")
}

pub fn run(get: &WalGet, context: &Context) -> Result<Report> {
    let own = get.clone();
    Owner::inherit(get.path.parent().unwrap_or(Path::new("")), &context.disk);
    if get.fill_spool {
        // It is only ever a saving. And a postmaster that is process 1 takes a failed orphan for a crash.
        let _ = patience::persevere_for_server(context, move |tools| {
            spool::fill(&own, &repo::open_with(&own.repo, tools)?, &tools.disk)
        });
        return Ok(Report::default());
    }
    patience::persevere_for_server(context, move |tools| match fetch(&own, tools) {
        Err(error) if own.standby && is_outage(&error) => {
            tools.console.warn(WarningCode::MemberAbsent, format!("{error:#}"));
            Ok(miss(format!("{} cannot be fetched now", own.name)))
        }
        result => result,
    })
}

/// Whether the repository could not be reached. Nothing is known to be wrong with it.
fn is_outage(error: &anyhow::Error) -> bool {
    use RepositoryError::{Absent, NotFound};
    matches!(
        error.downcast_ref(),
        Some(Error::Io(_) | Error::Repository(NotFound { .. } | Absent { .. }))
    )
}

fn miss(message: String) -> Report {
    let mut report = Report::failed(message);
    report.is_routine = true;
    report
}

fn fetch(get: &WalGet, tools: &Tools) -> Result<Report> {
    let (repository, name) = (repo::open_with(&get.repo, tools)?, &get.name);
    let is_for_server = is_recovery_path(&get.path);
    let spool = Spool::of(get.path.parent().unwrap_or(Path::new("")), &tools.disk);
    let size = repository
        .wal_segment_size()
        .unwrap_or(None)
        .filter(|_| is_for_server && name.is_segment() && get.ahead > 0);
    let was_ready = size.is_some() && spool.deliver(name, &get.path);
    if !was_ready {
        let found = repository
            .archive()
            .get(name, |warning| tools.console.warn(WarningCode::WalCopyDamaged, warning));
        let Some((_, content)) = found.with_context(|| format!("could not fetch {name}"))? else {
            if name.is_segment() && get.expect.iter().any(|range| range.contains(name)) {
                bail!(
                    "{name} was in the archive at the restore, and is gone, perhaps expired; restore again"
                );
            }
            if is_for_server {
                spool.note_miss(name, &repository);
            }
            return Ok(miss(format!("{name} is not in the archive")));
        };
        deliver(&content, &get.path, tools)?;
    }
    if is_for_server {
        spool.note_delivery(name, &repository);
    }
    if let Some(size) = size
        && let Err(error) = spool.keep_filled(get, size, &repository, &tools.keys)
    {
        tools.console.warn(WarningCode::FetchAhead, format!("could not fetch ahead: {error:#}"));
    }
    let mut report = Report::default();
    report.extend(json!({"name": name.as_str(), "was_ready": was_ready}));
    Ok(report)
}

/// The server syncs what it keeps.
fn deliver(content: &[u8], path: &Path, tools: &Tools) -> blockio::Result<()> {
    let (disk, directory) = (&tools.disk, path.parent().unwrap_or(path));
    let mode = spool::permissions(directory, disk).file();
    if !is_recovery_path(path) {
        return StagedFile::with_content(disk, path, mode, content)?.publish(Durability::None);
    }
    // A shutdown kills us. With one name, the next fetch removes what that has left.
    let staging = path.with_added_extension("partial");
    if_exists(disk.remove_file(&staging))?;
    let staged = StagedFile::create(disk, path, mode)?;
    staged.file().write_all(content, 0).inspect_err(|_| _ = disk.remove_file(&staging))?;
    staged.publish(Durability::None)
}
