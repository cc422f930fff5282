//! The settings that last until recovery has ended.
//!
//! They lie in `postgresql.auto.conf`, which a server reads on any layout. The last of them is a
//! `recovery_end_command` that removes them all, so that no later backup or standby inherits one.
//! It needs only the shell's tools, since it must work on any host that the directory gets to.

use std::os::unix::ffi::OsStrExt;

use postgres::internal::{assignment, has_minimal_wal};
use postgres::relation::{Fork, RelationFile};
use postgres::{BLOCK_BYTES, config, control};
use store::repository::{Presence, Repository};
use store::{Area, Backup, SourceKind};

use super::edits::Edited;
use super::inherited::Inheritance;
use super::settings::RoleSettings;
use super::{Preparation, ReplayPlan, Role, TargetAction};
use crate::configuration::AUTO;
use crate::history::{RecoveryEnd, Target, TargetTimeline};
use crate::refusal::Refusal;
use crate::shell::quoted_for_server;
use crate::{Result, Warning, WarningCode};

/// What the source's own recovery may have left in a file that we do not write, with the value
/// that undoes it. The server refuses an empty target after one that is set, so these come first.
const RESETS: [(&str, &str); 8] = [
    ("recovery_target", ""),
    ("recovery_target_time", ""),
    ("recovery_target_lsn", ""),
    ("recovery_target_name", ""),
    ("recovery_target_xid", ""),
    ("recovery_target_inclusive", "on"),
    ("recovery_min_apply_delay", "0"),
    ("archive_cleanup_command", ""),
];
const END_COMMAND: &str = "recovery_end_command";
const END_COMMAND_START: &str = "{ sed -E '/^(recovery_target[a-z_]*|";
/// PostgreSQL 15 cuts a longer command short.
const COMMAND_BYTES_MAX: usize = 1000;
/// For the same reason. `expire` takes the oldest first.
const EXPECTED_RUNS_MAX: usize = 4;
/// Before a line of the source that does not fit into that command. `ALTER SYSTEM` drops comments,
/// so this is only second best.
const SET_ASIDE: &str = "#after recovery: ";
/// The special space of the one page of a sequence.
const SEQUENCE_END: [u8; 8] = [0x17, 0x17, 0, 0, 0, 0, 0, 0];
const HEADING: &[u8] = b"# Added by pbackup restore.\n";

/// How the restored server recovers.
pub(super) struct Recovery {
    /// Whether it waits at the end of its WAL.
    is_standby: bool,
    /// Whether it is to end with the backup, only because its WAL does.
    pub ends_with_its_wal: bool,
    settings: RoleSettings,
}

impl Recovery {
    /// Gives nothing if the server starts as its stopped source would have.
    pub fn plan(
        job: &Preparation<'_>,
        inheritance: &Inheritance<'_>,
        warnings: &mut Vec<Warning>,
    ) -> Result<Option<Self>> {
        let (options, plan) = (job.options, job.replay.map(|replay| &replay.plan));
        let end = match (plan, options.target.clone()) {
            (Some(plan), _) => plan.end.clone(),
            (None, Some(Target::Immediate)) => RecoveryEnd::EndOfBackup,
            (None, target) => target.map_or(RecoveryEnd::EndOfWal, RecoveryEnd::Awaiting),
        };
        if job.backup.origin().kind == SourceKind::Stopped
            && !stopped_cluster_recovers(job, &end, warnings)?
        {
            return Ok(None);
        }
        let mut recovery = Self {
            is_standby: options.role == Role::Standby,
            ends_with_its_wal: false,
            settings: RoleSettings::default(),
        };
        for (name, value) in RESETS.iter().filter(|(name, _)| inheritance.may_have(name)) {
            recovery.settings.set(name, value);
        }
        // Some records change a page without an image of it, and would find a hole.
        if !options.databases.is_empty() {
            recovery.settings.set("ignore_invalid_pages", "on");
        }
        let repository = job.repository.filter(|_| plan.is_none_or(|plan| plan.uses_archive));
        let action = match plan {
            Some(plan) if plan.stops_instead => TargetAction::Shutdown,
            _ => options.action(),
        };
        // A target needs a record after it. Without one the server fails, even at its promotion.
        let ends_by_itself = end == RecoveryEnd::EndOfBackup
            && repository.is_none()
            && !options.has_own_wal_source()
            && match job.backup.origin().kind {
                SourceKind::Standby => job.backup.record().is_some(),
                kind => kind == SourceKind::Stopped,
            };
        let has_no_other =
            !recovery.is_standby && !job.has_wal_source() && job.backup.record().is_some();
        recovery.ends_with_its_wal = ends_by_itself || end == RecoveryEnd::EndOfWal && has_no_other;
        if ends_by_itself {
            recovery.is_standby = action != TargetAction::Promote;
            recovery.settings.set("primary_conninfo", "");
        }
        let command = restore_command(job, repository, recovery.is_standby);
        recovery.settings.set("restore_command", command);
        recovery.settings.set("recovery_target_timeline", timeline(job));
        if !ends_by_itself {
            recovery.set_end(job, inheritance, end, action);
        }
        Ok(Some(recovery))
    }

    fn set_end(
        &mut self,
        job: &Preparation<'_>,
        inheritance: &Inheritance<'_>,
        end: RecoveryEnd,
        action: TargetAction,
    ) {
        let is_exclusive = match end {
            RecoveryEnd::Awaiting(_) => job.options.is_exclusive(),
            _ => matches!(end, RecoveryEnd::Before(_)),
        };
        let (name, value) = match end {
            RecoveryEnd::EndOfWal => return,
            RecoveryEnd::EndOfBackup | RecoveryEnd::Awaiting(Target::Immediate) => {
                ("recovery_target", "immediate".into())
            }
            RecoveryEnd::After(lsn)
            | RecoveryEnd::Before(lsn)
            | RecoveryEnd::Awaiting(Target::Lsn(lsn)) => ("recovery_target_lsn", lsn.to_string()),
            RecoveryEnd::Awaiting(Target::Time(time)) => {
                ("recovery_target_time", time.strftime("%Y-%m-%d %H:%M:%S%.6f+00").to_string())
            }
            RecoveryEnd::Awaiting(Target::Name(name)) => ("recovery_target_name", name),
            RecoveryEnd::Awaiting(Target::Xid(xid)) => ("recovery_target_xid", xid.to_string()),
        };
        self.settings.set(name, value);
        if is_exclusive {
            self.settings.set("recovery_target_inclusive", "off");
        }
        let word = match action {
            TargetAction::Pause => "pause",
            TargetAction::Promote => "promote",
            TargetAction::Shutdown => "shutdown",
        };
        self.settings.set("recovery_target_action", word);
        // Without it, the server would stop in place of pausing.
        if action == TargetAction::Pause && inheritance.present.is_on("hot_standby") == Some(false)
        {
            self.settings.set("hot_standby", "on");
        }
        if job.replay.is_some_and(|replay| !replay.can_read_ahead) {
            self.settings.set("recovery_prefetch", "off");
        }
    }
}

/// Recovery empties unlogged tables, so a stopped cluster has none without a reason.
fn stopped_cluster_recovers(
    job: &Preparation<'_>,
    end: &RecoveryEnd,
    warnings: &mut Vec<Warning>,
) -> Result<bool> {
    let (role, plan) = (job.options.role, job.replay.map(|replay| &replay.plan));
    let replays = role == Role::Standby
        || match end {
            RecoveryEnd::EndOfBackup => false,
            RecoveryEnd::EndOfWal => plan.map_or(job.has_wal_source(), |plan| plan.has_commits),
            _ => true,
        };
    let control = job.backup.find(Area::Data, control::PATH.as_ref()).expect("it is a cluster");
    if has_minimal_wal(&job.backup.read_small(control, BLOCK_BYTES)?) {
        let facts = job.backup.origin().cluster.as_ref().expect("it is a cluster");
        return if replays { Err(Refusal::MinimalWal(facts.start_lsn).into()) } else { Ok(false) };
    }
    let empties = has_unlogged_rows(job.backup);
    // On its source's timeline, it would be taken for its source.
    let recovers = replays || plan.is_some() && (job.options.archives() || !empties);
    if recovers && empties && role != Role::Standby {
        let text = message!(
            "recovery empties the unlogged tables that this backup of a stopped cluster holds\nhint: To keep their rows, restore a copy with --target-immediate."
        );
        let code = WarningCode::UnloggedEmptied;
        warnings.push(Warning { code, message: text, needs_a_person: !replays });
    }
    Ok(recovers)
}

/// An unlogged relation has an init fork, which recovery puts in place of the main one.
fn has_unlogged_rows(backup: &Backup) -> bool {
    backup.items().iter().filter(|item| item.entry.area == Area::Data).any(|item| {
        let (path, empty_bytes) = (&item.entry.path, item.entry.size());
        let is_init = RelationFile::parse(path).filter(|file| file.relation.fork == Fork::Init);
        is_init.is_some_and(|file| {
            let main = path.with_file_name(file.relation.number.to_string());
            backup.restored_size(&main).is_ok_and(|bytes| bytes > Some(empty_bytes))
                || backup.read_small(item, BLOCK_BYTES).is_ok_and(|it| it.ends_with(&SEQUENCE_END))
        })
    })
}

/// A standby goes on following promotions. Any other server stays on the history that was checked.
fn timeline(job: &Preparation<'_>) -> String {
    let facts = job.backup.origin().cluster.as_ref().expect("it is a cluster");
    let follows = job.options.role == Role::Standby || job.has_wal_source();
    let chosen = match (job.replay, job.options.timeline) {
        (Some(replay), _) if replay.plan.follows_promotions => return "latest".into(),
        (Some(replay), _) => replay.plan.last_timeline,
        (None, Some(TargetTimeline::Number(timeline))) => timeline,
        (None, None | Some(TargetTimeline::Latest)) if follows => return "latest".into(),
        (None, _) => facts.last_range().map_or(facts.timeline, |range| range.timeline),
    };
    // A number would need its history file.
    if chosen == facts.timeline { "current".into() } else { chosen.to_string() }
}

/// Unless the configuration names them, every member is, so that any one of them can be missed later without hiding the others.
fn restore_command(
    job: &Preparation<'_>,
    repository: Option<&Repository>,
    is_standby: bool,
) -> Vec<u8> {
    // A server ends on a new timeline only if it has an archive, be it an empty one.
    let Some(repository) = repository else { return if is_standby { "" } else { "false" }.into() };
    let quoted = |path: &std::path::Path| quoted_for_server(path.as_os_str().as_bytes());
    let (program, cluster) = (&job.task.context.program, job.task.context.cluster.as_ref());
    // A private server may run as a user who cannot read the configuration.
    let cluster = cluster.filter(|_| !job.options.is_private);
    let mut words = match cluster {
        Some(cluster) => vec![cluster.command_for_server(program, "wal-get")],
        None => vec![quoted(program), b"wal-get".into()],
    };
    words.extend(is_standby.then(|| b"--standby".into()));
    for member in repository.members() {
        match member.presence {
            Presence::GivenUp => words.extend(["--without".into(), quoted(&member.path)]),
            _ if cluster.is_some() => {}
            _ => words.extend(["--repo".into(), quoted(&member.path)]),
        }
    }
    for settings in job.task.settings_of(repository) {
        if cluster.is_none_or(|it| !it.names_storage) {
            words.extend(["--storage".into(), quoted_for_server(settings.to_string().as_bytes())]);
        }
    }
    if !is_standby && repository.present().any(blockio::is_object) {
        words.push(b"--wait 5min".into());
    }
    // Without a target, the server would take a lost segment for the end of the archive.
    let unbounded = job.replay.filter(|it| !is_standby && it.plan.end == RecoveryEnd::EndOfWal);
    for (first, last) in unbounded.into_iter().flat_map(ReplayPlan::runs).take(EXPECTED_RUNS_MAX) {
        words.push(format!("--expect {first}..{last}").into());
    }
    let keys = job.task.keys.files().iter().filter(|_| cluster.is_none_or(|it| !it.names_keys));
    words.extend(keys.flat_map(|file| ["--identity".into(), quoted(file)]));
    words.push(b"%f %p".into());
    words.join(&b' ')
}

/// Writes `postgresql.auto.conf`, and the file that starts recovery.
pub(super) fn write(
    recovery: Option<&Recovery>,
    kept: &RoleSettings,
    inheritance: &Inheritance<'_>,
    edited: &mut Edited<'_>,
) {
    let passing = recovery.iter().flat_map(|recovery| &recovery.settings.lines);
    let passing: Vec<_> = passing.filter(|(name, _)| !kept.has(name)).collect();
    let is_passing = |name: &str| {
        recovery.is_some() && name == END_COMMAND || passing.iter().any(|(other, _)| other == name)
    };
    let (mut text, mut afterwards) = (Vec::new(), Vec::new());
    let was_recovering = inheritance.source_auto.get(END_COMMAND).unwrap_or_default();
    let was_recovering = was_recovering.as_bytes().starts_with(END_COMMAND_START.as_bytes());
    for line in inheritance.auto.split_inclusive(|byte| *byte == b'\n') {
        let name = assignment(line).map(|(name, _)| String::from_utf8_lossy(name).to_lowercase());
        let bare = line.strip_prefix(b"# ").unwrap_or(line);
        let is_ours = line == HEADING
            || line.starts_with(SET_ASIDE.as_bytes())
            || bare.starts_with(b"recovery_target")
            || was_recovering
                && [END_COMMAND, "restore_command"]
                    .iter()
                    .any(|it| bare.starts_with(it.as_bytes()));
        match name {
            _ if is_ours => {}
            Some(name) if kept.has(&name) => text.extend([b"# ", line].concat()),
            Some(name) if is_passing(&name) => afterwards.push(line.to_vec()),
            _ => text.extend(line),
        }
    }
    text.extend(HEADING);
    let lines =
        kept.lines.iter().filter(|(name, _)| !is_passing(name)).chain(passing.iter().copied());
    text.extend(lines.flat_map(|(name, value)| config::line(name, value)));
    if let Some(recovery) = recovery {
        let own = kept
            .lines
            .iter()
            .find(|(name, _)| name == END_COMMAND)
            .map(|(_, command)| &command[..]);
        let names = passing.iter().map(|(name, _)| name.as_str());
        let command = end_command(names, &mut afterwards, own);
        text.extend(afterwards.iter().flat_map(|line| [SET_ASIDE.as_bytes(), line].concat()));
        text.extend(config::line(END_COMMAND, &command));
        let signal = if recovery.is_standby { "standby.signal" } else { "recovery.signal" };
        edited.put(signal, Vec::new());
    }
    edited.put(AUTO, text);
}

/// Removes the settings with these `names`, puts back the source's `lines`, and runs the user's `own`.
/// Leaves in `lines` those that it has no room for.
fn end_command<'n>(
    names: impl Iterator<Item = &'n str>,
    lines: &mut Vec<Vec<u8>>,
    own: Option<&[u8]>,
) -> Vec<u8> {
    let names: Vec<_> = names.filter(|name| !name.starts_with("recovery_target")).collect();
    let start = format!(
        "{END_COMMAND_START}{}) *=/d; s/^{SET_ASIDE}//' {AUTO}",
        [&names[..], &[END_COMMAND]].concat().join("|")
    );
    // The server discards a file of that name, which `ALTER SYSTEM` writes too.
    let end = format!("; }} >{AUTO}.tmp && sync {AUTO}.tmp && mv {AUTO}.tmp {AUTO} && sync .");
    let end = [end.as_bytes(), &own.map(|own| [b"; ", own].concat()).unwrap_or_default()].concat();
    let mut command = start.into_bytes();
    lines.retain(|line| {
        let step =
            [&b" && printf '%%s\\n' "[..], &quoted_for_server(line.trim_ascii_end())].concat();
        let fits = command.len() + step.len() + end.len() <= COMMAND_BYTES_MAX;
        if fits {
            command.extend(step);
        }
        !fits
    });
    [command, end].concat()
}
