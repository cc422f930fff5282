//! Showing the tree of a restore through FUSE, before its bytes have moved.
//!
//! A restore writes the tree as always, but leaves each file of the backup one hole. That is the
//! *real directory*. The mount passes every call on to it, and supplies what the holes stand for.
//!
//! - `laying` makes the real directory in its `places`, `resuming` finds it again, and `record` is what it says of itself.
//! - `kernel` mounts. `fuse` takes the requests, `tree` and `nodes` keep the names, and `reading` reads, with `waiting`.
//! - `overlay` joins real files and backup, by the bits of `presence` and the chunks of `fetcher`.
//! - `filling` brings the rest, and `root` keeps any server off the real directory until then.
//! - `pinning` keeps the backup from `expire`.
//!
//! This process must never use its own mount. If it were killed in such a call, it could not end.

mod fetcher;
mod filling;
mod fuse;
mod kernel;
mod laying;
mod layout;
mod nodes;
mod overlay;
mod pinning;
mod places;
mod presence;
mod reading;
mod record;
mod resuming;
mod root;
mod tree;
mod waiting;

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use blockio::Stop;
use blockio::internal::{map_large_blocks, threads};
use parking_lot::Mutex;

use self::fuse::Fuse;
use self::kernel::KernelMount;
pub use self::kernel::{ListedMount, mount_point_of, probe};
pub use self::laying::lay;
use self::overlay::MountOverlay;
use self::pinning::Pinning;
pub use self::places::MountPlace;
use self::reading::Readers;
pub use self::record::MountRecord;
pub use self::resuming::resume;
use self::tree::MountedTree;
use self::waiting::WaitingReads;
use crate::error::During;
use crate::{Result, Task, WarningCode};

/// For the last processes of a server that has stopped to let go.
const LINGERING_MAX: Duration = Duration::from_secs(5);

/// A real directory that is ready to be shown.
pub struct Laid {
    overlay: Arc<MountOverlay>,
    /// The data directory first, and then the tablespaces.
    places: Vec<MountPlace>,
    is_cluster: bool,
    hold: Arc<Pinning>,
    /// Ends all that waits or fills.
    ending: Stop,
}

/// Dropping it unmounts by force.
pub struct LiveMount {
    /// The data directory first.
    kernel: Vec<KernelMount>,
    laid: Laid,
    demand: WaitingReads,
    /// Whether the real directory has become an ordinary one.
    is_released: Arc<Mutex<bool>>,
    task: Task,
}

impl Laid {
    pub fn places(&self) -> &[MountPlace] {
        &self.places
    }

    pub fn mount(self, task: &Task) -> Result<LiveMount> {
        task.endurance.outlasts_members.store(true, Ordering::Relaxed);
        let (demand, top) = (WaitingReads::default(), &self.places[0].shown);
        // In another program's process, that is not ours to choose.
        task.context.host.iter().for_each(|_| map_large_blocks());
        let _lock = places::claim_mount_point(&self.places[0])?;
        let readers = Arc::new(Readers::start(&self.overlay, &demand, &self.ending, task)?);
        // The data directory last, so that a server that finds it finds all.
        let kernel = self.places.iter().enumerate().rev().map(|(root, place)| {
            let fuse = Fuse::new(MountedTree::new(&self.overlay, root), &readers);
            KernelMount::new(fuse, &place.shown, top, self.is_cluster)
        });
        let mut kernel = kernel.collect::<Result<Vec<_>>>()?;
        kernel.reverse();
        Ok(LiveMount {
            kernel,
            laid: self,
            demand,
            is_released: Arc::default(),
            task: task.clone(),
        })
    }
}

impl LiveMount {
    /// The data directory first.
    pub fn places(&self) -> &[MountPlace] {
        &self.laid.places
    }

    /// What the real directory still lacks.
    pub fn missing_bytes(&self) -> u64 {
        self.laid.overlay.missing_bytes()
    }

    /// The files that could not be read.
    pub fn damaged(&self) -> Vec<PathBuf> {
        self.laid.overlay.fetcher.iter().flat_map(|fetcher| fetcher.damaged()).collect()
    }

    /// Fetches a file of the data directory, and returns the path at which this process may use it.
    pub fn bring(&self, path: &Path) -> Result<PathBuf> {
        self.laid.overlay.complete(path).during(|| message!("could not fetch {path:?}"))?;
        Ok(self.places()[0].real.join(path))
    }

    /// Fills the real directory in the background, and then makes it an ordinary one.
    pub fn start_filling(&self, max_rate: Option<NonZeroU64>) -> Result<()> {
        let Laid { overlay, hold, ending, places, .. } = &self.laid;
        let (overlay, hold, ending) = (Arc::clone(overlay), Arc::clone(hold), ending.clone());
        let (demand, task, top) = (self.demand.clone(), self.task.clone(), places[0].clone());
        let is_released = Arc::clone(&self.is_released);
        threads::spawn(move || {
            let filled = filling::fill(&overlay, &demand, max_rate, &ending, &task);
            match filled.and_then(|()| release(&overlay, &hold, &is_released, &task)) {
                Ok(()) => task.notice(message!(
                    "{:?} is full, and needs the backup no more\nhint: When it suits you, stop the server, run `umount {:?}`, and start the server on {:?}.",
                    top.real, top.shown, top.real
                )),
                Err(_) if ending.check().is_err() => {}
                Err(error) => task.alarm(WarningCode::Trouble, message!("the filling has stopped: {error}\nhint: Unmount, and run the same command again.")),
            }
        })?;
        Ok(())
    }

    /// Whether the data directory has been unmounted.
    pub fn has_ended(&self) -> bool {
        self.kernel[0].has_ended()
    }

    /// Does nothing while the data directory is in use.
    pub fn try_unmount(&self) {
        self.kernel[0].try_unmount();
    }

    /// Unmounts, makes all durable that has to be, and says whether the real directory is full.
    pub fn end(mut self) -> Result<bool> {
        self.laid.ending.raise("the mount has ended");
        let began = Instant::now();
        while !self.kernel.iter().all(KernelMount::has_ended) && began.elapsed() < LINGERING_MAX {
            match self.has_ended() {
                false => self.try_unmount(),
                // At once, so that a server that starts on the real directory never comes here.
                true => self.kernel.iter().for_each(KernelMount::detach),
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        self.kernel.clear();
        let Laid { overlay, hold, places, .. } = &self.laid;
        if !overlay.lasts() {
            hold.forget_recovery(&places[0].shown);
            return Ok(false);
        }
        let is_full = overlay.missing_bytes() == 0;
        overlay.store_all().during(|| message!("could not make {:?} durable", places[0].real))?;
        if is_full {
            release(overlay, hold, &self.is_released, &self.task)?;
            hold.finish();
            record::remove(&overlay.roots[0].folder)
                .during(|| message!("could not tidy {:?}", places[0].real))?;
        }
        Ok(is_full)
    }
}

impl Drop for Laid {
    fn drop(&mut self) {
        self.ending.raise("the mount has ended");
        self.hold.end();
    }
}

/// For a real directory in which all is durable. After a crash, each step can be taken again.
fn release(
    overlay: &MountOverlay,
    hold: &Pinning,
    is_released: &Mutex<bool>,
    task: &Task,
) -> Result<()> {
    let mut is_released = is_released.lock();
    if !*is_released {
        // `pg_control` last.
        overlay.roots.iter().rev().try_for_each(|root| overlay.sync(|| root.release()))?;
        record::note_full(&overlay.roots[0].folder)?;
        hold.release(task);
        *is_released = true;
    }
    Ok(())
}
