//! What would keep a restored server from fetching or archiving its WAL, and is not ours to change.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;

use blockio::internal::{Owner, threads};
use blockio::is_object;
use nix::unistd::{Uid, User, getgrouplist, setfsgid, setfsuid};
use store::internal::Provenance;

use super::inherited::Inheritance;
use super::{Preparation, Role, archive_command};
use crate::configuration::is_on;
use crate::{Warning, WarningCode};

/// For a server that is to archive, and will not.
pub(super) fn archiving(job: &Preparation<'_>, inheritance: &Inheritance<'_>) -> Option<Warning> {
    let (options, Inheritance { values, present, .. }) = (job.options, inheritance);
    let is_replacement = options.role == Role::Replacement;
    let archived = job.backup.record().and_then(Provenance::of).and_then(|it| it.archives);
    // The WAL of a copy's backup can arrive once it begins to archive, as if another server sent it.
    let was_copy = inheritance.source_auto.is_of_copy();
    let is_expected = job
        .replay
        .is_some_and(|replay| replay.is_fed_by_primary || was_copy && !replay.files.is_empty());
    let given = options.setting("archive_mode").map(|mode| is_on(mode.as_bytes()));
    let mode = given.or(present.is_on("archive_mode"));
    let text = match (mode, archived) {
        _ if !options.archives() || given == Some(false) => return None,
        (Some(true), _) => {
            let command =
                present.get("archive_command").and_then(OsStr::to_str).unwrap_or_default();
            return archive_command::misfit(
                options.setting("archive_command").unwrap_or(command),
                job,
            );
        }
        _ if is_replacement && values.is_on("archive_mode") == Some(true) => {
            message!(
                "the server will read this host's configuration, which has archive_mode = off\ndetail: The source had archiving on.\nhint: Before you start the server, put the source's files back from saved-config in the data directory."
            )
        }
        // The source may have been a copy, or a standby that only took backups.
        (_, Some(false)) | (Some(false), None)
            if is_expected && (is_replacement || archived.is_some()) =>
        {
            message!(
                "the server of this backup had archive_mode = off, so this one will not archive its WAL either\nhint: Restore with --set archive_mode=on. If that server was a copy, see postgresql.auto.conf for what else is off."
            )
        }
        _ => return None,
    };
    Some(Warning::new(WarningCode::NotArchiving, text))
}

/// For a backup that cannot become consistent.
pub(super) fn lack_of_wal(job: &Preparation<'_>) -> Option<Warning> {
    let facts = job.backup.origin().cluster.as_ref().filter(|facts| !facts.wal_included)?;
    let text = message!(
        "the backup holds no WAL\ndetail: To start, it needs {} to {} from your archive.\nhint: Give --repo, or --set restore_command=…",
        facts.start_lsn,
        facts.end_lsn
    );
    let has_source = job.repository.is_some() || job.options.has_own_wal_source();
    (!has_source).then(|| Warning::new(WarningCode::NoWal, text))
}

/// For what root has named in `restore_command`, and the server's user cannot reach.
pub(super) fn access(job: &Preparation<'_>, owner: Owner) -> Option<Warning> {
    job.replay.filter(|replay| replay.plan.uses_archive)?;
    let user = User::from_uid(Uid::from_raw(owner.user)).ok()??;
    let groups = getgrouplist(&CString::new(user.name.clone()).ok()?, user.gid).ok()?;
    let members = job.repository?.present().filter(|member| !is_object(member));
    let files = job.task.keys.files().iter().chain([&job.task.context.program]);
    let mut needed = files.map(PathBuf::as_path).chain(members);
    // The kernel knows ACLs too. The change of user holds for this thread only.
    let closed = std::thread::scope(|scope| {
        let thread = threads::spawn_scoped(scope, || {
            setfsuid(user.uid);
            needed.find(|path| {
                groups.iter().all(|group| {
                    setfsgid(*group);
                    File::open(path).is_err_and(|it| it.kind() == ErrorKind::PermissionDenied)
                })
            })
        });
        thread.ok()?.join().ok()?
    })?;
    let text = message!(
        "recovery needs {closed:?}, which the user {} cannot reach\nhint: Give that user access before you start the server.",
        user.name
    );
    Some(Warning::new(WarningCode::PathMissing, text))
}
