//! Asking a server, at the end of its backup, what `check` cannot see in the repository.

use std::path::PathBuf;

use jiff::Timestamp;
use store::internal::{ServerStatus, resolve};

use crate::Task;
use crate::context::NamedCluster;
use crate::preparation::PushCommand;
use crate::session::Session;

/// A standby is stale if it has nowhere to get WAL from, has lost the primary that it should stream
/// from, or does not replay what it has. Only a privileged role sees `primary_conninfo`; any other
/// can tell it by `received`, which is set from the first attempt to stream.
const QUERY: &str = "
    SELECT CASE WHEN current_setting('archive_mode') <> 'off' THEN current_setting('archive_command') ELSE '' END,
           coalesce(last_failed_time > coalesce(last_archived_time, '-infinity')
                    AND last_failed_time > pg_postmaster_start_time(), false)::text,
           CASE WHEN pg_is_in_recovery() THEN greatest(received, replayed) END,
           CASE WHEN NOT pg_is_in_recovery() THEN NULL
                WHEN NOT EXISTS (SELECT FROM pg_stat_wal_receiver WHERE coalesce(status, 'streaming') = 'streaming')
                     AND (current_setting('restore_command') = ''
                          OR coalesce((SELECT setting <> '' FROM pg_settings WHERE name = 'primary_conninfo'),
                                      received IS NOT NULL))
                  OR received - replayed > 2 * pg_size_bytes(current_setting('wal_segment_size'))
                  OR received > replayed AND (pg_is_wal_replay_paused() OR current_setting('recovery_min_apply_delay') <> '0')
                THEN (extract(epoch FROM greatest(pg_last_xact_replay_timestamp(), checkpoint_time)) * 1000)::bigint END,
           coalesce(last_archived_time > pg_conf_load_time(), false)::text
    FROM pg_stat_archiver, pg_control_checkpoint(),
         pg_last_wal_receive_lsn() received, pg_last_wal_replay_lsn() replayed";

/// For a backup into `outputs`. Gives nothing if the server does not tell, which fails no backup.
pub fn standing(session: &Session<'_>, outputs: &[PathBuf]) -> Option<ServerStatus> {
    let row = session.row(QUERY).inspect_err(|error| {
        session.task.step(format!("could not ask how the archiver stands: {error}"));
    });
    let row = row.ok()?;
    let command = String::from_utf8_lossy(row.bytes(0)?);
    Some(ServerStatus {
        archives_here: pushes_to(&command, outputs, session.task),
        has_untried_command: !command.is_empty() && !row.parse::<bool>(4).ok()?,
        archiver_fails: row.parse(1).ok()?,
        received: row.parse(2).ok(),
        stale_since: row.parse(3).ok().and_then(|time| Timestamp::from_millisecond(time).ok()),
    })
}

/// Whether an `archive_command` is known to be a `wal-push` into the repository that `outputs` lie in.
pub fn pushes_to(command: &str, outputs: &[PathBuf], task: &Task) -> bool {
    let holds = |member: &PathBuf| outputs.iter().any(|output| output.starts_with(member));
    let is_here =
        |member: &PathBuf| holds(member) || resolve(&task.disk, member).is_ok_and(|it| holds(&it));
    let real = |file: &PathBuf| resolve(&task.disk, file).unwrap_or(file.clone());
    let is_named = |push: &PushCommand| {
        task.context.cluster.as_ref().is_some_and(|ours| {
            let file = real(&ours.file.clone().unwrap_or(NamedCluster::USUAL_FILE.into()));
            push.members.is_empty()
                && push.cluster.as_ref() == Some(&ours.name)
                && push.config.as_ref().is_none_or(|theirs| real(theirs) == file)
        })
    };
    PushCommand::all_in(command)
        .iter()
        .any(|push| push.members.iter().any(is_here) || is_named(push))
}
