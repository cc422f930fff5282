//! The most that is read of a file of PostgreSQL's that is read whole.

/// The largest size that `initdb` allows.
pub const SEGMENT_BYTES_MAX: usize = 1 << 30;
/// A timeline's history has one short line for each ancestor.
pub const HISTORY_BYTES_MAX: usize = 1 << 20;
