//! A copy of a backup in scratch space, mounted or restored, that only our own server uses.

use std::path::{Path, PathBuf};

use blockio::internal::Owner;
use blockio::{Durability, Mode};
use nix::unistd::{User, geteuid};
use store::internal::RecoveringServer;
use store::repository::Repository;
use store::{Area, Backup};

use crate::mounting::{self, LiveMount};
use crate::options::{CopyMethod, OutputLifetime, RestoreOptions};
use crate::preparation::Prepared;
use crate::restoration::Restoration;
use crate::scratch::Scratch;
use crate::{Result, Task};

/// Where the copy is going to be.
pub struct Workplace {
    is_mounted: bool,
    /// Whom the server runs as, if we are root.
    pub user: Option<User>,
    scratch: Scratch,
}

/// Dropping it removes all.
pub struct PrivateCopy {
    mount: Option<LiveMount>,
    /// Knows of the recovery of a copy that was restored.
    repository: Option<Repository>,
    pub bytes: u64,
    /// The source's `max_connections`.
    pub connections: u32,
    pub place: Workplace,
}

impl Workplace {
    pub fn new(command: &str, task: &Task) -> Result<Self> {
        let scratch = Scratch::new(&task.context.temp_dir, command, task)?;
        Ok(Self { is_mounted: false, user: None, scratch })
    }

    /// If that fails, the backup is going to be restored.
    pub fn use_mount(&mut self, task: &Task) -> Result<()> {
        task.disk.make_directory(&self.data(), Mode(0o700))?;
        mounting::probe(&self.data()).map(|()| self.is_mounted = true)
    }

    /// Has `wanted` written here.
    pub fn options(&self, wanted: RestoreOptions) -> RestoreOptions {
        RestoreOptions {
            output: if self.is_mounted { self.scratch.join("real") } else { self.data() },
            mount: self.is_mounted.then(|| (self.data(), OutputLifetime::Passing)),
            tablespace_dir: Some(self.scratch.join("tablespaces")),
            method: if self.is_mounted { CopyMethod::Copy } else { CopyMethod::CopyFileRange },
            durability: Durability::None,
            is_private: true,
            ..wanted
        }
    }

    /// PostgreSQL refuses to run as root. The source's owner is the user who could read all this anyway.
    pub fn give_to_server_user(&mut self, backup: &Backup, task: &Task) -> Result<()> {
        if !geteuid().is_root() {
            return Ok(());
        }
        let owner =
            backup.find(Area::Data, "PG_VERSION".as_ref()).map(|item| item.entry.attributes.user);
        let owner = owner
            .filter(|owner| *owner != 0)
            .and_then(|owner| User::from_uid(owner.into()).ok()?);
        let user = owner.or_else(|| User::from_name("postgres").ok()?).ok_or_else(|| error!(Refused, "PostgreSQL does not run as root, and there is no user postgres\nhint: Run the command as another user."))?;
        let owner = Owner { user: user.uid.as_raw(), group: user.gid.as_raw() };
        self.scratch.give_to(owner, task)?;
        self.user = Some(user);
        Ok(())
    }

    /// What the server is started on.
    pub fn data(&self) -> PathBuf {
        self.scratch.join("data")
    }

    pub fn log(&self) -> PathBuf {
        self.scratch.join("log")
    }
}

impl PrivateCopy {
    /// `amend` may add files to the data directory that it is given, before anything uses that.
    pub fn make(
        place: Workplace,
        restoration: Restoration,
        options: &RestoreOptions,
        mut prepared: Prepared,
        amend: impl FnOnce(&Restoration, &Path) -> Result<()>,
        task: &Task,
    ) -> Result<Self> {
        let connections =
            restoration.chain.newest().cluster().map_or(0, |it| it.control.limits[0].1);
        if place.is_mounted {
            let (laid, restored) = mounting::lay(restoration, options, prepared, amend, task)?;
            let (mount, bytes) = (Some(laid.mount(task)?), restored.tree.bytes);
            return Ok(Self { mount, repository: None, bytes, connections, place });
        }
        let bytes = restoration.write(options, &mut prepared, task)?.tree.bytes;
        prepared.finish(task)?;
        amend(&restoration, &options.output)?;
        task.tell_all(&prepared.warnings);
        restoration.announce_recovery(options, &prepared, task);
        task.endurance.outlasts_members.store(true, std::sync::atomic::Ordering::Relaxed);
        let repository = restoration.inputs.locked.map(|locked| locked.into_parts().0);
        Ok(Self { mount: None, repository, bytes, connections, place })
    }

    pub fn is_mounted(&self) -> bool {
        self.mount.is_some()
    }

    /// The files of the backup that the server could not read.
    pub fn damaged(&self) -> Vec<PathBuf> {
        self.mount.iter().flat_map(LiveMount::damaged).collect()
    }

    /// The path at which this process may read or make what the server has at `path`.
    pub fn own_path(&self, path: &Path) -> Result<PathBuf> {
        match self.mount.as_ref().zip(path.strip_prefix(self.place.data()).ok()) {
            Some((mount, inside)) => mount.bring(inside),
            None => Ok(path.into()),
        }
    }

    /// Unlike dropping, it says if that fails.
    pub fn remove(mut self) -> Result<()> {
        self.let_go()?;
        self.place.scratch.remove()
    }

    fn let_go(&mut self) -> Result<()> {
        let server = RecoveringServer::at(&self.place.data());
        self.repository.take().inspect(|repository| _ = server.withdraw(repository));
        self.mount.take().map_or(Ok(()), |mount| mount.end().map(drop))
    }
}

impl Drop for PrivateCopy {
    fn drop(&mut self) {
        let _ = self.let_go();
    }
}
