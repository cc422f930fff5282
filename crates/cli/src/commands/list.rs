//! `pbackup list`: a repository's chains, and the times that they can be recovered to.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use postgres::Timeline;
use serde_json::{Value, json};
use store::repository::{Coverage, Held, Inventory, Reach, Source};

use crate::args::List;
use crate::context::Context;
use crate::repo;
use crate::ui::{Report, units};

/// Any moment in it can be the target of a restore.
struct Window {
    timeline: Timeline,
    from: Timestamp,
    to: Timestamp,
    reach: Reach,
}

pub fn run(list: &List, context: &Context) -> Result<Report> {
    let repository = repo::open(&list.repo, context)?;
    repository.absences().for_each(|absence| context.console.alarm(absence.to_string()));
    let (inventory, source) = (repository.inventory()?, repository.source()?);
    let coverage = repository.coverage(&inventory)?;
    let what = source.as_ref().map_or("no source yet".into(), ToString::to_string);
    let mut report = Report::saying(format!("Repository for {what}")).answering_if(true);
    report.members(&repository);
    let segments = coverage.as_ref().map_or(0, Coverage::segment_count);
    if coverage.is_some() {
        report.row("WAL", units::count(segments as u64, "segment"));
    }
    report.say("");
    tree(&inventory, &mut report);
    for other in &inventory.unfinished {
        let state =
            other.doubt.as_ref().map_or("incomplete".into(), |why| format!("state unknown: {why}"));
        report.say(format!("{}  ({state})", other.id));
    }
    let windows = coverage.as_ref().map_or(Vec::new(), |coverage| windows(&inventory, coverage));
    if !windows.is_empty() {
        report.say("");
        report.say("Can be restored to any time");
    }
    for Window { timeline, from, to, reach } in &windows {
        // Rounded inwards, so that what is shown can be typed as a target.
        let from = units::time(
            from.saturating_add(SignedDuration::from_nanos(999_999_999)).unwrap_or(*from).min(*to),
        );
        let gap = coverage
            .as_ref()
            .filter(|_| reach.is_gap)
            .map(|coverage| format!(", where {} is missing", coverage.name(reach.missing)));
        report.cells([
            format!("  on timeline {timeline}"),
            format!("from {from}"),
            format!("to {}{}", units::time(*to), gap.unwrap_or_default()),
        ]);
    }
    report.extend(json!({
        "source": source.map(source_as_json),
        "wal_segments": segments,
        "backups": inventory.backups.iter().map(|held| as_json(held, &inventory)).collect::<Vec<_>>(),
        "unfinished": inventory.unfinished.iter().map(|other| json!({"id": other.id, "doubt": other.doubt})).collect::<Vec<_>>(),
        "windows": windows.iter().map(|window| json!({
            "timeline": window.timeline, "from": window.from, "to": window.to, "ends_at_gap": window.reach.is_gap,
        })).collect::<Vec<_>>(),
    }));
    Ok(report)
}

/// A line of descent stays in one column, so that a month of nightly backups fits the screen.
fn tree(inventory: &Inventory, report: &mut Report) {
    let backups = &inventory.backups;
    if backups.is_empty() {
        return report.say("It has no backup yet.");
    }
    let mut children = vec![Vec::new(); backups.len()];
    for (index, held) in backups.iter().enumerate() {
        held.parent.into_iter().for_each(|parent| children[parent].push(index));
    }
    let roots = (0..backups.len()).rev().filter(|index| backups[*index].parent.is_none());
    // Each with what stands before its id, and before those of its descendants.
    let (mut waiting, mut rows): (Vec<_>, _) =
        (roots.map(|root| (root, String::new(), String::new())).collect(), Vec::new());
    while let Some((index, lead, indent)) = waiting.pop() {
        rows.push((format!("{lead}{}", backups[index].id()), &backups[index]));
        let is_line = children[index].len() == 1 && backups[index].parent.is_some();
        for (place, child) in children[index].iter().rev().enumerate() {
            let (lead, below) = match place {
                _ if is_line => ("", ""),
                0 => ("└ ", "  "),
                _ => ("├ ", "│ "),
            };
            waiting.push((*child, format!("{indent}{lead}"), format!("{indent}{below}")));
        }
    }
    let width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0).min(200);
    let mut line = |[name, kind, finished, stored, timeline]: [&str; 5], note: Option<String>| {
        let cells =
            [format!("{name:width$} "), format!("{kind}  {finished:19}  {stored:>8}  {timeline}")];
        let words = note.iter().flat_map(|note| note.split(' ')).map(String::from);
        report.cells(cells.into_iter().chain(words));
    };
    line(["backup", "kind", "finished (UTC)", "stored", "timeline"], None);
    for (name, held) in rows {
        let kind = if held.is_full() { "full" } else { "incr" };
        let timeline = held.cluster().map(|facts| facts.timeline.to_string()).unwrap_or_default();
        let damage = held
            .cluster()
            .filter(|facts| facts.damaged_pages > 0)
            .map(|_| "has damaged pages".to_owned());
        let note =
            held.problem.clone().or(held.doubt.clone()).or(damage).map(|note| format!(" ({note})"));
        let finished = held.finished().strftime("%Y-%m-%d %H:%M:%S").to_string();
        line([&name, kind, &finished, &units::bytes(held.record.stored_bytes()), &timeline], note);
    }
}

fn windows(inventory: &Inventory, coverage: &Coverage) -> Vec<Window> {
    let mut windows: Vec<Window> = Vec::new();
    for timeline in coverage.histories().map(|history| history.timeline()) {
        for held in inventory.restorable().map(|index| &inventory.backups[index]) {
            let Some(reach) = coverage.reach(held, timeline).filter(|reach| reach.is_consistent)
            else {
                continue;
            };
            let is_same = |window: &&mut Window| {
                window.timeline == timeline && window.reach.missing == reach.missing
            };
            if let Some(window) = windows.iter_mut().find(is_same) {
                window.from = window.from.min(held.finished());
            } else if let Some(to) = coverage.end_time(reach, timeline) {
                windows.push(Window { timeline, from: held.finished(), to, reach });
            }
        }
    }
    windows.retain(|window| window.from < window.to);
    windows.sort_by_key(|window| (window.timeline, window.from));
    windows
}

fn source_as_json(source: Source) -> Value {
    match source {
        Source::Cluster { system_identifier, .. } => {
            json!({"kind": "cluster", "system_identifier": system_identifier})
        }
        Source::Directory(place) => json!({"kind": "directory", "path": place.0.to_string_lossy()}),
    }
}

fn as_json(held: &Held, inventory: &Inventory) -> Value {
    let mut described = Report::default();
    described.origin(&held.record.origin);
    described.storage(&held.record);
    described.extend(json!({
        "parent_id": held.parent.map(|parent| inventory.backups[parent].id()),
        "restorable": held.problem.is_none(),
        "problem": held.problem,
    }));
    described.json.into()
}
