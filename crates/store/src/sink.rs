//! Writing a tree into a container.
//!
//! The calls come in this order:
//! 1. [`Sink::admit`] for each planned entry, then [`Sink::expect`] once. Batches may wait for that.
//! 2. [`Sink::announce`] for each entry, a directory before what it holds. Then its pieces, in
//!    batches, through the [`Packer`] of any worker.
//! 3. [`Sink::commit`]. A sink that is dropped instead removes all that it wrote.

#[expect(deprecated, reason = "release 1 had them here")]
pub use crate::compat::{Outlook, Settings};
pub use crate::format::create;
pub use crate::format::plain::delta::{Delta, Overwriting, marked_cluster};
pub use crate::writing::share::Traffic;
pub use crate::writing::{
    Contents, Discard, ExpectedSize, Lane, Packer, Piece, Sink, SinkSettings, Stored, Written,
};
