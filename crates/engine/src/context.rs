//! What every operation works with.

use blockio::{Disk, Stop};
use store::Keys;

/// What every operation works with.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// All storage.
    pub disk: &'a Disk,
    /// Ends it early.
    pub stop: &'a Stop,
    /// For what is encrypted.
    pub keys: &'a Keys,
    /// How many threads may decode at once.
    pub jobs: usize,
}
