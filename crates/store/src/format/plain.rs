//! The plain format: the tree itself.

pub mod delta;
pub mod read;
pub mod write;
