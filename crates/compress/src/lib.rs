//! Compression in independent frames.
//!
//! A [`Spec`] is what the user asked for. Each worker has its own [`Encoder`], and each call makes
//! one frame that a [`Decoder`] reads without the others; that is what makes one file parallel,
//! and any range of it readable. Frames in a row, inside their [`Envelope`], are a stream that the
//! stock `zstd`, `lz4` and `gzip` programs accept.
//!
//! With a [`Filter`], `columns` or `pages`, a frame is in a format of our own, in which the items of
//! PostgreSQL's pages are regrouped before the codec sees them.
//!
//! [`stream`] is for archives that are not made of our frames.

mod codec;
mod columns;
mod envelope;
mod error;
mod found_pages;
mod frame;
mod lz4;
#[cfg(test)]
mod made_up;
mod pages;
mod planes;
mod spec;
mod strands;
pub mod stream;
mod survey;
mod values;
mod wal;

pub use envelope::{Envelope, Tally};
pub use error::Error;
pub use frame::{Decoder, Encoded, Encoder};
pub use spec::{Codec, Encoding, Filter, Spec, SpecError};

/// For pbackup's other crates. It is not a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::spec::FilterName;
    pub use crate::wal::{WAL_FRAME_BYTES, WalEncoder, WalStream};
}
