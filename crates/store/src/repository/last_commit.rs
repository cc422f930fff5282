//! The last commit of a segment, which tells whether its server was still in use.
//!
//! An encrypted segment says it in its age header, so that `list`, `check` and `expire` need no key.

use std::io::Read;

use jiff::Timestamp;
use postgres::Lsn;
use postgres::internal::{SegmentPages, WalEvent};
use postgres::wal::{self, Pages, Reader};

use super::stored_wal::stream_wal;
use super::{Repository, StoredWal};
use crate::stream::PageStream;
use crate::{Result, encryption};

/// Enough for the notes of an age header, which come first.
const HEADER_BYTES: usize = 512;

/// A commit record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Commit {
    /// Where it starts.
    pub lsn: Lsn,
    /// By its server's clock.
    pub time: Timestamp,
}

impl Commit {
    /// The last one that lies wholly in the segment `content`.
    pub fn last_in(content: &[u8]) -> Option<Self> {
        Self::all_in(content).last()
    }

    /// Those that lie wholly in `content`, which is one segment or several in a row.
    pub fn all_in(content: &[u8]) -> impl Iterator<Item = Self> {
        let state = SegmentPages::new(content)
            .zip(wal::identify(content).ok())
            .map(|(pages, (_, size))| (Reader::new(pages.start(), size), pages));
        Self::all(state)
    }

    /// The last one that lies wholly in the segment that `input` delivers, and starts before `end`.
    pub fn last_before(input: &mut dyn Read, end: Lsn) -> Option<Self> {
        let pages = PageStream::new(input)?;
        let reader = Reader::new(pages.address, wal::identify(&pages.page[..]).ok()?.1);
        Self::all(Some((reader, pages))).take_while(|commit| commit.lsn < end).last()
    }

    fn all(mut state: Option<(Reader, impl Pages)>) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (reader, pages) = state.as_mut()?;
            loop {
                let record = reader.next(pages)?;
                if let WalEvent::Commit(_, time) = WalEvent::of(&record) {
                    return Some(Self { lsn: record.lsn, time });
                }
            }
        })
    }

    /// The last one of an archived segment. A file that release 1 encrypted needs its key.
    pub fn last_archived(repository: &Repository, stored: &StoredWal) -> Result<Option<Self>> {
        let Repository { disk, keys, .. } = repository;
        if stored.is_encrypted {
            let mut header = [0; HEADER_BYTES];
            disk.open(&stored.path)?.read_up_to(&mut header, 0)?;
            if let Some(noted) = encryption::note(&header).and_then(Self::from_note) {
                return Ok(noted);
            }
        }
        Ok(stream_wal(stored, disk, keys, |input| Self::last_before(input, Lsn(u64::MAX)))?.0)
    }

    /// The words for an age header.
    pub(super) fn note(commit: Option<Self>) -> Vec<String> {
        let words = commit.map(|Self { lsn, time }| [lsn.to_string(), time.to_string()]);
        ["last-commit".into()].into_iter().chain(words.into_iter().flatten()).collect()
    }

    fn from_note(words: Vec<&str>) -> Option<Option<Self>> {
        match words[..] {
            ["last-commit"] => Some(None),
            ["last-commit", lsn, time] => {
                Some(Some(Self { lsn: lsn.parse().ok()?, time: time.parse().ok()? }))
            }
            _ => None,
        }
    }
}
