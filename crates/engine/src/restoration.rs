//! The steps of a restore, which `restore`, `mount`, `open` and `drill` all take: choosing the backup
//! and the way of recovery, preparing the edits, and writing the tree.

use std::path::PathBuf;

use blockio::internal::Scheme;
use postgres::Timeline;
use postgres::wal::FileName;
use store::internal::Provenance;
use store::repository::{Purpose, Repository};
use store::{Backup, BackupId, Chain, Format, SourceKind};

use crate::deletion::is_copy_of;
use crate::history::Target;
use crate::options::{CopyMethod, RestoreOptions, Role, check_output, check_restore_point};
use crate::output::Output;
use crate::preparation::{self, LeftOut, Prepared, ReplayPlan, TurnedOff};
use crate::rebuild::{self, Rebuilt, Request};
use crate::repository::{self, Inputs, Locked};
use crate::{Result, Task, object_lock, units};

/// What [`restore`](crate::restore) has made, or would have.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Restored {
    /// The backup's. One by pg_basebackup has none.
    pub id: Option<BackupId>,
    /// Where the backup is.
    pub path: PathBuf,
    /// The files.
    pub tree: Rebuilt,
    /// Absent for an ordinary directory.
    pub cluster: Option<RestoredCluster>,
}

/// What a server does when it is started on a restored directory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RestoredCluster {
    /// If not, it starts as its stopped source would have.
    pub recovers: bool,
    /// Whether it has a `restore_command` that fetches WAL.
    pub has_archive: bool,
    /// What the repository has for it.
    pub archive: Option<ArchiveUse>,
    /// What a copy does not do, although its source did.
    pub turned_off: Vec<TurnedOff>,
    /// The databases that were not asked for.
    pub left_out: Vec<LeftOut>,
}

/// The way of a recovery through the archive.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ArchiveUse {
    /// The one that was chosen.
    pub timeline: Timeline,
    /// The ancestor of that on which recovery ends, if the target is before their fork.
    pub earlier_timeline: Option<Timeline>,
    /// The first and the last file that it can read, if any.
    pub files: Option<(FileName, FileName)>,
}

/// A backup that is open, with the way that its recovery will take.
pub struct Restoration {
    pub inputs: Inputs,
    /// Present with the repository of a cluster.
    pub replay: Option<ReplayPlan>,
    pub chain: Chain,
}

impl Restoration {
    pub fn choose(options: &RestoreOptions, task: &Task) -> Result<Self> {
        check_output(&options.output)?;
        check_options(options)?;
        let (inputs, replay) = choose(options, task)?;
        let chain = rebuild::open(&inputs, &Request::for_restore(options), task)?;
        let has_archive = inputs.locked.is_some() || options.setting("restore_command").is_some();
        require_sense(options, chain.newest().cluster().is_some(), has_archive)?;
        if let (None, Some(target)) = (&replay, &options.target) {
            require_ends_before(chain.newest(), target)?;
        }
        Ok(Self { inputs, replay, chain })
    }

    pub fn repository(&self) -> Option<&Repository> {
        self.inputs.locked.as_ref().map(|locked| &locked.repository)
    }

    pub fn id(&self) -> Option<&BackupId> {
        self.chain.newest().record().map(|record| &record.id)
    }

    /// Reads and checks, and writes nothing.
    pub fn prepare(&self, options: &RestoreOptions, task: &Task) -> Result<Prepared> {
        let replay = self.replay.as_ref();
        preparation::prepare(options, &self.chain, replay, self.repository(), task)
    }

    /// Refuses places in a backup, and says what the user should know before a byte is written.
    pub fn announce(
        &self,
        options: &RestoreOptions,
        prepared: &Prepared,
        task: &Task,
    ) -> Result<()> {
        Output::new(&request(options, prepared).writing, Format::Plain)
            .require_outside_backups(task)?;
        self.replay.iter().for_each(|replay| task.tell_all(&replay.plan.warnings));
        let members =
            self.repository().filter(|_| prepared.recovers).into_iter().flat_map(|it| it.present());
        if let Some(scheme) = members.into_iter().find_map(Scheme::of) {
            task.notice(match scheme {
                Scheme::S3 => message!("the server fetches WAL from S3\nhint: Start it with the same AWS_* variables, or give its user the same AWS profile."),
                Scheme::Azure => message!("the server fetches WAL from Azure\nhint: Start it with the same AZURE_* variables, or let its user read the connection file."),
                Scheme::Sftp => message!("the server fetches WAL by SFTP\nhint: Its user needs a key for that host, and the host in its known_hosts."),
            });
        }
        Ok(())
    }

    /// Writes the tree. [`Prepared::finish`] has to follow.
    pub fn write(
        &self,
        options: &RestoreOptions,
        prepared: &mut Prepared,
        task: &Task,
    ) -> Result<Restored> {
        let (backup, request) = (self.chain.newest(), request(options, prepared));
        let edits = std::mem::take(&mut prepared.edits);
        (!options.dry_run).then(|| prepared.become_owner(task)).transpose()?;
        let written =
            rebuild::write(&self.chain, &self.inputs, &request, edits, Some(prepared), task);
        let tree = written.map_err(|error| match error.cause() {
            Some(store::Error::OutputNotEmpty(path)) if is_copy_of(path, backup, task) => error!(Refused,
                "the output {path:?} is not empty\ndetail: It holds a copy of this cluster.\nhint: Give a new or empty directory. Or give --delta to overwrite this copy of the cluster, and delete what the backup lacks."
            ),
            _ => error,
        })?;
        let archive = self.replay.as_ref().map(|ReplayPlan { plan, files, .. }| ArchiveUse {
            timeline: plan.timeline,
            earlier_timeline: Some(plan.last_timeline).filter(|last| *last != plan.timeline),
            files: files.first().cloned().zip(files.last().cloned()),
        });
        let cluster = backup.cluster().map(|_| RestoredCluster {
            recovers: prepared.recovers,
            has_archive: self.repository().is_some()
                || options.setting("restore_command").is_some(),
            archive,
            turned_off: prepared.turned_off.clone(),
            left_out: prepared.left_out.clone(),
        });
        Ok(Restored { id: self.id().cloned(), path: backup.path().into(), cluster, tree })
    }

    /// Has `expire` spare the WAL that a server in the restored directory will fetch.
    pub fn announce_recovery(&self, options: &RestoreOptions, prepared: &Prepared, task: &Task) {
        if prepared.recovers {
            repository::announce_recovery(
                &self.inputs,
                self.replay.as_ref(),
                options.shown(),
                task,
            );
        }
    }
}

fn request(options: &RestoreOptions, prepared: &Prepared) -> Request {
    let mut request = Request::for_restore(options);
    request.writing.mappings = prepared.mappings.clone();
    request
}

fn check_options(options: &RestoreOptions) -> Result<()> {
    match options {
        _ if blockio::is_object(&options.output) => {
            fail!(Usage, "a server cannot run on remote storage\nhint: With -o, give a directory.")
        }
        _ if options.method == CopyMethod::Link => {
            fail!(
                Usage,
                "a restore cannot link files\ndetail: The server would change the backup through the links."
            )
        }
        _ if options.delta && options.method != CopyMethod::Copy => {
            fail!(Usage, "--delta cannot share blocks")
        }
        _ if options.delta && !options.databases.is_empty() => fail!(
            Usage,
            "--delta with --database would erase all other databases in that directory\nhint: Restore into a new directory, or use `pbackup open` and pg_dump."
        ),
        _ if options.role == Role::Standby && !options.databases.is_empty() => fail!(
            Usage,
            "a standby needs all databases\ndetail: Replay would meet the holes, and then never remove any WAL."
        ),
        RestoreOptions { target: None, action: Some(_), .. } => {
            fail!(Usage, "--target-action needs a target")
        }
        RestoreOptions {
            target: None | Some(Target::Name(_) | Target::Immediate),
            exclusive: true,
            ..
        } => fail!(Usage, "--target-exclusive needs a time, an LSN or an xid as the target"),
        RestoreOptions { tablespace_dir: Some(_), original_tablespaces: true, .. } => {
            fail!(Usage, "give either --tablespace-dir or --original-tablespaces")
        }
        RestoreOptions { target: Some(Target::Name(name)), .. } => {
            check_restore_point(name).map(drop)
        }
        _ => Ok(()),
    }
}

fn require_sense(options: &RestoreOptions, is_cluster: bool, has_archive: bool) -> Result<()> {
    let is_standby = options.role == Role::Standby;
    let needs_archive = options.target.as_ref().is_some_and(|target| *target != Target::Immediate);
    if !is_cluster && (options.target.is_some() || is_standby || !options.settings.is_empty()) {
        fail!(Usage, "the backup is of an ordinary directory, which has no recovery or settings");
    }
    if !is_cluster && !options.databases.is_empty() {
        fail!(Usage, "the backup is of an ordinary directory, which has no databases");
    }
    if needs_archive && !is_standby && !has_archive {
        fail!(
            Usage,
            "a target after the backup needs archived WAL\nhint: Give --repo, or --set restore_command=…"
        );
    }
    Ok(())
}

/// What is known without a repository. A server would take the first commit after such a target for it.
fn require_ends_before(backup: &Backup, target: &Target) -> Result<()> {
    let origin = backup.origin();
    let by_server = backup.record().and_then(|record| Provenance::of(record)?.server_time);
    // A standby's data may be far older than its backup.
    let time = by_server.or(origin.started).filter(|_| origin.kind == SourceKind::Primary);
    let ended = match target {
        Target::Time(target) => time.filter(|time| time > target).map(units::time),
        Target::Lsn(target) => {
            let end = origin.cluster.as_ref().map(|cluster| cluster.end_lsn);
            end.filter(|end| end > target).map(|end| end.to_string())
        }
        _ => None,
    };
    match ended {
        Some(ended) => fail!(
            Refused,
            "the backup ended at {ended}, after the target\nhint: Give an earlier backup."
        ),
        None => Ok(()),
    }
}

/// The backup, and with a repository of a cluster, the way that recovery will take.
fn choose(options: &RestoreOptions, task: &Task) -> Result<(Inputs, Option<ReplayPlan>)> {
    let RestoreOptions { backup: name, repository, search, .. } = options;
    if repository.members.is_empty() {
        return Ok((Inputs::find(std::slice::from_ref(name), repository, search, task)?, None));
    }
    if repository::is_path(name) {
        fail!(
            Usage,
            "with --repo, name the backup by its id or as latest, not by the path {name:?}"
        );
    }
    let locked = Locked::open(repository, Purpose::Read, task)?;
    // What an absent member holds is unknown: a newer backup, or the end of the WAL.
    locked.repository.require_all()?;
    object_lock::warn_of_hidden(&locked.repository, task);
    let replay = locked.plan_replay(repository::selector(name), options, task)?;
    let listed = match &replay {
        Some(replay) => locked.listed(replay.plan.backup),
        None => locked.choose(name, task)?,
    };
    Ok((Inputs::chosen(listed.path().to_owned(), search, locked), replay))
}
