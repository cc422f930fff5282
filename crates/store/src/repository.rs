//! A folder of backups and archived WAL for one source, striped over its *members*.
//!
//! It has no database: listing it is the truth. Each member holds
//!
//! - the `marker`, without which it is absent rather than empty, and the `binding` to its [`Source`];
//! - `backups/<id>`, one destination of each striped backup: see [`Inventory`];
//! - `wal/`, a whole copy of the [`Archive`], and `receiving/` with what is `received` of the next segment;
//! - `given-up/`, which names the branches and the WAL that were given up, and a file for each `hold`;
//! - the files and the leases of `locking`, and a note from each server in `recovery`.

pub(crate) mod archive;
pub(crate) mod binding;
mod copy;
pub(crate) mod given_up;
pub(crate) mod hold;
mod inventory;
pub(crate) mod last_commit;
pub(crate) mod last_run;
pub(crate) mod locking;
mod marker;
mod membership;
pub(crate) mod mend;
pub(crate) mod object_lock;
pub(crate) mod origin;
pub(crate) mod pin;
pub(crate) mod presence;
pub(crate) mod push;
pub(crate) mod received;
pub(crate) mod recovery;
pub(crate) mod soundness;
pub(crate) mod stored_wal;
pub(crate) mod unusable;

use std::path::{Path, PathBuf};

use blockio::internal::{Owner, Watched};
use blockio::{Disk, Mode, if_exists};

pub use self::archive::Archive;
pub use self::copy::Copier;
pub use self::inventory::{Inventory, ListedBackup, Selector, Unfinished};
use self::marker::Marker;
pub use self::push::{Packing, Pushed};
pub use self::stored_wal::{Facts, StoredWal};
#[expect(deprecated, reason = "release 1 had them here")]
pub use crate::compat::{Coverage, Expiry, Held, Reach, Rules};
pub use crate::error::RepositoryError;
pub use crate::fingerprint::Fingerprint;
pub use crate::id::Source;
pub use crate::layout::MARKER;
use crate::{BackupId, Keys, Permissions, Result};

const BACKUPS: &str = "backups";
const WAL: &str = "wal";
/// On NFS and S3, each folder and each record of a listing costs a round trip.
const LOOKUPS_AT_ONCE: usize = 8;

/// One directory of a repository.
#[derive(Clone, Debug)]
pub struct Member {
    /// Where it is, or where it was last.
    pub path: PathBuf,
    /// Whether it can be used.
    pub presence: Presence,
}

/// Whether a [`Member`] has its marker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It has.
    Present,
    /// It has not, for this reason. What it holds is unknown.
    Absent(String),
    /// The user has accepted its loss.
    GivenUp,
}

/// What a command locks a repository for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// To read backups, which only `Expire` excludes.
    Read,
    /// To add a backup, one at a time.
    Take,
    /// To delete, with no other command beside it.
    Expire,
}

/// At least one member of a repository, and what is known of the others.
pub struct Repository {
    disk: Disk,
    /// That which knows the most members.
    marker: Marker,
    members: Vec<Member>,
    /// The places of those whose loss is accepted. Any of them may be present all the same.
    doomed: Vec<usize>,
    permissions: Permissions,
    keys: Keys,
}

impl Repository {
    /// Finds the members from `given`, of which one is enough unless they have moved.
    pub fn open(disk: &Disk, given: &[PathBuf], without: &[PathBuf]) -> Result<Self> {
        without.iter().for_each(|path| Watched::at(disk, path).suspect());
        let (marker, mut members) = marker::locate(disk, given)?;
        let without: Vec<_> = without.iter().map(|it| marker::place_of(disk, it)).collect();
        if let Some(path) = without.iter().find(|it| members.iter().all(|other| other.path != **it))
        {
            return Err(RepositoryError::NoMember(path.clone()).into());
        }
        // A new disk may have the path of one that was given up.
        let is_doomed =
            |at: &usize| without.contains(&members[*at].path) || marker.has_given_up(*at);
        let doomed: Vec<_> = (0..members.len()).filter(is_doomed).collect();
        for &at in &doomed {
            let has_other =
                members.iter().filter(|it| it.presence == Presence::Present).count() > 1;
            // One that has come back is used, so that it is never left with a gap.
            let is_failing = || has_other && !soundness::can_be_read(disk, &members[at].path);
            if members[at].presence != Presence::Present || is_failing() {
                members[at].presence = Presence::GivenUp;
            }
        }
        let mut present = members.iter().filter(|member| member.presence == Presence::Present);
        let first = present.next().expect("one had the marker");
        let found = disk.metadata(&first.path)?;
        let mode = Mode(found.mode());
        // What root adds must be as usable as the rest. A mount point may itself be root's.
        for member in [first].into_iter().chain(present).filter(|_| Owner::is_process_root()) {
            let places = [member.path.clone(), member.path.join(BACKUPS)];
            let owners = places.iter().filter_map(|it| disk.metadata(it).ok());
            let owner = owners.map(|it| Owner::of(&it)).find(|it| !it.is_root());
            owner.unwrap_or(Owner::of(&found)).give(&member.path, disk);
        }
        Ok(Self {
            disk: disk.clone(),
            marker,
            members,
            doomed,
            permissions: Permissions::of_cluster(mode),
            keys: Keys::default(),
        })
    }

    /// The same, able to read WAL that is encrypted to `keys`.
    #[must_use]
    pub fn with_keys(self, keys: &Keys) -> Self {
        Self { keys: keys.clone(), ..self }
    }

    /// Whether `directory` is a member of some repository.
    pub fn is_member(disk: &Disk, directory: &Path) -> bool {
        disk.metadata(&directory.join(MARKER)).is_ok()
    }

    /// What its members have in common.
    pub fn id(&self) -> &BackupId {
        &self.marker.id
    }

    /// In the order in which they were added.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// The directories of the members that are present.
    pub fn present(&self) -> impl Iterator<Item = &Path> {
        let present = self.members.iter().filter(|member| member.presence == Presence::Present);
        present.map(|member| member.path.as_path())
    }

    /// Those of them that lack the file which `path_in` names.
    fn lacking(&self, path_in: impl Fn(&Path) -> PathBuf) -> impl Iterator<Item = &Path> {
        self.present().filter(move |member| self.disk.metadata(&path_in(member)).is_err())
    }

    /// An error for each member that is absent and not given up.
    pub fn absences(&self) -> impl Iterator<Item = RepositoryError> {
        self.members.iter().filter_map(|member| match &member.presence {
            Presence::Absent(why) => {
                Some(RepositoryError::Absent { member: member.path.clone(), why: why.clone() })
            }
            _ => None,
        })
    }

    /// Fails if a member is absent and not given up.
    pub fn require_all(&self) -> Result<()> {
        self.absences().next().map_or(Ok(()), |absence| Err(absence.into()))
    }

    /// The folders in which the destinations of its backups lie.
    pub fn backup_folders(&self) -> Vec<PathBuf> {
        self.present().map(|member| member.join(BACKUPS)).collect()
    }

    /// Its WAL.
    pub fn archive(&self) -> Archive<'_> {
        Archive { repository: self, ignored: &[] }
    }

    /// The names in a folder that is made when it is first needed.
    fn names(&self, folder: &Path) -> Result<Vec<std::ffi::OsString>> {
        Ok(if_exists(self.disk.list(folder))?.unwrap_or_default())
    }
}
