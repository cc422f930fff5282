//! The backups of a repository, as their commit records describe them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::convert::Infallible;
use std::path::{Path, PathBuf};

use blockio::{if_exists, in_parallel, is_object};
use jiff::Timestamp;

use super::{BACKUPS, LOOKUPS_AT_ONCE, Repository, RepositoryError};
use crate::layout::{BEGIN, RECORD};
use crate::record::{guests, striped_record};
use crate::{BackupId, ClusterFacts, Error, Record, Result};

/// A backup with a commit record.
#[derive(Clone, Debug)]
pub struct ListedBackup {
    /// What it is.
    pub record: Record,
    /// Its destinations that are present.
    pub directories: Vec<PathBuf>,
    /// The index of the backup that it builds on, which is lower than its own.
    pub parent: Option<usize>,
    /// Why it cannot be restored, if its own or an ancestor's metadata says so.
    pub problem: Option<String>,
    /// Why a destination could not be read, which may be whole all the same.
    pub doubt: Option<String>,
}

/// A directory without a commit record that can be read.
#[derive(Clone, Debug)]
pub struct Unfinished {
    /// Its name.
    pub id: BackupId,
    /// Where it is.
    pub directories: Vec<PathBuf>,
    /// Present if it may be complete all the same: why that is unknown.
    pub doubt: Option<String>,
}

enum Found {
    Complete(Box<ListedBackup>),
    Unfinished(Unfinished),
}

/// What a listing found.
#[derive(Debug, Default)]
pub struct Inventory {
    /// Oldest first, by the clocks of the hosts that took them.
    pub backups: Vec<ListedBackup>,
    /// Being written, cut off, half expired, or unreadable.
    pub unfinished: Vec<Unfinished>,
}

/// How a user names a backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selector<'a> {
    /// `latest`.
    Latest,
    /// `latest-full`.
    LatestFull,
    /// An id, or the start of one.
    Id(&'a str),
}

impl<'a> Selector<'a> {
    /// Any text but the two words stands for an id.
    pub fn parse(text: &'a str) -> Self {
        match text {
            "latest" => Self::Latest,
            "latest-full" => Self::LatestFull,
            id => Self::Id(id),
        }
    }

    /// Whether it leaves the choice to us.
    pub fn is_automatic(self) -> bool {
        !matches!(self, Self::Id(_))
    }

    /// Whether it may stand for `listed`.
    pub fn admits(self, listed: &ListedBackup) -> bool {
        match self {
            Self::Latest => true,
            Self::LatestFull => listed.is_full(),
            Self::Id(start) => !start.is_empty() && listed.id().as_str().starts_with(start),
        }
    }
}

impl ListedBackup {
    /// Its name in the repository.
    pub fn id(&self) -> &BackupId {
        &self.record.id
    }

    /// One of its destinations, by which it can be opened.
    pub fn path(&self) -> &Path {
        &self.directories[0]
    }

    /// Absent for an ordinary directory.
    pub fn cluster(&self) -> Option<&ClusterFacts> {
        self.record.origin.cluster.as_ref()
    }

    /// When reading began.
    pub fn started(&self) -> Timestamp {
        self.record.origin.started.unwrap_or(Timestamp::UNIX_EPOCH)
    }

    /// The earliest time that it can be recovered to.
    pub fn finished(&self) -> Timestamp {
        self.record.origin.finished.unwrap_or(self.started())
    }

    /// Whether it needs no other.
    pub fn is_full(&self) -> bool {
        self.record.origin.parent.is_none()
    }
}

impl Inventory {
    /// Orders `backups`, links each to its parent, and finds what is wrong with their chains.
    pub(crate) fn new(mut backups: Vec<ListedBackup>, unfinished: Vec<Unfinished>) -> Self {
        backups.sort_by(|a, b| (a.started(), a.id()).cmp(&(b.started(), b.id())));
        // A clock that was set back must not put a child before its parent.
        let mut waiting: HashMap<_, Vec<ListedBackup>> = HashMap::new();
        let known: HashSet<_> = backups.iter().map(|listed| listed.record.state_id.0).collect();
        let (mut ordered, mut by_state) =
            (Vec::<ListedBackup>::new(), HashMap::<_, Vec<usize>>::new());
        for listed in backups {
            let mut ready = vec![listed];
            while let Some(mut listed) = ready.pop() {
                let parent = listed.record.origin.parent.as_ref().map(|parent| parent.state_id.0);
                // A combined backup holds the state of its input. Readers prefer the recorded one.
                let recorded = listed.record.origin.parent.as_ref().map(|parent| &parent.path);
                let is_recorded = |at: &&usize| {
                    recorded.is_some_and(|it| it.ends_with(ordered[**at].id().as_str()))
                };
                let holders = parent.and_then(|state| by_state.get(&state));
                listed.parent =
                    holders.and_then(|all| all.iter().find(is_recorded).or(all.last()).copied());
                if let Some(state) =
                    parent.filter(|state| listed.parent.is_none() && known.contains(state))
                {
                    waiting.entry(state).or_default().push(listed);
                    continue;
                }
                ready.extend(waiting.remove(&listed.record.state_id.0).into_iter().flatten().rev());
                by_state.entry(listed.record.state_id.0).or_default().push(ordered.len());
                ordered.push(listed);
            }
        }
        ordered.extend(waiting.into_values().flatten());
        for index in 0..ordered.len() {
            ordered[index].problem = problem(&ordered[index], &ordered);
        }
        Self { backups: ordered, unfinished }
    }

    /// The backup at `index` and its ancestors, newest first.
    pub fn chain(&self, index: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(index), |index| self.backups[*index].parent)
    }

    /// The indexes of the backups without a known problem, newest first.
    pub fn restorable(&self) -> impl Iterator<Item = usize> {
        (0..self.backups.len()).rev().filter(|index| self.backups[*index].problem.is_none())
    }

    /// Each backup that could not be read in full, and why. Nothing may delete or replace it unasked.
    pub fn doubts(&self) -> impl Iterator<Item = (&BackupId, &str)> {
        let listed = self.backups.iter().map(|listed| (listed.id(), &listed.doubt));
        let unfinished = self.unfinished.iter().map(|other| (&other.id, &other.doubt));
        listed.chain(unfinished).filter_map(|(id, doubt)| Some((id, doubt.as_deref()?)))
    }

    /// The index of the one backup that has the id, or else of the newest that can be restored.
    pub fn select(&self, selector: Selector<'_>) -> Result<usize> {
        let Selector::Id(text) = selector else {
            let found = self.restorable().find(|index| selector.admits(&self.backups[*index]));
            return Ok(found.ok_or(RepositoryError::NoBackup)?);
        };
        let mut found =
            self.backups.iter().enumerate().filter(|(_, listed)| selector.admits(listed));
        match (found.next(), found.next()) {
            (Some((index, _)), None) => Ok(index),
            (Some((_, one)), Some((_, other))) => {
                let (text, one, other) = (text.into(), one.id().clone(), other.id().clone());
                Err(RepositoryError::AmbiguousBackup { text, one, other }.into())
            }
            (None, _) => Err(RepositoryError::UnknownBackup(text.into()).into()),
        }
    }
}

fn problem(listed: &ListedBackup, all: &[ListedBackup]) -> Option<String> {
    let destinations = &listed.record.destinations;
    let lost = destinations.len().saturating_sub(listed.directories.len());
    match listed.parent.map(|parent| &all[parent]) {
        _ if lost > listed.record.spare_destinations() => {
            let why = listed.doubt.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
            Some(format!("it lacks {lost} of its {} destinations{why}", destinations.len()))
        }
        None if !listed.is_full() => Some("its parent is missing".into()),
        Some(parent) if parent.problem.is_some() => {
            Some(format!("its parent {} cannot be restored", parent.id()))
        }
        _ => None,
    }
}

impl Repository {
    /// Reads one commit record of each backup.
    pub fn inventory(&self) -> Result<Inventory> {
        let mut directories: BTreeMap<BackupId, Vec<PathBuf>> = BTreeMap::new();
        for member in self.present() {
            let absent = |error: blockio::Error| RepositoryError::Absent {
                member: member.into(),
                why: error.to_string(),
            };
            let folder = member.join(BACKUPS);
            for name in self.disk.list(&folder).map_err(absent)? {
                // What a person has put there is never ours to judge, or to delete.
                if let Some(id) = name.to_str().and_then(BackupId::generated) {
                    directories.entry(id).or_default().push(folder.join(name));
                }
            }
        }
        let directories = Vec::from_iter(directories);
        let Ok(found) = in_parallel(&directories, LOOKUPS_AT_ONCE, |(id, directories)| {
            Ok::<_, Infallible>(self.examine(id, directories))
        });
        let (mut backups, mut unfinished) = (Vec::new(), Vec::new());
        for found in found.into_iter().flatten() {
            match found {
                Found::Complete(listed) => backups.push(*listed),
                Found::Unfinished(other) => unfinished.push(other),
            }
        }
        Ok(Inventory::new(backups, unfinished))
    }

    /// What the `directories` named `id` hold, if anything.
    fn examine(&self, id: &BackupId, directories: &[PathBuf]) -> Option<Found> {
        let mut doubt = self.absences().next().map(|absence| absence.to_string());
        let record = directories.iter().find_map(|directory| {
            match self.read_record(directory) {
                Ok(record) if record.id == *id => return Some(record),
                Ok(_) => doubt = Some(format!("{directory:?} holds another backup")),
                Err(Error::Io(cause)) if cause.is_not_found() => {}
                Err(error) => doubt = Some(error.to_string()),
            }
            None
        });
        if let Some(record) = record {
            return Some(Found::Complete(Box::new(self.listed(record, directories.to_vec()))));
        }
        let is_gone =
            directories.iter().all(|path| blockio::internal::is_emptied_prefix(&self.disk, path));
        let unfinished = Unfinished { id: id.clone(), directories: directories.to_vec(), doubt };
        (!is_gone).then_some(Found::Unfinished(unfinished))
    }

    /// An NFS client remembers for a minute that a file was not there, unless it opens the
    /// directory. Listing it would cache the sizes of files that are still growing.
    fn read_record(&self, directory: &Path) -> Result<Record> {
        match striped_record(&self.disk, directory) {
            Err(Error::Io(cause)) if cause.is_not_found() && !is_object(directory) => {
                self.disk.open(directory)?;
                striped_record(&self.disk, directory)
            }
            result => result,
        }
    }

    /// With those of `directories` that are its destinations: one that had no room may be empty.
    fn listed(&self, record: Record, mut directories: Vec<PathBuf>) -> ListedBackup {
        let mut doubt = None;
        let mut has = |directory: &Path, name| {
            let found = if_exists(self.disk.metadata(&directory.join(name)));
            found
                .map_err(|error| doubt = Some(Error::from(error).to_string()))
                .is_ok_and(|it| it.is_some())
        };
        let mut is_destination = |it: &PathBuf| has(it, RECORD) || has(it, BEGIN);
        directories.retain(&mut is_destination);
        if directories.len() > record.destinations.len() {
            // One was dropped and replaced, and has come back.
            directories.sort_by_cached_key(|it| self.disk.metadata(&it.join(RECORD)).is_err());
        }
        if directories.len() < record.destinations.len() {
            let inside = directories.iter().map(|it| guests(&self.disk, it));
            match inside.collect::<Result<Vec<_>>>() {
                Ok(inside) => {
                    directories.extend(inside.concat().into_iter().filter(is_destination))
                }
                Err(error) => doubt = Some(error.to_string()),
            }
        }
        ListedBackup { record, directories, parent: None, problem: None, doubt }
    }

    /// Removes a backup. Its records go first and durably, so it is never complete without its data.
    pub fn remove_backup(&self, id: &BackupId) -> Result<()> {
        let directories: Vec<_> =
            self.backup_folders().iter().map(|folder| folder.join(id.as_str())).collect();
        for directory in &directories {
            if_exists(self.disk.remove_file(&directory.join(RECORD)))?;
            if_exists(self.disk.sync_directory(directory))?;
        }
        directories
            .iter()
            .try_for_each(|directory| if_exists(self.disk.remove_tree(directory)).map(drop))?;
        Ok(())
    }
}
