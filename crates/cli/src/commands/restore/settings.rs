//! The files that tell a restored server how to recover.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail};
use postgres::config;
use serde_json::json;
use store::repository::{Presence, Repository};
use store::{Area, Backup, Keys, SAVED_CONFIG, SourceKind};

use super::course::Course;
use super::inherited::{self, AUTO, MAIN};
use crate::args::{ArchiveMode, Recovery, Target, TargetAction, TargetTimeline, Usage};
use crate::context::Context;
use crate::rebuild::{Edited, Edits};
use crate::ui::{Report, units};

/// What the source's own recovery may have left in any file, with the value that undoes it. The
/// server refuses an empty target after one that is set, so these come first.
const RESETS: [(&str, &str); 10] = [
    ("recovery_target", ""),
    ("recovery_target_time", ""),
    ("recovery_target_lsn", ""),
    ("recovery_target_name", ""),
    ("recovery_target_xid", ""),
    ("recovery_target_inclusive", "on"),
    ("recovery_min_apply_delay", "0"),
    ("recovery_end_command", ""),
    ("archive_cleanup_command", ""),
    ("primary_slot_name", ""),
];

/// How the restored server is to start.
pub struct Recipe {
    /// Absent if it starts as the stopped source would have.
    signal: Option<&'static str>,
    settings: Vec<(String, Vec<u8>)>,
    target: Option<Target>,
    turns_archiving_off: bool,
    has_wal_source: bool,
}

impl Recipe {
    pub fn new(
        recovery: &Recovery,
        backup: &Backup,
        course: Option<&Course>,
        repository: Option<&Repository>,
        keys: &Keys,
    ) -> Result<Self> {
        let (target, standby) = (recovery.target(), recovery.standby);
        let has_wal_source = repository.is_some() || recovery.setting("restore_command").is_some();
        if !has_wal_source
            && !standby
            && target.as_ref().is_some_and(|target| *target != Target::Immediate)
        {
            bail!(Usage("a target after the backup needs archived WAL; give --repo, or --set restore_command=…".into()));
        }
        // Recovery empties unlogged tables, so a stopped cluster has none unless there is WAL to replay.
        let has_wal = course.map_or(has_wal_source, |course| course.wal.is_some());
        let recovers = standby
            || backup.origin().kind != SourceKind::Stopped
            || target.as_ref().map_or(has_wal, |target| *target != Target::Immediate);
        let signal = recovers.then_some(if standby { "standby.signal" } else { "recovery.signal" });
        let turns_archiving_off =
            recovery.archive_mode.map_or(!standby, |mode| mode == ArchiveMode::Off)
                && recovery.setting("archive_mode").is_none();
        let mut recipe =
            Self { signal, settings: Vec::new(), target, turns_archiving_off, has_wal_source };
        if recovers {
            RESETS.iter().for_each(|(name, value)| recipe.set(name, value));
            recipe.set("restore_command", restore_command(repository, keys, standby)?);
            recipe.set(
                "recovery_target_timeline",
                timeline(recovery, backup, course, has_wal_source),
            );
            recipe.set_target(recovery);
        }
        for (name, value) in [
            ("primary_conninfo", &recovery.primary_conninfo),
            ("primary_slot_name", &recovery.slot),
        ] {
            value.iter().for_each(|value| recipe.set(name, value));
        }
        if turns_archiving_off {
            recipe.set("archive_mode", "off");
        }
        recovery.settings.iter().for_each(|(name, value)| recipe.set(name, value));
        Ok(recipe)
    }

    fn set(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.settings.retain(|(other, _)| other != name);
        self.settings.push((name.into(), value.as_ref().into()));
    }

    fn set_target(&mut self, recovery: &Recovery) {
        let (name, value) = match self.target.clone() {
            None => return,
            Some(Target::Time(time)) => {
                ("recovery_target_time", time.strftime("%Y-%m-%d %H:%M:%S%.6f+00").to_string())
            }
            Some(Target::Lsn(lsn)) => ("recovery_target_lsn", lsn.to_string()),
            Some(Target::Name(name)) => ("recovery_target_name", name),
            Some(Target::Xid(xid)) => ("recovery_target_xid", xid.to_string()),
            Some(Target::Immediate) => ("recovery_target", "immediate".into()),
        };
        self.set(name, value);
        let usual = if recovery.standby { TargetAction::Pause } else { TargetAction::Promote };
        self.set(
            "recovery_target_action",
            match recovery.target_action.unwrap_or(usual) {
                TargetAction::Pause => "pause",
                TargetAction::Promote => "promote",
                TargetAction::Shutdown => "shutdown",
            },
        );
    }

    /// What that changes in the tree of `backup`.
    pub fn edits(&self, backup: &Backup, context: &Context) -> Result<Edits> {
        let mut edited = Edited::new(backup);
        edited.edits.brings_wal = self.has_wal_source;
        let is_ours = |name: &str| {
            name.starts_with("recovery_target")
                || self.settings.iter().any(|(ours, _)| ours == name)
        };
        let mut text = config::without(&edited.read(AUTO)?.unwrap_or_default(), is_ours);
        text.extend(b"\n# Added by pbackup restore.\n");
        text.extend(self.settings.iter().flat_map(|(name, value)| config::line(name, value)));
        edited.put(AUTO, text);
        self.signal.iter().for_each(|signal| edited.put(signal, Vec::new()));
        if backup.find(Area::Data, MAIN.as_ref()).is_some() {
            inherited::detach(&mut edited, context)?;
        } else {
            context.console.warn(format!(
                "the source keeps its {MAIN} elsewhere, so the restored server needs one, and a pg_hba.conf; the source's are in {SAVED_CONFIG}/, and still name the source's data_directory"
            ));
        }
        inherited::add_saved(&mut edited)?;
        Ok(edited.edits)
    }

    pub fn describe(&self, report: &mut Report) {
        let target = self.target.as_ref().map(|target| match target {
            Target::Time(time) => units::time(*time),
            Target::Lsn(lsn) => lsn.to_string(),
            Target::Name(name) => format!("the restore point {name:?}"),
            Target::Xid(xid) => format!("the end of transaction {xid}"),
            Target::Immediate => "the end of the backup".into(),
        });
        let is_standby = self.signal == Some("standby.signal");
        report.row(
            "recovery",
            match (&target, self.signal) {
                (_, None) => "none: it starts as the stopped source would have".into(),
                (Some(target), _) => format!("to {target}, when the server is started"),
                _ if is_standby => "as a standby, when the server is started".into(),
                _ if self.has_wal_source => {
                    "to the end of the archive, when the server is started".into()
                }
                _ => "to the end of the backup, when the server is started".to_owned(),
            },
        );
        if self.turns_archiving_off {
            report.row("archiving", "off, so that a test cannot mislead a later restore; a server that replaces its source needs --archive-mode preserve");
        }
        report.extend(json!({"recovery": {"recovers": self.signal.is_some(), "standby": is_standby, "target": target}}));
    }
}

/// A standby goes on following promotions. Any other server stays on the history that was checked.
fn timeline(
    recovery: &Recovery,
    backup: &Backup,
    course: Option<&Course>,
    has_wal_source: bool,
) -> String {
    let facts = backup.origin().cluster.as_ref().expect("it is a cluster");
    let own = facts.last_range().map_or(facts.timeline, |range| range.timeline);
    let chosen = match (recovery.target_timeline.unwrap_or(TargetTimeline::Latest), course) {
        (TargetTimeline::Latest, _) if recovery.standby => return "latest".into(),
        (_, Some(course)) => course.timeline,
        (TargetTimeline::Number(timeline), None) => timeline,
        (TargetTimeline::Latest, None) if has_wal_source => return "latest".into(),
        (_, None) => own,
    };
    // A number would need its history file.
    if chosen == facts.timeline { "current".into() } else { chosen.to_string() }
}

/// Every member is named, so that any one of them can be missed later without hiding the others.
fn restore_command(
    repository: Option<&Repository>,
    keys: &Keys,
    is_standby: bool,
) -> Result<Vec<u8>> {
    // A server ends on a new timeline only if it has an archive, be it an empty one.
    let Some(repository) = repository else {
        return Ok(if is_standby { "" } else { "false" }.into());
    };
    let mut words = vec![quoted(&std::env::current_exe()?), b"wal-get".into()];
    for member in repository.members() {
        let flag = if member.presence == Presence::Present { "--repo" } else { "--without" };
        words.extend([flag.into(), quoted(&member.path)]);
    }
    words.extend(keys.files().iter().flat_map(|file| ["--identity".into(), quoted(file)]));
    words.push(b"%f %p".into());
    Ok(words.join(&b' '))
}

/// For the shell, after the server has replaced its placeholders.
fn quoted(path: &Path) -> Vec<u8> {
    let bytes = path.as_os_str().as_bytes();
    if bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-:+".contains(byte)) {
        return bytes.into();
    }
    let escape = |byte: &u8| match byte {
        b'\'' => b"'\\''".to_vec(),
        b'%' => b"%%".to_vec(),
        _ => vec![*byte],
    };
    [vec![b'\''], bytes.iter().flat_map(escape).collect(), vec![b'\'']].concat()
}
