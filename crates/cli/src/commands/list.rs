//! `pbackup list`: a repository's chains, and the times that they can be recovered to.

use std::fmt::Write;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use postgres::Timeline;
use serde_json::{Value, json};
use store::repository::{Coverage, Held, Inventory, Reach};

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
    let mut report =
        Report { text: format!("Repository for {what}\n"), is_answer: true, ..Report::default() };
    report.members(&repository);
    let segments = coverage.as_ref().map_or(0, Coverage::segment_count);
    if coverage.is_some() {
        report.row("WAL", units::count(segments as u64, "segment"));
    }
    report.text += &tree(&inventory);
    for other in &inventory.unfinished {
        let state =
            other.doubt.as_ref().map_or("incomplete".into(), |why| format!("state unknown: {why}"));
        let _ = writeln!(report.text, "{}  ({state})", other.id);
    }
    let windows = coverage.as_ref().map_or(Vec::new(), |coverage| windows(&inventory, coverage));
    if !windows.is_empty() {
        report.text += "\nCan be restored to any time\n";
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
        let _ = writeln!(
            report.text,
            "  on timeline {timeline} from {from} to {}{}",
            units::time(*to),
            gap.unwrap_or_default()
        );
    }
    report.extend(json!({
        "id": repository.id(),
        "source": source,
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
fn tree(inventory: &Inventory) -> String {
    let backups = &inventory.backups;
    if backups.is_empty() {
        return "\nIt has no backup yet.\n".into();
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
    let mut text =
        format!("\n{:width$}  kind  {:23}  {:>9}  timeline\n", "backup", "finished", "stored");
    for (name, held) in rows {
        let kind = if held.is_full() { "full" } else { "incr" };
        let timeline = held.cluster().map(|facts| facts.timeline.to_string()).unwrap_or_default();
        let damage = held
            .cluster()
            .filter(|facts| facts.damaged_pages > 0)
            .map(|_| "has damaged pages".to_owned());
        let note =
            held.problem.clone().or(damage).map(|note| format!("  ({note})")).unwrap_or_default();
        let (finished, stored) =
            (units::time(held.finished()), units::bytes(held.record.stored_bytes()));
        let _ = writeln!(
            text,
            "{}",
            format!("{name:width$}  {kind}  {finished}  {stored:>9}  {timeline}{note}").trim_end()
        );
    }
    text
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
