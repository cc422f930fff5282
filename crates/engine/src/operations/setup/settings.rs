//! Which settings of a server have to change, so that it archives into the repository.

use std::path::{Path, PathBuf};

use store::internal::resolve;

use super::{FILE_BYTES_MAX, SetupOptions};
use crate::Result;
use crate::context::NamedCluster;
use crate::preparation::PushCommand;
use crate::session::Session;
use crate::source::pushes_to;

/// What people put there so that archiving can later be turned on without a restart.
const PLACEHOLDERS: [&str; 7] = ["", "true", "/bin/true", "/usr/bin/true", ":", "cd .", "exit 0"];

pub struct SettingChange {
    pub name: &'static str,
    pub value: String,
}

/// How archiving stands once the changes are made.
#[derive(Clone, PartialEq, Eq)]
pub enum Archiving {
    Works,
    NeedsRestart,
    /// This setting has another tool's, which stays.
    OtherTool(&'static str),
    /// The changes are not ours to make.
    ByPatroni,
    /// The same, since `ALTER SYSTEM` is off, or the server's command line outranks it.
    ByHand,
}

pub struct SettingsPlan {
    pub changes: Vec<SettingChange>,
    pub archiving: Archiving,
    /// No backup can be taken before a restart.
    pub has_minimal_wal: bool,
    /// Whether it has `archive_mode = off`.
    pub is_off: bool,
    /// Whether its `archive_command` is for this repository already.
    pub is_ours: bool,
}

/// One row of `pg_settings`.
struct PresentSetting {
    name: String,
    value: String,
    is_pending: bool,
    is_on_command_line: bool,
}

impl SettingsPlan {
    pub(super) fn new(session: &Session<'_>, options: &SetupOptions) -> Result<Self> {
        // With archiving off, only `reset_val` shows the command.
        let rows = session.rows(
            "SELECT name, reset_val, pending_restart::text, (source = 'command line')::text FROM pg_settings
             WHERE name IN ('wal_level', 'archive_mode', 'archive_command', 'archive_library', 'summarize_wal', 'allow_alter_system', 'config_file')",
        )?;
        let parse = |row: &postgres::connection::Row| {
            let value = String::from_utf8_lossy(row.bytes(1).unwrap_or_default()).into();
            Result::<_>::Ok(PresentSetting {
                name: row.parse(0)?,
                value,
                is_pending: row.parse(2)?,
                is_on_command_line: row.parse(3)?,
            })
        };
        let all = rows.iter().map(parse).collect::<Result<Vec<_>>>()?;
        let find = |name: &str| all.iter().find(|setting| setting.name == name);
        let value = |name: &str| find(name).map_or("", |setting| setting.value.trim());
        let (task, command) = (session.task, value("archive_command"));
        let cluster = task.context.cluster.as_ref().expect("it is being set up");
        let wanted =
            [cluster.command_for_server(&task.context.program, "wal-push"), b" %p".into()].concat();
        let wanted = String::from_utf8(wanted).map_err(|_| {
            error!(Refused, "the path of pbackup or of its configuration is not UTF-8")
        })?;
        let pushes = PushCommand::all_in(command);
        let lost = pushes
            .iter()
            .filter(|push| push.cluster.as_ref() == Some(&cluster.name))
            .find_map(|push| push.lost_configuration(task));
        // One that cannot work any more is replaced unasked, unless it does something else too.
        let is_stale = lost.is_some() && !command.contains(['&', '|', ';', '\n']);
        let real = |file: PathBuf| resolve(&task.disk, &file).unwrap_or(file);
        let own_file = real(cluster.file.clone().unwrap_or(NamedCluster::USUAL_FILE.into()));
        let is_ours = !is_stale
            && lost.is_none_or(|file| real(file) == own_file)
            && pushes_to(command, &options.members, task);
        let other = match value("archive_library") {
            "" => (!is_ours && !is_stale && !PLACEHOLDERS.contains(&command))
                .then_some("archive_command"),
            _ => Some("archive_library"),
        };
        let staying = other.filter(|_| !options.replaces_archive_command);
        let (has_minimal_wal, is_off) =
            (value("wal_level") == "minimal", value("archive_mode") == "off");
        let next = session.rows("SELECT lower(setting) FROM pg_file_settings WHERE lower(name) = 'wal_level' ORDER BY seqno DESC LIMIT 1")?;
        let follows_file = !find("wal_level").is_some_and(|it| it.is_on_command_line);
        if !has_minimal_wal
            && follows_file
            && next.first().and_then(|row| row.bytes(0)) == Some(b"minimal")
        {
            fail!(
                Refused,
                "wal_level becomes minimal at the next restart, and with archiving the server would not start then\nhint: Set it to replica."
            );
        }
        let changes = [
            ("wal_level", "replica", has_minimal_wal),
            ("archive_library", "", staying.is_none() && other == Some("archive_library")),
            (
                "archive_command",
                &wanted,
                staying.is_none()
                    && command != wanted
                    && (!is_ours || options.replaces_archive_command),
            ),
            ("archive_mode", "on", staying.is_none() && is_off),
            ("summarize_wal", "on", value("summarize_wal") == "off" && !has_minimal_wal),
        ];
        let due = changes
            .into_iter()
            .filter(|(name, _, is_due)| *is_due && !find(name).is_some_and(|it| it.is_pending));
        let changes =
            Vec::from_iter(due.map(|(name, value, _)| SettingChange { name, value: value.into() }));
        let is_fixed = |change: &SettingChange| {
            value("allow_alter_system") == "off"
                || find(change.name).is_some_and(|it| it.is_on_command_line)
        };
        let is_patronis = is_run_by_patroni(session, options, Path::new(value("config_file")));
        let archiving = match staying {
            _ if is_patronis && !changes.is_empty() => Archiving::ByPatroni,
            _ if changes.iter().any(is_fixed) => Archiving::ByHand,
            Some(name) => Archiving::OtherTool(name),
            None if is_off => Archiving::NeedsRestart,
            None => Archiving::Works,
        };
        Ok(Self { changes, archiving, has_minimal_wal, is_off, is_ours })
    }

    /// Whether `setup` makes the changes.
    pub fn is_ours_to_apply(&self) -> bool {
        !matches!(self.archiving, Archiving::ByPatroni | Archiving::ByHand)
    }
}

/// Patroni marks `config_file` before it starts the server, but in a container that path may not be
/// ours. Its cache is in the data directory, but only some seconds after the start.
fn is_run_by_patroni(session: &Session<'_>, options: &SetupOptions, config_file: &Path) -> bool {
    let disk = &session.task.disk;
    let text = disk.read(config_file, FILE_BYTES_MAX).unwrap_or_default();
    String::from_utf8_lossy(&text).contains("overwritten by Patroni")
        || disk.metadata(&options.directory.join("patroni.dynamic.json")).is_ok()
}
