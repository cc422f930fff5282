//! The error of every codec and filter.

use crate::Codec;

/// A frame that could not be made or read.
#[derive(Debug, thiserror::Error)]
#[error("{codec}: {detail}")]
pub struct Error {
    codec: Codec,
    detail: String,
}

impl Error {
    pub(crate) fn new(codec: Codec, detail: impl ToString) -> Self {
        Self { codec, detail: detail.to_string() }
    }
}

/// A frame that a filter cannot have made.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;
