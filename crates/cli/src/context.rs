//! What every part of a command shares.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use blockio::{Disk, Stop};
use store::{Access, Keys, Opener};
use tokio::runtime::{Builder, Runtime};

use crate::ui::Console;

pub struct Context {
    pub disk: Disk,
    pub stop: Stop,
    pub console: Arc<Console>,
    pub keys: Keys,
    /// For sockets, signals and timers. Files and compression have plain threads.
    pub runtime: Runtime,
}

impl Context {
    pub fn new(disk: Disk, console: Console) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let (stop, console) = (Stop::default(), Arc::new(console));
        Ok(Self { disk: disk.stopping_at(&stop), stop, console, keys: Keys::default(), runtime })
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
