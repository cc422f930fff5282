//! Public items of release 1 that pbackup itself no longer uses.
//!
//! They tell timelines by their numbers and order backups by the client's clock. The engine's
//! history planner has taken their place.
#![expect(deprecated, reason = "they use each other")]

mod coverage;
mod removal;
mod retention;

pub use self::coverage::{Coverage, Reach};
pub use self::retention::{Expiry, Rules};
