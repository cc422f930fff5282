//! Keeping a mounted backup from `expire`, and nothing else.

use std::path::Path;
use std::sync::Arc;

use blockio::Stop;
use blockio::internal::threads;
use parking_lot::Mutex;
use store::internal::{Pin, RecoveringServer};
use store::repository::{Purpose, Repository};

use crate::repository::{self, Inputs, Locked};
use crate::{RepositoryOptions, Result, Task, WarningCode};

/// A short outage is no cause for alarm.
const FAILURES_TOLD: u32 = 10;

#[derive(Default)]
pub struct Pinning {
    repository: Option<Repository>,
    /// Written only under this lock, so that no renewal comes after its removal.
    pin: Mutex<Option<Pin>>,
    /// In place of a pin, where none can be written.
    locks: Mutex<Vec<blockio::Lock>>,
}

impl Pinning {
    /// Trades the lock on the repository for `pin`.
    pub fn take(inputs: Inputs, pin: Option<Pin>, ending: &Stop, task: &Task) -> Result<Arc<Self>> {
        let around = || {
            repository_around(&inputs.paths[0], task)
                .map(|it| Locked::open(&it, Purpose::Read, task))
        };
        let locked = inputs.locked.map(Ok).or_else(around).transpose()?;
        let Some(((repository, locks), pin)) = locked.map(Locked::into_parts).zip(pin) else {
            return Ok(Arc::default());
        };
        let written = pin.write(&repository);
        let hold = Self { repository: Some(repository), ..Self::default() };
        if let Err(why) = written {
            let text = message!(
                "the backup cannot be pinned: {why}\ndetail: So `expire` has to wait until this mount has ended, and nothing holds it off after a crash."
            );
            if pin.is_lasting() {
                task.alarm(WarningCode::NotPinned, text)
            } else {
                task.notice(text)
            }
            *hold.locks.lock() = locks;
            return Ok(Arc::new(hold));
        }
        let (is_lasting, hold) =
            (pin.is_lasting(), Arc::new(Self { pin: Some(pin).into(), ..hold }));
        if !is_lasting {
            let (own, ending, task) = (Arc::clone(&hold), ending.clone(), task.clone());
            threads::spawn(move || own.renew(&ending, &task))?;
        }
        Ok(hold)
    }

    fn renew(&self, ending: &Stop, task: &Task) {
        let mut failures = 0;
        while ending.sleep(Pin::RENEWED_AFTER).is_ok() {
            let failure = self
                .pin
                .lock()
                .iter()
                .zip(&self.repository)
                .find_map(|(pin, to)| pin.write(to).err());
            failures = if failure.is_some() { failures + 1 } else { 0 };
            if let Some(why) = failure.filter(|_| failures == FAILURES_TOLD) {
                task.alarm(WarningCode::NotPinned, message!("`expire` may soon remove the backup, since its pin cannot be renewed: {why}"));
            }
        }
    }

    /// For a directory that is full. It needs no repository, which may be gone by now.
    pub fn of_full(flags: Option<RepositoryOptions>, pin: Option<Pin>, task: &Task) -> Arc<Self> {
        let repository = flags.and_then(|flags| repository::open(&flags, task).ok());
        Arc::new(Self { repository, pin: pin.into(), ..Self::default() })
    }

    /// Once the backup is not needed any more.
    pub fn release(&self, task: &Task) {
        self.locks.lock().clear();
        for (pin, repository) in self.pin.lock().iter_mut().zip(&self.repository) {
            pin.is_full = true;
            if let Err(why) = pin.write(repository) {
                let id = &pin.id;
                task.alarm(WarningCode::NotPinned, message!("the backup is still pinned: {why}\nhint: After you have unmounted, run `pbackup expire --unpin {id}`."));
            }
        }
    }

    /// Removes the pin.
    pub fn finish(&self) {
        self.unpin(|_| true);
    }

    /// Once the mount has ended. A lasting pin stays, and any other lapses by itself if need be.
    pub fn end(&self) {
        self.unpin(|pin| !pin.is_lasting());
    }

    fn unpin(&self, goes: impl FnOnce(&mut Pin) -> bool) {
        self.locks.lock().clear();
        let pin = self.pin.lock().take_if(goes);
        for (pin, repository) in pin.iter().zip(&self.repository) {
            // A member that was added meanwhile has got the pin too.
            _ = Pin::remove(
                store::internal::reopen(repository).as_ref().unwrap_or(repository),
                &pin.id,
            );
        }
    }

    /// For a server whose `directory` is gone.
    pub fn forget_recovery(&self, directory: &Path) {
        self.repository.iter().for_each(|it| _ = RecoveringServer::at(directory).withdraw(it));
    }
}

/// The one in which a backup lies, if any. It may have been named by its path.
pub fn repository_around(backup: &Path, task: &Task) -> Option<RepositoryOptions> {
    let backup = store::internal::resolve(&task.disk, backup).ok()?;
    let member = backup.ancestors().nth(2).filter(|it| Repository::is_member(&task.disk, it))?;
    Some(RepositoryOptions::new([member]))
}

/// After a reboot, the disk with the real directory may not be mounted yet. To begin again under it
/// would bring the server back without its commits.
pub fn require_no_pin(inputs: &Inputs, real: &Path, task: &Task) -> Result<()> {
    let around = repository_around(&inputs.paths[0], task).filter(|_| inputs.locked.is_none());
    let around = around.map(|flags| repository::open(&flags, task)).transpose()?;
    let Some(repository) = inputs.locked.as_ref().map(|it| &it.repository).or(around.as_ref())
    else {
        return Ok(());
    };
    // A pin that is damaged must not keep production down.
    let pins = Pin::read(repository, &Pin::ids(repository)?)?;
    match pins.iter().find(|pin| pin.is_lasting() && pin.is_for(real)) {
        Some(Pin { id, .. }) => fail!(
            Refused,
            "a mount was filling {real:?}, and its files are not there\ndetail: They may have new commits.\nhint: If their disk is not mounted, mount it. If you have given them up, run `pbackup expire --unpin {id}`."
        ),
        None => Ok(()),
    }
}
