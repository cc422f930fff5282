//! Whose the files are that root makes. A server does not run as root.

use std::path::{Path, PathBuf};

use blockio::internal::{Owner, belongs_to_filesystem};
use blockio::{Disk, if_exists, is_object};
use store::internal::resolve;

use crate::Result;

/// Who is to own some directories, and all that is made in them.
pub struct Ownership {
    /// Absent if that is whoever runs us.
    pub owner: Option<Owner>,
    places: Vec<PathBuf>,
}

impl Ownership {
    /// For root, `places` go to the owner of `model` or of its parent, or else to `otherwise`.
    pub fn like(
        model: &Path,
        otherwise: Option<Owner>,
        places: &[PathBuf],
        disk: &Disk,
    ) -> Result<Self> {
        if !nix::unistd::geteuid().is_root() || is_object(model) {
            return Ok(Self { owner: None, places: Vec::new() });
        }
        let model = resolve(disk, model)?;
        let owner = |path| if_exists(disk.metadata(path).map(|it| Owner::of(&it)));
        let above = model.ancestors().skip(1).find_map(|path| owner(path).transpose());
        let owners = [owner(&model)?, above.transpose()?, otherwise];
        let places =
            places.iter().filter(|place| !is_object(place)).map(|place| resolve(disk, place));
        Ok(Self {
            owner: owners.into_iter().flatten().find(|owner| !owner.is_root()),
            places: places.collect::<store::Result<_>>()?,
        })
    }

    /// Whether root will own them.
    pub fn is_roots(&self) -> bool {
        self.owner.is_none() && !self.places.is_empty()
    }

    /// From now on, what is made in those places, or on the way to them, is the owner's.
    pub fn apply(&self, disk: &Disk) -> Result<()> {
        let Some(owner) = self.owner else { return Ok(()) };
        for place in &self.places {
            let mut top = place.as_path();
            for path in place.ancestors() {
                match if_exists(disk.metadata(path))? {
                    Some(_) => break,
                    None => top = path,
                }
            }
            owner.give(top, disk);
            // One with files in it is about to be refused, or has its owner.
            if if_exists(disk.metadata(place))?.is_some_and(|it| Owner::of(&it).is_root())
                && if_exists(disk.list(place))?
                    .is_some_and(|it| it.iter().all(belongs_to_filesystem))
            {
                disk.try_set_owner(place, owner.user, owner.group)?;
            }
        }
        Ok(())
    }
}
