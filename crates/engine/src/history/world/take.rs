//! Taking a backup, and what a survey then knows of it.

use postgres::internal::WalEvent;
use store::internal::ServerStatus;
use store::repository::Selector;
use store::{BackupId, SourceKind};

use super::archive::described;
use super::{Repository, ServerIndex, World, size};
use crate::history::{Agreement, BackupFacts, BackupIndex, HistoryFile, Position, WalFile};

/// How a backup is taken.
#[derive(Clone, Copy, Debug)]
pub struct Take {
    pub is_incremental: bool,
    pub is_stopped: bool,
    pub lacks_wal: bool,
    /// Over a connection, which does not tell when the history file was written.
    pub is_remote: bool,
    /// A row that commits between the end of the backup and the switch that follows it.
    pub straggler: Option<u32>,
}

impl Take {
    /// Of a running server, with its WAL.
    pub const FULL: Self = Self {
        is_incremental: false,
        is_stopped: false,
        lacks_wal: false,
        is_remote: false,
        straggler: None,
    };
}

impl World {
    /// A full backup. Any name that does not begin another will do.
    pub fn take(&mut self, server: ServerIndex, name: &str) {
        self.take_with(server, name, Take::FULL);
    }

    pub fn take_with(&mut self, server: ServerIndex, name: &str, take: Take) {
        let history = self[server].history_file();
        let history = if take.is_remote { undated(history) } else { history };
        let parent = || self.repository.planner().parent_for(Selector::Latest, Some(&history));
        // `take` itself turns down a parent that its server has not reached.
        let is_reached = |parent: &BackupIndex| {
            let position = self.repository.facts.backups[parent.0].position.as_ref();
            position.unwrap().end <= self[server].end()
        };
        let parent = take.is_incremental.then(parent).flatten().filter(is_reached);
        let mut position = self.run_backup(server, take);
        let (id, client_time) =
            (BackupId::try_from(name.to_owned()).unwrap(), self.moment() + self.client_error);
        let mut order = self.repository.planner().next_order(client_time);
        if self.is_release_1 {
            let server = &self[server];
            position = Position {
                is_unrecorded: true,
                // Found in its `pg_wal`.
                history: position
                    .history
                    .filter(|it| position.has_wal && it.is_known())
                    .map(undated),
                segments: Vec::new(),
                server_time: None,
                archives: None,
                is_announced: position.archives == Some(true) && !server.is_stalled,
                ..position
            };
            order = client_time;
        }
        self.repository.contents.insert(id.clone(), (server, self[server].clone()));
        self.repository.facts.backups.push(BackupFacts {
            id,
            is_full: parent.is_none(),
            parent,
            loss: None,
            doubt: None,
            is_degraded: false,
            has_damaged_pages: false,
            client_time,
            order,
            position: Some(position),
        });
        self.repository.compare_backups();
    }

    fn run_backup(&mut self, index: ServerIndex, take: Take) -> Position {
        let kind = match self[index].is_standby {
            true => SourceKind::Standby,
            false if take.is_stopped => SourceKind::Stopped,
            false => SourceKind::Primary,
        };
        if kind == SourceKind::Primary {
            self.switch(index);
            self.checkpoint(index, WalEvent::Other);
            self.write(index, WalEvent::Other);
        } else if kind == SourceKind::Stopped {
            self.switch(index);
            self.checkpoint(index, WalEvent::Restart);
        }
        let (start, end) = (self[index].checkpoint, self[index].end());
        if kind == SourceKind::Primary {
            take.straggler.into_iter().for_each(|row| _ = self.commit(index, row));
            self.switch(index);
        }
        let (server, has_wal) = (&self[index], !take.lacks_wal);
        let whole = size().segments(start, end).filter(|it| *it < size().segment_of(server.end()));
        let described = |number| {
            (
                server.history.segment(number, size()),
                described(server.records_in(number)).fingerprint,
            )
        };
        let history = server.history_file();
        Position {
            kind,
            start,
            end,
            timeline: history.timeline(),
            has_wal,
            is_unrecorded: false,
            history: Some(if take.is_remote { undated(history) } else { history }),
            segments: whole.filter(|_| has_wal).map(described).collect(),
            server_time: Some(self.moment()),
            archives: (kind == SourceKind::Primary).then_some(server.archives),
            standing: ServerStatus::default(),
            is_announced: false,
            compared: None,
            last_commit: None,
        }
    }
}

impl Repository {
    /// Where names do not tell, a survey reads a backup's last segment and the archive's.
    pub(super) fn compare_backups(&mut self) {
        for index in 0..self.facts.backups.len() {
            let position = self.facts.backups[index].position.as_mut().unwrap();
            (position.compared, position.last_commit) = (None, None);
            let backup = &self.facts.backups[index];
            let position = backup.position.as_ref().unwrap();
            if !position.has_wal || self.facts.agreement(position) != Agreement::Unknown {
                continue;
            }
            let last = position.last_segment(size());
            let mut own = self.contents[&backup.id].1.records_in(last.number);
            own = &own[..own.partition_point(|record| record.lsn < position.end)];
            let is_same = self.files[&WalFile::whole(last)].starts_with(own);
            let last_commit = own.iter().rfind(|it| it.row().is_some()).map(|it| it.time);
            let position = self.facts.backups[index].position.as_mut().unwrap();
            position.compared = Some(if is_same { Agreement::Agrees } else { Agreement::Differs });
            position.last_commit = last_commit;
        }
    }
}

fn undated(mut history: HistoryFile) -> HistoryFile {
    history.written = None;
    history
}
