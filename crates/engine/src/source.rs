//! What `take` reads.

mod catalog;
mod cluster;
mod config;
mod devices;
mod directory;
mod hazards;
mod incremental;
mod online;
mod pages;
mod reader;
mod remote;
mod server;
mod slot_limits;
mod standing;
mod stopped;
mod wal;
mod walk;

use std::path::{Path, PathBuf};

use blockio::{Mode, if_exists};
use postgres::control::ControlFile;
use postgres::manifest::Manifest;
use postgres::postmaster;
use postgres::tablespace::Tablespace;
use store::internal::Provenance;
use store::{ChangeMethod, ClusterFacts, Permissions, Place, SourceKind, repository};

pub use self::cluster::SourceCluster;
pub use self::incremental::ParentBackup;
pub use self::reader::SourceReader;
pub use self::remote::Remote;
use self::server::Server;
pub use self::standing::pushes_to;
use crate::configuration::FILE_BYTES_MAX;
use crate::history::HistoryFile;
use crate::options::TakeOptions;
use crate::pipeline::Pipeline;
use crate::{Result, Task};

/// A directory that can be backed up as it is.
pub struct LocalSource {
    /// Absolute, and without links.
    pub root: PathBuf,
    /// Absent for an ordinary directory.
    cluster: Option<SourceCluster>,
    is_running: bool,
}

/// A source that is ready to be read: for a running cluster, with its server's session.
pub struct Ready<'a> {
    source: &'a LocalSource,
    server: Option<Server<'a>>,
}

/// How the changed blocks were found, and why that way.
#[derive(Clone)]
pub struct Choice {
    pub method: ChangeMethod,
    pub reason: String,
}

/// What only reading the source could tell.
pub struct Outcome {
    pub cluster: Option<ClusterFacts>,
    /// Absent for a full backup.
    pub choice: Option<Choice>,
    /// What a person should know before relying on the backup.
    pub alarms: Vec<String>,
    /// Where the backup lies in its cluster's history.
    pub provenance: Provenance,
    /// What the source says that it sent.
    pub sent: Option<Manifest>,
}

impl LocalSource {
    pub fn recognize(given: &Path, take: &TakeOptions, task: &Task) -> Result<Self> {
        if blockio::is_object(given) {
            fail!(
                Refused,
                "{given:?} is no directory\nhint: To read a repository in remote storage, use `pbackup copy`."
            );
        }
        if given.starts_with("postgresql:") || given.starts_with("postgres:") {
            // It may hold a password.
            fail!(
                Usage,
                "DIR has to be the data directory, not a URI\nhint: Give a connection URI with -d."
            );
        }
        let disk = &task.disk;
        let on_the_way = task.watch(given).map(|watched| watched.disk(disk));
        let root = on_the_way.as_ref().unwrap_or(disk).canonicalize(given)?;
        task.watch(&root);
        if !disk.metadata(&root)?.is_dir() {
            fail!(
                Refused,
                "the source {given:?} is not a directory\nhint: Give the data directory, which holds PG_VERSION."
            );
        }
        let names = disk.list(&root)?;
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        crate::directory::require_filled(&root, disk)?;
        if !take.as_directory {
            if has("PG_VERSION") {
                let is_running = has(postmaster::PID_PATH);
                let cluster = SourceCluster::read(&root, task)?;
                if !is_running {
                    stopped::require_clean(&root, &cluster, task)?;
                }
                return Ok(Self { root, cluster: Some(cluster), is_running });
            }
            if names.iter().all(blockio::internal::belongs_to_filesystem) {
                fail!(
                    Refused,
                    "the source {given:?} is empty\ndetail: A disk that is not mounted would look like that.\nhint: Either mount it, or give --as-directory."
                );
            }
            if has("postgresql.conf") {
                fail!(
                    Refused,
                    "{given:?} holds a server's configuration, not its data\nhint: Back up {}, or give --as-directory.",
                    data_directory_of(&root, task)
                );
            }
            if if_exists(disk.metadata(&root.join(postgres::control::PATH)))?.is_some() {
                fail!(
                    Refused,
                    "{given:?} is a data directory without PG_VERSION\nhint: Repair it, or give --as-directory."
                );
            }
        }
        Ok(Self { root, cluster: None, is_running: false })
    }

    /// What a repository knows it by.
    pub fn identity(&self) -> repository::Source {
        match self.cluster.as_ref().map(|cluster| &cluster.control) {
            Some(&ControlFile { system_identifier, wal_segment_size, .. }) => {
                repository::Source::Cluster { system_identifier, wal_segment_size }
            }
            None => repository::Source::Directory(Place(self.root.clone())),
        }
    }

    /// That of the timeline that it is on.
    pub fn history(&self, task: &Task) -> Result<Option<HistoryFile>> {
        let Some(SourceCluster { control, .. }) = &self.cluster else { return Ok(None) };
        let timeline = control.current_timeline();
        let (text, written) =
            cluster::history_file(&self.root, timeline, task)?.unwrap_or_default();
        // A standby's is as old as its download.
        let written =
            written.filter(|_| control.state != postgres::control::State::InArchiveRecovery);
        let history = HistoryFile::parse(timeline, text.as_bytes(), written).ok();
        Ok(history.filter(HistoryFile::is_known).or(Some(HistoryFile::alone(timeline))))
    }

    pub fn is_cluster(&self) -> bool {
        self.cluster.is_some()
    }

    pub fn permissions(&self, task: &Task) -> Result<Permissions> {
        let mode = Mode(task.disk.metadata(&self.root)?.mode());
        Ok(if self.is_cluster() { Permissions::of_cluster(mode) } else { Permissions::Owner })
    }

    pub fn tablespaces(&self, task: &Task) -> Result<Vec<Tablespace>> {
        self.cluster.as_ref().map_or(Ok(Vec::new()), |_| walk::tablespaces(&self.root, &task.disk))
    }

    /// Every directory that reading it touches.
    pub fn directories(&self, tablespaces: &[Tablespace]) -> Vec<PathBuf> {
        let of_cluster = self.cluster.iter().flat_map(|cluster| {
            let inside =
                tablespaces.iter().map(|space| space.location.join(cluster.version_directory()));
            inside.chain([self.root.join("pg_wal")])
        });
        [self.root.clone()].into_iter().chain(of_cluster).collect()
    }

    /// Reaches the server, if there is one, and proves that it is this directory's.
    pub fn prepare<'a>(&'a self, take: &TakeOptions, task: &'a Task) -> Result<Ready<'a>> {
        let running = self.cluster.as_ref().filter(|_| self.is_running);
        let server = running.map(|cluster| Server::connect(&self.root, cluster, take, task));
        Ok(Ready { source: self, server: server.transpose()? })
    }
}

impl Ready<'_> {
    pub fn kind(&self) -> SourceKind {
        match (&self.source.cluster, &self.server) {
            (None, _) => SourceKind::Directory,
            (_, None) => SourceKind::Stopped,
            (_, Some(server)) if server.is_standby => SourceKind::Standby,
            _ => SourceKind::Primary,
        }
    }

    /// Whether it is a server that archives, as the primary or standby that it is.
    pub fn archives(&self) -> bool {
        self.server.as_ref().is_some_and(|server| server.archives)
    }

    /// Feeds the whole backup, and ends the session.
    pub fn read<'a>(
        self,
        reader: &'a SourceReader<'a>,
        parent: Option<&ParentBackup>,
        pipeline: &Pipeline<'_, 'a>,
    ) -> Result<Outcome> {
        match (&self.source.cluster, &self.server) {
            (None, _) => directory::read(reader, parent, pipeline),
            (Some(cluster), None) => stopped::read(cluster, reader, parent, pipeline),
            (Some(cluster), Some(server)) => {
                online::read(server, cluster, reader, parent, pipeline)
            }
        }
    }
}

fn data_directory_of(root: &Path, task: &Task) -> String {
    let text = task.disk.read(&root.join("postgresql.conf"), FILE_BYTES_MAX);
    let setting = text.ok().and_then(|text| postgres::config::setting(&text, "data_directory"));
    setting.map_or("the directory that SHOW data_directory names".into(), |path| {
        format!("its data_directory, {path:?}")
    })
}
