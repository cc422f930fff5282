//! Looking into one backup: whether it is whole, and whether its WAL is the archive's.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io::Read;
use std::path::Path;

use blockio::{Crc, in_parallel};
use postgres::Timeline;
use postgres::wal::{FileName, Segment};
use store::internal::{
    Commit, crc, crc_of, first_whole, has_whole_catalog, hash_of, stream_file, stream_stored,
    stream_wal,
};
use store::repository::ListedBackup;
use store::{Area, Backup, Item};

use super::{LOOKUPS_AT_ONCE, Survey};
use crate::Task;
use crate::bounds::HISTORY_BYTES_MAX;
use crate::history::{Agreement, BackupIndex, HistoryFile, Position, WalFile};

impl Survey<'_> {
    /// Says whether any has turned out lost, or unreadable.
    pub(super) fn check_catalogs(&mut self, mut backups: BTreeSet<BackupIndex>) -> bool {
        backups.retain(|backup| {
            let facts = &self.facts.backups[backup.0];
            facts.loss.is_none() && facts.doubt.is_none() && self.catalogs_read.insert(*backup)
        });
        let backups = Vec::from_iter(backups);
        let Ok(results) = in_parallel(&backups, LOOKUPS_AT_ONCE, |backup| {
            Ok::<_, Infallible>(has_whole_catalog(
                self.repository,
                &self.inventory.backups[backup.0],
            ))
        });
        let is_changed = results.iter().any(|result| !matches!(result, Ok(true)));
        for (backup, result) in backups.iter().zip(results) {
            let facts = &mut self.facts.backups[backup.0];
            match result {
                Ok(true) => {}
                Ok(false) => facts.loss = Some("its catalog is damaged".into()),
                Err(trouble) => facts.doubt = Some(trouble.to_string()),
            }
        }
        is_changed
    }

    /// Says whether that has added to the facts. What cannot be read stays unknown.
    pub(super) fn examine(&mut self, index: BackupIndex) -> bool {
        let (listed, facts) = (&self.inventory.backups[index.0], &self.facts.backups[index.0]);
        let Some(mut position) = facts.position.clone().filter(|_| facts.loss.is_none()) else {
            return false;
        };
        if !position.has_wal {
            return self.checks_wal && self.check_archived_wal(index, listed);
        }
        let lacks_history = position.history.is_none() && position.timeline != Timeline(1);
        let is_unproven = self.facts.agreement(&position) == Agreement::Unknown;
        let Some(backup) = (lacks_history || is_unproven).then(|| self.open(listed)).flatten()
        else {
            return false;
        };
        if is_unproven {
            self.compare_last_segment(&backup, &mut position);
        }
        if lacks_history {
            self.find_history(&backup, &mut position);
        }
        self.facts.backups[index.0].position = Some(position);
        true
    }

    /// Without its key, a backup still tells the checksums of its files.
    fn open(&self, listed: &ListedBackup) -> Option<Backup> {
        let opener = self.task.opener(&self.repository.backup_folders(), self.task.read_access());
        opener.open_as_parent(listed.path()).ok()
    }

    fn find_history(&self, backup: &Backup, position: &mut Position) {
        let timeline = position.timeline;
        let Some(item) = in_wal(backup, &FileName::of_history(timeline)) else { return };
        if let Ok(text) = backup.read_small(item, HISTORY_BYTES_MAX) {
            position.history = HistoryFile::parse(timeline, &text, None).ok();
        } else if let Some((crc, archived)) = crc(item).zip(self.facts.histories.get(&timeline))
            && archived.is_known()
            && crc != Crc::of(archived.text.as_bytes())
        {
            position.compared = Some(Agreement::Differs);
        }
    }

    fn compare_last_segment(&self, backup: &Backup, position: &mut Position) {
        let size = self.facts.segment_size;
        let file = WalFile::whole(position.last_segment(size));
        let Some(item) = in_wal(backup, &file.name(size)) else { return };
        let valid = position.end.0 - size.start_of(file.segment.number).0;
        let Ok(own) = stream_file(backup, item, |own| hash_of(own, valid)) else {
            let is_same = self.look_into(file, crc_of).is_some_and(|it| Some(it) == crc(item));
            position.compared = is_same.then_some(Agreement::Agrees);
            return;
        };
        let Some(archived) = self.look_into(file, |it| hash_of(it, valid)) else { return };
        position.compared =
            Some(if own == archived { Agreement::Agrees } else { Agreement::Differs });
        let commit = stream_file(backup, item, |own| Commit::last_before(own, position.end));
        position.last_commit = commit.ok().flatten().map(|commit| commit.time);
    }

    /// What `consume` makes of an archived file, if the members agree on that and one has it whole.
    fn look_into<T>(&self, file: WalFile, consume: impl Fn(&mut dyn Read) -> T) -> Option<T> {
        let (copies, Task { disk, keys, .. }) = (self.wal.copies(file), self.task);
        let fingerprint = copies.first()?.facts.fingerprint;
        copies.iter().all(|copy| copy.facts.fingerprint == fingerprint).then_some(())?;
        Some(first_whole(copies, |copy| stream_wal(copy, disk, keys, &consume)).ok()?.0)
    }

    /// A backup without WAL is no better than the archive's copies of that.
    fn check_archived_wal(&mut self, index: BackupIndex, listed: &ListedBackup) -> bool {
        let needed =
            listed.cluster().into_iter().flat_map(|it| it.needed_segments(self.facts.segment_size));
        let needed: Vec<Segment> = needed.collect();
        let checked = in_parallel(&needed, self.task.jobs(), |segment| {
            match self.wal.copies(WalFile::whole(*segment)) {
                [] => Ok(()),
                copies => {
                    first_whole(copies, |it| stream_stored(it, &self.task.disk, |_| ())).map(drop)
                }
            }
        });
        let facts = &mut self.facts.backups[index.0];
        match checked {
            Ok(_) => return false,
            Err(damage @ store::Error::Damaged { .. }) => facts.loss = Some(damage.to_string()),
            Err(trouble) => facts.doubt = Some(trouble.to_string()),
        }
        true
    }
}

fn in_wal<'b>(backup: &'b Backup, name: &FileName) -> Option<&'b Item> {
    backup.find(Area::Data, &Path::new("pg_wal").join(name.as_str()))
}
