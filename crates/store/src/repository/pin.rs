//! Backups that a mount is reading: a file `pbackup-pin.<id>` on each member.
//!
//! A mount holds no lock, since that would keep `expire` from all other backups too.

use std::path::{Path, PathBuf};
use std::time::Duration;

use blockio::{Durability, StagedFile, if_exists};
use jiff::Timestamp;
use nix::errno::Errno;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::Repository;
use super::recovery::on_this_host;
use crate::{BackupId, Error, Result};

const PREFIX: &str = "pbackup-pin.";
/// Starts the id of one that ends with its process.
const PASSING: &str = "brief-";
const FILE_BYTES_MAX: usize = 64 << 10;
/// Far longer than [`Pin::RENEWED_AFTER`], since two hosts' clocks are compared.
const SILENCE_MAX: Duration = Duration::from_secs(3600);

/// Keeps one backup from `expire`, with its ancestors and its WAL.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pin {
    /// The end of its file's name.
    #[serde(skip)]
    pub id: String,
    /// What it keeps.
    pub backup: BackupId,
    /// The host and the directory, for a message.
    pub holder: String,
    /// The directory needs the backup no more. Until it is unmounted, the pin only says that it exists.
    #[serde(default)]
    pub is_full: bool,
    process: PinningProcess,
    /// When a mount last wrote it.
    #[serde(skip)]
    pub written: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct PinningProcess {
    /// Names the boot and the namespace in which the number means something.
    realm: Option<String>,
    pid: i32,
    /// Tells it from a later one of that number.
    started: Option<String>,
}

impl Pin {
    /// How often one that does not last has to be written again.
    pub const RENEWED_AFTER: Duration = Duration::from_secs(60);

    /// A name that no other has.
    pub fn new_id() -> String {
        format!("{:016x}", fastrand::u64(..))
    }

    /// One that stays until it is removed.
    pub fn lasting(id: &str, backup: &BackupId, directory: &Path) -> Self {
        let pid = Pid::this().as_raw();
        let process = PinningProcess { realm: realm(), pid, started: start_of(pid).flatten() };
        let (backup, holder) = (backup.clone(), on_this_host(directory));
        Self { id: id.into(), backup, holder, is_full: false, process, written: Timestamp::now() }
    }

    /// One that ends with this process.
    pub fn passing(backup: &BackupId, directory: &Path) -> Self {
        Self::lasting(&format!("{PASSING}{}", Self::new_id()), backup, directory)
    }

    /// Whether its mount has ended without removing it, and will not come back.
    pub fn has_lapsed(&self, now: Timestamp) -> bool {
        !self.is_lasting() && !self.is_mounted().unwrap_or_else(|| self.age(now) < SILENCE_MAX)
    }

    /// Whether a mount needs its backup.
    pub fn is_in_use(&self, now: Timestamp) -> bool {
        !self.is_full && !self.has_lapsed(now)
    }

    /// Since it was last written.
    pub fn age(&self, now: Timestamp) -> Duration {
        Duration::from_secs(now.as_second().saturating_sub(self.written.as_second()).max(0) as u64)
    }

    /// Whether its process runs. Only its own host can tell, and only until it boots again.
    pub fn is_mounted(&self) -> Option<bool> {
        let PinningProcess { realm: own, pid, started } = &self.process;
        own.as_ref().filter(|own| realm().as_ref() == Some(own))?;
        // /proc may hide another user's process.
        let exists = || nix::sys::signal::kill(Pid::from_raw(*pid), None) != Err(Errno::ESRCH);
        Some(start_of(*pid).map_or_else(exists, |found| found.is_some() && found == *started))
    }

    /// Whether it is that of `directory` on this host.
    pub fn is_for(&self, directory: &Path) -> bool {
        self.holder == on_this_host(directory)
    }

    /// Whether it outlives its process.
    pub fn is_lasting(&self) -> bool {
        !self.id.starts_with(PASSING)
    }

    /// Fails only if no member takes it. `expire` needs every member, so one is enough.
    pub fn write(&self, repository: &Repository) -> Result<()> {
        let results = repository.present().map(|member| self.write_on(member, repository));
        results.reduce(|first, next| first.or(next)).unwrap_or(Ok(()))
    }

    fn write_on(&self, member: &Path, repository: &Repository) -> Result<()> {
        let text = serde_json::to_vec(self).expect("it has only text and numbers");
        let durability = if self.is_lasting() { Durability::Fsync } else { Durability::None };
        let (path, mode) = (path_in(member, &self.id), repository.permissions.file());
        Ok(StagedFile::with_content(&repository.disk.for_notes(), &path, mode, &text)?
            .publish(durability)?)
    }

    /// Gives each member the pins in use that only others have, since those may be replaced.
    pub fn spread(repository: &Repository) -> Result<()> {
        let now = Timestamp::now();
        let pins = Self::read(repository, &Self::ids(repository)?)?;
        for pin in pins.iter().filter(|pin| pin.is_in_use(now)) {
            repository
                .lacking(|member| path_in(member, &pin.id))
                .try_for_each(|member| pin.write_on(member, repository))?;
        }
        Ok(())
    }

    /// Removes the pin of this `id` from every member.
    pub fn remove(repository: &Repository, id: &str) -> Result<()> {
        let files = files(repository)?.into_iter().filter(|(_, found)| found == id);
        let results =
            files.map(|(path, _)| if_exists(repository.disk.for_notes().remove_file(&path)));
        // One on a read-only member must not keep the others.
        Ok(Vec::from_iter(results).into_iter().try_for_each(|result| result.map(drop))?)
    }

    /// Those of all pins, even of one that cannot be read.
    pub fn ids(repository: &Repository) -> Result<Vec<String>> {
        Ok(files(repository)?.into_iter().map(|(_, id)| id).collect())
    }

    /// Each pin once. Those of the `skipped` ids are left out if they are damaged.
    pub fn read(repository: &Repository, skipped: &[String]) -> Result<Vec<Self>> {
        let (disk, mut all) = (&repository.disk, Vec::<Self>::new());
        for (path, id) in files(repository)? {
            let Some(found) = if_exists(disk.metadata(&path))? else { continue };
            let Some(text) = if_exists(disk.read(&path, FILE_BYTES_MAX))? else { continue };
            let written = Timestamp::from_second(found.mtime()).unwrap_or_default();
            match serde_json::from_slice(&text) {
                Ok(pin) => all.push(Self { id, written, ..pin }),
                // A power cut can empty one that was not synced, and that has ended its mount.
                Err(_) if text.is_empty() && id.starts_with(PASSING) || skipped.contains(&id) => {}
                Err(why) => {
                    let detail = format!(
                        "{why}\nhint: If no mount needs that pin, give `expire` --unpin {id}."
                    );
                    return Err(Error::damaged(&path, detail));
                }
            }
        }
        all.sort_by(|one, other| (&one.id, other.written).cmp(&(&other.id, one.written)));
        all.dedup_by(|next, newest| next.id == newest.id);
        Ok(all)
    }
}

/// Gives nothing if /proc does not show the process, and no time for a zombie.
fn start_of(pid: i32) -> Option<Option<String>> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = text.rsplit_once(") ")?.1.split(' ');
    let is_zombie = fields.next()? == "Z";
    Some(fields.nth(18).filter(|_| !is_zombie).map(Into::into))
}

fn realm() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
}

fn path_in(member: &Path, id: &str) -> PathBuf {
    member.join(format!("{PREFIX}{id}"))
}

/// Each with its id. A file that is being staged has another dot.
fn files(repository: &Repository) -> Result<Vec<(PathBuf, String)>> {
    let mut found = Vec::new();
    for member in repository.present() {
        let names = repository.disk.list(member)?;
        let ids = names.iter().filter_map(|name| name.to_str()?.strip_prefix(PREFIX));
        found.extend(ids.filter(|id| !id.contains('.')).map(|id| (path_in(member, id), id.into())));
    }
    Ok(found)
}
