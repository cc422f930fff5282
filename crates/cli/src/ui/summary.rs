//! What `take`, `combine` and `info` say about a backup, in words and in JSON.

use std::time::Instant;

use engine::{
    ChangeMethod, Destination, Format, Member, Origin, Presence, Record, RepositoryStatus,
    SourceKind,
};
use serde_json::{Value, json};

use super::{Report, units};

const BAR_CELLS: usize = 10;

impl Report {
    /// What was backed up.
    pub fn origin(&mut self, origin: &Origin) {
        let cluster = origin.cluster.as_ref();
        let major = cluster.map(|facts| facts.major.to_string()).unwrap_or_default();
        let kind = match origin.kind {
            SourceKind::Primary => format!("PostgreSQL {major}, running primary"),
            SourceKind::Standby => format!("PostgreSQL {major}, running standby"),
            SourceKind::Stopped => format!("PostgreSQL {major}, stopped"),
            SourceKind::Directory => "ordinary directory".into(),
        };
        match units::path(&origin.path).as_str() {
            "" => self.row("source", kind),
            path => self.row("source", format!("{path} ({kind})")),
        }
        if let Some(facts) = cluster {
            let included = if facts.wal_included { "included" } else { "not included" };
            let (start, end, timeline) = (facts.start_lsn, facts.end_lsn, facts.timeline);
            self.row("WAL", format!("{start} to {end} from timeline {timeline}, {included}"));
        }
        for created in cluster.iter().flat_map(|facts| &facts.created_tablespaces) {
            self.row(
                "caution",
                format!("recovery creates a tablespace in {}", units::path(&created.0)),
            );
        }
        if let Some(parent) = &origin.parent {
            let method = match parent.changes {
                ChangeMethod::Summaries => "WAL summaries",
                ChangeMethod::Hashes => "block hashes",
            };
            self.row(
                "parent",
                format!("{} (changes found by {method})", units::path(&parent.path)),
            );
        }
        self.extend(json!({
            "source": {"kind": origin.kind, "path": origin.path.to_string_lossy()},
            "label": origin.label,
            "started": origin.started,
            "finished": origin.finished,
            "incremental": origin.parent.is_some(),
            "parent": origin.parent.as_ref().map(|parent| json!({
                "state_id": parent.state_id,
                "path": parent.path.to_string_lossy(),
                "method": parent.changes,
            })),
            "cluster": cluster.map(|facts| json!({
                "system_identifier": facts.system_identifier,
                "major_version": facts.major,
                "timeline": facts.timeline,
                "start_lsn": facts.start_lsn,
                "end_lsn": facts.end_lsn,
                "wal_included": facts.wal_included,
                "damaged_pages": facts.damaged_pages,
            })),
        }));
    }

    /// How a backup of ours is stored.
    pub fn storage(&mut self, record: &Record) {
        // Spare copies and parity are not a failure to compress.
        let (stored, parity_bytes) = (record.stored_bytes(), record.parity_bytes());
        let data_bytes = stored.saturating_sub(parity_bytes).max(1) as f64;
        let ratio = record.bytes as f64 * record.copies as f64 / data_bytes;
        let read = units::size(record.bytes, record.files);
        match record.format {
            Format::Plain => self.row("size", format!("{read}, plain")),
            format => self.row(
                "size",
                format!(
                    "{read}, stored in {} ({format}, {}, ratio {ratio:.2})",
                    units::bytes(stored),
                    record.compression
                ),
            ),
        }
        for (index, recipient) in record.recipients.iter().enumerate() {
            self.row(if index == 0 { "key" } else { "" }, recipient);
        }
        let (may_be_lost, count) = (record.spare_destinations(), record.destinations.len());
        if record.parity() > 0 {
            let (room, share) =
                (units::bytes(parity_bytes), 100.0 * parity_bytes as f64 / data_bytes);
            self.row(
                "parity",
                format!("{may_be_lost} for {count} destinations, which takes {room}, or {share:.0} % more room"),
            );
        } else if count > 1 {
            self.row(
                "copies",
                match may_be_lost {
                    0 if count == 2 => "1, so both destinations are needed".into(),
                    0 => format!("1, so all {count} destinations are needed"),
                    _ => format!(
                        "{}, so any {may_be_lost} of the {count} destinations may be lost",
                        record.copies
                    ),
                },
            );
        }
        if let Some(kept) = record.resumed_bytes() {
            let written = units::bytes(stored.saturating_sub(kept));
            self.row("resumed", format!("{} were kept, and {written} written", units::bytes(kept)));
        }
        let destinations = self.destinations(&record.destinations, stored);
        self.extend(json!({
            "id": record.id,
            "state_id": record.state_id,
            "format": record.format,
            "compression": record.compression,
            "encrypted_to": record.recipients,
            "copies": record.copies,
            "parity": record.parity(),
            "parity_bytes": parity_bytes,
            "resumed_bytes": record.resumed_bytes().unwrap_or(0),
            "destinations_that_may_be_lost": may_be_lost,
            "files": record.files,
            "bytes": record.bytes,
            "stored_bytes": stored,
            "ratio": ratio,
            "destinations": destinations,
        }));
    }

    /// What a backup with copies or parity survives as things stand. It follows [`Report::storage`].
    pub fn margin(&mut self, record: &Record, losses: usize) {
        if record.parity() > 0 || losses < record.spare_destinations() {
            let chain = if record.origin.parent.is_some() { ", with its ancestors" } else { "" };
            self.row("survives", format!("{}{chain}", more_losses(losses)));
        }
        self.extend(json!({"destinations_that_may_be_lost": losses}));
    }

    fn destinations(&mut self, destinations: &[Destination], stored: u64) -> Vec<Value> {
        let rows = destinations.iter().enumerate().map(|(index, place)| {
            let share = place.bytes as f64 / stored.max(1) as f64;
            let mut cells = vec![
                format!("{} {:3.0} %", bar(share), share * 100.0),
                format!("{:>8}", units::bytes(place.bytes)),
            ];
            // A copy of a backup has not measured its destinations.
            if place.writers > 0 {
                let speed = Some(place.bytes_per_second as f64).filter(|speed| *speed > 0.0);
                cells.push(format!("{:>11}", speed.map(units::speed).unwrap_or_default()));
                cells.push(format!(
                    "{:>2} writer{}",
                    place.writers,
                    if place.writers == 1 { " " } else { "s" }
                ));
            }
            cells.push(units::path(&place.path));
            cells.extend(place.filled_up.then(|| "(filled up)".into()));
            self.row_of(if index == 0 { "stored" } else { "" }, cells);
            json!({
                "path": place.path.to_string_lossy(),
                "stored_bytes": place.bytes,
                "share": share,
                "bytes_per_second": place.bytes_per_second,
                "writers": place.writers,
                "filled_up": place.filled_up,
            })
        });
        rows.collect()
    }

    /// The directories of a repository.
    pub fn members(&mut self, repository: &RepositoryStatus) {
        let mut members = Vec::new();
        for (index, Member { path, presence }) in repository.members.iter().enumerate() {
            let (state, note) = match presence {
                Presence::Present => ("present", ""),
                Presence::Absent(_) => ("absent", " (absent)"),
                Presence::GivenUp => ("given-up", " (given up)"),
            };
            self.row(if index == 0 { "members" } else { "" }, units::path(path) + note);
            members.push(json!({"path": path.to_string_lossy(), "state": state}));
        }
        let (id, version) = (&repository.id, repository.format_version);
        self.extend(json!({"repository_id": id, "format_version": version, "members": members}));
    }

    /// How long `bytes` took.
    pub fn time(&mut self, bytes: u64, began: Instant) {
        let seconds = began.elapsed().as_secs_f64();
        let speed = bytes as f64 / seconds.max(0.001);
        self.row("time", format!("{}, {}", units::duration(seconds), units::speed(speed)));
        self.extend(json!({"seconds": seconds, "bytes_per_second": speed as u64}));
    }
}

pub fn more_losses(losses: usize) -> String {
    match losses {
        0 => "no more lost destinations".into(),
        _ => units::count(losses as u64, "more lost destination"),
    }
}

/// Any share at all shows.
fn bar(share: f64) -> String {
    let filled =
        ((share * BAR_CELLS as f64).round() as usize).clamp(usize::from(share > 0.0), BAR_CELLS);
    "█".repeat(filled) + &"░".repeat(BAR_CELLS - filled)
}
