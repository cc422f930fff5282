//! The way that recovery takes through a repository.

use std::ops::ControlFlow;

use blockio::internal::limits;
use postgres::Lsn;
use postgres::internal::timeline_of;
use postgres::wal::FileName;
use store::internal::has_receiver;
use store::repository::Selector;

use super::{RestoreOptions, Role, TargetAction};
use crate::history::{
    Planner, RecoveryEnd, RecoveryPlan, RecoveryRequest, Tail, Target, TimelineStretch, WalReader,
};
use crate::survey::Survey;
use crate::{Result, Warning, WarningCode, units};

/// More than fit into the usual `wal_decode_buffer_size`.
const RECORDS_AHEAD_MAX: u32 = 8192;
const FILES_AHEAD_MAX: usize = 16;

/// A recovery that was planned, and whose WAL was read.
pub struct ReplayPlan {
    pub plan: RecoveryPlan,
    /// The names and the contents of the plan's segments for `pg_wal`.
    pub(super) segments: Vec<(FileName, Vec<u8>)>,
    /// Whether the archive gets its WAL from the primary's `archive_command`.
    pub(super) is_fed_by_primary: bool,
    /// Whether the server can read on after its target, as it tries to when it prefetches.
    pub(super) can_read_ahead: bool,
    /// What the archive has on the way, in order.
    pub files: Vec<FileName>,
}

impl ReplayPlan {
    /// From those members of a cluster's repository that are there.
    pub fn plan(
        survey: &mut Survey<'_>,
        selector: Selector<'_>,
        options: &RestoreOptions,
    ) -> Result<Self> {
        let request = RecoveryRequest {
            selector,
            target: options.target.as_ref(),
            is_exclusive: options.is_exclusive(),
            timeline: options.timeline,
            is_standby: options.role == Role::Standby,
            pauses: options.target.is_some() && options.action() == TargetAction::Pause,
        };
        let ask = |planner: &Planner<'_>| {
            let plan = planner.plan_recovery(&request)?;
            // A standby that ends with its backup, and has no primary, is planned like any other.
            match request.is_standby
                && plan.end == RecoveryEnd::EndOfBackup
                && !options.has_own_wal_source()
            {
                true => planner.plan_recovery(&RecoveryRequest { is_standby: false, ..request }),
                false => Ok(plan),
            }
        };
        let plan = survey.settle(ask, |_, plan| vec![plan.backup]);
        // The server fetches every history file, when it chooses its timeline.
        if selector.is_automatic() || !plan.as_ref().is_ok_and(|plan| !plan.uses_archive) {
            survey.unreadable_histories().next().map_or(Ok(()), Err)?;
        }
        let mut plan = plan?;
        if options.archives() && !plan.fits_archive {
            let text = message!(
                "the archive has another history under the number of timeline {}, and will refuse this server's WAL\nhint: Give the server a new repository.",
                plan.timeline
            );
            plan.warnings.push(Warning::new(WarningCode::ForeignTimeline, text));
        }
        let id = &survey.facts.backups[plan.backup.0].id;
        if let Some(time) = plan.hole_from.filter(|_| !request.is_standby).map(units::time) {
            survey.task.notice(message!(
                "recovery ends at about {time}, since the WAL after that was not kept"
            ));
        }
        let (timeline, files) =
            (plan.timeline, units::count(plan.files.len() as u64, "archived file"));
        let target = request.target.map_or("the end of the WAL".into(), Target::to_string);
        if request.timeline.is_none() {
            tracing::info!("timeline {timeline} is the one in use at {target}");
        }
        if selector.is_automatic() {
            tracing::info!("{id} is the newest usable backup on that timeline before {target}");
        }
        survey.task.step(format!(
            "recovery starts from {id}, follows timeline {timeline} through {files}, and ends {}",
            match &plan.end {
                RecoveryEnd::EndOfWal => "where the WAL does".into(),
                RecoveryEnd::EndOfBackup => "where the backup does".into(),
                RecoveryEnd::After(lsn) => format!("after the record at {lsn}"),
                RecoveryEnd::Before(lsn) => format!("before the record at {lsn}"),
                RecoveryEnd::Awaiting(target) => format!("once the server finds {target}"),
            }
        ));
        let size = survey.facts.segment_size;
        let last = last_record(survey, &plan).map(|lsn| size.segment_of(lsn));
        let tails = plan.forks.iter().chain(&plan.tail);
        // Each is held here, and again while it is written.
        let bytes = 2 * tails.clone().count() as u64 * size.bytes();
        limits::require_memory(bytes, "the WAL that the restore puts into pg_wal")?;
        let segments = tails.filter_map(|tail| {
            let is_replayed = last.is_none_or(|last| tail.segment.number <= last);
            match tail_content(survey, *tail) {
                Err(error)
                    if !is_replayed
                        && matches!(error.cause(), Some(store::Error::Damaged { .. })) =>
                {
                    None
                }
                content => Some(content),
            }
        });
        Ok(Self {
            segments: segments.collect::<Result<_>>()?,
            is_fed_by_primary: is_fed_by_primary(survey, &plan),
            can_read_ahead: can_read_ahead(survey, &plan),
            files: plan.files.iter().map(|file| file.name(size)).collect(),
            plan,
        })
    }

    /// The first and the last of `files` for each timeline, of the whole segments.
    pub(super) fn runs(&self) -> impl Iterator<Item = (&FileName, &FileName)> {
        let whole = &self.files[..self.files.partition_point(FileName::is_segment)];
        let runs = whole.chunk_by(|one, next| timeline_of(one) == timeline_of(next));
        runs.filter_map(|run| run.first().zip(run.last()))
    }
}

/// A receiver follows its server onto a timeline that has no backup yet.
fn is_fed_by_primary(survey: &Survey<'_>, plan: &RecoveryPlan) -> bool {
    let position = survey.facts.backups[plan.backup.0].position.as_ref();
    let earlier = position.filter(|_| has_receiver(survey.repository)).map(|at| at.timeline);
    let (planner, mut timelines) = (survey.planner(), earlier.into_iter().chain([plan.timeline]));
    survey.segment_count() > 0 && !timelines.any(|it| planner.is_fed_otherwise(it))
}

/// Where recovery ends, if that is known.
fn last_record(survey: &Survey<'_>, plan: &RecoveryPlan) -> Option<Lsn> {
    let position = survey.facts.backups[plan.backup.0].position.as_ref();
    let of_backup = position.map(|at| at.end).filter(|_| plan.end == RecoveryEnd::EndOfBackup);
    plan.end.position().or(of_backup)
}

fn can_read_ahead(survey: &Survey<'_>, plan: &RecoveryPlan) -> bool {
    let Some(start) = last_record(survey, plan) else { return true };
    let size = survey.facts.segment_size;
    let later =
        &plan.files[plan.files.partition_point(|it| it.segment.number < size.segment_of(start))..];
    let Some(first) = later.first() else { return true };
    let files = later.iter().take(FILES_AHEAD_MAX).copied().collect();
    let stretch =
        TimelineStretch { files, start: start.max(size.start_of(first.segment.number)), end: None };
    let mut records = 0;
    let reading = survey.wal.read(&stretch, &mut |_, _| {
        records += 1;
        if records < RECORDS_AHEAD_MAX { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    reading.is_ok() && (records == RECORDS_AHEAD_MAX || later.len() <= FILES_AHEAD_MAX)
}

fn tail_content(survey: &Survey<'_>, tail: Tail) -> Result<(FileName, Vec<u8>)> {
    let size = survey.facts.segment_size;
    let mut content =
        tail.source.map(|file| survey.wal.content(file)).transpose()?.unwrap_or_default();
    content.truncate(tail.end.map_or(size.bytes(), |end| end.0 % size.bytes()) as usize);
    content.resize(size.bytes() as usize, 0);
    Ok((FileName::of_segment(tail.segment, size), content))
}
