//! `pbackup info`: what a backup is.

use std::path::PathBuf;

use store::internal::Margin;
use store::{Access, Area, Backup, Format, Opener, Origin, Overview, Record};

use super::{Needs, perform};
use crate::options::RepositoryOptions;
use crate::repository::Inputs;
use crate::{Context, Message, Result, Task, WarningCode, damage, margins};

pub struct InfoOptions {
    pub backup: PathBuf,
    pub repository: RepositoryOptions,
    pub search: Vec<PathBuf>,
}

pub enum BackupInfo {
    Ours {
        record: Box<Record>,
        /// Where each destination is now, if it was found.
        found: Vec<Option<PathBuf>>,
        /// Whether one that was not found may lie where nothing could be read.
        has_trouble: bool,
        /// How many more destinations it and its ancestors may lose.
        survivable_losses: usize,
    },
    Stock(Box<StockBackup>),
}

/// A backup by PostgreSQL's own tools.
pub struct StockBackup {
    pub origin: Origin,
    pub state_id: String,
    pub format: Format,
    /// As its label has it.
    pub start_time: Option<String>,
    pub is_incremental: bool,
    pub parent_start: Option<String>,
    pub files: u64,
    pub bytes: u64,
}

pub fn info(options: &InfoOptions, context: &Context) -> Result<BackupInfo> {
    perform(context, Needs::default(), |task| run(options, task))
}

fn run(info: &InfoOptions, task: &Task) -> Result<BackupInfo> {
    let inputs =
        Inputs::find(std::slice::from_ref(&info.backup), &info.repository, &info.search, task)?;
    let opener = inputs.opener(Access::Plan, task);
    let overview = opener.overview(&inputs.paths[0])?;
    // Our record says it all, even when volumes are lost. Without one, the backup has to be opened.
    let described = match overview.record.clone() {
        Some(record) => {
            for alarm in &record.origin.alarms {
                task.alarm(WarningCode::TakenWithWarning, message!("when it was taken: {alarm}"));
            }
            let real = |found: &PathBuf| task.disk.canonicalize(found).unwrap_or(found.clone());
            let found = overview.located.iter().map(|it| it.as_ref().map(real)).collect();
            let has_trouble = !overview.troubles().is_empty();
            let survivable_losses = survivable_losses(&record, &overview, &opener, task);
            BackupInfo::Ours { record: record.into(), found, has_trouble, survivable_losses }
        }
        None => BackupInfo::Stock(describe_stock(&opener.open(&overview.path)?).into()),
    };
    for defect in overview.defects() {
        task.alarm(damage::code_of(&defect, &overview.troubles()), Message::of(&defect.0));
    }
    Ok(described)
}

/// An ancestor that is not found survives nothing.
fn survivable_losses(record: &Record, overview: &Overview, opener: &Opener, task: &Task) -> usize {
    let directories: Vec<_> = overview.located.iter().flatten().cloned().collect();
    let own = Margin::of(&task.disk, record, &directories);
    if record.parity() > 0 && own.lost > 0 && overview.defects().is_empty() {
        task.alarm(
            WarningCode::BackupDefect,
            margins::needs_repair(record, &overview.path, directories.len(), task),
        );
    }
    if own.survives == 0 || record.origin.parent.is_none() {
        return own.survives;
    }
    let ancestry = opener.open_as_parent(&overview.path).map(|backup| backup.ancestry());
    let found = ancestry.ok().filter(|it| it.problems.is_empty()).unwrap_or_default().directories;
    let theirs = margins::of_directories(&found, task).into_iter().map(|it| it.margin.survives);
    theirs.min().unwrap_or(0).min(own.survives)
}

fn describe_stock(backup: &Backup) -> StockBackup {
    let data = backup.items().iter().map(|item| &item.entry).filter(|it| it.area == Area::Data);
    let sizes: Vec<_> = data.filter_map(|entry| Some(entry.file()?.size)).collect();
    StockBackup {
        origin: backup.origin().clone(),
        state_id: backup.state_id().to_string(),
        format: backup.format(),
        start_time: backup.cluster().and_then(|it| it.label.as_ref()?.start_time()),
        is_incremental: backup.is_incremental(),
        parent_start: backup
            .cluster()
            .and_then(store::Cluster::parent_start)
            .map(|it| it.to_string()),
        files: sizes.len() as u64,
        bytes: sizes.iter().sum(),
    }
}
