//! Compression in independent frames.
//!
//! A [`Spec`] is what the user asked for. Each worker has its own [`Encoder`], and each call makes
//! one frame that a [`Decoder`] reads without the others; that is what makes one file parallel,
//! and any range of it readable. Frames in a row, inside their [`Envelope`], are a stream that the
//! stock `zstd`, `lz4` and `gzip` programs accept.
//!
//! [`stream`] is for archives that are not made of our frames.

mod envelope;
mod frame;
mod lz4;
mod spec;
pub mod stream;

pub use envelope::{Envelope, Tally};
pub use frame::{Decoder, Encoded, Encoder, Error};
pub use spec::{Codec, Spec, SpecError};
