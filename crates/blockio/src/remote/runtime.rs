//! The threads on which requests move while those that made them do other work.

use std::io;
use std::sync::OnceLock;

use parking_lot::Mutex;
use tokio::runtime::Runtime;

use crate::{limits, threads};

/// Each checksums and encrypts some 400 MB a second.
const THREADS_MAX: usize = 16;

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// It is there once a store has been named.
pub fn runtime() -> &'static Runtime {
    RUNTIME.get().expect("it was started with the first store")
}

pub fn start() -> io::Result<()> {
    static STARTING: Mutex<()> = Mutex::new(());
    let _alone = STARTING.lock();
    if RUNTIME.get().is_none() {
        let runtime = threads::runtime(limits::cores().min(THREADS_MAX), threads::Lookups::Some)
            .map_err(|error| io::Error::new(error.kind(), error))?;
        RUNTIME.get_or_init(|| runtime);
    }
    Ok(())
}
