//! The files that are written in several pieces, which come in any order.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Piece;
use crate::Result;

/// Each with the number of bytes for which no piece has come yet.
pub struct FilesInPieces<F>(Mutex<HashMap<PathBuf, (Arc<F>, u64)>>);

impl<F> FilesInPieces<F> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// The file of `piece`. The first piece opens it, while the others wait, and the last takes it away.
    pub fn file_of(
        &self,
        piece: &Piece,
        path: PathBuf,
        open: impl FnOnce(&Path) -> Result<Arc<F>>,
    ) -> Result<Arc<F>> {
        let mut files = self.0.lock();
        let (file, left) = match files.remove(&path) {
            Some(known) => known,
            None => (open(&path)?, piece.entry.size()),
        };
        if left > piece.bytes as u64 {
            files.insert(path, (Arc::clone(&file), left - piece.bytes as u64));
        }
        Ok(file)
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}
