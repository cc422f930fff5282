//! The result of `check`, in the text format that node_exporter collects.

use std::fmt::Write;

use engine::internal::{BackupFigures, LastRun, RepositoryFigures};
use engine::{Checked, Timestamp};

use super::{ClusterCheck, age_seconds};

/// Each is a gauge, and its name follows `pbackup_`.
const METRICS: [(&str, &str); 26] = [
    ("check_ok", "1 if the check has found no problem."),
    ("check_problems", "The problems that it has found."),
    ("check_warnings", "Its warnings that need a person."),
    ("check_timestamp_seconds", "When it ran."),
    ("backups", "The backups that can be restored."),
    ("backups_stored_bytes", "The space that all backups take, on all members."),
    ("backup_age_seconds", "The age of the newest backup."),
    ("backup_timestamp_seconds", "The time of the newest backup."),
    ("backup_duration_seconds", "How long the newest backup took."),
    ("backup_size_bytes", "The size of the newest backup before compression."),
    ("backup_stored_bytes", "The space that the newest backup takes."),
    ("wal_segments", "The archived segments."),
    ("wal_age_seconds", "The age of the newest WAL."),
    ("wal_timestamp_seconds", "The time of the newest WAL."),
    ("receiver_timestamp_seconds", "When wal-receive last heard from its server."),
    ("window_start_timestamp_seconds", "From this time on, any moment can be restored."),
    ("window_end_timestamp_seconds", "Up to this time, any moment can be restored."),
    ("survivable_losses", "How many more members every backup may lose."),
    ("member_present", "1 if the member can be used."),
    ("member_free_bytes", "Its free space."),
    ("verify_ok", "1 if the last verify has passed."),
    ("verify_timestamp_seconds", "When the last verify ended."),
    ("verify_duration_seconds", "How long the last verify took."),
    ("drill_ok", "1 if the last drill has passed."),
    ("drill_timestamp_seconds", "When the last drill ended."),
    ("drill_duration_seconds", "How long the last drill took."),
];

/// The values of one cluster, each with its metric and its other label. What is unknown has none.
#[derive(Default)]
struct Samples(Vec<(String, String, f64)>);

pub(super) fn text(outcomes: &[ClusterCheck]) -> String {
    let all =
        Vec::from_iter(outcomes.iter().map(|it| (label("cluster", &it.name), Samples::of(it))));
    let mut text = String::new();
    for (name, help) in METRICS {
        let mut lines = String::new();
        for (cluster, samples) in &all {
            for (_, other, value) in samples.0.iter().filter(|(metric, ..)| metric == name) {
                let comma = if other.is_empty() { "" } else { "," };
                let _ = writeln!(lines, "pbackup_{name}{{{cluster}{comma}{other}}} {value}");
            }
        }
        if !lines.is_empty() {
            let _ =
                write!(text, "# HELP pbackup_{name} {help}\n# TYPE pbackup_{name} gauge\n{lines}");
        }
    }
    text
}

fn label(name: &str, value: &str) -> String {
    // The format can escape no other control character.
    let value = value.replace(
        |letter: char| letter != '\n' && crate::ui::is_unsafe(letter) || letter == '\t',
        "?",
    );
    format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

fn seconds(time: Timestamp) -> f64 {
    time.as_millisecond() as f64 / 1000.0
}

impl Samples {
    fn of(ClusterCheck { checked, warnings, .. }: &ClusterCheck) -> Self {
        let (mut own, problems) =
            (Self::default(), checked.as_ref().map_or(1, |it| it.problems.len()));
        own.add("check_ok", "", u8::from(problems == 0).into());
        own.add("check_problems", "", problems as f64);
        own.add("check_warnings", "", *warnings as f64);
        own.add("check_timestamp_seconds", "", seconds(Timestamp::now()));
        if let Ok(checked @ Checked { figures: Some(figures), .. }) = checked {
            own.add_repository(checked, figures);
        }
        own
    }

    fn add(&mut self, metric: &str, label: &str, value: f64) {
        debug_assert!(METRICS.iter().any(|(name, _)| *name == metric), "{metric}");
        self.0.push((metric.into(), label.into(), value));
    }

    fn add_repository(&mut self, checked: &Checked, figures: &RepositoryFigures) {
        self.add("backups", "", figures.backups as f64);
        self.add("backups_stored_bytes", "", figures.stored_bytes as f64);
        for (kind, newest) in [("any", figures.newest), ("full", figures.newest_full)] {
            let Some(BackupFigures { time, seconds: duration, source_bytes, stored_bytes }) =
                newest
            else {
                continue;
            };
            let kind = label("kind", kind);
            self.add("backup_age_seconds", &kind, age_seconds(time));
            self.add("backup_timestamp_seconds", &kind, seconds(time));
            self.add("backup_duration_seconds", &kind, duration);
            self.add("backup_size_bytes", &kind, source_bytes as f64);
            self.add("backup_stored_bytes", &kind, stored_bytes as f64);
        }
        self.add("wal_segments", "", figures.wal_segments as f64);
        if let Some(time) = checked.last_wal {
            self.add("wal_age_seconds", "", age_seconds(time));
            self.add("wal_timestamp_seconds", "", seconds(time));
        }
        figures
            .last_received
            .iter()
            .for_each(|time| self.add("receiver_timestamp_seconds", "", seconds(*time)));
        if let Some((from, to)) = figures.window {
            self.add("window_start_timestamp_seconds", "", seconds(from));
            self.add("window_end_timestamp_seconds", "", seconds(to));
        }
        let least = checked.margins.iter().map(|margin| margin.survivable_losses).min();
        least.iter().for_each(|losses| self.add("survivable_losses", "", *losses as f64));
        for (path, is_present, free_bytes) in &figures.members {
            let member = label("member", &path.to_string_lossy());
            self.add("member_present", &member, u8::from(*is_present).into());
            free_bytes
                .iter()
                .for_each(|bytes| self.add("member_free_bytes", &member, *bytes as f64));
        }
        for (command, run) in [("verify", figures.last_verify), ("drill", figures.last_drill)] {
            let Some(LastRun { finished, seconds: duration, has_passed }) = run else { continue };
            self.add(&format!("{command}_ok"), "", u8::from(has_passed).into());
            self.add(&format!("{command}_timestamp_seconds"), "", seconds(finished));
            self.add(&format!("{command}_duration_seconds"), "", duration);
        }
    }
}
