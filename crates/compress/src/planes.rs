//! Items whose layout is unknown, as byte planes.
//!
//! The first bytes of each item, its *head*, go to one *plane* for each position, as differences from
//! the item before where a [`Prediction`] says so.

mod heads;
mod prediction;
mod transpose;

pub use self::heads::{HeadReader, HeadWriter, Planes};
pub use self::prediction::{HEAD_BYTES_MAX, Prediction, WORD_BYTES};
