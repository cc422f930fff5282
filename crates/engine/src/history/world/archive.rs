//! The repository: what enters it, what leaves it, and what the planner can read of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use jiff::Timestamp;
use postgres::internal::WalEvent;
use postgres::{Lsn, Timeline};
use store::BackupId;
use store::internal::{Commit, GivenUp};
use store::repository::Fingerprint;

use super::{Record, Server, ServerIndex, World, size};
use crate::Result;
use crate::history::{
    BackupFacts, BackupIndex, BranchName, Expiry, HistoryFacts, LastCommit, Planner, Reading,
    RetentionRules, SegmentFile, TimelineStretch, WalFile, WalReader,
};
use crate::refusal::Refusal;

#[derive(Clone)]
pub struct Repository {
    pub facts: HistoryFacts,
    pub files: BTreeMap<WalFile, Vec<Record>>,
    /// The files whose key is not at hand.
    pub locked: BTreeSet<WalFile>,
    /// For each backup, its server as that was at the end.
    pub contents: BTreeMap<BackupId, (ServerIndex, Server)>,
    /// The first server that archived under each number.
    pub owners: BTreeMap<Timeline, ServerIndex>,
}

pub fn described(records: &[Record]) -> SegmentFile {
    let finished = records.last().expect("no file is empty").time;
    SegmentFile { fingerprint: Fingerprint::of(&finished.as_second().to_le_bytes()), finished }
}

impl Repository {
    pub fn new() -> Self {
        let facts = HistoryFacts {
            segment_size: size(),
            backups: Vec::new(),
            unfinished: Vec::new(),
            histories: BTreeMap::new(),
            segments: BTreeMap::new(),
            partials: BTreeMap::new(),
            given_up: BTreeSet::new(),
        };
        let (files, locked, contents, owners) = Default::default();
        Self { facts, files, locked, contents, owners }
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner::new(&self.facts, self)
    }

    /// It differs after any change.
    pub fn summary(&self) -> [usize; 5] {
        let HistoryFacts { backups, histories, given_up, .. } = &self.facts;
        let records = self.files.values().map(Vec::len).sum();
        let losses = backups.iter().filter(|backup| backup.loss.is_some()).count();
        [records, backups.len(), losses, histories.len(), given_up.len()]
    }

    /// Removes the archived files that `goes` names.
    pub fn remove_files(&mut self, goes: impl Fn(WalFile) -> bool) {
        self.files.retain(|file, _| !goes(*file));
        self.facts.segments.retain(|segment, _| !goes(WalFile::whole(*segment)));
        self.facts
            .partials
            .retain(|segment, _| !goes(WalFile { segment: *segment, is_partial: true }));
        self.compare_backups();
    }

    /// Whether `expire` may have removed WAL after `backup`.
    pub fn is_before_hole(&self, backup: &BackupFacts) -> bool {
        let start = backup.position.as_ref().unwrap().start;
        self.facts
            .given_up
            .iter()
            .any(|mark| matches!(mark, GivenUp::Wal(hole) if start < hole.end))
    }

    /// Records that a branch is given up.
    pub fn give_up(&mut self, name: &BranchName) -> Result<()> {
        let marks = self.planner().give_up(name)?;
        self.facts.given_up.extend(marks);
        Ok(())
    }

    pub fn expire(&mut self, rules: &RetentionRules, now: Timestamp) -> Result<()> {
        let expiry = self.planner().expiry(rules, now)?;
        self.remove_backups(&expiry);
        let doomed = self.files.keys().map(|file| file.segment).filter(|it| expiry.covers(*it));
        self.facts.given_up.extend(expiry.holes(doomed, size()).into_iter().map(GivenUp::Wal));
        self.remove_files(|file| expiry.covers(file.segment));
        Ok(())
    }

    fn remove_backups(&mut self, expiry: &Expiry) {
        let mut places = BTreeMap::new();
        for (index, mut backup) in std::mem::take(&mut self.facts.backups).into_iter().enumerate() {
            if expiry.backups().contains(&BackupIndex(index)) {
                self.contents.remove(&backup.id);
                continue;
            }
            let place = |parent| *places.get(&parent).expect("expire keeps a kept backup's parent");
            backup.parent = backup.parent.map(place);
            places.insert(BackupIndex(index), BackupIndex(self.facts.backups.len()));
            self.facts.backups.push(backup);
        }
    }

    fn open(&self, file: WalFile) -> Result<&[Record]> {
        if self.locked.contains(&file) {
            return Err(Refusal::Scratch(std::io::ErrorKind::PermissionDenied.into()).into());
        }
        Ok(&self.files[&file])
    }
}

impl WalReader for Repository {
    fn last_commit(&self, file: WalFile) -> LastCommit {
        let Ok(records) = self.open(file) else { return LastCommit::Unknown };
        let last = records.iter().rfind(|record| record.row().is_some());
        last.map_or(LastCommit::None, |it| LastCommit::Is(Commit { lsn: it.lsn, time: it.time }))
    }

    fn read(
        &self,
        stretch: &TimelineStretch,
        visit: &mut dyn FnMut(Lsn, WalEvent) -> ControlFlow<()>,
    ) -> Result<Reading> {
        let (mut last, mut end) = (None, stretch.start);
        for file in &stretch.files {
            for record in self.open(*file)?.iter().filter(|record| record.lsn >= stretch.start) {
                if stretch.end.is_some_and(|limit| record.lsn >= limit) {
                    return Ok(Reading { last_origin: 0, end, broken_at: None });
                }
                if last.replace(record.time).is_some_and(|last| Some(last) != record.previous) {
                    return Ok(Reading {
                        last_origin: 0,
                        end,
                        broken_at: Some(file.segment.number),
                    });
                }
                if visit(record.lsn, record.event.clone()).is_break() {
                    return Ok(Reading { last_origin: 0, end, broken_at: None });
                }
                end = record.end;
            }
        }
        Ok(Reading { last_origin: 0, end, broken_at: None })
    }

    fn require_readable(&self, files: &[WalFile]) -> Result<()> {
        files.iter().try_for_each(|file| self.open(*file).map(drop))
    }
}

impl World {
    /// Says whether the archive takes this server's files.
    fn admit(&mut self, index: ServerIndex) -> bool {
        let (server, repository) = (&mut self.servers[index.0], &self.repository);
        let owner = repository.owners.get(&server.history.timeline());
        let clashes =
            repository.facts.histories.values().any(|it| it.clashes_with(&server.history));
        server.is_stalled |= server.archives
            && !server.is_standby
            && (clashes || owner.is_some_and(|it| *it != index));
        server.archives && !server.is_stalled
    }

    /// Release 1 archives only the file that the server hands it.
    pub(super) fn archive_history(&mut self, server: ServerIndex) {
        if self.admit(server) {
            let count = if self.is_release_1 { 1 } else { usize::MAX };
            let way: Vec<_> = self[server].history.ends().take(count).collect();
            for (timeline, _) in way.into_iter().filter(|(timeline, _)| timeline.0 > 1) {
                if !self.repository.facts.histories.contains_key(&timeline) {
                    let founder = self.founder(server, timeline);
                    self.repository.owners.entry(timeline).or_insert(founder);
                    self.repository.facts.histories.insert(timeline, self[founder].history.clone());
                }
            }
        }
    }

    /// The primary that wrote `timeline`, which is on the way of `server`.
    pub fn founder(&self, server: ServerIndex, timeline: Timeline) -> ServerIndex {
        if !self[server].is_standby && self[server].history.timeline() == timeline {
            return server;
        }
        let fits = |other: &ServerIndex| {
            let Server { history, is_standby, .. } = &self[*other];
            !is_standby
                && history.timeline() == timeline
                && self[server].history.text.starts_with(&history.text)
        };
        let shared = |other: &ServerIndex| {
            self[*other].log.iter().zip(&self[server].log).take_while(|(a, b)| a == b).count()
        };
        (0..self.servers.len()).map(ServerIndex).filter(fits).max_by_key(shared).unwrap()
    }

    pub(super) fn archive(&mut self, server: ServerIndex, file: WalFile) {
        if !self.admit(server) {
            return;
        }
        let founder = self.founder(server, file.segment.timeline);
        if *self.repository.owners.entry(file.segment.timeline).or_insert(founder) != founder {
            return;
        }
        if !self.is_release_1 {
            self.archive_history(server);
        }
        let records = self[server].records_in(file.segment.number).to_vec();
        let Repository { facts, files, .. } = &mut self.repository;
        // Of two `.partial` files, the longer stays.
        if files.get(&file).is_none_or(|known| records.starts_with(known)) {
            let names = if file.is_partial { &mut facts.partials } else { &mut facts.segments };
            names.insert(file.segment, described(&records));
            files.insert(file, records);
            self.repository.compare_backups();
        }
    }
}
