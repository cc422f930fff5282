//! An incremental backup is no safer than its ancestors, and needs their keys.

use std::collections::BTreeMap;
use std::path::PathBuf;

use store::internal::striped_record;

use crate::options::WriteOptions;
use crate::{Task, Warning, WarningCode};

/// What one ancestor offers.
struct Ancestor {
    /// Those of each piece that are certain to be there.
    copies: usize,
    /// Empty if it is not encrypted.
    keys: Vec<String>,
}

/// All that a new backup would build on.
pub struct Ancestors(Vec<Ancestor>);

impl Ancestors {
    /// `directories` are all their destinations that were found.
    pub fn read(directories: &[PathBuf], task: &Task) -> Self {
        let (mut striped, mut others) = (BTreeMap::new(), Vec::new());
        for directory in directories {
            match striped_record(&task.disk, directory) {
                Ok(record) => striped.entry(record.id.clone()).or_insert((record, 0)).1 += 1,
                Err(store::Error::Io(cause)) if cause.is_not_found() => {
                    others.push(Ancestor { copies: 1, keys: Vec::new() })
                }
                // The backup's other destinations count it as lost.
                Err(_) => {}
            }
        }
        let striped = striped.into_values().map(|(record, found)| {
            let lost = record.destinations.len().saturating_sub(found);
            Ancestor { copies: record.copies.saturating_sub(lost).max(1), keys: record.recipients }
        });
        Self(striped.chain(others).collect())
    }

    /// The fewest that any of them has, if that is fewer than `writing` asks for.
    pub fn fewer_copies(&self, writing: &WriteOptions) -> Option<usize> {
        self.0.iter().map(|it| it.copies).min().filter(|fewest| *fewest < writing.copies)
    }

    /// For each key of the new backup, whether it opens them all.
    fn opened(&self, writing: &WriteOptions) -> impl Iterator<Item = bool> {
        let keys = writing.recipients.iter().map(ToString::to_string);
        keys.map(|key| self.0.iter().all(|it| it.keys.is_empty() || it.keys.contains(&key)))
    }

    /// Why a backup on top of them would not be all that `writing` asks for.
    pub fn objection(&self, writing: &WriteOptions) -> Option<&'static str> {
        if self.fewer_copies(writing).is_some() {
            return Some("the earlier ones have fewer copies");
        }
        self.opened(writing)
            .any(|opens| !opens)
            .then_some("the earlier ones are encrypted to other keys")
    }

    /// For a backup on top of them all the same.
    pub fn warnings(&self, writing: &WriteOptions) -> Vec<Warning> {
        let copies = self.fewer_copies(writing).map(|fewest| {
            let text = message!(
                "this backup builds on one with only {fewest} of the {} copies asked for\ndetail: A restore needs both backups.\nhint: Take a full backup.",
                writing.copies
            );
            Warning::new(WarningCode::FewerCopies, text)
        });
        let needs_old_key =
            !writing.recipients.is_empty() && self.opened(writing).all(|opens| !opens);
        let key = needs_old_key.then(|| {
            let text = message!("this backup builds on one that is encrypted to another key\nhint: Either keep the old key, or take a full backup.");
            Warning::new(WarningCode::OldKeyNeeded, text)
        });
        copies.into_iter().chain(key).collect()
    }
}
