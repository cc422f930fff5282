//! Choosing the backup and the timeline for a target, and looking along the way for trouble.

use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use postgres::Timeline;
use postgres::wal::{FileName, SegmentNumber, TablespaceFinder};
use serde_json::json;
use store::repository::{Coverage, Held, Reach, Selector};

use crate::args::{Recovery, Target, TargetTimeline};
use crate::context::Context;
use crate::repo::Locked;
use crate::ui::{Report, units};

/// What recovery will find in the archive.
pub struct Course {
    pub timeline: Timeline,
    /// The first and the last segment that it can replay, if there are any.
    pub wal: Option<(FileName, FileName)>,
    /// The directories that replay links new tablespaces to.
    pub created_tablespaces: Vec<PathBuf>,
}

pub fn plan(
    selector: Selector<'_>,
    recovery: &Recovery,
    locked: &Locked,
    coverage: &Coverage,
    context: &Context,
) -> Result<(usize, Course)> {
    let (inventory, target) = (&locked.inventory, recovery.target());
    let newest = coverage.histories().next().map(|history| history.timeline());
    let asked = recovery.target_timeline.unwrap_or(TargetTimeline::Latest);
    if let TargetTimeline::Number(timeline) = asked
        && coverage.history(timeline).is_none()
    {
        bail!("the repository has no timeline {timeline}; `pbackup list` shows those that it has");
    }
    let is_automatic = selector.is_automatic();
    let follow = |held: &Held| {
        let own = held.cluster()?.last_range()?.timeline;
        let timeline = match asked {
            TargetTimeline::Number(timeline) => timeline,
            TargetTimeline::Current => own,
            TargetTimeline::Latest if is_automatic => newest?,
            TargetTimeline::Latest => coverage
                .histories()
                .map(|history| history.timeline())
                .find(|timeline| coverage.reach(held, *timeline).is_some())?,
        };
        Some((timeline, coverage.reach(held, timeline)?))
    };
    let mut index = inventory.select(selector)?;
    if is_automatic {
        let is_wanted = |held: &Held| selector.admits(held) && ends_before(held, target.as_ref());
        let fits = |held: &Held| {
            is_wanted(held) && follow(held).is_some_and(|(_, reach)| reach.is_consistent)
        };
        index = inventory.restorable().find(|index| fits(&inventory.backups[*index])).with_context(|| {
            let when = if target.is_some() { "ended before the target" } else { "lies" };
            format!("no backup {when} on that timeline's history; `pbackup list` shows what can be restored, and --target-timeline chooses another history")
        })?;
        locked.alarm_passed_over(index, is_wanted, context);
    }
    let (held, id) = (&inventory.backups[index], inventory.backups[index].id());
    if !ends_before(held, target.as_ref()) {
        bail!(
            "{id} ended at {}, after the target; name an older backup, or latest",
            units::time(held.finished())
        );
    }
    let (timeline, reach) = follow(held).with_context(|| {
        format!("{id} is no part of that timeline's history; name another backup, or latest")
    })?;
    if asked == TargetTimeline::Latest && Some(timeline) != newest {
        context.console.warn(format!("the newest timeline branched off before {id} ended, so recovery follows timeline {timeline}"));
    }
    if is_automatic && matches!(target, Some(Target::Name(_) | Target::Xid(_))) {
        context.console.notice(format!(
            "if the target lies before {}, recovery will not find it; then name an older backup",
            units::time(held.finished())
        ));
    }
    judge(held, (timeline, reach), recovery, coverage, context)?;

    let history = coverage.history(timeline).expect("it was followed");
    if let Some(Target::Time(time)) = target.as_ref().filter(|_| recovery.target_timeline.is_none())
        && let Some(then) = coverage.abandoned_at(*time, history)
    {
        context.console.alarm(format!(
            "at the target time the cluster was on timeline {then}, and recovery follows {timeline}, which may have branched off earlier; for the data of that time, give --target-timeline {then}"
        ));
    }
    if target.is_none() && !recovery.standby {
        alarm_if_outrun(&inventory.backups[index + 1..], (timeline, reach), coverage, context);
    }
    Ok((index, chart(held, (timeline, reach), target, locked, coverage)?))
}

fn chart(
    held: &Held,
    (timeline, reach): (Timeline, Reach),
    target: Option<Target>,
    locked: &Locked,
    coverage: &Coverage,
) -> Result<Course> {
    let history = coverage.history(timeline).expect("it was followed");
    let last = SegmentNumber(reach.missing.number.0.saturating_sub(1));
    let wal = (reach.first.number < reach.missing.number)
        .then(|| (coverage.name(reach.first), coverage.name(coverage.segment_on(history, last))));
    let last = match target {
        Some(Target::Immediate) => None,
        Some(Target::Lsn(lsn)) => Some(last.min(coverage.size.segment_of(lsn))),
        _ => Some(last),
    };
    let created = last.map(|last| {
        created_tablespaces(held, timeline, (reach.first.number, last), locked, coverage)
    });
    Ok(Course { timeline, wal, created_tablespaces: created.transpose()?.unwrap_or_default() })
}

/// A newer backup shows that the cluster went on after the end of the archive.
fn alarm_if_outrun(
    newer: &[Held],
    (timeline, reach): (Timeline, Reach),
    coverage: &Coverage,
    context: &Context,
) {
    let end = coverage.size.start_of(reach.missing.number);
    let outruns = |held: &&Held| {
        coverage.reach(held, timeline).is_some()
            && held.cluster().is_some_and(|facts| facts.start_lsn > end)
    };
    if let Some(held) = newer.iter().rfind(outruns).filter(|_| coverage.segment_count() > 0) {
        context.console.alarm(format!(
            "the archive ends at {end}, so recovery stops short of what {} holds",
            held.id()
        ));
    }
}

fn ends_before(held: &Held, target: Option<&Target>) -> bool {
    match target {
        Some(Target::Time(time)) => held.finished() <= *time,
        Some(Target::Lsn(lsn)) => held.cluster().is_some_and(|facts| facts.end_lsn <= *lsn),
        _ => true,
    }
}

/// A server takes a gap for the end of the archive. Without a target it would promote there, and
/// say nothing of what is lost.
fn judge(
    held: &Held,
    (timeline, reach): (Timeline, Reach),
    recovery: &Recovery,
    coverage: &Coverage,
    context: &Context,
) -> Result<()> {
    let (missing, end) =
        (coverage.name(reach.missing), coverage.size.start_of(reach.missing.number));
    if !reach.is_consistent {
        bail!(
            "{} holds no WAL, and the archive lacks {missing}, which it needs; name another backup",
            held.id()
        );
    }
    let end_time = coverage.end_time(reach, timeline).unwrap_or(held.finished());
    let is_beyond = match recovery.target() {
        Some(Target::Immediate) => return Ok(()),
        Some(Target::Lsn(lsn)) => Some(lsn >= end),
        Some(Target::Time(time)) => (time > end_time).then_some(true),
        Some(Target::Name(_) | Target::Xid(_)) => None,
        None => Some(reach.is_gap),
    };
    let at = format!("{end}, about {}", units::time(end_time));
    match (reach.is_gap, is_beyond) {
        (_, Some(false)) | (false, None) => {}
        (true, _) if recovery.standby => context.console.alarm(format!("the archive has a gap at {missing}, which the standby has to get from its primary")),
        (true, Some(true)) => bail!(
            "the archive has a gap at {missing}, so recovery cannot pass {at}; push that file if you have it, name a newer backup, or give a target before the gap"
        ),
        (true, None) => context.console.alarm(format!("the archive has a gap at {missing}; recovery fails if the target lies after {at}")),
        (false, Some(true)) if recovery.standby => {}
        (false, Some(true)) => context.console.alarm(format!(
            "the archive ends at {at}, before the target, and recovery fails unless more arrives; on the primary, commit something and run SELECT pg_switch_wal()"
        )),
    }
    Ok(())
}

/// Only the few segments that were marked when they were pushed have to be read.
fn created_tablespaces(
    held: &Held,
    timeline: Timeline,
    (first, last): (SegmentNumber, SegmentNumber),
    locked: &Locked,
    coverage: &Coverage,
) -> Result<Vec<PathBuf>> {
    let (history, facts) = (
        coverage.history(timeline).expect("it was followed"),
        held.cluster().expect("it is a cluster"),
    );
    let (mut finder, mut was_marked) = (TablespaceFinder::new(facts.end_lsn), false);
    for (segment, stored) in coverage.along(history, first..=last) {
        // The record may end in the next segment.
        if std::mem::replace(&mut was_marked, stored.facts.creates_tablespace)
            || stored.facts.creates_tablespace
        {
            let (_, content) = locked
                .repository
                .archive()
                .get(&stored.name, drop)?
                .context("a segment has vanished")?;
            finder.read(coverage.size.start_of(segment.number), &content);
        }
    }
    Ok(finder.finish())
}

impl Course {
    pub fn describe(&self, report: &mut Report) {
        let (wal, timeline) = (self.wal.as_ref(), self.timeline);
        report.row(
            "archive",
            match wal {
                Some((first, last)) => format!("has {first} to {last} for timeline {timeline}"),
                None => format!("has nothing after the backup for timeline {timeline}"),
            },
        );
        report.extend(json!({"archive": {
            "timeline": timeline,
            "first_segment": wal.map(|(first, _)| first.as_str()),
            "last_segment": wal.map(|(_, last)| last.as_str()),
        }}));
    }
}
