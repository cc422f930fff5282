//! Inputs and checks that the unit tests share.

use std::fmt::Debug;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::manifest::WalRange;
use crate::{FormatError, Lsn, Timeline};

/// Bytes that mean something in at least one format, so that edits get past the first check.
const MEANINGFUL: &[u8] = b"\0\x01\xff\n\r\t \"'\\#=/._-,:{}[]0189AF";

pub(crate) fn byte() -> impl Strategy<Value = u8> {
    prop_oneof![any::<u8>(), select(MEANINGFUL)]
}

/// `valid` after a few edits, or else plain noise.
pub(crate) fn damaged(valid: impl Into<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let valid = valid.into();
    let edited = vec((0..10, any::<Index>(), byte()), 0..4).prop_map(move |edits| {
        let mut bytes = valid.clone();
        for (kind, index, byte) in edits {
            let at = index.index(bytes.len() + 1);
            match kind {
                0 => bytes.truncate(at),
                1 if at < bytes.len() => drop(bytes.remove(at)),
                3.. if at < bytes.len() => bytes[at] = byte,
                _ => bytes.insert(at, byte),
            }
        }
        bytes
    });
    prop_oneof![9 => edited, 1 => vec(byte(), 0..400)]
}

pub(crate) fn range(timeline: u32, start: u64, end: u64) -> WalRange {
    WalRange { timeline: Timeline(timeline), start: Lsn(start), end: Lsn(end) }
}

#[track_caller]
pub(crate) fn assert_refused(result: Result<impl Debug, FormatError>, words: &str) {
    let message = result.expect_err(words).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
