//! From the tree of a backup to a directory that a server recovers and runs on.
//!
//! All is decided before a byte is written. The tree is edited on its way, so that the recovery
//! settings are durable before `pg_control` appears.
//!
//! - `replay` asks the planner, and `wal` supplies what the server cannot fetch.
//! - `inherited` makes the source's configuration the output's own, as `source` shows it.
//! - `settings` has what each role changes for good, and `recovery` what lasts until recovery ends.
//! - `tablespaces` and `links` are about places outside the output.
//! - `databases` chooses those that `--database` leaves out.
//! - `cautions` has what only the user can put right, and `archive_command` a part of that.

mod archive_command;
mod cautions;
mod databases;
mod edits;
mod inherited;
mod links;
mod recovery;
mod replay;
mod settings;
mod source;
mod tablespaces;
mod wal;

use std::path::{Path, PathBuf};

use blockio::if_exists;
use blockio::internal::{Owner, belongs_to_filesystem};
use postgres::postmaster;
use postgres::tablespace::Mapping;
use store::internal::{create_durably, resolve};
use store::repository::Repository;
use store::{Area, Backup, Chain, Cluster, Permissions};

pub use self::archive_command::PushCommand;
pub use self::databases::LeftOut;
use self::edits::Edited;
pub use self::edits::{Edits, Fate};
use self::inherited::Inheritance;
use self::links::Links;
use self::recovery::Recovery;
pub use self::replay::ReplayPlan;
use self::settings::RoleSettings;
pub use self::settings::TurnedOff;
pub use self::tablespaces::occupied_folder;
use crate::configuration::FILE_BYTES_MAX;
use crate::deletion::{Clearance, Overwrite};
use crate::directory::{Neighbours, is_same};
use crate::options::{RestoreOptions, Role, TargetAction};
use crate::owner::Ownership;
use crate::{Result, Task, Warning, WarningCode};

/// A restore that can go ahead.
pub struct Prepared {
    pub edits: Edits,
    /// A place for each tablespace.
    pub mappings: Vec<Mapping>,
    /// Whether the server recovers when it is started.
    pub recovers: bool,
    /// What a copy does not do, although its source did.
    pub turned_off: Vec<TurnedOff>,
    /// The databases whose files are holes.
    pub left_out: Vec<LeftOut>,
    pub warnings: Vec<Warning>,
    /// Present if the output is changed in place.
    pub clearance: Option<Clearance>,
    ownership: Option<Ownership>,
    /// For the tablespaces that replay creates.
    directories: Vec<PathBuf>,
    permissions: Permissions,
    links: Links,
}

/// One restore, as all its parts see it.
struct Preparation<'a> {
    options: &'a RestoreOptions,
    chain: &'a Chain,
    /// The newest of that.
    backup: &'a Backup,
    replay: Option<&'a ReplayPlan>,
    repository: Option<&'a Repository>,
    /// Absolute, and without links.
    output: PathBuf,
    /// Where the server is started: the same, or the mount that shows it.
    shown: PathBuf,
    /// Whether that is where the source was.
    is_in_place: bool,
    /// Whether it holds files that are to be overwritten.
    overwrites: bool,
    neighbours: Neighbours<'a>,
    task: &'a Task,
}

/// Reads and checks, and writes nothing. `replay` comes with the repository of a cluster.
pub fn prepare(
    options: &RestoreOptions,
    chain: &Chain,
    replay: Option<&ReplayPlan>,
    repository: Option<&Repository>,
    task: &Task,
) -> Result<Prepared> {
    let backup = chain.newest();
    let (disk, source) = (&task.disk, &backup.origin().path);
    let output = resolve(disk, &options.output)?;
    let shown = resolve(disk, options.shown())?;
    let names = options.delta.then(|| if_exists(disk.list(&output))).transpose()?.flatten();
    let job = Preparation {
        is_in_place: source.is_absolute()
            && is_same(&resolve(disk, source).unwrap_or_default(), &shown, disk),
        overwrites: names.is_some_and(|names| !names.iter().all(belongs_to_filesystem)),
        neighbours: Neighbours::find(&output, &known_clusters(&output, source, task), disk),
        options,
        chain,
        backup,
        replay,
        repository,
        output,
        shown,
        task,
    };
    let mut prepared = Prepared {
        edits: Edits::default(),
        mappings: Vec::new(),
        recovers: false,
        turned_off: Vec::new(),
        left_out: Vec::new(),
        warnings: Vec::new(),
        ownership: None,
        directories: Vec::new(),
        permissions: backup.origin().permissions,
        links: Links::default(),
        clearance: None,
    };
    let mut changed = Vec::new();
    if let Some(cluster) = backup.cluster() {
        changed = job.prepare_cluster(cluster, &mut prepared)?;
    }
    if job.overwrites {
        let added = prepared.edits.made.iter().map(|(entry, _)| entry.path.as_path());
        let overwrite = Overwrite {
            output: &options.output,
            backup,
            added: added.chain(prepared.links.paths()).collect(),
            changed,
            cleared: prepared.edits.cleared.clone(),
            repository,
            is_replacement: options.role == Role::Replacement,
            neighbours: &job.neighbours,
        };
        prepared.clearance = Some(overwrite.clear(task)?);
    }
    Ok(prepared)
}

/// The source, and the directory that the output was copied from, whose links it may still have.
fn known_clusters(output: &Path, source: &Path, task: &Task) -> Vec<PathBuf> {
    let options = task.disk.read(&output.join(postmaster::OPTIONS_PATH), FILE_BYTES_MAX);
    let main = options.ok().and_then(|options| postmaster::config_file(&options));
    main.map(|main| main.with_file_name("")).into_iter().chain([source.to_owned()]).collect()
}

impl Preparation<'_> {
    /// Returns the folders outside the output that are written to.
    fn prepare_cluster(&self, cluster: &Cluster, prepared: &mut Prepared) -> Result<Vec<PathBuf>> {
        let warnings = &mut prepared.warnings;
        let places = tablespaces::plan(self, cluster, warnings)?;
        let links = Links::plan(self, warnings);
        let mut edited = Edited::new(self.backup);
        let inheritance = Inheritance::localize(self, &links, &mut edited, warnings)?;
        prepared.left_out = databases::left_out(self, &inheritance)?;
        warnings.extend(databases::caution(self, &prepared.left_out));
        let recovery = Recovery::plan(self, &inheritance, warnings)?;
        let settings =
            RoleSettings::plan(self, cluster, &inheritance, recovery.is_some(), warnings)?;
        inheritance.protect_key(&mut edited)?;
        recovery::write(recovery.as_ref(), &settings, &inheritance, &mut edited);
        if let Some(recovery) = &recovery {
            if recovery.ends_with_its_wal && self.backup.origin().kind == store::SourceKind::Standby
            {
                wal::cut_at_end(self, cluster, &mut edited)?;
            }
            wal::supply(self, &mut edited);
        }
        if let Some((name, text)) = links.note().filter(|_| self.overwrites) {
            edited.put(name, text);
        }
        let outside = places.locations.iter().chain(&places.created).chain(links.wal());
        let ownership = prepared.ownership.insert(self.ownership(outside, warnings)?);
        warnings.extend(ownership.owner.and_then(|owner| cautions::access(self, owner)));
        warnings.extend(cautions::archiving(self, &inheritance));
        warnings.extend(cautions::lack_of_wal(self));
        prepared.edits = edited.finish();
        prepared.edits.cleared = places.cleared;
        prepared.edits.hollow_databases = prepared.left_out.iter().map(|it| it.oid).collect();
        prepared.edits.judges_wal = true;
        prepared.recovers = recovery.is_some();
        prepared.turned_off = settings.turned_off;
        (prepared.mappings, prepared.directories) = (places.mappings, places.created);
        prepared.links = links;
        Ok(places.folders)
    }

    /// Where neither the output nor its parent has an owner, a replacement has its source's.
    fn ownership<'p>(
        &self,
        outside: impl Iterator<Item = &'p PathBuf>,
        warnings: &mut Vec<Warning>,
    ) -> Result<Ownership> {
        let source = self.backup.find(Area::Data, "PG_VERSION".as_ref());
        let source = source.filter(|_| self.options.role == Role::Replacement);
        let source = source
            .map(|it| Owner { user: it.entry.attributes.user, group: it.entry.attributes.group });
        let own = [self.output.clone(), self.shown.clone()];
        let (places, disk) = (Vec::from_iter(outside.cloned().chain(own)), &self.task.disk);
        let otherwise = Ownership::like(&self.shown, source, &[], disk)?.owner;
        let ownership = Ownership::like(&self.output, otherwise, &places, disk)?;
        if ownership.is_roots() {
            let text = message!(
                "root owns {:?}, and a server does not run as root\nhint: Give it and its tablespaces to the server's user with chown -R.",
                self.options.shown()
            );
            warnings.push(Warning::harmless(WarningCode::RootOwner, text));
        }
        Ok(ownership)
    }

    fn has_wal_source(&self) -> bool {
        self.repository.is_some() || self.options.setting("restore_command").is_some()
    }
}

impl Prepared {
    /// Call it first. It changes nothing in the output.
    pub fn become_owner(&self, task: &Task) -> Result<()> {
        self.ownership.iter().try_for_each(|ownership| ownership.apply(&task.disk))
    }

    /// Call it once nothing can refuse the restore, just before the tree is written.
    pub fn begin(&self, task: &Task) -> Result<()> {
        let Some(clearance) = &self.clearance else { return Ok(()) };
        clearance.confirm(task)?;
        self.links.write_note(self.permissions, &task.disk)
    }

    /// Whether [`Prepared::finish`] moves the content of `pg_wal` to another disk.
    pub fn links_wal(&self) -> bool {
        self.links.wal().is_some()
    }

    /// Call it after the tree is written.
    pub fn finish(&self, task: &Task) -> Result<()> {
        for directory in &self.directories {
            create_durably(&task.disk, directory, self.permissions.directory())?;
        }
        self.links.make(self.permissions, self.clearance.as_ref(), &task.disk)
    }
}
