//! Whose the files are that root restores. A server does not run as root.

use std::path::{Path, PathBuf};

use blockio::internal::Owner;
use blockio::{Disk, if_exists};
use store::Area;
use store::internal::resolve;

use super::{Job, Role};
use crate::{Result, Warning, WarningCode};

pub(super) struct Ownership {
    owner: Owner,
    /// The output, and the places outside it that the server writes to.
    places: Vec<PathBuf>,
}

impl Ownership {
    /// That of the output or its parent. Failing that, a replacement has its source's.
    pub fn plan<'p>(
        job: &Job<'_>,
        outside: impl Iterator<Item = &'p PathBuf>,
        warnings: &mut Vec<Warning>,
    ) -> Result<Option<Self>> {
        if !nix::unistd::geteuid().is_root() {
            return Ok(None);
        }
        let disk = job.context.disk;
        let nearest = job.output.ancestors().find_map(|path| disk.metadata(path).ok());
        let source =
            job.backup.find(Area::Data, "PG_VERSION".as_ref()).map(|it| it.entry.attributes);
        let source = source.filter(|_| job.options.role == Role::Replacement);
        let owners = nearest.as_ref().map(Owner::of).into_iter();
        let mut owners = owners.chain(source.map(|it| Owner { user: it.user, group: it.group }));
        let Some(owner) = owners.find(|owner| !owner.is_root()) else {
            let text = format!(
                "root owns {:?}, and a server does not run as root; give it and its tablespaces to the server's user with chown -R",
                job.options.output
            );
            warnings.push(Warning::harmless(WarningCode::RootOwner, text));
            return Ok(None);
        };
        let outside = outside.map(|path| resolve(disk, path)).collect::<store::Result<Vec<_>>>()?;
        Ok(Some(Self { owner, places: [vec![job.output.clone()], outside].concat() }))
    }

    /// From now on, what is made in those places, or on the way to them, is the owner's.
    pub fn apply(&self, disk: &Disk) -> Result<()> {
        for place in &self.places {
            let is_missing = |path: &&Path| disk.metadata(path).is_err();
            self.owner.give(place.ancestors().take_while(is_missing).last().unwrap_or(place), disk);
            // One with files in it is about to be refused, or is a cluster with an owner.
            let is_empty =
                || disk.list(place).is_ok_and(|it| it.iter().all(|name| name == "lost+found"));
            if if_exists(disk.metadata(place))?.is_some_and(|it| Owner::of(&it).is_root())
                && is_empty()
            {
                disk.try_set_owner(place, self.owner.user, self.owner.group)?;
            }
        }
        Ok(())
    }
}
