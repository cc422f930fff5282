//! What every part of a command shares.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use blockio::internal::threads::{self, Lookups};
use blockio::{Disk, Stop};
use store::{Access, Keys, Opener};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use crate::ui::Console;
use crate::watchdog::Watchlist;

pub struct Context {
    pub disk: Disk,
    pub stop: Stop,
    pub console: Arc<Console>,
    pub keys: Keys,
    pub watchlist: Arc<Watchlist>,
    /// For sockets, signals and timers. Files and compression have plain threads.
    pub runtime: Arc<Runtime>,
}

/// The thread that runs the runtime's tasks. Without it, they run only inside `block_on`.
pub struct Driver(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.0.take() {
            drop(running);
            let _ = thread.join();
        }
    }
}

impl Context {
    pub fn new(disk: Disk, console: Arc<Console>, lookups: Lookups) -> blockio::Result<Self> {
        let (runtime, stop) = (Arc::new(threads::runtime(0, lookups)?), Stop::default());
        let (keys, watchlist) = Default::default();
        Ok(Self { disk: disk.stopping_at(&stop), stop, console, keys, watchlist, runtime })
    }

    pub fn drive(&self) -> blockio::Result<Driver> {
        let ((running, ended), runtime) = (oneshot::channel(), Arc::clone(&self.runtime));
        let thread = threads::spawn(move || _ = runtime.block_on(ended))?;
        Ok(Driver(Some((running, thread))))
    }

    /// With as many threads as there are cores.
    pub fn for_engine(&self) -> engine::internal::Context<'_> {
        let (disk, stop, keys) = (&self.disk, &self.stop, &self.keys);
        engine::internal::Context { disk, stop, keys, jobs: crate::args::cores() }
    }

    /// `search` names more places to look for the parts of a backup.
    pub fn opener(&self, search: &[PathBuf], access: Access) -> Opener {
        Opener::new(&self.disk, &self.stop, search, access).with_keys(&self.keys)
    }
}
