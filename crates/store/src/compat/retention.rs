//! Which backups and WAL may go. This module only decides; it does no I/O and reads no clock.

#[cfg(test)]
mod tests;

use jiff::Timestamp;
use postgres::Lsn;
use postgres::wal::History;

use crate::repository::{Inventory, ListedBackup, RepositoryError, Selector};
use crate::{BackupId, ClusterFacts, Result};

/// What to keep. Whatever any rule keeps stays; with no rule, all that is not named.
#[derive(Default)]
#[deprecated = "it can be wrong after a recovery or a clone; pbackup itself no longer uses it"]
pub struct Rules {
    /// This many sound full backups, and all that came after the oldest of them.
    pub full: Option<usize>,
    /// All that restoring to any moment from this one on needs.
    pub since: Option<Timestamp>,
    /// The histories that such a moment may lie on. Empty for an ordinary directory.
    pub histories: Vec<History>,
    /// The history that a restore follows unless it is told otherwise.
    pub newest_history: Option<History>,
    /// The ids of backups to remove, or the starts of them.
    pub named: Vec<String>,
}

/// What to remove.
#[derive(Debug)]
#[deprecated = "it can be wrong after a recovery or a clone; pbackup itself no longer uses it"]
pub struct Expiry {
    /// Indexes of the inventory's backups, each child before its parent.
    pub backups: Vec<usize>,
    /// Directories without a commit record.
    pub debris: Vec<BackupId>,
    /// The WAL before this, if there is a backup to tell.
    pub wal_before: Option<Lsn>,
}

impl Rules {
    /// `is_whole` says whether the archive has what a backup needs to become consistent. Nothing
    /// may be writing to the repository.
    pub fn apply(
        &self,
        inventory: &Inventory,
        is_whole: impl Fn(&ListedBackup) -> bool,
    ) -> Result<Expiry> {
        let Inventory { backups, unfinished } = inventory;
        let is_named = |id: &BackupId| self.named.iter().any(|text| text == id.as_str());
        if let Some((id, why)) = inventory.doubts().find(|(id, _)| !is_named(id)) {
            return Err(RepositoryError::Unreadable { id: id.clone(), why: why.into() }.into());
        }
        let debris: Vec<_> = unfinished.iter().map(|other| other.id.clone()).collect();
        let mut named = Vec::new();
        for text in self.named.iter().filter(|text| debris.iter().all(|id| id.as_str() != *text)) {
            named.push(inventory.select(Selector::parse(text))?);
        }

        let usable: Vec<_> =
            inventory.restorable().filter(|index| is_whole(&backups[*index])).collect();
        let mut reasons = self.reasons(inventory, &usable, &named);
        for (index, listed) in backups.iter().enumerate().rev() {
            if let Some(parent) = listed.parent.filter(|_| reasons[index].is_some()) {
                reasons[parent].get_or_insert_with(|| format!("{} builds on it", listed.id()));
            }
        }
        if let Some((index, why)) =
            named.iter().find_map(|index| Some((*index, reasons[*index].clone()?)))
        {
            return Err(RepositoryError::Needed { id: backups[index].id().clone(), why }.into());
        }
        let kept = backups.iter().zip(&reasons).filter(|(_, reason)| reason.is_some());
        Ok(Expiry {
            backups: (0..backups.len()).rev().filter(|index| reasons[*index].is_none()).collect(),
            debris,
            wal_before: kept.filter_map(|(listed, _)| Some(listed.cluster()?.start_lsn)).min(),
        })
    }

    /// For each backup, why it stays for its own sake, if it does. `usable` is newest first.
    fn reasons(
        &self,
        inventory: &Inventory,
        usable: &[usize],
        named: &[usize],
    ) -> Vec<Option<String>> {
        let backups = &inventory.backups;
        let sound = || usable.iter().copied().filter(|index| !inventory.has_damaged_pages(*index));
        let first_by_count = self.full.map(|count| {
            sound()
                .filter(|index| backups[*index].is_full())
                .nth(count.saturating_sub(1))
                .unwrap_or(0)
        });
        let first_by_time = self.since.map(|since| {
            // Without a sound one from before, any backup of that history may be the one needed.
            let base = |history: Option<&History>| {
                let is_on = |index: &usize| {
                    history.is_none_or(|history| lies_on(&backups[*index], history))
                };
                let before =
                    sound().filter(is_on).find(|index| backups[*index].finished() <= since);
                before.or_else(|| (0..backups.len()).find(is_on))
            };
            let bases = self.histories.iter().map(Some).chain([None]).filter_map(base);
            bases
                .chain(backups.iter().position(|listed| listed.finished() >= since))
                .min()
                .unwrap_or(0)
        });
        let current = self.newest_history.as_ref().and_then(|history| {
            let is_on = |index: &usize| lies_on(&backups[*index], history);
            sound().find(is_on).or_else(|| usable.iter().copied().find(is_on))
        });
        let has_rule = self.full.is_some() || self.since.is_some();
        let reason = |index: usize| match () {
            _ if usable.first() == Some(&index) => {
                Some("it is the newest backup that can be restored\nhint: First take a newer one.")
            }
            _ if current == Some(index) => Some("it is the best backup for the newest timeline"),
            // Its trouble may pass, unless the user says otherwise.
            _ if !named.contains(&index) && (index + 1 == backups.len() || usable.is_empty()) => {
                Some("it is the newest")
            }
            _ if first_by_count.is_some_and(|first| index >= first) => Some("--keep-full keeps it"),
            _ if first_by_time.is_some_and(|first| index >= first) => {
                Some("--keep-within keeps it")
            }
            _ => (!has_rule && !named.contains(&index)).then_some("it is not named"),
        };
        (0..backups.len()).map(|index| reason(index).map(Into::into)).collect()
    }
}

fn lies_on(listed: &ListedBackup, history: &History) -> bool {
    listed.cluster().and_then(ClusterFacts::last_range).is_some_and(|range| history.contains(range))
}
