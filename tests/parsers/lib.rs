//! What must hold for any input to each parser that we wrote.
//!
//! `cargo fuzz` drives these checks through `targets/`. Plain `cargo test` drives them with seeded
//! mutations, as the `parsers` test of the store crate. A check repairs any checksum in front of
//! its parser, so that the parser is reached.

mod backups;
mod craft;
mod filters;
mod formats;
mod pages;
#[cfg(test)]
mod seeded;
mod typed;

use std::fs;
use std::path::Path;

pub use backups::{CATALOG, RECORD, TAR};
pub use filters::{COLUMNS, WAL};
pub use formats::{CONTROL, INCREMENTAL, LABEL, MANIFEST, SUMMARY};
pub use pages::PAGES;
pub use typed::{SETTINGS, SPEC};

/// One parser.
pub struct Target {
    name: &'static str,
    /// Valid inputs.
    seeds: fn() -> Vec<Vec<u8>>,
    /// Returns whether the input was accepted, and panics on a fault.
    pub check: fn(&[u8]) -> bool,
}

impl Target {
    /// Writes the seeds where `cargo fuzz` keeps the corpus.
    pub fn plant_seeds(&self) {
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(self.name);
        fs::create_dir_all(&corpus).unwrap();
        for (number, seed) in (self.seeds)().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
        }
    }
}

/// The value, if there is one. An error must be text that is safe to show in a terminal.
#[track_caller]
fn accepted<T>(result: Result<T, impl ToString>) -> Option<T> {
    let check = |message: String| {
        let message = message.replace("\ndetail: ", " ").replace("\nhint: ", " ");
        assert!(!message.is_empty() && !message.contains(char::is_control), "{message:?}");
    };
    result.map_err(|error| check(error.to_string())).ok()
}

/// A directory for files that change with every input, in memory where that is possible.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}
