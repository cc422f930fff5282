//! The files that tell a restored server how to recover.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use postgres::config::{self, Include};
use postgres::tablespace;
use serde_json::json;
use store::repository::{Presence, Repository};
use store::{Area, Backup, Entry, Item, Keys, Kind, SAVED_CONFIG, SourceKind};

use super::course::Course;
use crate::args::{ArchiveMode, Recovery, Target, TargetAction, TargetTimeline, Usage};
use crate::commands::combine::Edits;
use crate::context::Context;
use crate::ui::{Report, units};

const MAIN: &str = "postgresql.conf";
const AUTO: &str = "postgresql.auto.conf";
const DATA_DIRECTORY: &str = "data_directory";
/// Stands for the data directory while a relative path is resolved.
const ROOT: &str = "/$PGDATA";
const FILE_BYTES_MAX: usize = 16 << 20;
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

/// Collects the files that replace or join a backup's.
pub struct Edited<'a> {
    backup: &'a Backup,
    pub edits: Edits,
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
            edited.detach_from_source(context)?;
        } else {
            context.console.warn(format!(
                "the source keeps its {MAIN} elsewhere, so the restored server needs one, and a pg_hba.conf; the source's are in {SAVED_CONFIG}/, and still name the source's data_directory"
            ));
        }
        edited.add_saved_config()?;
        if self.turns_archiving_off {
            context.console.notice(
                "archive_mode is off in the restored server, so that a test cannot mislead a later restore; if it replaces the source, use --archive-mode preserve",
            );
        }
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
    let own = facts.wal_ranges.iter().map(|range| range.timeline).max().unwrap_or(facts.timeline);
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

impl<'a> Edited<'a> {
    /// Starts by leaving out what would make the server go on with the source's own recovery.
    pub fn new(backup: &'a Backup) -> Self {
        let dropped =
            ["standby.signal", "recovery.signal", "backup_manifest"].map(PathBuf::from).into();
        Self { backup, edits: Edits { dropped, ..Edits::default() } }
    }

    /// Comments out what is the source's own, in the main file and in all that it includes:
    /// data_directory cannot be overridden from another file.
    fn detach_from_source(&mut self, context: &Context) -> Result<()> {
        let is_sources = |name: &str| {
            name.starts_with("recovery_target")
                || [DATA_DIRECTORY, "external_pid_file"].contains(&name)
        };
        let (mut pending, mut seen, mut outside) =
            (vec![PathBuf::from(MAIN)], BTreeSet::from([AUTO.into()]), Vec::new());
        while let Some(path) = pending.pop() {
            let Some(text) = self.read(&path)?.filter(|_| seen.insert(path.clone())) else {
                continue;
            };
            for include in config::includes(&text) {
                let (Include::File(named) | Include::IfExists(named) | Include::Directory(named)) =
                    &include;
                let resolved = tablespace::normalize(
                    &Path::new(ROOT).join(&path).with_file_name("").join(named),
                );
                match (resolved.strip_prefix(ROOT), &include) {
                    (Ok(folder), Include::Directory(_)) => pending.extend(
                        self.files(Area::Data).map(|item| item.entry.path.clone()).filter(|path| {
                            path.parent() == Some(folder)
                                && path.extension() == Some("conf".as_ref())
                        }),
                    ),
                    (Ok(file), _) => pending.push(file.into()),
                    (Err(_), _) => outside.push(named.clone()),
                }
            }
            let detached = config::without(&text, is_sources);
            if detached != text {
                self.put(path, detached);
            }
        }
        if !outside.is_empty() && self.names_data_directory(&seen)? {
            context.console.alarm(format!(
                "the configuration includes {outside:?} from outside the restore, and may get the source's {DATA_DIRECTORY} from there; see what `postgres -D DIR -C {DATA_DIRECTORY}` prints before you start it"
            ));
        }
        Ok(())
    }

    /// Whether a configuration file other than `known` does.
    fn names_data_directory(&self, known: &BTreeSet<PathBuf>) -> Result<bool> {
        let saved = self.files(Area::Meta).filter(|item| item.entry.path.starts_with(SAVED_CONFIG));
        let inside = self
            .files(Area::Data)
            .filter(|item| item.entry.path.extension() == Some("conf".as_ref()));
        saved.chain(inside).filter(|item| !known.contains(&item.entry.path)).try_fold(
            false,
            |found, item| {
                Ok(found
                    || config::setting(
                        &self.backup.read_small(item, FILE_BYTES_MAX)?,
                        DATA_DIRECTORY,
                    )
                    .is_some())
            },
        )
    }

    fn files(&self, area: Area) -> impl Iterator<Item = &'a Item> + use<'a> {
        self.backup
            .items()
            .iter()
            .filter(move |item| item.entry.area == area && item.entry.file().is_some())
    }

    fn read(&self, path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
        let item =
            self.backup.find(Area::Data, path.as_ref()).filter(|item| item.entry.file().is_some());
        Ok(item.map(|item| self.backup.read_small(item, FILE_BYTES_MAX)).transpose()?)
    }

    pub fn put(&mut self, path: impl AsRef<Path>, content: Vec<u8>) {
        self.add(path.as_ref(), Kind::file(content.len() as u64), content);
    }

    fn add(&mut self, path: &Path, kind: Kind, content: Vec<u8>) {
        let like =
            self.backup.find(Area::Data, "PG_VERSION".as_ref()).expect("every cluster has it");
        self.edits.made.push((Entry::new(path, kind, like.entry.attributes), content));
    }

    fn add_saved_config(&mut self) -> Result<()> {
        let saved: Vec<_> = self
            .files(Area::Meta)
            .filter(|item| item.entry.path.starts_with(SAVED_CONFIG))
            .collect();
        let folders: BTreeSet<_> =
            saved.iter().flat_map(|item| item.entry.path.ancestors().skip(1)).collect();
        for folder in folders.into_iter().filter(|folder| *folder != "") {
            self.add(folder, Kind::Directory, Vec::new());
        }
        for item in &saved {
            self.put(&item.entry.path, self.backup.read_small(item, FILE_BYTES_MAX)?);
        }
        // The source may itself have been restored.
        self.edits.dropped.extend(saved.first().map(|_| SAVED_CONFIG.into()));
        Ok(())
    }
}
