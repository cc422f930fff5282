//! `pbackup list`: a repository's chains and timelines, and the times that they can be recovered to.

use std::collections::BTreeSet;

use anyhow::Result;
use engine::internal::{
    BackupIndex, BranchIndex, BranchName, Place, Planner, State, Survey, WarningCode, Window,
};
use jiff::SignedDuration;
use serde_json::{Value, json};
use store::repository::{Held, Inventory, Source};

use crate::args::List;
use crate::context::Context;
use crate::repo;
use crate::ui::{Report, units};

const KEY_CHARS: usize = 12;

pub fn run(list: &List, context: &Context) -> Result<Report> {
    let repository = repo::open(&list.repo, context)?;
    repo::alarm_absences(&repository, context);
    let (inventory, source) = (repository.inventory()?, repository.source()?);
    let mut survey = Survey::gather(&repository, &inventory, context.for_engine())?;
    for error in survey.unreadable_histories() {
        let is_trouble = matches!(error, engine::internal::Error::Trouble(..));
        let code = if is_trouble { WarningCode::Trouble } else { WarningCode::WalCopyDamaged };
        context.console.alarm(code, error.to_string());
    }
    let windows = survey.settle(
        |planner| Ok(planner.windows()),
        |_, windows| windows.iter().map(|window| window.backup).collect(),
    )?;
    let (planner, segments) = (survey.planner(), survey.segment_count());
    let trouble = survey.trouble().filter(|_| planner.live().len() > 1);
    trouble.iter().for_each(|it| context.console.alarm(WarningCode::Trouble, it.to_string()));
    let what = source.as_ref().map_or("no source yet".into(), ToString::to_string);
    let mut report = Report::saying(format!("Repository for {what}")).answering_if(true);
    report.members(&repository);
    if survey.is_of_cluster() {
        report.row("WAL", units::count(segments as u64, "segment"));
    }
    report.say("");
    tree(&inventory, &planner, &mut report);
    for other in &inventory.unfinished {
        let state =
            other.doubt.as_ref().map_or("incomplete".into(), |why| format!("state unknown: {why}"));
        report.say(format!("{}  ({state})", other.id));
    }
    let branches: Vec<_> = planner.branches().filter(|_| survey.is_of_cluster()).collect();
    describe_branches(&branches, &planner, trouble.is_none(), &mut report);
    describe_windows(&windows, &mut report);
    report.extend(json!({
        "source": source.map(source_as_json),
        "wal_segments": segments,
        "backups": planner.backups().iter().map(|backup| as_json(*backup, &planner, &inventory)).collect::<Vec<_>>(),
        "unfinished": inventory.unfinished.iter().map(|other| json!({"id": other.id, "doubt": other.doubt})).collect::<Vec<_>>(),
        "branches": branches.iter().map(|branch| branch_as_json(*branch, &planner)).collect::<Vec<_>>(),
        "windows": windows.iter().map(|window| json!({
            "timeline": window.timeline, "from": window.from, "to": window.to, "ends_at_gap": window.gap.is_some(),
        })).collect::<Vec<_>>(),
    }));
    Ok(report)
}

fn describe_branches(
    branches: &[BranchIndex],
    planner: &Planner<'_>,
    is_certain: bool,
    report: &mut Report,
) {
    if branches.len() < 2 {
        return;
    }
    report.say("");
    report.say(match planner.live().len() {
        ..2 => "Timelines",
        _ if !is_certain => "Timelines: one that cannot be read counts as live.",
        _ => "Timelines: more than one is live. Give up all but production's with `pbackup expire --timeline`.",
    });
    for &branch in branches {
        let name = match planner.name_of(branch) {
            BranchName::Backup(id) => format!(", such as {id}"),
            BranchName::Timeline(_) => String::new(),
        };
        report.row(&state(branch, planner).replace('-', " "), planner.describe(branch) + &name);
    }
}

fn state(branch: BranchIndex, planner: &Planner<'_>) -> &'static str {
    match planner[branch].state {
        State::Live => "live",
        State::Ended(_) | State::PerhapsEnded(_) => "ended",
        State::GivenUp => "given-up",
    }
}

fn describe_windows(windows: &[Window], report: &mut Report) {
    if !windows.is_empty() {
        report.say("");
        report.say("Can be restored to any time");
    }
    for Window { timeline, from, to, gap, .. } in windows {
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
fn tree(inventory: &Inventory, planner: &Planner<'_>, report: &mut Report) {
    let backups = &inventory.backups;
    if backups.is_empty() {
        return report.say("It has no backup yet.");
    }
    let mut children = vec![Vec::new(); backups.len()];
    let by_position = || planner.backups().iter().map(|backup| backup.0);
    for index in by_position() {
        backups[index].parent.into_iter().for_each(|parent| children[parent].push(index));
    }
    let roots = by_position().rev().filter(|index| backups[*index].parent.is_none());
    // Each with what stands before its id, and before those of its descendants.
    let (mut waiting, mut rows): (Vec<_>, _) =
        (roots.map(|root| (root, String::new(), String::new())).collect(), Vec::new());
    while let Some((index, lead, indent)) = waiting.pop() {
        rows.push((format!("{lead}{}", backups[index].id()), BackupIndex(index)));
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
    let key_width = backups.iter().map(|held| keys(held).chars().count()).max().unwrap_or(0).max(3);
    let mut line = |[name, kind, finished, stored, timeline, copies, key]: [&str; 7],
                    rest: &str| {
        let cells = [
            format!("{name:width$} "),
            format!("{kind}  {finished:19}  {stored:>8}  {timeline:8} "),
            format!("{copies:6}  {key:key_width$} "),
        ];
        report.cells(cells.into_iter().chain(rest.split(' ').map(String::from)));
    };
    line(["backup", "kind", "finished (UTC)", "stored", "timeline", "copies", "key"], "label");
    for (name, backup) in rows {
        let (held, home) = (&backups[backup.0], &planner[planner.home(backup)]);
        let kind = if held.is_full() { "full" } else { "incr" };
        let timeline = held.cluster().map(|facts| facts.timeline.to_string()).unwrap_or_default();
        let damage = held
            .cluster()
            .filter(|facts| facts.damaged_pages > 0)
            .map(|_| "has damaged pages".to_owned());
        let stranger = (home.place == Place::Foreign).then(|| "not the archive's timeline".into());
        let doubt = planner[backup].doubt.as_ref().map(|why| format!("state unknown: {why}"));
        let note = planner.problem(backup).or(doubt).or(damage).or(stranger);
        let note = note.map(|note| format!("  ({note})")).unwrap_or_default();
        let finished = held.finished().strftime("%Y-%m-%d %H:%M:%S").to_string();
        let (stored, copies) =
            (units::bytes(held.record.stored_bytes()), held.record.copies.to_string());
        let rest = format!("{:?}{note}", held.record.origin.label);
        line([&name, kind, &finished, &stored, &timeline, &copies, &keys(held)], &rest);
    }
    let recipients = BTreeSet::from_iter(backups.iter().flat_map(|held| &held.record.recipients));
    for (index, recipient) in recipients.into_iter().enumerate() {
        if index == 0 {
            report.say("");
            report.say("Keys");
        }
        report.cells([format!("  {recipient}")]);
    }
}

/// Enough of each to tell it among those that are listed below.
fn keys(held: &Held) -> String {
    let short = |key: &String| format!("{}…", &key[..key.floor_char_boundary(KEY_CHARS)]);
    let keys: Vec<_> = held.record.recipients.iter().map(short).collect();
    if keys.is_empty() { "none".into() } else { keys.join(",") }
}

fn branch_as_json(branch: BranchIndex, planner: &Planner<'_>) -> Value {
    let (history, own) = (&planner[branch].history, planner[branch].own.iter());
    let name = match planner.name_of(branch) {
        BranchName::Timeline(timeline) => timeline.to_string(),
        BranchName::Backup(id) => id,
    };
    json!({
        "timeline": history.timeline(),
        "name": name,
        "state": state(branch, planner),
        "in_archive": planner[branch].place == Place::Archived,
        "parent_timeline": history.fork().map(|(parent, _)| parent),
        "fork_lsn": history.fork().map(|(_, switch)| switch),
        "began": planner[branch].birth(),
        "last_seen": planner.last_seen(branch),
        "backup_ids": own.map(|backup| &planner[*backup].id).collect::<Vec<_>>(),
    })
}

fn source_as_json(source: Source) -> Value {
    match source {
        Source::Cluster { system_identifier, .. } => {
            json!({"kind": "cluster", "system_identifier": system_identifier})
        }
        Source::Directory(place) => json!({"kind": "directory", "path": place.0.to_string_lossy()}),
    }
}

fn as_json(backup: BackupIndex, planner: &Planner<'_>, inventory: &Inventory) -> Value {
    let (held, problem) = (&inventory.backups[backup.0], planner.problem(backup));
    let mut described = Report::default();
    described.origin(&held.record.origin);
    described.storage(&held.record);
    described.extend(json!({
        "parent_id": held.parent.map(|parent| inventory.backups[parent].id()),
        "restorable": (problem.is_some() || planner[backup].doubt.is_none()).then_some(problem.is_none()),
        "doubt": planner[backup].doubt,
        "problem": problem,
        "consistent_at": planner.time(backup),
    }));
    described.json.into()
}
