//! The parts of `pbackup setup` that concern the server and the repository.
//!
//! They are steps of their own, since root takes those on the server as the server's user.

mod settings;

use std::path::{Path, PathBuf};

use blockio::internal::Owner;
use postgres::connection::{Defaults, Settings, quote_literal};
use postgres::control::{self, ControlFile};
use postgres::wal::FileName;
use store::internal::{GivenUp, WalHole, require_fit, resolve};
use store::repository::{Purpose, Repository, Source};

pub use self::settings::{Archiving, SettingChange, SettingsPlan};
use super::check::{ARCHIVE_WAIT, await_segment, switch_wal};
use super::{Needs, perform};
use crate::error::During;
use crate::history::Agreement;
use crate::options::{ConnectOptions, RepositoryOptions, check_output};
use crate::owner::Ownership;
use crate::repository::{self, Locked};
use crate::session::{Session, address};
use crate::{Context, Result, Task};

const FILE_BYTES_MAX: usize = 1 << 20;

pub struct SetupOptions {
    /// Absolute.
    pub directory: PathBuf,
    /// Absolute.
    pub members: Vec<PathBuf>,
    pub connection: ConnectOptions,
    pub is_encrypted: bool,
    pub replaces_archive_command: bool,
}

pub struct ServerPlan {
    pub settings: SettingsPlan,
    /// Where its `postmaster.pid` says that it listens.
    pub host: Option<String>,
    pub port: Option<u16>,
    /// The one that has let us in.
    pub role: String,
    pub is_standby: bool,
}

pub struct RepositoryPlan {
    /// Those of the members that are none yet.
    pub new_members: Vec<PathBuf>,
    pub is_new: bool,
    /// Whether it has format version 2, or is going to.
    pub is_upgraded: bool,
    /// Whether it is there, but empty and not upgraded, as after a setup that was cut off.
    pub needs_upgrade: bool,
    pub has_backups: bool,
    pub has_wal: bool,
    /// Whether the archive goes on from the newest backup.
    pub has_archived_backup: bool,
    /// Whether a server that does not archive may be a copy.
    pub production_archives: bool,
}

/// Changes nothing. The context's cluster is the one that is being set up.
pub fn plan_server(options: &SetupOptions, context: &Context) -> Result<ServerPlan> {
    perform(context, Needs { looks_up_hosts: true, ..Needs::default() }, |task| {
        let (session, own) = connect(options, task)?;
        let row = session.row("SELECT session_user, pg_is_in_recovery()::text")?;
        Ok(ServerPlan {
            settings: SettingsPlan::new(&session, options)?,
            host: own.host,
            port: own.port,
            role: row.text(0)?.into(),
            is_standby: row.parse(1)?,
        })
    })
}

/// Has the server reload them. It is never restarted.
pub fn change_settings(
    options: &SetupOptions,
    changes: &[SettingChange],
    context: &Context,
) -> Result<()> {
    perform(context, Needs { looks_up_hosts: true, ..Needs::default() }, |task| {
        let (session, _) = connect(options, task)?;
        for SettingChange { name, value, .. } in changes {
            let statement = format!("ALTER SYSTEM SET {name} = {}", quote_literal(value));
            session.rows(&statement).during(|| message!("could not set {name}"))?;
        }
        session.rows("SELECT pg_reload_conf()").map(drop)
    })
}

fn connect<'a>(options: &SetupOptions, task: &'a Task) -> Result<(Session<'a>, Defaults)> {
    let own = address::of_running_server(&options.directory, task)?;
    let settings = Settings::resolve(&options.connection.options(), &own)?;
    let session = Session::open(settings, &options.connection, task)?;
    if session.show("is_superuser")? != "on" {
        fail!(Refused, "setup needs a superuser\nhint: Name one with -U.");
    }
    let row = session.row("SHOW data_directory")?;
    let theirs = Path::new(row.text(0)?);
    if task.disk.canonicalize(theirs).ok() != Some(task.disk.canonicalize(&options.directory)?) {
        fail!(
            Refused,
            "the server that has answered runs on {theirs:?}, and not on {:?}\nhint: Check -h, -p and the PG* variables.",
            options.directory
        );
    }
    Ok((session, own))
}

/// Changes nothing. Fails if the repository would not take this cluster.
pub fn plan_repository(options: &SetupOptions, context: &Context) -> Result<RepositoryPlan> {
    perform(context, Needs::default(), |task| {
        let root = task.disk.canonicalize(&options.directory)?;
        let (old, new_members): (Vec<_>, Vec<_>) =
            options.members.iter().cloned().partition(|it| Repository::is_member(&task.disk, it));
        for member in &options.members {
            check_output(member)?;
            if resolve(&task.disk, member)?.starts_with(&root) {
                fail!(
                    Refused,
                    "the repository {member:?} lies inside the source\nhint: Keep it on another disk."
                );
            }
        }
        let mut plan = RepositoryPlan {
            new_members,
            is_new: true,
            is_upgraded: true,
            needs_upgrade: false,
            has_backups: false,
            has_wal: false,
            has_archived_backup: false,
            production_archives: false,
        };
        if old.is_empty() {
            store::Outputs::check(&task.disk, &plan.new_members, &[root])?;
            return Ok(plan);
        }
        let locked = Locked::open(&RepositoryOptions::new(old), Purpose::Read, task)?;
        // Its empty mount point is no new member.
        locked.repository.require_all()?;
        let control =
            ControlFile::parse(&task.disk.read(&root.join(control::PATH), FILE_BYTES_MAX)?)?;
        let ControlFile { system_identifier, wal_segment_size, .. } = control;
        require_fit(
            &locked.repository,
            &Source::Cluster { system_identifier, wal_segment_size },
            options.is_encrypted,
        )?;
        let survey = locked.survey(task)?;
        let newest =
            survey.planner().backups().last().map(|backup| &survey.facts.backups[backup.0]);
        let position = newest.and_then(|backup| backup.position.as_ref());
        plan.has_archived_backup = position.is_some_and(|at| {
            survey.facts.agreement(at) != Agreement::NotArchived || at.standing.archives_here
        });
        let needs_upgrade =
            !locked.repository.is_upgraded() && locked.repository.source()?.is_none();
        Ok(RepositoryPlan {
            is_new: false,
            is_upgraded: locked.repository.is_upgraded() || needs_upgrade,
            needs_upgrade,
            has_backups: newest.is_some(),
            has_wal: survey.segment_count() > 0,
            production_archives: survey.production_archives(),
            ..plan
        })
    })
}

/// What root makes is the server's.
pub fn make_repository(
    options: &SetupOptions,
    plan: &RepositoryPlan,
    context: &Context,
) -> Result<()> {
    perform(context, Needs::default(), |task| {
        let owner = Owner::of(&task.disk.metadata(&options.directory)?);
        for member in &plan.new_members {
            Ownership::like(
                &options.directory,
                Some(owner),
                std::slice::from_ref(member),
                &task.disk,
            )?
            .apply(&task.disk)?;
        }
        if plan.is_new {
            return Ok(Repository::create(&task.disk, &plan.new_members)?.upgrade().map(drop)?);
        }
        let old = options.members.iter().filter(|member| !plan.new_members.contains(member));
        let old = RepositoryOptions::new(old);
        if plan.needs_upgrade {
            repository::open_to_write(&old, task)?.upgrade()?;
        }
        if !plan.new_members.is_empty() {
            repository::add_members(&old, &plan.new_members, task)?;
        }
        Ok(())
    })
}

/// Has a primary finish its segment, and returns that.
pub fn finish_segment(options: &SetupOptions, context: &Context) -> Result<FileName> {
    perform(context, Needs { looks_up_hosts: true, ..Needs::default() }, |task| {
        switch_wal(&connect(options, task)?.0)
    })
}

/// Records that the WAL is no gap which the server wrote after a backup, but before it archived here.
/// Only the first segment in the archive tells when that was, so it waits for any that is `awaited`.
pub fn excuse_earlier_wal(
    options: &SetupOptions,
    awaited: Option<FileName>,
    context: &Context,
) -> Result<()> {
    perform(context, Needs::default(), |task| {
        let locked = Locked::open(&RepositoryOptions::new(&options.members), Purpose::Read, task)?;
        awaited
            .map(|name| await_segment(name, &locked.repository, ARCHIVE_WAIT, task))
            .transpose()?;
        let facts = locked.survey(task)?.facts;
        let Some(first) = facts.segments.keys().map(|segment| segment.number).min() else {
            return Ok(());
        };
        let positions = facts.backups.iter().filter_map(|backup| backup.position.as_ref());
        let mut early = positions.filter(|at| {
            !at.is_unrecorded
                && !at.standing.archives_here
                && at.last_segment(facts.segment_size).next().number < first
        });
        Ok(early.try_for_each(|at| {
            GivenUp::Wal(WalHole::before(at.timeline, facts.segment_size.start_of(first)))
                .write(&locked.repository)
        })?)
    })
}
