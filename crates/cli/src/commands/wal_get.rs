//! `pbackup wal-get`: one file for a recovering server, and the next ones in the background.

use std::path::Path;

use anyhow::{Context as _, Result, bail};
use blockio::{Durability, Mode, StagedFile};
use engine::internal::WarningCode;
use serde_json::json;
use store::Error;
use store::repository::RepositoryError;

use crate::args::WalGet;
use crate::context::Context;
use crate::repo;
use crate::spool::{self, Spool};
use crate::ui::Report;

/// Whether it is one of the two names under which a server asks for a file.
pub fn is_recovery_path(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name == "RECOVERYXLOG" || name == "RECOVERYHISTORY")
}

pub fn run(get: &WalGet, context: &Context) -> Result<Report> {
    if get.fill_spool {
        // It is only ever a saving. And a postmaster that is process 1 takes a failed orphan for a crash.
        let _ = repo::open(&get.repo, context)
            .and_then(|repository| spool::fill(get, &repository, context));
        return Ok(Report::default());
    }
    match fetch(get, context) {
        Err(error) if get.standby && is_outage(&error) => {
            context.console.warn(WarningCode::MemberAbsent, format!("{error:#}"));
            Ok(miss(format!("{} cannot be fetched now", get.name)))
        }
        result => result,
    }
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

fn fetch(get: &WalGet, context: &Context) -> Result<Report> {
    let (repository, name) = (repo::open(&get.repo, context)?, &get.name);
    let is_for_server = is_recovery_path(&get.path);
    let spool = Spool::of(get.path.parent().unwrap_or(Path::new("")), &context.disk);
    let size = repository
        .wal_segment_size()
        .unwrap_or(None)
        .filter(|_| is_for_server && name.is_segment() && get.ahead > 0);
    let was_ready = size.is_some() && spool.deliver(name, &get.path);
    if !was_ready {
        let found = repository
            .archive()
            .get(name, |warning| context.console.warn(WarningCode::WalCopyDamaged, warning));
        let Some((_, content)) = found.with_context(|| format!("could not fetch {name}"))? else {
            if name.is_segment() && get.expect.iter().any(|range| range.contains(name)) {
                bail!(
                    "{name} was in the archive at the restore, and is gone, perhaps expired; restore again"
                );
            }
            // Recovery ends with a miss, so nothing is left behind.
            if is_for_server {
                spool.remove();
            }
            return Ok(miss(format!("{name} is not in the archive")));
        };
        // The server syncs what it keeps.
        let staged = StagedFile::with_content(
            &context.disk,
            &get.path,
            file_mode(&get.path, context),
            &content,
        )?;
        staged.publish(Durability::None)?;
    }
    if let Some(size) = size
        && let Err(error) = spool.keep_filled(get, size, &repository, &context.keys)
    {
        context.console.warn(WarningCode::FetchAhead, format!("could not fetch ahead: {error:#}"));
    }
    let mut report = Report::default();
    report.extend(json!({"name": name.as_str(), "was_ready": was_ready}));
    Ok(report)
}

/// That of the other files in the directory of `path`, in a cluster.
fn file_mode(path: &Path, context: &Context) -> Mode {
    spool::permissions(path.parent().unwrap_or(path), &context.disk).file()
}
