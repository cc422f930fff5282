//! `pbackup list`

use std::collections::{BTreeMap, BTreeSet};

use engine::{
    BackupStatus, BranchName, BranchState, BranchStatus, Context, Listing, Message, Record,
    RestoreWindow, Result, Source,
};
use jiff::SignedDuration;
use serde_json::{Value, json};

use crate::args::ListArgs;
use crate::ui::{Report, units};

const KEY_CHARS: usize = 12;

pub fn run(args: &ListArgs, context: &Context) -> Result<Report> {
    let listing = engine::list(&args.repo.options(), context)?;
    let Listing { source, wal_segments, backups, unfinished, branches, windows, .. } = &listing;

    let what = source.as_ref().map_or("no source yet".into(), ToString::to_string);
    let mut report = Report::saying(format!("Repository for {what}")).answering_if(true);
    report.members(&listing.repository);
    if let Some(Source::Cluster { .. }) = source {
        report.row("WAL", units::count(*wal_segments as u64, "segment"));
    }
    report.say("");
    tree(backups, &mut report);
    let kept_until =
        |id| listing.resumable.iter().find(|(it, _)| it == id).map(|(_, until)| *until);
    for (id, doubt) in unfinished {
        let resumable =
            |until| format!("incomplete, kept for `take --resume` until {}", units::time(until));
        let state = doubt.as_ref().map(unknown).or(kept_until(id).map(resumable));
        report.say(format!("{id}  ({})", state.unwrap_or("incomplete".into())));
    }
    describe_branches(branches, listing.has_unread_branch, &mut report);
    describe_windows(windows, &mut report);
    report.extend(json!({
        "source": source.as_ref().map(source_as_json),
        "wal_segments": wal_segments,
        "backups": Vec::from_iter(backups.iter().map(as_json)),
        "unfinished": Vec::from_iter(unfinished.iter().map(|(id, doubt)| json!({"id": id, "doubt": doubt.as_ref().map(Message::one_line), "resumable_until": kept_until(id)}))),
        "branches": Vec::from_iter(branches.iter().map(branch_as_json)),
        "windows": Vec::from_iter(windows.iter().map(|window| json!({
            "timeline": window.timeline, "from": window.from, "to": window.to, "ends_at_gap": window.gap.is_some(),
        }))),
    }));
    Ok(report)
}

fn unknown(doubt: &Message) -> String {
    format!("state unknown: {}", doubt.one_line())
}

fn describe_branches(branches: &[BranchStatus], has_unread: bool, report: &mut Report) {
    if branches.len() < 2 {
        return;
    }
    report.say("");
    report.say(match branches.iter().filter(|it| it.state == BranchState::Live).count() {
        ..2 => "Timelines",
        _ if has_unread => "Timelines: one that cannot be read counts as live.",
        _ => "Timelines: more than one is live. Give up all but production's with `pbackup expire --timeline`.",
    });
    for BranchStatus { name, state, description, .. } in branches {
        let name = if let BranchName::Backup(id) = name {
            format!(", such as {id}")
        } else {
            String::new()
        };
        report.row(&state.to_string().replace('-', " "), format!("{description}{name}"));
    }
}

fn describe_windows(windows: &[RestoreWindow], report: &mut Report) {
    if !windows.is_empty() {
        report.say("");
        report.say("Can be restored to any time");
    }
    for RestoreWindow { timeline, from, to, gap, .. } in windows {
        // Rounded inwards, so that what is shown can be typed as a target.
        let next_second = from.saturating_add(SignedDuration::from_nanos(999_999_999));
        let [from, to] = match next_second.unwrap_or(*from) {
            next if next.as_second() <= to.as_second() => [next, *to].map(units::time),
            _ => [from, to].map(|time| time.strftime("%Y-%m-%d %H:%M:%S%.6f UTC").to_string()),
        };
        let gap = gap.as_ref().map(|missing| format!(", where {missing} is missing"));
        report.cells([
            format!("  on timeline {timeline}"),
            format!("from {from}"),
            format!("to {to}{}", gap.unwrap_or_default()),
        ]);
    }
}

/// A line of descent stays in one column, so that a month of nightly backups fits the screen.
fn tree(backups: &[BackupStatus], report: &mut Report) {
    if backups.is_empty() {
        return report.say("It has no backup yet.");
    }
    let mut children = BTreeMap::<_, Vec<_>>::new();
    backups.iter().for_each(|it| children.entry(it.parent.as_ref()).or_default().push(it));
    let roots = children.remove(&None).into_iter().flatten().rev();
    // Each with what stands before its id, and before those of its descendants.
    let (mut waiting, mut rows): (Vec<_>, _) =
        (roots.map(|root| (root, String::new(), String::new())).collect(), Vec::new());
    while let Some((backup, lead, indent)) = waiting.pop() {
        rows.push((format!("{lead}{}", backup.record.id), backup));
        let children = children.remove(&Some(&backup.record.id)).unwrap_or_default();
        let is_line = children.len() == 1 && backup.parent.is_some();
        for (place, child) in children.iter().rev().enumerate() {
            let (lead, below) = match place {
                _ if is_line => ("", ""),
                0 => ("└ ", "  "),
                _ => ("├ ", "│ "),
            };
            waiting.push((*child, format!("{indent}{lead}"), format!("{indent}{below}")));
        }
    }
    let width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0).min(200);
    let key_width =
        backups.iter().map(|it| keys(&it.record).chars().count()).max().unwrap_or(0).max(3);
    let has_spares = backups.iter().any(|it| it.record.spare_destinations() > 0);
    let mut line = |[name, kind, finished, stored, timeline, copies, survives, key]: [&str; 8],
                    rest: &str| {
        let cells = [
            format!("{name:width$} "),
            format!("{kind}  {finished:19}  {stored:>8}  {timeline:8} "),
            format!(
                "{copies:6}  {}{key:key_width$} ",
                if has_spares { format!("{survives:8}  ") } else { String::new() }
            ),
        ];
        report.cells(cells.into_iter().chain(rest.split(' ').map(String::from)));
    };
    line(
        ["backup", "kind", "finished (UTC)", "stored", "timeline", "copies", "survives", "key"],
        "label",
    );
    for (name, backup) in rows {
        let (record, facts) = (&backup.record, backup.record.origin.cluster.as_ref());
        let kind = if record.origin.parent.is_none() { "full" } else { "incr" };
        let timeline = facts.map(|facts| facts.timeline.to_string()).unwrap_or_default();
        let note = (backup.problem.as_ref().map(Message::one_line))
            .or(backup.doubt.as_ref().map(unknown))
            .or(facts.filter(|facts| facts.damaged_pages > 0).map(|_| "has damaged pages".into()))
            .or((backup.lost_destinations > 0).then(|| "lacks a part".into()))
            .or(backup.is_foreign.then(|| "not the archive's timeline".into()));
        let until = backup.held_until.map(|time| format!(" until {}", units::time(time)));
        let hold = backup.is_held.then(|| format!("held{}", until.unwrap_or_default()));
        let note: String = note.into_iter().chain(hold).map(|note| format!("  ({note})")).collect();
        let finished = backup.finished.strftime("%Y-%m-%d %H:%M:%S").to_string();
        let (stored, copies) = (units::bytes(record.stored_bytes()), record.copies.to_string());
        let survives = match backup.survivable_losses {
            1 => "1 loss".into(),
            losses => format!("{losses} losses"),
        };
        let rest = format!("{:?}{note}", record.origin.label);
        line(
            [&name, kind, &finished, &stored, &timeline, &copies, &survives, &keys(record)],
            &rest,
        );
    }
    let recipients = BTreeSet::from_iter(backups.iter().flat_map(|it| &it.record.recipients));
    for (index, recipient) in recipients.into_iter().enumerate() {
        if index == 0 {
            report.say("");
            report.say("Keys");
        }
        report.cells([format!("  {recipient}")]);
    }
}

/// Enough of each to tell it among those that are listed below.
fn keys(record: &Record) -> String {
    let short = |key: &String| format!("{}…", &key[..key.floor_char_boundary(KEY_CHARS)]);
    let keys: Vec<_> = record.recipients.iter().map(short).collect();
    if keys.is_empty() { "none".into() } else { keys.join(",") }
}

fn branch_as_json(branch: &BranchStatus) -> Value {
    let name =
        if let BranchName::Backup(id) = &branch.name { id } else { &branch.timeline.to_string() };
    let (parent, fork) = branch.fork.unzip();
    json!({
        "timeline": branch.timeline, "name": name, "state": branch.state.to_string(), "in_archive": branch.in_archive,
        "parent_timeline": parent, "fork_lsn": fork, "began": branch.began, "last_seen": branch.last_seen,
        "backup_ids": branch.backups,
    })
}

fn source_as_json(source: &Source) -> Value {
    match source {
        Source::Cluster { system_identifier, .. } => {
            json!({"kind": "cluster", "system_identifier": system_identifier})
        }
        Source::Directory(place) => json!({"kind": "directory", "path": place.0.to_string_lossy()}),
    }
}

fn as_json(backup: &BackupStatus) -> Value {
    let BackupStatus { record, parent, problem, doubt, consistent_at, .. } = backup;
    let mut described = Report::default();
    described.origin(&record.origin);
    described.storage(record);
    described.margin(record, backup.survivable_losses);
    described.extend(json!({
        "parent_id": parent,
        "restorable": backup.restorable(),
        "doubt": doubt.as_ref().map(Message::one_line),
        "problem": problem.as_ref().map(Message::one_line),
        "consistent_at": consistent_at,
        "held": backup.is_held,
        "held_until": backup.held_until,
    }));
    described.json.into()
}
