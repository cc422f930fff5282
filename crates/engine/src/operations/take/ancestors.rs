//! An incremental backup is no safer than its ancestors, and needs their keys.

use std::path::PathBuf;

use crate::margins::{self, ChainLink};
use crate::options::WriteOptions;
use crate::{Task, Warning, WarningCode};

/// All that a new backup would build on.
pub struct Ancestors(Vec<ChainLink>);

impl Ancestors {
    /// `directories` are all their destinations that were found.
    pub fn read(directories: &[PathBuf], task: &Task) -> Self {
        Self(margins::of_directories(directories, task))
    }

    /// How many more destinations the weakest may lose.
    pub fn survivable_losses(&self) -> Option<usize> {
        self.0.iter().map(|it| it.margin.survives).min()
    }

    /// The copies that the weakest is as good as, if that is fewer than `writing` asks for.
    pub fn fewer_copies(&self, writing: &WriteOptions) -> Option<usize> {
        self.survivable_losses().map(|it| it + 1).filter(|fewest| *fewest < writing.copies)
    }

    /// The losses that the weakest survives, if those are fewer than the parity of `writing` covers.
    fn fewer_losses(&self, writing: &WriteOptions) -> Option<usize> {
        self.survivable_losses().filter(|fewest| *fewest < writing.parity)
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
        if self.fewer_losses(writing).is_some() {
            return Some("the earlier ones survive fewer lost destinations");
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
        let parity = self.fewer_losses(writing).map(|fewest| {
            let text = message!(
                "this backup builds on one that survives only {fewest} of the {} losses asked for\ndetail: A restore needs both backups.\nhint: Run `pbackup repair` if that has lost a part, or else take a full backup.",
                writing.parity
            );
            Warning::new(WarningCode::FewerCopies, text)
        });
        let needs_old_key =
            !writing.recipients.is_empty() && self.opened(writing).all(|opens| !opens);
        let key = needs_old_key.then(|| {
            let text = message!("this backup builds on one that is encrypted to another key\nhint: Either keep the old key, or take a full backup.");
            Warning::new(WarningCode::OldKeyNeeded, text)
        });
        copies.into_iter().chain(parity).chain(key).collect()
    }
}
