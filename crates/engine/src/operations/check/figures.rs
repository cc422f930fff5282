//! What monitoring wants to know of a repository, beside its problems.

use std::path::PathBuf;

use jiff::Timestamp;
use store::internal::LastRun;
use store::repository::{Presence, Selector};

use crate::history::BackupIndex;
use crate::survey::Survey;

#[derive(Clone, Debug, Default)]
pub struct RepositoryFigures {
    /// Those that can be restored.
    pub backups: usize,
    /// Of all backups, on all members.
    pub stored_bytes: u64,
    pub newest: Option<BackupFigures>,
    pub newest_full: Option<BackupFigures>,
    pub wal_segments: usize,
    /// When `wal-receive` last heard from its server.
    pub last_received: Option<Timestamp>,
    /// The times that can be restored without a hole, up to the latest.
    pub window: Option<(Timestamp, Timestamp)>,
    /// Each that was not given up: whether it is present, and its free space if it has a limit.
    pub members: Vec<(PathBuf, bool, Option<u64>)>,
    pub last_verify: Option<LastRun>,
    pub last_drill: Option<LastRun>,
}

#[derive(Clone, Copy, Debug)]
pub struct BackupFigures {
    /// The time from which its age counts.
    pub time: Timestamp,
    pub seconds: f64,
    pub source_bytes: u64,
    pub stored_bytes: u64,
}

impl RepositoryFigures {
    pub(super) fn of(survey: &Survey<'_>) -> Self {
        let (planner, repository, listed) =
            (survey.planner(), survey.repository, &survey.inventory.backups);
        let figures = |backup: BackupIndex| {
            let listed = &listed[backup.0];
            BackupFigures {
                time: planner.fresh_at(backup),
                seconds: listed.finished().duration_since(listed.started()).as_secs_f64(),
                source_bytes: listed.record.bytes,
                stored_bytes: listed.record.stored_bytes(),
            }
        };
        let newest = |selector| {
            planner.select_all(selector).ok()?.into_iter().map(figures).max_by_key(|it| it.time)
        };
        let live =
            Vec::from_iter(planner.live().into_iter().map(|branch| planner[branch].timeline()));
        let windows =
            planner.windows().into_iter().filter(|window| live.contains(&window.timeline));
        let members =
            repository.members().iter().filter(|it| it.presence != Presence::GivenUp).map(|it| {
                let is_present = it.presence == Presence::Present;
                let is_limited = is_present && !blockio::internal::is_prefix(&it.path);
                let free = is_limited.then(|| survey.task.disk.free_bytes(&it.path).ok()).flatten();
                (it.path.clone(), is_present, free.filter(|bytes| *bytes < u64::MAX))
            });
        Self {
            backups: planner.backups().iter().filter(|it| planner.problem(**it).is_none()).count(),
            stored_bytes: listed
                .iter()
                .map(|it| it.record.stored_bytes())
                .fold(0, u64::saturating_add),
            newest: newest(Selector::Latest),
            newest_full: newest(Selector::LatestFull),
            wal_segments: survey.segment_count(),
            last_received: survey.wal.last_received.filter(|time| *time > Timestamp::UNIX_EPOCH),
            window: windows.map(|window| (window.from, window.to)).max_by_key(|(_, to)| *to),
            members: members.collect(),
            last_verify: LastRun::read("verify", repository),
            last_drill: LastRun::read("drill", repository),
        }
    }
}
