//! Destinations that fail while a backup with parity is written, and that it can do without.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::{Error, Result};

/// Hears of a destination that is dropped, and why.
pub type DropListener = Box<dyn Fn(&Path, &dyn Display) + Send + Sync>;

/// By default it allows none. Nothing that was written to one is counted on.
#[derive(Default)]
pub struct Dropouts {
    allowance: OnceLock<Allowance>,
    dropped: Mutex<Vec<usize>>,
}

struct Allowance {
    destinations: Vec<PathBuf>,
    count: usize,
    listener: DropListener,
}

impl Dropouts {
    /// From now on, `count` of `destinations` may fail.
    pub fn allow(&self, count: usize, destinations: &[PathBuf], listener: DropListener) {
        self.allowance.get_or_init(|| Allowance {
            destinations: destinations.into(),
            count,
            listener,
        });
    }

    /// Their indexes.
    pub fn all(&self) -> Vec<usize> {
        self.dropped.lock().clone()
    }

    pub fn has(&self, destination: usize) -> bool {
        self.dropped.lock().contains(&destination)
    }

    /// Whether `path` lies in one of them.
    pub fn covers(&self, path: &Path) -> bool {
        let Some(allowance) = self.allowance.get() else { return false };
        self.all().into_iter().any(|at| path.starts_with(&allowance.destinations[at]))
    }

    /// Drops the destination that has failed with this error, if the backup can do without it.
    pub fn try_drop(&self, error: &blockio::Error) -> bool {
        !error.is_limit() && self.drop_around(error.path(), error)
    }

    /// Gives nothing after a failure for which it has dropped a destination.
    pub fn tolerate<T>(
        &self,
        result: std::result::Result<T, impl Into<Error>>,
    ) -> Result<Option<T>> {
        let error = match result {
            Ok(value) => return Ok(Some(value)),
            Err(error) => error.into(),
        };
        let is_excused = match &error {
            Error::Io(cause) => self.try_drop(cause),
            Error::OutputChanged(path) => self.drop_around(path, &error),
            _ => false,
        };
        if is_excused { Ok(None) } else { Err(error) }
    }

    /// `path` lies in a destination, or is a directory above some.
    fn drop_around(&self, path: &Path, why: &dyn Display) -> bool {
        let Some(Allowance { destinations, count, listener }) = self.allowance.get() else {
            return false;
        };
        let is_hit = |at: &usize| {
            path.starts_with(&destinations[*at]) || destinations[*at].starts_with(path)
        };
        let mut hit: Vec<_> = (0..destinations.len()).filter(is_hit).collect();
        if hit.is_empty() {
            return false;
        }
        let mut dropped = self.dropped.lock();
        hit.retain(|at| !dropped.contains(at));
        if dropped.len() + hit.len() > *count {
            return false;
        }
        dropped.extend(&hit);
        drop(dropped);
        hit.into_iter().for_each(|at| listener(&destinations[at], why));
        true
    }
}
